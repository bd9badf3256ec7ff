"""A run's record stays true whatever its user does next."""

import gc
import hashlib
import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import final
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from noise_data import SMALL, label
from tiny import words

from maskrcnn_benchmark import Detector, fit
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data import record as records
from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.engine.loop import Trainer
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.runs import placing
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.resume import EarlierRun
from maskrcnn_benchmark.runs.train import refuse_replacing_data
from maskrcnn_benchmark.weights.trained import weights_at

FREE = ("log.txt", "report.html", ".lock")


def digests(folder, free=FREE):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name not in free)
    return {
        path.relative_to(folder): hashlib.sha256(path.read_bytes()).digest()
        for path in files
        if not path.relative_to(folder).parts[0].startswith("scores_")
    }


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def runs():
    return sorted(path.name for path in Path("runs").iterdir())


class Killed(BaseException):
    pass


@pytest.fixture
def train(maskrcnn, tmp_path, monkeypatch):
    """`train --data`, in an empty folder. It can be killed after a step."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MASKRCNN_CACHE", str(tmp_path / "cache"))

    def run(data, *more, killed_after=None, code=0):
        advance = Trainer._advance

        def dying(trainer, *arguments):
            if trainer.iteration == killed_after:
                raise Killed
            return advance(trainer, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "_advance", dying)
            try:
                got, text = maskrcnn("train", "--data", data, *words(SMALL), *more)
            except Killed:
                return ""
        assert got == code, text
        return text

    return run


@pytest.mark.slow
def test_a_finished_run_never_changes(train, maskrcnn):
    label("d", range(10))
    train("d")
    before = digests("runs/d")
    assert "already complete" in train("d")
    assert "goes to runs/d-2" in train("d", "SOLVER.BASE_LR", 0.01)
    assert "already complete" in train("d", "SOLVER.BASE_LR", 0.01)
    assert "already complete" in train("d")
    assert "BASE_LR 0.001 -> 0.01" in train(
        "d", "SOLVER.BASE_LR", 0.01, "OUTPUT_DIR", "runs/d", code=2
    )
    assert maskrcnn("train", "--config-file", "runs/d/config.yml")[0] == 0
    assert maskrcnn("train", "--config-file", "runs/d/config.yml", "SEED", 5)[0] == 2
    assert "newer run, runs/d-2" in maskrcnn("test", "runs/d")[1]
    assert maskrcnn("test", "--config-file", "runs/d/config.yml")[0] == 0
    assert "Choose another --output" in maskrcnn("test", "runs/d", "--output", "runs/d")[1]
    assert digests("runs/d") == before and runs() == ["d", "d-2"]
    assert final("runs/d-2")["config"]["SOLVER.BASE_LR"] == 0.01
    assert summary("runs/d/scores_1")["results"] == summary("runs/d")["best"]
    assert summary("runs/d/scores_2")["results"] == summary("runs/d")["results"]

    train("d", "SOLVER.MAX_ITER", 6)
    longer = {"iteration": 4, "key": "SOLVER.MAX_ITER", "old": 4, "new": 6}
    assert summary("runs/d")["changes"] == [longer] and summary("runs/d")["iteration"] == 6
    assert "After step 4" in Path("runs/d/report.html").read_text()


@pytest.mark.slow
def test_only_a_change_that_gives_steps_lengthens_a_run(train):
    label("d", range(10))
    train("d", "SOLVER.MAX_EPOCHS", 0.5)
    before = digests("runs/d")
    for change in (["SOLVER.PATIENCE", 0], ["SOLVER.MAX_MINUTES", 9], ["SOLVER.MAX_EPOCHS", 0.25]):
        assert "has finished" in train("d", *change, "OUTPUT_DIR", "runs/d", code=2)
    assert digests("runs/d") == before
    train("d", "SOLVER.MAX_EPOCHS", 1)
    assert summary("runs/d")["iteration"] == 4


@pytest.mark.slow
def test_a_run_that_stopped_early_is_finished(train, monkeypatch):
    falling = (("val/bbox/AP", 1 / n) for n in range(1, 99))
    monkeypatch.setattr(
        "maskrcnn_benchmark.engine.hooks.validation.main_score", lambda *_: next(falling)
    )
    label("d", range(10))
    command = "d", "SOLVER.EVALUATIONS", 4, "SOLVER.PATIENCE", 1, "OUTPUT_DIR", "run"
    train(*command)
    assert summary("run")["iteration"] == 2
    assert "set SOLVER.PATIENCE 0" in train(*command, "SOLVER.MAX_ITER", 8, code=2)
    train(*command, "SOLVER.PATIENCE", 0)
    assert summary("run")["iteration"] == 4


@pytest.mark.slow
def test_changes_that_cannot_take_effect_are_refused(train):
    label("d", range(10))
    train("d", killed_after=3)
    for change in (["SOLVER.MAX_ITER", 3], ["DATASETS.HOLD_OUT", 0.5]):
        assert "cannot take" in train("d", *change, "OUTPUT_DIR", "runs/d", code=2)


@pytest.mark.slow
def test_a_new_run_keeps_the_files_that_it_replaces(train):
    label("d", range(10))
    Path("mine").mkdir()
    for name in ("config.yml", "summary.json"):
        Path("mine", name).write_text("mine")
    train("d", "OUTPUT_DIR", "mine")
    assert [path.read_text() for path in Path("mine/earlier_run_1").iterdir()] == ["mine"] * 2


@pytest.mark.slow
def test_a_copied_run_resumes_from_its_own_files(train):
    label("d", range(10))
    train("d")
    shutil.copytree("runs/d", "copy", ignore=shutil.ignore_patterns("model_final.pth"))
    assert "from copy/model_0000004.pth" in train("d", "OUTPUT_DIR", "copy")


@pytest.mark.slow
def test_other_data_gets_another_folder(train, maskrcnn):
    label("a/data", range(10))
    label("b/data", range(10), box="0.4 0.4 0.5 0.5")
    train("a/data", killed_after=3)
    before = digests("runs/data")
    assert "a run on other data, so this one goes to runs/data-2" in train("b/data")
    assert "other training images" in train("b/data", "OUTPUT_DIR", "runs/data", code=2)
    label("a/data", [10])
    code, text = maskrcnn("train", "--config-file", "runs/data/config.yml")
    assert code == 2 and "other training images" in text and digests("runs/data") == before


@pytest.mark.slow
def test_choosing_a_folder_holds_no_tensors(train, monkeypatch):
    label("d", range(10))
    train("d", killed_after=3)
    tensors, held = [], []
    read, record = EarlierRun.at, placing._record

    def reading(folder, cfg):
        run = read(folder, cfg)
        tensors.extend(map(weakref.ref, run.checkpoint["model"].values()))
        return run

    def recording(cfg):
        gc.collect()
        held.append(sum(tensor() is not None for tensor in tensors))
        return record(cfg)

    monkeypatch.setattr(EarlierRun, "at", reading)
    monkeypatch.setattr(placing, "_record", recording)
    assert plan_for_data("d", None, words(SMALL)).cfg.OUTPUT_DIR == "runs/d"
    assert tensors and held == [0]


def test_a_run_never_replaces_its_data(tmp_path):
    labels = tmp_path / "labels.json"
    labels.write_text("{}")
    cfg = load_config(None, ["OUTPUT_DIR", str(tmp_path), "DATASETS.TEST", [str(labels)]])
    with pytest.raises(InputError, match="would replace the data's .*labels.json"):
        refuse_replacing_data(cfg)


@pytest.mark.slow
def test_moved_and_renamed_data_resumes_with_its_recipe_and_hold_out(train, maskrcnn):
    label("d", range(10))
    train("d", "SOLVER.WEIGHT_DECAY", 0.125, killed_after=3)
    held = DataRecord.read(Path("runs/d")).held_out
    shutil.rmtree("d")
    label("elsewhere/d", range(10), prefix="IMG_")
    command = "train", "--data", "elsewhere/d", "SOLVER.BASE_LR", 0.5e-3
    code, text = maskrcnn(*command)
    assert code == 0 and "Resuming after step 3" in text and runs() == ["d"]
    assert final("runs/d")["config"]["SOLVER.WEIGHT_DECAY"] == 0.125
    assert [(c["iteration"], c["key"]) for c in summary("runs/d")["changes"]] == [
        (3, "SOLVER.BASE_LR")
    ]
    assert DataRecord.read(Path("runs/d")).held_out == held and len(held) == 2 * 8
    assert "already complete" in maskrcnn(*command)[1]


@pytest.mark.slow
def test_trained_images_are_left_out_or_counted(train, maskrcnn):
    label("d", range(20))
    train("d")
    shutil.move("d", "moved")
    label("moved", range(20, 23))
    assert "dataset(7 images)" in maskrcnn("test", "runs/d", "--data", "moved", "--output", "a")[1]
    assert set(summary("a")["trained_images"].values()) == {0}
    text = maskrcnn("test", "runs/d", "--output", "b", "DATASETS.TEST", "./moved")[1]
    assert "16 of the 23 images" in text and list(summary("b")["trained_images"].values()) == [16]
    assert "16 of these images were trained on" in Path("b/report.html").read_text()
    assert "left out" not in Path("a/report.html").read_text()


@pytest.mark.slow
def test_a_run_folder_means_its_best_model(train, monkeypatch):
    scores = iter([0.9, 0.1])
    ranking = "maskrcnn_benchmark.engine.hooks.saving.main_score"
    monkeypatch.setattr(ranking, lambda *_: ("val/bbox/AP", next(scores)))
    label("d", range(10))
    detector = fit("d", overrides=SMALL)
    best = torch.load("runs/d/model_best.pth")
    assert (best["iteration"], summary("runs/d")["best_iteration"]) == (2, 2)
    assert detector.results == best["results"] == summary("runs/d")["best"]
    assert weights_at("runs/d").endswith("model_best.pth")
    for model in (detector.model, Detector.load("runs/d").model):
        assert all(torch.equal(v, best["model"][k]) for k, v in model.state_dict().items())
    page = Path("runs/d/report.html").read_text()
    assert "Of the best model, after step 2" in page and "left out" not in page


@pytest.mark.slow
def test_a_report_does_not_judge_detections_by_other_labels(train, maskrcnn):
    label("d", range(10))
    train("d")
    label("d", range(10), box="0.3 0.3 0.2 0.2")
    assert maskrcnn("report", "runs/d")[0] == 0
    assert "have changed since they were scored" in Path("runs/d/report.html").read_text()


@pytest.mark.slow
def test_a_results_file_is_scored(train, maskrcnn):
    label("d", range(3))
    found = [{"image_id": str(n), "file_name": f"{n}.png", "category_name": "0"} for n in (0, 1, 2)]
    found = [one | {"category_id": 0, "bbox": [16, 16, 32, 32], "score": 0.9} for one in found]
    Path("found.json").write_text(json.dumps(found))
    code, text = maskrcnn("test", "--results", "found.json", "--data", "d", "--output", "out")
    assert code == 0, text
    (metrics,) = summary("out")["results"].values()
    assert (
        metrics["bbox"]["AP"] == pytest.approx(1)
        and "Best images" in Path("out/report.html").read_text()
    )


@pytest.mark.parametrize("most_hashed", [5, 50_000])
@pytest.mark.parametrize("seed", range(4))
def test_added_images_never_move_others_across_the_hold_out(
    tmp_path, monkeypatch, most_hashed, seed
):
    monkeypatch.setattr(records, "MOST_HASHED", most_hashed)
    monkeypatch.setenv("MASKRCNN_CACHE", str(tmp_path / "cache"))
    entry, record, trained, held = str(tmp_path / "d"), DataRecord(), set(), set()
    cfg = load_config(None, ["DATASETS.TRAIN", [entry], "DATASETS.TEST", [entry]])
    cfg.DATASETS.HOLD_OUT = 0.2
    for count in (4, 5, 15, 15, 40):
        label(entry, range(count), seed=seed, prefix=f"{seed}_")
        sides = [build_dataset(cfg, entry, is_train, record=record) for is_train in (True, False)]
        now, out = (set(side.table.file_names) for side in sides)
        assert trained <= now and held <= out and abs(len(out) - count / 5) <= 1
        record, trained, held = DataRecord.of(sides[:1], sides[1:], record), now, out


@pytest.mark.slow
def test_a_short_budget_holds_out_few_images(train):
    label("d", range(300))
    shares = [
        plan_for_data(
            "d", None, [*words(SMALL), "SOLVER.MAX_MINUTES", minutes]
        ).cfg.DATASETS.HOLD_OUT
        for minutes in (0, 0.1, 10)
    ]
    assert shares == [0.2, 0.17, 0.2]


def test_hashes_are_cached_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKRCNN_CACHE", str(tmp_path / "cache"))
    read, digest = [], records.file_digest
    monkeypatch.setattr(records, "file_digest", lambda path: read.append(path) or digest(path))

    def fingerprint():
        dataset = build_dataset(load_config(), str(tmp_path / "d"), True)
        return DataRecord.of([dataset], [], DataRecord()).training

    label(tmp_path / "d", range(3))
    assert (first := fingerprint()) == fingerprint() and len(read) == 3
    label(tmp_path / "d", [1], seed="other")
    assert fingerprint() != first and len(read) == 4


@pytest.mark.slow
def test_a_run_of_format_1_keeps_its_hold_out_by_name(train, maskrcnn):
    label("d", range(10))
    train("d", killed_after=3)
    held = DataRecord.read(Path("runs/d")).held_out
    for path in Path("runs/d").glob("*.pth"):
        new = ("data_record", "commands", "results")
        old = {k: v for k, v in torch.load(path).items() if k not in new}
        torch.save(old | {"format_version": 1}, path)
    Path("runs/d/data_record.json").unlink()
    text = train("d")
    assert "Resuming after step 3" in text and "no record of its images" in text
    assert runs() == ["d"] and summary("runs/d")["trained_images"] == {}
    assert DataRecord.read(Path("runs/d")).held_out == held
    by_hash = sorted(range(10), key=lambda n: hashlib.sha256(f"{n}.png".encode()).digest())
    keys = {hashlib.sha256(Path(f"d/{n}.png").read_bytes()).digest()[:8] for n in by_hash[:2]}
    assert {held[:8], held[8:]} == keys


@pytest.mark.slow
def test_any_order_of_commands_keeps_records_and_files(train, maskrcnn, tmp_path, monkeypatch):
    class User(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            (home := tmp_path / f"user{len(list(tmp_path.iterdir()))}").mkdir()
            monkeypatch.chdir(home)
            self.data, self.count, self.finished = Path("first/d"), 8, {}
            self.trained, self.last = {}, ()
            label(self.data, range(self.count))
            self.files = digests(self.data)
            self.trains(0.001, False, None)

        def models(self):
            return sorted(path.parent for path in Path().glob("runs/*/model_best.pth"))

        @rule(
            rate=st.sampled_from([0.001, 0.002]),
            warm=st.booleans(),
            kill=st.sampled_from([None, 1, 3]),
        )
        def trains(self, rate, warm, kill):
            self.last = ["SOLVER.BASE_LR", rate]
            if warm and self.finished:
                self.last += ["MODEL.WEIGHT", max(self.finished) / "model_final.pth"]
            train(self.data, *self.last, killed_after=kill)

        @rule()
        def resumes(self):
            train(self.data, *self.last)

        @rule(more=st.integers(1, 6))
        def adds_labels(self, more):
            label(self.data, range(self.count, self.count + more))
            self.count, self.files = self.count + more, digests(self.data)

        @rule()
        def moves_the_data(self):
            self.data = self.data.parent.rename(f"{self.data.parent}_") / "d"

        @precondition(models)
        @rule(which=st.integers(0, 3))
        def tests(self, which):
            run = self.models()[which % len(self.models())]
            code, text = maskrcnn("test", run, "--data", self.data)
            assert code == 0 and "were trained on" not in text

        @precondition(models)
        @rule(into_the_data=st.booleans())
        def predicts(self, into_the_data):
            output = self.data if into_the_data else "found"
            code, _ = maskrcnn(
                "predict", self.models()[-1], self.data / "0.png", "--output", output
            )
            assert code == 2 * into_the_data

        @precondition(models)
        @rule()
        def reports(self):
            assert maskrcnn("report", self.models()[0])[0] == 0

        @invariant()
        def nothing_has_changed(self):
            assert digests(self.data) == self.files
            for path in Path().glob("runs/*/summary.json"):
                if summary(run := path.parent)["status"] == "completed":
                    assert self.finished.setdefault(run, digests(run)) == digests(run)
            assert all(summary(run)["status"] == "completed" for run in self.finished)

        @invariant()
        def no_hold_out_has_a_trained_image(self):
            for run in sorted(path.parent for path in Path().glob("runs/*/data_record.json")):
                record, cfg = DataRecord.read(run), load_config(run / "config.yml")
                held = set(np.frombuffer(record.held_out, "<u8"))
                self.trained[run] = self.trained.get(run, set()) | set(
                    np.frombuffer(record.trained, "<u8")
                )
                inherited = self.trained.get(Path(cfg.MODEL.WEIGHT).parent, set())
                assert held and held.isdisjoint(self.trained[run] | inherited)

    options = settings(
        max_examples=4,
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(User, settings=options)


@pytest.mark.slow
def test_a_run_keeps_its_stored_settings_when_its_recipe_improves(train):
    label("d", range(6))
    train("d", killed_after=2)
    for path in Path("runs/d").glob("*.pth"):
        checkpoint = torch.load(path)
        assert checkpoint["config"].pop("INPUT.FAST_TRAIN")
        torch.save(checkpoint | {"format_version": 1}, path)
    assert "Resuming after step 2" in train("d")
    assert torch.load("runs/d/model_final.pth")["config"]["INPUT.FAST_TRAIN"] is False
