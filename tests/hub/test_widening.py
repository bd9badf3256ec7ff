"""Hub detectors take images of more than three channels."""

import numpy as np
import pytest
import torch
from small_hub import MODELS, SIDE

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.structures.image_list import to_image_list


@pytest.mark.parametrize("name", MODELS)
def test_every_band_reaches_the_loaded_weights(small, name):
    settings = ["MODEL.WEIGHT", small(name), "MODEL.DEVICE", "cpu", "OUTPUT_DIR", ""]
    run = start_run(load_config(None, [*settings, "INPUT.CHANNELS", (1, 2, 3, 4, 5)]))
    layers = run.model.named_modules()
    stems = [(key, layer) for key, layer in layers if getattr(layer, "in_channels", 0) == 5]
    assert stems
    for key, layer in stems:
        assert f"{key}.weight" in run.checkpointer.report.loaded
        assert layer.weight.requires_grad and layer.weight.abs().sum((0, 2, 3)).all()
    with torch.no_grad():
        (found,) = run.model.eval()(to_image_list(torch.rand(1, 5, SIDE, SIDE)))
    assert np.isfinite(found.bbox.numpy()).all()
