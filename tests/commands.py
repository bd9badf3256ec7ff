"""Start the commands as users do."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import torch

CHECKOUT = Path(__file__).resolve().parents[1]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(*arguments, ranks=2, launcher="torch.distributed.run"):
    """Run a script or `-m` module on several ranks, and return what they printed."""
    options = [f"--nproc_per_node={ranks}", f"--master_port={free_port()}"]
    return python("-m", launcher, *options, *arguments)


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    environment = ENVIRONMENT | variables
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def rows(folder, key="loss"):
    """The rows of `metrics.jsonl` that have `key`."""
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if key in row]


def branch(folder, step, to):
    """A new run folder, as if the run in `folder` had been killed after `step`."""
    name = f"model_{step:07d}.pth"
    Path(to).mkdir()
    shutil.copy(Path(folder, name), to)
    Path(to, "last_checkpoint").write_text(name)
    return to


def final(folder):
    return torch.load(Path(folder, "model_final.pth"), weights_only=True)
