"""Quantized constants become integer tensors, whose scale moves to the far side of the layer that reads them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import attribute, input_of, is_constant, shape_of
from qonnx_ext.ops.arrays import is_whole, shrink, varying_axes, with_rank
from qonnx_ext.ops.elementwise import MUL
from qonnx_ext.ops.layers import WeightedSum
from qonnx_ext.ops.quantizers import read_quantizer
from qonnx_ext.ops.ranges import Range
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import BASE, Expression, Form, scaled
from qonnx_ext.scales.rules.movement_and_pools import movement
from qonnx_ext.scales.rules.weighted_sums import product_scale


def constant_quantizer(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Compute the levels of a quantized constant, and leave its scale pending."""
    for position, value in enumerate(node.inputs[1:], start=1):
        if value is not None and not is_constant(value) and (data := analysis.constant(value)) is not None:
            # The parameter is quantized itself.
            analysis.editor.set_input(node, position, analysis.editor.constant(data))
    quantizer = read_quantizer(node)
    data = analysis.constant(quantizer.source)
    if data is None:
        raise Refusal("it quantizes an activation")
    with np.errstate(all="ignore"):
        levels = quantizer.level(data)
    if np.isnan(levels).any():
        raise Refusal("its input holds NaN", Cause.FLOAT_WEIGHTS)
    if not is_whole(quantizer.zero_point):
        return [Form(analysis.editor.constant(quantizer.dequantize(levels)), None)]
    bounds = quantizer.range or Range.of_data(levels)
    if bounds is not None and quantizer.zero_point.any():
        levels = levels - quantizer.zero_point
        bounds = Range.between(bounds.low - quantizer.zero_point, bounds.high - quantizer.zero_point)
    base = analysis.editor.initializer(_compact(levels, bounds))
    analysis.forms[base] = Form(base, bounds, distance=0)
    return [Form(base, bounds, Expression(MUL, BASE, quantizer.scale.astype(np.float32)))]


def _compact(levels: np.ndarray, bounds: Range | None) -> ir.TensorProtocol:
    """Return levels as a tensor that is float32 to its readers, but takes one byte a weight while it waits."""
    if bounds is None or bounds.min < -128 or bounds.max > 127 or levels.size < 2**16:
        return ir.Tensor(np.asarray(levels + 0.0, np.float32))  # adding 0 turns -0 into 0
    small = levels.astype(np.int8)
    return ir.LazyTensor(lambda: ir.Tensor(small.astype(np.float32)), ir.DataType.FLOAT, ir.Shape(small.shape))


def weighted_layer(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Let a layer read the integer weights, and leave their scale pending behind it."""
    operands = [input_of(node), input_of(node, 1)]
    scales = [np.ones(()), np.ones(())]
    for position in (0, 1) if node.op_type == "MatMul" else (1,):
        form = analysis.form(operands[position])
        if is_constant(form.base) and form.base is not operands[position]:
            affine = form.expression.affine
            if form.range is None or affine is None or affine[1].any():
                raise Refusal("its weights are not whole multiples of their scale", Cause.FLOAT_WEIGHTS)
            operands[position], scales[position] = form.base, affine[0]
    if len(node.inputs) > 2:
        raise Refusal("it has a bias input")
    move = _product_scale if node.op_type == "MatMul" else _convolution_scale
    scale = move(analysis, node, operands, scales)
    base = analysis.on_bases(node, *operands)[0]
    return [Form(base, None, scaled(scale), distance=0 if base is node.outputs[0] else None)]


def lookup(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Gather from a table of integers. If it has a scale for each row, those are gathered too."""
    form, indices = analysis.form(input_of(node)), input_of(node, 1)
    affine, rank = form.expression.affine, len(shape_of(form.base))
    axis = attribute(node, "axis", 0) % rank
    is_integer_table = is_constant(form.base) and form.range is not None and not is_constant(indices)
    if not is_integer_table or affine is None or affine[1].any() or axis not in varying_axes(affine[0], rank):
        return movement(analysis, node)
    editor, table = analysis.editor, with_rank(affine[0], rank)
    levels = analysis.visited(editor.copy(node, [form.base, indices])[0])
    shape = (*table.shape[:axis], *shape_of(indices), *table.shape[axis + 1 :])
    scales = editor.copy(node, [editor.constant(table), indices], [shape])[0]
    return analysis.substitute(node, editor.add("Mul", [levels, scales]))


def _product_scale(analysis: Analysis, node: ir.Node, operands: list[ir.Value], scales: list[np.ndarray]) -> np.ndarray:
    """Return the scale of a MatMul's result. One that varies only along the summed axis goes onto the other operand."""
    ranks = [len(shape_of(operand)) for operand in operands]
    summed = [ranks[0] - 1, max(ranks[1] - 2, 0)]
    for own, other in ((0, 1), (1, 0)):
        if varying_axes(scales[own], ranks[own]) == {summed[own]} and not is_constant(operands[other]):
            factor = scales[own].reshape(-1, *[1] * (ranks[other] - 1 - summed[other]))
            operands[other] = analysis.editor.add("Mul", [operands[other], analysis.editor.constant(factor)])
            scales[own] = np.ones(())
    return product_scale(scales[0], shape_of(operands[0]), scales[1], shape_of(operands[1]))


def _convolution_scale(
    analysis: Analysis, node: ir.Node, operands: list[ir.Value], scales: list[np.ndarray]
) -> np.ndarray:
    """Return the scale of a convolution's result. One that varies by input channel goes onto the input."""
    if scales[1].ndim == 0:
        return scales[1]
    layer = WeightedSum(node)
    full = layer.grouped(np.broadcast_to(scales[1], shape_of(operands[1])))
    axes = varying_axes(shrink(full), 4)
    group, output, input_ = 0, 1, 2
    if axes <= {group, output}:
        return layer.per_channel(full[:, :, 0, 0])
    if not axes <= {group, input_}:
        raise Refusal("the scale of its weights varies both within and between the sums", Cause.FLOAT_WEIGHTS)
    per_input = analysis.editor.constant(layer.per_channel(full[:, 0, :, 0]))
    operands[0] = analysis.editor.add("Mul", [operands[0], per_input])
    return np.ones(())
