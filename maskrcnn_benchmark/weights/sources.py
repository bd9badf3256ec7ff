"""Read the weights that MODEL.WEIGHT names, and translate them to this project's names."""

import os
from pathlib import Path

from maskrcnn_benchmark.config import Config, default_config
from maskrcnn_benchmark.config.conventions import follows_detectron2
from maskrcnn_benchmark.config.imports import load_catalog
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.weights.downloads import read_url
from maskrcnn_benchmark.weights.importers.detectron import catalog_conventions
from maskrcnn_benchmark.weights.importers.detectron2 import (
    ORIGIN,
    backbone_conventions,
    with_own_config,
)
from maskrcnn_benchmark.weights.importers.hub import hub_folder, read_folder
from maskrcnn_benchmark.weights.importers.registry import IMPORTERS, SCHEMES
from maskrcnn_benchmark.weights.storage import Checkpoint, read_checkpoint


def read_source(source: str, cfg: Config | None) -> Checkpoint:
    """The checkpoint of a file, a Hub folder, a URL or a name such as `hf://owner/model`.

    Another project's weights are translated. Their content alone says which importer they need.
    """
    cfg = cfg or default_config()
    scheme, is_name, name = source.partition("://")
    if not is_name and (folder := hub_folder(Path(source).expanduser())):
        return read_folder(folder)
    if not is_name:
        checkpoint = read_checkpoint(Path(source).expanduser())
    elif scheme == "catalog":
        checkpoint = read_source(_catalog_location(name, cfg), cfg)
        conventions = catalog_conventions(name) | checkpoint.get("conventions", {})
        return checkpoint | {"conventions": conventions}
    elif scheme.lower() in ("http", "https"):
        checkpoint = read_url(source)
    elif scheme in SCHEMES:
        checkpoint = SCHEMES[scheme](name, cfg)
    else:
        known = ", ".join(f"{known}://" for known in ("https", "catalog", *SCHEMES))
        raise InputError(f"The weights {source} are neither a file nor a name in {known}.")
    for importer in IMPORTERS.values():
        if importer.recognises(checkpoint, cfg):
            checkpoint = importer.translate(checkpoint, cfg)
            if not follows_detectron2(cfg) and (expected := backbone_conventions(source)):
                checkpoint["conventions"] = expected | checkpoint.get("conventions", {})
            if checkpoint.get("origin") == ORIGIN:
                checkpoint = with_own_config(checkpoint, source, cfg)
            break
    return checkpoint


def _catalog_location(name: str, cfg: Config) -> str:
    """The path or URL that the config's ModelCatalog has for a `catalog://` name."""
    catalog = getattr(load_catalog(cfg), "ModelCatalog", None)
    try:
        location = catalog and catalog.get(name)
    except (KeyError, RuntimeError):  # as copies of the original's catalog raise
        location = None
    if not location:
        raise InputError(
            f"{cfg.PATHS_CATALOG} has no ModelCatalog that knows {name!r}. "
            "Add it there, or set MODEL.WEIGHT to a file or URL."
        )
    return os.fspath(location)
