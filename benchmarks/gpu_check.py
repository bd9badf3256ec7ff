"""Check every claim about the GPU path, and time it. Exits non-zero if a stage does not pass.

With a pack from `gpu_pack.py`, it needs no install and no network. Without a pack or reference
material, the stages generate their data. `--device cpu` rehearses each at a tiny size.
"""

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from gpu.running import Runner
from gpu.stages import CHECKOUT, KERNELS, STAGES


def unpack(pack: Path, folder: Path) -> list[str]:
    """Unpack into `folder`, and put the CPU kernels into the checkout. Returns its stages."""
    try:
        with tarfile.open(pack) as archive:
            archive.extractall(folder, filter="data")
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, EOFError, tarfile.TarError) as error:
        sys.exit(f"Cannot read {pack} as a pack: {error}. Make it again with gpu_pack.py.")
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if manifest["python"] != python:
        sys.exit(f"{pack} is for Python {manifest['python']}. Pack again with --python {python}.")
    KERNELS.unlink(missing_ok=True)  # A process that has the old file loaded keeps it.
    shutil.copy(folder / KERNELS.name, KERNELS)
    return manifest["stages"]


def stage_environment(device: str, unpacked: Path | None) -> dict[str, str]:
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    paths = [CHECKOUT, CHECKOUT / "benchmarks", CHECKOUT / "tests"]
    if unpacked:
        paths.append(unpacked / "site")
        environment |= {"MASKRCNN_SHARED": str(unpacked / "shared"), "HF_HUB_OFFLINE": "1"}
    if inherited := os.environ.get("PYTHONPATH"):
        paths.append(Path(inherited))
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def require_gpu() -> None:
    """Ask in another process, so that this one holds nothing on the GPU."""
    question = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", question]).returncode:
        sys.exit("torch finds no GPU. To rehearse without one, add --device cpu.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("pack", nargs="?", type=Path, metavar="PACK", help="such as packs/speed.tar.gz")
    add("--only", nargs="+", choices=STAGES, metavar="STAGE", help=", ".join(STAGES))
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--minutes", type=float, default=math.inf, metavar="N", help="a limit for the whole check")
    add(
        "--output",
        type=Path,
        default=CHECKOUT / "runs",
        metavar="DIR",
        help="for gpu_check.log and gpu_check.json; default: runs/",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + 60 * arguments.minutes
    if arguments.device == "cuda":
        require_gpu()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running stage ends.
    with tempfile.TemporaryDirectory(prefix="gpu_check_") as scratch:
        unpacked = Path(scratch, "pack") if arguments.pack else None
        available = unpack(arguments.pack, unpacked) if unpacked else list(STAGES)
        names = arguments.only or available
        if absent := [name for name in names if name not in available]:
            sys.exit(f"{arguments.pack} lacks {', '.join(absent)}. It has {', '.join(available)}.")
        arguments.output.mkdir(parents=True, exist_ok=True)
        results_file = arguments.output / "gpu_check.json"
        with open(arguments.output / "gpu_check.log", "w", encoding="utf-8") as log:
            runner = Runner(
                device=arguments.device,
                scratch=Path(scratch),
                environment=stage_environment(arguments.device, unpacked),
                log=log,
                results_file=results_file,
                deadline=deadline,
            )
            unpassed = runner.run({name: STAGES[name] for name in names})
    print(f"See {results_file} and the log beside it.", flush=True)
    sys.exit(f"Did not pass: {', '.join(unpassed)}" if unpassed else 0)


if __name__ == "__main__":
    main()
