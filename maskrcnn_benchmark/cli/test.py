"""`maskrcnn test`: score a model or a results file, apart from any run's own results."""

import json
import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from maskrcnn_benchmark.cli.arguments import KEY
from maskrcnn_benchmark.cli.runs import configure, launched
from maskrcnn_benchmark.config import Config, cfg
from maskrcnn_benchmark.data.catalog import build_datasets, dataset_names
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.given_data import choose_test_data, name_given_classes
from maskrcnn_benchmark.data.record import DataRecord, count_trained, record_of
from maskrcnn_benchmark.engine.evaluator import Evaluator, Results, build_evaluator
from maskrcnn_benchmark.engine.training_labels import detecting_for_test
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results_file import read_results, record_behind
from maskrcnn_benchmark.evaluation.scoring import score, scoring_options
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.predicting.predictor import Model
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
from maskrcnn_benchmark.weights.importers.detectron2 import own_config
from maskrcnn_benchmark.weights.run_folder import RunFolder
from maskrcnn_benchmark.weights.trained import Trained

logger = logging.getLogger("maskrcnn_benchmark")


def run(arguments: Namespace) -> None:
    words = arguments.opts
    is_model = words and (
        not KEY.fullmatch(words[0]) or (len(words) % 2 and os.path.exists(words[0]))
    )
    named = words.pop(0) if is_model else None
    if sum(map(bool, (named, arguments.ckpt, arguments.results))) > 1:
        raise InputError("Name one thing to score: MODEL, --ckpt or --results.")
    if not arguments.config_file and own_config(named or arguments.ckpt or "://"):
        # The other overrides may be in detectron2's spelling, which only that config knows.
        pairs = zip(words[::2], words[1::2])
        cfg.merge_from_other_cfg({k: v for k, v in pairs if k in ("MODEL.DEVICE", "OUTPUT_DIR")})
        config = cfg
    else:
        config = configure(arguments)
    with launched(config, arguments.local_rank, "") as distributed, reading_once():
        if not arguments.results:
            _score_model(arguments, config, named, distributed)
        elif distributed:
            raise InputError("--results runs no model. Start it as one process.")
        else:
            _score_file(arguments, config)


def _score_model(
    arguments: Namespace, config: Config, named: str | None, distributed: bool
) -> None:
    source, given_folder = named or arguments.ckpt, config.OUTPUT_DIR
    model: Any
    if source and source.lower().endswith(".onnx"):
        model, device = ExportedModel(source), torch.device("cpu")
        config = model.fit(config, arguments.opts)
    else:
        trained = Trained(
            source, config if arguments.config_file or not source else None, arguments.opts
        )
        config, source = trained.cfg, trained.source
        cfg.merge_from_other_cfg(config)
        device = select_device(config.MODEL.DEVICE, arguments.local_rank if distributed else None)
        name_given_classes(config, model := trained.build().to(device))
    record = record_of(model)
    _choose_data(arguments, config, record)

    # The original's command writes to OUTPUT_DIR/inference, unless a run's results are there.
    is_originals = not (named or arguments.output) and bool(
        arguments.config_file or given_folder != "." or not arguments.ckpt
    )
    own = History(Path(given_folder)).latest_scores().keys() & set(dataset_names(config, False))
    in_place = is_originals and not own
    evaluator = build_evaluator(config, model, device, distributed)
    if in_place:
        _score_in_place(evaluator, model, source, Path(config.OUTPUT_DIR))
        return
    beside = Path(given_folder) if given_folder != "." else Path(source).parent
    output = _output(arguments, Path("runs") if "://" in source else beside)
    with _publishing(output, [Path(source)], _is_earlier_result(output)) as drafts:
        evaluator.write_to(str(drafts))
        results = evaluator(model)
        if comm.is_main_process():
            _write_results(evaluator, results, source, 0)
            counts = count_trained(record, evaluator.datasets)
            config.OUTPUT_DIR = str(output)
            scored = record.with_scored(evaluator.datasets)
            _conclude(config, drafts, scored, source, results, counts)
            given = None if "DATASETS.TEST" in arguments.opts[::2] else arguments.data
            detect = detecting_for_test(config, model, given, arguments.label_images)
            report_on_run(config, detect, arguments.label_images, drafts)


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
    for data in evaluator.sets:
        if data.folder:
            content = {"weights": source, LOGGED_STEP: logged_step, "results": results[data.name]}
            Path(data.folder, run_files.TEST_RESULTS).write_text(json.dumps(content, indent=2))


