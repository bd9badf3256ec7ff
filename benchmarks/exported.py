"""Score a checkpoint and its ONNX export on the same image files. Exits non-zero if they differ."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from timing import SHARED

from maskrcnn_benchmark.cli import main as maskrcnn
from maskrcnn_benchmark.config import Config, default_config
from maskrcnn_benchmark.engine.evaluator import build_evaluator
from maskrcnn_benchmark.evaluation.results import Metrics
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.predicting.predictor import Model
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

    data = ["OUTPUT_DIR", "", "DATASETS.TEST", (arguments.annotations,), "MODEL.DEVICE", "cpu"]
    trained = Trained(arguments.checkpoint, None, [*data, "DTYPE", "float32"])
    defaults, tasks = default_config(), exported.tasks
    defaults.merge_from_list(data)

    def metrics(cfg: Config, model: Model) -> Metrics:
        (results,) = build_evaluator(cfg, model, torch.device("cpu"), False)(model).values()
        return results

    before, after = metrics(trained.cfg, trained.build()), metrics(defaults, exported)
    for task in tasks:
        print(f"{task} AP: eager {before[task]['AP']:.4f}, exported {after[task]['AP']:.4f}")
    if any(abs(before[task]["AP"] - after[task]["AP"]) > _MOST_GAP for task in tasks):
        sys.exit(f"They are more than {_MOST_GAP} apart")


if __name__ == "__main__":
    main()
