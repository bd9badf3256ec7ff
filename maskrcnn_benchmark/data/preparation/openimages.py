"""From Open Images' class and box files to COCO JSON. Boxes wait on disk, so memory is bounded."""

import csv
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import msgspec

from maskrcnn_benchmark.data.media.images import check_image, read_size
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.downloads import Track, download, fingerprint
from maskrcnn_benchmark.utils.outputs import publishing_file
from maskrcnn_benchmark.utils.threads import thread_map

LABELS = "labels/openimages-mlperf.json"

_Image = tuple[str, int, int]  # id, width, height
Box = tuple[str, int, float, float, float, float, bool]
"""Image id, category id, left, right, top, bottom (fractions of the image), and is a group."""

_COLUMNS = ("ImageID", "LabelName", "XMin", "XMax", "YMin", "YMax", "IsGroupOf")
_IS_GROUP = {"1": True, "0": False, "-1": False}  # -1 is "not known"
_IMAGE_ID = re.compile(r"[0-9a-f]{16}")
_REMEDY = "Use the official file, unchanged."
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE boxes (image TEXT, category, x1, x2, y1, y2, crowd);
    CREATE TABLE images (image TEXT PRIMARY KEY, number, width, height) WITHOUT ROWID;
    CREATE TABLE wanted (image TEXT PRIMARY KEY) WITHOUT ROWID;
"""


def read_names(path: Path | None) -> list[str]:
    """Read class names from a file with one on each line. Without a path, return MLPerf's."""
    if path is None:
        return list(json.loads(Path(__file__).with_name("mlperf_classes.json").read_bytes()))
    with _open_text(path) as file:
        names = list(dict.fromkeys(filter(None, map(str.strip, file))))
    if not names:
        raise InputError(f"{path} is empty. Write one class name on each line.")
    return names


def read_categories(path: Path, names: Sequence[str]) -> dict[str, int | None]:
    """Map every label, such as /m/0cmf2, to its name's place in `names`, or to None."""
    places = {name: place for place, name in enumerate(names)}
    categories: dict[str, int | None] = {}
    for line, row in _csv_rows(path):
        if len(row) < 2:
            raise InputError(f"{path}, line {line}: expected a label, a comma, a name. {_REMEDY}")
        categories[row[0].strip()] = places.get(row[1].strip())
    found = set(categories.values())
    if missing := [name for name in names if places[name] not in found]:
        raise InputError(
            f"{path} lacks {len(missing)} of the {len(names)} class names: {', '.join(missing)}. "
            "Give a newer --class-file, or choose other names with --classes."
        )
    return categories


def read_boxes(path: Path, categories: Mapping[str, int | None]) -> Iterator[Box]:
    """The boxes of the chosen classes, in the file's order."""
    rows = _csv_rows(path)
    header = [name.strip().lower() for name in next(rows, (0, []))[1]]
    if missing := [name for name in _COLUMNS if name.lower() not in header]:
        raise InputError(
            f"{path}: the first row must name the columns, with commas between them, and lacks "
            f"{', '.join(missing)}. {_REMEDY}"
        )
    places = [header.index(name.lower()) for name in _COLUMNS]
    for line, row in rows:
        try:
            if len(row) != len(header):
                raise ValueError(f"it has {len(row)} fields, and the header has {len(header)}")
            image, label, *edges, group = (row[place].strip() for place in places)
            if not label.startswith("/"):
                raise ValueError(f"LabelName is {label!r}, not a label such as /m/0cmf2")
            category = categories.get(label)
            if category is None:
                continue
            if not _IMAGE_ID.fullmatch(image):
                raise ValueError(f"ImageID is {image!r}, not 16 lower-case hexadecimal digits")
            if group not in _IS_GROUP:
                raise ValueError(f"IsGroupOf is {group!r}, not 1, 0 or -1")
            left, right, top, bottom = map(float, edges)
            # A box may overhang its image, and is clipped for training. This refuses pixels.
            if not all(-1 <= edge <= 2 for edge in (left, right, top, bottom)):
                raise ValueError(f"the edges {', '.join(edges)} are not fractions of the image")
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}. {_REMEDY}") from error
        yield image, category, left, right, top, bottom, _IS_GROUP[group]


def _csv_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row of a CSV file that is not blank, with its line number."""
    with _open_text(path) as file:
        reader = csv.reader(file, skipinitialspace=True)
        try:
            yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. {_REMEDY}") from error


@contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    """Open a UTF-8 file to read. A fault in reading it becomes an `InputError`."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Correct the path.") from error


def prepare_split(
    box_file: Path,
    folder: Path,
    names: Sequence[str],
    categories: Mapping[str, int | None],
    image_url: str | None,
    workers: int,
    track: Track,
) -> tuple[int, int]:
    """Convert one split's boxes to COCO JSON at `folder / LABELS`, and count its images and boxes.

    Images that `folder / "data"` lacks are fetched from under `image_url`, if that is given.
    """
    target = folder / LABELS
    try:
        with (
            publishing_file(target, _is_written_by_prepare) as draft,
            closing(sqlite3.connect(draft.with_name("boxes.db"))) as store,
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
            measure = partial(_fetch_and_measure, folder / "data", image_url)
            sized = track(thread_map(measure, ids, workers), f"{folder.name} images", num_images)
            for number, (image, width, height) in enumerate(sized, 1):
                store.execute("INSERT INTO images VALUES (?,?,?,?)", (image, number, width, height))

            with open(draft, "wb") as file:
                listed = ({"id": id, "name": name} for id, name in enumerate(names))
                _write_list(file, b'{"categories":', listed)
                _write_list(file, b',"images":', _image_records(store))
                annotations = track(_annotation_records(store), f"Writing {target.name}", num_boxes)
                _write_list(file, b',"annotations":', annotations)
                file.write(b"}\n")
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot keep the boxes in {target.parent}: {error}.") from error
    return num_images, num_boxes


def _is_written_by_prepare(path: Path) -> bool:
    """Whether the file starts as `prepare_split` writes it, which no JSON library's output does."""
    start = b'{"categories":[\n{"id":0,'
    with open(path, "rb") as file:
        return file.read(len(start)) == start


def _fetch_and_measure(folder: Path, url: str | None, image: str) -> _Image:
    """Return an image's id, width and height. With a `url`, download it first if it is absent."""
    path = folder / f"{image}.jpg"
    if url:
        download(f"{url}/{path.name}", path, check=lambda file: check_image(file, read_size(file)))
        # Or a million images would leave a million lock files.
        path.with_name(f".{fingerprint(path.name)}.lock").unlink(missing_ok=True)
    elif not path.exists():
        raise InputError(f"The image {path} is missing. Put it there, or add --download-images.")
    return image, *read_size(path)


def _image_records(store: sqlite3.Connection) -> Iterator[dict[str, object]]:
    """Yield the entries of COCO's `images` list from the database."""
    for image, number, width, height in store.execute("SELECT * FROM images ORDER BY image"):
        yield {"id": number, "file_name": f"{image}.jpg", "width": width, "height": height}


def _annotation_records(store: sqlite3.Connection) -> Iterator[dict[str, object]]:
    """Yield the entries of COCO's `annotations` list from the database, with boxes in pixels."""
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


def _write_list(file: IO[bytes], opening: bytes, items: Iterable[dict[str, object]]) -> None:
    """Write `opening` and then the items as a JSON list, one a line, as they come."""
    file.write(opening + b"[")
    for position, item in enumerate(items):
        file.write((b",\n" if position else b"\n") + msgspec.json.encode(item))
    file.write(b"]")
