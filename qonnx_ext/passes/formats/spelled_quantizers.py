"""Imports quantizers that have no node of their own.

On activations, they are spelled out in ONNX's arithmetic, such as Round and Clip. On weights, constant
folding has left only floats that lie on a grid.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import attribute, constant_of, data_of, input_of, inputs_of, is_constant, is_op, produced_by
from qonnx_ext.ops.arrays import along, is_whole, shrink
from qonnx_ext.ops.builders import clip_limits
from qonnx_ext.ops.elementwise import elementwise_of
from qonnx_ext.ops.layers import LAYERS_AND_GEMM
from qonnx_ext.ops.quantizers import add_rounding_first, add_weights
from qonnx_ext.ops.ranges import Range

_ROUNDING = {"Round": "ROUND", "Floor": "FLOOR", "Ceil": "CEIL"}
_CLIPS = ("Clip", "Max", "Min", "Relu")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_MAX_BITS = 16
_LARGEST_WEIGHT_LEVELS = np.arange(
    1, 256
)  # that the largest weight may have; with its zero point, an 8-bit one reaches 255
_GRID_TOLERANCE = 2.0**-22  # the roundings to float32 of this weight, of the largest one and of the scale
_FIRST_WEIGHTS_TRIED = 8


@dataclass(frozen=True, eq=False)
class _Bounded:
    """A tensor lies between `low` and `high`. With a source, it is `clip(round(source) + offset, low, high)`."""

    low: float = -math.inf
    high: float = math.inf
    source: ir.Value | None = None
    rounding: str = "ROUND"
    offset: np.ndarray | float = 0.0


def import_spelled_quantizers(editor: Editor) -> None:
    """Turn rounding and clipping, in either order, into a Quant of scale 1. Streamlining absorbs the scales."""
    if not any(node.op_type in _ROUNDING for node in editor.graph):  # most models have none
        return
    known: dict[ir.Value, _Bounded] = {}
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


def _of_result(node: ir.Node, known: dict[ir.Value, _Bounded]) -> _Bounded | None:
    """Return what is known about a node's result, from what is known about its one varying operand."""
    if (rounded := _straight_through(node)) is not None:
        return known.get(rounded)
    varying = [value for value in inputs_of(node) if not is_constant(value)]
    if len(varying) != 1 or varying[0].shape != node.outputs[0].shape:
        return None
    operand = known.get(varying[0], _Bounded())
    if node.op_type in _ROUNDING:
        low, high = elementwise_of(node).function(np.array([operand.low, operand.high]))
        return _Bounded(low, high, varying[0], _ROUNDING[node.op_type])
    if node.op_type in _CLIPS:
        return _clipped(node, operand)
    if not is_op(node, "Add", "Mul") and varying[0] is not node.inputs[0]:
        return None
    (data,) = (data_of(value) for value in inputs_of(node) if value is not varying[0])
    with np.errstate(all="ignore"):  # in float32, as the node rounds
        ends = [elementwise_of(node).function(np.float32(end), data) for end in (operand.low, operand.high)]
    if not data.size or np.isnan(ends).any():
        return None
    result = _Bounded(float(np.min(ends)), float(np.max(ends)))
    is_unclipped = (operand.low, operand.high) == (-math.inf, math.inf)
    if is_op(node, "Add", "Sub") and is_whole(data) and (is_unclipped or shrink(data).ndim == 0):
        offset = elementwise_of(node).function(operand.offset, data)
        return replace(result, source=operand.source, rounding=operand.rounding, offset=offset)
    return result


def _clipped(node: ir.Node, operand: _Bounded) -> _Bounded | None:
    bounds = _clip_bounds(node)
    if bounds is None:
        return None
    low, high = (min(max(end, bounds[0]), bounds[1]) for end in (operand.low, operand.high))
    stays_whole = all(math.isinf(end) or end == round(end) for end in (low, high))
    return replace(operand, low=low, high=high) if stays_whole else _Bounded(low, high)


