"""Configuration. The global `cfg` is for scripts; the package reads only the config it is given."""

import functools
from typing import TYPE_CHECKING

from maskrcnn_benchmark.config.node import Config, default_config, flatten, load_config, store

if TYPE_CHECKING:
    cfg: Config
else:

    def __getattr__(name: str) -> Config:
        """Make `cfg` on first use, since its default device needs torch."""
        if name == "cfg":
            return _global_config()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["Config", "cfg", "default_config", "load_config", "publish"]


@functools.cache
def _global_config() -> Config:
    """The config that `from maskrcnn_benchmark.config import cfg` gives, made on first use."""
    return default_config()


def is_global_config_in_use() -> bool:
    """Whether any code has taken `cfg` yet, and so may have changed it."""
    return _global_config.cache_info().currsize > 0


def publish(settings: Config) -> None:
    """Copy a command's settings into `cfg`, where components written for the original read them."""
    for key, value in flatten(settings).items():
        store(_global_config(), key, value)


def __dir__() -> list[str]:
    return sorted({*globals(), "cfg"})
