"""Calls written for the original's structures, transforms and samplers still bind."""

import importlib
import inspect
import json

import pytest

MODULES = [
    "structures.bounding_box",
    "structures.boxlist_ops",
    "structures.image_list",
    "structures.keypoint",
    "structures.segmentation_mask",
    "data.collate_batch",
    "data.samplers",
    "data.transforms",
    "data.transforms.transforms",
]


def plain_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("name", MODULES)
def test_signatures_are_those_of_the_original(name, shared):
    name = f"maskrcnn_benchmark.{name}"
    recorded = json.loads(shared("reference/api.json").read_bytes())[name]
    members = vars(importlib.import_module(name))
    for function, signature in recorded.get("functions", {}).items():
        assert plain_signature(members[function]) == signature, function
    for constant, value in recorded.get("values", {}).items():
        assert members[constant] == value, constant
    for class_name, description in recorded.get("classes", {}).items():
        cls = members[class_name]
        assert plain_signature(cls) == description["signature"], class_name
        assert set(description["bases"]) <= {base.__name__ for base in cls.__mro__}
        assert all(hasattr(cls, attribute) for attribute in description.get("attributes", []))
        for method, signature in description["methods"].items():
            assert plain_signature(getattr(cls, method)) == signature, (class_name, method)
