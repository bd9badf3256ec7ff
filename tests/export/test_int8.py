"""Quantising on graphs that are written by hand, and the images that it is calibrated on."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx.numpy_helper import from_array
from PIL import Image
from tiny import tiny_config

from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.engine.int8 import calibration_images
from maskrcnn_benchmark.export.batching import batched
from maskrcnn_benchmark.export.checking import textured
from maskrcnn_benchmark.export.quantising import Moments, Quantiser
from maskrcnn_benchmark.export.runtime import Session

_THREE_LAYERS = """
<ir_version: 8, opset_import: ["": 18]>
three (%s[height, width, 3] image) => (float[?] scores) <int64[1] zero = {0}, int64[1] all = {-1}>
{
    planes = Transpose <perm = [2, 0, 1]> (image)
    stacked = Unsqueeze (planes, zero)
    pixels = Cast <to = 1> (stacked)
    first = Conv <pads = [1, 1, 1, 1]> (pixels, w1, b1)
    active = Relu (first)
    second = Conv <group = 2, dilations = [2, 2]> (active, w2)
    third = Conv (second, w3)
    scores = Reshape (third, all)
}
"""


def three_layers(change=lambda arrays: None, limits=()):
    rng = np.random.default_rng(0)
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 4, 3, 3), "w3": (1, 8, 1, 1)}
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    arrays["w1"] /= 255
    change(arrays)
    proto = onnx.parser.parse_model(_THREE_LAYERS % ("float" if limits else "uint8"))
    proto.graph.initializer.extend(from_array(values, name) for name, values in arrays.items())
    proto.metadata_props.add(key="intensity_range", value=json.dumps(limits))
    return proto


def error_of(proto, form=lambda proto: proto):
    """That of the int8 model, as a share of the spread of the output."""
    quantised = Quantiser(proto, [textured(40, 40 + n) for n in range(8)])(0)
    assert sum(v.data_type == v.INT8 and len(v.dims) == 4 for v in quantised.graph.initializer) == 2
    wanted, found = (
        Session(model.SerializeToString())(textured(40, 50))["scores"]
        for model in (proto, form(quantised))
    )
    return (found - wanted).square().mean().sqrt() / wanted.std()


def test_the_error_is_near_that_of_rounding_the_last_activation():
    """Its 255 steps span 70, and reach an output of spread 9 through weights of norm 3."""
    assert error_of(three_layers()) < 2 * (70 / 255 / 12**0.5 * 3 / 9)


@pytest.mark.parametrize("size", [0, 1e-45, 1e-30, 1e-12, 1e-8])
def test_dead_channels_keep_their_bias(size):
    def kill(arrays):
        arrays["w1"][:2] *= size
        arrays["b1"][:2] = 3, -3

    assert error_of(three_layers(kill)) < 1.5 * error_of(three_layers())


def test_the_weights_on_a_dead_channel_do_not_set_the_scale():
    def kill(arrays):
        arrays["w1"][0], arrays["b1"][0] = 0, -1
        arrays["w2"][:4, 0] *= 300

    assert error_of(three_layers(kill)) < 1.5 * error_of(three_layers())


def test_deep_images_pass_through_an_int8_batch():
    assert error_of(three_layers(limits=(100, 400)), batched) < 1.5 * error_of(three_layers())


def test_rounding_makes_up_for_its_errors_on_correlated_inputs():
    torch.manual_seed(0)
    inputs = torch.randn(1, 2000, 20) @ torch.randn(20, 600) + torch.randn(1, 2000, 600) / 10 + 5
    weights, moments = torch.randn(1, 8, 600), Moments()
    for part in inputs.split(500, 1):
        moments.add(part)
    steps = weights.abs().amax(2) / 64
    rounded, shift = moments.rounded(weights, steps)
    whole = rounded / steps[..., None]
    torch.testing.assert_close(whole, whole.round().clamp(-64, 64))
    errors = inputs @ (rounded - weights).mT + shift[:, None]
    nearest = inputs @ ((weights / steps[..., None]).round() * steps[..., None] - weights).mT
    assert errors.mean(1).abs().max() < 1e-4 and errors.std() < nearest.std(1).mean() / 3


def test_a_model_of_tiles_is_calibrated_on_windows_that_often_show_objects(tmp_path):
    image = np.zeros((900, 1200, 3), np.uint8)
    image[500:520, 700:720] = 255
    Image.fromarray(image).save(tmp_path / "a.png")
    shape = {"label": "a", "points": [[700, 500], [720, 520]], "shape_type": "rectangle"}
    (tmp_path / "a.json").write_text(json.dumps({"shapes": [shape]}))
    sizes = {"INPUT.MIN_SIZE_TEST": 48, "INPUT.MAX_SIZE_TEST": 64, "INPUT.TILE_SCALE": 0.5}
    cfg = tiny_config(settings=sizes)
    windows = list(calibration_images(cfg, [build_dataset(cfg, str(tmp_path), True)]))
    assert {window.shape for window in windows} == {(96, 128, 3)}
    assert 8 <= sum(window.sum() == image.sum() for window in windows) < len(windows) == 32
