"""Find the packages that another machine lacks, and fetch their wheels for it."""

import platform
import subprocess
import sys
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gpu.stages import CHECKOUT

_NEVER_IMPORTED = ("av", "tifffile", "imagecodecs")
"""They are large, and load only for a video or a TIFF file, of which the check opens none."""
_TOO_LARGE = ("torch", "torchvision")
_OLDEST_GLIBC = 17


@dataclass(frozen=True)
class Target:
    """A Linux machine with this one's kind of processor."""

    python: str
    """Such as "3.12"."""
    glibc: str
    packages: dict[str, str | None]
    """Its packages' versions by their canonical names. One of no known version is trusted."""

    def lacks(self, needed: Requirement) -> bool:
        environment = {"python_version": self.python, "python_full_version": f"{self.python}.0"}
        if needed.marker and not needed.marker.evaluate(environment | {"extra": ""}):
            return False
        name = canonicalize_name(needed.name)
        if name not in self.packages:
            return True
        version = self.packages[name]
        return version is not None and not needed.specifier.contains(version, prereleases=True)

    def pip_flags(self) -> list[str]:
        """pip matches a platform's tag exactly, so each older one is named too."""
        newest = int(self.glibc.split(".")[1])
        tags = [f"manylinux_2_{minor}" for minor in range(newest, _OLDEST_GLIBC - 1, -1)]
        platforms = [f"--platform={tag}_{platform.machine()}" for tag in (*tags, "manylinux2014")]
        return [f"--python-version={self.python}", "--only-binary=:all:", *platforms]


def read_packages(file: Path) -> dict[str, str | None]:
    """The output of `pip freeze`, in which a line may also be a bare name."""
    packages: dict[str, str | None] = {}
    for number, line in enumerate(file.read_text("utf-8-sig").splitlines(), 1):
        line = line.strip()
        if not line or line.startswith(("#", "-e ")):
            continue
        try:
            listed = Requirement(line)
        except InvalidRequirement:
            sys.exit(f"Line {number} of {file} is {line!r}. Write NAME==VERSION, or NAME.")
        pins = [clause.version for clause in listed.specifier if clause.operator in ("==", "===")]
        packages[canonicalize_name(listed.name)] = pins[0] if pins else None
    return packages


def requirements(of_extras: Collection[str] = ()) -> list[Requirement]:
    """The project's dependencies that the check imports, and these packages of its extras."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
    needed = [Requirement(line) for line in project["dependencies"]]
    for lines in project["optional-dependencies"].values():
        needed += [one for one in map(Requirement, lines) if one.name in of_extras]
    applying = [one for one in needed if not one.marker or one.marker.evaluate()]
    return [one for one in applying if one.name not in _NEVER_IMPORTED]


def fetch_missing(needed: Iterable[Requirement], target: Target, site: Path) -> dict[str, str]:
    """Install into `site` what the target lacks, with what that needs. Returns their versions."""
    fetched: dict[str, str] = {}
    while True:
        equipped = Target(target.python, target.glibc, {**target.packages, **fetched})
        missing = [one for one in needed if equipped.lacks(one)]
        if not missing:
            return fetched
        for one in missing:
            name = canonicalize_name(one.name)
            if name in _TOO_LARGE or name in fetched:
                has = equipped.packages.get(name, "none")
                sys.exit(f"{one} is needed, but the other machine would have {has}.")
        _install([f"{one.name}{one.specifier}" for one in missing], target, site)
        needed = []
        for package in distributions(path=[str(site)]):
            fetched[canonicalize_name(package.name)] = package.version
            needed += map(Requirement, package.requires or [])


def _install(wanted: list[str], target: Target, site: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
    command += [f"--target={site}", *target.pip_flags(), *wanted]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stderr}pip cannot get {', '.join(wanted)} for the other machine.")
