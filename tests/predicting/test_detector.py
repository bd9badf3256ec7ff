"""`Detector`, `fit` and `maskrcnn predict`."""

import io
import json
import os
import shutil
import struct
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from commands import python
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny import THIN, tiny_config, tiny_data

from maskrcnn_benchmark import Detector, fit
from maskrcnn_benchmark.data.media.encoding import writing_video
from maskrcnn_benchmark.data.media.finding import search_media
from maskrcnn_benchmark.data.media.frames import read_frames
from maskrcnn_benchmark.data.media.video import Video
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.modeling.detector import build_detection_model
from maskrcnn_benchmark.predicting.predictor import Predictor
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


@pytest.mark.slow
def test_the_import_and_the_help_leave_torch_alone():
    code = (
        "import sys, contextlib, maskrcnn_benchmark as m, maskrcnn_benchmark.cli as cli\n"
        "for words in (['--help'], ['predict', '--help']):\n"
        "    with contextlib.suppress(SystemExit): cli.main(words)\n"
        "assert 'Detector' in dir(m) and not hasattr(m, 'Other')\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    assert "--no-pictures" in python("-c", code)


@pytest.mark.slow
def test_fit_gives_the_results_and_logs_its_plan(fitted, run):
    assert fitted.results == json.loads((run / "summary.json").read_bytes())["results"]
    assert set(fitted.results["val"]) == {"bbox", "segm"} and fitted.class_names == NAMES
    assert "Recipe: e2e_mask_rcnn_R_18_FPN_1x" in (run / "log.txt").read_text("utf-8")


@pytest.mark.slow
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
        tested = json.loads((tmp_path / f"scores_1/inference/val/{task}.json").read_bytes())
        keys = "image_id", "category_id", "score", field
        first, second = (sorted(str([r[k] for k in keys]) for r in rs) for rs in (ours, tested))
        assert first == second


@pytest.mark.slow
def test_safetensors_are_enough(fitted, run, photo, tmp_path):
    write_safetensors(tmp_path / "w.safetensors", read_checkpoint(run / "model_final.pth"))
    found = Detector.load(tmp_path / "w.safetensors").predict(photo, 0)
    assert len(found) and found.to_coco() == fitted.predict(photo, 0).to_coco()
    for path, message in ((tmp_path, "no checkpoint in"), (tmp_path / "x.pth", "does not exist")):
        with pytest.raises(InputError, match=message):
            Detector.load(path)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 20, 20), np.uint8), "channels last"),
        (np.zeros((2, 20, 20, 3), np.uint8), "as a list"),
        (np.zeros((0, 20, 3), np.uint8), r"\[0, 20, 3\]"),
        (np.zeros((20, 20, 3)), "float64"),
        (torch.zeros(20, 20, 3), "channels first"),
        (torch.full((3, 20, 20), -2.0), "from -2 to -2"),
        (torch.full((3, 20, 20), torch.nan), "from 0 to 1"),
        (None, "not a NoneType"),
        ("absent.jpg", "absent.jpg does not exist"),
        (".", "is a folder"),
    ],
)
def test_what_is_no_image_is_refused(fitted, image, message):
    with pytest.raises(InputError, match=message):
        fitted.predict(image)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_overrides_follow_the_output(predict, photo, tmp_path):
    assert predict(photo, "--output", tmp_path, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG", 2)[0] == 0
    assert [record["file_name"] for record in records(tmp_path)] == [photo.name] * 2


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_video_is_drawn_frame_by_frame(predict, fitted, photo, tmp_path):
    clip, pixels = tmp_path / "видео: 1.mp4", np.asarray(Image.open(photo).resize((96, 64)))
    with writing_video(clip, 12) as add:
        for shift in range(3):
            add(np.roll(pixels, 9 * shift, 1))
    assert predict(clip, "--output", tmp_path / "out")[0] == 0
    drawn, found = Video(tmp_path / "out" / clip.name), fitted.predict(pictures_of(clip), 0)
    assert (drawn.length, drawn.rate) == (3, 12)
    with pytest.raises(InputError, match="is a video. Give it to `stream`"):
        fitted.predict(clip)
    assert records(tmp_path / "out") == [
        record | {"file_name": clip.name, "frame": frame, "time": round(frame / 12, 6)}
        for frame, prediction in enumerate(found)
        for record in prediction.to_coco(frame + 1)
    ]
    for frame, prediction in zip(pictures_of(drawn.path), found, strict=True):
        wanted = np.asarray(prediction.draw(), int)
        others = prediction.image, wanted[..., ::-1]
        assert all(abs(frame - wanted).mean() < abs(frame - o.astype(int)).mean() for o in others)


@pytest.mark.slow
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


def images(folder):
    return json.loads((folder / "images.json").read_bytes())


@pytest.mark.slow
def test_a_data_set_gives_its_ids_and_the_true_ap(predict, fitted, data, tmp_path):
    """The truth is what the model finds, so only right ids give AP 1."""
    folder = shutil.copytree(data / "val", tmp_path / "set")
    listed, objects = [], []
    for id, path in zip((0, 5, 70), sorted(folder.iterdir(), reverse=True), strict=True):
        found = fitted.predict(path, 0)
        height, width = found.image.shape[:2]
        listed.append({"id": id, "file_name": path.name, "width": width, "height": height})
        objects += [r | {"area": 9, "iscrowd": 0} for r in found.to_coco(id)]
    categories = [{"id": 10 * n + 3, "name": name} for n, name in enumerate(NAMES, 1)]
    keys = "image_id", "category_id", "bbox", "area", "iscrowd"
    objects = [{key: r[key] for key in keys} | {"id": n} for n, r in enumerate(objects, 1)]
    file = folder / "instances.json"
    file.write_text(
        json.dumps({"images": listed, "categories": categories, "annotations": objects})
    )
    shutil.copy(path, folder / "unlisted.jpg")
    for given in (file, folder):
        code, text = predict(given, "--output", tmp_path / "out", "--no-pictures")
        assert code == 0 and ("unlisted.jpg" in text) == (given == folder)
        assert images(tmp_path / "out") == {
            "categories": categories,
            "images": [image | {"source": str(file), "limit_reached": True} for image in listed],
            "complete": True,
        }
        truth = COCO(file)
        scorer = COCOeval(truth, truth.loadRes(records(tmp_path / "out")), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
        assert scorer.stats[0] == pytest.approx(1)


@pytest.mark.slow
def test_of_splits_with_the_same_ids_val_keeps_them(maskrcnn, run, data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "set")
    for file in folder.glob("annotations/*.json"):
        document = json.loads(file.read_bytes())
        ids = {image["id"]: n for n, image in enumerate(document["images"])}
        for image in document["images"]:
            image["id"] = ids[image["id"]]
        for annotation in document["annotations"]:
            annotation["image_id"] = ids[annotation["image_id"]]
        file.write_text(json.dumps(document))
    code, text = maskrcnn("predict", run, folder, "--output", tmp_path / "out", "--threshold", 1)
    assert code == 0 and "3 image(s), first in" in text and records(tmp_path / "out") == []
    found = {i["id"]: i["file_name"].split("/")[0] for i in images(tmp_path / "out")["images"]}
    assert found == dict(enumerate(["val"] * 3 + ["train"] * 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["predictions.json", "images.json", "1.jpg"])
def test_only_its_own_files_are_replaced(predict, photo, tmp_path, name):
    given, output = shutil.copy(photo, tmp_path / "1.jpg"), tmp_path / "out"
    output.mkdir()
    for _ in range(2):  # First the file is the user's, and then one that the user changed.
        (output / name).write_text("mine")
        code, text = predict(given, "--output", output)
        assert code == 2 and f"{name} would be overwritten" in text
        assert (output / name).read_text() == "mine"
        (output / name).unlink()
        for limit in (2, 1):
            words = "--output", output, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG", limit
            assert predict(given, *words)[0] == 0 and len(records(output)) == limit


def pictures_of(path):
    return [frame.pixels for frame in read_frames(path)]


def noise(path, count=6, shape=(64, 96, 3), **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", 10)
        stream.codec_context.height, stream.codec_context.width = shape[:2]
        for pixels in np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def test_a_phones_video_is_turned_upright(tmp_path):
    clip = noise(tmp_path / "a.mp4", 1)
    (stored,) = pictures_of(clip)
    # The track's matrix in ISO 14496-12. Phones write this one for a quarter turn clockwise.
    one, data = 2**16, clip.read_bytes()
    place = data.rindex(b"tkhd") + 44
    matrix = struct.pack(">9i", 0, one, 0, -one, 0, 0, 0, 0, 2**30)
    clip.write_bytes(data[:place] + matrix + data[place + len(matrix) :])
    (upright,) = pictures_of(clip)
    np.testing.assert_array_equal(upright, stored.transpose(1, 0, 2)[:, ::-1])


@pytest.mark.slow
def test_an_interruption_keeps_what_is_done(predict, monkeypatch, tmp_path):
    calls, detect = iter([None] * 3), Predictor.detect_rendered

    def thrice(*arguments, **named):
        if next(calls, True):
            raise KeyboardInterrupt
        return detect(*arguments, **named)

    monkeypatch.setattr(Predictor, "detect_rendered", thrice)
    code, text = predict(noise(tmp_path / "a.mp4"), "--output", tmp_path / "out")
    assert code == 130 and "a.mp4: frame 1 of about 6" in text and "the first 3 image" in text
    assert {r["frame"] for r in records(tmp_path / "out")} == {0, 1, 2}
    listed = images(tmp_path / "out")
    assert len(listed["images"]) == 3 and not listed["complete"]
    assert len(list(Video(tmp_path / "out/a.mp4"))) == 3

    calls = iter([None] * 3)  # Only the last three frames may be looked at.
    assert predict(tmp_path / "a.mp4", "--output", tmp_path / "out")[0] == 0
    monkeypatch.undo()
    assert predict(tmp_path / "a.mp4", "--output", tmp_path / "whole")[0] == 0
    for name in ("predictions.json", "images.json", "counts.csv", "to_label.csv"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    resumed, whole = (np.array(pictures_of(tmp_path / x / "a.mp4"), int) for x in ("out", "whole"))
    assert np.abs(resumed - whole).mean() < np.abs(resumed[::-1] - whole).mean() / 3


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0, 1], ids=["in the results", "in the video"])
def test_a_full_disk_keeps_what_is_done(maskrcnn, run, tmp_path, threshold):
    resource = pytest.importorskip("resource")
    words = "predict", run, noise(tmp_path / "a.mp4", 60), "--output", tmp_path / "out"
    words += "--threshold", threshold, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG", 30
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, limits[1]))
    try:
        code, text = maskrcnn(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    done = {image["id"] for image in images(tmp_path / "out")["images"]}
    assert code == 1 and 0 < len(done) < 60 and f"the first {len(done)} image" in text
    assert {r["image_id"] for r in records(tmp_path / "out")} == (set() if threshold else done)
    assert next(read_frames(tmp_path / "out/a.mp4")).pixels.shape == (64, 96, 3)


@pytest.mark.slow
def test_a_killed_run_can_be_repeated(predict, run, data, tmp_path):
    words = ["predict", str(run), str(data / "val"), "--output", str(tmp_path)]
    python(
        "-c",
        "import os, maskrcnn_benchmark.cli as cli\n"
        "from maskrcnn_benchmark.utils.outputs import OutputFolder as Folder\n"
        "publish = Folder.publish\n"
        "Folder.publish = lambda *given: (publish(*given), os._exit(0))\n"
        f"cli.main({words})",
    )
    assert len(list(tmp_path.glob("[!.]*"))) == 1 and list(tmp_path.glob(".*draft*"))
    assert predict(data / "val", "--output", tmp_path)[0] == 0
    assert len(list(tmp_path.glob("[!.]*"))) == 8 and not list(tmp_path.glob(".*draft*"))


@pytest.mark.parametrize("suffix", ["ts", "m2ts", "3gp", "mkv", "mov", "flv", "avi"])
def test_containers_are_found_and_read(tmp_path, suffix):
    clip = noise(tmp_path / f"a.{suffix}")
    (tmp_path / "code.ts").write_text("export {};")
    assert search_media(tmp_path, pytest.fail).media == [clip]
    assert (len(list(Video(clip))), Video(clip).rate) == (6, 10)


@pytest.mark.parametrize(("suffix", "options"), [("mkv", {}), ("mp4", {"movflags": "faststart"})])
def test_a_cut_file_is_damaged(tmp_path, suffix, options):
    clip = noise(tmp_path / f"a.{suffix}", 20, **options)
    os.truncate(clip, clip.stat().st_size // 2)
    with pytest.raises(InputError, match="breaks off after"):
        list(Video(clip))


def test_a_trimmed_video_and_one_with_longer_sound_are_whole(tmp_path):
    with av.open(noise(tmp_path / "a.mp4", 20)) as whole, av.open(tmp_path / "b.mp4", "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in (packet for packet in whole.demux() if packet.size):
            shift = int(1.5 / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            cut.mux(packet)
    assert len(list(Video(tmp_path / "b.mp4"))) == Video(tmp_path / "b.mp4").length == 5
    with av.open(tmp_path / "a.mp4") as whole, av.open(tmp_path / "c.mkv", "w") as joined:
        stream = joined.add_stream_from_template(whole.streams.video[0])
        sound = joined.add_stream("pcm_s16le", 8000, layout="mono")
        for packet in (packet for packet in whole.demux() if packet.size):
            packet.stream = stream
            joined.mux(packet)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 64_000), np.int16), layout="mono")
        silence.sample_rate, silence.pts = 8000, 0
        joined.mux(sound.encode(silence))
    assert len(list(Video(tmp_path / "c.mkv"))) == 20


@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0)])
def test_a_phone_video_is_turned_as_opencv_turns_it(tmp_path, matrix):
    clip = noise(tmp_path / "a.mp4", 1)
    content, plain = bytearray(clip.read_bytes()), pictures_of(clip)[0]
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)
    clip.write_bytes(content)
    (capture := cv2.VideoCapture(str(clip))).set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    (turned,), wanted = pictures_of(clip), capture.read()[1][..., ::-1]
    assert not np.array_equal(turned, plain)
    assert np.corrcoef(turned[..., 1].ravel(), wanted[..., 1].ravel())[0, 1] > 0.95


