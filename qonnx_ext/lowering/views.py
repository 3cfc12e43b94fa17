"""Tensors as views of streams.

Hardware sends a *stream*: a tensor whose vectors along the last axis follow one another. Each tensor of the original
graph is a *view* of one stream, which says where in the stream each of its elements is. So a Transpose, a Reshape or a
Slice only changes a view. A layer then takes the order into its weights, or asks for one Transpose of the stream.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import LAYOUT_KEY, Shape, annotations_of, datatype_of, set_datatype, shape_of, values_read
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.ops.ranges import Range, declared_range


@dataclass(frozen=True, eq=False)
class Vectors:
    """A tensor read as vectors. Its vector `v` is the stream's `order[v]`, and its channel `c` is `channels[c]`."""

    stream: ir.Value
    order: np.ndarray
    channels: np.ndarray
    width: int  # of the stream's vectors

    @property
    def is_in_order(self) -> bool:
        return bool((np.diff(self.order) == 1).all())

    @property
    def keeps_channels(self) -> bool:
        """Whether the tensor has all channels of the stream, each once and in order."""
        return np.array_equal(self.channels, np.arange(self.width))

    @property
    def has_every_channel(self) -> bool:
        return len(np.unique(self.channels)) == self.width


@dataclass(frozen=True, eq=False)
class View:
    """Element `i` of a tensor is element `positions[i]` of the flattened stream."""

    stream: ir.Value
    positions: np.ndarray

    @classmethod
    def whole(cls, stream: ir.Value) -> View:
        return cls(stream, numbered(shape_of(stream)))

    @classmethod
    def with_axis_last(cls, stream: ir.Value, shape: Shape, axis: int) -> View:
        """Return the view of a tensor of this shape, which the stream holds with one axis moved last."""
        others = [size for index, size in enumerate(shape) if index != axis % len(shape)]
        return cls(stream, np.moveaxis(numbered((*others, shape[axis])), -1, axis))

    @property
    def stream_size(self) -> int:
        return math.prod(shape_of(self.stream))

    def laid_out(self, data: np.ndarray) -> np.ndarray:
        """Return data that broadcasts to the tensor, in the shape and the order of the stream."""
        result = np.empty(self.stream_size, data.dtype)
        result[self.positions] = data
        return result.reshape(shape_of(self.stream))

    def with_last(self, axis: int) -> View:
        """Return the view of the tensor with one axis moved last."""
        return View(self.stream, np.moveaxis(self.positions, axis, -1))

    def as_vectors(self) -> Vectors | None:
        """Read the tensor's last axis as vectors, if each takes the same channels of another vector of the stream."""
        vectors = self.positions.reshape(-1, self.positions.shape[-1] if self.positions.ndim else 1)
        width, remainder = divmod(self.stream_size, len(vectors))
        if remainder or not width:
            return None
        order, channels = vectors[:, 0] // width, vectors[0] % width
        if np.array_equal(vectors, order[:, None] * width + channels) and len(np.unique(order)) == len(order):
            return Vectors(self.stream, order, channels, width)
        return None

    def as_transpose(self) -> tuple[Shape, Shape] | None:
        """Return the smallest shape of the stream, and the permutation of that, which give the tensor's order."""
        flat = self.positions.reshape(-1)
        if flat.size != self.stream_size or flat[0] != 0:
            return None
        axes: list[tuple[int, int]] = []  # the stride and the length of each, from the innermost out
        starts = flat
        while len(starts) > 1:
            stride = int(starts[1])
            breaks = np.flatnonzero(starts != np.arange(len(starts)) * stride)
            length = int(breaks[0]) if len(breaks) else len(starts)
            axes.append((stride, length))
            starts = starts[::length]
        stored = sorted(axes, reverse=True)
        shape = tuple(length for _, length in stored)
        perm = tuple(stored.index(axis) for axis in reversed(axes))
        if math.prod(shape) != flat.size or len(set(perm)) < len(perm):
            return None
        return (shape, perm) if np.array_equal(numbered(shape).transpose(perm).reshape(-1), flat) else None


