"""Train under a real Slurm of one node, with `examples/train.sbatch`.

Two tasks must end with the weights that torchrun gives, also after the job was requeued. This needs
Linux, root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. It starts its own
daemons in a scratch folder and a network namespace that has only loopback, and stops them again.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurm_cluster import cluster, job_field, output_of, wait_for
from tiny_runs import arguments, require_same, rows, tiny_data

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/train.sbatch"
TWO_TASKS = ["--ntasks-per-node=2", "--gpus-per-node=2", "--cpus-per-task=1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", "-m", "maskrcnn_benchmark"]
STEPS = 30

_HOLDING_HOOK = """
import os, time
from pathlib import Path
from maskrcnn_benchmark.engine.hooks.signals import Interruption
from maskrcnn_benchmark.engine.loop import HOOKS, Hook

@HOOKS.register("hold")
class Hold(Hook):
    '''In a job's first start, step 10 lasts until a signal comes, however fast the machine is.'''

    def __init__(self, cfg):
        pass

    def before_step(self, trainer):
        if trainer.iteration == 9 and not os.environ.get("SLURM_RESTART_COUNT"):
            while not trainer.hook_of(Interruption).number:
                time.sleep(0.1)
"""
_SHOW_RANKS = """
import json, os
from maskrcnn_benchmark.utils.slurm import export_ranks
export_ranks()
print(json.dumps([os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]))
"""


@dataclass
class Runs:
    """The tiny run that every check repeats, each in a folder of its own."""

    root: Path
    settings: dict[str, Any]

    def submit(self, name: str, *flags: str, holds: bool = False) -> str:
        """Submit the example, and return the job's id. If it `holds`, wait until it does."""
        settings = dict(self.settings)
        if holds:
            settings |= {"IMPORTS": [str(self.root / "holding.py")], "SOLVER.HOOKS": ["hold"]}
        _, *words = arguments(self.root / name, settings)
        job = self.sbatch(name, *TWO_TASKS, *flags, str(EXAMPLE), *words)
        if holds:
            wait_for(lambda: len(rows(self.root / name)) >= 8, f"the first steps of {name}")
        return job

    def sbatch(self, name: str, *words: str) -> str:
        return output_of("sbatch", "--parsable", f"--output={self.root / name}.log", *words)

    def require_torchruns_weights(self, name: str) -> None:
        if not (self.root / "torchrun").exists():
            output_of(*TORCHRUN, *arguments(self.root / "torchrun", self.settings))
        require_same(self.root / name, self.root / "torchrun")

    def require_resumed(self, name: str, job: str) -> None:
        """The job saved at the signal, was requeued once, and ended as if nothing had happened."""
        wait_for(lambda: job_field(job, "JobState") == "PENDING", f"{name} to be requeued")
        output_of("scontrol", "update", f"JobId={job}", "StartTime=now")  # Else two minutes pass.
        require_end(job, "COMPLETED")
        log = (self.root / name / "log.txt").read_text()
        if job_field(job, "Restarts") != "1" or not re.search(r"Resuming after \D*(9|10)\b", log):
            sys.exit(f"{name} did not resume once, from the step of the signal.")
        self.require_torchruns_weights(name)


def require_end(job: str, expected: str) -> None:
    active = ("PENDING", "RUNNING", "COMPLETING")
    wait_for(lambda: job_field(job, "JobState") not in active, f"job {job} to end")
    if (state := job_field(job, "JobState")) != expected:
        sys.exit(f"Job {job} ended as {state}. See {job_field(job, 'StdOut')}.")


def ranks(runs: Runs) -> None:
    """Each way to start a command gives it the right rank, number of ranks and GPU."""
    show = [sys.executable, str(runs.root / "show_ranks.py")]
    nested = ["srun", "--overlap", "--ntasks=2", *show]
    prompt = ["srun", "--ntasks=2", "--pty", "bash", "-c"]
    first_task_only = '[ "$SLURM_PROCID" != 0 ] || {}; true'.format
    alone = [[None, None, None]]
    together = [["0", "2", "0"], ["1", "2", "1"]]
    cases = [
        (["srun", "--ntasks=2", "--gpus-per-node=2", *show], together),
        (["srun", "--ntasks=2", "--gpus-per-task=1", *show], [["0", "2", "0"], ["1", "2", "0"]]),
        (["salloc", "--ntasks=2", *show], alone),
        ([*prompt, first_task_only(shlex.join(show))], alone),
        ([*prompt, first_task_only(shlex.join(nested))], together),
    ]
    for command, expected in cases:
        printed = output_of("script", "-qec", shlex.join(command), os.devnull)  # On a terminal.
        found = [json.loads(line) for line in sorted(re.findall(r"\[.*\]", printed))]
        if found != expected:
            sys.exit(f"{shlex.join(command)} gave {found}, and not {expected}.")


