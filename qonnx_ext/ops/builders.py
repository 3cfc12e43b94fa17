"""Everything that is written or read differently by opset. No pass compares opsets itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.opsets import takes_settings_as_inputs
from qonnx_ext.graph.values import Shape, attribute, constant_of, input_of, opset_of, optional_input, shape_of


def add_binary(editor: Editor, op_type: str, first: ir.Value, second: ir.Value) -> ir.Value:
    """Add an elementwise operator on two tensors, either of which may be broadcast."""
    return editor.add(op_type, [first, second], np.broadcast_shapes(shape_of(first), shape_of(second)))


def add_slice(editor: Editor, x: ir.Value, axes: Sequence[int], starts: Sequence[int], shape: Shape) -> ir.Value:
    """Cut a part of this shape out of `x`. It begins at `starts` on these axes."""
    ends = [start + shape[axis] for axis, start in zip(axes, starts)]
    inputs, attributes = _settings(editor, "Slice", starts=starts, ends=ends, axes=axes)
    return editor.add("Slice", [x, *inputs], shape, **attributes)


def add_zero_pad(editor: Editor, x: ir.Value, before: Sequence[int], after: Sequence[int]) -> ir.Value:
    """Put so many zeros before and after `x` on each of its axes."""
    shape = tuple(map(sum, zip(before, shape_of(x), after)))
    inputs, attributes = _settings(editor, "Pad", pads=[*before, *after])
    return editor.add("Pad", [x, *inputs], shape, **attributes)


def add_reduce_sum(editor: Editor, x: ir.Value, axes: Sequence[int], shape: Shape, **options: Any) -> ir.Value:
    """Sum `x` over these axes. `options` are further attributes, such as `keepdims`."""
    inputs, attributes = _settings(editor, "ReduceSum", axes=axes)
    return editor.add("ReduceSum", [x, *inputs], shape, **options, **attributes)


def add_split(editor: Editor, x: ir.Value, axis: int, parts: int | Sequence[int]) -> list[ir.Value]:
    """Split `x` into so many equal parts, or into parts of these sizes."""
    shape = shape_of(x)
    inputs: list[ir.Value] = []
    if isinstance(parts, int):
        sizes: Sequence[int] = [shape[axis] // parts] * parts
        attributes: dict[str, Any] = {"num_outputs": parts} if editor.opset >= 18 else {}
    else:
        sizes, (inputs, attributes) = parts, _settings(editor, "Split", split=parts)
    shapes = [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]
    return editor.add_with_outputs("Split", [x, *inputs], shapes, axis=axis, **attributes)


def add_nearest_resize(editor: Editor, x: ir.Value, factors: Sequence[int], for_finn: bool = False) -> ir.Value:
    """Repeat each element so many times along each axis.

    `for_finn` writes the node as FINN's own inference expects it: with a `roi` input, and no attribute but `mode`.
    """
    shape = tuple(size * factor for size, factor in zip(shape_of(x), factors))
    if editor.opset < 9:
        scales = ir.AttrFloat32s("scales", list(map(float, factors)))
        return editor.add("Upsample", [x], shape, mode="nearest", scales=scales)
    if editor.opset < 11:
        op_type = "Upsample" if editor.opset == 9 else "Resize"
        return editor.add(op_type, [x, editor.constant(factors)], shape, mode="nearest")
    roi = editor.constant([]) if for_finn or editor.opset < 13 else None
    rounding: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    inputs = [x, roi, editor.constant(factors)]
    return editor.add("Resize", inputs, shape, mode="nearest", **({} if for_finn else rounding))


def resize_coordinate_mode(node: ir.Node) -> str:
    """Return how a Resize or Upsample maps its output's coordinates to its input's."""
    default = "half_pixel" if opset_of(node) >= 11 else "asymmetric"
    return attribute(node, "coordinate_transformation_mode", default)


def clip_limits(node: ir.Node) -> tuple[float, float]:
    """Return the constant limits of a Clip. One that is omitted is infinite."""
    low, high = (constant_of(optional_input(node, position)) for position in (1, 2))
    return (
        attribute(node, "min", -np.inf) if low is None else low.item(),
        attribute(node, "max", np.inf) if high is None else high.item(),
    )


def normalized_axes(node: ir.Node) -> Shape:
    """Return the axes that a Softmax, LogSoftmax, Hardmax, LayerNormalization or RMSNormalization takes together.

    Before opset 13, the first three flattened all axes from `axis` on, as the last two always do.
    """
    rank = len(shape_of(input_of(node)))
    is_softmax = node.op_type in ("Softmax", "LogSoftmax", "Hardmax")
    is_old_softmax = is_softmax and opset_of(node) < 13
    axis = attribute(node, "axis", 1 if is_old_softmax else -1) % rank
    return (axis,) if is_softmax and not is_old_softmax else tuple(range(axis, rank))


def _settings(editor: Editor, op_type: str, **settings: Sequence[int]) -> tuple[list[ir.Value], dict[str, Any]]:
    """Return the settings as further inputs or as attributes, whichever the model's opset wants."""
    if takes_settings_as_inputs(op_type, editor.opset):
        return [editor.constant(numbers, np.int64) for numbers in settings.values()], {}
    return [], {name: list(map(int, numbers)) for name, numbers in settings.items()}
