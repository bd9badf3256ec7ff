import pytest

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting import drawing


@pytest.fixture(autouse=True)
def _no_installed_fonts(monkeypatch):
    monkeypatch.setattr(drawing, "_INSTALLED", ("absent.ttf",))
    monkeypatch.delenv("MASKRCNN_FONT", raising=False)
    drawing.legible.cache_clear()
    yield
    drawing.legible.cache_clear()


def test_a_name_without_a_font_stays_readable_and_is_reported_once(caplog):
    assert drawing.legible("red\n ball", "class 1") == ("red ball", None)
    assert not caplog.records
    assert drawing.legible("café", "class 1") == ("cafe", None)
    for _ in range(2):
        assert drawing.legible("气球", "class 2") == ("class 2", None)
    assert len(caplog.records) == 2 and "MASKRCNN_FONT" in caplog.text


def test_the_users_font_comes_first(monkeypatch, tmp_path):
    file = tmp_path / "own.ttf"
    monkeypatch.setenv("MASKRCNN_FONT", str(file))
    with pytest.raises(InputError, match="own.ttf"):
        drawing.legible("cat", "class 1")
    file.write_bytes(drawing.load_font(None, 16).font_bytes)
    assert drawing.legible("cat", "class 1") == ("cat", str(file))
