"""Folds a Mul by 1 or -1, as a negative gamma leaves before a threshold, into the weights before or behind it."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    datatype_of,
    has_constant_parameters,
    has_one_reader,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    produced_by,
    set_datatype,
    shape_of,
    static_shape,
)
from qonnx_ext.ops.arrays import is_whole, shrink, varying_axes, with_rank
from qonnx_ext.ops.layers import LAYERS, WeightedSum
from qonnx_ext.ops.movement import chain_before, move_parameter, only_moves, parameter_before, replayed
from qonnx_ext.ops.multithreshold import Channels, add_multithreshold, channel_axis, read_table
from qonnx_ext.ops.ranges import Range, declared_range
from qonnx_ext.ops.windows import keeps_axes, pooled_axes

_MAX_DEPTH = 8  # of sums, pools and Concats between the signs and the weights


def fold_signs_backward(editor: Editor) -> bool:
    """Fold signs into the layers before. Returns whether ranges other than those of a layer's result have changed."""
    has_changed = False
    for node in editor.nodes("Mul"):
        signs = _signs_of(node)
        if signs is not None and (signed := _times(editor, input_of(node), signs, _MAX_DEPTH)) is not None:
            layer = produced_by(input_of(node), *LAYERS)
            has_changed |= layer is None or _is_sum_pool(layer)
            editor.cursor = node
            editor.replace(node.outputs[0], signed)
            if datatype := datatype_of(node.outputs[0]):  # is the tighter one
                set_datatype(signed, datatype)
    return has_changed


def fold_signs_forward(editor: Editor) -> bool:
    """Move signs through a MultiThreshold whose readers take them for free. Returns whether any did move.

    Counting the thresholds that `-x` reaches is counting those that `x` does not.
    """
    has_changed = False
    for node in editor.nodes("MultiThreshold"):
        source, chain = chain_before(input_of(node))
        mul = produced_by(source, "Mul")
        signs = _signs_of(mul) if mul and has_one_reader(source) and is_op(node, "MultiThreshold") else None
        if mul is None or signs is None or not is_constant(input_of(node, 1)):
            continue
        for step in chain:
            signs = move_parameter(step, signs)
        with contextlib.suppress(Refusal):  # too many thresholds: the Mul is the cheaper
            has_changed |= _count_from_the_top(editor, node, replayed(editor, chain, input_of(mul)), signs)
    return has_changed


def _signs_of(node: ir.Node) -> np.ndarray | None:
    """Return the constant of a Mul by 1 or -1 in each element, and None for any other node."""
    source, constant = input_of(node), constant_of(input_of(node, 1))
    is_plain = is_op(node, "Mul") and source.dtype == ir.DataType.FLOAT and source.shape == node.outputs[0].shape
    if constant is None or not is_plain or static_shape(source) is None or not constant.size:
        return None
    return shrink(constant) if (np.abs(constant) == 1).all() else None


def _times(editor: Editor, value: ir.Value, signs: np.ndarray, depth: int) -> ir.Value | None:
    """Compute `value * signs` from copies of the nodes before it and no other node, if that can be done."""
    if (signs > 0).all():
        return value
    source, chain = chain_before(value)
    node = source.producer()
    if node is None or node.domain or not has_one_reader(source) or not depth:
        return None
    if any(static_shape(operand) is None for operand in inputs_of(node)):
        return None
    moved = parameter_before(chain, signs)
    signed = None if moved is None else _signed_result(editor, node, moved, depth - 1)
    return signed and _typed_like(value, replayed(editor, chain, _typed_like(source, signed)))


def _typed_like(original: ir.Value, signed: ir.Value) -> ir.Value:
    """Annotate the signed copy of an integer tensor, so that it stays as it is when scales are propagated again."""
    if (bounds := declared_range(original)) is not None:
        set_datatype(signed, (bounds * Range.between(-1, 1, bipolar=True)).datatype)
    return signed


def _signed_result(editor: Editor, node: ir.Node, signs: np.ndarray, depth: int) -> ir.Value | None:
    operands: list[ir.Value | None] = [None]
    if node.op_type in LAYERS:
        operands = _signed_layer(editor, node, signs, depth)
    elif node.op_type in ("Add", "Sub"):
        operands = [_signed_operand(editor, node, operand, signs, depth) for operand in inputs_of(node)]
    elif node.op_type == "Mul" and is_constant(input_of(node, 1)):
        operands = [input_of(node), _signed_operand(editor, node, input_of(node, 1), signs, depth)]
    elif node.op_type == "Concat":
        operands = [_times(editor, *branch, depth) for branch in zip(inputs_of(node), _by_branch(node, signs))]
    elif node.op_type == "ReduceSum" and has_constant_parameters(node):
        full = with_rank(signs, len(shape_of(node.outputs[0])))
        before = signs if keeps_axes(node) else shrink(np.expand_dims(full, pooled_axes(node)))
        operands = [_times(editor, input_of(node), before, depth), *inputs_of(node)[1:]]
    if None in operands:
        return None
    editor.cursor = node
    return editor.copy(node, operands)[0]


