"""Every writing command is stopped at each step of publishing, by SIGTERM, a kill or a full disk.

A step is a call that changes the file system. The command runs in a forked process, in which an
audit hook counts those calls.
"""

import errno
import itertools
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from layout_writers import draw, write
from tiny import tiny_config

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.cli import main
from maskrcnn_benchmark.data import make_data_loader
from maskrcnn_benchmark.data.formats.survey import survey
from maskrcnn_benchmark.engine.predict_job import PredictJob
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.utils.outputs import UNFINISHED, publishing_file, publishing_folder

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

COMMANDS = {
    "convert": "convert data --format yolo --output out/new",
    "export": "export model.safetensors --output out/new.safetensors",
    "hub folder": "export hub --output out/new/",
    "predict": "predict model.safetensors data/images --threshold 0 --output out/new",
    "pre-labels": "predict model.safetensors data/images --format yolo --threshold 0 "
    "--no-pictures --output out/new",
    "test": "test --results found.json --data data --label-images 0 --output out/new "
    "TEST.SCORER pycocotools",  # hotcoco's threads do not survive a fork.
}
REPEATED = ("convert", "export", "pre-labels", "test")
"""These are also stopped while they replace their own earlier output. The others do that alike."""
DRAFT_STEPS = 2
"""How many of the steps that only change drafts are tried. All others are."""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    from small_hub import save_small

    folder = tmp_path_factory.mktemp("inputs")
    draw(folder / "data/images", ["a.png", "b.png"])
    for name in "ab":
        write(folder / f"data/labels/{name}.txt", "0 .5 .5 .4 .4")
    found = {"file_name": "a.png", "category_name": "0", "bbox": [9, 9, 20, 20], "score": 0.9}
    write(folder / "found.json", json.dumps([found]))
    torch.manual_seed(0)
    cfg = tiny_config(settings={"MODEL.MASK_ON": False, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 2})
    Detector(cfg, build_detection_model(cfg)).export(folder / "model.safetensors")
    save_small("detr", folder / "hub")
    write(folder / "out/notes.txt", "mine")
    return folder


@pytest.fixture
def work(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))
    return tmp_path / "work"


def files(folder, pattern="[!.]*"):
    """The contents of the files that a user sees."""
    paths = (path.relative_to(folder) for path in Path(folder).rglob(pattern) if path.is_file())
    seen = (path for path in paths if not any(part[0] == "." for part in path.parts[:-1]))
    return {str(path): content_of(Path(folder, path)) for path in seen}


def content_of(path):
    """safetensors writes the entries of its header in any order."""
    content = path.read_bytes()
    if path.suffix != ".safetensors" or len(content) < 8:
        return content
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def changed_path(event, arguments):
    """The path that an audited call changes, if it changes one."""
    if event == "open" and isinstance(arguments[0], str | Path):
        return arguments[0] if arguments[2] & (os.O_WRONLY | os.O_RDWR) else None
    if event in ("os.mkdir", "os.remove", "os.rmdir"):
        return arguments[0] if os.path.lexists(arguments[0]) != (event == "os.mkdir") else None
    return arguments[1] if event == "os.rename" else None


def run_forked(words, stop_at=None, fault=None):
    """Run a command, with a fault at one step. Gives its exit code and the path of each step."""
    out, log = os.path.abspath("out"), Path("../steps")
    log.write_text("")
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), log.read_text().splitlines()
    record = os.open(log, os.O_WRONLY | os.O_APPEND)
    numbers = itertools.count()  # Several threads take steps, and each needs its own number.

    def hook(event, arguments):
        path = changed_path(event, arguments)
        if path is None or not os.path.abspath(path).startswith(out):
            return
        step = next(numbers)
        os.write(record, os.fsencode(path) + b"\n")
        if fault == "full" and step >= stop_at:
            if event in ("open", "os.mkdir") and not os.path.lexists(path):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        elif fault and step == stop_at:
            signal.raise_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)

    code = 0
    try:
        signal.alarm(30)
        torch.set_num_threads(1)
        sys.addaudithook(hook)
        main(words)
    except SystemExit as exit:
        code = exit.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 99
    finally:
        os._exit(code)


def assert_whole_or_absent(command, whole):
    left = {name: content for name, content in files("out").items() if name != "notes.txt"}
    if Path("out/new", UNFINISHED).exists():
        with pytest.raises(InputError, match="is incomplete"):
            survey("out/new")
        return
    if command in ("predict", "pre-labels"):
        # Pictures appear one by one, and the results list the images that are done.
        results = {name for name in whole if name.endswith((".json", ".csv"))}
        if results & left.keys():
            listed = json.loads(left["new/images.json"])["images"]
            records = json.loads(left["new/predictions.json"])
            assert {record["image_id"] for record in records} == {image["id"] for image in listed}
        left, whole = ({k: v for k, v in x.items() if k not in results} for x in (left, whole))
        if command == "predict":
            whole = {name: whole[name] for name in left}
    assert left in ({}, whole)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["sigterm", "kill", "full"])
