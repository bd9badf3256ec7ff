"""Decompose the few operators of a traced program that ONNX has no translation for.

For that and for its type promotion, torch's exporter runs the whole program three more times with
symbolic sizes, which takes longer than the trace. Here only the operators in question run again.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.onnx._internal.fx.passes import type_promotion

Decompositions = Mapping[OpOverload, Callable[..., object]]

_MODE_BLOCKS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
"""The operators that run a graph in a mode, and how many arguments precede that graph."""
_LAYOUT_QUERIES = (torch.ops.aten.sym_stride.int, torch.ops.aten.sym_storage_offset.default)
"""A trace may read a size from these, which mean nothing in ONNX."""


@contextmanager
def decomposing_by_operator() -> Iterator[None]:
    """A block in which the exporter decomposes single operators, if the program allows that."""
    decompose_all = ExportedProgram.run_decompositions

    def decompose(program: ExportedProgram, table: Decompositions) -> ExportedProgram:
        module = program.graph_module
        # The signature knows the outputs by the names of their nodes.
        with module._set_replace_hook(program.graph_signature.get_replace_hook()):
            _inline_mode_blocks(module)
            is_done = _is_functional_in_effect(module.graph) and _decompose(module.graph, table)
        module.recompile()
        return program if is_done else decompose_all(program, dict(table))

    interpreter = type_promotion._TypePromotionInterpreter
    promote_and_run = interpreter.run_node

    def run_node(self: type_promotion._TypePromotionInterpreter, node: Node) -> object:
        rule = type_promotion.get_type_promotion_rule(node, self.type_promotion_table)
        if node.op == "call_function" and rule is None and "val" in node.meta:
            return node.meta["val"]
        return promote_and_run(self, node)

    with (
        mock.patch.object(ExportedProgram, "run_decompositions", decompose),
        mock.patch.object(interpreter, "run_node", run_node),
    ):
        yield


def _splice(node: Node, inner: Graph, arguments: Sequence[object]) -> None:
    """Replace `node` with a copy of the graph `inner`, which gets these arguments."""
    graph = node.graph
    given = dict(zip(inner.find_nodes(op="placeholder"), arguments, strict=True))
    with graph.inserting_before(node):
        result = graph.graph_copy(inner, given)  # type: ignore[arg-type]
    if isinstance(result, Node):
        replacements = {node: result}
    else:
        assert all(item.target is operator.getitem for item in node.users)
        replacements = {item: result[item.args[1]] for item in node.users}  # type: ignore[index, misc]
    for old, new in replacements.items():
        if new not in arguments and "val" in old.meta:
            new.meta["val"] = old.meta["val"]  # Later nodes know its sizes by these symbols.
        old.replace_all_uses_with(new)
    for old in dict.fromkeys([*replacements, node]):
        graph.erase_node(old)


def _inline_mode_blocks(module: GraphModule) -> None:
    """Inline the blocks that switch gradients, or switch autocast off. Neither changes a result."""
    for node in list(module.graph.nodes):
        place = _MODE_BLOCKS.get(getattr(node.target, "__name__", ""))
        if place is None or (place > 1 and node.args[2]):
            continue
        reference = node.args[place]
        block = getattr(module, reference.target)
        _inline_mode_blocks(block)
        if not block.graph.find_nodes(op="get_attr"):
            _splice(node, block.graph, node.args[place + 1 :])
            module.graph.erase_node(reference)
            delattr(module, reference.target)


def _writes_in_place(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _out_of_place(node: Node) -> OpOverload | None:
    """The operator that returns what this node writes into its first argument, if there is one."""
    assert isinstance(node.target, OpOverload)
    name = node.target.overloadpacket.__name__
    if node.target.namespace != "aten" or not name.endswith("_"):
        return None
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    return getattr(packet, node.target._overloadname, None)


def _is_functional_in_effect(graph: Graph) -> bool:
    """Whether the graph has no subgraph, and sees each write in place only in that node's result.

    Such a write can simply return a new tensor. One into a view whose base is read later cannot.
    """
    places = {node: place for place, node in enumerate(graph.nodes)}
    sharing: dict[StorageWeakRef, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "get_attr":
            return False
        value = node.meta.get("val")
        aliases = []
        if isinstance(value, Tensor):
            aliases = sharing[StorageWeakRef(value.untyped_storage())]
        if _writes_in_place(node) and node.target is not torch.ops.aten.detach_.default:
            is_seen = any(places[user] > places[node] for one in aliases for user in one.users)
            is_input = any(one.op == "placeholder" for one in aliases)
            if is_seen or is_input or node.args[0] not in aliases or not _out_of_place(node):
                return False
        aliases.append(node)
    return True


def _is_composite_view(target: OpOverload) -> bool:
    """Whether an operator, such as `reshape`, stands for others and may return its own input."""
    if target is torch.ops.aten.batch_norm.default:  # It has a translation of its own.
        return False
    is_composite = target.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    may_alias = any(argument.alias_info for argument in target._schema.arguments)
    return is_composite and (may_alias or torch.Tag.maybe_aliasing_or_mutating in target.tags)


def _decompose(graph: Graph, table: Decompositions) -> bool:
    """Replace the graph's writes in place, its composite views, and the operators in `table`.

    Returns False at an operator that cannot be decomposed by itself. The graph stays valid.
    """
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:  # It only asserts something.
            graph.erase_node(node)
    mode = detect_fake_mode([node.meta.get("val") for node in graph.find_nodes(op="placeholder")])
    assert mode is not None
    for node in list(graph.nodes):
        if not isinstance(node.target, OpOverload):
            continue
        if _writes_in_place(node):
            node.target = _out_of_place(node)
            dtypes = {getattr(one.meta["val"], "dtype", None) for one in node.all_input_nodes}
            if len(dtypes) == 1 and node.target not in table:
                continue
        elif node.target not in table and not _is_composite_view(node.target):
            continue
        with mode, enable_python_dispatcher():
            inner = _traced_alone(node, table)
        if any(one.op == "get_attr" or one.target in _LAYOUT_QUERIES for one in inner.nodes):
            return False
        _splice(node, inner, node.all_input_nodes)
    return True


def _traced_alone(node: Node, table: Decompositions) -> Graph:
    """The graph of simpler operators that computes a node from its `all_input_nodes`."""
    inputs = node.all_input_nodes

    def compute(*values: object) -> object:
        given = dict(zip(inputs, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)  # type: ignore[arg-type]
        assert callable(node.target)
        result = node.target(*args, **kwargs)
        # A write in place had kept its tensor's type.
        return result.to(node.meta["val"].dtype) if isinstance(result, Tensor) else result

    return make_fx(compute, table)(*(one.meta["val"] for one in inputs)).graph
