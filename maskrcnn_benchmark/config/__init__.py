"""Configuration. The global `cfg` is for scripts; the package reads only the config it is given."""

from maskrcnn_benchmark.config.node import Config, default_config, load_config

cfg = default_config()

__all__ = ["Config", "cfg", "default_config", "load_config"]
