import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from reports import RELEASE, Page, data_set, detections, square

from maskrcnn_benchmark.evaluation.coco_format import collect_results
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.reporting.comparison import compare
from maskrcnn_benchmark.reporting.resampling import Matches, resampled


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_resampled_ap_is_the_scorers_on_the_repeated_images():
    rng = np.random.default_rng(0)
    crowd = 1, [0, 500, 400, 400], True
    truth = [[(rng.integers(1, 3), square(100 * k)) for k in range(n % 4)] for n in range(8)]
    truth = [[*image, crowd] for image in truth]
    truth[0].append((3, square(0)))  # Some samples lack this class, which is never detected.
    places = [square(100 * k, y) for k in range(3) for y in (0, 0, 600)]
    found = [
        detections(*((rng.integers(1, 3), p + rng.uniform(0, 9, 4), rng.random()) for p in places))
        for _ in truth
    ]
    dataset, rows = data_set(truth, 3), np.array([6, 0, 1, 2, 3, 5])
    matches = Matches(dataset, collect_results(dataset, found, "bbox"), 100)
    counts = resampled(len(rows))[:12]
    expected = []
    for drawn in (np.repeat(rows, own) for own in counts):
        copies = data_set([truth[row] for row in drawn], 3), [found[row] for row in drawn]
        expected.append(score(*copies, ["bbox"]).metrics["bbox"]["AP"])
    assert counts.max() > 2 and len(set(expected)) > 9
    np.testing.assert_allclose(matches.average_precision(rows, counts), expected, atol=1e-12)


@pytest.fixture
def scored(maskrcnn):
    """Make the folder of a test on numbered images, in some of which the object is found."""

    def make(name, finds, images=range(30), moved=(), class_name="cell", words=()):
        Path(data := f"{name}_data").mkdir()
        labels = {"categories": [{"id": 1, "name": class_name}], "images": [], "annotations": []}
        results = []
        for id, n in enumerate(images, 1):
            Image.new("L", (64, 64), n).save(f"{data}/{name}{id}.png")
            labels["images"] += [
                {"id": id, "file_name": f"{name}{id}.png", "width": 64, "height": 64}
            ]
            one = {"image_id": id, "category_id": 1, "bbox": square(int(n in moved))}
            labels["annotations"].append(one | {"id": id})
            results += [one | {"score": 0.5 + n / 100}] if n in finds else []
        Path(data, "val.json").write_text(json.dumps(labels))
        Path("found.json").write_text(json.dumps(results))
        words = "--output", name, "DATASETS.TEST", Path(data, "val.json").absolute(), *words
        assert maskrcnn("test", "--results", "found.json", *words)[0] == 0
        return name

    return make


@pytest.mark.slow
def test_differences_are_told_from_chance_on_images_paired_by_content(scored, maskrcnn):
    scored("A", range(15))
    scored("B", range(28), images=range(29, -1, -1), words=("SOLVER.BASE_LR", 0.125))
    scored("C", range(12, 29))
    scored("D", range(10))
    before = Path("A/report.html").read_bytes()
    code, text = maskrcnn("report", "A", "B", "C", "D", "--output", "A")
    assert code == 0 and Path("A/report.html").read_bytes() == before
    assert "B against A, on 30 images: bbox AP +0.426" in text and "differ," not in text
    page = Page(Path("A"), "comparison.html")
    assert "+0.426 bbox AP Better, beyond" in page.text and "cell 0.505 0.931 +0.426" in page.text
    assert "SOLVER.BASE_LR 0.001 0.125 0.001" in page.text and "OUTPUT_DIR" not in page.text

    better, level, worse = compare(list("ABCD")).sets[0].differences
    assert better.low > 0 and level.low < 0 < level.high and not level.is_clear
    # D loses 5 images of A's, which only a paired test tells from chance.
    assert worse.is_clear and worse.verdict.startswith("worse")
    assert worse == compare(["A", "D"]).sets[0].differences[0]


@pytest.mark.slow
def test_other_images_or_labels_are_named_and_left_out(scored):
    scored("a", range(15))
    scored("b", range(15), images=range(5, 40), moved=[6, 7])
    scored("c", range(15), class_name="<i>other")
    page = compare(["a", "b", "c"])
    (one,) = page.sets
    assert "30 and 35 images, 25 are in both, and 2 of those have other labels" in one.notes[0]
    assert "30 are in both, and 30 of those have other labels" in one.notes[1]
    assert [(d.name, d.images, d.value) for d in one.differences] == [("b", 23, 0)]
    page.write(".")
    text = Page(Path(), "comparison.html").text.replace("\N{EN DASH}", "-")
    assert "cell 0.505 0.287 - <i>other - - 0.505" in text

    labels = Path("b_data/val.json")
    labels.write_text(labels.read_text().replace("50]", "49]"))
    (one,) = compare(["a", "b"]).sets
    assert not one.differences and "changed since" in one.notes[0] and "differ" in one.notes[1]


def test_runs_of_the_release_beside_unfinished_ones_and_classifiers(maskrcnn):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    shutil.copytree("run", "later/run")
    Path("later/run/summary.json").unlink()
    for name, row in {"new": {"loss": 1}, "sorter": {"val/classification/top1": 0.5}}.items():
        Path(name).mkdir()
        Path(name, "metrics.jsonl").write_text(json.dumps(row | {"iteration": 1}))
    assert maskrcnn("report", "new", "run", "later/run", "sorter")[0] == 0
    text = Page(Path(), "comparison.html").text
    assert "+0.000 segm AP Too few images to tell" in text and "later/run unfinished 300" in text
    assert "new has not been evaluated" in text and "have no task in common" in text
    assert "segm AP on val" in text and not list(Path().rglob("report.html"))

    labels = Path("shapes/annotations/instances_val.json")
    content = json.loads(labels.read_text())
    for one in content["annotations"]:
        one["category_id"] = content["categories"][0]["id"]
    labels.write_text(json.dumps(content))
    assert "labels seem to have changed" in maskrcnn("report", "run", "later/run")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "./a/"], "the same run"),
        (["a", "gone"], "gone has neither"),
        (["a", "b", "--output", "a/report.html"], "Name a folder"),
        (["a", "--output", "out"], "for comparing"),
        (["a", "b", "NO.KEY", "1"], "NO.KEY"),
    ],
)
def test_bad_arguments_are_errors(maskrcnn, words, message):
    for name in "ab":
        Path(name).mkdir()
        Path(name, "metrics.jsonl").touch()
    code, text = maskrcnn("report", *words)
    assert code == 2 and message in text and not list(Path().rglob("*.html"))
