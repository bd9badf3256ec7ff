"""Slurm's `srun` as a launcher: its description of a task, put into torchrun's variables."""

import os
import re

_FIRST_PORT = 20_000
_PORTS = 9_000
"""The ports at which ranks meet. They lie below torchrun's, and below those that Linux lends."""
_PORTS_BETWEEN_STEPS = 1_009


def is_one_of_several_tasks() -> bool:
    """Whether `srun` started this process together with others, and no torchrun stands between.

    A batch script also has SLURM_NTASKS and SLURM_PROCID, but it runs once. Only `srun` sets the
    variables of a step.
    """
    return (
        int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
        and "TORCHELASTIC_RUN_ID" not in os.environ
        and not _was_typed_at_a_prompt()
    )


def export_ranks() -> None:
    """Set torchrun's variables for a task of `srun`. Those that are set already stay.

    So with WORLD_SIZE=1, each task works alone.
    """
    if not is_one_of_several_tasks() or os.environ.get("WORLD_SIZE") == "1":
        return
    variables = {
        "WORLD_SIZE": os.environ["SLURM_STEP_NUM_TASKS"],
        "RANK": os.environ["SLURM_PROCID"],
        "LOCAL_WORLD_SIZE": _tasks_on_this_node(),
        "LOCAL_RANK": _gpu_index(),
        "MASTER_ADDR": _first_node(),
        "MASTER_PORT": _port(),
        "OMP_NUM_THREADS": os.environ.get("SLURM_CPUS_PER_TASK", 1),
    }
    for name, value in variables.items():
        os.environ.setdefault(name, str(value))


def _was_typed_at_a_prompt() -> bool:
    """Whether this process was started by hand, in the shell of `srun --pty bash`.

    Only the first task has a prompt there, so no other would ever join. An `srun` that is typed
    there passes SLURM_PTY_PORT on, but its tasks have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _tasks_on_this_node() -> int:
    """The number of the step's tasks that run on this node.

    Slurm writes "4(x2),3" for two nodes with four tasks each and one with three.
    """
    counts: list[int] = []
    listing = os.environ["SLURM_STEP_TASKS_PER_NODE"]
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listing):
        counts += [int(tasks)] * int(nodes or 1)
    return counts[int(os.environ["SLURM_NODEID"])]


def _gpu_index() -> int:
    """The task's number on its node, or 0 if it sees one GPU, as under `--gpus-per-task=1`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and "," not in visible:
        return 0
    return int(os.environ["SLURM_LOCALID"])


def _first_node() -> str:
    """The address of rank 0. The first node of "gpu[03-05,09],big1" is gpu03."""
    if os.environ["SLURM_STEP_NUM_NODES"] == "1":
        return "127.0.0.1"
    first_of_each_range = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"])
    return first_of_each_range.split(",")[0]


def _port() -> int:
    """A port that all tasks of a step agree on, and that neighbouring jobs and steps do not use."""
    job = int(os.environ["SLURM_JOB_ID"])
    step = int(os.environ["SLURM_STEP_ID"])
    return _FIRST_PORT + (job + step * _PORTS_BETWEEN_STEPS) % _PORTS
