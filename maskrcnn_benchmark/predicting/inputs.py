"""From the inputs of `predict` to images and videos, with the ids that their data sets give."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np

from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.formats.entries import is_path
from maskrcnn_benchmark.data.formats.survey import Source, survey
from maskrcnn_benchmark.data.media.finding import is_video, search_media
from maskrcnn_benchmark.data.media.frames import count_pages
from maskrcnn_benchmark.data.splits import parse_entry, split_of_folder
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.input_paths import missing_input

Tell = Callable[[str], None]
"""A function that shows the user one message."""
_ID_PRIORITY = {"val": 0, "test": 1}
"""The order in which splits keep their image ids, where ids clash. Other splits come last."""
_MOST_NAMED_PER_SUFFIX = 20


@dataclass(frozen=True, slots=True)
class MediaFile:
    """An image, a stack or a video to predict on, with what its data set says about it."""

    path: Path
    id: int | str | None = None
    size: tuple[int, int] | None = None
    """The width and height at which the image was labelled."""
    source: str | None = None
    """The annotations that list the file."""
    is_labelled: bool = False
    """Whether those annotations give the file any object."""
    split: str = "train"
    """The split that the file's annotations or folders put it in."""
    pages: int = 1
    """The number of pages, which is more than one for a stack or an animation."""
    name: PurePosixPath = PurePosixPath()
    """The path from the deepest folder that holds all inputs, so no two files share one."""
    every: int = 1
    """The step from one frame or page that is read to the next."""

    @property
    def is_video(self) -> bool:
        return is_video(self.path)

    @property
    def has_frames(self) -> bool:
        """Whether the file is a video or has several pages."""
        return self.is_video or self.pages > 1

    @property
    def drawn_suffixes(self) -> tuple[str, ...]:
        """The suffixes that the drawn copy may have. The first is added to any other name."""
        if self.is_video:
            return (".mp4",)
        return (".tif", ".tiff") if self.pages > 1 else (".jpg", ".jpeg", ".png")


