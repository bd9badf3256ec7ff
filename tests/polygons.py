"""Data that a small detector learns in seconds, and the `maskrcnn demo` command that trains it.

The demo's own shapes take minutes to tell apart. These have a colour for each class, and lie where
the demo looks for its data.
"""

import json

import numpy as np
from PIL import Image, ImageDraw
from tiny import words

SIDE = 64
CLASSES = {"triangle": "red", "square": "lime", "hexagon": "blue"}
QUICK = {
    "SEED": 0,
    "DTYPE": "float32",
    "MODEL.DEVICE": "cpu",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 24,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN": 32,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 20,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 24,
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 64,
    "MODEL.ROI_MASK_HEAD.CONV_LAYERS": [16],
    "INPUT.MIN_SIZE_TRAIN": [SIDE],
    "INPUT.MIN_SIZE_TEST": SIDE,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 200,
    "SOLVER.BASE_LR": 0.004,
    "SOLVER.WARMUP_ITERS": 20,
}


def write_split(folder, split, count, rng):
    """Each image has a regular polygon in its left half and another in its right half."""
    (folder / split).mkdir(parents=True)
    images, objects = [], []
    for number in range(count):
        picture = Image.fromarray(rng.integers(60, 120, (SIDE, SIDE, 3), np.uint8))
        for middle in (SIDE / 4, 3 * SIDE / 4):
            label, radius = int(rng.integers(3)), rng.uniform(10, 14)
            corners = (3, 4, 6)[label]
            angles = 2 * np.pi * (np.arange(corners) / corners + rng.random())
            centre = middle + rng.uniform(-2, 2), rng.uniform(radius, SIDE - radius)
            points = centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1)
            outline = points.ravel().tolist()
            ImageDraw.Draw(picture).polygon(outline, list(CLASSES.values())[label])
            item = {"id": len(objects) + 1, "image_id": number, "category_id": label + 1}
            box = [*points.min(0), *np.ptp(points, axis=0)]
            objects.append(item | {"bbox": box, "segmentation": [outline]})
        picture.save(folder / split / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": SIDE, "height": SIDE})
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES, 1)]
    content = {"images": images, "annotations": objects, "categories": categories}
    (folder / "annotations").mkdir(exist_ok=True)
    (folder / f"annotations/instances_{split}.json").write_text(json.dumps(content))


def demo(folder):
    return "demo", "--output", folder, *words(QUICK | {"MODEL.ROI_BOX_HEAD.NUM_CLASSES": 4})
