"""The Python in the README and in docs/predicting.md runs as it stands."""

import re
import shutil
from importlib.util import find_spec

import pytest
from commands import CHECKOUT
from tiny import THIN, tiny_data

import maskrcnn_benchmark
from maskrcnn_benchmark import fit
from maskrcnn_benchmark.data.media.encoding import writing_video
from maskrcnn_benchmark.data.media.images import read_image

EXTRAS = {"supervision": "supervision", "track=True": "trackers"}
"""The package that a snippet needs if it has this text."""


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["e2e_mask_rcnn_R_18_FPN_1x", "e2e_faster_rcnn_R_50_FPN_1x"])
def test_every_snippet_runs(monkeypatch, tmp_path, recipe):
    def briefly(data, output, minutes, overrides):
        settings = THIN | {"SOLVER.MAX_ITER": 1} | overrides
        return fit(data, output, config_file=recipe, overrides=settings)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("maskrcnn_benchmark.runs.train.report_on_run", id)
    monkeypatch.setattr(maskrcnn_benchmark, "fit", briefly)
    tiny_data(tmp_path / "balloon", 4, 2)
    shutil.copy(min(shutil.copytree("balloon/val", tmp_path / "photos").iterdir()), "photo.jpg")
    with writing_video(tmp_path / "road.mp4", 10) as add:
        add(read_image("photo.jpg"))
    text = "".join(
        (CHECKOUT / page).read_text("utf-8") for page in ("README.md", "docs/predicting.md")
    )
    snippets, names = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    for snippet in sorted(snippets, key=lambda code: "fit(" not in code):
        if all(find_spec(extra) for word, extra in EXTRAS.items() if word in snippet):
            exec(snippet, names)
    assert names["found"].has_masks == ("mask" in recipe)
    assert (tmp_path / "drawn.jpg").exists() and (tmp_path / "balloon.safetensors").exists()
