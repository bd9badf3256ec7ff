"""Random data sets go through every writer, are rearranged as people do, and are read back."""

import json
import shutil
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from layout_writers import MASK_FORMATS, write
from PIL import Image

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.formats.cache import reading_once
from maskrcnn_benchmark.data.given_data import GivenData
from maskrcnn_benchmark.data.media.images import IMAGE_SUFFIXES
from maskrcnn_benchmark.data.rle import rasterise

CLASSES = ["nut", "no", "1", "a & <b>", "größe: 2", 'the "big", #1', "螺丝"]
STEMS = ["IMG_{}", "a b.{}", "é{}", "{}", "train_{}", "100% #{}"]
FILE_FOR_EACH_IMAGE = {"yolo": ".txt", "voc": ".xml", "labelme": ".json"}


def random_data(top, rng):
    """COCO files with boxes or polygons, unused classes and images without objects."""
    names = rng.permutation(CLASSES)[: rng.integers(2, 6)].tolist()
    has_masks, number = rng.random() < 0.5, 0
    for split in ("train", "val", "test")[: rng.integers(1, 4)]:
        images, objects = [], []
        for row in range(rng.integers(3, 7)):
            width, height = rng.integers(40, 90, 2).tolist()
            name = rng.choice(STEMS).format(number := number + 1) + rng.choice([".png", ".jpg"])
            (top / split).mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)).save(
                top / split / name
            )
            images.append({"id": number, "file_name": name, "width": width, "height": height})
            for slot in range(rng.integers(row < 2, 4)):
                x, y, w, h = (12 * slot, 0, 0, 0) + rng.integers((0, 0, 6, 8), (3, 15, 10, 25))
                outline = np.array([[x, y, x + w, y, x + w, y + h, x, y + h - 3]]).tolist()
                objects.append(
                    {
                        "id": len(objects) + 1,
                        "image_id": number,
                        "category_id": int(rng.integers(len(names) - 1)) + 1,
                        "bbox": np.array([x, y, w, h]).tolist(),
                        "segmentation": outline * has_masks,
                    }
                )
        categories = [{"id": n, "name": name} for n, name in enumerate(names, 1)]
        content = {"images": images, "annotations": objects, "categories": categories}
        write(top / f"annotations/instances_{split}.json", content)


def read(top):
    """The classes, and each image's split, path and objects by the checksum of its file."""
    with reading_once():
        sources = GivenData.at(top, load_config()).found.sources
        tables = [(source.split, source.table) for source in sources if source.table]
    images = {}
    for split, table in tables:
        for row in range(len(table)):
            span, path, size = table.objects(row), table.image_path(row), table.size(row)
            objects = [
                (
                    table.classes.names[table.labels[n] - 1],
                    table.boxes[n],
                    rasterise(table.segmentation(n, size), size) if table.has_mask()[n] else None,
                )
                for n in range(span.start, span.stop)
            ]
            if path.is_file():
                images[zlib.crc32(path.read_bytes())] = split, path, objects
    return tables[0][1].classes.names if tables else (), images


def boxes_of(images):
    return Counter(
        (key, split, name, *box.round().tolist())
        for key, (split, _, objects) in images.items()
        for name, box, _ in objects
    )