def _clip_bounds(node: ir.Node) -> tuple[float, float] | None:
    """Return the limits that a node clips to, or None unless they are the same for all elements."""
    if node.op_type == "Relu":
        return 0.0, math.inf
    constants = [shrink(data) for data in map(constant_of, node.inputs) if data is not None]
    if any(data.ndim or np.isnan(data) for data in constants):
        return None
    if node.op_type == "Max":
        return max(map(float, constants), default=-math.inf), math.inf
    if node.op_type == "Min":
        return -math.inf, min(map(float, constants), default=math.inf)
    return None if is_constant(input_of(node)) else clip_limits(node)


def _straight_through(node: ir.Node) -> ir.Value | None:
    """Return `round(x)` if the node ends `x + (round(x) - x)`, as in training code. In float32 they are equal."""
    operand_orders = (inputs_of(node), inputs_of(node)[::-1]) if node.op_type == "Add" else ()
    for x, other in operand_orders:
        difference = produced_by(other, "Sub")
        rounding = produced_by(input_of(difference), "Round") if difference else None
        if difference and rounding and difference.inputs[1] is x and rounding.inputs[0] is x:
            return rounding.outputs[0]
    return None


def import_weight_grids(editor: Editor) -> None:
    """Put a Quant on weights that are small whole multiples of one scale, or of one for each output channel."""
    for node in editor.nodes(*LAYERS_AND_GEMM):
        import_weight_grid(editor, node)


def import_weight_grid(editor: Editor, node: ir.Node) -> bool:
    """Do that for one layer. Returns whether its weights lie on a grid."""
    if (scale := weight_grid(node)) is not None:
        editor.cursor = node
        editor.set_input(node, 1, add_weights(editor, np.rint(data_of(input_of(node, 1)) / scale), scale))
    return scale is not None


def weight_grid(node: ir.Node) -> np.ndarray | None:
    """Return the scale of a layer whose float weights lie on a grid, and are not whole numbers already."""
    weights = constant_of(input_of(node, 1)) if is_op(node, *LAYERS_AND_GEMM) else None
    if weights is None or weights.dtype != np.float32 or weights.ndim < 2 or not np.isfinite(weights).all():
        return None
    return None if is_whole(weights) else _scale_of_grid(weights, _output_axis(node))


def _output_axis(node: ir.Node) -> int:
    if is_op(node, "Conv") or attribute(node, "transB"):
        return 0
    return 1 if is_op(node, "ConvTranspose") else -1


def _scale_of_grid(weights: np.ndarray, axis: int) -> np.ndarray | None:
    if (step := _common_step(weights.reshape(-1))) is not None:
        return np.asarray(step)
    steps = []
    for channel in np.moveaxis(weights, axis, 0):
        if (step := _common_step(channel.reshape(-1))) is None:
            return None
        steps.append(step)
    return along(np.array(steps), axis, weights.ndim)


def _common_step(weights: np.ndarray) -> np.float32 | None:
    """Return the largest step that all these weights are whole multiples of, if there is one."""
    sizes = np.abs(weights[weights != 0])
    if not sizes.size:
        return np.float32(1)
    steps = (sizes.max() / _LARGEST_WEIGHT_LEVELS).astype(np.float32)
    steps = steps[steps >= np.finfo(np.float32).tiny]
    likely = steps[_are_multiples(sizes[:_FIRST_WEIGHTS_TRIED], steps[:, None]).all(axis=1)]
    distinct = np.unique(sizes) if likely.size else sizes
    return next((step for step in likely if _are_multiples(distinct, step).all()), None)


def _are_multiples(sizes: np.ndarray, step: np.ndarray) -> np.ndarray:
    levels = sizes.astype(np.float64) / step
    return np.abs(levels - np.rint(levels)) <= _GRID_TOLERANCE * levels
