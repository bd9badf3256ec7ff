"""The settings of a run on a folder of data, as they are chosen."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from maskrcnn_benchmark.config import Config, load_config
from maskrcnn_benchmark.config.files import OwnKey
from maskrcnn_benchmark.config.node import flatten
from maskrcnn_benchmark.data.checks.findings import Finding, accept
from maskrcnn_benchmark.utils.devices import dtype_name, find_device, resolve_dtype
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.weights.run_folder import RunFolder
from maskrcnn_benchmark.weights.trained import stored_config

CONFIG_FILE = "--config-file"


@dataclass
class Plan:
    """Each choice is made with the user's `overrides` in force, and yields to them."""

    base: str | os.PathLike[str] | None
    overrides: Sequence[Any]
    choices: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """About the files that the run will not read."""
    stored: dict[str, Any] = field(default_factory=dict)
    """The settings of the run that is resumed, which take the place of a recipe."""
    command: dict[str, str] = field(default_factory=dict)
    """What the user gave. Checkpoints keep it, so that the same command finds its run again."""

    @property
    def words(self) -> list[Any]:
        chosen = (word for key, value in self.choices.items() for word in (OwnKey(key), value))
        return [*chosen, *self.overrides]

    @property
    def cfg(self) -> Config:
        if self.stored:
            return stored_config(self.stored, self.words)
        return load_config(self.base, self.words)

    def is_given(self, key: str) -> bool:
        return key in self.overrides[::2]

    def log(self) -> None:
        accept("The data", self.findings)
        logging.getLogger("maskrcnn_benchmark").info("%s", self)

    def __str__(self) -> str:
        cfg = self.cfg
        device = find_device(cfg.MODEL.DEVICE)
        values = flatten(cfg) | {"DTYPE": dtype_name(resolve_dtype(cfg.DTYPE, device))}
        keys = [*self.choices, "MODEL.WEIGHT", "SOLVER.IMS_PER_BATCH", "MODEL.DEVICE", "DTYPE"]
        if any(str(key).startswith("INPUT.MIN_SIZE") for key in self.overrides[::2]):
            keys += ["INPUT.MAX_SIZE_TRAIN", "INPUT.MAX_SIZE_TEST", "INPUT.CROP_SIZE"]
        shown = [key for key in dict.fromkeys(keys) if key != "MODEL.HUB.CONFIG"]
        lines = [f"{key} {values[key]}" for key in shown][:30]
        saved = f"All settings go to {RunFolder(cfg.OUTPUT_DIR).config}, which repeats this run."
        return "\n  ".join(
            map(escaped, [f"Recipe: {self.base or 'as stored'}", *self.notes, *lines, saved])
        )
