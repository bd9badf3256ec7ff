"""Which images have only a model's untouched labels, by what each labelling tool keeps."""

import json

import pytest
from PIL import Image

from maskrcnn_benchmark.data.formats.entries import read_entry
from maskrcnn_benchmark.data.formats.provenance import FINGERPRINTS
from maskrcnn_benchmark.errors import InputError


def prelabelled(path, names):
    for name in names:
        Image.new("RGB", (40, 30)).save(path.parent / f"{name}.png")
    table = read_entry(str(path))
    assert len(table) == len(names)
    return {name[:-4] for name, is_so in zip(table.file_names, table.is_prelabelled()) if is_so}


def test_label_studio_marks_each_region_with_its_origin(tmp_path):
    def region(x, origin):
        value = {"x": x, "y": 10, "width": 20, "height": 20, "rectanglelabels": ["cat"]}
        return {"type": "rectanglelabels", "value": value, "origin": origin}

    kept = [region(10, "prediction"), region(50, "prediction")]
    annotations = {
        "accepted": {"result": kept, "prediction": {"result": kept}},
        "bare": {"result": kept, "prediction": {}},
        "empty": {"result": [], "prediction": {"result": []}},
        "moved": {"result": [kept[0], region(55, "prediction-changed")]},
        "added": {"result": [*kept, region(70, "manual")]},
        "deleted": {"result": kept[:1], "prediction": {"result": kept}},
        "cleared": {"result": [], "prediction": {"result": kept}},
        "background": {"result": []},
    }
    tasks = [{"annotations": [a], "data": {"image": f"{n}.png"}} for n, a in annotations.items()]
    (path := tmp_path / "export.json").write_text(json.dumps(tasks))
    assert prelabelled(path, annotations) == {"accepted", "bare", "empty"}


def test_cvat_marks_each_shape_with_its_source(tmp_path):
    def box(x, source, inner=""):
        place = f'xtl="{x}" ytl="2" xbr="{x + 9}" ybr="20"'
        return f'<box label="cat" source="{source}" {place}>{inner}</box>'

    score = '<attribute name="score">0.8</attribute>'
    images = {
        "auto": box(1, "auto"),
        "imported": box(1, "file", score),
        "moved": box(1, "auto") + box(20, "semi-auto", score),
        "added": box(1, "auto") + box(20, "manual"),
        "converted": box(1, "file"),
        "background": "",
    }
    listed = (
        f'<image name="{n}.png" width="40" height="30">{s}</image>' for n, s in images.items()
    )
    (path := tmp_path / "annotations.xml").write_text(
        f"<annotations>{''.join(listed)}</annotations>"
    )
    assert prelabelled(path, images) == {"auto", "imported"}


def coco(path, scores):
    objects = [(name, x, score) for name, own in scores.items() for x, score in enumerate(own)]
    content = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 40, "height": 30} for n in scores],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [
            {"image_id": name, "category_id": 1, "bbox": [x, 2, 9, 9], "score": score}
            for name, x, score in objects
        ],
    }
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    "scores, expected",
    [
        ({"a": [0.9, 1], "b": [0.9, None], "c": [1, 1], "d": [0], "e": []}, {"a"}),
        ({"a": [0.9], "b": [0.6], "nothing_found": []}, {"a", "b", "nothing_found"}),
    ],
)
def test_an_image_whose_objects_all_have_scores_is_prelabelled(tmp_path, scores, expected):
    assert prelabelled(coco(tmp_path / "instances.json", scores), scores) == expected


def test_damaged_fingerprints_are_refused(tmp_path):
    (tmp_path / FINGERPRINTS).write_text('{"a": [1, ')
    with pytest.raises(InputError, match="prelabels.fingerprints is damaged"):
        prelabelled(coco(tmp_path / "instances.json", {"a": [None]}), ["a"])
