"""Time and profile a large training step, alone or beside tuned torchvision's."""

from dataclasses import asdict
from typing import Any

import stand_in
import torch
from step import OURS, TUNED, contestants
from timing import COCO, race, seconds

from gpu.findings import Findings, labels_for_timing, stage_parser
from gpu.measuring import peak_gibibytes, profiled
from maskrcnn_benchmark.utils.devices import dtype_name

_H100_GOALS = {"maskrcnn": 250, "mlperf-retinanet": 330}
"""In images a second. A stage that misses its goal still passes."""
_TINY = {
    "SOLVER.IMS_PER_BATCH": 2,
    "INPUT.FIXED_SIZE": [96, 64],
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4,
    "MODEL.ROI_HEADS.PADDING": "keep",
}


def main() -> None:
    parser = stage_parser(__doc__)
    parser.add_argument("model", choices=_H100_GOALS)
    parser.add_argument("--peer", action="store_true", help="also time tuned torchvision")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE")
    arguments = parser.parse_intermixed_args()
    findings = Findings(arguments.folder)
    device = torch.device(arguments.device)
    on_gpu = device.type == "cuda"

    data, labels = labels_for_timing(arguments.folder)
    overrides: list[Any] = ["DATASETS.TRAIN", [str(labels)], "SOLVER.CUDNN_SEARCH", "always"]
    if data == "generated" and arguments.model == "maskrcnn":
        overrides += ["INPUT.FIXED_SIZE", [1333, 800]]  # As large as COCO's wide images.
    overrides += arguments.opts
    if not on_gpu:
        torch.compiler.set_stance(force_backend="aot_eager")
        overrides += [word for pair in _TINY.items() for word in pair]
    sides = [OURS, TUNED] if arguments.peer else [OURS]
    cfg, contenders = contestants(arguments.model, COCO, device, sides, overrides)
    ours = contenders[OURS]
    step = ours.args[0]
    batch = cfg.SOLVER.IMS_PER_BATCH
    findings.add(data=data, batch=batch, dtype=dtype_name(step.options.dtype))

    # These steps prepare both batches' shapes and the update. An eager step does not time its
    # preparation, so that is taken to be what they need beyond as many later steps.
    first_steps = 4 if on_gpu else 2
    first_seconds = first_steps * seconds(ours, first_steps)
    graphs = step.graph_status()
    findings.add(graphs=asdict(graphs), memory_gib=peak_gibibytes(device))
    findings.expect(graphs.captured == cfg.SOLVER.CUDA_GRAPHS, f"Not captured: {graphs.reason}")
    findings.expect(getattr(step, "compiled", False) == cfg.SOLVER.COMPILE, "Not compiled.")

    rounds, repeats = (5, 6) if on_gpu else (1, 1)
    times = race(contenders, rounds, repeats)
    findings.add(
        images_per_second=round(batch / times[OURS], 2),
        step_ms=round(1000 * times[OURS], 2),
        preparation_seconds=round(max(first_seconds - first_steps * times[OURS], 0), 1),
    )
    if arguments.peer:
        findings.add(
            torchvision_images_per_second=round(batch / times[TUNED], 2),
            times_torchvision=round(times[TUNED] / times[OURS], 2),
        )
    if not arguments.opts:
        findings.add(goal_on_h100=_H100_GOALS[arguments.model])
    findings.expect(all(loss.isfinite() for loss in ours().values()), "A loss is not finite.")
    findings.add(**profiled(ours, device, 4 if on_gpu else 1))
    findings.end()


if __name__ == "__main__":
    with stand_in.installed():
        main()
