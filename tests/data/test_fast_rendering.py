"""INPUT.FAST_TRAIN: the same geometry as without it, nearly the same pixels, and only training."""

import hashlib
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from commands import CHECKOUT
from PIL import ExifTags, Image
from tiny import tiny_config

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.loading.build import evaluation_loaders, training_loader
from maskrcnn_benchmark.data.loading.fast_rendering import reduction_for, render
from maskrcnn_benchmark.data.loading.views import Augmentation, View
from maskrcnn_benchmark.data.media.images import (
    Reduced,
    Windows,
    open_image,
    open_reduced,
    read_image,
)
from maskrcnn_benchmark.data.media.photos import REDUCTIONS
from maskrcnn_benchmark.errors import InputError

# What an EXIF orientation's stored pixels are, given the upright ones.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
FAST, CACHE = "INPUT.FAST_TRAIN", "DATALOADER.CACHE_MEGABYTES"
VIEWS = {
    "MODEL.BOX_CONVENTION": "continuous",
    "INPUT.MIN_SIZE_TRAIN": (40, 70, 130, 300),
    "INPUT.SCALE_JITTER": (0.6, 1.4),
    "INPUT.VERTICAL_FLIP_PROB_TRAIN": 0.5,
    "DATALOADER.MIN_KEYPOINTS": 1,
    "OUTPUT_DIR": "",
}
COLOURS = {"INPUT.BRIGHTNESS": 0.2, "INPUT.CONTRAST": 0.2, "INPUT.SATURATION": 0.2}


def save(pixels, path, orientation=1, **options):
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = image.transpose(STORED[orientation]) if orientation in STORED else image
    image.save(path, exif=exif, quality=98, **options)


def drawn(view, image):
    render(view, image, out := np.empty((*view.size[::-1], 3), np.uint8))
    return out


def plainly_drawn(view, image):
    view.render(image, out := np.empty((*view.size[::-1], 3), np.uint8))
    return out


def scenery(rng, size):
    return cv2.resize(rng.integers(50, 190, (6, 6, 3), np.uint8), size)


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    """Each image has one soft spot, whose centre is that of its box and mask, and its keypoint.

    Every orientation comes as a plain JPEG, one with a trailer, which Pillow decodes, and a PNG.
    """
    folder, rng = tmp_path_factory.mktemp("spots"), np.random.default_rng(0)
    images, objects = [], []
    for number in range(24):
        width, height = rng.integers(380, 520, 2).tolist()
        x, y = (rng.uniform(0.4, 0.6, 2) * (width, height)).tolist()
        across, down = np.arange(width) + 0.5 - x, np.arange(height)[:, None] + 0.5 - y
        grey = (250 * np.exp(-(across**2 + down**2) / (2 * 16**2))).round().astype(np.uint8)
        path = folder / f"{number}.{'png' if number >= 16 else 'jpg'}"
        save(np.dstack([grey] * 3), path, number % 8 + 1, progressive=number % 3 == 0)
        if 8 <= number < 16:
            path.write_bytes(path.read_bytes() + b"trailer")
        images.append({"id": number, "file_name": path.name, "width": width, "height": height})
        outline = [x - 60, y - 60, x + 60, y - 60, x + 60, y + 60, x - 60, y + 60]
        objects.append(
            {"id": number + 1, "image_id": number, "category_id": 1, "keypoints": [x, y, 2]}
            | {"bbox": [x - 60, y - 60, 120, 120], "segmentation": [outline]}
        )
    categories = [{"id": 1, "name": "spot", "keypoints": ["centre"]}]
    path = folder / "labels.json"
    path.write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    return {"DATASETS.TRAIN": (str(path),), "DATASETS.TEST": (str(path),)}


def loader(settings, start=0, steps=12):
    cfg = tiny_config(settings=VIEWS | {"SOLVER.MAX_ITER": steps} | settings)
    return training_loader(cfg, False, start, 0)


def pictures(batches):
    for images, targets, _ in batches:
        for pixels, objects in zip(images.pixels.numpy(), targets.sources, strict=True):
            yield pixels[: objects.size[1], : objects.size[0]], objects


