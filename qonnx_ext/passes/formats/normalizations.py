"""Imports layer norms that are spelled out, and RMS norms, as the LayerNormalization that FINN has a layer for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.opsets import raise_opset
from qonnx_ext.graph.values import (
    Shape,
    attribute,
    constant_of,
    has_constant_parameters,
    has_static_shapes,
    input_of,
    inputs_of,
    is_op,
    produced_by,
    producer_of,
    shape_of,
)
from qonnx_ext.ops.builders import normalized_axes
from qonnx_ext.ops.windows import keeps_axes, pooled_axes

_OPSET_OF_LAYER_NORMALIZATION = 17
_MAX_CHAIN = 8


@dataclass(frozen=True)
class _Norm:
    """A tensor is `x / sqrt(factor * mean(x**2) + epsilon)`, with the mean over these axes."""

    result: ir.Value
    position: int  # of `x` among the inputs of the result's node
    axes: Shape
    factor: float
    epsilon: float


def import_normalizations(editor: Editor) -> None:
    """Replace each division by a root mean square. A gain and a bias stay behind it, where thresholds take them."""
    norms = [norm for node in editor.nodes("ReduceMean", "ReduceSum") if (norm := _norm_from(node))]
    for norm in norms:
        editor.cursor = node = producer_of(norm.result)
        with editor.noting_refusal(node, "is not turned into a LayerNormalization"):
            raise_opset(editor, _OPSET_OF_LAYER_NORMALIZATION)
            source = input_of(node, norm.position)  # read only now, since it may be the result of another norm
            result = _normalized(editor, source, norm.axes, norm.epsilon / norm.factor)
            editor.replace(norm.result, editor.add_arithmetic(result, ("Mul", np.array(norm.factor**-0.5))))
    for node in editor.nodes("RMSNormalization"):
        if not node.domain and has_static_shapes(node) and node.outputs[0].dtype == ir.DataType.FLOAT:
            result = _normalized(editor, input_of(node), normalized_axes(node), attribute(node, "epsilon", 1e-5))
            editor.replace(node.outputs[0], editor.add("Mul", [result, input_of(node, 1)]))


def _norm_from(reduction: ir.Node) -> _Norm | None:
    """Follow a mean of squares, as `(factor * mean + epsilon) ** power`, to where it divides the tensor itself."""
    axes, source = _reduced_axes(reduction), _squared(input_of(reduction))
    if not axes or source is None or source.dtype != ir.DataType.FLOAT:
        return None
    factor = 1.0 if reduction.op_type == "ReduceMean" else math.prod(shape_of(source)[axis] for axis in axes)
    value, epsilon, power = reduction.outputs[0], 0.0, 1.0
    for _ in range(_MAX_CHAIN):
        if len(value.consumers()) != 1 or not has_static_shapes(node := value.consumers()[0]):
            return None
        is_first = input_of(node) is value
        other = input_of(node, int(is_first)) if len(node.inputs) == 2 else None
        number = _number(other)
        divides = (is_op(node, "Div") and not is_first and power == 0.5) or (is_op(node, "Mul") and power == -0.5)
        if divides and other is not None and _are_equal(other, source) and factor > 0:
            return _Norm(node.outputs[0], int(is_first), axes, factor, epsilon)
        if shape_of(node.outputs[0]) != shape_of(value):
            return None
        if is_op(node, "Sqrt"):
            power /= 2
        elif is_op(node, "Reciprocal") or (is_op(node, "Div") and not is_first and number == 1):
            power = -power
        elif is_op(node, "Pow") and is_first and number in (0.5, -0.5, -1):
            power *= number
        elif is_op(node, "Add") and power == 1 and number is not None:
            epsilon += number
        elif power == 1 and number and (is_op(node, "Mul") or (is_op(node, "Div") and is_first)):
            multiplier = number if node.op_type == "Mul" else 1 / number
            factor, epsilon = factor * multiplier, epsilon * multiplier
        else:
            return None
        value = node.outputs[0]
    return None


def _reduced_axes(node: ir.Node) -> Shape:
    """Return the axes of a reduction whose result broadcasts back to its input, and otherwise none."""
    is_plain = not node.domain and has_static_shapes(node) and has_constant_parameters(node) and keeps_axes(node)
    return pooled_axes(node) if is_plain and 0 not in shape_of(input_of(node)) else ()


def _number(value: ir.Value | None) -> float | None:
    data = constant_of(value)
    return float(data.item()) if data is not None and data.size == 1 else None


def _squared(value: ir.Value) -> ir.Value | None:
    """Return the tensor of which this one is the square."""
    node = produced_by(value, "Pow", "Mul")
    if node is None or not has_static_shapes(node) or shape_of(input_of(node)) != shape_of(value):
        return None
    base, other = inputs_of(node)
    is_square = _number(other) == 2 if node.op_type == "Pow" else _are_equal(base, other)
    return base if is_square else None


def _centered(value: ir.Value) -> tuple[ir.Value, Shape] | None:
    """Return `x` and the axes, if the tensor is `x - mean(x)`."""
    difference = produced_by(value, "Sub")
    mean = produced_by(input_of(difference, 1), "ReduceMean") if difference else None
    if difference is None or mean is None or input_of(mean) is not input_of(difference):
        return None
    return input_of(mean), _reduced_axes(mean)


def _are_equal(first: ir.Value, second: ir.Value) -> bool:
    """Exporters write `x - mean(x)` once for the variance, and often once more for the result."""
    centered = _centered(first)
    return first is second or (centered is not None and bool(centered[1]) and centered == _centered(second))


def _normalized(editor: Editor, x: ir.Value, axes: Shape, epsilon: float) -> ir.Value:
    """Divide a tensor by its root mean square over these axes."""
    centered, shape = _centered(x), shape_of(x)
    is_centered = centered is not None and centered[1] == axes
    x = centered[0] if centered and is_centered else x
    others = [axis for axis in range(len(shape)) if axis not in axes]
    order = [*others, *axes]
    moved = x if order == sorted(order) else editor.transpose(x, order)
    vectors = editor.reshape(moved, (*(shape[axis] for axis in others), math.prod(shape[axis] for axis in axes)))
    normalize = _layer_norm if is_centered else _rms_norm
    result = editor.reshape(normalize(editor, vectors, epsilon), shape_of(moved))
    return result if moved is x else editor.transpose(result, np.argsort(order).tolist())


def _layer_norm(editor: Editor, x: ir.Value, epsilon: float) -> ir.Value:
    gain = editor.constant(np.ones(shape_of(x)[-1]))
    return editor.add("LayerNormalization", [x, gain], axis=-1, epsilon=float(epsilon))


def _rms_norm(editor: Editor, x: ir.Value, epsilon: float) -> ir.Value:
    """A vector followed by its negative has a mean of 0, and the vector's mean square as its variance."""
    *others, width = shape_of(x)
    count = math.prod(others)
    rows = editor.reshape(x, (count, 1, width))
    twice = editor.add("Gather", [rows, editor.constant([0, 0], np.int64)], (count, 2, width), axis=1)
    mirrored = editor.add("Mul", [twice, editor.constant([[1], [-1]])])
    normalized = _layer_norm(editor, editor.reshape(mirrored, (*others, 2 * width)), epsilon)
    halves = editor.reshape(normalized, (*others, 2, width))
    return editor.add("Gather", [halves, editor.constant(0, np.int64)], shape_of(x), axis=len(others))
