"""The AP that `maskrcnn train --data` reaches in a time budget, for each data set and start.

Runs are kept under `--output`, and a finished one is not repeated. Delete that folder after a
change to the code.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import generated
import numpy as np
import pycocotools.mask
import release
from pycocotools.coco import COCO
from timing import CPU, SHARED, describe

REAL = {
    "balloon": SHARED / "data/balloon",
    "bccd": SHARED / "data/bccd_voc",
    "nuclei": SHARED / "data/nuclei",
}
_DETR = ["MODEL.WEIGHT", "hf://facebook/detr-resnet-50"]
_STARTS = {
    "resnet18": ["MODEL.WEIGHT", "hf://timm/resnet18.a1_in1k"],
    "resnet50": ["MODEL.WEIGHT", "hf://timm/resnet50.a1_in1k"],
    "convnext": [
        *("MODEL.WEIGHT", "hf://timm/convnext_tiny.fb_in1k"),
        *("MODEL.BACKBONE.CONV_BODY", "timm/convnext_tiny"),
    ],
    "detr": _DETR,
    "detr-boxes": [*_DETR, "MODEL.MASK_ON", "False"],
}
_SECOND_ROUND = "second-round"
"""The start from a model that ResNet-18 gave in five minutes on other data."""
_TITLES = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "convnext": "ConvNeXt-Tiny",
    "detr": "DETR",
    "detr-boxes": "DETR without masks",
    _SECOND_ROUND: "A model of other data",
}
_THRESHOLD = 0.5
"""The default of `maskrcnn predict`."""


def fine_tune(data: Path, folder: Path, settings: list[Any], tree: Path = release.CHECKOUT) -> dict:
    """The summary of a run by the code in `tree`. It is only read if `folder` has the run."""
    if not folder.is_dir():
        with _written_whole(folder) as partial:
            _command(tree, "train", "--data", data.resolve(), *settings, "OUTPUT_DIR", partial)
    return _summary(folder)


def last_scores(summary: dict) -> dict[str, dict[str, float]]:
    """The last model's metrics by task on the validation set, which precedes any test set."""
    return next(iter(summary["results"].values()))


@contextmanager
def _written_whole(folder: Path) -> Iterator[Path]:
    """A path to fill, which becomes `folder` only if the block ends well."""
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    partial.rename(folder)


