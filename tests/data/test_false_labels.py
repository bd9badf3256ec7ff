"""Objects are not taught as background, nor the background or predictions as objects."""

import re

import numpy as np
import pytest
from layout_writers import write
from PIL import Image

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.checks.overview import check_given
from maskrcnn_benchmark.data.checks.validation import START_UP
from maskrcnn_benchmark.data.formats import cache
from maskrcnn_benchmark.data.formats.coco import read_coco
from maskrcnn_benchmark.data.given_data import GivenData, with_test_data
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results_file import read_results

WIDTH, HEIGHT = 60, 40
NUT = {"name": "nut"}
BOX = [[4, 4], [14, 16]]
FAR = [[30, 10], [50, 30]]


def photo(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(str(path).encode()))
    Image.fromarray(rng.integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)).save(path)


def coco(top, images, file="a.json"):
    """`images` has the objects of each file name. An object has a `name`, and further fields."""
    names = sorted({one["name"] for objects in images.values() for one in objects})
    annotations = [
        {"image_id": id, "category_id": names.index(one["name"]), "bbox": [4, 4, 10, 12]} | one
        for id, objects in enumerate(images.values())
        for one in objects
    ]
    size = {"width": WIDTH, "height": HEIGHT}
    content = {
        "images": [{"id": id, "file_name": name} | size for id, name in enumerate(images)],
        "categories": [{"id": id, "name": name} for id, name in enumerate(names)],
        "annotations": annotations,
    }
    write(top / file, content)


def voc(top, images):
    box = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>14</xmax><ymax>16</ymax></bndbox>"
    for name, objects in images.items():
        tags = ("".join(f"<{k}>{v}</{k}>" for k, v in one.items()) for one in objects)
        body = "".join(f"<object>{own}{box}</object>" for own in tags)
        write((top / name).with_suffix(".xml"), f"<annotation>{body}</annotation>")


def yolo(top, images):
    names = sorted({one["name"] for objects in images.values() for one in objects})
    write(top / "classes.txt", "\n".join(names))
    for name, objects in images.items():
        lines = (f"{names.index(one['name'])} .5 .5 .2 .2" for one in objects)
        write((top / name).with_suffix(".txt"), "\n".join(lines))


def labelme(top, images):
    for name, objects in images.items():
        usual = {"points": BOX, "shape_type": "rectangle"}
        shapes = [usual | {"label": one["name"]} | one for one in objects]
        write((top / name).with_suffix(".json"), {"shapes": shapes})


def cvat(top, images):
    def shape(one):
        place = f'points="{one["points"]}"' if "tag" in one else 'xtl="4" ytl="4" xbr="14" ybr="16"'
        return f'<{one.get("tag", "box")} label="{one["name"]}" {place}/>'

    body = (f'<image name="{n}">{"".join(map(shape, own))}</image>' for n, own in images.items())
    write(top / "annotations.xml", f"<annotations>{''.join(body)}</annotations>")


def via(top, images):
    def region(one):
        box = {"name": "rect", "x": 4, "y": 4, "width": 10, "height": 12}
        attributes = {"name": one["name"]}
        return {"shape_attributes": one.get("shape", box), "region_attributes": attributes}

    entries = {n: {"filename": n, "regions": [*map(region, own)]} for n, own in images.items()}
    write(top / "via.json", entries)


def label_studio(top, images):
    def result(one):
        labels = {"rectanglelabels": [one["name"]] if one["name"] else []}
        value = {"x": 10, "y": 10, "width": 20, "height": 20} | labels
        return {"type": one.get("type", "rectanglelabels"), "value": value}

    tasks = []
    for name, objects in images.items():
        key = "predictions" if "score" in objects[0] else "annotations"
        tasks.append({"data": {"image": name}, key: [{"result": [*map(result, objects)]}]})
    write(top / "export.json", tasks)


def csv(top, images):
    first = next(iter(images.values()))[0]
    lines = [",".join(["filename,xmin,ymin,xmax,ymax,class", *list(first)[1:]])]
    for name, objects in images.items():
        lines += [",".join([name, "4,4,14,16", *map(str, one.values())]) for one in objects]
    write(top / "boxes.csv", "\n".join(lines))


def lay_out(top, form, images):
    for name in images:
        photo(top / name)
    form(top, images)


def check(top, *settings):
    """The contents of the first set, its errors, and all of its findings."""
    cfg = load_config(None, ["DATALOADER.KEEP_EMPTY_IMAGES", True, *settings])
    with cache.reading_once():
        found = check_given(GivenData.at(top, cfg), cfg, START_UP)["sets"][0]
    said = [f"{f['level']}: {f['what']} {f['cases']}" for f in found["findings"]]
    errors = [text for text in said if text.startswith("error")]
    return found["contents"], "\n".join(errors), "\n".join(said)


