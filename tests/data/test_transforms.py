import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from maskrcnn_benchmark.config import cfg as defaults
from maskrcnn_benchmark.data.loading.views import resized_size
from maskrcnn_benchmark.data.transforms import ColorJitter, Normalize, Resize, build_transforms
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask


def transforms(is_train, **options):
    cfg = defaults.clone()
    cfg.defrost()
    cfg.INPUT.update(options)
    return build_transforms(cfg, is_train)


@pytest.fixture
def scene():
    """A white rectangle on black, with its box and mask."""
    mask = torch.zeros(30, 40, dtype=torch.uint8)
    mask[4:12, 6:20] = 1
    target = BoxList([[6, 4, 19, 11]], (40, 30))
    target.add_field("masks", SegmentationMask(mask, (40, 30), "mask"))
    return Image.fromarray(mask.numpy() * 255).convert("RGB"), target


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((640, 480), (1066, 800)),
        ((480, 640), (800, 1066)),
        ((500, 500), (800, 800)),
        ((1000, 500), (1332, 666)),
        ((1000, 350), (1334, 467)),
        ((9000, 1), (1333, 1)),
    ],
)
def test_known_sizes(size, expected):
    assert resized_size(*size, 800, 1333) == expected


def test_sizes_keep_their_ratio_and_their_limits():
    for width, height in np.random.default_rng(0).integers(1, 3000, (2000, 2)).tolist():
        size = resized_size(width, height, 800, 1333)
        ratio = max(width, height) / min(width, height)
        assert resized_size(height, width, 800, 1333) == size[::-1]
        assert 1 <= min(size) <= 800 and max(size) <= 1333 + ratio / 2
        assert min(size) == 800 or max(size) >= 1332 - ratio / 2
        assert min(size) == 1 or 0 <= min(size) * ratio - max(size) + 1e-9 < 1 + 1e-9
        assert min(resized_size(width, height, 800, None)) == 800


@pytest.mark.parametrize("horizontal", [0.0, 1.0])
@pytest.mark.parametrize("vertical", [0.0, 1.0])
def test_targets_stay_on_their_pixels(scene, horizontal, vertical):
    image, target = transforms(
        True,
        MIN_SIZE_TRAIN=(60,),
        HORIZONTAL_FLIP_PROB_TRAIN=horizontal,
        VERTICAL_FLIP_PROB_TRAIN=vertical,
    )(*scene)
    bright = image[0] > (image[0].min() + image[0].max()) / 2
    assert image.shape == (3, 60, 80) and target.size == (80, 60)
    assert torch.equal(bright, target.get_field("masks").get_mask_tensor().bool())
    ys, xs = bright.nonzero().T
    assert (xs.min() > 30, ys.min() > 30) == (horizontal, vertical)
    # Inclusive corners are scaled as they are, which leaves the far ones a pixel short.
    assert (target.bbox[0] - torch.stack([xs.min(), ys.min(), xs.max(), ys.max()])).abs().max() <= 1


@pytest.mark.parametrize(
    ("bgr", "expected"), [(True, [101.0, 24.5, 63.0]), (False, [0.0, -0.9, -0.65])]
)
def test_channels_are_ordered_scaled_and_standardised(bgr, expected):
    build = transforms(
        False, MIN_SIZE_TEST=2, TO_BGR255=bgr, PIXEL_MEAN=[1, 2, 3], PIXEL_STD=[1, 2, 4]
    )
    image, target = build(Image.new("RGB", (2, 2), (255, 51, 102)), None)
    assert target is None and image[:, 0, 0].tolist() == pytest.approx(expected)


def test_testing_does_not_augment(scene):
    build = transforms(False, MIN_SIZE_TEST=30, HORIZONTAL_FLIP_PROB_TRAIN=1.0, BRIGHTNESS=0.9)
    (first, target), (second, _) = build(*scene), build(*scene)
    assert torch.equal(first, second) and torch.equal(target.bbox, scene[1].bbox)


def test_every_scale_is_drawn():
    random.seed(0)
    assert {Resize((30, 60), 100).get_size((40, 30)) for _ in range(30)} == {(30, 40), (60, 80)}


def test_jitter_changes_only_the_image(scene):
    torch.manual_seed(0)
    image = Image.new("RGB", (4, 4), (150, 90, 30))
    assert ColorJitter()(image, None)[0] == image
    jittered, target = ColorJitter(0.5, 0.5, 0.5, 0.1)(image, scene[1])
    assert jittered != image and target is scene[1]


def test_training_transforms_need_no_target(scene):
    image, target = transforms(True, MIN_SIZE_TRAIN=(15,), VERTICAL_FLIP_PROB_TRAIN=1.0)(
        scene[0], None
    )
    assert image.shape == (3, 15, 20) and target is None
    assert Resize(15, None)(scene[0]).size == (20, 15)
    assert torch.equal(Normalize([0] * 3, [1] * 3, to_bgr255=False)(image), image)


@pytest.mark.parametrize("is_train", [True, False])
@pytest.mark.parametrize("as_tensor", [True, False])
@pytest.mark.parametrize(("antialias", "expected"), [(True, 1 / 3), (False, 1.0)])
def test_antialiasing_follows_the_config(is_train, as_tensor, antialias, expected):
    """Shrinking to a third without it samples just the white middle one of every three columns."""
    stripes = Image.fromarray(np.tile(np.uint8([0, 255, 0]), (9, 5))).convert("RGB")
    plain = {"TO_BGR255": False, "PIXEL_MEAN": [0] * 3, "PIXEL_STD": [1] * 3}
    build = transforms(is_train, FIXED_SIZE=(5, 3), ANTIALIAS=antialias, **plain)
    image, _ = build(to_tensor(stripes) if as_tensor else stripes, None)
    assert image.shape == (3, 3, 5) and (image[..., 1:-1] - expected).abs().max() < 1 / 255


@pytest.mark.parametrize("crop", [(), (24, 20)])
def test_further_channels_get_the_same_view_but_no_colour_jitter(scene, crop):
    plain = {"TO_BGR255": False, "PIXEL_MEAN": [0], "PIXEL_STD": [1], "MIN_SIZE_TRAIN": (30,)}
    build = transforms(True, BRIGHTNESS=0.5, VERTICAL_FLIP_PROB_TRAIN=0.5, CROP_SIZE=crop, **plain)
    picture, target = scene
    planes = to_tensor(picture)[[0, 1, 2, 0]]
    for seed in range(8):
        random.seed(seed)
        colours, wanted = build(picture, target)
        random.seed(seed)
        deep, got = build(planes, target)
        assert (deep[:3] - colours).abs().max() <= 1 / 255 and got.bbox.equal(wanted.bbox)
        assert deep[3].equal((colours[0] > 0).float())
