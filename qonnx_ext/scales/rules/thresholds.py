"""A MultiThreshold absorbs the whole elementwise chain before it, and compares the base instead."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import attribute, data_of, datatype_of, input_of, is_op
from qonnx_ext.ops.arrays import varying_axes
from qonnx_ext.ops.elementwise import MUL
from qonnx_ext.ops.multithreshold import Channels, ThresholdTable, add_trimmed_multithreshold, channel_axis, read_table
from qonnx_ext.ops.ranges import Range
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.crossings import crossings, directions, rises_and_falls
from qonnx_ext.scales.form import BASE, Expression, Form, ScaledIntegers


def multithreshold(analysis: Analysis, node: ir.Node) -> list[Form]:
    source = input_of(node)
    if source.dtype != ir.DataType.FLOAT:
        raise Refusal("it does not compute in float32", Cause.NOT_FLOAT32)
    table, scale, bias = read_table(node)
    try:
        levels = _absorb(analysis, node, analysis.form(source), table)
    except Refusal as refusal:
        analysis.record(node, refusal)
        levels = _levels(analysis, node, Form(source, None), table)
    if (scale, bias) != (1, 0):
        levels = levels.times(np.array(scale)).plus(np.array(bias))
    return analysis.result_of(node, levels)


def made_rising(analysis: Analysis, form: Form) -> Form:
    """Negate the base of a monotone form in the channels where the function falls.

    It rises over each channel's own range. Beyond that, as in the range of another channel, it may fall.
    """
    signs = directions(form.expression, form.range)
    if (signs > 0).all():
        return form
    expression = form.expression.mapped(np.asarray, base=Expression(MUL, BASE, signs.astype(np.float32)))
    if form.range is None:
        base = analysis.editor.add("Mul", [form.base, analysis.editor.constant(signs)])
        return replace(form, base=base, expression=expression, distance=None)
    negated = analysis.with_constant("Mul", ScaledIntegers.plain(form.base, form.range), signs)
    return replace(form, base=negated.base, range=negated.range, expression=expression, distance=None)


def only_flips_signs(form: Form) -> bool:
    """Tell whether the tensor is what `made_rising` makes of floats, so that there is nothing left to absorb."""
    affine = form.expression.affine
    is_one_mul = form.range is None and form.distance == 1 and form.expression.operator is MUL
    return is_one_mul and affine is not None and bool((np.abs(affine[0]) == 1).all())


def _absorb(analysis: Analysis, node: ir.Node, form: Form, table: ThresholdTable) -> ScaledIntegers:
    if only_flips_signs(form):
        form = Form(input_of(node), None)
    if form.expression is BASE:
        return _levels(analysis, node, form, table)
    shape = table.channels.shape
    axes = set(table.channels.axes).union(*(varying_axes(c, len(shape)) for c in form.expression.constants()))
    channels = Channels.covering(shape, axes)
    table = table.spread_over(channels)
    if form.range is None and (len(axes) > 1 or not form.expression.is_monotone):
        message = "the function before it is no monotone one per channel, and its input is not quantized"
        raise Refusal(message, Cause.NOT_MONOTONE)
    if not form.expression.is_monotone:
        return _rises_minus_falls(analysis, node, form, table)
    form = made_rising(analysis, form)
    function = form.expression.mapped(lambda constant: channels.flatten(constant)[:, None])
    found = crossings(function, table.thresholds, channels.ranges(form.range) if form.range else None)
    return _levels(analysis, node, form, replace(table, thresholds=np.sort(found, axis=1)))


def _rises_minus_falls(analysis: Analysis, node: ir.Node, form: Form, table: ThresholdTable) -> ScaledIntegers:
    """Quantize SiLU, GELU and the like by two tables: one counts the steps up, and the other the steps down."""
    assert form.range is not None
    channels = table.channels
    function = form.expression.mapped(channels.flatten)
    start, rises, falls = rises_and_falls(function, table.thresholds, channels.ranges(form.range))
    lowest = 0 if table.bipolar else table.lowest
    # Channels start at different levels. Each gets there from a common one by steps that it always takes.
    ups, downs = (np.isfinite(steps).sum(axis=1) for steps in (rises, falls))
    common = min(np.unique(start).tolist(), key=lambda level: _table_sizes(start - level, lowest + level, ups, downs))
    rising = ThresholdTable(_with_steps_always_taken(rises, start - common), lowest + common, channels)
    if falls.size or (start < common).any():
        falling = ThresholdTable(_with_steps_always_taken(falls, common - start), 0, channels)
        levels = analysis.combine(
            "Sub", _add_table(analysis, node, form, rising), _add_table(analysis, node, form, falling)
        )
    else:
        levels = _levels(analysis, node, form, rising)
    return levels.times(np.array(2.0)).plus(np.array(-1.0)) if table.bipolar else levels


def _table_sizes(ahead: np.ndarray, lowest: int, ups: np.ndarray, downs: np.ndarray) -> int:
    """Count the steps of the two tables, if each channel starts so many levels above `lowest`."""
    up = np.maximum(ahead, 0) + ups
    down = np.maximum(-ahead, 0) + downs
    second_table = 2 ** Range.between(0, down.max()).bits if down.any() else 0
    return 2 ** Range.between(lowest, lowest + up.max()).bits + second_table


def _with_steps_always_taken(thresholds: np.ndarray, counts: np.ndarray) -> np.ndarray:
    head = np.where(np.arange(max(counts.max(), 1)) < counts[:, None], -np.inf, np.inf)
    return np.sort(np.hstack([head, thresholds]), axis=1)


def _levels(analysis: Analysis, node: ir.Node, form: Form, table: ThresholdTable) -> ScaledIntegers:
    """Apply the table to the form's base. One that only renumbers the integers needs no node."""
    if form.range is not None and (line := _straight_line(table, form.range)) is not None:
        return ScaledIntegers(form.base, form.range, *line)
    return _add_table(analysis, node, form, table)


