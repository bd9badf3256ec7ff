"""What `convert` writes as YOLO and as VOC, by the rules of their own readers."""

from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from layout_writers import write
from PIL import Image

from maskrcnn_benchmark.data.datasets import PascalVOCDataset
from maskrcnn_benchmark.data.formats.entries import read_entry
from maskrcnn_benchmark.data.media.images import read_values
from maskrcnn_benchmark.data.outlines import bridged, trace
from maskrcnn_benchmark.data.rle import Window, compress, rasterise

SIZE = (80, 50)
NAMES = ["no", "unused", 'a & <b>: "1"', "螺丝"]


def square(x, y, side):
    return [x, y, x + side, y, x + side, y + side, x, y + side]


def pixels(mask):
    return {"size": list(mask.shape), "counts": compress(mask)}


def masks_of(table):
    return [rasterise(table.segmentation(n, SIZE), SIZE) for n in range(len(table.labels))]


@pytest.fixture
def convert(maskrcnn, tmp_path):
    def run(name, objects, **category):
        (tmp_path / "in").mkdir()
        for number in (1, 2):
            Image.new("RGB", SIZE, (90 * number,) * 3).save(tmp_path / f"in/{number}.png")
        content = {
            "images": [{"id": n, "file_name": f"{n}.png"} for n in (1, 2)],
            "categories": [{"id": n, "name": name} | category for n, name in enumerate(NAMES, 1)],
            "annotations": [
                {"id": n, "image_id": 1, "category_id": 3} | one for n, one in enumerate(objects, 1)
            ],
        }
        write(tmp_path / "in/a.json", content)
        top = tmp_path / "out"
        code, text = maskrcnn("convert", tmp_path / "in", "--format", name, "--output", top)
        assert code == 0, text
        entry = "data.yaml#train" if name == "yolo" else "ImageSets/Main/train.txt"
        table = read_entry(f"{top}/{entry}")
        assert table.classes.names == tuple(NAMES) and len(table) == 2
        return top, table, text

    return run


@pytest.mark.parametrize("seed", range(20))
def test_one_polygon_holds_any_mask_exactly(seed):
    rng = np.random.default_rng(seed)
    mask = (rng.random(SIZE[::-1]) < rng.uniform(0.05, 0.95)).astype(np.uint8)
    assert (
        rasterise([bridged(trace(Window(mask > 0, 0, 0))).ravel().tolist()], SIZE) == mask
    ).all()


def test_yolo_boxes(convert):
    objects = [{"bbox": [8, 10, 16, 20]}, {"bbox": [60, -10, 40, 20], "category_id": 1}]
    objects += [{"bbox": [1, 1, 9, 9], "iscrowd": 1}, {"bbox": [90, 1, 9, 9]}]
    top, _, text = convert("yolo", objects)
    assert (top / "labels/train/1.txt").read_text() == "2 0.2 0.4 0.2 0.4\n0 0.875 0.1 0.25 0.2\n"
    assert (top / "labels/train/2.txt").read_text() == ""
    settings = {"train": "images/train", "val": "images/train", "names": dict(enumerate(NAMES))}
    assert yaml.safe_load((top / "data.yaml").read_bytes()) == settings
    assert all(f"1 {what}" in text for what in ("crowds", "boxes were cut", "objects with no area"))


def test_yolo_masks_keep_their_parts_and_holes(convert):
    ring = np.zeros(SIZE[::-1], bool)
    ring[5:30, 5:30], ring[10:20, 10:20], ring[12:15, 12:15] = True, False, True
    masks = [pixels(ring), [square(40, 5, 10), square(60, 30, 12)]]
    masks += [[square(5, 35, 10), square(10, 38, 10)], [[60, 10, 120, 10, 60, 25]]]
    objects = [*({"segmentation": mask} for mask in masks), {"bbox": [30, 30, 8, 8]}]
    top, table, text = convert("yolo", objects)
    for found, mask in zip(masks_of(table), [*masks, [square(30, 30, 8)]], strict=True):
        assert (found == rasterise(mask, SIZE)).all()
    for line in (top / "labels/train/1.txt").read_text().splitlines():
        assert len(numbers := line.split()[1:]) > 6 and all(0 <= float(n) <= 1 for n in numbers)
    assert "2 masks with several parts" in text and "1 boxes without a mask" in text