def _signed_operand(editor: Editor, node: ir.Node, value: ir.Value, signs: np.ndarray, depth: int) -> ir.Value | None:
    if (data := constant_of(value)) is not None:
        return _constant(editor, shrink(data * signs))
    return _times(editor, value, signs, depth) if value.shape == node.outputs[0].shape else None


def _signed_layer(editor: Editor, node: ir.Node, signs: np.ndarray, depth: int) -> list[ir.Value | None]:
    weights = _weights_of(node)
    layer = WeightedSum(node)
    if weights is None or not varying_axes(signs, layer.rank) <= {layer.channel_axis}:
        return [None]
    if _is_sum_pool(node) and (source := _times(editor, input_of(node), signs, depth)) is not None:
        return [source, input_of(node, 1)]
    grouped = layer.grouped(weights)
    per_output = np.broadcast_to(signs.reshape(-1).astype(np.float32), grouped.shape[0] * grouped.shape[1])
    return [input_of(node), _constant(editor, layer.ungrouped(grouped * per_output.reshape(*grouped.shape[:2], 1, 1)))]


def _by_branch(node: ir.Node, signs: np.ndarray) -> list[np.ndarray]:
    rank = len(shape_of(node.outputs[0]))
    axis = attribute(node, "axis") % rank
    sizes = [shape_of(branch)[axis] for branch in inputs_of(node)]
    if axis not in varying_axes(signs, rank):
        return [signs] * len(sizes)
    return [shrink(part) for part in np.split(with_rank(signs, rank), np.cumsum(sizes)[:-1], axis)]


def _constant(editor: Editor, data: np.ndarray) -> ir.Value:
    bounds = Range.of_data(data)
    return editor.constant(data + np.float32(0), datatype=bounds.datatype if bounds else None)  # adding 0 drops -0


def _weights_of(node: ir.Node) -> np.ndarray | None:
    weights = constant_of(input_of(node, 1))
    if weights is None or len(node.inputs) > 2 or (node.op_type == "MatMul" and weights.ndim != 2):
        return None
    return weights


def _is_sum_pool(node: ir.Node) -> bool:
    """Tell whether this is a depthwise Conv with ones, an average pool, which hardware computes without weights."""
    weights = _weights_of(node)
    if weights is None or node.op_type != "Conv":
        return False
    return weights.shape[:2] == (attribute(node, "group", 1), 1) and bool((weights == 1).all())


def _count_from_the_top(editor: Editor, node: ir.Node, source: ir.Value, signs: np.ndarray) -> bool:
    """Mirror the thresholds of the channels whose sign is -1, and put the signs behind. Returns whether it did."""
    table, scale, bias = read_table(node)
    ends = 0 if table.bipolar else 2 * table.lowest + table.steps  # the lowest level plus the highest
    if (scale, bias) != (1, 0) or not _takes_signs(node.outputs[0], signs, has_offset=ends != 0):
        return False
    shape = table.channels.shape
    channels = Channels.covering(shape, {*table.channels.axes, *varying_axes(signs, len(shape))})
    if channels.count > table.channels.count and len(channels.axes) > 1:
        return False
    rising = table.spread_over(channels).thresholds.astype(np.float32)
    falling = np.where(np.isinf(rising), -rising, np.nextafter(-rising, np.float32(np.inf)))[:, ::-1]
    thresholds = np.where(channels.flatten(signs)[:, None] < 0, falling, rising)
    editor.cursor = node
    table = replace(table, thresholds=thresholds, channels=channels)
    flipped = editor.add(
        "Mul", [add_multithreshold(editor, source, table, None, channel_axis(node)), editor.constant(signs)]
    )
    offsets = np.where(signs < 0, ends, 0)
    editor.replace(node.outputs[0], editor.add("Add", [flipped, editor.constant(offsets)]) if ends else flipped)
    return True


def _takes_signs(value: ir.Value, signs: np.ndarray, has_offset: bool, depth: int = _MAX_DEPTH) -> bool:
    """Tell whether each reader is a layer that can flip its weights, or a float Mul or Add that is there anyway."""
    for reader, position in value.uses():
        if position or reader.graph is not value.graph or not depth:
            return False
        if only_moves(reader):
            is_free = _takes_signs(reader.outputs[0], move_parameter(reader, signs), has_offset, depth - 1)
        elif is_op(reader, *LAYERS):
            weights, layer = _weights_of(reader), WeightedSum(reader)
            is_per_channel = varying_axes(signs, layer.rank) <= {layer.channel_axis}
            can_flip = weights is not None and is_whole(weights) and not _is_sum_pool(reader)
            is_free = can_flip and is_per_channel and not (has_offset and layer.pads_with_zeros)
        else:
            is_scaling = is_op(reader, "Mul", "Add") and is_constant(input_of(reader, 1))
            is_free = is_scaling and declared_range(reader.outputs[0]) is None
        if not is_free:
            return False
    return not value.is_graph_output()
