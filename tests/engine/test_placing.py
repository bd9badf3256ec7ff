"""Which commands with a config file go on with an unfinished run."""

import pytest

from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.config.scaling import rescaled
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.runs import placing
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.runs.resume import CONFIG_FILE, EarlierRun


def plan_with(file, rate, reference_batch, overrides):
    solver = f"BASE_LR: {rate}, IMS_PER_BATCH: 4, REFERENCE_BATCH: {reference_batch}"
    file.write_text(f"SOLVER: {{{solver}}}\n")
    words = [word for pair in overrides.items() for word in pair]
    return Plan(Request(file, words), command={CONFIG_FILE: str(file), **overrides})


@pytest.mark.parametrize("reference_batch", [0, 16])
@pytest.mark.parametrize(
    ("rate", "overrides", "expected"),
    [
        (0.02, {}, "REPEATS"),
        (0.01, {}, "OTHER_RUN"),
        (0.02, {"SOLVER.BASE_LR": "0.01"}, "GOES_ON"),
        (0.02, {"SOLVER.IMS_PER_BATCH": "2"}, "GOES_ON"),
    ],
)
def test_a_file_with_another_rate_is_another_run(
    tmp_path, reference_batch, rate, overrides, expected
):
    first = plan_with(tmp_path / "first.yaml", 0.02, reference_batch, {})
    checkpoint = {"config": flatten(rescaled(first.cfg)), "commands": [first.command]}
    run = EarlierRun(tmp_path, "model_0000001.pth", checkpoint)
    second = plan_with(tmp_path / "second.yaml", rate, reference_batch, overrides)
    assert placing._match(run, second).name == expected