def _score_file(arguments: Namespace, config: Config) -> None:
    file = Path(arguments.results).expanduser()
    record = record_behind(file)
    _choose_data(arguments, config, record)
    entries = dict(zip(dataset_names(config, False), config.DATASETS.TEST, strict=True))
    built = build_datasets(config, False, record=record, measures=True, needs_images=False)
    datasets: Any = dict(zip(entries, built, strict=True))
    name, detections, tasks = read_results(file, datasets)
    if 2 * (covered := sum(map(bool, detections))) < len(detections):
        logger.warning(
            "The file has detections in %d of the %d images. The others' objects count as missed",
            *(covered, len(detections)),
        )
    config.DATASETS.TEST = (entries[name],)
    config.INPUT.INTENSITY_RANGE = datasets[name].table.intensity_range
    (shown,) = dataset_names(config, False)
    output = _output(arguments, Path("runs"))
    config.OUTPUT_DIR = str(output)
    with _publishing(output, [file], _is_earlier_result(output)) as drafts:
        folder = RunFolder(drafts).results(shown)
        scores = score(datasets[name], detections, tasks, folder, **scoring_options(config))
        scored = {shown: datasets[name]}
        counts = count_trained(record, scored)
        results = {shown: scores.metrics}
        _conclude(config, drafts, record.with_scored(scored), str(file), results, counts)
        report_on_run(config, None, arguments.label_images, drafts)


def _choose_data(arguments: Namespace, config: Config, record: DataRecord) -> None:
    choose_test_data(config, arguments.data, arguments.opts, record)
    cfg.DATASETS.merge_from_other_cfg(config.DATASETS)


def _output(arguments: Namespace, parent: Path) -> Path:
    """The folder of --output, or a new one in `parent`."""
    if not arguments.output:
        folders = (parent / f"scores_{number}" for number in count(1))
        return comm.broadcast(next(folder for folder in folders if is_free(folder)))
    folder = Path(arguments.output).expanduser()
    replaced = (*run_files.RECORDS, run_files.LAST_CHECKPOINT)
    taken = [name for name in replaced if (folder / name).exists()]
    is_a_tests = _is_a_tests(folder) or (folder / UNFINISHED).exists()
    if comm.broadcast(bool(taken) and not is_a_tests):
        raise InputError(
            f"{folder / taken[0]} is not from an earlier test, and would be replaced. "
            "Choose another --output."
        )
    return folder


@contextmanager
def _publishing(folder: Path, inputs: list[Path], is_ours: IsOurs) -> Iterator[Path]:
    """Yields the folder of drafts that rank 0 publishes. All ranks must enter."""
    with ExitStack() as stack:
        drafts: Path | InputError | None = None
        if comm.is_main_process():
            try:
                drafts = stack.enter_context(publishing_folder(folder, None, inputs, is_ours))
            except InputError as error:
                drafts = error
        if not isinstance(drafts := comm.broadcast(drafts), Path):
            raise InputError(str(drafts))
        yield drafts


def _is_a_tests(folder: Path) -> bool:
    return RunFolder(folder).summary_if_sound().get("status") == TESTED


def _is_result_file(file: Path) -> bool:
    return file.name in run_files.RESULT_FILES or file.parent.name == run_files.CITYSCAPES_SCORES


def _is_earlier_result(folder: Path) -> IsOurs:
    """Tells the files of an earlier test that the folder's list lacks.

    `maskrcnn report` writes the report anew, and a copy of the folder may have lost the list.
    """
    is_a_tests = _is_a_tests(folder)
    has_list = (folder / WRITTEN_LIST).exists()

    def is_ours(file: Path) -> bool:
        if not is_a_tests:
            return False
        if file == RunFolder(folder).report:
            return is_own_page(file)
        is_record = file.parent == folder and file.name in run_files.RECORDS
        is_result = file.is_relative_to(RunFolder(folder).inference) and _is_result_file(file)
        return not has_list and (is_record or is_result)

    return is_ours


def _conclude(
    config: Config,
    drafts: Path,
    record: DataRecord,
    source: str,
    results: Results,
    counts: dict[str, int],
) -> None:
    if not config.DATASETS.HOLD_OUT:
        config.DATASETS.TRAIN = ()
    save_config(config, RunFolder(drafts).config)
    record.write(str(drafts))
    write_summary(drafts, status=TESTED, model=source, results=results, trained_images=counts)
