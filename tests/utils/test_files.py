import json
import sys
from types import SimpleNamespace

import pytest

from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.env import setup_environment
from maskrcnn_benchmark.utils.files import atomic_write, cache_dir
from maskrcnn_benchmark.utils.imports import import_file
from maskrcnn_benchmark.utils.miscellaneous import mkdir, save_labels


@pytest.mark.parametrize("name", ["file", "x" * 255])
def test_a_file_is_replaced_only_when_complete(tmp_path, name):
    path = tmp_path / name
    path.write_text("old")
    mode = path.stat().st_mode
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    with atomic_write(path, "w") as file:
        file.write("é")
        file.flush()
        assert path.read_text() == "old"
    assert (path.read_bytes(), path.stat().st_mode) == ("é".encode(), mode)
    assert list(tmp_path.iterdir()) == [path]


def test_mkdir_makes_parents_and_accepts_an_existing_folder(tmp_path):
    for _ in range(2):
        mkdir(str(tmp_path / "a/b"))
    assert (tmp_path / "a/b").is_dir()


def test_labels_of_all_data_sets_are_saved(tmp_path, caplog):
    named = [SimpleNamespace(categories=names) for names in ({1: "cat"}, {7: "été"})]
    save_labels([*named, object()], tmp_path)
    assert json.loads((tmp_path / "labels.json").read_text()) == {"1": "cat", "7": "été"}
    assert "omits object" in caplog.text


def test_the_cache_can_be_moved(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKRCNN_CACHE", str(tmp_path))
    assert cache_dir("kernels") == tmp_path / "kernels"


def test_import_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("VALUE = 3")
    assert import_file("users_module", path).VALUE == 3
    assert "users_module" not in sys.modules
    assert import_file("users_module", path, make_importable=True) is sys.modules["users_module"]
    del sys.modules["users_module"]
    with pytest.raises(InputError, match="gone.py cannot be imported"):
        import_file("users_module", tmp_path / "gone.py")


@pytest.mark.parametrize("importable", [False, True])
def test_an_imported_file_may_define_dataclasses(tmp_path, importable):
    path = tmp_path / "mine.py"
    path.write_text(
        "from __future__ import annotations\nimport dataclasses\n"
        "@dataclasses.dataclass\nclass Point:\n    x: int = 3"
    )
    assert import_file("users_module", path, importable).Point().x == 3
    assert (sys.modules.pop("users_module", None) is not None) == importable


def test_a_file_that_fails_to_import_leaves_no_half_module(tmp_path):
    (tmp_path / "mine.py").write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        import_file("users_module", tmp_path / "mine.py", make_importable=True)
    assert "users_module" not in sys.modules


def test_a_sites_start_up_code_runs(tmp_path, monkeypatch, capsys):
    path = tmp_path / "site.py"
    monkeypatch.setenv("TORCH_DETECTRON_ENV_MODULE", str(path))
    path.write_text("def setup_environment(): print('ready')")
    setup_environment()
    assert capsys.readouterr().out == "ready\n"
    path.write_text("")
    with pytest.raises(InputError, match="must define setup_environment"):
        setup_environment()
