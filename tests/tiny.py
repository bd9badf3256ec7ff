"""Models and data small enough for a test to train."""

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.preparation.shapes import write_shapes

THIN = {
    "SEED": 0,
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHT": "",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 16,
    "MODEL.GROUP_NORM.NUM_GROUPS": 4,
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 32,
    "MODEL.RPN.PRE_NMS_TOP_N_TRAIN": 50,
    "MODEL.RPN.PRE_NMS_TOP_N_TEST": 50,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN": 40,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 20,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 10,
    "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 5,
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 32,
    "MODEL.ROI_BOX_HEAD.CONV_HEAD_DIM": 16,
    "MODEL.ROI_MASK_HEAD.CONV_LAYERS": (8,),
    "MODEL.ROI_KEYPOINT_HEAD.CONV_LAYERS": (8,),
    "MODEL.RETINANET.NUM_CLASSES": 5,
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "INPUT.MIN_SIZE_TEST": 64,
    "INPUT.PIXEL_STD": [57.0, 57.0, 57.0],
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.BASE_LR": 0.001,
    "SOLVER.WARMUP_ITERS": 2,
    "SOLVER.LOG_PERIOD": 1,
    "TEST.IMS_PER_BATCH": 2,
}


def words(settings):
    """Settings as `KEY VALUE` arguments."""
    return [str(word) for pair in settings.items() for word in pair]


def tiny_config(name="e2e_mask_rcnn_R_18_FPN_1x", settings=None):
    cfg = load_config(name)
    cfg.merge_from_other_cfg(THIN | (settings or {}))
    return cfg


def tiny_data(folder, train=8, val=5):
    """Write a few images of shapes, and return the settings that name them."""
    write_shapes(folder, train, val)
    names = [(str(folder / f"annotations/instances_{split}.json"),) for split in ("train", "val")]
    return {"DATASETS.TRAIN": names[0], "DATASETS.TEST": names[1]}
