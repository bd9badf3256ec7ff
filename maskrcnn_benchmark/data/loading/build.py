"""The loaders that a config asks for. They yield (images, targets, indices), as the original's."""

import copy
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.scaling import rescaled
from maskrcnn_benchmark.data.catalog import build_datasets, build_labelled_images, classes_of
from maskrcnn_benchmark.data.checks.findings import accept
from maskrcnn_benchmark.data.checks.mirroring import allows_mirrored_views, limit_flips
from maskrcnn_benchmark.data.datasets import ConcatDataset, TableDataset
from maskrcnn_benchmark.data.datasets.abstract import DetectionDataset
from maskrcnn_benchmark.data.datasets.table_dataset import is_read_as_table
from maskrcnn_benchmark.data.formats.entries import is_path
from maskrcnn_benchmark.data.formats.format import LabelledImages
from maskrcnn_benchmark.data.loading.class_batches import ClassBatches
from maskrcnn_benchmark.data.loading.dataset_batches import DatasetBatches
from maskrcnn_benchmark.data.loading.interface import (
    BaseEvaluationLoader,
    BaseTrainingLoader,
    Batch,
    BatchSource,
)
from maskrcnn_benchmark.data.loading.order import (
    Request,
    Seed,
    TrainingOrder,
    batches_of_one_shape,
    repeat_factors,
)
from maskrcnn_benchmark.data.loading.table_batches import TableBatches
from maskrcnn_benchmark.data.loading.tiling import Tiling
from maskrcnn_benchmark.data.loading.views import TestViews, augmentation, padded
from maskrcnn_benchmark.data.media.channels import raster_channels
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.data.table import AnnotationTable
from maskrcnn_benchmark.data.transforms import build_transforms
from maskrcnn_benchmark.data.transforms.transforms import Compose, RandomView
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe, merging_threshold
from maskrcnn_benchmark.modeling.detector.family import PROPOSALS
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.miscellaneous import mkdir, save_labels
from maskrcnn_benchmark.utils.seeds import draw_seed

logger = logging.getLogger(__name__)


_AUGMENTATION_STREAM = 1


class TrainingLoader(BaseTrainingLoader):
    """Loads this rank's `share` of each training batch, for the steps from `start` up to `end`.

    Its length is `end`: that of the whole run, wherever it starts.
    """

    source: BatchSource
    seed: int
    iters_per_epoch: int

    def __init__(
        self,
        dataset: DetectionDataset | LabelledImages,
        source: BatchSource,
        order: TrainingOrder,
        share: slice,
        start: int,
        end: int,
    ) -> None:
        self.dataset = dataset
        self.source = source
        self.order = order
        self.share = share
        self.start = start
        self.end = end
        self.seed = order.seed
        self.batch_size = share.stop - share.start
        self.iters_per_epoch = order.steps_per_epoch
        self.fitted = {}
        self.replan(end)

    def _requests(self, step: int) -> list[Request]:
        """The index and seed of each image in a step's whole batch, over all ranks."""
        batch = enumerate(self.order[step])
        return [
            (index, Seed(self.seed, _AUGMENTATION_STREAM, step, place)) for place, index in batch
        ]

    def shares_of_all_ranks(self) -> Iterator[list[Request]]:
        """Yield each rank's requests for each step, from step 0 wherever this loader starts."""
        for batch in map(self._requests, range(max(self.end, 1))):
            for first in range(0, len(batch), self.batch_size):
                yield batch[first : first + self.batch_size]

    def replan(self, steps: int) -> None:
        """Tell augmentation that follows the run's progress how long the run is."""
        if isinstance(self.source, ClassBatches):
            self.source.steps = steps

    def __iter__(self) -> Iterator[Batch]:
        return self.source(self._requests(step)[self.share] for step in range(self.start, self.end))

    def __len__(self) -> int:
        return self.end


