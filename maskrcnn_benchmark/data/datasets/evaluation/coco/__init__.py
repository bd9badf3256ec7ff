"""The original's import path for COCO scoring."""
