"""Tracks, skipped frames and wanted classes, for a model whose detections follow a script."""

import csv
import io
import itertools
import json
import signal
import sys
from fractions import Fraction

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from maskrcnn_benchmark import Detector
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.data.media import video
from maskrcnn_benchmark.data.media.encoding import writing_video
from maskrcnn_benchmark.data.media.frames import read_frames
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.evaluation.detections import to_detections
from maskrcnn_benchmark.modeling.detector import name_classes
from maskrcnn_benchmark.predicting import candidate_file
from maskrcnn_benchmark.predicting.tracking import Candidates, Tracker
from maskrcnn_benchmark.reporting.drawing import class_colour
from maskrcnn_benchmark.structures.bounding_box import ContinuousBoxList
from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes, corners_of

trackers = pytest.importorskip("trackers")
supervision = pytest.importorskip("supervision")

CAR, PHONE, BUS = 1, 2, 3
CLASSES = Classes(("car", "cell phone", "bus"), (3, 77, 6))
SIZE = (192, 128)
FRAMES = 12
GREY_STEP = 20


def boxlist(objects, size=SIZE):
    """The detections of a list of (box, label, score), best first."""
    objects = sorted(objects, key=lambda one: -one[2])
    found = ContinuousBoxList([list(box) for box, _, _ in objects], size)
    found.add_field("labels", torch.tensor([label for _, label, _ in objects], dtype=torch.int64))
    found.add_field("scores", torch.tensor([score for _, _, score in objects]))
    return found


def script(frame):
    """A car that is taken for other things, a bus that is hidden for a while, and some noise."""
    car = np.array([10, 20, 50, 50]) + 6 * frame * np.array([1, 0, 1, 0])
    bus = np.array([140, 80, 190, 120]) - 5 * frame * np.array([1, 0, 1, 0])
    objects = [([2, 100, 12, 110], PHONE, 0.3)]
    if frame < 3:
        objects += [(car, PHONE, 0.75), (car + 0.5, CAR, 0.6)]
    else:
        objects += [(car, CAR, 0.2 if frame == 6 else 0.9)]
    if 2 <= frame < 5 or frame >= 9:
        objects += [(bus, BUS, 0.8)]
    if frame in (4, 5):
        objects += [([170, 2, 190, 12], PHONE, 0.6)]
    return objects


class Scripted(torch.nn.Module):
    """A frame's brightness tells its number."""

    kind = "box"
    calls = 0
    stop_after = None

    def forward(self, images):
        if self.calls == self.stop_after:
            self.stop_after = None
            signal.raise_signal(signal.SIGTERM)
        self.calls += len(images.pixels)
        return [self.find(round(float(one.float().mean()) / GREY_STEP)) for one in images.pixels]

    def find(self, frame):
        found = boxlist(script(frame))
        if self.kind == "all":
            found.add_field("mask", torch.ones(len(found), 1, 14, 14))
            points = found.bbox.reshape(-1, 2, 2)
            found.add_field("keypoints", predicted_keypoints(points, points[..., 0], SIZE))
            corners = found.bbox[:, [0, 1, 2, 1, 2, 3, 0, 3]].view(-1, 4, 2)
            found.add_field("obb", RotatedBoxes(corners, SIZE))
        return found


def frames():
    return [np.full((*SIZE[::-1], 3), GREY_STEP * n, np.uint8) for n in range(FRAMES)]


def write_clip(path):
    with writing_video(path, Fraction(10)) as add:
        for frame in frames():
            add(frame)
    return path


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "a.mp4")


@pytest.fixture
def detector(monkeypatch):
    name_classes(model := Scripted(), CLASSES)
    made = Detector(load_config(None, ["MODEL.DEVICE", "cpu", "INPUT.MIN_SIZE_TEST", 128]), model)
    monkeypatch.setattr(Detector, "load", lambda *_, **__: made)
    return made


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(maskrcnn, detector, out):
    return lambda *words: maskrcnn("predict", "stub://", *words, "--output", out)


def records(folder):
    return json.loads((folder / "predictions.json").read_bytes())


def table(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))


def by_track(found):
    """The frames and the class names of each track id. Records without one are under None."""
    tracks = {}
    for record in found:
        numbers, names = tracks.setdefault(record.get("track_id"), ([], set()))
        numbers.append(record["frame"])
        names.add(record["category_name"])
    return tracks


