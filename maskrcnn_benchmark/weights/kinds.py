"""Error messages that say what a file is, when it was given as weights and is something else."""

import codecs
import re
import zipfile
from pathlib import Path

from maskrcnn_benchmark.utils import run_files

_WEIGHTS = f"Name a weights file, such as a run's {run_files.checkpoint_file(run_files.BEST)}."
_DATA = f"Unpack it. Data goes to --data. {_WEIGHTS}"
_HEAD = 4096
"""How many of a file's first bytes are looked at."""
_SIGNATURES = {
    rb"\Z": "empty. Download or copy it again.",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`.",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|RIFF.{4}WEBP": (
        f"an image. {_WEIGHTS}"
    ),
    rb".{4}ftyp|\x1aE\xdf\xa3|RIFF.{4}AVI ": f"a video or an image. {_WEIGHTS}",
    rb".{257}ustar": f"a tar archive. {_DATA}",
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!|\(\xb5/\xfd": (
        f"a compressed archive. {_DATA}"
    ),
}
_ONNX = rb"\x08[\x01-\x20](?:\x12.[ -~]|:)"
"""A model starts with its IR version, and then its producer's name or its graph."""
_PREDICTIONS = f"holds the predictions of a test, not weights. {_WEIGHTS}"
_OBJECTS = {
    r"maskrcnn_benchmark\.structures\.": _PREDICTIONS,
    r"ultralytics\.|models\.(yolo|common)\.": (
        "is a YOLO model of Ultralytics, which this project cannot run or start from. "
        "Train on its data set with `maskrcnn train --data`."
    ),
}


def other_kind(path: Path, onnx: bool = False) -> str:
    """An error message from the file's first bytes, or "" if it may be damaged weights.

    `onnx` tells whether an ONNX model was expected.
    """
    with open(path, "rb") as file:
        head = file.read(_HEAD)
    if not onnx and re.match(_ONNX, head, re.DOTALL):
        return (
            f"{path} is an ONNX model, which serves only as the MODEL of predict and test, under "
            "a name that ends in .onnx. Name the checkpoint that it was exported from."
        )
    known = (kind for start, kind in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    kind = next(known, "") or _kind_of_text(head)
    return f"{path} is {kind}" if kind else ""


def _kind_of_text(head: bytes) -> str:
    """What kind of text file starts with these bytes, with a remedy, or "" if it is no text."""
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head).strip()
    except UnicodeDecodeError:
        return ""
    is_binary = re.search(r"[\0-\x08]", text)
    is_text_pickle = re.match(r"\(dp\d|c[\w.]+\n\w+\n", text)
    if is_binary or is_text_pickle:
        return ""
    if re.search(r"\A<.*?(?:html|title|body|error)\b", text, re.DOTALL | re.IGNORECASE):
        return "a web page, such as a server's error or login page. Download the weights by hand."
    if text.startswith(("{", "[", "<")):
        language = "an XML" if text[0] == "<" else "a JSON"
        return f"{language} file. Labels go to --data. {_WEIGHTS}"
    if re.search(r"^[\w.-]+:(?:\s|\Z)", text, re.MULTILINE):
        return f"a YAML file. A config goes to --config-file, and data to --data. {_WEIGHTS}"
    return f"a text file. {_WEIGHTS}"


def other_archive(path: Path, archive: zipfile.ZipFile) -> str:
    """An error message for a ZIP archive, or "" if it is one that `torch.save` wrote."""
    records = {name.partition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in records:
        return (
            f"{path} is a TorchScript model. Name the checkpoint that it was made from, or save "
            "its weights with torch.save(torch.jit.load(...).state_dict(), ...)."
        )
    # One damaged name does not make a checkpoint something else.
    is_torch = "data.pkl" in records or {"version", "data/0"} <= records
    return "" if is_torch else f"{path} is a ZIP archive. {_DATA}"


def other_objects(path: Path, name: str) -> str:
    """An error message for a pickle that holds an object of the class `name`."""
    known = (kind for start, kind in _OBJECTS.items() if re.match(start, name))
    return f"{path} " + next(
        known,
        f"holds Python objects ({name}), and loading those could run code. "
        "Save the weights alone, with torch.save(model.state_dict(), ...).",
    )


def other_content(path: Path, content: object) -> str:
    """An error message for a file that was read as `content`, which holds no weights."""
    # A classifier's predictions are a list of labels for each image.
    if isinstance(content, list) and content and all(isinstance(x, list) for x in content):
        return f"{path} {_PREDICTIONS}"
    return f"{path} holds neither a checkpoint nor a state dict. {_WEIGHTS}"
