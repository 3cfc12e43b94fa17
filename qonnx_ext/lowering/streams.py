"""Tensors as hardware sees them: a stream of vectors. Transposes and Reshapes only change how a stream is read."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    LAYOUT_KEY,
    Shape,
    annotations_of,
    datatype_of,
    set_datatype,
    shape_of,
    values_read,
)
from qonnx_ext.ops.ranges import Range, declared_range


@dataclass(frozen=True, eq=False)
class Stream:
    """Element `i` of a tensor is element `positions[i]` of the flattened carrier."""

    carrier: ir.Value
    positions: np.ndarray

    @classmethod
    def whole(cls, value: ir.Value) -> Stream:
        return cls(value, numbered(shape_of(value)))

    @classmethod
    def of_rows(cls, carrier: ir.Value, shape: Shape, axis: int) -> Stream:
        """The carrier holds a tensor of this shape, with one axis moved last."""
        rest = [size for index, size in enumerate(shape) if index != axis % len(shape)]
        return cls(carrier, np.moveaxis(numbered((*rest, shape[axis])), -1, axis))

    @property
    def size(self) -> int:
        return math.prod(shape_of(self.carrier))

    def spread(self, data: np.ndarray) -> np.ndarray:
        """Data that broadcasts to the tensor, laid out like the carrier."""
        result = np.empty(self.size, data.dtype)
        result[self.positions] = data
        return result.reshape(shape_of(self.carrier))


@dataclass(frozen=True, eq=False)
class Rows:
    """Row `r` of a tensor is the carrier's vector `order[r]`, and its channel `c` is that vector's `channels[c]`."""

    carrier: ir.Value
    order: np.ndarray
    channels: np.ndarray
    width: int


def numbered(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def carrier_shape(rows: Shape, width: int) -> Shape:
    """Return a shape for these vectors that `is_stream_shape`."""
    if rows in ((), (1,)):
        return (1, width)
    return (*rows, width) if len(rows) == 3 and rows[0] == 1 else (1, math.prod(rows), 1, width)


def is_stream_shape(shape: Shape) -> bool:
    """FINN's layers agree on the channel axis only at ranks 2 and 4. Its driver takes the first axis for the batch."""
    return len(shape) in (2, 4) and shape[0] == 1


def integer_range(value: ir.Value) -> Range:
    bounds = declared_range(value)
    if bounds is None or value.dtype != ir.DataType.FLOAT:
        raise Refusal("it reads floats", Cause.READS_FLOATS)
    return bounds


