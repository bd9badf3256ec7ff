"""What is known of a model besides its weights and its config, and its one stored form."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.utils.wrappers import unwrap

STORED_TYPES = {
    "class_names": list,
    "class_ids": list,
    "class_keypoints": list,
    "data_record": dict,
    "trained_scale": dict,
    "thresholds": list,
}
"""The keys of the stored form, each with the JSON type of its value."""
_ATTRIBUTE = "model_info"


@dataclass(frozen=True)
class ModelInfo:
    """What training, or a weights file, says about a model. What is not known is empty.

    Checkpoints, safetensors files, Hub folders and ONNX metadata all hold `to_dict`'s entries.
    """

    classes: Classes = Classes((), ())
    """What the labels mean."""
    data_record: Mapping[str, object] = field(default_factory=dict)
    """The images that the model was trained on, as `DataRecord.plain` gives them."""
    trained_scale: Mapping[str, Any] = field(default_factory=dict)
    """The sizes of the training images and their objects, as `TrainedScale.plain` gives them."""
    thresholds: tuple[float, ...] = ()
    """The suggested score threshold of each class. Further training outdates them."""

    def to_dict(self) -> dict[str, object]:
        """The stored form: every key of STORED_TYPES, with plain lists and dictionaries."""
        return {
            "class_names": list(self.classes.names),
            "class_ids": list(self.classes.ids),
            "class_keypoints": [list(names) for names in self.classes.keypoints],
            "data_record": dict(self.data_record),
            "trained_scale": dict(self.trained_scale),
            "thresholds": list(self.thresholds),
        }

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "ModelInfo":
        """Read the stored form from a dictionary that may lack entries, or have others too."""
        classes = Classes(
            names=tuple(stored.get("class_names", ())),
            ids=tuple(stored.get("class_ids", ())),
            keypoints=tuple(map(tuple, stored.get("class_keypoints", ()))),
        )
        thresholds = stored.get("thresholds")
        return ModelInfo(
            classes=classes,
            data_record=stored.get("data_record") or {},
            trained_scale=stored.get("trained_scale") or {},
            thresholds=tuple(thresholds) if isinstance(thresholds, list) else (),
        )


def info_of(model: object) -> ModelInfo:
    """What is known of any module, wrapped or not, or of an exported model.

    A user's module may state its classes itself, in the attributes `class_names` and `class_ids`.
    """
    bare = _bare(model)
    info: ModelInfo = getattr(bare, _ATTRIBUTE, None) or ModelInfo()
    if info.classes.names:
        return info
    names = tuple(getattr(bare, "class_names", ()))
    ids = tuple(getattr(bare, "class_ids", ()))
    return replace(info, classes=Classes(names, ids)) if names else info


def set_info(model: object, info: ModelInfo | None = None, **changes: Any) -> None:
    """Give a model this `info`, or else keep its own, and then change the named fields of it."""
    setattr(_bare(model), _ATTRIBUTE, replace(info or info_of(model), **changes))


def _bare(model: object) -> object:
    """The model without wrappers such as DistributedDataParallel."""
    return unwrap(model) if isinstance(model, nn.Module) else model
