"""The shapes of labelme, X-AnyLabeling, CVAT and Label Studio, read and written."""

import base64
import io
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from layout_writers import HEIGHT, WIDTH, draw, region, write
from PIL import Image

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data import rle
from maskrcnn_benchmark.data.catalog import build_dataset
from maskrcnn_benchmark.data.formats import brush, label_studio_writer
from maskrcnn_benchmark.data.formats.drawings import patch_rle
from maskrcnn_benchmark.data.formats.survey import survey
from maskrcnn_benchmark.data.rle import Window
from maskrcnn_benchmark.errors import InputError

SIZE = WIDTH, HEIGHT
FRAME = f'width="{WIDTH}" height="{HEIGHT}"'
BOX = 'xtl="10" ytl="10" xbr="30" ybr="40"'


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MASKRCNN_CACHE", str(folder))
    return folder


def datasets(path):
    cfg = load_config(None, [])
    return {s.split: build_dataset(cfg, s.entry, False) for s in survey(path).sources}


def table_of(path, split="train"):
    return datasets(path)[split].table


def mask_of(table, index):
    return rle.rasterise(table.segmentation(index, SIZE), SIZE)


def encoded(pixels, kind="PNG"):
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def shape(label, kind, points, group=None, **more):
    return {"label": label, "shape_type": kind, "points": points, "group_id": group, **more}


def labelme(folder, *shapes):
    draw(folder, ["a.png"])
    write(folder / "a.json", {"shapes": shapes})
    return table_of(folder)


def cvat(folder, shapes, labels=""):
    draw(folder / "images", ["a.png"])
    meta = f"<meta><task><labels>{labels}</labels></task></meta>"
    text = f'<annotations>{meta}<image name="a.png" {FRAME}>{shapes}</image></annotations>'
    write(folder / "annotations.xml", text)
    return table_of(folder)


@pytest.mark.parametrize("left", [-9, -2, 0, 3, 6, 12])
@pytest.mark.parametrize("top", [-9, -2, 0, 2, 4, 12])
def test_a_patch_is_cut_to_its_image(left, top):
    patch = np.array([[1, 0, 1], [1, 1, 0], [0, 1, 1]], bool)
    wide = np.zeros((40, 40), bool)
    wide[10 + top : 13 + top, 10 + left : 13 + left] = patch
    counts = patch_rle(patch, left, top, (8, 5)).counts
    found = np.repeat(np.arange(len(counts)) % 2, counts).reshape(8, 5).T
    np.testing.assert_array_equal(found, wide[10:15, 10:18])


def test_labelme_masks(tmp_path):
    patch = [[0, 1, 1], [1, 1, 0]]
    mask = shape("a", "mask", [[7.6, 3.2], [9.6, 4.2]], mask=encoded(patch))
    square = shape("a", "polygon", [[20, 20], [30, 20], [30, 30], [20, 30]], 1)
    table = labelme(tmp_path, mask, mask | {"group_id": 1}, square)
    assert table.boxes.tolist() == [[7, 3, 3, 2], [7, 3, 23, 27]]
    assert mask_of(table, 0)[3:5, 7:10].tolist() == patch and table.areas.tolist() == [4, 104]
    with pytest.raises(InputError, match="a.json: the mask of shape 1 cannot be read"):
        labelme(tmp_path, mask | {"mask": "AAAA"})


def test_embedded_images_are_unpacked_into_the_cache(tmp_path, cache):
    def embed(name, shade, kind):
        data = encoded(np.full((HEIGHT, WIDTH, 3), shade), kind)
        box = shape("a", "rectangle", [[1, 2], [30, 40]])
        write(tmp_path / name, {"shapes": [box], "imagePath": "../../x.png", "imageData": data})

    def shades():
        dataset = datasets(tmp_path)["train"]
        return [dataset[n][0].getpixel((0, 0))[0] for n in range(len(dataset))]

    embed("day/a.json", 100, "PNG")
    embed("a.json", 200, "JPEG")
    before, table = set(tmp_path.rglob("*")), table_of(tmp_path)
    assert table.file_names == ["a.jpg", "day/a.png"] and table.root.is_relative_to(cache)
    assert shades() == [200, 100] and set(tmp_path.rglob("*")) == before
    embed("day/a.json", 50, "PNG")
    Image.new("RGB", SIZE, (70, 70, 70)).save(tmp_path / "a.png")
    assert sorted(shades()) == [50, 70]
    write(tmp_path / "b.json", {"shapes": [], "imageData": "AAAA"})
    with pytest.raises(InputError, match="imageData of .*b.json is not an image"):
        table_of(tmp_path)