class EvaluationLoader(BaseEvaluationLoader):
    """Loads this rank's share of the `batches` of indices. Each image goes to one rank."""

    def __init__(
        self,
        dataset: DetectionDataset | LabelledImages,
        source: BatchSource,
        batches: list[list[int]],
        place: tuple[int, int],
    ) -> None:
        self.dataset = dataset
        self.source = source
        self.place = place
        self._all_batches = batches

    @property
    def batches(self) -> list[list[int]]:
        """The indices in each of this rank's batches."""
        rank, ranks = self.place
        return self._all_batches[rank::ranks]

    def without(self, indices: Collection[int]) -> Self:
        """A copy of the loader that skips the images with these indices."""
        other = copy.copy(self)
        batches = (
            [index for index in batch if index not in indices] for batch in self._all_batches
        )
        other._all_batches = list(filter(None, batches))
        return other

    def __iter__(self) -> Iterator[Batch]:
        return self.source([[(index, (index,)) for index in batch] for batch in self.batches])

    def __len__(self) -> int:
        return len(self.batches)


def make_data_loader(
    cfg: Config,
    is_train: bool = True,
    is_distributed: bool = False,
    start_iter: int = 0,
    is_for_period: bool = False,
) -> Any:
    """Build the training loader, or a list with a loader for each test set.

    With `is_for_period`, the test sets share one loader, for validation during training.
    """
    if is_train:
        seed = cfg.SEED if cfg.SEED >= 0 else draw_seed()
        seed = comm.broadcast(seed) if is_distributed else seed
        loader = training_loader(cfg, is_distributed, start_iter, seed)
        write_labels(cfg, loader.dataset)
        return loader
    if not is_for_period:
        return evaluation_loaders(cfg, is_distributed)
    datasets = build_datasets(cfg, False, None, build_transforms(cfg, False))
    if not datasets:
        raise InputError("SOLVER.TEST_PERIOD asks for evaluation, but DATASETS.TEST is empty.")
    return _evaluation_loader(cfg, datasets, is_distributed)


