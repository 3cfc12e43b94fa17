"""Runs FINN's hardware layers from their attributes, with or without FINN.

A stream has no shape, so an input may have any shape of the right size. Integers are exact at any
width up to 2^53: those past 2^24 travel from layer to layer in float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from qonnx.core.datatype import DataType

from qonnx_ext.graph.values import Shape, attribute, input_of, static_shape
from qonnx_ext.verification.kernels.common import (
    EXACT_IN_FLOAT32,
    Kernel,
    discrete_type,
    largest,
    remembering,
    required,
)
from qonnx_ext.verification.kernels.image_nodes import padded, sliding_windows
from qonnx_ext.verification.kernels.threshold_search import ThresholdSearch
from qonnx_ext.verification.roles import has_fused_thresholds, layer_name, outputs_of, role_of

# What a layer does: the shapes in which it reads its first inputs, and a function from all its
# inputs to its output, or to a list of them.
Behaviour = tuple[list[Shape], Callable[..., Any]]
_Binary = Callable[[np.ndarray, np.ndarray], np.ndarray]

_OPERATIONS: dict[str, _Binary] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "AbsDiff": lambda left, right: np.abs(left - right),
}
_INTEGER_DATATYPES = ("INT", "UINT", "BINARY", "BIPOLAR", "TERNARY")


def layer_kernel(node: ir.Node, any_batch: bool) -> Kernel | None:
    """Make the kernel of a hardware layer, or return None if the layer is left to FINN's own Python."""
    behaviour = _BEHAVIOURS.get(layer_name(node) or "")
    if role_of(node) in _OPERATIONS:
        behaviour = _elementwise
    elif layer_name(node) == "Pool" and role_of(node) in ("MaxPool", "ReduceSum", "QuantAvgPool2d"):
        behaviour = _pool
    if behaviour is None:
        return None
    input_shapes, compute = behaviour(node)
    input_shapes = [(-1, *shape[1:]) if any_batch else shape for shape in input_shapes]
    declared_shapes = [static_shape(value) for value in outputs_of(node)]

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = [x if x.dtype in (np.float32, np.float64) else _as_floats(x) for x in operands]
        streams = [x.reshape(shape) for x, shape in zip(inputs, input_shapes)]
        results = compute(*streams, *inputs[len(streams) :])
        return [
            x.reshape(shape) if shape and math.prod(shape) == x.size else x
            for x, shape in zip(results if isinstance(results, list) else [results], declared_shapes)
        ]

    return run


def computes_on_integers(node: ir.Node) -> bool:
    """Tell whether this is a hardware layer with only integer datatypes, which rounds nothing."""
    names = [name for name in node.attributes if name.lower().endswith(("datatype", "_dtype"))]
    are_integer = [str(attribute(node, name)).startswith(_INTEGER_DATATYPES) for name in names]
    return bool(layer_name(node) and names) and all(are_integer)


def _as_floats(integers: np.ndarray) -> np.ndarray:
    """Convert to the narrowest float type that holds them exactly."""
    return integers.astype(np.float32 if largest(integers) <= EXACT_IN_FLOAT32 else np.float64, copy=False)


def _vectors(node: ir.Node, width: int) -> Shape:
    return (*attribute(node, "numInputVectors", (1,)), width)


# Layers that compute


