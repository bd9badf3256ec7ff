"""The stages of the GPU check, and what each needs. Only the standard library is imported."""

from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
KERNELS = CHECKOUT / "maskrcnn_benchmark/layers/_kernels.so"

# Paths within the folder of reference material. Without them, stages generate their data.
COCO_LABELS = "data/coco/annotations/instances_train2017.json"
BALLOONS = "data/balloon"
RESNET_50 = "weights/resnet50.safetensors"
"""Only a pack has this file. It is made from `RESNET_50_ON_HUB`."""
RESNET_50_ON_HUB = "timm/resnet50.a1_in1k"


@dataclass(frozen=True)
class Stage:
    command: str
    """A module of this package, and its arguments."""
    seconds: int
    """The time limit."""
    files: tuple[str, ...] = ()
    """The reference material that it reads."""
    packages: tuple[str, ...] = ()
    """What it imports beside the project's dependencies. Their bounds are in `pyproject.toml`."""


_COCO = (COCO_LABELS, "data/coco/train2017")
_FOR_TESTS = ("parity", "data/coco/annotations/instances_val2017.json")
_HUB = ("transformers", "scipy", "timm")

STAGES = {
    "doctor": Stage("doctor", 90),
    "tests": Stage("suite", 330, _FOR_TESTS, ("pytest", "hypothesis", "psutil", *_HUB)),
    "finetune": Stage("finetune", 480, (BALLOONS, RESNET_50)),
    "maskrcnn": Stage("steps maskrcnn --peer", 180, _COCO),
    "retinanet": Stage("steps mlperf-retinanet", 150, _COCO),
    # At batch 32, torchvision's RetinaNet and ours do not fit into 80 GB together.
    "retinanet-peer": Stage("steps mlperf-retinanet --peer SOLVER.IMS_PER_BATCH 16", 180, _COCO),
    "no-graphs": Stage("steps maskrcnn SOLVER.CUDA_GRAPHS False", 120, _COCO),
    "no-search": Stage("steps maskrcnn SOLVER.CUDNN_SEARCH never", 90, _COCO),
    "rf-detr": Stage("hub_steps rf_detr --batch 4 --peer", 150, _COCO, _HUB),
    "d-fine": Stage("hub_steps d_fine", 120, _COCO, _HUB),
    "rt-detr": Stage("hub_steps rt_detr_v2", 120, _COCO, _HUB),
    "compiled": Stage("steps maskrcnn SOLVER.COMPILE True", 300, _COCO),
}
"""In the order in which they run."""

PACKS = {
    "speed": [name for name in STAGES if name != "finetune"],
    "finetune": ["doctor", "finetune"],
}
"""The stages that travel together. ResNet-50 leaves no room for the others' files in 64 MiB."""
