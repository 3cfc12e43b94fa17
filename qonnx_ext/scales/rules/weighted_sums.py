"""Rules for Conv, ConvTranspose and MatMul. The scale must not vary within a sum, and the bias goes through."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import attribute, constant_of, input_of, inputs_of, produced_by, shape_of
from qonnx_ext.ops.arrays import shrink, varying_axes, with_rank
from qonnx_ext.ops.layers import WeightedSum
from qonnx_ext.ops.runtime import kernel_of
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import Form, Need, ScaledIntegers
from qonnx_ext.scales.multipliers import centered, exact_unit, on_one_scale, without_bias
from qonnx_ext.scales.ratios import whole_quotient

_MAX_WEIGHT_MULTIPLIER = 16  # each doubling costs the weights a bit
_MAX_BRANCHES = 16
_MAX_INPUT_BITS = 36  # 8 bits with the finest multipliers, and room for scales that lie far apart


class _Part(NamedTuple):
    """One of several layers whose results add up to that of the original."""

    operand: ScaledIntegers
    weights: np.ndarray  # as `WeightedSum.grouped` gives them


def weighted_sum(analysis: Analysis, node: ir.Node) -> list[Form]:
    operand = analysis.integers(input_of(node))
    weights = constant_of(input_of(node, 1))
    if node.op_type == "MatMul" and (weights is None or weights.ndim != 2):
        return _product(analysis, node, operand, analysis.integers(input_of(node, 1)))
    if weights is None:
        analysis.integers(input_of(node, 1))  # refuses a minifloat, with its node
    if weights is None or len(node.inputs) > 2:
        raise Refusal("its weights are computed at run time", Cause.NOT_STATIC)
    if analysis.form(input_of(node, 1)).range is None:
        raise Refusal("its weights are not integers times one scale per output channel", Cause.FLOAT_WEIGHTS)
    layer = WeightedSum(node)
    grouped = layer.grouped(weights)
    # The input needs one scale in each sum. From the cheapest way to the dearest: small multipliers in the weights,
    # a layer for each branch of a Concat, a layer for each of two scales, and wider integers at the input.
    if _varies_between_positions(layer, operand.scale):
        operand = on_one_scale(analysis, operand)
    if _small_multipliers(layer, operand.scale) is None and (parts := _by_branch(analysis, layer, operand, grouped)):
        return _sum_of_parts(analysis, layer, parts, np.zeros(()))
    if layer.pads_with_zeros and operand.bias.any():
        operand = _ready_for_padding(analysis, layer, operand)
    found = _small_multipliers(layer, operand.scale)
    if found is None and (parts := _by_scale(layer, operand, grouped)):
        return _sum_of_parts(analysis, layer, parts, _bias_through(layer, weights, operand))
    if found is None:
        operand = on_one_scale(analysis, operand)
        found = np.ones(()), operand.scale
    _require_narrow_input(analysis, node, operand)
    multipliers, scale = found
    integer_weights = input_of(node, 1)
    if multipliers.ndim:
        grouped = grouped * multipliers
        integer_weights = _weights(analysis, layer, grouped)
    base = analysis.on_bases(node, operand.base, integer_weights)[0]
    bias = _bias_through(layer, weights, operand)
    return analysis.result(node, base, layer.output_range(grouped, operand.range), scale, bias)


def _require_narrow_input(analysis: Analysis, node: ir.Node, operand: ScaledIntegers) -> None:
    if operand.range.bits > _MAX_INPUT_BITS:
        source = analysis.form(input_of(node))
        if source.expression.affine is None:
            raise source.float_input()
        raise Refusal(f"its input would be integers of {operand.range.bits} bits", Cause.TOO_WIDE)


def _varies_between_positions(layer: WeightedSum, scale: np.ndarray) -> bool:
    """Tell whether the scale varies in a way that neither the weights nor the output's scale can follow."""
    axes = varying_axes(scale, layer.rank)
    if layer.channel_axis in axes:
        return len(axes) > 1
    return layer.node.op_type != "MatMul" and not axes <= {0}


