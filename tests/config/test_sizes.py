"""A size that the user sets, against the limits that a config sets."""

from pathlib import Path

import pytest

from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.config.files import find_config

RECIPE = "finetune/mask_rcnn_R_18_FPN_cpu"


@pytest.mark.parametrize(
    ("file", "words", "wanted"),
    [
        (RECIPE, [], (544, 544, (256, 256))),
        (RECIPE, ["INPUT.MIN_SIZE_TEST", 320], (544, 544, (256, 256))),
        (RECIPE, ["INPUT.MIN_SIZE_TEST", 64], (544, 544, (256, 256))),
        (RECIPE, ["INPUT.MIN_SIZE_TEST", "640"], (544, 1280, (256, 256))),
        (RECIPE, ["INPUT.MIN_SIZE_TRAIN", "[320, 640]"], (1280, 544, (512, 512))),
        (RECIPE, ["INPUT.MAX_SIZE_TEST", 700, "INPUT.MIN_SIZE_TEST", 640], (544, 700, (256, 256))),
        ("finetune/mask_rcnn_R_50_FPN", ["INPUT.MIN_SIZE_TEST", 1200], (1333, 2400, ())),
        ("e2e_mask_rcnn_R_50_FPN_1x", ["INPUT.MIN_SIZE_TEST", 1200], (1333, 1333, ())),
    ],
)
def test_only_a_recipes_limits_grow(file, words, wanted):
    sizes = load_config(file, words).INPUT
    assert wanted == (sizes.MAX_SIZE_TRAIN, sizes.MAX_SIZE_TEST, sizes.CROP_SIZE)


def test_a_file_that_builds_on_a_recipe_is_the_users(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"_BASE_: {RECIPE}\nINPUT: {{MIN_SIZE_TEST: 640}}")
    assert load_config(tmp_path / "mine.yaml").INPUT.MAX_SIZE_TEST == 1280


@pytest.mark.parametrize("name", ["config.yml", "mine.yaml"])
def test_a_files_content_decides_and_not_its_name(tmp_path, name):
    def cap(text):
        (tmp_path / name).write_text(text)
        return load_config(tmp_path / name, ["INPUT.MIN_SIZE_TEST", 1000]).INPUT.MAX_SIZE_TEST

    assert cap("INPUT: {MAX_SIZE_TEST: 1333}") == 1333
    for recipe in (RECIPE, "finetune/mask_rcnn_R_50_FPN", "finetune/mask_rcnn_R_50_FPN_cpu"):
        assert cap(find_config(recipe).read_text()) == 2000
    assert cap(load_config("e2e_mask_rcnn_R_50_FPN_1x").dump()) == 2000
    oldest = Path(__file__).parents[1] / "fixtures/format_1/run/config.yml"
    assert cap(oldest.read_text()) >= 2000
