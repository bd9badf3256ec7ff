"""`maskrcnn test`, under the original's name."""

import sys

from maskrcnn_benchmark.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])
