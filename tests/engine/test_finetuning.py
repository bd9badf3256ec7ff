import json
import os
import signal

import numpy as np
import pytest
import torch
import torchvision
from commands import launch, rows
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.loading.build import training_loader
from maskrcnn_benchmark.data.preparation.shapes import write_shapes
from maskrcnn_benchmark.engine.hooks import budget
from maskrcnn_benchmark.engine.steps.plain import Step
from maskrcnn_benchmark.errors import DownloadError
from maskrcnn_benchmark.modeling.box_coder import generalised_iou
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.weights.checkpointer import DetectronCheckpointer

MODEL = "--config-file", "e2e_mask_rcnn_R_18_FPN_1x"


@pytest.fixture
def train(maskrcnn, shapes, tmp_path):
    def run(settings, folder="run", flags=("--skip-test",)):
        settings = THIN | shapes | {"OUTPUT_DIR": tmp_path / folder} | settings
        return maskrcnn("train", *MODEL, *flags, *words(settings))

    return run


def weights(path):
    return torch.load(path, weights_only=True)["model"]


def after_updates(monkeypatch, action):
    count, update = iter(range(1, 10**6)), Step.update
    monkeypatch.setattr(Step, "update", lambda self: (update(self), action(next(count))))


@pytest.mark.slow
def test_checkpoints_hold_the_average_and_resume_exactly(train, tmp_path, monkeypatch):
    plain = {"SOLVER.CHECKPOINT_PERIOD": 1, "MODEL.RESNETS.NORM": "BN"}
    averaged = plain | {"SOLVER.EMA_DECAY": 0.2, "SOLVER.EVALUATIONS": 2}
    train(plain, "plain")
    train(averaged, "whole", flags=())
    assert [r["loss"] for r in rows(tmp_path / "plain")] == [
        r["loss"] for r in rows(tmp_path / "whole")
    ]
    assert [row["iteration"] for row in rows(tmp_path / "whole", "val/segm/AP")] == [2, 4]
    steps = [weights(tmp_path / f"plain/model_000000{n}.pth") for n in range(1, 5)]
    final = weights(tmp_path / "whole/model_final.pth")
    for key in ("rpn.head.conv.weight", "backbone.body.layer3.0.bn1.running_mean"):
        expected = steps[0][key]
        for step, decay in zip(steps[1:], (1 / 10, 2 / 11, 0.2)):
            expected = decay * expected + (1 - decay) * step[key]
        torch.testing.assert_close(final[key], expected, rtol=1e-6, atol=1e-8)
        assert not final[key].equal(steps[-1][key])

    after_updates(monkeypatch, lambda step: step == 3 and os.kill(os.getpid(), signal.SIGTERM))
    assert [train(averaged, flags=())[0] for _ in range(2)] == [143, 0]
    torch.testing.assert_close(weights(tmp_path / "run/model_final.pth"), final, rtol=0, atol=0)


@pytest.mark.slow
def test_a_time_budget_fits_the_whole_schedule_and_resumes(train, tmp_path, monkeypatch):
    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

    def tick(step):
        clock.now += 100
        if step == 9:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(budget, "time", clock := Clock())
    after_updates(monkeypatch, tick)
    settings = {"SOLVER.MAX_MINUTES": 35, "SOLVER.MAX_ITER": 1000, "SOLVER.STEPS": (750,)}
    code, text = train(settings)
    assert code == 143 and "Planning 20 steps" in text
    code, text = train(settings)
    assert code == 0 and "Planning" not in text
    assert [row["lr"] for row in rows(tmp_path / "run")[-6:]] == pytest.approx([1e-3] + [1e-4] * 5)
    assert json.loads((tmp_path / "run/summary.json").read_text())["iteration"] == 20
    assert "already complete" in train(settings)[1]


