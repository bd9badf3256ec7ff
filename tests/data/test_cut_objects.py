"""The box of an object that a crop cuts is that of the part of its mask that shows."""

import json

import numpy as np
import pycocotools.mask
import pytest
from PIL import Image, ImageDraw

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.data.loading.cut_objects import polygon_bounds
from maskrcnn_benchmark.data.loading.views import Augmentation, View
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.targets import Outlines

SIZE = 160, 120
FINE = 8


def arc(rng):
    """A bent band, which a frame can cut into several parts."""
    angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, rng.uniform(2, 6), 40)[:, None]
    directions = np.hstack([np.cos(angles), np.sin(angles)])
    radius = rng.uniform(25, 50)
    return np.vstack([radius * directions, (radius + 6) * directions[::-1]]) + np.divide(SIZE, 2)


def drawn(outline):
    picture = Image.new("1", (SIZE[0] * FINE, SIZE[1] * FINE))
    ImageDraw.Draw(picture).polygon([tuple(point) for point in outline * FINE - 0.5], 1)
    return np.array(picture)


def table_of(folder, outline, form):
    Image.new("RGB", SIZE).save(folder / "a.png")
    label = {"id": 1, "image_id": 1, "category_id": 1}
    label["bbox"] = [*outline.min(0), *np.ptp(outline, axis=0)]
    if form == "polygon":
        label["segmentation"] = [outline.ravel().tolist()]
    if form == "bitmap":
        centres = drawn(outline)[FINE // 2 :: FINE, FINE // 2 :: FINE]
        runs = pycocotools.mask.encode(np.asfortranarray(centres))
        label["segmentation"] = runs | {"counts": runs["counts"].decode()}
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": SIZE[0], "height": SIZE[1]}],
        "annotations": [label],
        "categories": [{"id": 1, "name": "wire"}],
    }
    (folder / "a.json").write_text(json.dumps(content))
    return build_dataset(load_config(None), str(folder / "a.json"), False).table


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", ["polygon", "bitmap"])
def test_a_cut_box_fits_what_shows(tmp_path, form, seed):
    rng = np.random.default_rng(seed)
    outline = arc(rng)
    table = table_of(tmp_path, outline, form)
    everything = View(SIZE, SIZE).objects(table, np.arange(1), Pixels.CONTINUOUS)
    whole = everything.to_boxlist(Pixels.CONTINUOUS)
    fine = drawn(outline)
    if form == "bitmap":
        fine = np.kron(fine[FINE // 2 :: FINE, FINE // 2 :: FINE], np.ones((FINE, FINE), bool))
    views = Augmentation((120,), 200, flip_chances=(0.5, 0.5), crop_size=(44, 36))
    counts = [0, 0]
    for _ in range(80):
        view = views.draw(SIZE, rng)
        x, y, width, height = np.multiply(view.crop, FINE)
        flipped = [axis for axis, flip in zip((1, 0), view.flips) if flip]
        rows, columns = np.nonzero(np.flip(fine[y : y + height, x : x + width], flipped))
        of_table = view.objects(table, np.arange(1), Pixels.CONTINUOUS).boxes
        for boxes in (of_table, view.boxlist(whole).bbox.numpy()):
            if not len(rows):
                assert len(boxes) == 0
            elif min(np.ptp(rows), np.ptp(columns)) > 2 * FINE:
                wanted = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
                np.testing.assert_allclose(boxes, wanted / FINE, atol=1.5)
        counts[len(of_table)] += 1
    assert min(counts) >= 3


def test_an_object_without_a_mask_keeps_its_clipped_box(tmp_path):
    table = table_of(tmp_path, np.array([[10.0, 20.0], [90.0, 70.0]]), "box")
    view = View(SIZE, (50, 40), crop=(30, 40, 50, 40))
    assert view.objects(table, np.arange(1), Pixels.CONTINUOUS).boxes.tolist() == [[0, 0, 50, 30]]


@pytest.mark.parametrize(
    ("points", "bounds"),
    [
        ([[-5, -5], [20, -5], [20, 20], [-5, 20]], [0, 0, 10, 10]),
        ([[-5, -5], [11, -5], [-5, 11]], [0, 0, 6, 6]),
        # A hook that enters at the left, after it has passed all around the frame.
        (
            [[3, 4], [-2, 4], [-2, -2], [12, -2], [12, 12], [14, 12], [14, -4], [-4, -4], [-4, 6]],
            [0, 4, 3, 34 / 7],
        ),
    ],
)
def test_corners_of_the_frame_count_only_if_they_are_covered(points, bounds):
    starts = np.array([0, len(points)])
    outlines = Outlines(np.array([[0, 1, 0, 0]]), vertex_starts=starts, vertices=np.float32(points))
    np.testing.assert_allclose(polygon_bounds(outlines, 0, np.array([0, 0, 10, 10])), bounds)
