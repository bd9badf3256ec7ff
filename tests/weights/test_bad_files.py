"""Damaged files, files of other kinds, and names that reach out of a run's folder."""

import io
import pickle
import shutil
import sys
import tarfile
import types
import warnings
import zipfile

import onnx
import pytest
import safetensors.torch
import torch
from PIL import Image
from tiny import THIN, tiny_config, words
from torch import nn

from maskrcnn_benchmark.data import catalog
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.export.checksum import verify, with_checksum
from maskrcnn_benchmark.export.onnx_file import resizing_graph
from maskrcnn_benchmark.export.runtime import ExportedModel, Session
from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.weights.checkpointer import Checkpointer
from maskrcnn_benchmark.weights.sources import read_source
from maskrcnn_benchmark.weights.storage import read_checkpoint, write_safetensors
from maskrcnn_benchmark.weights.trained import Trained


def zero_the_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 64] = bytes(64)
    path.write_bytes(data)


@pytest.mark.parametrize("write", [lambda p, c: torch.save(c, p), write_safetensors])
def test_every_reader_refuses_zeros_inside(tmp_path, write):
    model = nn.Sequential(nn.Linear(100, 100), nn.BatchNorm1d(2).bfloat16())
    path = tmp_path / ("m.safetensors" if write is write_safetensors else "m.pth")
    write(path, {"model": model.state_dict()})
    assert read_checkpoint(path)["model"]["0.weight"].equal(model[0].weight)
    zero_the_middle(path)
    as_weight = tiny_config(settings={"MODEL.WEIGHT": str(path), "OUTPUT_DIR": ""})
    for read in (Trained, Checkpointer(model).load, lambda _: Trained(None, as_weight)):
        with pytest.raises(InputError, match=f"{path.name} is damaged.*checksum"):
            read(path)


def test_resuming_verifies_once(tmp_path, monkeypatch):
    checkpointer, calls = Checkpointer(nn.Linear(1, 1), save_dir=tmp_path), []
    checkpointer.save("model_final")
    monkeypatch.setattr(zipfile.ZipFile, "testzip", lambda self: calls.append(self))
    checkpointer.load()
    assert len(calls) == 1


def test_the_checksum_covers_class_names(tmp_path):
    path = tmp_path / "m.safetensors"
    write_safetensors(path, {"model": {"a": torch.ones(1)}, "class_names": ["cat"]})
    path.write_bytes(path.read_bytes().replace(b"cat", b"bat"))
    with pytest.raises(InputError, match="checksum"):
        read_checkpoint(path)


def test_files_without_checksums_load(tmp_path):
    state = {"a": torch.ones(3)}
    safetensors.torch.save_file(state, tmp_path / "m.safetensors", {"maskrcnn_benchmark": "{}"})
    torch.save(state, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, tmp_path / "quick.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    assert [read_checkpoint(p)["model"]["a"].sum() for p in tmp_path.iterdir()] == [3, 3, 3]


def test_an_onnx_file_is_verified_unless_a_tool_rewrote_it(tmp_path):
    proto, path = resizing_graph(tiny_config()), tmp_path / "m.onnx"
    path.write_bytes(with_checksum(proto))
    assert "checksum" in Session(path).session.get_modelmeta().custom_metadata_map
    onnx.checker.check_model(edited := onnx.load(path))
    edited.graph.name = "simplified"
    for sound in (path, proto.SerializeToString(), edited.SerializeToString()):
        verify(sound, "it")
    zero_the_middle(path)
    with pytest.raises(InputError, match=r"m\.onnx does not match its checksum"):
        ExportedModel(path)
    path.write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=r"m\.onnx is a web page"):
        ExportedModel(path)


def text(content):
    return lambda path: path.write_text(content, "utf-8")


def image(kind):
    return lambda path: Image.new("RGB", (8, 8)).save(path, kind)


def tar(mode):
    def write(path):
        with tarfile.open(path, mode) as archive:
            archive.addfile(tarfile.TarInfo("images/1.jpg"), io.BytesIO())

    return write


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("images/1.jpg", "x")


