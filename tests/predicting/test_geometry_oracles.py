"""The truth, fed through each path that a mask or a keypoint takes, comes out without bias.

Parity with another project cannot show a bias that both have. Here, an oracle stands for a model
that has learned its targets perfectly, and its answers are compared with the labels themselves.
"""

import json
import math

import cv2
import numpy as np
import pycocotools.mask
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tiny import tiny_config

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.config.conventions import ORIGINAL_PASTING
from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.data.loading import fast_rendering
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import TestViews, View
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.roi_heads.keypoint_head import find_peaks, target_cells
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import Masker
from maskrcnn_benchmark.predicting.prediction import Prediction
from maskrcnn_benchmark.predicting.tiles import OneTimeWarnings, Tiler
from maskrcnn_benchmark.predicting.views import MultiViewDetector
from maskrcnn_benchmark.solver import make_optimizer
from maskrcnn_benchmark.structures.bounding_box import BoxList, ContinuousBoxList, Pixels
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.image_list import to_image_list
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints
from maskrcnn_benchmark.structures.targets import Targets
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer

DIAMETERS = (8, 20, 60, 200)
ACROSS, POINTS = 6, 8
THINGS = Classes(("thing",), (1,))


class Scene:
    """Ellipses of about one `diameter` on a grid, each with keypoints."""

    def __init__(self, diameter):
        rng = np.random.default_rng(diameter)
        self.diameter, pitch = diameter, math.ceil(1.6 * diameter) + 4
        self.size = ACROSS * pitch + 3, ACROSS * pitch
        places = np.mgrid[:ACROSS, :ACROSS].reshape(2, -1).T
        self.centres = (places + 0.5) * pitch + rng.uniform(-1, 1, places.shape)
        self.radii = diameter / 2 * rng.uniform(0.85, 1.15, places.shape)
        shares = rng.uniform(-0.5, 0.5, (len(places), POINTS, 2))
        self.points = self.centres[:, None] + self.radii[:, None] * shares
        self.numbers = np.zeros(self.size[::-1], np.uint8)
        for number, (centre, radii) in enumerate(zip(self.centres, self.radii), 1):
            (x0, y0), (x1, y1) = (centre - radii).astype(int), (centre + radii).astype(int) + 1
            y, x = np.ogrid[y0:y1, x0:x1]
            dx, dy = (x + 0.5 - centre[0]) / radii[0], (y + 0.5 - centre[1]) / radii[1]
            self.numbers[y0:y1, x0:x1][dx**2 + dy**2 <= 1] = number
        self.image = np.dstack([(self.numbers > 0) * np.uint8(255)] * 3)

    def truth(self, form):
        """The areas [N] and centres [N, 2] that labels of this form state."""
        if form == "polygon":
            return np.pi * self.radii.prod(1), self.centres
        return measured((self.numbers == n, 0, 0) for n in range(1, ACROSS**2 + 1))

    def table(self, form, folder):
        objects = []
        turn = np.linspace(0, 2 * np.pi, 256, endpoint=False)[:, None]
        for row, (centre, radii) in enumerate(zip(self.centres, self.radii)):
            box = [*(centre - radii), *(2 * radii)]
            outline = [(centre + radii * np.hstack([np.cos(turn), np.sin(turn)])).ravel().tolist()]
            if form == "bitmap":
                outline = pycocotools.mask.encode(np.asfortranarray(self.numbers == row + 1))
                box = pycocotools.mask.toBbox(outline).tolist()
                outline["counts"] = outline["counts"].decode()
            points = np.pad(self.points[row], ((0, 0), (0, 1)), constant_values=2).ravel().tolist()
            fields = {"bbox": box, "segmentation": outline, "keypoints": points}
            objects.append({"id": row + 1, "image_id": 1, "category_id": 1} | fields)
        Image.fromarray(self.image).save(folder / "a.png")
        image = {"id": 1, "file_name": "a.png", "width": self.size[0], "height": self.size[1]}
        classes = [{"id": 1, "name": "thing", "keypoints": [f"spot{n}" for n in range(POINTS)]}]
        content = {"images": [image], "annotations": objects, "categories": classes}
        (folder / "a.json").write_text(json.dumps(content))
        return build_dataset(load_config(None), str(folder / "a.json"), False).table


@pytest.fixture(scope="module", params=DIAMETERS)
def scene(request):
    return Scene(request.param)


def measured(windows):
    """The areas and centres of masks, each given with the corner of its window."""
    areas, centres = [], []
    for mask, x0, y0 in windows:
        moments = cv2.moments(np.float32(mask))
        areas.append(moments["m00"])
        centres.append(np.array([moments["m10"], moments["m01"]]) / areas[-1] + (x0, y0) + 0.5)
    return np.array(areas), np.array(centres)


def assert_unbiased(found, truth, diameter):
    """To a tenth of a pixel, or for a large object to a fifth of a cell of its 28x28 mask."""
    nearest = np.linalg.norm(truth[1][:, None] - found[1], axis=2).argmin(1)
    assert sorted(nearest) == list(range(len(found[0])))
    assert abs(found[0][nearest].sum() / truth[0].sum() - 1) < 0.02
    assert np.abs((found[1][nearest] - truth[1]).mean(0)).max() < max(0.1, diameter / 28 / 5)


