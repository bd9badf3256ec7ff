"""A detector's own networks, joined by steps whose shapes stay open when they are traced.

Shapes: A anchors, R RoIs, C classes, K candidates or keypoints, M cells a side.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskrcnn_benchmark.export import operators
from maskrcnn_benchmark.export.pooling import TracedPooler
from maskrcnn_benchmark.export.resizing import Resizer, quotient, sides_of
from maskrcnn_benchmark.modeling.poolers import Pooler
from maskrcnn_benchmark.modeling.rpn.anchors import by_anchor
from maskrcnn_benchmark.modeling.rpn.retinanet import DenseDetector
from maskrcnn_benchmark.structures.box_batch import box_sides, clip_boxes

Candidates = tuple[Tensor, Tensor, Tensor]
"""Boxes [C, K, 4], scores [C, K], and which of them [C, K] may become detections."""


def deciding_head(model: Any) -> Any:
    """The head whose `rules` say what counts as a detection."""
    return model.rpn if isinstance(model.rpn, DenseDetector) else model.roi_heads["box"]


def _with_spare(rows: Tensor) -> Tensor:
    """One more row, to be dropped afterwards: runtimes differ on networks with an empty batch."""
    return torch.cat([rows, torch.zeros(1, *[4] * (rows.dim() - 1), dtype=rows.dtype)])


class TracedDetector(nn.Module):
    """From an image [H, W, 3] and the score to exceed, to the tensors that `outputs` names."""

    def __init__(self, model: Any, resizer: Resizer, multiple: int) -> None:
        super().__init__()
        self.model: Any = copy.deepcopy(model).eval()
        self.resizer, self.multiple = resizer, max(multiple, 1)
        self.rules = deciding_head(model).rules
        self.pixels = self.rules.coder.pixels
        self.outputs = ["boxes", "scores", "labels"]
        self.outputs += ["masks"] * ("mask" in model.roi_heads)
        self.outputs += ["keypoints", "keypoint_logits"] * ("keypoint" in model.roi_heads)
        for module in list(self.model.modules()):
            if isinstance(pooler := getattr(module, "pooler", None), Pooler):
                module.pooler = TracedPooler(pooler, self.pixels)

    def forward(self, image: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        resized, rpn, heads = self.resizer(image), self.model.rpn, self.model.roi_heads
        x, size = self._input(resized), sides_of(resized).float()
        features = self.model.backbone(x)
        levels = rpn.anchor_generator(features, x.shape[2:]), *rpn.head(features)
        if isinstance(rpn, DenseDetector):
            candidates, first_label = self._dense(levels, size), rpn.rules.first_label
        else:
            candidates, first_label = (
                self._refined(features, self._proposals(levels, size), size),
                1,
            )
        boxes, scores, classes = self._detections(candidates, min_score)
        labels = classes + first_label
        ratios = (sides_of(image).float() / size).flip(0)
        outputs = [boxes * torch.cat([ratios, ratios]), scores, labels]
        if "mask" in heads:
            logits = self._run(heads["mask"], features, boxes)
            own = _with_spare(labels)[:, None, None, None].expand_as(logits[:, :1])
            outputs.append(logits.gather(1, own)[:-1].sigmoid())
        if "keypoint" in heads:
            logits = self._run(heads["keypoint"], features, boxes)
            points, heights = self._keypoints(logits, _with_spare(boxes))
            outputs += [(points * ratios)[:-1], heights[:-1]]
        return tuple(outputs)

    def _input(self, resized: Tensor) -> Tensor:
        adapter = self.model.input_adapter
        x = (resized.flip(2) if adapter.wanted.bgr255 else resized) * adapter.scale + adapter.shift
        bottom, right = (self.multiple - sides_of(resized) % self.multiple) % self.multiple
        return F.pad(x.permute(2, 0, 1)[None], (0, right, 0, bottom))  # type: ignore[arg-type]

    @staticmethod
    def _run(head: Any, features: Sequence[Tensor], boxes: Tensor) -> Any:
        """The head's predictions for `boxes` and a spare one."""
        return head.predictor(head.feature_extractor(features, _with_spare(boxes)))

    def _proposals(self, levels: tuple[Any, ...], size: Tensor) -> Tensor:
        """As `ProposalSelector`."""
        rule, found, found_logits = self.model.rpn.test_selector, [], []
        for anchors, logits, codes in zip(*levels):
            logits = by_anchor(logits, 1)[0, :, 0]
            top = operators.best(logits, rule.before_nms)
            boxes = rule.coder.decode(by_anchor(codes, 4)[0][top], anchors[top])
            boxes, logits = clip_boxes(boxes, size, self.pixels), logits[top]
            valid = self._at_least(boxes, rule.min_size)
            settings = rule.nms_threshold, self.pixels.extent, rule.after_nms
            _, kept = operators.nms(boxes[None], logits[None], valid[None], *settings)
            found.append(boxes[kept])
            found_logits.append(logits[kept])
        if len(found) == 1:
            return found[0]
        return torch.cat(found)[operators.best(torch.cat(found_logits), rule.over_levels)]

    def _refined(self, features: Sequence[Tensor], proposals: Tensor, size: Tensor) -> Candidates:
        """As `BoxHead.candidates`."""
        logits, codes = self._run(self.model.roi_heads["box"], features, proposals)
        scores = logits.softmax(1)[:, 1:].t()
        codes = codes.reshape(codes.shape[0], -1, 4)[:, 1:].transpose(0, 1)
        boxes = self.rules.coder.decode(codes, _with_spare(proposals))
        boxes = clip_boxes(boxes, size, self.pixels).expand(scores.shape[0], -1, -1)
        is_real = torch.arange(scores.shape[1]) < proposals.shape[0]
        return boxes, scores, self._at_least(boxes, self.rules.min_size) & is_real

    def _dense(self, levels: tuple[Any, ...], size: Tensor) -> Candidates:
        """As `RetinaNet.decode`."""
        rules, parts = self.rules, []
        for anchors, logits, codes in zip(*levels):
            logits = by_anchor(logits, rules.columns)[0]
            rows = operators.best(logits.amax(1), rules.before_nms)
            logits = logits[rows].flatten()
            top = operators.best(logits, rules.before_nms)
            rows = rows[quotient(top, rules.columns)]
            boxes = rules.coder.decode(by_anchor(codes, 4)[0][rows], anchors[rows])
            parts.append((boxes, logits[top], top % rules.columns))
        boxes, logits, columns = map(torch.cat, zip(*parts))
        boxes = clip_boxes(boxes, size, self.pixels)
        valid = (torch.arange(rules.columns)[:, None] == columns) & self._at_least(boxes, 0)
        scores = 1 / (1 + (-logits).exp())  # onnxruntime's Sigmoid rounds low scores into ties.
        return boxes.expand(rules.columns, -1, -1), scores.expand_as(valid), valid

    def _at_least(self, boxes: Tensor, side: float) -> Tensor:
        return box_sides(boxes, self.pixels).amin(-1) >= side

    def _detections(self, candidates: Candidates, min_score: Tensor) -> tuple[Tensor, ...]:
        """As `Suppressor`, but best first: boxes, scores, and classes that count from 0."""
        (boxes, scores, valid), rule = candidates, self.rules.suppressor
        settings = rule.threshold, self.pixels.extent, torch.iinfo(torch.int32).max
        classes, places = operators.nms(boxes, scores, valid & (scores > min_score), *settings)
        places = classes * scores.shape[1] + places
        scores, order = scores.flatten()[places].sort(descending=True)
        if rule.limit > 0:
            lowest = torch.cat([scores, torch.zeros(rule.limit)])[rule.limit - 1]
            kept = (scores >= lowest).nonzero()[:, 0]
            scores, order = scores[kept], order[kept]
        return boxes.reshape(-1, 4)[places[order]], scores, classes[order]

    @staticmethod
    def _keypoints(logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """As `find_peaks`: points [R, K, 2] and their logits [R, K]."""
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
        grids = sides.ceil().long()
        heights, places = operators.peaks(logits, grids.flip(1))
        cells = torch.stack([places % grids[:, :1], quotient(places, grids[:, :1])], dim=2)
        return (cells + 0.5) * (sides / grids)[:, None] + boxes[:, None, :2], heights
