"""An image is background only for the classes that its own data set labels."""

import json
from dataclasses import replace

import numpy as np
import pytest
import stand_in
import torch
from small_hub import save_small
from tiny import tiny_config, words

from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.loading.build import training_loader
from maskrcnn_benchmark.data.preparation.shapes import write_shapes
from maskrcnn_benchmark.engine.steps.build import synthetic_batch
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.extend import TRANSFORMS
from maskrcnn_benchmark.modeling.class_layers import class_layers_of
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.modeling.unlabelled import cross_entropy
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.runs.train import start_run, train

RCNN = "e2e_faster_rcnn_R_50_FPN_1x"
RETINA = "retinanet/retinanet_R-50-FPN_1x"
FAMILIES = {
    "softmax": (RCNN, {}),
    "sigmoid": (RCNN, {"MODEL.ROI_BOX_HEAD.SIGMOID": True}),
    "cascade": (RCNN, {"MODEL.CASCADE_ON": True}),
    "retinanet": (RETINA, {}),
    "retinanet with a background": (RETINA, {"MODEL.RETINANET.BACKGROUND_CHANNEL": True}),
}
HUB = ("detr", "d_fine", "deimv2", "lw_detr")
OLD, NEW = [True, True, False, False], [False, False, True, True]


def labelling(folder, names):
    """Write four images of all shapes, of which only those in `names` are labelled."""
    write_shapes(folder, 4, 1)
    file = folder / "annotations/instances_train.json"
    content = json.loads(file.read_text())
    content["categories"] = [one for one in content["categories"] if one["name"] in names]
    ids = {one["id"] for one in content["categories"]}
    content["annotations"] = [one for one in content["annotations"] if one["category_id"] in ids]
    file.write_text(json.dumps(content))
    return str(file)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    old = labelling(tmp_path_factory.mktemp("old"), ("circle", "square"))
    new = labelling(tmp_path_factory.mktemp("new"), ("triangle", "star"))
    return {"DATASETS.TRAIN": (old, new), "DATALOADER.KEEP_EMPTY_IMAGES": True, "OUTPUT_DIR": ""}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"INPUT.COPY_PASTE_PROB_TRAIN": 1.0},
        {"INPUT.TILE_SCALE": 1.0, "INPUT.CROP_SIZE": (64, 64)},
        {"INPUT.TRANSFORMS": ("same",)},
    ],
    ids=["whole", "copy-paste", "tiles", "own transform"],
)
def test_each_image_says_what_its_set_labels(sets, settings, monkeypatch):
    monkeypatch.setitem(TRANSFORMS, "same", lambda cfg: lambda image, target: (image, target))
    seen = set()
    for _, targets, indices in training_loader(tiny_config(settings=sets | settings), False, 0, 0):
        assert targets.labelled.tolist() == [OLD if index < 4 else NEW for index in indices]
        assert targets.to("cpu")[1:].labelled.equal(targets.labelled[1:])
        seen |= {index < 4 for index in indices}
    assert seen == {True, False}


def test_sets_of_the_same_classes_and_of_background_say_nothing(sets, tmp_path):
    same = labelling(tmp_path / "same", ("square", "circle"))
    background = labelling(tmp_path / "background", ())
    entries = {"DATASETS.TRAIN": (sets["DATASETS.TRAIN"][0], same, background)}
    _, targets, _ = next(iter(training_loader(tiny_config(settings=sets | entries), False, 0, 0)))
    assert targets.labelled is None and "labelled" not in targets.tensors()


def test_the_softmax_loss_is_that_of_the_summed_probabilities():
    probabilities = torch.tensor([[0.2, 0.3, 0.5]] * 2)
    unknown = torch.tensor([[False, False, True], [False, False, False]])
    losses = cross_entropy(probabilities.log(), torch.tensor([0, 1]), unknown)
    torch.testing.assert_close(losses, -torch.tensor([0.7, 0.3]).log())


