"""What a config's model is scored on."""

from maskrcnn_benchmark.config.node import Config

PROPOSALS, CLASSIFICATION = "box_proposal", "classification"


def classifies(cfg: Config) -> bool:
    return cfg.MODEL.META_ARCHITECTURE == "Classifier"


def tasks_of(cfg: Config) -> tuple[str, ...]:
    if classifies(cfg):
        return (CLASSIFICATION,)
    if cfg.MODEL.RETINANET_ON:
        return ("bbox",)
    if cfg.MODEL.RPN_ONLY:
        return (PROPOSALS,)
    return ("bbox", *["segm"] * cfg.MODEL.MASK_ON, *["keypoints"] * cfg.MODEL.KEYPOINT_ON)
