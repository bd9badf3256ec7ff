"""Find the layouts in which images that are meant for testing would be trained on."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.data.formats.pairing import tree_of
from maskrcnn_benchmark.data.formats.parsing import folded, head
from maskrcnn_benchmark.data.formats.survey import Survey
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.splits import split_in


def untrained_folder(found: Survey) -> Iterator[Finding]:
    """Yield an error if a training folder has images but no labels, while other splits have them.

    Data that is named for testing would then take the place of the training data.
    """
    if found.pairs and not found.of_split("train"):
        for image in tree_of(found.top).paths(*IMAGE_SUFFIXES):
            parts = Path(image).parent.relative_to(found.top).parts
            if "train" in map(split_in, parts):
                what = (
                    f"the images in {os.path.dirname(image)} have no labels, so only "
                    f"{found.sources[0].entry} would be trained on. Add their labels, or name that"
                )
                yield Finding("error", what)
                return


def mistaken_splits(found: Survey) -> Iterator[Finding]:
    """Report training images that a folder's name or an unread list marks for testing."""
    if not found.pairs:
        return
    top = os.path.realpath(found.top)
    training = found.of_split("train")
    images = {image for source in training for image in source.images}
    folders = {os.path.relpath(folder, top) for folder in set(map(os.path.dirname, images))}
    marks = {f: {split_in(part) for part in Path(f).parts} - {None} for f in sorted(folders)}
    is_listed_as_training = any(source.path.is_file() and source.named for source in training)
    doubtful = [folder for folder, splits in marks.items() if splits and "train" not in splits]
    if doubtful and not is_listed_as_training:
        what = "folder is trained on. If it is a split, name it val or test, beside train"
        yield Finding("warning", what, doubtful)
    known = {str(source.path) for source in found.sources}
    for source in found.sources:
        if source.table is not None:
            known.update(source.table.accounts.others)
    for pairs in found.pairs.values():
        known.update(pairs.images, pairs.lone)
    for path in tree_of(found.top).paths(".txt"):
        if path in known or "imagesets" in path.lower():
            continue
        if split_in(os.path.basename(path)) in ("val", "test"):
            others = [
                i for source in found.sources if source not in training for i in source.images
            ]
            trained = stems_of(images) - stems_of(others)
            lines = head(Path(path)).decode(errors="replace").splitlines()
            listed = [stems_of([line.strip(), line.split()[0]]) for line in lines if line.split()]
            if 2 * sum(not trained.isdisjoint(names) for names in listed) > len(listed):
                yield Finding(
                    "error",
                    f"{path} is not read, so the images that it lists would be trained on. Sort "
                    "them into train/ and val/, put VOC's lists of names into ImageSets/Main/, or "
                    "move it away",
                )


def stems_of(images: Iterable[str]) -> set[str]:
    """The case-folded file names of these paths, each with and without its suffix."""
    names = (folded(os.path.basename(image)) for image in images)
    return {stem for name in names for stem in (name, name.rpartition(".")[0])} - {""}