@pytest.mark.slow
def test_each_object_has_one_id_and_one_class(predict, clip, out):
    code, text = predict(clip, "--track")
    assert code == 0 and "2 track(s) (1 car, 1 bus)" in text, text
    assert by_track(records(out)) == {
        1: (list(range(FRAMES)), {"car"}),
        2: ([2, 3, 4, 9, 10, 11], {"bus"}),
        None: ([4, 5], {"cell phone"}),
    }
    assert {r["category_id"] for r in records(out) if r.get("track_id") == 1} == {3}
    assert all(record["time"] == record["frame"] / 10 for record in records(out))
    assert table(out / "tracks.csv")[1] == {
        "file_name": "a.mp4",
        "track_id": 2,
        "class": "bus",
        "score": 0.8,
        "detections": 6,
        "first_frame": 2,
        "first_time": 0.2,
        "first_x": 155,
        "first_y": 100,
        "last_frame": 11,
        "last_time": 1.1,
        "last_x": 110,
        "last_y": 100,
    }
    objects = [(row["time"], row["track_id"]) for row in table(out / "objects.csv")]
    assert objects == [(r["time"], r.get("track_id", "")) for r in records(out)]
    counts = [(row["time"], row["car"]) for row in table(out / "counts.csv")]
    assert counts == [(n / 10, 1) for n in range(FRAMES)]

    assert predict(clip)[0] == 0
    assert not (out / "tracks.csv").exists() and list(by_track(records(out))) == [None]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["box", "all"])
def test_stream_gives_the_commands_records(predict, detector, clip, out, kind):
    detector.model.kind = kind
    assert predict(clip, "--track", "--every", 2, "--classes", "car, bus", "--no-pictures")[0] == 0
    streamed = list(detector.stream(clip, track=True, every=2, classes=["car", "bus"]))
    own = [r | {"file_name": "a.mp4"} for n, f in enumerate(streamed, 1) for r in f.to_coco(n)]
    assert own == records(out) and set(by_track(own)) == {1, 2}
    assert streamed[2].to_supervision().tracker_id.tolist() == [1, 2]

    plain = list(detector.stream(clip))[4].to_coco()[0]
    assert streamed[2].to_coco()[0] == plain | {"track_id": 1}
    assert ({"segmentation", "keypoints", "obb"} <= set(plain)) == (kind == "all")


@pytest.mark.slow
def test_classes_filter_tracks_by_their_vote(predict, clip, out):
    code, text = predict(clip, "--track", "--classes", "car", "--no-pictures")
    assert code == 0 and "1 track(s) (1 car)" in text and "other classes: 1 bus" in text
    assert by_track(records(out)) == {1: (list(range(FRAMES)), {"car"})}
    code, text = predict(clip, "--track", "--classes", "cell phone", "--no-pictures")
    assert code == 0 and "0 track(s)" in text and table(out / "tracks.csv") == []
    assert predict(clip, "--classes", "cell phone", "--no-pictures")[0] == 0
    assert by_track(records(out)) == {None: ([0, 1, 2, 4, 5], {"cell phone"})}


@pytest.mark.slow
def test_skipped_frames_are_not_converted(predict, clip, out, monkeypatch):
    converted = []
    page_of = video._page_of
    monkeypatch.setattr(video, "_page_of", lambda *a: converted.append(a[2]) or page_of(*a))
    assert predict(clip, "--every", 5)[0] == 0
    assert len([name for name in converted if str(clip) in name]) == 3
    images = json.loads((out / "images.json").read_bytes())["images"]
    assert [(image["frame"], image["time"]) for image in images] == [(0, 0), (5, 0.5), (10, 1)]
    assert [frame.seconds for frame in read_frames(out / "a.mp4")] == [0, 0.5, 1]


@pytest.mark.slow
def test_each_video_and_stack_has_tracks_of_its_own(predict, clip, out, tmp_path):
    tifffile.imwrite(tmp_path / "b.tif", np.stack(frames()), photometric="rgb")
    write_clip(tmp_path / "a.mp4")
    assert predict(tmp_path / "a.mp4", tmp_path / "b.tif", "--track")[0] == 0
    rows = [(r["file_name"], r["track_id"], r["last_time"]) for r in table(out / "tracks.csv")]
    assert rows == [("a.mp4", 1, 1.1), ("a.mp4", 2, 1.1), ("b.tif", 3, ""), ("b.tif", 4, "")]
    pages = tifffile.imread(out / "b.tif")
    for number in (0, 11):  # The car keeps its colour, also where it was called a phone.
        assert tuple(pages[number, 50, 30 + 6 * number]) == class_colour(3)


