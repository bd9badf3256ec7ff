"""Score a checkpoint and its ONNX export on the same image files. Exits non-zero if they differ."""

import argparse
import sys
import tempfile
from pathlib import Path

from timing import SHARED

from maskrcnn_benchmark.cli import main as maskrcnn
from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.media.images import read_image
from maskrcnn_benchmark.evaluation.detections import to_detections
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.predicting.predictor import Predictor
from maskrcnn_benchmark.weights.trained import Trained

_MOST_GAP = 0.005


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    balloon = SHARED / "data/balloon/annotations/instances_val.json"
    parser.add_argument("--annotations", default=str(balloon), help="default: balloon's val split")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        maskrcnn(["export", arguments.checkpoint, "--output", path])
        exported = ExportedModel(path)

    settings = ["MODEL.DEVICE", "cpu", "DTYPE", "float32"]
    settings += ["DATASETS.TEST", (arguments.annotations,)]
    trained = Trained(arguments.checkpoint, None, settings)
    cfg, tasks = trained.cfg, exported.tasks
    (dataset,) = build_datasets(cfg, False, exported.classes)

    def metrics(predictor: Predictor) -> dict[str, dict[str, float]]:
        found = []
        for row in dataset.rows:
            size = dataset.table.size(row)
            image = read_image(dataset.table.image_path(row), size)
            found.append(to_detections(predictor(image), size, "segm" in tasks))
        return score(dataset, found, tasks).metrics

    before, after = (metrics(Predictor(cfg, model)) for model in (trained.build(), exported))
    for task in tasks:
        print(f"{task} AP: eager {before[task]['AP']:.4f}, exported {after[task]['AP']:.4f}")
    if any(abs(before[task]["AP"] - after[task]["AP"]) > _MOST_GAP for task in tasks):
        sys.exit(f"They are more than {_MOST_GAP} apart")


if __name__ == "__main__":
    main()