@pytest.mark.slow
def test_early_stopping(train, tmp_path, monkeypatch):
    scores = iter([0.0, 0.0, 0.0, 0.3, 0.2, 0.1, 0.9])
    monkeypatch.setattr(
        "maskrcnn_benchmark.engine.hooks.validation.main_score", lambda *_: ("s", next(scores))
    )
    code, text = train({"SOLVER.MAX_ITER": 9, "SOLVER.EVALUATIONS": 9, "SOLVER.PATIENCE": 2})
    assert code == 0 and "Stopping early" in text and len(rows(tmp_path / "run")) == 6


@pytest.mark.slow
def test_layers_are_frozen_and_unfrozen_on_two_ranks(train, shapes, tmp_path):
    settings = {
        "MODEL.FREEZE": ["backbone", "cls_*"],
        "MODEL.UNFREEZE_AT": 2,
        "MODEL.RESNETS.NORM": "BN",
    }
    more = {"OUTPUT_DIR": tmp_path, "SOLVER.CHECKPOINT_PERIOD": 1}
    launch("tools/train_net.py", *MODEL, "--skip-test", *words(THIN | shapes | settings | more))
    first, second, third = (weights(tmp_path / f"model_000000{n}.pth") for n in (1, 2, 3))
    assert not first["rpn.head.conv.weight"].equal(second["rpn.head.conv.weight"])
    for key in (
        "backbone.body.layer3.0.bn1.running_mean",
        "backbone.fpn.fpn_inner4.weight",
        "rpn.head.cls_logits.weight",
    ):
        assert first[key].equal(second[key]) and not second[key].equal(third[key])
    code, text = train({"MODEL.FREEZE": ["backbon"]})
    assert code == 2 and "Did you mean backbone" in text


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("name", ["e2e_mask_rcnn_R_18_FPN_1x", "retinanet/retinanet_R-50-FPN_1x"])
def test_rows_of_classes_with_the_same_name_are_kept(tmp_path, name, count):
    def built(classes, settings=()):
        counts = {
            f"MODEL.{head}.NUM_CLASSES": classes + 1 for head in ("ROI_BOX_HEAD", "RETINANET")
        }
        cfg = tiny_config(name, counts | dict(settings))
        model = build_detection_model(cfg)
        return model, DetectronCheckpointer(
            cfg, model, torch.optim.SGD(model.parameters()), None, tmp_path
        )

    old, saver = built(3)
    old.class_names, old.class_ids = ["cat", "Hot_dog", "cow"], [1, 2, 3]
    saver.write("old", saver.contents(), resumable=False)
    new, loader = built(count, {"MODEL.SKIP_WEIGHTS": ["fpn_layer*"]})
    fresh = {key: value.clone() for key, value in new.state_dict().items()}
    loader.load(tmp_path / "old.pth")
    loader.class_rows.carry_over(new, ["hot dog", "emu", "cat", "yak"][:count])
    for key, found in new.state_dict().items():
        before = old.state_dict()[key]
        if "fpn_layer" in key:
            assert found.equal(fresh[key])
        elif "retinanet" in name and "cls_logits" in key:
            found, before, start = (t.unflatten(0, (9, -1)) for t in (found, before, fresh[key]))
            assert found[:, [0, 2]].equal(before[:, [1, 0]]) and found[:, 1].equal(start[:, 1])
        elif "predictor" in key and "conv5" not in key:
            found, start, before = (
                *(t.unflatten(0, (count + 1, -1)) for t in (found, fresh[key])),
                before.unflatten(0, (4, -1)),
            )
            assert found[[0, 1, 3]].equal(before[[0, 2, 1]]) and found[2].equal(start[2])
        else:
            assert found.equal(before)


