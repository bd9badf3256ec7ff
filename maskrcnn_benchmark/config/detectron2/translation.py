"""From all of detectron2's values to this project's, whose namesakes may mean other things."""

import os
from collections.abc import Mapping
from typing import Any, NoReturn

from maskrcnn_benchmark.errors import InputError

Values = dict[str, object]

CONVENTIONS = {
    "MODEL.BOX_CONVENTION": "continuous",
    "MODEL.ANCHOR_STYLE": "detectron2",
    "MODEL.RULES": "detectron2",
    "MODEL.FROZEN_BN_EPS": 1e-5,
}
"""The settings that hold for all of detectron2's models."""

_BACKBONES = ("build_resnet_backbone", "build_resnet_fpn_backbone")
_RETINANET_BACKBONE = "build_retinanet_resnet_fpn_backbone"
_SCHEDULES = "WarmupMultiStepLR", "WarmupCosineLR", "WarmupStepWithFixedGammaLR"
_CATALOG_HOME = "https://dl.fbaipublicfiles.com/detectron/ImageNetPretrained/"
_CATALOG = {
    "FAIR/R-50-GN": "47261647/R-50-GN",
    "FAIR/R-101-GN": "47592356/R-101-GN",
    "FAIR/X-101-32x8d": "20171220/X-101-32x8d",
    "FAIR/X-101-64x4d": "FBResNeXt/X-101-64x4d",
    "FAIR/X-152-32x8d-IN5k": "25093814/X-152-32x8d-IN5k",
    "MSRA/R-50": "MSRA/R-50",
    "MSRA/R-101": "MSRA/R-101",
}


class _Section:
    """One section of detectron2's values, whose keys and subsections are read as attributes."""

    def __init__(self, values: Mapping[str, object], name: str) -> None:
        self.values = values
        self.name = name

    def __getattr__(self, key: str) -> Any:
        """The value of the key in this section, or else the subsection of that name."""
        name = f"{self.name}.{key}".lstrip(".")
        return self.values[name] if name in self.values else _Section(self.values, name)

    def refuse(self, key: str, supported: str) -> NoReturn:
        """Raise an InputError that the key's value is unsupported, and say what is `supported`."""
        raise InputError(
            f"detectron2's {f'{self.name}.{key}'.lstrip('.')} {getattr(self, key)!r} is not "
            f"supported. Here it must be {supported}."
        )

    def one_of(self, key: str, *choices: object) -> Any:
        """The key's value, which is refused unless it is one of the `choices`."""
        if getattr(self, key) not in choices:
            self.refuse(key, " or ".join(map(repr, choices)))
        return getattr(self, key)

    def same(self, *keys: str) -> Values:
        """The values, by dotted key, of keys that have the same name and meaning here."""
        return {f"{self.name}.{key}".lstrip("."): getattr(self, key) for key in keys}

    def norm(self) -> str:
        """This project's name for the section's NORM. It is empty for none."""
        kind = "SyncBN" if self.NORM.startswith(("naiveSyncBN", "nnSyncBN")) else self.NORM
        if kind not in ("", "None", "FrozenBN", "BN", "SyncBN", "GN", "LN"):
            self.refuse("NORM", "FrozenBN, BN, a kind of SyncBN, GN or LN")
        return kind.removeprefix("None")

    def thresholds(self) -> Values:
        """The section's IOU_THRESHOLDS, as thresholds of background and foreground."""
        labels = self.one_of("IOU_LABELS", (0, 1), (0, -1, 1))
        ious = self.IOU_THRESHOLDS
        if len(ious) != len(labels) - 1:
            self.refuse("IOU_THRESHOLDS", "one fewer than IOU_LABELS")
        return _under(self.name, BG_IOU_THRESHOLD=ious[0], FG_IOU_THRESHOLD=ious[-1])

    def places(self, maps: Mapping[str, int], in_a_row: bool = False) -> list[int]:
        """The indices of the section's IN_FEATURES among the backbone's `maps`."""
        places = [list(maps).index(name) for name in self.IN_FEATURES if name in maps]
        is_row = places and places == list(range(places[0], places[-1] + 1))
        if not places or len(places) < len(self.IN_FEATURES) or (in_a_row and not is_row):
            among = f"among {', '.join(maps)}"
            self.refuse("IN_FEATURES", f"consecutive ones {among}" if in_a_row else among)
        return places

    def box_loss(self) -> str:
        """The name of the section's box loss, which is refused if this project lacks it."""
        return self.one_of("BBOX_REG_LOSS_TYPE", "smooth_l1", "giou", "diou", "ciou")


