"""The tables and data sets that `predict` writes, for a model whose detections are fixed."""

import csv
import json
import os
import shutil
import signal
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import torch
from layout_writers import MASK_FORMATS
from PIL import Image

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.formats import WRITERS
from maskrcnn_benchmark.data.formats.provenance import with_provenance
from maskrcnn_benchmark.data.formats.survey import survey
from maskrcnn_benchmark.data.media.encoding import writing_video
from maskrcnn_benchmark.data.media.images import read_image
from maskrcnn_benchmark.data.near_copies import same_scene
from maskrcnn_benchmark.data.rle import rasterise
from maskrcnn_benchmark.modeling.detector import name_classes
from maskrcnn_benchmark.predicting.pipeline import _Stages
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints

pytestmark = pytest.mark.slow

CLASSES = Classes(("=1+1", "шар <b>", "007"), (3, 5, 9))
SIZE = (96, 64)
BOXES = [[10, 5, 40, 35], [50, 20, 90, 60], [2, 40, 12, 50]]
SURE, UNSURE, EMPTY = 200, 120, 0
SCORES = {SURE: [0.95, 0.9, 0.02], UNSURE: [0.7, 0.45, 0.3], EMPTY: []}
DETECT = _Stages.detect


class Fixed(torch.nn.Module):
    """An image's brightness chooses the scores. The first mask has a hole."""

    kind = "box"

    def forward(self, images):
        scores = SCORES[min(SCORES, key=lambda grey: abs(grey - images.pixels.float().mean()))]
        found = ContinuousBoxList(BOXES, SIZE)
        found.add_field("labels", torch.tensor([1, 2, 1]))
        if self.kind == "mask":
            found.add_field("mask", masks := torch.ones(3, 1, 14, 14))
            masks[0, 0, 4:10, 4:10] = 0
        if self.kind == "keypoints":
            points = found.bbox.reshape(-1, 2, 2)
            found.add_field("keypoints", predicted_keypoints(points, points[..., 0], SIZE))
        found = found[: len(scores)]
        found.add_field("scores", torch.tensor(scores))
        return [found]


@pytest.fixture
def detector(monkeypatch):
    name_classes(model := Fixed(), CLASSES)
    made = Detector(load_config(None, ["MODEL.DEVICE", "cpu", "INPUT.MIN_SIZE_TEST", 64]), model)
    monkeypatch.setattr(Detector, "load", lambda *_, **__: made)
    return made


@pytest.fixture
def predict(maskrcnn, detector, tmp_path):
    """From `in` to `out`."""
    for name, grey in (("a.png", EMPTY), ("b.png", SURE), ("c.png", UNSURE)):
        save(tmp_path / "in" / name, grey)
    given, output = tmp_path / "in", tmp_path / "out"
    return lambda *words: maskrcnn("predict", "stub://", given, "--output", output, *words)


def save(path, grey):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", SIZE, (grey,) * 3).save(path, "PNG")


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_the_tables_count_measure_and_rank(predict, detector, tmp_path):
    assert predict()[0] == 0
    assert rows(tmp_path / "out/counts.csv") == [
        ["file_name", "frame", "image_id", "'=1+1", "шар <b>", "007", "total"],
        ["a.png", "", 1, 0, 0, 0, 0],
        ["b.png", "", 2, 1, 1, 0, 2],
        ["c.png", "", 3, 1, 0, 0, 1],
    ]
    objects = rows(tmp_path / "out/objects.csv")
    assert len(objects) == 4
    assert objects[2][:10] == ["b.png", "", 2, "шар <b>", 0.9, 50, 20, 40, 40, 1600]
    ranked = [(row[0], row[3]) for row in rows(tmp_path / "out/to_label.csv")[1:]]
    assert ranked == [("c.png", 1.05), ("b.png", 0.15), ("a.png", 0)]
    detector.model.kind = "mask"
    assert predict()[0] == 0
    pixels = detector.predict(tmp_path / "in/b.png").masks.sum((1, 2)).tolist()
    assert [row[9] for row in rows(tmp_path / "out/objects.csv")[1:3]] == pixels != [900, 1600]


