"""Turns a fixed batch above 1, which FINN's hardware cannot use, into a batch of 1."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    datatype_of,
    input_of,
    inputs_of,
    is_op,
    optional_input,
    shape_of,
    static_shape,
    values_read,
)
from qonnx_ext.ops.batch_axis import BatchAxis, batch_axis_of_result, broadcast_operands

# New data for inputs of a node, by position.
_Constants = dict[int, np.ndarray]


def set_batch_to_one(editor: Editor) -> bool:
    """Set the batch of a static graph with folded constants to 1. Returns whether it did; a note says so, or why not.

    The batch is the first axis of the inputs. It is changed only if each node is shown to treat the samples
    alike and apart, so that the new model gives for one sample what the old one gave for it in any batch.
    """
    inputs = [value for value in editor.graph.inputs if value.uses()]
    sizes = {shape_of(value)[0] if len(shape_of(value)) > 1 else 1 for value in inputs}
    count = max(sizes, default=1)
    if count < 2:
        return False
    if len(sizes) > 1:
        editor.notes.append("the batch size is not set to 1, since the inputs do not share their first axis")
        return False
    known = {value: BatchAxis(count) for value in editor.graph.inputs if shape_of(value)[:1] == (count,)}
    constants: dict[ir.Node, _Constants] = {}
    for node in editor.graph:
        if known.keys().isdisjoint(values_read(node)):
            continue
        try:
            _require_plain(node, known)
            samples = batch_axis_of_result(node, known)
            constants[node] = _constants_for_one(node, samples, known)
        except Refusal as refusal:
            editor.note(node, f"keeps the batch size at {count}: {refusal}")
            return False
        known.update({value: samples for value in node.outputs if value.name})
    for value, samples in known.items():
        value.shape = ir.Shape(samples.of_one(shape_of(value)))
    for node in editor.nodes():
        for position, data in constants.get(node, {}).items():
            editor.set_input(node, position, editor.constant(data, None, datatype_of(input_of(node, position))))
        if node in constants and _squeezes_all_axes(node):
            editor.replace(node.outputs[0], editor.reshape(input_of(node), shape_of(node.outputs[0])))
    editor.facts = Fact.NONE  # the shapes were set by hand
    editor.notes.append(f"the batch size of {count} is set to 1, since FINN's hardware takes one sample at a time")
    return True


def _require_plain(node: ir.Node, known: dict[ir.Value, BatchAxis]) -> None:
    shapes = [static_shape(value) for value in (*inputs_of(node), *node.outputs) if value.name]
    if None in shapes or any(0 in shape_of(value) for value in node.outputs if value.name):
        raise Refusal("its shapes are empty or not static", Cause.NOT_STATIC)
    if known.keys().isdisjoint(inputs_of(node)):
        raise Refusal("its body reads the samples")
    if is_op(node, "MaxPool", "BatchNormalization") and any(value.name for value in node.outputs[1:]):
        raise Refusal("its further outputs depend on the whole batch")


def _constants_for_one(node: ir.Node, samples: BatchAxis, known: dict[ir.Value, BatchAxis]) -> _Constants:
    """Return the node's constants that change for a batch of 1.

    Exporters write the batch size into target shapes, and repeat constants such as a class token for each
    sample.
    """
    result = shape_of(node.outputs[0])
    target = np.array(samples.of_one(result), np.int64)
    if is_op(node, "Reshape", "Expand"):
        return {1: target}
    if is_op(node, "Resize") and (sizes := constant_of(optional_input(node, 3))) is not None and sizes.size:
        if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
            raise Refusal("its sizes depend on each other")
        return {3: target[list(attribute(node, "axes", range(len(result))))]}
    found, from_end = {}, samples.axis - len(result)
    for position in broadcast_operands(node):
        operand = optional_input(node, position)
        if operand is None or operand in known:
            continue
        if len(shape_of(operand)) >= -from_end and shape_of(operand)[from_end] > 1:
            found[position] = _first_sample(constant_of(operand), from_end, samples)
    return found


def _first_sample(data: np.ndarray | None, axis: int, samples: BatchAxis) -> np.ndarray:
    """Return a constant's part for one sample, if all samples have the same."""
    if data is not None:
        owners = np.arange(data.shape[axis]) // samples.run % samples.count
        first, *others = (data.compress(owners == sample, axis) for sample in range(samples.count))
        if all(np.array_equal(first, other) for other in others):
            return first
    raise Refusal("one of its operands may differ between the samples")


def _squeezes_all_axes(node: ir.Node) -> bool:
    """Tell whether this is a Squeeze without axes, which would now drop the batch axis too."""
    return is_op(node, "Squeeze") and len(node.inputs) == 1 and "axes" not in node.attributes
