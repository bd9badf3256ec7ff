import contextlib
import io

import numpy as np
import pytest
from layout_writers import draw, write
from pycocotools.coco import COCO

from maskrcnn_benchmark.data import rle


def opened(path):
    with contextlib.redirect_stdout(io.StringIO()):
        return COCO(path)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["instances", "person_keypoints"])
def test_pycocotools_reads_real_coco_back(maskrcnn, shared, tmp_path, task):
    source = shared(f"data/coco/annotations/{task}_val2017.json")
    code, text = maskrcnn("convert", source, "--format", "coco", "--output", tmp_path)
    assert code == 0 and "Not kept" not in text, text
    old, new = opened(source), opened(tmp_path / "annotations/instances_val.json")
    assert [(c["id"], c["name"], c.get("keypoints")) for c in new.cats.values()] == [
        (c["id"], c["name"], c.get("keypoints")) for c in old.cats.values()
    ]
    assert new.imgs.keys() == old.imgs.keys() and any(a["iscrowd"] for a in new.anns.values())
    for id, image in new.imgs.items():
        assert (tmp_path / "val" / image["file_name"]).is_file()
        assert image.items() <= old.imgs[id].items()
        for before, after in zip(old.imgToAnns[id], new.imgToAnns[id], strict=True):
            assert after == before | {"id": after["id"]}


def test_masks_of_pixels_and_ids_that_are_text(maskrcnn, tmp_path):
    bitmap = np.random.default_rng(0).random((50, 80)) < 0.5
    mask = {"size": [50, 80], "counts": rle.compress(bitmap)}
    draw(tmp_path / "in", ["é.png"])
    content = {
        "images": [{"id": "first", "file_name": "é.png"}],
        "categories": [{"id": 7, "name": "unused"}, {"id": 0, "name": '螺 "丝"'}],
        "annotations": [{"id": 0, "image_id": "first", "category_id": 0, "segmentation": mask}],
    }
    write(tmp_path / "in/a.json", content)
    code, text = maskrcnn(
        "convert", tmp_path / "in", "--format", "coco", "--output", tmp_path / "o"
    )
    assert code == 0, text
    new = opened(tmp_path / "o/annotations/instances_train.json")
    assert [(c["id"], c["name"]) for c in new.cats.values()] == [(8, "unused"), (1, '螺 "丝"')]
    assert (new.anns[1]["image_id"], new.anns[1]["category_id"]) == (1, 1)
    assert "category ids were raised by 1" in text
    assert (new.annToMask(new.anns[1]) == bitmap).all()
