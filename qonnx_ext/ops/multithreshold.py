"""Tables of thresholds, and the MultiThreshold nodes that hold them in the shape that FINN's layers accept."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx import helper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    QONNX_DOMAIN,
    Shape,
    attribute,
    constant_of,
    describe,
    input_of,
    set_datatype,
    shape_of,
)
from qonnx_ext.ops.quantizers import level_bounds
from qonnx_ext.ops.ranges import LARGEST_FLOAT, Range, float32_ceiling
from qonnx_ext.ops.runtime import custom_op

_LAYOUTS = {(2, 1): "", (3, 1): "NCW", (3, 2): "NWC", (4, 1): "NCHW", (4, 3): "NHWC"}


@dataclass(frozen=True)
class Channels:
    """The run of axes of a tensor over which thresholds differ, taken as one axis. It may be empty."""

    shape: Shape
    axes: range

    @classmethod
    def covering(cls, shape: Shape, axes: set[int]) -> Channels:
        return cls(shape, range(min(axes), max(axes) + 1) if axes else range(0))

    @functools.cached_property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @functools.cached_property
    def parameter_shape(self) -> Shape:
        return tuple(size if axis in self.axes else 1 for axis, size in enumerate(self.shape))

    @property
    def numbers(self) -> np.ndarray:
        """Each channel's number, shaped to broadcast to the tensor."""
        return np.arange(self.count).reshape(self.parameter_shape)

    def flatten(self, parameter: np.ndarray) -> np.ndarray:
        """Return a parameter as a vector with one value for each channel."""
        if parameter.size == self.count:  # broadcasting is slow, and mostly there is nothing to broadcast
            return parameter.reshape(-1)
        return np.broadcast_to(parameter, self.parameter_shape).reshape(-1)

    def ranges(self, bounds: Range) -> Range:
        """Return one range for each channel, as columns `[channels, 1]`."""
        merged = bounds.merged_to(self.parameter_shape)
        return Range(self.flatten(merged.low)[:, None], self.flatten(merged.high)[:, None], bounds.bipolar)

    def require_room_for(self, steps: int) -> None:
        if self.count * steps > limits.MAX_THRESHOLDS:
            raise Refusal(
                f"it would need {self.count} x {steps} thresholds, more than {limits.MAX_THRESHOLDS}",
                Cause.TOO_MANY_THRESHOLDS,
            )


