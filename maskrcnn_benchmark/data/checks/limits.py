"""The most that a data set may hold. Each limit is far above real use."""

from maskrcnn_benchmark.structures import polygons

MAX_PIXELS = 150_000_000
"""In one image, and so in one RLE mask."""
MAX_SIDE = 65_535
MAX_OBJECTS = 50_000
"""In one image."""
MAX_VERTICES = 2_000_000
"""Of all the polygons in one image."""
MAX_PERIMETER = polygons.MAX_PERIMETER
MAX_RUNS = 20_000_000
"""Counts, or characters where compressed, of all the RLE masks in one image."""
MAX_KEYPOINTS = 1_000
"""Of one object."""
MAX_COORDINATE = 100_000
"""Either side of zero. A box, polygon or keypoint beyond it is dropped."""
