"""Find config files, and read them and their bases into flat lists of settings.

Scalars stay text until their key's type is known. YAML's own guesses would turn the folder `010`
into 8 and the data set `no` into False.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import yaml

from maskrcnn_benchmark.config.detectron2 import zoo
from maskrcnn_benchmark.errors import InputError
from maskrcnn_benchmark.utils.files import resource_dir
from maskrcnn_benchmark.utils.spelling import suggest

MAX_BYTES = 256 * 1024
MAX_NESTING = 16
MAX_VALUES = 100_000
MAX_BASES = 16
_MAX_BRANCHING = 2

_UNPRINTABLE = re.compile(r"[\x00-\x1f\ud800-\udfff]")
_NBSP = "\N{NO-BREAK SPACE}"


class OwnKey(str):
    """A key that has this project's meaning, even in a config of detectron2."""


class Setting(NamedTuple):
    """A dotted key, its value as it was written, and the file and line that it came from."""

    key: str
    written: object
    file: Path | None = None
    line: int = 0

    @property
    def place(self) -> str:
        """The start of a message about this setting: its file and line, if it has a file."""
        return f"{self.file}, line {self.line}: " if self.file else ""


def find_config(name: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """The file at `name`, relative to `folder`, or else the shipped config of that name."""
    path = folder / os.path.expanduser(name)
    if path.suffix == ".py":
        raise InputError(
            f"{path} is a Python config, which is not supported. Give a YAML file, or a name from "
            "`maskrcnn models detectron2`."
        )
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    root = resource_dir("configs")
    shipped = {f.relative_to(root).with_suffix("").as_posix(): f for f in root.rglob("*.yaml")}
    # Without "../", a copy of a shipped config finds its base from any folder.
    short = Path(name).as_posix().removeprefix("../").removeprefix("configs/").removesuffix(".yaml")
    if short in shipped:
        return shipped[short]
    raise InputError(
        f"{path} is neither a config file nor the name of a shipped config."
        f"{suggest(short, shipped)} The shipped configs are in {root}."
    )


def named_settings(name: str | os.PathLike[str]) -> list[Setting]:
    """Read the settings of a file, of a shipped config, or of a model of detectron2's zoo."""
    if os.fspath(name).startswith(zoo.SCHEME):
        model = os.fspath(name).removeprefix(zoo.SCHEME)
        values = zoo.settings_of(model)
        return [Setting(key, value, Path(model)) for key, value in values.items()]
    return read_settings(find_config(name))


def read_settings(path: Path, derived: tuple[Path, ...] = ()) -> list[Setting]:
    """The settings of a file, after those of its bases. `derived` files inherit from it."""
    chain = (*derived, path.resolve())
    if chain[-1] in derived:
        raise InputError(f"_BASE_ forms a cycle: {' -> '.join(map(str, chain))}. Remove one link.")
    if len(derived) > MAX_BASES:
        raise InputError(f"{chain[0]}: the chain of _BASE_ files is longer than {MAX_BASES}.")
    settings = _Reader(path).read()
    base = settings.pop("_BASE_", None)
    if base is None:
        return list(settings.values())
    written = base.written if isinstance(base.written, list) else [base.written]
    names = [name for name in written if isinstance(name, str) and not _UNPRINTABLE.search(name)]
    if len(names) < len(written):
        raise InputError(f"{base.place}_BASE_ must be one path or the name of a shipped config.")
    branches_too_deep = len(names) > 1 and len(derived) > _MAX_BRANCHING
    if branches_too_deep or len(names) > MAX_BASES:
        raise InputError(f"{base.place}_BASE_ lists too many files, or lists too deep in a chain.")
    inherited = []
    for name in names:
        try:
            found = name if name.startswith(zoo.SCHEME) else find_config(name, chain[-1].parent)
        except InputError as error:
            raise InputError(f"{base.place}_BASE_ {error}") from None
        if isinstance(found, Path):
            inherited += read_settings(found, chain)
        else:
            inherited += named_settings(found)
    return [*inherited, *settings.values()]


class _Reader:
    """Flattens one YAML file within the limits, which also bound what its aliases expand to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = 0

    def read(self) -> dict[str, Setting]:
        """The file's settings by dotted key, without those of its bases."""
        root = self._parse()
        if root is None or root.tag.endswith(":null"):
            return {}
        return self._section(root, "", 1)

    def _parse(self) -> yaml.Node | None:
        """The file's tree of YAML nodes, or None if it is empty. A fault is an InputError."""
        try:
            with self.path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise InputError(f"{self.path} is over the {MAX_BYTES // 1024} KiB of a config.")
            # Composing recurses, so the depth is checked on the stream of events first.
            depth = 0
            for event in yaml.parse(data, yaml.SafeLoader):
                if isinstance(event, yaml.CollectionStartEvent):
                    depth += 1
                elif isinstance(event, yaml.CollectionEndEvent):
                    depth -= 1
                self._check_depth(depth)
                if isinstance(event, yaml.ScalarEvent) and not event.style and _NBSP in event.value:
                    raise InputError(f"{self._place(event)}replace the no-break space by a space.")
            return yaml.compose(data, yaml.SafeLoader)
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}.") from None
        except yaml.reader.ReaderError as error:
            raise InputError(
                f"{self.path} is not UTF-8 text (at position {error.position}). Save it as UTF-8."
            ) from None
        except InputError:
            raise
        except (ValueError, OverflowError) as error:  # an escape or a version beyond any range
            raise InputError(f"{self.path}: not valid YAML: {error}.") from None
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            cause = ", ".join(filter(None, (error.context, error.problem)))
            if "'\\t'" in cause:
                cause += ". Use spaces instead of tabs"
            raise InputError(f"{self.path}{line}: not valid YAML: {cause}.") from None

    def _section(self, node: yaml.Node, prefix: str, depth: int) -> dict[str, Setting]:
        """Flatten a mapping into settings whose keys start with `prefix`.

        Its own keys win over those that YAML's `<<` merges in. A key that appears twice is an
        InputError.
        """
        self._count(depth)
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"{self._place(node)}expected lines of the form 'KEY: value'.")
        merged: dict[str, Setting] = {}
        direct: dict[str, Setting] = {}
        lines: dict[str, int] = {}
        for name, child in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{self._place(name)}a key must be a plain name.")
            if name.value == "<<":
                others = child.value if isinstance(child, yaml.SequenceNode) else [child]
                for other in others:
                    merged = self._section(other, prefix, depth + 1) | merged
                continue
            key = prefix + name.value
            line = name.start_mark.line + 1
            if isinstance(child, yaml.MappingNode):
                found = self._section(child, key + ".", depth + 1)
            else:
                found = {key: Setting(key, self._value(child, depth), self.path, line)}
            # A dotted key can also collide with a key inside a section.
            for claimed, at in ({key: line} | {k: s.line for k, s in found.items()}).items():
                if claimed in lines:
                    raise InputError(
                        f"{self.path}: {claimed} appears twice, on lines {lines[claimed]} and "
                        f"{at}. Merge the two."
                    )
                lines[claimed] = at
            direct |= found
        return merged | direct

    def _value(self, node: yaml.Node, depth: int) -> object:
        """A node's value as text, a list, a dictionary or None."""
        self._count(depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {k: s.written for k, s in self._section(node, "", depth + 1).items()}
        return None if node.tag.endswith(":null") else node.value

    def _count(self, depth: int) -> None:
        """Count one more value at this depth, and refuse the file if it passes a limit."""
        self._check_depth(depth)
        self.values += 1
        if self.values > MAX_VALUES:
            raise InputError(f"{self.path} expands to more than {MAX_VALUES:,} values.")

    def _check_depth(self, depth: int) -> None:
        """Refuse a file that is nested more than `MAX_NESTING` levels deep."""
        if depth > MAX_NESTING:
            raise InputError(f"{self.path} is nested more than {MAX_NESTING} levels deep.")

    def _place(self, node: yaml.Node | yaml.Event) -> str:
        """The start of a message about this node: its file and line."""
        assert node.start_mark is not None
        return f"{self.path}, line {node.start_mark.line + 1}: "
