"""Rotated boxes reach every result: predictions, tables, pictures, tiles, views and ONNX files."""

import csv
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from tiny import tiny_config

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.formats.builder import TableBuilder
from maskrcnn_benchmark.data.loading.build import merged_views
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.media.calibration import Calibration
from maskrcnn_benchmark.evaluation.detections import to_detections
from maskrcnn_benchmark.export.checking import check, check_batch, textured, unmatched
from maskrcnn_benchmark.export.onnx_file import detector_graph
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.export.tracing import outputs_of
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.detector.limits import Limits
from maskrcnn_benchmark.predicting.crowds import RetryWithHigherLimits
from maskrcnn_benchmark.predicting.measurements import measure
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.predicting.predictor import Predictor
from maskrcnn_benchmark.predicting.results import ImageResult, ResultWriter
from maskrcnn_benchmark.predicting.tables import Tables
from maskrcnn_benchmark.predicting.tiles import OneTimeWarnings, Tiler
from maskrcnn_benchmark.predicting.views import MultiViewDetector
from maskrcnn_benchmark.reporting.pictures import truth_and_prediction
from maskrcnn_benchmark.structures.bounding_box import BoxList, ContinuousBoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.fields import cut_score_of, note_suppressed
from maskrcnn_benchmark.structures.image_list import to_image_list
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes

CLASSES = Classes(("ship",), (1,))


def corners_of(boxes):
    return np.float32([cv2.boxPoints((b[:2], b[2:4], b[4])) for b in boxes]).reshape(-1, 4, 2)


def boxlist(corners, size):
    corners = torch.from_numpy(corners)
    found = ContinuousBoxList(torch.cat([corners.amin(1), corners.amax(1)], 1), size)
    found = found.clip_to_image(remove_empty=False)
    found.add_field("scores", torch.full((len(found),), 0.9))
    found.add_field("labels", torch.ones(len(found), dtype=torch.long))
    found.add_field("obb", RotatedBoxes(corners, size))
    return found


@pytest.fixture
def prediction():
    """One box, which the model saw at half the image's size."""
    found = boxlist(corners_of([(25, 20, 30, 10, 30)]), (50, 40))
    return Prediction(np.zeros((80, 100, 3), np.uint8), found, CLASSES, "a.png")


def test_a_prediction_gives_rotated_boxes_in_the_images_pixels(prediction):
    corners = corners_of([(50, 40, 60, 20, 30)])
    np.testing.assert_allclose(prediction.rotated_boxes, [(50, 40, 60, 20, 30)], atol=1e-3)
    np.testing.assert_allclose(prediction.to_coco()[0]["obb"], corners.ravel(), atol=1e-3)
    np.testing.assert_allclose(prediction.polygons[0], corners, atol=1e-3)
    assert prediction.areas == pytest.approx([1200])
    assert next(prediction.windows()).mask.sum() == pytest.approx(1200, rel=0.01)
    assert prediction[:0].rotated_boxes.shape == (0, 5) and prediction[:0].draw()

    picture = np.array(prediction.draw())
    assert all(picture[y, x].any() for x, y in corners[0].round().astype(int))
    left, _, _, bottom = prediction.boxes[0].round().astype(int)
    assert not picture[bottom, left].any()


def test_supervision_gets_the_corners(prediction):
    config = pytest.importorskip("supervision.config")
    corners = prediction.to_supervision().data[config.ORIENTED_BOX_COORDINATES]
    np.testing.assert_allclose(corners, corners_of([(50, 40, 60, 20, 30)]), atol=1e-3)


def test_the_table_of_objects_has_the_rotated_box_and_its_area(prediction, tmp_path):
    result = ImageResult({"id": 1, "file_name": "a.png"}, prediction.to_coco(), 0.0)
    writer = ResultWriter(tmp_path, CLASSES)
    writer.add(result)
    writer.close(True)
    tables = Tables(CLASSES.names)
    tables.add(result, measure(result.detections, prediction.image, Calibration()), False)
    tables.write(tmp_path)
    (row,) = csv.DictReader((tmp_path / "objects.csv").read_text("utf-8-sig").splitlines())
    columns = "obb_x", "obb_y", "obb_width", "obb_height", "obb_angle", "area"
    assert [float(row[name]) for name in columns] == [50, 40, 60, 20, 30, 1200]


