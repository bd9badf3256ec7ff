import re

import pytest

from maskrcnn_benchmark.config import default_config, load_config
from maskrcnn_benchmark.errors import InputError

CLEAN = """\
# Données d'été
MODEL:
  MASK_ON: True
DATASETS:
  TRAIN: ("été", "b")
SOLVER:
  BASE_LR: 0.0001
  STEPS: (10, 20)
"""

SAME = {
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "no last newline": CLEAN.rstrip(),
    "blank lines and trailing spaces": CLEAN.replace("\n", "  \n\n"),
    "comments": CLEAN.replace("\n", " # why\n"),
    "document markers": f"---\n{CLEAN}...\n",
    "wide indents": CLEAN.replace("  ", "    "),
    "exponent": CLEAN.replace("0.0001", "1e-4"),
    "quoted number": CLEAN.replace("0.0001", "'0.0001'"),
    "yes": CLEAN.replace("True", "yes"),
    "YAML list": CLEAN.replace("(10, 20)", "\n  - 10\n  - 20"),
    "tuple tag": CLEAN.replace("(10, 20)", "!!python/tuple [10, 20]"),
    "wrapped tuple": CLEAN.replace("(10, 20)", "(10,\n    20,)"),
    "unquoted names": CLEAN.replace('"', ""),
    "dotted key": CLEAN.replace("MODEL:\n  ", "MODEL."),
    "empty section": CLEAN + "TEST:\n  # IMS_PER_BATCH: 1\n",
}

REFUSED = {
    "Latin-1": (CLEAN.encode("latin-1"), "Save it as UTF-8"),
    "tabs": (CLEAN.replace("  ", "\t").encode(), "line 3: .*spaces instead of tabs"),
    "no-break space": (CLEAN.replace("ON: ", "ON:\xa0"), "line 3: replace the no-break space"),
    "no-break indent": (CLEAN.replace("  ", "\xa0\xa0"), "line 3: replace the no-break space"),
    "decimal comma": (CLEAN.replace("0.0001", "0,0001"), "line 7: SOLVER.BASE_LR must be a number"),
    "thousands": (CLEAN.replace("(10, 20)", "(60,000, 80,000)"), "line 8: .*thousands"),
    "thousands in a list": (CLEAN.replace("(10, 20)", "[60,000]"), "line 8: .*thousands"),
    "open bracket": (CLEAN.replace("(10, 20)", "(10, 20"), "line 8: SOLVER.STEPS must be"),
    "open bracket of names": (CLEAN.replace('"b")', '"b"'), "line 5: DATASETS.TRAIN .*bracket"),
    "lost indent": (CLEAN.replace("  MASK", "MASK"), "line 3: .*Did you mean MODEL.MASK_ON"),
    "no space after colon": ("MODEL:\n  MASK_ON:True", "line 1: MODEL is a section"),
    "two documents": (f"{CLEAN}---\n{CLEAN}", "line 9: .*single document"),
    "Windows path": ('OUTPUT_DIR: "C:\\runs\\new"', "line 1: OUTPUT_DIR .*forward slashes"),
    "Windows path in a tuple": ('DATASETS.TEST: ("d\\val.json",)', "line 1: .*forward slashes"),
    "not a mapping": ("- a\n- b", "line 1: expected lines"),
    "escape out of range": ('SEED: "\\U99999999"', "not valid YAML"),
    "control character in a base": ('_BASE_: "~\\0"', "line 1: _BASE_ must be one path"),
    "huge": ("#" * 300_000, "KiB"),
    "deep": ("SEED: " + "[" * 5000, "nested"),
    "alias of itself": ("MODEL: &a\n  RPN: *a", "nested"),
}


@pytest.mark.parametrize("case", SAME)
def test_files_as_people_save_them(write, case):
    expected = default_config()
    expected.MODEL.MASK_ON, expected.DATASETS.TRAIN = True, ("été", "b")
    expected.SOLVER.BASE_LR, expected.SOLVER.STEPS = 0.0001, (10, 20)
    assert load_config(write(SAME[case])) == expected


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(write, case):
    content, cause = REFUSED[case]
    with pytest.raises(InputError, match=f"config.yaml.*{cause}"):
        load_config(write(content))


