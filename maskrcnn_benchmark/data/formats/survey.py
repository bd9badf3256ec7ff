"""Find the data sets under a path, and the split of each.

Files that list images are taken first, and then folders of label files for what those leave. The
guesses made here are checked by `data.checks.ledger`, which accounts for every file afterwards.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from maskrcnn_benchmark.data.formats import FORMATS, coco
from maskrcnn_benchmark.data.formats.entries import SUFFIXES, format_of, is_path, read_entry
from maskrcnn_benchmark.data.formats.foreign import why_not_read
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.pairing import Pairs, pair_files, real_paths, tree_of
from maskrcnn_benchmark.data.formats.provenance import FINGERPRINTS
from maskrcnn_benchmark.data.media.finding import RESULT_FILES, is_result
from maskrcnn_benchmark.data.splits import (
    SPLITS,
    parse_entry,
    split_at,
    split_folders,
    split_in,
    split_named,
)
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.input_paths import missing_data

_PROBES = 8
_SCORED = "its objects have scores, as predictions do. To use it, name it"


@dataclass(eq=False)
class Source:
    """A file or folder, or one `part` of it, that holds a data set."""

    form: Format
    path: Path
    part: str | None
    named: str | None
    """The split that the source or its folders name. Without one it is training data."""
    error: str = ""
    """Why it cannot be read."""

    @property
    def split(self) -> str:
        """The split that the source is used for, which is "train" if none is named."""
        return self.named or "train"

    @property
    def entry(self) -> str:
        """The source as an entry of DATASETS, such as `data.yaml#val`."""
        return f"{self.path}#{self.part}" if self.part else str(self.path)

    @cached_property
    def table(self) -> AnnotationTable | None:
        """The source's table, or None if it cannot be read. `error` then says why."""
        try:
            return read_entry(self.entry)
        except InputError as error:
            self.error = str(error)
            return None

    @cached_property
    def images(self) -> set[str]:
        """The real paths of its images."""
        if self.table is None:
            return set()
        root = os.path.abspath(self.table.root)
        return set(
            real_paths(os.path.normpath(os.path.join(root, n)) for n in self.table.file_names)
        )

    @property
    def has_labels(self) -> bool:
        """Whether the source has any object. An unreadable one counts, and is reported later."""
        return self.table is None or len(self.table.labels) > 0

    @cached_property
    def predicted(self) -> list[str]:
        """The images whose objects are a model's detections.

        Those in the output of `predict --format` do not count, since they are to be corrected.
        """
        if self.table is None or not self.table.predicted:
            return []
        ids = set(self.table.predicted)
        rows = (row for row, id in enumerate(self.table.image_ids) if id in ids)
        paths = map(self.table.image_path, rows)
        is_prelabelled = cache(_is_prelabelled)
        if is_prelabelled(self.path):
            return []
        return [str(path) for path in paths if not is_prelabelled(path.parent)]

    @property
    def is_only_predictions(self) -> bool:
        """Whether every image that has objects got them from a model."""
        if self.table is None or not self.predicted:
            return False
        return len(self.predicted) >= len(set(self.table.object_rows().tolist()))

    @property
    def states_no_objects(self) -> bool:
        """Whether its labels say that its images are empty, unlike those that nobody labelled."""
        if self.table is None or self.has_labels or not self.images:
            return False
        if self.form is coco.FORMAT and coco.withholds_labels(self.path):
            return False
        accounts = self.table.accounts
        return self.finds_its_images() and bool(accounts.labels or not accounts.unlabelled)

    def finds_its_images(self) -> bool:
        """Whether any of the first few image files exists. A source that lists none counts too."""
        return not self.images or any(map(os.path.exists, sorted(self.images)[:_PROBES]))


def _is_prelabelled(path: Path) -> bool:
    """Whether a path lies in a data set that was written from the predictions of this package."""
    return any(
        os.path.exists(folder / FINGERPRINTS) or is_result(folder / RESULT_FILES[0])
        for folder in (path, *path.parents[:2])
    )


@dataclass
class Survey:
    """The data sets that were found under `top`, and what was passed over there."""

    top: Path
    sources: list[Source] = field(default_factory=list)
    """The sources that are used, in the order of the splits."""
    left_out: list[Source] = field(default_factory=list)
    """The files that list images, but are not used."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The files that are not meant to be read, each with the reason."""
    pairs: dict[Format, Pairs] = field(default_factory=dict)
    """All label files of single images under `top`, read or not."""

    def of_split(self, split: str) -> list[Source]:
        """The sources that belong to this split."""
        return [source for source in self.sources if source.split == split]