def test_x_anylabeling_poses_and_rotated_boxes(tmp_path):
    table = labelme(
        tmp_path,
        shape("p10", "point", [[5, 6]], 0, difficult=True),
        shape("dog", "rectangle", [[2, 2], [20, 2], [20, 30], [2, 30]], 0),
        shape("p2", "point", [[7, 8]], 0, flags={"occluded": False}),
        shape("dog", "rotation", [[50, 10], [60, 20], [45, 35], [35, 25]], 1, difficult=True),
        shape("p2", "point", [[50, 20]], 1, flags={"visible": False}),
        shape("p2", "point", [[51, 21]], 1),
        shape("p3", "point", [[9, 9]]),
    )
    assert table.classes.names == ("dog",) and table.keypoint_names == ("p2", "p10")
    assert table.boxes.tolist() == [[2, 2, 18, 28], [35, 10, 25, 25]]
    assert table.crowd.tolist() == [False, True]
    assert table.keypoints.tolist() == [[[7, 8, 2], [5, 6, 1]], [[50, 20, 1], [0, 0, 0]]]
    assert "keypoint is given twice for one object, dropped: a.png, shape 6 (p2)" in table.repairs
    assert any(repair.endswith("dropped: a.png, shape 7 (p3)") for repair in table.repairs)


@pytest.mark.parametrize("kind", ["line", "linestrip", "points", "point", "new"])
def test_an_image_of_unusable_shapes_is_named(tmp_path, kind):
    table = labelme(tmp_path, shape("a", kind, [[1, 1]]))
    assert table.incomplete == ("a.png",) and "dropped: a.png, shape 1" in table.repairs[0]


def test_labelme_list_orders_classes_and_points(tmp_path):
    write(tmp_path / "labels.txt", "__ignore__\n_background_\nzebra\ntail\nhead\nant\n")
    points = [shape(name, "point", [[5, 5]], 1) for name in ("head", "tail")]
    table = labelme(tmp_path / "drawn", shape("ant", "rectangle", [[1, 1], [9, 9]], 1), *points)
    assert table.classes.names == ("zebra", "ant") and table.keypoint_names == ("tail", "head")
    write(tmp_path / "labels.txt", "zebra\nant\n")
    assert table_of(tmp_path / "drawn").classes.names == ("ant",)
    assert table_of(tmp_path).classes.names == ("zebra", "ant")


def test_cvat_groups_are_one_object(tmp_path):
    table = cvat(
        tmp_path,
        f"""<box label="a" {BOX} group_id="1"><attribute name="is_crowd">true</attribute></box>
        <mask label="a" rle="0, 6" left="12" top="12" width="3" height="2" group_id="1"/>
        <polygon label="a" points="20,20;30,20;30,40;20,40" group_id="1"/>
        <box label="b" {BOX} group_id="1"/>
        <mask label="a" rle="0, 12" left="{WIDTH - 2}" top="0" width="3" height="2"/>""",
    )
    assert table.boxes.tolist() == [[10, 10, 20, 30], [10, 10, 20, 30], [WIDTH - 2, 0, 2, 3]]
    assert mask_of(table, 0).sum() == 206 and table.crowd.tolist() == [True, False, False]


