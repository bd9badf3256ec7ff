"""`maskrcnn export`: write a trained model as ONNX, as safetensors or as a Hub folder."""

from argparse import Namespace
from pathlib import Path

from torch import nn

from maskrcnn_benchmark.config import Config
from maskrcnn_benchmark.data.given_data import name_given_classes
from maskrcnn_benchmark.engine.int8 import Int8
from maskrcnn_benchmark.export.writing import OnnxOptions, export_model, refuse_replacing
from maskrcnn_benchmark.utils import env  # noqa: F401  (it runs a site's start-up code)
from maskrcnn_benchmark.utils.logger import printable
from maskrcnn_benchmark.weights.trained import Trained


def run(arguments: Namespace) -> None:
    """Export the model in the format that the name of --output asks for."""

    def load(overrides: list[object]) -> tuple[Config, nn.Module]:
        """The model's config and network, with the exporter's overrides after the user's."""
        trained = Trained(arguments.checkpoint, arguments.config_file, arguments.opts + overrides)
        refuse_replacing(trained.source, Path(arguments.output).expanduser())
        model = trained.build()
        name_given_classes(trained.cfg, model)
        return trained.cfg, model

    def tell(line: str) -> None:
        """Print a line at once, in a form that the terminal can show."""
        print(printable(line), flush=True)

    int8 = Int8.of(arguments.int8, arguments.data, arguments.max_ap_loss, arguments.opts, tell)
    options = OnnxOptions(arguments.batch, int8, arguments.static, arguments.runtime)
    export_model(load, arguments.output, arguments.image, tell, options)