@pytest.mark.slow
@pytest.mark.parametrize("stop_after", [4, FRAMES + 7])
def test_a_stopped_command_goes_on_to_the_same_tracks(predict, detector, out, tmp_path, stop_after):
    def results():
        return {path.name: path.read_bytes() for path in out.glob("[!.]*")}

    model = detector.model
    model.kind = "all"
    words = write_clip(tmp_path / "a.mp4"), write_clip(tmp_path / "b.mp4"), "--track"
    assert predict(*words)[0] == 0
    whole = results()
    out.rename(tmp_path / "whole")

    model.calls = 0
    model.stop_after = stop_after
    code, text = predict(*words)
    assert code == 128 + signal.SIGTERM and "The same command goes on" in text
    for kept in out.glob(".maskrcnn-candidates/*"):  # A kill may leave half an entry.
        kept.write_bytes(kept.read_bytes() + kept.read_bytes()[:100])
    model.calls = 0
    assert predict(*words)[0] == 0
    assert results() == whole and model.calls < 2 * FRAMES - stop_after / 2
    assert not (out / ".maskrcnn-candidates").exists()


@pytest.mark.slow
def test_a_video_that_breaks_off_keeps_its_tracks(predict, detector, clip, out, monkeypatch):
    whole = video.Video.__iter__

    def broken(self):
        yield from itertools.islice(whole(self), 5)
        raise InputError("It breaks off.")

    monkeypatch.setattr(video.Video, "__iter__", broken)
    code, text = predict(clip, "--track", "--no-pictures")
    assert code == 2 and text.count("It breaks off.") == 1
    assert [row["last_frame"] for row in table(out / "tracks.csv")] == [4, 4]
    stream = detector.stream(clip, track=True)
    assert [next(stream).frame for _ in range(5)] == list(range(5))
    with pytest.raises(InputError, match="breaks off"):
        next(stream)


def test_fine_masks_wait_in_little_room_and_keep_their_pixels():
    found = boxlist(script(4))
    coarse = torch.randn(len(found), 1, 4, 4, generator=torch.Generator().manual_seed(0))
    masks = torch.nn.functional.interpolate(coarse, (168, 168), mode="bicubic").sigmoid()
    found.add_field("mask", masks)
    found.add_field("refined", torch.ones(len(found), dtype=torch.bool))
    file = io.BytesIO()
    candidate_file.append(file, Candidates(found, SIZE, np.ones(len(found), bool), None), 0.0)
    assert file.tell() < masks.nbytes / 10
    ((stored, _),) = candidate_file.read(file)
    for size in SIZE, (1920, 1280):
        expected = to_detections(found, size, masks=True).masks
        assert to_detections(stored.found, size, masks=True).masks == expected


def test_live_frames_get_what_is_known_by_then(detector):
    found = list(detector.stream(iter(frames()), track=True, rate=10))
    cars = [one[one.boxes[:, 1] == 20] for one in found]
    known = [(*car.track_ids, *car.class_names) for car in cars]
    assert known[1:4] == [(-1, "cell phone"), (1, "cell phone"), (1, "car")]
    assert len(list(detector.stream(frames(), every=5))) == 3


def test_each_class_starts_tracks_at_its_own_threshold(detector):
    threshold = {"car": 0.5, "cell phone": 0.25, "bus": 0.85}
    *_, last = detector.stream(frames(), threshold, track=True, rate=10)
    assert last.class_names == ["car", "cell phone"] and min(last.track_ids) == 1


def test_wrong_requests_are_refused_before_any_work(predict, clip, out, tmp_path, monkeypatch):
    Image.new("RGB", SIZE).save(still := tmp_path / "still.png")
    for words, message in [
        ((clip, still, "--track"), "still.png is a single image"),
        ((still, "--every", 2), "no input is a video"),
        ((clip, "--every", 0), "Give 1"),
        ((clip, "--classes", "car,lorry"), "no class 'lorry'. Name one of ['car',"),
    ]:
        code, text = predict(*words)
        assert code == 2 and message in text and not out.exists()
    monkeypatch.setitem(sys.modules, "trackers", None)
    code, text = predict(clip, "--track")
    assert code == 2 and 'pip install ".[track]"' in text and not out.exists()


def test_a_table_of_the_users_own_is_left_alone(predict, clip, out):
    out.mkdir()
    (out / "tracks.csv").write_text("mine")
    assert predict(clip, "--no-pictures")[0] == 0
    assert predict(clip, "--no-pictures", "--track")[0] == 2
    assert (out / "tracks.csv").read_text() == "mine"


def follow(video_frames, rate):
    """For each frame's detections, the rows and the ids of those in confirmed tracks."""
    tracker = Tracker(rate, itertools.count(1))
    seen = []
    for number, found in enumerate(video_frames):
        is_confident = found.get_field("scores").numpy() >= 0.5
        seen.append(tracker.update(Candidates(found, found.size, is_confident, number / rate)))
    return [{row: track.id for row, track in frame if track.id > 0} for frame in seen]


