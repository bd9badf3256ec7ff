"""One run to a folder."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.formats.entries import identity
from maskrcnn_benchmark.data.media.finding import RECORD_FILE
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting.history import summary_if_sound
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.files import remove_unfinished
from maskrcnn_benchmark.utils.miscellaneous import mkdir

logger = logging.getLogger("maskrcnn_benchmark.trainer")

RECORDS = (
    *("config.yml", "labels.json", "metrics.jsonl", "summary.json", "report.html"),
    *(RECORD_FILE, "label_errors.csv", "inference"),
)


@contextmanager
def claim(folder: str) -> Iterator[None]:
    """Keep other processes' runs out of `folder`. All ranks must enter; claims may be nested."""
    with ExitStack() as stack:
        taken = False
        if folder and comm.is_main_process():
            mkdir(folder)
            lock = FileLock(Path(folder, ".lock").resolve(), timeout=0, is_singleton=True)
            try:
                stack.enter_context(lock)
            except Timeout:
                taken = True
            if lock.lock_counter == 1:
                remove_unfinished(Path(folder))
        if comm.broadcast(taken):
            raise InputError(
                f"Another process is training in {folder}. Stop it, or choose another OUTPUT_DIR."
            )
        yield


def refuse_replacing_data(cfg: Config) -> None:
    """A run writes `labels.json`, which may also be the name of its data's annotations."""
    labels = os.path.join(cfg.OUTPUT_DIR, "labels.json")
    entries = (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)
    if cfg.OUTPUT_DIR and identity(labels) in map(identity, entries):
        raise InputError(f"The run would replace the data's {labels}. Choose another OUTPUT_DIR.")


def set_aside_earlier_run(folder: str, starting_weights: str, saves: bool) -> None:
    """Before a new run starts, put what it would replace out of reach.

    Only the files of a start that came to nothing are not kept. Without checkpoints, the files may
    be the user's own, and are copied.
    """
    checkpoints = sorted(Path(folder).glob("model_*.pth")) if saves else []
    records = [Path(folder, name) for name in RECORDS if Path(folder, name).exists()]
    if not checkpoints:
        records = [] if _is_false_start(folder) else [path for path in records if path.is_file()]
        if not records:
            return
    places = (Path(folder, f"earlier_run_{number}") for number in count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir()
    needed = Path(starting_weights).expanduser().resolve()
    for file in (*checkpoints, *records):
        if file.resolve() == needed or not checkpoints:
            shutil.copy2(file, place)
        else:
            file.rename(place / file.name)
    what = "the checkpoints of another run" if checkpoints else "files that this run replaces"
    logger.warning("%s held %s, which are now in %s", folder, what, place)


def _is_false_start(folder: str) -> bool:
    if not Path(folder, RECORD_FILE).exists():
        return False
    summary = summary_if_sound(folder)
    return not summary or summary.get("status") in ("failed", "interrupted")
