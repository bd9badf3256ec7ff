"""Tasks of `srun` find their ranks. `benchmarks/slurm.py` checks the same under a real Slurm."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from maskrcnn_benchmark.cli import main
from maskrcnn_benchmark.engine.distributed import process_group
from maskrcnn_benchmark.errors import InputError, TrainingError
from maskrcnn_benchmark.mlperf.retinanet_flags import translate
from maskrcnn_benchmark.utils import slurm

EXAMPLE = Path(__file__).parents[2] / "examples/train.sbatch"
BATCH_SCRIPT = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "11", "SLURM_PROCID": "0"}
TASK = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NODELIST": "gpu[03-04],big1",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_PROCID": "9",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "1",
    "SLURM_CPUS_PER_TASK": "6",
}


@pytest.fixture
def exported(monkeypatch):
    """A function from the variables of a process to those that it gains or changes."""

    def export(variables):
        monkeypatch.setattr(os, "environ", dict(variables))
        slurm.export_ranks()
        return dict(os.environ.items() - variables.items())

    return export


def test_a_task_gets_torchruns_variables(exported):
    assert exported(TASK) == {
        "WORLD_SIZE": "11",
        "RANK": "9",
        "LOCAL_WORLD_SIZE": "3",
        "LOCAL_RANK": "1",
        "MASTER_ADDR": "gpu03",
        "MASTER_PORT": "20077",
        "OMP_NUM_THREADS": "6",
    }


@pytest.mark.parametrize(
    "variables",
    [
        {},
        BATCH_SCRIPT,
        TASK | {"SLURM_STEP_NUM_TASKS": "1"},
        TASK | {"WORLD_SIZE": "1"},
        TASK | {"TORCHELASTIC_RUN_ID": "none"},
    ],
    ids=["no Slurm", "no srun", "one task", "a sweep", "torchrun"],
)
def test_other_processes_are_left_alone(exported, variables):
    assert exported(variables) == {}


def test_what_a_batch_script_has_set_stays(exported):
    given = {"WORLD_SIZE": "11", "MASTER_ADDR": "gpu03-ib", "MASTER_PORT": "1234"}
    gained = exported(TASK | given)
    assert gained["RANK"] == "9" and not gained.keys() & given.keys()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a,b", "a"),
        ("n[008,010-012]", "n008"),
        ("r[1-2]n[3,5]-ib,x", "r1n3-ib"),
        ("a7,b[1,2]", "a7"),
    ],
)
def test_ranks_meet_on_the_first_node(exported, nodes, first):
    assert exported(TASK | {"SLURM_STEP_NODELIST": nodes})["MASTER_ADDR"] == first


@pytest.mark.parametrize(("visible", "index"), [("0,1,2", "1"), ("2", "0"), ("GPU-8f6e", "0")])
def test_a_task_that_sees_one_gpu_takes_it(exported, visible, index):
    assert exported(TASK | {"CUDA_VISIBLE_DEVICES": visible})["LOCAL_RANK"] == index


def test_neighbouring_jobs_and_steps_have_their_own_ports(exported):
    steps = [
        {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)}
        for job in range(8_900, 9_100)
        for step in range(8)
    ]
    assert len({exported(TASK | step)["MASTER_PORT"] for step in steps}) == len(steps)


def test_a_command_typed_at_a_prompt_waits_for_nobody(exported, monkeypatch, tmp_path):
    terminal = tmp_path / "tty"
    monkeypatch.setattr(os, "ctermid", lambda: str(terminal))
    below_a_prompt = TASK | {"SLURM_PTY_PORT": "4000"}
    assert "RANK" in exported(below_a_prompt)
    terminal.touch()
    assert exported(below_a_prompt) == {}
    assert "RANK" in exported(below_a_prompt | {"SLURM_TASK_PID": str(os.getpid())})


def test_the_references_batch_size_counts_the_tasks(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | TASK)
    command = translate(["--batch-size", "2"])
    assert command[command.index("SOLVER.IMS_PER_BATCH") + 1] == "22"


@pytest.mark.parametrize(
    ("variables", "start"), [({"WORLD_SIZE": "2"}, "error: "), (TASK, "error on rank 9: ")]
)
def test_an_error_is_shown_with_or_without_a_rank(monkeypatch, tmp_path, capsys, variables, start):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    with pytest.raises(SystemExit, match="2"):
        main(["check", str(tmp_path / "missing")])
    message = capsys.readouterr().err
    assert message.startswith(start) and "missing" in message


def test_a_world_size_without_a_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="torchrun or srun.*RANK"), process_group("cpu", 0):
        pass


def test_a_port_in_use_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        group = {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        monkeypatch.setattr(os, "environ", os.environ | group)
        with pytest.raises(TrainingError, match=f"127.0.0.1:{port}"), process_group("cpu", 0):
            pass


_JOIN_TWICE = """
import os
from maskrcnn_benchmark.engine.distributed import process_group
from maskrcnn_benchmark.utils import comm, slurm

slurm.export_ranks()
with process_group("cpu", 0, "run"):
    print(comm.all_gather(comm.get_rank()))
os.environ["MASTER_PORT"] = os.environ["SECOND_PORT"]
with process_group("cpu", 0, f"run_{os.environ['RANK']}"):
    pass
"""


@pytest.mark.slow
def test_tasks_join_but_those_of_a_sweep_are_refused():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = {"MASTER_PORT": str(a.getsockname()[1]), "SECOND_PORT": str(b.getsockname()[1])}
    step = os.environ | TASK | ports | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", _JOIN_TWICE, "--local-rank", rank],
            env=step | {"SLURM_PROCID": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    for task in tasks:
        printed, errors = task.communicate()
        assert "[0, 1]" in printed and "set WORLD_SIZE=1" in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "requeues"), [(0, False), (1, False), (2, False), (138, True), (143, True)]
)
def test_the_example_requeues_only_an_interrupted_run(tmp_path, status, requeues):
    for name, body in {"srun": f"exit {status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = BATCH_SCRIPT | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    job = subprocess.run(["bash", EXAMPLE], env=variables, capture_output=True, text=True)
    assert job.returncode == status
    assert job.stdout == ("requeue 77\n" if requeues else "")