def _small_multipliers(layer: WeightedSum, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return small whole factors for the weights that leave one scale to each group, and the output's scale."""
    if layer.channel_axis not in varying_axes(scale, layer.rank):
        return np.ones(()), scale
    scales = layer.of_inputs(scale)
    smallest = np.where(scales == 0, np.inf, np.abs(scales)).argmin(axis=2, keepdims=True)
    unit = np.take_along_axis(scales, smallest, axis=2)
    multipliers = np.ones(()) if (scales == unit).all() else whole_quotient(scales, unit)
    if multipliers is None or np.abs(multipliers).max() > _MAX_WEIGHT_MULTIPLIER:
        return None
    outputs = shape_of(layer.node.outputs[0])[layer.channel_axis]
    return multipliers, layer.per_channel(np.repeat(unit.reshape(-1), outputs // layer.groups))


def _ready_for_padding(analysis: Analysis, layer: WeightedSum, operand: ScaledIntegers) -> ScaledIntegers:
    """Move the bias into the integers where that pays, since padding stands for 0 only without a bias.

    A bias that stays gives each border position a bias of its own.
    """
    if (unit := exact_unit(operand)) is not None:
        return centered(analysis, operand, unit)
    if analysis.need(layer.node) is Need.FLOATS:
        return operand
    is_depthwise = layer.groups == layer.channels
    if is_depthwise and varying_axes(operand.bias, layer.rank) <= {layer.channel_axis}:
        refined = without_bias(analysis, operand)
        if not _varies_between_positions(layer, refined.scale):
            return refined
    return on_one_scale(analysis, operand, with_bias=True)


def _weights(analysis: Analysis, layer: WeightedSum, grouped: np.ndarray) -> ir.Value:
    value = analysis.editor.constant(layer.ungrouped(grouped) + 0.0)
    analysis.form(value)
    return value


def _bias_through(layer: WeightedSum, weights: np.ndarray, operand: ScaledIntegers) -> np.ndarray:
    """Return what the layer makes of its input's bias."""
    bias = with_rank(operand.bias, layer.rank)
    if not bias.any():
        return np.zeros(())
    if layer.node.op_type == "MatMul":
        return shrink(np.broadcast_to(bias, (*bias.shape[:-1], layer.channels)) @ weights.astype(np.float64))
    if not layer.pads_with_zeros and varying_axes(bias, layer.rank) <= {1}:
        return layer.per_channel((layer.grouped(weights) * layer.of_inputs(bias)).sum(axis=(2, 3)))
    everywhere = np.broadcast_to(bias.astype(np.float32), shape_of(operand.base))
    return shrink(kernel_of(layer.node)([everywhere, weights])[0].astype(np.float64))


def _by_branch(analysis: Analysis, layer: WeightedSum, operand: ScaledIntegers, grouped: np.ndarray) -> list[_Part]:
    """Give the branches of each scale behind a Concat their own layer. That takes no more weights or wider inputs."""
    axis = layer.channel_axis
    branches = _branches(operand.base, axis) if layer.groups == 1 else []
    sizes = [shape_of(branch)[axis] for branch in branches]
    if len(branches) < 2:
        return []
    magnitudes = np.split(np.abs(layer.of_inputs(operand.scale)).reshape(-1), np.cumsum(sizes)[:-1])
    groups: dict[bytes, list[int]] = {}
    for index, found in enumerate(magnitudes):
        groups.setdefault(np.unique(found).tobytes(), []).append(index)
    if not 1 < len(groups) <= _MAX_BRANCHES:
        return []
    parts = []
    for members in groups.values():
        channels = np.flatnonzero(np.isin(np.repeat(np.arange(len(branches)), sizes), members))
        base = _concatenated(analysis, [branches[index] for index in members], axis)
        bounds = analysis.form(base).range
        assert bounds is not None
        scale, bias = (_of_channels(layer, parameter, channels) for parameter in (operand.scale, operand.bias))
        parts.append(_Part(ScaledIntegers(base, bounds, scale, bias), grouped[:, :, channels]))
    return parts


def _branches(value: ir.Value, axis: int) -> list[ir.Value]:
    """Return the tensors that are joined along this axis, through nested Concats."""
    found: list[ir.Value] = []
    pending = [value]
    while pending:
        branch = pending.pop()
        concat = produced_by(branch, "Concat")
        is_along_axis = concat is not None and attribute(concat, "axis") % len(shape_of(branch)) == axis
        if concat is not None and is_along_axis and len(found) + len(pending) <= 4 * _MAX_BRANCHES:
            pending += reversed(inputs_of(concat))
        else:
            found.append(branch)
    return found


def _of_channels(layer: WeightedSum, parameter: np.ndarray, channels: np.ndarray) -> np.ndarray:
    if layer.channel_axis not in varying_axes(parameter, layer.rank):
        return parameter
    return shrink(with_rank(parameter, layer.rank).take(channels, layer.channel_axis))


def _concatenated(analysis: Analysis, branches: list[ir.Value], axis: int) -> ir.Value:
    if len(branches) == 1:
        return branches[0]
    shape = list(shape_of(branches[0]))
    shape[axis] = sum(shape_of(branch)[axis] for branch in branches)
    return analysis.emit("Concat", branches, shape=tuple(shape), axis=axis)


def _by_scale(layer: WeightedSum, operand: ScaledIntegers, grouped: np.ndarray) -> list[_Part]:
    """Give each of just two scales a layer on the whole input. That costs less than an input of 12 more bits."""
    scales = layer.of_inputs(operand.scale)
    magnitudes = np.unique(np.abs(scales[scales != 0]))
    if len(magnitudes) != 2:
        return []
    return [
        _Part(
            replace(operand, scale=np.asarray(magnitude), bias=np.zeros(())),
            grouped * np.where(np.abs(scales) == magnitude, np.sign(scales), 0),
        )
        for magnitude in magnitudes
    ]


def _sum_of_parts(analysis: Analysis, layer: WeightedSum, parts: list[_Part], bias: np.ndarray) -> list[Form]:
    editor, node = analysis.editor, layer.node
    # A part may be split again. It is a summand, so the order of its values is not enough.
    part_need = Need.FLOATS if analysis.need(node) is Need.FLOATS else Need.INTEGERS
    results = []
    for part in parts:
        (result,) = editor.copy(node, [analysis.as_tensor(part.operand), _weights(analysis, layer, part.weights)])
        form = analysis.form(analysis.visited(result, part_need))
        if form.range is None:
            raise Refusal("its integer form would be too wide", Cause.TOO_WIDE)
        results.append(result)
    total = results[0]
    # Even where only floats follow, the sum is made on integers: then the hardware still has one result.
    last_need = Need.ORDER if analysis.need(node) is Need.ORDER else Need.INTEGERS
    for result in results[1:]:
        need = last_need if result is results[-1] else Need.INTEGERS
        total = analysis.visited(editor.add("Add", [total, result]), need)
    if bias.any():
        total = analysis.visited(editor.add("Add", [total, editor.constant(bias)]), last_need)
    return analysis.substitute(node, total)


def _product(analysis: Analysis, node: ir.Node, a: ScaledIntegers, b: ScaledIntegers) -> list[Form]:
    """Multiply the integers of any other MatMul: two activations, batched weights, or weights on the left."""
    a_shape, b_shape = shape_of(a.base), shape_of(b.base)
    a = _factor(analysis, a, summed_axis=len(a_shape) - 1)
    b = _factor(analysis, b, summed_axis=max(len(b_shape) - 2, 0))
    bounds = (a.range.hull() * b.range.hull()).summed(a_shape[-1])
    scale = product_scale(a.scale, a_shape, b.scale, b_shape)
    return analysis.result(node, analysis.on_bases(node, a.base, b.base)[0], bounds, scale)


def _factor(analysis: Analysis, operand: ScaledIntegers, summed_axis: int) -> ScaledIntegers:
    """Return an operand of a MatMul without a bias, and with one scale in each sum."""
    refined = without_bias(analysis, operand)
    if summed_axis in varying_axes(refined.scale, len(shape_of(operand.base))):
        return on_one_scale(analysis, operand, with_bias=True)
    return refined


def product_scale(a: np.ndarray, a_shape: tuple[int, ...], b: np.ndarray, b_shape: tuple[int, ...]) -> np.ndarray:
    """Return the scale of a MatMul's result, from those of its operands."""
    a, b = with_rank(a, len(a_shape)), with_rank(b, len(b_shape))
    if a.shape[-1] > 1 or b.shape[max(b.ndim - 2, 0)] > 1:
        raise Refusal("the scale of an operand varies along the axis that it sums over", Cause.MIXED_SCALES)
    return shrink(a @ b)
