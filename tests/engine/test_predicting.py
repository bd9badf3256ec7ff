"""`Detector`, `fit` and `maskrcnn predict`."""

import io
import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from commands import python
from PIL import Image
from pycocotools import mask as coco_mask
from tiny import THIN, tiny_config, tiny_data

from maskrcnn_benchmark import Detector, fit
from maskrcnn_benchmark.data.media.video import Video, writing_video
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.weights.storage import read_checkpoint, write_safetensors

NAMES = ["Größe", "шар", "气球", '<b>"x"']


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("données")
    tiny_data(folder, 4, 3)
    for file in folder.glob("annotations/*.json"):
        document = json.loads(file.read_bytes())
        for category, name in zip(document["categories"], NAMES, strict=True):
            category.update(name=name, id=10 * category["id"] + 3)
        for annotation in document["annotations"]:
            annotation["category_id"] = 10 * annotation["category_id"] + 3
        file.write_text(json.dumps(document))
    return folder


@pytest.fixture(scope="module")
def fitted(data, tmp_path_factory):
    overrides = THIN | {"SOLVER.MAX_ITER": 2, "TEST.IMS_PER_BATCH": 1}
    output = tmp_path_factory.mktemp("run")
    return fit(data, output, config_file="e2e_mask_rcnn_R_18_FPN_1x", overrides=overrides)


@pytest.fixture
def run(fitted):
    return Path(fitted.cfg.OUTPUT_DIR)


@pytest.fixture
def photo(data):
    return min((data / "val").iterdir())


@pytest.fixture
def predict(maskrcnn, run):
    return lambda *words: maskrcnn("predict", run, *words, "--threshold", 0)


def records(folder):
    return json.loads((folder / "predictions.json").read_bytes())


def test_the_import_and_the_help_leave_torch_alone():
    code = (
        "import sys, contextlib, maskrcnn_benchmark as m, maskrcnn_benchmark.cli as cli\n"
        "for words in (['--help'], ['predict', '--help']):\n"
        "    with contextlib.suppress(SystemExit): cli.main(words)\n"
        "assert 'Detector' in dir(m) and not hasattr(m, 'Other')\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    assert "--no-pictures" in python("-c", code)


def test_fit_gives_the_results_and_logs_its_plan(fitted, run):
    assert fitted.results == json.loads((run / "summary.json").read_bytes())["results"]
    assert set(fitted.results["val"]) == {"bbox", "segm"} and fitted.class_names == NAMES
    assert "Recipe: e2e_mask_rcnn_R_18_FPN_1x" in (run / "log.txt").read_text("utf-8")


def test_predictions_are_those_of_the_test_command(maskrcnn, run, data, tmp_path):
    alone = shutil.copy(run / "model_final.pth", tmp_path)
    assert maskrcnn("test", "--ckpt", alone)[0] == 0
    options = "--output", tmp_path / "out", "--threshold", 0, "--no-pictures"
    assert maskrcnn("predict", alone, data / "val", *options)[0] == 0
    assert not list((tmp_path / "out").glob("*.*g"))
    truth = json.loads((data / "annotations/instances_val.json").read_bytes())
    ids = {image["file_name"]: image["id"] for image in truth["images"]}
    names = {category["id"]: category["name"] for category in truth["categories"]}
    ours = [r | {"image_id": ids[r["file_name"]]} for r in records(tmp_path / "out")]
    assert ours and all(names[r["category_id"]] == r["category_name"] for r in ours)
    for task, field in (("bbox", "bbox"), ("segm", "segmentation")):
        tested = json.loads((tmp_path / f"inference/val/{task}.json").read_bytes())
        keys = "image_id", "category_id", "score", field
        first, second = (sorted(str([r[k] for k in keys]) for r in rs) for rs in (ours, tested))
        assert first == second


def test_safetensors_are_enough(fitted, run, photo, tmp_path):
    write_safetensors(tmp_path / "w.safetensors", read_checkpoint(run / "model_final.pth"))
    found = Detector.load(tmp_path / "w.safetensors").predict(photo, 0)
    assert len(found) and found.to_coco() == fitted.predict(photo, 0).to_coco()
    for path, message in ((tmp_path, "no checkpoint in"), (tmp_path / "x.pth", "does not exist")):
        with pytest.raises(InputError, match=message):
            Detector.load(path)


def test_every_form_of_an_image_gives_the_same(fitted, photo, tmp_path):
    grey = np.asarray(Image.open(photo).convert("L"))[:, :-20]
    exif, turned = Image.Exif(), tmp_path / "turned.png"
    exif[274] = 6
    Image.fromarray(np.rot90(grey)).save(turned, exif=exif)
    rgb = np.dstack([grey] * 3)
    forms = [rgb, rgb[..., ::-1], grey, grey[..., None], np.dstack([rgb, grey // 2])]
    forms += [rgb.astype(np.uint16) * 257, Image.fromarray(grey), turned, Image.open(turned)]
    first, *others = fitted.predict(forms, 0)
    assert len(first) and len(others) == len(forms) - 1
    for other in others:
        assert np.array_equal(other.image, rgb) and np.array_equal(other.boxes, first.boxes)
    assert fitted.predict([]) == []


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 20, 20), np.uint8), "channels last"),
        (np.zeros((2, 20, 20, 3), np.uint8), "as a list"),
        (np.zeros((0, 20, 3), np.uint8), r"\[0, 20, 3\]"),
        (np.zeros((20, 20, 3)), "float64"),
        (torch.zeros(3, 20, 20), "not a Tensor"),
        (None, "not a NoneType"),
        ("absent.jpg", "absent.jpg does not exist"),
        (".", "is a folder"),
    ],
)
def test_what_is_no_image_is_refused(fitted, image, message):
    with pytest.raises(InputError, match=message):
        fitted.predict(image)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
