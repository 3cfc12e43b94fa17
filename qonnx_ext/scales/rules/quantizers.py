"""A QONNX quantizer that stays in the graph is given a scale of 1, so that its own scale can move on."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.ops.arrays import is_whole
from qonnx_ext.ops.quantizers import Quantizer, read_quantizer
from qonnx_ext.ops.ranges import Range
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import Form


def quantizer(analysis: Analysis, node: ir.Node) -> list[Form]:
    editor, record = analysis.editor, read_quantizer(node)
    if not is_whole(record.zero_point):
        raise Refusal("its zero point is not a whole number", Cause.FRACTIONAL_OFFSET)
    levels = record.range or reachable_levels(analysis, record)
    bounds = levels - Range.of_each(record.zero_point) if record.zero_point.any() else levels
    if (record.scale == 1).all():
        return analysis.result(node, node.outputs[0], bounds)
    inputs = [record.source, editor.constant(1), *node.inputs[2:]]
    if node.op_type != "BipolarQuant":
        divisor = record.scale
        if len(inputs) == 6:  # Trunc: dividing by a power of two more, and back, is exact
            input_scale = analysis.constant(node.inputs[1]) if node.inputs[1] else None
            assert input_scale is not None
            divisor, inputs[4] = record.step, editor.constant(1)
            inputs[1] = editor.constant(input_scale / record.step)
        inputs[0] = analysis.emit("Div", [record.source, editor.constant(divisor)])
    return analysis.result(node, editor.copy(node, inputs)[0], bounds, record.scale)


def reachable_levels(analysis: Analysis, record: Quantizer) -> Range:
    """For a quantizer that does not saturate: the levels that its input can reach."""
    form = analysis.form(record.source)
    if form.range is None:
        first = form.float_input()
        message = f"it does not saturate, and its input has no known bounds: {first}"
        raise Refusal(message, first.code, first.node, first.tensor)
    with np.errstate(all="ignore"):
        ends = form.expression.bounds(form.range.low.astype(np.float32), form.range.high.astype(np.float32))
        levels = np.concatenate([record.level(end).reshape(-1) for end in ends])
    if not np.isfinite(levels).all():
        raise Refusal("it does not saturate, and its input has no finite bounds", Cause.TOO_WIDE)
    return Range.between(levels.min(), levels.max())
