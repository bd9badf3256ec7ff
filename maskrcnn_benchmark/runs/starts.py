"""The recipe and the optimizer that suit the machine, and the weights that a run starts from.

A published ResNet-50 detector is fine-tuned gently, with AdamW. All other weights get Muon, which
teaches fresh heads in far fewer steps.
"""

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.config.node import Values, flatten
from maskrcnn_benchmark.config.settings import Origin
from maskrcnn_benchmark.errors import DownloadError, InputError
from maskrcnn_benchmark.modeling.detector import GeneralizedRCNN, describe
from maskrcnn_benchmark.modeling.registry import META_ARCHITECTURES
from maskrcnn_benchmark.runs.plan import Plan
from maskrcnn_benchmark.weights.changes import differ
from maskrcnn_benchmark.weights.importers.imagenet import (
    body_magnitude,
    has_bottlenecks,
    has_detection_heads,
    resnet_depth,
)
from maskrcnn_benchmark.weights.sources import read_source
from maskrcnn_benchmark.weights.storage import Checkpoint

_RECIPE = GeneralizedRCNN.recipe
_FAMILY = "MODEL.META_ARCHITECTURE"
_BODY = "MODEL.BACKBONE.CONV_BODY"
_FOR_ATTACHED_HEADS: Values = {
    "SOLVER.OPTIMIZER": "muon",
    "SOLVER.MUON_LAYERS": "added",
    "SOLVER.HEADS_LR": 0.004,
}


def choose_start(plan: Plan, learns_keypoints: bool, given_weights: Checkpoint) -> None:
    """Choose R-CNN's recipe, and unless the user gave some, the best weights that can be had."""
    on_cpu = not plan.cfg.MODEL.DEVICE.startswith("cuda")
    plan.use_recipe(_RECIPE.config(on_cpu, is_small=False))
    if plan.is_given("MODEL.WEIGHT"):
        _suit_given_weights(plan, on_cpu, given_weights)
    else:
        _choose_weights(plan, on_cpu, learns_keypoints)
    _suit_frozen_layers(plan)


def hasten_attached_heads(plan: Plan) -> None:
    """Under a recipe with AdamW, let Muon teach the attached heads, which start fresh."""
    uses_adamw = plan.cfg.SOLVER.OPTIMIZER == "adamw" and not plan.is_given("SOLVER.OPTIMIZER")
    if uses_adamw and describe(plan.cfg).attached:
        plan.choose(_FOR_ATTACHED_HEADS, Origin.DERIVED)


def _choose_weights(plan: Plan, on_cpu: bool, learns_keypoints: bool) -> None:
    """Start from COCO weights, or from ImageNet's if those cannot be downloaded."""
    before = plan.request
    if learns_keypoints:
        plan.choose({"MODEL.WEIGHT": _RECIPE.keypoint_weights})
    elif not on_cpu:
        plan.choose({"MODEL.WEIGHT": _RECIPE.gpu_weights}, Origin.MACHINE)
    try:
        _take_architecture(plan, read_source(plan.cfg.MODEL.WEIGHT, plan.cfg))
    except DownloadError as error:
        plan.notes.append(
            f"COCO weights cannot be downloaded, so this starts from ImageNet weights. {error}"
        )
        plan.request = before
        _use_muon_recipe(plan, on_cpu, is_small=on_cpu)
        if not on_cpu:
            plan.choose({"MODEL.WEIGHT": plan.cfg.MODEL.FALLBACK_WEIGHT}, Origin.MACHINE)


def _suit_given_weights(plan: Plan, on_cpu: bool, weights: Checkpoint) -> None:
    """Fit the recipe to the user's weights, which are a detector's, a backbone's or none."""
    is_deep = has_bottlenecks(weights)
    body = plan.cfg.value(_BODY) if plan.is_given(_BODY) else _body_of(weights)
    stored = weights.get("config", {})
    had_muon = (
        stored.get("SOLVER.OPTIMIZER") == "muon" and stored.get("SOLVER.MUON_LAYERS") != "added"
    )
    if not plan.cfg.MODEL.WEIGHT:
        plan.use_recipe(_RECIPE.config(on_cpu, is_small=True))
        plan.choose(_RECIPE.from_scratch, Origin.DERIVED)
    elif had_muon or not (is_deep and has_detection_heads(weights)):
        _use_muon_recipe(plan, on_cpu, is_small=not (is_deep or body.startswith("timm/")))
        _slow_small_kernels(plan, weights)
    if body:
        _choose_differing(plan, {_BODY: body})
    _take_architecture(plan, weights)


