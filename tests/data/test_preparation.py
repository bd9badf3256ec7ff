import io
import json
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from zipfile import ZipFile

import pytest
from PIL import Image
from tiny import THIN, words

from maskrcnn_benchmark.data.formats.coco import read_coco
from maskrcnn_benchmark.data.preparation.openimages import LABELS, prepare_split, read_names
from maskrcnn_benchmark.reporting.console import progress

A, B, C = "a" * 16, "b" * 16, "c" * 16
HEADER = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n"
BOXES = (
    f"{HEADER}{B},/m/263,0.25,0.75,0.5,1,1\n{A},/m/0,0,0.5,0,0.25,0\n"
    f"{C},/m/other,0,1,0,1,0\n{B},/m/1,0,1,0,1,-1\n"
)


def jpeg(width, height):
    Image.new("RGB", (width, height), "teal").save(data := io.BytesIO(), "JPEG")
    return data.getvalue()


def archive(files):
    with ZipFile(data := io.BytesIO(), "w") as content:
        for name, text in files.items():
            content.writestr(name, text)
    return data.getvalue()


@pytest.fixture
def mirror():
    classes = "".join(f"/m/{id},{name}\n" for id, name in enumerate(read_names(None)))
    files = {
        "/v5/class-descriptions-boxable.csv": classes.encode(),
        "/v5/validation-annotations-bbox.csv": BOXES.encode(),
        "/v6/oidv6-train-annotations-bbox.csv": BOXES.encode(),
        "/annotations/annotations_trainval2017.zip": archive({"annotations/a.json": "{}"}),
        "/zips/val2017.zip": archive({"val2017/1.jpg": "one"}),
        "/zips/train2017.zip": archive({"train2017/2.jpg": "two"}),
    }
    for split in ("train", "validation"):
        files |= {f"/{split}/{A}.jpg": jpeg(64, 48), f"/{split}/{B}.jpg": jpeg(40, 80)}
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{server.server_port}", files=files, asked=asked
        )
        server.shutdown()


@pytest.fixture
def prepare(maskrcnn, mirror, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *flags):
        images = ["--image-url-base", mirror.url] if name == "openimages" else []
        return maskrcnn("prepare", name, "--url-base", mirror.url, *images, *flags)

    return run


@pytest.mark.slow
def test_scattered_rows_become_labels_that_train(prepare, maskrcnn, tmp_path):
    assert prepare("openimages", "--download-images")[0] == 0
    folder = tmp_path / "datasets/openimages/train"
    content = json.loads((folder / LABELS).read_text())
    assert content["categories"][263:] == [{"id": 263, "name": "Zucchini"}]
    assert [
        (a["image_id"], a["category_id"], a["bbox"], a["iscrowd"]) for a in content["annotations"]
    ] == [(2, 263, [10, 40, 20, 40], 1), (1, 0, [0, 0, 32, 12], 0), (2, 1, [0, 0, 40, 80], 0)]
    table = read_coco(folder / LABELS)
    assert (table.root, table.repairs) == (folder / "data", ())
    assert sorted(path.name for path in table.root.iterdir()) == [f"{A}.jpg", f"{B}.jpg"]
    settings = THIN | {
        "MODEL.RETINANET.NUM_CLASSES": 265,
        "MODEL.RESNETS.NUM_GROUPS": 2,
        "INPUT.FIXED_SIZE": (64, 64),
        "SOLVER.MAX_ITER": 2,
        "OUTPUT_DIR": tmp_path / "run",
    }
    code, text = maskrcnn("train", "--config-file", "mlperf/retinanet", *words(settings))
    assert code == 0, text


def test_a_second_try_fetches_only_what_is_missing(prepare, mirror, tmp_path):
    name = f"/train/{B}.jpg"
    good, mirror.files[name] = mirror.files[name], b"<html>"
    code, text = prepare("openimages", "--download-images")
    assert code == 2 and name in text
    assert not (tmp_path / "datasets/openimages/train" / LABELS).exists()
    mirror.files[name] = good
    mirror.asked.clear()
    assert prepare("openimages", "--download-images")[0] == 0
    assert mirror.asked == [name]


@pytest.mark.slow
def test_missing_names_are_listed(prepare, shared):
    folder = shared("data/openimages")
    assert read_names(None) == read_names(folder / "mlperf_classes.txt")
    code, text = prepare("openimages", "--class-file", folder / "class-descriptions-boxable.csv")
    assert code == 2 and "lacks 5 of the 264" in text and "Egg (Food), French horn" in text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (BOXES, "--download-images"),
        (HEADER, "no box"),
        (BOXES.replace(",", ";"), "commas"),
        (BOXES.replace("0.75", "75"), "line 2: the edges"),
        (BOXES.replace(A, "../a"), "line 3: ImageID"),
        (BOXES[:-8], "line 5: it has"),
    ],
)
def test_bad_boxes_name_their_cause(prepare, tmp_path, content, cause):
    (tmp_path / "boxes.csv").write_text(content)
    code, text = prepare("openimages", "--train-boxes", "boxes.csv")
    assert code == 2 and cause in text


def test_rows_are_not_held_in_memory(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / f"data/{A}.jpg").write_bytes(jpeg(8, 8))
    peaks = []
    for rows in (1000, 20_000):
        (tmp_path / "boxes.csv").write_text(HEADER + f"{A},/m/0,0,1,0,1,0\n" * rows)
        tracemalloc.start()
        counts = prepare_split(
            tmp_path / "boxes.csv", tmp_path, ["Cat"], {"/m/0": 0}, None, 16, progress
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert counts == (1, rows)
    assert peaks[1] < peaks[0] + 200_000


def test_coco_fetches_again_only_what_was_lost(prepare, mirror, tmp_path):
    assert prepare("coco")[0] == 0
    folder = tmp_path / "datasets/coco"
    assert not list(folder.glob("*.zip"))
    (folder / "val2017/1.jpg").unlink()
    mirror.asked.clear()
    assert prepare("coco")[0] == 0
    assert mirror.asked == ["/zips/val2017.zip"]
    assert [path.read_text() for path in sorted(folder.glob("*/*"))] == ["{}", "two", "one"]


def test_an_archive_stays_inside_its_folder(prepare, mirror, tmp_path):
    mirror.files["/zips/val2017.zip"] = archive({"../outside": "x"})
    code, text = prepare("coco")
    assert code == 2 and "'../outside'" in text
    assert not (tmp_path / "datasets/outside").exists()


def test_changed_official_files_are_not_replaced(prepare, tmp_path):
    annotations = tmp_path / "datasets/coco/annotations/a.json"
    labels = tmp_path / "datasets/openimages/train" / LABELS
    for file, command in ((annotations, ["coco"]), (labels, ["openimages", "--download-images"])):
        file.parent.mkdir(parents=True)
        file.write_text("mine")
        code, text = prepare(*command)
        assert code == 2 and file.name in text and file.read_text() == "mine"
    annotations.write_text("{")  # Another unpacker was stopped.
    assert prepare("coco")[0] == 0 and annotations.read_text() == "{}"
