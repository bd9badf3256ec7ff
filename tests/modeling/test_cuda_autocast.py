"""Every family's forward pass under CUDA's autocast rules, on fake tensors. It needs no GPU.

CUDA casts other operators than the CPU does, and refuses some, such as a cross entropy of
probabilities. Fake tensors also refuse to mix devices.
"""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from captured_steps import ALL_HEADS, REFINED_BY_MUON, load
from small_hub import MODELS, NAMES, SIDE, save_small
from tiny import tiny_config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from maskrcnn_benchmark.engine.steps.build import synthetic_batch
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.roi_heads.used_slots import skipping_unused_slots
from maskrcnn_benchmark.weights.trained import Trained

FAMILIES = {
    "mask": ("e2e_mask_rcnn_R_18_FPN_1x", {}),
    "small recipe": ("finetune/mask_rcnn_R_18_FPN", {}),
    "refined masks": ("e2e_mask_rcnn_R_18_FPN_1x", {"MODEL.ROI_MASK_HEAD.REFINEMENT": 4}),
    "c4": ("e2e_mask_rcnn_R_50_C4_1x", {}),
    "keypoint": ("e2e_keypoint_rcnn_R_50_FPN_1x", {}),
    "cascade": ("e2e_mask_rcnn_R_18_FPN_1x", {"MODEL.CASCADE_ON": True}),
    "detectron2": ("e2e_mask_rcnn_R_18_FPN_1x", {"MODEL.RULES": "detectron2"}),
    "group norm": ("gn_baselines/e2e_mask_rcnn_R_50_FPN_Xconv1fc_1x_gn", {}),
    "deformable": ("dcn/e2e_mask_rcnn_mdconv_R_50_FPN_1x", {}),
    "fbnet": ("e2e_mask_rcnn_fbnet", {"MODEL.FBNET.BN_TYPE": "af"}),
    "proposals": ("rpn_R_50_FPN_1x", {}),
    "retinanet": ("retinanet/retinanet_R-50-FPN_1x", {}),
    "classifier": ("pretrain/cifar10_speedrun", {}),
}


@contextmanager
def on_a_fake_gpu(model, dtype):
    """`torch.autocast` turns itself off where there is no GPU, so its flags are set directly."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():

        def move(tensor):
            return mode.from_tensor(tensor).to("cuda")

        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                tensors.update({k: move(v) for k, v in tensors.items() if v is not None})
        before = torch.get_autocast_dtype("cuda")
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        try:
            yield move
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)


class Transfers(TorchDispatchMode):
    """Lists the copies between host and GPU. A capture refuses them, but a CPU cannot show them."""

    def __init__(self):
        super().__init__()
        self.found = []
        self.operators = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators.add(func)
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            if len({tensor.device.type for tensor in tensors}) > 1:
                self.found.append(func)
        return result


def test_an_upload_is_noticed():
    with on_a_fake_gpu(torch.nn.Identity(), torch.bfloat16), Transfers() as transfers:
        torch.arange(4).to("cuda")
    assert len(transfers.found) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_losses_are_float32_and_computed_on_the_gpu_alone(family, dtype):
    cfg = tiny_config(*FAMILIES[family])
    model = build_detection_model(cfg).train()
    images, targets = synthetic_batch(cfg, 2, (32, 32) if family == "classifier" else (96, 64))
    with on_a_fake_gpu(model, dtype) as move:
        images.pixels = move(images.pixels)
        images.sizes = move(images.sizes)
        targets = move(targets) if family == "classifier" else targets.map(move)
        with Transfers() as transfers:
            losses = model(images, targets)
    assert transfers.found == []
    assert {(loss.device.type, loss.dtype) for loss in losses.values()} == {("cuda", torch.float32)}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mask", "retinanet"])
def test_the_routes_of_training_alone_stay_on_the_gpu_too(family):
    """With gradients, ReLUs keep bits and heads run in parts. Only a real GPU runs backward."""
    cfg = tiny_config(*FAMILIES[family])
    model = build_detection_model(cfg).train()
    images, targets = synthetic_batch(cfg, 2, (96, 64))
    with on_a_fake_gpu(model, torch.bfloat16) as move, torch.enable_grad():
        for parameter in model.parameters():
            parameter.requires_grad_()
        images.pixels = move(images.pixels)
        images.sizes = move(images.sizes)
        targets = targets.map(move)
        with (
            skipping_unused_slots(lambda _, jobs: [job() for job in jobs]),
            Transfers() as transfers,
        ):
            losses = model(images, targets)
    assert transfers.found == [] and torch.ops.maskrcnn.rectify.default in transfers.operators
    assert all(loss.requires_grad and loss.dtype == torch.float32 for loss in losses.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_hub_detectors_boxes_are_float32_on_the_gpu(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # Those checks read values.
    model = Trained(save_small(name, tmp_path)).build().eval()
    has_cudnn = set()
    model.active.register_forward_hook(
        lambda *_: has_cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
    )
    with on_a_fake_gpu(model, torch.bfloat16) as move:
        output = model._run(move(torch.zeros(2, 3, SIDE, SIDE)), None)
    assert has_cudnn == {not name.startswith("detr")}  # Only DETR's images vary in size.
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert output.logits.dtype == torch.bfloat16
    assert output.pred_boxes.is_cuda and output.pred_boxes.dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("name", ["detr", "rt_detr", "rt_detr_v2", "deimv2", "rf_detr_seg"])
def test_a_hub_detectors_losses_are_computed_on_the_gpu_alone(name, tmp_path):
    trained = Trained(save_small(name, tmp_path))
    model = trained.build().train()
    images, targets = synthetic_batch(trained.cfg, 2, (SIDE, SIDE))
    with on_a_fake_gpu(model, torch.bfloat16) as move:
        images.pixels = move(images.pixels)
        images.sizes = move(images.sizes)
        targets = targets.map(move)
        with Transfers() as transfers:
            losses = model(images, targets)
    assert transfers.found == []
    assert {(loss.device.type, loss.dtype) for loss in losses.values()} == {("cuda", torch.float32)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["detr", "d_fine", "deimv2_vit", "lw_detr"])
def test_so_are_those_of_attached_heads_and_partly_labelled_images(name, tmp_path):
    cfg, model = load(save_small(name, tmp_path), ALL_HEADS | REFINED_BY_MUON)
    images, targets = synthetic_batch(cfg, 2, (SIDE, SIDE))
    targets = replace(targets, labelled=torch.eye(2, len(NAMES), dtype=torch.bool))
    with on_a_fake_gpu(model, torch.bfloat16) as move:
        images.pixels = move(images.pixels)
        images.sizes = move(images.sizes)
        targets = targets.map(move)
        with Transfers() as transfers:
            losses = model(images, targets)
    assert transfers.found == [] and {"loss_outline", "loss_obb"} <= set(losses)
    assert {(loss.device.type, loss.dtype) for loss in losses.values()} == {("cuda", torch.float32)}
