"""The learning rates that the authors of each type of Hub detector give to each of its sizes.

The larger a body is, the more slowly they train it. A size is told by the model's config, since
weights may have any name. Each function gives the settings for one type.
"""

from collections.abc import Callable

from maskrcnn_benchmark.modeling.hub.kinds import Description

Rates = dict[str, object]

_BODY_FACTOR = "SOLVER.BACKBONE_LR_FACTOR"
_HGNET_FACTORS = ((64, 0.01), (48, 0.05), (32, 0.1), (0, 0.5))
"""The least width of HGNetv2's stem in B5, B4, B2 and smaller bodies, each with its factor."""


def _hgnet(description: Description) -> Rates:
    """D-FINE's rates, from `configs/dfine/custom` of github.com/Peterande/D-FINE."""
    body = description["backbone_config"]
    if "stem_channels" not in body:
        return {}
    width = body["stem_channels"][-1]
    return {_BODY_FACTOR: next(factor for least, factor in _HGNET_FACTORS if width >= least)}


def _deimv2(description: Description) -> Rates:
    """DEIMv2's rates, from `configs/deimv2` of github.com/Intellindust-AI-Lab/DEIMv2."""
    body = description["backbone_config"]
    if "hidden_size" not in body:
        return _hgnet(description)
    if body["hidden_size"] < 384:
        return {_BODY_FACTOR: 0.05}
    is_extra_large = body.get("use_gated_mlp", False)
    return {_BODY_FACTOR: 0.02 if is_extra_large else 0.025}


def _rt_detr(description: Description) -> Rates:
    """RT-DETR's rates, from the configs of github.com/lyuwenyu/RT-DETR."""
    blocks = sum(description["backbone_config"].get("depths", ()))
    is_resnet_101 = blocks > 16
    return {_BODY_FACTOR: 0.01 if is_resnet_101 else 0.1}


def _rt_detr_v2(description: Description) -> Rates:
    """RT-DETRv2's rates, which are higher than the first version's for ResNet-18 and ResNet-34."""
    body = description["backbone_config"]
    if body.get("model_type") != "rt_detr_resnet" or body["layer_type"] != "basic":
        return _rt_detr(description)
    is_resnet_18 = sum(body["depths"]) <= 8
    return {_BODY_FACTOR: 1.0 if is_resnet_18 else 0.5}


def _decayed(layer_decay: float, component_decay: float, further_blocks: int = 0) -> Rates:
    """The rates of a ViT under a decoder, which decay from the heads to the first block.

    The body's rate decays as if `further_blocks` lay above its last one.
    """
    body_factor = 1.5 * component_decay**2 * layer_decay**further_blocks
    return {
        _BODY_FACTOR: round(body_factor, 6),
        "SOLVER.LAYER_DECAY": layer_decay,
        "SOLVER.LR_FACTORS": (f"decoder={component_decay}",),
    }


def _lw_detr(description: Description) -> Rates:
    """LW-DETR's rates, from the `scripts` of github.com/Atten4Vis/LW-DETR."""
    width = description["backbone_config"]["hidden_size"]
    component_decay = 0.5 if description["d_model"] >= 384 else 0.7
    if width >= 768:
        return _decayed(0.75, component_decay)
    return _decayed(0.7 if width >= 384 else 0.8, component_decay)


def _rf_detr(description: Description) -> Rates:
    """RF-DETR's rates. Its authors count the body's blocks as one more than its last stage read."""
    body = description["backbone_config"]
    return _decayed(0.8, 0.7, body["out_indices"][-1] + 1 - body["num_hidden_layers"])


_BY_TYPE: dict[str, Callable[[Description], Rates]] = {
    "d_fine": _hgnet,
    "deimv2": _deimv2,
    "lw_detr": _lw_detr,
    "rf_detr": _rf_detr,
    "rt_detr": _rt_detr,
    "rt_detr_v2": _rt_detr_v2,
}


def authors_rates(description: Description) -> Rates:
    """The solver's settings for a model of this type and size. Empty if all sizes train alike."""
    rates = _BY_TYPE.get(description["model_type"])
    return rates(description) if rates else {}