def digests(batches):
    return [hashlib.sha256(pixels.tobytes()).digest() for pixels, _ in pictures(batches)]


@pytest.mark.parametrize("changes", [{}, {"INPUT.FIXED_SIZE": (150, 45)}])
def test_boxes_masks_and_keypoints_lie_on_their_pixels(spots, changes):
    checked = 0
    for pixels, objects in pictures(loader(spots | changes | {FAST: True}, steps=96)):
        corners = objects.boxes.reshape(2, 2)
        if (corners[0] <= 0).any() or (corners[1] >= objects.size).any():
            continue  # The crop cuts the spot.
        weights = pixels[..., 1] / pixels[..., 1].sum()
        centre = [weights.sum(axis) @ (np.arange(objects.size[axis]) + 0.5) for axis in (0, 1)]
        for point in corners.mean(0), objects.outlines.vertices.mean(0), objects.keypoints[0, 0]:
            np.testing.assert_allclose(point[:2], centre, atol=0.06)
        checked += 1
    assert checked > 150


def test_any_view_of_any_size_is_close_to_the_plain_one(tmp_path):
    rng, factors = np.random.default_rng(0), set()
    for number in range(120):
        size = tuple(rng.integers(1, 12 if number % 4 == 0 else 300, 2).tolist())
        ramps = np.meshgrid(*(60 + 0.4 * np.arange(side) for side in size))
        save(
            np.dstack([*ramps, ramps[0]]).astype(np.uint8),
            path := tmp_path / "a.jpg",
            number % 8 + 1,
        )
        views = Augmentation((int(rng.integers(1, 60)),), 99, (0.5, 0.5), scale_jitter=(0.5, 2))
        view, whole = views.draw(size, rng), read_image(path, size)
        image = open_reduced(path, size, reduction_for(view)) or Reduced(whole)
        factors.add(image.factor)
        if min(view.size) > 8:  # At the edge, Pillow's wider kernel is cut off on one side.
            difference = drawn(view, image).astype(int) - plainly_drawn(view, whole)
            assert np.abs(difference[1:-1, 1:-1]).mean() < 1
        assert drawn(view, image).mean() == pytest.approx(plainly_drawn(view, whole).mean(), abs=3)
    assert factors == set(REDUCTIONS)


@pytest.mark.parametrize("side", [230, 190, 165, 150, 120, 85, 40, 11])
def test_shrinking_averages_noise_as_pillow_does(side):
    noise = np.random.default_rng(0).integers(0, 256, (255, 2550, 3), np.uint8)
    view = View((2550, 255), (10 * side, side))
    assert 0.6 < drawn(view, Reduced(noise)).std() / plainly_drawn(view, noise).std() < 1.15


def test_views_that_do_not_average_or_shrink_keep_their_pixels():
    image = np.random.default_rng(0).integers(0, 256, (90, 70, 3), np.uint8)
    window = View((70, 90), (31, 40), (True, False), crop=(7, 50, 31, 40))
    for view in window, View((70, 90), (20, 25), antialias=False):
        assert reduction_for(view) == 1
        np.testing.assert_array_equal(drawn(view, Reduced(image)), plainly_drawn(view, image))


def test_a_file_that_is_read_by_window_gets_the_same_colours(tmp_path, monkeypatch):
    monkeypatch.setattr("maskrcnn_benchmark.data.media.images._READ_WHOLE", 0)
    image = scenery(np.random.default_rng(0), (70, 90))
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", image, tile=(16, 16))
    assert isinstance(windows := open_image(tmp_path / "a.tif"), Windows)
    view = View((70, 90), (31, 40), (True, False), ((0, 1.2), (1, 0.8)), crop=(7, 50, 31, 40))
    np.testing.assert_array_equal(drawn(view, Reduced(windows)), drawn(view, Reduced(image)))


