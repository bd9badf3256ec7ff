import json
import re
import shutil

import layout_writers as layouts
import numpy as np
import pytest
from layout_writers import DATA, HEIGHT, NAMES, WIDTH, draw, find_splits, region, write
from PIL import Image
from tiny import THIN, words

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.catalog import (
    build_dataset,
    build_datasets,
    dataset_names,
)
from maskrcnn_benchmark.data.checks.overview import check_data
from maskrcnn_benchmark.data.formats.entries import format_of
from maskrcnn_benchmark.data.given_data import GivenData
from maskrcnn_benchmark.data.media.finding import search_media
from maskrcnn_benchmark.data.rle import rasterise
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask


def configured(path, *more):
    return load_config(
        None,
        [
            *(
                w
                for pair in GivenData.at(path, load_config()).training_settings().items()
                for w in pair
            ),
            *more,
        ],
    )


def table_of(path):
    return build_dataset(load_config(None, []), find_splits(path)["train"], False).table


def names_of(dataset):
    return [dataset.table.file_names[row] for row in dataset.rows]


@pytest.mark.parametrize("saved", ["clean", "BOM and CRLF"])
@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("writer", layouts.WRITERS)
def test_every_layout_gives_the_same_table(tmp_path, writer, masks, saved):
    top, masks = tmp_path / "my pets é", masks and writer not in layouts.BOXES_ONLY
    layouts.plain_coco(tmp_path / "reference", masks)
    writer(top, masks)
    for path in top.rglob("*.*") if saved != "clean" else ():
        if path.suffix.lower() != ".png":
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    splits = find_splits(top)
    assert list(splits) == (["train"] if writer in layouts.UNSPLIT else ["train", "val"])
    found, expected = (
        build_datasets(load_config(None, ["DATASETS.TEST", list(entries.values())]), False)
        for entries in (splits, find_splits(tmp_path / "reference"))
    )
    for split, dataset, reference in zip(splits, found, expected):
        table = dataset.table
        assert table.classes.names == tuple(NAMES)
        assert [table.image_path(row).name for row in range(len(table))] == list(DATA[split])
        for name, wanted in vars(reference.table).items():
            if isinstance(wanted, np.ndarray) and name != "object_ids":
                np.testing.assert_allclose(getattr(table, name), wanted, atol=1e-9, err_msg=name)
        assert "coco" in writer.__name__ or not table.repairs


def test_yolo_keypoints(tmp_path):
    draw(tmp_path / "images", ["a.png"])
    write(tmp_path / "labels/a.txt", "0 .5 .5 .5 .4 .25 .2 2 .5 .5 0 .75 .6 1")
    with pytest.raises(InputError, match="a.txt, line 1 has 13 numbers.*kpt_shape"):
        table_of(tmp_path)
    settings = "train: images\nval: images\nnames: [cat]\nflip_idx: [2, 1, 0]\nkpt_shape: "
    write(tmp_path / "data.yaml", settings + "[3, 3]")
    assert list(find_splits(tmp_path)) == ["train"]
    table = table_of(tmp_path)
    assert table.keypoints.tolist() == [[[20, 10, 2], [0, 0, 0], [60, 30, 1]]]
    assert table.keypoint_flips == (2, 1, 0) and not table.has_mask().any()
    write(tmp_path / "data.yaml", settings + "[3, 2]")
    write(tmp_path / "labels/a.txt", "0 .5 .5 .5 .4 .25 .2 0 0 .75 .6")
    assert table_of(tmp_path).keypoints.tolist() == [[[20, 10, 2], [0, 0, 0], [60, 30, 2]]]


def write_lines(top, lines):
    draw(top / "images", ["a.png"])
    write(top / "labels/a.txt", "".join(f"0 {' '.join(map(str, line))}\n" for line in lines))


