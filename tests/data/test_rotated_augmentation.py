"""Under every augmentation, a batch's corners lie where its pixels show the rotated boxes."""

import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.loading.table_batches import TableBatches
from maskrcnn_benchmark.data.loading.views import Augmentation, View
from maskrcnn_benchmark.data.rotation import Rectangle
from maskrcnn_benchmark.data.transforms.transforms import RandomView
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.targets import Targets

SIZE = 160, 120
BOXES = [Rectangle(62.3, 48.6, 44, 14, 33), Rectangle(101.8, 75.1, 36, 12, 118)]
"""One is in each image, painted in the channel of its number."""
FINE = 16
AUGMENTATIONS = {
    "resizing": {},
    "stretching": {"fixed_size": (128, 128)},
    "a window": {"window": ("relative", 0.8, 0.8)},
    "scale jitter": {"scale_jitter": (0.6, 1.5), "crop_size": (128, 112)},
    "tiles": {"scale": 1.25, "crop_size": (112, 112)},
    "fast": {"scale_jitter": (0.4, 1.5), "is_fast": True},
    "quarter turns": {"quarter_turns": True},
    "turns": {"turn_chance": 1, "turn_degrees": 180, "crop_size": (128, 128), "is_fast": True},
}


def table_of(folder, boxes):
    builder = TableBuilder(folder, folder, derives=True)
    for number, box in enumerate(boxes):
        builder.add_class(number, str(number))
        builder.add_image(number, f"{number}.png", *SIZE)
        builder.add_object(number, number, corners=box.corners())
    return builder.assemble()


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rotated")
    for number, box in enumerate(BOXES):
        fine = Image.new("L", (SIZE[0] * FINE, SIZE[1] * FINE))
        ImageDraw.Draw(fine).polygon([(x * FINE, y * FINE) for x, y in box.corners()], 255)
        pixels = np.zeros((SIZE[1], SIZE[0], 3), np.uint8)
        pixels[..., number] = fine.reduce(FINE)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return table_of(folder, BOXES)


def dataset_of(table, pixels):
    dataset = TableDataset(table)
    dataset.pixels = pixels
    return dataset


def errors_in(image, targets, row):
    """For each box that shows whole and alone, its painted centre and angle less its corners'."""
    count = int(targets.counts[row])
    corners, has_corners = targets.corners(torch.full((count,), row), torch.arange(count))
    assert has_corners.all()
    labels = targets.labels[row, :count].tolist()
    height, width = targets.sizes[row].int().tolist()
    lows, highs = corners.amin(1), corners.amax(1)
    if count == 2 and (lows.amax(0) < highs.amin(0) + 3).all():
        return
    for label, own in zip(labels, corners.double().numpy()):
        if labels.count(label) == 1 and (own > 2).all() and (own < (width - 2, height - 2)).all():
            weights = np.asarray(image[:height, :width, label - 1], float).ravel()
            places = np.indices((height, width))[::-1].reshape(2, -1) + 0.5
            centre = np.average(places, 1, weights)
            turn = direction(np.cov(places, aweights=weights)) / direction(np.cov(own.T))
            yield *(centre - own.mean(0)), np.angle(turn, deg=True) / 2


def direction(covariance):
    """A complex number at twice the angle of the long axis."""
    return complex(covariance[0, 0] - covariance[1, 1], 2 * covariance[0, 1])


def assert_unbiased(errors):
    errors = np.array(errors)
    assert len(errors) >= 8
    assert np.abs(errors[:, :2]).max() < 0.15 and np.abs(errors[:, 2]).max() < 0.5
    assert np.abs(errors[:, :2].mean(0)).max() < 0.05


def loaded(table, pixels, paste_chance=0.0, count=32, **settings):
    views = Augmentation((96, 150), 200, flip_chances=(0.5, 0.5), **settings)
    loader = TableBatches([dataset_of(table, pixels)], views, None, 1, 0, False, paste_chance)
    ((images, targets, _),) = loader([[(seed % 2, seed) for seed in range(count)]])
    pictures = images.pixels.numpy()
    # A box that another has covered is left out, but its rim still shows.
    rows = [row for row in range(count) if not paste_chance or targets.counts[row] == 2]
    return [error for row in rows for error in errors_in(pictures[row], targets, row)]


@pytest.mark.parametrize("pixels", Pixels)
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_corners_follow_the_pixels(table, pixels, name):
    assert_unbiased(loaded(table, pixels, **AUGMENTATIONS[name]))


@pytest.mark.parametrize("pixels", Pixels)
def test_pasted_boxes_keep_their_corners(table, pixels):
    assert_unbiased(loaded(table, pixels, paste_chance=1.0, count=128, scale_jitter=(0.7, 1.2)))


@pytest.mark.parametrize("pixels", Pixels)
def test_corners_follow_the_pixels_through_transforms(table, pixels):
    transform = RandomView(Augmentation((96,), 200, (0.5, 0.5), scale_jitter=(0.8, 1.3)))
    dataset = dataset_of(table, pixels)
    errors = []
    for seed in range(24):
        random.seed(seed)
        image, target, _ = dataset[seed % 2]
        planes, target = transform(torch.tensor(np.array(image)).permute(2, 0, 1) / 255, target)
        errors += errors_in(planes.permute(1, 2, 0).numpy(), Targets.of([target]), 0)
    assert_unbiased(errors)


def test_a_crop_keeps_a_box_whole_or_leaves_it_out(tmp_path):
    diagonal = Rectangle(60, 60, 120, 6, 45)
    table = table_of(tmp_path, [diagonal])

    def shown(x, y):
        view = View(SIZE, (50, 50), crop=(x, y, 50, 50), least_shown=0.1)
        return view.objects(table, np.array([0]), Pixels.CONTINUOUS)

    assert not len(shown(65, 0).labels)  # It shows only an empty corner of the upright box.
    corners = shown(10, 20).outlines.vertices
    np.testing.assert_allclose(np.add(corners, (10, 20)), diagonal.corners(), atol=1e-4)
