"""What a family of models says of itself.

A family is a subclass of `Network` in META_ARCHITECTURES. Its `describe` gives the `Outputs` of a
config without building anything, so data, scoring and recipes never ask which family they serve.
"""

from dataclasses import dataclass
from operator import attrgetter

from maskrcnn_benchmark.config import Config

BOXES, PROPOSALS, CLASSIFICATION = "bbox", "box_proposal", "classification"


@dataclass(frozen=True)
class Outputs:
    class_key: str | None
    """The config key that counts the classes, for a detector with the background among them."""
    task: str = BOXES
    masks: bool = False
    keypoints: int = 0
    """Keypoints of each object."""
    threshold_key: str = "MODEL.ROI_HEADS.SCORE_THRESH"
    """The config key of the score that a detection must exceed."""
    nms_key: str = "MODEL.ROI_HEADS.NMS"
    """The config key of the IoU at which a detection suppresses a weaker one of its class."""
    limit_key: str = "MODEL.ROI_HEADS.DETECTIONS_PER_IMG"
    """The config key of the most detections in one image."""
    guessed_class_keys: tuple[str, ...] = ()
    """For a model that does not describe itself: further keys that may count its classes."""

    @property
    def classifies(self) -> bool:
        return self.task == CLASSIFICATION

    @property
    def tasks(self) -> tuple[str, ...]:
        """What the model is scored on. The last task ranks models."""
        given = {self.task: True, "segm": self.masks, "keypoints": self.keypoints > 0}
        return tuple(task for task, is_given in given.items() if is_given)

    def class_count(self, cfg: Config) -> int | None:
        """The classes that the model has room for, without the background."""
        counts = [attrgetter(key)(cfg) for key in self.class_settings(0)]
        return max(counts) - self._background if counts else None

    def class_settings(self, classes: int) -> dict[str, int]:
        """The settings that give the model this many classes, without the background."""
        keys = (self.class_key, *self.guessed_class_keys) if self.class_key else ()
        return dict.fromkeys(keys, classes + self._background)

    @property
    def _background(self) -> int:
        return 0 if self.classifies else 1
