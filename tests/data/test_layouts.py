"""Which data sets are found under a path, and what the ledger says of the other files."""

import json
import re
import zlib

import numpy as np
import pytest
from layout_writers import find_splits, write
from PIL import Image
from tiny import THIN, words

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.given_data import GivenData
from maskrcnn_benchmark.errors import InputError

BOX = "<xmin>5</xmin><ymin>5</ymin><xmax>12</xmax><ymax>12</ymax>"
SHAPE = {"label": "nut", "points": [[4, 4], [12, 12]], "shape_type": "rectangle"}
LABELS = {
    ".txt": "0 0.5 0.5 0.5 0.5\n",
    ".xml": f"<annotation><object><name>nut</name><bndbox>{BOX}</bndbox></object></annotation>",
    ".json": json.dumps({"shapes": [SHAPE]}),
}


def expanded(pattern):
    """`a/{1,2}.{png,txt}` is four names."""
    if not (match := re.search(r"{(.*?)}", pattern)):
        return [pattern]
    parts = (
        pattern[: match.start()] + part + pattern[match.end() :] for part in match[1].split(",")
    )
    return [name for part in parts for name in expanded(part)]


def lay_out(top, layout):
    """Each word is a file, `link>target`, `list=line+line` or `coco.json=image+image`."""
    for word in layout.split():
        names, _, content = word.partition("=")
        lines = [line for part in content.split("+") for line in expanded(part)]
        for name in expanded(names):
            path = top / name.partition(">")[0]
            path.parent.mkdir(parents=True, exist_ok=True)
            if ">" in name:
                path.symlink_to(name.partition(">")[2])
            elif content and path.suffix.lower() == ".json":
                write(path, coco(lines))
            elif content:
                write(path, "\n".join(lines).replace(":", ": ").replace("_.", " ."))
            elif path.suffix.lower() in LABELS:
                write(path, LABELS[path.suffix.lower()])
            else:
                rng = np.random.default_rng(zlib.crc32(name.encode()))
                Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
                    path, "PNG"
                )


def coco(names):
    one = {"category_id": 1, "bbox": [4, 4, 8, 8], "area": 64, "iscrowd": 0}
    return {
        "images": [
            {"id": n, "file_name": f, "width": 16, "height": 16} for n, f in enumerate(names)
        ],
        "annotations": [{"id": n + 1, "image_id": n} | one for n in range(len(names))],
        "categories": [{"id": 1, "name": "nut"}],
    }


@pytest.fixture
def check(maskrcnn, tmp_path):
    """Gives the exit code, each set's images and objects, and all that was said."""

    def run(layout, *more, inner=""):
        lay_out(top := tmp_path / "pump test é", layout)
        code, text = maskrcnn("check", top / inner, "--json", *more)
        sets = json.JSONDecoder().raw_decode(text)[0]["sets"] if text.startswith("{") else []
        counts = {s["name"]: (c["images"], c["objects"]) for s in sets if (c := s["contents"])}
        said = [f"{f['level']}: {f['what']} {f['cases']}" for s in sets for f in s["findings"]]
        return code, counts, "\n".join(said) if sets else text

    return run