@dataclass(frozen=True, eq=False)
class ThresholdTable:
    """What a MultiThreshold or a Thresholding layer computes: `lowest + count(x >= thresholds)`.

    A bipolar table gives -1 and 1 instead. Thresholds are `[channels, steps]` or `[1, steps]`, and ascend.
    """

    thresholds: np.ndarray
    lowest: int
    channels: Channels
    bipolar: bool = False

    @classmethod
    def of_vectors(cls, thresholds: np.ndarray, lowest: int) -> ThresholdTable:
        """Make the table of a hardware layer, whose input is a vector of channels."""
        rows = len(thresholds)
        return cls(thresholds, lowest, Channels((rows,), range(1 if rows > 1 else 0)))

    @property
    def steps(self) -> int:
        return self.thresholds.shape[1]

    def level(self, x: ArrayLike) -> np.ndarray:
        """Return each channel's output, for one input in all or one for each channel."""
        count = (self.thresholds <= np.reshape(x, (-1, 1))).sum(axis=1)
        return self.lowest + (2 * count if self.bipolar else count)

    def levels(self, inputs: Range | None) -> Range:
        """Return one range for the outputs of all channels. None stands for any finite float."""
        if self.bipolar:
            return Range.between(-1, 1, bipolar=True)
        low, high = (-np.inf, LARGEST_FLOAT) if inputs is None else (inputs.min, inputs.max)
        reached = [(self.thresholds <= bound).sum(axis=1) for bound in (low, high)]
        return Range.between(self.lowest + reached[0].min(), self.lowest + reached[1].max())

    def levels_of_each(self, inputs: Range | None) -> Range:
        """Return the range of each channel's outputs. The inputs' bounds must broadcast to `channels.shape`."""
        if self.bipolar:
            return self.levels(inputs)
        ends = inputs or Range(np.array(-np.inf), np.array(LARGEST_FLOAT))
        if len(self.thresholds) == 1:
            low, high = (np.searchsorted(self.thresholds[0], end, side="right") for end in (ends.low, ends.high))
            return Range.between(self.lowest + low, self.lowest + high)
        rows, shape = self.channels.ranges(ends), self.channels.parameter_shape
        return Range.between(self.level(rows.low).reshape(shape), self.level(rows.high).reshape(shape))

    def filled(self, outputs: Range) -> ThresholdTable:
        """Add thresholds that are always or never reached, until there is a step for each of these outputs."""
        added = (self.lowest - outputs.min, outputs.max - self.lowest - self.steps)
        always, never = (np.full((len(self.thresholds), count), np.inf, np.float32) for count in added)
        thresholds = np.hstack([-always, self.thresholds, never])
        return replace(self, thresholds=thresholds, lowest=outputs.min)

    def for_integers(self, inputs: Range) -> ThresholdTable:
        """Make the thresholds whole numbers that float32 holds, and no further out than these inputs need."""
        low, high = np.float32(-float32_ceiling(-inputs.min)), np.float32(float32_ceiling(inputs.max + 1))
        return replace(self, thresholds=np.ceil(self.thresholds).clip(low, high) + np.float32(0))

    def for_floats(self) -> ThresholdTable:
        """Make the thresholds finite, since HLS cannot spell infinity.

        A threshold of 0 becomes -0, since the RTL comparator ranks an input of -0 below +0.
        """
        finite = self.thresholds.clip(-LARGEST_FLOAT, LARGEST_FLOAT)
        return replace(self, thresholds=np.where(finite == 0, np.float32(-0.0), finite))

    def range_of_difference(self, other: ThresholdTable, inputs: Range) -> Range:
        """Return the range of `self(x) - other(x)` in each channel. An activation such as SiLU is quantized so."""
        channels = max(self.channels, other.channels, key=lambda found: found.count)
        both = [np.broadcast_to(table.thresholds, (channels.count, table.steps)) for table in (self, other)]
        steps = np.hstack(both).astype(np.float64)
        order = np.argsort(steps, axis=1)
        # Walk along the input: each step of this table adds one to the difference, and each of the other takes one off.
        changes = np.where(order < self.steps, 1, -1)
        differences = self.lowest - other.lowest + np.pad(np.cumsum(changes, axis=1), ((0, 0), (1, 0)))
        edges = np.pad(np.take_along_axis(steps, order, axis=1), ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
        starts, ends, rows = edges[:, :-1], edges[:, 1:], channels.ranges(inputs)
        occurs = (starts < ends) & (starts <= rows.high) & (ends > rows.low)
        low, high = (
            np.where(occurs, differences, np.inf).min(axis=1),
            np.where(occurs, differences, -np.inf).max(axis=1),
        )
        return Range.between(low.reshape(channels.parameter_shape), high.reshape(channels.parameter_shape))

    def spread_over(self, channels: Channels) -> ThresholdTable:
        """Give the table a row for each of these channels, whose axes include its own."""
        channels.require_room_for(self.thresholds.shape[1])
        rows = channels.flatten(self.channels.numbers)
        return replace(self, thresholds=self.thresholds[rows], channels=channels)

    def trimmed_to(self, inputs: Range) -> ThresholdTable:
        """Return a table that gives the same for these integers, in one row if one serves all channels.

        A threshold that a channel always or never reaches is infinite.
        """
        rows = self.channels.ranges(inputs)
        whole = float32_ceiling(self.thresholds)
        is_always, is_never = whole <= rows.low, whole > rows.high
        if len(whole) > 1:  # each channel allows an interval for each threshold; one row serves if those overlap
            at_least = np.where(is_always, -np.inf, np.minimum(whole, float32_ceiling(rows.high + 1))).max(axis=0)
            at_most = np.where(is_never, np.inf, np.maximum(whole, rows.low)).min(axis=0)
            if (at_least <= at_most).all():
                shared = replace(self, thresholds=at_least[None], channels=Channels(self.channels.shape, range(0)))
                return shared.trimmed_to(inputs)
        whole[is_always], whole[is_never] = -np.inf, np.inf
        return replace(self, thresholds=whole)


def read_table(node: ir.Node) -> tuple[ThresholdTable, float, float]:
    """Return a MultiThreshold's table, and the scale and bias that turn the table's levels into its output."""
    thresholds, shape = constant_of(input_of(node, 1)), shape_of(input_of(node))
    if thresholds is None:
        raise Refusal("its thresholds are computed at run time", Cause.NOT_STATIC)
    axis = channel_axis(node)
    if thresholds.ndim != 2 or not thresholds.size or thresholds.shape[:1] not in ((1,), shape[axis : axis + 1]):
        raise ModelError(f"{describe(node)} has thresholds {list(thresholds.shape)} for an input {list(shape)}")
    thresholds = np.sort(np.where(np.isnan(thresholds), np.inf, thresholds), axis=1)
    channels = Channels.covering(shape, {axis} if len(thresholds) > 1 else set())
    scale, bias = attribute(node, "out_scale", 1.0), attribute(node, "out_bias", 0.0)
    if (scale, bias, thresholds.shape[1]) == (2, -1, 1):
        return ThresholdTable(thresholds, -1, channels, bipolar=True), 1.0, 0.0
    if scale == 1 and float(bias).is_integer() and abs(bias) <= thresholds.shape[1] * 2 + 2:
        return ThresholdTable(thresholds, int(bias), channels), 1.0, 0.0
    return ThresholdTable(thresholds, 0, channels), scale, bias


def read_plain_table(node: ir.Node) -> ThresholdTable | None:
    """Return a MultiThreshold's table, or None if the node scales or shifts the table's levels."""
    table, scale, bias = read_table(node)
    return table if (scale, bias) == (1, 0) else None


def difference_of_multithresholds(rising: ir.Node, falling: ir.Node, inputs: Range) -> Range | None:
    """Return the range of the difference of two MultiThresholds on the same integers, if it can be told."""
    up, down = read_plain_table(rising), read_plain_table(falling)
    if up is None or down is None or up.bipolar or down.bipolar:
        return None
    if up.channels != down.channels and 1 not in (up.channels.count, down.channels.count):
        return None
    return up.range_of_difference(down, inputs)


def channel_axis(node: ir.Node) -> int:
    """Return the axis that the installed qonnx compares by. If it cannot run the node, the layout decides."""
    rank, layout = len(shape_of(input_of(node))), str(attribute(node, "data_layout", ""))
    if (executed := _executed_axis(rank, layout)) is not None:
        return executed
    return layout.index("C") if "C" in layout and len(layout) == rank else 1


def add_multithreshold(
    editor: Editor, source: ir.Value, table: ThresholdTable, inputs: Range | None, axis: int
) -> ir.Value:
    """Add a MultiThreshold with the smallest output type. `axis` is its channel axis if the table needs none."""
    return _add(editor, source, table, inputs and inputs.hull(), axis)


def add_trimmed_multithreshold(
    editor: Editor, source: ir.Value, table: ThresholdTable, inputs: Range | None, axis: int
) -> ir.Value:
    """Add a smaller MultiThreshold, which is right only for the inputs that each channel can get."""
    return _add(editor, source, table if inputs is None else table.trimmed_to(inputs), inputs, axis)


def _add(editor: Editor, source: ir.Value, table: ThresholdTable, inputs: Range | None, axis: int) -> ir.Value:
    levels = table.levels(inputs)
    table = table if table.bipolar else _filled_to_datatype(table, levels)
    thresholds, threshold_type = table.thresholds, None
    if inputs is not None:
        rows = table.channels.ranges(inputs)
        thresholds = float32_ceiling(thresholds).clip(-float32_ceiling(-rows.low), float32_ceiling(rows.high + 1))
        threshold_type = Range.between(thresholds.min(), thresholds.max()).datatype
    shape, channels = shape_of(source), table.channels
    if len(thresholds) > 1 and (thresholds == thresholds[0]).all():
        thresholds, channels = thresholds[:1], Channels.covering(shape, set())
    compared_shape, layout = _compared_shape(channels, axis)
    output = editor.add(
        "MultiThreshold",
        [_reshaped(editor, source, compared_shape, inputs), editor.constant(thresholds, datatype=threshold_type)],
        domain=QONNX_DOMAIN,
        data_layout=layout or None,
        out_dtype=levels.datatype,
        out_bias=-1.0 if table.bipolar else float(table.lowest),
        out_scale=2.0 if table.bipolar else 1.0,
    )
    set_datatype(output, levels.datatype)
    return _reshaped(editor, output, shape, levels)


def _reshaped(editor: Editor, source: ir.Value, shape: Shape, bounds: Range | None) -> ir.Value:
    value = editor.reshape(source, shape)
    if value is not source and bounds is not None:
        set_datatype(value, bounds.datatype)
    return value


def _filled_to_datatype(table: ThresholdTable, levels: Range) -> ThresholdTable:
    """Drop unused steps, then pad, since hardware wants one step per value of the output type, or one fewer."""
    full = Range.between(*level_bounds(np.array(levels.bits), signed=levels.min < 0, narrow=False))
    lowest = full.min + (full.min < levels.min < 0)  # one more for a narrow signed range
    highest = full.max - (full.min == 0 and 1 < levels.max == full.max - 1)  # one fewer for a narrow unsigned one
    table.channels.require_room_for(highest - lowest)
    used = table.thresholds[:, levels.min - table.lowest : levels.max - table.lowest]
    return replace(table, thresholds=used, lowest=levels.min).filled(Range.between(lowest, highest))


def _compared_shape(channels: Channels, preferred_axis: int) -> tuple[Shape, str]:
    """Return the shape in which a MultiThreshold takes its input, and the `data_layout` that goes with it."""
    shape, axes = channels.shape, channels.axes
    rank = len(shape)
    if len(axes) <= 1:
        axis = axes[0] if axes else preferred_axis
        layout = _LAYOUTS.get((rank, axis))
        if layout is not None and _executed_axis(rank, layout) == axis:
            return shape, layout
    if not axes:  # one row serves all, so any layout will do
        return (shape, "NCHW" if rank == 4 else "") if rank > 1 else ((1, math.prod(shape)), "")
    before, after = math.prod(shape[: axes[0]]), math.prod(shape[axes[-1] + 1 :])
    return ((before, channels.count, after, 1), "NCHW") if after > 1 else ((before, channels.count), "")


@functools.cache
def _executed_axis(rank: int, layout: str) -> int | None:
    """Find out which axis the installed qonnx takes for the channels, since its versions disagree."""
    attributes = {"out_dtype": "BINARY"} | ({"data_layout": layout} if layout else {})
    node = helper.make_node("MultiThreshold", ["x", "t"], ["y"], None, None, QONNX_DOMAIN, None, **attributes)
    context = {"x": np.zeros((2,) * min(rank, 8), np.float32), "t": np.array([[1], [-1]], np.float32)}
    operator = custom_op(node, 1)
    assert operator is not None
    try:
        operator.execute_node(context, None)
    except Exception:  # each version refuses in its own way
        return None
    return int(np.argmax(np.argwhere(context["y"])[0]))