def images_in(top):
    found = (path for path in top.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(path for path in found if not path.parent.name.startswith("Segmentation"))


def labels_in(top, name):
    stems = {path.stem for path in images_in(top)}
    files = top.rglob(f"*{FILE_FOR_EACH_IMAGE.get(name, '.none')}")
    return sorted(path for path in files if path.stem in stems)


def pick(rng, items):
    return items[rng.integers(len(items))]


# Each of these leaves the data as it was, for every format.
def nest(top, name, rng):
    inner = top.rename(top.with_name("inner"))
    (top / "my export").mkdir(parents=True)
    inner.rename(top / "my export" / "v2")


def link_out(top, name, rng):
    folder = pick(rng, images_in(top)).parent
    if folder != top:
        folder.symlink_to(folder.rename(top.with_name(f"disk {rng.integers(10**9)}")))


def add_loop(top, name, rng):
    (pick(rng, images_in(top)).parent / f"up{rng.integers(10**9)}").symlink_to(top)


def add_run(top, name, rng):
    write(top / "runs/pets/last_checkpoint", "model_final.pth")
    write(top / "runs/pets/inference/val/bbox.json", [{"image_id": 1, "bbox": [1, 1, 2, 2]}])
    write(top / "runs/pets/labels.json", {"1": "nut"})


def add_litter(top, name, rng):
    image = pick(rng, images_in(top))
    image.with_name(f"._{image.name}").write_bytes(b"\0\5\26\7")
    image.with_name("Thumbs.db").write_bytes(b"\xd0\xcf")
    write(top / "README.txt", "Photos from the workshop")


def recase_labels(top, name, rng):
    for label in labels_in(top, name):
        label.rename(label.with_name(label.name.swapcase()))


def rename_suffixes(top, name, rng):
    for image in images_in(top) if name in FILE_FOR_EACH_IMAGE else ():
        image.rename(image.with_suffix(".jfif" if image.suffix == ".jpg" else ".PNG"))


def recase_label_folder(top, name, rng):
    for folder in ("labels", "Annotations", "annotations"):
        if (top / folder).is_dir():
            return (top / folder).rename(top / folder.upper())


def sort_into_days(top, name, rng):
    if name in ("yolo", "labelme"):
        days = {path.stem: rng.choice(["monday", "train", "test_run"]) for path in images_in(top)}
        for path in [*labels_in(top, name), *images_in(top)]:
            (path.parent / days[path.stem]).mkdir(exist_ok=True)
            path.rename(path.parent / days[path.stem] / path.name)


HARMLESS = [sort_into_days, recase_label_folder, rename_suffixes, recase_labels]
HARMLESS += [add_litter, add_run, add_loop, link_out, nest]


# Each of these may cost labels or images, or change their splits.
def misname_a_folder(top, name, rng):
    folder = pick(rng, [path for path in sorted(top.rglob("*")) if path.is_dir()])
    folder.rename(folder.with_name(pick(rng, ["old", "val_", "neu", "2024"])))


def move_some_labels(top, name, rng):
    (top / "later/checked").mkdir(parents=True)
    for label in labels_in(top, name)[:: rng.integers(1, 4)]:
        label.rename(top / "later/checked" / label.name)


def move_some_images(top, name, rng):
    (top / "blurred/very").mkdir(parents=True)
    for image in images_in(top)[:: rng.integers(1, 4)]:
        image.rename(top / "blurred/very" / image.name)


def rename_an_image(top, name, rng):
    image = pick(rng, images_in(top))
    image.rename(image.with_stem(f"{image.stem} (1)"))


def add_a_namesake(top, name, rng):
    Image.new("RGB", (50, 50)).save(pick(rng, images_in(top)).with_suffix(".bmp"))


def drop_a_list(top, name, rng):
    lists = [*top.glob("*.yaml"), *top.glob("ImageSets/Main/*.txt")]
    if lists:
        pick(rng, sorted(lists)).unlink()
        if name == "yolo":
            write(top / "classes.txt", "\n".join(read(top.with_name("source"))[0]))


RISKY = [misname_a_folder, move_some_labels, move_some_images, rename_an_image]
RISKY += [add_a_namesake, drop_a_list]


@pytest.fixture
def converted(maskrcnn, tmp_path):
    def convert(name, seed):
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        random_data(tmp_path / "source", rng)
        top = tmp_path / "data"
        code, text = maskrcnn("convert", tmp_path / "source", "--format", name, "--output", top)
        assert code == 0, text
        return top, read(tmp_path / "source"), rng

    return convert


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", MASK_FORMATS)
def test_a_rearranged_data_set_reads_the_same(maskrcnn, converted, name, seed):
    top, (classes, images), rng = converted(name, seed)
    changes = [change for change in HARMLESS if seed and rng.random() < 0.4]
    for change in changes:
        change(top, name, rng)
    code, text = maskrcnn("check", top)
    assert code == 0, (changes, text)
    found_classes, found = read(top)
    assert boxes_of(found) == boxes_of(images), changes
    assert found.keys() == images.keys()
    assert found_classes == classes


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("change", RISKY)
@pytest.mark.parametrize("name", MASK_FORMATS)
def test_no_label_is_lost_in_silence(maskrcnn, converted, name, change, seed):
    top, (_, images), rng = converted(name, seed)
    change(top, name, rng)
    code, text = maskrcnn("check", top, "--json")
    if not text.startswith("{"):
        assert code == 2 and str(top) in text
        return
    sets = json.JSONDecoder().raw_decode(text)[0]["sets"]
    findings = [f for found in sets for f in found["findings"] if f["level"] != "note"]
    if code:
        assert any(finding["level"] == "error" for finding in findings)
        return
    said = " ".join(f"{finding['what']} {' '.join(finding['cases'])}" for finding in findings)
    wanted, found = (Counter(b[:1] + b[2:] for b in boxes_of(i)) for i in (images, read(top)[1]))
    assert not found - wanted
    for key, *_ in wanted - found:
        assert images[key][1].stem in said


def test_convert_overwrites_nothing(maskrcnn, tmp_path):
    random_data(source := tmp_path / "source", np.random.default_rng(0))
    write(tmp_path / "mine/notes.txt", "mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for output in ("mine", "mine/notes.txt", "source", "source/new"):
        code, text = maskrcnn("convert", source, "--format", "yolo", "--output", tmp_path / output)
        assert code == 2 and "Choose a" in text
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("data", ["balloon", "bccd_voc"])
def test_real_data_survives_all_formats_in_a_row(maskrcnn, shared, tmp_path, data):
    source = shared(f"data/{data}")
    classes, images = read(source)
    for name in MASK_FORMATS:
        code, text = maskrcnn("convert", source, "--format", name, "--output", tmp_path / name)
        assert code == 0, text
        if source.is_relative_to(tmp_path):
            shutil.rmtree(source)
        found_classes, found = read(source := tmp_path / name)
        assert found_classes == classes and found.keys() == images.keys()
        for key, (split, _, objects) in images.items():
            assert found[key][0] == split
            for (label, box, mask), other in zip(objects, found[key][2], strict=True):
                edges = (other[1] - box).reshape(2, 2).cumsum(0)
                assert other[0] == label and np.abs(edges).max() <= 1, name
                if mask is not None:
                    assert (mask & other[2]).sum() >= 0.9 * (mask | other[2]).sum(), name


@pytest.mark.slow
def test_the_recorded_cases_give_their_boxes(shared):
    cases = [
        (f.parent, json.loads(f.read_text())) for f in shared("inputs").glob("*/expected.json")
    ]
    cases = [(folder, expected["objects"]) for folder, expected in cases if "objects" in expected]
    assert len(cases) >= 9
    for folder, objects in cases:
        found = [
            (Path(path).stem, name, [x, y, x + w, y + h])
            for _, path, own in read(folder / "data")[1].values()
            for name, (x, y, w, h), _ in own
        ]
        wanted = [(Path(one["image"]).stem, one["class"], one["box"]) for one in objects]
        for got, right in zip(sorted(found), sorted(wanted), strict=True):
            assert got[:2] == right[:2] and got[2] == pytest.approx(right[2], abs=0.01), folder.name
