"""Time and profile the fine-tuning step of a Hub detector, with seeded weights and real batches.

The model has a published size. On a CPU it is that of the tests.
"""

import itertools
import statistics
from dataclasses import asdict
from typing import Any

import hub_models
import plain_loops
import small_hub
import stand_in
import torch
import transformers
from timing import seconds

from gpu.findings import Findings, labels_for_timing, stage_parser
from gpu.measuring import peak_gibibytes, profiled
from maskrcnn_benchmark.data.loading.build import training_loader
from maskrcnn_benchmark.runs.recipe import plan_for_data
from maskrcnn_benchmark.runs.train import start_run
from maskrcnn_benchmark.utils.devices import cudnn_search, dtype_name

_SIZES = {"rf_detr": "rf_detr_medium", "d_fine": "d_fine_small", "rt_detr_v2": "rt_detr_v2"}


def main() -> None:
    parser = stage_parser(__doc__)
    parser.add_argument("model", choices=_SIZES)
    parser.add_argument("--batch", type=int, default=8, help="on a GPU")
    parser.add_argument("--peer", action="store_true", help="time a tuned transformers loop too")
    parser.add_argument("--full-size", action="store_true", help="on a CPU too")
    arguments = parser.parse_args()
    findings = Findings(arguments.folder)
    on_gpu = arguments.device == "cuda"
    weights = arguments.folder / "model"
    if on_gpu or arguments.full_size:
        hub_models.save_seeded(_SIZES[arguments.model], weights)
    else:
        small_hub.save_small(arguments.model, weights)
    data, labels = labels_for_timing(arguments.folder)
    batch, count = (arguments.batch, 24) if on_gpu else (2, 2)
    settings: list[Any] = ["MODEL.WEIGHT", str(weights), "MODEL.DEVICE", arguments.device]
    settings += ["SOLVER.IMS_PER_BATCH", batch, "OUTPUT_DIR", "", "SEED", 0]
    settings += ["MODEL.MASK_ON", False, "DATASETS.TRAIN", [str(labels)], "DATASETS.TEST", []]
    settings += ["MODEL.ROI_HEADS.PADDING", "keep", "MODEL.HUB.OPTIONS", ()]
    if arguments.peer:  # Its loop does not pad a batch that jitter has shrunk.
        settings += ["INPUT.SCALE_JITTER", (1, 1)]
    run = start_run(plan_for_data(labels, None, settings).cfg)
    run.feed(training_loader(run.cfg, False, 0, run.cfg.SEED))
    run.model.train()
    findings.add(
        data=data,
        transformers=transformers.__version__,
        million_parameters=round(sum(p.numel() for p in run.model.parameters()) / 1e6, 1),
        image_size=run.cfg.INPUT.FIXED_SIZE,
        batch=batch,
        dtype=dtype_name(run.step.options.dtype),
    )
    batches = itertools.cycle(
        [
            (images.to(run.device), targets.to(run.device))
            for images, targets, _ in itertools.islice(run.loader, count)
        ]
    )

    def step() -> dict[str, torch.Tensor]:
        return run.step(*next(batches))

    # A new number of slots for objects needs a new graph, which the first pass shows.
    first_pass = [seconds(step) for _ in range(count)]
    each = seconds(step, count)
    findings.add(
        images_per_second=round(batch / each, 2),
        step_ms=round(1000 * each, 2),
        first_pass_step_ms=round(1000 * statistics.mean(first_pass[1:]), 2),
        preparation_seconds=round(max(sum(first_pass) - count * each, 0), 1),
        memory_gib=peak_gibibytes(run.device),
        graphs=asdict(run.step.graph_status()),
    )
    findings.expect(all(loss.isfinite() for loss in step().values()), "A loss is not finite.")
    status = run.step.graph_status()
    findings.expect(status.captured, f"The step is not captured, since {status.reason}.")
    findings.add(**profiled(step, run.device, 3 if on_gpu else 1))
    if arguments.peer:
        _, peer_step = plain_loops.build_transformers(run.cfg, str(weights))
        with cudnn_search(True):
            laps = [seconds(lambda: peer_step(*next(batches)), count) for _ in range(2)]
        findings.add(peer_step_ms=round(1000 * laps[1], 2), times_the_peer=round(laps[1] / each, 2))
    findings.end()


if __name__ == "__main__":
    with stand_in.installed():
        main()
