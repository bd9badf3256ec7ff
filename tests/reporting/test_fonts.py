import pytest

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.reporting import fonts


@pytest.fixture(autouse=True)
def _no_installed_fonts(monkeypatch):
    monkeypatch.setattr(fonts, "_INSTALLED", ("absent.ttf",))
    monkeypatch.delenv("MASKRCNN_FONT", raising=False)
    fonts.legible.cache_clear()
    yield
    fonts.legible.cache_clear()


def test_a_name_without_a_font_stays_readable_and_is_reported_once(caplog):
    assert fonts.legible("red\n ball", "class 1") == ("red ball", None)
    assert not caplog.records
    assert fonts.legible("café", "class 1") == ("cafe", None)
    for _ in range(2):
        assert fonts.legible("气球", "class 2") == ("class 2", None)
    assert len(caplog.records) == 2 and "MASKRCNN_FONT" in caplog.text


def test_the_users_font_comes_first(monkeypatch, tmp_path):
    file = tmp_path / "own.ttf"
    monkeypatch.setenv("MASKRCNN_FONT", str(file))
    with pytest.raises(InputError, match="own.ttf"):
        fonts.legible("cat", "class 1")
    file.write_bytes(fonts.load_font(None, 16).font_bytes)
    assert fonts.legible("cat", "class 1") == ("cat", str(file))
