"""`maskrcnn check`, and the same validation at the start of a run."""

import json
import math
import shutil

import numpy as np
import pytest
from layout_writers import find_splits
from PIL import Image
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.checks import overlap
from maskrcnn_benchmark.data.checks.overview import check_data
from maskrcnn_benchmark.data.checks.validation import Budget
from maskrcnn_benchmark.data.datasets import ConcatDataset
from maskrcnn_benchmark.errors import InputError


@pytest.fixture
def pets(tmp_path):
    """Write three images a split, each with one object. `changes` apply to each split's first."""

    def write(name="cat", **changes):
        random = np.random.default_rng(0)
        for split in ("train", "val"):
            (tmp_path / split).mkdir(exist_ok=True)
            content = {"categories": [{"id": 1, "name": name}], "images": [], "annotations": []}
            for n in range(3):
                pixels = random.integers(0, 256, (60, 80, 3), np.uint8)
                Image.fromarray(pixels).save(tmp_path / split / f"{n}.png")
                image = {"id": n, "file_name": f"{n}.png", "width": 80, "height": 60}
                item = {"id": n + 7, "image_id": n, "category_id": 1, "iscrowd": 0, "area": 1200}
                item |= {"bbox": [20, 10, 40, 30], "segmentation": [[20, 10, 60, 10, 60, 40]]}
                content["images"].append(image)
                content["annotations"].append(item if n else item | changes)
            (tmp_path / f"{split}.json").write_text(json.dumps(content))
        files = [(str(tmp_path / f"{split}.json"),) for split in ("train", "val")]
        return tiny_config(settings={"DATASETS.TRAIN": files[0], "DATASETS.TEST": files[1]})

    return write


def cases(result, level):
    found = [f for data in result["sets"] for f in data["findings"] if f["level"] == level]
    return [case for finding in found for case in finding["cases"] or [finding["what"]]]


def test_clean_data_is_described(pets, maskrcnn, tmp_path):
    result = check_data(pets(area=600))
    assert result["ok"] and not any(data["findings"] for data in result["sets"])
    contents = result["sets"][1]["contents"]
    assert contents["classes"] == {
        "cat": {"objects": 3, "images": 3, "small": 1, "medium": 2, "large": 0}
    }
    assert contents["sizes"]["box width"] == [40, 40, 40]
    code, text = maskrcnn("check", tmp_path, "--strict", "--json")
    assert (code, json.loads(text)) == (0, result)


def test_names_stay_text(pets, maskrcnn, tmp_path):
    pets("[red]{0} 猫\x1b[2J")
    assert "[red]{0} 猫\\x1b[2J" in maskrcnn("check", tmp_path)[1]


def test_strict_refuses_what_is_otherwise_repaired(pets, maskrcnn, tmp_path):
    cfg = pets(area=None)
    for flags, expected in (((), 0), (("--strict",), 2)):
        code, text = maskrcnn("check", tmp_path / "train.json", *flags)
        assert code == expected and "no area" in text and "0.png, annotation 7" in text
    cfg.DATALOADER.STRICT = True
    for is_train in (True, False):
        with pytest.raises(InputError, match=r"json: DATALOADER.STRICT.*0.png, annotation 7"):
            build_datasets(cfg, is_train)


def scramble(path):
    data = path.read_bytes()
    path.write_bytes(data[:60] + bytes(200) + data[260:])


def cut_bitmap(path):
    Image.new("RGB", (80, 60)).save(path, "BMP")
    path.write_bytes(path.read_bytes()[:-999])


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "damaged within": scramble,
    "cut short without an end marker": cut_bitmap,
    "resized": lambda path: Image.new("RGB", (40, 30)).save(path),
}


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_image_fails_the_check_and_the_start(pets, maskrcnn, tmp_path, split, damage):
    cfg, path = pets(), tmp_path / split / "1.png"
    DAMAGE[damage](path)
    code, text = maskrcnn("check", tmp_path)
    assert code == 2 and str(path) in text
    with pytest.raises(InputError, match=f"{split}/1.png"):
        build_datasets(cfg, split == "train")


@pytest.mark.slow
def test_a_bad_test_image_stops_training_before_its_first_step(pets, maskrcnn, tmp_path):
    settings = THIN | {f"DATASETS.{key}": value for key, value in pets().DATASETS.items()}
    scramble(tmp_path / "val/1.png")
    settings["OUTPUT_DIR"] = tmp_path / "run"
    code, text = maskrcnn("train", "--config-file", "e2e_mask_rcnn_R_18_FPN_1x", *words(settings))
    assert code == 2 and "val/1.png" in text and "iter:" not in text


