"""Reading QuantizeLinear and DequantizeLinear nodes, and what lies between them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.labels import describe
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import attribute, constant_of, has_constant_parameters, input_of, is_op, optional_input
from qonnx_ext.ops.arrays import along, fits, is_whole, shrink
from qonnx_ext.ops.builders import clip_limits
from qonnx_ext.ops.ranges import Range, element_range

QDQ_DOMAINS = ("", "com.microsoft")  # onnxruntime's quantizer uses its own domain for 4 and 16 bits before opset 21
_EXACT_IN_ANY_FLOAT = Range.between(-256, 256)


def is_qdq(node: ir.Node | None, *op_types: str) -> bool:
    wanted = op_types or ("QuantizeLinear", "DequantizeLinear")
    return node is not None and node.op_type in wanted and node.domain in QDQ_DOMAINS


def passes_levels_on(node: ir.Node) -> bool:
    """Tell whether this is one of the nodes that exporters put between QuantizeLinear and DequantizeLinear."""
    return is_op(node, "Cast", "Clip", "Identity") and has_constant_parameters(node)


def qdq_parameters(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and zero point of a QuantizeLinear or DequantizeLinear, shaped to broadcast."""
    if not has_constant_parameters(node):
        raise Refusal("its scale or zero point is computed at run time; quantize statically")
    if input_of(node, 1).dtype != ir.DataType.FLOAT:
        raise Refusal("it does not compute in float32")
    shape, axis, block = input_of(node).shape, attribute(node, "axis", 1), attribute(node, "block_size", 0)

    def spread(data: np.ndarray | None) -> np.ndarray:
        data = np.zeros((), np.float32) if data is None else data.astype(np.float32)
        if data.size == 1:
            return data.reshape(())
        if shape is None:
            raise Refusal("the shape of its input is unknown")
        if -len(shape) <= axis < len(shape) and isinstance(size := shape[axis], int):
            if block > 0 and data.ndim == len(shape) and data.shape[axis] == -(-size // block):
                data = data.take(np.arange(size) // block, axis)
            elif data.ndim == 1:
                data = along(data, axis, len(shape))
            if fits(data.shape, tuple(d if isinstance(d, int) else 1 for d in shape)):
                return shrink(data)
        raise ModelError(f"{describe(node)} has {data.size} scales or zero points for axis {axis} of shape {shape}")

    return spread(constant_of(input_of(node, 1))), spread(constant_of(optional_input(node, 2)))


def integer_type_range(value: ir.Value) -> Range:
    found = element_range(value)
    if found is None:
        raise Refusal(f"it quantizes to {value.dtype}, which is not an integer type")
    return found


def trace_levels(value: ir.Value) -> tuple[ir.Value, Range]:
    """Follow integer levels back through Clips and lossless Casts. Returns their source and their clipped range."""
    path = []
    while (node := value.producer()) is not None and passes_levels_on(node):
        path.append(node)
        value = input_of(node)
    while path and element_range(value) is None:
        value = path.pop().outputs[0]
    start = integer_type_range(value)
    low, high = start.min, start.max
    for node in reversed(path):
        output = node.outputs[0]
        holds = element_range(output) or _EXACT_IN_ANY_FLOAT
        lower, upper = (constant_of(optional_input(node, position)) for position in (1, 2))
        has_whole_limits = all(limit is None or is_whole(limit) for limit in (lower, upper))
        if not holds.min <= low <= high <= holds.max or not has_whole_limits:  # it changes levels, so they start here
            value, low, high = output, holds.min, holds.max
        elif node.op_type == "Clip":
            floor, ceiling = clip_limits(node)
            low, high = (int(min(max(bound, floor), ceiling)) for bound in (low, high))
    return value, Range.between(low, high)
