"""Run an exported model in onnxruntime."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.utils.extras import import_extra

Outputs = dict[str, Tensor]


class Session:
    """`model` is a file's path or its bytes. Runs on the CPU, with as many threads as torch."""

    def __init__(self, model: str | bytes) -> None:
        runtime = import_extra("onnxruntime", "export")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session: Any = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def __call__(self, image: NDArray[np.uint8]) -> Outputs:
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, self.session.run(None, {"image": image}))))
