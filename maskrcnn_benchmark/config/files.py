"""Find config files, and read them and their bases into flat lists of settings.

Scalars stay text until their key's type is known. YAML's own guesses would turn the folder `010`
into 8 and the data set `no` into False.
"""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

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
    key: str
    written: Any
    file: Path | None = None
    line: int = 0

    @property
    def place(self) -> str:
        """The start of a message about this setting."""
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
    """Those of a file, of a shipped config, or of a model of detectron2's zoo."""
    if os.fspath(name).startswith(zoo.SCHEME):
        values = zoo.settings_of(model := os.fspath(name).removeprefix(zoo.SCHEME))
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
    names = base.written if isinstance(base.written, list) else [base.written]
    if not all(isinstance(name, str) and not _UNPRINTABLE.search(name) for name in names):
        raise InputError(f"{base.place}_BASE_ must be one path or the name of a shipped config.")
    if len(names) > 1 and len(derived) > _MAX_BRANCHING or len(names) > MAX_BASES:
        raise InputError(f"{base.place}_BASE_ lists too many files, or lists too deep in a chain.")
    inherited = []
    for name in names:
        try:
            found = name if name.startswith(zoo.SCHEME) else find_config(name, chain[-1].parent)
        except InputError as error:
            raise InputError(f"{base.place}_BASE_ {error}") from None
        inherited += (
            read_settings(found, chain) if isinstance(found, Path) else named_settings(found)
        )
    return [*inherited, *settings.values()]


class _Reader:
    """Flattens one YAML file within the limits, which also bound what its aliases expand to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = 0

    def read(self) -> dict[str, Setting]:
        root = self._parse()
        if root is None or root.tag.endswith(":null"):
            return {}
        return self._section(root, "", 1)

    def _parse(self) -> yaml.Node | None:
        try:
            with self.path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise InputError(f"{self.path} is over the {MAX_BYTES // 1024} KiB of a config.")
            # Composing recurses, so the depth is checked on the stream of events first.
            depth = 0
            for event in yaml.parse(data, yaml.SafeLoader):
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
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
        self._count(depth)
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"{self._place(node)}expected lines of the form 'KEY: value'.")
        merged: dict[str, Setting] = {}
        own: dict[str, Setting] = {}
        lines: dict[str, int] = {}
        for name, child in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{self._place(name)}a key must be a plain name.")
            if name.value == "<<":
                for other in child.value if isinstance(child, yaml.SequenceNode) else [child]:
                    merged = self._section(other, prefix, depth + 1) | merged
                continue
            key, line = prefix + name.value, name.start_mark.line + 1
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
            own |= found
        return merged | own

    def _value(self, node: yaml.Node, depth: int) -> Any:
        self._count(depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {k: s.written for k, s in self._section(node, "", depth + 1).items()}
        return None if node.tag.endswith(":null") else node.value

    def _count(self, depth: int) -> None:
        self._check_depth(depth)
        self.values += 1
        if self.values > MAX_VALUES:
            raise InputError(f"{self.path} expands to more than {MAX_VALUES:,} values.")

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise InputError(f"{self.path} is nested more than {MAX_NESTING} levels deep.")

    def _place(self, node: yaml.Node | yaml.Event) -> str:
        assert node.start_mark is not None
        return f"{self.path}, line {node.start_mark.line + 1}: "
