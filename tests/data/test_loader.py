"""The loader's batches against the item-by-item path of `build_transforms` and `BoxList`."""

import json
import random

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from tiny import tiny_config

from maskrcnn_benchmark.data import datasets, make_data_loader
from maskrcnn_benchmark.data.catalog import DATASETS
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.image_list import ImageBatch, to_image_list
from maskrcnn_benchmark.structures.keypoint import PersonKeypoints
from maskrcnn_benchmark.utils import comm

SIZES = [(80, 60), (50, 70), (91, 47), (64, 64), (45, 83), (80, 60), (77, 52)]
EMPTY, ONLY_CROWD = 2, 4
RANDOM_VIEWS = {"INPUT.MIN_SIZE_TRAIN": (40, 56, 72), "INPUT.BRIGHTNESS": 0.3, "INPUT.HUE": 0.1}


def make_object(rng, size, rle):
    start = rng.uniform(0, 0.4, 2) * size
    sides = rng.uniform(0.3, 0.7, 2) * size  # some leave the image
    angles = np.linspace(0, 2 * np.pi, 7, endpoint=False)
    rays = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(0.5, 1, (7, 1))
    outline = [(start + sides * (1 + rays) / 2).ravel().tolist()]
    if rle:
        outline = coco_mask.frPyObjects(outline, size[1], size[0])[0]
        outline["counts"] = outline["counts"].decode()
    points = np.c_[start + sides * rng.uniform(0, 0.8, (17, 2)), [0, 1, *[2] * 15]].round()
    points[0] = 0
    return {
        "bbox": [*start, *sides],
        "area": sides.prod(),
        "segmentation": outline,
        "keypoints": points.ravel().tolist(),
    }


