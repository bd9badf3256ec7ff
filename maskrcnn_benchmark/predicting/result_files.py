"""Write `predictions.json` and `images.json`, which agree however the work ends."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from maskrcnn_benchmark.data.media.finding import RESULT_FILES
from maskrcnn_benchmark.predicting.output_folder import OutputFolder, write_at
from maskrcnn_benchmark.structures.classes import Classes

NAMES = RESULT_FILES[:2]
Record = dict[str, Any]


def _endings(is_complete: bool) -> tuple[bytes, bytes]:
    return b"\n]\n", b'\n], "complete": %s}\n' % json.dumps(is_complete).encode()


def read_detections(folder: OutputFolder) -> Iterator[Record]:
    """The records that were written, one at a time. Each has a line of its own."""
    with open(folder.path / NAMES[0], "rb") as file:
        texts = (line.strip(b"[],\n") for line in file)
        yield from map(json.loads, filter(None, texts))


@contextmanager
def writing_results(
    folder: OutputFolder, classes: Classes
) -> Iterator[Callable[[Record, Sequence[Record]], None]]:
    """Yields a function that adds an image and its detections. Without any, no file appears.

    Each addition also writes the files' endings, so that a full disk has room for them.
    """
    categories = [{"id": id, "name": name} for id, name in zip(classes.ids, classes.names)]
    openings = b"[", b'{"categories": %s,\n"images": [' % json.dumps(categories).encode()
    drafts = [folder.draft(folder.path / name) for name in NAMES]
    ends, is_complete = [0, 0], False

    def add(image: Record, detections: Sequence[Record]) -> None:
        nonlocal ends
        reached = []
        parts = zip(files, ends, openings, (detections, [image]), _endings(False), strict=True)
        for file, end, opening, records, ending in parts:
            text = b"".join(b",\n" + json.dumps(record).encode() for record in records)
            end = write_at(file, end, text) if end > len(opening) else 0
            end = end or write_at(file, 0, opening + text[1:])
            write_at(file, end, ending)
            reached.append(end)
        ends = reached

    with ExitStack() as stack:
        files = [stack.enter_context(open(draft, "xb", buffering=0)) for draft in drafts]
        try:
            yield add
            is_complete = True
        finally:
            if any(ends):
                for file, end, ending in zip(files, ends, _endings(is_complete), strict=True):
                    file.truncate(write_at(file, end, ending))
            stack.close()
            for draft, name in zip(drafts, NAMES, strict=True):
                if any(ends):
                    folder.publish(draft, folder.path / name)
                draft.unlink(missing_ok=True)