@pytest.mark.parametrize(
    "jitter", [(0.2, 0, 0, 0), (0, 0.5, 0, 0), (0, 0, 0.5, 0), (0.2, 0.2, 0.2, 0), (0, 0, 0, 0.5)]
)
def test_colours_are_torchvisions(jitter):
    rng = np.random.default_rng(0)
    for _ in range(10):
        image, colours = (
            scenery(rng, (40, 30)),
            Augmentation((0,), 0, jitter=jitter).draw_colours(rng),
        )
        view = View((40, 30), (40, 30), colours=colours)
        # Pillow rounds down after each adjustment.
        assert (
            np.abs(drawn(view, Reduced(image)).astype(int) - plainly_drawn(view, image)).mean() < 2
        )


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_reduced_pixels_are_the_means_of_squares(tmp_path, mode):
    image = Image.fromarray(scenery(np.random.default_rng(0), (203, 157))).convert(mode)
    image.save(path := tmp_path / "a.jpg", quality=98)
    for factor in REDUCTIONS:
        wanted = np.asarray(Image.fromarray(read_image(path)).reduce(factor), int)
        assert np.abs(open_reduced(path, (203, 157), factor).pixels - wanted).mean() < 1


def test_reduced_decoding_refuses_what_whole_decoding_does(tmp_path):
    image = scenery(np.random.default_rng(0), (200, 160))
    save(image, path := tmp_path / "a.jpg")
    with pytest.raises(InputError, match=r"a\.jpg is 200x160, but its annotations say 100x80"):
        open_reduced(path, (100, 80), 2)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match=r"a\.jpg cannot be read"):
        open_reduced(path, (200, 160), 2)
    save(image, path, format="PNG")
    assert open_reduced(path, (200, 160), 2) is None


def test_pixels_depend_on_neither_cache_nor_workers_nor_start_nor_ranks(spots):
    settings = spots | COLOURS | {FAST: True, "INPUT.COPY_PASTE_PROB_TRAIN": 0.5}
    wanted = digests(loader(settings, steps=30))
    for megabytes in 2, 100:
        cached = loader(settings | {CACHE: megabytes, "DATALOADER.NUM_WORKERS": 3}, 4, 30)
        assert digests(cached) == digests(cached) == wanted[8:]
        kept = cached.source._decoded.values()
        assert len({image.factor for image in kept}) > 1
        assert sum(image.pixels.nbytes for image in kept) <= megabytes * 10**6
    cached.share = slice(1, 2)
    assert digests(cached) == wanted[9::2]


def test_the_key_changes_training_pixels_and_nothing_else(spots):
    plain, fast = (list(loader(spots | COLOURS | {FAST: is_on})) for is_on in (False, True))
    assert digests(plain) != digests(fast)
    for (_, one, _), (_, other, _) in zip(plain, fast, strict=True):
        torch.testing.assert_close(one.tensors(), other.tensors(), rtol=0, atol=0)
    configs = (tiny_config(settings=spots | {FAST: is_on}) for is_on in (False, True))
    plain, fast = (digests(evaluation_loaders(cfg, False)[0]) for cfg in configs)
    assert plain == fast


def test_without_the_key_the_pixels_are_pillows(spots):
    plain = loader(spots | {"INPUT.SCALE_JITTER": (1, 1), "INPUT.MIN_SIZE_TRAIN": (70,), CACHE: 9})
    plain.source.augmentation = replace(plain.source.augmentation, flip_chances=(0, 0))
    rows = plain.dataset.rows[np.ravel([plain.order[step] for step in range(len(plain))])]
    for row, (pixels, objects) in zip(rows, pictures(plain), strict=True):
        whole = Image.fromarray(read_image(plain.dataset.table.image_path(row)))
        np.testing.assert_array_equal(pixels, whole.resize(objects.size, Image.Resampling.BILINEAR))


def test_only_the_fine_tuning_recipes_set_the_key():
    files = list((CHECKOUT / "configs").rglob("*.yaml"))
    fast = [path for path in files if load_config(path).INPUT.FAST_TRAIN]
    assert fast and fast == [path for path in files if path.parent.name == "finetune"]