class Streams:
    """The lowered graph grows beside the original one, which takes over again wherever a node has no rule."""

    def __init__(self, editor: Editor, takes_float_inputs: bool) -> None:
        self.editor = editor
        self.takes_float_inputs = takes_float_inputs
        self._streams: dict[ir.Value, Stream] = {}
        self._restored: dict[ir.Value, ir.Value] = {}

    def is_image(self, value: ir.Value) -> bool:
        """Whether the tensor is a channels-last image as it stands, as in a graph that was lowered before."""
        if value not in self._streams or len(shape_of(value)) != 4 or shape_of(value)[0] != 1:
            return False
        stream = self._streams[value]
        return shape_of(stream.carrier) == shape_of(value) and np.array_equal(
            stream.positions, numbered(shape_of(value))
        )

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._streams

    def __getitem__(self, value: ir.Value) -> Stream:
        return self._streams.get(value) or Stream.whole(value)

    def __setitem__(self, value: ir.Value, stream: Stream) -> None:
        self._streams[value] = stream

    def add(self, op_type: str, inputs: list[ir.Value], shape: Shape, like: ir.Value, **attributes: object) -> ir.Value:
        """A new node whose output has the datatype of `like`."""
        domain = str(attributes.pop("domain", ""))
        output = typed_like(self.editor.add(op_type, inputs, shape, like.dtype, domain, **attributes), like)
        if op_type != "ConvTranspose":  # FINN's own inference goes by this
            annotations_of(output)[LAYOUT_KEY] = str(list("NHWC" if len(shape) == 4 else "NC"))
        return output

    def reshape(self, carrier: ir.Value, shape: Shape) -> ir.Value:
        return typed_like(self.editor.reshape(carrier, shape), carrier)

    def transpose(self, carrier: ir.Value, perm: Shape) -> ir.Value:
        return typed_like(self.editor.transpose(carrier, perm), carrier)

    def rows(self, value: ir.Value, axis: int, in_order: bool = True) -> Rows:
        """The tensor as vectors along one axis, reordered only if the stream cannot be read that way."""
        stream = self[value]
        positions = np.moveaxis(stream.positions, axis, -1)
        found = _as_rows(stream.carrier, positions, stream.size)
        if found is None or (in_order and (np.diff(found.order) != 1).any()):
            carrier = self._transposed(stream, positions) or self._from_original(value, axis)
            found = Rows(
                carrier, np.arange(positions[..., 0].size), np.arange(positions.shape[-1]), positions.shape[-1]
            )
        return found

    def channels_last(self, value: ir.Value, axis: int, shape: Shape | None = None) -> ir.Value:
        """A carrier that holds just this tensor, with one axis moved last."""
        rows, moved = self.rows(value, axis), np.moveaxis(self[value].positions, axis, -1).shape
        return self._selected(rows, shape or carrier_shape(moved[:-1], moved[-1]))

    def arranged(self, value: ir.Value, positions: np.ndarray) -> ir.Value:
        """A carrier of this shape that holds the given positions of the tensor's present carrier."""
        stream = self[value]
        rows = _as_rows(stream.carrier, positions, stream.size)
        if rows is not None and (np.diff(rows.order) == 1).all():
            return self._selected(rows, positions.shape)
        carrier = self._transposed(stream, positions)
        if carrier is None:
            raise Refusal("its operands arrive in different orders")
        return self.reshape(carrier, positions.shape)

    def plain(self, value: ir.Value) -> Stream:
        """The tensor's stream, made to hold each element once and in an order that one Transpose undoes."""
        stream = self[value]
        if _as_transpose(stream.positions, stream.size) is not None:
            return stream
        shape = shape_of(value)
        readable = (
            a for a in range(len(shape)) if _as_rows(stream.carrier, np.moveaxis(stream.positions, a, -1), stream.size)
        )
        axis = next(readable, -1)
        return Stream.of_rows(self.channels_last(value, axis), shape, axis)

    def restore(self, values: list[ir.Value]) -> None:
        """Compute these tensors from their streams, for readers that stay as they are."""
        cursor, pending = self.editor.cursor, list(values)
        while pending:
            value = pending.pop()
            producer = value.producer()
            if value in self._restored or value not in self._streams or producer is None:
                continue
            self._restored[value] = value
            stream, self.editor.cursor = self._streams[value], producer
            carrier = self._transposed(stream, stream.positions)
            if carrier is None:
                pending += values_read(producer)
            else:
                restored = self.reshape(carrier, shape_of(value))
                self.editor.replace(value, restored)
                self._streams[restored] = stream if restored is not stream.carrier else Stream.whole(restored)
                self._restored[value] = self._restored[restored] = restored
        self.editor.cursor = cursor

    def _selected(self, rows: Rows, shape: Shape) -> ir.Value:
        carrier = self.reshape(rows.carrier, (*shape[:-1], rows.width))
        if np.array_equal(rows.channels, np.arange(rows.width)):
            return carrier
        selection = np.arange(rows.width)[:, None] == rows.channels
        return self.add("MatMul", [carrier, self.editor.constant(selection, datatype="UINT2")], shape, carrier)

    def _transposed(self, stream: Stream, positions: np.ndarray) -> ir.Value | None:
        """These positions in order, in any shape."""
        found = _as_transpose(positions, stream.size)
        if found is None:
            return None
        if len(found[0]) <= 1:
            return stream.carrier
        shape, perm = _spelled_on(shape_of(stream.carrier), *found)
        return self.transpose(self.reshape(stream.carrier, shape), perm)

    def _from_original(self, value: ir.Value, axis: int) -> ir.Value:
        self.restore([value])
        value = self._restored.get(value, value)
        others = [index for index in range(len(shape_of(value))) if index != axis % len(shape_of(value))]
        perm = (*others, axis % len(shape_of(value)))
        return value if list(perm) == sorted(perm) else self.transpose(value, perm)


def typed_like(value: ir.Value, source: ir.Value) -> ir.Value:
    if (datatype := datatype_of(source)) is not None:
        set_datatype(value, datatype)
    return value


def _as_rows(carrier: ir.Value, positions: np.ndarray, size: int) -> Rows | None:
    table = positions.reshape(-1, positions.shape[-1] if positions.ndim else 1)
    width, remainder = divmod(size, len(table))
    if remainder or not width:
        return None
    order, channels = table[:, 0] // width, table[0] % width
    is_rows = np.array_equal(table, order[:, None] * width + channels) and len(np.unique(order)) == len(order)
    return Rows(carrier, order, channels, width) if is_rows else None


def _as_transpose(positions: np.ndarray, size: int) -> tuple[Shape, Shape] | None:
    """The smallest shape, and the permutation of it, that read a carrier in this order."""
    flat = positions.reshape(-1)
    if flat.size != size or flat[0] != 0:
        return None
    axes: list[tuple[int, int]] = []  # stride and length, from the innermost axis out
    run = flat
    while len(run) > 1:
        breaks = np.flatnonzero(run != np.arange(len(run)) * int(run[1]))
        length = int(breaks[0]) if len(breaks) else len(run)
        axes.append((int(run[1]), length))
        run = run[::length]
    stored = sorted(axes, reverse=True)
    shape, perm = tuple(length for _, length in stored), tuple(stored.index(axis) for axis in reversed(axes))
    if math.prod(shape) != size or len(set(perm)) < len(perm):
        return None
    return (shape, perm) if np.array_equal(numbered(shape).transpose(perm).reshape(-1), flat) else None


def _spelled_on(own: Shape, shape: Shape, perm: Shape) -> tuple[Shape, Shape]:
    """The same permutation on the carrier's own shape if that is finer, which saves a Reshape."""
    ends = np.cumprod(shape)
    if not set(ends.tolist()) <= set(np.cumprod(own).tolist()):
        return shape, perm
    groups = np.searchsorted(ends, np.cumprod(own))
    leading = [axis for axis in range(len(own)) if math.prod(own[: axis + 1]) == 1]
    return own, (*leading, *(a for group in perm for a in range(len(own)) if groups[a] == group and a not in leading))
