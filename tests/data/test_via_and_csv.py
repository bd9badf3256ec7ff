import json
import math

import numpy as np
import pytest
from layout_writers import draw, write

from maskrcnn_benchmark.data.formats.entries import read_entry
from maskrcnn_benchmark.errors import InputError

RECT = {"name": "rect", "x": 8, "y": 5, "width": 20, "height": 10}
POLYGON = {"name": "polygon", "all_points_x": [30, 60, 40], "all_points_y": [10, 12, 40]}
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def export(regions, version=2):
    """`regions` has the shape and attributes of each region in a.png."""
    listed = [{"shape_attributes": shape, "region_attributes": own} for shape, own in regions]
    return {
        f"{name}99": {"filename": name, "size": 99, "file_attributes": {}}
        | {"regions": own if version == 2 else dict(enumerate(own))}
        for name, own in {"a.png": listed, "b.png": []}.items()
    }


def objects(table):
    names = [table.classes.names[label - 1] for label in table.labels]
    return list(zip(names, table.boxes.round(6).tolist(), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, name="annotations.json"):
        draw(tmp_path, ["a.png", "b.png"])
        write(tmp_path / name, content)
        return read_entry(str(tmp_path / name))

    return read


@pytest.mark.parametrize("version", [1, 2])
def test_every_shape_of_via(read, version):
    shapes = [
        RECT,
        POLYGON,
        {"name": "circle", "cx": 20, "cy": 20, "r": 5},
        {"name": "ellipse", "cx": 40, "cy": 25, "rx": 20, "ry": 5, "theta": math.pi / 2},
        {"name": "polyline", "all_points_x": [2, 20, 20, 3], "all_points_y": [2, 2, 30, 3]},
        {"name": "polyline", "all_points_x": [2, 20, 40], "all_points_y": [2, 9, 2]},
        {"name": "point", "cx": 3, "cy": 4},
    ]
    table = read(export([(shape, {}) for shape in shapes], version))
    boxes = [[8, 5, 20, 10], [30, 10, 30, 30], [15, 15, 10, 10], [35, 5, 10, 40], [2, 2, 18, 28]]
    assert objects(table) == [("object", box) for box in boxes]
    assert table.has_mask().tolist() == [False, True, True, True, True]
    assert table.file_names == ["a.png", "b.png"] and table.size(0) == (80, 50)
    assert [repair.split()[-1] for repair in table.repairs] == ["(polyline)", "(point)"]


@pytest.mark.parametrize(
    "attributes",
    [
        {"animal": "cat"},
        {"animal": {"cat": True, "dog": False}},
        {"animal": "cat ", "id": "4", "colour": ""},
        {"name": "cat", "type": "unknown", "image_quality": {"good": True}},
        {"name": "Tom", "Class": "cat"},
    ],
)
def test_the_class_attribute_is_found(read, attributes):
    assert objects(read(export([(RECT, attributes)]))) == [("cat", [8, 5, 20, 10])]


def test_a_region_without_its_class_is_reported(read):
    table = read(export([(RECT, {"label": "cat"}), (POLYGON, {"label": ""})]))
    assert len(table.labels) == 1 and "dropped: a.png, region 2" in table.repairs[0]
    assert table.incomplete == ("a.png",)


def test_a_project_gives_the_classes_and_the_folder(tmp_path):
    draw(tmp_path / "some/photos", ["a.png"])
    project = {
        "_via_settings": {"core": {"default_filepath": ".\\some\\photos\\"}},
        "_via_img_metadata": export([(RECT, {"kind": "2"})]),
        "_via_attributes": {"region": {"kind": {"options": {"dog": "A dog", "2": "cat"}}}},
    }
    write(tmp_path / "project.json", project)
    table = read_entry(str(tmp_path / "project.json"))
    assert table.classes.names == ("dog", "cat") and table.labels.tolist() == [2]
    assert table.image_path(0) == tmp_path / "some/photos/a.png"
    assert len(table) == 1 and "left out" in table.repairs[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (export([(RECT, {"animal": "cat", "colour": "red"})]), "animal, colour"),
        (export([({"name": "rect", "x": 1}, {})]), "region 1 of a.png lacks"),
        (export([({"name": "circle", "r": 4}, {})]), "region 1 of a.png lacks"),
        (export([(POLYGON | {"all_points_x": [1]}, {})]), "region 1 of a.png lacks"),
        ({"a": {"file_attributes": {}}}, "not a VIA file"),
    ],
)
def test_via_refusals(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + '\na.png,80,50,"nut, big",8,5,28,15\nb.png,80,50,,,,,\n',
        'a.png,8,5,28,15,"nut, big",\r\nb.png,,,,,,\r\n',
        "\ufeffC:\\data\\a.png;8.0;5;28;15;nut, big\nb.png;;;;;\n",
        ',Label,x_min,y_min,x_max,y_max,Image\n0,"nut, big",8,5,28,15,a.png\n1,,,,,,b.png',
    ],
)
def test_both_kinds_of_csv(read, text):
    table = read(text, "boxes.csv")
    assert objects(table) == [("nut, big", [8, 5, 20, 10])]
    assert sorted(table.file_names) == ["a.png", "b.png"] and not table.repairs
    assert table.sizes.tolist() == [[80, 50]] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a.png,80,50,nut,8,5,28\n", "line 2 has 7 values"),
        (HEADER + "a.png,80,50,nut,8,5,x,15\n", "line 2: xmax is 'x'"),
        (HEADER + "a.png,80,50,,8,5,28,15\n", "line 2 has no class"),
        (HEADER + "a.png,80,50,nut,8,5,28,15\na.png,20,10,nut,8,5,28,15", "line 3 .* another size"),
        ("a.png,40,30,9,9,nut\nb.png,40,30,9,9,nut", "not a corner and a size"),
        ('a.png,8,5,28,15,"nut\nb.png,8,5,28,15,nut', "not valid CSV"),
        ("file,tag\na.png,nut", "neither a header"),
    ],
)
def test_csv_refusals(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, "_annotations.csv")


