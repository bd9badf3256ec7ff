"""A command's request while choices are added to it, and how its settings are shown."""

from dataclasses import dataclass, field, replace

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.config.node import Values
from maskrcnn_benchmark.config.settings import Origin, Request, Settings
from maskrcnn_benchmark.data.checks.findings import Finding
from maskrcnn_benchmark.modeling.detector import recipe_of
from maskrcnn_benchmark.runs.resume import Command
from maskrcnn_benchmark.utils.devices import dtype_name, find_device, resolve_dtype
from maskrcnn_benchmark.utils.logger import escaped
from maskrcnn_benchmark.weights.run_folder import RunFolder

_ALWAYS_SHOWN = ("MODEL.WEIGHT", "SOLVER.IMS_PER_BATCH", "MODEL.DEVICE", "DTYPE")
_SHOWN_ORIGINS = (Origin.DATA, Origin.MACHINE, Origin.DERIVED, Origin.WEIGHTS, Origin.OVERRIDE)
"""The origins of the values that a user cannot look up in a file, in the order of showing."""
_MOST_SHOWN = 40


@dataclass
class Plan:
    """What a run will be asked to do. Each choice is made with the user's overrides in force."""

    request: Request
    notes: list[str] = field(default_factory=list)
    """Sentences that explain the choices to the user."""
    findings: list[Finding] = field(default_factory=list)
    """What the check of the data found in the files that the run will not read."""
    command: Command | None = None
    """What the user gave with --data. Checkpoints keep it, so that it finds its run again."""

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @property
    def cfg(self) -> Config:
        """The frozen config, as the choices so far make it."""
        return self.settings.cfg

    def is_given(self, key: str) -> bool:
        """Whether the user's overrides name this key."""
        return self.request.is_given(key)

    def choose(self, values: Values, origin: Origin = Origin.DATA) -> None:
        """Add values, which overrule the recipe or the config file and yield to the overrides."""
        self.request = self.request.choosing(values, origin)

    def use_recipe(self, name: str) -> None:
        """Put the shipped config of this name under the choices, in place of any other."""
        self.request = replace(self.request, file=name, is_recipe=True)

    def copy(self) -> "Plan":
        """A copy whose choices and notes are its own. The findings and the command are shared."""
        return replace(self, notes=list(self.notes))

    def describe(self, settings: Settings) -> str:
        """The notes, and the `settings` that this plan led to with their origins, for the log."""
        if self.request.stored:
            heading = "Recipe: as stored"
        elif self.request.file:
            heading = f"Recipe: {self.request.file}"
        else:
            heading = "Settings:"
        lines = [heading, *self.notes, *_setting_lines(settings)]
        if folder := settings.cfg.OUTPUT_DIR:
            lines.append(f"All settings go to {RunFolder(folder).config}, which repeats this run.")
        return "\n  ".join(map(escaped, lines))

    def __str__(self) -> str:
        return self.describe(self.settings)


def _setting_lines(settings: Settings) -> list[str]:
    """A line with the value and the origin of each setting that a user should see."""
    cfg = settings.cfg
    keys = list(_ALWAYS_SHOWN)
    for shown in _SHOWN_ORIGINS:
        keys += [key for key, origin in settings.origins.items() if origin is shown]
    too_long = recipe_of(cfg.MODEL.META_ARCHITECTURE).architecture_key
    # The seed has a line of its own in the log.
    keys = [key for key in dict.fromkeys(keys) if key not in (too_long, "SEED")]
    values = {key: cfg.value(key) for key in keys[:_MOST_SHOWN]}
    values["DTYPE"] = dtype_name(resolve_dtype(cfg.DTYPE, find_device(cfg.MODEL.DEVICE)))
    lines = [f"{key} {value}  ({settings.origin(key)})" for key, value in values.items()]
    if len(keys) > _MOST_SHOWN:
        lines.append(f"and {len(keys) - _MOST_SHOWN} more.")
    return lines