class Inputs:
    """The media files that the `given` files, folders and annotations stand for.

    `files` has each once, in order, and `tables` the annotations that were read. `complain` is told
    of inputs that give no file, and `note` of what is left out or renumbered. Of each video and
    stack, only every `every`th frame is to be read.
    """

    def __init__(self, given: Sequence[str], complain: Tell, note: Tell, every: int = 1) -> None:
        """Find the files that the given entries name, drop repeats, and give each a name."""
        self._complain = complain
        self._note = note
        self.tables: list[AnnotationTable] = []
        self._folders: list[tuple[str, ...]] = []
        """The parts of each folder that holds inputs. Names start below what they all share."""
        self._searched: list[Path] = []
        self._splits: dict[Path, str] = {}
        with reading_once():
            files = [file for entry in given for file in self._find(entry)]
        # A file that annotations list counts as that, even if it was also named by itself.
        listed = {file.path for file in files if file.source}
        unique = {(f.path, f.id): f for f in files if f.source or f.path not in listed}
        depth = len(os.path.commonprefix(self._folders))
        self.files = [
            replace(file, name=_relative_name(file.path, depth), every=every)
            for file in unique.values()
        ]
        self._add_splits()
        self._count_pages()
        self.last_id = max([0, *(file.id for file in self.files if isinstance(file.id, int))])
        """Images and frames without an id count on from here."""
        self._drop_clashing_ids()

    def would_find(self, path: Path) -> bool:
        """Whether the path lies in a folder that was given."""
        return any(path.resolve().is_relative_to(folder.resolve()) for folder in self._searched)

    def _find(self, given: str) -> list[MediaFile]:
        """Return the files of one input: a folder, annotations, or a single file."""
        path = Path(os.path.abspath(os.path.expanduser(given)))
        if path.is_dir():
            self._folders.append(path.parts)
            self._searched.append(path)
            files = self._in_folder(path)
        elif is_path(given) and os.path.exists(parse_entry(given)[0]):
            sources = _readable_sources(given, self._complain)
            return [file for source in sources for file in self._listed_by(source)]
        elif os.path.exists(path):
            self._folders.append(path.parent.parts)
            return [MediaFile(path)]
        else:
            self._complain(missing_input(given))
            return []
        if not files:
            self._complain(f"There are no images or videos in {given}.")
        return files

    def _in_folder(self, folder: Path) -> list[MediaFile]:
        """Return a folder's files: first those that its annotations list, and then the others."""
        sources = _readable_sources(
            str(folder), lambda cause: self._note(f"Ids are not taken: {cause}")
        )
        sources = [source for source in sources if source.finds_its_images()]
        files = [file for source in sources for file in self._listed_by(source)]
        known = {image for source in sources for image in source.images}
        for source in sources:
            if table := source.table:
                known.add(os.path.realpath(table.source))
                known.update(map(os.path.realpath, table.accounts.labels))
                known.update(map(os.path.realpath, table.accounts.others))

        def unknown(paths: list[Path]) -> list[Path]:
            """Return the paths that are neither the annotations' images nor their own files."""
            return [path for path in paths if not known or os.path.realpath(path) not in known]

        contents = search_media(folder, self._complain)
        for path, kind in contents.passed_over.items():
            self._note(f"The folder {path} holds {kind}, and is left out.")
        if unread := unknown(contents.others):
            self._note(
                f"{len(unread)} file(s) in {folder} are left out, since their suffix is not that "
                f"of an image or a video that is read: {_names(unread, folder)}."
            )
        others = unknown(contents.media)
        # COCO's scorer refuses results for an image that the annotation file lacks.
        if others and any(isinstance(file.id, int) for file in files):
            self._note(
                f"{len(others)} file(s) that the annotations in {folder} do not list are left out: "
                f"{_names(others, folder)}. Name them, or their own folder, to predict on them."
            )
            return files
        return files + [MediaFile(path) for path in others]

    def _listed_by(self, source: Source) -> list[MediaFile]:
        """Return the images that one set of annotations lists, and note its folders and split."""
        table = source.table
        if not table:
            return []
        self.tables.append(table)
        paths = [Path(os.path.abspath(table.image_path(row))) for row in range(len(table))]
        self._folders += {Path(os.path.abspath(table.root)).parts, *(p.parent.parts for p in paths)}
        labelled = (np.diff(table.object_starts) > 0).tolist()
        if source.named:
            for path in paths:
                self._splits.setdefault(path, source.named)
        return [
            MediaFile(
                path,
                id=table.image_ids[row],
                size=table.size(row),
                source=source.entry,
                is_labelled=labelled[row],
            )
            for row, path in enumerate(paths)
        ]

    def _add_splits(self) -> None:
        """Give each file the split that its annotations name, or else that of its folder."""
        by_folder = cache(split_of_folder)
        for row, file in enumerate(self.files):
            split = self._splits.get(file.path) or by_folder(file.path.parent)
            self.files[row] = replace(file, split=split)

    def _count_pages(self) -> None:
        """Set the `pages` of each stack, and drop its id, since each page gets one of its own."""
        for row, file in enumerate(self.files):
            if (pages := count_pages(file.path)) > 1:
                self.files[row] = replace(file, pages=pages, id=None, size=None)

    def _drop_clashing_ids(self) -> None:
        """Take the id from each file whose id an earlier file has, so that it gets a new one."""
        owners: dict[int | str, MediaFile] = {}
        clashes = []
        for row, file in enumerate(self.files):
            if file.id is not None and owners.setdefault(file.id, file) is not file:
                clashes.append(file)
                self.files[row] = replace(file, id=None)
        if clashes:
            self._note(
                f"{len(clashes)} image(s), first in {clashes[0].source}, get new ids, since other "
                "images have theirs. To score a split, name its annotations alone."
            )


def _readable_sources(given: str, tell: Tell) -> list[Source]:
    """Return the annotations that can be read at a path, and `tell` why any others cannot."""
    try:
        sources = survey(given).sources
    except InputError as error:
        tell(str(error))
        return []
    for source in sources:
        if source.table is None:
            tell(source.error)
    readable = [source for source in sources if source.table]
    return sorted(readable, key=lambda source: _ID_PRIORITY.get(source.split, 2))


def _names(paths: Sequence[Path], folder: Path) -> str:
    """List files for a message. Many of one suffix, such as one beside each image, are counted."""
    by_suffix = defaultdict(list)
    for path in paths:
        by_suffix[path.suffix.lower()].append(path)
    names = []
    for suffix, alike in by_suffix.items():
        names += [str(path.relative_to(folder)) for path in alike[:_MOST_NAMED_PER_SUFFIX]]
        if len(alike) > _MOST_NAMED_PER_SUFFIX:
            names.append(f"{len(alike) - _MOST_NAMED_PER_SUFFIX} more like *{suffix}")
    return ", ".join(names)


def _relative_name(path: Path, depth: int) -> PurePosixPath:
    """Return an absolute path without its first `depth` parts. At 0, its drive becomes a folder."""
    if depth:
        return PurePosixPath(*path.parts[depth:])
    drive = "".join(filter(str.isalnum, path.drive))
    return PurePosixPath(drive, *path.parts[1:])
