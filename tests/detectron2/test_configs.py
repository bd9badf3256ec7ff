"""detectron2's files, keys and overrides, in this project's terms."""

import json

import numpy as np
import pytest
import torch

from maskrcnn_benchmark.config import default_config, load_config
from maskrcnn_benchmark.config.detectron2 import keys, zoo
from maskrcnn_benchmark.data.loading.views import augmentation, evenly_resized
from maskrcnn_benchmark.engine.steps.build import build_step, synthetic_batch
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.box_coder import generalised_iou
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.solver import make_lr_scheduler, make_optimizer

MASK = "detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x"
C4 = "detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x"
RETINANET = "detectron2://COCO-Detection/retinanet_R_50_FPN_1x"
KEYPOINT = "detectron2://COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x"
THIN = {
    "RESNETS.STEM_OUT_CHANNELS": 8,
    "RESNETS.WIDTH_PER_GROUP": 4,
    "RESNETS.RES2_OUT_CHANNELS": 8,
}
THIN |= {"FPN.OUT_CHANNELS": 32, "ROI_BOX_HEAD.FC_DIM": 16, "ROI_MASK_HEAD.CONV_DIM": 32}
THIN |= {"ROI_KEYPOINT_HEAD.CONV_DIMS": (8,), "ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16, "DEVICE": "cpu"}
THIN |= {"RPN.POST_NMS_TOPK_TEST": 10, "PIXEL_STD": (57, 57, 57), "ROI_HEADS.SCORE_THRESH_TEST": 0}


def plain(value):
    return json.loads(json.dumps(value))


@pytest.mark.slow
def test_every_key_is_known_with_its_default(shared):
    for key, entry in json.loads(shared("detectron2/defaults.json").read_text()).items():
        if not key.startswith(keys.WITHOUT_EFFECT):
            assert plain(keys.DEFAULTS[key]) == (
                -1 if entry["default"] is None else entry["default"]
            )


@pytest.mark.slow
def test_the_zoo_has_the_published_settings_files_and_classes(shared):
    published = json.loads(shared("detectron2/zoo.json").read_text())
    for name, model in published["models"].items():
        if "regnet" in name:
            with pytest.raises(InputError, match="RegNet"):
                load_config(zoo.SCHEME + name)
            continue
        assert zoo.HOME + zoo.path_in_zoo(name) == model["weights"]
        own, wanted = (
            plain(keys.DEFAULTS | values) for values in (zoo.settings_of(name), model["settings"])
        )
        for key in wanted.keys() - (
            {"INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN"} if "LSJ" in name else set()
        ):
            assert own[key] == wanted[key], (name, key)
    for dataset, classes in published["classes"].items():
        names, ids = zoo.classes_in(dataset)
        assert names == classes["names"] and ids == classes.get("ids", [*range(1, len(names) + 1)])


@pytest.mark.slow
def test_every_model_of_the_zoo_builds():
    for name in zoo._table("models"):
        with torch.device("meta"):
            model = build_detection_model(load_config(zoo.SCHEME + name))
        assert model.outputs.masks == ("mask_rcnn" in name)


def test_overrides_have_its_spelling_and_meaning():
    words = ["MODEL.WEIGHTS", "own.pth", "MODEL.RETINANET.NUM_CLASSES", "3", "DTYPE", "bfloat16"]
    script = default_config()
    script.merge_from_file(RETINANET)
    script.SOLVER.BASE_LR = 0.5
    script.merge_from_list([*words, "SOLVER.MAX_ITER", 300])
    for cfg in (load_config(RETINANET, [*words, "SOLVER.MAX_ITER", 300]), script):
        assert (cfg.MODEL.WEIGHT, cfg.MODEL.RETINANET.NUM_CLASSES) == ("own.pth", 4)
        assert (cfg.DTYPE, cfg.SOLVER.WARMUP_ITERS) == ("bfloat16", 300)
    assert script.SOLVER.BASE_LR == 0.5


def test_bases_may_be_listed_and_ours_may_follow(tmp_path):
    (tmp_path / "a.yaml").write_text("SOLVER:\n  BASE_LR: 0.3\n  GAMMA: 0.5\n")
    (tmp_path / "b.yaml").write_text("SOLVER:\n  BASE_LR: 0.4\nMODEL:\n  CASCADE_ON: True\n")
    (tmp_path / "c.yaml").write_text(f"_BASE_: ['{MASK}.yaml', a.yaml, b.yaml]\n")
    cfg = load_config(tmp_path / "c.yaml")
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.GAMMA, cfg.MODEL.CASCADE_ON) == (0.4, 0.5, True)


