"""The original's checkpoints and optimizer states fit the models of its configs."""

import gzip
import json
from pathlib import Path

import pytest
import torch

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.modeling.detector import build_detection_model

CHECKOUT = Path(__file__).parents[2]


def described(state):
    first_keys = {}
    for key, tensor in state.items():
        kind = "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer"
        entry = {"shape": list(tensor.shape), "requires_grad": tensor.requires_grad, "kind": kind}
        first = first_keys.setdefault(id(tensor), key)
        yield key, entry if first == key else entry | {"same_tensor_as": first}


@pytest.mark.slow
def test_every_config_builds_the_recorded_tensors_in_order(shared):
    recorded = json.loads(gzip.decompress(shared("reference/state_dicts.json.gz").read_bytes()))
    cases = {path: entry["tensors"] for entry in recorded.values() for path in entry["configs"]}
    assert len(cases) == 66
    for path, tensors in cases.items():
        cfg = load_config(str(CHECKOUT / path))
        with torch.device("meta"):
            state = build_detection_model(cfg).state_dict(keep_vars=True)
        assert list(described(state)) == list(tensors.items()), path
