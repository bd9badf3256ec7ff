"""Build the CPU kernels, and put configs/ and csrc/ inside the installed package.

The kernels are a plain shared library that ctypes loads. It links to neither torch nor Python, so
the build needs only setuptools and a C++17 compiler, and one wheel serves all their versions.
"""

import os
import shutil
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CCompilerError

PACKAGE = "maskrcnn_benchmark"

FLAGS = [
    "-O3",
    "-std=c++17",
    "-Wall",
    # A fused multiply-add rounds differently, which would move ties and mask pixels.
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fvisibility=hidden",
    # These undo Python's own build flags: debug data, and wrapping indices that hinder vector code.
    "-g0",
    "-fno-wrapv",
]


class BuildKernels(build_ext):
    """Builds with OpenMP, or else without."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []  # The library has no PyInit function.

    def build_extension(self, ext: Extension) -> None:
        # A library from an earlier build must not outlive a failure of this one.
        Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)
        ext.extra_compile_args, ext.extra_link_args = [*FLAGS, "-fopenmp"], ["-fopenmp"]
        try:
            super().build_extension(ext)
        except CCompilerError:
            print("Building the CPU kernels failed; trying without OpenMP.", file=sys.stderr)
            ext.extra_compile_args, ext.extra_link_args = FLAGS, []
            super().build_extension(ext)


class BuildPackage(build_py):
    """Copies the shipped folders. An editable install reads them from the checkout."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        for name in ("configs", "csrc"):
            target = Path(self.build_lib, PACKAGE, name)
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(name, target)


class PlatformWheel(bdist_wheel):
    """Tags the wheel with its platform but no Python version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            f"{PACKAGE}.layers._kernels",
            sources=sorted(glob("csrc/cpu/*.cpp")),
            language="c++",
            optional=os.environ.get("MASKRCNN_REQUIRE_NATIVE") != "1",
        )
    ],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildPackage, "bdist_wheel": PlatformWheel},
)