@pytest.mark.parametrize("objects", [1, 30])
@pytest.mark.parametrize(("count", "step"), [(1, 2), (2, 2), (4, 2), (17, 2), (2, 3)])
def test_yolo_poses_are_not_taken_for_polygons(tmp_path, objects, count, step):
    rng, lines = np.random.default_rng(0), []
    for number in range(objects):
        centre, sides = rng.uniform(0.3, 0.7, 2), rng.uniform(0.1, 0.5, 2)
        points = np.c_[centre + sides * rng.uniform(-0.5, 0.5, (count, 2)), np.ones(count)]
        points[: number % 2] = 0
        lines.append([*centre, *sides, *points[:, :step].ravel()])
    write_lines(tmp_path, lines)
    write(tmp_path / "classes.txt", "cat")
    shape = f"kpt_shape: [{count}, {step}]"
    with pytest.raises(InputError, match=f"a.txt may hold poses.*data.yaml.*{re.escape(shape)}"):
        table_of(tmp_path)
    write(tmp_path / "data.yaml", f"train: images\nnames: [cat]\n{shape}")
    assert table_of(tmp_path).keypoints.shape == (objects, count, 3)
    write(tmp_path / "data.yaml", "train: images\nnames: [cat]")
    assert table_of(tmp_path).has_mask().all()


@pytest.mark.parametrize(
    ("vertices", "farthest"),
    [([4] * 20, 0.5), ([24], 0.5), ([3, 5], 0.5), ([3] * 20, 0.9), ([5] * 20, 0.9)],
    ids=["rectangles", "one outline", "two lengths", "triangles", "pentagons"],
)
def test_yolo_polygons_are_not_taken_for_poses(tmp_path, vertices, farthest):
    rng, lines = np.random.default_rng(0), []
    for count in vertices:
        angles = rng.uniform(0, 7) + np.arange(count) * 2 * np.pi / count
        ring = rng.uniform(0.3, farthest, 2) + 0.08 * np.c_[np.cos(angles), np.sin(angles)]
        lines.append(ring.ravel())
    write_lines(tmp_path, lines)
    expected = np.concatenate(lines).reshape(-1, 2) * (WIDTH, HEIGHT)
    np.testing.assert_allclose(table_of(tmp_path).vertices, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last", "given", "has_masks"),
    [((20, 30), [], False), ((20, 30), ["MODEL.MASK_ON", True], True), ((10, 40), [], True)],
    ids=["rotated boxes", "asked for as masks", "other quadrilaterals"],
)
def test_yolo_rotated_boxes_train_no_mask_head(tmp_path, last, given, has_masks):
    ring = np.array([(30, 10), (50, 20), (40, 40), last])
    write_lines(tmp_path / "data", [(ring / (WIDTH, HEIGHT)).ravel()])
    write(tmp_path / "data/data.yaml", "train: images\nnames: [ship]")
    settings = ["MODEL.WEIGHT", "", "OUTPUT_DIR", str(tmp_path / "run"), *given]
    plan = plan_for_data(tmp_path / "data", overrides=settings)
    assert has_masks == plan.cfg.MODEL.MASK_ON
    is_rotated = last == (20, 30)
    assert is_rotated == plan.cfg.MODEL.ROTATED_ON == ("rotated boxes" in str(plan))
    assert is_rotated == (plan.cfg.MODEL.ROI_HEADS.NMS == 0.7)
    np.testing.assert_allclose(table_of(tmp_path / "data").boxes, [[last[0], 10, 50 - last[0], 30]])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 .5 .5 .2 .2", "no class 2"),
        ("0 40 25 10 10", "40 is not a share"),
        ("0 nan .5 .2 .2", "nan is not a share"),
        ("0 0,5 0,5 0,2 0,2", "'0,5'"),
        ("0 .5 .5 .2 .2 .9", "scores must be left out"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, message):
    layouts.label_studio_yolo(tmp_path, False)
    write(tmp_path / "labels/empty.txt", f"\n{line}")
    with pytest.raises(InputError, match=f"empty.txt, line 2.*{message}"):
        table_of(tmp_path)


def test_yolo_labels_without_an_image_are_reported(tmp_path):
    layouts.label_studio_yolo(tmp_path, False)
    (tmp_path / "images/a 1.png").unlink()
    (tmp_path / "classes.txt").unlink()
    table = table_of(tmp_path)
    assert table.accounts.unread == [f"{tmp_path}/labels/a 1.txt"]
    assert table.classes.names == ("1",)