def detections(boxes, size, masks, points=None):
    found = ContinuousBoxList(boxes, size)
    found.add_field("scores", torch.full((len(boxes),), 0.9))
    found.add_field("labels", torch.ones(len(boxes), dtype=torch.long))
    found.add_field("mask", masks[:, None])
    if points is not None:
        found.add_field("keypoints", predicted_keypoints(points, points[..., 0] * 0, size))
    return found


def learned(table, view):
    """The targets of this view as detections, in boxes that are a little off, as a model's are."""
    objects = view.objects(table, np.arange(ACROSS**2), Pixels.CONTINUOUS)
    targets = Targets.collate([objects], Pixels.CONTINUOUS)
    boxes, slots = targets.boxes[0], torch.arange(ACROSS**2)
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    spare = torch.rand(boxes.shape, generator=torch.Generator().manual_seed(0)) * 0.1
    boxes = boxes + sides * spare * torch.tensor([-1, -1, 1, 1])
    masks = targets.draw_masks(slots * 0, slots, boxes, 28)
    cells = target_cells(targets.keypoints[0], boxes, 56)[..., None, None]
    places = torch.arange(56.0)
    heat = -((places - cells % 56) ** 2) - (places[:, None] - cells // 56) ** 2
    points, _ = find_peaks(heat, boxes)
    return detections(boxes, view.size, masks, points)


@pytest.mark.parametrize("form", ["polygon", "bitmap"])
@pytest.mark.parametrize("scale", [0.7, 1, 2.3])
@pytest.mark.parametrize("mirrored", [False, True], ids=["upright", "mirrored"])
def test_targets_are_pasted_back_onto_their_objects(scene, form, scale, mirrored, tmp_path):
    size = round(scene.size[0] * scale), round(scene.size[1] * scale)
    found = learned(scene.table(form, tmp_path), View(scene.size, size, (mirrored, mirrored)))
    prediction = Prediction(scene.image, found, THINGS)
    (areas, centres), points = measured(prediction.windows()), prediction.keypoints[..., :2]
    if mirrored:
        centres, points = scene.size - centres, scene.size - points
    assert_unbiased((areas, centres), scene.truth(form), scene.diameter)
    np.testing.assert_array_equal(prediction.areas, areas)
    assert np.abs((points - scene.points).mean((0, 1))).max() < max(0.1, scene.diameter / 56 / 10)


def test_the_masker_pastes_as_predictions_do(scene, tmp_path):
    found = learned(scene.table("bitmap", tmp_path), View(scene.size, scene.size))
    pasted = Masker().forward_single_image(found.get_field("mask"), found)[:, 0].numpy()
    wanted = Prediction(scene.image, found, THINGS).masks
    assert (pasted != wanted).sum() <= 1e-4 * wanted.sum()


@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("scale", [0.4, 1.7])
@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True)], ids=str)
def test_pixels_move_as_their_labels_do(scale, flips, is_fast, tmp_path):
    scene = Scene(60)
    table = scene.table("bitmap", tmp_path)
    crop = 5, 3, scene.size[0] - 9, scene.size[1] - 4
    view = View(scene.size, (round(crop[2] * scale), round(crop[3] * scale)), flips, crop=crop)
    pixels = np.zeros((*view.size[::-1], 3), np.uint8)
    if is_fast:
        fast_rendering.render(view, fast_rendering.Reduced(scene.image), pixels)
    else:
        view.render(scene.image, pixels)
    found = learned(table, view)
    prediction = Prediction(pixels, found, THINGS)
    corners = (found.bbox + torch.tensor([-3, -3, 3, 3])).clamp(min=0).long().tolist()
    drawn = ((pixels[y0:y1, x0:x1, 0] / 255, x0, y0) for x0, y0, x1, y1 in corners)
    assert_unbiased(measured(prediction.windows()), measured(drawn), 60 * scale)


def finder(batch):
    """A perfect model of bright shapes. Its masks sample the image at their cells' centres."""
    results = []
    for pixels, (height, width) in zip(batch.pixels, batch.image_sizes):
        bright = pixels[:height, :width, 0].numpy() / np.float32(255)
        _, _, stats, _ = cv2.connectedComponentsWithStats(np.uint8(bright > 0.5))
        # A pixel to spare holds the edge that resizing has blurred.
        start = torch.tensor(stats[1:, :2] - 1).clamp(min=0)
        end = torch.tensor((stats[1:, :2] + stats[1:, 2:4] + 1).clip(max=(width, height)))
        sides = end - start
        steps = (torch.arange(28) + 0.5) / 28
        x, y = (start[:, n, None] + steps * sides[:, n, None] for n in (0, 1))
        grid = torch.stack(torch.broadcast_tensors(x[:, None] / width, y[..., None] / height), 3)
        image = torch.from_numpy(bright).expand(len(grid), 1, height, width)
        masks = F.grid_sample(image, 2 * grid - 1, padding_mode="border", align_corners=False)
        boxes = torch.cat([start, start + sides], 1).float()
        results.append(detections(boxes, (width, height), masks[:, 0]))
    return results