def used(top, is_train, *settings):
    cfg = load_config(None, ["DATALOADER.KEEP_EMPTY_IMAGES", True, *settings])
    cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = (GivenData.at(top, cfg).training[0].entry,)
    (dataset,) = build_datasets(cfg, is_train)
    return [dataset.get_img_info(index)["file_name"] for index in range(len(dataset))]


FORMS = [coco, voc, yolo, labelme, cvat, via, label_studio, csv]
UNUSABLE = [
    *((form, {"name": "DontCare"}) for form in FORMS),
    (coco, NUT | {"bbox": None}),
    (coco, NUT | {"bbox": [30, 30, -10, -10]}),
    (coco, {"name": "ignored regions"}),
    (labelme, {"name": "__ignore__"}),
    (labelme, NUT | {"shape_type": "line", "points": FAR}),
    (labelme, NUT | {"shape_type": "polygon", "points": FAR}),
    (labelme, NUT | {"shape_type": "point", "points": FAR[:1]}),
    (cvat, NUT | {"tag": "polyline", "points": "30,10;50,30"}),
    (cvat, NUT | {"tag": "points", "points": "30,10;50,30"}),
    (via, {"name": ""}),
    (via, {"name": "not_defined"}),
    (via, NUT | {"shape": {"name": "point", "cx": 30, "cy": 10}}),
    (label_studio, {"name": ""}),
    (label_studio, NUT | {"type": "vectorlabels"}),
]


@pytest.mark.parametrize(("form", "odd"), UNUSABLE)
def test_an_image_with_an_unusable_object_is_left_out(tmp_path, form, odd):
    lay_out(tmp_path, form, {"a.png": [NUT], "b.png": [NUT, odd], "c.png": [odd]})
    contents, errors, said = check(tmp_path)
    assert (contents["images_used"], contents["objects"], errors) == (1, 1, "")
    assert re.search(r"is left out.*\['b.png', 'c.png'\]", said)
    assert used(tmp_path, True) == used(tmp_path, False) == ["a.png"]
    assert len(used(tmp_path, True, "DATASETS.KEEP_INCOMPLETE_IMAGES", True)) == 3


@pytest.mark.parametrize(
    ("form", "other"),
    [
        *((form, {"name": "_background_"}) for form in FORMS),
        (labelme, {"name": "scale bar", "shape_type": "line", "points": FAR}),
        (labelme, NUT | {"shape_type": "point", "points": [[8, 8]]}),
        (cvat, {"name": "lane", "tag": "polyline", "points": "30,10;50,30"}),
        (coco, NUT | {"bbox": [70, 4, 10, 10], "iscrowd": 0}),
    ],
)
def test_a_shape_that_is_no_object_costs_no_image(tmp_path, form, other):
    lay_out(tmp_path, form, {"a.png": [NUT], "b.png": [NUT, other]})
    contents, errors, _ = check(tmp_path)
    assert (contents["images_used"], errors) == (2, "")
    assert [name for name, own in contents["classes"].items() if own["objects"]] == ["nut"]


def test_data_of_which_no_image_is_left_is_refused(tmp_path):
    lay_out(tmp_path, labelme, {"a.png": [NUT, {"name": "__ignore__"}]})
    assert "KEEP_INCOMPLETE_IMAGES" in check(tmp_path)[1]


def test_an_image_that_is_left_out_is_on_no_side_of_a_hold_out(tmp_path):
    images = {f"{n}.png": [NUT if n < 3 else {"name": ""}] for n in range(20)}
    lay_out(tmp_path, via, images)
    cfg = load_config()
    cfg.merge_from_other_cfg(GivenData.at(tmp_path, cfg).training_settings())
    training, tests = build_datasets(cfg, True), build_datasets(cfg, False)
    assert sorted(training[0].table.file_names + tests[0].table.file_names) == list(images)[:3]
    record = DataRecord.of(training, tests, DataRecord())
    assert record.has_held_out(training[0].whole).sum() == len(tests[0]) == 1


def test_results_may_be_about_an_image_that_is_left_out(tmp_path):
    lay_out(tmp_path / "d", coco, {"a.png": [NUT | {"bbox": None}], "b.png": [NUT]})
    boxes = [[30, 10, 9, 9], [4, 4, 10, 12]]
    found = [{"image_id": n, "category_id": 0, "bbox": boxes[n], "score": 0.9} for n in (0, 1)]
    write(tmp_path / "found.json", found)
    (dataset,) = build_datasets(
        load_config(None, ["DATASETS.TEST", [f"{tmp_path}/d/a.json"]]), False
    )
    _, detections, _ = read_results(tmp_path / "found.json", {"val": dataset})
    assert [own.boxes.tolist() for own in detections] == [boxes[1:]]


