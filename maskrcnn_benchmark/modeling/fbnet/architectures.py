"""The named tables, in the form that MODEL.FBNET.ARCH_DEF takes as JSON."""

from typing import Any

Row = tuple[str, int, int, int, int]  # block type, expansion, channels, repeats, stride


def _table(first: int, stages: list[list[Row]], **heads: list[int]) -> dict[str, Any]:
    rows = [[row[1:] for row in stage] for stage in stages]
    layout = {"first": [first, 2], "stages": rows, "last": [0, 0.0], "backbone": [0, 1, 2, 3]}
    kinds = [[row[0] for row in stage for _ in range(row[3])] for stage in stages]
    return {"block_op_type": kinds, "block_cfg": layout | heads}


_K3, _K5, _K7 = "ir_k3", "ir_k5", "ir_k7"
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