def test_labelme_groups_circles_and_renamed_pairs(tmp_path):
    draw(tmp_path / "monday", ["new.png", "old.png"])
    shapes = [
        {"label": "a", "points": [[0, 0], [10, 0], [0, 10]], "group_id": 0},
        {"label": "b", "points": [[40, 25], [43, 29]], "shape_type": "circle", "group_id": 0},
        {"label": "a", "points": [[20, 20], [30, 20], [20, 30]], "group_id": 0},
        {"label": "c", "points": [[1, 1], [9, 9]], "shape_type": "line"},
    ]
    write(tmp_path / "monday/new.json", {"shapes": shapes, "imagePath": "old.png"})
    table = table_of(tmp_path)
    assert table.file_names == ["monday/new.png"] and table.classes.names == ("a", "b")
    np.testing.assert_allclose(table.boxes, [[0, 0, 30, 30], [35, 20, 10, 10]])
    np.testing.assert_allclose(table.areas, [100, 25 * np.pi], rtol=0.01)
    assert "shape is not a box or a mask, dropped: monday/new.png, shape 4 (line)" in table.repairs
    write(tmp_path / "monday/old.json", "")
    with pytest.raises(InputError, match="old.json"):
        table_of(tmp_path)


def test_cvat_masks_and_rotations(tmp_path):
    draw(tmp_path / "images", ["a.png"])
    text = f"""<annotations><image name="a.png" width="{WIDTH}" height="{HEIGHT}">
        <mask label="a" rle="1, 4, 1" left="7" top="3" width="3" height="2"/>
        <box label="a" xtl="30" ytl="20" xbr="50" ybr="30" rotation="90"/>
        <ellipse label="a" cx="20" cy="20" rx="10" ry="5"/></image></annotations>"""
    write(tmp_path / "annotations.xml", text)
    table, size = table_of(tmp_path), (WIDTH, HEIGHT)
    np.testing.assert_allclose(table.boxes, [[7, 3, 3, 2], [35, 15, 10, 20], [10, 15, 20, 10]])
    assert rasterise(table.segmentation(0, size), size)[3:5, 7:10].tolist() == [
        [0, 1, 1],
        [1, 1, 0],
    ]
    for old, new, message in ("1, 4, 1", "1, 99", "shape 1 .*add up"), ("xbr", "x", "no 'xbr'"):
        write(tmp_path / "annotations.xml", text.replace(old, new))
        with pytest.raises(InputError, match=message):
            table_of(tmp_path)


def test_label_studio_rotations_and_unfinished_tasks(tmp_path):
    draw(tmp_path, ["a.png"])
    box = {"x": 50, "y": 20, "width": 25, "height": 20, "rotation": 90}
    results = [
        region("rectangle", **box) | {"id": "r"},
        region("labels", labels=["a"]) | {"id": "r"},
    ]
    done = [{"result": results}, {"result": [], "was_cancelled": True}]
    tasks = [
        {"annotations": done, "data": {"photo": "/data/local-files/?d=pets/a.png"}},
        {"annotations": [], "data": {"photo": "b.png"}},
    ]
    write(tmp_path / "export.json", tasks)
    table = table_of(tmp_path)
    np.testing.assert_allclose(table.boxes, [[30, 10, 10, 20]])
    assert table.file_names == ["a.png"] and "never annotated" in table.repairs[0]


def test_names_above_a_data_set_are_not_its_own(tmp_path):
    write_many(tmp_path / "pets", 2)
    write(tmp_path / "classes.txt", "car\nbus")
    assert table_of(tmp_path / "pets").classes.names == ("0", "1")
    write(tmp_path / "pets/labels/classes.txt", "cat\ndog")
    assert table_of(tmp_path / "pets").classes.names == ("cat", "dog")


@pytest.mark.parametrize("writer", [layouts.labelme, layouts.roboflow_voc])
def test_splits_with_other_classes_are_matched_by_name(tmp_path, writer):
    writer(tmp_path, False)
    val = next(tmp_path.glob("val*"))
    for path in (tmp_path / "train").glob("a 1.*"):
        shutil.copy(path, val)
        if path.suffix != ".png":
            write(val / path.name, path.read_text("utf-8").replace("caf", "zebra"))
    cfg = configured(tmp_path)
    (train,) = build_datasets(cfg, True)
    (test,) = build_datasets(cfg, False, train.classes)
    assert test.classes.names == tuple(NAMES) and test.table.labels.tolist() == [3, 2, 2]