class Lowering:
    """The lowered graph grows beside the original one, which takes over again wherever a node has no rule."""

    def __init__(self, editor: Editor, takes_float_inputs: bool) -> None:
        self.editor, self.takes_float_inputs = editor, takes_float_inputs
        self.views: dict[ir.Value, View] = {}  # of the original tensors that come from streams
        # Of tensors that repeat or drop vectors: streams of their own, for readers that cannot use the plain view.
        self.copies: dict[ir.Value, View] = {}
        self.before_layers = before_layers(editor.graph)
        self._restored: dict[ir.Value, ir.Value] = {}

    def view_of(self, value: ir.Value) -> View:
        """Return the tensor's view. One that comes from no stream is taken for a stream itself."""
        return self.views.get(value) or View.whole(value)

    def is_image(self, value: ir.Value) -> bool:
        """Tell whether the tensor is a channels-last image as it stands, as in a graph that was lowered before."""
        shape, view = shape_of(value), self.views.get(value)
        if view is None or len(shape) != 4 or shape[0] != 1:
            return False
        return shape_of(view.stream) == shape and np.array_equal(view.positions, numbered(shape))

    def reshape(self, stream: ir.Value, shape: Shape) -> ir.Value:
        return typed_like(self.editor.reshape(stream, shape), stream)

    def vectors(self, value: ir.Value, axis: int, in_order: bool = True) -> Vectors:
        """Read the tensor as vectors along one axis. The stream is transposed only if it cannot be read that way."""
        view = self.view_of(value).with_last(axis)
        vectors = view.as_vectors()
        if vectors is not None and (vectors.is_in_order or not in_order):
            return vectors
        if value in self.copies:
            self.views[value] = self.copies.pop(value)
            return self.vectors(value, axis, in_order)
        if vectors is not None and view.as_transpose() is None:
            view = self._with_own_channels(view) or view
        stream, width = self._transposed(view) or self._from_original(value, axis), view.positions.shape[-1]
        return Vectors(stream, np.arange(view.positions.size // width), np.arange(width), width)

    def channels_last(self, value: ir.Value, axis: int, shape: Shape | None = None) -> ir.Value:
        """Return a stream that holds just this tensor, with one axis moved last."""
        *others, channels = self.view_of(value).with_last(axis).positions.shape
        return self.selected(self.vectors(value, axis), shape or stream_shape(tuple(others), channels))

    def stream_for(self, view: View) -> ir.Value:
        """Return a stream that holds just this view, in its shape."""
        vectors = view.as_vectors()
        if vectors is not None and vectors.is_in_order:
            return self.selected(vectors, view.positions.shape)
        stream = self._transposed(view)
        if stream is None:
            raise Refusal("its operands arrive in different orders")
        return self.reshape(stream, view.positions.shape)

    def in_order(self, view: View, axes: list[int]) -> ir.Value:
        """Return a stream of any shape that holds a restorable view, with its axes in this order."""
        stream = self._transposed(View(view.stream, view.positions.transpose(axes)))
        if stream is None:  # the tensor's axes do not divide as the stream's do, which takes two Transposes
            return self.in_order(View.whole(self.stream_for(view)), axes)
        return stream

    def restorable_view(self, value: ir.Value) -> View:
        """Return a view of a stream that holds each element once, in an order that one Transpose undoes."""
        view, shape = self.view_of(value), shape_of(value)
        if view.as_transpose() is not None:
            return view
        if value in self.copies:
            self.views[value] = self.copies.pop(value)
            return self.restorable_view(value)
        axis = next((axis for axis in range(len(shape)) if view.with_last(axis).as_vectors()), -1)
        if (own := self._with_own_channels(view.with_last(axis))) is not None:
            return View(own.stream, np.moveaxis(own.positions, -1, axis))
        return View.with_axis_last(self.channels_last(value, axis), shape, axis)

    def restore(self, values: list[ir.Value]) -> None:
        """Compute these tensors from their streams, for readers that stay as they are."""
        cursor, pending = self.editor.cursor, list(values)
        while pending:
            value = pending.pop()
            producer = value.producer()
            if value in self._restored or value not in self.views or producer is None:
                continue
            self._restored[value] = value
            view, self.editor.cursor = self.views[value], producer
            stream = self._transposed(view)
            if stream is None:  # the original node has to compute it, from its own restored inputs
                pending += values_read(producer)
            else:
                restored = self.reshape(stream, shape_of(value))
                self.editor.replace(value, restored)
                self.views[restored] = View.whole(restored) if restored is view.stream else view
                self._restored[value] = self._restored[restored] = restored
        self.editor.cursor = cursor

    def selected(self, vectors: Vectors, shape: Shape) -> ir.Value:
        """Return a stream of just these channels. A matrix of zeros and ones selects them, where that is needed."""
        stream = self.reshape(vectors.stream, (*shape[:-1], vectors.width))
        if vectors.keeps_channels:
            return stream
        selection = self.editor.constant(np.arange(vectors.width)[:, None] == vectors.channels, datatype="UINT2")
        return as_stream(self.editor.add("MatMul", [stream, selection], shape), like=stream)

    def _with_own_channels(self, view: View) -> View | None:
        """Select some channels of vectors that come in another order, as those of attention's heads do."""
        vectors = view.as_vectors()
        if vectors is None or vectors.is_in_order or not declared_range(view.stream):
            return None
        width = len(vectors.channels)
        positions = (vectors.order[:, None] * width + np.arange(width)).reshape(view.positions.shape)
        own = View(self.selected(vectors, stream_shape((len(vectors.order),), width)), positions)
        return own if own.as_transpose() is not None else None

    def _transposed(self, view: View) -> ir.Value | None:
        """Return the view's elements in order and in any shape, if at most one Transpose gives them."""
        transpose = view.as_transpose()
        if transpose is None:
            return None
        shape, perm = transpose
        if len(shape) <= 1:
            return view.stream
        shape, perm = _on_finer_shape(shape_of(view.stream), shape, perm)
        return typed_like(self.editor.transpose(self.reshape(view.stream, shape), perm), view.stream)

    def _from_original(self, value: ir.Value, axis: int) -> ir.Value:
        """Return the original tensor, with one axis moved last."""
        self.restore([value])
        value, axes = self._restored.get(value, value), list(range(len(shape_of(value))))
        axes.append(axes.pop(axis))
        return value if axes == sorted(axes) else typed_like(self.editor.transpose(value, axes), value)


def before_layers(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes whose results reach a layer. The host can do the others, behind the hardware."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if node in found or node.op_type in (*LAYERS, "XnorPopcountMatMul"):
            found.update(producer for value in values_read(node) if (producer := value.producer()))
    return found


def numbered(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def is_stream_shape(shape: Shape) -> bool:
    """FINN's layers agree on the channel axis only at ranks 2 and 4. Its driver takes the first axis for the batch."""
    return len(shape) in (2, 4) and shape[0] == 1


def stream_shape(vectors: Shape, width: int) -> Shape:
    """Return a shape that FINN takes, for vectors of this width that are arranged in the given shape."""
    if vectors in ((), (1,)):
        return (1, width)
    return (*vectors, width) if len(vectors) == 3 and vectors[0] == 1 else (1, math.prod(vectors), 1, width)


def integer_range(value: ir.Value) -> Range:
    """Return the range of a tensor that a rule needs as integers, or refuse."""
    bounds = declared_range(value)
    if bounds is None or value.dtype != ir.DataType.FLOAT:
        raise Refusal("it reads floats", Cause.READS_FLOATS)
    return bounds


def typed_like(value: ir.Value, source: ir.Value) -> ir.Value:
    """Give a tensor the datatype of another, and return it."""
    if (datatype := datatype_of(source)) is not None:
        set_datatype(value, datatype)
    return value


def as_stream(value: ir.Value, like: ir.Value) -> ir.Value:
    """Give a tensor the datatype of another, and the layout annotation by which FINN's own inference goes."""
    annotations_of(value)[LAYOUT_KEY] = str(list("NHWC" if len(shape_of(value)) == 4 else "NC"))
    return typed_like(value, like)


def integer_constant(editor: Editor, data: np.ndarray) -> ir.Value:
    """Add a constant of whole numbers, with the smallest datatype that holds their range."""
    return editor.constant(data, datatype=Range.between(data.min(), data.max()).datatype)


def _on_finer_shape(finer: Shape, shape: Shape, perm: Shape) -> tuple[Shape, Shape]:
    """Write a Transpose of `shape` as one of `finer`, if that only splits its axes further. This saves a Reshape."""
    ends, finer_ends = np.cumprod(shape), np.cumprod(finer)
    if not set(ends.tolist()) <= set(finer_ends.tolist()):
        return shape, perm
    part_of = np.searchsorted(ends, finer_ends)  # for each finer axis, the axis that it is a part of
    leading_ones = int((finer_ends == 1).sum())
    moved = [axis for whole in perm for axis in range(leading_ones, len(finer)) if part_of[axis] == whole]
    return finer, (*range(leading_ones), *moved)
