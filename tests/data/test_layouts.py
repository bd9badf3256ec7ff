import pytest

from maskrcnn_benchmark.data.formats.entries import find_splits
from maskrcnn_benchmark.errors import InputError

COCO = '{"info": {}, "images": []}'

# The files of each split, then files that are none.
LAYOUTS = {
    "COCO": (
        {split: f"annotations/instances_{split}2017.json" for split in ("train", "val")},
        "annotations/captions_val2017.json annotations/person_keypoints_val2017.json "
        "annotations/image_info_test2017.json annotations/._instances_val2017.json",
    ),
    "keypoints": ({"train": "annotations/person_keypoints_train.json"}, ""),
    "Roboflow": (
        {
            "train": "train/_annotations.coco.json",
            "val": "valid/_annotations.coco.json",
            "test": "test/_annotations.coco.json",
        },
        "README.roboflow.txt",
    ),
    "CVAT": ({"train": "annotations/instances_default.json"}, ""),
    "CVAT with subsets": (
        {
            "train": "annotations/instances_Train.json",
            "val": "annotations/instances_Validation.json",
        },
        "",
    ),
    "Label Studio": ({"train": "result.json"}, ""),
    "split by hand": ({"train": "pets_train.JSON", "test": "pets-test.json"}, "all.json"),
    "words within words": ({"train": "latest_interval.json"}, ""),
    "unpacked into a folder": ({"val": "pets/annotations/val.json"}, "__MACOSX/val.json"),
    "VOC": (
        {split: f"ImageSets/Main/{split}.txt" for split in ("train", "val", "test")},
        "ImageSets/Main/trainval.txt ImageSets/Main/train_train.txt Annotations/a.xml",
    ),
    "VOC with trainval": ({"train": "V/ImageSets/Main/trainval.txt"}, "V/ImageSets/Main/val.txt"),
    "CVAT's VOC": ({"train": "ImageSets/Main/default.txt"}, "Annotations/a.xml"),
}


def touch(top, names, text=COCO):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_are_found(tmp_path, layout):
    (splits, others), top = LAYOUTS[layout], tmp_path / "pump test é"
    touch(top, [*splits.values(), *others.split()])
    touch(top, ["notes.json"], '{"year": 1}')
    touch(top, ["instances_val_results.json"], "[]")
    assert find_splits(top) == {split: str(top / name) for split, name in splits.items()}
    for split, name in splits.items():
        assert find_splits(top / name) == {split: str(top / name)}


def test_folders_of_xml_are_splits(tmp_path):
    touch(tmp_path, ["train/a.xml", "valid/Annotations/b.XML"])
    assert find_splits(tmp_path) == {"train": f"{tmp_path}/train", "val": f"{tmp_path}/valid"}
    assert find_splits(tmp_path / "valid") == {"val": f"{tmp_path}/valid"}


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("", "several candidates for train: train2014.json, train2017.json"),
        ("absent", "does not exist"),
        ("images", "Found no annotations"),
        ("images/a.jpg", "neither a folder nor an annotation file"),
    ],
)
def test_nothing_is_guessed(tmp_path, path, message):
    touch(tmp_path, ["train2014.json", "train2017.json", "images/a.jpg"])
    with pytest.raises(InputError, match=message):
        find_splits(tmp_path / path)
