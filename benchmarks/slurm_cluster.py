"""A Slurm cluster of one node in a scratch folder, for a process in its own network namespace."""

import os
import re
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

PATIENCE = 900

_SETTINGS = """
ClusterName=scratch
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MinJobAge=3600
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
PartitionName=preemptible Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
_GPUS = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"
"""Slurm hands out any device file as a GPU, and sets CUDA_VISIBLE_DEVICES for it."""


def output_of(*command: str) -> str:
    result = subprocess.run(command, input="", capture_output=True, text=True, timeout=PATIENCE)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


def wait_for(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited {PATIENCE} s for {what}.")
        time.sleep(0.5)


def job_field(job: str, name: str) -> str:
    return re.findall(rf"\b{name}=(\S*)", output_of("scontrol", "show", "job", job))[0]


@contextmanager
def _daemon(root: Path, *command: str) -> Iterator[None]:
    # In its own session, a Ctrl-C does not end it before its jobs are cancelled.
    with (
        open(root / f"{command[0]}.log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            yield
        finally:
            process.terminate()


def _cancel_jobs() -> None:
    output_of("scancel", "--user=root")
    wait_for(lambda: not output_of("squeue", "--noheader"), "the jobs to end")


@contextmanager
def cluster(root: Path) -> Iterator[None]:
    """Run the daemons, and point Slurm's commands at them."""
    output_of("ip", "link", "set", "lo", "up")
    # Slurm resolves addresses only on a machine that has one other than 127.0.0.1.
    output_of("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    root.chmod(0o755)  # munged insists on it.
    key = root / "munge.key"
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
    host = socket.gethostname().split(".")[0]
    (root / "slurm.conf").write_text(_SETTINGS.format(root=root, host=host))
    (root / "gres.conf").write_text(_GPUS)
    (root / "spool").mkdir()
    os.environ["SLURM_CONF"] = str(root / "slurm.conf")
    munge_files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
    munge_socket = root / "munge.socket"
    with ExitStack() as stack:
        stack.enter_context(_daemon(root, "munged", "-F", f"--socket={munge_socket}", *munge_files))
        wait_for(munge_socket.exists, "munged")
        stack.enter_context(_daemon(root, "slurmctld", "-D"))
        stack.enter_context(_daemon(root, "slurmd", "-D"))
        wait_for(lambda: output_of("sinfo", "--noheader", "--format=%T") == "idle", "the node")
        stack.callback(_cancel_jobs)
        yield
