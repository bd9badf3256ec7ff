"""Write predictions as a model-labelled data set, for the user to correct and train on."""

import json
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.formats.saving import write_data_set
from maskrcnn_benchmark.data.formats.writing import Destination
from maskrcnn_benchmark.data.media.finding import SKIP_MARKER
from maskrcnn_benchmark.data.media.frames import Frame
from maskrcnn_benchmark.data.rle import Rle
from maskrcnn_benchmark.data.splits import SPLITS
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.predicting.inputs import Inputs, MediaFile, Tell
from maskrcnn_benchmark.predicting.results import ImageResult, area_of
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints
from maskrcnn_benchmark.utils.outputs import OutputFolder, files_in

_SOURCES = ".maskrcnn-sources"
"""The list of the files whose labels a folder holds."""
_BOX_IN_RECORD = "coco", "voc"
"""In other formats a box would be a second shape to correct, so a mask's bounds are its box."""
_VISIBLE = 2


def refuse_data_set(folder: OutputFolder) -> None:
    """Drawn pictures could take the place of its images."""
    if (folder.path / _SOURCES).exists() and files_in(folder.path):
        raise InputError(
            f"{folder.path} holds a data set from `predict --format`. Choose another --output."
        )


class Prelabels:
    """Fills a folder that is new, or that holds nothing but unchanged results for these inputs."""

    def __init__(self, folder: OutputFolder, form: str, inputs: Inputs) -> None:
        self._folder, self._form = folder, form
        self._sources = {os.path.realpath(file.path) for file in inputs.files}
        self._is_among_inputs = inputs.would_find(folder.path)
        self._splits: dict[str, list[AnnotationTable]] = {split: [] for split in SPLITS}

    def replaced(self) -> list[Path]:
        """All files in the folder. An input, or any work of the user's, is refused."""
        path, files = self._folder.path, files_in(self._folder.path)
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
        """The image keeps its split. A video's or a stack's `frame` is saved as an image."""
        path, image, records = source.path, result.image, result.detections
        if frame is not None and frame.number is not None:
            path = frame.save_original(self._folder.draft_folder("frames") / source.name, path.stem)
        builder = TableBuilder(source.path, derives=True)
        count = len(records[0].get("keypoints", ())) // 3 if records else 0
        if count and not classes.keypoints:
            is_person = count == len(PersonKeypoints.NAMES)
            names = PersonKeypoints.NAMES if is_person else map(str, range(1, count + 1))
            classes = replace(classes, keypoints=(tuple(names),) * len(classes))
        for label, (id, name) in enumerate(zip(classes.ids, classes.names, strict=True), 1):
            builder.add_class(id, name, classes.keypoints_of(label) if count else ())
        builder.add_image(image["id"], path.name, image["width"], image["height"])
        builder.mark_prelabelled(image["id"])
        for row, record in enumerate(records):
            points = np.reshape(record.get("keypoints", ()), (-1, 3))
            points = points[
                : len(classes.keypoints_of(classes.ids.index(record["category_id"]) + 1))
            ]
            points[:, 2] = _VISIBLE
            mask = None
            if "segmentation" in record and area_of(record):
                mask = Rle(record["segmentation"]["counts"], (image["height"], image["width"]))
            has_box = not mask or self._form in _BOX_IN_RECORD
            builder.add_object(
                image["id"],
                record["category_id"],
                id=row,
                box=record["bbox"] if has_box else None,
                mask=mask,
                keypoints=points.ravel().tolist(),
            )
        table = builder.assemble()
        scores = np.array([record["score"] for record in records])[table.object_ids]
        self._splits[source.split].append(replace(table, file_names=[str(path)], scores=scores))

    def publish(self, results: Collection[Path], note: Tell, complain: Tell) -> None:
        """Write the data set, in place of all in the folder but the `results`."""
        folder = self._folder
        splits = {split: _still_there(tables, complain) for split, tables in self._splits.items()}
        splits = {split: tables for split, tables in splits.items() if tables}
        if not (tables := [table for own in splits.values() for table in own]):
            return
        drafts = folder.draft_folder("data")
        destination = Destination(drafts, splits, Classes.union(table.classes for table in tables))
        write_data_set(destination, self._form)
        sources = "".join(f"{json.dumps(source)}\n" for source in sorted(self._sources))
        destination.write(_SOURCES, sources)
        if self._is_among_inputs:  # Its copies of the images would be found a second time.
            destination.write(SKIP_MARKER, "")
        # The user may have begun to correct the earlier labels while the model ran.
        outdated = set(self.replaced()).difference(results)
        folder.publish_together(drafts, [*sorted(outdated), folder.path / SKIP_MARKER])
        for what, count in destination.losses.items():
            note(f"Not kept: {count} {what}.")
        note(f"{folder.path} is a model-labelled data set of {len(tables)} image(s).")


def _still_there(tables: list[AnnotationTable], complain: Tell) -> list[AnnotationTable]:
    """The tables, each of one image, without those whose file has gone since it was read."""
    kept = []
    for table in tables:
        if os.path.isfile(table.file_names[0]):
            kept.append(table)
        else:
            complain(f"{table.file_names[0]} is gone, so the data set lacks it.")
    return kept
