"""The flags of MLPerf's RetinaNet reference, as a `maskrcnn` command."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from maskrcnn_benchmark.utils import run_files, slurm
from maskrcnn_benchmark.utils.flags import Parser

_KEYS = {
    "--lr": (float, "SOLVER.BASE_LR"),
    "--warmup-epochs": (int, "SOLVER.WARMUP_EPOCHS"),
    "--warmup-factor": (float, "SOLVER.WARMUP_FACTOR"),
    "--epochs": (int, "SOLVER.MAX_EPOCHS"),
    "--target-map": (float, "MLPERF.MIN_BBOX_MAP"),
    "--seed": (int, "SEED"),
    "--output-dir": (str, "OUTPUT_DIR"),
}


def _parser() -> argparse.ArgumentParser:
    """A parser of the flags that the reference's training script takes."""
    parser = Parser(description="Train mlperf/retinanet.", allow_abbrev=False)
    add = parser.add_argument
    for flag, (kind, key) in _KEYS.items():
        add(flag, type=kind, dest=key, metavar="X", help=key)
    add("--backbone", choices=["resnext50_32x4d"], help="set MODEL keys for another")
    add("--trainable-backbone-layers", type=int, choices=range(6), default=3)
    add("--dataset", choices=["openimages-mlperf"])
    add("--data-path", metavar="DIR", help="holds train/ and validation/")
    add("--image-size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"))
    add("--batch-size", type=int, default=2, metavar="N", help="per process; default: 2")
    add("--eval-batch-size", type=int, metavar="N", help="per process; default: --batch-size")
    add("--no-amp", action="store_true", help="DTYPE float32")
    add("--resume", metavar="FILE", help="a checkpoint to continue from, or to test")
    add("--test-only", action="store_true")
    add("--local-rank", "--local_rank", default=os.environ.get("LOCAL_RANK", "0"), metavar="N")
    add("opts", nargs="*", metavar="KEY VALUE", help="config overrides")
    return parser


def _run_of(checkpoint: Path, output: str | None) -> Path:
    """The folder of the run to resume, which continues there from its newest checkpoint."""
    folder = checkpoint.parent
    marker = folder / run_files.LAST_CHECKPOINT
    newest = Path(marker.read_text(encoding="utf-8").strip()).name if marker.is_file() else None
    if newest != checkpoint.name:
        _parser().error(
            f"--resume takes the checkpoint that {marker} names. "
            f"To start a new run from {checkpoint}, give it as MODEL.WEIGHT."
        )
    if output and Path(output).expanduser().resolve() != folder.resolve():
        _parser().error(f"--resume continues in {folder}. Leave --output-dir out.")
    return folder


def translate(argv: Sequence[str]) -> list[str]:
    """Turn the reference's command line into the arguments of `maskrcnn`."""
    slurm.export_ranks()
    flags = _parser().parse_intermixed_args(argv)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    keys: dict[str, object] = {key: getattr(flags, key) for _, key in _KEYS.values()}
    keys["SOLVER.IMS_PER_BATCH"] = flags.batch_size * ranks
    keys["TEST.IMS_PER_BATCH"] = (flags.eval_batch_size or flags.batch_size) * ranks
    keys["MODEL.BACKBONE.FREEZE_CONV_BODY_AT"] = 5 - flags.trainable_backbone_layers
    keys["INPUT.FIXED_SIZE"] = flags.image_size
    keys["DTYPE"] = "float32" if flags.no_amp else None
    if keys["SOLVER.WARMUP_EPOCHS"] == 0:
        keys["SOLVER.WARMUP_ITERS"] = 0
    if flags.data_path:
        for key, split in ("DATASETS.TRAIN", "train"), ("DATASETS.TEST", "validation"):
            keys[key] = [str(Path(flags.data_path, split, "labels/openimages-mlperf.json"))]
    command = ["test" if flags.test_only else "train", "--config-file=mlperf/retinanet"]
    command.append(f"--local-rank={flags.local_rank}")
    if flags.resume and flags.test_only:
        command.append(f"--ckpt={flags.resume}")
    elif flags.resume:
        keys["OUTPUT_DIR"] = _run_of(Path(flags.resume).expanduser(), flags.OUTPUT_DIR)
    for key, value in keys.items():
        if value is not None:
            command += [key, str(value)]
    return command + flags.opts
