"""Which of a model's limits may grow in a crowded image, and the keys that hold each in place."""

from collections.abc import Iterable

GROWING = "TEST.GROWING_LIMITS"
CANDIDATES = "candidates"
"""The limit on proposals, or on a one-stage detector's candidates."""
DETECTIONS = "detections"
"""The limit on the detections that a model gives."""
SCORING = "scoring"
"""The limit on the detections that are scored."""

COCO_LIMIT = 100

_KEYS = {
    CANDIDATES: (
        "MODEL.RPN.PRE_NMS_TOP_N_TEST",
        "MODEL.RPN.POST_NMS_TOP_N_TEST",
        "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST",
        "MODEL.RETINANET.PRE_NMS_TOP_N",
    ),
    DETECTIONS: ("MODEL.ROI_HEADS.DETECTIONS_PER_IMG", "TEST.DETECTIONS_PER_IMG"),
    SCORING: ("TEST.MAX_DETECTIONS",),
}


def limits_set_by(keys: Iterable[str]) -> set[str]:
    """The limits that one of these config keys sets."""
    given = set(keys)
    return {limit for limit, limit_keys in _KEYS.items() if given.intersection(limit_keys)}
