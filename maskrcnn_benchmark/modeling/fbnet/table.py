"""Tables of stages, checked and unrolled into their blocks.

The named ones have the form that MODEL.FBNET.ARCH_DEF takes as JSON.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from maskrcnn_benchmark.errors import InputError

Row = tuple[str, int, int, int, int]  # block type, expansion, channels, repeats, stride

_BLOCK_TYPE = re.compile(r"ir_k(1|3|5|7|33)(_sep)?(?:_e([136])|_s([24]))?(_se)?")
_PARTS = "backbone", "rpn", "head", "bbox", "mask", "kpts"


def _table(first: int, stages: list[list[Row]], **heads: list[int]) -> dict[str, object]:
    """A table in ARCH_DEF's form. `first` is the first layer's width; `heads` list their stages."""
    rows = [[row[1:] for row in stage] for stage in stages]
    layout = {"first": [first, 2], "stages": rows, "last": [0, 0.0], "backbone": [0, 1, 2, 3]}
    kinds = [[row[0] for row in stage for _ in range(row[3])] for stage in stages]
    return {"block_op_type": kinds, "block_cfg": layout | heads}


_K3 = "ir_k3"
_K5 = "ir_k5"
_K7 = "ir_k7"
_MOBILENET: list[list[Row]] = [
    [(_K3, 1, 16, 1, 1)],
    [(_K3, 6, 24, 2, 2)],
    [(_K3, 6, 32, 3, 2)],
    [(_K3, 6, 64, 4, 2), (_K3, 6, 96, 3, 1)],
]

ARCHITECTURES = {
    "default": _table(
        32,
        [
            *_MOBILENET,
            [(_K3, 4, 160, 1, 2), (_K3, 6, 160, 2, 1), (_K3, 6, 240, 1, 1)],
            [(_K3, 6, 96, 3, 1)],
            [(_K3, 4, 160, 1, 1), (_K3, 6, 160, 3, 1), (_K3, 3, 80, 1, -2)],
        ],
        rpn=[5],
        bbox=[4],
        mask=[6],
    ),
    "xirb16d_dsmask": _table(
        16,
        [
            [(_K3, 1, 16, 1, 1)],
            [(_K3, 6, 32, 2, 2)],
            [(_K3, 6, 48, 3, 2)],
            [(_K3, 6, 96, 4, 2), (_K3, 6, 128, 3, 1)],
            [(_K3, 4, 128, 1, 2), (_K3, 6, 128, 2, 1), (_K3, 6, 160, 1, 1)],
            [(_K3, 4, 128, 1, 2), (_K3, 6, 128, 2, 1), (_K3, 6, 128, 1, -2), (_K3, 3, 64, 1, -2)],
            [(_K3, 6, 128, 3, 1)],
        ],
        rpn=[6],
        bbox=[4],
        mask=[5],
    ),
    "mobilenet_v2": _table(32, [*_MOBILENET, [(_K3, 6, 160, 3, 1), (_K3, 6, 320, 1, 1)]], bbox=[4]),
    "cham_v1a": _table(
        32,
        [
            [(_K3, 1, 24, 1, 1)],
            [(_K7, 4, 48, 2, 2)],
            [(_K3, 7, 64, 5, 2)],
            [(_K5, 12, 56, 7, 2), (_K3, 8, 88, 5, 1)],
            [(_K3, 7, 152, 4, 2), (_K3, 10, 104, 1, 1)],
            [(_K3, 8, 88, 3, 1)],
        ],
        rpn=[5],
        bbox=[4],
    ),
    "cham_v2": _table(
        32,
        [
            [(_K3, 1, 24, 1, 1)],
            [(_K5, 8, 32, 4, 2)],
            [(_K7, 5, 48, 6, 2)],
            [(_K5, 9, 56, 3, 2), (_K3, 6, 56, 6, 1)],
            [(_K3, 2, 160, 6, 2), (_K3, 6, 112, 1, 1)],
            [(_K3, 6, 56, 1, 1)],
        ],
        rpn=[5],
        bbox=[4],
    ),
}


@dataclass(frozen=True)
class Block:
    """One inverted residual block of a table."""

    stage: int
    index: int
    """The block's place within its stage."""
    channels: int
    stride: int
    """A negative stride enlarges the map by that factor."""
    expansion: float
    kernel: int
    groups: int
    """The groups of the 1x1 convolutions. Several groups are shuffled."""
    double_depthwise: bool
    squeeze_excite: bool


