"""`maskrcnn check`: what a data set holds, and what a run would repair or refuse."""

import json
from argparse import Namespace
from collections.abc import Iterator

from rich.cells import cell_len

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.checks.classifier_data import check_classifier_data
from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.checks.overview import Contents, SetCheck, check_given, verdict
from maskrcnn_benchmark.data.checks.validation import EVERYTHING, THOROUGH
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.given_data import GivenData, classifier_folders, paths_of
from maskrcnn_benchmark.data.splits import parse_entry
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.logger import printable

_MAX_LISTED_CASES = 20


def run(arguments: Namespace) -> None:
    """Print what the data holds and what is wrong with it. Fail if training would refuse it."""
    if not arguments.paths:
        raise InputError("There is nothing to check. Name an annotation file or a folder.")
    paths = paths_of(arguments.paths)
    # As in the recipes that `train --data` chooses.
    cfg = load_config(None, ["DATALOADER.KEEP_EMPTY_IMAGES", True, *arguments.opts])
    if arguments.strict:
        cfg = cfg.replaced({"DATALOADER.STRICT": True})
    budget = EVERYTHING if arguments.all_images else THOROUGH
    given = None
    with reading_once():
        folders = {path: classifier_folders(path) for path in paths}
        folders_of_classifiers = {path: splits for path, splits in folders.items() if splits}
        if len(folders_of_classifiers) == len(paths):
            checks = (
                check_classifier_data(parse_entry(path)[0], splits, cfg, budget)
                for path, splits in folders_of_classifiers.items()
            )
            result = verdict([found for check in checks for found in check["sets"]])
        else:
            given = GivenData.at(paths, cfg)
            result = check_given(given, cfg, budget)
    if arguments.json:
        print(json.dumps(result, indent=1))
    else:
        for found in result["sets"]:
            for line in _lines(found):
                print(printable(line))
            print()
        if given is None:
            print("This is a classifier's data. Train on it with a --config-file in pretrain/.")
        elif result["ok"] and given.to_divide():
            held = sum(given.held_counts().values())
            print(f"Without a validation split, `train --data` holds out {held} image(s) for one.")
            if not held:
                print("Near copies, frames of one video and unchanged pre-labels give no hold-out.")
    if not result["ok"]:
        raise InputError(f"Training would refuse {', '.join(paths)}. Correct the errors listed.")
    if not arguments.json:
        print("Training would accept this data.")


def _lines(found: SetCheck) -> Iterator[str]:
    """The lines to print for one split: its name, its contents and the findings."""
    yield f"{found['name']}: {found['entry']}"
    if found["contents"]:
        yield from (f"  {line}" for line in _describe(found["contents"]))
    for finding in found["findings"]:
        cases = finding["cases"]
        if finding["level"] == "note":
            yield f"  note: {Finding(**finding)}"
            continue
        count = f" ({len(cases)})" if cases else ""
        yield f"  {finding['level']}: {finding['what']}{count}"
        yield from (f"    {case}" for case in cases[:_MAX_LISTED_CASES])
        if len(cases) > _MAX_LISTED_CASES:
            yield f"    and {len(cases) - _MAX_LISTED_CASES} more, which --json lists"


def _describe(contents: Contents) -> Iterator[str]:
    """The lines that count a split's images and objects, and a table of its classes."""
    yield "{images} images in {image_folder}, {images_used} of them used".format_map(contents)
    if contents["images_decoded"] < contents["images_used"]:
        sampled = "{images_opened} opened and {images_decoded} decoded".format_map(contents)
        yield f"{sampled}; --all-images decodes the rest"
    if contents.get("images_prelabelled"):
        yield "{images_prelabelled} with pre-labels that nobody has changed".format_map(contents)
    used = {name: counts for name, counts in contents["classes"].items() if counts["images"]}
    if contents["objects"] or not used:  # A classifier's images have a class, but no objects.
        shapes = "all rotated boxes" if contents.get("rotated") else "{masks} with a mask"
        yield (
            "{objects} objects, up to {most_objects} in an image: " + shapes + ", "
            "{crowds} crowds or difficult, {keypoints} keypoints each"
        ).format_map(contents)
    for name, (least, median, most) in contents["sizes"].items():
        yield f"{name}: {least} to {most} pixels, median {median}"
    if used:
        column_names = list(next(iter(used.values())))
        rows = [("class", column_names)]
        rows += [(name, list(map(str, counts.values()))) for name, counts in used.items()]
        width = max(cell_len(name) for name, _ in rows)
        for name, cells in rows:
            yield name + " " * (width - cell_len(name)) + "".join(f"{cell:>9}" for cell in cells)