def test_the_report_draws_rotated_boxes_in_place_of_upright_ones(tmp_path):
    corners = corners_of([(256, 200, 300, 100, 30)])
    Image.new("RGB", (512, 400)).save(tmp_path / "a.png")
    builder = TableBuilder(tmp_path / "labels.json")
    builder.add_class(1, "ship")
    builder.add_image(1, str(tmp_path / "a.png"), 512, 400)
    builder.add_object(1, 1, mask=[corners.ravel().tolist()])
    table = replace(builder.assemble(), is_rotated=True)
    found = to_detections(boxlist(corners, (512, 400)), (512, 400), masks=False)
    left, bottom = int(corners[0, :, 0].min()), int(corners[0, :, 1].max())
    for picture in truth_and_prediction(table, 0, found, 0.5):
        assert all(picture[y, x].any() for x, y in corners[0].round().astype(int))
        assert not picture[bottom, left + 1].any()


def find_rectangles(pixels):
    """A stand-in that gives the smallest rectangle around what it sees of each bright shape."""
    count, parts = cv2.connectedComponents((np.asarray(pixels) > 250).astype(np.uint8))
    shapes = [np.float32(np.argwhere(parts == n)[:, ::-1] + 0.5) for n in range(1, count)]
    boxes = map(cv2.minAreaRect, shapes)
    corners = [cv2.boxPoints(box) for box in boxes if min(box[1]) > 2]  # It sees nothing from afar.
    return boxlist(np.float32(corners).reshape(-1, 4, 2), parts.shape[::-1])


def moored(size, centre, angle, count, length):
    """An image of ships side by side, whose upright boxes overlap by far more than half."""
    across = 11 * np.array([-np.sin(np.radians(angle)), np.cos(np.radians(angle))])
    boxes = np.array([(*centre + n * across, length, 6, angle) for n in range(count)])
    image = np.zeros((size[1], size[0], 3), np.uint8)
    for corners in corners_of(boxes):
        cv2.fillPoly(image, [((corners - 0.5) * 16).round().astype(np.int32)], (255,) * 3, shift=4)
    return image


def assert_same_boxes(found, wanted, slack):
    first, second = (boxes.get_field("obb").corners for boxes in (found, wanted))
    assert len(first) == len(second)
    gaps = (first[:, None, :, None] - second[None, :, None]).norm(dim=4).amin(3).amax(2)
    assert gaps.amin(0).max() < slack


@pytest.mark.parametrize("length", [20, 70, 200], ids=["whole", "cut by seams", "in pieces"])
@pytest.mark.parametrize("seed", range(6))
def test_neighbours_on_a_diagonal_are_each_found_once_in_tiles(seed, length):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(30, 60) * (-1) ** seed
    image = moored((420, 400), rng.uniform(170, 230, 2), angle, 6, length)
    settings = ["INPUT.MIN_SIZE_TEST", 96, "INPUT.MAX_SIZE_TEST", 128, "TEST.TILE_SCALE", 1]
    settings += ["MODEL.ROTATED_ON", True, "DATALOADER.NUM_WORKERS", 0]

    def predict(batch):
        pairs = zip(batch.pixels, batch.image_sizes)
        return [find_rectangles(pixels[:height, :width, 0]) for pixels, (height, width) in pairs]

    tiling = Tiling.of(load_config(None, settings))
    found = Tiler(tiling, predict, torch.device("cpu"), OneTimeWarnings())(image, "a")
    wanted = find_rectangles(image[..., 0])
    assert len(wanted) == 6
    assert_same_boxes(found, wanted, slack=2)


def test_views_are_mirrored_back_and_merged_by_the_rotated_overlap():
    image = moored((160, 128), np.array([90, 45]), 40, 4, 90)
    settings = ["INPUT.MIN_SIZE_TEST", 128, "MODEL.ROTATED_ON", True, "MODEL.ROI_HEADS.NMS", 0.1]
    settings += ["TEST.BBOX_AUG.ENABLED", True, "TEST.BBOX_AUG.SCALES", (256,)]
    views = merged_views(load_config(None, [*settings, "TEST.BBOX_AUG.SCALE_H_FLIP", True]), None)
    assert views.nms_threshold == 0.3
    looks = []

    def model(batch):
        looks.append(find_rectangles(batch.tensors[0, 0]))
        looks[-1].get_field("scores").add_(len(looks) / 100)  # The mirrored view wins.
        return looks[-1:]

    images = to_image_list([torch.from_numpy(image).permute(2, 0, 1).float()])
    (found,) = MultiViewDetector(model, views)(images)
    assert len(looks) == 3 and len(found) == 4
    assert_same_boxes(found, looks[0], slack=1.5)