def training_loader(
    cfg: Config,
    distributed: bool,
    start: int,
    seed: int,
    classes: Classes | None = None,
    record: DataRecord | None = None,
    measures: bool = False,
) -> TrainingLoader:
    """Build the loader of DATASETS.TRAIN, starting at step `start`.

    `classes`, `record` and `measures` are as in `build_datasets`.
    """
    rank, ranks = _rank_and_world_size(distributed)
    total = cfg.SOLVER.IMS_PER_BATCH
    if total % ranks:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH is {total}, which {ranks} ranks cannot share. "
            f"Make it a multiple of {ranks}."
        )
    dataset: DetectionDataset | LabelledImages
    source: BatchSource
    if describe(cfg).classifies:
        dataset = build_labelled_images(cfg, cfg.DATASETS.TRAIN, True, classes)
        cfg, fitted = _with_safe_flips(cfg, [dataset])
        source = ClassBatches(cfg, dataset, True)
        groups = np.zeros(len(dataset), bool)
        repeats = None
    else:
        transforms = build_transforms(cfg, True)
        random_views = [step for step in transforms.transforms if isinstance(step, RandomView)]
        datasets = _training_sets(cfg, classes, transforms, record, measures)
        cfg, fitted = _with_safe_flips(cfg, datasets)
        if fitted:
            for step in random_views:
                step.views = replace(step.views, flip_chances=augmentation(cfg, True).flip_chances)
        dataset = _joined(datasets)
        source = _batch_source(cfg, datasets, True)
        groups = _aspect_ratio_groups(cfg, datasets)
        repeats = _repeats(cfg, datasets)
        fitted |= _measured_intensity_range(cfg, datasets)
    share = slice(rank * total // ranks, (rank + 1) * total // ranks)
    order = TrainingOrder(groups, total, seed, cfg.DATALOADER.EPOCH_ROUNDING, repeats)
    end = round(cfg.SOLVER.MAX_EPOCHS * order.steps_per_epoch) or rescaled(cfg).SOLVER.MAX_ITER
    loader = TrainingLoader(dataset, source, order, share, start, end)
    loader.fitted = fitted
    return loader


def _repeats(cfg: Config, datasets: Sequence[DetectionDataset]) -> NDArray[np.float64] | None:
    """How often a pass shows each image, for its rare classes and its tiles. None means once."""
    options = cfg.DATALOADER
    repeats = repeat_factors(datasets, options.REPEAT_THRESHOLD, options.REPEAT_POWER)
    if not cfg.INPUT.TILE_SCALE:
        return repeats
    tiles = augmentation(cfg, True).windows(image_sizes(datasets))
    return tiles if repeats is None else tiles * repeats


def _measured_intensity_range(
    cfg: Config, datasets: Sequence[DetectionDataset]
) -> dict[str, object]:
    """The setting INPUT.INTENSITY_RANGE if the data's differs from the config's, else nothing."""
    tables = [dataset.table for dataset in datasets if isinstance(dataset, TableDataset)]
    if not tables or tables[0].intensity_range == tuple(cfg.INPUT.INTENSITY_RANGE):
        return {}
    limits = tables[0].intensity_range
    logger.info("The images are deep. From their values, INPUT.INTENSITY_RANGE is %s", limits)
    return {"INPUT.INTENSITY_RANGE": limits}


def _with_safe_flips(cfg: Config, datasets: Sequence[object]) -> tuple[Config, dict[str, object]]:
    """A copy of the config without the flips that would mislabel this data, and what changed."""
    classes = classes_of(datasets)
    declared = [
        str(name) for dataset in datasets for name in getattr(dataset, "CLASSES", None) or ()
    ]
    names = tuple(dict.fromkeys([*(classes.names if classes else ()), *declared]))
    keypoint_tables = [
        d.table for d in datasets if isinstance(d, TableDataset) and describe(cfg).keypoints
    ]
    settings, findings = limit_flips(cfg, names, keypoint_tables)
    accept(", ".join(cfg.DATASETS.TRAIN), findings)
    return cfg.replaced(settings), dict(settings)


def _training_sets(
    cfg: Config,
    classes: Classes | None,
    transforms: Compose,
    record: DataRecord | None,
    measures: bool,
) -> Sequence[DetectionDataset]:
    """Build a detector's training sets, and refuse them if the model could not learn from them."""
    datasets = build_datasets(cfg, True, classes, transforms, record, measures)
    _refuse_heads_without_labels(cfg, datasets)
    if not any(map(len, datasets)):
        raise InputError(f"DATASETS.TRAIN {cfg.DATASETS.TRAIN} has no images.")
    return datasets


def write_labels(cfg: Config, dataset: object) -> None:
    """Write the names of a detector's classes to `labels.json` in OUTPUT_DIR."""
    if cfg.OUTPUT_DIR and classes_of([dataset]) and not describe(cfg).classifies:
        mkdir(cfg.OUTPUT_DIR)
        save_labels(getattr(dataset, "datasets", [dataset]), cfg.OUTPUT_DIR)


def _aspect_ratio_groups(cfg: Config, datasets: Sequence[DetectionDataset]) -> NDArray[np.bool_]:
    """Whether each image is tall. All are False unless tall images are batched apart."""
    if cfg.DATALOADER.ASPECT_RATIO_GROUPING:
        widths, heights = image_sizes(datasets).T
        return np.less_equal(widths, heights)
    return np.zeros(sum(map(len, datasets)), bool)


def evaluation_loaders(
    cfg: Config,
    distributed: bool,
    classes: Classes | None = None,
    record: DataRecord | None = None,
    at_own_size: bool = False,
) -> list[EvaluationLoader]:
    """Build a loader for each entry of DATASETS.TEST.

    `at_own_size` leaves the images unresized, for a model that resizes them itself. `classes` and
    `record` are as in `build_datasets`.
    """
    if describe(cfg).classifies:
        return [
            _classifier_evaluation_loader(cfg, entry, distributed, classes)
            for entry in cfg.DATASETS.TEST
        ]
    given = cfg
    if at_own_size or merged_views(cfg):
        unresized = {"INPUT.MIN_SIZE_TEST": 0, "INPUT.FIXED_SIZE": (), "INPUT.TILE_SCALE": 0.0}
        cfg = cfg.replaced(unresized)
    datasets = build_datasets(cfg, False, classes, build_transforms(cfg, False), record)
    loaders = [_evaluation_loader(cfg, [dataset], distributed) for dataset in datasets]
    views = None if at_own_size else merged_views(given, classes or classes_of(datasets))
    for entry, loader in zip(cfg.DATASETS.TEST, loaders, strict=True):
        loader.views = views
        loader.tiling = Tiling.of(given) if is_path(entry) else Tiling.of(given).for_benchmark()
    return loaders


def prediction_loader(cfg: Config, table: AnnotationTable, distributed: bool) -> EvaluationLoader:
    """Build a loader that shows a table's images as `predict` sees them, whole or in tiles."""
    dataset = TableDataset(table)
    dataset.pixels = Pixels(cfg.MODEL.BOX_CONVENTION)
    loader = _evaluation_loader(cfg, [dataset], distributed)
    loader.tiling = Tiling.of(cfg)
    return loader


def merged_views(cfg: Config, classes: Classes | None = None) -> TestViews | None:
    """The test-time augmentation that TEST.BBOX_AUG asks for, or None if it is off.

    There are no mirrored views if a mirror would turn one of the `classes` into another.
    """
    options = cfg.TEST.BBOX_AUG
    outputs = describe(cfg)
    if not options.ENABLED:
        return None
    if cfg.INPUT.FIXED_SIZE or outputs.task == PROPOSALS:
        raise InputError(
            "TEST.BBOX_AUG works with neither INPUT.FIXED_SIZE nor MODEL.RPN_ONLY. "
            "Set TEST.BBOX_AUG.ENABLED False."
        )
    sizes = [(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, options.H_FLIP)]
    sizes += [(side, options.MAX_SIZE, options.SCALE_H_FLIP) for side in options.SCALES]
    may_mirror = True
    if classes and any(is_mirrored_too for _, _, is_mirrored_too in sizes):
        may_mirror = allows_mirrored_views(cfg, classes)
    views = []
    for short, long, is_mirrored_too in sizes:
        views.append((short, long, False))
        if is_mirrored_too and may_mirror:
            views.append((short, long, True))
    return TestViews(
        views=tuple(views),
        antialias=cfg.INPUT.ANTIALIAS,
        size_divisible=cfg.DATALOADER.SIZE_DIVISIBILITY,
        nms_threshold=merging_threshold(cfg),
        limit=attrgetter(outputs.limit_key)(cfg),
    )


def _classifier_evaluation_loader(
    cfg: Config, entry: str, distributed: bool, classes: Classes | None
) -> EvaluationLoader:
    rank, ranks = _rank_and_world_size(distributed)
    dataset = build_labelled_images(cfg, [entry], False, classes)
    batches = batches_of_one_shape([None] * len(dataset), max(cfg.TEST.IMS_PER_BATCH // ranks, 1))
    return EvaluationLoader(dataset, ClassBatches(cfg, dataset, False), batches, (rank, ranks))


def _evaluation_loader(
    cfg: Config, datasets: Sequence[DetectionDataset], distributed: bool
) -> EvaluationLoader:
    """Build one loader over a detector's test sets. Each batch holds images of one padded size."""
    rank, ranks = _rank_and_world_size(distributed)
    resize = augmentation(cfg, False)
    multiple = cfg.DATALOADER.SIZE_DIVISIBILITY
    shapes = [padded(resize.sizes(size)[0], multiple) for size in image_sizes(datasets).tolist()]
    batches = batches_of_one_shape(shapes, max(cfg.TEST.IMS_PER_BATCH // ranks, 1))
    return EvaluationLoader(
        _joined(datasets), _batch_source(cfg, datasets, False), batches, (rank, ranks)
    )


def _batch_source(cfg: Config, datasets: Sequence[DetectionDataset], is_train: bool) -> BatchSource:
    """Choose how a detector's batches are loaded: from the tables if possible, or else by item."""
    multiple = cfg.DATALOADER.SIZE_DIVISIBILITY
    workers = cfg.DATALOADER.NUM_WORKERS
    tabled = [dataset for dataset in datasets if is_read_as_table(dataset)]
    pasting = cfg.INPUT.COPY_PASTE_PROB_TRAIN if is_train else 0.0
    if len(tabled) < len(datasets) or (is_train and cfg.INPUT.TRANSFORMS):
        if pasting:
            raise InputError(
                "Copy-paste works with neither INPUT.TRANSFORMS nor data sets of your own kind. "
                "Set INPUT.COPY_PASTE_PROB_TRAIN 0."
            )
        if is_train and (cfg.INPUT.TURN_PROB_TRAIN or cfg.INPUT.QUARTER_TURNS):
            raise InputError(
                "Turns work with neither INPUT.TRANSFORMS nor data sets of your own kind. "
                "Set INPUT.TURN_PROB_TRAIN 0 and INPUT.QUARTER_TURNS False."
            )
        return DatasetBatches(_joined(datasets), multiple, workers, is_train)
    if len(cfg.INPUT.PIXEL_MEAN) not in (3, raster_channels(cfg.INPUT.CHANNELS)):
        raise InputError(
            f"INPUT.PIXEL_MEAN has {len(cfg.INPUT.PIXEL_MEAN)} values, but image files are read as "
            "RGB, or as their INPUT.CHANNELS. Give three, or one for each of those."
        )
    if pasting and not any(dataset.table.has_mask().any() for dataset in tabled):
        logger.info("Copy-paste is off, since the data has no masks")
        pasting = 0.0
    pin = torch.device(cfg.MODEL.DEVICE).type == "cuda" and torch.cuda.is_available()

    cache = cfg.DATALOADER.CACHE_MEGABYTES * 10**6 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return TableBatches(
        datasets=tabled,
        augmentation=augmentation(cfg, is_train),
        input_format=InputFormat.of(cfg.INPUT),
        size_divisible=multiple,
        workers=workers,
        pin=pin,
        paste_chance=pasting,
        cache_bytes=cache if is_train else 0,
    )


def _rank_and_world_size(distributed: bool) -> tuple[int, int]:
    return (comm.get_rank(), comm.get_world_size()) if distributed else (0, 1)


def _joined(datasets: Sequence[Any]) -> DetectionDataset:
    """The data sets as one. They need not derive from torch's `Dataset`."""
    return datasets[0] if len(datasets) == 1 else ConcatDataset(datasets)


def image_sizes(datasets: Sequence[DetectionDataset]) -> NDArray[np.int64]:
    """The width and height of every item of the data sets, [I, 2]. No image is read."""
    parts = []
    for dataset in datasets:
        if is_read_as_table(dataset):
            parts.append(dataset.table.sizes[dataset.rows])
        elif hasattr(dataset, "get_img_info"):
            infos = map(dataset.get_img_info, range(len(dataset)))
            parts.append(np.reshape([(int(i["width"]), int(i["height"])) for i in infos], (-1, 2)))
        else:
            raise InputError(
                f"{type(dataset).__name__} needs a method get_img_info(index) that returns a "
                "dictionary with the image's width and height."
            )
    return np.concatenate(parts).astype(np.int64)


def _how_to_turn_off(cfg: Config, switch: str) -> str:
    """A sentence on how to turn off the head that the key `switch` of MODEL stands for."""
    return f"Set MODEL.{switch} False." if cfg.MODEL[switch] else "This model needs them."


def _refuse_heads_without_labels(cfg: Config, datasets: Sequence[DetectionDataset]) -> None:
    """Refuse a head that would have nothing to learn from."""
    tables = [dataset.table for dataset in datasets if is_read_as_table(dataset)]
    if len(tables) < len(datasets):
        return
    outputs = describe(cfg)
    names = ", ".join(str(table.source) for table in tables)
    if outputs.masks and not any(table.has_mask().any() for table in tables):
        raise InputError(f"There are no masks in {names}. {_how_to_turn_off(cfg, 'MASK_ON')}")
    if outputs.rotated and not any(table.is_rotated for table in tables):
        raise InputError(
            f"There are no rotated boxes in {names}. {_how_to_turn_off(cfg, 'ROTATED_ON')}"
        )
    if outputs.keypoints:
        counts = {table.keypoints.shape[1] for table in tables} - {0}
        if not counts:
            raise InputError(
                f"There are no keypoints in {names}. {_how_to_turn_off(cfg, 'KEYPOINT_ON')}"
            )
        if counts != {outputs.keypoints}:
            raise InputError(
                f"The model has {outputs.keypoints} keypoints, but the objects of {names} have "
                f"{' or '.join(map(str, sorted(counts)))}. Give it their number, which for an "
                "R-CNN is MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES."
            )
