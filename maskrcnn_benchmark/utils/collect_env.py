"""A description of the machine, for logs and bug reports."""

import PIL
from torch.utils.collect_env import get_pretty_env_info


def collect_env_info() -> str:
    """PyTorch's report and Pillow's version. Takes seconds, since it runs other programs."""
    return f"{get_pretty_env_info()}\nPillow ({PIL.__version__})"