def write_many(top, count):
    draw(top / "images", [f"{n}.png" for n in range(count)])
    for n in range(count):
        write(top / f"labels/{n}.txt", f"{int(n == 1)} 0.1 0.1 0.9 0.1 0.5 {0.5 + n / 100}")


@pytest.mark.parametrize(("count", "held"), [(2, 1), (3, 1), (20, 4)])
def test_the_held_out_images_depend_on_names_alone(tmp_path, count, held):
    write_many(tmp_path / "here", count)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    cfg = configured(tmp_path / "here", "SEED", 1)
    (train,), (val,) = build_datasets(cfg, True), build_datasets(cfg, False)
    assert (len(train), len(val)) == (count - held, held)
    assert len({*names_of(train), *names_of(val)}) == count
    assert count == 2 or "1.png" in names_of(train)
    for index, name in enumerate(names_of(val)):
        assert val.table.polygons(index)[0][-1] == pytest.approx(25 + int(name[:-4]) / 2)
    (again,) = build_datasets(configured(tmp_path / "there", "SEED", 2), False)
    assert names_of(again) == names_of(val) and dataset_names(cfg, False) == ["val"]
    assert all(f["level"] == "note" for s in check_data(cfg)["sets"] for f in s["findings"])


def test_one_image_cannot_be_divided(tmp_path):
    write_many(tmp_path, 1)
    with pytest.raises(InputError, match="one labelled image.*HOLD_OUT 0"):
        build_datasets(configured(tmp_path, "DATASETS.TEST", [str(tmp_path)]), True)
    assert configured(tmp_path).DATASETS.TEST == ()


def test_an_unlabelled_validation_split_is_replaced(tmp_path, maskrcnn):
    layouts.roboflow_yolo(tmp_path, False)
    assert GivenData.at(tmp_path, load_config()).training_settings()["DATASETS.TEST"] == [
        f"{tmp_path}/data.yaml#val"
    ]
    shutil.rmtree(tmp_path / "valid/labels")
    assert GivenData.at(tmp_path, load_config()).training_settings()["DATASETS.TEST"] == [
        f"{tmp_path}/data.yaml#train"
    ]
    code, text = maskrcnn("check", tmp_path)
    assert code == 0 and "val: has no labels" in text and "holds out 1 image" in text


@pytest.mark.slow
def test_a_run_and_its_test_score_the_same_held_out_images(tmp_path, maskrcnn):
    write_many(tmp_path / "pets", 5)
    shutil.copytree(tmp_path / "pets", tmp_path / "others")
    run = tmp_path / "run"
    settings = {"MODEL.WEIGHT": "", "MODEL.DEVICE": "cpu", "SOLVER.MAX_ITER": 1, "OUTPUT_DIR": run}
    code, text = maskrcnn("train", "--data", tmp_path / "pets", *words(THIN | settings))
    assert code == 0 and "training data too" not in text, text
    scored = {
        found["image_id"] for found in json.loads((run / "inference/val/bbox.json").read_text())
    }
    assert len(scored) == 1
    assert load_config(run / "config.yml").DATASETS.HOLD_OUT == 0.2
    for name, count in ("pets", 1), ("others", 1), ("others#train", 5):
        code, text = maskrcnn("test", "--ckpt", run / "model_final.pth", "--data", tmp_path / name)
        assert code == 0 and f"dataset({count} images)" in text, text


@pytest.mark.parametrize("far", [1e9, float("inf"), float("nan")])
def test_a_users_own_huge_polygon_is_refused_before_it_is_drawn(far):
    masks = SegmentationMask([[[0, 0, far, 0, 5, 5]]], (10, 10), "poly")
    with pytest.raises(InputError, match="pixels around"):
        masks.convert("mask")


@pytest.mark.parametrize("suffix", [".jfif", ".ppm"])
def test_readers_take_the_images_that_predict_finds(tmp_path, suffix):
    image = tmp_path / f"a{suffix}"
    Image.new("RGB", (20, 10)).save(image)
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.5 0.4")
    table = format_of(tmp_path).read(tmp_path, None)
    assert table.boxes.tolist() == [pytest.approx([5, 3, 10, 4])]
    assert search_media(tmp_path, pytest.fail).media == [table.image_path(0)]
