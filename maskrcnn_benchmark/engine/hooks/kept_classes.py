"""Keep the classes of the starting weights that the data does not label, for MODEL.KEEP_CLASSES.

Where the training images show such a class, the starting model labels it, so that it is not taught
as background. Where they do not, nothing can teach it, so the layers that it needs barely move.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import msgspec
import numpy as np
import pycocotools.mask
import torch
from torch import Tensor, nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.datasets import TableDataset
from maskrcnn_benchmark.data.loading.build import prediction_loader
from maskrcnn_benchmark.data.pseudo_labels import PseudoLabel, with_pseudo_labels
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.engine.evaluator import TestSet, evaluator_for
from maskrcnn_benchmark.engine.loop import Hook, StepRecord, Trainer
from maskrcnn_benchmark.engine.steps.plain import StateDict
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.modeling.class_layers import ClassRows, class_layers_of
from maskrcnn_benchmark.modeling.make_layers import AddedLayers
from maskrcnn_benchmark.modeling.roi_heads.head import ExtraHead, InstanceHead
from maskrcnn_benchmark.modeling.roi_heads.mask_head.mask_head import MaskHead
from maskrcnn_benchmark.modeling.roi_heads.rotated_head import RotatedHead
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.utils.wrappers import unwrap
from maskrcnn_benchmark.weights.matching import layers

logger = logging.getLogger("maskrcnn_benchmark.trainer")

_SAME_OBJECT = 0.5
"""The IoU from which a detection is taken for a labelled object under another name."""
_IMAGES_AT_ONCE = 1000
"""How many images' detections are in memory before the weak ones are dropped."""
_ROW_FACTOR = 4.0
"""How much faster the rows of the data's classes learn, to make up for the slow layers below."""
_MOST_NAMED = 10


def refuse_fresh_detector(model: nn.Module, fresh: Collection[str]) -> None:
    """Raise an InputError if the `fresh` tensors are among those that find and name objects."""
    modules = model.named_modules()
    heads = [name for name, m in modules if isinstance(m, (InstanceHead, ExtraHead, AddedLayers))]
    of_heads = tuple(f"{name}." for name in heads)
    if lacking := [key for key in fresh if not key.startswith(of_heads)]:
        raise InputError(
            f"MODEL.KEEP_CLASSES needs the whole detector from MODEL.WEIGHT, but {layers(lacking)} "
            "would start fresh. Use the config that these weights were trained with, and no "
            "MODEL.SKIP_WEIGHTS."
        )


class PseudoLabelling(Hook):
    """Before the first step, has the model label the training sets with the kept classes.

    `thresholds` has the least score for each kept label. The `untrained` heads label nothing.
    Checkpoints hold what was found.
    """

    state_key = "PseudoLabelling"

    def __init__(
        self,
        cfg: Config,
        datasets: Sequence[TableDataset],
        thresholds: Mapping[int, float],
        untrained: Sequence[InstanceHead],
    ) -> None:
        self.cfg = cfg
        self.datasets = [dataset for dataset in datasets if dataset.has_objects()]
        """The training sets, without those that are only background."""
        self.thresholds = thresholds
        self._takes_masks = not any(isinstance(head, MaskHead) for head in untrained)
        self._takes_corners = not any(isinstance(head, RotatedHead) for head in untrained)
        self._encoded = b""
        """A list of pseudo-labels for each of those sets, in MessagePack."""

    def before_train(self, trainer: Trainer) -> None:
        """Add the pseudo-labels to the training tables. A new run first finds them."""
        if not self._encoded:
            found = [list(self._find(trainer, dataset)) for dataset in self.datasets]
            self._encoded = msgspec.msgpack.encode(found)
        by_set = msgspec.msgpack.decode(self._encoded, type=list[list[PseudoLabel]])
        for dataset, labels in zip(self.datasets, by_set, strict=True):
            dataset.table = with_pseudo_labels(dataset.table, labels)
            dataset.category_ids |= {n: dataset.classes.ids[n - 1] for n in self.thresholds}
            _log_found(dataset, labels)

    def _find(self, trainer: Trainer, dataset: TableDataset) -> Iterator[PseudoLabel]:
        """Yield the pseudo-labels of a data set's images. All ranks share the work."""
        rows = np.unique(dataset.rows)
        is_shared = comm.get_world_size() > 1
        for start in range(0, len(rows), _IMAGES_AT_ONCE):
            table = dataset.table.select(rows[start : start + _IMAGES_AT_ONCE])
            images = TestSet("training images", prediction_loader(self.cfg, table, is_shared))
            (output,) = evaluator_for(self.cfg, [images], trainer.device).detect(trainer.model)
            local = {
                row: list(self._chosen(table, row, found.result()))
                for row, found in output.detections.items()
            }
            merged = {
                row: labels for part in comm.all_gather(local) for row, labels in part.items()
            }
            for row in sorted(merged):
                yield from merged[row]

    def _chosen(self, table: AnnotationTable, row: int, found: Detections) -> Iterator[PseudoLabel]:
        """Yield an image's sure detections of kept classes that lie on no labelled object."""
        least = [self.thresholds.get(label, np.inf) for label in found.labels.tolist()]
        is_chosen = found.scores >= least
        own = table.objects(row)
        if is_chosen.any() and own.stop > own.start:
            boxes = found.boxes.astype(np.float64)
            overlaps = pycocotools.mask.iou(boxes, table.boxes[own], table.crowd[own].tolist())
            is_chosen &= overlaps.max(1) < _SAME_OBJECT
        for index in np.flatnonzero(is_chosen).tolist():
            x, y, width, height = found.boxes[index].tolist()
            label = PseudoLabel(
                table.file_names[row], int(found.labels[index]), (x, y, width, height)
            )
            if table.is_rotated and found.corners is not None and self._takes_corners:
                label.corners = tuple(found.corners[index].ravel().tolist())
            elif table.is_rotated:
                label.corners = x, y, x + width, y, x + width, y + height, x, y + height
            elif found.masks and self._takes_masks:
                label.mask = found.masks[index]
            yield label

    def state_dict(self) -> StateDict:
        """The pseudo-labels, which only the starting weights could find again."""
        return {"labels": self._encoded}

    def load_state_dict(self, state: StateDict) -> None:
        self._encoded = state["labels"]


