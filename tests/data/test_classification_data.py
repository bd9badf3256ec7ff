import json
import os
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.catalog import build_labelled_images
from maskrcnn_benchmark.data.given_data import classifier_settings
from maskrcnn_benchmark.data.loading.build import evaluation_loaders, training_loader
from maskrcnn_benchmark.data.loading.class_batches import Crops, cutmix, shift_and_flip
from maskrcnn_benchmark.data.loading.views import Augmentation
from maskrcnn_benchmark.errors import InputError

NAMES = ["ant", "bee", "émeu"]
LABELS = [0, 0, 1, 1, 2, 2]
PIXELS = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)


def write(root, kind):
    root.mkdir(parents=True)
    planes = PIXELS.transpose(0, 3, 1, 2).reshape(6, -1)
    if kind == "folders":
        for split, names in (("train", NAMES), ("Val", [*NAMES[:2], "e\u0301meu"])):
            for number, label in enumerate(LABELS):
                (folder := root / split / names[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(PIXELS[number]).save(folder / f"{number}.PNG")
                for clutter in (folder / f"._{number}.png", folder / "Thumbs.db"):
                    clutter.write_text("")
            (root / split / "empty").mkdir()
        return root
    for name, rows in (
        ("data_batch_1", slice(4)),
        ("data_batch_2", slice(4, 6)),
        ("test_batch", slice(6)),
    ):
        if kind == "binary":
            np.hstack([np.uint8(LABELS[rows])[:, None], planes[rows]]).tofile(root / f"{name}.bin")
        else:
            (root / name).write_bytes(
                pickle.dumps({"data": planes[rows], "labels": LABELS[rows]}, 2)
            )
    if kind == "binary":
        (root / "batches.meta.txt").write_text("\ufeff" + "\r\n".join(NAMES) + "\n\n", "utf-8")
    else:
        (root / "batches.meta").write_bytes(pickle.dumps({"label_names": NAMES}, 2))
    return root


def config(root, name="cifar10_speedrun", **changes):
    cfg = load_config(f"pretrain/{name}", ["MODEL.DEVICE", "cpu", "SOLVER.IMS_PER_BATCH", 4])
    cfg.merge_from_other_cfg(classifier_settings(root) | changes)
    return cfg


@pytest.mark.parametrize("kind", ["folders", "binary", "python"])
def test_every_form_gives_the_same_images(tmp_path, kind):
    write(tmp_path / "unpacked", kind)
    cfg = config(tmp_path)
    training = build_labelled_images(cfg, cfg.DATASETS.TRAIN, True, None)
    assert (list(training.names), training.labels.tolist()) == (NAMES, LABELS)
    ((images, labels, _),) = evaluation_loaders(cfg, False, training.classes)[0]
    np.testing.assert_array_equal(images.pixels, PIXELS)
    assert labels.tolist() == LABELS


class Hostile:
    def __reduce__(self):
        return os.getcwd, ()


@pytest.mark.parametrize(
    ("kind", "file", "content", "message"),
    [
        ("folders", "train/loose.jpg", b"", "loose.jpg has no class"),
        ("folders", "train/ant/bad.jpg", b"text", "bad.jpg is not an image"),
        ("folders", "Val/empty/new.png", b"", "class 'empty', which the model was not"),
        ("binary", "data_batch_2.bin", bytes(100), "data_batch_2.bin cannot be read"),
        ("binary", "data_batch_2.bin", b"\x09" * 3073, "labels do not fit"),
        ("python", "data_batch_1", b"", "data_batch_1 cannot be read"),
        ("python", "test_batch", pickle.dumps(Hostile()), "test_batch cannot be read.*getcwd"),
    ],
    ids=range(7),
)
def test_bad_data_names_its_file(tmp_path, maskrcnn, kind, file, content, message):
    (write(tmp_path / "data", kind) / file).write_bytes(content)
    cfg = config(tmp_path / "data")
    with pytest.raises(InputError, match=message):
        evaluation_loaders(cfg, False, training_loader(cfg, False, 0, 0).dataset.classes)
    code, text = maskrcnn("check", tmp_path / "data")
    assert code == 2 and re.search(message, text)


@pytest.mark.parametrize("kind", ["folders", "binary", "python"])
def test_check_counts_what_training_reads(tmp_path, maskrcnn, kind):
    write(tmp_path / "unpacked", kind)
    Image.fromarray(PIXELS[0]).save(tmp_path / "unpacked/cover.png")
    code, text = maskrcnn("check", tmp_path, "--json")
    counts = [found["contents"]["classes"] for found in json.loads(text)["sets"]]
    assert (code, counts) == (0, [{name: {"images": 2} for name in NAMES}] * 2)
    code, text = maskrcnn("check", tmp_path)
    assert code == 0 and "classifier's data" in text and re.search("not used.*cover.png", text)


@pytest.mark.parametrize(
    ("suffix", "code", "said"), [(".txt", 0, "6 objects"), (".mat", 2, "no known format")]
)
def test_class_folders_with_label_files_are_a_detectors(tmp_path, maskrcnn, suffix, code, said):
    for image in list(write(tmp_path / "data", "folders").rglob("?.PNG")):
        image.with_suffix(suffix).write_text("0 0.5 0.5 0.5 0.5")
    result, text = maskrcnn("check", tmp_path / "data")
    assert result == code and said in text and "classifier's data" not in text


def test_a_shifted_image_is_a_window_of_the_reflected_one():
    pixels = torch.tensor(PIXELS[:1, :6, :8]).repeat(1000, 1, 1, 1)
    padded = F.pad(pixels[0].permute(2, 0, 1), [2] * 4, "reflect").permute(1, 2, 0)
    windows = [padded[y : y + 6, x : x + 8] for y in range(5) for x in range(5)]
    wanted = {w.numpy().tobytes() for window in windows for w in (window, window.flip(1))}
    shifted = shift_and_flip(pixels, 2, (0.5, 0), np.random.default_rng(0))
    assert {image.numpy().tobytes() for image in shifted} == wanted


def test_cutmix_shares_are_those_of_the_pixels():
    labels = torch.arange(50) % 4
    pixels = labels.byte()[:, None, None, None].repeat(1, 5, 7, 3)
    mixed, shares = cutmix(pixels, labels, 3, 4, np.random.default_rng(0))
    torch.testing.assert_close(shares, F.one_hot(mixed.flatten(1).long()).float().mean(1))
    assert shares.max(1).values.tolist() == pytest.approx([26 / 35] * 50)


def test_cutmix_starts_halfway_through_the_planned_run(tmp_path):
    loader = training_loader(config(write(tmp_path / "d", "binary")), False, 0, 0)
    loader.replan(6)
    assert [labels.dim() for (_, labels, _), _ in zip(loader, range(6))] == [1, 1, 1, 2, 2, 2]


def test_random_crops_keep_to_their_ranges():
    crops = Crops((8, 8), 0, Augmentation((0,), 0), (0.05, 1), (0.75, 1.33))
    rng = np.random.default_rng(0)
    x, y, width, height = np.transpose([crops.draw((500, 400), rng).window for _ in range(500)])
    assert (x + width <= 500).all() and (y + height <= 400).all()
    assert 0.049 < (width * height).min() / 200_000 < 0.07 and (width * height).max() > 180_000
    assert 0.74 < (width / height).min() < 0.77 and 1.3 < (width / height).max() < 1.34


def test_resnet_is_tested_on_the_central_224_of_256(tmp_path):
    root = write(tmp_path / "data", "folders")
    image = Image.fromarray(PIXELS[0, :6, :8]).resize((512, 384), Image.Resampling.BICUBIC)
    image.save(root / "Val/ant/0.PNG")
    ((images, *_),) = evaluation_loaders(config(root, "resnet50_mlperf"), False)[0]
    wanted = np.float32(transforms.CenterCrop(224)(transforms.Resize(256)(image)))
    found = images.tensors[0].permute(1, 2, 0).numpy() + (123.68, 116.78, 103.94)
    assert np.abs(found - wanted).mean() < 1
