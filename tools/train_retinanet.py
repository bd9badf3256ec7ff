"""MLPerf's RetinaNet benchmark, with the flags of the reference's `train.py`."""

import sys

from maskrcnn_benchmark.cli import main
from maskrcnn_benchmark.mlperf.retinanet_flags import translate

if __name__ == "__main__":
    main(translate(sys.argv[1:]))
