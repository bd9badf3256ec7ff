"""`maskrcnn test`: score a model or a results file, apart from any run's own results."""

import json
import logging
import os
from argparse import Namespace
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
from maskrcnn_benchmark.engine.evaluator import Results, build_evaluator
from maskrcnn_benchmark.engine.run_folder import RECORDS
from maskrcnn_benchmark.engine.training_labels import detecting_for_test
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.results_file import read_results, record_behind
from maskrcnn_benchmark.evaluation.scoring import score, scoring_options
from maskrcnn_benchmark.export.runtime import ExportedModel
from maskrcnn_benchmark.reporting.history import (
    LOGGED_STEP,
    TESTED,
    History,
    read_summary,
    summary_if_sound,
    write_summary,
)
from maskrcnn_benchmark.reporting.report import report_on_run
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.devices import select_device
from maskrcnn_benchmark.utils.files import atomic_write
from maskrcnn_benchmark.utils.miscellaneous import mkdir, save_config
from maskrcnn_benchmark.weights.importers.detectron2 import own_config
from maskrcnn_benchmark.weights.trained import Trained

logger = logging.getLogger("maskrcnn_benchmark")

_RESULT_FILES = (
    *("bbox.json", "segm.json", "keypoints.json", "categories.json", "results.json"),
    *("predictions.pth", "coco_results.pth", "result.txt", "cut_images.json"),
)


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
    if not in_place:
        beside = given_folder if given_folder != "." else Path(source).parent
        config.OUTPUT_DIR = _output(arguments, Path("runs") if "://" in source else Path(beside))
        evaluator.write_to(config.OUTPUT_DIR)
    results = evaluator(model)
    if comm.is_main_process():
        counts = count_trained(record, evaluator.datasets)
        origin = {"weights": source, LOGGED_STEP: History(Path(config.OUTPUT_DIR)).last_step() or 0}
        for tested in (tested for tested in evaluator.sets if tested.folder):
            with atomic_write(Path(tested.folder or "", "results.json"), "w") as file:
                json.dump(origin | {"results": results[tested.name]}, file, indent=2)
        if not in_place:
            _conclude(config, record.with_scored(evaluator.datasets), source, results, counts)
            given = None if "DATASETS.TEST" in arguments.opts[::2] else arguments.data
            detect = detecting_for_test(config, model, given, arguments.label_images)
            report_on_run(config, detect, arguments.label_images)


def _score_file(arguments: Namespace, config: Config) -> None:
    file = Path(arguments.results).expanduser()
    record = record_behind(file)
    _choose_data(arguments, config, record)
    entries = dict(zip(dataset_names(config, False), config.DATASETS.TEST, strict=True))
    built = build_datasets(config, False, record=record, measures=True)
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
    config.OUTPUT_DIR = _output(arguments, Path("runs"))
    folder = Path(config.OUTPUT_DIR, "inference", shown)
    scores = score(datasets[name], detections, tasks, folder, **scoring_options(config))
    scored = {shown: datasets[name]}
    counts = count_trained(record, scored)
    _conclude(config, record.with_scored(scored), str(file), {shown: scores.metrics}, counts)
    report_on_run(config, label_images=arguments.label_images)


def _choose_data(arguments: Namespace, config: Config, record: DataRecord) -> None:
    choose_test_data(config, arguments.data, arguments.opts, record)
    cfg.DATASETS.merge_from_other_cfg(config.DATASETS)


def _output(arguments: Namespace, parent: Path) -> str:
    """The folder of --output, or a new one in `parent`. It is marked as a test's at once."""
    if arguments.output:
        folder = Path(arguments.output).expanduser()
        if folder.is_file():
            raise InputError(f"{folder} is a file. Name a folder as --output.")
        taken = [name for name in (*RECORDS, "last_checkpoint") if (folder / name).exists()]
        taken = taken if taken and not _is_a_tests(folder) else []
        if taken := comm.broadcast(taken):
            raise InputError(
                f"{folder / taken[0]} is not from an earlier test, and would be replaced. "
                "Choose another --output."
            )
    else:
        folders = (parent / f"scores_{number}" for number in count(1))
        folder = comm.broadcast(next(folder for folder in folders if not folder.exists()))
    if comm.is_main_process():
        mkdir(folder)
        for name in read_summary(folder).get("results", ()) if _is_a_tests(folder) else ():
            for file in _RESULT_FILES:
                Path(folder, "inference", Path(name).name, file).unlink(missing_ok=True)
        write_summary(folder, status=TESTED, results={})
    return str(folder)


def _is_a_tests(folder: Path) -> bool:
    return summary_if_sound(folder).get("status") == TESTED


def _conclude(
    config: Config, record: DataRecord, source: str, results: Results, counts: dict[str, int]
) -> None:
    if not config.DATASETS.HOLD_OUT:
        config.DATASETS.TRAIN = ()
    save_config(config, Path(config.OUTPUT_DIR, "config.yml"))
    record.write(config.OUTPUT_DIR)
    fields = {"status": TESTED, "model": source, "results": results, "trained_images": counts}
    write_summary(config.OUTPUT_DIR, **fields)
