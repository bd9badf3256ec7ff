import cv2
import numpy as np
import PIL
import pytest

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils import collect_env
from maskrcnn_benchmark.utils.cv2_util import findContours
from maskrcnn_benchmark.utils.registry import Registry
from maskrcnn_benchmark.utils.spelling import suggest


def test_registering_by_call_and_by_stacked_decorators():
    registry = Registry()
    registry.register("length", len)

    @registry.register("a")
    @registry.register("b")
    def build():
        pass

    assert registry == {"length": len, "a": build, "b": build}
    with pytest.raises(InputError, match="'a' is already registered"):
        registry.register("a", len)


@pytest.mark.parametrize("kind", [KeyError, InputError])
def test_an_unknown_name_gets_the_known_ones(kind):
    with pytest.raises(kind, match="^'c' is not registered. Known names: a, b. If .* IMPORTS.$"):
        Registry(b=1, a=2)["c"]


def test_no_suggestion_is_better_than_a_far_one():
    assert suggest("zebra", ["SOLVER.BASE_LR"]) == ""


def test_contours_come_with_their_hierarchy():
    mask = np.pad(np.ones((3, 3), np.uint8), 1)
    (contour,), hierarchy = findContours(mask, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)
    assert sorted(contour[:, 0].tolist()) == [[1, 1], [1, 3], [3, 1], [3, 3]]
    assert hierarchy.shape == (1, 1, 4)


def test_the_environment_report_adds_pillow_to_torchs(monkeypatch):
    monkeypatch.setattr(collect_env, "get_pretty_env_info", lambda: "torch's report")
    assert collect_env.collect_env_info() == f"torch's report\nPillow ({PIL.__version__})"
