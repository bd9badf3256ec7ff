"""Quantise the heavy layers of an exported model to 8-bit integers, with onnxruntime's quantiser.

The result has standard QuantizeLinear and DequantizeLinear pairs, which a runtime fuses into
integer operators. Activations are unsigned and have one scale each. Weights are signed and have a
scale for each output channel. A graph's values are known by their names.

Shapes: G groups, O outputs of a group, K inputs of an output, S samples.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maskrcnn_benchmark.export.runtime import Session, Tensors
from maskrcnn_benchmark.utils.imports import import_extra

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

Image = NDArray[np.uint8]

MOST_STEPS = 64
"""The largest size of a weight, in steps of its scale.

A CPU without VNNI adds two products in 16 bits, and 2 * 255 * 64 fits where 65 would not.
"""
_LAYERS = ("Conv", "Gemm", "MatMul")
_BETWEEN_LAYERS = {"Relu": 1, "MaxPool": 1, "Resize": 1, "Slice": 1, "Add": 2}
"""The other operators that run on integers, if this many of their first inputs do already."""
_VALUES_PER_IMAGE = 4096
"""How many values of each activation are sampled from each image."""
_PATCHES_PER_IMAGE = 128
"""How many input vectors of each layer are sampled from each image."""
_MOST_BIAS = 2**30
"""The largest size of a bias, in steps of a layer's sums, which have 32 bits."""
_BLOCK = 576
"""Rounding errors are made up for within blocks of this many inputs: 64 channels of 3x3."""
_DAMPING = 0.01
"""The share of the mean variance that is added to each input's, to keep the solution stable."""


class Moments:
    """The statistics of a layer's inputs, with which its weights are rounded at the least harm.

    Weights are rounded one input at a time, and those that remain make up for each error as far as
    their inputs are correlated with that one (Frantar et al., GPTQ, 2022). The bias takes the mean
    error.
    """

    def __init__(self) -> None:
        self.count = 0
        self.sums = torch.zeros(())
        self.products: dict[int, Tensor] = {}
        """For each block of inputs, the sums of the products of all its pairs."""

    def add(self, inputs: Tensor) -> None:
        """Add samples [G, S, K] of the layer's inputs to the statistics."""
        self.count += inputs.shape[1]
        self.sums = self.sums + inputs.sum(1)
        for n, block in enumerate(inputs.split(_BLOCK, 2)):
            self.products[n] = (block.mT @ block).add_(self.products.get(n, 0))

    def are_live(self) -> Tensor:
        """Mark the inputs [G, K] that were ever other than zero."""
        return torch.cat([block.diagonal(0, 1, 2) for block in self.products.values()], 1) > 0

    def rounded(self, weights: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Round `weights` [G, O, K] to multiples of `steps` [G, O].

        Returns the rounded weights, and what to add to the bias [G, O].
        """
        means = self.sums / self.count
        exact = (weights / steps[..., None]).split(_BLOCK, 2)
        blocks = []
        for n, (block, mean) in enumerate(zip(exact, means.double().split(_BLOCK, 1), strict=True)):
            squares = self.products[n].double() / self.count
            covariance = squares - mean[:, :, None] * mean[:, None]
            variances = covariance.diagonal(0, 1, 2)
            variances += _DAMPING * variances.mean(1, keepdim=True).abs()
            # This term covers the sums' own rounding, where an input hardly varies.
            variances += 1e-4 * squares.diagonal(0, 1, 2) + 1e-20
            blocks.append(_round_with_compensation(block, covariance))
        result = torch.cat(blocks, 2) * steps[..., None]
        return result, ((weights - result) @ means[..., None])[..., 0]


def _round_with_compensation(exact: Tensor, covariance: Tensor) -> Tensor:
    """Round `exact` [G, O, K] to whole numbers, each of which makes up for the errors so far.

    The order is from the last input to the first. `covariance` [G, K, K] is that of the inputs.
    """
    factor = torch.linalg.cholesky(covariance)
    shares = (factor / factor.diagonal(0, 1, 2)[:, None]).mT.float().contiguous()
    exact = exact.mT.contiguous()
    errors = torch.zeros_like(exact)
    for k in reversed(range(exact.shape[1])):
        weights = exact[:, k : k + 1]
        wanted = weights.baddbmm(shares[:, k : k + 1, k + 1 :], errors[:, k + 1 :])
        errors[:, k : k + 1] = weights - wanted.round_().clamp_(-MOST_STEPS, MOST_STEPS)
    return (exact - errors).round().mT


def _attributes(node: "NodeProto") -> dict[str, Any]:
    """Return a node's attributes as Python values, by name."""
    helper = import_extra("onnx", "export").helper
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def _output_axis(layer: "NodeProto") -> int:
    """Return the axis of the layer's weights that counts its outputs."""
    return 0 if layer.op_type == "Conv" or _attributes(layer).get("transB") else 1


def _feature_names(graph: "GraphProto") -> set[str]:
    """Return the names of the values that a later layer reads, other than as the place of a box.

    The outputs of a head's last layer are not among them, nor is anything that decodes those.
    """
    floats = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == 1}
    features: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in (*_LAYERS, "ConvTranspose"):
            features.add(node.input[0])
        elif features.intersection(node.output):
            is_sampling = node.op_type in ("RoiAlign", "GridSample")
            features |= floats.intersection(node.input[:1] if is_sampling else node.input)
    return features


