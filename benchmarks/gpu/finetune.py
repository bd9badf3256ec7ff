"""Fine-tune as a user does: train, be killed, resume, test and predict.

The run takes three minutes on the balloons, from ImageNet's ResNet-50. Without the balloons, the
demo's model learns generated shapes from scratch. A CPU takes a few tiny steps, and needs no AP.
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from timing import SHARED

from gpu.findings import Findings, stage_parser
from gpu.stages import BALLOONS, CHECKOUT, RESNET_50, RESNET_50_ON_HUB
from maskrcnn_benchmark import cli
from maskrcnn_benchmark.data.preparation.shapes import write_shapes
from maskrcnn_benchmark.reporting.history import read_summary

_LEAST_MASK_AP = {"balloons": 0.70, "generated": 0.40}
_PRECISIONS_DIFFER = 0.03
"""How far the run's mask AP may lie from that of `maskrcnn test`, in either precision."""
_TINY = {
    "INPUT.MIN_SIZE_TEST": 64,
    "INPUT.MAX_SIZE_TEST": 96,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 8,
    "INPUT.MIN_SIZE_TRAIN": [64],
    "INPUT.MAX_SIZE_TRAIN": 96,
    "INPUT.CROP_SIZE": [64, 64],
    "MODEL.ROI_HEADS.PADDING": "keep",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4,
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 32,
    "MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 4,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 6,
    "SOLVER.CHECKPOINT_PERIOD": 2,
    "SOLVER.EVALUATIONS": 1,
    "SOLVER.GRAPH_SHAPES": 1,
    "SOLVER.LOG_PERIOD": 1,
    "TEST.TILES": "never",
}


def choose_data(folder: Path, on_gpu: bool) -> tuple[str, Path, list[Any]]:
    """The data's name, its folder, and the words that choose the model for it."""
    if (SHARED / BALLOONS).exists():
        packed = SHARED / RESNET_50
        weights = packed if packed.exists() else f"hf://{RESNET_50_ON_HUB}"
        return "balloons", SHARED / BALLOONS, ["MODEL.WEIGHT", weights, "SOLVER.MAX_MINUTES", 3]
    images = (1000, 100) if on_gpu else (8, 4)
    write_shapes(folder / "shapes", *images)
    words = ["--config-file", "quickstart", "SOLVER.CHECKPOINT_PERIOD", 100]
    return "generated", folder / "shapes", words


def command_line(words: list[Any]) -> list[str]:
    """Under this command, a CPU captures into the stand-in, and a GPU into real graphs."""
    print("$ maskrcnn", *words)
    return [sys.executable, str(CHECKOUT / "tests/stand_in.py"), *map(str, words)]


def maskrcnn(*words: Any) -> None:
    """Run a command in this process, which saves the seconds that importing takes."""
    print("$ maskrcnn", *words)
    cli.main([str(word) for word in words])


def train_until_saved(words: list[Any], run: Path) -> None:
    """Kill the run as soon as it has written a checkpoint."""
    with subprocess.Popen(command_line(words)) as process:
        while not (run / "last_checkpoint").exists():
            if process.poll() is not None:
                sys.exit(f"Training ended with {process.returncode} before its first checkpoint.")
            time.sleep(0.02)
        process.kill()


def mask_ap(results: dict[str, Any]) -> float:
    return round(next(iter(results.values()))["segm"]["AP"], 4)


def judge_run(run: Path, findings: Findings) -> float:
    """Record how the run went. Returns the mask AP of its best model."""
    summary = read_summary(run)
    log = (run / "log.txt").read_text("utf-8")
    mebibytes = max(map(int, re.findall(r"max mem: (\d+)", log)))
    found = mask_ap(summary["best"] or summary["results"])
    findings.add(
        mask_ap=found,
        steps=summary["iteration"],
        images_per_second=round(summary["images_per_second"], 2),
        preparation_seconds=round(summary["preparation_seconds"], 1),
        memory_gib=round(mebibytes / 1024, 2),
        summary=summary,
    )
    graphs = summary["graphs"]
    findings.expect(graphs["captured"], f"Not captured: {graphs['reason']}")
    findings.expect(summary["operators"] == "native", "The kernels were not native.")
    findings.expect("Resuming after" in log, "The run did not resume.")
    return found


def main() -> None:
    arguments = stage_parser(__doc__).parse_args()
    folder = arguments.folder
    findings = Findings(folder)
    on_gpu = arguments.device == "cuda"
    name, data, model = choose_data(folder, on_gpu)
    findings.add(data=name)
    run = folder / "run"
    on_device = ["MODEL.DEVICE", arguments.device]
    train = ["train", "--data", data, *model, *on_device, "OUTPUT_DIR", run, "SEED", 0]
    if not on_gpu:
        train += [word for pair in _TINY.items() for word in pair]
    train_until_saved(train, run)
    findings.expect(not (run / "model_final.pth").exists(), "The run ended before the kill.")
    subprocess.run(command_line(train), check=True)
    trained = judge_run(run, findings)
    least = _LEAST_MASK_AP[name] if on_gpu else 0
    findings.expect(trained >= least, f"The mask AP is {trained}, which is below {least}.")

    for precision in "auto", "float32":
        scores = folder / f"test_{precision}"
        test = ["test", run, "--data", data, "--output", scores, "--label-images", 0]
        maskrcnn(*test, *on_device, "DTYPE", precision)
        tested = mask_ap(read_summary(scores)["results"])
        findings.add(**{f"mask_ap_in_{precision}": tested})
        is_alike = abs(tested - trained) <= _PRECISIONS_DIFFER
        findings.expect(is_alike, f"With DTYPE {precision}, `test` gives mask AP {tested}.")

    images = sorted((data / "val").glob("*.jpg"))[: 12 if on_gpu else 1]
    threshold = 0.5 if on_gpu else 0
    for tiles in "no-tiles", "tiles":
        output = folder / tiles
        predict = ["predict", run, *images, "--output", output, "--threshold", threshold]
        maskrcnn(*predict, f"--{tiles}", "--device", arguments.device)
        detections = len(json.loads((output / "predictions.json").read_bytes()))
        findings.add(**{f"detections_{tiles.replace('-', '_')}": detections})
        findings.expect(detections > 0, f"`predict --{tiles}` found nothing.")
    findings.end()


if __name__ == "__main__":
    main()
