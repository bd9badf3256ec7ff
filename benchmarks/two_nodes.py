"""Train on two torchrun nodes in network namespaces. Kill a worker, and then cut the link.

The other worker must end promptly, and the restarted run must end as an uninterrupted one does.
This needs Linux, root and `ip`.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from tiny_runs import arguments, require_same, rows, tiny_data

NODES = [f"maskrcnn_{os.getpid()}_{number}" for number in range(2)]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
LINK, RANK_TIMEOUT, PATIENCE = "link0", 5, 300

Fault = Callable[[list[psutil.Process]], float]
"""Given each node's worker. Returns the seconds until both have ended."""


def system(line: str) -> None:
    subprocess.run(line.split(), check=True)


@contextmanager
def network() -> Iterator[None]:
    """Two namespaces that reach only each other. Their link goes with them."""
    with ExitStack() as stack:
        for node in NODES:
            system(f"ip netns add {node}")
            stack.callback(system, f"ip netns delete {node}")
        system(f"ip -n {NODES[0]} link add {LINK} type veth peer name {LINK} netns {NODES[1]}")
        for node, address in zip(NODES, ADDRESSES):
            system(f"ip -n {node} address add {address}/24 dev {LINK}")
            system(f"ip -n {node} link set lo up")
            system(f"ip -n {node} link set {LINK} up")
        yield


def wait_for(condition: Callable[[], bool], what: str) -> float:
    started = time.monotonic()
    while not condition():
        if time.monotonic() - started > PATIENCE:
            sys.exit(f"Waited {PATIENCE} s for {what}")
        time.sleep(0.05)
    return time.monotonic() - started


def has_ended(worker: psutil.Process) -> bool:
    """A torchrun that is cut off is too busy to collect its worker."""
    with suppress(psutil.NoSuchProcess):
        return worker.status() == psutil.STATUS_ZOMBIE
    return True


def ending(workers: list[psutil.Process]) -> float:
    return wait_for(lambda: all(map(has_ended, workers)), "the workers to end")


def kill_a_worker(workers: list[psutil.Process]) -> float:
    workers[1].kill()
    return ending(workers)


def cut_the_link(workers: list[psutil.Process]) -> float:
    """Until the workers have given up, packets go to a hardware address that nobody has.

    They vanish as behind a dead switch. A sender would notice if its own queue dropped them.
    """
    for node, peer in zip(NODES, reversed(ADDRESSES)):
        system(f"ip -n {node} neighbour replace {peer} dev {LINK} lladdr 02:00:00:00:00:01")
    seconds = ending(workers)
    for node, peer in zip(NODES, reversed(ADDRESSES)):
        system(f"ip -n {node} neighbour delete {peer} dev {LINK}")
    return seconds


def start_node(number: int, folder: Path, settings: dict[str, Any]) -> psutil.Popen:
    torchrun = (
        "-m torch.distributed.run --nnodes=2 --nproc-per-node=1 --max-restarts=3 "
        f"--rdzv-backend=c10d --rdzv-endpoint={ADDRESSES[0]}:29400 --rdzv-id={folder.name} "
        f"--rdzv-conf=is_host={int(number == 0)} --local-addr={ADDRESSES[number]} "
        "-m maskrcnn_benchmark"
    )
    inside = ["ip", "netns", "exec", NODES[number], sys.executable]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
    with open(f"{folder}.node{number}.log", "w") as log:
        command = [*inside, *torchrun.split(), *arguments(folder, settings)]
        return psutil.Popen(command, env=environment, stdout=log, stderr=log)


def stop(agent: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in (agent, *agent.children(recursive=True)):
            process.kill()


def train(folder: Path, settings: dict[str, Any], fault: Fault | None = None) -> None:
    with network(), ExitStack() as stack:
        agents = [start_node(number, folder, settings) for number in range(2)]
        for agent in agents:
            stack.callback(stop, agent)
        if fault:
            wait_for(lambda: len(rows(folder)) > settings["SOLVER.MAX_ITER"] / 3, "some steps")
            seconds = fault([agent.children()[0] for agent in agents])
            print(f"{folder.name}: both workers had ended after {seconds:.1f} s", flush=True)
        wait_for(lambda: {agent.poll() for agent in agents} not in ({None}, {None, 0}), "the end")
        if any(codes := [agent.poll() for agent in agents]):
            sys.exit(f"torchrun exited with {codes}. See {folder}.node*.log")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the namespaces go.
    root = Path(tempfile.mkdtemp(prefix="two_nodes_"))  # A failure leaves it.
    settings = tiny_data(root / "shapes") | {
        "SOLVER.MAX_ITER": 40,
        "SOLVER.CHECKPOINT_PERIOD": 5,
        "SOLVER.TEST_PERIOD": 20,
        "RANK_TIMEOUT": RANK_TIMEOUT,
    }
    train(root / "whole", settings)
    for fault in kill_a_worker, cut_the_link:
        train(folder := root / fault.__name__, settings, fault)
        if "Resuming after" not in (folder / "log.txt").read_text():
            sys.exit(f"The run in {folder} did not resume")
        require_same(folder, root / "whole")
        print(f"{folder.name}: the restart ended with the same weights and losses", flush=True)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
