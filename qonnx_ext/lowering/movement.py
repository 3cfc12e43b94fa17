"""Nodes that rearrange, cut, split or join tensors. Most of them only change a view."""

from __future__ import annotations

import contextlib
import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import attribute, has_constant_parameters, input_of, inputs_of, is_constant, is_op, shape_of
from qonnx_ext.lowering.axes import chosen
from qonnx_ext.lowering.images import NO_PADS, cropped, sliding_windows
from qonnx_ext.lowering.views import Lowering, View, as_stream, integer_range, numbered, stream_shape, typed_like
from qonnx_ext.ops.builders import add_split
from qonnx_ext.ops.movement import RESHAPES, move_data
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.ops.windows import Window


def rearrange(lowering: Lowering, node: ir.Node) -> None:
    """Give the outputs views of the input's stream. Only a cut that hardware can make gets a node."""
    view = lowering.views.get(input_of(node))
    if view is None or not has_constant_parameters(node):
        raise Refusal("it does not rearrange a stream in a fixed way")
    for output, positions in zip(node.outputs, move_data(node, view.positions)):
        lowering.views[output] = View(view.stream, positions)
    if (copy := lowering.copies.get(input_of(node))) is not None:
        moved = move_data(node, copy.positions)
        lowering.copies.update({output: View(copy.stream, positions) for output, positions in zip(node.outputs, moved)})
    if node.op_type in (*RESHAPES, "Transpose"):
        return
    if node.op_type in ("Split", "Slice"):
        _split_channels(lowering, node)
    for output in node.outputs:
        if lowering.views[output].stream is view.stream and math.prod(shape_of(output)) < view.positions.size:
            _crop_pixels(lowering, node, output)
        if lowering.views[output].stream is not view.stream:
            lowering.copies.pop(output, None)
        elif node in lowering.before_layers:
            with contextlib.suppress(Refusal):  # a reader that needs the copy will then find the node itself refused
                _copy_positions(lowering, node, output)


def concat(lowering: Lowering, node: ir.Node) -> None:
    """Join the inputs as streams whose vectors run along the node's axis."""
    inputs, output = inputs_of(node), node.outputs[0]
    if any(map(is_constant, inputs)):
        raise Refusal("it joins a constant to a stream")
    for value in inputs:
        integer_range(value)
    if not any(value in lowering.views for value in inputs):
        raise Refusal("it reads no stream")
    axis = attribute(node, "axis") % len(shape_of(output))
    other_axes = tuple(size for index, size in enumerate(shape_of(output)) if index != axis)
    streams, channels, width = [], [], 0
    for value in inputs:
        vectors = lowering.vectors(value, axis)
        if vectors.has_every_channel:  # in any order, which the output's view takes on
            streams.append(lowering.reshape(vectors.stream, stream_shape(other_axes, vectors.width)))
            channels.append(width + vectors.channels)
        else:
            streams.append(lowering.channels_last(value, axis))
            channels.append(width + np.arange(len(vectors.channels)))
        width += shape_of(streams[-1])[-1]
    shape = stream_shape(other_axes, width)
    joined = as_stream(lowering.editor.add("Concat", streams, shape, axis=len(shape) - 1), like=output)
    positions = numbered((*other_axes, width))[..., np.concatenate(channels)]
    lowering.views[output] = View(joined, np.moveaxis(positions, -1, axis))


def _split_channels(lowering: Lowering, node: ir.Node) -> None:
    """Make FINN's Split of a node that shares out the channels: a Split, or the last of the Slices written for one."""
    source, views = input_of(node), lowering.views
    siblings = [node] if node.op_type == "Split" else [other for other in source.consumers() if is_op(other, "Slice")]
    parts = [output for sibling in siblings for output in sibling.outputs]
    if len(parts) < 2 or not all(part in views and (part.uses() or part.is_graph_output()) for part in parts):
        return
    stream = views[source].stream
    *vector_axes, width = shape_of(stream)
    channels = {part: np.unique(views[part].positions % width) for part in parts}
    parts.sort(key=lambda part: channels[part][0])
    sizes = [len(channels[part]) for part in parts]
    cuts_only_channels = all(
        views[part].stream is stream and views[part].positions.size == math.prod(vector_axes) * size
        for part, size in zip(parts, sizes)
    )
    if cuts_only_channels and np.array_equal(np.concatenate([channels[part] for part in parts]), np.arange(width)):
        pieces = add_split(lowering.editor, stream, len(vector_axes), sizes)
        for part, piece, size in zip(parts, pieces, sizes):
            vector, channel = np.divmod(views[part].positions, width)
            views[part] = View(typed_like(piece, stream), vector * size + channel - channels[part][0])


