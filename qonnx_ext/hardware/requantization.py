"""Evenly spaced tables of thresholds as Requant layers, which store two numbers a channel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import attribute, input_of, origin_of, shape_of
from qonnx_ext.hardware.cost import is_worth_a_requant, saving_by_requant
from qonnx_ext.hardware.datatypes import set_datatypes
from qonnx_ext.hardware.layers.requant import RequantFunction, add_requant, clipping_range
from qonnx_ext.hardware.layers.thresholding import table_of
from qonnx_ext.ops.multithreshold import ThresholdTable
from qonnx_ext.ops.ranges import Range, declared_range
from qonnx_ext.targets import Options

_PRINTED_DECIMALS = 10  # of the scale and the bias in the generated C++
_SEARCH_ROUNDS = 48


@dataclass(frozen=True)
class Replacement:
    origin: str
    saved_bits: int


def approximate_tables(editor: Editor, options: Options) -> list[Replacement]:
    """Replace the tables for which a Requant layer is off by one level at most."""
    return replace_even_tables(editor, options, tolerance=1)


def replace_even_tables(editor: Editor, options: Options, tolerance: int = 0) -> list[Replacement]:
    """Replace the tables for which a Requant layer gives the same level for every input, and type all layers."""
    ranges, replaced = set_datatypes(editor, options), []
    for node in editor.nodes("Thresholding") if "Requant" in options.target.layers else ():
        inputs = ranges.get(input_of(node), declared_range(input_of(node)))
        outputs = declared_range(node.outputs[0])
        if inputs is None or outputs is None or outputs.bits < 2:
            continue
        from_bits = options.requant_from_bits
        is_wanted = is_worth_a_requant(node, options) if from_bits is None else outputs.bits >= from_bits
        if is_wanted and (requant := _as_requant(editor, node, inputs, tolerance)):
            replaced.append(Replacement(origin_of(node), saving_by_requant(node)))
            editor.replace(node.outputs[0], requant)
        elif is_wanted and from_bits is not None:
            editor.note(node, "stays a table despite requant_bitwidth_threshold: a Requant layer would change values")
    if replaced:
        editor.prune()
        set_datatypes(editor, options)
    return replaced


def _as_requant(editor: Editor, node: ir.Node, inputs: Range, tolerance: int) -> ir.Value | None:
    table, channels = table_of(node), shape_of(node.outputs[0])[-1]
    if not {inputs.low.size, inputs.high.size} <= {1, channels}:
        inputs = inputs.hull()
    is_narrow = table.steps % 2 == 0
    function = fit_requant(table, inputs, clipping_range(attribute(node, "outputDataType"), is_narrow))
    if function.largest_error(table, inputs) > tolerance:
        return None
    return add_requant(editor, input_of(node), function)


def fit_requant(table: ThresholdTable, inputs: Range, outputs: Range) -> RequantFunction:
    """Find the straight line that meets a table's steps with the widest margin. There is a step for each output."""
    low, high = inputs.low.reshape(-1, 1), inputs.high.reshape(-1, 1)
    thresholds, low, high = np.broadcast_arrays(table.thresholds.astype(np.float64), low, high)
    half_levels = table.lowest + 0.5 + np.arange(thresholds.shape[1])
    # The line must cross each half level between two inputs. A step outside the range is bounded on one side only.
    crosses_after = np.where(thresholds > low, np.minimum(thresholds - 1, high), -np.inf)
    crosses_before = np.where(thresholds <= high, np.maximum(thresholds, low), np.inf)
    span = (high - low + 1)[:, :1]

    def zero_crossings(spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and the last input at which a line with so many inputs a level may be 0."""
        first = (crosses_after - spacing * half_levels).max(axis=1, keepdims=True)
        last = (crosses_before - spacing * half_levels).min(axis=1, keepdims=True)
        return np.where(np.isinf(first), last - span, first), np.where(np.isinf(last), first + span, last)

    def margin(spacing: np.ndarray) -> np.ndarray:
        first, last = zero_crossings(spacing)
        return last - first

    least, most = np.full(span.shape, 2.0**-10), 2 * span
    for _ in range(_SEARCH_ROUNDS):  # the margin is concave in the spacing, so bisection finds its peak
        middle = (least + most) / 2
        rises = margin(middle * (1 + 1e-9)) > margin(middle)
        least, most = np.where(rises, middle, least), np.where(rises, most, middle)
    scale = _as_printed(1 / most)
    first, last = zero_crossings(1 / scale.astype(np.float64))
    return RequantFunction(scale, _as_printed(-(first + last) / 2 * scale), outputs)


def _as_printed(numbers: np.ndarray) -> np.ndarray:
    """Round to float32 values that come back unchanged from the generated source."""
    return np.round(numbers.astype(np.float32).astype(np.float64), _PRINTED_DECIMALS).astype(np.float32)