def _add_table(analysis: Analysis, node: ir.Node, form: Form, table: ThresholdTable) -> ScaledIntegers:
    output = add_trimmed_multithreshold(analysis.editor, form.base, table, form.range, channel_axis(node))
    if _is_same(output.producer(), node):
        output = node.outputs[0]
    return analysis.integer_result(output, table.levels_of_each(form.range))


def _straight_line(table: ThresholdTable, inputs: Range) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the scale and bias of a table that takes equally many steps at each input, and otherwise None."""
    if table.bipolar:
        keeps_signs = inputs.bipolar and ((table.thresholds > -1) & (table.thresholds <= 1)).all()
        return (np.ones(()), np.zeros(())) if keeps_signs else None
    if inputs.max - inputs.min > table.steps:
        return None
    table = table.trimmed_to(inputs)
    if len(table.thresholds) > 1:
        return None
    values = np.arange(inputs.min, inputs.max + 1)
    levels = table.lowest + np.searchsorted(table.thresholds[0], values, side="right")
    scale = levels[1] - levels[0] if len(levels) > 1 else 1
    bias = levels[0] - scale * values[0]
    if scale < 1 or bias % scale or (levels != scale * values + bias).any():
        return None
    return np.array(float(scale)), np.array(float(bias))


def _is_same(new: ir.Node | None, old: ir.Node) -> bool:
    """Tell whether the new node equals the old. Keeping the old one then makes a second run change nothing."""
    if new is None or not is_op(new, "MultiThreshold") or new.inputs[0] is not old.inputs[0]:
        return False
    new_attributes, old_attributes = ({name: attribute(node, name) for name in node.attributes} for node in (new, old))
    if datatype_of(input_of(new, 1)) not in (None, datatype_of(input_of(old, 1))):
        return False
    return new_attributes == old_attributes and np.array_equal(data_of(input_of(new, 1)), data_of(input_of(old, 1)))
