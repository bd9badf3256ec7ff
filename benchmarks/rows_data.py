"""The table's rows on loading and scoring. Large sets repeat the real annotations at hand."""

import contextlib
import io
import itertools
import json
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import msgspec
import numpy as np
import psutil
import torch
import workloads
from PIL import Image
from pycocotools.coco import COCO as Reference
from pycocotools.cocoeval import COCOeval
from timing import COCO, CPU, SHARED, Rows, in_new_process, race, seconds, versus

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data import make_data_loader
from maskrcnn_benchmark.data.collate_batch import BatchCollator
from maskrcnn_benchmark.data.datasets import COCODataset
from maskrcnn_benchmark.data.transforms import build_transforms
from maskrcnn_benchmark.evaluation.coco_format import collect_results
from maskrcnn_benchmark.evaluation.detections import Detections
from maskrcnn_benchmark.evaluation.scoring import score
from maskrcnn_benchmark.layers.mask_encoding import encode_masks

_SOURCE = COCO / "annotations/instances_train2017.json"
_BALLOONS = SHARED / "data/balloon"
_BALLOON_LABELS = _BALLOONS / "annotations/instances_train.json"


def loader() -> Rows:
    """On one thread. The peer decodes with Pillow, normalises and pads, as the original did."""
    torch.set_num_threads(1)
    settings = ["SOLVER.IMS_PER_BATCH", 2, "SOLVER.MAX_ITER", 24, "DATALOADER.NUM_WORKERS", 0]
    cfg = workloads.configure("maskrcnn", COCO, CPU, settings)
    ours, transforms, collate = make_data_loader(cfg), build_transforms(cfg), BatchCollator(32)
    dataset = ours.dataset

    def item(index: int) -> tuple:
        image = Image.open(dataset.table.image_path(dataset.rows[index])).convert("RGB")
        return *transforms(image, dataset.get_groundtruth(index)), index

    def theirs() -> None:
        for step in range(len(ours)):
            collate([item(index) for index in ours.order[step]])

    times = race({"ours": lambda: sum(1 for _ in ours), "a Pillow loader": theirs}, 3)
    return [("Loading 48 images on one core", versus(times, "a Pillow loader"))]


def _photos(folder: Path, side: int = 2048) -> Path:
    """The balloons, enlarged. Each gets the fine detail that it lacks from its own small self."""
    content = json.loads(_BALLOON_LABELS.read_bytes())
    (folder / "images").mkdir(parents=True)
    rng, factors = np.random.default_rng(0), {}
    for image in content["images"]:
        small = cv2.imread(str(_BALLOONS / "train" / image["file_name"])).astype(np.float32)
        factor = factors[image["id"]] = side / max(small.shape)
        large = cv2.resize(small, None, fx=factor, fy=factor, interpolation=cv2.INTER_CUBIC)
        height, width = image["height"], image["width"] = large.shape[:2]
        detail = small - cv2.GaussianBlur(small, (0, 0), 1)
        below, beside = height - len(small), width - small.shape[1]
        large += cv2.copyMakeBorder(detail, 0, below, 0, beside, cv2.BORDER_WRAP) / 2
        large += rng.standard_normal((height, width, 1), np.float32)
        path = str(folder / "images" / image["file_name"])
        cv2.imwrite(path, large.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 90])
    for entry in content["annotations"]:
        factor = factors[entry["image_id"]]
        entry["bbox"] = [value * factor for value in entry["bbox"]]
        entry["segmentation"] = [[v * factor for v in part] for part in entry["segmentation"]]
    (folder / "instances.json").write_text(json.dumps(content))
    return folder / "instances.json"


def _loading_times(recipe: str, annotations: Path) -> str:
    """The processor time of an image, as the median of three turns of 64 images each."""
    settings = ["DATASETS.TRAIN", [str(annotations)], "OUTPUT_DIR", "", "MODEL.DEVICE", "cpu"]
    settings += ["SEED", 0, "SOLVER.IMS_PER_BATCH", 8, "DATALOADER.NUM_WORKERS", 0]
    uncached = ["DATALOADER.CACHE_MEGABYTES", 0]
    streams = [
        iter(make_data_loader(load_config(recipe, [*settings, *changes])))
        for changes in ([*uncached, "INPUT.FAST_TRAIN", False], uncached, [])
    ]

    def turn(stream: Iterator, batches: int = 8) -> float:
        started = time.process_time()
        images = sum(len(indices) for *_, indices in itertools.islice(stream, batches))
        return 1000 * (time.process_time() - started) / images

    turn(streams[-1], 64)  # This fills the cache.
    turns = [[turn(stream) for stream in streams] for _ in range(3)]
    plain, fast, cached = map(statistics.median, zip(*turns, strict=True))
    return (
        f"{plain / fast:.1f} times as fast with `INPUT.FAST_TRAIN` ({fast:.1f} ms an image against "
        f"{plain:.1f} ms); {cached:.1f} ms from the cache"
    )


