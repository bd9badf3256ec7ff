"""Check every claim about the GPU path, then time it. Exits non-zero if a part fails.

`--device cpu` rehearses every part at a small size, with a stand-in for CUDA's graphs.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from timing import SHARED, describe

ROOT = Path(__file__).resolve().parents[1]
_TESTS = {
    # Kernels against their twins, parity, training in each precision, and graphs against eager.
    "cuda": ["-m", "gpu", "-n", "8"],
    "cpu": [
        *("tests/engine/test_static_step.py", "tests/layers/test_native.py"),
        *("-k", "stand-in or (equals_its_twin and emulating_cuda)"),
    ],
}
_STEPS = {
    "maskrcnn": ["maskrcnn"],
    "trained": ["maskrcnn", "--trained"],
    "retinanet": ["mlperf-retinanet"],
    "compiled": ["maskrcnn", "SOLVER.COMPILE", "True"],
}


def command(part: str, device: str) -> list[str]:
    if part == "tests":
        return ["-m", "pytest", "-q", "--tb=short", *_TESTS[device]]
    where = ["--rehearse"] if device == "cpu" else ["--device", "cuda"]
    return ["benchmarks/step.py", *where, "--skip-stock", "--model", *_STEPS[part]]


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["tests", *_STEPS]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", choices=_TESTS, default="cuda")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To rehearse without one, add --device cpu.")
    if not SHARED.is_dir():
        sys.exit(f"{SHARED} is missing. MASKRCNN_SHARED names the folder of reference material.")
    print(describe(torch.device(arguments.device)), flush=True)
    environment = {"OMP_NUM_THREADS": "2", **os.environ, "CI": "true"}
    failed = []
    for name in arguments.only:
        started, words = time.perf_counter(), [sys.executable, *command(name, arguments.device)]
        if subprocess.run(words, cwd=ROOT, env=environment).returncode:
            failed.append(name)
        verdict = "FAILED" if name in failed else "ok"
        print(f"== {name}: {verdict} in {time.perf_counter() - started:.0f} s", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