def scripted(path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(str(path))


KINDS = [
    ("empty", text("")),
    *(("an image", image(kind)) for kind in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF")),
    ("a YAML file", text("# Größe\nMODEL:\n  MASK_ON: true\n")),
    ("a YAML file", text("class_names: [a]\nnc: 1\n")),
    ("a JSON file", text('{"images": []}')),
    ("an XML file", text("<annotation></annotation>")),
    ("a text file", text("0 0.5 0.5 0.1 0.1\n")),
    ("a web page", text("\n<!DOCTYPE html><title>Not found</title>")),
    ("a web page", text('<?xml version="1.0"?><Error>NoSuchKey</Error>')),
    ("a Git LFS pointer", text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")),
    ("a ZIP archive", zipped),
    ("a tar archive", tar("w")),
    ("a compressed archive", tar("w:gz")),
    ("a TorchScript model", scripted),
    ("an ONNX model", lambda p: p.write_bytes(with_checksum(resizing_graph(tiny_config())))),
]


@pytest.mark.parametrize(("kind", "write"), KINDS)
def test_a_file_is_called_what_it_is(tmp_path, kind, write):
    write(tmp_path / "file")
    for name in ("m.pth", "m.pkl", "m.safetensors"):
        with pytest.raises(InputError, match=f"{name} is {kind}"):
            read_source(str(shutil.copy(tmp_path / "file", tmp_path / name)), None)


@pytest.mark.parametrize("content", [[BoxList(torch.ones(1, 4), (4, 4))], [[1, 0], [0, 1]]])
def test_predictions_are_called_so(tmp_path, content):
    torch.save(content, tmp_path / "predictions.pth")
    with pytest.raises(InputError, match="holds the predictions of a test"):
        read_checkpoint(tmp_path / "predictions.pth")


def test_a_yolo_model_is_called_so(tmp_path, monkeypatch):
    module = types.ModuleType("ultralytics.nn.tasks")
    module.DetectionModel = type("DetectionModel", (), {"__module__": module.__name__})
    for name in ("ultralytics", "ultralytics.nn", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    torch.save({"epoch": -1, "model": module.DetectionModel()}, tmp_path / "best.pt")
    with pytest.raises(InputError, match=r"best\.pt is a YOLO model of Ultralytics"):
        read_checkpoint(tmp_path / "best.pt")


def test_a_pickle_in_text_that_is_cut_short_is_not_called_text(tmp_path):
    (tmp_path / "m.pkl").write_bytes(pickle.dumps({"blobs": {"a": 1}}, 0)[:-4])
    with pytest.raises(InputError, match="cut short"):
        read_checkpoint(tmp_path / "m.pkl")


@pytest.mark.slow
def test_stored_names_reach_nothing_but_the_numbered_checkpoints(maskrcnn, shapes, tmp_path):
    run, mine = tmp_path / "run", tmp_path / "mine"
    train = "train", "--config-file", "e2e_mask_rcnn_R_18_FPN_1x", "--skip-test"
    settings = THIN | shapes | {"OUTPUT_DIR": run}
    maskrcnn(*train, *words(settings | {"SOLVER.MAX_ITER": 1}))
    mine.mkdir()
    names = ["../mine/model_final", str(mine / "model_0000001"), "model_best", "notes"]
    for name in (*names, "model_0000000"):
        (run / f"{name}.pth").write_text("mine")
    checkpoint = torch.load(run / "model_final.pth")
    checkpoint["trainer"]["hooks"]["Saver"] = {
        "is_spare": dict.fromkeys([*names, "model_0000000"], True)
    }
    checkpoint["config"]["OUTPUT_DIR"] = str(mine)
    torch.save(checkpoint, run / "model_final.pth")
    config = run / "config.yml"
    config.write_text(config.read_text().replace(f"OUTPUT_DIR: {run}", f"OUTPUT_DIR: {mine}"))
    assert maskrcnn("report", run)[0] == maskrcnn("test", "--ckpt", run / "model_final.pth")[0] == 0
    assert maskrcnn(*train, *words(settings | {"SOLVER.MAX_ITER": 2}))[0] == 0
    assert [(run / f"{name}.pth").read_text() for name in names] == ["mine"] * 4
    assert len(list(mine.iterdir())) == 2 and not (run / "model_0000000.pth").exists()


@pytest.mark.parametrize("name", ["..", "../../mine", "/mine", r"..\mine", "a.json#../.."])
def test_a_data_set_s_folder_is_inside_the_run(name, monkeypatch, tmp_path):
    for registered in ({}, {name: None}):
        monkeypatch.setattr(catalog, "DATASETS", registered)
        (folder,) = catalog.dataset_names(tiny_config(settings={"DATASETS.TEST": (name,)}), False)
        assert (tmp_path / folder).resolve().parent == tmp_path and "\\" not in folder
