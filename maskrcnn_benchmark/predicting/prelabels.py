"""Write predictions as a model-labelled data set, for the user to correct and train on."""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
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
from maskrcnn_benchmark.predicting.inputs import Inputs, MediaFile
from maskrcnn_benchmark.predicting.output_folder import OutputFolder
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.predicting.result_files import Record
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints
from maskrcnn_benchmark.utils.files import atomic_write

_SOURCES = ".maskrcnn-sources"
"""The list of the files whose labels a folder holds."""
_STAGING = ".maskrcnn-draft"
_BOX_IN_RECORD = "coco", "voc"
"""In other formats a box would be a second shape to correct, so a mask's bounds are its box."""
_VISIBLE = 2


def refuse_data_set(folder: OutputFolder) -> None:
    """Drawn pictures could take the place of its images."""
    if (folder.path / _SOURCES).exists() and _files_in(folder.path):
        raise InputError(
            f"{folder.path} holds a data set from `predict --format`. Choose another --output."
        )


class Prelabels:
    """Fills a folder that is new, or that holds nothing but unchanged results for these inputs."""

    def __init__(self, folder: OutputFolder, form: str, inputs: Inputs) -> None:
        self._folder, self._form = folder, form
        self._staging = folder.path.absolute() / _STAGING
        self._sources = {os.path.realpath(file.path) for file in inputs.files}
        self._is_among_inputs = inputs.would_find(folder.path)
        self._splits: dict[str, list[AnnotationTable]] = {split: [] for split in SPLITS}

    def replaced(self) -> list[Path]:
        """All files in the folder. One that holds any work of the user's is refused."""
        path, files = self._folder.path, _files_in(self._folder.path)
        if changed := next((file for file in files if not self._folder.owns(file)), None):
            raise InputError(
                f"{changed} is not as `predict` wrote it, and --format replaces all that is in "
                f"{path}. Choose a new --output."
            )
        if files and (path / _SOURCES).exists():
            listed = (path / _SOURCES).read_text("ascii", "replace").splitlines()
            if others := set(listed) - set(map(json.dumps, self._sources)):
                raise InputError(
                    f"{path} holds the labels of other files, such as {min(others)}, which would "
                    "be lost. Choose a new --output."
                )
        return files

    @contextmanager
    def writing(
        self, classes: Classes, results: Collection[Path], note: Callable[[str], None]
    ) -> Iterator[None]:
        """The data set is written after the block, if that succeeds. The `results` stay."""
        self._classes = classes
        shutil.rmtree(self._staging, ignore_errors=True)
        try:
            yield
            if any(self._splits.values()):
                self._write(set(results), note)
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

    def add(self, source: MediaFile, image: Record, found: Prediction, frame: Frame) -> None:
        """The image keeps its split. A frame or a page is saved as an image."""
        path = source.path
        if frame.number is not None:
            path = frame.save_original(self._staging / "frames" / source.name, path.stem)
        builder, classes = TableBuilder(source.path, derives=True), self._classes
        count = 0 if found.keypoints is None else found.keypoints.shape[1]
        if count and not classes.keypoints:
            is_person = count == len(PersonKeypoints.NAMES)
            names = PersonKeypoints.NAMES if is_person else map(str, range(1, count + 1))
            classes = replace(classes, keypoints=(tuple(names),) * len(classes))
        for label, (id, name) in enumerate(zip(classes.ids, classes.names, strict=True), 1):
            builder.add_class(id, name, classes.keypoints_of(label) if count else ())
        builder.add_image(image["id"], path.name, image["width"], image["height"])
        builder.mark_prelabelled(image["id"])
        for row, record in enumerate(found.to_coco()):
            points = np.reshape(record.get("keypoints", ()), (-1, 3))
            points = points[: len(classes.keypoints_of(found.labels[row]))]
            points[:, 2] = _VISIBLE
            mask = None
            if found.has_masks and found.areas[row]:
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
        scores = found.scores[table.object_ids].astype(np.float64)
        self._splits[source.split].append(replace(table, file_names=[str(path)], scores=scores))

    def _write(self, results: set[Path], note: Callable[[str], None]) -> None:
        folder, staged = self._folder, self._staging / "data"
        splits = {split: tables for split, tables in self._splits.items() if tables}
        tables = [table for own in splits.values() for table in own]
        destination = Destination(staged, splits, Classes.union(table.classes for table in tables))
        write_data_set(destination, self._form)
        drafts = {folder.path / file.relative_to(staged): file for file in _files_in(staged)}
        # The user may have begun to correct the earlier labels while the model ran.
        for stale in set(self.replaced()) - results - drafts.keys():
            stale.unlink()
            with suppress(OSError):
                os.removedirs(stale.parent)
        with atomic_write(folder.path / _SOURCES, "w") as file:
            file.writelines(f"{json.dumps(source)}\n" for source in sorted(self._sources))
        for target, draft in drafts.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            folder.publish(draft, target)
        if self._is_among_inputs:  # Its copies of the images would be found a second time.
            (folder.path / SKIP_MARKER).touch()
        else:
            (folder.path / SKIP_MARKER).unlink(missing_ok=True)
        for what, count in destination.losses.items():
            note(f"Not kept: {count} {what}.")
        note(f"{folder.path} is a model-labelled data set of {len(tables)} image(s).")


def _files_in(folder: Path) -> list[Path]:
    """The files and links at any depth, without hidden ones."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        links = (name for name in folders if os.path.islink(os.path.join(parent, name)))
        files += [Path(parent, name) for name in (*names, *links) if not name.startswith(".")]
    return sorted(files)
