"""Masks cost what they cover, and what is written can be read back however large its image is."""

import json
import tracemalloc

import hotcoco
import numpy as np
import pytest
import tifffile
from layout_writers import MASK_FORMATS
from PIL import Image

from maskrcnn_benchmark.data import outlines, rle
from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.datasets.table_dataset import TableDataset
from maskrcnn_benchmark.data.formats import WRITERS, brush, label_studio_writer
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.formats.drawings import Drawing, Shape, corners, patch_rle, tabulate
from maskrcnn_benchmark.data.formats.survey import survey
from maskrcnn_benchmark.data.formats.writing import Destination
from maskrcnn_benchmark.errors import InputError

SLIDE = 13_568, 13_312
"""Its 181 megapixels are more than Pillow opens."""
RING = np.pad(np.zeros((6, 8), bool), 7, constant_values=True)


def square(x, y, side):
    return np.ravel(corners(x, y, x + side, y + side)).tolist()


def table_of(image, size, masks):
    builder = TableBuilder(image, image.parent, derives=True)
    builder.add_class(1, "cell")
    builder.add_image(1, image.name, *size)
    for mask in masks:
        builder.add_object(1, 1, mask=mask)
    return builder.assemble()


def written_and_read(table, form, folder):
    WRITERS[form](Destination(folder, {"train": [table]}, table.classes))
    with reading_once():
        (source,) = survey(folder).sources
        return source.table


def pixels_of(table):
    size = table.size(0)
    return [
        (table.run_lengths(n).tolist() or rle.polygon_lengths(table.polygons(n), size).tolist())
        for n in range(len(table.labels))
    ]


@pytest.fixture
def peak(monkeypatch):
    """Gives the most bytes that Python and NumPy have held. No whole mask may be drawn."""
    monkeypatch.delattr(hotcoco.mask, "decode")
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("slide") / "slide.tif"
    tiles = (np.full((256, 256), 100, np.uint8) for _ in range(53 * 52))
    tifffile.imwrite(
        path, tiles, shape=SLIDE[::-1], dtype="u1", tile=(256, 256), compression="zlib"
    )
    return path


@pytest.mark.parametrize("form", MASK_FORMATS)
def test_a_slide_is_written_and_read_in_less_memory_than_one_mask_of_it(
    slide, tmp_path, monkeypatch, peak, form
):
    monkeypatch.setattr(label_studio_writer, "_preview", lambda path: b"")  # It draws no mask.
    masks = [patch_rle(RING, 600 * n, 13_000 - 600 * n, SLIDE) for n in range(20)]
    masks += [[square(50, 50, 20)], [square(900, 90, 20), square(910, 100, 20)]]
    masks += [[square(SLIDE[0] - 10, SLIDE[1] - 10, 30)]]
    table = table_of(slide, SLIDE, masks)
    found = written_and_read(table, form, tmp_path / "out")
    assert pixels_of(found) == pixels_of(table)
    assert peak() < SLIDE[0] * SLIDE[1] / 10


def test_a_brush_is_read_within_its_bounds(peak):
    window = rle.Window(RING, 9_000, 12_000)
    found = brush.decode(brush.encode(window, SLIDE), SLIDE)
    assert np.array_equal(found.mask, RING) and found[1:] == window[1:]
    assert peak() < 4e6


def test_a_polygon_joins_a_mask_without_drawing_the_image(tmp_path, peak):
    shapes = [Shape("cell", rle=patch_rle(RING, 10, 10, SLIDE), group=1)]
    shapes += [Shape("cell", corners(9_000, 9_000, 9_010, 9_010), is_outline=True, group=1)]
    table = tabulate(tmp_path, tmp_path, [Drawing("slide.tif", *SLIDE, shapes)])
    assert table.areas.tolist() == [RING.sum() + 100] and peak() < 4e6


def test_joining_many_holes_searches_each_vertex_only_a_few_times(monkeypatch):
    sieve = np.ones((101, 101), bool)
    sieve[1::2, 1::2] = False
    rings = outlines.trace(rle.Window(sieve, 0, 0))
    searched, nearest = [], outlines._nearest

    def counting(ring, point):
        searched.append(len(ring))
        return nearest(ring, point)

    monkeypatch.setattr(outlines, "_nearest", counting)
    polygon = outlines.bridged(rings)
    assert len(rings) == 2501 and sum(searched) < 30 * len(polygon)
    assert np.array_equal(rle.rasterise([polygon.ravel().tolist()], (101, 101)), sieve)


@pytest.mark.parametrize("count, kind", [(30, "brush"), (31, "polygon")])
def test_label_studio_gets_no_more_brushes_than_its_editor_bears(tmp_path, count, kind):
    size = 800, 40
    Image.new("L", size).save(tmp_path / "a.png")
    masks = [patch_rle(RING, 25 * n, 5, size) for n in range(count)]
    table = table_of(tmp_path / "a.png", size, masks)
    assert pixels_of(written_and_read(table, "label-studio", tmp_path / "out")) == pixels_of(table)
    (task,) = json.loads((tmp_path / "out/train.json").read_bytes())
    assert [region["from_name"] for region in task["annotations"][0]["result"]] == [kind] * count


@pytest.mark.parametrize("form", MASK_FORMATS)
def test_thin_masks_are_read_back_whatever_their_numbers(tmp_path, form):
    """The 255th is not taken for a border, nor are fibres taken for a blurred image."""
    size = 560, 40
    Image.new("L", size).save(tmp_path / "a.png")
    masks = [patch_rle(np.eye(30, dtype=bool), 2 * n, 5, size) for n in range(255)]
    table = table_of(tmp_path / "a.png", size, masks)
    assert pixels_of(written_and_read(table, form, tmp_path / "out")) == pixels_of(table)


@pytest.mark.parametrize("limit", ["MAX_VERTICES", "MAX_PERIMETER"])
@pytest.mark.parametrize("form", ["cvat", "yolo"])
def test_polygons_that_no_reader_would_take_are_refused(tmp_path, monkeypatch, form, limit):
    Image.new("L", (40, 40)).save(tmp_path / "a.png")
    table = table_of(tmp_path / "a.png", (40, 40), [patch_rle(RING, 5, 5, (40, 40))])
    monkeypatch.setattr(limits, limit, 6)
    with pytest.raises(InputError, match="a.png are too intricate.*--format coco"):
        written_and_read(table, form, tmp_path / "out")


def test_the_bitmaps_of_a_data_sets_item_are_never_drawn_whole(tmp_path, peak):
    size = 3000, 2000
    Image.new("L", size).save(tmp_path / "wide.png")
    ring = rle.Rle(rle.lengths_of(rle.Window(RING, 40, 30), size).tolist(), size[::-1])
    table = table_of(tmp_path / "wide.png", size, [ring, [square(2990, 1990, 10)]])
    masks = TableDataset(table).get_groundtruth(0).get_field("masks").get_mask_tensor().numpy()
    assert peak() < size[0] * size[1]
    assert masks.dtype == np.uint8 and masks.shape == (2, 2000, 3000)
    assert (masks[0, 30:50, 40:62] == RING).all() and masks[1, 1990:, 2990:].all()
    assert np.count_nonzero(masks) == RING.sum() + 100
