"""Users' data sets and transforms by name. Each comment gives what an entry is called with."""

from maskrcnn_benchmark.utils.registry import Registry

# (cfg, is_train, transforms)
DATASETS = Registry()

# (cfg)
TRANSFORMS = Registry()
