"""The original's import path of OpenCV's contour finder, which returns `(contours, hierarchy)`."""

from cv2 import findContours

__all__ = ["findContours"]
