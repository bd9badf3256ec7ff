import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import branch, final, launch, rows
from mlperf_logs import events, objections
from PIL import Image
from tiny import THIN, tiny_config, words

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.given_data import classifier_settings
from maskrcnn_benchmark.data.loading.build import training_loader
from maskrcnn_benchmark.engine.loop import Trainer
from maskrcnn_benchmark.engine.steps.build import buckets_from_config
from maskrcnn_benchmark.engine.steps.plain import Step, StepOptions
from maskrcnn_benchmark.engine.steps.static import StaticStep
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results import top_accuracies
from maskrcnn_benchmark.modeling.backbone.speedy import Whitening
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.train import start_run

SPEEDY = {"SEED": 0, "MODEL.DEVICE": "cpu", "DTYPE": "float32", "MODEL.SPEEDY.WIDTHS": (8, 8, 16)}
SPEEDY |= {"SOLVER.IMS_PER_BATCH": 12, "SOLVER.MAX_ITER": 30, "SOLVER.BASE_LR": 0.02}
SPEEDY |= {"SOLVER.CHECKPOINT_PERIOD": 10, "SOLVER.EMA_DECAY": 0.9, "SOLVER.WEIGHT_DECAY": 0.01}
RESNET = {key: value for key, value in THIN.items() if key.startswith(("MODEL.", "SEED"))}
RESNET |= {"INPUT.FIXED_SIZE": (64, 64), "INPUT.MIN_SIZE_TEST": 72, "DTYPE": "float32"}
RESNET |= {"SOLVER.IMS_PER_BATCH": 12, "SOLVER.BASE_LR": 0.5, "DATALOADER.NUM_WORKERS": 2}
RESNET |= {"MODEL.CLASSIFIER.NUM_CLASSES": 3, "SOLVER.WARMUP_EPOCHS": 1}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Noise that leans to red, green or blue. One test image has the wrong label."""
    root, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for split, count in (("train", 8), ("test", 3)):
        for channel, name in enumerate(("red", "green", "blue")):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(128, size=(40, 36, 3), dtype=np.uint8)
                pixels[..., channel] += 120
                Image.fromarray(pixels).save(root / split / name / f"{number}.png")
    (root / "test/red/0.png").rename(root / "test/blue/red.png")
    return root


@pytest.mark.slow
def test_the_speed_run_learns_resumes_and_is_scored(colours, tmp_path, maskrcnn):
    command = ["train", "--config-file", "pretrain/cifar10_speedrun", "--data", colours]
    assert maskrcnn(*command, *words(SPEEDY), "OUTPUT_DIR", tmp_path / "whole")[0] == 0
    scores = {"test": {"classification": {"top1": 8 / 9, "top5": 1.0}}}
    assert read_summary(tmp_path / "whole")["results"] == scores
    assert "top1" in (tmp_path / "whole/report.html").read_text("utf-8")
    whole = final(tmp_path / "whole")
    assert whole["class_names"] == ["blue", "green", "red"]
    assert whole["model"]["backbone.body.whitening.fitted"]
    assert (whole["model"]["backbone.body.groups.0.bn1.weight"] == 1).all()

    parts = branch(tmp_path / "whole", 10, tmp_path / "parts")
    assert maskrcnn(*command, *words(SPEEDY), "OUTPUT_DIR", parts)[0] == 0
    torch.testing.assert_close(final(parts)["model"], whole["model"], rtol=0, atol=0)
    code, text = maskrcnn("test", "--ckpt", parts / "model_final.pth", "--data", colours)
    assert code == 0 and "0.8889" in text
    for verb, *rest in (("predict", colours / "test"), ("export",)):
        code, text = maskrcnn(verb, parts, *rest, "--output", tmp_path / "out.onnx")
        assert code and "is a classifier" in text


@pytest.mark.slow
def test_the_speed_runs_network_is_the_published_one():
    model = build_detection_model(load_config("pretrain/cifar10_speedrun"))
    trained = [tuple(p.shape) for p in model.parameters() if p.requires_grad]
    wanted = [(32, 12, 1, 1)]
    for a, b in ((32, 64), (64, 256), (256, 512)):
        wanted += [(b, a, 3, 3), (b,), (b, b, 3, 3), (b,)]
    assert trained == [*wanted, (10, 512)]
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model.eval()(images), model(images.flip(3)))
    model.class_logits.weight.data.zero_()
    loss = model.train()(images, torch.tensor([0, 1]))["loss_class"]
    assert loss.item() == pytest.approx(512 * np.log(10))


@pytest.mark.slow
def test_a_budget_on_a_cpu_narrows_the_speed_run(colours):
    def widths(*overrides):
        plan = plan_for_data(
            colours, "pretrain/cifar10_speedrun", ["MODEL.DEVICE", "cpu", *overrides]
        )
        return plan.cfg.MODEL.SPEEDY.WIDTHS

    assert widths() == (32, 64, 256, 512) and widths("SOLVER.MAX_MINUTES", 1) == (16, 32, 96, 192)


@pytest.mark.slow
def test_more_groups_than_the_image_can_take_are_refused():
    cfg = load_config("pretrain/cifar10_speedrun", ["MODEL.SPEEDY.WIDTHS", [4] * 6])
    with pytest.raises(InputError, match="over 32 pixels"):
        build_detection_model(cfg)


@pytest.mark.slow
def test_whitening_decorrelates_patches():
    torch.manual_seed(0)
    images, layer = F.avg_pool2d(torch.randn(50, 3, 20, 20), 3, 1), Whitening(3)
    variances = torch.linalg.eigvalsh(layer(images).transpose(0, 1).flatten(1).cov()).flip(0)
    layer.fit(images)
    found = layer(images).transpose(0, 1).flatten(1).cov()
    torch.testing.assert_close(found, (variances / (variances + 0.01)).diag(), atol=1e-4, rtol=0)


def test_top_accuracies():
    ranked = [[0, 1, 2, 3, 4]] * 4
    assert top_accuracies(ranked, [0, 1, 4, 5]) == {"top1": 0.25, "top5": 0.75}


@pytest.mark.slow
def test_two_ranks_of_resnet_write_a_compliant_log_and_stop_at_the_target(colours, tmp_path):
    settings = RESNET | {"MODEL.RESNETS.NORM": "SyncBN", "MLPERF.MIN_TOP1": 0.01}
    command = ["-m", "maskrcnn_benchmark", "train", "--config-file", "pretrain/resnet50_mlperf"]
    launch(*command, "--data", colours, *words(settings), "OUTPUT_DIR", tmp_path)
    summary, log = read_summary(tmp_path), events(tmp_path)
    assert (summary["status"], summary["iteration"]) == ("target_reached", 6)
    values = {event["key"]: event["value"] for event in log}
    assert values["eval_accuracy"] == summary["results"]["test"]["classification"]["top1"]
    assert (values["submission_benchmark"], values["opt_name"]) == ("resnet", "lars")
    assert not objections(tmp_path, log, "resnet")
    closed = {"submission_division": "closed", "eval_accuracy": 0.76}
    log = [event | {"value": closed.get(event["key"], event["value"])} for event in log]
    assert not objections(tmp_path, log, "resnet")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "detector"),
    [("R-50-FPN", "e2e_mask_rcnn_R_50_FPN_1x"), ("R-50-C5", "e2e_faster_rcnn_R_50_C4_1x")],
)
def test_a_pretrained_backbone_starts_a_detector(colours, shapes, tmp_path, body, detector):
    def pretrain(folder):
        cfg = load_config(
            "pretrain/resnet50_mlperf",
            words(RESNET | classifier_settings(colours)),
        )
        cfg.merge_from_list(["MODEL.BACKBONE.CONV_BODY", body, "OUTPUT_DIR", folder])
        cfg.merge_from_list(["MLPERF.LOG", False, "MLPERF.MIN_TOP1", 1, "SOLVER.MAX_EPOCHS", 3])
        cfg.merge_from_list(["MLPERF.EVAL_EPOCHS", (1, 2), "SOLVER.CHECKPOINT_PERIOD", 3])
        return train(cfg, 0, False).eval()

    classifier = pretrain(tmp_path / "whole")
    assert [row["iteration"] for row in rows(tmp_path / "whole", "test/classification/top1")] == [
        2,
        6,
    ]
    resumed = pretrain(branch(tmp_path / "whole", 3, tmp_path / "parts"))
    torch.testing.assert_close(resumed.state_dict(), classifier.state_dict(), rtol=0, atol=0)

    weights = {"MODEL.WEIGHT": tmp_path / "whole/model_final.pth", "OUTPUT_DIR": ""}
    parts = start_run(tiny_config(detector, shapes | weights))
    report = parts.checkpointer.report
    assert not [key for key in report.fresh if "backbone" in key or ".layer4." in key]
    assert report.skipped == ["class_logits.weight", "class_logits.bias"]
    x = torch.randn(1, 3, 64, 64)
    wanted = classifier.backbone.body.layer3(
        classifier.backbone.body.layer2(
            classifier.backbone.body.layer1(classifier.backbone.body.stem(x))
        )
    )
    torch.testing.assert_close(
        parts.model.backbone.body(x)[2 if "FPN" in body else 0], wanted, atol=1e-3, rtol=1e-4
    )
    assert parts.model.input_adapter.wanted == classifier.input_adapter.wanted
    train(tiny_config(detector, shapes | weights | {"SOLVER.MAX_ITER": 1}), 0, False, True)


@pytest.mark.slow
def test_the_step_of_fixed_shapes_trains_a_classifier_alike(colours):
    settings = SPEEDY | classifier_settings(colours) | {"OUTPUT_DIR": "", "SOLVER.MAX_ITER": 4}
    states = []
    for static in (False, True):
        parts = start_run(load_config("pretrain/cifar10_speedrun", words(settings)))
        arguments = parts.model, parts.optimizer, parts.device, StepOptions()
        step = (
            StaticStep(*arguments, buckets_from_config(parts.cfg), False)
            if static
            else Step(*arguments)
        )
        Trainer(step, parts.scheduler, training_loader(parts.cfg, False, 0, 0), 4, 0, []).run()
        states.append(parts.model.state_dict())
    torch.testing.assert_close(*states)