def _under(section: str, **values: object) -> Values:
    """The values by dotted key, under `section`."""
    return {f"{section}.{key}": value for key, value in values.items()}


def _has_gpu() -> bool:
    import torch  # Not at the top, so that overrides can be checked before torch loads.

    return torch.cuda.is_available()


def translate(values: Mapping[str, object]) -> Values:
    """Translate all of detectron2's values into this project's. Both are by dotted key."""
    root = _Section(values, "")
    root.one_of("VERSION", 2)
    on_gpu = root.MODEL.DEVICE.startswith("cuda") and _has_gpu()
    return {
        **root.same("OUTPUT_DIR", "SEED"),
        **_model(root.MODEL, root.TEST.DETECTIONS_PER_IMAGE),
        **_data(root),
        **_solver(root.SOLVER),
        **_testing(root.TEST, root.INPUT.MIN_SIZE_TEST),
        "MODEL.DEVICE": root.MODEL.DEVICE if on_gpu else "cpu",
        "DTYPE": "float16" if on_gpu and root.SOLVER.AMP.ENABLED else "float32",
    }


def _model(model: _Section, detections: int) -> Values:
    """Translate the MODEL section. `detections` is the limit for one image."""
    family = model.one_of("META_ARCHITECTURE", "GeneralizedRCNN", "RetinaNet", "ProposalNetwork")
    model.one_of("LOAD_PROPOSALS", False)
    model.ANCHOR_GENERATOR.one_of("NAME", "DefaultAnchorGenerator")
    backbone, maps = _backbone(model)
    name = _CATALOG.get(model.WEIGHTS.removeprefix("catalog://ImageNetPretrained/"))
    ours = CONVENTIONS | backbone | _under("MODEL.ROI_HEADS", DETECTIONS_PER_IMG=detections)
    ours |= _under(
        "MODEL",
        META_ARCHITECTURE="GeneralizedRCNN",
        WEIGHT=f"{_CATALOG_HOME}{name}.pkl" if name else model.WEIGHTS,
        RETINANET_ON=family == "RetinaNet",
        RPN_ONLY=family == "ProposalNetwork",
        ANCHOR_OFFSET=model.ANCHOR_GENERATOR.OFFSET,
        MASK_ON=False,
        KEYPOINT_ON=False,
    )
    if family == "RetinaNet":
        return ours | _retinanet(model, maps) | {"TEST.DETECTIONS_PER_IMG": detections}
    ours |= _rpn(model, maps)
    if family != "ProposalNetwork":
        ours |= _roi_heads(model, maps)
    return ours