def _activation(node: ir.Node) -> _Binary:
    """Make the function from values and their thresholds to the layer's output."""
    search = remembering(ThresholdSearch)
    is_bipolar = attribute(node, "outputDataType") == "BIPOLAR"
    bias = np.float32(0 if is_bipolar and has_fused_thresholds(node) else attribute(node, "ActVal", 0))

    def activate(x: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        levels = search(thresholds).count(x, axis=-1)
        levels += bias
        return 2 * levels - 1 if is_bipolar else levels

    return activate


def _weighted_sums(node: ir.Node, terms: int, multiply: _Binary) -> Callable[..., np.ndarray]:
    """Make what MVAU and VVAU share.

    With one-bit operands, both count matches instead of adding products.
    """
    is_xnor = bool(attribute(node, "binaryXnorMode"))
    is_bipolar = attribute(node, "inputDataType") == attribute(node, "weightDataType") == "BIPOLAR"
    activate = _activation(node) if has_fused_thresholds(node) else None
    is_exact = computes_on_integers(node)
    accumulator = discrete_type(attribute(node, "accDataType", "FLOAT32"))
    summed_axes = -2 if layer_name(node) == "MVAU" else (1, 2, 3)
    largest_gain = remembering(lambda weights: largest(np.abs(weights).sum(summed_axes, np.float64)))

    def compute(x: np.ndarray, weights: np.ndarray, *thresholds: np.ndarray) -> np.ndarray:
        if is_xnor:
            x, weights = 2 * x - 1, 2 * weights - 1
        if is_exact and largest(x) * largest_gain(weights) > EXACT_IN_FLOAT32:
            x, weights = x.astype(np.float64), weights.astype(np.float64)
        sums = multiply(x, weights)
        if is_xnor or is_bipolar:
            sums = (sums + terms) / 2
        if activate:  # without thresholds, the sums are an output, and are checked as one
            return activate(accumulator.wrapped(sums) if accumulator and is_exact else sums, thresholds[0])
        return sums if sums.dtype == np.float32 else _as_floats(sums)

    return compute


def _mvau(node: ir.Node) -> Behaviour:
    width, height = required(node, "MW"), required(node, "MH")

    def multiply(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if weights.shape[-2:] != (width, height):
            raise ValueError(f"its weights have shape {list(weights.shape)}, and not {[width, height]}")
        if weights.size > width * height:  # they are a stream too
            return x @ weights
        return (x.reshape(-1, width) @ weights.reshape(width, height)).reshape(*x.shape[:-1], height)

    return [_vectors(node, width)], _weighted_sums(node, width, multiply)


def _vvau(node: ir.Node) -> Behaviour:
    channels, terms = required(node, "Channels"), math.prod(required(node, "Kernel"))
    # The layer takes a window for PE channels at a time. A ConvolutionInputGenerator before it
    # gives that order in hardware, and all channels at a time here.
    pe = channels if role_of(input_of(node).producer()) == "Im2Col" else required(node, "PE")

    def multiply(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        taps = np.ascontiguousarray(weights.reshape(channels // pe, pe, terms).transpose(0, 2, 1))
        sums = np.einsum("nftp,ftp->nfp", x.reshape(-1, *taps.shape), taps)  # pixel, fold, term, PE
        return sums.reshape(*x.shape[:-1], channels)

    return [(1, *required(node, "Dim"), terms * channels)], _weighted_sums(node, terms, multiply)


def _pool(node: ir.Node) -> Behaviour:
    pixels = (attribute(node, "BatchSize", 1), *required(node, "OutImgDims"))
    shape = (*pixels, math.prod(required(node, "KernelSize")), required(node, "Channels"))
    if role_of(node) == "MaxPool":
        return [shape], lambda x: x.max(axis=-2)
    if role_of(node) == "ReduceSum":
        return [shape], lambda x: _sum(node, x, -2)
    # The hardware shifts by this, whatever the datatypes imply.
    divisor = 2 ** attribute(node, "Size", 1)
    is_unsigned = str(attribute(node, "InputDataType")).startswith(("UINT", "BINARY"))
    accumulator = discrete_type(f"{'UINT' if is_unsigned else 'INT'}{attribute(node, 'AccumBits') or 64}")
    assert accumulator is not None
    return [shape], lambda x: np.floor(accumulator.wrapped(_sum(node, x, -2)) / divisor)


def _streaming_max_pool(node: ir.Node) -> Behaviour:
    """Describe the max pool of FINN's main, whose windows tile the image."""
    shape, kernel = _image_shape(node), required(node, "PoolDim")
    bottom, right = (-size % span if attribute(node, "CeilMode") else 0 for size, span in zip(shape[1:3], kernel))

    def compute(image: np.ndarray) -> np.ndarray:
        windows = sliding_windows(node, padded(node, image, (0, 0, bottom, right), -np.inf), kernel, kernel, (1, 1))
        return windows.reshape(*windows.shape[:3], -1, shape[-1]).max(axis=3)

    return [shape], compute


def _global_acc_pool(node: ir.Node) -> Behaviour:
    shape = _vectors(node, required(node, "NumChannels"))
    image_axes = tuple(range(1, len(shape) - 1))
    return [shape], lambda x: np.expand_dims(_sum(node, x, image_axes), image_axes)


def _sum(node: ir.Node, data: np.ndarray, axes: int | tuple[int, ...]) -> np.ndarray:
    sums = data.sum(axes, np.float64)
    return _as_floats(sums) if computes_on_integers(node) else sums.astype(np.float32)


def _elementwise(node: ir.Node) -> Behaviour:
    """Describe the Elementwise layers, and the older AddStreams, StreamingEltwise and ChannelwiseOp."""
    operation, is_exact = _OPERATIONS[role_of(node)], computes_on_integers(node)

    def compute(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        result = operation(left, right)
        if not is_exact:
            return result.astype(np.float32, copy=False)
        return result if largest(result) < EXACT_IN_FLOAT32 else operation(left.astype(np.float64), right)

    if node.op_type.startswith("Elementwise"):
        left, right, out = (required(node, f"{side}_shape") for side in ("lhs", "rhs", "out"))
        if math.prod(np.broadcast_shapes(left, right)) != math.prod(out):
            raise ValueError(f"its inputs of shapes {left} and {right} do not give the shape {out}")
        return [left, right], compute
    shape = _vectors(node, required(node, "NumChannels"))
    return [shape, (-1,) if layer_name(node) == "ChannelwiseOp" else shape], compute


def _requant(node: ir.Node) -> Behaviour:
    datatype = DataType[required(node, "outputDataType")]
    low, high = datatype.min(), datatype.max()
    if attribute(node, "narrow"):
        low, high = (low + 1, high) if datatype.signed() else (low, high - 1)

    def compute(x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return np.floor(x * scale + bias + 0.5).clip(low, high).astype(np.float32, copy=False)

    return [_vectors(node, required(node, "NumChannels")), (-1,), (-1,)], compute


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x.astype(np.float64) - x.max(axis=-1, keepdims=True))
    return (powers / powers.sum(axis=-1, keepdims=True)).astype(np.float32)


def _layer_norm(x: np.ndarray, epsilon: float) -> np.ndarray:
    deviation = np.sqrt(x.var(-1, np.float64, keepdims=True) + epsilon)
    return ((x - x.mean(-1, np.float64, keepdims=True)) / deviation).astype(np.float32)


def _label_select(node: ir.Node) -> Behaviour:
    """Describe LabelSelect, which puts the earlier of two equal scores first."""
    shape, count = _vectors(node, required(node, "Labels")), required(node, "K")
    return [shape], lambda x: np.argsort(-x, kind="stable")[..., :count].astype(np.float32)


# Layers that only move data


def _convolution_input_generator(node: ir.Node) -> Behaviour:
    shape = (1, *required(node, "IFMDim"), required(node, "IFMChannels"))
    kernel, stride = required(node, "ConvKernelDim"), required(node, "Stride")
    dilation = attribute(node, "Dilation", (1, 1))
    return [shape], lambda image: sliding_windows(node, image, kernel, stride, dilation)


def _image_shape(node: ir.Node) -> Shape:
    return (1, *required(node, "ImgDim"), required(node, "NumChannels"))


def _pixel_padding(node: ir.Node) -> Behaviour:
    down, across = required(node, "Stride")

    def compute(image: np.ndarray) -> np.ndarray:
        batch, height, width, channels = image.shape
        spread = np.zeros((batch, (height - 1) * down + 1, (width - 1) * across + 1, channels), image.dtype)
        spread[:, ::down, ::across] = image
        return spread

    return [_image_shape(node)], compute


def _concat(node: ir.Node) -> Behaviour:
    widths = attribute(node, "ChannelsPerStream") or required(node, "ElemsPerStream")  # as on FINN's main
    shapes = [_vectors(node, width) for width, _ in zip(widths, node.inputs, strict=True)]
    return shapes, lambda *streams: np.concatenate(streams, axis=-1)


def _split(node: ir.Node) -> Behaviour:
    ends = np.cumsum(required(node, "ChannelsPerStream"))
    return [_vectors(node, ends[-1])], lambda x: np.split(x, ends[:-1], axis=-1)


def _lookup(rows: np.ndarray, table: np.ndarray) -> np.ndarray:
    if rows.min() < 0:
        raise ValueError("it reads a negative index")
    return table[rows.astype(np.intp)]


def _shuffle(node: ir.Node) -> Behaviour:
    perm, shape = required(node, "perm"), required(node, "out_shape")
    return [required(node, "transpose_in_shape")], lambda x: x.transpose(perm).reshape(shape)


def _inner_shuffle(node: ir.Node) -> Behaviour:
    shape = attribute(node, "transpose_in_shape") or required(node, "in_shape")  # as on Xilinx dev
    return [shape], lambda x: x.swapaxes(-2, -1)


def _upsample(node: ir.Node) -> Behaviour:
    if "IFMDim" in node.attributes:  # FINN's main has only square images and signals
        sizes = required(node, "IFMDim"), required(node, "OFMDim")
        source, target = ((size, 1 if attribute(node, "DimMode", 0) else size) for size in sizes)
    else:
        source, target = ((required(node, f"H{end}"), required(node, f"W{end}")) for end in "IO")
    rows, columns = (np.arange(new) * old // new for old, new in zip(source, target))
    return [(-1, *source, required(node, "NumChannels"))], lambda x: x[:, rows[:, None], columns]


def _crop(node: ir.Node) -> Behaviour:
    _, height, width, channels = _image_shape(node)
    top, left, bottom, right = (required(node, f"Crop{side}") for side in ("North", "West", "South", "East"))
    height = max(height, 1)  # a signal's is 0
    return [(-1, height, width, channels)], lambda x: x[:, top : height - bottom, left : width - right]


_BEHAVIOURS: dict[str, Callable[[ir.Node], Behaviour]] = {
    "MVAU": _mvau,
    "VVAU": _vvau,
    "Thresholding": lambda node: ([_vectors(node, required(node, "NumChannels"))], _activation(node)),
    "Requant": _requant,
    "StreamingMaxPool": _streaming_max_pool,
    "GlobalAccPool": _global_acc_pool,
    "HWSoftmax": lambda node: ([required(node, "ifm_dim")], _softmax),
    "LayerNorm": lambda node: (
        [required(node, "ifm_dim")],
        functools.partial(_layer_norm, epsilon=required(node, "epsilon")),
    ),
    "LabelSelect": _label_select,
    "ConvolutionInputGenerator": _convolution_input_generator,
    "FMPadding": lambda node: ([_image_shape(node)], lambda x: padded(node, x, required(node, "Padding"))),
    "FMPadding_Pixel": _pixel_padding,
    "DuplicateStreams": lambda node: (
        [_vectors(node, required(node, "NumChannels"))],
        lambda x: [x] * len(node.outputs),
    ),
    "StreamingConcat": _concat,
    "StreamingSplit": _split,
    "Lookup": lambda node: ([required(node, "InputShape")], _lookup),
    "Shuffle": _shuffle,
    "OuterShuffle": _shuffle,
    "InnerShuffle": _inner_shuffle,
    "Reshape": lambda node: ([required(node, "out_shape")], lambda x: x),
    "UpsampleNearestNeighbour": _upsample,
    "Crop": _crop,
}