@pytest.mark.parametrize("scale", [0.8, 1.0, 1.5])
def test_tiles_and_their_seams_keep_areas_and_centres(scene, scale):
    side = max(int(2.5 * scene.diameter * scale), 48)
    words = ["INPUT.MIN_SIZE_TEST", side, "INPUT.MAX_SIZE_TEST", side, "TEST.TILE_SCALE", scale]
    tiling = Tiling.of(load_config(None, [*words, "DATALOADER.NUM_WORKERS", 0]))
    found = Tiler(tiling, finder, torch.device("cpu"), OneTimeWarnings())(scene.image, "scene")
    found = measured(Prediction(scene.image, found, THINGS).windows())
    assert_unbiased(found, scene.truth("bitmap"), scene.diameter)


def full_masks(settings=None):
    """A model whose every mask fills its box."""
    cfg = tiny_config("quickstart", {"DTYPE": "float32"} | (settings or {}))
    cfg.merge_from_list(["MODEL.ROI_HEADS.DETECTIONS_PER_IMG", 80])
    torch.manual_seed(0)
    model = build_detection_model(cfg)
    last = model.roi_heads.mask.predictor.mask_fcn_logits
    last.weight.data.zero_()
    last.bias.data.fill_(20)
    return cfg, model


def widening(detector):
    """By how many pixels the masks are wider than the pixels whose centres their boxes hold."""
    image = np.random.default_rng(0).integers(256, size=(150, 210, 3), dtype=np.uint8)
    found = detector.predict(image, 0)
    x1, y1, x2, y2 = found.boxes.T
    is_inside = (x1 > 3) & (x2 < 207) & (y2 - y1 > 3)
    assert is_inside.sum() >= 20
    return np.mean((found.masks.any(1).sum(1) - (x2.round() - x1.round()))[is_inside])


def assert_pasted_as_the_original(detector):
    """Each mask is what the original's `Masker` makes of a full mask in that detection's box."""
    assert widening(detector) > 0.2
    image = np.random.default_rng(0).integers(256, size=(150, 210, 3), dtype=np.uint8)
    found = detector.predict(image, 0)
    full = torch.ones(len(found), 1, 28, 28)
    wanted = Masker().forward_single_image(full, BoxList(found.boxes, (210, 150)))[:, 0].numpy()
    assert (found.masks != wanted).sum() <= 1e-4 * wanted.sum()


@pytest.mark.slow
def test_a_model_and_its_onnx_file_paste_alike_by_either_rule(tmp_path):
    onnx = pytest.importorskip("onnx")
    detector = Detector(*full_masks())
    exported = detector.export(tmp_path / "model.onnx")
    assert widening(detector) == widening(Detector.load(exported)) == 0

    assert_pasted_as_the_original(Detector(*full_masks({ORIGINAL_PASTING: True})))
    model = onnx.load(exported)
    stated = {entry.key: entry.value for entry in model.metadata_props}
    assert stated["original_pasting"] == "false"
    stated = {key: value for key, value in stated.items() if key != "checksum"}
    onnx.helper.set_model_props(model, stated | {"original_pasting": "true"})
    onnx.save(model, tmp_path / "widened.onnx")
    assert_pasted_as_the_original(Detector.load(tmp_path / "widened.onnx"))


@pytest.mark.slow
def test_torchvisions_weights_keep_their_pasting_until_they_are_trained(tmp_path):
    cfg, model = full_masks()
    torch.save(
        {"model": model.state_dict(), "conventions": {ORIGINAL_PASTING: True}}, tmp_path / "a"
    )

    DetectronCheckpointer(cfg, model, make_optimizer(cfg, model)).load(tmp_path / "a")
    assert widening(Detector(cfg, model)) == 0

    DetectronCheckpointer(cfg, model).load(tmp_path / "a")
    exported = Detector(cfg, model).export(tmp_path / "copy.safetensors")
    assert widening(Detector(cfg, model)) > 0.2 and widening(Detector.load(exported)) > 0.2


def test_a_mirrored_view_gives_its_masks_upright():
    def left_half(images):
        """It is surest of the view in which the image's bright half lies on the right."""
        found = detections(torch.tensor([[0.0, 0, 32, 32]]), (32, 32), torch.zeros(1, 28, 28))
        bright = images.tensors[:, 0]
        found.add_field("scores", 0.5 + bright[:, 0, -1] / 4)
        found.add_field("mask", F.interpolate(bright[:, None], (28, 28)))
        found.add_field("mask_logits", bright - 0.5)
        return [found]

    image = (torch.arange(32) < 16).float().expand(3, 32, 32)
    views = TestViews(((32, 32, False), (32, 32, True)), True, 0, 0.5, 10)
    (found,) = MultiViewDetector(left_half, views)(to_image_list([image]))
    assert found.get_field("scores").tolist() == [0.75]
    assert torch.equal(found.get_field("mask_logits")[0] > 0, image[0] > 0)
    assert found.get_field("mask")[0, 0, 0].tolist() == [1] * 14 + [0] * 14
