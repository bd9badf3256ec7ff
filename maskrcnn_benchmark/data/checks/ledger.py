"""Account for every image and label file under a path: each is claimed, or named in a finding."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from pathlib import Path

from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.checks.leaks import stems_of
from maskrcnn_benchmark.data.formats import box_csv, foreign
from maskrcnn_benchmark.data.formats.entries import NAMES
from maskrcnn_benchmark.data.formats.format import Format
from maskrcnn_benchmark.data.formats.mask_pairing import pair_masks
from maskrcnn_benchmark.data.formats.pairing import real_paths, tree_of
from maskrcnn_benchmark.data.formats.parsing import folded, head
from maskrcnn_benchmark.data.formats.survey import Source, Survey
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.splits import split_named
from maskrcnn_benchmark.data.table import Accounts, AnnotationTable
from maskrcnn_benchmark.errors import InputError

_LABEL_SUFFIXES = (".json", ".jsonl", ".xml", ".txt", ".csv", ".tsv", ".mat", ".geojson")
_IMAGE_NAME = re.compile(rb"\w(%s)\b" % "|".join(map(re.escape, IMAGE_SUFFIXES)).encode(), re.I)
_DOCUMENT = re.compile(r"readme|licen[cs]e|changelog|requirements", re.IGNORECASE)

_COPY = "label file is not read, since its images have labels in another file"
_NO_IMAGE = "label file is not read, since no image of its name lies beside it or in a twin folder"
_NOT_LISTED = "label file is not read, since its image is in no split"
_REPLACED = "label file is not read, since another folder is given for its split"
_OTHER_FORMAT = "label file is not read, since it is in another format than the rest"
_UNKNOWN = "file looks like labels, but is in no known format"
_DIFFERS = "label file is not read, though it has objects that its image's other labels lack"
_LINKED = "label file is read through a link"
_NOT_NEEDED = "mask is not read, since other labels are used"
_UNUSED_IMAGE = "image is in no annotation, and is not used"
_NOT_LOST = (_COPY, _REPLACED)


def too_many_unread(unread: float, read: float, limit: float) -> str:
    """The error's text if the share of unread labels is over `limit`, or else ""."""
    if unread <= limit * (unread + read):
        return ""
    return (
        f"{unread / (unread + read):.0%} of the labels stay unread. Put them with their images, "
        "in one format and split, or move them away. To train without them, raise "
        "DATASETS.MAX_UNREAD"
    )


def ledger(found: Survey, limit: float) -> list[Finding]:
    """Report the images and label files of a survey that no source reads, with the reasons.

    It is an error if the share of unread labels is over `limit`. Each source reports its own
    `accounts`.
    """
    accounts = [source.table.accounts for source in found.sources if source.table is not None]
    is_folder = bool(found.pairs)
    if len(accounts) < len(found.sources):  # What that source would claim is not known.
        archives = list(tree_of(found.top).paths(*foreign.ARCHIVES)) if is_folder else []
        return [Finding("warning", _cause(path), [path]) for path in archives[:1]]
    audit = _FileAudit(found, accounts)
    findings = list(audit.findings()) if is_folder else []
    if error := audit.error(limit):
        findings.insert(0, Finding("error", error, audit.lost()))
    return findings


def refusal(path: str | os.PathLike[str], findings: Sequence[Finding]) -> str:
    """The error for a path without any data set. It names each file that may be the cause."""
    causes = [f for f in findings if f.cases and f.level != "error" and f.what != _UNUSED_IMAGE]
    text = f"Found no annotations in {path}."
    text += "".join(f" Here, a {finding}." for finding in causes if not _is_of_folders(finding))
    text += f" The known formats are {NAMES}."
    if all(map(_is_of_folders, causes)):
        text += (
            " For a classifier, sort the images into train/CLASS/ and val/CLASS/, and train with a "
            "--config-file in pretrain/."
        )
    return text


def _is_of_folders(finding: Finding) -> bool:
    """Whether a finding's cases are folders, and not files."""
    return os.path.isdir(finding.cases[0])


def _cause(path: str) -> str:
    """The text of a finding for a file in an unsupported format, or nearly in ours. Or else ""."""
    cause = foreign.why_not_read(Path(path)) or box_csv.why_not_read(Path(path))
    return f"file {cause}" if cause else ""


def _objects_by_image(tables: Iterable[AnnotationTable | None]) -> dict[str, list[str]]:
    """The class of each object, by its image's real path."""
    found: dict[str, list[str]] = {}
    for table in filter(None, tables):
        names = [table.classes.names[label - 1] for label in table.labels.tolist()]
        paths = (os.path.abspath(table.image_path(row)) for row in range(len(table)))
        found |= {path: names[table.objects(row)] for row, path in enumerate(real_paths(paths))}
    return found


