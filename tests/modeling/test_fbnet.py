import json

import pytest
import torch
from tiny import tiny_config

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.backbone import build_backbone
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.fbnet.table import ARCHITECTURES, read_table

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recorded(shared):
    return json.loads(shared("reference/fbnet_architectures.json").read_bytes())


def config(**options):
    return tiny_config("e2e_mask_rcnn_fbnet", {f"MODEL.FBNET.{k}": v for k, v in options.items()})


def one_block(kind, stride=1, **layout):
    layout = {"first": [16, 1], "stages": [[[4, 32, 1, stride]]], "backbone": [0]} | layout
    return json.dumps({"block_op_type": [[kind]], "block_cfg": layout})


def backbone_of(table):
    cfg = config(DW_CONV_SKIP_BN=False)
    cfg.merge_from_list(["MODEL.FBNET.ARCH_DEF", table])
    return build_backbone(cfg)


def test_tables_are_the_recorded_ones(recorded):
    assert json.loads(json.dumps(ARCHITECTURES)) == recorded["architectures"]


def test_block_types_mean_what_is_recorded(recorded):
    for kind, entry in recorded["block_types"].items():
        if entry["block"] != "inverted_residual":
            with pytest.raises(InputError, match=f"block type '{kind}'"):
                read_table("", one_block(kind))
            continue
        (block,) = read_table("", one_block(kind, stages=[[[5, 32, 1, 1]]])).blocks
        assert entry == {
            "block": "inverted_residual",
            "expansion": "from table" if block.expansion == 5 else block.expansion,
            "kernel": block.kernel,
            "pointwise_groups": block.groups,
            "shuffle": block.groups > 1,
            "squeeze_excite": block.squeeze_excite,
            "double_depthwise": block.double_depthwise,
        }, kind


@pytest.mark.parametrize("stride, side", [(1, 8), (2, 4), (-2, 16)])
@pytest.mark.parametrize("kind", ["ir_k1", "ir_k3", "ir_k3_s4_se", "ir_k7_sep"])
def test_blocks_have_the_recorded_weights_and_their_stride(recorded, kind, stride, side):
    backbone = backbone_of(one_block(kind, stride))
    state = backbone.body.stages.xif0_0.state_dict()
    weights = {key: list(value.shape) for key, value in state.items() if key.endswith("weight")}
    assert weights == recorded["example_weights_16_to_32_channels_expansion_4"][kind]
    for count in (2, 0):
        (output,) = backbone(torch.rand(count, 3, 8, 8))
        output.sum().backward()
        assert output.shape == (count, 32, side, side)


def test_head_options_choose_blocks_strides_and_the_last_layer():
    options = {"DET_HEAD_BLOCKS": [1, 3], "DET_HEAD_STRIDE": 2, "DET_HEAD_LAST_SCALE": -0.5}
    model = build_detection_model(config(RPN_HEAD_BLOCKS=2, RPN_BN_TYPE="gn", **options))
    rpn, box = model.rpn.head[0].head, model.roi_heads.box.feature_extractor
    assert list(dict(rpn.named_children())) == ["xif5_1", "xif5_2"]
    assert isinstance(rpn[0].pw.bn, torch.nn.GroupNorm)
    assert list(dict(box.head.blocks.named_children())) == ["xif4_1", "xif4_3"]
    assert box.head(torch.rand(2, 96, 6, 6)).shape == (2, box.out_channels, 3, 3) == (2, 120, 3, 3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"ARCH": "cham"}, "cham_v2"),
        ({"RPN_HEAD_BLOCKS": 4}, "has 3 blocks"),
        ({"MASK_HEAD_BLOCKS": [9]}, "MASK_HEAD_BLOCKS"),
        ({"SCALE_FACTOR": 0.01}, "SCALE_FACTOR"),
        ({"ARCH_DEF": "default"}, "ARCH_DEF"),
        ({"ARCH_DEF": '{"block_op_type": []}'}, "'block_cfg' is missing"),
        ({"ARCH_DEF": one_block("ir_k3", rpn=[1])}, "rpn names the stages"),
        ({"ARCH_DEF": one_block("ir_k3", stages=[[[1, 8, 2, 1]]])}, "2 blocks and 1 block types"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        build_detection_model(config(**options))