def test_cvat_skeletons_and_points(tmp_path):
    labels = "<label><name>bird</name><type>skeleton</type></label>" + "".join(
        f"<label><name>{name}</name><type>points</type><parent>bird</parent></label>"
        for name in ("tail", "beak", "foot")
    )
    points = """<points label="beak" points="12,14" occluded="1"/><points label="tail"
        points="20,30"/><points label="foot" points="70,45" outside="1"/>"""
    table = cvat(
        tmp_path,
        f"""<skeleton label="bird">{points}</skeleton><box label="hen" {BOX} group_id="2"/>
        <skeleton label="bird" group_id="2">{points}</skeleton>
        <points label="seed" points="1,1;5,5"/><polyline label="wire" points="1,1;5,5"/>""",
        labels,
    )
    assert table.classes.names == ("bird", "hen") and table.labels.tolist() == [2, 1]
    assert table.keypoint_names == ("tail", "beak", "foot")
    assert table.boxes.tolist() == [[10, 10, 20, 30], [12, 14, 8, 16]]
    assert table.keypoints.tolist() == [[[20, 30, 2], [12, 14, 1], [0, 0, 0]]] * 2
    assert sum("dropped" in repair for repair in table.repairs) == 2
    points = '<points label="tip" points="11,12;13,14" group_id="1"/>'
    table = cvat(tmp_path, f'<box label="hen" {BOX} group_id="1"/>{points}', labels)
    assert table.keypoint_names == ("tip 1", "tip 2") and table.classes.names == ("hen",)
    assert table.keypoints.tolist() == [[[11, 12, 2], [13, 14, 2]]]


def test_cvat_frames_without_suffixes_and_a_single_subset(tmp_path):
    draw(tmp_path / "images/Test", ["frame_000000.PNG"])
    image = f'<image name="frame_000000" subset="Test" {FRAME}><box label="a" {BOX}/></image>'
    write(tmp_path / "annotations.xml", f"<annotations>{image}</annotations>")
    assert table_of(tmp_path, "test").image_path(0) == tmp_path / "images/Test/frame_000000.PNG"


def test_cvat_tracks(tmp_path):
    def track(label, *frames):
        boxes = (f'<box frame="{abs(n)}" outside="{int(n < 0)}" {BOX}/>' for n in frames)
        return f'<track label="{label}">{"".join(boxes)}</track>'

    meta = """<meta><task><mode>interpolation</mode><start_frame>2</start_frame>
        <stop_frame>12</stop_frame><frame_filter>step=2</frame_filter></task></meta>"""
    text = f"<annotations>{meta}{track('a', 2, 4, -6)}{track('b', 4, -6, 8, 12)}</annotations>"
    write(tmp_path / "annotations.xml", text)
    with pytest.raises(InputError, match="Save images"):
        table_of(tmp_path)
    draw(tmp_path / "images", [f"frame_{n:06d}.PNG" for n in range(14)])
    table = table_of(tmp_path)
    assert table.file_names == [f"frame_{n:06d}.PNG" for n in (2, 4, 6, 8, 12)]
    assert [table.labels[table.objects(n)].tolist() for n in range(5)] == [
        [1],
        [1, 2],
        [],
        [2],
        [2],
    ]
    assert "frame lies in a gap of a track, left out: frame_000010.PNG" in table.repairs
    write(tmp_path / "annotations.xml", text.replace("interpolation", "annotation"))
    with pytest.raises(InputError, match="CVAT for images"):
        table_of(tmp_path)


def test_a_brush_mask_with_runs_of_both_kinds():
    header = f"{12:032b}" + "00111" + "0010" + "0011" + "0111" + "1111"
    single = "0" + "00" + "011" + "".join(f"{value:08b}" for value in (9, 0, 0, 100))
    bits = header + "1" + "00" + "111" + f"{0:08b}" + single
    data = np.packbits([int(bit) for bit in bits]).tolist()
    mask, left, top = brush.decode(data, (3, 1))
    assert (mask.tolist(), left, top) == ([[True]], 2, 0)
    with pytest.raises(ValueError, match="cut short"):
        brush.decode(data[:-2], (3, 1))
    mask = np.zeros((300, 200), np.uint8)
    mask[0, :2] = mask[250:, 5:9] = mask[-1] = 1
    np.testing.assert_array_equal(
        brush.decode(brush.encode(Window(mask > 0, 0, 0), (200, 300)), (200, 300)).mask, mask
    )
    blank = brush.encode(Window(np.zeros((0, 0), bool), 0, 0), (200, 300))
    assert brush.decode(blank, (200, 300)).mask.size == 0


