"""Score a model or a file of results, and write the scores apart from any run's own."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from maskrcnn_benchmark.config import Config, publish
from maskrcnn_benchmark.config.settings import Request
from maskrcnn_benchmark.data.catalog import build_datasets, dataset_names
from maskrcnn_benchmark.data.given_data import Data, name_given_classes, with_test_data
from maskrcnn_benchmark.data.record import DataRecord, count_trained, record_of
from maskrcnn_benchmark.engine.evaluator import Evaluator, Results, build_evaluator
from maskrcnn_benchmark.engine.training_labels import detecting_for_test
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results_file import read_results, record_behind
from maskrcnn_benchmark.evaluation.scoring import score, scoring_options
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.predicting.runners import Model
from maskrcnn_benchmark.reporting.history import (
    LOGGED_STEP,
    TESTED,
    History,
    write_summary,
)
from maskrcnn_benchmark.reporting.pages import is_own_page
from maskrcnn_benchmark.reporting.report import report_on_run
from maskrcnn_benchmark.utils import comm, run_files
from maskrcnn_benchmark.utils.devices import select_device
from maskrcnn_benchmark.utils.miscellaneous import save_config
from maskrcnn_benchmark.utils.outputs import (
    UNFINISHED,
    WRITTEN_LIST,
    IsOurs,
    is_free,
    publishing_folder,
)
from maskrcnn_benchmark.weights.run_folder import RunFolder
from maskrcnn_benchmark.weights.trained import Trained

logger = logging.getLogger("maskrcnn_benchmark")


@dataclass(frozen=True)
class Scoring:
    """One `maskrcnn test`, apart from the thing that it scores. All ranks must take part."""

    request: Request
    """The config file and the overrides, as far as they can be merged without the model."""
    overrides: Sequence[object]
    """All of the user's overrides."""
    data: Data | None
    """The data to score on, in place of the model's own."""
    output: str | None
    """The folder for the results. Without one, a new folder is chosen."""
    label_images: int | None
    """How many training images the report searches for label errors."""
    runtime: str | None = None
    """What runs an ONNX file, if not onnxruntime on the CPU."""

    def score_model(
        self, model_name: str | None, local_rank: int, distributed: bool, is_named: bool
    ) -> None:
        """Score the model of this name, or else the config's, as the original's command does.

        `is_named` says that the name was given as MODEL, and not by the original's flag.
        """
        given_folder = self.request.settings.cfg.OUTPUT_DIR
        cfg, model, source, device = self._load(model_name, local_rank if distributed else None)
        record = record_of(model)
        cfg = self._with_data(cfg, record)
        evaluator = build_evaluator(cfg, model, device, distributed)

        # The original's command writes to OUTPUT_DIR/inference, unless a run's results are there.
        has_folder = self.request.file or given_folder != "." or not model_name
        is_originals = has_folder and not is_named and not self.output
        scored_by_run = History(Path(given_folder)).latest_scores()
        if is_originals and scored_by_run.keys().isdisjoint(dataset_names(cfg, False)):
            _score_in_place(evaluator, model, source, Path(cfg.OUTPUT_DIR))
            return
        beside = Path(given_folder) if given_folder != "." else Path(source).parent
        output = self._output_folder(Path("runs") if "://" in source else beside)
        with _publishing(output, [Path(source)], _is_earlier_result(output)) as drafts:
            evaluator.write_to(str(drafts))
            results = evaluator(model)
            if not comm.is_main_process():
                return
            _write_results(evaluator, results, source, 0)
            counts = count_trained(record, evaluator.datasets)
            cfg = _as_recorded(cfg, output)
            _write_records(
                cfg, drafts, record.with_scored(evaluator.datasets), source, results, counts
            )
            given = None if "DATASETS.TEST" in self.overrides[::2] else self.data
            detect = detecting_for_test(cfg, model, given, self.label_images)
            report_on_run(cfg, detect, self.label_images, drafts)

    def score_file(self, path: str) -> None:
        """Score a file of detections on the one data set that they belong to."""
        file = Path(path).expanduser()
        record = record_behind(file)
        cfg = self._with_data(self.request.settings.cfg, record)
        entries = dict(zip(dataset_names(cfg, False), cfg.DATASETS.TEST, strict=True))
        built = build_datasets(cfg, False, record=record, measures=True, needs_images=False)
        datasets: Any = dict(zip(entries, built, strict=True))
        name, detections, tasks = read_results(file, datasets)
        dataset = datasets[name]
        covered = sum(map(bool, detections))
        if 2 * covered < len(detections):
            logger.warning(
                "The file has detections in %d of the %d images. The others' objects count as "
                "missed",
                covered,
                len(detections),
            )
        intensities = dataset.table.intensity_range
        cfg = cfg.replaced({"DATASETS.TEST": [entries[name]], "INPUT.INTENSITY_RANGE": intensities})
        (shown,) = dataset_names(cfg, False)
        output = self._output_folder(Path("runs"))
        cfg = _as_recorded(cfg, output)
        with _publishing(output, [file], _is_earlier_result(output)) as drafts:
            folder = RunFolder(drafts).results(shown)
            scores = score(dataset, detections, tasks, folder, **scoring_options(cfg))
            counts = count_trained(record, {shown: dataset})
            record = record.with_scored({shown: dataset})
            _write_records(cfg, drafts, record, str(file), {shown: scores.metrics}, counts)
            report_on_run(cfg, None, self.label_images, drafts)

    def _load(
        self, model_name: str | None, local_rank: int | None
    ) -> tuple[Config, Model, str, torch.device]:
        """A model's config, the model, the name of its weights, and the device that it is on."""
        if model_name and model_name.lower().endswith(".onnx"):
            exported = ExportedModel(model_name, self.runtime)
            return exported.config_for(self.request), exported, model_name, torch.device("cpu")
        has_config = self.request.file or not model_name
        trained = Trained(model_name, self.request if has_config else None, self.overrides)
        publish(trained.cfg)
        device = select_device(trained.cfg.MODEL.DEVICE, local_rank)
        model = trained.build().to(device)
        name_given_classes(trained.cfg, model)
        return trained.cfg, model, trained.source, device

    def _with_data(self, cfg: Config, record: DataRecord) -> Config:
        """The config with the data to score on, for a model that has this record."""
        cfg = with_test_data(cfg, self.data, self.overrides, record)
        publish(cfg)
        return cfg

    def _output_folder(self, parent: Path) -> Path:
        """The folder that the user named, which must hold no run, or a new one in `parent`."""
        if not self.output:
            folders = (parent / f"scores_{number}" for number in count(1))
            return comm.broadcast(next(folder for folder in folders if is_free(folder)))
        folder = Path(self.output).expanduser()
        replaced = (*run_files.RECORDS, run_files.LAST_CHECKPOINT)
        taken = [name for name in replaced if (folder / name).exists()]
        is_of_test = _holds_test(folder) or (folder / UNFINISHED).exists()
        if comm.broadcast(bool(taken) and not is_of_test):
            raise InputError(
                f"{folder / taken[0]} is not from an earlier test, and would be replaced. "
                "Choose another --output."
            )
        return folder


