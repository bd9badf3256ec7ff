import json
from pathlib import Path

import pytest
from PIL import Image

from maskrcnn_benchmark.config import cfg as defaults
from maskrcnn_benchmark.data import datasets
from maskrcnn_benchmark.data.catalog import (
    build_datasets,
    check_class_count,
    classes_of,
    dataset_names,
)
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints


@pytest.fixture
def cfg():
    return defaults.clone()


@pytest.fixture
def write(tmp_path):
    """Write a file with one image for each (category id, crowd), and a last one without objects."""

    def write(name, categories, objects):
        Image.new("RGB", (30, 20)).save(tmp_path / "a.png")
        image = {"file_name": "a.png", "width": 30, "height": 20}
        box = {"bbox": [2, 3, 10, 6], "area": 60}
        content = {
            "images": [{"id": n} | image for n in range(len(objects) + 1)],
            "categories": [{"id": id, "name": name} for id, name in categories.items()],
            "annotations": [
                {"id": n, "image_id": n, "category_id": id, "iscrowd": crowd} | box
                for n, (id, crowd) in enumerate(objects)
            ],
        }
        (tmp_path / name).write_text(json.dumps(content))
        return str(tmp_path / name)

    return write


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "exports/label_studio/result.json",
        "exports/labelme_coco/annotations.json",
        "exports/roboflow/valid/_annotations.coco.json",
        "exports/roboflow/train/_annotations.coco.json",
        "balloon/annotations/instances_train.json",
        "balloon/annotations/instances_val.json",
        "coco/annotations/instances_train2017.json",
        "coco/annotations/instances_val2017.json",
        "coco/annotations/person_keypoints_train2017.json",
        "coco/annotations/person_keypoints_val2017.json",
    ],
)
def test_exports_load_as_they_are(cfg, shared, name):
    cfg.DATASETS.TRAIN = (str(shared(f"data/{name}")),)
    (dataset,) = build_datasets(cfg, True)
    assert len(dataset) == len(dataset.table) or name.startswith("coco/")
    assert len(set(dataset.classes.names)) == len(dataset.categories)
    for index in range(len(dataset)):
        image, target, _ = dataset[index]
        assert image.size == target.size
        assert all(len(target.get_field(field)) == len(target) > 0 for field in target.fields())


@pytest.mark.slow
def test_coco_dataset_has_the_originals_attributes(shared):
    path = shared("data/coco/annotations/person_keypoints_val2017.json")
    dataset = datasets.COCODataset(path, shared("data/coco/val2017"), True)
    coco = dataset.coco
    visible = {id: sum(a["num_keypoints"] for a in coco.imgToAnns[id]) for id in coco.imgs}
    assert dataset.ids == sorted(id for id, count in visible.items() if count >= 10)
    assert dataset.json_category_id_to_contiguous_id == {1: 1}
    dataset.ids = [dataset.id_to_img_map[1]]
    assert dataset.id_to_img_map == {0: dataset.get_img_info(0)["id"]}
    _, target, _ = dataset[0]
    x, y, width, height = coco.imgToAnns[dataset.ids[0]][0]["bbox"]
    assert target.bbox[0].tolist() == pytest.approx([x, y, x + width - 1, y + height - 1])
    assert isinstance(target.get_field("keypoints"), PersonKeypoints)


@pytest.mark.slow
def test_crowds_become_bitmaps_beside_polygons(shared):
    dataset = datasets.COCODataset(shared("data/coco_scoring/instances_val2014_100.json"), None, 0)
    dataset.keep_crowds = True
    row = dataset.table.object_rows()[dataset.table.crowd][0]
    masks = dataset.get_groundtruth(row).get_field("masks").get_mask_tensor()
    for mask, entry in zip(masks, dataset.coco.imgToAnns[dataset.ids[row]], strict=True):
        assert (mask.numpy() == dataset.coco.annToMask(entry)).all()


def test_one_class_mapping_serves_every_set(cfg, write):
    cfg.DATASETS.TRAIN = (
        write("a.json", {1: "cat", 2: "dog"}, [(2, 0)]),
        write("b.json", {1: "owl", 7: "cat"}, [(1, 0), (7, 0)]),
    )
    cfg.DATASETS.TEST = (write("c.json", {9: "dog", 3: "eel", 4: "cat"}, [(9, 0), (3, 0)]),)
    training = build_datasets(cfg, True)
    classes = classes_of([datasets.ConcatDataset(training)])
    assert classes == Classes(("cat", "dog", "owl"), (1, 2, 3))
    assert training[1].table.labels.tolist() == [3, 1]
    assert datasets.ConcatDataset(training).get_idxs(2) == (1, 1)
    (test,) = build_datasets(cfg, False, classes)
    assert test.classes == classes
    assert test.table.labels.tolist() == [2, 4]
    assert test.contiguous_category_id_to_json_id == {2: 9, 4: 3, 1: 4}
    with pytest.raises(InputError, match="matched by name"):
        build_datasets(cfg, False, Classes(("hound",), (9,)))


