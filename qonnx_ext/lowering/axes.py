"""Pads, cuts, repeats and reduces a tensor along any axis, with FINN's layers for the rows and columns of an image."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import Shape, input_of, shape_of
from qonnx_ext.lowering.images import NO_PADS, cropped, max_pooled, padded, sliding_windows, sum_of_pixels
from qonnx_ext.lowering.views import Lowering, Vectors, View, as_stream, integer_range, numbered, stream_shape
from qonnx_ext.ops.builders import add_nearest_resize
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.ops.windows import Window, constant_padding, pooled_axes

_MAX_RUNS = 12  # each is a branch with a Crop of its own


@dataclass(frozen=True)
class AxisImage:
    """A tensor's stream as a channels-last image, whose rows or columns are the positions along one of its axes."""

    image: ir.Value
    image_axis: int  # 1 for rows, 2 for columns
    axis: int
    shape: Shape  # of the tensor
    order: list[int]  # its axes in the stream, the outermost first

    @classmethod
    def of(cls, lowering: Lowering, view: View, axis: int) -> AxisImage:
        """Regroup the stream of a restorable view. Its order stays, and if possible its vectors."""
        shape, order = view.positions.shape, _stream_order(view)
        stream = lowering.in_order(view, order)
        outer = math.prod(shape[other] for other in order[: order.index(axis)])
        inner, width = view.stream_size // (outer * shape[axis]), shape_of(stream)[-1]
        if outer == 1 and inner % width == 0:
            return cls(lowering.reshape(stream, (1, shape[axis], inner // width, width)), 1, axis, shape, order)
        return cls(lowering.reshape(stream, (1, outer, shape[axis], inner)), 2, axis, shape, order)

    def pair(self, own: int, other: int) -> tuple[int, int]:
        """Return a setting for the rows and the columns, from that for this axis and that for the other."""
        return (own, other) if self.image_axis == 1 else (other, own)

    def resized(self, length: int) -> Shape:
        """Return the shape of the image with another length of the axis."""
        sizes = shape_of(self.image)
        return (*sizes[: self.image_axis], length, *sizes[self.image_axis + 1 :])

    def view_of(self, result: ir.Value) -> View:
        """Return the tensor's view of a stream in the same order, in which the axis has any length."""
        sizes = [-1 if axis == self.axis else self.shape[axis] for axis in self.order]
        return View(result, numbered(shape_of(result)).reshape(sizes).transpose(np.argsort(self.order)))


def _stream_order(view: View) -> list[int]:
    """Sort the axes by their strides. One of length 1 has none, and goes before the next longer one."""
    positions = view.positions
    strides = {axis: positions.take(1, axis).flat[0] for axis, size in enumerate(positions.shape) if size > 1}
    order = sorted(strides, key=strides.__getitem__, reverse=True)
    for axis in (axis for axis in range(positions.ndim) if axis not in strides):
        following = [order.index(other) for other in strides if other > axis]
        order.insert(following[0] if following else -1, axis)
    return order


def pad(lowering: Lowering, node: ir.Node) -> None:
    """Put zeros around a stream, one axis after the other."""
    source, (amounts, fill) = input_of(node), constant_padding(node)
    if fill or (amounts < 0).any():
        raise Refusal("FINN pads with zeros only")
    view = lowering.restorable_view(source)
    for axis in np.flatnonzero(amounts.any(axis=0)).tolist():
        along, (before, after) = AxisImage.of(lowering, view, axis), amounts[:, axis].tolist()
        view = along.view_of(padded(lowering, along.image, (*along.pair(before, 0), *along.pair(after, 0))))
    lowering.views[node.outputs[0]] = view


def max_pool(lowering: Lowering, node: ir.Node) -> None:
    """Take the maximum of a window of any rank, one axis after the other."""
    bounds, window = integer_range(input_of(node)), Window.of(node)
    if len(node.outputs) > 1 or max(window.dilations) > 1:
        raise Refusal("FINN's pooling has no indices and no dilation")
    view, rank = lowering.restorable_view(input_of(node)), len(window.kernel)
    for index in reversed(range(rank)):  # the innermost axis needs the smallest buffer
        kernel, stride, (before, after) = window.kernel[index], window.strides[index], window.pads[index::rank]
        if (kernel, stride, before, after) != (1, 1, 0, 0):
            along = AxisImage.of(lowering, view, 2 + index)
            pads = (*along.pair(before, 0), *along.pair(after, 0))
            own = Window(along.pair(kernel, 1), along.pair(stride, 1), (1, 1), pads)
            shape = along.resized(shape_of(node.outputs[0])[2 + index])
            view = along.view_of(max_pooled(lowering, along.image, own, shape, bounds))
    lowering.views[node.outputs[0]] = view


def reduction(lowering: Lowering, node: ir.Node) -> None:
    """Take the maximum, the sum or the mean over any axes. They become the pixels, and the others the channels."""
    source, output, axes = input_of(node), node.outputs[0], pooled_axes(node)
    view, count = lowering.restorable_view(source), math.prod(shape_of(source)[axis] for axis in axes)
    order = sorted(_stream_order(view), key=lambda axis: axis not in axes)
    stream = lowering.in_order(view, order)
    channels = view.stream_size // count
    image = lowering.reshape(stream, (1, count, 1, channels))
    if node.op_type in ("ReduceMax", "GlobalMaxPool"):
        window = Window((count, 1), (count, 1), (1, 1), NO_PADS)
        result = max_pooled(lowering, image, window, (1, 1, 1, channels), integer_range(source))
    else:
        result = sum_of_pixels(lowering, image, like=output)
    if node.op_type in ("ReduceMean", "GlobalAveragePool"):
        result = lowering.editor.add("Mul", [result, lowering.editor.constant(1 / count)])
    kept = order[len(axes) :]
    positions = numbered(tuple(shape_of(source)[axis] for axis in kept)).transpose(np.argsort(kept))
    lowering.views[output] = View(result, positions.reshape(shape_of(output)))


def chosen(lowering: Lowering, view: View, axis: int, indices: np.ndarray) -> View:
    """Make a stream of these positions along an axis of a restorable view. They may repeat, and come in any order.

    That is a branch for each run of evenly spaced positions, and a Concat. Many runs take a matrix instead.
    """
    runs = _runs(indices)
    if len(runs) > _MAX_RUNS:
        return _by_matrix(lowering, view, axis, indices)
    along = AxisImage.of(lowering, view, axis)
    parts = [_part(lowering, along, run) for run in runs]
    if len(parts) == 1:
        return along.view_of(parts[0])
    # FINN joins only vectors, so all that lies within the axis becomes one.
    outer = shape_of(along.image)[1 : along.image_axis]
    widths = [math.prod(shape_of(part)[along.image_axis :]) for part in parts]
    vectors = [lowering.reshape(part, stream_shape(outer, width)) for part, width in zip(parts, widths)]
    shape = stream_shape(outer, sum(widths))
    joined = as_stream(lowering.editor.add("Concat", vectors, shape, axis=len(shape) - 1), like=along.image)
    return along.view_of(lowering.reshape(joined, along.resized(len(indices))))


@dataclass
class _Run:
    """Rising, evenly spaced positions, each of which is taken equally often."""

    positions: list[int]
    repeats: int

    @property
    def stride(self) -> int:
        return self.positions[1] - self.positions[0] if len(self.positions) > 1 else 1

    def goes_on_with(self, position: int, repeats: int) -> bool:
        step = position - self.positions[-1]
        return repeats == self.repeats and step > 0 and (len(self.positions) == 1 or step == self.stride)


def _runs(indices: np.ndarray) -> list[_Run]:
    runs: list[_Run] = []
    for position, copies in itertools.groupby(indices.tolist()):
        repeats = len(list(copies))
        if runs and runs[-1].goes_on_with(position, repeats):
            runs[-1].positions.append(position)
        else:
            runs.append(_Run([position], repeats))
    return runs


def _part(lowering: Lowering, along: AxisImage, run: _Run) -> ir.Value:
    """Crop the image to a run, skip the positions between its own, and repeat those."""
    image, other_size = along.image, shape_of(along.image)[3 - along.image_axis]
    first, last = run.positions[0], run.positions[-1]
    if last - first + 1 < along.shape[along.axis]:
        image = cropped(lowering, image, np.array(along.pair(first, 0)), np.array(along.pair(last + 1, other_size)))
    if run.stride > 1:
        window = Window((1, 1), along.pair(run.stride, 1), (1, 1), NO_PADS)
        image = sliding_windows(lowering, image, window, along.resized(len(run.positions)), depthwise=False)
    if run.repeats > 1:
        factors = (1, *along.pair(run.repeats, 1), 1)
        image = as_stream(add_nearest_resize(lowering.editor, image, factors, for_finn=True), like=image)
    return image


def _by_matrix(lowering: Lowering, view: View, axis: int, indices: np.ndarray) -> View:
    """Transpose the axis into the channels, where a matrix of zeros and ones can choose among them."""
    if declared_range(view.stream) is None:
        raise Refusal("it reorders floats, in too many pieces", Cause.READS_FLOATS)
    shape = view.positions.shape
    stream = lowering.in_order(view, sorted(range(len(shape)), key=axis.__eq__))
    count = view.stream_size // shape[axis]
    vectors = Vectors(stream, np.arange(count), indices, shape[axis])
    result = lowering.selected(vectors, stream_shape((count,), len(indices)))
    return View.with_axis_last(result, (*shape[:axis], len(indices), *shape[axis + 1 :]), axis)