# A layout, then the images of each split, all of which have one object.
SOUND = {
    "beside, at any depth": ("a/b/c/d/{1,2}.{png,@} a/3.{png,@}", {"train": 3}),
    "twins": ("images/{a,b}/{1,2}.png labels/{a,b}/{1,2}.@", {"train": 4}),
    "twins in another case": ("Images/Day/IMG_1.JPG LABELS/day/img_1.@", {"train": 1}),
    "twins with a prefix": (
        "{train,val}_images/1.png {train,val}_labels/1.@",
        {"train": 1, "val": 1},
    ),
    "siblings of any name": ("shots/{a,b}/1.jfif drawn/{a,b}/1.@", {"train": 2}),
    "the image's suffix in the label's name": ("1.png 1.png.@", {"train": 1}),
    "labels inside": ("{1,2}.png labels/{1,2}.@", {"train": 2}),
    "images inside": ("images/{1,2}.png {1,2}.@", {"train": 2}),
    "flat labels": (
        "images/train/{1,2}.png images/val/3.png labels/{1,2,3}.@",
        {"train": 2, "val": 1},
    ),
    "flat images": (
        "images/{1,2,3}.png labels/train/{1,2}.@ labels/val/3.@",
        {"train": 2, "val": 1},
    ),
    "splits above": ("{train,valid}/images/1.png {train,valid}/labels/1.@", {"train": 1, "val": 1}),
    "classes": ("{bus,car,train}/{1,2}.{png,@}", {"train": 6}),
    "days": ("{monday,train,test_run}/1.{png,@}", {"train": 3}),
    "two folders that are no splits": ("{train,test_run}/1.{png,@}", {"train": 2}),
    "classes in splits": ("{train,val}/{bus,train}/1.{png,@}", {"train": 2, "val": 2}),
    "splits in classes": ("{bus,train}/{train,val}/1.{png,@}", {"train": 2, "val": 2}),
    "named alike": ("pets_{train,test}/1.{png,@}", {"train": 1, "test": 1}),
    "days beside a test": ("{monday,tuesday,test}/1.{png,@} 2.{png,@}", {"train": 3, "test": 1}),
    "other words": ("{trainset,eval,holdOut}/1.{png,@}", {"train": 1, "val": 1, "test": 1}),
    "one odd sibling": ("DET-{train,val,test-dev}/1.{png,@}", {"train": 1, "val": 1, "test": 1}),
    "a link out": ("../far/{1,2}.{png,@} 3.{png,@} near>../far", {"train": 3}),
    "links in loops": (
        "a/1.{png,@} b/2.{png,@} a/up>.. a/out>../.. a/b>../b b/a>../a",
        {"train": 2},
    ),
    "a second way in": ("day/{1,2}.{png,@} latest>day", {"train": 2}),
    "a run and predictions": (
        "1.{png,@} runs/a/2.{png,@} runs/a/last_checkpoint=x found/1.png found/.maskrcnn-output=x",
        {"train": 1},
    ),
    "masks of the same names": ("images/1.png masks/1.png drawn/1.@ vis/1.png", {"train": 1}),
}


@pytest.mark.parametrize("suffix", LABELS)
@pytest.mark.parametrize("name", SOUND)
def test_label_files_find_their_images(check, name, suffix):
    layout, images = SOUND[name]
    code, counts, said = check(layout.replace("@", suffix[1:]))
    assert (code, counts) == (0, {split: (n, n) for split, n in images.items()}), said
    assert not re.search("warning: (?!folder is trained on)", said)


REFUSED = {
    "namesakes": ("1.{png,jpg,@}", "could be the labels of"),
    "flat labels of two days": ("images/{a,b}/1.png labels/1.@", "could be the labels of"),
    "labels of another day": (
        "day1/{1,2}.{png,@} day2/{3,4}.@ day3/{3,4}.png",
        "50% of the labels",
    ),
    "a misnamed twin": ("images/{a,b}/1.png labels/{a,bb}/1.@", "labels/bb/1"),
    "beside the splits": ("{train,val,old}/1.{png,@}", "its image is in no split.*old/1"),
    "no images": ("{1,2}.@", "no images|it lists no images"),
    "only the test images": ("train2017/1.png val2017/3.{png,@}", "train2017 have no labels"),
    "lists of stems": ("{a,b}.{png,@} train.txt=a test.txt=b", "test.txt is not read"),
    "only the test split": ("train/{1,2}.png test/3.{png,@}", "train have no labels"),
}


@pytest.mark.parametrize("suffix", LABELS)
@pytest.mark.parametrize("name", REFUSED)
def test_labels_are_never_lost_in_silence(check, name, suffix):
    layout, cause = REFUSED[name]
    code, _, said = check(layout.replace("@", suffix[1:]))
    assert code == 2 and re.search(cause, said), said