@pytest.mark.parametrize("rate", [0.2, 5, 60])
def test_memory_is_in_seconds(rate):
    there = [boxlist([([10, 10, 40, 40], CAR, 0.9)])] * 8
    short = max(round(1.5 * rate), 2)
    long = max(round(2.5 * rate), 4)
    gone = [boxlist([])]
    ids = follow(there + gone * short + there + gone * long + there, rate)
    assert [frame[0] for frame in ids if frame] == [1] * 16 + [2] * 8


@pytest.mark.parametrize(
    "rate, score, needed", [(2, 0.9, 2), (25, 0.9, 3), (60, 0.9, 6), (2, 0.6, 4), (30, 0.6, 15)]
)
def test_an_unsure_object_takes_longer_to_count(rate, score, needed):
    there = [boxlist([([10, 10, 40, 40], CAR, score)])]
    assert not any(follow(there * (needed - 1), rate))
    assert follow(there * needed, rate) == [{0: 1}] * needed


@pytest.mark.parametrize("field", ["mask", "obb"])
def test_objects_that_cross_in_one_box_stay_two(field):
    found = boxlist([([20, 20, 80, 80], CAR, 0.9), ([20, 20, 80, 80], BUS, 0.8)])
    assert follow([found] * 3, 10)[0] == {0: 1}
    if field == "mask":
        found.add_field(field, torch.stack([torch.eye(14), torch.eye(14).flip(0)])[:, None])
    else:
        sides = torch.tensor([[76.0, 8.0]] * 2)
        corners = corners_of(torch.full((2, 2), 50.0), sides, torch.tensor([0.785, -0.785]))
        found.add_field(field, RotatedBoxes(corners, SIZE))
    assert follow([found] * 3, 10)[0] == {0: 1, 1: 2}


def crossing_objects(seed, count=8, length=70):
    """The true boxes [T, N, 4] of objects that cross, and a detector's view of each frame.

    An object scores low while another covers it, and each is wholly hidden for some frames.
    """
    rng = np.random.default_rng(seed)
    meeting = rng.uniform((200, 150), (440, 330), (count // 2, 2)).repeat(2, 0)
    speeds = rng.uniform(2, 6, (count, 2)) * rng.choice([-1, 1], (count, 2))
    centres = meeting + speeds * (np.arange(length) - length / 2)[:, None, None]
    sides = rng.uniform(30, 60, (count, 2))
    truth = np.concatenate([centres - sides / 2, centres + sides / 2], 2)
    hidden_from = rng.integers(10, length - 20, count)
    hidden_until = hidden_from + rng.integers(2, 10, count)
    detected = []
    for frame, boxes in enumerate(truth):
        covered = np.triu(supervision.box_iou_batch(boxes, boxes), 1).max(1) > 0.3
        scores = np.where(covered, rng.uniform(0.2, 0.7, count), rng.uniform(0.7, 1, count))
        labels = rng.integers(1, 4, count)
        objects = zip(boxes + rng.normal(0, 1, boxes.shape), labels, scores.tolist())
        is_seen = (frame < hidden_from) | (frame >= hidden_until)
        detected.append(boxlist(itertools.compress(objects, is_seen), (640, 480)))
    return truth, detected


def idf1(truth, detected, ids):
    from trackers.eval.identity import compute_identity_metrics

    overlaps = [
        supervision.box_iou_batch(boxes, found.bbox.numpy()[list(frame)])
        for boxes, found, frame in zip(truth, detected, ids, strict=True)
    ]
    true_ids = [np.arange(truth.shape[1])] * len(truth)
    found_ids = [np.array(list(frame.values()), int) for frame in ids]
    return compute_identity_metrics(true_ids, found_ids, overlaps)["IDF1"]


def follow_by_library(video_frames, rate):
    """What `follow` gives, from the library's tracker as it comes."""
    tracker = trackers.ByteTrackTracker(frame_rate=rate)
    ids = []
    for found in video_frames:
        scores = found.get_field("scores").numpy()
        rows = {"row": np.arange(len(found))}
        linked = tracker.update(supervision.Detections(found.bbox.numpy(), None, scores, data=rows))
        pairs = zip(linked.data.get("row", ()), linked.tracker_id)
        ids.append({row: id for row, id in pairs if id >= 0})
    return ids


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 6])
def test_idf1_is_as_good_as_the_librarys_own(every):
    scores = []
    for seed in range(6):
        truth, detected = (whole[::every] for whole in crossing_objects(seed))
        scores.append(idf1(truth, detected, follow(detected, 25 / every)))
        assert scores[-1] >= idf1(truth, detected, follow_by_library(detected, 25 / every)) - 0.02
    assert np.mean(scores) > 0.9