def test_a_slip_in_an_original_config_does_not_make_it_detectron2s(tmp_path):
    (file := tmp_path / "a.yaml").write_text("MODEL:\n  WEIGHTS: a\n  RPN:\n    USE_FPN: True\n")
    with pytest.raises(InputError, match="MODEL.WEIGHTS is not a config key"):
        load_config(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "MODEL.META_ARCHITECTURE: PanopticFPN",
            "line 2: .*META_ARCHITECTURE 'PanopticFPN' is not",
        ),
        ("MODEL.ANCHOR_GENERATOR.NAME: RotatedAnchorGenerator", "RotatedAnchorGenerator"),
        ("MODEL.LOAD_PROPOSALS: True", "LOAD_PROPOSALS"),
        ("MODEL.POINT_HEAD.FC_DIM: 3", "line 2: MODEL.POINT_HEAD.FC_DIM is a key neither"),
        ("MODEL.ROI_HEADS.IN_FEATURES: [p2]", "IN_FEATURES"),
        ("MODEL.ANCHOR_GENERATOR.SIZES: []", "wrong length"),
        (
            "MODEL.ANCHOR_GENERATOR.SIZES: !!python/object/apply:eval ['[exit() for x in [1]]']",
            "short arithmetic",
        ),
    ],
)
def test_what_is_not_covered_is_refused_by_name(tmp_path, text, message):
    (file := tmp_path / "a.yaml").write_text(f"VERSION: 2\n{text}\n")
    with pytest.raises(InputError, match=message):
        load_config(file)
    with pytest.raises(InputError, match="Python config"):
        load_config(tmp_path / "a.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (MASK, {"ROI_BOX_HEAD.NUM_FC": 0, "ROI_BOX_HEAD.NUM_CONV": 1, "ROI_BOX_HEAD.NORM": "LN"}),
        (MASK, {"ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": True, "ROI_MASK_HEAD.POOLER_TYPE": "ROIAlign"}),
        (MASK, {"ROI_BOX_HEAD.USE_SIGMOID_CE": True, "ROI_BOX_HEAD.USE_FED_LOSS": True}),
        (MASK, {"ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": True, "RPN.BBOX_REG_LOSS_TYPE": "ciou"}),
        (
            MASK,
            {
                "ROI_HEADS.IN_FEATURES": ("p3", "p4"),
                "FPN.FUSE_TYPE": "avg",
                "RPN.CONV_DIMS": (8, 4),
            },
        ),
        (MASK, {"RPN.IN_FEATURES": ("p3", "p5"), "ANCHOR_GENERATOR.SIZES": ((16, 32), (48, 64))}),
        (
            MASK,
            {
                "RESNETS.DEFORM_ON_PER_STAGE": (False, True, False, False),
                "RESNETS.DEFORM_MODULATED": True,
            },
        ),
        (C4, {"ROI_MASK_HEAD.NUM_CONV": 2, "ROI_HEADS.PROPOSAL_APPEND_GT": False}),
        (RETINANET, {"RETINANET.NORM": "SyncBN", "RETINANET.SCORE_THRESH_TEST": 0}),
        (RETINANET, {"RETINANET.NORM": "GN", "RETINANET.SCORE_THRESH_TEST": 0}),
        (KEYPOINT, {"ROI_KEYPOINT_HEAD.NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS": False}),
    ],
)
def test_options_train_and_predict(name, options):
    torch.manual_seed(0)
    words = [word for key, value in (THIN | options).items() for word in (f"MODEL.{key}", value)]
    cfg = load_config(name, words)
    model, (images, targets) = build_detection_model(cfg), synthetic_batch(cfg, 2, (160, 128))
    loss = sum(model(images, targets).values())
    loss.backward()
    assert loss.isfinite() and all(
        p.grad.isfinite().all() for p in model.parameters() if p.grad is not None
    )
    with torch.no_grad():
        assert all(len(found) for found in model.eval()(images))