def _objects_in_folder(form: Format, folder: Path) -> dict[str, list[str]]:
    """Read a folder in `form`, and give each image's object classes. Empty if it cannot be read."""
    try:
        return _objects_by_image([form.read(folder, None)])
    except InputError:  # Its files are reported as unread all the same.
        return {}


class _FileAudit:
    """Sorts the files under a survey's folder that no source reads, by the reason for that.

    Files with labels go into `unread`, and harmless ones into `notes`.
    """

    def __init__(self, found: Survey, accounts: list[Accounts]) -> None:
        """Collect the files that the sources claim, and record what became of the others."""
        self.found = found
        self.accounts = accounts
        self.images = {image for source in found.sources for image in source.images}
        self.labelled = self.images - set(real_paths(p for a in accounts for p in a.unlabelled))
        claims = [path for a in accounts for path in (*a.labels, *a.others, *a.unread)]
        self.claimed = set(real_paths([*claims, *(str(s.path) for s in found.sources)]))
        self.unread: dict[str, list[str]] = defaultdict(list)
        """The files that no source claims, by the reason."""
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.images_of: dict[str, int] = {}
        """How many images an unread file labels, if that is not one."""
        if found.pairs:
            self._record_files()

    def _unclaimed(self, paths: Iterable[str]) -> Iterator[str]:
        """Yield the paths that nothing has accounted for yet, and mark them as accounted for.

        Each file is given once, whichever links lead to it.
        """
        paths = list(paths)
        for path, real in zip(paths, real_paths(paths), strict=True):
            if real not in self.claimed and real not in self.images:
                self.claimed.add(real)
                yield path

    def _record_files(self) -> None:
        """Give every file that no source reads a reason, in `unread` or in `notes`."""
        found = self.found
        tree = tree_of(self.found.top)
        for path in self._unclaimed(found.skipped):
            self.notes[f"file is not read, since {found.skipped[path]}"].append(path)
        for source in found.left_out:
            for path in self._unclaimed([str(source.path)]):
                self._record_source(source, path)
        used = {source.form for source in found.sources}
        for form, pairs in found.pairs.items():
            images = dict(zip(pairs.images, real_paths(pairs.images.values()), strict=True))
            unread = cache(partial(_objects_in_folder, form, found.top))
            for split, split_pairs in pairs.by_split().items():
                replacing = self._given_folders(split)
                for label in self._unclaimed(
                    [*split_pairs.images, *split_pairs.lone, *split_pairs.ambiguous]
                ):
                    if reason := form.why_skipped(Path(label)):
                        self.notes[f"file is not read, since {reason}"].append(label)
                    elif form.is_last_resort and form not in used:
                        self.notes[_NOT_NEEDED].append(label)
                    elif os.path.realpath(label) in self.linked:
                        self.notes[_LINKED].append(label)
                    elif label not in images:
                        self.unread[_NO_IMAGE].append(label)
                    elif images[label] in self.labelled:
                        image = images[label]
                        has_more = len(unread().get(image, ())) > len(self.objects[image])
                        self.unread[_DIFFERS if has_more else _COPY].append(label)
                    elif form not in used:
                        self.unread[_OTHER_FORMAT].append(label)
                    elif replacing and os.path.dirname(images[label]) not in replacing:
                        self.unread[_REPLACED].append(label)
                    else:
                        self.unread[_NOT_LISTED].append(label)
        self.notes[_NOT_NEEDED] += self._unclaimed(sorted(pair_masks(found.top).files()))
        self._record_unknown(list(self._unclaimed(tree.paths(*_LABEL_SUFFIXES))))
        for path in self._unclaimed(tree.paths(*foreign.SUFFIXES)):
            self.notes[_cause(path) or _UNKNOWN].append(path)
        if not found.sources:
            strays = self._unclaimed(pair_masks(found.top).strays)
            self.notes["file looks like a mask, but no image has its name"] += strays
        self.notes[_UNUSED_IMAGE] += self._unclaimed(tree.paths(*IMAGE_SUFFIXES))
        for folder, kind in tree.passed_over.items():
            self.notes[f"folder holds {kind}, and is passed over"].append(folder)

    @cached_property
    def objects(self) -> dict[str, list[str]]:
        """The class of each object that the used sources have, by its image's real path."""
        return _objects_by_image(source.table for source in self.found.sources)

    @cached_property
    def linked(self) -> set[str]:
        """The real paths of the label files that are read through a link."""
        labels = (label for accounts in self.accounts for label in accounts.labels)
        return {os.path.realpath(label) for label in labels if os.path.islink(label)}

    def _given_folders(self, split: str | None) -> set[str]:
        """The folders that a file gives for this split, unless they are named for another."""
        top = Path(os.path.realpath(self.found.top))
        given = [s for s in self.found.sources if split and s.part == split and s.path.is_file()]
        folders = {os.path.dirname(image) for source in given for image in source.images}
        inside = [Path(f).relative_to(top).parts for f in folders if Path(f).is_relative_to(top)]
        named = {split_named(part) for parts in inside for part in parts}
        reads_here = any(Path(image).is_relative_to(top) for image in self.images)
        return folders if reads_here and named <= {split, None} else set()

    def _adds_to(self, source: Source) -> int:
        """Count the labelled images to which an unused source would add objects.

        If its format is in use, those to which it would add classes count too.
        """
        is_alike = any(source.form is other.form for other in self.found.sources)
        return sum(
            len(names) > len(self.objects[image])
            or (is_alike and not set(names) <= set(self.objects[image]))
            for image, names in _objects_by_image([source.table]).items()
            if image in self.labelled
        )

    def _record_source(self, source: Source, path: str) -> None:
        """Record why the file `path` of a source is not used, and how many images that affects."""
        if source.table is None:
            self.unread["label file cannot be read"].append(source.error.removesuffix("."))
            return
        if source.finds_its_images():
            lost = len(source.images - self.labelled)
        else:
            names = set(map(os.path.basename, self.labelled))
            lost = sum(os.path.basename(image) not in names for image in source.images)
        if source.table.accounts.labels or not len(source.table.labels):
            # It only lists images. Their label files are entered one by one.
            self.notes["list of images is not needed"].append(path)
        else:
            added = self._adds_to(source)
            if lost:
                reason = _NOT_LISTED
            elif added:
                reason = _DIFFERS
            else:
                reason = _COPY
            self.unread[reason].append(path)
            self.images_of[path] = lost + added

    def _record_unknown(self, paths: list[str]) -> None:
        """Record files in no known format: as unread labels if they go with unlabelled images.

        Others become notes, or are passed over if nothing points to their being labels.
        """
        if not paths:
            return
        labelled = stems_of(self.labelled)
        images = list(tree_of(self.found.top).paths(*IMAGE_SUFFIXES))
        bare = stems_of(
            p for p, real in zip(images, real_paths(images)) if real not in self.labelled
        )
        for path in paths:
            stem = folded(os.path.basename(path)).rpartition(".")[0]
            cause = _cause(path)
            is_of_image = stem in bare or stem in labelled
            start = b"" if is_of_image else head(Path(path))
            if stem in bare:
                self.unread[cause or _UNKNOWN].append(path)
            elif stem in labelled:
                reason = cause or "file beside a labelled image is in no known format"
                self.notes[reason].append(path)
            elif not _DOCUMENT.match(stem) and _IMAGE_NAME.search(start):
                text = folded(start.decode(errors="replace"))
                mentioned = bare.intersection(re.findall(r"[^\s\"',;<>/\\]+\.\w+", text))
                if mentioned - labelled:
                    self.unread[cause or _UNKNOWN].append(path)
                    self.images_of[path] = len(mentioned)
                else:
                    self.notes[cause or "file names images, but is in no known format"].append(path)
            elif cause or not (self.found.sources or _DOCUMENT.match(stem)):
                self.notes[cause or _UNKNOWN].append(path)

    def lost(self) -> list[str]:
        """The label files whose labels are not used at all."""
        imageless = [path for accounts in self.accounts for path in accounts.unread]
        rest = (paths for reason, paths in self.unread.items() if reason not in _NOT_LOST)
        return imageless + [path for paths in rest for path in paths]

    def error(self, limit: float) -> str:
        """The error's text if the share of lost labels is over `limit`, or else "".

        They are weighed both as files and by the images that they label.
        """
        lost = self.lost()
        files = sum(len(accounts.labels) or 1 for accounts in self.accounts)
        images = sum(self.images_of.get(path, 1) for path in lost)
        by_images = too_many_unread(images, len(self.labelled), limit)
        return by_images or too_many_unread(len(lost), files, limit)

    def findings(self) -> Iterator[Finding]:
        """Yield an error for each unreadable folder, then a warning or a note for each reason."""
        for folder, cause in tree_of(self.found.top).unreadable.items():
            yield Finding("error", f"the folder {folder} cannot be read ({cause})")
        yield from (Finding("warning", reason, paths) for reason, paths in self.unread.items())
        yield from (Finding("note", reason, paths) for reason, paths in self.notes.items() if paths)
