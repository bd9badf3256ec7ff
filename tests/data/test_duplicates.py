"""Identical images, class names that look alike, and names that a terminal would obey."""

import shutil

import pytest
from layout_writers import draw, write
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark.data import identical
from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.checks.overview import check_data
from maskrcnn_benchmark.structures.classes import near_names


def labelled(folder, count, classes=("cat",), prefix=""):
    draw(folder / "images", [f"{prefix}{n}.png" for n in range(count)])
    for n in range(count):
        write(folder / f"labels/{prefix}{n}.txt", f"{n % len(classes)} 0.5 0.5 0.5 0.5")
    write(folder / "classes.txt", "\n".join(classes))
    return str(folder)


def config(train, test, share=0.0):
    entries = {"DATASETS.TRAIN": train, "DATASETS.TEST": test}
    return tiny_config(settings=entries | {"DATASETS.HOLD_OUT": share})


def findings(cfg):
    return [
        {f["what"]: f["cases"] for f in found["findings"] if f["cases"]}
        for found in check_data(cfg)["sets"]
    ]


def contents(cfg, is_train):
    datasets = build_datasets(cfg, is_train)
    return [d.table.image_path(row).read_bytes() for d in datasets for row in d.rows]


def test_only_files_that_are_still_alike_are_read_whole(tmp_path, monkeypatch):
    body = bytes(range(256)) * 400
    files = [body, body + b"longer", body[::-1], body, b"x" + body[1:]]
    paths = [str(tmp_path / str(n)) for n in range(len(files) + 1)]
    for n, content in enumerate(files):
        (tmp_path / str(n)).write_bytes(content)
    read, digest = [], identical.file_digest
    monkeypatch.setattr(identical, "file_digest", lambda path: read.append(path) or digest(path))
    assert identical.identical(paths) == [[0, 3]]
    assert read == [paths[0], paths[3], paths[4]]


def test_copies_within_a_split_are_named(tmp_path):
    cfg, images = config([labelled(tmp_path, 4, ("cat", "dog"))], []), tmp_path / "images"
    for n in (1, 2):
        shutil.copy(images / "0.png", images / f"{n}.png")
    assert findings(cfg) == [
        {
            f"image is identical to another, {how}": [f"{images}/{n}.png is {images}/0.png"]
            for n, how in ((1, "but has other boxes"), (2, "and so counts twice"))
        }
    ]


def test_the_hold_out_of_distinct_images_is_that_of_stored_runs(tmp_path):
    entries = [labelled(tmp_path, 20)]
    (val,) = build_datasets(config(entries, entries, 0.2), False)
    assert val.table.file_names == ["0.png", "18.png", "6.png", "8.png"]


@pytest.mark.parametrize("divided", [1, 2])
def test_copies_never_straddle_a_hold_out(tmp_path, divided):
    entries = [labelled(tmp_path / name, 30, prefix=name) for name in "ab"]
    for n in range(10):
        shutil.copy(tmp_path / f"a/images/a{n}.png", tmp_path / f"a/images/a{n + 10}.png")
        shutil.copy(tmp_path / f"a/images/a{n + 5}.png", tmp_path / f"b/images/b{n}.png")
    cfg = config(entries, entries[:divided], 0.4)
    trained, held = contents(cfg, True), contents(cfg, False)
    assert held and set(held).isdisjoint(trained) and len(held) + len(trained) == 60


def test_near_names():
    groups = [
        ["cat", "Cat", "ｃａｔ", "c\u200bat", "\ufeffcat"],
        ["red cat", "red\xa0cat", "red  cat"],
        ["Straße", "STRASSE"],
        ["é", "e\u0301"],
    ]
    assert near_names([*(name for group in groups for name in group), "e", "cats"]) == groups


def test_near_names_are_found_within_a_split_and_matched_across_splits(tmp_path):
    train = labelled(tmp_path / "a", 4, ("cat", "Cat", "red cat", "dog"), "a")
    val = labelled(tmp_path / "b", 2, ("red\xa0cat", "dog"), "b")
    near = [
        [cases for what, cases in own.items() if "letter case" in what]
        for own in findings(config([train], [val]))
    ]
    assert near == [[["'cat' and 'Cat'"]], []]


def test_class_folders_get_the_same_findings(tmp_path, maskrcnn):
    for name in ("train/left", "train/right", "train/ri\u200bght", "val/left"):
        draw(tmp_path / name, ["a.png" if "left" in name else f"{len(name)}.png"])
    code, text = maskrcnn("check", tmp_path)
    assert code == 0 and "mirroring is off" in text and "'right' and 'ri\\u200bght'" in text
    assert f"{tmp_path}/val/left/a.png is {tmp_path}/train/left/a.png" in text


@pytest.mark.slow
def test_control_characters_are_shown_and_not_obeyed(tmp_path, maskrcnn):
    data, run = tmp_path / "data", tmp_path / "run"
    draw(data, names := [f"{n}\x1b[2J\nraw.png" for n in range(4)])
    for name in names:
        shape = {"label": "\x1b]0;\x07\x9bcat\nraw", "points": [[5, 5], [99, 40]]}
        content = {"shapes": [shape | {"shape_type": "rectangle"}], "imagePath": name}
        write((data / name).with_suffix(".json"), content)
    settings = THIN | {"OUTPUT_DIR": run, "SOLVER.MAX_ITER": 1}
    results = [
        maskrcnn("check", data),
        maskrcnn("train", "--data", data, *words(settings)),
        maskrcnn("test", "--ckpt", run / "model_final.pth", "--data", data),
        maskrcnn("convert", data, "--format", "coco", "--output", tmp_path / "out\x1b[2J"),
    ]
    (data / names[0]).write_bytes(b"")
    results += [
        maskrcnn("predict", run, data, "--output", tmp_path / "found\x1b[2J"),
        maskrcnn("train", "--data", data, *words(settings)),
        maskrcnn("doctor", names[0]),
    ]
    assert [code for code, _ in results] == [0, 0, 0, 0, 2, 2, 2], results
    for text in [text for _, text in results] + [(run / "log.txt").read_text("utf-8")]:
        assert "\\x1b" in text and "\nraw" not in text, text
        assert text.replace("\n", "").isprintable()
