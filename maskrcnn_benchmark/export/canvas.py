"""The one input size of a static file, and how images of other sizes are fitted into it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskrcnn_benchmark.data.loading.views import Augmentation, View


class Canvas(NamedTuple):
    """The width and height of a static file's input."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    def fit(self, image: NDArray[np.uint8], rule: Augmentation) -> NDArray[np.uint8]:
        """Resize an image by `rule`, or if it would then not fit, to the largest size that does."""
        source = image.shape[1], image.shape[0]
        width, height = rule.sizes(source)[0]
        factor = min(1, self.width / width, self.height / height)
        size = max(round(width * factor), 1), max(round(height * factor), 1)
        view = View(source, size, antialias=rule.antialias, as_detectron2=rule.as_detectron2)
        pixels = np.empty((*view.shape, image.shape[2]), np.uint8)
        view.render(image, pixels)
        return pixels
