"""Print the CPU table of docs/performance.md. Each row is measured in a process of its own."""

import argparse

import rows_data
import rows_inference
import rows_operators
import step
import torch
from timing import describe, in_new_process

from maskrcnn_benchmark.utils.devices import dtype_name, resolve_dtype

ROWS = {
    "step": step.mask_rcnn,
    "trained": step.trained_mask_rcnn,
    "memory": step.peak_memory,
    "profile": step.profile,
    "retinanet": step.retinanet,
    "inference": rows_inference.file_to_masks,
    "decoding": rows_inference.retinanet_decoding,
    "roi_align": rows_operators.roi_align,
    "nms": rows_operators.nms,
    "loader": rows_data.loader,
    "photos": rows_data.photos,
    "scoring": rows_data.scoring,
    "annotations": rows_data.annotations,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    names, cpu = parser.parse_args().only, torch.device("cpu")
    print(f"{describe(cpu)}, {dtype_name(resolve_dtype('auto', cpu))}\n")
    print("| Work | Measured |\n|---|---|")
    for name in names:
        for row in in_new_process(ROWS[name]):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
