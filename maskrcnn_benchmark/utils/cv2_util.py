"""The original's wrapper around OpenCV's contour finder."""

from typing import Any

import cv2


def findContours(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """The `(contours, hierarchy)` of `cv2.findContours`."""
    return cv2.findContours(*args, **kwargs)