def eager_to_suppress(has_views=False):
    """An untrained model that fills its limit with sure boxes, of which rotated NMS keeps few."""
    settings = {
        "MODEL.ROTATED_ON": True,
        "MODEL.HEADS.CHANNELS": 8,
        "DTYPE": "float32",
        "INPUT.MIN_SIZE_TEST": 235,
        "MODEL.BACKBONE.CONV_BODY": "R-18-FPN-RETINANET",
        "MODEL.RETINANET.NUM_CONVS": 1,
        "MODEL.HEADS.ROTATED_NMS": 0.01,
        "MODEL.RETINANET.PRIOR_PROB": 0.9,
        "TEST.DETECTIONS_PER_IMG": 30,
        "TEST.BBOX_AUG.ENABLED": has_views,
    }
    cfg = tiny_config("retinanet/retinanet_R-50-FPN_1x", settings)
    torch.manual_seed(0)
    return cfg, build_detection_model(cfg).eval().requires_grad_(False)


@pytest.mark.parametrize("has_views", [False, True])
def test_a_limit_that_was_filled_before_rotated_nms_is_noticed(has_views):
    cfg, model = eager_to_suppress(has_views)
    predict = MultiViewDetector(model, merged_views(cfg, None)) if has_views else model
    images = to_image_list([torch.randn(3, 64, 96)], 32)
    (found,) = RetryWithHigherLimits(predict, Limits(30))(images)
    assert len(found) < 30 and cut_score_of(found) > 0.5
    (found,) = RetryWithHigherLimits(predict, Limits(300))(images)
    assert not cut_score_of(found)


@pytest.mark.parametrize(
    ("ships", "copies", "score", "grows"),
    [(30, 1, 0.6, True), (30, 2, 0.6, True), (30, 7, 0.6, False), (3, 20, 0.99, False)],
)
def test_limits_grow_for_ships_side_by_side_but_not_for_piles(ships, copies, score, grows):
    boxes = [(20 + 2 * n, 80 - 2 * n, 70, 2.5, 45) for n in range(ships)]
    corners = torch.from_numpy(corners_of(boxes))
    tries = []

    def predict(_):
        found = BoxList(torch.cat([corners.amin(1), corners.amax(1)], 1), (100, 100))
        found.add_field("scores", torch.full((ships,), score))
        found.add_field("obb", RotatedBoxes(corners, found.size))
        note_suppressed(found, torch.full((ships * (copies - 1),), score))
        tries.append(found)
        return [found]

    limits = Limits(30, growing=("detections",))
    RetryWithHigherLimits(predict, limits)(to_image_list([torch.zeros(3, 100, 100)]))
    assert len(tries) == (2 if grows else 1)


@pytest.mark.slow
def test_an_onnx_file_gives_the_same_rotated_boxes():
    pytest.importorskip("onnxruntime")
    cfg, model = eager_to_suppress()
    torch.nn.init.normal_(model.attached.heads["obb"].predictor.codes.weight, std=0.01)
    proto = detector_graph(cfg, model)
    assert all(check(cfg, model, proto)) and check_batch(cfg, proto)

    exported = ExportedModel(proto.SerializeToString())
    exported_cfg = exported.config_for(Request())
    assert exported.tasks == ("bbox", "obb") and Tiling.of(exported_cfg).nms_threshold == 0.01
    found = Predictor(exported_cfg, exported)(textured(235, 300))
    assert 1 < len(found) < 30 and cut_score_of(found) > 0.5
    assert_same_boxes(found, Predictor(cfg, model)(textured(235, 300)), slack=0.1)

    outputs = outputs_of(found, torch.ones(2))
    assert unmatched(outputs, outputs | {"obb": outputs["obb"] + 1}, 1) == 2 * len(found)
