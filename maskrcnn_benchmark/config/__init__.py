"""Configuration. The global `cfg` is for scripts; the package reads only the config it is given."""

from maskrcnn_benchmark.config.node import Config, default_config, flatten, load_config, store

cfg = default_config()

__all__ = ["Config", "cfg", "default_config", "load_config", "publish"]


def publish(settings: Config) -> None:
    """Copy a command's settings into `cfg`, where components written for the original read them."""
    for key, value in flatten(settings).items():
        store(cfg, key, value)
