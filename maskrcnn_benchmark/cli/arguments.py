"""The commands and their flags. `run` names each command's function within this package."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import TypeAlias

from maskrcnn_benchmark import __version__
from maskrcnn_benchmark.utils import run_files
from maskrcnn_benchmark.utils.flags import Parser
from maskrcnn_benchmark.utils.logger import escaped

KEY = re.compile(r"[A-Z][A-Z0-9_]*(\.\w+)*")
"""The form of a config key, which tells it from a path."""
_OUTPUT_FORMATS = (
    "coco",
    "yolo",
    "yolo-obb",
    "dota",
    "voc",
    "cvat",
    "labelme",
    "label-studio",
    "masks",
    "geojson",
)

_Subparsers: TypeAlias = "argparse._SubParsersAction[Parser]"


def _add_command(
    commands: _Subparsers, name: str, run: str, summary: str
) -> argparse.ArgumentParser:
    """Add a subcommand. `run` names its function in this package, as in "check:run"."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run, opts=[])
    return parser


def _add_launched_command(
    commands: _Subparsers, name: str, run: str, summary: str
) -> argparse.ArgumentParser:
    """Add a subcommand that takes a config file and overrides, and may run on several ranks."""
    parser = _add_command(commands, name, run, summary)
    parser.add_argument(
        "--config-file", metavar="F", help="a YAML file, or a shipped config's name"
    )
    parser.add_argument(
        "--local-rank",
        "--local_rank",
        type=int,
        default=int(os.environ.get("LOCAL_RANK", 0)),
        metavar="N",
        help="set by the launcher",
    )
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")
    return parser


def _add_fork_flags(parser: argparse.ArgumentParser) -> None:
    """Add the training flags of NVIDIA's fork. Most are short for an override."""
    flags = parser.add_argument_group("flags of NVIDIA's fork")
    flags.add_argument("--amp", "--fp16", action="store_true", help="DTYPE float16")
    flags.add_argument("--max_steps", type=int, default=0, metavar="N", help="SOLVER.MAX_ITER N")
    flags.add_argument("--skip_checkpoint", action="store_true", help="SAVE_CHECKPOINTS False")
    flags.add_argument(
        "--json-summary", metavar="FILE", help=f"also write {run_files.SUMMARY} here"
    )


def _add_label_images_flag(parser: argparse.ArgumentParser) -> None:
    def count(text: str) -> int:
        """Parse a whole number, and refuse a negative one."""
        number = int(text)
        if number < 0:
            raise ValueError(text)
        return number

    parser.add_argument(
        "--label-images",
        type=count,
        metavar="N",
        help="seek label errors in N images of each set; default: 2000, or a minute's worth",
    )


