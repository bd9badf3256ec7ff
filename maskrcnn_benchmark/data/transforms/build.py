"""The transforms that a config asks for."""

from yacs.config import CfgNode

from maskrcnn_benchmark.data.loading.views import augmentation
from maskrcnn_benchmark.data.registry import TRANSFORMS
from maskrcnn_benchmark.data.transforms.transforms import (
    ColorJitter,
    Compose,
    Normalize,
    RandomHorizontalFlip,
    RandomVerticalFlip,
    Resize,
    ResizeAndCrop,
    Stretch,
    ToTensor,
)


def build_transforms(cfg: CfgNode, is_train: bool = True) -> Compose:
    """From a PIL image and its target to the network's input. Only training augments."""
    options = cfg.INPUT
    to_input = ToTensor(), Normalize(options.PIXEL_MEAN, options.PIXEL_STD, options.TO_BGR255)
    phase = "TRAIN" if is_train else "TEST"
    resize = Resize(options[f"MIN_SIZE_{phase}"], options[f"MAX_SIZE_{phase}"])
    resize = Stretch(options.FIXED_SIZE) if options.FIXED_SIZE else resize
    if not is_train:
        return Compose([resize, *to_input])
    crops = options.CROP_SIZE or options.SCALE_JITTER != (1, 1)
    return Compose(
        [
            *(TRANSFORMS[name](cfg) for name in options.TRANSFORMS),
            ColorJitter(options.BRIGHTNESS, options.CONTRAST, options.SATURATION, options.HUE),
            ResizeAndCrop(augmentation(cfg, True)) if crops else resize,
            RandomHorizontalFlip(options.HORIZONTAL_FLIP_PROB_TRAIN),
            RandomVerticalFlip(options.VERTICAL_FLIP_PROB_TRAIN),
            *to_input,
        ]
    )
