"""Quantizers that are spelled out in ONNX's arithmetic as Quant nodes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    data_of,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    optional_input,
    produced_by,
)
from qonnx_ext.ops.arrays import is_whole, shrink
from qonnx_ext.ops.elementwise import elementwise_of
from qonnx_ext.ops.quantizers import add_rounding_first
from qonnx_ext.ops.ranges import Range

_ROUNDING = {"Round": "ROUND", "Floor": "FLOOR", "Ceil": "CEIL"}
_CLIPS = ("Clip", "Max", "Min", "Relu")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_MAX_BITS = 16


@dataclass(frozen=True, eq=False)
class _Known:
    """A tensor lies between `low` and `high`. With a source, it is `clip(round(source) + offset, low, high)`."""

    low: float = -math.inf
    high: float = math.inf
    source: ir.Value | None = None
    rounding: str = "ROUND"
    offset: np.ndarray | float = 0.0


def import_spelled_quantizers(editor: Editor) -> None:
    """Rounding and clipping, in either order, become a Quant of scale 1. Streamlining absorbs the scales around it."""
    if not any(node.op_type in _ROUNDING for node in editor.graph):
        return
    known: dict[ir.Value, _Known] = {}
    for node in editor.nodes(*_ROUNDING, *_CLIPS, *_ARITHMETIC):
        output = node.outputs[0]
        if node.domain or output.dtype != ir.DataType.FLOAT or (found := _of_result(node, known)) is None:
            continue
        known[output] = found
        if found.source is None or node.op_type in _ARITHMETIC or not 0 < found.high - found.low < 2**_MAX_BITS:
            continue
        levels, offset = Range.between(found.low, found.high), shrink(found.offset)
        if levels.bits <= _MAX_BITS:
            result = add_rounding_first(editor, found.source, np.ones(()), offset, levels, found.rounding)
            result = editor.add_arithmetic(result, ("Add", offset))
            editor.replace(output, result)
            known[result] = found


def _of_result(node: ir.Node, known: dict[ir.Value, _Known]) -> _Known | None:
    if (rounded := _straight_through(node)) is not None:
        return known.get(rounded)
    varying = [value for value in inputs_of(node) if not is_constant(value)]
    if len(varying) != 1 or varying[0].shape != node.outputs[0].shape:
        return None
    operand = known.get(varying[0], _Known())
    if node.op_type in _ROUNDING:
        low, high = elementwise_of(node).function(np.array([operand.low, operand.high]))
        return _Known(low, high, varying[0], _ROUNDING[node.op_type])
    if node.op_type in _CLIPS:
        return _clipped(node, operand)
    if not is_op(node, "Add", "Mul") and varying[0] is not node.inputs[0]:
        return None
    (data,) = (data_of(value) for value in inputs_of(node) if value is not varying[0])
    with np.errstate(all="ignore"):  # in float32, as the node rounds
        ends = [elementwise_of(node).function(np.float32(end), data) for end in (operand.low, operand.high)]
    if not data.size or np.isnan(ends).any():
        return None
    result = _Known(float(np.min(ends)), float(np.max(ends)))
    is_unclipped = (operand.low, operand.high) == (-math.inf, math.inf)
    if is_op(node, "Add", "Sub") and is_whole(data) and (is_unclipped or shrink(data).ndim == 0):
        offset = elementwise_of(node).function(operand.offset, data)
        return replace(result, source=operand.source, rounding=operand.rounding, offset=offset)
    return result


def _clipped(node: ir.Node, operand: _Known) -> _Known | None:
    bounds = _clip_bounds(node)
    if bounds is None:
        return None
    low, high = (min(max(end, bounds[0]), bounds[1]) for end in (operand.low, operand.high))
    stays_whole = all(math.isinf(end) or end == round(end) for end in (low, high))
    return replace(operand, low=low, high=high) if stays_whole else _Known(low, high)


def _clip_bounds(node: ir.Node) -> tuple[float, float] | None:
    """None unless they are the same for all elements."""
    if node.op_type == "Relu":
        return 0.0, math.inf
    constants = [shrink(data) for data in map(constant_of, node.inputs) if data is not None]
    if any(data.ndim or np.isnan(data) for data in constants):
        return None
    if node.op_type == "Max":
        return max(map(float, constants), default=-math.inf), math.inf
    if node.op_type == "Min":
        return -math.inf, min(map(float, constants), default=math.inf)
    if is_constant(input_of(node)):
        return None
    low, high = (constant_of(optional_input(node, position)) for position in (1, 2))
    return (
        attribute(node, "min", -math.inf) if low is None else low.item(),
        attribute(node, "max", math.inf) if high is None else high.item(),
    )


def _straight_through(node: ir.Node) -> ir.Value | None:
    """Training code writes `round(x)` as `x + (round(x) - x)`, the same in float32. Returns that `round(x)`."""
    for x, other in (inputs_of(node), inputs_of(node)[::-1]) if node.op_type == "Add" else ():
        difference = produced_by(other, "Sub")
        if difference is not None and difference.inputs[1] is x:
            rounding = produced_by(input_of(difference), "Round")
            if rounding is not None and rounding.inputs[0] is x:
                return rounding.outputs[0]
    return None
