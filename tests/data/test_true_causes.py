"""Images that are present are found, those of other data sets are not, and refusals say why."""

import os

import pytest
from layout_writers import write
from PIL import Image

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.formats.entries import read_entry
from maskrcnn_benchmark.data.given_data import GivenData, classifier_folders
from maskrcnn_benchmark.errors import InputError

LINE = "0 0.5 0.5 0.5 0.5"


def photos(top, names):
    for name in names.split():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (80, 50)).save(top / name)


def coco(names, key="file_name"):
    return {
        "images": [{"id": n, key: name, "width": 80, "height": 50} for n, name in enumerate(names)],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [8, 5, 20, 10]}],
        "categories": [{"id": 1, "name": "nut"}],
    }


def cvat(names):
    images = (f'<image name="{name}" width="80" height="50"/>' for name in names)
    return f"<annotations>{''.join(images)}</annotations>"


LISTS = {
    "json": coco,
    "xml": cvat,
    "via.json": lambda names: {n: {"filename": n, "file_attributes": {}} for n in names},
    "tasks.json": lambda names: [
        {"data": {"image": name}, "annotations": [{"result": []}]} for name in names
    ],
    "csv": lambda names: "\n".join(f"{name},8,5,28,15,nut" for name in names),
}


def found(top, entry):
    """The images of an entry that exist, by their paths in `top`."""
    table = read_entry(str(top / entry))
    paths = (table.image_path(row) for row in range(len(table)))
    return " ".join(sorted(os.path.relpath(path, top) for path in paths if path.exists()))


# The annotation file, the names in it, their files, and further files.
PRESENT = [
    ("a", "1.png 2.png", "images/raw/1.png images/raw/2.png", ""),
    ("a", "1.png 2.png", "x/1.png y/2.png", "masks/1.png"),
    ("a", "1.png 2.png", "images/1.png images/more/2.png", ""),
    ("a", "C:\\me\\shots\\1.png /home/me/2.png", "photos/1.png photos/2.png", ""),
    ("a", "/old/x/1.png /old/y/1.png", "new/X/1.png new/Y/1.png", ""),
    ("annotations/val", "1.png", "pictures/val_set/1.png", "pictures/train_set/1.png"),
    ("round2/train", "1.png", "round2/1.png", "train/1.png"),
    ("round2/train", "1.png", "round2/raw/1.png", "train/1.png images/1.png"),
    ("export/a", "1.png", "images/1.png", ""),
]


@pytest.mark.parametrize("suffix", LISTS)
@pytest.mark.parametrize(("file", "names", "images", "others"), PRESENT)
def test_images_that_are_present_are_found(tmp_path, suffix, file, names, images, others):
    photos(tmp_path, f"{images} {others}")
    write(tmp_path / f"{file}.{suffix}", LISTS[suffix](names.split()))
    assert found(tmp_path, f"{file}.{suffix}") == images


@pytest.mark.parametrize(
    ("file", "names", "images", "labels", "own"),
    [
        ("round2/train", "1.png", "train/1.png", "train/_annotations.coco.json", ""),
        ("round2/train", "1.png", "images/1.png", "labels/1.txt", ""),
        ("round2/train", "1.png 2.png", "round2/1.png train/1.png train/2.png", "", "round2/1.png"),
        ("a", "1.png", "round1/images/1.png", "round1/a.json", ""),
        ("val", "1.png", "train/1.png", "", ""),
        ("a", "day2/1.png", "day1/1.png", "", ""),
        ("a", "1.png", "raw/1.png small/1.png", "", ""),
        ("a", "1.png", "masks/1.png", "", ""),
        ("a", "1.png 2.png", "1.png old/1.png old/2.png", "", "1.png"),
    ],
)
def test_namesakes_are_not_taken_for_missing_images(tmp_path, file, names, images, labels, own):
    photos(tmp_path, images)
    if labels:
        write(tmp_path / labels, "{}")
    write(tmp_path / f"{file}.json", coco(names.split()))
    assert found(tmp_path, f"{file}.json") == own


def test_lvis_names_images_by_their_urls(tmp_path):
    photos(tmp_path, "train2017/1.png val2017/2.png")
    urls = [f"http://example.org/{name}" for name in ("train2017/1.png", "val2017/2.png")]
    content = coco(urls, "coco_url")
    content["images"][1]["not_exhaustive_category_ids"] = [1]
    write(tmp_path / "lvis_v1_val.json", content)
    assert found(tmp_path, "lvis_v1_val.json") == "train2017/1.png val2017/2.png"
    assert read_entry(str(tmp_path / "lvis_v1_val.json")).incomplete == (1,)


def test_a_yolo_list_of_another_machine_finds_its_images(tmp_path):
    photos(tmp_path, "shots/1.png shots/2.png")
    write(tmp_path / "shots/1.txt", LINE)
    write(tmp_path / "train.txt", "/content/darknet/data/obj/1.png")
    assert found(tmp_path, "train.txt") == "shots/1.png"


def test_roboflows_paths_stay_in_their_data_set(tmp_path):
    for folder in "train", "valid", "round2/train":
        photos(tmp_path, f"{folder}/images/1.png")
        write(tmp_path / folder / "labels/1.txt", LINE)
    write(tmp_path / "round2/data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [a]")
    (source,) = GivenData.at(tmp_path / "round2", load_config()).found.sources
    assert found(tmp_path, source.entry) == "round2/train/images/1.png"