def test_a_cached_table_keeps_what_is_known_of_its_images(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    scored = NUT | {"score": 0.5}
    lay_out(tmp_path, coco, {"a.png": [scored], "b.png": [scored | {"bbox": None}]})
    tables = [read_coco(tmp_path / "a.json") for _ in range(2)]
    assert [(table.incomplete, table.predicted) for table in tables] == [((1,), (0, 1))] * 2


def test_yolo_images_without_label_files_may_not_be_most(tmp_path):
    lay_out(tmp_path, yolo, {"a.png": [NUT], "b.png": []})
    for name in "c.png", "d.png":
        photo(tmp_path / name)
    assert len(used(tmp_path, True)) == 4
    photo(tmp_path / "e.png")
    for is_train in True, False:
        with pytest.raises(InputError, match=r"3 of 5 images .*UNLABELLED_AS_BACKGROUND"):
            used(tmp_path, is_train)
    assert len(used(tmp_path, True, "DATASETS.UNLABELLED_AS_BACKGROUND", True)) == 5


@pytest.mark.parametrize("form", [cvat, via])
@pytest.mark.parametrize(
    ("drawn", "is_refused"),
    [
        ("x..x.", True),
        ("xxxx.xxxxx.....", True),
        ("x.x.x.x.x.x.", False),
        ("xxxxxx..", False),
    ],
)
def test_an_export_whose_labelling_is_unfinished_is_refused(tmp_path, form, drawn, is_refused):
    images = {f"{n:02d}.png": [NUT] if mark == "x" else [] for n, mark in enumerate(drawn)}
    lay_out(tmp_path, form, images)
    _, errors, said = check(tmp_path)
    assert ("UNLABELLED_AS_BACKGROUND" in errors) == is_refused and "no shape" in said
    assert len(used(tmp_path, True, "DATASETS.UNLABELLED_AS_BACKGROUND", True)) == len(drawn)


def test_a_converted_set_of_mostly_background_is_finished(tmp_path, maskrcnn):
    lay_out(tmp_path / "given", coco, {"a.png": [NUT], "b.png": [], "c.png": []})
    maskrcnn("convert", tmp_path / "given", "--format", "cvat", "--output", tmp_path / "cvat")
    assert len(used(tmp_path / "cvat", True)) == 3


@pytest.mark.parametrize(
    ("form", "field"),
    [
        *((form, "score") for form in (coco, voc, labelme, label_studio)),
        *((form, "confidence") for form in (coco, voc)),
        *((csv, name) for name in ("scores", "conf", "Probability", "detection_score")),
    ],
)
@pytest.mark.parametrize("truth", [cvat, yolo])
def test_predictions_give_way_to_labels(tmp_path, form, field, truth):
    lay_out(tmp_path / "new", form, {"c.png": [NUT | {field: 0.4}]})
    lay_out(tmp_path / "old", truth, {"a.png": [NUT], "b.png": [NUT]})
    _, errors, said = check(tmp_path)
    assert not errors and "have scores" in said
    assert len(GivenData.at(tmp_path, load_config()).training) == 1
    assert used(tmp_path, True) == ["a.png", "b.png"]


@pytest.mark.parametrize("form", [coco, voc, labelme, label_studio])
def test_predictions_alone_are_refused(tmp_path, form):
    lay_out(tmp_path, form, {"a.png": [NUT | {"score": 0.4}]})
    assert "PREDICTIONS_AS_LABELS" in check(tmp_path)[1]
    assert not check(tmp_path, "DATASETS.PREDICTIONS_AS_LABELS", True)[1]


def test_a_run_accepts_predictions_only_in_its_own_data(tmp_path):
    lay_out(tmp_path, coco, {"a.png": [NUT | {"score": 0.4}]})
    cfg = load_config(None, ["DATASETS.PREDICTIONS_AS_LABELS", True])
    with pytest.raises(InputError, match="predictions and not labels"):
        with_test_data(cfg, tmp_path, [], DataRecord())


def test_a_folder_of_predictions_among_labels_is_refused(tmp_path):
    lay_out(tmp_path, voc, {"old/a.png": [NUT], "new/b.png": [NUT | {"score": 0.4}]})
    assert re.search("predictions and not labels.*new/b.png'\\]", check(tmp_path)[1])


@pytest.mark.parametrize(
    "objects",
    [
        [NUT | {"score": 1}],
        [NUT | {"score": None}],
        [NUT | {"score": 0.4}, {"name": "bolt"}],
        [NUT | {"score": 0.4, "attributes": {"occluded": False}}],
    ],
)
def test_labels_may_have_scores(tmp_path, objects):
    lay_out(tmp_path, coco, {"a.png": objects})
    assert not check(tmp_path)[1]


def painted(*values, background=0, dtype=np.uint8):
    mask = np.full((HEIGHT, WIDTH, *np.shape(background)), background, dtype)
    for place, value in enumerate(values):
        mask[4:16, 4 + 14 * place : 14 + 14 * place] = value
    return mask


def lay_out_masks(top, masks, folder="masks", suffix=".png"):
    (top / folder).mkdir()
    for number, mask in enumerate(masks):
        photo(top / f"images/{number}.png")
        Image.fromarray(mask).save(top / folder / f"{number}{suffix}")


@pytest.mark.parametrize(
    ("mask", "folder"),
    [
        (painted(0, 0, background=255), "masks"),
        (painted(0, 0, background=1), "masks"),
        (painted(2, 3, background=1), "instances"),
        (painted(1, 2, background=100), "instances"),
        (painted((200, 0, 0), (0, 9, 0), background=(255, 255, 255)), "instances"),
        (painted((200, 0, 0), (0, 9, 0), background=(68, 1, 84)), "instances"),
    ],
)
def test_a_background_of_another_value_is_refused(tmp_path, mask, folder):
    lay_out_masks(tmp_path, [mask] * 2, folder)
    (error,) = check(tmp_path)[1].splitlines()
    assert "it is the background" in error


def test_one_inverted_mask_is_left_out(tmp_path):
    lay_out_masks(tmp_path, [painted(255), painted(0, background=255), painted(255, 255)])
    assert used(tmp_path, True) == ["0.png", "2.png"]


def test_an_object_may_fill_its_image(tmp_path):
    lay_out_masks(tmp_path, [painted(background=255)] * 2 + [painted(255)])
    assert len(used(tmp_path, True)) == 3


@pytest.mark.parametrize("as_polygon", [False, True])
def test_a_background_is_told_in_any_format(tmp_path, as_polygon):
    mask = {"size": [HEIGHT, WIDTH], "counts": rle.compress(painted(1) == 0)}
    outline = [[0, 0, WIDTH - 1, 0, WIDTH - 1, HEIGHT - 1, 0, HEIGHT - 1]]
    whole = NUT | {"bbox": [0, 0, WIDTH, HEIGHT], "segmentation": outline if as_polygon else mask}
    lay_out(tmp_path, coco, {"a.png": [whole, NUT]})
    assert "it is the background" in check(tmp_path)[1]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16])