def test_jittered_crops_keep_objects_on_their_pixels(tmp_path):
    """White rectangles on black, as polygons and as run lengths."""
    from PIL import Image

    picture = np.zeros((90, 140), np.uint8)
    picture[20:60, 30:100] = 255
    Image.fromarray(picture).save(tmp_path / "a.png")
    runs = np.diff([0, *np.flatnonzero(np.diff(picture.ravel("F") > 0)) + 1, picture.size]).tolist()
    masks = [[[30, 20, 100, 20, 100, 60, 30, 60]], {"size": [90, 140], "counts": runs}]
    common = {"image_id": 1, "category_id": 1, "bbox": [30, 20, 70, 40]}
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 140, "height": 90}],
        "categories": [{"id": 1, "name": "slab"}],
        "annotations": [common | {"id": n, "segmentation": m} for n, m in enumerate(masks, 1)],
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    cfg = tiny_config(
        settings={
            "DATASETS.TRAIN": [str(tmp_path / "a.json")],
            "OUTPUT_DIR": "",
            "MODEL.BOX_CONVENTION": "continuous",
            "INPUT.SCALE_JITTER": (0.5, 3),
            "INPUT.CROP_SIZE": (80, 64),
            "INPUT.VERTICAL_FLIP_PROB_TRAIN": 0.5,
            "SOLVER.IMS_PER_BATCH": 1,
            "SOLVER.MAX_ITER": 60,
        }
    )
    sizes = set()
    for images, targets, _ in training_loader(cfg, False, 0, 0):
        height, width = images.image_sizes[0]
        sizes.add((width, height))
        white = images.pixels[0, :height, :width, 0] > 127
        whole = torch.tensor([[0.0, 0, width, height]])
        seen = torch.nn.functional.interpolate(
            white[None, None].float(), (64, 64), mode="nearest-exact"
        )[0, 0]
        for slot in range(targets.counts[0]):
            box = torchvision.ops.masks_to_boxes(white[None])[0] + torch.tensor([0, 0, 1, 1])
            torch.testing.assert_close(targets.boxes[0, slot], box, rtol=0, atol=1)
            drawn = targets.draw_masks(torch.tensor([0]), torch.tensor([slot]), whole, 64)[0]
            assert (drawn != seen).float().mean() < 0.04
        assert targets.counts[0] == 2 or white.float().mean() < 0.8
    assert len(sizes) > 3 and max(sizes) == (80, 64)


def test_giou_is_torchvisions():
    first, second = (
        torch.rand(2, 200, 2, 2, generator=torch.Generator().manual_seed(0)).cumsum(2).flatten(2)
    )
    expected = 1 - torchvision.ops.generalized_box_iou_loss(first, second, eps=0)
    torch.testing.assert_close(generalised_iou(first, second, 0), expected)


@pytest.fixture
def offline(monkeypatch):
    def read(source, cfg):
        if source.startswith("torchvision://"):
            raise DownloadError(f"Cannot download {source}.")
        kernel = torch.full((64, 3, 7, 7), 0.03 if "tv_in1k" in source else 0.24)
        return {"model": {"stem.bn1.bias": torch.ones(64), "stem.conv1.weight": kernel}}

    monkeypatch.setattr("maskrcnn_benchmark.runs.recipe.read_source", read)
    monkeypatch.setattr("maskrcnn_benchmark.runs.starts.read_source", read)
    monkeypatch.setattr("maskrcnn_benchmark.runs.settings.read_source", read)


@pytest.mark.slow
def test_the_data_decides_the_task(shared, offline):
    for data, masks, keypoints, classes in [
        ("balloon", True, False, 2),
        ("bccd_voc", False, False, 4),
        ("coco/annotations/person_keypoints_train2017.json", True, True, 2),
    ]:
        plan = plan_for_data(
            shared(f"data/{data}"), None, ["MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER", "7"]
        )
        model = plan.cfg.MODEL
        assert (
            masks,
            keypoints,
            classes,
        ) == (model.MASK_ON, model.KEYPOINT_ON, model.ROI_BOX_HEAD.NUM_CLASSES)
        assert model.WEIGHT.startswith("hf://timm/") and "cannot be downloaded" in str(plan)
        assert plan.cfg.SOLVER.MAX_ITER == 7 and plan.cfg.DATASETS.TEST