@pytest.mark.parametrize("spelling", ["Red Cat", " red  cat", "red_cat", "red\xa0cat\u200b"])
def test_a_test_class_is_matched_in_any_spelling(cfg, write, spelling):
    categories = {0: "red cat", 1: spelling, 2: "dog"}  # The first is an empty parent class.
    cfg.DATASETS.TEST = (write("c.json", categories, [(1, 0), (2, 0)]),)
    (test,) = build_datasets(cfg, False, Classes(("dog", "red cat"), (1, 2)))
    assert test.table.labels.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("model", "data"),
    [(("cat", "dog"), ("cat", "Cat", "dog")), (("cat", "Cat", "dog"), ("CAT", "dog"))],
)
def test_a_spelling_that_has_no_single_match_is_refused(cfg, write, model, data):
    categories = dict(enumerate(data, 1))
    cfg.DATASETS.TEST = (write("c.json", categories, [(id, 0) for id in categories]),)
    with pytest.raises(InputError, match="one spelling"):
        build_datasets(cfg, False, Classes(model, tuple(range(len(model)))))


def test_classes_that_both_sides_tell_apart_by_case_stay_apart(cfg, write):
    cfg.DATASETS.TEST = (write("c.json", {1: "A", 2: "a"}, [(1, 0), (2, 0)]),)
    (test,) = build_datasets(cfg, False, Classes(("a", "A"), (1, 2)))
    assert test.table.labels.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("empty", "crowds", "counts"),
    [(False, False, [1]), (False, True, [1, 1]), (True, False, [1, 0, 0])],
)
def test_which_images_train(cfg, write, empty, crowds, counts):
    cfg.DATASETS.TRAIN = (write("a.json", {1: "cat"}, [(1, 0), (1, 1)]),)
    cfg.DATALOADER.KEEP_EMPTY_IMAGES, cfg.DATALOADER.KEEP_CROWDS = empty, crowds
    (dataset,) = build_datasets(cfg, True)
    assert [len(target) for _, target, _ in dataset] == counts


def test_an_image_whose_only_box_is_unusable_becomes_a_negative(cfg, write, caplog):
    path = Path(write("a.json", {1: "cat"}, [(1, 0), (1, 0)]))
    path.write_text(path.read_text().replace("[2, 3, 10, 6]", "[40, 3, 10, 6]", 1))
    cfg.DATASETS.TRAIN, cfg.DATALOADER.KEEP_EMPTY_IMAGES = (str(path),), True
    (dataset,) = build_datasets(cfg, True)
    assert [len(target) for _, target, _ in dataset] == [0, 1, 0]
    assert "not trained on (1): a.png, annotation 0" in caplog.text


def test_a_file_of_crowds_names_the_remedy(cfg, write):
    cfg.DATASETS.TRAIN = (write("a.json", {1: "cat"}, [(1, 1)]),)
    with pytest.raises(InputError, match="KEEP_CROWDS"):
        build_datasets(cfg, True)


def test_a_users_catalog_and_factory(cfg, tmp_path, monkeypatch):
    (tmp_path / "paths.py").write_text(
        "class DatasetCatalog:\n"
        "    get = staticmethod(lambda name: {'factory': 'Mine', 'args': {'name': name}})\n"
        "class ModelCatalog: ...\n"
    )
    cfg.PATHS_CATALOG, cfg.DATASETS.TRAIN = str(tmp_path / "paths.py"), ("mine",)
    with pytest.raises(InputError, match="factory Mine"):
        build_datasets(cfg, True)
    monkeypatch.setattr(datasets, "Mine", dict, raising=False)
    built = build_datasets(cfg, True, transforms=print)
    assert built == [{"name": "mine", "transforms": print}]
    assert classes_of(built) is None


def test_names(cfg):
    names = {
        "a/instances_val.json": "val",
        "b/val.json": "val_2",
        "c/valid/_annotations.coco.json": "valid",
        "my pets/annotations/instances.JSON": "my_pets",
        "coco_2017_val": "coco_2017_val",
    }
    cfg.DATASETS.TEST = tuple(names)
    assert dataset_names(cfg, False) == list(names.values())


def test_class_count(cfg, caplog):
    classes = Classes(("cat", "dog"), (1, 2))
    check_class_count(cfg, classes)
    assert "ROI_BOX_HEAD.NUM_CLASSES is 81" in caplog.text
    cfg.MODEL.RPN_ONLY = True
    cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES = cfg.MODEL.RETINANET.NUM_CLASSES = 2
    check_class_count(cfg, classes)
    cfg.MODEL.RETINANET_ON = True
    with pytest.raises(InputError, match=r"RETINANET.NUM_CLASSES is 2.*Set it to 3"):
        check_class_count(cfg, classes)
