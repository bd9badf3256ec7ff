"""Small seeded detectors of every supported type, as folders in transformers' format."""

import torch
import transformers as T

SIDE = 96
NAMES = ("circle", "kite", "sofa", "square")

_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
_HGNET = {
    "model_type": "hgnet_v2",
    "stem_channels": [3, 8, 8],
    "hidden_sizes": [16, 16, 24, 32],
    "stage_in_channels": [8, 16, 16, 24],
    "stage_mid_channels": [8, 8, 8, 16],
    "stage_out_channels": [16, 16, 24, 32],
    "stage_num_blocks": [1, 1, 1, 1],
    "stage_numb_of_layers": [1, 1, 1, 1],
    "use_learnable_affine_block": True,
    "out_indices": [2, 3, 4],
}
_DECODER = {"d_model": 32, "decoder_layers": 3, "decoder_ffn_dim": 64, "num_queries": 12}
_HYBRID = _DECODER | {
    "encoder_in_channels": [16, 24, 32],
    "encoder_hidden_dim": 32,
    "encoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_in_channels": [32, 32, 32],
    "decoder_attention_heads": 2,
    "num_denoising": 8,
}
_RT = _HYBRID | {
    "backbone_config": _RESNET
    | {"model_type": "rt_detr_resnet", "layer_type": "basic", "out_indices": [2, 3, 4]}
}
_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": SIDE}
_GROUPED = _DECODER | {
    "decoder_self_attention_heads": 2,
    "decoder_cross_attention_heads": 2,
    "group_detr": 2,
}
_LW_VIT = {"model_type": "lw_detr_vit", "patch_size": 8, "pretrain_image_size": SIDE}
_LW_VIT |= {"num_windows": 4, "window_block_indices": [0], "out_indices": [1, 2]}
_RF_VIT = {"model_type": "rf_detr_dinov2", "patch_size": 8, "num_windows": 2, "out_indices": [1, 2]}
_DINO = {"model_type": "dinov3_vit", "intermediate_size": 64, "num_hidden_layers": 3}
_DINO |= {"out_indices": [1, 2, 3], "apply_layernorm": False, "reshape_hidden_states": True}
_RF = _GROUPED | {"backbone_config": _VIT | _RF_VIT, "intermediate_size": 64}
_DETR = _DECODER | {
    "backbone_config": _RESNET
    | {"model_type": "resnet", "layer_type": "basic", "out_indices": [3]},
    "encoder_layers": 1,
    "encoder_ffn_dim": 64,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "auxiliary_loss": True,
}
_TIMM = {"model_type": "timm_backbone", "backbone": "test_resnet", "out_indices": [3]}

MODELS = {
    "detr": ("DetrForObjectDetection", "Detr", _DETR),
    "detr_timm": (
        "DetrForObjectDetection",
        "Detr",
        _DETR | {"backbone_config": _TIMM | {"backbone": "resnet18"}, "auxiliary_loss": False},
    ),
    "rt_detr": ("RTDetrForObjectDetection", "RTDetr", _RT),
    "rt_detr_v2": ("RTDetrV2ForObjectDetection", "RTDetr", _RT),
    "d_fine": ("DFineForObjectDetection", "RTDetr", _HYBRID | {"backbone_config": _HGNET}),
    "deimv2": ("Deimv2ForObjectDetection", "RTDetr", _HYBRID | {"backbone_config": _HGNET}),
    "deimv2_vit": (
        "Deimv2ForObjectDetection",
        "RTDetr",
        _HYBRID | {"backbone_config": _VIT | _DINO, "encoder_in_channels": [32, 32, 32]},
    ),
    "lw_detr": (
        "LwDetrForObjectDetection",
        "DeformableDetr",
        _GROUPED | {"backbone_config": _VIT | _LW_VIT, "projector_scale_factors": [1.0]},
    ),
    "rf_detr": ("RfDetrForObjectDetection", "RfDetr", _RF),
    "rf_detr_seg": ("RfDetrForInstanceSegmentation", "RfDetr", _RF),
}


def save_small(name, folder, seed=0, shaken=True, names=NAMES, **changes):
    """`shaken` weights are far from their start, where many are zero and many scores tie."""
    network, processor, settings = MODELS[name]
    network = getattr(T, network)
    torch.manual_seed(seed)
    config = network.config_class(**settings | changes, id2label=dict(enumerate(names)))
    model = network(config)
    with torch.no_grad():
        for key, module in model.named_modules():
            # transformers' starting values suit layers that are ten times as wide.
            if isinstance(module, torch.nn.Linear) and module.weight.any():
                torch.nn.init.kaiming_normal_(module.weight, a=2)
            if key.endswith(("query_position_embeddings", "query_feat")):
                module.weight.normal_()
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.fill_(1)
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight, a=1)
        for key, tensor in model.state_dict().items() if shaken else ():
            if tensor.is_floating_point() and not key.endswith((".up", "_scale")):
                tensor += 0.05 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    size = {"height": SIDE, "width": SIDE}
    size = {"shortest_edge": SIDE, "longest_edge": 160} if processor == "Detr" else size
    getattr(T, f"{processor}ImageProcessor")(size=size).save_pretrained(folder)
    return folder


def open_small(name, folder):
    """transformers' own model and processor."""
    model = getattr(T, MODELS[name][0]).from_pretrained(folder, use_kernels=False)
    return model, T.AutoImageProcessor.from_pretrained(folder)