def test_the_smooth_edge_of_a_stroke_does_not_widen_its_mask():
    alphas = [0, 20, 127, 128, 255, 255, 200, 60]
    header = f"{4 * len(alphas):032b}" + "00111" + "0010" + "0011" + "0111" + "1111"
    bits = header + "".join(f"100011{alpha:08b}" for alpha in alphas)
    mask, left, _ = brush.decode(np.packbits([int(bit) for bit in bits]).tolist(), (8, 1))
    assert (left, mask.tolist()) == (3, [[True] * 4])


def test_label_studio_regions_within_regions(tmp_path):
    def child(kind, label, **value):
        return region(f"{kind}labels", **value, **{f"{kind}labels": [label]}) | {"parentID": "r"}

    triangle = [[10, 10], [30, 10], [10, 30]]
    results = [
        region("rectanglelabels", x=0, y=0, width=50, height=50, rectanglelabels=["car"])
        | {"id": "r"},
        child("keypoint", "lamp", x=10, y=20, width=1),
        child("keypoint", "lamp", x=10, y=20, width=1) | {"parentID": None},
        child("polygon", "car", points=triangle),
        child("polygon", "wheel", points=triangle),
        child("polygon", "wheel", points=[[40, 10], [48, 10], [40, 30]]),
        child("vector", "wire"),
    ]
    draw(tmp_path, ["a.png"])
    write(tmp_path / "a.json", [{"annotations": [{"result": results}], "data": {"image": "a.png"}}])
    table = table_of(tmp_path)
    assert table.labels.tolist() == [1, 2, 2] and table.has_mask().all()
    assert table.boxes[0].tolist() == [0, 0, 40, 25]
    assert table.keypoints.tolist() == [[[8, 10, 2]], [[0, 0, 0]], [[0, 0, 0]]]
    assert sum("dropped" in repair for repair in table.repairs) == 2


@pytest.fixture
def everything(tmp_path):
    """A COCO data set with every kind of object, and awkward names."""
    ring = np.zeros((HEIGHT, WIDTH), bool)
    ring[30:, 60:], ring[35:40, 65:70] = True, False
    pixels = {"size": [HEIGHT, WIDTH], "counts": rle.compress(ring)}
    objects = [
        {"bbox": [1.25, 2.5, 30, 20]},
        {"bbox": [4, 4, 26, 40], "segmentation": [[4, 4, 30, 6, 16, 44]]},
        {"bbox": [3, 3, 60, 45], "segmentation": [[4, 4, 30, 6, 16, 44], [50, 5, 60, 5, 55, 20]]},
        {"bbox": [60, 30, 20, 20], "segmentation": pixels, "iscrowd": 1},
        {"bbox": [40, 5, 30, 30], "keypoints": [45, 10, 2, 0, 0, 0, 50.5, 20, 1]},
    ]
    names = ['z <"&#: ü', "unused", "1", "keypoints"]
    for split in "train", "val":
        files = [f"{split} #1 & 100%.png", f"{split} empty.png"]
        draw(tmp_path / "coco" / split, files)
        content = {
            "images": [
                {"id": n, "file_name": name, "width": WIDTH, "height": HEIGHT}
                for n, name in enumerate(files)
            ],
            "categories": [
                {"id": n, "name": name, "keypoints": ["z", "never", "1"]}
                for n, name in enumerate(names)
            ],
            "annotations": [
                {"image_id": 0, "category_id": (0, 2, 3)[n % 3]} | found
                for n, found in enumerate(objects)
            ],
        }
        write(tmp_path / "coco" / split / "_annotations.coco.json", content)
    return tmp_path / "coco"