@pytest.mark.parametrize("nothing", ["", "~", "null", "Null", "NULL"])
def test_a_split_without_a_value_is_none(tmp_path, nothing):
    photos(tmp_path, "images/1.png")
    write(tmp_path / "labels/1.txt", LINE)
    write(tmp_path / "data.yaml", f"path: {nothing}\ntrain: images\ntest: {nothing}\nnames: [a]")
    (source,) = GivenData.at(tmp_path, load_config()).found.sources
    assert source.split == "train" and len(source.table.labels) == 1


CREATE_ML = [{"image": "1.png", "annotations": [{"label": "a", "coordinates": {"x": 1}}]}]
FOREIGN = [
    ("nuts.zip", "PK", "archive. Unpack"),
    ("nuts.tar.gz", "x", "archive. Unpack"),
    ("RoiSet.zip", "PK", "ImageJ"),
    ("1_seg.npy", "x", "Cellpose"),
    ("train.tfrecord", "x", "TFRecord"),
    ("boxes.xlsx", "PK", "save it as CSV"),
    ("annotations.json", CREATE_ML, "Create ML"),
    ("1.geojson", {"type": "Feature", "geometry": {}}, "GeoJSON"),
    ("ann/1.png.json", {"objects": [{"classTitle": "a"}]}, "Supervisely"),
    ("found.json", [{"image_id": 1, "score": 0.5}], "holds predictions"),
    ("gt/gt.txt", "1,1,25,17,48,32,1,1,1.0", "MOTChallenge"),
    ("label_2/1.txt", "Car" + " 0.5" * 14, "KITTI"),
    ("boxes.csv", "filename,xmin,ymin,xmax,ymax\n1.png,8,5,28,15", "lacks the column class"),
    ("boxes.csv", "image,x,y,w,h,label\n1.png,8,5,28,15,a", "lacks the columns xmin"),
]


@pytest.mark.parametrize(("name", "content", "cause"), FOREIGN)
def test_a_refusal_names_the_file_and_its_format(tmp_path, name, content, cause):
    photos(tmp_path, "1.png")
    write(tmp_path / name, content)
    for path in tmp_path, tmp_path / name:
        with pytest.raises(InputError) as refusal:
            read_entry(GivenData.at(path, load_config()).training[0].entry)
        text = str(refusal.value)
        assert name in text and cause in text and "classifier" not in text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("things.json", {"a": 1}, "no known format.*things.json"),
        ("1.txt", "Car" + " 1" * 14, "in KITTI.*1.txt"),
        ("a.csv", "file,x1,y1,x2,y2,label,score\n1.png,8,5,28,15,a,.5", "have scores.*a.csv"),
    ],
)
def test_any_file_that_may_be_the_labels_is_named(tmp_path, name, content, cause):
    photos(tmp_path, "1.png")
    write(tmp_path / name, content)
    with pytest.raises(InputError, match=cause):
        read_entry(GivenData.at(tmp_path, load_config()).training[0].entry)


def test_masks_without_images_and_packed_images_are_named(tmp_path):
    photos(tmp_path, "a/t0.png a/SEG/man_seg0.png")
    with pytest.raises(InputError, match=r"like a mask.*man_seg0\.png"):
        GivenData.at(tmp_path / "a", load_config())
    write(tmp_path / "b/labels/1.txt", LINE)
    write(tmp_path / "b/images.zip", "PK")
    assert "images.zip" in str(GivenData.at(tmp_path / "b", load_config()).findings[0])


@pytest.mark.parametrize(
    ("name", "content", "is_classifiers"),
    [
        ("gt/gt.txt", "1,1,25,17,48,32,1,1,1.0", False),
        ("groundtruth.txt", "25,17,48,32", False),
        ("source.txt", "Taken in May", True),
        ("more.zip", "PK", True),
    ],
)
def test_sequences_with_boxes_are_no_classes(tmp_path, name, content, is_classifiers):
    photos(tmp_path, "train/a/img1/1.png train/b/img1/1.png test/c/img1/1.png")
    write(tmp_path / "train/a" / name, content)
    assert bool(classifier_folders(tmp_path)) == is_classifiers


HEADER = "filename;class;xmin;ymin;xmax;ymax\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", f"\ufeffsep=;\r\n{HEADER}1.png;nut;8.5;5;28;15"),
        ("a.csv", "sep=|\n1.png|8.5|5|28|15|nut"),
        ("a.csv", f"{HEADER}1.png;nut;8,5;5;28,000;15\n;;;;;"),
        ("a.csv", 'file,label,x1,y1,x2,y2\n1.png,nut,"8,5",5,28,15'),
        ("a.csv", f"Nuts, counted in May;;;;;\n;;;;;\n{HEADER}1.png;nut;8.5;5;28;15"),
        ("a.tsv", "1.png\t8,5\t5\t28\t15\tnut"),
    ],
)
def test_a_spreadsheets_csv_is_read(tmp_path, name, text):
    photos(tmp_path, "1.png")
    write(tmp_path / name, text)
    table = GivenData.at(tmp_path, load_config()).training[0].table
    assert table.boxes.tolist() == [[8.5, 5, 19.5, 10]] and table.classes.names == ("nut",)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (f"{HEADER}1.png;nut;8;5;1,024;15".encode(), "line 2: xmax is '1,024'.*thousands"),
        (f"sep=;\n{HEADER}1.png;nut;8,5;5;1.024;15".encode(), "line 3: xmin is '8,5'"),
        (f"{HEADER}1.png;nut;8;5;28;15".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_csv_that_could_be_misread_is_refused(tmp_path, data, cause):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_entry(GivenData.at(tmp_path, load_config()).training[0].entry)