def photos() -> Rows:
    """The fine-tuning recipes' loaders, on one thread."""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    with tempfile.TemporaryDirectory() as folder:
        large = _loading_times("finetune/mask_rcnn_R_50_FPN", _photos(Path(folder)))
    small = _loading_times("finetune/mask_rcnn_R_18_FPN_cpu", _BALLOON_LABELS)
    return [
        ("Loading 2048-pixel photos for the GPU recipe", large),
        ("Loading the balloons for the small recipe", small),
    ]


def _repeated(folder: Path, images: int, objects: int) -> Path:
    """An annotation file of this size, whose image files are links to the real ones."""
    source = json.loads(_SOURCE.read_bytes())
    (folder / "images").mkdir(parents=True)
    own = {image["id"]: [] for image in source["images"]}
    for annotation in source["annotations"]:
        own[annotation["image_id"]].append(annotation)
    originals = [image for image in source["images"] if own[image["id"]]]
    listed, annotations = [], []
    for number, image in zip(range(1, images + 1), itertools.cycle(originals)):
        os.symlink(COCO / "train2017" / image["file_name"], folder / f"images/{number}.jpg")
        listed.append(image | {"id": number, "file_name": f"{number}.jpg"})
        wanted = number * objects // images - len(annotations)
        for annotation in itertools.islice(itertools.cycle(own[image["id"]]), wanted):
            annotations.append(annotation | {"id": len(annotations) + 1, "image_id": number})
    content = source | {"images": listed, "annotations": annotations}
    (folder / "instances.json").write_bytes(msgspec.json.encode(content))
    return folder / "instances.json"


def _guesses(dataset: COCODataset, row: int, rng: np.random.Generator) -> Detections:
    """100 blobs around an image's objects. Two in three get another class."""
    table, span = dataset.table, dataset.table.objects(row)
    near = rng.integers(span.start, span.stop, 100)
    boxes = table.boxes[near] + rng.normal(0, 0.1, (100, 4)) * np.tile(table.boxes[near, 2:], 2)
    labels = np.where(rng.random(100) < 1 / 3, table.labels[near], rng.integers(1, 81, 100))
    axis = torch.linspace(-1, 1, 28) ** 2
    blobs = (1.5 - axis[:, None] - axis).expand(100, 28, 28)
    corners = torch.from_numpy(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]))
    return Detections(
        boxes, rng.random(100), labels, encode_masks(blobs, corners, *table.size(row))
    )


def scoring() -> Rows:
    """Both sides start from results in memory, with the ground truth already read."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = _repeated(Path(folder), 5000, 36_500)
        dataset, truth = COCODataset(path, None, False), Reference(path)
        rng, found = np.random.default_rng(0), []
        detections = [_guesses(dataset, row, rng) for row in dataset.rows]
        records = collect_results(dataset, detections, "segm").for_file(dataset)

        def theirs() -> None:
            scorer = COCOeval(truth, truth.loadRes(records), "segm")
            scorer.evaluate(), scorer.accumulate(), scorer.summarize()
            found.append(scorer.stats[0])

        def ours() -> None:
            found.append(score(dataset, detections, ["segm"]).metrics["segm"]["AP"])

        times = {"ours": seconds(ours), "pycocotools": seconds(theirs)}
    assert abs(found[0] - found[1]) < 1e-6, found
    return [("Scoring 5,000 images of 100 masks", versus(times, "pycocotools"))]


def _start_up(path: Path, batches: int) -> tuple[float, list[float]]:
    """The seconds to the first batch, and private MiB after each further fifth of `batches`."""
    logging.disable()
    settings = ["DATASETS.TRAIN", [str(path)], "OUTPUT_DIR", "", "SOLVER.IMS_PER_BATCH", 2]
    cfg, started = load_config("e2e_mask_rcnn_R_50_FPN_1x", settings), time.perf_counter()
    stream = iter(make_data_loader(cfg))
    next(stream)
    waited, sizes = time.perf_counter() - started, []
    for _ in range(5):
        sum(1 for _ in itertools.islice(stream, batches // 5))
        memory = psutil.Process().memory_info()
        sizes.append((memory.rss - memory.shared) / 2**20)
    return waited, sizes


def annotations() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MASKRCNN_CACHE"] = f"{folder}/cache"
        tenth = _repeated(Path(folder, "tenth"), 11_800, 86_000)
        whole = _repeated(Path(folder, "whole"), 118_000, 860_000)
        small, cold = (in_new_process(_start_up, path, 0)[0] for path in (tenth, whole))
        warm, sizes = (
            in_new_process(_start_up, whole, 0)[0],
            in_new_process(_start_up, tenth, 5900)[1],
        )
    memory = f"{', '.join(f'{size:.0f}' for size in sizes)} MiB after each fifth"
    return [
        ("First batch of 118,000 images and 860,000 objects", f"{cold:.1f} s"),
        ("The same first batch, from the cache", f"{warm:.1f} s"),
        ("First batch of a data set ten times as large", f"{cold / small:.1f} times the time"),
        ("The loader's memory over an epoch of 11,800 images", memory),
    ]
