"""Write predictions as a model-labelled data set, for the user to correct and train on."""

import json
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.formats.saving import GEOJSON, MASKS, write_data_set
from maskrcnn_benchmark.data.formats.writing import Destination
from maskrcnn_benchmark.data.media.finding import SKIP_MARKER
from maskrcnn_benchmark.data.media.frames import Frame
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.data.splits import SPLITS
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.predicting.inputs import Inputs, MediaFile, Tell
from maskrcnn_benchmark.predicting.results import ImageResult, Record, area_of
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints
from maskrcnn_benchmark.utils.outputs import OutputFolder, files_in

_SOURCES = ".maskrcnn-sources"
"""The list of the files whose labels a folder holds."""
_BOX_IN_RECORD = ("coco", "voc")
"""The formats that get the model's box beside a mask.

In the others a box would be a second shape to correct, so a mask's bounds are its box.
"""
_VISIBLE = 2
"""COCO's flag for a keypoint that is labelled and visible."""


def refuse_data_set(folder: OutputFolder) -> None:
    """Refuse a folder that holds a `--format` data set, whose images pictures could replace."""
    if (folder.path / _SOURCES).exists() and files_in(folder.path):
        raise InputError(
            f"{folder.path} holds a data set from `predict --format`. Choose another --output."
        )


class Prelabels:
    """Collects predictions, and publishes them as a data set in the format `form`.

    The folder must be new, or hold nothing but unchanged results for these inputs.
    """

    def __init__(self, folder: OutputFolder, form: str, inputs: Inputs) -> None:
        self._folder = folder
        self._form = form
        self._sources = {os.path.realpath(file.path) for file in inputs.files}
        self._is_among_inputs = inputs.would_find(folder.path)
        self._splits: dict[str, list[AnnotationTable]] = {split: [] for split in SPLITS}

    def files_to_replace(self) -> list[Path]:
        """Return all files in the folder. Raise if one is an input, or any work of the user's."""
        path = self._folder.path
        files = files_in(path)
        if changed := next((file for file in files if not self._folder.owns(file)), None):
            raise InputError(
                f"{changed} is not as `predict` wrote it, and --format replaces all that is in "
                f"{path}. Choose a new --output."
            )
        self._folder.refuse_replacing(files)
        if files and (path / _SOURCES).exists():
            listed = (path / _SOURCES).read_text("ascii", "replace").splitlines()
            if others := set(listed) - set(map(json.dumps, self._sources)):
                raise InputError(
                    f"{path} holds the labels of other files, such as {min(others)}, which would "
                    "be lost. Choose a new --output."
                )
        return files

    def add(
        self, source: MediaFile, result: ImageResult, classes: Classes, frame: Frame | None
    ) -> None:
        """Add one image's detections to the data set, in the split that the image had.

        A video's or a stack's `frame` is saved as an image.
        """
        path = source.path
        image = result.image
        records = result.detections
        if frame is not None and frame.number is not None:
            path = frame.save_original(self._folder.draft_folder("frames") / source.name, path.stem)
        builder = TableBuilder(source.path, derives=True)
        keypoint_count = len(records[0].get("keypoints", ())) // 3 if records else 0
        if keypoint_count and not classes.keypoints:
            classes = _with_default_keypoints(classes, keypoint_count)
        for label, (id, name) in enumerate(zip(classes.ids, classes.names, strict=True), 1):
            builder.add_class(id, name, classes.keypoints_of(label) if keypoint_count else ())
        builder.add_image(image["id"], path.name, image["width"], image["height"])
        builder.mark_prelabelled(image["id"])
        for row, record in enumerate(records):
            mask = None
            corners = None
            if "obb" in record and self._form != MASKS:
                corners = list(zip(record["obb"][::2], record["obb"][1::2], strict=True))
            elif "segmentation" in record and area_of(record):
                mask = Rle(record["segmentation"]["counts"], (image["height"], image["width"]))
            has_box = not mask or self._form in _BOX_IN_RECORD
            builder.add_object(
                image["id"],
                record["category_id"],
                id=row,
                box=record["bbox"] if has_box else None,
                mask=mask,
                keypoints=_visible_keypoints(record, classes),
                corners=corners,
            )
        table = builder.assemble()
        scores = np.array([record["score"] for record in records])[table.object_ids]
        self._splits[source.split].append(replace(table, file_names=[str(path)], scores=scores))

    def publish(self, results: Collection[Path], note: Tell, complain: Tell) -> None:
        """Write the data set, in place of all in the folder but the `results`."""
        folder = self._folder
        splits = {split: _still_there(tables, complain) for split, tables in self._splits.items()}
        splits = {split: tables for split, tables in splits.items() if tables}
        tables = [table for of_split in splits.values() for table in of_split]
        if not tables:
            return
        drafts = folder.draft_folder("data")
        destination = Destination(drafts, splits, Classes.union(table.classes for table in tables))
        write_data_set(destination, self._form)
        sources = "".join(f"{json.dumps(source)}\n" for source in sorted(self._sources))
        destination.write(_SOURCES, sources)
        if self._is_among_inputs:  # Its copies of the images would be found a second time.
            destination.write(SKIP_MARKER, "")
        # The user may have begun to correct the earlier labels while the model ran.
        outdated = set(self.files_to_replace()).difference(results)
        folder.publish_together(drafts, [*sorted(outdated), folder.path / SKIP_MARKER])
        for what, count in destination.losses.items():
            note(f"Not kept: {count} {what}.")
        if self._form == GEOJSON:
            note(f"{folder.path} has a GeoJSON file for each of {len(tables)} image(s).")
        else:
            note(f"{folder.path} is a model-labelled data set of {len(tables)} image(s).")


def _with_default_keypoints(classes: Classes, count: int) -> Classes:
    """Give every class `count` keypoint names: a person's if they are as many, or else numbers."""
    if count == len(PersonKeypoints.NAMES):
        names = tuple(PersonKeypoints.NAMES)
    else:
        names = tuple(str(number) for number in range(1, count + 1))
    return replace(classes, keypoints=(names,) * len(classes))


def _visible_keypoints(record: Record, classes: Classes) -> list[float]:
    """Return x, y and the flag "visible" for each keypoint that the detection's class has."""
    label = classes.ids.index(record["category_id"]) + 1
    points = np.reshape(record.get("keypoints", ()), (-1, 3))[: len(classes.keypoints_of(label))]
    points[:, 2] = _VISIBLE
    return points.ravel().tolist()


def _still_there(tables: list[AnnotationTable], complain: Tell) -> list[AnnotationTable]:
    """Return the tables, each of one image, without those whose file has gone since it was read."""
    kept = []
    for table in tables:
        if os.path.isfile(table.file_names[0]):
            kept.append(table)
        else:
            complain(f"{table.file_names[0]} is gone, so the data set lacks it.")
    return kept