def survey(path: str | os.PathLike[str]) -> Survey:
    """Find the data sets at a path, which is a file, a folder or an entry such as `PATH#val`.

    Call it within `reading_once`.
    """
    place, part = parse_entry(path)
    if not os.path.exists(place):
        raise missing_data(path)
    found = Survey(place)
    if part:
        found.sources = [Source(format_of(place), place, part, part)]
    elif place.is_dir():
        _survey_folder(found)
    elif not is_path(str(place)):
        if cause := why_not_read(place):
            raise InputError(f"{path} {cause}.")
        raise InputError(
            f"{path} is neither a folder nor an annotation file ({', '.join(SUFFIXES)}). "
            "Name one of those."
        )
    else:
        found.sources = _sources_of(format_of(place), place, split_named(place.parent.name))
        if not found.sources:
            raise InputError(f"{path} has no train, val or test. Add them, or name its folder.")
    found.sources.sort(key=lambda source: SPLITS.index(source.split))
    return found


def _sources_of(form: Format, path: Path, folder_split: str | None) -> list[Source]:
    """The sources in a file or folder: one for each split that it describes, or one for all.

    `folder_split` is the split that its folders name, which counts if its own name says none.
    """
    try:
        parts = form.splits(path) if path.is_file() else None
    except InputError:  # Reading it gives the same message.
        parts = ["train"]
    if parts is None:
        return [Source(form, path, None, split_in(path.name) or folder_split)]
    return [Source(form, path, part, part) for part in parts]


def _survey_folder(found: Survey) -> None:
    """Fill in the survey of a folder: first from files that list images, then from label files."""
    top = found.top
    found.pairs = {form: pair_files(top, form.label_files) for form in FORMATS if form.label_files}
    listing = _listing_sources(found)
    predictions = [source for source in listing if source.is_only_predictions]
    listing = [source for source in listing if source not in predictions]
    # A file with a fault is of no account if it names no split and there is other data.
    has_label_files = any(pairs for form, pairs in found.pairs.items() if not form.is_last_resort)
    has_other_data = has_label_files or any(source.table for source in listing)
    for source in sorted(listing, key=lambda source: not source.finds_its_images()):
        is_stray = source.table is None and not source.named and has_other_data
        if is_stray or _clashes(source, found):
            found.left_out.append(source)
        else:
            found.sources.append(source)
    if all(source.table is not None for source in found.sources):
        for form in sorted(found.pairs, key=lambda form: not _is_read_as(top, form)):
            if form.is_last_resort and any(source.has_labels for source in found.sources):
                continue
            for source in _folder_sources(form, found):
                if source.is_only_predictions:
                    predictions.append(source)
                elif not _clashes(source, found):
                    found.sources.append(source)
    _place_predictions(predictions, found)


def _place_predictions(predictions: Sequence[Source], found: Survey) -> None:
    """Add the sources that hold only predictions, but skip those for which there are labels.

    The ones that are added are refused by `checks.predictions`.
    """
    labelled = [source for source in found.sources if source.has_labels]
    for source in predictions:
        if any(
            source.named in (None, other.split) or not source.images.isdisjoint(other.images)
            for other in labelled
        ):
            files = source.table.accounts.labels if source.table else ()
            found.skipped |= dict.fromkeys(files or [str(source.path)], _SCORED)
        else:
            found.sources.append(source)


