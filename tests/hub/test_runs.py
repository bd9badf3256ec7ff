"""Every type of Hub detector goes through the commands that an R-CNN does."""

import json
import shutil

import numpy as np
import pytest
import torch
from commands import branch, final, launch
from small_hub import MODELS, NAMES, SIDE, open_small, save_small

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.data.preparation.shapes import CLASS_NAMES, write_shapes
from maskrcnn_benchmark.export.checking import textured

pytestmark = pytest.mark.slow

TYPES = [name for name in MODELS if name not in ("detr_timm", "deimv2_vit")]
SHORT = ["SEED", 1, "SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2, "SOLVER.EVALUATIONS", 0]
SHORT += ["SOLVER.WARMUP_ITERS", 0, "DATALOADER.NUM_WORKERS", 0]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Shapes, of which two training images have no objects."""
    write_shapes(folder := tmp_path_factory.mktemp("shapes"), 8, 5, SIDE)
    file = folder / "annotations/instances_train.json"
    content = json.loads(file.read_text())
    content["annotations"] = [one for one in content["annotations"] if one["image_id"] > 2]
    file.write_text(json.dumps(content))
    return folder


def results(folder):
    return next(iter(json.loads((folder / "summary.json").read_text())["results"].values()))


@pytest.mark.parametrize("name", TYPES)
def test_a_run_resumes_exactly_and_stands_alone(maskrcnn, small, data, tmp_path, name):
    start = shutil.copytree(small(name), tmp_path / "start")
    words = ["train", "--data", data, "MODEL.WEIGHT", start, *SHORT, "SOLVER.ACCUMULATE_STEPS", 2]
    code, said = maskrcnn(*words, "OUTPUT_DIR", run := tmp_path / "run")
    assert code == 0, said
    assert "Rows kept by name: circle, square" in said
    assert "segm" in results(run)
    assert (run / "report.html").is_file()

    shutil.rmtree(start)
    code, said = maskrcnn(*words, "OUTPUT_DIR", again := branch(run, 2, tmp_path / "again"))
    assert code == 0 and "Resuming after step 2" in said, said
    torch.testing.assert_close(final(again)["model"], final(run)["model"], rtol=0, atol=0)

    code, said = maskrcnn("export", run, "--output", folder := tmp_path / "exported")
    assert code == 0 and ("only upright boxes" in said) == (name != "rf_detr_seg"), said
    theirs, processor = open_small(name, folder)
    assert tuple(theirs.config.id2label.values()) == CLASS_NAMES
    image = textured(SIDE, SIDE)
    with torch.no_grad():
        output = theirs(**processor(image, return_tensors="pt"))
    (wanted,) = processor.post_process_object_detection(output, 0)
    for model in (run, folder):
        found = Detector.load(model, {"DTYPE": "float32"}).predict(image, 0)
        np.testing.assert_allclose(
            found.scores, wanted["scores"].sort(descending=True)[0], atol=1e-5
        )

    code, said = maskrcnn("export", run, "--output", file := tmp_path / "model.onnx")
    assert code == 0, said
    eager = Detector.load(run, {"DTYPE": "float32"}).predict(image, 0)
    exported = Detector.load(file).predict(image, 0)
    np.testing.assert_allclose(exported.scores, eager.scores, atol=1e-4)
    assert eager.masks.any()
    assert exported.masks.sum() == pytest.approx(eager.masks.sum(), rel=0.01)


@pytest.mark.parametrize("name", ["detr", "rt_detr", "deimv2", "rf_detr_seg"])
def test_onnx(maskrcnn, small, tmp_path, name):
    code, said = maskrcnn("export", small(name), "--output", file := tmp_path / "model.onnx")
    assert code == 0, said
    image = textured(SIDE, SIDE)
    eager, exported = (Detector.load(m).predict(image, 0) for m in (small(name), file))
    assert exported.class_names == eager.class_names and set(eager.class_names) <= set(NAMES)
    np.testing.assert_allclose(exported.boxes, eager.boxes, atol=0.1)
    if eager.masks is not None:
        assert (exported.masks != eager.masks).mean() < 1e-3


RANKS = """
import sys, torch
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.engine.distributed import process_group
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.runs.train import carry_out
from maskrcnn_benchmark.utils import comm

output, starts, *words = sys.argv[1:]
with process_group("cpu", 0) as distributed:
    for number, start in enumerate(starts.split(",")):
        given = [*words, "MODEL.WEIGHT", start, "OUTPUT_DIR", f"{output}/{number}"]
        model = carry_out(Plan(Request(overrides=given)), 0, distributed)
        own = torch.cat([p.detach().flatten() for p in model.parameters()])
        assert own.isfinite().all() and torch.equal(*comm.all_gather(own))
"""


def test_two_ranks(small, data, tmp_path):
    """One image a rank, so that one has no objects; and test batches that differ in number."""
    (script := tmp_path / "ranks.py").write_text(RANKS)
    sets = [f"('{data}/annotations/instances_{split}.json',)" for split in ("train", "val")]
    words = [*SHORT, "DATASETS.TRAIN", sets[0], "DATASETS.TEST", sets[1], "SOLVER.TEST_PERIOD", 3]
    words += ["SOLVER.IMS_PER_BATCH", 2, "TEST.IMS_PER_BATCH", 2]
    launch(script, tmp_path, ",".join(str(small(name)) for name in TYPES), *words)
    for number in range(len(TYPES)):
        assert final(tmp_path / str(number))["config"]["SOLVER.OPTIMIZER"] == "adamw"
        assert 0 <= results(tmp_path / str(number))["bbox"]["AP"] <= 1


@pytest.mark.parametrize("name", ["rt_detr", "d_fine", "rf_detr_seg"])
def test_mixed_precision(maskrcnn, small, data, tmp_path, name):
    words = ["MODEL.WEIGHT", small(name), *SHORT, "DTYPE", "bfloat16", "OUTPUT_DIR", tmp_path]
    code, said = maskrcnn("train", "--data", data, *words, "SOLVER.MAX_ITER", 2)
    assert code == 0 and "in bfloat16" in said, said
    assert all(tensor.isfinite().all() for tensor in final(tmp_path)["model"].values())


@pytest.mark.parametrize("name", TYPES)
def test_it_learns_a_few_images_from_scratch(maskrcnn, name, tmp_path):
    write_shapes(tmp_path, 2, 1, SIDE)
    own = {"dropout": 0.0, "decoder_layers": 2}
    words = ["MODEL.WEIGHT", save_small(name, tmp_path / "start", shaken=False, **own), *SHORT]
    words += ["OUTPUT_DIR", tmp_path / "run", "MODEL.HUB.NUM_CLASSES", 5, "SAVE_CHECKPOINTS", False]
    for key in ("DATASETS.TRAIN", "DATASETS.TEST"):
        words += [key, f"('{tmp_path}/annotations/instances_train.json',)"]
    words += ["SOLVER.MAX_ITER", 600 if name.startswith("rf_detr") else 300]
    words += ["SOLVER.BASE_LR", 0.002, "SOLVER.IMS_PER_BATCH", 2, "INPUT.SCALE_JITTER", (1, 1)]
    words += ["SOLVER.BACKBONE_LR_FACTOR", 0.5, "SOLVER.LR_FACTORS", ()]
    words += ["MODEL.MASK_ON", True, "MODEL.HEADS.CHANNELS", 16]
    for key in ("BRIGHTNESS", "CONTRAST", "SATURATION", "HORIZONTAL_FLIP_PROB_TRAIN"):
        words += [f"INPUT.{key}", 0]
    code, said = maskrcnn("train", *words)
    assert code == 0, said
    scores = results(tmp_path / "run")
    assert scores.keys() == {"bbox", "segm"}
    assert all(metrics["AP50"] > 0.8 for metrics in scores.values()), said
