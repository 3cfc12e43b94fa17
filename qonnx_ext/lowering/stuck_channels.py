"""A channel that has one value for every input needs no hardware: the next layer takes it as a constant."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    attribute,
    data_of,
    datatype_of,
    has_one_reader,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    produced_by,
    shape_of,
    static_shape,
)
from qonnx_ext.lowering.views import integer_constant, integer_range, typed_like
from qonnx_ext.ops.arrays import along, shrink, varying_axes
from qonnx_ext.ops.layers import WeightedSum
from qonnx_ext.ops.movement import RESHAPES, move_data
from qonnx_ext.ops.multithreshold import channel_axis, read_table
from qonnx_ext.ops.ranges import EXACT_IN_FLOAT32, declared_range, weighted_sum_range

_SMALL_PRIMES = (2, 3, 5, 7)


def fold_stuck_channels(editor: Editor) -> None:
    """Drop the stuck channels of each quantizer between two dense layers. Max pools and reshapes may follow it."""
    for node in editor.nodes("MultiThreshold"):
        first = _dense_layer(input_of(node).producer()) if has_one_reader(input_of(node)) else None
        path = _path_to_reader(node.outputs[0])
        second = _dense_layer(path[-1]) if path else None
        if first and second and _quantizes_channels_of(node, first):
            _fold(editor, first, node, path[:-1], second)


def _dense_layer(node: ir.Node | None) -> WeightedSum | None:
    if node is None or not is_op(node, "Conv", "MatMul") or len(node.inputs) != 2 or attribute(node, "group", 1) != 1:
        return None
    weights = input_of(node, 1)
    is_integer = all(static_shape(value) and declared_range(value) for value in inputs_of(node))
    if not is_constant(weights) or not is_integer or weights.dtype != ir.DataType.FLOAT:
        return None
    return WeightedSum(node) if node.op_type == "Conv" or len(shape_of(weights)) == 2 else None


def _quantizes_channels_of(node: ir.Node, layer: WeightedSum) -> bool:
    return is_op(node, "MultiThreshold") and is_constant(input_of(node, 1)) and channel_axis(node) == layer.channel_axis


def _path_to_reader(value: ir.Value) -> list[ir.Node]:
    """Return max pools, then reshapes, then one more node. Return none if a tensor on the way has other readers."""
    path: list[ir.Node] = []
    while has_one_reader(value) and (reader := value.consumers()[0]).inputs[0] is value:
        path.append(reader)
        is_pool = is_op(reader, "MaxPool") and len(reader.outputs) == 1 and not produced_by(value, *RESHAPES)
        if not is_pool and not is_op(reader, *RESHAPES):
            return path
        value = reader.outputs[0]
    return []


def _fold(editor: Editor, first: WeightedSum, quantizer: ir.Node, between: list[ir.Node], second: WeightedSum) -> None:
    pools = [node for node in between if node.op_type == "MaxPool"]
    pooled = (pools[-1] if pools else quantizer).outputs[0]
    lowest, highest = _levels_reached(first, quantizer)
    # A channel that is stuck at another value than 0 adds a constant to the second layer's sums.
    next_quantizer = _quantizer_that_takes_offsets(second)
    can_go = (lowest == highest) & ((lowest == 0) | (next_quantizer is not None))
    kept, channels = _channels_to_keep(can_go), np.arange(len(lowest))
    if len(kept) == len(channels) or (pools and first.channel_axis != 1):
        return
    sources = np.broadcast_to(along(channels, first.channel_axis, first.rank), shape_of(pooled))
    for reshape in between[len(pools) :]:
        sources = move_data(reshape, sources)[0]
    if not varying_axes(shrink(sources), second.rank) <= {second.channel_axis}:
        return
    sources = np.broadcast_to(shrink(sources).ravel(), second.channels)  # the channel behind each of its inputs
    is_dropped = ~np.isin(sources, kept)
    weights = second.grouped(data_of(input_of(second.node, 1)))
    remaining = np.where(is_dropped[:, None], np.float32(0), weights) + np.float32(0)  # adding 0 turns -0 into 0
    editor.set_input(second.node, 1, integer_constant(editor, second.ungrouped(remaining)))
    offsets = np.einsum("oit,i->o", weights[0], np.where(is_dropped, lowest[sources], 0).astype(np.float64))
    if offsets.any() and next_quantizer is not None:
        thresholds = np.ceil(read_table(next_quantizer)[0].thresholds) - offsets[:, None]
        thresholds = thresholds.clip(-EXACT_IN_FLOAT32, EXACT_IN_FLOAT32)
        editor.set_input(next_quantizer, 1, integer_constant(editor, thresholds))
    narrowed = _with_channels(editor, first, quantizer, pools, kept)
    # The second layer reads any channel in place of a dropped one, with weights of 0. Lowering makes that free.
    stand_ins = editor.constant(np.searchsorted(kept, channels).clip(max=len(kept) - 1), np.int64)
    editor.replace(pooled, editor.add("Gather", [narrowed, stand_ins], shape_of(pooled), axis=first.channel_axis))


def _levels_reached(layer: WeightedSum, quantizer: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest output of each channel of a quantizer behind this layer."""
    source, weights = inputs_of(layer.node)
    sums = weighted_sum_range(layer.grouped(data_of(weights)), integer_range(source))
    table, scale, bias = read_table(quantizer)
    return table.level(sums.low) * scale + bias, table.level(sums.high) * scale + bias


def _quantizer_that_takes_offsets(layer: WeightedSum) -> ir.Node | None:
    """Return the layer's only reader, if that is a quantizer whose thresholds can make up for a constant input."""
    output = layer.node.outputs[0]
    sums = declared_range(output)
    stays_exact = sums is not None and max(-sums.min, sums.max) < EXACT_IN_FLOAT32 // 2
    if layer.pads_with_zeros or not stays_exact or not has_one_reader(output):
        return None
    return next((reader for reader in output.consumers() if _quantizes_channels_of(reader, layer)), None)


def _channels_to_keep(can_go: np.ndarray) -> np.ndarray:
    """Return the channels that must stay, and as many others as it takes to have a count that folds well."""
    needed = max(int((~can_go).sum()), 1)
    count = next(filter(_has_only_small_factors, range(needed, len(can_go))), len(can_go))
    return np.sort(np.argsort(can_go, kind="stable")[:count])


def _has_only_small_factors(number: int) -> bool:
    for prime in _SMALL_PRIMES:
        while number % prime == 0:
            number //= prime
    return number == 1


def _with_channels(
    editor: Editor, layer: WeightedSum, quantizer: ir.Node, pools: list[ir.Node], kept: np.ndarray
) -> ir.Value:
    """Add copies of the layer, its quantizer and the pools that compute only these channels. Return their result."""
    thresholds = read_table(quantizer)[0].thresholds
    constants = {
        layer.node: data_of(input_of(layer.node, 1)).take(kept, axis=1 if layer.node.op_type == "MatMul" else 0),
        quantizer: thresholds[kept] if len(thresholds) > 1 else thresholds,
    }
    result = input_of(layer.node)
    for node in (layer.node, quantizer, *pools):
        editor.cursor, inputs, shape = node, [result], list(shape_of(node.outputs[0]))
        shape[layer.channel_axis] = len(kept)
        if node in constants:
            inputs.append(editor.constant(constants[node], datatype=datatype_of(input_of(node, 1))))
        result = typed_like(editor.copy(node, inputs, [tuple(shape)])[0], node.outputs[0])
    return result
