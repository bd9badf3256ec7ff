"""Quantise the heavy layers of an exported model to 8-bit integers, with onnxruntime's quantiser.

The result has standard QuantizeLinear and DequantizeLinear pairs, which a runtime fuses into
integer operators. Activations are unsigned and have one scale each. Weights are signed and have a
scale for each output channel. Nodes are `onnx.NodeProto`s, and values are known by their names.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.export.rounding import MOST_STEPS, Moments
from maskrcnn_benchmark.export.runtime import Session, Tensors
from maskrcnn_benchmark.utils.imports import import_extra

_LAYERS = ("Conv", "Gemm", "MatMul")
_BETWEEN = {"Relu": 1, "MaxPool": 1, "Resize": 1, "Slice": 1, "Add": 2}
"""What else runs on integers, if this many of its first inputs are integers already."""
_VALUES, _PATCHES = 4096, 128
"""How many values of an activation, and how many inputs of a layer, are drawn from each image."""
_MOST_BIAS = 2**30
"""In steps of a layer's sums, which have 32 bits."""


def _attributes(node: Any) -> dict[str, Any]:
    helper = import_extra("onnx", "export").helper
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def _output_axis(layer: Any) -> int:
    """The axis of the layer's weights that counts its outputs."""
    return 0 if layer.op_type == "Conv" or _attributes(layer).get("transB") else 1


def _features(graph: Any) -> set[str]:
    """The values that a later layer reads, other than as the place of a box.

    The outputs of a head's last layer are not among them, nor is anything that decodes those.
    """
    floats = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == 1}
    features = set[str]()
    for node in reversed(graph.node):
        if node.op_type in (*_LAYERS, "ConvTranspose"):
            features.add(node.input[0])
        elif features.intersection(node.output):
            is_sampling = node.op_type in ("RoiAlign", "GridSample")
            features |= floats.intersection(node.input[:1] if is_sampling else node.input)
    return features


def _clipped_range(values: Tensor, lowest: float, highest: float) -> tuple[float, float, float]:
    """The ends at which clipping and rounding do `values` the least squared harm, and that harm.

    It is relative to the median value, which a few outlying channels do not move.
    """
    values = values[values != 0]
    if not len(values):
        return lowest, highest, 0

    def harm(share: float) -> float:
        clipping = (values - values.clamp(share * lowest, share * highest)).square().mean()
        return float(clipping) + (share * (highest - lowest) / 255) ** 2 / 12

    share = min(np.linspace(1, 0.5, 11).tolist(), key=harm)
    return share * lowest, share * highest, harm(share) / float(values.abs().median()) ** 2