def _listing_sources(found: Survey) -> list[Source]:
    """The sources that list their images in one file, in order of preference.

    Those of earlier formats come first, and then the ones that name a split. Files that are not to
    be read are recorded in `found`.
    """
    top = found.top
    tree = tree_of(found.top)
    single = {
        label
        for pairs in found.pairs.values()
        for label in (*pairs.images, *pairs.lone, *pairs.ambiguous)
    }
    places: list[tuple[Format, Path]] = []
    names = [name for name in tree.paths(*SUFFIXES) if name not in single]
    for file in map(Path, dict(zip(real_paths(reversed(names)), reversed(names))).values()):
        for form in FORMATS:
            if file.suffix.lower() not in form.suffixes:
                continue
            reason = "it holds predictions" if is_result(file) else form.why_skipped(file)
            if reason:
                found.skipped[str(file)] = reason
                break
            if form.recognises(file):
                places.append((form, file))
                break
    places += [(form, folder) for form in FORMATS for folder in form.find_folders(tree)]
    above = {path: path.parent.relative_to(top).parts if path != top else () for _, path in places}
    folders = split_folders(set(above.values()))
    sources = [
        source
        for form, path in sorted(places, key=lambda place: place[1])
        for source in _sources_of(
            form, path, split_at(above[path], folders) or split_named(top.name)
        )
    ]
    # A file of another format may have looked like one of ours. The ledger names it.
    sources = [s for s in sources if not why_not_read(s.path) or s.table is not None]
    sources.sort(key=lambda source: (FORMATS.index(source.form), not source.part, not source.named))
    return [source for source in sources if not _is_replaced(source, sources, found)]


def _is_replaced(source: Source, sources: Sequence[Source], found: Survey) -> bool:
    """Whether `trainval` replaces a source, or the reverse. If so, it joins `found.left_out`.

    `trainval` stands in for `train` and `val`, unless both of those lie beside it.
    """
    beside = [other for other in sources if other.path.parent == source.path.parent]
    joined = [other for other in beside if "trainval" in other.path.name.lower()]
    if not joined or source.split == "test":
        return False
    are_both_there = {"train", "val"} <= {other.named for other in beside if other not in joined}
    if (source in joined) != are_both_there:
        return False
    found.left_out.append(source)
    return True


def _clashes(source: Source, found: Survey) -> bool:
    """Whether the sources that are already taken leave no place for this one."""
    same_split = found.of_split(source.split)
    if same_split and not source.finds_its_images():
        return True
    for other in found.sources:
        if source.images.isdisjoint(other.images):
            continue
        is_alike = other.form is source.form and other.path.is_file() and source.path.is_file()
        if not is_alike or (other in same_split and other.named != source.named):
            return True
        if other in same_split:
            if source.table and source.table.accounts.labels:  # Two lists of the same label files.
                return True
            names = ", ".join(os.path.relpath(s.entry, found.top) for s in (other, source))
            raise InputError(
                f"{found.top} has several candidates for {source.split}: {names}. Name one."
            )
    named = {other.named for other in found.sources}
    if source.path.is_dir() and any(other.named and other.path.is_file() for other in same_split):
        return True
    return not source.named and "train" in named and bool(named & {"val", "test"})


def _is_read_as(folder: Path, form: Format) -> bool:
    """Whether `form` is the format that is detected for a folder."""
    try:
        return format_of(folder) is form
    except InputError:
        return False


def _folder_sources(form: Format, found: Survey) -> Iterator[Source]:
    """Yield a source for each split of the format's label files that nothing has read yet."""
    assert form.label_files is not None
    pairs = found.pairs[form]
    top = found.top
    taken = {image for source in found.sources for image in source.images}
    images = dict(zip(pairs.images, real_paths(pairs.images.values()), strict=True))
    wanted = {label for label, image in images.items() if image not in taken}
    wanted |= {*pairs.lone, *pairs.ambiguous}
    wanted -= {
        label for source in found.sources if source.table for label in source.table.accounts.unread
    }
    if found.sources:
        wanted = {label for label in wanted if not form.why_skipped(Path(label))}
    if not wanted:
        return
    files = {*wanted, *(pairs.images[label] for label in wanted if label in pairs.images)}
    narrowest = Path(os.path.commonpath({os.path.dirname(file) for file in files}))
    folder = next((folder for folder in (top, narrowest) if _is_read_as(folder, form)), None)
    if folder is None:
        return
    outer = split_named(top.name)
    if folder != top and folder.is_relative_to(top):
        outer = next(filter(None, map(split_named, folder.relative_to(top).parts)), outer)
    parts = pair_files(folder, form.label_files).by_split()
    for split, split_pairs in parts.items():
        if split != "" and not wanted.isdisjoint(
            (*split_pairs.images, *split_pairs.lone, *split_pairs.ambiguous)
        ):
            part = (split or "train") if len(parts) > 1 else None
            source = Source(form, folder, part=part, named=split or outer)
            is_orphaned = not split_pairs.images and not split_pairs.ambiguous and not source.table
            if not (is_orphaned and (found.sources or len(parts) > 1)):
                yield source
