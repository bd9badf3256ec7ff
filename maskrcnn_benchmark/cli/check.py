"""`maskrcnn check`: what a data set holds, and what a run would repair or refuse."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator

from rich.cells import cell_len

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.checks.overview import Contents, SetCheck, check_data
from maskrcnn_benchmark.data.checks.validation import EVERYTHING, THOROUGH
from maskrcnn_benchmark.data.formats.entries import find_splits, has_labels
from maskrcnn_benchmark.data.splits import HOLD_OUT
from maskrcnn_benchmark.errors import InputError

_LISTED = 20


def run(arguments: Namespace) -> None:
    splits = find_splits(arguments.path)
    unlabelled = [split for split in list(splits)[1:] if not has_labels(splits[split])]
    splits = {split: entry for split, entry in splits.items() if split not in unlabelled}
    cfg = load_config(None, [*arguments.opts, *["DATALOADER.STRICT", True] * arguments.strict])
    cfg.DATASETS.TRAIN = tuple(entry for split, entry in splits.items() if split == "train")
    cfg.DATASETS.TEST = tuple(entry for split, entry in splits.items() if split != "train")
    result = check_data(cfg, EVERYTHING if arguments.all_images else THOROUGH)
    if arguments.json:
        print(json.dumps(result, indent=1))
    else:
        for split, found in zip(splits, result["sets"], strict=True):
            print(*map(_printable, _lines(split, found)), "", sep="\n")
        for split in unlabelled:
            print(f"{split}: has no labels, and is not used.")
        if "train" in splits and "val" not in splits:
            print(f"Without a validation split, `train --data` holds out {HOLD_OUT:.0%} for one.")
    if not result["ok"]:
        raise InputError(f"Training would refuse {arguments.path}. Correct the errors listed.")
    if not arguments.json:
        print("Training would accept this data.")


def _lines(split: str, found: SetCheck) -> Iterator[str]:
    yield f"{split}: {found['entry']}"
    if found["contents"]:
        yield from (f"  {line}" for line in _describe(found["contents"]))
    for finding in found["findings"]:
        cases = finding["cases"]
        if finding["level"] == "note":
            yield f"  note: {Finding(**finding)}"
            continue
        yield f"  {finding['level']}: {finding['what']}{f' ({len(cases)})' if cases else ''}"
        yield from (f"    {case}" for case in cases[:_LISTED])
        if len(cases) > _LISTED:
            yield f"    and {len(cases) - _LISTED} more, which --json lists"


def _describe(contents: Contents) -> Iterator[str]:
    yield "{images} images in {image_folder}, {images_used} of them used".format_map(contents)
    if contents["images_decoded"] < contents["images_used"]:
        sampled = "{images_opened} opened and {images_decoded} decoded".format_map(contents)
        yield f"{sampled}; --all-images decodes the rest"
    yield (
        "{objects} objects, up to {most_objects} in an image: {masks} with a mask, "
        "{crowds} crowds or difficult, {keypoints} keypoints each"
    ).format_map(contents)
    for name, (least, median, most) in contents["sizes"].items():
        yield f"{name}: {least} to {most} pixels, median {median}"
    used = {name: counts for name, counts in contents["classes"].items() if counts["objects"]}
    if used:
        rows = [("class", [*next(iter(used.values()))])]
        rows += [(name, [*map(str, counts.values())]) for name, counts in used.items()]
        width = max(cell_len(name) for name, _ in rows)
        for name, cells in rows:
            yield name + " " * (width - cell_len(name)) + "".join(f"{cell:>9}" for cell in cells)


def _printable(line: str) -> str:
    """A line break or a terminal's escape code in a name is shown, not obeyed."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)
