"""Config-driven training of Mask, Faster and Keypoint R-CNN and RetinaNet."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maskrcnn_benchmark.engine.detector import Detector
    from maskrcnn_benchmark.predicting.prediction import Prediction
    from maskrcnn_benchmark.runs.train import fit

__version__ = "1.2.0"
__all__ = ["Detector", "Prediction", "fit"]

# These bring torch with them, so they are imported on first use.
_HOMES = {
    "Detector": "engine.detector",
    "Prediction": "predicting.prediction",
    "fit": "runs.train",
}


def __getattr__(name: str) -> object:
    """Import `Detector`, `Prediction` or `fit` when it is first asked for."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
