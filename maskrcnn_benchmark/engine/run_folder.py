"""One run to a folder."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.files import remove_unfinished
from maskrcnn_benchmark.utils.miscellaneous import mkdir

logger = logging.getLogger("maskrcnn_benchmark.trainer")

RECORDS = (
    *("config.yml", "labels.json", "metrics.jsonl", "summary.json", "report.html"),
    *("data_record.json", "inference"),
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


def set_aside_earlier_run(folder: str, starting_weights: str) -> None:
    """Before a new run starts among checkpoints that it would overwrite, move them out of reach."""
    checkpoints = sorted(Path(folder).glob("model_*.pth")) if folder else []
    if not checkpoints or not comm.is_main_process():
        return
    places = (Path(folder, f"earlier_run_{number}") for number in count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir()
    needed = Path(starting_weights).expanduser().resolve()
    for file in filter(Path.exists, [*checkpoints, *(Path(folder, name) for name in RECORDS)]):
        if file.resolve() == needed:
            shutil.copy2(file, place)
        else:
            file.rename(place / file.name)
    logger.warning("%s held the checkpoints of another run, which are now in %s", folder, place)