@pytest.mark.parametrize("size", [(90, 60), (28, 28)])
def test_a_prediction_agrees_with_itself(fitted, photo, tmp_path, size):
    image = Image.open(photo).resize(size)
    found = fitted.predict(image, 0)
    assert found.masks.shape == (len(found), *size[::-1]) and found.masks.any()
    assert found.keypoints is None and found.features is None
    for record, mask, box in zip(found.to_coco(), found.masks, found.boxes, strict=True):
        assert np.array_equal(coco_mask.decode(record["segmentation"]), mask)
        assert record["bbox"][:2] == box[:2].tolist()
    best = fitted.predict(image, float(found.scores[2]))
    assert np.array_equal(best.boxes, found.boxes[:3])
    found.save(tmp_path / "new/drawn.png")
    for file in (tmp_path / "new/drawn.png", io.BytesIO(found._repr_png_())):
        assert np.array_equal(Image.open(file), found.draw())
    assert not np.array_equal(found.draw(), found.image)
    nothing = fitted.predict(image, 1, features=True)
    assert nothing.masks.shape == (0, *size[::-1]) and nothing.features.shape == (0, 32)
    assert nothing.to_coco() == [] and np.array_equal(nothing.draw(), nothing.image)


@pytest.mark.parametrize(
    ("name", "settings", "width"),
    [
        ("e2e_keypoint_rcnn_R_50_FPN_1x", {}, 32),
        ("e2e_faster_rcnn_R_50_C4_1x", {"MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 64}, 128),
        ("retinanet/retinanet_R-50-FPN_1x", {"MODEL.RETINANET.INFERENCE_TH": 0.0}, 16),
        ("e2e_mask_rcnn_R_18_FPN_1x", {"TEST.BBOX_AUG.ENABLED": True}, 32),
        ("e2e_faster_rcnn_R_50_FPN_1x", {"MODEL.RPN_ONLY": True}, 16),
    ],
)
def test_bare_weights_of_each_family_take_a_config(photo, tmp_path, name, settings, width):
    torch.manual_seed(0)
    settings = THIN | {"MODEL.RPN.POST_NMS_TOP_N_TEST": 10} | settings
    torch.save(build_detection_model(tiny_config(name, settings)).state_dict(), tmp_path / "w.pth")
    with pytest.raises(InputError, match="does not hold its config"):
        Detector.load(tmp_path / "w.pth")
    detector = Detector.load(tmp_path / "w.pth", settings, device="cpu", config_file=name)
    found = detector.predict(photo, 0, features=True)
    assert len(found) and found.features.shape == (len(found), width)
    assert np.ptp(found.features, axis=0).any()
    assert detector.predict(photo, 0).to_coco() == found.to_coco()
    assert len(found.to_coco()[0].get("keypoints", [])) == 51 * ("keypoint" in name)
    assert not np.array_equal(found.draw(), found.image)


def test_folders_keep_their_names_apart_and_bad_files_stop_nothing(predict, photo, tmp_path):
    good = [
        "a/1.jpg",
        "a/1.tif",
        "a/1.tif.jpg",
        "b/1.jpg",
        "b/子/é 1.PNG",
        os.fsdecode(b"b/\xe9.jpg"),
    ]
    for name in [*good, "a/._1.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(photo).save(tmp_path / name)
    (tmp_path / "a/0.jpg").write_bytes((tmp_path / "a/1.jpg").read_bytes()[:900])
    (tmp_path / "a/0.mp4").write_text("no video")
    (tmp_path / "a/notes.txt").touch()
    (tmp_path / "b/loop").symlink_to(tmp_path / "b")
    output = tmp_path / "a/out"
    for _ in range(2):  # The second run must not read the first one's pictures.
        code, text = predict(*(tmp_path / n for n in ("a", "b", "c", good[0])), "--output", output)
        assert code == 2 and "0.jpg" in text and "0.mp4" in text and "3 input(s)" in text
        pairs = {(r["image_id"], r["file_name"]) for r in records(output)}
        assert sorted(name for _, name in pairs) == sorted(good) and len(dict(pairs)) == len(good)
        assert len([file for file in output.glob("[ab]/**/*") if file.is_file()]) == len(good)


def test_overrides_follow_the_output(predict, photo, tmp_path):
    assert predict(photo, "--output", tmp_path, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG", 2)[0] == 0
    assert [record["file_name"] for record in records(tmp_path)] == [photo.name] * 2


def test_nothing_is_lost(predict, photo, tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    copies = [Path(shutil.copy(photo, tmp_path / name)) for name in ("in", "in/sub")]
    (tmp_path / "link").symlink_to(tmp_path / "in")
    for output in ("in", "in/sub", "link"):
        code, text = predict(tmp_path / "in", "--output", tmp_path / output)
        assert code == 2 and "would be overwritten" in text
    assert all(copy.read_bytes() == photo.read_bytes() for copy in copies)
    (tmp_path / "predictions.json").write_text("[1]")
    (tmp_path / "in/bad.png").touch()
    assert predict(tmp_path / "in/bad.png", "--output", tmp_path)[0] == 2
    assert records(tmp_path) == [1]


def test_a_video_is_drawn_frame_by_frame(predict, fitted, photo, tmp_path):
    clip, pixels = tmp_path / "видео: 1.mp4", np.asarray(Image.open(photo).resize((96, 64)))
    with writing_video(clip, 12) as add:
        for shift in range(3):
            add(np.roll(pixels, 9 * shift, 1))
    assert predict(clip, "--output", tmp_path / "out")[0] == 0
    drawn, found = Video(tmp_path / "out" / clip.name), fitted.predict(Video(clip), 0)
    assert (drawn.length, drawn.rate) == (3, 12)
    assert records(tmp_path / "out") == [
        record | {"file_name": clip.name, "frame": frame}
        for frame, prediction in enumerate(found)
        for record in prediction.to_coco(frame + 1)
    ]
    for frame, prediction in zip(drawn, found, strict=True):
        wanted = np.asarray(prediction.draw(), int)
        others = prediction.image, wanted[..., ::-1]
        assert all(abs(frame - wanted).mean() < abs(frame - o.astype(int)).mean() for o in others)


def test_a_video_that_breaks_off_is_named_and_its_frames_are_kept(predict, tmp_path):
    clip = tmp_path / "cut.avi"
    writer = cv2.VideoWriter(str(clip), cv2.VideoWriter.fourcc(*"MJPG"), 10, (96, 64))
    for frame in np.random.default_rng(0).integers(0, 256, (8, 64, 96, 3), np.uint8):
        writer.write(frame)
    writer.release()
    os.truncate(clip, clip.stat().st_size // 2)
    code, text = predict(clip, "--output", tmp_path / "out")
    assert code == 2 and "cut.avi breaks off" in text
    frames = {record["frame"] for record in records(tmp_path / "out")}
    assert 0 < len(frames) == Video(tmp_path / "out/cut.avi.mp4").length < 8
