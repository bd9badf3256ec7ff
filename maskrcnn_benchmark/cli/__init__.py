"""The `maskrcnn` command. Nothing heavy is imported before the arguments are known to be right."""

import importlib
import os
import sys
from collections.abc import Sequence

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
        command = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        command(arguments)
    except (ExportError, InputError, TrainingError, OSError) as error:
        has_rank = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
        rank = f" on rank {os.environ['RANK']}" if has_rank else ""
        print(f"error{rank}: {escaped(error)}", file=sys.stderr, flush=True)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
