"""What is wrong with a data set. Runs and `maskrcnn check` apply these same tests."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.checks.backgrounds import backgrounds_as_objects
from maskrcnn_benchmark.data.checks.box_forms import corner_boxes, normalised_boxes
from maskrcnn_benchmark.data.checks.findings import Finding, examples
from maskrcnn_benchmark.data.checks.ledger import too_many_unread
from maskrcnn_benchmark.data.checks.unknown_classes import find_unknown_classes
from maskrcnn_benchmark.data.datasets import COCODataset, PascalVOCDataset, TableDataset
from maskrcnn_benchmark.data.formats.image_places import missing_images, top_of, usual_folders
from maskrcnn_benchmark.data.formats.image_search import namesakes_below
from maskrcnn_benchmark.data.formats.parsing import folded
from maskrcnn_benchmark.data.keypoint_lists import are_displaced
from maskrcnn_benchmark.data.media.images import check_image, patches, read_values
from maskrcnn_benchmark.data.media.intensities import misfit, to_bytes
from maskrcnn_benchmark.data.table import AnnotationTable, take_pieces
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.classes import near_names
from maskrcnn_benchmark.utils.threads import thread_map

_THREADS = 4
_MANY_CROWDS = 0.05
_DARK = 16
_IMAGE_WARNINGS = {
    "dark": "image is nearly black",
    "misfit": "image is outside the intensity range",
}
_SLACK_PIXELS = 3
_SLACK_SHARE = 0.2


class Budget(NamedTuple):
    """How much of a large data set is looked at. Every image must exist, whatever the budget."""

    images: float
    """The number of images whose size and end are read, and whose boxes and masks are compared."""
    pixels: float
    """The number of pixels that are decoded, in some of those images."""
    compared: float = 50_000
    """Past this many images in all, only namesakes are tested for being identical."""

    def sample(self, dataset: TableDataset) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The evenly spaced rows to open, and those of them to decode."""
        opened = _spaced(dataset.rows, len(dataset.rows) / self.images)
        pixels = dataset.table.sizes[opened].prod(axis=1, dtype=np.int64).sum()
        return opened, _spaced(opened, pixels / self.pixels)


START_UP = Budget(2_000, 200e6)
THOROUGH = Budget(20_000, 2e9, math.inf)
EVERYTHING = Budget(math.inf, math.inf, math.inf)


def validate(
    dataset: TableDataset,
    is_train: bool,
    strict: bool = False,
    budget: Budget = START_UP,
    needs_images: bool = True,
) -> list[Finding]:
    """Check a data set, after its `use_classes`. With `strict`, repairs are errors."""
    opened, decoded = budget.sample(dataset)
    findings = list(normalised_boxes(dataset.table))
    if isinstance(dataset, COCODataset):
        findings += corner_boxes(dataset.table)
    findings += backgrounds_as_objects(dataset.whole)
    findings += _check_contents(dataset, is_train)
    findings += _check_classes(dataset, is_train)
    if needs_images:
        findings += _check_images(dataset, opened, decoded)
    findings += _check_unread_labels(dataset.table, strict)
    findings += _report_repairs(dataset.table, strict)
    findings += _boxes_unlike_masks(dataset.table, opened)
    return findings


def _spaced(rows: NDArray[np.int64], step: float) -> NDArray[np.int64]:
    """Every `step`-th row, where the step may be a fraction. One below 1 gives all rows."""
    return rows[np.arange(0, len(rows) - 0.5, max(1, step)).astype(np.int64)]


def _check_contents(dataset: TableDataset, is_train: bool) -> Iterator[Finding]:
    """Report a data set with nothing to use, many ignored crowds, or missing keypoints or masks."""
    table = dataset.table
    crowds = f"{table.crowd.sum()} of its {len(table.crowd)} objects are iscrowd or difficult"
    remedy = (
        f"If they are single objects, set {'DATALOADER' if is_train else 'TEST'}.KEEP_CROWDS True"
    )
    ignored = table.crowd.any() and not (is_train and dataset.keep_crowds)
    if not len(table):
        is_emptied = bool(len(dataset.whole))
        yield Finding("error", "none of its images is left" if is_emptied else "it lists no images")
    # A file of background images alone is useful beside others, under KEEP_EMPTY_IMAGES.
    elif is_train and ignored and not dataset.trainable().any():
        yield Finding("error", f"nothing to train on: {crowds}. {remedy}")
    elif not len(dataset):
        yield Finding(
            "error",
            "nothing to train on: no image has a usable box"
            f"{' and enough keypoints' if table.keypoints.shape[1] else ''}. "
            "To use its images anyway, set DATALOADER.KEEP_EMPTY_IMAGES True",
        )
    elif (
        ignored and table.crowd.mean() > _MANY_CROWDS and not isinstance(dataset, PascalVOCDataset)
    ):
        yield Finding("warning", f"{crowds}, and so ignored. {remedy}")
    if is_train and len(dataset) and table.keypoints.shape[1]:
        rows = np.setdiff1d(table.object_rows()[dataset.trainable()], dataset.rows)
        if names := [table.file_names[row] for row in rows]:
            what = (
                "image has objects but too few keypoints, and is not trained on. "
                "To use it, set DATALOADER.KEEP_EMPTY_IMAGES True"
            )
            yield Finding("warning", what, names)
    has_mask = table.has_mask()
    if has_mask.any() and not has_mask.all():
        yield Finding("note", f"{(~has_mask).sum()} objects have a box but no mask")


