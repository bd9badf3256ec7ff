"""The settings that this package reads from a transformers config, under transformers' names."""

from typing import Protocol


class LossConfig(Protocol):
    """The settings of the losses. Each type of model has only those that its own loss reads."""

    auxiliary_loss: bool
    """Whether earlier decoder layers have losses too."""

    # DETR, LW-DETR and RF-DETR: the weights of matching costs, and those of losses.
    class_cost: float
    bbox_cost: float
    giou_cost: float
    class_loss_coefficient: float
    bbox_loss_coefficient: float
    giou_loss_coefficient: float
    eos_coefficient: float
    """The weight of the class "no object"."""
    focal_alpha: float
    group_detr: int
    """The number of groups of queries, each of which is matched on its own."""

    # RF-DETR's masks.
    mask_class_loss_coefficient: float
    mask_dice_loss_coefficient: float
    mask_point_sample_ratio: int

    # RT-DETR, D-FINE and DEIMv2.
    use_focal_loss: bool
    matcher_alpha: float
    matcher_gamma: float
    matcher_class_cost: float
    matcher_bbox_cost: float
    matcher_giou_cost: float
    focal_loss_alpha: float
    focal_loss_gamma: float
    weight_loss_vfl: float
    weight_loss_bbox: float
    weight_loss_giou: float

    # D-FINE's and DEIMv2's distributions of edges.
    max_num_bins: int
    reg_scale: float
    up: float
    weight_loss_fgl: float
    weight_loss_ddf: float

    # DEIMv2's matchability-aware loss.
    mal_alpha: float | None
    weight_loss_mal: float


class DenoisingConfig(Protocol):
    """The settings of the denoising queries of RT-DETR, D-FINE and DEIMv2."""

    num_labels: int
    num_denoising: int
    """How many copies of objects an image may have, not counting the negative ones."""
    label_noise_ratio: float
    box_noise_scale: float


class WindowedBodyConfig(Protocol):
    """The settings of a vision transformer that attends within windows of patches."""

    patch_size: int
    num_windows: int


class NetworkConfig(Protocol):
    """The settings that decide which input sizes a network takes. A model has one of the two."""

    feat_strides: list[int]
    backbone_config: WindowedBodyConfig
