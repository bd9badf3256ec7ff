"""The CPU kernels under sanitizers. MASKRCNN_FUZZ_CASES asks for a longer run."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from maskrcnn_benchmark.layers.native import TYPE_SUFFIXES
from maskrcnn_benchmark.utils.files import resource_dir

CASES = os.environ.get("MASKRCNN_FUZZ_CASES", "2000")
FLAGS = ["-std=c++17", "-O0", "-g1", "-ffp-contract=off", "-D_GLIBCXX_ASSERTIONS"]
FLAGS += ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
FLAGS += ["-no-pie"]  # With wide address randomisation, a program can land on the sanitizer's heap.


@pytest.mark.slow
def test_hostile_values_stay_within_bounds_in_every_kernel(tmp_path):
    folder, program = resource_dir("csrc"), tmp_path / "fuzz"
    kernels, driver = sorted(folder.glob("cpu/*.cpp")), Path(__file__).with_name("fuzz_kernels.cpp")
    subprocess.run(["g++", *FLAGS, "-I", folder, driver, *kernels, "-o", program], check=True)
    # The search for leaks needs ptrace, which containers forbid.
    options = {"ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run([program, "0", CASES], env=options, capture_output=True, text=True)
    assert done.returncode == 0, f"seed {done.stdout.splitlines()[-1:]}\n{done.stderr[:3000]}"

    names = re.findall(r"EXPORT void ([\w#]+)", "".join(path.read_text() for path in kernels))
    exported = {name.replace("##T", kind) for name in names for kind in TYPE_SUFFIXES.values()}
    assert exported == {word for word in done.stdout.split() if not word.isdigit()}
