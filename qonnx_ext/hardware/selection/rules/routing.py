"""Layers that only regroup, reorder, join or split streams."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import Shape, attribute, input_of, inputs_of, is_constant, produced_by, shape_of
from qonnx_ext.hardware.nodes import add_pass_through, kind_of
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.hardware.selection.rules.images import windows
from qonnx_ext.hardware.selection.rules.matrices import selection
from qonnx_ext.lowering.layers import depthwise_kernel
from qonnx_ext.ops.movement import RESHAPES, permutation
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.ops.windows import Window
from qonnx_ext.targets import Fault

_MAX_COPIED_CHANNELS = 256  # an MVAU that only regroups has this many weights squared


def reshape(planner: Planner, node: ir.Node) -> Choice:
    """A stream has no shape, so a neighbour that does not mind can take this on."""
    source, output = input_of(node), node.outputs[0]
    role = planner.role_for(source, on_integers=Role.LINK)
    shape, before = shape_of(output), planner.layer_before(source)
    reader = planner.sole_reader(output, "MatMul", "XnorPopcountMatMul")
    if shape == shape_of(source) or (reader is not None and depthwise_kernel(reader) is None):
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
            return Choice([selection(planner, source, np.arange(shape[-1]), shape)], role)
    return Choice([_reshaped(planner, source, shape)], role)


def _reshaped(planner: Planner, source: ir.Value, shape: Shape) -> ir.Value:
    if shape == shape_of(source):
        return source
    return planner.layer("Reshape", [source], shape, inp_shape=list(shape_of(source)), out_shape=list(shape))


def transpose(planner: Planner, node: ir.Node) -> Choice:
    source, shape = input_of(node), shape_of(node.outputs[0])
    is_wanted = planner.options.shuffles_input and planner.has("Shuffle") and not planner.has_core
    role = planner.role_for(source, on_integers=Role.STREAM if is_wanted else Role.LINK)
    view, perm = shape_of(source), permutation(node, len(shape))
    if (earlier := produced_by(source, *RESHAPES)) is not None and planner.is_read_once(source):
        source = input_of(earlier)
    blocks = _swapped_blocks(view, perm)
    if blocks is not None and planner.has("Reshape") and not planner.options.keeps_stock_layers:
        # A dilated window takes every `second`th vector of a row. It buffers that row only, and folds over the vectors.
        rows, first, second, width = blocks
        image = _reshaped(planner, source, (1, rows, first * second, width))
        swapped = windows(planner, image, Window((1, first), (1, 1), (1, second), (0, 0, 0, 0)), is_depthwise=False)
        return Choice([_reshaped(planner, swapped, shape)], role)
    shapes = {
        "in_shape": shape_of(source),
        "transpose_in_shape": view,
        "transpose_out_shape": shape,
        "out_shape": shape,
    }
    sizes = {name: list(sizes) for name, sizes in shapes.items()}
    return Choice([planner.layer("Shuffle", [source], shape, perm=perm, SIMD=1, NumChannels=view[-1], **sizes)], role)


def _swapped_blocks(shape: Shape, perm: list[int]) -> Shape | None:
    """`(A, B, C, D)` if the Transpose only swaps B and C, with several rows A and vectors of several elements D."""
    order = [axis for axis in perm if shape[axis] > 1]
    moved = [axis for axis, resting in zip(order, sorted(order)) if axis != resting]
    if not moved:
        return None
    start, middle, end = min(moved), moved[0], max(moved) + 1
    first, second = ([axis for axis in range(*ends) if shape[axis] > 1] for ends in ((start, middle), (middle, end)))
    blocks = tuple(math.prod(shape[slice(*ends)]) for ends in ((0, start), (start, middle), (middle, end), (end, None)))
    return blocks if moved == second + first and min(blocks) > 1 else None


def concat(planner: Planner, node: ir.Node) -> Choice:
    inputs, shape = inputs_of(node), shape_of(node.outputs[0])
    for value in inputs:
        planner.integers(value)
    if any(map(is_constant, inputs)):
        raise Refusal("it joins a constant to a stream")
    if attribute(node, "axis") % len(shape) != len(shape) - 1:
        raise Refusal("FINN joins streams along the last axis only")
    widths = [shape_of(value)[-1] for value in inputs]
    if Fault.WHOLE_CONCAT_WORDS in planner.target.faults:  # a relay is cheap to fold to the whole width
        editor = planner.editor
        inputs = [v if shape_of(v)[-1] == widths[0] else add_pass_through(editor, v) for v in inputs]
    sizes = (
        {"ChannelsPerStream": widths, "SIMD": 1} if planner.target.mixes_concat_types else {"ElemsPerStream": widths}
    )
    return Choice([planner.layer("StreamingConcat", inputs, shape, numInputVectors=list(shape[:-1]), **sizes)])


def split(planner: Planner, node: ir.Node) -> Choice:
    source, shapes = input_of(node), [shape_of(value) for value in node.outputs]
    role = planner.role_for(source, on_integers=Role.LINK)
    *vectors, _ = shape_of(source)
    if attribute(node, "axis", 0) % len(shapes[0]) != len(vectors):
        raise Refusal("FINN splits streams along the last axis only")
    widths = [shape[-1] for shape in shapes]
    is_read = [bool(value.uses()) or value.is_graph_output() for value in node.outputs]
    # InsertFIFO takes the first output's shape for all, and an output that nothing drains would stall the others.
    if planner.has("StreamingSplit") and len(set(widths)) == 1 and all(is_read):
        sizes = {"ChannelsPerStream": widths, "numInputVectors": vectors}
        return Choice(planner.layer_with_outputs("StreamingSplit", [source], shapes, SIMD=1, **sizes), role)
    if declared_range(source) is None:
        raise Refusal("it splits floats unevenly", Cause.READS_FLOATS)
    channels = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
    parts = zip(channels, shapes, is_read)
    return Choice([selection(planner, source, own, shape) if read else None for own, shape, read in parts], role)