def _check_classes(dataset: TableDataset, is_train: bool) -> Iterator[Finding]:
    """Report classes without objects, classes that the model lacks, and names that nearly match."""
    table = dataset.table
    known = dataset.classes
    counts = np.bincount(table.labels, minlength=len(table.classes) + 1)
    if unused := [table.classes.names[n - 1] for n in dataset.category_ids if not counts[n]]:
        yield Finding("note", "classes without objects, in no mean AP", unused)
    used = np.flatnonzero(counts)
    unknown = [table.classes.names[label - 1] for label in used if label > len(known)]
    yield from find_unknown_classes(unknown, known.names, len(used), is_train)
    if not is_train:
        yield from find_near_names(_used_names(dataset))


def _used_names(dataset: TableDataset) -> list[str]:
    """The names of the classes that have objects."""
    return [dataset.table.classes.names[label - 1] for label in np.unique(dataset.table.labels)]


def find_near_names(names: Iterable[str]) -> Iterator[Finding]:
    """Warn of class names that differ only in letter case, Unicode form or spaces.

    They stay separate, since `a` and `A` can be two classes.
    """
    if groups := near_names(names):
        what = (
            "class names differ only in letter case, Unicode form or spaces, but are separate "
            "classes. Give those that mean the same one spelling"
        )
        yield Finding("warning", what, [" and ".join(map(repr, group)) for group in groups])


def validate_keypoints(dataset: TableDataset) -> Iterator[Finding]:
    """Report the classes whose keypoint names `use_classes` could not match with the model's."""
    for label in np.unique(dataset.table.labels).tolist():
        listed = dataset.table.classes.keypoints_of(label)
        wanted = dataset.classes.keypoints_of(label)
        if listed and wanted and listed != wanted:
            what = (
                f"the keypoints of {dataset.classes.names[label - 1]} are {', '.join(listed)}, "
                f"but the model's are {', '.join(wanted)}"
            )
            if are_displaced(listed, wanted):
                yield Finding("error", f"{what}. Give every split the same list")
            else:
                yield Finding("warning", f"{what}. They are matched by their order")


def _check_images(
    dataset: TableDataset, opened: NDArray[np.int64], decoded: NDArray[np.int64]
) -> Iterator[Finding]:
    """Report missing images, and unusable or dark ones among the rows to be opened and decoded."""
    table = dataset.table
    absent = missing_images(dataset.table)
    needed = np.intersect1d(absent, dataset.rows)
    if len(needed):
        what = f"{len(needed)} of {len(dataset)} images are missing. "
        if len(absent) == len(table) and table.source.suffix.lower() == ".json":
            places = ", ".join(map(str, usual_folders(table.source)))
            what += f"Unless a catalog names their folder, they must be in one of {places}. "
        what += _describe_namesakes(table, table.file_names[needed[0]])
        what += "Put them in place, or correct the file names. Tried"
        yield Finding("error", what, [str(table.image_path(row)) for row in needed])
    spare = np.setdiff1d(absent, needed)
    if len(spare):
        paths = [str(table.image_path(row)) for row in spare]
        yield Finding("warning", "image is missing, but has nothing to train on", paths)

    to_decode = set(decoded.tolist())

    def examine(row: int) -> list[tuple[str, str]]:
        """What is wrong with one image, as at most one pair of a kind and a message."""
        path = table.image_path(row)
        size = table.size(row)
        name = table.file_names[row]
        try:
            check_image(path, size, table.channels)
            if row not in to_decode:
                return []
            values = patches(read_values(path, size, table.channels))
        except InputError as error:
            return [("unusable", str(error).removesuffix("."))]
        if problem := misfit(values, table.intensity_range):
            return [("misfit", f"{name} {problem}")]
        return [("dark", name)] if to_bytes(values, table.intensity_range).max() < _DARK else []

    cases = defaultdict(list)
    for notes in thread_map(examine, np.setdiff1d(opened, absent).tolist(), _THREADS):
        for verdict, case in notes:
            cases[verdict].append(case)
    if not table.intensity_range or 2 * len(cases["misfit"]) > len(decoded):
        cases["unusable"] += cases.pop("misfit", [])
    if cases["unusable"]:
        yield Finding("error", "images cannot be used", cases["unusable"])
    for verdict, what in _IMAGE_WARNINGS.items():
        if cases[verdict]:
            yield Finding("warning", what, cases[verdict])