def _clipped_range(values: Tensor, lowest: float, highest: float) -> tuple[float, float, float]:
    """Narrow a range so that clipping and 8-bit rounding give `values` the least squared error.

    Returns the new ends, and that error relative to the squared median value, which a few outlying
    channels do not move.
    """
    values = values[values != 0]
    if not len(values):
        return lowest, highest, 0

    def squared_error(share: float) -> float:
        """Return the mean squared error if the range is narrowed to this share of it."""
        clipping = (values - values.clamp(share * lowest, share * highest)).square().mean()
        return float(clipping) + (share * (highest - lowest) / 255) ** 2 / 12

    share = min(np.linspace(1, 0.5, 11).tolist(), key=squared_error)
    relative_error = squared_error(share) / float(values.abs().median()) ** 2
    return share * lowest, share * highest, relative_error


class Quantiser:
    """Calibrates a float32 ONNX model on RGB images. Each call then makes an int8 model of it."""

    def __init__(self, proto: "ModelProto", images: Iterable[Image]) -> None:
        """Find the layers to quantise, calibrate them on the images, and round their weights."""
        self._onnx = import_extra("onnx", "export")
        self._proto: ModelProto = self._onnx.shape_inference.infer_shapes(proto)
        graph = self._proto.graph
        for number, node in enumerate(graph.node):
            node.name = f"{node.op_type}_{number}"
        self._initializers = {value.name: value for value in graph.initializer}
        self._features = _feature_names(graph)
        self._rng = np.random.default_rng(0)
        self.layers = [node for node in graph.node if self._is_inner_layer(node)]
        """The layers that can run on integers, in the graph's order."""
        self._ranges: dict[str, tuple[float, float]] = {}
        """The lowest and the highest value that each activation is quantised to."""
        self._noise: dict[str, float] = {}
        """The relative error that quantising gives each activation."""
        moments = self._calibrate(images)
        self.layers = [layer for layer in self.layers if layer.input[0] in self._ranges]
        self._steps: dict[str, Tensor] = {}
        """The scale of each output channel, by the name of the weights."""
        self._rounded: dict[str, tuple[Tensor, Tensor]] = {}
        """The rounded weights and what to add to their bias, by the name of the weights."""
        for name in {layer.input[1] for layer in self.layers}:
            sharing = [layer for layer in self.layers if layer.input[1] == name]
            self._round_weights(sharing, moments[name])

    def _is_inner_layer(self, node: "NodeProto") -> bool:
        """Whether a node is a layer with stored weights whose output a later layer reads."""
        if node.op_type not in _LAYERS or not set(node.input[1:]) <= self._initializers.keys():
            return False
        rank = len(self._initializers[node.input[1]].dims)
        return node.output[0] in self._features and rank == (4 if node.op_type == "Conv" else 2)

    def _stored_tensor(self, name: str) -> Tensor:
        """Return a copy of the graph's weights or bias of this name."""
        return torch.tensor(self._onnx.numpy_helper.to_array(self._initializers[name]))

    def _integer_nodes(self, layers: Sequence["NodeProto"]) -> list["NodeProto"]:
        """Return these layers, and the nodes after them that can then stay on integers too."""
        names = {layer.name for layer in layers}
        integers: set[str] = set()
        nodes = []
        for node in self._proto.graph.node:
            count = _BETWEEN_LAYERS.get(node.op_type, 0)
            reads_integers = count > 0 and integers.issuperset(node.input[:count])
            if node.name in names or (reads_integers and node.output[0] in self._features):
                nodes.append(node)
                integers.add(node.output[0])
        return nodes

    def _activations(self, names: Iterable[str], images: Iterable[Image]) -> Iterator[Tensors]:
        """Run the float32 model on each image, and yield its inner values of these names.

        The values of a head that gets no boxes are left out.
        """
        proto = copy.deepcopy(self._proto)
        names = sorted(names)
        proto.graph.output.extend(self._onnx.ValueInfoProto(name=name) for name in names)
        session = Session(proto.SerializeToString())
        for image in images:
            found = session(image)
            yield {name: found[name] for name in names if found[name].numel()}

    def _calibrate(self, images: Iterable[Image]) -> dict[str, Moments]:
        """Set the range of each activation, and return the moments of each weight's inputs."""
        nodes = self._integer_nodes(self.layers)
        names = {name for node in nodes for name in (node.input[0], node.output[0])}
        moments: dict[str, Moments] = defaultdict(Moments)
        samples: dict[str, list[Tensor]] = defaultdict(list)
        extremes: dict[str, list[float]] = defaultdict(list)
        for found in self._activations(names, images):
            for name, values in found.items():
                chosen = self._rng.integers(values.numel(), size=_VALUES_PER_IMAGE)
                samples[name].append(values.ravel()[chosen])
                extremes[name] += map(float, values.aminmax())
            for layer in self.layers:
                if layer.input[0] in found:
                    moments[layer.input[1]].add(self._sample_patches(layer, found[layer.input[0]]))
        for name, parts in samples.items():
            lowest, highest = min(0, *extremes[name]), max(0, *extremes[name])
            lowest, highest, noise = _clipped_range(torch.cat(parts), lowest, highest)
            self._ranges[name] = lowest, highest
            self._noise[name] = noise
        return moments

    def _sample_patches(self, layer: "NodeProto", values: Tensor) -> Tensor:
        """Draw from a layer's input some of the vectors [G, S, K] that its weights multiply."""
        count = _PATCHES_PER_IMAGE
        if layer.op_type != "Conv":
            rows = values.reshape(-1, values.shape[-1])
            return rows[self._rng.integers(len(rows), size=count)][None]
        options = _attributes(layer)
        kernel = self._initializers[layer.input[1]].dims[2:]
        top, left, bottom, right = options.get("pads", [0] * 4)
        windows = F.pad(values, (left, right, top, bottom))
        for axis, side, gap in zip((2, 3), kernel, options.get("dilations", (1, 1)), strict=True):
            windows = windows.unfold(axis, (side - 1) * gap + 1, 1)[..., ::gap]
        n, y, x = (self._rng.integers(windows.shape[axis], size=count) for axis in (0, 2, 3))
        return windows[n, :, y, x].reshape(count, options.get("group", 1), -1).transpose(0, 1)

    def _round_weights(self, sharing: Sequence["NodeProto"], moments: Moments) -> None:
        """Choose the scales of the weights that these layers share, and round the weights."""
        name = sharing[0].input[1]
        axis = _output_axis(sharing[0])
        weights = self._stored_tensor(name).transpose(0, axis)
        rows = weights.reshape(len(moments.sums), -1, weights[0].numel())
        largest = (rows.abs() * moments.are_live()[:, None]).amax(2)
        steps = (largest.ravel() / MOST_STEPS).clamp(min=1e-12)
        for layer in sharing:
            # A dead channel has next to no weights, and its bias must still fit in the sums.
            if len(layer.input) > 2:
                lowest, highest = self._ranges[layer.input[0]]
                input_step = (highest - lowest) / 255 or 1
                bias = self._stored_tensor(layer.input[2])
                steps = steps.maximum(bias.abs() / input_step / _MOST_BIAS)
        rounded, shift = moments.rounded(rows, steps.view(rows.shape[:2]))
        self._steps[name] = steps
        self._rounded[name] = rounded.reshape(weights.shape).transpose(0, axis), shift.ravel()

    def _without_noisiest(self, count: int) -> list["NodeProto"]:
        """Return the layers without the `count` in a row whose inputs suffer most from quantising.

        They are in a row because a float32 layer alone would gain little between integer ones.
        """
        noise = [self._noise[layer.input[0]] for layer in self.layers]
        start = max(range(len(noise) - count + 1), key=lambda n: sum(noise[n : n + count]))
        return self.layers[:start] + self.layers[start + count :]

    def __call__(self, float_layers: int) -> "ModelProto":
        """Return a copy of the model in which all `layers` but this many are int8."""
        from onnxruntime import quantization
        from onnxruntime.quantization.calibrate import TensorsData

        layers = self._without_noisiest(float_layers)
        names = {layer.name for layer in layers}
        proto = copy.deepcopy(self._proto)
        arrays = {}
        channel_scales = {}
        for node in proto.graph.node:
            if node.name not in names:
                continue
            name = node.input[1]
            weights, shift = self._rounded[name]
            node.input[1] = f"{name}/rounded"
            arrays[node.input[1]] = weights
            channel_scales[node.input[1]] = [
                {"axis": _output_axis(node), "scale": step, "zero_point": np.int8(0)}
                for step in self._steps[name].numpy()
            ]
            if node.op_type != "MatMul":
                bias = self._stored_tensor(node.input[2]) if len(node.input) > 2 else 0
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
            op_types_to_quantize=[*_LAYERS, *_BETWEEN_LAYERS],
            extra_options={"TensorQuantOverrides": channel_scales},
        )
        result = quantiser.quantize_model()
        quantiser.model.topological_sort()
        del result.graph.value_info[:]
        result.producer_name = self._proto.producer_name
        result.producer_version = self._proto.producer_version
        return result
