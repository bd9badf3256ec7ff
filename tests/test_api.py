"""Imports and calls written for the original's public API still work."""

import ast
import importlib
import inspect
import json
import re
import runpy
from inspect import Parameter
from pathlib import Path

import pytest

POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
# These bases are the original's choice of helper class, which no call depends on.
UNPROMISED_BASES = {"CocoDetection", "_LRScheduler"}


def call_faults(function, recorded):
    """How calls that fit the `recorded` signature would fail, or mean something else."""
    spec = ast.parse(f"def f{re.sub(r' -> .*', '', recorded)}: ...").body[0].args
    names = [argument.arg for argument in spec.posonlyargs + spec.args]
    defaults = dict(zip(names[::-1], map(ast.literal_eval, spec.defaults[::-1])))
    unnamed = len(spec.posonlyargs) or int(names[:1] == ["self"])
    signature = inspect.signature(function)
    required = len(names) - len(defaults)
    try:
        for count in (required, len(names)):
            for split in range(unnamed, count + 1):
                signature.bind(*names[:split], **{name: name for name in names[split:count]})
    except TypeError as error:
        yield f"{signature} does not take {recorded}: {error}"
        return
    own = [p for p in signature.parameters.values() if p.kind in POSITIONAL]
    for index, (name, parameter) in enumerate(zip(names, own)):
        if index >= unnamed and parameter.name != name:
            yield f"{parameter.name} is in the place of {name}"
        elif name in defaults and parameter.default != defaults[name]:
            yield f"{name} defaults to {parameter.default!r}, not {defaults[name]!r}"


def class_faults(cls, entry):
    bases = {base.__name__ for base in cls.__mro__} | UNPROMISED_BASES
    yield from (f"is no {base}" for base in entry.get("bases", []) if base not in bases)
    if "signature" in entry and not issubclass(cls, dict):  # dict has no signature to inspect
        yield from call_faults(cls, entry["signature"])
    for name in [*entry["methods"], *entry.get("attributes", []), *entry.get("properties", [])]:
        if not hasattr(cls, name):
            yield f"lacks {name}"
        elif name in entry["methods"]:
            faults = call_faults(getattr(cls, name), entry["methods"][name])
            yield from (f"{name}: {fault}" for fault in faults)
        elif name in entry.get("properties", []) and not isinstance(getattr(cls, name), property):
            yield f"{name} is no property"


def member_faults(member, kind, entry):
    if kind == "functions":
        yield from call_faults(member, entry)
    elif kind == "classes":
        yield from class_faults(member, entry)
    elif kind == "values" and isinstance(entry, dict):
        yield from (f"lacks {name}" for name in entry["registered"] if name not in member)
    elif kind == "values" and member != entry:
        yield f"is {member}, not {entry}"


def module_faults(path, recorded):
    try:
        if path.endswith(".py"):
            members = runpy.run_path(str(Path(__file__).parents[1] / path))
        else:
            module = importlib.import_module(path)
            members = {n: getattr(module, n) for n in dir(module)}
    except (ImportError, FileNotFoundError) as error:
        yield f"{path}: {error}"
        return
    for kind, entries in recorded.items():
        for name in entries:
            if name not in members:
                yield f"{path} lacks {name}"
            elif kind != "objects":
                faults = member_faults(members[name], kind, entries[name])
                yield from (f"{path}.{name}: {fault}" for fault in faults)


@pytest.mark.slow
def test_the_whole_recorded_api_is_there(shared):
    recorded = json.loads(shared("reference/api.json").read_bytes())
    faults = [fault for item in recorded.items() for fault in module_faults(*item)]
    assert not faults, "\n".join(faults)