def _log_found(dataset: TableDataset, labels: Sequence[PseudoLabel]) -> None:
    """Log how many pseudo-labels a data set has, and of which classes most."""
    counts = Counter(dataset.classes.names[one.label - 1] for one in labels)
    listed = ", ".join(f"{name} {count}" for name, count in counts.most_common(_MOST_NAMED))
    logger.info(
        "%s: the starting model labelled %d objects of %d kept classes (%s). They are trained "
        "on, and never scored",
        dataset.table.source,
        len(labels),
        len(counts),
        escaped(listed or "none"),
    )


class KeptLayers(Hook):
    """Scales each step of the starting weights' layers, whatever the optimizer.

    The rows of the `kept` labels and of the background stay as they are, and so do batch norms'
    statistics. The layers that all classes share get `shared_steps` steps' worth of learning,
    spread over the run. The tensors in `fresh` came with no weights, and learn as usual.
    """

    def __init__(
        self, model: nn.Module, kept: Collection[int], fresh: Collection[str], shared_steps: int
    ) -> None:
        self.shared_steps = shared_steps
        bare = unwrap(model)
        layouts = class_layers_of(bare)
        self._shared: list[Tensor] = []
        self._by_class: list[Tensor] = []
        self._row_factors: list[Tensor] = []
        for name, parameter in bare.named_parameters():
            if name in fresh or not parameter.requires_grad:
                continue
            if layout := layouts.get(name.rpartition(".")[0]):
                self._by_class.append(parameter.detach())
                self._row_factors.append(_row_factors(parameter, layout, kept))
            else:
                self._shared.append(parameter.detach())
        self._live = [*self._by_class, *self._shared]
        self._before = [tensor.clone() for tensor in self._live]
        self._norms = [
            module
            for name, module in bare.named_modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
            and f"{name}.running_mean" not in fresh
        ]

    def before_step(self, trainer: Trainer) -> None:
        """Note the weights as they are, and hold the batch norms' statistics."""
        torch._foreach_copy_(self._before, self._live)
        for norm in self._norms:
            norm.eval()

    def after_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Move each weight back, or on, to its share of the step that the optimizer took."""
        for live, before, factors in zip(self._by_class, self._before, self._row_factors):
            live.copy_(before.lerp(live, factors))
        if self._shared and self.shared_steps < trainer.max_iter:
            undone = 1 - self.shared_steps / trainer.max_iter
            torch._foreach_lerp_(self._shared, self._before[len(self._by_class) :], undone)


def _row_factors(parameter: Tensor, layout: ClassRows, kept: Collection[int]) -> Tensor:
    """The factor of each row's step in a class layer's weight or bias, shaped to broadcast."""
    count = len(parameter) // (layout.groups * layout.width)
    labels = list(range(layout.first_label, layout.first_label + count))
    if layout.background_last:
        labels[-1] = 0
    factors = parameter.new_tensor([0 if n == 0 or n in kept else _ROW_FACTOR for n in labels])
    rows = factors.repeat_interleave(layout.width).repeat(layout.groups)
    return rows.view(-1, *[1] * (parameter.dim() - 1))
