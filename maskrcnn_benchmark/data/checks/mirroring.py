"""Turn off the mirroring and turning that would give objects or keypoints the wrong labels."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.checks.findings import Finding, accept, examples
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.sides import name_heights, sided_classes, swap_by_names

_FLIPS = {"INPUT.HORIZONTAL_FLIP_PROB_TRAIN": False, "INPUT.VERTICAL_FLIP_PROB_TRAIN": True}
"""Each key, and whether its flip is vertical."""
_TURNS: dict[str, float | bool] = {"INPUT.QUARTER_TURNS": False, "INPUT.TURN_PROB_TRAIN": 0.0}
"""Each key, and the value that turns it off."""
_VIEWS = ("TEST.BBOX_AUG.H_FLIP", "TEST.BBOX_AUG.SCALE_H_FLIP", "TEST.FLIP_AVERAGE")
_ANYWAY = "To mirror anyway, set INPUT.SAFE_FLIPS False"


def limit_flips(
    cfg: Config, classes: tuple[str, ...], tables: Sequence[AnnotationTable] = ()
) -> tuple[dict[str, float | bool], list[Finding]]:
    """Find the flips and turns that would mislabel these classes, or these tables' keypoints.

    The result is the settings that turn those flips off, and the findings that say why.
    """
    settings: dict[str, float | bool] = {}
    findings: list[Finding] = []
    for key, vertically in _FLIPS.items():
        if not attrgetter(key)(cfg):
            continue
        obstacles = list(_obstacles(classes, tables, vertically))
        if obstacles and cfg.INPUT.SAFE_FLIPS:
            settings[key] = 0.0
            what = f"mirroring is off ({key} 0), since {{}}. {_ANYWAY}"
            findings += [Finding("warning", what.format(why), cases) for why, cases in obstacles]
        else:
            what = f"{key} mirrors images, as INPUT.SAFE_FLIPS is False, although {{}}"
            findings += [Finding("note", what.format(why), cases) for why, cases in obstacles]
    turns = {key: off for key, off in _TURNS.items() if attrgetter(key)(cfg)}
    sided = {*sided_classes(classes), *sided_classes(classes, True)}
    if turns and sided and cfg.INPUT.SAFE_FLIPS:
        settings |= turns
        remedy = "To turn anyway, set INPUT.SAFE_FLIPS False"
        what = f"turns are off, since classes name a side or a direction. {remedy}"
        findings.append(Finding("warning", what, sorted(sided)))
    if cfg.INPUT.HORIZONTAL_FLIP_PROB_TRAIN and "INPUT.HORIZONTAL_FLIP_PROB_TRAIN" not in settings:
        findings += _found_swaps(tables)
    views = [key for key in _VIEWS if attrgetter(key)(cfg)]
    refusal = _refusal_of_views(cfg, classes) if views else []
    if refusal:
        settings |= dict.fromkeys(views, False)
        findings += refusal
    return settings, findings


def allows_mirrored_views(cfg: Config, classes: Classes) -> bool:
    """Whether test-time views may be mirrored for these classes. If not, the reason is logged.

    Keypoints are no obstacle, since none come from a mirrored view.
    """
    refusal = _refusal_of_views(cfg, classes.names)
    accept("The model", refusal)
    return not refusal


def _refusal_of_views(cfg: Config, classes: tuple[str, ...]) -> list[Finding]:
    """A warning if classes name a side, so that mirrored test views must be off. Or else none."""
    sided = sided_classes(classes) if cfg.INPUT.SAFE_FLIPS else ()
    what = f"mirrored test views are off, since classes name a side. {_ANYWAY}"
    return [Finding("warning", what, sided)] if sided else []


def _obstacles(
    classes: tuple[str, ...], tables: Sequence[AnnotationTable], vertically: bool
) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield each reason against a horizontal or vertical flip, with the classes concerned."""
    if sided := sided_classes(classes, vertically):
        yield "classes name a side or a direction", sided
    cases: dict[str, None] = {}
    for table, label in _with_keypoints(tables):
        names = table.classes.keypoints_of(label)
        if not table.swap_of(label) or (
            vertically and (name_heights(names) or not swap_by_names(names))
        ):
            cases[f"{table.classes.names[label - 1]} ({examples(names)})"] = None
    if cases and vertically:
        yield "the keypoints' names do not say which of them swap upside down", list(cases)
    elif cases:
        remedy = "Name each pair like left_eye and right_eye, or give flip_idx in YOLO's data.yaml"
        yield f"nothing says which keypoints swap. {remedy}", list(cases)


def _found_swaps(tables: Sequence[AnnotationTable]) -> Iterator[Finding]:
    """Note the left and right keypoints that were paired by their positions, and not by name."""
    cases: dict[str, None] = {}
    for table, label in _with_keypoints(tables):
        names = table.classes.keypoints_of(label)
        swap = table.swap_of(label)
        if swap and swap != table.keypoint_flips and not swap_by_names(names):
            pairs = [f"{names[k]} and {names[other]}" for k, other in enumerate(swap) if k < other]
            cases[f"{table.classes.names[label - 1]}: {', '.join(pairs) or 'none'}"] = None
    if cases:
        yield Finding("note", "by their places in the boxes, a mirror swaps keypoints", list(cases))


def _with_keypoints(tables: Sequence[AnnotationTable]) -> Iterator[tuple[AnnotationTable, int]]:
    """The labels that have labelled keypoints, each with its table."""
    for table in tables:
        for label in np.unique(table.labels[(table.keypoints[..., 2] > 0).any(1)]).tolist():
            yield table, label
