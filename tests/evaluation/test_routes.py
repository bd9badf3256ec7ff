"""The same detections get the same AP, whichever way they come to be scored."""

import json
import shutil
from pathlib import Path

import pytest
from tiny import tiny_config

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.reporting.history import read_summary
from maskrcnn_benchmark.reporting.saved_run import SavedRun

pytestmark = pytest.mark.slow


def figures(results):
    """The APs of the only data set, for all classes together and for each."""
    (tasks,) = results.values()
    return {
        (task, name.lower()): value
        for task, metrics in tasks.items()
        for name, value in metrics.items()
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory, shapes):
    """A run that held images out of data whose labels its weights partly find.

    The labels are some detections of the starting weights, which training at this rate keeps.
    """
    folder = tmp_path_factory.mktemp("routes")
    still = {"SOLVER.BASE_LR": 1e-12, "SOLVER.MAX_ITER": 2, "TEST.IMS_PER_BATCH": 1}
    start = {"DATASETS.TRAIN": shapes["DATASETS.TEST"], "OUTPUT_DIR": str(folder / "start")}
    train(tiny_config(settings=still | start), 0, False, skip_test=True)
    detector = Detector.load(folder / "start")

    source = Path(shapes["DATASETS.TRAIN"][0])
    content = json.loads(source.read_text()) | {"annotations": []}
    shutil.copytree(source.parents[1] / "train", folder / "data")
    for image in content["images"]:
        found = detector.predict(folder / "data" / image["file_name"], threshold=0)
        for record in found[found.areas > 0][1::2].to_coco(image["id"]):
            fields = ("image_id", "category_id", "bbox", "segmentation")
            content["annotations"].append({field: record[field] for field in fields})
    (labels := folder / "data/annotations.json").write_text(json.dumps(content))

    settings = {
        "MODEL.WEIGHT": str(folder / "start/model_final.pth"),
        "DATASETS.TRAIN": (str(labels),),
        "DATASETS.TEST": (str(labels),),
        "DATASETS.HOLD_OUT": 0.4,
        "SOLVER.EVALUATIONS": 2,
        "SOLVER.KEEP_BEST": True,
        "OUTPUT_DIR": str(folder / "run"),
    }
    train(tiny_config(settings=still | settings), 0, False)
    return folder / "run"


@pytest.fixture
def tested(maskrcnn, tmp_path):
    """Gives the figures of `maskrcnn test`, which its report must show too."""

    def test(name, *arguments):
        code, text = maskrcnn("test", *arguments, "--output", tmp_path / name, "--label-images", 0)
        assert code == 0, text
        found = figures(read_summary(tmp_path / name)["results"])
        (reported,) = SavedRun(tmp_path / name).sets
        assert figures({name: reported.metrics}) == found
        page = (tmp_path / name / "report.html").read_text()
        assert "The analysis of errors is left out" not in page
        return found

    return test


def test_held_out_images_score_as_in_validation(run, tested, tmp_path):
    data = run.with_name("data")
    expected = figures(read_summary(run)["best"])
    assert 0.05 < expected["bbox", "ap"] < 0.95 and 0.05 < expected["segm", "ap"] < 0.95
    assert figures({"val": SavedRun(run).sets[0].metrics}) == expected
    assert figures(Detector.load(run).evaluate()) == expected
    assert figures(Detector.load(run).evaluate(data)) == expected
    assert tested("model", run, "--data", data) == expected
    (written,) = tmp_path.glob("model/inference/*/segm.json")
    assert tested("of test", "--results", written, "--data", data) == expected
    written = run / "inference/val/best/segm.json"
    assert tested("of validation", "--results", written, "--data", data) == expected


def test_new_labels_score_alike_in_another_spelling_and_numbering(run, tested, maskrcnn, tmp_path):
    """The data also lacks one of the model's classes, and the last route has no images."""
    data = shutil.copytree(run.with_name("data"), tmp_path / "data")
    content = json.loads((data / "annotations.json").read_text())
    detected = sorted({annotation["category_id"] for annotation in content["annotations"]})
    assert len(detected) > 1
    content["categories"] = [
        {"id": 50 - category["id"], "name": category["name"].upper()}
        for category in content["categories"]
        if category["id"] != detected[0]
    ]
    content["annotations"] = [
        annotation | {"category_id": 50 - annotation["category_id"]}
        for annotation in content["annotations"]
        if annotation["category_id"] != detected[0]
    ]
    (data / "annotations.json").unlink()
    (data / "instances_val.json").write_text(json.dumps(content))

    expected = tested("model", run, "--data", data)
    assert 0.05 < expected["bbox", "ap"] < 0.95
    assert figures(Detector.load(run).evaluate(data)) == expected
    written = tmp_path / "model/inference/val/segm.json"
    assert tested("of test", "--results", written, "--data", data) == expected
    options = "--output", tmp_path / "found", "--threshold", 0, "--no-pictures"
    assert maskrcnn("predict", run, data, *options)[0] == 0
    written = tmp_path / "found/predictions.json"
    assert tested("of predict", "--results", written, "--data", data) == expected
    for image in content["images"]:
        (data / image["file_name"]).unlink()
    assert tested("no images", "--results", written, "--data", data) == expected


@pytest.mark.parametrize("form", ["coco", "cvat", "label-studio", "labelme", "voc", "loose voc"])
def test_results_need_no_images_whose_sizes_the_labels_state(
    maskrcnn, tested, shapes, tmp_path, form
):
    source, data = Path(shapes["DATASETS.TEST"][0]), tmp_path / "data"
    assert maskrcnn("convert", source, "--format", form.split()[-1], "--output", data)[0] == 0
    if form == "loose voc":
        shutil.rmtree(data / "ImageSets")
    truth = json.loads(source.read_text())
    records = [annotation | {"score": 1} for annotation in truth["annotations"][::2]]
    (results := tmp_path / "results.json").write_text(json.dumps(truth | {"annotations": records}))
    expected = tested("with", "--results", results, "--data", data)
    assert 0.1 < expected["bbox", "ap"] < 0.9

    for image in list(data.rglob("*.jpg")):
        image.unlink()
    assert tested("without", "--results", results, "--data", data) == expected
    code, said = maskrcnn("check", data)
    assert code == 2 and "images are missing" in said, said