def test_labelled_images_are_not_ranked(predict, tmp_path):
    (tmp_path / "in/c.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    assert predict()[0] == 0
    assert [row[0] for row in rows(tmp_path / "out/to_label.csv")[1:]] == ["b.png", "a.png"]


def test_auto_takes_each_class_own_threshold(predict, detector, tmp_path):
    code, text = predict("--threshold", "auto")
    assert code == 2 and "holds no suggested thresholds" in text and not (tmp_path / "out").exists()
    detector.thresholds = dict(zip(CLASSES.names, (0.8, 0.4, 0.5)))
    assert predict("--threshold", "auto")[0] == 0
    assert [row[4] for row in rows(tmp_path / "out/objects.csv")[1:]] == [0.95, 0.9, 0.45]
    assert detector.predict(tmp_path / "in/c.png", "auto").class_names == ["шар <b>"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["box", "mask", "keypoints"])
@pytest.mark.parametrize("form", MASK_FORMATS)
def test_prelabels_are_read_back_as_they_were_found(
    maskrcnn, predict, detector, tmp_path, form, kind
):
    odd = ["sub/b.png", "sub/B.jpg", " é #?%\\.png", "x\ny.png", os.fsdecode(b"\xe9.png")]
    for name in (*odd, "classes.png", "train.png"):
        save(tmp_path / "in" / name, SURE)
    with writing_video(tmp_path / "in/clip.mp4", 10) as add:
        for grey in (SURE, EMPTY):
            add(np.full((*SIZE[::-1], 3), grey, np.uint8))
    detector.model.kind = kind
    code, text = predict("--format", form)
    assert code == 0 and "model-labelled data set of 12 image" in text, text
    code, text = maskrcnn("check", tmp_path / "out", "--json")
    assert code == 0 and "is not read, since it holds predictions" in text
    (source,) = survey(tmp_path / "out").sources
    table = source.table
    assert len(table) == 12 and table.classes.names == CLASSES.names and not table.repairs
    for row in range(len(table)):
        pixels, span = read_image(table.image_path(row)), table.objects(row)
        found = detector.predict(pixels)
        assert np.ptp(pixels) < 5 and table.labels[span].tolist() == found.labels.tolist()
        for index, one in zip(range(span.start, span.stop), found, strict=True):
            box = one.to_coco()[0]["bbox"]
            if one.has_masks and form not in ("coco", "voc"):
                box = cv2.boundingRect(one.masks[0].view(np.uint8))
            assert np.allclose(table.boxes[index], box, atol=0.01)
            if one.has_masks:
                wrong = rasterise(table.segmentation(index, SIZE), SIZE) != one.masks[0]
                is_simplified = form in ("cvat", "labelme")
                assert wrong.sum() <= (0.05 * one.areas[0] if is_simplified else 0)
            elif kind == "keypoints" and form != "voc":
                assert np.allclose(table.keypoints[index], one.keypoints[0] * (1, 1, 2), atol=0.01)


def test_scores_are_where_each_tool_reads_them(predict, tmp_path):
    def written(form, name):
        assert predict("--format", form)[0] == 0
        return (tmp_path / "out" / name).read_text("utf-8")

    wanted = [0.95, 0.9, 0.7]
    coco = json.loads(written("coco", "annotations/instances_train.json"))
    assert [one["score"] for one in coco["annotations"]] == wanted
    labelme = json.loads(written("labelme", "train/b.json"))
    assert [shape["score"] for shape in labelme["shapes"]] == wanted[:2]
    cvat = ElementTree.fromstring(written("cvat", "annotations.xml"))
    assert [float(a.text) for a in cvat.findall(".//box/attribute[@name='score']")] == wanted
    assert [name.text for name in cvat.findall(".//label//attribute/name")] == ["score"] * 3
    tasks = json.loads(written("label-studio", "tasks.json"))
    assert [task["predictions"][0]["score"] for task in tasks] == [0, 0.925, 0.7]
    assert [r["score"] for task in tasks for r in task["predictions"][0]["result"]] == wanted
    lines = written("yolo", "labels/train/b.txt").splitlines()
    assert [len(line.split()) for line in lines] == [5, 5]
    folders = {path.name for path in (tmp_path / "out").glob("[!.]*") if path.is_dir()}
    assert folders == {"images", "labels", "drawn_predictions"}  # None is of an earlier format.


def test_an_export_of_label_studio_gives_no_predictions(maskrcnn, predict, tmp_path):
    assert predict("--format", "label-studio")[0] == 0
    tasks = json.loads((file := tmp_path / "out/tasks.json").read_bytes())
    exported = [task | {"annotations": []} for task in tasks]
    exported[2]["annotations"] = exported[2]["predictions"]
    (tmp_path / "out/project-1.json").write_text(json.dumps(exported))
    code, text = maskrcnn("check", tmp_path / "out")
    assert code == 2 and "several candidates" in text
    file.unlink()
    assert len(survey(tmp_path / "out").sources[0].table.labels) == 1


@pytest.mark.parametrize("form", WRITERS)
def test_corrections_are_never_replaced(predict, monkeypatch, tmp_path, form):
    assert predict("--format", form)[0] == 0
    names = "instances_train.json", "b.txt", "b.xml", "annotations.xml", "b.json", "tasks.json"
    (file,) = (path for path in contents(tmp_path / "out") if path.name in names)
    original, detect = file.read_bytes(), Fixed.forward
    file.write_bytes(original + b"\n")
    before = contents(tmp_path / "out")
    for words in (["--format", form], ["--format", "coco"], ["--format", "yolo"], []):
        code, text = predict(*words, "--threshold", 0)
        assert code == 2 and "--output" in text and contents(tmp_path / "out") == before

    def meanwhile(*arguments, **named):
        file.write_bytes(original + b"\n")
        return detect(*arguments, **named)

    file.write_bytes(original)
    monkeypatch.setattr(Fixed, "forward", meanwhile)
    assert predict("--format", form)[0] == 2 and file.read_bytes() == original + b"\n"


def test_labels_of_other_images_are_not_lost(predict, tmp_path):
    assert predict("--format", "yolo")[0] == 0
    (tmp_path / "in/c.png").rename(tmp_path / "in/d.png")
    code, text = predict("--format", "yolo")
    assert code == 2 and "c.png" in text and (tmp_path / "out/labels/train/c.txt").exists()


def test_only_an_output_among_its_inputs_is_passed_over(maskrcnn, predict, tmp_path):
    assert predict("--format", "coco")[0] == 0
    assert [len(source.table) for source in survey(tmp_path).sources] == [3]
    for _ in range(2):
        options = "--format", "coco", "--output", tmp_path / "in/labelled"
        code, text = maskrcnn("predict", "stub://", tmp_path / "in", *options)
        assert code == 0 and "data set of 3 image" in text


@pytest.mark.parametrize("form", WRITERS)
def test_a_copy_without_hidden_files_is_the_same_data(maskrcnn, predict, tmp_path, form):
    assert predict("--format", form)[0] == 0
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    (source,) = survey(copy).sources
    assert len(source.table) == 3 and not any("drawn" in path for path in source.images)
    assert maskrcnn("check", copy)[0] == 0


def prelabelled(folder):
    """Each split's images by stem, and whether each has untouched pre-labels."""
    tables = [(source.split, with_provenance(source.table)) for source in survey(folder).sources]
    return {
        (split, Path(name).stem): bool(is_untouched)
        for split, table in tables
        for name, is_untouched in zip(table.file_names, table.is_prelabelled(), strict=True)
    }


@pytest.mark.parametrize("kind", ["box", "mask"])
@pytest.mark.parametrize("form", WRITERS)
def test_prelabels_are_known_as_such_and_keep_their_split(predict, detector, tmp_path, form, kind):
    detector.model.kind = kind
    shutil.rmtree(tmp_path / "in")
    expected = {("train", "a"): EMPTY, ("train", "b"): SURE, ("val", "c"): SURE}
    expected |= {("test", "d"): UNSURE}
    for (split, stem), grey in expected.items():
        save(tmp_path / f"in/{split}/images/{stem}.png", grey)
    assert predict("--format", form)[0] == 0
    assert prelabelled(tmp_path / "out") == dict.fromkeys(expected, True)


def test_prelabels_take_their_split_from_the_annotations(predict, tmp_path):
    for split, name in ("train", "b.png"), ("val", "c.png"):
        (tmp_path / "in" / name).with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2\n")
        (tmp_path / f"in/{split}.txt").write_text(f"./{name}\n")
    (tmp_path / "in/data.yaml").write_text("train: train.txt\nval: val.txt\nnames: [x]\n")
    assert predict("--format", "coco")[0] == 0
    assert set(prelabelled(tmp_path / "out")) == {("train", "a"), ("train", "b"), ("val", "c")}


@pytest.mark.parametrize(
    "edit, is_untouched",
    [
        (lambda shapes: shapes.reverse(), True),
        (lambda shapes: shapes[0]["points"][0].__setitem__(0, 10.004), True),
        (lambda shapes: shapes[0]["points"][0].__setitem__(0, 11), False),
        (lambda shapes: shapes[0].update(label="007"), False),
        (lambda shapes: shapes.pop(), False),
    ],
)
def test_an_edit_counts_though_its_shape_keeps_the_score(predict, tmp_path, edit, is_untouched):
    assert predict("--format", "labelme")[0] == 0
    (file,) = (tmp_path / "out").rglob("b.json")
    content = json.loads(file.read_text("utf-8"))
    edit(content["shapes"])
    file.write_text(json.dumps(content))
    found = prelabelled(tmp_path / "out")
    assert found == {("train", "a"): True, ("train", "b"): is_untouched, ("train", "c"): True}


def test_saved_frames_are_known_as_one_video_whatever_they_show(predict, tmp_path):
    with writing_video(tmp_path / "in/clip.mp4", Fraction(10)) as add:
        for grey in SURE, UNSURE, SURE:
            add(np.full((*SIZE[::-1], 3), grey, np.uint8))
    assert predict("--format", "yolo", "--no-pictures")[0] == 0
    table = survey(tmp_path / "out").sources[0].table
    linked = {Path(table.file_names[row]).stem for row in same_scene([table]).ravel()}
    assert linked == {"clip_000000", "clip_000001", "clip_000002"}


def looked_at(monkeypatch, stop_after=None, meanwhile=lambda name: None):
    """The names of the images that the model is given. SIGTERM comes after `stop_after` of them."""
    names = []

    def detect(stages, batch):
        for passage in batch:
            if passage.image is not None:
                if len(names) == stop_after:
                    signal.raise_signal(signal.SIGTERM)
                names.append(passage.task.name)
                meanwhile(passage.task.name)
        return DETECT(stages, batch)

    monkeypatch.setattr(_Stages, "detect", detect)
    return names


@pytest.mark.parametrize("words", [(), ("--no-pictures",), ("--format", "coco")], ids=str)
def test_the_same_command_goes_on_after_sigterm(predict, detector, monkeypatch, tmp_path, words):
    detector.model.kind = "mask"
    assert predict(*words)[0] == 0
    whole = contents(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    for stop_after, wanted in ((2, ["a.png", "b.png"]), (0, [])):
        names = looked_at(monkeypatch, stop_after)
        code, text = predict(*words)
        assert code == 143 and names == wanted and "has the first 2 image" in text
        assert len(rows(tmp_path / "out/counts.csv")) == 3
    names = looked_at(monkeypatch)
    assert predict(*words)[0] == 0 and names == ["c.png"]
    assert contents(tmp_path / "out") == whole
    assert predict(*words)[0] == 0 and names == ["c.png", "a.png", "b.png", "c.png"]


@pytest.mark.parametrize("change", ["threshold", "image", "picture"])
def test_what_has_changed_since_a_stop_is_done_again(predict, monkeypatch, tmp_path, change):
    looked_at(monkeypatch, 2)
    assert predict()[0] == 143
    if change == "image":
        save(tmp_path / "in/a.png", SURE)
    elif change == "picture":
        (tmp_path / "out/a.png").unlink()
    names = looked_at(monkeypatch)
    assert predict("--threshold", 0.4 if change == "threshold" else 0.5)[0] == 0
    assert names == (["a.png", "b.png", "c.png"] if change == "threshold" else ["a.png", "c.png"])


def test_a_picture_that_cannot_be_written_costs_nothing_else(predict, tmp_path):
    save(tmp_path / "in/sub/d.png", SURE)
    save(tmp_path / f"in/{'x' * 251}.bmp", SURE)  # With `.jpg` added, the name is too long.
    (tmp_path / "out").mkdir()
    (tmp_path / "out/sub").write_text("mine")
    code, text = predict()
    assert code == 2 and text.count("was not drawn") == 2
    assert len(rows(tmp_path / "out/counts.csv")) == 6 and (tmp_path / "out/c.png").exists()
    assert (tmp_path / "out/sub").read_text() == "mine"


@pytest.mark.parametrize("gone", ["a.png", "c.png"], ids=["after its turn", "before its turn"])
def test_an_input_that_vanishes_costs_nothing_else(predict, monkeypatch, tmp_path, gone):
    file = tmp_path / "in" / gone
    if gone == "a.png":
        looked_at(monkeypatch, None, lambda name: name == "b.png" and file.unlink())
    else:  # Images are read ahead, so it goes as soon as the inputs are listed.
        load = Detector.load
        monkeypatch.setattr(Detector, "load", lambda *_, **__: file.unlink() or load())
    code, text = predict("--format", "yolo")
    assert code == 2 and gone in text and "data set of 2 image" in text
    assert [len(source.table) for source in survey(tmp_path / "out").sources] == [2]


def test_users_names_never_take_the_place_of_ours(predict, detector, monkeypatch, tmp_path):
    name_classes(detector.model, Classes(("Total", "frame", "frame (class)"), (1, 2, 3)))
    monkeypatch.setattr(Detector, "load", lambda *_, **__: Detector(detector.cfg, detector.model))
    for name in ("counts.csv/d.png", "e.bmp", "e.bmp.jpg/f.png"):
        save(tmp_path / "in" / name, SURE)
    assert predict()[0] == 0
    header, *counts = rows(tmp_path / "out/counts.csv")
    assert header[3:] == ["Total (class)", "frame (class) (class)", "frame (class)", "total"]
    pictures = [path for path in contents(tmp_path / "out") if path.suffix in (".png", ".jpg")]
    assert len(pictures) == len(counts) == 6


def test_counts_that_a_limit_has_cut_are_marked_and_come_first(
    predict, detector, monkeypatch, tmp_path
):
    detector.cfg.defrost()
    detector.cfg.MODEL.ROI_HEADS.DETECTIONS_PER_IMG = 3
    monkeypatch.setattr(Detector, "load", lambda *_, **__: Detector(detector.cfg, detector.model))
    code, text = predict("--threshold", 0.25)
    assert code == 0 and "1 of 3 images fill a limit" in text and "DETECTIONS_PER_IMG" in text
    assert [row[-1] for row in rows(tmp_path / "out/counts.csv")] == ["limit_reached", 0, 0, 1]
    assert rows(tmp_path / "out/to_label.csv")[1][::5] == ["c.png", 1]
    assert (
        "fill a limit" not in predict()[1] and rows(tmp_path / "out/counts.csv")[0][-1] == "total"
    )
