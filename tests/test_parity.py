"""The numbers recorded from the original, reproduced by the code that trains."""

import importlib.util
import json

import pytest
import torch

pytestmark = pytest.mark.slow

CASES = [
    "box_list",
    "class_agnostic_fpn",
    "dconv_faster_r50_fpn",
    "faster_r50_c4",
    "faster_x101_fpn",
    "fbnet_mask",
    "gn_xconv1fc_mask",
    "keypoint_r50_fpn",
    "lr_schedule",
    "mask_pasting",
    "mask_r50_c4",
    "mask_r50_fpn",
    "mdconv_mask_r50_fpn",
    "optimizer",
    "retinanet_r50_fpn",
    "rpn_r50_fpn",
    "test_transforms",
    "thin_mask_fpn_large_images",
    "train_transforms",
]

every_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def differences(shared):
    spec = importlib.util.spec_from_file_location("parity_check", shared("parity/check.py"))
    check = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(check)

    def run(name, device):
        case = json.loads(shared(f"parity/expected/{name}.json").read_text())
        return list(check.differences(check.run_case(case, device), case["expected"]))

    return run


def test_no_recorded_case_is_left_out(shared):
    assert sorted(path.stem for path in shared("parity/expected").glob("*.json")) == CASES


@every_case
def test_on_cpu(differences, name):
    assert differences(name, "cpu") == []


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_case
def test_on_cuda(differences, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)
    assert differences(name, "cuda") == []
