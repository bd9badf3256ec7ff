"""One picture is the same from every kind of file, and a damaged file is one clear error."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import python
from pictures import FORMS, RGB

from maskrcnn_benchmark.data.media import images
from maskrcnn_benchmark.data.media.finding import is_video
from maskrcnn_benchmark.data.media.frames import read_frames


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    for name, form in FORMS.items():
        form.write(folder / name)
    return folder


def assert_shows(pixels, form, window=np.s_[:, :]):
    shown = np.broadcast_to(np.atleast_3d(form.shown), RGB.shape)[window]
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels.astype(int), shown, rtol=0, atol=form.tolerance)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pixels(files, monkeypatch, name):
    path, form = files / name, FORMS[name]
    (frame,) = read_frames(path, None, form.limits, form.channels)
    assert_shows(frame.pixels, form)
    if is_video(path):
        return
    assert images.read_size(path) == (64, 48)
    images.check_image(path, (64, 48), form.channels)
    monkeypatch.setattr(images, "_READ_WHOLE", 0)
    image = images.open_image(path, (64, 48), form.limits, form.channels)
    rng = np.random.default_rng(0)
    for _ in range(4):
        window = tuple(slice(*sorted(rng.integers(70, size=2))) for _ in "yx")
        assert_shows(image[window], form, window)


@pytest.mark.slow
def test_a_thousand_damaged_headers_give_pixels_or_one_clear_error(files):
    pytest.importorskip("resource")
    printed = python(Path(__file__).with_name("damage_headers.py"), files, 1000)
    outcome = json.loads(printed.splitlines()[-1])
    assert outcome["wrong"] == []
    assert outcome["read"] + outcome["refused"] == 1000
    assert min(outcome["read"], outcome["refused"]) > 200
    assert outcome["megabytes"] < 200
