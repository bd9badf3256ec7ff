"""torchvision's second Mask R-CNN, which `train --data` starts from on a GPU."""

import pytest
import stand_in
import torch
import torchvision
from tiny import tiny_data, words

from maskrcnn_benchmark.reporting.history import read_summary

pytestmark = pytest.mark.slow

BRIEF = {
    "SEED": 0,
    "DTYPE": "float32",
    "MODEL.DEVICE": "cpu",
    "MODEL.ROI_HEADS.PADDING": "keep",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4,
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "INPUT.CROP_SIZE": (64, 64),
    "DATASETS.TEST": (),
    "DATALOADER.NUM_WORKERS": 0,
    "SAVE_CHECKPOINTS": False,
    "SOLVER.EMA_DECAY": 0,
    "SOLVER.IMS_PER_BATCH": 1,
    "SOLVER.MAX_ITER": 2,
}


def test_all_its_layers_are_loaded_and_the_step_is_captured(maskrcnn, tmp_path):
    torch.manual_seed(0)
    peer = torchvision.models.get_model("maskrcnn_resnet50_fpn_v2")
    for name, parameter in peer.named_parameters():
        if name.endswith("bn3.weight"):  # Else the maps grow with every block.
            parameter.data.fill_(0.1)
    torch.save(peer.state_dict(), start := tmp_path / "start.pth")
    tiny_data(tmp_path / "data", 2, 1)
    given = BRIEF | {"MODEL.WEIGHT": start, "OUTPUT_DIR": tmp_path / "run"}
    with stand_in.installed():
        code, said = maskrcnn("train", "--data", tmp_path / "data", *words(given))
    start.unlink()
    assert code == 0, said
    assert "; 6 tensors skipped" in said  # the three layers with rows for classes
    assert read_summary(tmp_path / "run")["graphs"]["captured"]
