"""Which images are held out together, and which never train."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data import near_copies
from maskrcnn_benchmark.data.catalog import build_dataset, build_datasets
from maskrcnn_benchmark.data.formats import provenance
from maskrcnn_benchmark.data.formats.entries import read_entry
from maskrcnn_benchmark.data.given_data import GivenData, with_test_data
from maskrcnn_benchmark.data.record import DataRecord
from maskrcnn_benchmark.errors import InputError


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MASKRCNN_CACHE", str(tmp_path / ".cache"))


def scene(seed, shift=0):
    """A window of 128 x 96 on a smooth random landscape, which `shift` pans over."""
    coarse = np.random.default_rng(seed).integers(30, 200, (8, 20, 3), np.uint8)
    wide = cv2.resize(coarse, (320, 96), interpolation=cv2.INTER_CUBIC)
    return Image.fromarray(wide[:, shift : shift + 128])


def save(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=70)
    Path(path).with_suffix(".txt").write_text("0 0.5 0.5 0.5 0.5\n")


def scenes(folder, seeds):
    for seed in seeds:
        save(f"{folder}/IMG_{seed:04d}.jpg", scene(seed))


def mark_prelabelled(folder, seeds):
    table, stems = read_entry(str(Path(folder).absolute())), {f"img_{s:04d}" for s in seeds}
    keys = enumerate(map(provenance.key_of, table.file_names))
    fingerprints = {key: provenance.fingerprint(table, row) for row, key in keys if key in stems}
    Path(folder, provenance.FINGERPRINTS).write_bytes(provenance.encode(fingerprints))


def config(data, *overrides):
    cfg = load_config(None, overrides)
    cfg.merge_from_other_cfg(GivenData.at(data, cfg).training_settings())
    return cfg


def stems(cfg, is_train, record=None):
    entries = cfg.DATASETS.TRAIN if is_train else cfg.DATASETS.TEST
    tables = [build_dataset(cfg, entry, is_train, record=record).table for entry in entries]
    return [Path(name).stem for table in tables for name in table.file_names]


def sides(data, *overrides):
    cfg = config(data, *overrides)
    return stems(cfg, True), stems(cfg, False)


def test_near_copies_under_other_names_stay_on_one_side():
    changes = [
        lambda image: image,
        lambda image: image.resize((64, 64)),
        ImageOps.mirror,
        lambda image: image.rotate(90, expand=True),
        lambda image: ImageEnhance.Brightness(image).enhance(1.2),
        lambda image: image.convert("L"),
    ]
    for seed in range(10):
        for letter, change in zip("abcdef", changes, strict=True):
            save(f"d/{chr(ord('k') + seed)}{letter}.jpg", change(scene(seed)))
    trained, held = sides("d")
    assert len(held) == 12 and len(trained) == 48
    assert not {stem[0] for stem in trained} & {stem[0] for stem in held}


@pytest.mark.parametrize(
    "name",
    [
        "clip{clip}_{frame:06d}",
        "clip{clip}/{frame}",
        "frame_{number:05d}",
        "{upload:08x}-clip{clip}_{frame}",
        "{clip:08x}-{frame}",
    ],
)
def test_frames_of_a_panning_video_stay_on_one_side(name):
    clips = {}
    for number, (clip, frame) in enumerate(np.ndindex(5, 12)):
        upload = number * 2654435761 % 2**32
        path = Path("d", name.format(clip=clip, frame=frame, number=number, upload=upload) + ".jpg")
        save(path, scene(clip, shift=4 * frame))
        clips[path.absolute()] = clip
    cfg = config("d")
    held = build_dataset(cfg, cfg.DATASETS.TEST[0], False).table
    assert len(held) == 12
    assert len({clips[held.image_path(row)] for row in range(12)}) == 1


def test_frames_that_are_named_after_their_video_need_not_look_alike():
    for seed in range(20):
        save(f"d/walk{seed // 4}_mp4-{seed % 4:04d}_jpg.rf.{seed:032x}.jpg", scene(seed))
    held = sides("d")[1]
    assert len(held) == 4 and len({stem[:5] for stem in held}) == 1


def test_a_long_video_trains_and_a_lone_one_gives_no_score():
    for frame in range(30):
        save(f"d/clip_{frame:06d}.jpg", scene(99, shift=2 * frame))
    assert sides("d")[1] == []
    scenes("d", range(15))
    trained, held = sides("d")
    assert len(held) == 9 and all(stem.startswith("IMG") for stem in held) and len(trained) == 36


def test_fast_motion_does_not_cut_a_video():
    shifts = [*range(20), *range(40, 200, 20)]
    for frame, shift in enumerate(shifts):
        save(f"d/frame_{frame:03d}.jpg", scene(0, shift))
    assert sides("d")[1] == []


def test_numbered_photos_of_things_on_one_background_are_distinct():
    random = np.random.default_rng(0)
    for number in range(50):
        pixels = np.array(scene(0))
        for x, y in random.integers(0, (120, 88), (3, 2)):
            pixels[y : y + 8, x : x + 8] = 255
        save(f"d/part_{number:06d}.jpg", Image.fromarray(pixels))
    assert len(near_copies.same_scene([read_entry(str(Path("d").absolute()))])) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name, most", [("nuclei", 0), ("bccd_voc", 1), ("balloon", 0)])
def test_similar_real_images_are_distinct(shared, name, most):
    tables = [s.table for s in GivenData.at(shared(f"data/{name}"), load_config()).sources]
    assert len(np.unique(np.sort(near_copies.same_scene(tables)), axis=0)) <= most


def test_each_image_is_compared_with_a_bounded_number_of_others(monkeypatch):
    thumbnails = np.random.default_rng(0).integers(255, size=(5000, 32, 32), dtype=np.uint8)
    thumbnails[3000:] = thumbnails[0]
    compared, compare = [], near_copies._are_copies

    def counting(thumbnails, spectra, pairs, *rules):
        compared.append(len(pairs))
        return compare(thumbnails, spectra, pairs, *rules)

    monkeypatch.setattr(near_copies, "_are_copies", counting)
    pairs = near_copies.linked_images(thumbnails, ["image.jpg"] * 5000)
    assert set(pairs.ravel().tolist()) == {0, *range(3000, 5000)}
    assert sum(compared) <= 25 * 5000


def test_an_image_that_any_set_holds_out_never_trains():
    scenes("a/train", range(4))
    scenes("a/val", [4])
    scenes("a/test", [5])
    scenes("b", range(6, 16))
    for split, seed in ("val", 4), ("test", 5):
        for suffix in "jpg", "txt":
            shutil.copy(f"a/{split}/IMG_000{seed}.{suffix}", f"b/renamed_{seed}x.{suffix}")
    trained, held = sides(["a", "b"])
    assert len(trained) == 4 + 8 and len(held) == 1 + 2
    assert not any(stem.startswith("renamed") for stem in trained + held)


def test_a_near_copy_of_a_validation_image_never_trains():
    scenes("a/train", range(4))
    scenes("a/val", [4])
    scenes("b", range(5, 10))
    save("b/resized.jpg", scene(4).resize((64, 64)))
    trained, held = sides(["a", "b"])
    assert len(trained) == 4 + 4 and "resized" not in trained + held


def test_splits_that_were_cut_from_one_video_are_kept_and_named(caplog):
    for frame in range(10):
        save(f"d/{'train' if frame % 5 else 'val'}/clip_mp4-{frame}.jpg", scene(0, shift=frame))
    (training,) = build_datasets(config("d"), True)
    assert len(training) == 8
    assert "which inflates AP. Split the data by video or scene (8)" in caplog.text


def test_images_that_differ_only_in_fine_detail_are_distinct():
    for number in range(10):
        pixels = np.array(scene(0).resize((1280, 960)))
        pixels[100:106, 100 * number : 100 * number + 6] = 255
        noise = np.random.default_rng(number).integers(20, size=pixels.shape, dtype=np.uint8)
        save(f"d/{number}.jpg", Image.fromarray(cv2.add(pixels, noise)))
    assert len(sides("d")[1]) == 2


def test_sets_that_share_images_hold_out_the_same_ones():
    scenes("a", range(10))
    for seed in range(10):
        save(f"b/other_{seed}x.jpg", scene(seed))
    trained, held = sides(["a", "b"])
    assert len(held) == 4 and len({stem.strip("x")[-1] for stem in held}) == 2
    assert len(trained) == 16


def test_a_validation_split_that_repeats_the_training_one_is_replaced():
    scenes("d/images", range(10))
    Path("d/data.yaml").write_text("train: images\nval: images\nnames: [thing]\n")
    trained, held = sides("d/data.yaml")
    assert len(trained) == 8 and len(held) == 2 and not set(trained) & set(held)


@pytest.mark.parametrize("spot, is_split", [(0, True), (9, False)])
def test_only_blank_images_may_be_equal_in_two_splits(spot, is_split):
    image = Image.new("L", (640, 480))
    image.putpixel((5, 5), spot)
    for split in "train", "val":
        save(f"d/{split}/a.png", image)
    assert sides("d") == (["a"], ["a"] if is_split else [])


def test_only_checked_images_are_held_out():
    scenes("d", range(30))
    mark_prelabelled("d", range(10, 30))
    trained, held = sides("d")
    assert len(trained) == 28 and len(held) == 2 and max(held) < "IMG_0010"
    assert len(sides("d", "DATASETS.TRUST_PRELABELS", True)[1]) == 6
    mark_prelabelled("d", range(30))
    assert sides("d")[1] == []


def test_prelabels_in_a_named_split_are_neither_scored_nor_trained_on(maskrcnn):
    scenes("d/train", range(10))
    scenes("d/val", range(10, 13))
    scenes("d/test", range(13, 15))
    mark_prelabelled("d", range(11, 15))
    trained, held = sides("d")
    assert len(trained) == 10 and held == ["IMG_0010"]
    assert config("d").DATASETS.FINAL_TEST == ()
    assert maskrcnn("check", "d")[1].count("2 with pre-labels that nobody has changed") == 2
    cfg = with_test_data(load_config(), "d", [], DataRecord())
    assert stems(cfg, False) == ["IMG_0010"]
    cfg = with_test_data(cfg, "d/test", [], DataRecord())
    with pytest.raises(InputError, match="only a model's pre-labels"):
        stems(cfg, False)

    mark_prelabelled("d", range(10, 15))
    trained, held = sides("d")
    assert len(trained) == 8 and len(held) == 2 and max(trained + held) < "IMG_0010"


def test_prelabelled_copies_of_a_hold_out_never_train():
    scenes("old", range(10))
    scenes("round2", range(14))
    mark_prelabelled("round2", range(14))
    held = sides("old")[1]
    trained, still_held = sides(["old", "round2"])
    assert still_held == held and len(trained) == 8 + 12 and not set(held) & set(trained)

    cfg = config("old")
    record = DataRecord.of([build_dataset(cfg, cfg.DATASETS.TRAIN[0], True)], [], DataRecord())
    trained = stems(config("round2"), True, record.inherited())
    assert len(trained) == 12 and not set(held) & set(trained)


def test_converted_prelabels_stay_prelabels(maskrcnn):
    scenes("d", range(4))
    mark_prelabelled("d", [1, 3])
    assert maskrcnn("convert", "d", "--format", "voc", "--output", "voc")[0] == 0
    cfg = config("voc")
    assert build_dataset(cfg, cfg.DATASETS.TRAIN[0], True).whole.prelabelled == (
        "IMG_0001",
        "IMG_0003",
    )


def test_a_run_keeps_its_hold_out_and_a_new_one_from_its_weights_mends_it():
    for clip, frame in np.ndindex(5, 4):
        save(f"d/clip{clip}_{frame:06d}.jpg", scene(clip, shift=frame))
    cfg = config("d")
    whole = load_config()
    training = build_dataset(whole, cfg.DATASETS.TRAIN[0], True)
    training.keep(np.arange(20) >= 5)  # All of the first clip, and one frame of the second.
    record = DataRecord.of([training], [], DataRecord())
    first_clip = [f"clip0_{frame:06d}" for frame in range(4)]
    assert stems(cfg, False, record) == [*first_clip, "clip1_000000"]
    assert len(stems(cfg, True, record)) == 15
    assert stems(cfg, False, record.inherited()) == first_clip
