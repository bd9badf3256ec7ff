"""Give `maskrcnn train --data` a time budget, beside a peer's plain training loop."""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import accuracy
import hub_models
import plain_loops
import torch
from timing import describe, in_new_process, versus


def fine_tune(data: Path, weights: str, minutes: float, seed: int) -> dict[str, Any]:
    """Run `maskrcnn train --data` from the Hub's `weights`, and return the run's summary."""
    settings = ["MODEL.WEIGHT", f"hf://{weights}", "SOLVER.MAX_MINUTES", minutes, "SEED", seed]
    with tempfile.TemporaryDirectory() as folder:
        return accuracy.fine_tune(data, Path(folder, "run"), settings)


def beside_torchvision(arguments: argparse.Namespace) -> None:
    """Train tuned torchvision, then this project from the same weights in a third of its time."""
    score, seconds = plain_loops.run_torchvision(arguments.data, arguments.steps, arguments.seed)
    print(f"tuned torchvision: mask AP {score:.3f} after {seconds:.0f} s", flush=True)
    summary = fine_tune(arguments.data, plain_loops.RESNET, seconds / 3 / 60, arguments.seed)
    score = accuracy.last_scores(summary)["segm"]["AP"]
    ours = sum(summary["seconds"].values())
    print(
        f"maskrcnn_benchmark: mask AP {score:.3f} after {ours:.0f} s, {ours / seconds:.2f} of that"
    )


def beside_transformers(arguments: argparse.Namespace) -> None:
    """Train a DETR for the same time on each side, then time their steps on the same batches."""

    def run(side: str, minutes: float) -> tuple[list[float], float | None]:
        # Each side has a process of its own, since our step changes how memory is allocated.
        work = (arguments.model, arguments.data, arguments.steps, minutes, arguments.seed)
        return in_new_process(plain_loops.run_detr, side, *work)

    if arguments.minutes:
        summary = fine_tune(arguments.data, arguments.model, arguments.minutes, arguments.seed)
        score = accuracy.last_scores(summary)["bbox"]["AP"]
        print(f"our recipe: box AP {score:.3f} after {summary['iteration']} steps", flush=True)
        times, score = run("peer", arguments.minutes)
        print(f"plain loop: box AP {score:.3f} after {len(times)} steps", flush=True)
    timed = {
        side: run(side, 0)[0][plain_loops.UNTIMED_STEPS :] for side in ("recipe", "peer", "whole")
    }
    for side, title in (("recipe", "of the recipe"), ("whole", "with every layer trained")):
        ratio = median(theirs / ours for theirs, ours in zip(timed["peer"], timed[side]))
        print(
            f"Our step {title} is {ratio:.2f} times as fast on the same batches: "
            f"{median(timed[side]):.3f} s against {median(timed['peer']):.3f} s"
        )


def hub_steps(arguments: argparse.Namespace) -> None:
    """Time a CPU's step of seeded Hub detectors, beside a plain transformers loop."""
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            hub_models.save_seeded(name, Path(folder))
            work = (Path(folder), arguments.data, arguments.steps, arguments.dtype)
            ours, theirs = (
                median(in_new_process(plain_loops.time_hub_steps, side, *work))
                for side in ("ours", "peer")
            )
        print(f"{name}: {versus({'ours': ours, 'transformers': theirs}, 'transformers')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    torchvision = commands.add_parser("torchvision", help=beside_torchvision.__doc__)
    torchvision.set_defaults(run=beside_torchvision)
    torchvision.add_argument(
        "--data", type=Path, default=accuracy.REAL["balloon"], help="with masks"
    )
    torchvision.add_argument("--steps", type=int, default=300, help="of the peer")
    torchvision.add_argument("--seed", type=int, default=0)

    hub = commands.add_parser("transformers", help=beside_transformers.__doc__)
    hub.set_defaults(run=beside_transformers)
    hub.add_argument("--data", type=Path, default=accuracy.REAL["balloon"])
    hub.add_argument("--model", default="facebook/detr-resnet-50", help="of the type DETR")
    hub.add_argument("--minutes", type=float, default=10, help="of each side; 0 times steps only")
    hub.add_argument("--steps", type=int, default=20, help="that are timed")
    hub.add_argument("--seed", type=int, default=0)

    steps = commands.add_parser("hub-steps", help=hub_steps.__doc__)
    steps.set_defaults(run=hub_steps)
    smallest = ["d_fine_nano", "rf_detr_nano"]
    steps.add_argument("--models", nargs="+", choices=hub_models.SIZES, default=smallest)
    steps.add_argument("--data", type=Path, default=accuracy.REAL["balloon"])
    steps.add_argument("--dtype", default="auto", help="of both sides")
    steps.add_argument("--steps", type=int, default=8, help="that are timed")

    arguments = parser.parse_args()
    print(describe(torch.device("cuda" if torch.cuda.is_available() else "cpu")), flush=True)
    arguments.run(arguments)


if __name__ == "__main__":
    main()