@pytest.mark.slow
def test_the_solver():
    words = [word for key, value in THIN.items() for word in (f"MODEL.{key}", value)]
    words += [
        "MODEL.FPN.NORM",
        "GN",
        "SOLVER.CLIP_GRADIENTS.ENABLED",
        True,
        "SOLVER.WARMUP_ITERS",
        0,
    ]
    cfg = load_config(
        MASK, [*words, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE", 1e-3, "SOLVER.MAX_ITER", 4]
    )
    model = build_detection_model(cfg)
    optimizer = make_optimizer(cfg, model)
    groups = {p: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert groups[model.rpn.head.conv.bias] == groups[model.rpn.head.conv.weight] == (0.02, 1e-4)
    assert {groups[p] for p in model.backbone.fpn.fpn_layer1[1].parameters()} == {(0.02, 0)}
    build_step(cfg, model, optimizer, torch.device("cpu"), None)(*synthetic_batch(cfg, 2, (96, 64)))
    assert max(p.grad.abs().max() for p in groups) == pytest.approx(1e-3)
    cfg.merge_from_list(["SOLVER.LR_SCHEDULER_NAME", "WarmupCosineLR", "SOLVER.BASE_LR_END", 0.004])
    assert make_lr_scheduler(cfg, optimizer).decay(2) == pytest.approx(0.6)


def test_sizes_and_windows():
    assert evenly_resized(640, 427, 800, 1333) == (1199, 800)
    assert evenly_resized(1000, 301, 800, 1333) == (1333, 401)
    views = augmentation(
        load_config(MASK, ["INPUT.CROP.ENABLED", True, "INPUT.CROP.SIZE", (0.5, 0.8)]), True
    )
    rng = np.random.default_rng(0)
    for view in (views.draw((500, 400), rng) for _ in range(50)):
        x, y, width, height = view.crop
        assert 400 <= width <= 500 - x and 200 <= height <= 400 - y
        assert view.size[0] / view.size[1] == pytest.approx(width / height, rel=0.01)


def test_distance_losses_are_torchvisions():
    from torchvision import ops

    first, second = torch.rand(2, 50, 2, 2, generator=torch.manual_seed(0)).cumsum(2).flatten(2)
    for kind, loss in (("diou", ops.distance_box_iou_loss), ("ciou", ops.complete_box_iou_loss)):
        torch.testing.assert_close(
            1 - generalised_iou(first, second, 0, kind), loss(first, second), atol=1e-4, rtol=0
        )


def test_warm_up_aims_at_the_schedule():
    words = ["SOLVER.LR_SCHEDULER_NAME", "WarmupCosineLR", "SOLVER.MAX_ITER", 2000]
    cfg = load_config(MASK, [*words, "SOLVER.WARMUP_FACTOR", 0, "SOLVER.WEIGHT_DECAY_NORM", None])
    schedule = make_lr_scheduler(cfg, torch.optim.SGD([torch.zeros(1)], 1.0))
    schedule.load_state_dict({"last_epoch": 500})
    assert schedule.get_last_lr() == pytest.approx([0.25])


@pytest.mark.slow
def test_a_negative_alpha_weighs_nothing():
    def loss(alpha):
        torch.manual_seed(0)
        words = [word for key, value in THIN.items() for word in (f"MODEL.{key}", value)]
        cfg = load_config(RETINANET, [*words, "MODEL.RETINANET.FOCAL_LOSS_ALPHA", alpha])
        return build_detection_model(cfg)(*synthetic_batch(cfg, 1, (96, 64)))["loss_retina_cls"]

    torch.testing.assert_close(loss(-1), loss(0) + loss(1))
