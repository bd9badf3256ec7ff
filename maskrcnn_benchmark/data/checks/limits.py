"""The most that a data set may hold. Each limit is far above real use."""

from maskrcnn_benchmark.structures import segmentation_mask

MAX_PIXELS = 150_000_000
"""The pixels of an image that is decoded whole."""
MAX_TIFF_PIXELS = 2_000_000_000
"""The pixels of a TIFF that is read by window. A mask's runs are counted in 32 bits."""
MAX_SIDE = 65_535
MAX_DECODED_BYTES = 2**31
"""The bytes of a TIFF, or of one of its tiles or strips, that are decoded at once."""
MAX_CHANNELS = 1_024
MAX_PAGES = 1_000_000
"""The pages of a stack or an animation."""
MAX_OBJECTS = 50_000
"""The objects in one image."""
MAX_VERTICES = 2_000_000
"""The vertices of all the polygons in one image."""
MAX_PERIMETER = segmentation_mask.MAX_PERIMETER
MAX_RUNS = 20_000_000
"""The counts, or characters where compressed, of all the RLE masks in one image."""
MAX_KEYPOINTS = 1_000
"""The keypoints of one object."""
MAX_COORDINATE = 100_000
"""A box, polygon or keypoint that lies further than this from zero is dropped."""