def test_yolo_poses(convert):
    one = {"bbox": [8, 10, 16, 20], "segmentation": [square(8, 10, 16)]}
    objects = [one | {"keypoints": [8, 10, 2, 20, 25, 1, 90, 9, 2]}, {"bbox": [40, 10, 9, 9]}]
    names = ["left_ear", "right_ear", "on"]
    top, table, text = convert("yolo", objects, keypoints=names)
    settings = yaml.safe_load((top / "data.yaml").read_bytes())
    assert (settings["kpt_shape"], settings["flip_idx"]) == ([3, 3], [1, 0, 2])
    assert settings["kpt_names"][2] == list(table.keypoint_names) == names
    assert table.keypoints.tolist() == [[[8, 10, 2], [20, 25, 1], [0, 0, 0]], [[0, 0, 0]] * 3]
    assert "1 masks became boxes" in text and "1 keypoints outside" in text


def test_voc_boxes_count_from_one(convert):
    objects = [{"bbox": [0, 10, 16, 20]}, {"bbox": [4.4, 4.6, 10, 10], "iscrowd": 1}]
    top, table, text = convert("voc", objects)
    first, second = ElementTree.parse(top / "Annotations/1.xml").findall("object")
    assert [int(corner.text) for corner in first.find("bndbox")] == [1, 11, 16, 30]
    assert (first.findtext("name"), second.findtext("difficult")) == (NAMES[2], "1")
    assert table.boxes.tolist() == [[0, 10, 16, 20], [4, 5, 10, 10]]
    assert "1 boxes were rounded" in text and not (top / "SegmentationObject").exists()


def test_voc_masks(convert, maskrcnn):
    small, large = [square(10.25, 10, 5)], pixels(rasterise([square(5, 5, 30)], SIZE))
    objects = [{"segmentation": small}, {"bbox": [50, 5, 9, 9]}]
    top, table, text = convert("voc", [*objects, {"segmentation": large, "category_id": 4}])
    first, second, third = masks_of(table)
    assert table.polygons(0) == small and not second.any()
    assert (third == rasterise(large, SIZE)).all() and "1 masks lie partly under" in text
    classes = np.asarray(Image.open(top / "SegmentationClass/1.png"))
    assert (classes == 3 * first + 4 * (third - first)).all()
    assert "Segmentation" not in maskrcnn("check", top)[1]
    assert not PascalVOCDataset(top, "train").table.has_mask().any()


def test_voc_masks_of_more_objects_than_a_palette_has(convert):
    masks = [[square(4 * (n % 20), 3 * (n // 20), 3)] for n in range(300)]
    _, table, _ = convert("voc", [{"segmentation": pixels(rasterise(m, SIZE))} for m in masks])
    assert np.array_equal(masks_of(table), [rasterise(mask, SIZE) for mask in masks])


@pytest.mark.parametrize(
    "name, written, values",
    [
        ("a.jfif", "a.jpg", np.full((20, 30), 90, np.uint8)),
        ("a.gif", "a.png", np.arange(600, dtype=np.uint8).reshape(20, 30)),
        ("a.ppm", "a.png", np.arange(1800, dtype=np.uint8).reshape(20, 30, 3)),
        ("a.pgm", "a.png", np.arange(600, dtype=np.uint16).reshape(20, 30) * 100),
    ],
)
def test_images_get_a_suffix_that_other_tools_look_for(maskrcnn, tmp_path, name, written, values):
    write(tmp_path / "in/a.txt", "0 0.5 0.5 0.5 0.5\n")
    Image.fromarray(values).save(tmp_path / "in" / name)
    top = tmp_path / "out"
    code, text = maskrcnn("convert", tmp_path / "in", "--format", "yolo", "--output", top)
    assert code == 0, text
    (image,) = (top / "images/train").iterdir()
    assert image.name == written
    assert np.array_equal(read_values(image), read_values(tmp_path / "in" / name))