@dataclass(frozen=True)
class Table:
    """An FBNet architecture: its first and last layers, and all of its blocks in order."""

    first_channels: int
    first_stride: int
    first_kernel: int
    last_channels: int
    blocks: list[Block]
    parts: dict[str, list[int]]
    """The stages of the backbone and of each head that the table names."""

    def blocks_of(self, part: str) -> list[Block]:
        """The blocks of `part`, which is the backbone or a head.

        An RoI head without stages of its own takes those of `head`. A part that has no stages takes
        all.
        """
        stages = self.parts.get(part, None if part == "rpn" else self.parts.get("head"))
        return [block for block in self.blocks if not stages or block.stage in stages]


def read_table(name: str, definition: str) -> Table:
    """The table in the JSON `definition`, or without one the table called `name`."""
    if not definition:
        if name not in ARCHITECTURES:
            raise InputError(
                f"MODEL.FBNET.ARCH is {name!r}. Choose one of {', '.join(ARCHITECTURES)}, "
                "or give a table in MODEL.FBNET.ARCH_DEF."
            )
        return _unrolled(ARCHITECTURES[name])
    try:
        return _unrolled(json.loads(definition))
    except (LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"MODEL.FBNET.ARCH_DEF is not a usable table: {cause}. Give JSON such as "
            '{"block_op_type": [["ir_k3"]], "block_cfg": {"first": [32, 2], '
            '"stages": [[[6, 16, 1, 1]]], "backbone": [0]}}, '
            "where a row is expansion, channels, repeats and stride."
        ) from error


def _unrolled(table: dict[str, Any]) -> Table:
    """Check a table in ARCH_DEF's form, and expand its repeated rows into single blocks."""
    layout = table["block_cfg"]
    blocks = []
    count = len(layout["stages"])
    if len(table["block_op_type"]) != count:
        raise ValueError(f"block_op_type needs one list for each of the {count} stages")
    for stage, (rows, kinds) in enumerate(zip(layout["stages"], table["block_op_type"])):
        shapes = [
            (expansion, channels, 1 if repeat else stride)
            for expansion, channels, repeats, stride in rows
            for repeat in range(repeats)
        ]
        if not shapes or len(shapes) != len(kinds):
            raise ValueError(f"stage {stage} has {len(shapes)} blocks and {len(kinds)} block types")
        blocks += [_block(stage, i, kind, *shapes[i]) for i, kind in enumerate(kinds)]
    parts = {"backbone": list(range(count - 1))}
    parts |= {part: list(layout[part] or ()) for part in _PARTS if part in layout}
    for part, stages in parts.items():
        if not set(stages) <= set(range(count)):
            raise ValueError(f"{part} names the stages {stages}, but they are 0 to {count - 1}")
    channels, stride, kernel = map(int, (*layout["first"], 3)[:3])
    last = layout["last"][0] if "last" in layout else 0
    return Table(channels, stride, kernel, int(last), blocks, parts)


def _block(
    stage: int, index: int, kind: str, expansion: float, channels: int, stride: int
) -> Block:
    """The block that a table's row and its block type `kind`, such as `ir_k5_e6`, describe."""
    if not (match := _BLOCK_TYPE.fullmatch("ir_k3" if kind == "shuffle" else kind)):
        raise ValueError(
            f"stage {stage} has the block type {kind!r}, but only 'shuffle' and inverted "
            "residuals such as 'ir_k3', 'ir_k5_e6', 'ir_k3_s4_se' and 'ir_k7_sep' can be built"
        )
    if expansion <= 0 or channels <= 0 or stride == 0:
        raise ValueError(f"stage {stage} needs a positive expansion and width, and a stride")
    kernel, separate, fixed, groups, excite = match.groups()
    return Block(
        stage,
        index,
        channels,
        int(stride),
        expansion=float(fixed or {"2": 1, "4": 4}.get(groups, expansion)),
        kernel=int(kernel[0]),
        groups=4 if kind == "shuffle" else int(groups or 1),
        double_depthwise=bool(separate) or kernel == "33",
        squeeze_excite=bool(excite),
    )
