"""Cascade R-CNN as a part of this project's own configs."""

import pytest
import torch
from commands import branch, final
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.engine.steps.build import synthetic_batch
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.checking import textured
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.weights.matching import load_tensors

pytestmark = pytest.mark.slow

ON = {"MODEL.CASCADE_ON": True}


def test_it_resumes_exactly_and_merges_views(maskrcnn, shapes, tmp_path):
    command = ["train", "--config-file", "e2e_cascade_mask_rcnn_R_50_FPN_1x", *words(THIN | shapes)]
    command += ["SOLVER.CHECKPOINT_PERIOD", 2, "OUTPUT_DIR"]
    code, said = maskrcnn(*command, run := tmp_path / "run")
    assert code == 0 and "loss_classifier_stage3" in said, said
    assert maskrcnn(*command, again := branch(run, 2, tmp_path / "again"))[0] == 0
    torch.testing.assert_close(final(again)["model"], final(run)["model"], rtol=0, atol=0)
    views = {"TEST.BBOX_AUG.ENABLED": True, "TEST.BBOX_AUG.H_FLIP": True}
    assert Detector.load(run, views).predict(textured(64, 96), 0).masks.shape[1:] == (64, 96)


@pytest.mark.parametrize("name", ["e2e_mask_rcnn_R_18_FPN_1x", "e2e_mask_rcnn_R_50_C4_1x"])
def test_padding_changes_nothing_and_the_step_is_one_graph(name):
    losses = []
    for padding in ("drop", "keep"):
        torch.manual_seed(0)
        cfg = tiny_config(name, ON | {"MODEL.ROI_HEADS.PADDING": padding})
        model, batch = build_detection_model(cfg), synthetic_batch(cfg, 2, (96, 64))
        losses.append(model(*batch))
    torch.testing.assert_close(*losses)
    assert model.has_fixed_shapes(torch.device("cpu"))
    sum(torch.compile(model, fullgraph=True, backend="eager")(*batch).values()).backward()
    assert model.roi_heads.box.later[1].predictor.cls_score.weight.grad.any()


def test_later_stages_start_from_a_plain_box_head():
    plain, cascade = (build_detection_model(tiny_config(settings=more)) for more in ({}, ON))
    report = load_tensors(cascade, plain.state_dict(), "", new_task=True)
    assert all("bbox_pred" in key for key in report.fresh)
    last = cascade.roi_heads.box.later[1].feature_extractor
    assert torch.equal(last.fc7.weight, plain.roi_heads.box.feature_extractor.fc7.weight)


def test_the_number_of_stages_is_free():
    two = {"MODEL.CASCADE.IOUS": (0.5, 0.75)}
    with pytest.raises(InputError, match="Give each stage one IoU and four weights"):
        build_detection_model(tiny_config(settings=ON | two))
    two["MODEL.CASCADE.BBOX_REG_WEIGHTS"] = "((10, 10, 5, 5), (20, 20, 10, 10))"
    assert len(build_detection_model(tiny_config(settings=ON | two)).roi_heads.box.later) == 1


def test_the_recipe_has_the_architecture_of_its_weights():
    recipe = load_config("finetune/cascade_mask_rcnn_R_50_FPN")
    with torch.device("meta"):
        models = [build_detection_model(cfg) for cfg in (recipe, load_config(recipe.MODEL.WEIGHT))]
    ours, theirs = ({key: v.shape for key, v in model.state_dict().items()} for model in models)
    assert ours == theirs