def _crop_pixels(lowering: Lowering, node: ir.Node, output: ir.Value) -> None:
    """Make a crop and a strided window of a cut that keeps evenly spaced pixels. A cut of channels stays a view."""
    source, shape = input_of(node), shape_of(input_of(node))
    taken = move_data(node, numbered(shape))[node.outputs.index(output)].ravel()
    kept = [np.unique(indices) for indices in np.unravel_index(taken, shape)]  # for each axis
    kept_shape = tuple(map(len, kept))
    channel_axis = _uncut_vector_axis(lowering.views[source], kept_shape)
    pixel_axes = [axis for axis, size in enumerate(shape) if axis != channel_axis and size > 1]
    is_grid = np.array_equal(numbered(shape)[np.ix_(*kept)].ravel(), taken)
    is_evenly_spaced = not any(np.diff(indices, 2).any() for indices in kept)
    if channel_axis is None or len(pixel_axes) > 2 or not is_grid or not is_evenly_spaced:
        return
    is_signal = len(pixel_axes) == 1  # it becomes an image of one column
    height, width = shape[pixel_axes[0]], 1 if is_signal else shape[pixel_axes[1]]
    rows, columns = kept[pixel_axes[0]], np.array([0]) if is_signal else kept[pixel_axes[1]]
    image = lowering.channels_last(source, channel_axis, (1, height, width, shape[channel_axis]))
    strides = tuple(int(indices[1] - indices[0]) if len(indices) > 1 else 1 for indices in (rows, columns))
    starts, ends = np.array([rows[0], columns[0]]), np.array([rows[-1], columns[-1]]) + 1
    if starts.any() or (ends + strides <= (height, width)).any():  # a strided window would take other pixels too
        image = cropped(lowering, image, starts, ends)
    if strides != (1, 1):
        window = Window((1, 1), strides, (1, 1), NO_PADS)
        image = sliding_windows(lowering, image, window, (1, len(rows), len(columns)), depthwise=False)
    positions = View.with_axis_last(image, kept_shape, channel_axis).positions
    lowering.views[output] = View(image, positions.reshape(shape_of(output)))


def _copy_positions(lowering: Lowering, node: ir.Node, output: ir.Value) -> None:
    """Make a stream for a fixed choice of positions along each axis, as reflected padding or a nearest Resize is."""
    source, shape = input_of(node), shape_of(input_of(node))
    taken = move_data(node, numbered(shape))[node.outputs.index(output)]
    if node.op_type == "Gather":  # its indices may have any rank
        axis = attribute(node, "axis", 0) % len(shape)
        taken = taken.reshape(*shape[:axis], -1, *shape[axis + 1 :])
    if taken.ndim != len(shape):
        return
    lines = [np.moveaxis(taken, axis, 0).reshape(size, -1)[:, 0] for axis, size in enumerate(taken.shape)]
    choices = [np.unravel_index(line, shape)[axis] for axis, line in enumerate(lines)]
    changed = [axis for axis, size in enumerate(shape) if not np.array_equal(choices[axis], np.arange(size))]
    if not changed or not np.array_equal(numbered(shape)[np.ix_(*choices)], taken):
        return
    if declared_range(source) and len(changed) == 1 and _chooses_channels(lowering.views[source], changed[0]):
        return
    view = lowering.restorable_view(source)
    for axis in sorted(changed, key=lambda axis: taken.shape[axis] / shape[axis]):  # so that streams stay short
        view = chosen(lowering, view, axis, choices[axis])
    lowering.copies[output] = View(view.stream, view.positions.reshape(shape_of(output)))


def _chooses_channels(view: View, axis: int) -> bool:
    """Tell whether an axis runs within the stream's vectors, where the next layer's weights can choose for free."""
    width = shape_of(view.stream)[-1]
    return view.positions.shape[axis] > 1 and not np.diff(view.positions // width, axis=axis).any()


def _uncut_vector_axis(view: View, kept_shape: tuple[int, ...]) -> int | None:
    """Return the tensor's axis along which the stream's vectors run, if a cut to this shape leaves them whole."""
    shape, width, first = view.positions.shape, shape_of(view.stream)[-1], view.positions.flat[0]
    strides = {axis: abs(view.positions.take(1, axis).flat[0] - first) for axis, size in enumerate(shape) if size > 1}
    innermost = min(strides, key=strides.__getitem__)
    if width > 1 and kept_shape[innermost] == shape[innermost]:
        return innermost
    if width > 1 and shape[innermost] <= width:  # the channels are cut
        return None
    return max((axis for axis, size in enumerate(shape) if size == 1), default=None)  # vectors of one element
