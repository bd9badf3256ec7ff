"""Users' hooks and steps by name. Each comment gives what an entry is called with."""

from maskrcnn_benchmark.utils.registry import Registry

# (cfg); gives a Hook, or a list of them
HOOKS = Registry()

# (cfg, model, optimizer, device); gives a CustomStep
STEPS = Registry()
