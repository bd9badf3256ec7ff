"""The original's `COCODemo`. Images are OpenCV's: BGR arrays [H, W, 3]."""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.modeling.roi_heads.mask_head.inference import Masker
from maskrcnn_benchmark.predicting.predictor import Predictor
from maskrcnn_benchmark.reporting.drawing import Picture, class_colour, draw_detections
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.weights.trained import Trained

_COCO = MaskRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"][1:]


class _Default(int):
    """A default size, which can be told from the same number given by the caller."""


class COCODemo:
    """Runs a trained model on OpenCV's images, and draws what it finds.

    Without `min_image_size`, images get the config's test size.
    """

    CATEGORIES = ["__background", *(name for name in _COCO if name != "N/A")]

    def __init__(
        self,
        cfg: Config,
        confidence_threshold: float = 0.7,
        show_mask_heatmaps: bool = False,
        masks_per_dim: int = 2,
        min_image_size: int = _Default(224),
        weight_loading: str | None = None,
    ) -> None:
        overrides: list[object] = ["MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS", False]
        if not isinstance(min_image_size, _Default):
            overrides += ["INPUT.MIN_SIZE_TEST", min_image_size]
        trained = Trained(weight_loading, cfg, overrides)
        self.cfg = trained.cfg
        self.model = trained.build()
        self._predictor = Predictor(self.cfg, self.model)
        self.device = self._predictor.device
        self.transforms = self.build_transform()
        if getattr(self.model, "class_names", None) and self.CATEGORIES is COCODemo.CATEGORIES:
            self.CATEGORIES = ["__background", *self.model.class_names]
        self.masker = Masker(-1 if show_mask_heatmaps else 0.5)
        self.confidence_threshold = confidence_threshold
        self.min_image_size = min_image_size
        self.show_mask_heatmaps = show_mask_heatmaps
        self.masks_per_dim = masks_per_dim

    def build_transform(self) -> Callable[[Picture], torch.Tensor]:
        """Return the function that turns an image into the network's input [3, H, W]."""

        def transform(image: Picture) -> torch.Tensor:
            batch = self._predictor.prepare(image[..., ::-1])
            height, width = batch.image_sizes[0]
            return batch.tensors[0, :, :height, :width].cpu()

        return transform

    def run_on_opencv_image(self, image: Picture) -> Picture:
        """Detect, and return a copy of the image with the detections drawn, or their heat maps."""
        found = self.select_top_predictions(self.compute_prediction(image))
        if self.show_mask_heatmaps:
            return self.create_mask_montage(image, found)
        result = self.overlay_boxes(image.copy(), found)
        result = self.overlay_mask(result, found)
        result = self.overlay_keypoints(result, found)
        return self.overlay_class_names(result, found)

    def compute_prediction(self, original_image: Picture) -> BoxList:
        """Return all detections in the image's own pixels, with masks pasted into the image."""
        found = self._predictor(original_image[..., ::-1])
        if found.has_field("mask"):
            pasted = self.masker.forward_single_image(found.get_field("mask"), found)
            found.add_field("mask", pasted)
        return found

    def select_top_predictions(self, predictions: BoxList) -> BoxList:
        """Return the detections that score above the confidence threshold, best first."""
        scores, order = predictions.get_field("scores").sort(descending=True, stable=True)
        return predictions[order[scores > self.confidence_threshold]]

    def compute_colors_for_labels(self, labels: torch.Tensor) -> Picture:
        """Return the BGR colour [N, 3] in which each label is drawn."""
        return np.array([class_colour(n)[::-1] for n in labels.tolist()], np.uint8).reshape(-1, 3)

    def overlay_boxes(self, image: Picture, predictions: BoxList) -> Picture:
        return self._overlay(image, predictions, "boxes")

    def overlay_mask(self, image: Picture, predictions: BoxList) -> Picture:
        return self._overlay(image, predictions, "masks")

    def overlay_keypoints(self, image: Picture, predictions: BoxList) -> Picture:
        return self._overlay(image, predictions, "keypoints")

    def overlay_class_names(self, image: Picture, predictions: BoxList) -> Picture:
        return self._overlay(image, predictions, "captions")

    def create_mask_montage(self, image: Picture, predictions: BoxList) -> Picture:
        """Return the first masks as heat maps, in a square grid of about the image's size."""
        side = self.masks_per_dim
        height, width = (max(length // side, 1) for length in image.shape[:2])
        tiles = np.zeros((side * side, height, width), np.uint8)
        for tile, (mask,) in zip(tiles, predictions.get_field("mask")):
            levels = mask.numpy() * np.uint8(255 if mask.dtype == torch.bool else 1)
            tile[:] = cv2.resize(levels, (width, height), interpolation=cv2.INTER_AREA)
        grid = tiles.reshape(side, side, height, width).swapaxes(1, 2).reshape(side * height, -1)
        return cv2.applyColorMap(grid, cv2.COLORMAP_JET)

    def _overlay(self, image: Picture, predictions: BoxList, part: str) -> Picture:
        """Draw one part of the detections, such as "boxes", into the image, and return it."""
        drawn = draw_detections(image[..., ::-1], predictions, self.CATEGORIES[1:], 0, [part])
        image[:] = drawn[..., ::-1]
        return image
