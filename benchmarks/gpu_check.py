"""Check every claim about the GPU path, then time it. Exits non-zero if a part fails."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from timing import SHARED, describe

ROOT = Path(__file__).resolve().parents[1]
_STEP = ["benchmarks/step.py", "--device", "cuda", "--skip-stock", "--model"]
PARTS = {
    # Kernels against their twins, parity, training in each precision, and graphs against eager.
    "tests": ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-n", "8"],
    "maskrcnn": [*_STEP, "maskrcnn"],
    "retinanet": [*_STEP, "mlperf-retinanet"],
    "compiled": [*_STEP, "maskrcnn", "SOLVER.COMPILE", "True"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args().only
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    if not SHARED.is_dir():
        sys.exit(f"{SHARED} is missing. MASKRCNN_SHARED names the folder of reference material.")
    print(describe(torch.device("cuda")), flush=True)
    environment = os.environ | {"CI": "true", "OMP_NUM_THREADS": "2"}
    failed = []
    for name in parts:
        started = time.perf_counter()
        if subprocess.run([sys.executable, *PARTS[name]], cwd=ROOT, env=environment).returncode:
            failed.append(name)
        verdict = "FAILED" if name in failed else "ok"
        print(f"== {name}: {verdict} in {time.perf_counter() - started:.0f} s", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
