"""`hf://` names and folders in transformers' format: detectors, and timm's backbones."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import torch

from maskrcnn_benchmark.config import Config, default_config
from maskrcnn_benchmark.config.detectron2.zoo import NOT_IN_COCO
from maskrcnn_benchmark.errors import DownloadError, InputError
from maskrcnn_benchmark.modeling.detector.hub import HUB_DETECTOR
from maskrcnn_benchmark.modeling.hub.fusing import FROZEN_EPS
from maskrcnn_benchmark.modeling.hub.kinds import (
    KINDS,
    TIES,
    Kind,
    config_of,
    network_class,
    quiet_transformers,
    segments,
    ties_of,
)
from maskrcnn_benchmark.structures.model_info import ModelInfo
from maskrcnn_benchmark.weights.importers.imagenet import HubConfig, from_timm
from maskrcnn_benchmark.weights.importers.registry import SCHEMES, Conventions
from maskrcnn_benchmark.weights.storage import Checkpoint, read_checkpoint

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

CONFIG = "config.json"
PROCESSOR = "preprocessor_config.json"
WEIGHTS = "model.safetensors"

UNSMOOTHED_PROCESSOR = "RfDetrImageProcessor"
"""The only image processor that does not antialias."""

_FROM_THE_RUN = (
    "DTYPE",
    "DATALOADER.SIZE_DIVISIBILITY",
    "MODEL.HUB.SCORE_THRESH",
    "MODEL.HUB.DETECTIONS_PER_IMG",
    "MODEL.HUB.MERGING_NMS",
    "TEST.TILES",
    "TEST.MAX_DETECTIONS",
    "TEST.KEEP_CROWDS",
)
"""The settings that an exported folder has from its run, as transformers has no place for them."""
_NOT_KEPT = ("id2label", "label2id", "_name_or_path", "transformers_version", "dtype")
"""The entries of a model's config that MODEL.HUB.CONFIG leaves out."""
_BILINEAR = 2
"""Pillow's number for that filter."""
_OTHERS = "`maskrcnn models` lists those that can be used."

Find = Callable[[str], Path | None]
"""A function that gives the path of a model's file of this name, or None if it has none."""


@SCHEMES.register("hf")
def _fetch(place: str, cfg: Config) -> Checkpoint:
    """Download and read the model `hf://owner/name`, or the one file `hf://owner/name/file`.

    The name may end in `@revision`, which is a branch, a tag or a commit.
    """
    source = f"hf://{place}"
    owner, _, rest = place.partition("/")
    name, _, file = rest.partition("/")
    name, _, revision = name.partition("@")
    repository = f"{owner}/{name}"
    pinned: dict[str, Any] = {"revision": unquote(revision)} if revision else {}

    def download(file: str) -> Path:
        """Fetch a file of the Hub repository into the cache, and return its path."""
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(repository, file, **pinned))
        except Exception as error:  # The hub's errors, and its HTTP client's, share no base.
            raise DownloadError(
                f"Cannot get {file} of {source}: {_cause_and_remedy(error)}, or give a local copy "
                "as MODEL or MODEL.WEIGHT."
            ) from error

    def download_if_present(file: str) -> Path | None:
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            return download(file)
        except DownloadError as error:
            is_absent = isinstance(error.__cause__, errors.RemoteEntryNotFoundError)
            # Without a network, the cache may remember that the model has no such file.
            if is_absent or try_to_load_from_cache(repository, file, **pinned):
                return None
            raise

    if file:
        return read_checkpoint(download(file))
    about = _read_json(download(CONFIG))
    if "model_type" in about:
        return _import_detector(source, about, download_if_present)
    return from_timm(f"hf://{repository}", read_checkpoint(download(WEIGHTS)), about, cfg)


def _cause_and_remedy(error: Exception) -> str:
    """Why a download from the Hub failed and what to do, as part of a sentence."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Accept its terms on its page and run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such model, or it is private. Check the name, run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the model has no such revision. Name a branch, a tag or a commit after the @"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "the model has no such file. Check the name"
    # The first line is often only a status code, and the reason follows.
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return f"{cause}. Check the name and the network"


def hub_folder(path: Path) -> Path | None:
    """The folder in transformers' format that `path` names, itself or by one of its files."""
    folder = path.parent if path.name in (CONFIG, WEIGHTS) else path
    is_hubs = (folder / CONFIG).is_file() and b'"model_type"' in (folder / CONFIG).read_bytes()
    return folder if is_hubs else None


