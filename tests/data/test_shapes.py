import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from maskrcnn_benchmark.data.preparation.shapes import CLASS_NAMES, write_shapes
from maskrcnn_benchmark.errors import InputError


@pytest.mark.parametrize("size", [32, 128])
def test_annotations_describe_the_visible_pixels(tmp_path, size):
    write_shapes(tmp_path, train=60, val=0, size=size)
    coco = COCO(tmp_path / "annotations" / "instances_train.json")
    for image_id, image in coco.imgs.items():
        with Image.open(tmp_path / "train" / image["file_name"]) as picture:
            assert picture.size == (image["width"], image["height"]) == (size, size)
        objects = coco.imgToAnns[image_id]
        masks = [coco.annToMask(item) for item in objects]
        assert 2 <= len(masks) <= 5 and sum(masks).max() == 1
        for item, mask in zip(objects, masks):
            ys, xs = mask.nonzero()
            assert item["bbox"] == [xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1]
            assert item["area"] == mask.sum()
    names = {coco.cats[item["category_id"]]["name"] for item in coco.anns.values()}
    assert names == set(CLASS_NAMES)
    assert {type(item["segmentation"]) for item in coco.anns.values()} == {list, dict}


def test_an_image_depends_only_on_seed_split_and_number(tmp_path):
    def first_images(train, seed):
        folder = tmp_path / f"{train}-{seed}"
        write_shapes(folder, train, val=1, seed=seed)
        return [min((folder / split).iterdir()).read_bytes() for split in ("train", "val")]

    assert first_images(1, seed=0) == first_images(3, seed=0)
    assert len({*first_images(1, seed=0), *first_images(1, seed=1)}) == 4


def test_tiny_images_are_refused(tmp_path):
    with pytest.raises(InputError, match="at least 32 pixels"):
        write_shapes(tmp_path, size=8)
