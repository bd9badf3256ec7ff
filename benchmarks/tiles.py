"""Tiles and deep images on BCCD, each beside what it is compared with, in one run.

`accuracy` trains on the images, on 6x6 mosaics of them and on 12-bit copies, side by side for the
same time. `sahi` and `large` then use the first of those models. SAHI must be installed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import mosaics
import numpy as np
import tifffile
from timing import SHARED

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.survey import survey
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.scoring import score

SIDE = 6
COPIES: dict[str, dict[str, int]] = {"parts": {}, "mosaics": {"side": SIDE}, "12-bit": {"bits": 12}}
COMMAND = sys.executable, "-m", "maskrcnn_benchmark"


def tables_at(path: Path) -> dict[str, Any]:
    return {source.split: source.table for source in survey(str(path)).sources}


def accuracy(folder: Path, minutes: float, seed: int) -> None:
    tables, runs = tables_at(SHARED / "data/bccd_voc"), []
    for name, options in COPIES.items():
        for split, table in (("train", tables["train"]), ("val", tables["test"])):
            whole = table.select(np.arange(len(table) // SIDE**2 * SIDE**2))
            mosaics.write(whole, folder / "data" / name, split, **options)
    for name in COPIES:
        words = ["SEED", seed, "SOLVER.MAX_MINUTES", minutes, "OUTPUT_DIR", folder / name]
        command = [*COMMAND, "train", "--data", folder / "data" / name, *words]
        alone = os.environ | {"OMP_NUM_THREADS": "1"}
        runs.append(subprocess.Popen(list(map(str, command)), env=alone, stdout=subprocess.DEVNULL))
    for name, run in zip(COPIES, runs):
        run.wait()
        summary = json.loads((folder / name / "summary.json").read_text())
        ap, seconds = summary["best"]["val"]["bbox"], sum(summary["seconds"].values())
        steps = summary["iteration"]
        print(f"{name}: AP50 {ap['AP50']:.3f}, AP {ap['AP']:.3f}, {steps} steps, {seconds:.0f} s")
    ap = Detector.load(folder / "parts", tiles=True).evaluate(folder / "data/mosaics")["val"][
        "bbox"
    ]
    print(f"The model of the parts, on the mosaics: AP50 {ap['AP50']:.3f}, AP {ap['AP']:.3f}")


def sahi_around(detector: Detector) -> Any:
    from sahi.models.base import DetectionModel
    from sahi.prediction import ObjectPrediction

    class Wrapped(DetectionModel):
        def perform_inference(self, image: Any) -> None:
            self._original_predictions = detector.predict(image, 0)

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: Any = (0, 0), full_shape_list: Any = None
        ) -> None:
            found, shift = self._original_predictions, np.ravel(shift_amount_list).tolist()
            shape = None if full_shape_list is None else np.ravel(full_shape_list).tolist()
            rows = zip(found.boxes.tolist(), found.labels.tolist(), found.scores.tolist())
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(box, label, str(label), None, value, shift, shape)
                    for box, label, value in rows
                ]
            ]

    return Wrapped(load_at_init=False, confidence_threshold=0.01, device="cpu")


def against_sahi(folder: Path) -> None:
    from sahi.predict import get_sliced_prediction

    table: AnnotationTable = tables_at(folder / "data/mosaics")["val"]
    ours = Detector.load(folder / "parts", tiles=True)
    tiling = Tiling.of(ours.cfg).for_model(ours.model)
    width, height = tiling.grid(table.size(0), tiling.training_scale)[0].window[2:]
    wrapped, overlap = sahi_around(Detector.load(folder / "parts", tiles=False)), tiling.overlap

    def in_tiles(image: Any) -> Detections:
        found = ours.predict(image, 0)
        boxes = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
        return Detections(boxes, found.scores, found.labels)

    def sliced(image: Any, **merging: Any) -> Detections:
        shares = overlap / tiling.tile[1], overlap / tiling.tile[0]
        result = get_sliced_prediction(image, wrapped, height, width, *shares, verbose=0, **merging)
        rows = [
            (*p.bbox.to_xywh(), p.score.value, p.category.id) for p in result.object_prediction_list
        ]
        values = np.array(rows)
        return Detections(values[:, :4], values[:, 4], values[:, 5].astype(np.int64))

    by_nms = {"postprocess_type": "NMS", "postprocess_match_metric": "IOS"}
    sides = {"ours": in_tiles, "SAHI": sliced, "SAHI, NMS by IoS": lambda x: sliced(x, **by_nms)}
    found, seconds = {name: [] for name in sides}, dict.fromkeys(sides, 0.0)
    ours.predict(table.image(0)[:height, :width])
    for image in map(table.image, range(len(table))):
        for name, detect in sides.items():
            started = time.perf_counter()
            found[name].append(detect(image))
            seconds[name] += time.perf_counter() - started
    for name in sides:
        ap = score(TableDataset(table), found[name], ["bbox"], max_detections=10**5).metrics["bbox"]
        ratio = seconds[name] / seconds["ours"]
        print(f"{name}: AP50 {ap['AP50']:.3f}, AP {ap['AP']:.3f}, {ratio:.2f} of our time")


def large(folder: Path, sides: list[int]) -> None:
    """`maskrcnn predict` on a tiled TIFF that repeats one mosaic."""
    mosaic = tables_at(folder / "data/mosaics")["val"].image(0)
    for side in sides:
        path, steps = folder / f"{side}.tif", range(0, side, 512)
        rows, columns = (np.arange(512 * len(steps)) % length for length in mosaic.shape[:2])
        tiles = (mosaic[rows[y : y + 512]][:, columns[x : x + 512]] for y in steps for x in steps)
        tifffile.imwrite(
            path, tiles, shape=(side, side, 3), dtype="uint8", tile=(512, 512), compression="jpeg"
        )
        started, output = time.perf_counter(), folder / f"found_{side}"
        process = subprocess.Popen(
            [*COMMAND, "predict", folder / "parts", path, "--output", output]
        )
        peak, seconds = os.wait4(process.pid, 0)[2].ru_maxrss, time.perf_counter() - started
        each = seconds / side**2 * 1e6
        print(f"{side}x{side}: {peak * 1024e-9:.2f} GB, {seconds:.0f} s, {each:.2f} s a megapixel")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("accuracy", "sahi", "large"))
    parser.add_argument("--output", type=Path, default=Path("runs/tiles"))
    parser.add_argument("--minutes", type=float, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sides", type=int, nargs="+", default=[5_000, 20_000])
    arguments = parser.parse_args()
    if arguments.part == "accuracy":
        accuracy(arguments.output, arguments.minutes, arguments.seed)
    elif arguments.part == "sahi":
        against_sahi(arguments.output)
    else:
        large(arguments.output, arguments.sides)


if __name__ == "__main__":
    main()
