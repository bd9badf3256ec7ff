"""The category ids of YOLO's classes."""

import pytest
from PIL import Image

from maskrcnn_benchmark.data.formats.yolo import read_yolo


@pytest.mark.parametrize(
    ("names", "wanted"),
    [("a\nb\nc\n", {"a": 0, "b": 1, "c": 2}), (None, {"0": 0, "2": 2})],
    ids=["named", "numbered"],
)
def test_an_id_is_the_number_in_the_label_files(tmp_path, names, wanted):
    Image.new("RGB", (32, 32)).save(tmp_path / "1.jpg")
    (tmp_path / "1.txt").write_text("2 0.5 0.5 0.5 0.5\n0 0.2 0.2 0.2 0.2\n")
    if names:
        (tmp_path / "classes.txt").write_text(names)
    table = read_yolo(tmp_path)
    assert dict(zip(table.classes.names, table.classes.ids, strict=True)) == wanted
    assert [table.classes.ids[label - 1] for label in table.labels] == [2, 0]