@pytest.mark.parametrize("name", ["labelme", "cvat", "label-studio"])
def test_nothing_is_lost_in_writing(tmp_path, everything, maskrcnn, name):
    code, text = maskrcnn("convert", everything, "--format", name, "--output", tmp_path / "out")
    assert code == 0 and "Not kept" not in text, text
    for split in "train", "val":
        given, found = table_of(everything, split), table_of(tmp_path / "out", split)
        assert found.classes.names == given.classes.names
        assert found.keypoint_names == given.keypoint_names
        assert [found.image_path(row).name for row in range(len(found))] == given.file_names
        for field in "labels", "crowd", "object_starts":
            np.testing.assert_array_equal(getattr(found, field), getattr(given, field))
        for index in range(len(given.labels)):
            np.testing.assert_array_equal(mask_of(found, index), mask_of(given, index))
            if name != "cvat" or not len(given.run_lengths(index)):
                np.testing.assert_allclose(found.polygons(index), given.polygons(index), atol=1e-9)
        for field in "boxes", "keypoints":
            np.testing.assert_allclose(getattr(found, field), getattr(given, field), atol=1e-9)
    code, text = maskrcnn("check", tmp_path / "out")
    assert code == 0 and "not read" not in text and "no known format" not in text, text


def test_cvat_project_has_a_task_for_each_subset(tmp_path, everything, maskrcnn):
    maskrcnn("convert", everything, "--format", "cvat", "--output", tmp_path / "out")
    document = ElementTree.parse(tmp_path / "out/annotations.xml")
    tasks = {(t.findtext("id"), t.findtext("subset")) for t in document.iter("task")}
    assert tasks == {("1", "train"), ("2", "val")}
    assert tasks == {(i.get("task_id"), i.get("subset")) for i in document.iter("image")}


def test_cvat_gets_only_what_its_import_of_a_project_reads(tmp_path, everything, maskrcnn):
    maskrcnn("convert", everything, "--format", "cvat", "--output", tmp_path / "out")
    document = ElementTree.parse(tmp_path / "out/annotations.xml")
    shapes = [shape for image in document.iter("image") for shape in image]
    assert {shape.tag for shape in shapes} == {"box", "polygon", "skeleton"}
    *classes, skeleton = json.loads((tmp_path / "out/cvat_labels.json").read_bytes())
    points = [label["name"] for label in skeleton["sublabels"]]
    listed = [*(label["name"] for label in classes), skeleton["name"], *points]
    assert listed == [label.findtext("name") for label in document.iter("label")]
    assert {shape.get("label") for shape in shapes} <= set(listed)
    assert [point.get("label") for point in document.find("image/skeleton")] == points
    nodes = ElementTree.fromstring(f"<svg>{skeleton['svg']}</svg>")
    assert [node.get("data-label-name") for node in nodes] == points == ["z", "never", "1"]
    (crowd,) = classes[0]["attributes"]
    assert (crowd["name"], crowd["mutable"], crowd["values"]) == ("iscrowd", False, ["false"])


def test_a_correction_in_label_studio_outranks_what_was_imported(tmp_path, everything, maskrcnn):
    maskrcnn("convert", everything, "--format", "label-studio", "--output", tmp_path / "out")
    tasks = json.loads((tmp_path / "out/train.json").read_bytes())
    (imported,) = tasks[0]["annotations"]
    imported.setdefault("ground_truth", True)  # Label Studio's import does this.
    tasks[0]["annotations"].append({"result": imported["result"][:1], "ground_truth": False})
    write(tmp_path / "out/train.json", tasks)
    assert len(table_of(tmp_path / "out").labels) == 1