def _add_data_flag(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--data", action="append", metavar="PATH", help=f"{text}; may be repeated")


def _add_report_command(commands: _Subparsers) -> None:
    summary = f"write a run's {run_files.REPORT}, or compare runs"
    parser = _add_command(commands, "report", "report:run", summary)
    parser.add_argument("folder", metavar="RUN", help="the folder of a run or of a test")
    parser.add_argument(
        "opts", nargs="*", metavar="RUN | KEY VALUE", help="runs to compare, then config overrides"
    )
    parser.add_argument("--output", metavar="DIR", help="for comparison.html; default: .")
    _add_label_images_flag(parser)


def _add_mlperf_command(commands: _Subparsers) -> None:
    summary = "train several seeds, check their MLPerf logs and print the time to train"
    add = _add_command(commands, "mlperf", "mlperf:run", summary).add_argument
    add("--config-file", required=True, metavar="F", help="such as mlperf/maskrcnn")
    add("--output", required=True, metavar="DIR", help="for results/, systems/ and runs/")
    add("--runs", type=int, default=5, metavar="N", help="default: 5")
    add("--system", metavar="FILE", help="JSON fields for the system description")
    add("--nproc-per-node", type=int, default=1, metavar="N", help="default: 1")
    add("--nnodes", type=int, default=1, metavar="N", help="default: 1")
    add("--node-rank", type=int, default=0, metavar="N", help="default: 0")
    add("--master-addr", metavar="HOST", help="the address of node 0")
    add("--master-port", type=int, default=29500, metavar="P", help="P and P + 1; default: 29500")
    add("opts", nargs="*", metavar="KEY VALUE", help="config overrides")


def _add_prepare_command(commands: _Subparsers) -> None:
    summary = "fetch a data set and lay it out for the shipped configs"
    parser = commands.add_parser("prepare", help=summary, description=summary)
    sets = parser.add_subparsers(required=True, metavar="DATASET")

    def add_data_set(name: str, summary: str, url: str) -> argparse.ArgumentParser:
        """Add the `prepare` subcommand of one data set, with --output and --url-base."""
        parser = _add_command(sets, name, f"prepare:{name}", summary)
        default = "default: %(default)s"
        parser.add_argument("--output", default=f"datasets/{name}", metavar="DIR", help=default)
        parser.add_argument("--url-base", default=url, metavar="URL", help=default)
        return parser

    coco = add_data_set("coco", "download and unpack COCO 2017", "http://images.cocodataset.org")
    coco.add_argument("--splits", nargs="+", choices=["train", "val"], default=["val", "train"])

    url = "https://storage.googleapis.com/openimages"
    openimages = add_data_set(
        "openimages", "write MLPerf's subset of Open Images as COCO JSON", url
    )
    add = openimages.add_argument
    add(
        "--splits",
        nargs="+",
        choices=["train", "validation"],
        help="default: those whose boxes are given, or else both",
    )
    for flag in ("--train-boxes", "--validation-boxes", "--class-file"):
        add(flag, metavar="CSV", help="default: download the official file")
    add("--classes", metavar="FILE", help="a name on each line; default: MLPerf's 264")
    add("--download-images", action="store_true", help="fetch the images that are missing")
    add(
        "--image-url-base",
        default="https://open-images-dataset.s3.amazonaws.com",
        metavar="URL",
        help="default: %(default)s",
    )
    add("--workers", type=int, default=16, metavar="N", help="images at a time; default: 16")


def _add_check_command(commands: _Subparsers) -> None:
    summary = "describe a data set, and list what training would repair or refuse"
    parser = _add_command(commands, "check", "check:run", summary)
    add = parser.add_argument
    add("path", nargs="*", metavar="PATH", help="annotation files, or data sets' folders")
    _add_data_flag(parser, "as PATH")
    add("--strict", action="store_true", help="refuse instead of repairing")
    add("--all-images", action="store_true", help="decode every image, however many there are")
    add("--json", action="store_true", help="print the whole result as JSON")
    add("opts", nargs="*", default=[], metavar="KEY VALUE", help="config overrides")


def _add_convert_command(commands: _Subparsers) -> None:
    parser = _add_command(commands, "convert", "convert:run", "write a data set in another format")
    add = parser.add_argument
    add("path", metavar="PATH", help="an annotation file, or a data set's folder")
    add(
        "--format",
        required=True,
        choices=_OUTPUT_FORMATS,
        metavar="NAME",
        help=", ".join(_OUTPUT_FORMATS),
    )
    add("--output", required=True, metavar="DIR", help="a new or empty folder")
    add("opts", nargs="*", default=[], metavar="KEY VALUE", help="config overrides")


def _add_tile_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    text = "detect in overlapping tiles; default: where the model's scale asks for it"
    add("--tiles", nargs=0, const=True, help=text)
    add("--no-tiles", dest="tiles", nargs=0, const=False, help="never detect in tiles")


def _add_runtime_flag(parser: argparse.ArgumentParser, purpose: str) -> None:
    names = "onnxruntime, onnxruntime:PROVIDER, openvino or openvino:DEVICE"
    parser.add_argument("--runtime", metavar="NAME", help=f"{purpose}: {names}")


def _add_predict_command(commands: _Subparsers) -> None:
    def threshold(text: str) -> float | str:
        """Parse a score threshold: a number, or "auto"."""
        return text if text == "auto" else float(text)

    summary = "find objects in images, folders and videos"
    parser = _add_command(commands, "predict", "predict:run", summary)
    add = parser.add_argument
    add("checkpoint", metavar="MODEL", help="a weights file, a run's folder, or an hf:// name")
    add("inputs", nargs="+", metavar="INPUT", help="an image, video, folder or annotation file")
    add("--output", required=True, metavar="DIR", help="for the results and the pictures")
    add(
        "--format",
        choices=_OUTPUT_FORMATS,
        metavar="NAME",
        help=f"also write the detections in this format: {', '.join(_OUTPUT_FORMATS)}",
    )
    add(
        "--threshold",
        type=threshold,
        default=0.5,
        metavar="T",
        help="the lowest score, or auto for the model's own for each class; default: 0.5",
    )
    add("--track", action="store_true", help="follow and count the objects in videos and stacks")
    add("--classes", metavar="NAME,NAME", help="keep only the objects of these classes")
    add("--every", type=int, default=1, metavar="N", help="read every Nth frame or page")
    _add_tile_flags(parser)
    add(
        "--draw",
        type=lambda text: text.split(","),
        metavar="PARTS",
        help="some of boxes,outlines,fills,keypoints,captions; default: all, or fewer in a crowd",
    )
    add("--no-pictures", action="store_true", help="draw nothing")
    add("--device", metavar="NAME", help="default: CUDA where present, else the CPU")
    _add_runtime_flag(parser, "what runs an ONNX file")
    add("--config-file", metavar="F", help="for a checkpoint that does not hold its config")
    add("opts", nargs="*", default=[], metavar="KEY VALUE", help="overrides, after --output DIR")


def _add_export_command(commands: _Subparsers) -> None:
    summary = "write a checkpoint as a checked ONNX model, or its weights as safetensors"
    parser = _add_command(commands, "export", "export:run", summary)
    add = parser.add_argument
    add("checkpoint", metavar="MODEL", help=f"such as {run_files.checkpoint_file(run_files.FINAL)}")
    add(
        "--output",
        required=True,
        metavar="FILE",
        help="ends in .onnx or .safetensors; for a Hub detector, also a new folder",
    )
    add("--image", metavar="FILE", help="check on this image instead of a generated one")
    add("--batch", action="store_true", help="take padded images and their sizes, not one image")
    add(
        "--static",
        type=int,
        nargs=2,
        metavar=("WIDTH", "HEIGHT"),
        help="fix every shape, for an input of this size",
    )
    _add_runtime_flag(parser, "where else to check the file, if not in OpenVINO")
    add("--int8", action="store_true", help="quantise for CPUs, and score the result")
    _add_data_flag(parser, "for --int8; default: the data of the model's run")
    add("--max-ap-loss", type=float, metavar="AP", help="what --int8 may cost; default: 0.01")
    add("--config-file", metavar="F", help="for weights that do not hold their config")
    add("opts", nargs="*", default=[], metavar="KEY VALUE", help="config overrides")


def _add_models_command(commands: _Subparsers) -> None:
    summary = "list published weights, with their task, COCO AP and licence"
    add = _add_command(commands, "models", "models:run", summary).add_argument
    add("word", nargs="?", default="", metavar="WORD", help="part of a name, task or licence")
    add("--json", action="store_true", help="print the list as JSON")


def _parser() -> argparse.ArgumentParser:
    """The parser of the `maskrcnn` command, with all its subcommands."""
    parser = Parser(prog="maskrcnn", description="Train and test object detectors.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = _add_launched_command(commands, "train", "runs:train", "train or resume, then test")
    _add_data_flag(train, "labelled images; needs no --config-file")
    train.add_argument("--skip-test", action="store_true", help="do not test the final model")
    _add_fork_flags(train)

    test = _add_launched_command(
        commands, "test", "test:run", "score a model, or a file of results"
    )
    test.usage = (
        "%(prog)s [MODEL | --results FILE] [--data PATH] [--output DIR] [--tiles] [KEY VALUE ...]"
    )
    test.epilog = (
        "MODEL is a run's folder (its best model), a weights file, an ONNX file or a name."
    )
    _add_tile_flags(test)
    _add_runtime_flag(test, "what runs an ONNX file")
    test.add_argument("--results", metavar="FILE", help="any tool's detections, in COCO's form")
    test.add_argument("--output", metavar="DIR", help="default: a new folder beside the model")
    _add_data_flag(test, "score on its validation and test splits")
    test.add_argument(
        "--ckpt", metavar="FILE", help="as MODEL; default: the last one in OUTPUT_DIR"
    )
    _add_label_images_flag(test)

    timing = _add_launched_command(
        commands, "benchmark", "benchmark:run", "time steps and project the run"
    )
    timing.add_argument("--steps", type=int, default=20, metavar="N", help="default: 20")
    timing.add_argument(
        "--synthetic",
        action="store_true",
        help="read no data, and weights only if they bring the model",
    )

    demo = _add_command(commands, "demo", "demo:run", "train a small model on generated shapes")
    demo.add_argument("--output", default="runs/demo", metavar="DIR", help="default: runs/demo")
    demo.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")

    _add_predict_command(commands)
    _add_report_command(commands)
    _add_check_command(commands)
    _add_convert_command(commands)
    _add_export_command(commands)
    _add_models_command(commands)
    _add_mlperf_command(commands)
    _add_prepare_command(commands)
    _add_command(commands, "doctor", "doctor:run", "show the devices, precision and kernels in use")
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, or exit with its usage. The overrides end up in `opts`."""
    parser = _parser()
    words = list(argv)
    if len(words) > 1 and words[0].startswith(("--local-rank=", "--local_rank=")):
        words[:2] = words[1], words[0]  # torch.distributed.launch puts it before the command
    arguments, rest = parser.parse_known_args(words)
    # Overrides after a flag, and values such as -1e-3, are left over.
    # So are all overrides, where a flag stands between them and a path.
    takes_overrides = arguments.opts or any(
        name in arguments for name in ("checkpoint", "path", "ckpt", "folder")
    )
    unknown = [word for word in rest if word.startswith("--") or not takes_overrides]
    if unknown:
        parser.error(f"unrecognized arguments: {escaped(' '.join(unknown))}")
    arguments.opts = [*arguments.opts, *rest]
    if getattr(arguments, "tiles", None) is not None:
        arguments.opts += ["TEST.TILES", "always" if arguments.tiles else "never"]
    _separate_positionals(arguments)
    return arguments


def _separate_positionals(arguments: argparse.Namespace) -> None:
    """Move the paths that argparse cannot tell from KEY VALUE overrides out of `opts`.

    They become `model` for `test`, `other_runs` for `report`, and `paths` for `check`.
    """
    words = arguments.opts
    if arguments.run == "test:run":
        arguments.model = words.pop(0) if words and _starts_with_model(words) else None
    elif arguments.run == "report:run":
        arguments.other_runs = []
        while words and (os.path.isdir(words[0]) or not KEY.fullmatch(words[0])):
            arguments.other_runs.append(words.pop(0))
    elif arguments.run == "check:run":
        paths = list(arguments.data or ())
        words = [*arguments.path, *words]
        # The overrides begin at the first word that looks like a key, and names no file.
        while words and (not paths or not KEY.fullmatch(words[0]) or os.path.exists(words[0])):
            paths.append(words.pop(0))
        arguments.paths = paths
        arguments.opts = words


def _starts_with_model(words: Sequence[str]) -> bool:
    """Whether the first word after `maskrcnn test` is MODEL, and not the key of an override."""
    if not KEY.fullmatch(words[0]):
        return True
    return len(words) % 2 == 1 and os.path.exists(words[0])
