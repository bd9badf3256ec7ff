"""Stand-ins for the published weights that the recipes name, so that tests download nothing."""

import hashlib
import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import torchvision
from safetensors.torch import save_file

TIMM_RESNET = "timm/resnet18.a1_in1k"


def write_timm_resnet(folder, has_large_kernels):
    """Write a seeded ResNet-18 in the files that timm publishes. The real one has large kernels."""
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    state = torchvision.models.resnet18().state_dict()
    for tensor in state.values():
        if has_large_kernels and tensor.dim() == 4:
            tensor.normal_(std=0.24)
    save_file(state, folder / "model.safetensors")
    about = {"architecture": "resnet18", "pretrained_cfg": {}}
    (folder / "config.json").write_text(json.dumps(about))


def write_torchvision_detector(folder, name):
    """Write a detector whose tensors are all zero, under a name that ends in its checksum."""
    with torch.device("meta"):
        model = torchvision.models.get_model(name, weights=None, weights_backbone=None)
    state = {key: zeros(tensor.shape) for key, tensor in model.state_dict().items()}
    file = folder / "detector.pth"
    torch.save(state, file)
    checksum = hashlib.sha256(file.read_bytes()).hexdigest()[:8]
    return file.rename(folder / f"{name}-{checksum}.pth")


def zeros(shape):
    """A tensor of zeros that takes no room in a file."""
    return torch.zeros(()).expand(tuple(shape))


class _SilentHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def published_weights(folder, has_large_kernels=True):
    """Serve the Hub's and torchvision's weights from `folder`, which this fills.

    Yields an object whose `has_coco` can be set to False, so that torchvision's downloads fail.
    """
    write_timm_resnet(folder / TIMM_RESNET, has_large_kernels)
    names = "maskrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn_v2", "keypointrcnn_resnet50_fpn"
    detectors = {name: write_torchvision_detector(folder, name) for name in names}
    site = SimpleNamespace(has_coco=True)
    real_entries = torchvision.models.get_model_weights

    def hub_file(repository, file, **_):
        path = folder / repository / file
        if not path.is_file():
            raise FileNotFoundError(path)
        return str(path)

    def entries(name):
        file = detectors[name].name if site.has_coco else "absent-0.pth"
        url = f"http://127.0.0.1:{server.server_port}/{file}"
        meta = real_entries(name).DEFAULT.meta
        return SimpleNamespace(DEFAULT=SimpleNamespace(url=url, meta=meta))

    handler = partial(_SilentHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(folder / "cache"))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(huggingface_hub, "hf_hub_download", hub_file)
        patch.setattr(torchvision.models, "get_model_weights", entries)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield site
        finally:
            server.shutdown()