def test_written_video_is_what_browsers_play(tmp_path):
    with writing_video(tmp_path / "a.mp4", 30) as add:
        add(np.full((33, 47, 3), (200, 40, 90), np.uint8))
    with av.open(tmp_path / "a.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 48, 34)
    assert abs(pictures_of(tmp_path / "a.mp4")[0] - np.array([200, 40, 90])).max() <= 3


@pytest.mark.slow
def test_a_stored_cap_grows_with_the_size_that_is_set(run, photo):
    wide = Image.open(photo).resize((180, 100))
    detector = Detector.load(run, {"INPUT.MIN_SIZE_TEST": 200})
    assert detector._predictor.detect(np.asarray(wide), False).size == (360, 200)


@pytest.mark.slow
def test_export_does_not_replace_its_model(maskrcnn, run, tmp_path):
    model = tmp_path / "w.safetensors"
    write_safetensors(model, read_checkpoint(run / "model_final.pth"))
    before = model.read_bytes()
    code, text = maskrcnn("export", model, "--output", tmp_path / "." / model.name)
    assert code == 2 and "is the model that is read" in text and model.read_bytes() == before


@pytest.mark.slow
def test_tensors_give_what_their_images_give(fitted, photo):
    pixels = torch.from_numpy(np.array(Image.open(photo))).permute(2, 0, 1)
    wanted = fitted.predict(np.array(Image.open(photo)), 0).to_coco()
    assert wanted and fitted.predict(pixels, 0).to_coco() == wanted
    batch = (torch.stack([pixels, pixels.flip(2)]) / 255).requires_grad_()
    first, second = fitted.predict(batch, 0)
    assert first.to_coco() == wanted and np.array_equal(second.image, first.image[:, ::-1])


@pytest.mark.slow
def test_a_stream_reads_each_file_in_its_turn(fitted, photo, tmp_path):
    first, clip = shutil.copy(photo, tmp_path / "a.jpg"), noise(tmp_path / "b.mp4", 2)
    (tmp_path / "c.png").touch()
    stream = fitted.stream(tmp_path, 0)
    assert next(stream).to_coco() == fitted.predict(first, 0).to_coco()
    for number, frame in enumerate(pictures_of(clip)):
        found = next(stream)
        assert (found.file_name, found.frame) == (str(clip), number)
        assert np.array_equal(found.image, frame)
    with pytest.raises(InputError, match=r"c\.png"):
        next(stream)
    frames = iter([frame] * 3)
    assert np.array_equal(next(fitted.stream(frames)).image, frame) and len(list(frames)) == 2
    with pytest.raises(InputError, match="does not exist"):
        next(fitted.stream(tmp_path / "absent"))


@pytest.mark.slow
def test_evaluate_and_export_do_what_the_commands_do(maskrcnn, fitted, run, data, photo, tmp_path):
    """The truth is a part of what the model finds, so the scores are not all zero."""
    folder = shutil.copytree(data, tmp_path / "set")
    file = folder / "annotations/instances_val.json"
    document = json.loads(file.read_bytes())
    found = fitted.predict(folder / "val" / document["images"][0]["file_name"], 0)[1::2]
    objects = found.to_coco(document["images"][0]["id"])
    objects = [one | {"id": n, "iscrowd": 0} for n, one in enumerate(objects, 1)]
    for one in objects:
        del one["score"]
    file.write_text(json.dumps(document | {"annotations": objects}))
    before = sorted(run.rglob("*"))
    results = fitted.evaluate(folder)
    assert results["val"]["bbox"]["AP"] > 0 and sorted(run.rglob("*")) == before
    assert maskrcnn("test", run, "--data", folder, "--output", tmp_path / "scores")[0] == 0
    assert results == json.loads((tmp_path / "scores/summary.json").read_bytes())["results"]
    assert fitted.evaluate() == fitted.results
    with pytest.raises(InputError, match=r"Detector\.load"):
        fitted.evaluate(folder, {"INPUT.MIN_SIZE_TEST": 32})
    loaded = Detector.load(fitted.export(tmp_path / "new/w.safetensors"))
    assert loaded.predict(photo, 0).to_coco() == fitted.predict(photo, 0).to_coco()
    with pytest.raises(InputError, match="is the model that is read"):
        loaded.export(tmp_path / "new/w.safetensors")
