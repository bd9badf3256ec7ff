"""On a CPU, DETR trains on small images and is tested at the size of its weights."""

import json

import pytest
from PIL import Image
from small_hub import save_small

from maskrcnn_benchmark.runs.recipe import plan_for_data


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = save_small("detr", tmp_path_factory.mktemp("detr"))
    file = folder / "preprocessor_config.json"
    size = {"shortest_edge": 800, "longest_edge": 1333}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"size": size}))
    return folder


@pytest.mark.parametrize(
    ("image", "box", "training", "testing", "has_tiles"),
    [
        (800, 100, 512, 800, False),
        (800, 8, 1024, 1600, False),
        (320, 40, 512, 640, False),
        (128, 40, 256, 256, False),
        (4000, 12, 512, 512, True),
    ],
    ids=["usual", "small objects", "small images", "tiny images", "tiles"],
)
def test_the_two_sizes_follow_the_data(start, tmp_path, image, box, training, testing, has_tiles):
    Image.new("L", (image, image)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text(f"0 0.5 0.5 {box / image} {box / image}\n")
    given = ["MODEL.WEIGHT", start, "MODEL.DEVICE", "cpu", "OUTPUT_DIR", tmp_path / "run"]
    options = plan_for_data(tmp_path, None, given).cfg.INPUT
    assert (*options.MIN_SIZE_TRAIN, options.MIN_SIZE_TEST) == (training, testing)
    assert bool(options.TILE_SCALE) == has_tiles