def read_folder(folder: Path) -> Checkpoint:
    """Read a detector from a local folder in transformers' format."""

    def find(file: str) -> Path | None:
        """The path of this file in the folder, or None if it is not there."""
        return folder / file if (folder / file).is_file() else None

    return _import_detector(str(folder), _read_json(folder / CONFIG), find)


def _read_json(path: Path) -> HubConfig:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Fetch it again.") from None


def _supported_kind(source: str, about: HubConfig) -> Kind:
    """The kind of detector that a config describes. Every other model is an InputError."""
    name = str((about.get("architectures") or ["?ForObjectDetection"])[0])
    kind = KINDS.get(str(about.get("model_type")))
    if kind and (name.endswith("ForObjectDetection") or segments(about)):
        return kind
    if name.endswith(("Detection", "Segmentation")):
        titles = ", ".join(known.title for known in KINDS.values())
        raise InputError(
            f"{source} is a {name.strip('?')} of the type {about.get('model_type')}, which is not "
            f"supported. The supported detectors are {titles}; {_OTHERS}"
        )
    raise InputError(f"{source} is a {name}, which is no detector. {_OTHERS}")


def _import_detector(source: str, about: HubConfig, find: Find) -> Checkpoint:
    """Translate a detector of transformers into a checkpoint, with its config and its classes.

    `about` is its `config.json`, `find` gives its other files, and `source` names it in messages.
    """
    kind = _supported_kind(source, about)
    with quiet_transformers() as library:
        config = config_of(library, _with_backbone_config(about))
        processor = find(PROCESSOR)
        file = find(WEIGHTS) or find("pytorch_model.bin")
        if not file:
            raise InputError(f"{source} has no {WEIGHTS}. Save the model whole, in one file.")
        saved = read_checkpoint(file)
        state, ties = _current_tensors(
            source, network_class(library, about), config, saved["model"]
        )
        description = {k: v for k, v in config.to_dict().items() if k not in _NOT_KEPT}
        if not processor:
            logger.warning("%s has no %s, so its type's usual one is assumed", source, PROCESSOR)
        given = _read_json(processor) if processor else {}
        try:
            sizes, conventions = _preprocessing(source, library, kind, config, given)
            default_config().merged(sizes | conventions)  # This checks the values.
        except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise InputError(
                f"The {PROCESSOR} of {source} cannot be used: {cause}. Correct that file."
            ) from error
    names = [str(config.id2label.get(index, index)) for index in range(config.num_labels)]
    # COCO's ids without objects have rows that have learned never to fire.
    if len(names) == 91 and names[1] == "person":
        names = ["N/A" if index in NOT_IN_COCO else name for index, name in enumerate(names)]
    conventions |= {"MODEL.FROZEN_BN_EPS": FROZEN_EPS, "MODEL.BOX_CONVENTION": "continuous"}
    settings = {
        "MODEL.META_ARCHITECTURE": HUB_DETECTOR,
        "MODEL.MASK_ON": segments(about),
        "MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 0,
        "MODEL.HUB.CONFIG": json.dumps(description | {TIES: ties}, separators=(",", ":")),
        "MODEL.HUB.NUM_CLASSES": len(names) + 1,
        "MODEL.HUB.DETECTIONS_PER_IMG": 100 if kind.title == "LW-DETR" else 0,
    }
    checkpoint = {
        "model": {f"network.{key}": tensor for key, tensor in state.items()},
        "config": settings | sizes | conventions,
        "conventions": conventions,
        "data_record": {},
        "class_names": [f"{n} {i}" if names.count(n) > 1 else n for i, n in enumerate(names)],
        "class_ids": list(range(len(names))),
    }
    return _with_what_the_run_knew(checkpoint, saved)


def _with_what_the_run_knew(checkpoint: Checkpoint, saved: Checkpoint) -> Checkpoint:
    """Add the description that `maskrcnn export` leaves in a folder's weights file, `saved`."""
    settings = {key: v for key, v in saved.get("config", {}).items() if key in _FROM_THE_RUN}
    info = ModelInfo.from_dict(saved)
    listed = ModelInfo.from_dict(checkpoint).classes
    names = info.classes.names
    if not names or names != listed.names[: len(names)]:  # The folder's config.json was edited.
        info = replace(info, classes=listed)
    known = {key: value for key, value in info.to_dict().items() if value}
    return checkpoint | known | {"config": checkpoint["config"] | settings}


def _with_backbone_config(about: HubConfig) -> HubConfig:
    """Spell out a timm backbone that an older config only names, or transformers asks the Hub."""
    names_timms = about.get("use_timm_backbone") and about.get("backbone")
    options = about.get("backbone_kwargs")
    if about.get("backbone_config") or not (names_timms and options and isinstance(options, dict)):
        return about
    backbone = {"model_type": "timm_backbone", "backbone": about["backbone"]} | options
    return about | {"backbone_config": backbone, "backbone": None, "backbone_kwargs": None}


