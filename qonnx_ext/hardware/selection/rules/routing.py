"""Layers for nodes that only regroup, reorder, join or split streams."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import Shape, attribute, input_of, inputs_of, is_constant, produced_by, shape_of
from qonnx_ext.hardware.layers.matrix import MAX_HLS_FOLDS
from qonnx_ext.hardware.nodes import add_pass_through, kind_of
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.hardware.selection.rules.images import window_layers
from qonnx_ext.hardware.selection.rules.products import reshape_layer, selecting_mvau
from qonnx_ext.lowering.images import NO_PADS
from qonnx_ext.ops.movement import RESHAPES, permutation
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.ops.windows import Window
from qonnx_ext.targets import Fault

_MAX_COPIED_CHANNELS = 256  # an MVAU that only regroups has this many weights squared


def reshape(planner: Planner, node: ir.Node) -> Choice:
    """Leave the Reshape to a neighbour that does not mind, since a stream has no shape. Else give it a layer."""
    source, output = input_of(node), node.outputs[0]
    # Windows are many times as large as their image, so the hardware does not begin behind them.
    role = planner.role_for(source, on_integers=Role.STREAM if produced_by(source, "Im2Col") else Role.LINK)
    shape, before = shape_of(output), planner.layer_before(source)
    if shape == shape_of(source):
        return Choice([source], role)
    if planner.sole_reader(output, "MatMul", "XnorPopcountMatMul"):
        # On FINN main, the MVAU's SIMD must then divide the channels of the source.
        has_few_channels = shape_of(source)[-1] * MAX_HLS_FOLDS < shape[-1] and not planner.options.keeps_stock_layers
        if has_few_channels and Fault.CONVERTS_WITHIN_VECTORS in planner.target.faults:
            raise Refusal(f"this FINN flattens at most {MAX_HLS_FOLDS} pixels for an HLS MVAU", Cause.NEWER_FINN)
        return Choice([source], role)
    if before is not None and kind_of(before) == "Shuffle":
        return Choice(planner.altered(before, before.inputs, [shape], out_shape=list(shape)), role)
    keeps_vectors = shape[-1:] == shape_of(source)[-1:] and len(shape) in (2, 4)
    if before is not None and kind_of(before) == "MVAU" and is_constant(input_of(before, 1)) and keeps_vectors:
        return Choice(planner.altered(before, before.inputs, [shape], numInputVectors=list(shape[:-1])), role)
    if not planner.has("Reshape"):
        if planner.sole_reader(output, "Transpose") is not None:
            return Choice([None], role)  # the Shuffle reads the source itself
        if declared_range(source) is not None and len(shape) > 1 and shape[-1] <= _MAX_COPIED_CHANNELS:
            return Choice([selecting_mvau(planner, source, np.arange(shape[-1]), shape)], role)
    return Choice([reshape_layer(planner, source, shape)], role)


def transpose(planner: Planner, node: ir.Node) -> Choice:
    """Make a Shuffle, which takes on a Reshape before it. A sliding window is smaller, where one will do."""
    source, shape = input_of(node), shape_of(node.outputs[0])
    is_wanted_at_input = planner.options.shuffles_input and planner.has("Shuffle") and not planner.has_core
    role = planner.role_for(source, on_integers=Role.STREAM if is_wanted_at_input else Role.LINK)
    untransposed, perm = shape_of(source), permutation(node, len(shape))
    if (before := produced_by(source, *RESHAPES)) is not None and planner.is_read_once(source):
        source = input_of(before)
    blocks = _swapped_blocks(untransposed, perm)
    if blocks is not None and planner.has("Reshape") and not planner.options.keeps_stock_layers:
        # A dilated window takes every `second`th vector of a row. It buffers that row only, and folds over the vectors.
        rows, first, second, width = blocks
        image = reshape_layer(planner, source, (1, rows, first * second, width))
        swapped = window_layers(planner, image, Window((1, first), (1, 1), (1, second), NO_PADS), is_depthwise=False)
        return Choice([reshape_layer(planner, swapped, shape)], role)
    shuffled = planner.layer(
        "Shuffle",
        [source],
        shape,
        in_shape=list(shape_of(source)),
        transpose_in_shape=list(untransposed),
        perm=perm,
        transpose_out_shape=list(shape),
        out_shape=list(shape),
        NumChannels=untransposed[-1],
        SIMD=1,
    )
    return Choice([shuffled], role)


def _swapped_blocks(shape: Shape, perm: list[int]) -> Shape | None:
    """Return `(A, B, C, D)`, each above 1, if the Transpose only swaps B and C of its input in that shape."""
    order = [axis for axis in perm if shape[axis] > 1]
    moved = [axis for axis, unmoved in zip(order, sorted(order)) if axis != unmoved]
    if not moved:
        return None
    start, middle, end = min(moved), moved[0], max(moved) + 1
    swapped = [axis for axis in (*range(middle, end), *range(start, middle)) if shape[axis] > 1]
    blocks = tuple(map(math.prod, (shape[:start], shape[start:middle], shape[middle:end], shape[end:])))
    return blocks if moved == swapped and min(blocks) > 1 else None


def concat(planner: Planner, node: ir.Node) -> Choice:
    inputs, shape = inputs_of(node), shape_of(node.outputs[0])
    if any(map(is_constant, inputs)):
        raise Refusal("it joins a constant to a stream")
    for value in inputs:
        planner.integers(value)
    if attribute(node, "axis") % len(shape) != len(shape) - 1:
        raise Refusal("FINN joins streams along the last axis only")
    widths = [shape_of(value)[-1] for value in inputs]
    if Fault.WHOLE_CONCAT_WORDS in planner.target.faults:  # a pass-through is cheap to fold to the whole width
        inputs = [
            value if width == widths[0] else add_pass_through(planner.editor, value)
            for value, width in zip(inputs, widths)
        ]
    is_newer_layer = planner.target.mixes_concat_types
    sizes = {"ChannelsPerStream": widths, "SIMD": 1} if is_newer_layer else {"ElemsPerStream": widths}
    return Choice([planner.layer("StreamingConcat", inputs, shape, numInputVectors=list(shape[:-1]), **sizes)])


def split(planner: Planner, node: ir.Node) -> Choice:
    """Make a StreamingSplit of equal parts that are all read, and else an MVAU that selects for each part."""
    source, shapes = input_of(node), [shape_of(value) for value in node.outputs]
    role = planner.role_for(source, on_integers=Role.LINK)
    *vector_axes, _ = shape_of(source)
    if attribute(node, "axis", 0) % len(shapes[0]) != len(vector_axes):
        raise Refusal("FINN splits streams along the last axis only")
    widths = [shape[-1] for shape in shapes]
    is_read = [bool(value.uses()) or value.is_graph_output() for value in node.outputs]
    # InsertFIFO takes the first output's shape for all, and an output that nothing drains would stall the others.
    if planner.has("StreamingSplit") and len(set(widths)) == 1 and all(is_read):
        sizes = {"ChannelsPerStream": widths, "numInputVectors": vector_axes}
        return Choice(planner.layer_with_outputs("StreamingSplit", [source], shapes, SIMD=1, **sizes), role)
    if declared_range(source) is None:
        raise Refusal("it splits floats unevenly", Cause.READS_FLOATS)
    channels = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
    parts = zip(channels, shapes, is_read)
    return Choice([selecting_mvau(planner, source, own, shape) if read else None for own, shape, read in parts], role)