@pytest.mark.parametrize("content", ["", "# nothing\n", "---\n"])
def test_an_empty_file_changes_nothing(write, content):
    assert load_config(write(content)) == default_config()


def test_text_is_not_guessed_at(write):
    config = load_config(write("OUTPUT_DIR: 010\nDATASETS: {TRAIN: [no, 1e3, 2017-01-02]}"))
    assert (config.OUTPUT_DIR, config.DATASETS.TRAIN) == ("010", ("no", "1e3", "2017-01-02"))


@pytest.mark.parametrize(
    ("content", "key", "lines"),
    [
        ("SEED: 1\nDTYPE: auto\nSEED: 1", "SEED", "1 and 3"),
        (
            "MODEL:\n RESNETS:\n  NUM_GROUPS: 2\n RESNETS:\n  WIDTH_PER_GROUP: 8",
            "MODEL.RESNETS",
            "2 and 4",
        ),
        ("SOLVER:\n GAMMA: 0.5\nSOLVER.GAMMA: 0.2", "SOLVER.GAMMA", "2 and 3"),
    ],
)
def test_a_duplicate_key_gets_both_line_numbers(write, content, key, lines):
    with pytest.raises(InputError, match=f"config.yaml: {key} appears twice, on lines {lines}"):
        load_config(write(content))


def test_yaml_anchors_share_values_without_counting_as_duplicates(write):
    path = write("""
        MODEL:
          ROI_BOX_HEAD: &head {POOLER_RESOLUTION: 5, DILATION: 2}
          ROI_MASK_HEAD: {<<: *head, DILATION: 3}
    """)
    head = load_config(path).MODEL.ROI_MASK_HEAD
    assert (head.POOLER_RESOLUTION, head.DILATION) == (5, 3)


def test_bases_then_the_file_then_overrides(write):
    write("_BASE_: e2e_mask_rcnn_R_50_FPN_1x\nSEED: 1\nSOLVER: {MAX_ITER: 1, GAMMA: 1}", "a/a.yaml")
    path = write("SOLVER: {MAX_ITER: 2}\nSEED: 2\n_BASE_: ../a/a.yaml", "b/b.yaml")
    config = load_config(path, ["SEED", "3"])
    assert config.MODEL.MASK_ON
    assert (config.SOLVER.GAMMA, config.SOLVER.MAX_ITER, config.SEED) == (1, 2, 3)


def test_a_base_beside_the_file_comes_before_a_shipped_one(write):
    write("SEED: 7", "rpn_R_50_C4_1x.yaml")
    config = load_config(write("_BASE_: rpn_R_50_C4_1x.yaml"))
    assert (config.SEED, config.MODEL.RPN_ONLY) == (7, False)


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("_BASE_: config.yaml", "cycle: .*config.yaml -> .*base.yaml -> .*config.yaml"),
        ("_BASE_: gone.yaml", "base.yaml, line 1: _BASE_ .*gone.yaml is neither"),
        ("_BASE_: [[a.yaml], b.yaml]", "base.yaml, line 1: _BASE_ must be one path"),
        ("SEED: 1\nDTYPE: half", "base.yaml, line 2: DTYPE"),
    ],
)
def test_a_fault_in_a_base_names_that_base(write, base, message):
    write(base, "base.yaml")
    with pytest.raises(InputError, match=message):
        load_config(write("_BASE_: base.yaml"))


@pytest.mark.parametrize("pattern", ["{}", "{}.yaml", "configs/{}.yaml"])
def test_shipped_configs_load_by_name_from_anywhere(pattern, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config(pattern.format("retinanet/retinanet_R-50-FPN_1x")).MODEL.RETINANET_ON


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("e2e_mask_rcnn_R50_FPN_1x", "e2e_mask_rcnn_R_50_FPN_1x"),
        ("retinanet_R-50-FPN_1x.yaml", "retinanet/retinanet_R-50-FPN_1x"),
    ],
)
def test_a_mistyped_name_gets_the_nearest(typed, meant):
    with pytest.raises(InputError, match=f"Did you mean {re.escape(meant)}[ ?]"):
        load_config(typed)