def _body_of(weights: Checkpoint) -> str:
    """The backbone with a pyramid that takes all layers of the weights' body, if that shows."""
    stored = weights.get("config", {}).get(_BODY, "")
    if stored.startswith("timm/"):
        return stored
    depth = resnet_depth(weights)
    return f"R-{depth}-FPN" if depth else ""


def _use_muon_recipe(plan: Plan, on_cpu: bool, is_small: bool) -> None:
    """Choose a recipe with Muon. If the user wants another optimizer, it gets AdamW's rates."""
    plan.use_recipe(_RECIPE.muon_config(on_cpu, is_small))
    if plan.cfg.SOLVER.OPTIMIZER != "muon":
        usual = load_config(_RECIPE.config(on_cpu, is_small=True))
        keys = ("SOLVER.BASE_LR", "SOLVER.BACKBONE_LR_FACTOR")
        plan.choose({key: usual.value(key) for key in keys}, Origin.DERIVED)


def _slow_small_kernels(plan: Plan, weights: Checkpoint) -> None:
    """Lower the body's rate with the size of its weights, since Muon's steps ignore that size."""
    share = float(f"{body_magnitude(weights) / _RECIPE.large_kernels:.2g}")
    if plan.cfg.SOLVER.OPTIMIZER == "muon" and 0 < share < plan.cfg.SOLVER.BACKBONE_LR_FACTOR:
        plan.choose({"SOLVER.BACKBONE_LR_FACTOR": share}, Origin.WEIGHTS)


def _suit_frozen_layers(plan: Plan) -> None:
    """Where a recipe freezes a ResNet's last stage to save time, do what suits another body."""
    body = plan.cfg.value(_BODY)
    if not plan.cfg.MODEL.FREEZE or plan.is_given("MODEL.FREEZE"):
        return
    if body.startswith("timm/") and plan.is_given("MODEL.WEIGHT"):
        plan.choose({"MODEL.FREEZE": ("backbone.body",)}, Origin.MACHINE)
        plan.notes.append('On a CPU, the body stays frozen. MODEL.FREEZE "[]" trains it too.')
    elif not body.startswith("R-") or plan.is_given("MODEL.BACKBONE.FREEZE_CONV_BODY_AT"):
        plan.choose({"MODEL.FREEZE": ()}, Origin.DERIVED)


def _take_architecture(plan: Plan, weights: Checkpoint) -> None:
    """Choose the layers that the weights have, be they another project's or trained here."""
    _choose_differing(plan, _RECIPE.imported_architecture(weights.get("own_settings", {})))
    stored = weights.get("config", {})
    if _FAMILY in stored and not plan.is_given(_FAMILY):
        _take_family(plan, stored[_FAMILY])
    if stored.get(_FAMILY) == plan.cfg.value(_FAMILY):
        _choose_differing(plan, _RECIPE.stored_architecture(stored))


def _take_family(plan: Plan, family: str) -> None:
    """Choose the weights' family of detectors. A classifier gives only its body."""
    if family not in META_ARCHITECTURES:
        raise InputError(
            f"{plan.cfg.MODEL.WEIGHT} is a model of the family {family!r}, which is not "
            "registered. Name its module in IMPORTS, or give its config with --config-file. To "
            f"take only its backbone for an R-CNN, set {_FAMILY} GeneralizedRCNN."
        )
    if not describe(plan.cfg.replaced({_FAMILY: family})).classifies:
        _choose_differing(plan, {_FAMILY: family})


def _choose_differing(plan: Plan, architecture: Values) -> None:
    """Choose the weights' settings that the plan knows, and has another value for."""
    now = flatten(plan.cfg)
    differing = {
        key: value for key, value in architecture.items() if differ(now.get(key, value), value)
    }
    plan.choose(differing, Origin.WEIGHTS)
