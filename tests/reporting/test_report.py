import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from reports import Page
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import tiny_config, tiny_data

from maskrcnn_benchmark.data.datasets import COCODataset
from maskrcnn_benchmark.data.rle import compress
from maskrcnn_benchmark.engine import report
from maskrcnn_benchmark.engine.training import train
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.reporting import charts, review
from maskrcnn_benchmark.reporting.history import write_summary
from maskrcnn_benchmark.reporting.pictures import truth_and_prediction
from maskrcnn_benchmark.reporting.saved_run import SavedRun

HOSTILE = ['"><script>alert(1)</script>', "' onload='x' {{ 7 * 7 }}", "</svg></style>猫 &amp;"]
HOSTILE_FILE = '"><img src=x onerror=alert(1)>.png'
ANALYSIS = {"Errors by kind", "Confusion matrix", "Precision by recall", "Worst images"}
DATA = {"Training samples", "Data check"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run on data whose names are markup."""
    root = tmp_path_factory.mktemp("report")
    data = tiny_data(root / "data", 4, 2)
    for (path,) in data.values():
        content = json.loads(Path(path).read_text())
        for category, name in zip(content["categories"], HOSTILE):
            category["name"] = name
        image = COCODataset(path, None, False).table.image_path(0)
        image.rename(image.with_name(HOSTILE_FILE))
        first = content["images"][0]
        first["file_name"] = first["file_name"].replace(image.name, HOSTILE_FILE)
        Path(path).write_text(json.dumps(content))
    settings = {"OUTPUT_DIR": str(root / "run"), "SOLVER.MAX_ITER": 2, "SAVE_CHECKPOINTS": False}
    train(tiny_config(settings=data | settings), 0, False)
    return root / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "<b>run")


@pytest.mark.slow
def test_training_ends_with_a_whole_report_in_which_names_stay_text(finished):
    page = Page(finished)
    titles = ANALYSIS | DATA | {"Loss", "Scores on val", "Where the time went"}
    assert page.has(titles) == titles and "left out" not in page.text
    assert set(HOSTILE) <= set(page.texts) and HOSTILE_FILE in page.text
    assert "script" not in page.tags
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    links = [value for name, value in page.attributes if name in ("src", "href")]
    assert links and all(link.startswith(("#", "data:image/jpeg;base64,")) for link in links)


@pytest.mark.slow
def test_tensorboard_gets_the_classes_and_pictures(finished):
    events = EventAccumulator(str(finished / "tensorboard")).Reload()
    assert [image.step for image in events.Images("val/truth_and_prediction_1")] == [2]
    scores = json.loads((finished / "summary.json").read_text())["results"]["val"]["segm"]
    classes = [tag for tag in events.Tags()["scalars"] if tag.startswith("val/segm_classes/")]
    assert len(classes) == sum(name.startswith("AP/") for name in scores) > 0


@pytest.mark.slow
def test_the_command_runs_no_code_of_the_folder(run, maskrcnn):
    (run / "catalog.py").write_text(f"open({str(run / 'ran')!r}, 'w')")
    lines = (run / "config.yml").read_text().splitlines()
    lines = [line for line in lines if not line.startswith("PATHS_CATALOG")]
    text = "\n".join([*lines, f"PATHS_CATALOG: {run / 'catalog.py'}", "OWN_KEY: 1"])
    (run / "config.yml").write_text(text.replace("  TRAIN:\n", "  TRAIN:\n  - own_name\n"))
    for path in [*run.rglob("*.pth"), run / "report.html"]:
        path.write_bytes(b"")
    assert maskrcnn("report", run) == (0, f"The report is {run / 'report.html'}\n")
    page = Page(run)
    assert not (run / "ran").exists() and page.has(ANALYSIS) and "own_name" in page.text
    assert "<b>run" in page.texts


@pytest.mark.slow
@pytest.mark.parametrize("content", [None, b'[{"\xff', b'{"seconds": 1}'])
@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("summary.json", {"Where the time went"}),
        ("metrics.jsonl", {"Loss"}),
        ("config.yml", ANALYSIS | DATA),
        ("inference/val/bbox.json", ANALYSIS),
        ("inference/val/segm.json", {"Worst images"}),
    ],
)
def test_a_missing_or_damaged_file_costs_only_its_sections(run, name, lost, content):
    (run / name).unlink()
    if content is not None:
        (run / name).write_bytes(content)
    report.write_report(run)
    titles = ANALYSIS | DATA | {"Loss", "Where the time went"}
    page = Page(run)
    assert page.has(titles) == titles - lost and "segm AP on val" in page.text


@pytest.mark.slow
def test_data_that_has_moved_is_named_and_can_be_pointed_to(run, finished, maskrcnn):
    config = run / "config.yml"
    config.write_text(config.read_text().replace("/data/", "/gone/"))
    report.write_report(run)
    page = Page(run)
    assert page.has(ANALYSIS | {"Loss"}) == {"Loss"} and "/gone/" in page.text
    moved = finished.parent / "data/annotations/instances_val.json"
    assert maskrcnn("report", run, "DATASETS.TEST", moved)[0] == 0
    assert Page(run).has(ANALYSIS) == ANALYSIS


@pytest.mark.slow
def test_bad_arguments_are_errors(run, maskrcnn):
    code, text = maskrcnn("report", run / "inference")
    assert code == 2 and "Name the OUTPUT_DIR" in text
    code, text = maskrcnn("report", run, "DATASETS.TESTS", "x")
    assert code == 2 and "DATASETS.TESTS" in text


@pytest.mark.slow
def test_a_later_test_and_later_training_replace_a_format_1_summary(run):
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(
        json.dumps({k: summary[k] for k in summary.keys() - {"best"}})
    )
    tested = {"weights": "best.pth", "results": {"bbox": {"AP": 0.789}}}
    (run / "inference/val/results.json").write_text(json.dumps(tested))
    report.write_report(run)
    assert "0.789 bbox AP" in Page(run).text and "Of best.pth" in Page(run).text
    with open(run / "metrics.jsonl", "a") as file:
        file.write('{"iteration": 9, "val/bbox/AP": 0.456}\n{"iteration": 10, "lo')
    report.write_report(run)
    assert "0.456 bbox AP" in Page(run).text and "Unfinished after 9 steps" in Page(run).text


@pytest.mark.parametrize("rows_are_newer", [False, True])
def test_the_files_times_do_not_choose_the_scores(tmp_path, rows_are_newer):
    def log(*rows):
        with open(tmp_path / "metrics.jsonl", "a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def shown():
        seconds = 4e9 if rows_are_newer else 0
        os.utime(tmp_path / "metrics.jsonl", (seconds, seconds))
        saved = SavedRun(tmp_path)
        return bool(saved.summary), {one.name: one.metrics["bbox"]["AP"] for one in saved.sets}

    # The scores of step 4 came late, and the run went back to it. Another set was tested then.
    log({"iteration": 4, "val/bbox/AP": 0.5}, {"iteration": 6, "loss": 1})
    summary = {"iteration": 4, "results": {"val": {"bbox": {"AP": 0.5}}}, "best": {}}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert shown() == (True, {"val": 0.5})
    write_summary(tmp_path, **summary)
    (tmp_path / "inference/new").mkdir(parents=True)
    tested = {"weights": "a.pth", "logged_step": 6, "results": {"bbox": {"AP": 0.25}}}
    (tmp_path / "inference/new/results.json").write_text(json.dumps(tested))
    assert shown() == (True, {"val": 0.5, "new": 0.25})
    log({"iteration": 8, "loss": 1})
    assert shown() == (False, {"val": 0.5})


def test_a_classifier_gets_its_scores_and_curves(tmp_path):
    rows = [{"iteration": n, "loss": 1 / n, "val/classification/top1": n / 8} for n in (1, 2)]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report.write_report(tmp_path)
    page = Page(tmp_path)
    assert "0.250 classification top1 on val" in page.text and page.has({"Scores on val"})


def test_many_classes_and_images_are_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(review, "MOST_IMAGES", 100)
    ids, box = range(1, 1001), [1, 1, 5, 5]
    Image.new("RGB", (8, 8)).save(tmp_path / "1.png")
    truth = {
        "images": [{"id": n, "file_name": "1.png", "width": 8, "height": 8} for n in ids],
        "categories": [{"id": n, "name": f"kind {n}"} for n in ids],
        "annotations": [{"id": n, "image_id": n, "category_id": n, "bbox": box} for n in ids],
    }
    found = [{"image_id": n, "category_id": n | 1, "bbox": box, "score": 0.9} for n in ids[:-1]]
    results = {"val": {"bbox": {"AP": 0.5} | {f"AP/kind {n}": n % 2 for n in ids}}}
    (tmp_path / "inference/val").mkdir(parents=True)
    files = {"val.json": truth, "inference/val/bbox.json": found}
    files["config.yml"] = {"DATASETS": {"TEST": [str(tmp_path / "val.json")]}}
    for name, content in (files | {"summary.json": {"results": results}}).items():
        (tmp_path / name).write_text(json.dumps(content))
    page = Page(report.write_report(tmp_path).parent)
    assert "sample of 100 of the 1,000 images" in page.text and "A sample was checked" in page.text
    assert "The 15 commonest classes" in page.text and "Taken for" in page.text
    assert (tmp_path / "report.html").stat().st_size < 1e6


@pytest.mark.slow
def test_a_voc_run_keeps_its_boxes_for_the_analysis(shared, tmp_path):
    for part in ("Annotations", "JPEGImages"):
        (tmp_path / part).symlink_to(next(shared("data/bccd_voc").rglob(part)))
    split = tmp_path / "ImageSets/Main/val.txt"
    split.parent.mkdir(parents=True)
    split.write_text("\n".join(p.stem for p in sorted((tmp_path / "Annotations").iterdir())[:2]))
    settings = {"DATASETS.TRAIN": [str(split)], "DATASETS.TEST": [str(split)]}
    settings |= {"OUTPUT_DIR": str(tmp_path / "run"), "SOLVER.MAX_ITER": 1, "MODEL.MASK_ON": False}
    train(tiny_config(settings=settings), 0, False)
    assert Page(tmp_path / "run").has(ANALYSIS) == ANALYSIS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "analysed"),
    [("retinanet/retinanet_R-50-FPN_1x", True), ("rpn", False), ("pose", True)],
)
def test_other_models(name, analysed, tmp_path):
    settings = tiny_data(tmp_path / "data", 2, 2) | {"MODEL.MASK_ON": False, "SOLVER.MAX_ITER": 1}
    settings |= {"OUTPUT_DIR": str(tmp_path / "run"), "MODEL.RPN_ONLY": name != "pose"}
    if name == "pose":
        settings |= {"MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES": 2}
        for path in (tmp_path / "data/annotations").iterdir():
            content = json.loads(path.read_text())
            for one in content["annotations"]:
                x, y, width, height = one["bbox"]
                one["keypoints"] = [x + 1, y + 1, 2, x + width / 2, y + height / 2, 2]
            for category in content["categories"]:
                category["keypoints"] = ["corner", "middle"]
            path.write_text(json.dumps(content))
    names = {"rpn": "e2e_mask_rcnn_R_18_FPN_1x", "pose": "e2e_keypoint_rcnn_R_50_FPN_1x"}
    train(tiny_config(names.get(name, name), settings), 0, False)
    page = Page(tmp_path / "run")
    assert page.has(ANALYSIS | DATA) == (ANALYSIS | DATA if analysed else DATA)
    assert page.has({"Scores on val"}) and "left out" not in page.text


@pytest.mark.slow
def test_a_fault_in_the_report_does_not_fail_the_run(shapes, tmp_path):
    (tmp_path / "report.html").mkdir()
    cfg = tiny_config(settings=shapes | {"OUTPUT_DIR": str(tmp_path), "SOLVER.MAX_ITER": 1})
    train(cfg, 0, False, skip_test=True)
    assert "report.html was not written" in (tmp_path / "log.txt").read_text()
    (tmp_path / "report.html").rmdir()
    page = Page(report.write_report(tmp_path).parent)
    assert "has not been evaluated" in page.text and page.has(DATA | ANALYSIS) == DATA


def test_a_predicted_mask_is_drawn_where_it_is(tmp_path):
    Image.new("RGB", (1024, 600)).save(tmp_path / "1.png")
    truth = {"images": [{"id": 1, "file_name": "1.png", "width": 1024, "height": 600}]}
    truth |= {"categories": [{"id": 1, "name": "a"}], "annotations": []}
    (tmp_path / "val.json").write_text(json.dumps(truth))
    mask = np.zeros((600, 1024), bool)
    mask[300:500, 600:700] = True
    found = Detections(np.array([[0.0, 0, 9, 9]]), np.ones(1), np.ones(1, int), [compress(mask)])
    table = COCODataset(str(tmp_path / "val.json"), None, False).table
    blank, drawn = truth_and_prediction(table, 0, found, 0.5)
    assert not blank.any() and drawn[150:250, 300:350].any(axis=2).all()
    drawn[148:252, 298:352] = 0
    assert not drawn[50:].any()


@pytest.mark.parametrize("values", [[0], [1e-9, 3e-9], [-2, 1e12], [1, np.nan], range(10_000)])
def test_charts_stay_in_their_frame(values):
    chart = charts.line_chart("", "", {"a": enumerate(values)})
    x, y = np.array(chart.lines[0].points).T
    assert len(x) <= 300 and 2 <= len(chart.y_ticks) <= 7
    assert charts.LEFT <= x.min() <= x.max() <= charts.RIGHT
    assert charts.TOP <= y.min() <= y.max() <= charts.BOTTOM
    assert len(x) == 1 or (x[0] < x[-1] and y[0] > y[-1])
