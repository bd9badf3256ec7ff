"""`train --data` for some minutes, beside an earlier commit's in twice the time."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import generated
from release import unpack
from timing import CPU, SHARED, describe

_CHECKOUT = Path(__file__).resolve().parents[1]
_REAL = {"balloon": SHARED / "data/balloon", "bccd": SHARED / "data/bccd_voc"}


def score(tree: Path, data: Path, minutes: float, seed: int) -> float:
    """The last model's mask AP. For boxes alone, VOC's mAP or else the AP."""
    with tempfile.TemporaryDirectory() as folder:
        words = "train", "--data", data, "SOLVER.MAX_MINUTES", minutes, "SEED", seed
        command = sys.executable, "-m", "maskrcnn_benchmark", *words, "OUTPUT_DIR", folder
        environment = os.environ | {"PYTHONPATH": str(tree)}
        done = subprocess.run(
            [*map(str, command)], cwd=tree, env=environment, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        summary = json.loads(Path(folder, "summary.json").read_bytes())
    (tasks,) = summary["results"].values()
    metrics = tasks.get("segm", tasks["bbox"])
    found = metrics.get("mAP", metrics["AP"])
    print(f"  {data.name}, seed {seed}, {minutes:g} min: {found:.3f}", end="")
    print(f" after {summary['iteration']} steps", flush=True)
    return found


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [*_REAL, *generated.KINDS]
    parser.add_argument("--commit", default="0977576")
    parser.add_argument("--data", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=5)
    arguments = parser.parse_args()
    print(describe(CPU), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        earlier = unpack(arguments.commit, Path(folder, "earlier"))
        for name in arguments.data:
            data = _REAL.get(name) or generated.write(name, Path(folder, name))
            now, before = (
                statistics.median(score(tree, data, minutes, seed) for seed in arguments.seeds)
                for tree, minutes in (
                    (_CHECKOUT, arguments.minutes),
                    (earlier, 2 * arguments.minutes),
                )
            )
            print(f"{name}: {now:.3f} against {before:.3f}", flush=True)


if __name__ == "__main__":
    main()
