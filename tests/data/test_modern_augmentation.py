import random

import numpy as np
import pytest
import torch
from tiny import tiny_config

from maskrcnn_benchmark.data.catalog import build_datasets
from maskrcnn_benchmark.data.loading.build import training_loader
from maskrcnn_benchmark.data.loading.copy_paste import paste
from maskrcnn_benchmark.data.loading.order import TrainingOrder, repeat_factors
from maskrcnn_benchmark.data.loading.views import Augmentation
from maskrcnn_benchmark.data.transforms.transforms import RandomView
from maskrcnn_benchmark.structures.bounding_box import Pixels
from maskrcnn_benchmark.structures.segmentation_mask import SegmentationMask
from maskrcnn_benchmark.structures.targets import Objects, Outlines


def scene(rng, size, first_label, pixels):
    """Rectangles side by side, each painted with its label."""
    image, masks, boxes = np.zeros((size[1], size[0], 3), np.uint8), [], []
    for number in range(3):
        x, (y1, y2) = number * (size[0] // 3), np.sort(rng.choice(size[1], 2, replace=False))
        image[y1:y2, x : x + size[0] // 3] = first_label + number
        masks.append(image[..., 0] == first_label + number)
        boxes.append([x, y1, x + size[0] // 3 - pixels.extent, y2 - pixels.extent])
    outlines = Outlines.from_masks(SegmentationMask(torch.tensor(np.uint8(masks)), size, "mask"))
    points = np.float32([[[box[0], box[1], 2]] for box in boxes])
    return image, Objects(size, np.float32(boxes), first_label + np.arange(3), outlines, points)


@pytest.mark.parametrize("pixels", Pixels)
def test_after_pasting_masks_and_boxes_are_what_shows(pixels):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        image, own = scene(rng, (30, 20), 1, pixels)
        before = image[..., 0].copy()
        result = paste(image, own, *scene(rng, (rng.integers(9, 31), 15), 4, pixels), pixels, rng)
        assert result.labels.max() >= 4
        masks = result.to_boxlist(pixels).get_field("masks").get_mask_tensor().reshape(-1, 20, 30)
        for label, box, mask, points in zip(result.labels, result.boxes, masks, result.keypoints):
            np.testing.assert_array_equal(mask, image[..., 0] == label)
            y, x = np.nonzero(mask.numpy())
            ends = x.max() + 1 - pixels.extent, y.max() + 1 - pixels.extent
            assert box.tolist() == [x.min(), y.min(), *ends]
            assert label < 4 or points[0, :2].tolist() == box[:2].tolist()
        for label in {1, 2, 3} - set(result.labels):
            assert (image[..., 0] == label).sum() < 0.1 * (before == label).sum()


def test_copy_paste_is_a_function_of_the_seed_and_step(shapes):
    def batch(start, **changes):
        settings = {"INPUT.COPY_PASTE_PROB_TRAIN": 1, "INPUT.SCALE_JITTER": (0.1, 2)}
        cfg = tiny_config(settings=shapes | settings | {"OUTPUT_DIR": ""} | changes)
        *_, (images, targets, _) = training_loader(cfg, False, start, 0)
        return images.tensors, targets.boxes

    torch.testing.assert_close(batch(0), batch(3, **{"DATALOADER.NUM_WORKERS": 2}), rtol=0, atol=0)
    assert not batch(3)[0].equal(batch(3, **{"INPUT.COPY_PASTE_PROB_TRAIN": 0})[0])


def test_jitter_of_boxlists_follows_the_pixels():
    crop = RandomView(Augmentation((60,), 90, scale_jitter=(1, 2), least_shown=0.2))
    for seed in range(20):
        random.seed(seed)
        image, objects = scene(np.random.default_rng(seed), (90, 60), 1, Pixels.CONTINUOUS)
        planes = torch.tensor(image[..., 0] == np.arange(1, 4)[:, None, None]).float()
        planes, target = crop(planes, objects.to_boxlist(Pixels.CONTINUOUS))
        for label, box in zip(target.get_field("labels"), target.bbox):
            y, x = (planes[label - 1] > 0.5).nonzero().T
            wanted = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1])
            assert (box - wanted).abs().max() <= 1


def test_repeat_factors_follow_each_images_rarest_class(shapes):
    cfg = tiny_config(settings={"DATASETS.TRAIN": sum(shapes.values(), ())})
    datasets = build_datasets(cfg, True)
    targets = [data.get_groundtruth(i) for data in datasets for i in range(len(data))]
    labels = [set(target.get_field("labels").tolist()) for target in targets]
    share = {c: np.mean([c in own for own in labels]) for c in range(1, 5)}
    wanted = [max(1, *((0.8 / share[c]) ** 0.5 for c in own)) for own in labels]
    assert len(set(wanted)) > 1 and repeat_factors(datasets, 0.8) == pytest.approx(wanted)


def test_passes_show_images_as_often_as_their_factors_say():
    repeats = np.array([1, 1.25, 3.5, 1, 1.25, 2.5, 1.5])
    order = TrainingOrder(np.arange(7) > 4, 2, 0, repeats=repeats)
    assert order.steps_per_epoch == 6
    passes = [[order[6 * n + step] for step in range(6)] for n in range(1000)]
    counts = np.array([np.bincount(np.ravel(batches)) for batches in passes])
    assert (np.abs(counts - repeats) < 1).all()
    np.testing.assert_allclose(counts.mean(0), repeats, atol=0.05)