def _command(tree: Path, *words: Any) -> None:
    command = [sys.executable, "-m", "maskrcnn_benchmark", *map(str, words)]
    done = subprocess.run(command, cwd=tree, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def _pixel_iou(truth_file: Path, run: Path) -> float:
    """The IoU of all pixels that `predict` would mark with all that are labelled."""
    truth = COCO()
    truth.dataset = json.loads(truth_file.read_bytes())
    truth.createIndex()
    (results,) = run.glob("inference/*/segm.json")
    found = [one for one in json.loads(results.read_bytes()) if one["score"] >= _THRESHOLD]
    both = either = 0
    for image in truth.imgs.values():
        labelled, marked = np.zeros((2, image["height"], image["width"]), bool)
        for one in truth.imgToAnns[image["id"]]:
            labelled |= truth.annToMask(one) > 0
        for one in found:
            if one["image_id"] == image["id"]:
                marked |= pycocotools.mask.decode(one["segmentation"]) > 0
        both += np.sum(labelled & marked)
        either += np.sum(labelled | marked)
    return float(both / either)


@dataclass(frozen=True)
class Bench:
    output: Path
    commit: str | None

    def data(self, name: str) -> Path:
        folder = REAL.get(name, self.output / "data" / name)
        if name not in REAL and not folder.is_dir():
            with _written_whole(folder) as partial:
                generated.write(name, partial)
        return folder

    def tree(self) -> Path:
        if not self.commit:
            return release.CHECKOUT
        folder = self.output / self.commit / "source"
        if not folder.is_dir():
            with _written_whole(folder) as partial:
                release.unpack(self.commit, partial)
        return folder

    def run(self, data: str, start: str, minutes: float, seed: int) -> Path:
        """The folder of this run, once it has ended."""
        if start == _SECOND_ROUND:
            first = self.run("tall" if data == "many" else "many", "resnet18", 5, 0)
            weights = ["MODEL.WEIGHT", first / "model_final.pth"]
        else:
            weights = _STARTS[start]
        folder = self.output / (self.commit or "tree") / f"{data}_{start}_{minutes:g}_{seed}"
        settings = [*weights, "SOLVER.MAX_MINUTES", minutes, "SEED", seed]
        fine_tune(self.data(data), folder, settings, self.tree())
        return folder

    def with_original_pasting(self, run: Path) -> float:
        """The mask AP of the run's last model, if masks are pasted as the original did it."""
        folder = run.with_name(f"{run.name}_pasted")
        if not (folder / "summary.json").is_file():
            pasting = ["MODEL.ROI_MASK_HEAD.ORIGINAL_PASTING", True]
            _command(self.tree(), "test", run / "model_final.pth", "--output", folder, *pasting)
        return last_scores(_summary(folder))["segm"]["AP"]


def _summary(folder: Path) -> dict:
    return json.loads((folder / "summary.json").read_bytes())


def _main_ap(run: Path) -> tuple[str, float]:
    """The name and the value of the last model's mask AP, or without masks of its box AP."""
    tasks = last_scores(_summary(run))
    return ("mask AP", tasks["segm"]["AP"]) if "segm" in tasks else ("box AP", tasks["bbox"]["AP"])


def _described(bench: Bench, data: str, run: Path, with_pasting: bool) -> str:
    summary = _summary(run)
    tasks = last_scores(summary)
    parts = [f"{summary['iteration']} steps", f"box AP {tasks['bbox']['AP']:.3f}"]
    if "mAP" in tasks["bbox"]:
        parts.append(f"VOC's mAP {tasks['bbox']['mAP']:.3f}")
    if "segm" in tasks:
        parts.append(f"mask AP {tasks['segm']['AP']:.3f}")
        if with_pasting:
            parts.append(f"{bench.with_original_pasting(run):.3f} with the original's pasting")
    if data == "curves" and "segm" in tasks:
        truth = bench.data(data) / "annotations/instances_val.json"
        parts.append(f"pixel IoU {_pixel_iou(truth, run):.3f}")
    return ", ".join(parts)


def _plot(lines: dict[str, dict[float, float]], data: str, file: Path) -> None:
    """Draw each line's AP against the minutes."""
    from matplotlib import pyplot  # Only a plot needs it.

    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "accuracy"}):
        figure, axes = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
        for (title, scores), marker in zip(lines.items(), "os^Dvx"):
            axes.plot(list(scores), list(scores.values()), marker=marker, label=title)
        minutes = sorted({budget for scores in lines.values() for budget in scores})
        axes.set(xscale="log", xlabel="Time budget in minutes", ylabel=f"AP on {data}")
        axes.set_xticks(minutes, [f"{budget:g}" for budget in minutes])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(title="Start")
        figure.savefig(
            file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=[*REAL, *generated.KINDS], default=["balloon"])
    parser.add_argument("--starts", nargs="+", choices=_TITLES, default=["resnet18"])
    parser.add_argument("--minutes", nargs="+", type=float, default=[1, 2, 5, 10])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--commit", help="train with its code, in place of the working tree's")
    parser.add_argument("--pasting", action="store_true", help="also score the original's pasting")
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--plot", type=Path, help="an image file, for the means of one data set")
    arguments = parser.parse_args()
    if arguments.plot and len(arguments.data) > 1:
        parser.error("--plot shows one data set. Give only one with --data.")
    bench = Bench(arguments.output.resolve(), arguments.commit)
    print(describe(CPU), flush=True)
    lines: dict[str, dict[float, float]] = defaultdict(dict)
    budgets = sorted(arguments.minutes)
    for data, start, minutes in product(arguments.data, arguments.starts, budgets):
        scores = []
        for seed in arguments.seeds:
            run = bench.run(data, start, minutes, seed)
            metric, score = _main_ap(run)
            scores.append(score)
            line = _described(bench, data, run, arguments.pasting)
            print(f"{data}, {start}, {minutes:g} min, seed {seed}: {line}", flush=True)
        lines[f"{_TITLES[start]}, {metric}"][minutes] = fmean(scores)
    if arguments.plot:
        _plot(lines, arguments.data[0], arguments.plot)


if __name__ == "__main__":
    main()
