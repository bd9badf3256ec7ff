"""The machine and its versions. Kernels must be native, and packages within their bounds."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version

import torch
from timing import describe

from gpu.findings import Findings, stage_parser
from gpu.wheels import requirements
from maskrcnn_benchmark import __version__, cli
from maskrcnn_benchmark.layers.native import fallback_causes
from maskrcnn_benchmark.utils.devices import resolve_dtype


def main() -> None:
    arguments = stage_parser(__doc__).parse_args()
    findings = Findings(arguments.folder)
    device = torch.device(arguments.device)
    versions = {
        "maskrcnn_benchmark": __version__,
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
    }
    for needed in requirements():
        try:
            found = versions[needed.name] = version(needed.name)
        except PackageNotFoundError:
            findings.expect(False, f"{needed} is needed, but not installed.")
            continue
        is_within = needed.specifier.contains(found, prereleases=True)
        findings.expect(is_within, f"{needed.name} is {found}, but {needed} is needed.")
    findings.add(versions=versions, machine=describe(device), cores=os.cpu_count())
    cli.main(["doctor"])
    for name, cause in fallback_causes(device, resolve_dtype("auto", device)).items():
        findings.expect(not cause, f"The kernel {name} is not native: {cause}")
    findings.end()


if __name__ == "__main__":
    main()