def test_one_fault_hides_no_other(pets, tmp_path):
    cfg = pets()
    (tmp_path / "train.json").write_text("{")
    (tmp_path / "val/0.png").unlink()
    scramble(tmp_path / "val/1.png")
    errors = cases(check_data(cfg), "error")
    for name, error in zip(("train.json", "0.png", "1.png"), errors, strict=True):
        assert name in error


def test_a_budget_bounds_decoding_but_not_the_search_for_files(pets, tmp_path):
    cfg = pets()
    scramble(tmp_path / "val/1.png")
    (tmp_path / "val/2.png").unlink()
    result = check_data(cfg, Budget(images=2, pixels=80 * 60))
    contents = result["sets"][1]["contents"]
    assert (contents["images_opened"], contents["images_decoded"]) == (2, 1)
    assert cases(result, "error") == [str(tmp_path / "val/2.png")]


@pytest.mark.parametrize("form", ["polygon", "RLE"])
def test_corners_in_place_of_a_size_disagree_with_the_mask(pets, form):
    bitmap = np.zeros((60, 80), bool)
    bitmap[10:40, 20:60] = True
    mask = (
        {"segmentation": {"size": [60, 80], "counts": rle.compress(bitmap)}}
        if form == "RLE"
        else {}
    )
    assert not cases(check_data(pets(bbox=[19, 11, 42, 30], **mask)), "warning")
    expected = "0.png, annotation 7: box (20, 10) to (80, 50), mask (20, 10) to (60, 40)"
    assert cases(check_data(pets(bbox=[20, 10, 60, 40], **mask)), "warning") == [expected] * 2


@pytest.mark.slow
def test_many_crowds_name_the_key_that_keeps_them(pets):
    cfg = pets(iscrowd=1)
    train, test = cases(check_data(cfg), "warning")
    assert (
        "1 of its 3" in train and "DATALOADER.KEEP_CROWDS" in train and "TEST.KEEP_CROWDS" in test
    )
    cfg.DATALOADER.KEEP_CROWDS = cfg.TEST.KEEP_CROWDS = True
    assert not cases(check_data(cfg), "warning")
    assert not build_datasets(cfg, False)[0].table.crowd.any()


def test_images_in_both_splits_are_found_by_content(pets, tmp_path, monkeypatch, caplog):
    cfg = pets()
    (tmp_path / "val.json").write_text(
        (tmp_path / "val.json").read_text().replace("1.png", "9.png")
    )
    for old, new in ((0, 9), (2, 2)):
        shutil.copy(tmp_path / f"train/{old}.png", tmp_path / f"val/{new}.png")
    renamed, namesake = (
        f"{tmp_path}/val/{new}.png is {tmp_path}/train/{old}.png" for old, new in ((0, 9), (2, 2))
    )
    assert cases(check_data(cfg), "warning") == [renamed, namesake]
    monkeypatch.setattr(overlap, "START_UP", Budget(1, 1, compared=5))
    overlap.warn_of_overlap(ConcatDataset(build_datasets(cfg, True)), build_datasets(cfg, False))
    assert f"inflates AP (1): {namesake}" in caplog.text


def train(maskrcnn, splits, output, settings):
    settings = THIN | settings | {"OUTPUT_DIR": output, "SOLVER.MAX_ITER": 2}
    settings["DATASETS.TRAIN"] = (splits["train"],)
    settings["DATASETS.TEST"] = (splits.get("val", splits["train"]),)
    code, text = maskrcnn("train", "--config-file", "e2e_mask_rcnn_R_18_FPN_1x", *words(settings))
    assert code == 0, text
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "loss" in row]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["label_studio", "labelme_coco", "roboflow"])
def test_exports_train_as_they_are(shared, maskrcnn, tmp_path, name):
    folder = shared(f"data/exports/{name}")
    contents = json.loads(maskrcnn("check", folder, "--json")[1])["sets"][0]["contents"]
    settings = {"MODEL.MASK_ON": contents["masks"] > 0}
    settings["MODEL.ROI_BOX_HEAD.NUM_CLASSES"] = len(contents["classes"]) + 1
    rows = train(maskrcnn, find_splits(folder), tmp_path, settings)
    assert len(rows) == 2 and all(math.isfinite(row["loss"]) for row in rows)


@pytest.mark.slow
def test_a_box_without_a_mask_trains_the_box_head_alone(pets, maskrcnn, tmp_path):
    pets(segmentation=[])
    content = json.loads((tmp_path / "train.json").read_text())
    del content["annotations"][2]
    (tmp_path / "train.json").write_text(json.dumps(content))
    rows = train(maskrcnn, find_splits(tmp_path), tmp_path / "run", {"SOLVER.IMS_PER_BATCH": 1})
    assert sorted(row["loss_mask"] > 0 for row in rows) == [False, True]
    assert all(row["loss_box_reg"] > 0 for row in rows)