@pytest.mark.slow
@pytest.mark.parametrize(
    "given, optimizer, is_frozen, body_rate",
    [
        ([], "muon", True, 0.002),
        (["SOLVER.OPTIMIZER", "muon"], "muon", True, 0.002),
        (["MODEL.WEIGHT", "hf://timm/resnet18.a1_in1k"], "muon", True, 0.002),
        (["MODEL.WEIGHT", "hf://timm/resnet18.tv_in1k"], "muon", True, 0.0003),
        (["MODEL.WEIGHT", ""], "adamw", False, 0.0005),
        (["MODEL.BACKBONE.CONV_BODY", "R-34-FPN"], "muon", True, 0.002),
        (["MODEL.BACKBONE.CONV_BODY", "timm/convnext_atto"], "muon", False, 0.002),
        (["MODEL.BACKBONE.FREEZE_CONV_BODY_AT", 0], "muon", False, 0.002),
        (["SOLVER.OPTIMIZER", "sgd"], "sgd", True, 0.0005),
    ],
)
def test_the_recipe_suits_the_start(offline, tmp_path, given, optimizer, is_frozen, body_rate):
    write_shapes(tmp_path, 4, 2)
    cfg = plan_for_data(tmp_path, None, ["MODEL.DEVICE", "cpu", *given]).cfg
    assert (optimizer, is_frozen) == (cfg.SOLVER.OPTIMIZER, bool(cfg.MODEL.FREEZE))
    assert pytest.approx(body_rate) == cfg.SOLVER.BASE_LR * cfg.SOLVER.BACKBONE_LR_FACTOR


@pytest.mark.slow
def test_the_muon_recipes_masks_start_at_chance(shapes):
    cfg = load_config("finetune/mask_rcnn_R_18_FPN_muon_cpu", words(THIN | shapes))
    images, targets, _ = next(iter(training_loader(cfg, False, 0, 0)))
    loss = build_detection_model(cfg)(images, targets)["loss_mask"]
    assert loss.item() == pytest.approx(np.log(2), abs=0.05)


@pytest.mark.slow
def test_a_recipe_falls_back_to_imagenet(offline, tmp_path, caplog):
    given = load_config("finetune/mask_rcnn_R_50_FPN", ["OUTPUT_DIR", str(tmp_path)])
    cfg = start_run(given).cfg
    assert cfg.MODEL.WEIGHT == "hf://timm/resnet50.a1_in1k" and "Cannot download" in caplog.text
    assert (cfg.MODEL.BOX_CONVENTION, cfg.MODEL.ROI_ALIGN_ALIGNED) == ("continuous", True)


@pytest.mark.slow
def test_a_folder_trains_and_its_saved_config_repeats_the_run(maskrcnn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes(tmp_path / "my shapes", 8, 3)
    settings = {k: v for k, v in THIN.items() if "NUM_CLASSES" not in k} | {
        "SEED": -1,
        "SOLVER.EVALUATIONS": 1,
    }
    code, text = maskrcnn("train", "--data", "my shapes", *words(settings))
    assert code == 0 and "Classes: circle, square, triangle, star" in text
    folder = tmp_path / "runs/my shapes"
    assert (
        maskrcnn(
            "train", "--config-file", folder / "config.yml", "--skip-test", "OUTPUT_DIR", "again"
        )[0]
        == 0
    )
    torch.testing.assert_close(
        weights("again/model_final.pth"), weights(folder / "model_final.pth"), rtol=0, atol=0
    )
    assert maskrcnn("test", "--ckpt", folder / "model_final.pth", "--data", "my shapes")[0] == 0

    further = [
        "MODEL.WEIGHT",
        folder / "model_final.pth",
        "OUTPUT_DIR",
        "next",
        "SOLVER.MAX_ITER",
        1,
    ]
    code, text = maskrcnn("train", "--data", "my shapes", "--skip-test", *further)
    assert code == 0 and "0 tensors skipped; 0 tensors left fresh" in text