def test_a_csv_takes_its_class_order_and_splits(read, tmp_path):
    write(tmp_path / "classes.csv", "bolt,1\nnut,0\n")
    rows = "a.png,8,5,28,15,bolt,train\nb.png,9,5,29,15,bolt,valid"
    assert len(read("path,x1,y1,x2,y2,class,split\n" + rows, "all.csv")) == 2
    table = read_entry(f"{tmp_path}/all.csv#val")
    assert table.classes.names == ("nut", "bolt") and table.file_names == ["b.png"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["via_region_data.json", "_annotations.csv"])
def test_balloon_reads_the_same_in_either(maskrcnn, shared, tmp_path, name):
    for split in ("train", "val"):
        old = read_entry(str(shared(f"data/balloon/annotations/instances_{split}.json")))
        (tmp_path / split).mkdir()
        entries, rows, corners = {}, [], []
        for row, file in enumerate(old.file_names):
            (tmp_path / split / file).symlink_to(old.image_path(row))
            regions = {}
            for index in range(old.objects(row).start, old.objects(row).stop):
                (outline,) = old.polygons(index)
                xs, ys = outline[::2], outline[1::2]
                shape = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
                regions[index] = {"shape_attributes": shape, "region_attributes": {}}
                corners.append([min(xs), min(ys), max(xs), max(ys)])
                rows.append(",".join(map(str, [file, *corners[-1], "object"])))
            entries[file] = {"fileref": "", "filename": file, "regions": regions}
        write(tmp_path / split / name, entries if name.endswith("json") else "\n".join(rows))
        found = read_entry(str(tmp_path / split / name)).boxes.reshape(-1, 2, 2).cumsum(axis=1)
        assert sorted(found.reshape(-1, 4).round(4).tolist()) == sorted(
            np.round(corners, 4).tolist()
        )
    code, text = maskrcnn("check", tmp_path, "--json")
    assert code == 0, text
    sets = json.JSONDecoder().raw_decode(text)[0]["sets"]
    assert {found["name"]: found["contents"]["images"] for found in sets} == {
        "train": 61,
        "val": 13,
    }
