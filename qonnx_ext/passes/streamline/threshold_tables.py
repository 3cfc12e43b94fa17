"""Lets a table of thresholds do work for free: that of a second table, or of adding a whole number."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    has_one_reader,
    input_of,
    is_constant,
    is_op,
    produced_by,
    static_shape,
)
from qonnx_ext.ops.arrays import is_whole, shrink, varying_axes
from qonnx_ext.ops.movement import chain_before, is_movement, parameter_before, replayed
from qonnx_ext.ops.multithreshold import (
    Channels,
    ThresholdTable,
    add_multithreshold,
    add_trimmed_multithreshold,
    channel_axis,
    read_plain_table,
    read_table,
)
from qonnx_ext.ops.ranges import Range, declared_bits

_BITS_WORTH_A_LAYER = 2**14  # of table: less than one block RAM, against a layer's comparators and its FIFO


def merge_tables(editor: Editor) -> bool:
    """Merge two tables in a row into the first, unless that makes them larger. Returns whether any were merged.

    Data movement and MaxPool between them commute with the second, since it rises.
    """
    has_changed = False
    for second in filter(_is_table, editor.nodes("MultiThreshold")):
        source, chain = chain_before(input_of(second), with_max_pools=True)
        first = source.producer()
        if first is None or not _is_table(first) or not has_one_reader(source):
            continue
        if (merged := _merged(first, chain, second)) is not None:
            editor.cursor = first
            levels = add_multithreshold(editor, input_of(first), merged, None, channel_axis(first))
            levels = replayed(editor, chain, levels)
            editor.cursor = second
            editor.replace(second.outputs[0], levels)
            has_changed = True
    return has_changed


def fold_offsets_into_thresholds(editor: Editor, ranges: Mapping[ir.Value, Range], extra_bits: int) -> bool:
    """Fold a whole number that is added to a MultiThreshold into its `out_bias`, for at most `extra_bits`.

    `ranges` has what is known of the integer tensors. Returns whether a table may now be one that only
    renumbers.
    """
    may_only_renumber = False
    for node in editor.nodes("Add"):
        source = input_of(node)
        producer = produced_by(source, "MultiThreshold")
        if producer is None or not _is_table(producer) or attribute(producer, "out_scale", 1.0) != 1:
            continue
        if (offset := _whole_offset(node)) is None or not has_one_reader(source):
            continue
        table, _, bias = read_table(producer)
        inputs = ranges.get(input_of(producer))
        table = table if inputs is None else table.trimmed_to(inputs)
        shifted = replace(table, lowest=table.lowest + offset)
        if bias == 0 and shifted.levels(inputs).bits <= table.levels(inputs).bits + extra_bits:
            editor.cursor = producer
            with contextlib.suppress(Refusal):  # too many thresholds
                output = add_trimmed_multithreshold(editor, input_of(producer), shifted, inputs, channel_axis(producer))
                editor.replace(node.outputs[0], output)
                may_only_renumber |= inputs is not None and inputs.max - inputs.min <= table.steps
    return may_only_renumber


def _whole_offset(add: ir.Node) -> int | None:
    constant = constant_of(input_of(add, 1))
    if constant is None or not is_op(add, "Add") or input_of(add).shape != add.outputs[0].shape:
        return None
    offset = shrink(constant)
    return int(offset) if not offset.ndim and is_whole(offset) and abs(offset) <= 2**16 else None


def _is_table(node: ir.Node) -> bool:
    if not is_op(node, "MultiThreshold") or not is_constant(input_of(node, 1)):
        return False
    shape = static_shape(input_of(node))
    return input_of(node).dtype == ir.DataType.FLOAT and shape is not None and 0 not in shape


def _merged(first: ir.Node, chain: Sequence[ir.Node], second: ir.Node) -> ThresholdTable | None:
    """Return the table that does the work of both nodes, or None if there is none or it would cost more."""
    inner, outer = read_plain_table(first), read_plain_table(second)
    if inner is None or outer is None:
        return None
    rows = parameter_before(chain, shrink(outer.channels.numbers))  # of the second table, for each element
    if rows is None:
        return None
    shape = inner.channels.shape
    channels = Channels.covering(shape, {*inner.channels.axes, *varying_axes(rows, len(shape))})
    width, outer_width = declared_bits(input_of(first)), declared_bits(input_of(second))
    separate_bits = inner.thresholds.size * width + outer.thresholds.size * outer_width
    if channels.count * outer.steps * width > separate_bits + _BITS_WORTH_A_LAYER:
        return None
    widens_a_pool = not all(map(is_movement, chain)) and declared_bits(second.outputs[0]) > outer_width
    if widens_a_pool or (len(channels.axes) > 1 and channels.count > inner.channels.count):
        return None
    # Reaching a threshold of the second takes so many steps of the first.
    wanted = outer.thresholds[channels.flatten(rows).astype(np.int64)].astype(np.float64)
    steps = np.ceil((wanted + 1) / 2 if inner.bipolar else wanted - inner.lowest).clip(0, inner.steps + 1)
    edges = np.pad(inner.thresholds, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    own_rows = channels.flatten(inner.channels.numbers)
    return replace(outer, thresholds=edges[own_rows[:, None], steps.astype(np.int64)], channels=channels)
