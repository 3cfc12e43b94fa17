"""Conv, ConvTranspose and MatMul with a weight matrix as one thing: groups of dense maps between channels."""

from __future__ import annotations

import re

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute, inner_nodes, input_of, inputs_of, is_finn_layer, shape_of
from qonnx_ext.ops.arrays import along, shrink
from qonnx_ext.ops.ranges import Range, weighted_sum_range
from qonnx_ext.ops.traits import Trait, operators

LAYERS = operators(Trait.LAYER)
LAYERS_AND_GEMM = (*LAYERS, "Gemm")  # in a model as exported; conversion turns Gemm into MatMul


# By name, since ONNX and onnxruntime keep adding fused and quantized variants, such as QLinearConv and MatMulNBits.
_WEIGHTED_NAMES = re.compile("Conv(?!ert)|MatMul|Gemm|Attention|LSTM|GRU|RNN|MoE|EmbedLayer|GatherBlock|^Linear|^SVM")


def has_matrix_product(node: ir.Node) -> bool:
    """Tell whether the node has weights or multiplies matrices, in any format, also in its bodies.

    FINN's hardware layers and a plain Gather from a table do not count.
    """
    if node.op_type == "Einsum":
        return len(node.inputs) > 1
    is_named_so = _WEIGHTED_NAMES.search(node.op_type) is not None and not is_finn_layer(node)
    return is_named_so or any(map(has_matrix_product, inner_nodes(node)))


def einsum_labels(node: ir.Node) -> tuple[str, str, str] | None:
    """Return one label for each axis of an Einsum's two operands and of its result, or None for other Einsums."""
    operands, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    terms, shapes = operands.split(","), [value.shape for value in inputs_of(node)]
    if len(terms) != 2 or len(shapes) != 2 or None in shapes:
        return None
    if not arrow:  # the result has the labels that stand once, in alphabetical order
        result = "..." + "".join(sorted(label for label in operands if label.isalpha() and operands.count(label) == 1))
    # Digits label the axes that "..." stands for, counted from the last.
    counts = [len(shape or ()) - len(term.replace("...", "")) for term, shape in zip(terms, shapes)]
    left, right, result = (
        term.replace("...", "9876543210"[10 - count :]) for term, count in zip((*terms, result), (*counts, max(counts)))
    )
    return left, right, result


class WeightedSum:
    """A Conv, a ConvTranspose, or a MatMul whose second input is a matrix of weights."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.groups: int = attribute(node, "group", 1)
        self.rank = len(shape_of(input_of(node)))
        self.channel_axis = self.rank - 1 if node.op_type == "MatMul" else 1
        self.channels = shape_of(input_of(node))[self.channel_axis]

    @property
    def pads_with_zeros(self) -> bool:
        """Whether some outputs sum over fewer inputs than others."""
        same = attribute(self.node, "auto_pad", "").startswith("SAME")
        return self.node.op_type == "ConvTranspose" or same or any(attribute(self.node, "pads", ()))

    def grouped(self, weights: np.ndarray) -> np.ndarray:
        """Arrange the node's weights as `[group, output, input, tap]`. A tap is a position in the kernel."""
        grouped = weights.reshape(self.groups, len(weights) // self.groups, weights.shape[1], -1)
        return grouped if self.node.op_type == "Conv" else grouped.swapaxes(1, 2)

    def ungrouped(self, grouped: np.ndarray) -> np.ndarray:
        """Arrange grouped weights as the node takes them."""
        grouped = grouped if self.node.op_type == "Conv" else grouped.swapaxes(1, 2)
        return grouped.reshape(-1, grouped.shape[2], *shape_of(input_of(self.node, 1))[2:])

    def of_inputs(self, parameter: np.ndarray) -> np.ndarray:
        """Arrange a parameter that varies at most over the input's channels as `[group, 1, input, 1]`."""
        return np.broadcast_to(parameter.reshape(-1), self.channels).reshape(self.groups, 1, -1, 1)

    def per_channel(self, values: np.ndarray) -> np.ndarray:
        """Shape one value for each channel to broadcast to the input or output."""
        return shrink(along(values.reshape(-1), self.channel_axis, self.rank))

    def output_range(self, grouped: np.ndarray, inputs: Range) -> Range:
        """Return each output channel's range for these grouped weights. It also holds for padding and partial sums."""
        channels = tuple(self.channels if axis == self.channel_axis else 1 for axis in range(self.rank))
        terms = inputs.merged_to(channels).with_zero()
        sums = weighted_sum_range(grouped, terms)
        bounds = Range(self.per_channel(sums.low), self.per_channel(sums.high))
        return bounds.with_rounding_of(grouped.shape[2] * grouped.shape[3])
