"""Build and install a copy of the checkout as a user would, and use it from another folder."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[2]
FILES = ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE")
FOLDERS = ("maskrcnn_benchmark", "configs", "csrc")
NO_COMPILER = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}

# Runs without site's .pth files, so that the developer's own install cannot stand in.
USE = """
import json, site, sys
site.addsitedir(sys.argv[1])
sys.path.extend(sys.argv[2:])

import torch
import maskrcnn_benchmark
from maskrcnn_benchmark.config import load_config
from maskrcnn_benchmark.layers import nms
from maskrcnn_benchmark.layers.native import operator_status
from maskrcnn_benchmark.utils.files import resource_dir

boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
print(json.dumps({
    "files": [maskrcnn_benchmark.__file__, *(str(resource_dir(n)) for n in ("configs", "csrc"))],
    "body": load_config("dcn/e2e_mask_rcnn_mdconv_R_50_FPN_1x").MODEL.BACKBONE.CONV_BODY,
    "kept": nms(boxes, torch.tensor([0.5, 0.9, 0.1]), 0.5).tolist(),
    "operators": operator_status(torch.device("cpu")),
}))
"""


def python(*arguments, cwd, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MASKRCNN_", "PYTHON"))}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment | variables,
        capture_output=True,
        text=True,
    )


def succeeded(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def pip(command, *arguments, cwd, **variables):
    """Run pip offline, where importing torch fails as it would under build isolation."""
    without_torch = cwd / "without_torch"
    without_torch.mkdir(exist_ok=True)
    (without_torch / "torch.py").write_text("raise ImportError('the build imported torch')")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    variables["PYTHONPATH"] = str(without_torch)
    return python("-m", "pip", command, *options, *arguments, cwd=cwd, **variables)


def use(target, *, home, operators):
    """Check the install in `target`, whose files must lie under `home`. Returns its warnings."""
    libraries = [sysconfig.get_path(name) for name in ("purelib", "platlib")]
    process = succeeded(python("-S", "-P", "-c", USE, target, *libraries, cwd=target.parent))
    report = json.loads(process.stdout)
    assert all(Path(file).is_relative_to(home) for file in report.pop("files"))
    assert report == {"body": "R-50-FPN", "kept": [1, 2], "operators": operators}
    return process.stderr


def files_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if path.suffix != ".pyc"}


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in FOLDERS:
        built = shutil.ignore_patterns("__pycache__", "*.so", ".*")
        shutil.copytree(CHECKOUT / name, copy / name, ignore=built)
    for name in FILES:
        shutil.copy(CHECKOUT / name, copy)
    return copy


def test_a_wheel_built_from_the_sdist_is_complete_and_native(source, tmp_path):
    build_sdist = "from setuptools.build_meta import build_sdist; build_sdist('..')"
    succeeded(python("-c", build_sdist, cwd=source))
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("/LICENSE") for name in archive.getnames())

    succeeded(pip("wheel", sdist, cwd=tmp_path, MASKRCNN_REQUIRE_NATIVE="1"))
    (wheel,) = tmp_path.glob("*-py3-none-*.whl")
    assert not wheel.name.endswith("-any.whl")

    target = tmp_path / "site"
    succeeded(pip("install", "--target", target, wheel, cwd=tmp_path))
    expected = files_under(source / "maskrcnn_benchmark") | {Path("layers/_kernels.so")}
    for name in ("configs", "csrc"):
        expected |= {name / file for file in files_under(source / name)}
    assert files_under(target / "maskrcnn_benchmark") == expected
    assert (target / "bin" / "maskrcnn").is_file()

    library = (target / "maskrcnn_benchmark/layers/_kernels.so").read_bytes()
    assert b"libpython" not in library and b"libtorch" not in library
    if sys.platform == "linux":
        assert b"GOMP_parallel" in library or b"__kmpc_fork_call" in library, "no OpenMP"
    use(target, home=target, operators="native")


def test_an_editable_install_is_native_even_without_openmp(source, tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    variables = {"CC": str(compiler), "CXX": str(compiler), "MASKRCNN_REQUIRE_NATIVE": "1"}
    target = tmp_path / "site"
    succeeded(pip("install", "--target", target, "--editable", source, cwd=tmp_path, **variables))
    use(target, home=source, operators="native")


def test_without_a_compiler_the_install_works_and_says_why_it_is_slower(source, tmp_path):
    target = tmp_path / "site"
    succeeded(pip("install", "--target", target, source, cwd=tmp_path, **NO_COMPILER))
    warnings = use(target, home=target, operators="fallback")
    assert warnings.count("install GCC or Clang") == 1


def test_without_a_compiler_the_build_fails_if_native_kernels_are_required(source, tmp_path):
    process = pip("wheel", source, cwd=tmp_path, MASKRCNN_REQUIRE_NATIVE="1", **NO_COMPILER)
    assert process.returncode != 0
    assert "no-such-compiler" in process.stdout + process.stderr