class Quantiser:
    """Calibrates a float32 `onnx.ModelProto` on RGB images, and then makes int8 models of it."""

    def __init__(self, proto: Any, images: Iterable[NDArray[np.uint8]]) -> None:
        self._onnx = import_extra("onnx", "export")
        self._proto = self._onnx.shape_inference.infer_shapes(proto)
        graph = self._proto.graph
        for number, node in enumerate(graph.node):
            node.name = f"{node.op_type}_{number}"
        self._stored = {value.name: value for value in graph.initializer}
        self._features, self._rng = _features(graph), np.random.default_rng(0)
        self.layers = list(filter(self._is_inner_layer, graph.node))
        """Those that can run on integers, in the graph's order."""
        self._ranges: dict[str, tuple[float, float]] = {}
        self._noise: dict[str, float] = {}
        moments = self._calibrate(images)
        self.layers = [layer for layer in self.layers if layer.input[0] in self._ranges]
        self._steps: dict[str, Tensor] = {}
        self._rounded: dict[str, tuple[Tensor, Tensor]] = {}
        for name in {layer.input[1] for layer in self.layers}:
            self._round([layer for layer in self.layers if layer.input[1] == name], moments[name])

    def _is_inner_layer(self, node: Any) -> bool:
        if node.op_type not in _LAYERS or not set(node.input[1:]) <= self._stored.keys():
            return False
        rank = len(self._stored[node.input[1]].dims)
        return node.output[0] in self._features and rank == (4 if node.op_type == "Conv" else 2)

    def _tensor(self, name: str) -> Tensor:
        return torch.tensor(self._onnx.numpy_helper.to_array(self._stored[name]))

    def _integer_nodes(self, layers: Sequence[Any]) -> list[Any]:
        names, integers, nodes = {layer.name for layer in layers}, set[str](), []
        for node in self._proto.graph.node:
            count = _BETWEEN.get(node.op_type, 0)
            follows = count and integers.issuperset(node.input[:count])
            if node.name in names or (follows and node.output[0] in self._features):
                nodes.append(node)
                integers.add(node.output[0])
        return nodes

    def _observed(self, names: Iterable[str], images: Iterable[Any]) -> Iterator[Tensors]:
        """These inner values for each image, but for those of a head that gets no boxes."""
        proto, names = copy.deepcopy(self._proto), sorted(names)
        proto.graph.output.extend(self._onnx.ValueInfoProto(name=name) for name in names)
        for found in map(Session(proto.SerializeToString()), images):
            yield {name: found[name] for name in names if found[name].numel()}

    def _calibrate(self, images: Iterable[NDArray[np.uint8]]) -> dict[str, Moments]:
        """Set the range of each activation, and give the moments of each weight's inputs."""
        nodes = self._integer_nodes(self.layers)
        names = {name for node in nodes for name in (node.input[0], node.output[0])}
        moments = defaultdict[str, Moments](Moments)
        drawn, ends = defaultdict[str, list[Tensor]](list), defaultdict[str, list[float]](list)
        for found in self._observed(names, images):
            for name, values in found.items():
                drawn[name].append(values.ravel()[self._rng.integers(values.numel(), size=_VALUES)])
                ends[name] += map(float, values.aminmax())
            for layer in self.layers:
                if layer.input[0] in found:
                    moments[layer.input[1]].add(self._patches(layer, found[layer.input[0]]))
        for name, parts in drawn.items():
            lowest, highest = min(0, *ends[name]), max(0, *ends[name])
            lowest, highest, self._noise[name] = _clipped_range(torch.cat(parts), lowest, highest)
            self._ranges[name] = lowest, highest
        return moments

    def _patches(self, layer: Any, values: Tensor) -> Tensor:
        """Some of the vectors that the weights are multiplied with, [groups, samples, inputs]."""
        if layer.op_type != "Conv":
            rows = values.reshape(-1, values.shape[-1])
            return rows[self._rng.integers(len(rows), size=_PATCHES)][None]
        options, kernel = _attributes(layer), self._stored[layer.input[1]].dims[2:]
        top, left, bottom, right = options.get("pads", [0] * 4)
        windows = F.pad(values, (left, right, top, bottom))
        for axis, side, gap in zip((2, 3), kernel, options.get("dilations", (1, 1)), strict=True):
            windows = windows.unfold(axis, (side - 1) * gap + 1, 1)[..., ::gap]
        n, y, x = (self._rng.integers(windows.shape[axis], size=_PATCHES) for axis in (0, 2, 3))
        return windows[n, :, y, x].reshape(_PATCHES, options.get("group", 1), -1).transpose(0, 1)

    def _round(self, sharing: Sequence[Any], moments: Moments) -> None:
        """Round the weights that these layers share."""
        name, axis = sharing[0].input[1], _output_axis(sharing[0])
        weights = self._tensor(name).transpose(0, axis)
        rows = weights.reshape(len(moments.sums), -1, weights[0].numel())
        largest = (rows.abs() * moments.are_live()[:, None]).amax(2)
        # A dead channel has next to no weights, and its bias must still fit in the sums.
        steps = (largest.ravel() / MOST_STEPS).clamp(min=1e-12)
        for layer in (layer for layer in sharing if len(layer.input) > 2):
            lowest, highest = self._ranges[layer.input[0]]
            unit = (highest - lowest) / 255 or 1
            steps = steps.maximum(self._tensor(layer.input[2]).abs() / unit / _MOST_BIAS)
        rounded, shift = moments.rounded(rows, steps.view(rows.shape[:2]))
        self._steps[name] = steps
        self._rounded[name] = rounded.reshape(weights.shape).transpose(0, axis), shift.ravel()

    def _without_noisiest(self, count: int) -> list[Any]:
        """The layers but for a run of `count`. One alone would gain little between integer ones."""
        noise = [self._noise[layer.input[0]] for layer in self.layers]
        start = max(range(len(noise) - count + 1), key=lambda n: sum(noise[n : n + count]))
        return self.layers[:start] + self.layers[start + count :]

    def __call__(self, float_layers: int) -> Any:
        """An `onnx.ModelProto` in which all `layers` but this many are int8."""
        from onnxruntime import quantization
        from onnxruntime.quantization.calibrate import TensorsData

        layers = self._without_noisiest(float_layers)
        proto, names = copy.deepcopy(self._proto), {layer.name for layer in layers}
        arrays, grids = {}, {}
        for node in (node for node in proto.graph.node if node.name in names):
            weights, shift = self._rounded[name := node.input[1]]
            node.input[1] = f"{name}/rounded"
            arrays[node.input[1]] = weights
            grids[node.input[1]] = [
                {"axis": _output_axis(node), "scale": step, "zero_point": np.int8(0)}
                for step in self._steps[name].numpy()
            ]
            if node.op_type != "MatMul":
                bias = self._tensor(node.input[2]) if len(node.input) > 2 else 0
                node.input[2:] = [f"{node.name}/bias"]
                arrays[node.input[2]] = bias + shift
        from_array = self._onnx.numpy_helper.from_array
        proto.graph.initializer.extend(from_array(v.numpy(), name) for name, v in arrays.items())
        ranges = {name: tuple(map(np.float32, ends)) for name, ends in self._ranges.items()}
        quantiser = quantization.QDQQuantizer(
            proto,
            per_channel=True,
            reduce_range=True,
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QUInt8,
            tensors_range=TensorsData(quantization.CalibrationMethod.MinMax, ranges),
            nodes_to_quantize=[node.name for node in self._integer_nodes(layers)],
            nodes_to_exclude=[],
            op_types_to_quantize=[*_LAYERS, *_BETWEEN],
            extra_options={"TensorQuantOverrides": grids},
        )
        result = quantiser.quantize_model()
        quantiser.model.topological_sort()
        del result.graph.value_info[:]
        result.producer_name = self._proto.producer_name
        result.producer_version = self._proto.producer_version
        return result