# A layout, its exit code, each split's images and objects, and what must be said.
CASES = {
    "COCO's own": (
        "annotations/{instances,captions,person_keypoints}_train2017.json=1.png train2017/1.png "
        "annotations/instances_val2017.json=2.png val2017/2.png test2017/3.png",
        *(0, {"train": (1, 1), "val": (1, 1)}, "note: image is in no annotation.*test2017"),
    ),
    "a file for each day": (
        "{monday,train,test_run}/a.json=1.png {monday,train,test_run}/1.png",
        *(0, {"train": (1, 1), "train_2": (1, 1), "train_3": (1, 1)}, "trained on.*test_run"),
    ),
    "two versions": ("v{1,2}.json=1.png 1.png", 2, {}, "several candidates for train: v1.json, v2"),
    "split by hand": (
        "pets_train.json=1.png pets-test.json=2.png all.json={1,2}.png {1,2}.png",
        *(0, {"train": (1, 1), "test": (1, 1)}, "warning: .*labels in another file.*all.json"),
    ),
    "a file that no split holds": (
        "train.json=1.png val.json=2.png more.json={3,4}.png {1,2,3,4}.png",
        *(2, {"train": (1, 1), "val": (1, 1)}, "error: 50% .*more.json"),
    ),
    "a converted copy": (
        "{1,2}.{png,xml,txt}",
        0,
        {"train": (2, 2)},
        "warning: .*another file.*1.txt",
    ),
    "half in each format": (
        "{1,2}.{png,xml} {3,4}.{png,txt}",
        2,
        {"train": (2, 2)},
        "another format",
    ),
    "a format for each split": (
        "train/1.{png,xml} val/2.{png,json} test/a.json=3.png test/3.png",
        *(0, dict.fromkeys(("train", "val", "test"), (1, 1)), "^(repair: .*size.*\n?)*$"),
    ),
    "a tenth is a warning": (
        "{1,2,3,4,5,6,7,8,9}.{png,txt} 0.txt",
        0,
        {"train": (9, 9)},
        "warning.*0.txt",
    ),
    "background": (
        "{1,2}.png 1.txt raw/3.png",
        0,
        {"train": (2, 1)},
        "background.*2.png(.|\n)*raw/3",
    ),
    "not labelled": (
        "{1,2}.png 1.xml",
        0,
        {"train": (1, 1)},
        "note: image is in no annotation.*2.png",
    ),
    "an unknown format": (
        "1.{png,xml} b/2.png b/2.csv=1,2,3,4",
        2,
        {"train": (1, 1)},
        "no known format",
    ),
    "VOC's lists": (
        "Annotations/{1,2,3,4}.xml JPEGImages/{1,2,3,4}.jpg ImageSets/Main/{train,cat_val}.txt=1 "
        "ImageSets/Main/val.txt=2 ImageSets/Main/trainval.txt=1+2 ImageSets/Action/val.txt=3+4",
        *(0, {"train": (1, 1), "val": (1, 1)}, "another of VOC's tasks.*3.xml"),
    ),
    "trainval without val": (
        "V/Annotations/{1,2}.xml V/JPEGImages/{1,2}.jpg V/ImageSets/Main/train.txt=1 "
        "V/ImageSets/Main/trainval.txt=1+2",
        *(0, {"train": (2, 2)}, "not needed.*train.txt"),
    ),
    "a stale list": (
        "Annotations/{1,2}.xml JPEGImages/{1,2}.jpg ImageSets/Main/train.txt=1",
        *(2, {"train": (1, 1)}, "in no split.*2.xml"),
    ),
    "a test split that data.yaml lacks": (
        "images/{train,test}/1.png labels/{train,test}/1.txt "
        "data.yaml=train:images/train+names:[a]",
        *(0, {"train": (1, 1), "test": (1, 1)}, "^$"),
    ),
    "a folder that data.yaml lacks": (
        "images/{a,b}/1.png labels/{a,b}/1.txt data.yaml=train:images/a+names:[a]",
        *(2, {"train": (1, 1)}, "in no split.*b/1.txt"),
    ),
    "a missing test path": (
        "images/1.png labels/1.txt data.yaml=train:images+test:images/test+names:[a]",
        *(2, {"train": (1, 1)}, "test is images/test, which does not exist"),
    ),
    "a tail that is another folder": (
        "images/{train,test}/1.png labels/{train,test}/1.txt data.yaml=train:train/images+nc:1",
        *(2, {}, "train/images, which does not exist"),
    ),
    "a stale list in data.yaml": (
        "train/{1,2,3}.{png,txt} a.txt=train/1.png data.yaml=train:a.txt+nc:1",
        *(2, {"train": (1, 1)}, "67% .*2.txt"),
    ),
    "objects that only the unread file has": (
        "{1,2}.{png,xml} a.json=1.png+2.png 2.txt=0_.5_.5_.5_.5+0_.2_.2_.2_.2",
        *(2, {"train": (2, 2)}, "other labels lack.*2.txt"),
    ),
    "links to single files": (
        "all/1.{png,txt} train/1.png>../all/1.png train/1.txt>../all/1.txt "
        "data.yaml=train:train+nc:1",
        *(0, {"train": (1, 1)}, "through a link"),
    ),
    "names of some folders": (
        "{a,b}/1.{png,txt} a/classes.txt=nut",
        *(2, {}, "b have no class names"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_file_is_accounted_for(check, name):
    layout, *wanted, pattern = CASES[name]
    *found, said = check(layout)
    assert found == wanted and re.search(pattern, said), said


def test_each_folder_keeps_its_own_class_names(tmp_path):
    lay_out(tmp_path, "{a,b}/1.{png,txt} a/classes.txt=nut+bolt b/classes.txt=bolt+nut")
    table = GivenData.at(tmp_path, load_config()).training[0].table
    assert [table.classes.names[label - 1] for label in table.labels] == ["nut", "bolt"]


def test_two_label_files_of_one_image_must_agree(check, tmp_path):
    assert check("images/1.{png,txt} labels/1.txt")[:2] == (0, {"train": (1, 1)})
    write(tmp_path / "pump test é/labels/1.txt", "0 .5 .5 .2 .2")
    code, _, said = check("")
    assert code == 2 and "two label files that differ" in said


def test_a_splits_own_folder_finds_its_labels(check):
    layout = "images/{train,val}/{1,2}.png labels/{train,val}/{1,2}.txt classes.txt=nut"
    assert check(layout, inner="images/val") == (0, {"val": (2, 2)}, "")


def test_unread_labels_can_be_allowed(check):
    assert check("1.{png,txt} 2.txt", "DATASETS.MAX_UNREAD", 0.5)[:2] == (0, {"train": (1, 1)})


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent", "does not exist"),
        ("", "Found no annotations"),
        ("1.png", "neither a folder nor an annotation file"),
    ],
)
def test_what_is_no_data_set_is_named(tmp_path, path, message):
    lay_out(tmp_path, "1.png")
    with pytest.raises(InputError, match=message):
        find_splits(tmp_path / path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "code"),
    [
        ("images/{1,2,3,4,5,6}.png labels/{1,2,3}.txt", 0),
        ("images/{1,2,3,4,5,6}.png labels/{1,2}.txt", 2),
        ("1.{png,xml}", 0),
        ("images/{1,2}.png labels/{1,2,3}.txt", 2),
        ("{train,val}/{1,2}.{png,xml} test/a.json=9.png", 2),
        (
            "images/{train,val}/1.png labels/val/1.txt data.yaml=train:images/train+val:images/val",
            2,
        ),
    ],
)
def test_check_and_train_agree(check, maskrcnn, tmp_path, layout, code):
    verdict, counts, _ = check(layout)
    settings = THIN | {"SOLVER.MAX_ITER": 1, "OUTPUT_DIR": tmp_path / "run"}
    trained, text = maskrcnn("train", "--data", tmp_path / "pump test é", *words(settings))
    assert verdict == trained == code, text
    if not code:
        assert sum(map(int, re.findall(r"\((\d+) used\)", text))) == counts["train"][0]