def _score_in_place(evaluator: Evaluator, model: Model, source: str, folder: Path) -> None:
    """Replace the results in OUTPUT_DIR/inference, as the original's command does."""
    with ExitStack() as stack:
        sets = []
        for data in evaluator.sets:
            if data.folder:
                drafts = stack.enter_context(_publishing(Path(data.folder), [], _is_result_file))
                data = replace(data, folder=drafts)
            sets.append(data)
        evaluator.sets = sets
        results = evaluator(model)
        if comm.is_main_process():
            _write_results(evaluator, results, source, History(folder).last_step() or 0)


def _write_results(evaluator: Evaluator, results: Results, source: str, logged_step: int) -> None:
    """Write each test set's scores, with the weights' name and the folder's last logged step."""
    for data in evaluator.sets:
        if data.folder:
            content = {"weights": source, LOGGED_STEP: logged_step, "results": results[data.name]}
            Path(data.folder, run_files.TEST_RESULTS).write_text(json.dumps(content, indent=2))


@contextmanager
def _publishing(folder: Path, inputs: list[Path], is_ours: IsOurs) -> Iterator[Path]:
    """Yield a folder of drafts, which rank 0 then publishes as `folder`. All ranks must enter."""
    with ExitStack() as stack:
        drafts: Path | InputError | None = None
        if comm.is_main_process():
            try:
                drafts = stack.enter_context(publishing_folder(folder, None, inputs, is_ours))
            except InputError as error:
                drafts = error
        drafts = comm.broadcast(drafts)
        if not isinstance(drafts, Path):
            raise InputError(str(drafts))
        yield drafts


def _holds_test(folder: Path) -> bool:
    """Whether the folder holds the results of a test, and not a run."""
    return RunFolder(folder).summary_if_sound().get("status") == TESTED


def _is_result_file(file: Path) -> bool:
    """Whether the file is one that a test writes as a result."""
    return file.name in run_files.RESULT_FILES or file.parent.name == run_files.CITYSCAPES_SCORES


def _is_earlier_result(folder: Path) -> IsOurs:
    """A test for the files of an earlier scoring that the folder's list of written files lacks.

    `maskrcnn report` writes the report anew, and a copy of the folder may have lost the list.
    """
    holds_test = _holds_test(folder)
    has_list = (folder / WRITTEN_LIST).exists()

    def is_ours(file: Path) -> bool:
        """Whether the folder holds an earlier test, and that test wrote this file."""
        if not holds_test:
            return False
        if file == RunFolder(folder).report:
            return is_own_page(file)
        is_record = file.parent == folder and file.name in run_files.RECORDS
        is_result = file.is_relative_to(RunFolder(folder).inference) and _is_result_file(file)
        return not has_list and (is_record or is_result)

    return is_ours


def _as_recorded(cfg: Config, output: Path) -> Config:
    """The config as a test's folder keeps it. Training data is named only to repeat a hold-out."""
    training = cfg.DATASETS.TRAIN if cfg.DATASETS.HOLD_OUT else ()
    return cfg.replaced({"OUTPUT_DIR": str(output), "DATASETS.TRAIN": training})


def _write_records(
    cfg: Config,
    drafts: Path,
    record: DataRecord,
    source: str,
    results: Results,
    trained_images: dict[str, int],
) -> None:
    """Write a test's config, its record of the data, and its summary."""
    save_config(cfg, RunFolder(drafts).config)
    record.write(str(drafts))
    write_summary(
        drafts, status=TESTED, model=source, results=results, trained_images=trained_images
    )