@pytest.mark.parametrize(
    ("command", "is_repeated"), [*((x, False) for x in COMMANDS), *((x, True) for x in REPEATED)]
)
def test_a_stop_at_any_step_loses_nothing(maskrcnn, work, command, is_repeated, fault):
    words, mine = COMMANDS[command].split(), files(work)
    code, said = maskrcnn(*words)
    assert code == 0, said
    whole = {name: content for name, content in files("out").items() if name != "notes.txt"}
    hidden = files("out", ".*").keys()
    start = shutil.copytree("out", work.parent / "start")
    if not is_repeated:
        shutil.rmtree(start)
        write(start / "notes.txt", "mine")

    def reset():
        shutil.rmtree("out")
        shutil.copytree(start, "out")

    reset()
    code, steps = run_forked(words)
    in_drafts = [n for n, path in enumerate(steps) if "/.maskrcnn-draft/" in path]
    skipped = set(in_drafts) - set(random.Random(0).sample(in_drafts, DRAFT_STEPS))
    assert code == 0 and len(steps) - len(skipped) > 5
    for step in set(range(len(steps))) - skipped:
        reset()
        code, _ = run_forked(words, step, fault)
        assert code in {"sigterm": (143, -15), "kill": (-9,), "full": (0, 1)}[fault], steps[step]
        assert mine.items() <= files(work).items(), steps[step]
        assert_whole_or_absent(command, whole)
        if code > 0:
            assert not list(Path("out").rglob(".maskrcnn-draft*")), steps[step]
        code, said = maskrcnn(*words)
        assert code == 0, (steps[step], said)
        assert files("out") == whole | {"notes.txt": b"mine"}, steps[step]
        assert files("out", ".*").keys() == hidden, steps[step]
        assert not list(Path("out").rglob(".maskrcnn-draft*")), steps[step]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_of_the_users_is_never_replaced(maskrcnn, work, command):
    words = COMMANDS[command].split()
    assert maskrcnn(*words)[0] == 0
    for name in files("out").keys() - {"notes.txt"}:
        original = Path("out", name).read_bytes()
        Path("out", name).write_text("mine")
        before = files("out")
        code, said = maskrcnn(*words)
        assert code == 2 and "--output" in said and files("out") == before, name
        Path("out", name).write_bytes(original)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_an_output_is_locked(maskrcnn, work, command):
    words = COMMANDS[command].split()
    path = Path(words[words.index("--output") + 1])
    if command in ("predict", "pre-labels"):
        path.mkdir()
    with publishing_file(path, bool) if path.suffix else publishing_folder(path) as draft:
        code, said = maskrcnn(*words)
        write(draft if path.suffix else draft / "a", "first")
    assert code == 2 and "Another command is writing" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "export hub --output hub/model.safetensors",
        "export hub --output hub/",
        "export model.safetensors --output ./model.safetensors",
        "predict model.safetensors data/images --output data/images",
        "convert data --format coco --output data/coco",
    ],
)
def test_an_input_is_never_replaced(maskrcnn, work, words):
    before = files(work, "*")
    code, said = maskrcnn(*words.split())
    assert code == 2 and files(work, "*") == before, said


@pytest.mark.slow
def test_a_test_does_not_replace_the_results_that_it_scores(maskrcnn, work):
    assert maskrcnn(*COMMANDS["test"].split())[0] == 0
    (results,) = Path("out").rglob("bbox.json")
    code, said = maskrcnn(*COMMANDS["test"].replace("found.json", str(results)).split())
    assert code == 2 and "The input" in said


@pytest.mark.slow
def test_a_conversion_of_other_data_is_not_replaced(maskrcnn, work):
    assert maskrcnn(*COMMANDS["convert"].split())[0] == 0
    os.rename("data", "other")
    code, said = maskrcnn(*COMMANDS["convert"].replace("data", "other").split())
    assert code == 2 and "is not empty" in said


@pytest.mark.slow
@pytest.mark.parametrize("first", ["convert", "hub folder", "pre-labels", "test"])
def test_no_command_removes_what_another_wrote(maskrcnn, work, first):
    assert maskrcnn(*COMMANDS[first].split())[0] == 0
    written = files("out")
    for second in sorted(COMMANDS.keys() - {first, "export"}):
        maskrcnn(*COMMANDS[second].split())
        assert files("out").items() >= written.items(), second


@pytest.mark.slow
@pytest.mark.parametrize("command", ["convert", "pre-labels", "test"])
def test_a_place_that_cannot_be_written_is_bad_input(maskrcnn, work, command):
    os.symlink("circle", "circle")
    os.makedirs("locked/.maskrcnn-lock")  # Not even root can open that for writing.
    for place, cause in (("circle", "is a link to circle"), ("locked", "Cannot write")):
        code, said = maskrcnn(*COMMANDS[command].replace("out/new", place).split())
        assert code == 2 and cause in said


@pytest.mark.slow
def test_going_on_keeps_no_picture_of_other_results(maskrcnn, work, monkeypatch):
    words = COMMANDS["predict"].split()
    stricter = COMMANDS["predict"].replace("--threshold 0", "--threshold 1").split()
    assert maskrcnn(*stricter)[0] == 0
    expected = files("out")
    assert maskrcnn(*words)[0] == 0
    with monkeypatch.context() as patch:  # As if it were killed at its very end.
        patch.setattr(PredictJob, "finish", lambda _: None)
        assert maskrcnn(*stricter, "--no-pictures")[0] == 0
    assert maskrcnn(*stricter)[0] == 0
    assert files("out") == expected


def test_a_loader_leaves_an_annotation_file_named_labels_json(shapes, tmp_path):
    annotations = Path(shapes["DATASETS.TRAIN"][0]).read_bytes()
    cfg = tiny_config(settings=shapes | {"OUTPUT_DIR": str(tmp_path)})
    for content in (b'{"1": "old"}', annotations):
        (tmp_path / "labels.json").write_bytes(content)
        make_data_loader(cfg)
        assert ((tmp_path / "labels.json").read_bytes() == content) == (content == annotations)
