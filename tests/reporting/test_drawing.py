import cv2
import numpy as np
import pytest
import torch

from maskrcnn_benchmark.data.rle import Window
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import Masker
from maskrcnn_benchmark.reporting.drawing import draw_detections
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.keypoint import Keypoints
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask

SIZE = (120, 90)


def drawn(corners=((20, 30, 79, 69),), size=SIZE, names=("cat", "dog"), **fields):
    boxes, image = BoxList(corners, size), np.zeros((*size[::-1], 3), np.uint8)
    boxes.extra_fields.update(fields)
    picture = draw_detections(image, boxes, names)
    assert picture.shape == image.shape and not image.any()
    return picture


def test_a_bare_box_is_an_outline():
    expected = np.zeros(SIZE[::-1], bool)
    expected[30:70, 20:80] = True
    expected[31:69, 21:79] = False
    assert np.array_equal(drawn().any(2), expected)


def test_nothing_is_drawn_below_the_threshold():
    assert drawn(scores=torch.tensor([0.5])).any()
    assert not drawn(scores=torch.tensor([0.49]), mask=torch.ones(1, 1, 7, 7)).any()
    assert not drawn(corners=[], labels=torch.zeros(0)).any()


def test_every_form_of_mask_gives_the_same_picture():
    soft = torch.full((1, 1, 14, 14), 0.9)
    soft[..., 7:] = 0
    boxes = BoxList([[20, 30, 79, 69]], SIZE)
    picture = drawn(mask=soft)
    assert picture[50, 35].any() and not picture[50, 65].any()
    (pasted,), (as_bytes,) = Masker()([soft], boxes), Masker(-1)([soft], boxes)
    assert np.array_equal(drawn(mask=pasted), picture)
    assert np.array_equal(drawn(mask=as_bytes), picture)
    assert np.array_equal(drawn(masks=SegmentationMask(pasted[:, 0], SIZE, "mask")), picture)


def test_a_label_chooses_the_colour_and_the_name():
    cat, dog, unknown = (drawn(labels=torch.tensor([label])) for label in (1, 2, 9))
    assert len({tuple(picture[69, 50]) for picture in (cat, dog, unknown)}) == 3
    assert not np.array_equal(cat, drawn(labels=torch.tensor([1]), names=["cow", "dog"]))
    assert np.array_equal(cat, drawn(labels=torch.tensor([1]), names=["cat", "cow"]))


def test_only_labelled_keypoints_are_drawn():
    picture = drawn(keypoints=Keypoints([[35, 50, 2, 65, 50, 0]], SIZE))
    assert picture[50, 35].any() and not picture[50, 65].any()


@pytest.mark.parametrize("size", [(3, 2), SIZE])
def test_boxes_and_tags_may_pass_the_edge(size):
    corners = [[-30, -30, 10, 10], [100, 80, 200, 200], [500, 500, 600, 600]]
    fields = {"labels": torch.ones(3).long(), "mask": torch.ones(3, 1, 7, 7)}
    assert drawn(corners, size, names=["très long " * 9], **fields).any()


def test_detections_of_another_size_are_refused():
    with pytest.raises(ValueError, match=r"resize\(\(9, 5\)\)"):
        draw_detections(np.zeros((5, 9, 3), np.uint8), BoxList([], SIZE), [])


def grid_of_cells(count, parts=None, names=("cell",)):
    """Square masks of 10 pixels that touch, in rows of ten."""
    starts = [(10 * (n % 10), 20 + 10 * (n // 10)) for n in range(count)]
    cells = BoxList([(x, y, x + 9, y + 9) for x, y in starts], SIZE)
    cells.add_field("labels", torch.ones(count).long())
    image = np.zeros((*SIZE[::-1], 3), np.uint8)
    windows = [Window(np.ones((10, 10), bool), x, y) for x, y in starts]
    return draw_detections(image, cells, names, parts=parts, window_of=windows.__getitem__)


def test_a_crowded_picture_drops_captions_unless_they_are_asked_for():
    assert np.array_equal(grid_of_cells(60), grid_of_cells(60, ["outlines", "fills"]))
    assert grid_of_cells(3)[:18].any() and grid_of_cells(60, ["captions"])[:18].any()
    assert not grid_of_cells(60, ["outlines"])[25, 5].any()


@pytest.mark.parametrize("names", [["cell"], ["cell", "dust"]])
def test_touching_objects_differ_in_colour_and_a_hue_tells_the_class(names):
    colours = grid_of_cells(60, ["fills"], names)[25:80:10, 5:100:10]
    for axis in (0, 1):
        assert np.abs(np.diff(colours.astype(int), axis=axis)).max(2).min() > 15
    hues = cv2.cvtColor(np.ascontiguousarray(colours), cv2.COLOR_RGB2HSV)[..., 0]
    assert (np.ptp(hues) <= 2) == (len(names) > 1)
