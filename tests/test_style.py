"""Habits that make code hard to read, and that ruff has no rule for."""

import ast
import re
from pathlib import Path

import pytest

import maskrcnn_benchmark

PACKAGE = Path(maskrcnn_benchmark.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
MOST_ANY = 300
FOOTNOTE = re.compile(r"(Of|Those|That|It|Its|They|Their) ")


def is_footnote(node):
    """A docstring that remarks on a thing before it has said what the thing is."""
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text and bool(FOOTNOTE.match(str(node.value.value)))


def splats_a_literal(node):
    return isinstance(node, ast.Starred) and isinstance(node.value, ast.Tuple | ast.List)


def loops_on_a_condition(node):
    """As in `for x in xs if c else ()`."""
    if not (isinstance(node, ast.For) and isinstance(node.iter, ast.IfExp)):
        return False
    choices = node.iter.body, node.iter.orelse
    return any(isinstance(one, ast.Tuple | ast.List) and not one.elts for one in choices)


def multiplies_by_a_condition(node):
    """As in `"text" * (a > b)`."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    is_text = isinstance(node.left, ast.Constant) and isinstance(node.left.value, str)
    is_sequence = is_text or isinstance(node.left, ast.List | ast.JoinedStr)
    return is_sequence and isinstance(node.right, ast.Compare | ast.BoolOp | ast.UnaryOp)


@pytest.mark.parametrize(
    "is_habit, example",
    [
        (is_footnote, '"""Of each level and image."""'),
        (splats_a_literal, "log(text, *(a, b))"),
        (loops_on_a_condition, "for x in xs if c else (): pass"),
        (multiplies_by_a_condition, '"..." * (count > 8)'),
    ],
)
def test_the_package_is_free_of_a_habit(is_habit, example):
    assert any(map(is_habit, ast.walk(ast.parse(example))))
    found = [
        f"{path}:{node.lineno}"
        for path, source in SOURCES.items()
        for node in ast.walk(ast.parse(source))
        if is_habit(node)
    ]
    assert found == []


def test_few_types_are_any():
    assert sum(len(re.findall(r"\bAny\b", source)) for source in SOURCES.values()) <= MOST_ANY
