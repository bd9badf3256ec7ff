"""Hub detectors at the sizes that their authors published, with seeded weights."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers


class Size(NamedTuple):
    network: str
    processor: str
    side: int
    settings: dict[str, Any]
    """Where its config differs from transformers' default."""


_HGNET_B0 = {
    "model_type": "hgnet_v2",
    "stem_channels": [3, 16, 16],
    "hidden_sizes": [64, 256, 512, 1024],
    "stage_in_channels": [16, 64, 256, 512],
    "stage_mid_channels": [16, 32, 64, 128],
    "stage_out_channels": [64, 256, 512, 1024],
    "stage_num_blocks": [1, 1, 2, 1],
    "stage_numb_of_layers": [3, 3, 3, 3],
    "use_learnable_affine_block": True,
}
_D_FINE_NANO = {
    "backbone_config": _HGNET_B0 | {"out_indices": [3, 4]},
    "feat_strides": [16, 32],
    "encoder_in_channels": [512, 1024],
    "encoder_hidden_dim": 128,
    "encoder_ffn_dim": 512,
    "encode_proj_layers": [1],
    "hidden_expansion": 0.34,
    "depth_mult": 0.5,
    "d_model": 128,
    "decoder_in_channels": [128, 128],
    "decoder_ffn_dim": 512,
    "decoder_layers": 3,
    "decoder_n_points": [6, 6],
    "num_feature_levels": 2,
}
_D_FINE_SMALL = {
    "backbone_config": _HGNET_B0 | {"out_indices": [2, 3, 4]},
    "encoder_in_channels": [256, 512, 1024],
    "hidden_expansion": 0.5,
    "depth_mult": 0.34,
    "decoder_layers": 3,
    "decoder_n_points": [3, 6, 3],
}


def _rf_detr(side: int, layers: int) -> Size:
    body = {"model_type": "rf_detr_dinov2", "hidden_size": 384, "num_attention_heads": 6}
    body |= {"patch_size": 16, "num_windows": 2, "image_size": side, "out_indices": [3, 6, 9, 12]}
    settings = {"backbone_config": body, "decoder_layers": layers, "decoder_n_points": 2}
    return Size("RfDetr", "RfDetr", side, settings | {"dropout": 0.0})


SIZES = {
    "d_fine_nano": Size("DFine", "RTDetr", 640, _D_FINE_NANO),
    "d_fine_small": Size("DFine", "RTDetr", 640, _D_FINE_SMALL),
    "rf_detr_nano": _rf_detr(384, 2),
    "rf_detr_medium": _rf_detr(576, 4),
    "rt_detr_v2": Size("RTDetrV2", "RTDetr", 640, {}),
}


def save_seeded(name: str, folder: Path) -> None:
    """Write the model of this size as a folder in transformers' format."""
    size = SIZES[name]
    network = getattr(transformers, f"{size.network}ForObjectDetection")
    torch.manual_seed(0)
    model = network(network.config_class(num_labels=80, **size.settings))
    # transformers starts convolutions so small that frozen norms would pass on only denormals.
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    model.save_pretrained(folder)
    processor = getattr(transformers, f"{size.processor}ImageProcessor")
    processor(size={"height": size.side, "width": size.side}).save_pretrained(folder)
