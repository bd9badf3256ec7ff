"""A video is read as a player shows it, and its drawn copy plays as it does."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from pictures import GREY, RGB, stored_for, write_video

from maskrcnn_benchmark.data.media.frames import read_frames, writing_frames
from maskrcnn_benchmark.errors import InputError

H264 = "libx264", "yuv420p"
NOISE = list(np.random.default_rng(0).integers(0, 256, (40, 48, 64, 3), np.uint8))


def copy_of(clip):
    drawn = clip.with_name("drawn.mp4")
    with writing_frames(drawn, clip) as add:
        for frame in read_frames(clip):
            add(frame.pixels, frame)
    return drawn


@pytest.mark.parametrize("encoder", ["libx264", "libvpx-vp9", "mpeg4"])
def test_uneven_times_are_kept_by_every_encoder(tmp_path, monkeypatch, encoder):
    times = [500, 550, 583, 1500, 1510, 4000]
    clip = write_video(tmp_path / "a.mkv", [RGB] * 6, times=times)
    monkeypatch.setattr(av, "codecs_available", {encoder})
    with av.open(drawn := copy_of(clip)) as container:
        assert container.streams.video[0].codec_context.codec.id == av.Codec(encoder, "w").id
        assert container.duration == 3_550_000
        assert [round(f.time * 1000) + 500 for f in container.decode(video=0)] == times
    for frame in read_frames(drawn):
        assert np.median(np.abs(frame.pixels - RGB.astype(int))) <= 6


@pytest.mark.parametrize("suffix", ["h264", "avi"])
def test_frames_without_stamps_follow_at_the_rate(tmp_path, suffix):
    clip = write_video(tmp_path / f"a.{suffix}", [RGB] * 12, *H264, options={"bf": "3"})
    steps = np.diff([frame.time for frame in read_frames(clip)])
    assert steps.tolist() == [Fraction(1, 20)] * 11


@pytest.mark.parametrize(
    ("aspect", "orientation", "shape"),
    [(Fraction(3, 2), 2, (48, 96)), (Fraction(3, 4), 4, (64, 64)), (Fraction(2), 6, (96, 64))],
)
def test_pixels_become_square_before_they_are_turned(tmp_path, aspect, orientation, shape):
    shown = np.zeros_like(RGB)
    shown[:24, :32] = 230
    stored = [stored_for(orientation, shown)]
    clip = write_video(tmp_path / "a.mp4", stored, *H264, aspect=aspect, orientation=orientation)
    for path in (clip, copy_of(clip)):
        (frame,) = read_frames(path)
        assert frame.pixels.shape[:2] == shape
        is_bright = frame.pixels[..., 0] > 115
        assert is_bright[: shape[0] // 2, : shape[1] // 2].all() and is_bright.mean() == 0.25


def test_deep_frames_need_a_range_as_images_do(tmp_path):
    twelve = GREY.astype(np.uint16) * 16
    clip = write_video(tmp_path / "a.mkv", [twelve], "ffv1", "gray16le", "gray16le")
    with pytest.raises(InputError, match="a.mkv, frame 0, has values.*INPUT.INTENSITY_RANGE"):
        next(read_frames(clip))


@pytest.mark.parametrize("suffix", ["ts", "m2ts", "mkv", "mp4", "avi", "flv"])
@pytest.mark.parametrize("place", [0.3, 0.5, 0.6])
def test_frames_are_not_lost_in_silence(tmp_path, suffix, place):
    clip = write_video(tmp_path / f"a.{suffix}", NOISE, *H264, options={"g": "5"})
    assert len(list(read_frames(clip))) == 40
    content = bytearray(clip.read_bytes())
    packet = 192 if suffix == "m2ts" else 188
    start = int(len(content) * place) // packet * packet
    length = 35 * packet
    content[start : start + length] = b"" if suffix.endswith("ts") else bytes(length)
    clip.write_bytes(content)
    with pytest.raises(InputError, match=f"a.{suffix}"):
        list(read_frames(clip))


def test_joined_recordings_play_one_after_the_other(tmp_path):
    clip = write_video(tmp_path / "a.ts", NOISE[:7], *H264)
    clip.write_bytes(clip.read_bytes() * 2)
    assert [frame.time * 20 for frame in read_frames(clip)] == list(range(14))


def test_a_recording_may_start_between_key_frames(tmp_path):
    clip = write_video(tmp_path / "a.ts", NOISE, *H264, options={"g": "10", "sc_threshold": "0"})
    content = clip.read_bytes()
    clip.write_bytes(content[len(content) // 188 // 8 * 188 :])
    assert len(list(read_frames(clip))) == 30


def test_a_title_need_not_be_utf_8(tmp_path):
    clip = write_video(tmp_path / "a.mkv", [RGB] * 3, metadata={"title": "Gr??e"})
    content = clip.read_bytes()
    assert b"Gr??e" in content
    clip.write_bytes(content.replace(b"Gr??e", "Größe".encode("latin-1")))
    assert len(list(read_frames(clip))) == 3


@pytest.mark.parametrize("name", ["cam1:noon.mkv", "zoom 50%d.mkv"])
def test_a_name_is_neither_a_url_nor_a_pattern(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mkv", [RGB] * 3).rename(name)
    drawn = Path(name).with_suffix(".mp4")
    with writing_frames(drawn, Path(name)) as add:
        for frame in read_frames(Path(name)):
            add(frame.pixels, frame)
    assert len(list(read_frames(drawn))) == 3


def test_a_link_to_nothing_is_not_called_damaged(tmp_path):
    (tmp_path / "a.mp4").symlink_to(tmp_path / "gone.mp4")
    with pytest.raises(InputError, match=r"a.mp4 cannot be read \(No such file"):
        next(read_frames(tmp_path / "a.mp4"))