@pytest.mark.parametrize("name", ["a b.tif", "a b.png"])
def test_label_studio_shows_a_preview_of_what_browsers_cannot(
    tmp_path, maskrcnn, monkeypatch, name
):
    monkeypatch.setattr(label_studio_writer, "_PREVIEW_SIDE", WIDTH // 2)
    values = np.full((HEIGHT, WIDTH), 100, np.uint16)
    values[10:30, 20:60] = 4000
    write(tmp_path / "in/a b.txt", "0 0.5 0.4 0.5 0.4")
    Image.fromarray(values).save(tmp_path / "in" / name)
    out = tmp_path / "out"
    code, text = maskrcnn("convert", tmp_path / "in", "--format", "label-studio", "--output", out)
    assert code == 0, text
    (task,) = json.loads((out / "train.json").read_bytes())
    assert task["data"]["image"] == "/data/local-files/?d=images/previews/a%20b.jpg"
    shown = np.asarray(Image.open(out / "images/previews/a b.jpg").convert("L"))
    np.testing.assert_allclose(shown, 255 * (values[::2, ::2] > 100), atol=20)
    # An export states the size of the preview.
    task["annotations"][0]["result"][0] |= {"original_width": 40, "original_height": 25}
    write(out / "train.json", [task])
    table = table_of(out)
    assert table.image_path(0).read_bytes() == (tmp_path / "in" / name).read_bytes()
    np.testing.assert_allclose(table.boxes, [[20, 10, 40, 20]])
    assert "previews" not in maskrcnn("check", out)[1]


def test_label_studio_regions_fit_the_written_config(tmp_path, everything, maskrcnn):
    maskrcnn("convert", everything, "--format", "label-studio", "--output", tmp_path / "out")
    controls = {
        c.get("name"): c for c in ElementTree.parse(tmp_path / "out/label_config.xml").getroot()
    }
    results = json.loads((tmp_path / "out/train.json").read_bytes())[0]["annotations"][0]["result"]
    assert (tmp_path / "out/label_config.xml").read_text("utf-8").startswith("<View>")
    assert len({result["id"] for result in results}) == len(results) == 9
    for result in results:
        control = controls[result["from_name"]]
        assert (control.tag.lower(), control.get("toName")) == (result["type"], result["to_name"])
        assert result["value"][result["type"]][0] in [label.get("value") for label in control]


def test_label_studio_gets_no_coordinate_outside_the_image(tmp_path, maskrcnn):
    labelme(
        tmp_path / "in",
        shape("a", "polygon", [[-20, 0], [20, 20], [-20, 40]]),
        shape("a", "rectangle", [[70, 40], [90, 60]], 1),
        shape("inside", "point", [[75, 45]], 1),
        shape("outside", "point", [[85, 45]], 1),
    )
    out = tmp_path / "out"
    code, text = maskrcnn("convert", tmp_path / "in", "--format", "label-studio", "--output", out)
    assert code == 0 and "2 objects were cut off" in text, text
    table = table_of(out)
    np.testing.assert_allclose(table.polygons(0), [[0, 10, 20, 20, 0, 30]])
    np.testing.assert_allclose(table.boxes[1], [70, 40, 10, 10])
    np.testing.assert_allclose(table.keypoints[1], [[75, 45, 2], [0, 0, 0]])


def test_images_left_out_for_lack_of_keypoints_are_named(tmp_path, maskrcnn):
    box = shape("a", "rectangle", [[1, 1], [30, 30]], 1)
    labelme(tmp_path, box, shape("tip", "point", [[5, 5]], 1))
    draw(tmp_path, ["b.png"])
    write(tmp_path / "b.json", {"shapes": [box]})
    _, text = maskrcnn("check", tmp_path, "--json", "DATALOADER.KEEP_EMPTY_IMAGES", False)
    (found,) = json.JSONDecoder().raw_decode(text)[0]["sets"]
    assert [f["cases"] for f in found["findings"] if "too few keypoints" in f["what"]] == [
        ["b.png"]
    ]


def test_a_swap_that_names_do_not_give_is_reported_as_lost(tmp_path, maskrcnn):
    draw(tmp_path / "in/images", ["a.png"])
    write(tmp_path / "in/labels/a.txt", "0 0.5 0.5 0.5 0.5 0.4 0.4 2 0.6 0.4 2")
    write(
        tmp_path / "in/data.yaml", "train: images\nnames: [a]\nkpt_shape: [2, 3]\nflip_idx: [1, 0]"
    )
    code, text = maskrcnn(
        "convert", tmp_path / "in", "--format", "cvat", "--output", tmp_path / "out"
    )
    assert code == 0 and "no longer say which swap" in text, text
