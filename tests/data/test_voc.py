"""Pascal VOC, from the files to the score."""

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import tiny_config

from maskrcnn_benchmark.data.catalog import build_datasets, dataset_names
from maskrcnn_benchmark.data.datasets.voc import PascalVOCDataset
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.scoring import evaluate
from maskrcnn_benchmark.structures.bounding_box import BoxList

SIZE = "<size><width>100</width><height>80</height></size>"


def xml(*objects):
    text = f"<annotation>\n{SIZE}\n"
    for name, box, difficult in objects:
        corners = "".join(f"<{t}>{v}</{t}>" for t, v in zip(("xmin", "ymin", "xmax", "ymax"), box))
        text += f"<object><name>{name}</name><difficult>{difficult}</difficult>\n"
        text += "<part><name>hand</name><bndbox><xmin>7</xmin></bndbox></part>"
        text += f"<bndbox>{corners}</bndbox></object>\n"
    return text + "</annotation>\n"


def write(folder, files, split="test", encoding="utf-8", newline="\n", suffixes=(".xml", ".jpg")):
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for id, text in files.items():
        (folder / "Annotations" / (id + suffixes[0])).write_text(text, encoding, newline=newline)
        Image.new("RGB", (100, 80)).save(folder / "JPEGImages" / (id + suffixes[1]))
    path = folder / f"ImageSets/Main/{split}.txt"
    path.write_text("".join(f"{id} \n\n" for id in files), encoding, newline=newline)
    return path


def detections(*rows):
    rows = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    found = BoxList(rows[:, :4], (100, 80))
    found.add_field("labels", rows[:, 4].long())
    found.add_field("scores", rows[:, 5])
    return found


PETS = xml(("Dog", (1, 1, 10, 10), 0), ("cat", (21, 21, 60, 50), 1))


def test_items_follow_the_split_file_and_vocs_labels(tmp_path):
    write(tmp_path, {"b": PETS, "a": xml()})
    dataset = PascalVOCDataset(tmp_path, "test", use_difficult=True)
    image, target, index = dataset[0]
    assert (image.size, index, dataset.id_to_img_map) == ((100, 80), 0, {0: "b", 1: "a"})
    assert target.bbox.tolist() == [[0, 0, 9, 9], [20, 20, 59, 49]]
    assert target.get_field("labels").tolist() == [12, 8]
    assert target.get_field("difficult").tolist() == [False, True]
    assert dataset.map_class_id_to_class_name(12) == "dog" and len(dataset.CLASSES) == 21
    assert len(PascalVOCDataset(tmp_path, "test").get_groundtruth(0)) == 1


def test_other_classes_come_from_all_splits_or_a_subclass(tmp_path):
    write(tmp_path, {"a": xml(("yak", (1, 1, 9, 9), 0))}, "train")
    write(tmp_path, {"b": PETS})
    assert PascalVOCDataset(tmp_path, "test").CLASSES[1:] == ("Dog", "cat", "yak")

    class Pets(PascalVOCDataset):
        CLASSES = ("__background__", "cat", "dog")

    assert Pets(tmp_path, "test", True).get_groundtruth(0).get_field("labels").tolist() == [2, 1]
    with pytest.raises(InputError, match=r"a\.xml has an object named 'yak'"):
        Pets(tmp_path, "train")


