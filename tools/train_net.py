"""`maskrcnn train`, under the original's name."""

import sys

from maskrcnn_benchmark.cli import main
from maskrcnn_benchmark.engine.tester import test as run_test
from maskrcnn_benchmark.engine.training import train

__all__ = ["run_test", "train"]

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
