"""Write one split of Open Images as COCO JSON. Boxes wait on disk, so memory stays bounded."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import msgspec

from maskrcnn_benchmark.data.media.images import check_image, read_size
from maskrcnn_benchmark.data.preparation.openimages_csv import read_boxes
from maskrcnn_benchmark.data.preparation.progress import Track, untracked
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.downloads import download, fingerprint
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.threads import thread_map

LABELS = "labels/openimages-mlperf.json"

_Image = tuple[str, int, int]  # id, width, height
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE boxes (image TEXT, category, x1, x2, y1, y2, crowd);
    CREATE TABLE images (image TEXT PRIMARY KEY, number, width, height) WITHOUT ROWID;
    CREATE TABLE wanted (image TEXT PRIMARY KEY) WITHOUT ROWID;
"""


def prepare_split(
    box_file: Path,
    folder: Path,
    names: Sequence[str],
    categories: Mapping[str, int | None],
    image_url: str | None = None,
    workers: int = 16,
    track: Track = untracked,
) -> tuple[int, int]:
    """Write `folder / LABELS`, and count its images and boxes.

    Images that `folder / "data"` lacks are fetched from under `image_url`, if that is given.
    """
    target = folder / LABELS
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            TemporaryDirectory(prefix=".boxes-", dir=target.parent) as scratch,
            closing(sqlite3.connect(Path(scratch, "boxes.db"))) as store,
        ):
            store.executescript(_SCHEMA)
            boxes = track(read_boxes(box_file, categories), f"Reading {box_file.name}")
            num_boxes = store.executemany(
                "INSERT INTO boxes VALUES (?,?,?,?,?,?,?)", boxes
            ).rowcount
            if num_boxes <= 0:
                raise InputError(
                    f"{box_file} has no box of the chosen classes. Give another file or --classes."
                )
            store.execute("INSERT OR IGNORE INTO wanted SELECT image FROM boxes")
            (num_images,) = store.execute("SELECT count(*) FROM wanted").fetchone()

            ids = (image for (image,) in store.execute("SELECT image FROM wanted ORDER BY image"))
            measure = partial(_measure, folder / "data", image_url)
            sized = track(thread_map(measure, ids, workers), f"{folder.name} images", num_images)
            for number, (image, width, height) in enumerate(sized, 1):
                store.execute("INSERT INTO images VALUES (?,?,?,?)", (image, number, width, height))

            with atomic_write(target) as file:
                listed = ({"id": id, "name": name} for id, name in enumerate(names))
                _write_list(file, b'{"categories":', listed)
                _write_list(file, b',"images":', _images(store))
                annotations = track(_annotations(store), f"Writing {target.name}", num_boxes)
                _write_list(file, b',"annotations":', annotations)
                file.write(b"}\n")
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot keep the boxes in {target.parent}: {error}.") from error
    return num_images, num_boxes


def _measure(folder: Path, url: str | None, image: str) -> _Image:
    path = folder / f"{image}.jpg"
    if url:
        download(f"{url}/{path.name}", path, check=lambda file: check_image(file, read_size(file)))
        # Or a million images would leave a million lock files.
        path.with_name(f".{fingerprint(path.name)}.lock").unlink(missing_ok=True)
    elif not path.exists():
        raise InputError(f"The image {path} is missing. Put it there, or add --download-images.")
    return image, *read_size(path)


def _images(store: sqlite3.Connection) -> Iterator[dict[str, Any]]:
    for image, number, width, height in store.execute("SELECT * FROM images ORDER BY image"):
        yield {"id": number, "file_name": f"{image}.jpg", "width": width, "height": height}


def _annotations(store: sqlite3.Connection) -> Iterator[dict[str, Any]]:
    # CROSS JOIN keeps the boxes as the outer loop, so nothing has to be sorted.
    rows = store.execute(
        "SELECT boxes.rowid, number, category, crowd, x1 * width, y1 * height, "
        "(x2 - x1) * width, (y2 - y1) * height "
        "FROM boxes CROSS JOIN images USING (image) ORDER BY boxes.rowid"
    )
    for id, image, category, crowd, *box in rows:
        yield {
            "id": id,
            "image_id": image,
            "category_id": category,
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": crowd,
        }


def _write_list(file: IO[bytes], opening: bytes, items: Iterable[dict[str, Any]]) -> None:
    file.write(opening + b"[")
    for position, item in enumerate(items):
        file.write((b",\n" if position else b"\n") + msgspec.json.encode(item))
    file.write(b"]")
