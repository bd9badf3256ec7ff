"""The `maskrcnn` command. Nothing heavy is imported before the arguments are known to be right."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from maskrcnn_benchmark.cli.arguments import parse
from maskrcnn_benchmark.errors import ExportError, InputError, TrainingError
from maskrcnn_benchmark.utils import slurm
from maskrcnn_benchmark.utils.logger import escaped

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. One that fails in a foreseen way prints one message and exits non-zero."""
    slurm.export_ranks()
    arguments = parse(sys.argv[1:] if argv is None else argv)
    # Imported only now, so that --help and a wrong flag do not wait for the config to load.
    from maskrcnn_benchmark.cli.early_checks import check_arguments

    module, function = arguments.run.split(":")
    try:
        check_arguments(arguments)
        command = getattr(_imported(f"{__name__}.{module}"), function)
        command(arguments)
    except (ExportError, InputError, TrainingError, OSError) as error:
        has_rank = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
        rank = f" on rank {os.environ['RANK']}" if has_rank else ""
        print(f"error{rank}: {escaped(error)}", file=sys.stderr, flush=True)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


def _imported(name: str) -> ModuleType:
    """Import a command's module, and keep the garbage collector from ever searching what it loads.

    Those objects are many, and live as long as the process.
    """
    from maskrcnn_benchmark.utils.memory import collection_paused

    if name in sys.modules:
        return sys.modules[name]
    with collection_paused():
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            if error.name != "cv2":
                raise
            raise InputError(
                f"OpenCV does not load ({error}). Its desktop build, which the `track` extra "
                "brings, needs a display's libraries. To do without them, run: "
                "pip install --force-reinstall --no-deps opencv-python-headless"
            ) from error
        gc.freeze()
    return module