def _backbone(model: _Section) -> tuple[Values, dict[str, int]]:
    """Translate the backbone's settings. Also returns the stride of each of its maps, by name."""
    resnet = model.RESNETS
    fpn = model.FPN
    name = model.BACKBONE.one_of("NAME", *_BACKBONES, _RETINANET_BACKBONE)
    depth = resnet.one_of("DEPTH", 18, 34, 50, 101, 152)
    first = 2
    has_pyramid = "fpn" in name
    if has_pyramid:
        stages = "res2", "res3", "res4", "res5"
        first = 6 - len(fpn.one_of("IN_FEATURES", *(stages[start:] for start in range(4))))
        kind = "FPN-RETINANET" if name == _RETINANET_BACKBONE else "FPN"
        last = 7 if name == _RETINANET_BACKBONE else 6
        maps = {f"p{level}": 2**level for level in range(first, last + 1)}
        resnet.one_of("RES5_DILATION", 1)
    elif resnet.one_of("OUT_FEATURES", ("res4",), ("res5",)) == ("res4",):
        kind = "C4"
        maps = {"res4": 16}
    else:
        kind = "C5"
        maps = {"res5": 32 // resnet.one_of("RES5_DILATION", 1, 2)}
    if not resnet.norm():
        resnet.refuse("NORM", "a norm, such as FrozenBN")
    ours = resnet.same("NUM_GROUPS", "WIDTH_PER_GROUP", "STRIDE_IN_1X1")
    ours |= resnet.same("STEM_OUT_CHANNELS", "RES2_OUT_CHANNELS")
    ours |= _under(
        "MODEL.RESNETS",
        NORM=resnet.norm(),
        BODY_DILATION=resnet.RES5_DILATION if kind == "C5" else 1,
        BACKBONE_OUT_CHANNELS=fpn.OUT_CHANNELS,
        STAGE_WITH_DCN=(
            *resnet.DEFORM_ON_PER_STAGE[:3],
            kind != "C4" and resnet.DEFORM_ON_PER_STAGE[3],
        ),
        WITH_MODULATED_DCN=resnet.DEFORM_MODULATED,
        DEFORMABLE_GROUPS=resnet.DEFORM_NUM_GROUPS,
    )
    ours |= _under("MODEL.FPN", NORM=fpn.norm(), FUSE_TYPE=fpn.FUSE_TYPE, FIRST_STAGE=first - 1)
    ours |= _under(
        "MODEL.BACKBONE",
        CONV_BODY=f"R-{depth}-{kind}",
        FREEZE_CONV_BODY_AT=model.BACKBONE.FREEZE_AT,
    )
    ours |= {
        "DATALOADER.SIZE_DIVISIBILITY": 32 if has_pyramid else 0,
        "MODEL.RPN.USE_FPN": has_pyramid,
    }
    return ours, maps


def _anchors(model: _Section, head: _Section, maps: dict[str, int], stride_key: str) -> Values:
    """Translate the anchors of `head`, the RPN or RetinaNet, whose strides go to `stride_key`."""
    places = head.places(maps)
    generator = model.ANCHOR_GENERATOR

    def for_each_level(key: str) -> tuple[tuple[float, ...], ...]:
        """The anchor generator's value as one tuple for each level. A single list serves all."""
        lists = getattr(generator, key)
        lists = lists if isinstance(lists[0], tuple | list) else [lists]
        if len(lists) not in (1, len(places)):
            generator.refuse(key, f"one list, or one for each of the {len(places)} maps")
        return tuple(map(tuple, lists)) * (len(places) // len(lists))

    return {
        f"{head.name}.ANCHOR_SIZES": for_each_level("SIZES"),
        f"{head.name}.ASPECT_RATIOS": for_each_level("ASPECT_RATIOS"),
        f"{head.name}.{stride_key}": [maps[name] for name in head.IN_FEATURES],
        "MODEL.RPN.MAPS": () if places == list(range(len(maps))) else places,
    }


def _rpn(model: _Section, maps: dict[str, int]) -> Values:
    """Translate the settings of the region proposal network."""
    rpn = model.RPN
    model.PROPOSAL_GENERATOR.one_of("NAME", "RPN")
    rpn.one_of("HEAD_NAME", "StandardRPNHead")
    ours = _anchors(model, rpn, maps, "ANCHOR_STRIDE") | rpn.thresholds()
    ours |= rpn.same("BATCH_SIZE_PER_IMAGE", "POSITIVE_FRACTION", "NMS_THRESH")
    ours |= rpn.same("BBOX_REG_WEIGHTS", "SMOOTH_L1_BETA")
    for phase in ("TRAIN", "TEST"):
        before, after = (getattr(rpn, f"{when}_NMS_TOPK_{phase}") for when in ("PRE", "POST"))
        for name, count in (("PRE", before), ("POST", after), ("FPN_POST", after)):
            ours[f"MODEL.RPN.{name}_NMS_TOP_N_{phase}"] = count
    return ours | _under(
        "MODEL.RPN",
        CONV_WIDTHS=rpn.CONV_DIMS,
        STRADDLE_THRESH=rpn.BOUNDARY_THRESH,
        MIN_SIZE=model.PROPOSAL_GENERATOR.MIN_SIZE,
        FPN_POST_NMS_PER_BATCH=False,
        BOX_LOSS=rpn.box_loss(),
        BOX_LOSS_WEIGHT=rpn.BBOX_REG_LOSS_WEIGHT * rpn.LOSS_WEIGHT,
        OBJECTNESS_WEIGHT=rpn.LOSS_WEIGHT,
    )


def _retinanet(model: _Section, maps: dict[str, int]) -> Values:
    """Translate the settings of RetinaNet's head."""
    head = model.RETINANET
    ours = _anchors(model, head, maps, "ANCHOR_STRIDES") | head.thresholds()
    ours |= head.same("NUM_CONVS", "PRIOR_PROB", "BBOX_REG_WEIGHTS")
    return ours | _under(
        "MODEL.RETINANET",
        NUM_CLASSES=head.NUM_CLASSES + 1,
        SCALES_PER_OCTAVE=1,
        NORM=head.norm(),
        LOSS_ALPHA=head.FOCAL_LOSS_ALPHA,
        LOSS_GAMMA=head.FOCAL_LOSS_GAMMA,
        BOX_LOSS=head.box_loss(),
        BBOX_REG_BETA=head.SMOOTH_L1_LOSS_BETA,
        BBOX_REG_WEIGHT=1.0,
        INFERENCE_TH=head.SCORE_THRESH_TEST,
        PRE_NMS_TOP_N=head.TOPK_CANDIDATES_TEST,
        NMS_TH=head.NMS_THRESH_TEST,
    )


def _roi_heads(model: _Section, maps: dict[str, int]) -> Values:
    """Translate the settings of the box, mask and keypoint heads."""
    heads = model.ROI_HEADS
    box = model.ROI_BOX_HEAD
    cascade = model.ROI_BOX_CASCADE_HEAD
    mask = model.ROI_MASK_HEAD
    keypoint = model.ROI_KEYPOINT_HEAD
    kind = heads.one_of("NAME", "Res5ROIHeads", "StandardROIHeads", "CascadeROIHeads")
    is_res5 = kind == "Res5ROIHeads"
    is_cascade = kind == "CascadeROIHeads"
    if is_res5:
        heads.one_of("IN_FEATURES", ("res4",))
        model.one_of("KEYPOINT_ON", False)
    else:
        box.one_of("NAME", "FastRCNNConvFCHead")
    if model.MASK_ON:
        mask.one_of("NAME", "MaskRCNNConvUpsampleHead")
    if model.KEYPOINT_ON:
        keypoint.one_of("NAME", "KRCNNConvDeconvUpsampleHead")
    if is_cascade:
        box.one_of("CLS_AGNOSTIC_BBOX_REG", True)
        heads.one_of("IOU_THRESHOLDS", cascade.IOUS[:1])
    if box.USE_FED_LOSS:
        box.one_of("USE_SIGMOID_CE", True)

    first = heads.places(maps, in_a_row=True)[0]
    ours = model.same("MASK_ON", "KEYPOINT_ON") | heads.thresholds()
    ours |= heads.same("BATCH_SIZE_PER_IMAGE", "POSITIVE_FRACTION")
    for head in (box, mask, keypoint):
        pooler = head.one_of("POOLER_TYPE", "ROIAlignV2", "ROIAlign")
        if pooler == box.POOLER_TYPE:
            pooler = ""  # It follows MODEL.ROI_ALIGN_ALIGNED.
        ours |= head.same("POOLER_RESOLUTION", "POOLER_SAMPLING_RATIO")
        scales = [1 / maps[name] for name in heads.IN_FEATURES]
        ours |= _under(head.name, POOLER_SCALES=scales, POOLER_TYPE=pooler)
    ours |= _under(
        "MODEL",
        CASCADE_ON=is_cascade,
        CLS_AGNOSTIC_BBOX_REG=box.CLS_AGNOSTIC_BBOX_REG,
        ROI_ALIGN_ALIGNED=box.POOLER_TYPE == "ROIAlignV2",
    )
    ours |= _under("MODEL.CASCADE", IOUS=cascade.IOUS, BBOX_REG_WEIGHTS=cascade.BBOX_REG_WEIGHTS)
    ours |= _under(
        heads.name,
        FIRST_MAP=first,
        APPEND_TRUTH=heads.PROPOSAL_APPEND_GT,
        TRAIN_ON_PRED_BOXES=box.TRAIN_ON_PRED_BOXES and kind == "StandardROIHeads",
        BBOX_REG_WEIGHTS=box.BBOX_REG_WEIGHTS,
        SCORE_THRESH=heads.SCORE_THRESH_TEST,
        NMS=heads.NMS_THRESH_TEST,
    )
    ours |= box.same("SMOOTH_L1_BETA") | _under(
        box.name,
        NUM_CLASSES=heads.NUM_CLASSES + 1,
        FEATURE_EXTRACTOR="ResNet50Conv5ROIFeatureExtractor"
        if is_res5
        else "FPNXconv1fcFeatureExtractor",
        NUM_STACKED_CONVS=box.NUM_CONV,
        CONV_HEAD_DIM=box.CONV_DIM,
        NUM_FCS=box.NUM_FC,
        MLP_HEAD_DIM=box.FC_DIM,
        NORM=box.norm(),
        BOX_LOSS=box.box_loss(),
        BOX_LOSS_WEIGHT=box.BBOX_REG_LOSS_WEIGHT,
        SIGMOID=box.USE_SIGMOID_CE,
        FEDERATED_CLASSES=box.FED_LOSS_NUM_CLASSES if box.USE_FED_LOSS else 0,
        FEDERATED_POWER=box.FED_LOSS_FREQ_WEIGHT_POWER,
    )
    ours |= _under(
        mask.name,
        SHARE_BOX_FEATURE_EXTRACTOR=is_res5,
        FEATURE_EXTRACTOR="MaskRCNNFPNFeatureExtractor",
        PREDICTOR="MaskRCNNConvsPredictor" if is_res5 and mask.NUM_CONV else "MaskRCNNC4Predictor",
        CONV_LAYERS=[mask.CONV_DIM] * mask.NUM_CONV,
        UPSAMPLED_CHANNELS=mask.CONV_DIM,
        NORM=mask.norm(),
        CLS_AGNOSTIC=mask.CLS_AGNOSTIC_MASK,
        RESOLUTION=2 * ((box.POOLER_RESOLUTION + 1) // 2 if is_res5 else mask.POOLER_RESOLUTION),
    )
    return ours | _under(
        keypoint.name,
        SHARE_BOX_FEATURE_EXTRACTOR=False,
        NUM_CLASSES=keypoint.NUM_KEYPOINTS,
        CONV_LAYERS=keypoint.CONV_DIMS,
        RESOLUTION=4 * keypoint.POOLER_RESOLUTION,
        LOSS_WEIGHT=keypoint.LOSS_WEIGHT,
        MEAN_OVER_VISIBLE=keypoint.NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS,
    )


def _data(root: _Section) -> Values:
    """Translate the settings of the data sets, the input images and the loader."""
    images = root.INPUT
    loader = root.DATALOADER
    model = root.MODEL
    unit = 1 if images.one_of("FORMAT", "BGR", "RGB") == "BGR" else 255
    flip = images.one_of("RANDOM_FLIP", "horizontal", "vertical", "none")
    sizes = images.MIN_SIZE_TRAIN
    if images.one_of("MIN_SIZE_TRAIN_SAMPLING", "choice", "range") == "range":
        if len(sizes) != 2 or not 0 <= sizes[1] - sizes[0] < 10_000:
            images.refuse("MIN_SIZE_TRAIN", "the least and the greatest size, for a range")
        sizes = tuple(range(sizes[0], sizes[1] + 1))
    for key in ("PIXEL_MEAN", "PIXEL_STD"):
        if len(getattr(model, key)) != 3:
            model.refuse(key, "three numbers")
    images.one_of("MASK_FORMAT", "polygon", "bitmask")
    sampler = loader.one_of("SAMPLER_TRAIN", "TrainingSampler", "RepeatFactorTrainingSampler")
    ours = root.DATASETS.same("TRAIN", "TEST") | loader.same("NUM_WORKERS", "ASPECT_RATIO_GROUPING")
    ours |= images.same("MAX_SIZE_TRAIN", "MIN_SIZE_TEST", "MAX_SIZE_TEST")
    ours |= _under(
        "INPUT",
        MIN_SIZE_TRAIN=sizes,
        TO_BGR255=unit == 1,
        PIXEL_MEAN=[value / unit for value in model.PIXEL_MEAN],
        PIXEL_STD=[value / unit for value in model.PIXEL_STD],
        HORIZONTAL_FLIP_PROB_TRAIN=0.5 if flip == "horizontal" else 0.0,
        VERTICAL_FLIP_PROB_TRAIN=0.5 if flip == "vertical" else 0.0,
        WINDOW_TYPE=images.CROP.TYPE if images.CROP.ENABLED else "",
        WINDOW_SIZE=images.CROP.SIZE,
        LEAST_SHOWN=0.0,
    )
    return ours | _under(
        "DATALOADER",
        KEEP_EMPTY_IMAGES=not loader.FILTER_EMPTY_ANNOTATIONS,
        MIN_KEYPOINTS=model.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE if model.KEYPOINT_ON else 0,
        REPEAT_THRESHOLD=loader.REPEAT_THRESHOLD if sampler.startswith("Repeat") else 0.0,
        REPEAT_POWER=0.5 if loader.REPEAT_SQRT else 1.0,
    )


def _solver(solver: _Section) -> Values:
    """Translate the settings of the optimizer, its schedule and gradient clipping."""
    kind = solver.one_of("LR_SCHEDULER_NAME", *_SCHEDULES)
    length = solver.MAX_ITER
    steps = solver.STEPS
    warmup = min(solver.WARMUP_ITERS, length)
    clip = solver.CLIP_GRADIENTS
    if kind == "WarmupStepWithFixedGammaLR":
        parts = min(solver.NUM_DECAYS, length) + 1
        steps = [-(-length * number // parts) for number in range(1, parts)]
    if kind == "WarmupCosineLR":
        solver.one_of("RESCALE_INTERVAL", False)
    elif solver.RESCALE_INTERVAL:
        steps = [round(warmup + step * (1 - warmup / length)) for step in steps]
    limit = clip.CLIP_VALUE if clip.ENABLED else 0.0
    batch = solver.IMS_PER_BATCH
    clipped = clip.one_of("CLIP_TYPE", "value", "norm", "full_model")
    if reference := solver.REFERENCE_WORLD_SIZE:
        batch = round(batch * int(os.environ.get("WORLD_SIZE", 1)) / reference)
    ours = solver.same("BASE_LR", "MAX_ITER", "GAMMA", "MOMENTUM", "NESTEROV", "BIAS_LR_FACTOR")
    ours |= solver.same("WEIGHT_DECAY", "WEIGHT_DECAY_NORM", "WARMUP_FACTOR", "WARMUP_METHOD")
    ours |= solver.same("CHECKPOINT_PERIOD")
    bias_decay = solver.WEIGHT_DECAY_BIAS
    return ours | _under(
        "SOLVER",
        IMS_PER_BATCH=batch,
        REFERENCE_BATCH=solver.IMS_PER_BATCH if reference else 0,
        LR_SCHEDULE="cosine" if kind == "WarmupCosineLR" else "multistep",
        COSINE_END=solver.BASE_LR_END / solver.BASE_LR if solver.BASE_LR_END else 0.0,
        STEPS=steps,
        WARMUP_ITERS=warmup,
        WEIGHT_DECAY_BIAS=solver.WEIGHT_DECAY if bias_decay < 0 else bias_decay,
        CLIP_GRAD_NORM=limit if clipped == "full_model" else 0.0,
        CLIP_EACH=0.0 if clipped == "full_model" else limit,
        CLIP_EACH_NORM=clip.NORM_TYPE if clipped == "norm" else 0.0,
    )


def _testing(test: _Section, test_size: int) -> Values:
    """Translate the TEST section. The view at `test_size` is always made, so it is not added."""
    views = test.AUG
    expected = [
        (task, metric, (float(value) / 100, float(tolerance) / 100))
        for task, metric, value, tolerance in test.EXPECTED_RESULTS
    ]
    ours = _under("TEST", EXPECTED_RESULTS=expected, EXPECTED_RESULTS_SIGMA_TOL=1.0)
    return (
        ours
        | {"SOLVER.TEST_PERIOD": test.EVAL_PERIOD}
        | _under(
            "TEST.BBOX_AUG",
            ENABLED=views.ENABLED,
            SCALES=[size for size in views.MIN_SIZES if size != test_size],
            MAX_SIZE=views.MAX_SIZE,
            H_FLIP=views.FLIP,
            SCALE_H_FLIP=views.FLIP,
        )
    )
