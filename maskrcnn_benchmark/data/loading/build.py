"""The loaders that a config asks for. They yield (images, targets, indices), as the original's."""

import copy
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
from maskrcnn_benchmark.data.datasets.table_dataset import is_read_as_table
from maskrcnn_benchmark.data.formats.entries import is_path
from maskrcnn_benchmark.data.loading.class_batches import ClassBatches
from maskrcnn_benchmark.data.loading.dataset_batches import DatasetBatches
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
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.data.transforms import build_transforms
from maskrcnn_benchmark.data.transforms.transforms import Compose, RandomView
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import describe
from maskrcnn_benchmark.modeling.detector.family import PROPOSALS
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.image_list import InputFormat
from maskrcnn_benchmark.utils import comm
from maskrcnn_benchmark.utils.miscellaneous import mkdir, save_labels
from maskrcnn_benchmark.utils.seeds import draw_seed

logger = logging.getLogger(__name__)

Source = Callable[[Iterable[list[Request]]], Iterator[tuple[Any, Any, Any]]]

_AUGMENTATION_STREAM = 1


class TrainingLoader:
    """One rank's `share` of each batch from step `start`. Its length is the whole run's."""

    def __init__(
        self, dataset: Any, source: Source, order: TrainingOrder, share: slice, start: int, end: int
    ) -> None:
        self.dataset, self.source, self.order, self.share = dataset, source, order, share
        self.start, self.end = start, end
        self.seed, self.batch_size = order.seed, share.stop - share.start
        self.iters_per_epoch = order.steps_per_epoch
        self.fitted: dict[str, Any] = {}
        """The settings that it follows in place of the config's, as the data asks for them."""
        self.replan(end)

    def _requests(self, step: int) -> list[Request]:
        batch = enumerate(self.order[step])
        return [
            (index, Seed(self.seed, _AUGMENTATION_STREAM, step, place)) for place, index in batch
        ]

    def shares_of_all_ranks(self) -> Iterator[list[Request]]:
        """From the run's first step, wherever this loader starts."""
        for batch in map(self._requests, range(max(self.end, 1))):
            for first in range(0, len(batch), self.batch_size):
                yield batch[first : first + self.batch_size]

    def replan(self, steps: int) -> None:
        """Tell augmentation that follows the run's progress how long the run is."""
        if isinstance(self.source, ClassBatches):
            self.source.steps = steps

    def __iter__(self) -> Iterator[tuple[Any, Any, Any]]:
        return self.source(self._requests(step)[self.share] for step in range(self.start, self.end))

    def __len__(self) -> int:
        return self.end


