"""Pack what `gpu_check.py` needs on a machine without a network.

A pack holds the packages which that machine lacks, the built CPU kernels, and the data and weights
of its stages. The checkout travels beside it, and counts towards the size limit.
"""

import argparse
import json
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from gpu.stages import BALLOONS, CHECKOUT, KERNELS, PACKS, RESNET_50, RESNET_50_ON_HUB, STAGES
from gpu.wheels import Target, fetch_missing, read_packages, requirements
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from timing import SHARED

MEBIBYTE = 2**20


def checkout_bytes() -> int:
    """The size of the files that git tracks, or would track."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=CHECKOUT, text=True).split("\0")
    return sum(path.stat().st_size for name in names if (path := CHECKOUT / name).is_file())


def write_small_resnet(file: Path) -> None:
    """ImageNet's ResNet-50 in half the size: no classifier, and convolutions in float16."""
    tensors = load_file(hf_hub_download(RESNET_50_ON_HUB, "model.safetensors"))
    kept = {
        name: tensor.half() if tensor.ndim == 4 else tensor
        for name, tensor in tensors.items()
        if not name.startswith("fc.")
    }
    save_file(kept, file)


def gather(stages: list[str], target: Target, scratch: Path) -> dict[str, Path]:
    """The pack's files and folders, by their names in it."""
    site = scratch / "site"
    site.mkdir()
    of_extras = {package for name in stages for package in STAGES[name].packages}
    fetched = fetch_missing(requirements(of_extras), target, site)
    print("  packages:", ", ".join(f"{name} {version}" for name, version in fetched.items()))
    manifest = scratch / "manifest.json"
    manifest.write_text(json.dumps({"python": target.python, "stages": stages}))
    contents = {manifest.name: manifest, "site": site, KERNELS.name: KERNELS}
    for name in sorted({file for stage in stages for file in STAGES[stage].files}):
        if name == RESNET_50 and (SHARED / BALLOONS).exists():
            contents[f"shared/{name}"] = scratch / "resnet"
            write_small_resnet(scratch / "resnet")
        elif (SHARED / name).exists():
            contents[f"shared/{name}"] = SHARED / name
        else:
            print(f"  left out, since {SHARED} lacks it: {name}")
    return contents


def _writable(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Whoever unpacks read-only material must be able to delete it."""
    member.mode |= 0o200
    return member


def write_pack(file: Path, stages: list[str], target: Target, limit: float) -> None:
    """Write `file`, unless it and the checkout would be larger than `limit` MiB."""
    print(f"{file}: {' '.join(stages)}", flush=True)
    checkout_size = checkout_bytes() / MEBIBYTE
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft = Path(scratch, file.name)
        with tarfile.open(draft, "w:gz", compresslevel=6, dereference=True) as archive:
            for name, path in gather(stages, target, Path(scratch)).items():
                archive.add(path, name, filter=_writable)
        own = draft.stat().st_size / MEBIBYTE
        total = own + checkout_size
        size = f"{own:.1f} MiB, and {total:.1f} MiB with the checkout"
        if total > limit:
            sys.exit(f"{file} would take {size}, which is over {limit:g}. Choose fewer stages.")
        draft.replace(file)
    print(f"  {size}", flush=True)


def _version(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not two numbers, such as 3.12")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--packages", type=Path, required=True, metavar="FILE", help="`pip freeze` from there")
    add("--python", type=_version, required=True, metavar="X.Y", help="the Python there")
    add("--glibc", type=_version, default="2.28", metavar="X.Y", help="default: %(default)s")
    add("--only", nargs="+", choices=STAGES, default=list(STAGES), metavar="STAGE")
    add("--mebibytes", type=float, default=64, metavar="N", help="the limit; default: %(default)s")
    add("--output", type=Path, default=CHECKOUT / "packs", metavar="DIR", help="default: packs/")
    arguments = parser.parse_args()
    if not arguments.packages.is_file():
        sys.exit(f"{arguments.packages} is no file. Give the other machine's `pip freeze`.")
    if not KERNELS.exists():
        sys.exit("The CPU kernels are not built. Run `make` first.")
    target = Target(arguments.python, arguments.glibc, read_packages(arguments.packages))
    for name, stages in PACKS.items():
        chosen = [stage for stage in stages if stage in arguments.only]
        if chosen:
            write_pack(arguments.output / f"{name}.tar.gz", chosen, target, arguments.mebibytes)


if __name__ == "__main__":
    main()
