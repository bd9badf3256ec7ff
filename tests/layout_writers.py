"""One small data set, written as each tool exports it."""

import json
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import yaml
from PIL import Image

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data import formats
from maskrcnn_benchmark.data.given_data import GivenData

NAMES = ["café & co", "no"]
WIDTH, HEIGHT = 80, 50
MASK_FORMATS = [name for name in formats.WRITERS if name not in ("yolo-obb", "dota")]
"""The choices of `--format` that hold more than rotated boxes."""
# split -> image -> (class, outline) of each object
DATA = {
    "train": {
        "a 1.png": [
            (0, [(8, 5), (40, 10), (20, 30)]),
            (1, [(50, 20), (72, 20), (70, 45), (48, 40)]),
        ],
        "b.v2.PNG": [(1, [(4, 4), (30, 6), (16, 44)])],
        "empty.png": [],
    },
    "val": {"é.png": [(1, [(10, 10), (60, 15), (30, 40)])]},
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    path.write_text(text, encoding="utf-8")


def draw(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        colour = np.random.default_rng([*name.encode()]).integers(50, 255, 3)
        Image.new("RGB", (WIDTH, HEIGHT), tuple(colour.tolist())).save(folder / name, "PNG")


def stem(name):
    return name.rpartition(".")[0]


def bounds(points):
    return [*np.min(points, 0).tolist(), *np.max(points, 0).tolist()]


def coco(path, folder, images, masks, prefix=""):
    draw(folder, images)
    objects = []
    for id, shapes in enumerate(images.values()):
        for label, points in shapes:
            x, y, right, bottom = bounds(points)
            outline = [np.ravel(points).tolist()] * masks
            box = [x, y, right - x, bottom - y]
            objects.append(
                {"image_id": id, "category_id": label, "bbox": box, "segmentation": outline}
            )
    listed = [
        {"id": id, "file_name": prefix + name, "width": WIDTH, "height": HEIGHT}
        for id, name in enumerate(images)
    ]
    categories = [{"id": id, "name": name} for id, name in enumerate(NAMES)]
    write(path, {"images": listed, "annotations": objects, "categories": categories})


def voc(xml_folder, folder, images):
    draw(folder, images)
    for name, shapes in images.items():
        text = f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n"
        for label, points in shapes:
            x, y, right, bottom = bounds(points)
            text += (
                f"<object><name>{escape(NAMES[label])}</name><bndbox><xmin>{x + 1}</xmin><ymin>"
                f"{y + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
            )
        write(xml_folder / f"{stem(name)}.xml", text + "</annotation>")


def yolo(label_folder, folder, images, masks):
    draw(folder, images)
    for name, shapes in images.items():
        lines = []
        for label, points in shapes:
            x, y, right, bottom = bounds(points)
            box = [((x + right) / 2, (y + bottom) / 2), (right - x, bottom - y)]
            shares = np.divide(points if masks else box, (WIDTH, HEIGHT)).ravel()
            lines.append(" ".join([str(label), *(f"{share:.6f}" for share in shares)]) + "\n")
        if lines:
            write(label_folder / f"{stem(name)}.txt", "".join(lines))


def plain_coco(top, masks):
    for split, images in DATA.items():
        coco(top / f"annotations/instances_{split}.json", top / split, images, masks)


def roboflow_coco(top, masks):
    for split, images in zip(("train", "valid"), DATA.values()):
        coco(top / split / "_annotations.coco.json", top / split, images, masks)


def cvat_coco(top, masks):
    for split, images in zip(("Train", "Validation"), DATA.values()):
        coco(top / f"annotations/instances_{split}.json", top / "images" / split, images, masks)


def label_studio_coco(top, masks):
    coco(top / "result.json", top / "images", DATA["train"], masks, "../../media/upload/1/")


def plain_voc(top, masks):
    for split, images in DATA.items():
        voc(top / "Annotations", top / "JPEGImages", images)
        write(top / f"ImageSets/Main/{split}.txt", "\n".join(map(stem, images)))


def roboflow_voc(top, masks):
    for split, images in zip(("train", "valid"), DATA.values()):
        voc(top / split, top / split, images)


def bare_yolo(top, masks):
    for split, images in DATA.items():
        yolo(top / "labels" / split, top / "images" / split, images, masks)
    write(top / "classes.txt", "\n".join(NAMES))


def yaml_yolo(top, masks):
    bare_yolo(top, masks)
    (top / "classes.txt").unlink()
    places = "path: ../datasets/pets\ntrain: [images/train]\nval: images/val\ntest:\n"
    write(top / "pets.yaml", f"{places}names:\n  0: {NAMES[0]}\n  1: {NAMES[1]}\n")


def roboflow_yolo(top, masks):
    for split, images in zip(("train", "valid"), DATA.values()):
        yolo(top / split / "labels", top / split / "images", images, masks)
    places = {"train": "../train/images", "val": "../valid/images", "test": "../test/images"}
    write(top / "data.yaml", yaml.safe_dump(dict(places, nc=2, names=NAMES)))
    write(top / "README.roboflow.txt", "Pets")


def cvat_yolo(top, masks):
    for split, images in zip(("train", "valid"), DATA.values()):
        yolo(top / f"obj_{split}_data", top / f"obj_{split}_data", images, masks)
        write(top / f"{split}.txt", "".join(f"data/obj_{split}_data/{name}\n" for name in images))
    write(top / "obj.names", "\n".join(NAMES) + "\n")


def listed_yolo(top, masks):
    for split, images in DATA.items():
        yolo(top / "labels", top / "images", images, masks)
        write(top / f"{split}.txt", "".join(f"./images/{name}\n" for name in images))
    write(top / "obj.names", "\n".join(NAMES))


def label_studio_yolo(top, masks):
    yolo(top / "labels", top / "images", DATA["train"], masks)
    write(top / "classes.txt", "\n".join(NAMES) + "\n")
    write(top / "notes.json", {"categories": [{"id": 0, "name": NAMES[0]}], "info": {}})


def cvat_xml(top, masks):
    labels = "".join(f"<label><name>{escape(name)}</name></label>" for name in NAMES)
    text = f"<annotations>\n<meta><project><labels>{labels}</labels></project></meta>\n"
    for subset, images in zip(("Train", "Validation"), DATA.values()):
        draw(top / "images" / subset, images)
        for name, shapes in images.items():
            text += f'<image name="{name}" subset="{subset}" width="{WIDTH}" height="{HEIGHT}">\n'
            for label, points in shapes:
                outline = 'polygon points="{}"'.format(";".join(f"{x},{y}" for x, y in points))
                box = 'box xtl="{}" ytl="{}" xbr="{}" ybr="{}"'.format(*bounds(points))
                text += f"<{outline if masks else box} label={quoteattr(NAMES[label])}/>\n"
            text += "</image>\n"
    write(top / "annotations.xml", text + "</annotations>")


def region(kind, **value):
    return {"type": kind, "original_width": WIDTH, "original_height": HEIGHT, "value": value}


def label_studio_json(top, masks):
    draw(top / "images", DATA["train"])
    tasks = []
    for name, shapes in DATA["train"].items():
        results = []
        for label, points in shapes:
            points = (np.divide(points, (WIDTH, HEIGHT)) * 100).tolist()
            x, y, right, bottom = bounds(points)
            kind = "polygonlabels" if masks else "rectanglelabels"
            box = {"x": x, "y": y, "width": right - x, "height": bottom - y, "rotation": 0}
            value = {"points": points} if masks else box
            results.append(region(kind, **value, **{kind: [NAMES[label]]}))
        url = f"/data/upload/3/0a1b2c3d-{name.replace(' ', '%20')}"
        tasks.append({"annotations": [{"result": results}], "data": {"image": url}})
    write(top / "project-3-at-2024.json", tasks)


def labelme(top, masks):
    for split, images in DATA.items():
        draw(top / split, images)
        for name, objects in images.items():
            shapes = [
                {
                    "label": NAMES[label],
                    "points": points
                    if masks
                    else np.reshape(bounds(points), (2, 2))[::-1].tolist(),
                    "shape_type": "polygon" if masks else "rectangle",
                    "group_id": None,
                }
                for label, points in objects
            ]
            image = {"imagePath": f"..\\old\\{name}", "imageWidth": WIDTH, "imageHeight": HEIGHT}
            write(top / split / f"{stem(name)}.json", dict(shapes=shapes, **image))


BOXES_ONLY = [plain_voc, roboflow_voc]
UNSPLIT = [label_studio_coco, label_studio_yolo, label_studio_json]
WRITERS = [
    *(plain_coco, roboflow_coco, cvat_coco, cvat_xml, labelme, *BOXES_ONLY, *UNSPLIT),
    *(bare_yolo, yaml_yolo, roboflow_yolo, cvat_yolo, listed_yolo),
]


def find_splits(path):
    """The one entry of each split."""
    sources = GivenData.at(path, load_config()).found.sources
    assert len({source.split for source in sources}) == len(sources)
    return {source.split: source.entry for source in sources}