def built(name, folder):
    """The config and the model of a family, for four classes."""
    torch.manual_seed(0)
    if name in HUB:
        given = {"MODEL.WEIGHT": save_small(name, folder), "OUTPUT_DIR": "", "MODEL.DEVICE": "cpu"}
        run = start_run(Request(overrides=words(given)).settings)
        return run.cfg, run.model.train()
    cfg = tiny_config(*FAMILIES[name])
    return cfg, build_detection_model(cfg)


def be_sure_of(model, label):
    """Make every prediction of the model one of this class, and one of no other."""
    for name, layout in class_layers_of(model).items():
        bias = getattr(model.get_submodule(name), "bias", None)
        if layout and layout.width == 1 and bias is not None:
            model.get_submodule(name).weight.data.zero_()
            by_class = bias.data.fill_(-24).view(layout.groups, -1)
            if layout.background_last or not layout.first_label:
                by_class[:, -1 if layout.background_last else 0] = -12
            by_class[:, label - layout.first_label] = 12


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, *HUB])
def test_only_labelled_classes_are_taught_as_background(name, tmp_path):
    cfg, model = built(name, tmp_path)
    images, objects = synthetic_batch(cfg, 2, (96, 96))
    nothing = replace(objects, counts=objects.counts * 0)

    def class_loss(targets, *labelled):
        torch.manual_seed(0)
        targets = replace(targets, labelled=torch.tensor(labelled) if labelled else None)
        losses = model(images, targets)
        return sum(loss.item() for key, loss in losses.items() if "cls" in key or "class" in key)

    be_sure_of(model, 2)
    usual = class_loss(nothing)
    assert usual > 10
    assert class_loss(nothing, OLD, OLD) == pytest.approx(usual, rel=1e-4)
    assert class_loss(nothing, OLD, NEW) == pytest.approx(usual / 2, rel=0.1)
    assert class_loss(nothing, NEW, NEW) < 1e-3
    # An object is of its own class alone, whatever its image's set labels.
    assert class_loss(objects, NEW, NEW) > 1


@pytest.mark.slow
@pytest.mark.parametrize("logit, share", [(8.0, 0.0), (0.0, 0.5), (-3.0, 0.953)])
def test_the_rpn_is_not_punished_for_what_it_takes_for_an_object(logit, share, tmp_path):
    cfg, model = built("softmax", tmp_path)
    model.rpn.head.cls_logits.weight.data.zero_()
    model.rpn.head.cls_logits.bias.data.fill_(logit)
    images, objects = synthetic_batch(cfg, 1, (64, 64))
    nothing = replace(objects, counts=objects.counts * 0)
    usual, whole, partial = (
        model(images, replace(nothing, labelled=labelled))["loss_objectness"].item()
        for labelled in (None, torch.ones(1, 4, dtype=bool), torch.tensor([OLD]))
    )
    assert whole == usual and partial / usual == pytest.approx(share, abs=1e-3)


@pytest.mark.slow
def test_the_step_is_still_captured(sets, tmp_path):
    settings = {"MODEL.ROI_HEADS.PADDING": "keep", "SOLVER.MAX_ITER": 2, "DATASETS.TEST": ()}
    with stand_in.installed():
        train(tiny_config(settings=sets | settings | {"OUTPUT_DIR": str(tmp_path)}), 0, False)
    assert read_summary(tmp_path)["graphs"]["count"] == 1


def test_a_detection_of_an_unlabelled_class_is_no_mistake(sets, tmp_path):
    _, new = build_datasets(tiny_config(settings=sets), True)
    found = []
    for row in new.rows:
        own = new.table.objects(row)
        boxes = np.vstack([new.table.boxes[own], [[1, 1, 9, 9]]])
        found.append(Detections(boxes, np.ones(len(boxes)), np.append(new.table.labels[own], 1)))
    assert score(new, found, ["bbox"], tmp_path).metrics["bbox"]["AP"] == pytest.approx(1)
    assert len(json.loads((tmp_path / "bbox.json").read_text())) == len(new.table.labels)
