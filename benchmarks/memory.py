"""Follow the resident memory of a long, very small run with evaluations and checkpoints."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from tiny_runs import arguments, rows, tiny_data

_PARTS = 10
_MOST_GROWTH = 0.02
"""From the second tenth of the run, when every cache has been filled, to the last."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    samples: list[list[float]] = [[] for _ in range(_PARTS)]
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "run")
        settings = tiny_data(Path(root, "shapes"), 200, 20) | {
            "SOLVER.MAX_ITER": steps,
            "SOLVER.LOG_PERIOD": 10,
            "SOLVER.TEST_PERIOD": 100,
            "SOLVER.CHECKPOINT_PERIOD": 50,
            "SOLVER.KEEP_CHECKPOINTS": 2,
            "DATALOADER.NUM_WORKERS": 2,
        }
        command = [sys.executable, "-m", "maskrcnn_benchmark", *arguments(folder, settings)]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                done = max((int(row["iteration"]) for row in rows(folder)), default=0)
                with suppress(psutil.NoSuchProcess):
                    resident = sum(p.memory_info().rss for p in (run, *run.children(True)))
                    if 0 < done < steps:
                        samples[done * _PARTS // steps].append(resident / 2**20)
                time.sleep(0.25)
    if run.returncode:
        sys.exit(f"The run exited with {run.returncode}")
    if not all(samples):
        sys.exit("The run was too short to follow. Raise --steps.")
    medians = [statistics.median(part) for part in samples]
    for number, median in enumerate(medians, 1):
        print(f"up to step {number * steps // _PARTS}: {median:.1f} MiB")
    growth = medians[-1] / medians[1] - 1
    print(f"{growth:+.2%} from the second tenth to the last")
    if growth > _MOST_GROWTH:
        sys.exit("Memory is not flat")


if __name__ == "__main__":
    main()