def _current_tensors(
    source: str,
    network_type: Any,
    config: "PreTrainedConfig",
    state: dict[str, torch.Tensor],
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The saved tensors under the installed transformers' names, and which of them are tied.

    transformers works those names out from those of its older releases.
    """
    if getattr(config, "share_bbox_head", False):
        state = _with_every_box_head(state, config.decoder_layers)
    try:
        network, report = network_type.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except (RuntimeError, TypeError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"transformers cannot load {source}: {cause}") from error
    wrong = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    wrong += [key for key in report["unexpected_keys"] if re.search(r"coder\.layers?\.\d", key)]
    wrong = [key for key in wrong if not key.endswith("num_batches_tracked")]
    if wrong:
        raise InputError(
            f"The weights of {source} do not fit its {CONFIG} in {len(wrong)} tensors, such as "
            f"{min(wrong)}. "
            "Take both files from one model."
        )
    return network.state_dict(), ties_of(network)


def _with_every_box_head(state: dict[str, torch.Tensor], count: int) -> dict[str, torch.Tensor]:
    """The tensors, with a shared box head under its name in each of `count` decoder layers.

    transformers saves a shared head under one of its names, and then loses it in loading.
    """
    places = [f"{owner}bbox_embed.{n}" for owner in ("", "model.decoder.") for n in range(count)]
    copies: dict[str, torch.Tensor] = {}
    for key, tensor in state.items():
        if head := re.fullmatch(r"(?:model\.decoder\.)?bbox_embed\.\d+(\..+)", key):
            copies |= {place + head[1]: tensor for place in places}
    return copies | state


def _preprocessing(
    source: str, library: ModuleType, kind: Kind, config: "PreTrainedConfig", given: HubConfig
) -> tuple[dict[str, object], Conventions]:
    """The settings that resize images as the model's processor does, and those that normalise them.

    `library` is transformers, and `given` the content of the model's processor file.
    """
    types = {f"{known.processor}ImageProcessor" for known in KINDS.values()}
    named = str(given.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    named = named if named in types else f"{kind.processor}ImageProcessor"
    processor = getattr(library, named).from_dict(given)
    if int(processor.resample) != _BILINEAR:
        logger.warning("%s asks for another filter, but images are resized bilinearly", source)
    unit = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    conventions: Conventions = {
        "INPUT.TO_BGR255": False,
        "INPUT.PIXEL_MEAN": [value / unit for value in _for_each_channel("image_mean", mean)],
        "INPUT.PIXEL_STD": [value / unit for value in _for_each_channel("image_std", std)],
    }

    size = processor.size
    pad = processor.pad_size if processor.do_pad else None
    sizes: dict[str, object] = {"INPUT.ANTIALIAS": named != UNSMOOTHED_PROCESSOR}
    short = size.shortest_edge or min(size.max_height or 0, size.max_width or 0)
    long = size.longest_edge or max(size.max_height or 0, size.max_width or 0)
    if not processor.do_resize or size.max_height != size.max_width:
        short = 0
    if processor.do_resize and size.height and size.width:
        sizes["INPUT.FIXED_SIZE"] = size.width, size.height
    elif kind.is_square and not pad:
        multiple = kind.multiple(config)
        side = max(round(config.backbone_config.image_size / multiple), 1) * multiple
        sizes["INPUT.FIXED_SIZE"] = side, side
    elif short and long:
        sizes |= {"INPUT.MIN_SIZE_TRAIN": (short,), "INPUT.MAX_SIZE_TRAIN": long}
        sizes |= {"INPUT.MIN_SIZE_TEST": short, "INPUT.MAX_SIZE_TEST": long}
    else:
        raise ValueError(
            "it sizes images in a way that is not supported. It needs do_resize, and a size with "
            "height and width, with shortest_edge and longest_edge, or with equal max_height and "
            "max_width"
        )
    if pad and (pad.width, pad.height) != sizes.get("INPUT.FIXED_SIZE"):
        sizes["MODEL.HUB.PAD_TO"] = pad.width, pad.height
    return sizes, conventions


def _for_each_channel(name: str, given: float | Sequence[float]) -> list[float]:
    """Three values, from a processor's one or three. `name` names the entry in an error."""
    values = list(given) if isinstance(given, Sequence) else [given]
    if len(values) not in (1, 3) or not all(isinstance(value, int | float) for value in values):
        raise ValueError(f"{name} is {given!r}, but must be one number or three")
    return values if len(values) == 3 else values * 3