def write(folder, rle=False, names=("cat", "dog"), seed=0):
    """Image i has a crowd and then 1 + i % 3 objects, but for `EMPTY` and `ONLY_CROWD`."""
    rng, images, objects = np.random.default_rng(seed), [], []
    for i, size in enumerate(SIZES):
        coarse = rng.integers(0, 256, (6, 6, 3), np.uint8)
        Image.fromarray(cv2.resize(coarse, size)).save(folder / f"{i}.png")
        images.append({"id": i, "file_name": f"{i}.png", "width": size[0], "height": size[1]})
        for n in range({EMPTY: 0, ONLY_CROWD: 1}.get(i, 2 + i % 3)):
            ids = {"id": len(objects) + 1, "image_id": i, "category_id": 1 + n % 2}
            objects.append(make_object(rng, size, rle) | ids | {"iscrowd": int(n == 0)})
    categories = [
        {"id": id, "name": name, "keypoints": PersonKeypoints.NAMES}
        for id, name in enumerate(names, 1)
    ]
    path = folder / "labels.json"
    path.write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    return str(path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {
        "polygons": write(tmp_path_factory.mktemp("polygons")),
        "rle": write(tmp_path_factory.mktemp("rle"), True, ("dog", "eel"), 1),
    }


@pytest.fixture
def load(files):
    def make(settings=None, names=("polygons",), **arguments):
        entries = tuple(files.get(name, name) for name in names)
        data = {"DATASETS.TRAIN": entries, "DATASETS.TEST": entries, "OUTPUT_DIR": ""}
        return make_data_loader(tiny_config(settings=data | (settings or {})), **arguments)

    return make


@pytest.fixture
def on_ranks(monkeypatch, load):
    def make(ranks, *args, **kwargs):
        monkeypatch.setattr(comm, "get_world_size", lambda: ranks)
        monkeypatch.setattr(comm, "broadcast", lambda value: value)
        for rank in range(ranks):
            monkeypatch.setattr(comm, "get_rank", lambda rank=rank: rank)
            yield load(*args, is_distributed=True, **kwargs)

    return make


def flips(horizontal, vertical):
    return {
        "INPUT.HORIZONTAL_FLIP_PROB_TRAIN": float(horizontal),
        "INPUT.VERTICAL_FLIP_PROB_TRAIN": float(vertical),
    }


def contents(loader):
    """For each batch and image: its index, pixels and boxes."""
    return [
        [
            (index, image[:, :height, :width].numpy().tobytes(), target.bbox.tolist())
            for image, (height, width), target, index in zip(
                images.tensors, images.image_sizes, targets, indices, strict=True
            )
        ]
        for images, targets, indices in loader
    ]


def assert_agrees_with_items(loader):
    for images, targets, indices in loader:
        items = [loader.dataset[index] for index in indices]
        expected = to_image_list([item[0] for item in items], 32)
        assert list(map(tuple, images.image_sizes)) == list(map(tuple, expected.image_sizes))
        # OpenCV and Pillow round an enlarged pixel to within one grey level of each other.
        torch.testing.assert_close(images.tensors, expected.tensors, atol=1.001 / 57, rtol=0)
        assert targets.counts.tolist() == [len(item[1]) for item in items]
        for got, (_, want, _) in zip(targets, items, strict=True):
            assert got.size == want.size
            torch.testing.assert_close(got.bbox, want.bbox, atol=1e-4, rtol=0)
            assert got.get_field("labels").tolist() == want.get_field("labels").tolist()
            if len(want):
                points = [side.get_field("keypoints").keypoints for side in (got, want)]
                labelled = points[1][..., 2:] > 0
                torch.testing.assert_close(points[0], points[1] * labelled, atol=1e-4, rtol=0)


@pytest.mark.parametrize("convention", ["inclusive", "continuous"])
@pytest.mark.parametrize("side", [40, 96])
@pytest.mark.parametrize("flip", [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_pixels_boxes_and_keypoints_agree_with_items(load, flip, side, convention):
    settings = {"INPUT.MIN_SIZE_TRAIN": (side,), "INPUT.MAX_SIZE_TRAIN": 150}
    assert_agrees_with_items(load(settings | flips(*flip) | {"MODEL.BOX_CONVENTION": convention}))


def test_test_batches_agree_with_items(load):
    assert_agrees_with_items(load(is_train=False)[0])


def assert_masks_agree_with_items(loader, side=28):
    """Each object's mask, drawn at a RoI near its box."""
    generator = torch.Generator().manual_seed(0)
    for _, targets, indices in loader:
        for row, slot in targets.valid.nonzero():
            item, info = loader.dataset[indices[row]][1], loader.dataset.get_img_info(indices[row])
            roi = item.bbox[slot] + 6 * torch.rand(4, generator=generator) - 3
            roi = roi.clamp(min=0).minimum(torch.tensor(item.size * 2) - 1)
            mask = item.get_field("masks")[int(slot)]
            if mask.mode == "mask" and item.size != (info["width"], info["height"]):
                # Batches resize run lengths to the nearest pixel, and items bilinearly.
                bilinear, mask = mask, targets[int(row)].get_field("masks")[int(slot)]
                assert_equal_off_the_outline(mask.get_mask_tensor(), bilinear.get_mask_tensor())
            expected = mask.crop(roi).resize((side, side)).get_mask_tensor()
            drawn = targets.draw_masks(row[None], slot[None], roi[None], side)[0]
            assert expected.any() and torch.equal(drawn.bool(), expected.bool())


def assert_equal_off_the_outline(got, want):
    outline = cv2.morphologyEx(want.numpy(), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    assert not (got != want)[outline == 0].any()


@pytest.mark.parametrize("flip", [(0, 0), (1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize("side", [40, 60, 96])  # 60 is the stored size of some
@pytest.mark.parametrize("name", ["polygons", "rle"])
def test_masks_at_rois_agree_with_items(load, name, side, flip):
    assert_masks_agree_with_items(load(flips(*flip) | {"INPUT.MIN_SIZE_TRAIN": (side,)}, [name]))


def test_batches_do_not_depend_on_workers_or_start(load):
    settings = RANDOM_VIEWS | {"SOLVER.MAX_ITER": 9}
    whole = contents(load(settings))
    assert len(whole) == 9
    assert contents(load(settings | {"DATALOADER.NUM_WORKERS": 3})) == whole
    assert contents(load(settings, start_iter=5)) == whole[5:]
    assert contents(load(settings | {"SEED": 1})) != whole


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_share_the_batches_of_one_process(load, on_ranks, ranks):
    settings = RANDOM_VIEWS | {"SOLVER.IMS_PER_BATCH": 4}
    whole = contents(load(settings))
    shares = map(contents, on_ranks(ranks, settings))
    assert [sum(step, []) for step in zip(*shares)] == whole


def test_a_batch_that_ranks_cannot_share_is_refused(on_ranks):
    with pytest.raises(InputError, match="multiple of 3"):
        next(on_ranks(3))


@pytest.mark.parametrize("grouping", [True, False])
def test_grouping_keeps_tall_and_wide_images_apart(load, grouping):
    loader = load({"DATALOADER.ASPECT_RATIO_GROUPING": grouping, "SOLVER.MAX_ITER": 12})
    batches = list(loader)
    kinds = [{height >= width for height, width in images.image_sizes} for images, *_ in batches]
    assert all(len(kind) == 1 for kind in kinds) == grouping
    assert {index for *_, indices in batches[:3] for index in indices} == set(range(5))


def test_several_data_sets_share_batches_and_classes(load):
    loader = load(flips(1, 0) | {"SOLVER.IMS_PER_BATCH": 6}, ["polygons", "rle"])
    assert_agrees_with_items(loader)
    assert_masks_agree_with_items(loader)
    names, seen = loader.dataset.datasets[0].classes.names, [set(), set()]
    for _, targets, indices in loader:
        for target, index in zip(targets, indices):
            seen[index // 5] |= {names[label - 1] for label in target.get_field("labels")}
    assert seen == [{"cat", "dog"}, {"dog", "eel"}]


@pytest.mark.parametrize("ranks", [1, 2, 3, 9])
def test_each_test_image_comes_once_over_all_ranks(on_ranks, ranks):
    loaders = [loaders[0] for loaders in on_ranks(ranks, is_train=False)]
    indices = [index for loader in loaders for *_, batch in loader for index in batch]
    assert sorted(indices) == list(range(len(SIZES)))


def test_test_sets_are_joined_only_for_periodic_testing(load):
    names = ["polygons", "rle"]
    assert [len(loader.dataset) for loader in load(None, names, is_train=False)] == [7, 7]
    joined = load(None, names, is_train=False, is_for_period=True)
    assert sorted(index for *_, batch in joined for index in batch) == list(range(14))


@pytest.mark.parametrize(
    ("empty", "crowds", "counts"),
    [
        (False, False, {0: 1, 1: 2, 3: 1, 5: 3, 6: 1}),
        (True, False, {0: 1, 1: 2, EMPTY: 0, 3: 1, ONLY_CROWD: 0, 5: 3, 6: 1}),
        (False, True, {0: 2, 1: 3, 3: 2, ONLY_CROWD: 1, 5: 4, 6: 2}),
        (True, True, {0: 2, 1: 3, EMPTY: 0, 3: 2, ONLY_CROWD: 1, 5: 4, 6: 2}),
    ],
)
def test_empty_images_and_crowds(load, empty, crowds, counts):
    settings = {"DATALOADER.KEEP_EMPTY_IMAGES": empty, "DATALOADER.KEEP_CROWDS": crowds}
    loader = load(settings | flips(0, 0) | {"SOLVER.IMS_PER_BATCH": 1, "SOLVER.MAX_ITER": 7})
    info = loader.dataset.get_img_info
    assert {info(index)["id"]: len(target) for _, (target,), (index,) in loader} == counts
    assert_agrees_with_items(loader)


class Squares(torch.utils.data.Dataset):
    """A user's data set, with randomness of its own."""

    def __init__(self, transforms):
        self.transforms = transforms

    def __len__(self):
        return 5

    def __getitem__(self, index):
        corner = random.random() + np.random.rand() + torch.rand(()).item()
        target = BoxList([[corner, corner, 20, 20]], (48, 32))
        target.add_field("labels", torch.tensor([index]))
        return *self.transforms(Image.new("RGB", (48, 32), (index, 0, 0)), target), index

    def get_img_info(self, index):
        return {"width": 48, "height": 32}


@pytest.fixture
def own_catalog(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "Squares", Squares, raising=False)
    path = tmp_path / "catalog.py"
    path.write_text(
        "class DatasetCatalog:\n"
        "    get = staticmethod(lambda name: {'factory': 'Squares', 'args': {}})\n"
    )
    return {"PATHS_CATALOG": str(path)}


def test_a_users_data_set_is_as_repeatable_as_a_table(load, own_catalog):
    settings = own_catalog | RANDOM_VIEWS
    whole = contents(load(settings, ["own"]))
    assert {index for batch in whole for index, *_ in batch} == set(range(5))
    assert contents(load(settings | {"DATALOADER.NUM_WORKERS": 1}, ["own"])) == whole
    assert contents(load(settings, ["own"], start_iter=2)) == whole[2:]


def test_a_users_data_set_joins_a_table(load, own_catalog):
    seen = {}
    for _, targets, indices in load(own_catalog | {"SOLVER.MAX_ITER": 5}, ["own", "polygons"]):
        seen |= {index: target.has_field("masks") for target, index in zip(targets, indices)}
    assert seen == {index: index >= 5 for index in range(10)}


def test_a_users_data_set_must_give_its_image_sizes(load, own_catalog, monkeypatch):
    monkeypatch.delattr(Squares, "get_img_info")
    with pytest.raises(InputError, match="Squares needs a method get_img_info"):
        load(own_catalog, ["own"])


def blank(image, target):
    return torch.zeros(3, 32, 32), target.resize((32, 32))


class Plain(datasets.COCODataset):
    CLASSES = ("__background__", "cat", "dog")

    def __init__(self, file, transforms):
        super().__init__(file, None, True, transforms)


@pytest.mark.parametrize(
    "method", [None, "__getitem__", "__len__", "get_groundtruth", "get_img_info"]
)
def test_a_subclass_is_read_as_a_table_unless_it_overrides(files, load, monkeypatch, method):
    calls = []

    def noting(self, *arguments):
        calls.append(arguments)
        return getattr(Plain, method)(self, *arguments)

    kind = type("Own", (Plain,), {method: noting} if method else {})
    monkeypatch.setitem(DATASETS, "own", lambda cfg, _, steps: kind(files["polygons"], steps))
    loader = load({"DATALOADER.NUM_WORKERS": 0}, ["own"])
    images, *_ = next(iter(loader))
    assert isinstance(images, ImageBatch) == (method is None) == (not calls)


@pytest.mark.parametrize("kind", ["built in", "subclass", "edited in place"])
def test_a_data_sets_own_transforms_are_applied(files, load, monkeypatch, kind):
    def build(cfg, is_train, transforms):
        if kind == "built in":
            return datasets.COCODataset(files["polygons"], None, True, blank)
        if kind == "subclass":
            return Plain(files["polygons"], blank)
        transforms.transforms.append(blank)
        return Plain(files["polygons"], transforms)

    monkeypatch.setitem(DATASETS, "own", build)
    images, *_ = next(iter(load(names=["own"])))
    assert images.tensors.shape[1:] == (3, 32, 32) and not images.tensors.any()