def test_a_mask_that_shows_zero_as_white_is_read_by_its_values(tmp_path, dtype):
    import tifffile

    photo(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a_mask.tif", painted(255, 255).astype(dtype), photometric=0)
    table = GivenData.at(tmp_path, load_config()).training[0].table
    assert table.boxes.tolist() == [[4, 4, 10, 12], [18, 4, 10, 12]]


@pytest.mark.parametrize(
    ("first", "void", "dtype"),
    [
        (1, 255, np.uint8),
        (40, 255, np.uint8),
        (1, 65535, np.uint16),
        (2001, 10000, np.uint16),
        (1, -1, np.int32),
    ],
)
def test_a_region_to_ignore_is_neither_object_nor_background(tmp_path, first, void, dtype):
    values = [(first, first + 1), (first, 0, void), (0, void)]
    lay_out_masks(tmp_path, [painted(*own, dtype=dtype) for own in values], "instances", ".tif")
    assert used(tmp_path, True) == ["0.png"]
    assert check(tmp_path, "DATASETS.KEEP_INCOMPLETE_IMAGES", True)[0]["objects"] == 3


def test_255_is_an_object_where_the_count_goes_past_it(tmp_path):
    masks = [painted(*own, dtype=np.uint16) for own in ((2, 255), (2, 255, 256))]
    lay_out_masks(tmp_path, masks)
    assert check(tmp_path)[0]["objects"] == 5


def test_values_that_hold_a_class_are_refused(tmp_path):
    lay_out_masks(tmp_path, [painted(1001, 2001, 10000, dtype=np.uint16)], "instances")
    assert "1000 times a class" in check(tmp_path)[1]


@pytest.mark.parametrize(
    "frames",
    [
        [(1, 2, 3), (1, 3, 4), (3, 4, 5), (4, 5, 6), (4, 6, 7), (6, 7, 8)],
        [(1, 2), (1, 2), (1, 3, 4), (3, 4), (3, 4), (3, 5, 6), (5, 6), (5, 6)],
    ],
)
def test_the_label_images_of_a_time_lapse_are_instances(tmp_path, frames):
    lay_out_masks(tmp_path, [painted(*values) for values in frames])
    contents, errors, _ = check(tmp_path)
    assert (contents["objects"], errors) == (sum(map(len, frames)), "")