def _describe_namesakes(table: AnnotationTable, name: str) -> str:
    """A sentence on the files that have a missing image's name, if there are any."""
    files = namesakes_below(top_of(table.source)) if table.source.is_file() else {}
    paths = files.get(folded(os.path.basename(name)))
    if not paths:
        return ""
    return f"It is not certain that {name} is any of the files of that name ({examples(paths)}). "


def _check_unread_labels(table: AnnotationTable, strict: bool) -> Iterator[Finding]:
    """Report the label files that have no image. With `strict`, that is an error."""
    if unread := table.accounts.unread:
        what = "label file has no image of its name beside it or in a twin folder, and is not read"
        yield Finding("error" if strict else "warning", what, unread)


def _report_repairs(table: AnnotationTable, strict: bool) -> Iterator[Finding]:
    """Report the table's repairs, in one finding for each kind. With `strict`, they are errors."""
    places = defaultdict(list)
    for repair in table.repairs:
        kind, _, place = repair.partition(": ")
        places[kind].append(place)
    for kind, where in places.items():
        if strict:
            what = f'DATALOADER.STRICT forbids the repair "{kind}". Correct the annotations'
            yield Finding("error", what, where)
        else:
            yield Finding("repair", kind, where)


def _boxes_unlike_masks(table: AnnotationTable, rows: NDArray[np.int64]) -> Iterator[Finding]:
    """Warn of boxes far from their masks, in the images `rows`.

    They usually come from corners in place of a width and a height.
    """
    objects = take_pieces(table.object_starts, rows)[1]
    objects = objects[(table.has_mask() & ~table.crowd)[objects]]
    owners = table.object_rows()[objects]
    sizes = table.sizes[owners]
    starts, vertices = take_pieces(table.vertex_starts[table.polygon_starts], objects)
    outlined = np.diff(starts) > 0
    masks = np.zeros((len(objects), 2, 2))  # two corners
    masks[outlined, 0] = np.minimum.reduceat(table.vertices[vertices], starts[:-1][outlined])
    masks[outlined, 1] = np.maximum.reduceat(table.vertices[vertices], starts[:-1][outlined])
    for n in np.flatnonzero(~outlined):
        ends = table.run_ends[table.run_starts[objects[n]] : table.run_starts[objects[n] + 1]]
        masks[n] = np.reshape(rle.bounding_box(ends, sizes[n, 1]), (2, 2)).cumsum(axis=0)
    boxes = table.boxes[objects].reshape(-1, 2, 2).cumsum(axis=1)
    boxes, masks = (corners.clip(0, sizes[:, None]) for corners in (boxes, masks))
    slack = np.maximum(_SLACK_PIXELS, _SLACK_SHARE * np.diff(masks, axis=1))

    def text(corners: NDArray[np.float64]) -> str:
        """Format two corners [2, 2] for a message."""
        return "({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*corners.ravel())

    cases = [
        f"{table.file_names[owners[n]]}, annotation {table.object_ids[objects[n]]}: "
        f"box {text(boxes[n])}, mask {text(masks[n])}"
        for n in np.flatnonzero((np.abs(boxes - masks) > slack).any(axis=(1, 2)))
    ]
    if cases:
        yield Finding("warning", "box disagrees with its mask, both used as written", cases)


def validate_training(datasets: Sequence[TableDataset], most_unread: float) -> Iterator[Finding]:
    """Report what is wrong with the training sets together, such as too many unread labels."""
    if datasets and all(map(len, datasets)) and not any(d.trainable().any() for d in datasets):
        yield Finding("error", "nothing to train on: no image has a usable box. Add the labels")
    yield from find_near_names(name for dataset in datasets for name in _used_names(dataset))
    unread = [path for dataset in datasets for path in dataset.table.accounts.unread]
    read = sum(len(dataset.table.accounts.labels) for dataset in datasets)
    if error := too_many_unread(len(unread), read, most_unread):
        yield Finding("error", error, unread)
