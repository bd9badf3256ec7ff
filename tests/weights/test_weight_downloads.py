import hashlib
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny import tiny_config

from maskrcnn_benchmark.config.paths_catalog import ModelCatalog
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.downloads import download
from maskrcnn_benchmark.weights.importers import torchvision as torchvision_detectors
from maskrcnn_benchmark.weights.sources import read_source


def weights(value):
    return pickle.dumps({"blobs": {"conv1_w": np.full(500, value, np.float32)}})


def value_at(source, cfg=None):
    (value,) = read_source(source, cfg)["model"]["stem.conv1.weight"].unique().tolist()
    return value


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.ranges.append(self.headers["Range"])
        if site.body is None:
            return self.send_error(404)
        tag = f'"{hashlib.sha256(site.body).hexdigest()}"'
        start = int(self.headers["Range"][6:-1]) if self.headers["If-Range"] == tag else 0
        self.send_response(206 if start else 200)
        self.send_header("ETag", tag)
        self.send_header("Content-Length", len(site.body) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(site.body) - 1}/*")
        self.end_headers()
        self.wfile.write(site.body[start : site.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("TORCH_MODEL_ZOO", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.cut, server.ranges = weights(1), None, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(ModelCatalog, "S3_C2_DETECTRON_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_cache_is_that_of_the_original(site, tmp_path, monkeypatch):
    for _ in range(2):
        checkpoint = read_source("catalog://ImageNetPretrained/MSRA/R-50", tiny_config())
    assert checkpoint["conventions"]["MODEL.RESNETS.STRIDE_IN_1X1"]
    assert (tmp_path / "models/R-50.pkl").read_bytes() == site.body
    assert len(site.ranges) == 1
    assert not read_source("catalog://ImageNetPretrained/MSRA/R-50-GN", None)["conventions"]
    monkeypatch.setenv("TORCH_MODEL_ZOO", str(tmp_path))
    (tmp_path / "_a%3Ab_model_final.pkl").write_bytes(weights(2))
    assert value_at(f"{site.url}/a%3Ab/model_final.pkl") == 2


def test_a_catalog_of_the_user(site, tmp_path):
    (file := tmp_path / "catalog.py").write_text(
        f"ModelCatalog = {{'a': '{site.url}/ä b.pkl'}}", "utf-8"
    )
    cfg = tiny_config(settings={"PATHS_CATALOG": str(file)})
    assert value_at("catalog://a", cfg) == 1
    with pytest.raises(InputError, match="knows 'b'"):
        read_source("catalog://b", cfg)


@pytest.mark.parametrize("later", [1, 2])
def test_a_cut_download_goes_on_unless_the_file_changed(site, tmp_path, later):
    site.cut = 1000
    with pytest.raises(InputError, match="cut short after 1,000"):
        value_at(f"{site.url}/w.pkl")
    assert not (tmp_path / "models/w.pkl").exists()
    site.cut, site.body = None, weights(later)
    assert value_at(f"{site.url}/w.pkl") == later
    assert site.ranges == [None, "bytes=1000-"]


@pytest.mark.parametrize(("body", "message"), [(b"<html>Log in", "not kept"), (None, "404")])
def test_an_error_page_is_not_kept(site, tmp_path, body, message):
    site.body = body
    with pytest.raises(InputError, match=message):
        value_at(f"{site.url}/w.pkl")
    assert not list(tmp_path.glob("models/*.pkl"))
    site.body = weights(1)
    assert value_at(f"{site.url}/w.pkl") == 1


def test_a_damaged_cache_heals_and_namesakes_stay_apart(site, tmp_path):
    value_at(f"{site.url}/a/w.pkl")
    (tmp_path / "models/w.pkl").write_bytes(site.body[:99])
    assert value_at(f"{site.url}/a/w.pkl") == 1
    site.body = weights(2)
    assert [value_at(f"{site.url}/{folder}/w.pkl") for folder in "ba"] == [2, 1]


def test_ranks_share_one_download(site, tmp_path):
    seen, path = [], tmp_path / "file"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: download(site.url, path, lambda *n: seen.append(n)), range(4)))
    assert path.read_bytes() == site.body
    assert seen == [(len(site.body),) * 2]


def test_torchvision_names_are_checked_by_hash(site, tmp_path, monkeypatch):
    torch.save({"backbone.body.conv1.weight": torch.ones(1)}, stream := io.BytesIO())
    file = f"coco-{hashlib.sha256(stream.getvalue()).hexdigest()[:8]}.pth"
    name = "maskrcnn_resnet50_fpn"
    entry = SimpleNamespace(
        url=f"{site.url}/{file}", meta=torchvision_detectors.published(name).meta
    )
    monkeypatch.setattr(torchvision_detectors, "published", lambda _: entry)
    with pytest.raises(InputError, match="SHA-256"):
        read_source(f"torchvision://{name}", None)
    site.body = stream.getvalue()
    assert read_source(f"torchvision://{name}", None)["class_names"][:2] == ["person", "bicycle"]
    assert (tmp_path / "hub/checkpoints" / file).is_file()