class EvaluationLoader:
    """One rank's share of the `batches`. Over all ranks, each image comes once."""

    views: TestViews | None = None
    tiling: Tiling | None = None

    def __init__(
        self, dataset: Any, source: Source, batches: list[list[int]], place: tuple[int, int]
    ) -> None:
        self.dataset, self.source, self.place, self._all = dataset, source, place, batches

    @property
    def batches(self) -> list[list[int]]:
        return self._all[self.place[0] :: self.place[1]]

    def without(self, indices: Collection[int]) -> Self:
        other = copy.copy(self)
        batches = ([index for index in batch if index not in indices] for batch in self._all)
        other._all = list(filter(None, batches))
        return other

    def __iter__(self) -> Iterator[tuple[Any, Any, Any]]:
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
    """The training loader, or a list of test loaders; `is_for_period` joins those into one."""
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
    """With `measures`, deep images get an intensity range if the config has none."""
    rank, ranks = _place(distributed)
    total = cfg.SOLVER.IMS_PER_BATCH
    if total % ranks:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH is {total}, which {ranks} ranks cannot share. "
            f"Make it a multiple of {ranks}."
        )
    if describe(cfg).classifies:
        dataset = build_labelled_images(cfg, cfg.DATASETS.TRAIN, True, classes)
        cfg, fitted = _with_safe_flips(cfg, [dataset])
        source: Source = ClassBatches(cfg, dataset, True)
        groups, repeats = np.zeros(len(dataset), bool), None
    else:
        transforms = build_transforms(cfg, True)
        drawing = [step for step in transforms.transforms if isinstance(step, RandomView)]
        datasets = _training_sets(cfg, classes, transforms, record, measures)
        cfg, fitted = _with_safe_flips(cfg, datasets)
        for step in drawing if fitted else ():
            step.views = replace(step.views, flip_chances=augmentation(cfg, True).flip_chances)
        dataset, source = _joined(datasets), _source(cfg, datasets, True)
        groups = _groups(cfg, datasets)
        repeats = repeat_factors(
            datasets, cfg.DATALOADER.REPEAT_THRESHOLD, cfg.DATALOADER.REPEAT_POWER
        )
        if cfg.INPUT.TILE_SCALE:
            windows = augmentation(cfg, True).windows(image_sizes(datasets))
            repeats = windows if repeats is None else windows * repeats
        tables = [part.table for part in datasets if isinstance(part, TableDataset)]
        if tables and (limits := tables[0].intensity_range) != tuple(cfg.INPUT.INTENSITY_RANGE):
            logger.info(
                "The images are deep. From their values, INPUT.INTENSITY_RANGE is %s", limits
            )
            fitted["INPUT.INTENSITY_RANGE"] = limits
    share = slice(rank * total // ranks, (rank + 1) * total // ranks)
    order = TrainingOrder(groups, total, seed, cfg.DATALOADER.EPOCH_ROUNDING, repeats)
    end = round(cfg.SOLVER.MAX_EPOCHS * order.steps_per_epoch) or rescaled(cfg).SOLVER.MAX_ITER
    loader = TrainingLoader(dataset, source, order, share, start, end)
    loader.fitted = fitted
    return loader


def _with_safe_flips(cfg: Config, datasets: Sequence[Any]) -> tuple[Config, dict[str, Any]]:
    """A copy of the config without the flips that would mislabel this data, and what changed."""
    classes = classes_of(datasets)
    own = [str(name) for dataset in datasets for name in getattr(dataset, "CLASSES", None) or ()]
    names = tuple(dict.fromkeys([*(classes.names if classes else ()), *own]))
    posed = [d.table for d in datasets if isinstance(d, TableDataset) and describe(cfg).keypoints]
    settings, findings = limit_flips(cfg, names, posed)
    accept(", ".join(cfg.DATASETS.TRAIN), findings)
    return cfg.replaced(settings), settings


def _training_sets(
    cfg: Config,
    classes: Classes | None,
    transforms: Compose,
    record: DataRecord | None,
    measures: bool,
) -> Sequence[Any]:
    datasets: Sequence[Any] = build_datasets(cfg, True, classes, transforms, record, measures)
    _check_tasks(cfg, datasets)
    if not any(map(len, datasets)):
        raise InputError(f"DATASETS.TRAIN {cfg.DATASETS.TRAIN} has no images.")
    return datasets


def write_labels(cfg: Config, dataset: Any) -> None:
    """Write a detector's `labels.json`."""
    if cfg.OUTPUT_DIR and classes_of([dataset]) and not describe(cfg).classifies:
        mkdir(cfg.OUTPUT_DIR)
        save_labels(getattr(dataset, "datasets", [dataset]), cfg.OUTPUT_DIR)


def _groups(cfg: Config, datasets: Sequence[Any]) -> NDArray[np.bool_]:
    """Whether each image is tall, if those are batched apart."""
    if cfg.DATALOADER.ASPECT_RATIO_GROUPING:
        return np.less_equal(*image_sizes(datasets).T)
    return np.zeros(sum(map(len, datasets)), bool)


def evaluation_loaders(
    cfg: Config,
    distributed: bool,
    classes: Classes | None = None,
    record: DataRecord | None = None,
    at_own_size: bool = False,
) -> list[EvaluationLoader]:
    """`at_own_size` is for a model that resizes images itself."""
    if describe(cfg).classifies:
        return [_class_loader(cfg, entry, distributed, classes) for entry in cfg.DATASETS.TEST]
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


def merged_views(cfg: Config, classes: Classes | None = None) -> TestViews | None:
    options, outputs = cfg.TEST.BBOX_AUG, describe(cfg)
    if not options.ENABLED:
        return None
    if cfg.INPUT.FIXED_SIZE or outputs.task == PROPOSALS:
        raise InputError(
            "TEST.BBOX_AUG works with neither INPUT.FIXED_SIZE nor MODEL.RPN_ONLY. "
            "Set TEST.BBOX_AUG.ENABLED False."
        )
    sizes = [(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, options.H_FLIP)]
    sizes += [(side, options.MAX_SIZE, options.SCALE_H_FLIP) for side in options.SCALES]
    if classes and any(both for *_, both in sizes) and not allows_mirrored_views(cfg, classes):
        sizes = [(short, long, False) for short, long, _ in sizes]
    views = [
        (short, long, flip) for short, long, both in sizes for flip in (False, True)[: 1 + both]
    ]
    suppression = attrgetter(outputs.nms_key, outputs.limit_key)(cfg)
    return TestViews(
        tuple(views), cfg.INPUT.ANTIALIAS, cfg.DATALOADER.SIZE_DIVISIBILITY, *suppression
    )


def _class_loader(
    cfg: Config, entry: str, distributed: bool, classes: Classes | None
) -> EvaluationLoader:
    rank, ranks = _place(distributed)
    dataset = build_labelled_images(cfg, [entry], False, classes)
    batches = batches_of_one_shape([None] * len(dataset), max(cfg.TEST.IMS_PER_BATCH // ranks, 1))
    return EvaluationLoader(dataset, ClassBatches(cfg, dataset, False), batches, (rank, ranks))


def _evaluation_loader(cfg: Config, datasets: Sequence[Any], distributed: bool) -> EvaluationLoader:
    rank, ranks = _place(distributed)
    resize, multiple = augmentation(cfg, False), cfg.DATALOADER.SIZE_DIVISIBILITY
    shapes = [padded(resize.sizes(size)[0], multiple) for size in image_sizes(datasets).tolist()]
    batches = batches_of_one_shape(shapes, max(cfg.TEST.IMS_PER_BATCH // ranks, 1))
    return EvaluationLoader(
        _joined(datasets), _source(cfg, datasets, False), batches, (rank, ranks)
    )


def _source(cfg: Config, datasets: Sequence[Any], is_train: bool) -> Source:
    multiple, workers = cfg.DATALOADER.SIZE_DIVISIBILITY, cfg.DATALOADER.NUM_WORKERS
    pasting = cfg.INPUT.COPY_PASTE_PROB_TRAIN if is_train else 0.0
    if not all(map(is_read_as_table, datasets)) or (is_train and cfg.INPUT.TRANSFORMS):
        if pasting:
            raise InputError(
                "Copy-paste works with neither INPUT.TRANSFORMS nor data sets of your own kind. "
                "Set INPUT.COPY_PASTE_PROB_TRAIN 0."
            )
        return DatasetBatches(_joined(datasets), multiple, workers)
    if len(cfg.INPUT.PIXEL_MEAN) != 3:
        raise InputError(
            f"INPUT.PIXEL_MEAN has {len(cfg.INPUT.PIXEL_MEAN)} values, but image files are read as "
            "RGB. Give three, or register a data set that has more channels."
        )
    if pasting and not any(dataset.table.has_mask().any() for dataset in datasets):
        logger.info("Copy-paste is off, since the data has no masks")
        pasting = 0.0
    pin = torch.device(cfg.MODEL.DEVICE).type == "cuda" and torch.cuda.is_available()
    views = augmentation(cfg, is_train)
    input_format = InputFormat.of(cfg.INPUT)
    cache = cfg.DATALOADER.CACHE_MEGABYTES * 10**6 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    options = multiple, workers, pin, pasting, cache * is_train
    return TableBatches(datasets, views, input_format, *options)


def _place(distributed: bool) -> tuple[int, int]:
    return (comm.get_rank(), comm.get_world_size()) if distributed else (0, 1)


def _joined(datasets: Sequence[Any]) -> Any:
    return datasets[0] if len(datasets) == 1 else ConcatDataset(datasets)


def image_sizes(datasets: Sequence[Any]) -> NDArray[np.int64]:
    """Widths and heights, [I, 2]."""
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


def _remedy(cfg: Config, switch: str) -> str:
    return f"Set MODEL.{switch} False." if cfg.MODEL[switch] else "This model needs them."


def _check_tasks(cfg: Config, datasets: Sequence[Any]) -> None:
    """Refuse a head that would have nothing to learn from."""
    if not all(map(is_read_as_table, datasets)):
        return
    outputs = describe(cfg)
    tables = [dataset.table for dataset in datasets]
    names = ", ".join(str(table.source) for table in tables)
    if outputs.masks and not any(table.has_mask().any() for table in tables):
        raise InputError(f"There are no masks in {names}. {_remedy(cfg, 'MASK_ON')}")
    if outputs.keypoints:
        counts = {table.keypoints.shape[1] for table in tables} - {0}
        if not counts:
            raise InputError(f"There are no keypoints in {names}. {_remedy(cfg, 'KEYPOINT_ON')}")
        if counts != {given := outputs.keypoints}:
            raise InputError(
                f"The model has {given} keypoints, but the objects of {names} have "
                f"{' or '.join(map(str, sorted(counts)))}. Give it their number, which for an "
                "R-CNN is MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES."
            )