def srun(runs: Runs) -> None:
    """Two tasks end with torchrun's weights."""
    require_end(runs.submit("srun"), "COMPLETED")
    runs.require_torchruns_weights("srun")


def preemption(runs: Runs, partition: str = "preemptible") -> None:
    """A preempted job saves, is requeued, and ends with torchrun's weights."""
    job = runs.submit(partition, f"--partition={partition}", holds=True)
    runs.sbatch("urgent", "--partition=urgent", "--exclusive", "--wrap=true")
    runs.require_resumed(partition, job)


def grace_time(runs: Runs) -> None:
    """So does one that is preempted with a grace time."""
    preemption(runs, "graceful")


def time_limit(runs: Runs) -> None:
    """So does one that nears its time limit."""
    job = runs.submit("time_limit", holds=True)
    output_of("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # The warning is due now.
    wait_for(lambda: job_field(job, "JobState") == "PENDING", "the job to be requeued")
    output_of("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    runs.require_resumed("time_limit", job)


def cancelled(runs: Runs) -> None:
    """A cancelled job saves, and does not come back."""
    job = runs.submit("cancelled", holds=True)
    output_of("scancel", job)
    require_end(job, "CANCELLED")
    if not (runs.root / "cancelled/last_checkpoint").exists():
        sys.exit("The cancelled job did not save.")


def torchrun_in_srun(runs: Runs) -> None:
    """torchrun's ranks hold inside a task."""
    command = ["srun", *TORCHRUN, *arguments(runs.root / "inside", runs.settings)]
    require_end(runs.sbatch("inside", f"--wrap={shlex.join(command)}"), "COMPLETED")
    runs.require_torchruns_weights("inside")


def without_srun(runs: Runs) -> None:
    """A batch script of two tasks that does not call srun trains alone."""
    command = ["maskrcnn", *arguments(runs.root / "alone", runs.settings | {"SOLVER.MAX_ITER": 2})]
    require_end(runs.sbatch("alone", "--ntasks=2", f"--wrap={shlex.join(command)}"), "COMPLETED")
    if "1 rank(s)" not in (runs.root / "alone/log.txt").read_text():
        sys.exit("The batch script did not train on one rank.")


def different_commands(runs: Runs) -> None:
    """Tasks that were given different commands are refused."""
    command = shlex.join(["maskrcnn", *arguments(runs.root / "sweep", runs.settings)])
    each_task = shlex.join(["srun", "bash", "-c", f"{command} SEED $SLURM_PROCID"])
    require_end(runs.sbatch("sweep", "--ntasks=2", f"--wrap={each_task}"), "FAILED")
    if "WORLD_SIZE=1" not in (runs.root / "sweep.log").read_text():
        sys.exit("The tasks did not say how to train separately.")


_CHECKS = [ranks, srun, preemption, grace_time, time_limit, cancelled]
_CHECKS += [torchrun_in_srun, without_srun, different_commands]
CHECKS = {check.__name__: check for check in _CHECKS}


def prepare(root: Path) -> Runs:
    (root / "holding.py").write_text(_HOLDING_HOOK)
    (root / "show_ranks.py").write_text(_SHOW_RANKS)
    command = root / "maskrcnn"
    command.write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m maskrcnn_benchmark "$@"\n'
    )
    command.chmod(0o755)
    os.environ["PATH"] = f"{root}{os.pathsep}{os.environ['PATH']}"
    os.environ["OMP_NUM_THREADS"] = "1"
    schedule = {"SOLVER.MAX_ITER": STEPS, "SOLVER.TEST_PERIOD": STEPS // 2}
    return Runs(root, tiny_data(root / "shapes") | schedule)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.in_namespace:
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv, "--in-namespace"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the daemons are stopped.
    root = Path(tempfile.mkdtemp(prefix="slurm_"))
    runs = prepare(root)
    with cluster(root):
        print(f"{output_of('srun', '--version')}, in {root}, which a failure leaves", flush=True)
        for name in options.only:
            CHECKS[name](runs)
            print(f"ok: {name}. {CHECKS[name].__doc__}", flush=True)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
