"""The original's checkpoints and optimizer states fit the models of its configs."""

import gzip
import json
from pathlib import Path

import torch

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.modeling.detector import build_detection_model

CHECKOUT = Path(__file__).parents[2]


def described(tensor):
    kind = "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer"
    return {"shape": list(tensor.shape), "requires_grad": tensor.requires_grad, "kind": kind}


def test_every_config_builds_the_recorded_tensors_in_order(shared):
    recorded = json.loads(gzip.decompress(shared("reference/state_dicts.json.gz").read_bytes()))
    cases = {path: entry["tensors"] for entry in recorded.values() for path in entry["configs"]}
    assert len(cases) == 66
    for path, tensors in cases.items():
        cfg = load_config(str(CHECKOUT / path))
        with torch.device("meta"):
            state = build_detection_model(cfg).state_dict(keep_vars=True)
        assert [(k, described(v)) for k, v in state.items()] == list(tensors.items()), path
