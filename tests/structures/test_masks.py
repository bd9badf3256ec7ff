import numpy as np
import pycocotools.mask
import pytest
import torch

from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import Masker, paste_window
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask

SIZE = (40, 30)
SQUARE = [10, 5, 20, 5, 20, 15, 10, 15]


@pytest.fixture
def bitmaps():
    return torch.rand(3, 30, 40, generator=torch.Generator().manual_seed(0)) > 0.5


def test_polygons_rasterise_as_in_pycocotools():
    rng = np.random.default_rng(0)
    objects = [
        [rng.uniform(-5, 45, 2 * (3 + n % 7)).astype(np.float32).tolist() for _ in range(1 + n % 3)]
        for n in range(60)
    ]
    for found, parts in zip(SegmentationMask(objects, SIZE).get_mask_tensor(), objects):
        expected = pycocotools.mask.decode(pycocotools.mask.frPyObjects(parts, 30, 40)).any(2)
        assert np.array_equal(found, expected)


def test_an_object_without_a_polygon_keeps_its_place():
    masks = SegmentationMask([[[1, 1, 2, 2]], [SQUARE], []], SIZE)
    assert masks.get_mask_tensor().sum((1, 2)).tolist() == [0, 100, 0]


def test_a_polygon_is_cropped_and_resized_to_a_target():
    masks = SegmentationMask([[SQUARE]], SIZE)
    target = masks.crop(torch.tensor([15.0, 5, 25, 25])).resize((8, 8)).get_mask_tensor()
    assert target[:4, :4].all() and target.sum() == 16
    assert masks.crop([12, 7, 12, 7]).resize(4).get_mask_tensor().all()


def test_both_forms_of_rle_are_read(bitmaps):
    compressed = pycocotools.mask.encode(np.asfortranarray(bitmaps[0].numpy(), dtype=np.uint8))
    as_text = {**compressed, "counts": compressed["counts"].decode()}
    counted = {"size": [30, 40], "counts": [35, 10, 1155]}
    found = SegmentationMask([compressed, as_text, counted], SIZE, "mask").get_mask_tensor()
    assert (found[:2] == bitmaps[0]).all()
    assert found[2, 5:15, 1].all() and found[2].sum() == 10


def test_bitmaps_flip_and_crop_as_pixels(bitmaps):
    masks = SegmentationMask(bitmaps, SIZE, "mask")
    assert torch.equal(masks.transpose(0).get_mask_tensor(), bitmaps.flip(2))
    assert torch.equal(masks.transpose(1).get_mask_tensor(), bitmaps.flip(1))
    assert torch.equal(masks.crop([2.5, 3.5, 9.4, 99]).get_mask_tensor(), bitmaps[:, 4:, 2:9])
    assert torch.equal(masks.crop([50, 7, 60, 7]).get_mask_tensor(), bitmaps[:, 7:8, 39:])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool])
def test_resizing_punches_no_holes(dtype):
    masks = SegmentationMask(torch.ones(2, 30, 40, dtype=dtype), SIZE, "mask")
    for size in [(7, 9), (28, 28), (123, 77)]:
        resized = masks.resize(size).get_mask_tensor()
        assert resized.shape == (2, *size[::-1]) and resized.dtype == dtype and resized.all()


def test_tracing_loses_at_most_the_border():
    original = SegmentationMask([[SQUARE]], SIZE).convert("mask")
    traced = original.convert("poly").get_mask_tensor()
    assert traced[6:14, 11:19].all() and (traced <= original.get_mask_tensor()).all()


def test_iterations_do_not_disturb_each_other(bitmaps):
    masks = SegmentationMask(bitmaps, SIZE, "mask")
    assert len([(first, second) for first in masks for second in masks]) == 9
    assert torch.equal(torch.stack([next(masks).get_mask_tensor() for _ in range(3)]), bitmaps)
    assert next(masks, None) is None


def test_malformed_masks_are_refused(bitmaps):
    with pytest.raises(ValueError, match=r"\[N, 40, 30\]"):
        SegmentationMask(bitmaps, (30, 40), "mask")
    with pytest.raises(ValueError, match="odd number"):
        SegmentationMask([[[*SQUARE, 1]]], SIZE)
    with pytest.raises(NotImplementedError, match="'rle'"):
        SegmentationMask([], SIZE, "rle")


def test_a_full_mask_fills_its_box():
    (pasted,) = Masker()([torch.ones(1, 1, 28, 28)], [BoxList([[10.5, 5.5, 29.5, 19.5]], SIZE)])
    assert pasted.shape == (1, 1, 30, 40) and pasted.dtype == torch.bool
    assert pasted[0, 0, 6:19, 11:29].all() and pasted.sum() == pasted[..., 5:20, 10:30].sum()


def test_the_image_edge_only_cuts_a_pasted_mask():
    generator = torch.Generator().manual_seed(0)
    masks = torch.rand(30, 1, 14, 14, generator=generator)
    start = torch.rand(30, 2, generator=generator) * 50
    corners = torch.cat([start, start + torch.rand(30, 2, generator=generator) * 40], dim=1)
    small, large = Masker()([masks] * 2, [BoxList(corners, SIZE), BoxList(corners, (99, 99))])
    assert small.any() and torch.equal(small, large[..., :30, :40])


@pytest.mark.parametrize("box", [[50, 50, 60, 60], [-20, 3, -9, 9], [20, 5, 8, 15], [5, 20, 15, 8]])
def test_outlying_and_inverted_boxes_paste_nothing(box):
    assert paste_window(torch.ones(7, 7), torch.tensor(box), SIZE)[0].numel() == 0


def test_a_negative_threshold_gives_soft_masks():
    (pasted,) = Masker(-1)([torch.full((1, 1, 7, 7), 0.4)], BoxList([[5, 5, 25, 25]], SIZE))
    assert pasted.dtype == torch.uint8 and pasted[0, 0, 15, 15] == 102


def test_pasting_needs_one_mask_a_box():
    assert Masker()([torch.ones(0, 1, 7, 7)], [BoxList([], SIZE)])[0].shape == (0, 1, 30, 40)
    with pytest.raises(ValueError, match="2 masks for 0 boxes"):
        Masker()([torch.ones(2, 1, 7, 7)], [BoxList([], SIZE)])