def test_files_as_people_save_them(tmp_path):
    text = xml((" crème brûlée ", ("1.0", " 1 ", "1e1", "10.5"), 0))
    text = text.replace(SIZE, "").replace("<difficult>0</difficult>", "")
    folder = tmp_path / "mes données"
    path = write(folder, {"été 1.5": text}, "test", "utf-8-sig", "\r\n", (".XML", ".PNG"))
    cfg = tiny_config(settings={"DATASETS.TEST": (str(path),)})
    (dataset,) = build_datasets(cfg, False)
    assert dataset_names(cfg, False) == ["test"] and dataset.classes.names == ("crème brûlée",)
    assert dataset[0][0].size == (100, 80) and dataset[0][1].bbox.tolist() == [[0, 0, 9, 9.5]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<xmax>10<", "<xmax>10,5<", r"a\.xml, object 1: bndbox/xmax is '10,5'"),
        ("<ymin>21</ymin>", "", "object 2: bndbox/ymin is missing"),
        ("<name>cat</name>", "", "object 2 has no <name>"),
        ("<difficult>1", "<difficult>maybe", "<difficult> is 'maybe'"),
        ("</annotation>", "", r"a\.xml is not valid XML.*line"),
    ],
)
def test_faults_are_named(tmp_path, old, new, message):
    write(tmp_path, {"a": PETS.replace(old, new)})
    with pytest.raises(InputError, match=message):
        PascalVOCDataset(tmp_path, "test")


def test_eleven_point_precision_by_hand(tmp_path):
    dogs = [("dog", (1, 1, 10, 10), 0), ("dog", (21, 21, 30, 30), 0), ("dog", (51, 51, 60, 60), 1)]
    write(tmp_path, {"a": xml(*dogs), "b": xml(("cat", (1, 1, 10, 10), 0))})
    first = detections(
        (50, 50, 59, 59, 12, 0.95),  # difficult: ignored
        (0, 0, 9, 4, 12, 0.9),  # an IoU of exactly 0.5: right
        (0, 0, 9, 9, 12, 0.8),  # a repeat: wrong
        (20, 20, 29, 29, 12, 0.7),  # right
    )
    # This IoU is 0.49. With the extra pixel counted twice it would be 0.53.
    second = detections((0, 0, 6, 6, 8, 0.9))
    result = evaluate(PascalVOCDataset(tmp_path, "test"), [first, second], tmp_path / "out")
    dog = (6 * 1 + 5 * 2 / 3) / 11
    assert result["ap"][[8, 12]] == pytest.approx([0, dog]) and np.isnan(result["ap"]).sum() == 19
    assert result["map"] == pytest.approx(dog / 2)
    lines = (tmp_path / "out/result.txt").read_text().splitlines()
    assert (lines[0], lines[12]) == ("mAP: 0.4242", "dog             : 0.8485")


@pytest.mark.slow
def test_blood_cells_score_one_against_themselves(shared, tmp_path):
    dataset = PascalVOCDataset(shared("data/bccd_voc"), "test")
    assert dataset.classes.names == ("Platelets", "RBC", "WBC")
    predictions = [dataset.get_groundtruth(index) for index in range(len(dataset))]
    for found in predictions:
        found.add_field("scores", torch.ones(len(found)))
    assert evaluate(dataset, predictions, None)["map"] == 1
    evaluate(dataset, predictions, tmp_path, box_only=True)
    assert (tmp_path / "box_proposals.pth").exists()


@pytest.mark.parametrize("flat", [False, True])
def test_a_folder_without_a_split_file_is_one_split(tmp_path, flat):
    write(tmp_path, {"b": PETS, "a": xml()})
    if flat:
        for path in [*tmp_path.glob("*/*.xml"), *tmp_path.glob("*/*.jpg")]:
            path.rename(tmp_path / path.name)
        (tmp_path / "._a.xml").write_bytes(b"\0")
    (dataset,) = build_datasets(tiny_config(settings={"DATASETS.TEST": (str(tmp_path),)}), False)
    assert (dataset.ids, dataset.classes.names) == (["a", "b"], ("Dog", "cat"))
    assert dataset[1][1].bbox.tolist() == [[0, 0, 9, 9], [20, 20, 59, 49]]


def test_corners_in_either_order(tmp_path):
    boxes = [(11, 21, 30, 50), (30, 21, 11, 50), (11, 50, 30, 21), (30, 50, 11, 21)]
    write(tmp_path, {str(n): xml(("dog", box, 0)) for n, box in enumerate(boxes)})
    table = PascalVOCDataset(tmp_path, "test").table
    assert table.boxes.tolist() == [[10, 20, 20, 30]] * 4
    assert sum("swapped" in repair for repair in table.repairs) == 3
