"""Config-driven training of Mask, Faster and Keypoint R-CNN and RetinaNet."""

__version__ = "1.0.0"
