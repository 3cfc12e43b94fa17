"""Turns a fixed batch above 1, which FINN's hardware cannot use, into a batch of 1.

It follows the batch axis through the graph, as long as no operator mixes the samples.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    Shape,
    attribute,
    constant_of,
    datatype_of,
    has_constant_parameters,
    input_of,
    inputs_of,
    is_op,
    optional_input,
    shape_of,
    static_shape,
    values_read,
)
from qonnx_ext.ops.builders import normalized_axes
from qonnx_ext.ops.movement import permutation, resize_scales
from qonnx_ext.ops.multithreshold import channel_axis
from qonnx_ext.ops.quantizers import is_qdq
from qonnx_ext.ops.traits import Trait, has_trait
from qonnx_ext.ops.windows import constant_padding, keeps_axes, pooled_axes

# New data for inputs of a node, by position.
_Constants = dict[int, np.ndarray]
_MIXES = "it combines or rearranges the samples"
_TAKE_IMAGES = ("QuantAvgPool2d", "MaxPoolNHWC", "Im2Col")
_FIRST_AXIS_BY_DEFAULT = ("Split", "Gather", "ArgMax", "ArgMin")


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
            samples = _batch_axis_of_result(node, known)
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
        has_no_axes = len(node.inputs) == 1 and "axes" not in node.attributes
        if node in constants and is_op(node, "Squeeze") and has_no_axes:  # it would now drop the batch axis too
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
    for position in _broadcast_operands(node):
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


@dataclass(frozen=True)
class BatchAxis:
    """Index `i` along `axis` belongs to sample `i // run % count`. A Reshape may merge other axes into that one."""

    count: int
    axis: int = 0
    run: int = 1

    def of_one(self, shape: Shape) -> Shape:
        """Return the shape for a batch of one."""
        return (*shape[: self.axis], shape[self.axis] // self.count, *shape[self.axis + 1 :])


def _batch_axis_of_result(node: ir.Node, known: Mapping[ir.Value, BatchAxis]) -> BatchAxis:
    """Return where the batch lies in the result of a static node that reads a batched tensor.

    Raises Refusal unless the node is known to treat each sample alone. Operands that are broadcast against
    the batch are for the caller to check: see `_broadcast_operands`.
    """
    if is_op(node, "MatMul", "Gemm", "XnorPopcountMatMul"):
        return _of_product(node, known)
    if has_trait(node, Trait.ELEMENTWISE) or is_op(node, "Concat"):
        samples = _agreed([_broadcast(known[value], value, node) for value in inputs_of(node) if value in known])
    elif is_op(node, "Gather") and input_of(node) not in known:  # a table that the samples look up
        indices = known[input_of(node, 1)]
        return replace(indices, axis=indices.axis + attribute(node, "axis", 0) % len(shape_of(input_of(node))))
    elif known.keys() & inputs_of(node)[1:]:
        raise Refusal("its parameters depend on the samples")
    else:
        samples = known[input_of(node)]
    if has_trait(node, Trait.ELEMENTWISE):
        return samples
    if has_trait(node, Trait.RESHAPES):
        return _reshaped(samples, shape_of(input_of(node)), shape_of(node.outputs[0]))
    rank = len(shape_of(input_of(node)))
    if is_op(node, "Transpose"):
        return replace(samples, axis=permutation(node, rank).index(samples.axis))
    axes = _working_axes(node, rank)
    if samples.axis in axes:
        raise Refusal(_MIXES)
    if is_op(node, "Expand") or any(axis < samples.axis for axis in axes):  # axes before it may come or go
        return replace(samples, axis=samples.axis + _axes_gained(node, axes, samples.axis))
    return samples


def _broadcast_operands(node: ir.Node) -> list[int]:
    """Return the positions of the inputs whose axes are aligned with the result's, from the last."""
    if has_trait(node, Trait.ELEMENTWISE) or is_op(node, "Concat", "LayerNormalization", "RMSNormalization"):
        return list(range(len(node.inputs)))
    return [2] if is_op(node, "Gemm") else []


def _working_axes(node: ir.Node, rank: int) -> set[int]:
    """Return the axes of the first input along which the node combines, moves or tells apart its elements."""
    if has_trait(node, Trait.CHANNELS_FIRST) or is_op(node, *_TAKE_IMAGES):
        return set(range(rank)) if attribute(node, "training_mode") else set(range(1, rank))
    if has_trait(node, Trait.REDUCES):
        return set(pooled_axes(node))
    if is_op(node, "Softmax", "LogSoftmax", "Hardmax", "LayerNormalization", "RMSNormalization"):
        return set(normalized_axes(node))
    if has_trait(node, Trait.ALONG_AXIS) or is_op(node, "Gather"):
        return {attribute(node, "axis", 0 if node.op_type in _FIRST_AXIS_BY_DEFAULT else -1) % rank}
    if is_op(node, "MultiThreshold"):
        return set() if shape_of(input_of(node, 1))[:1] == (1,) else {channel_axis(node)}
    if is_qdq(node):
        if attribute(node, "block_size"):
            return set(range(rank))
        return {attribute(node, "axis", 1) % rank} if math.prod(shape_of(input_of(node, 1))) > 1 else set()
    if not has_trait(node, Trait.MOVES | Trait.MOVES_IN_SOME_MODES):
        raise Refusal("it is not known to treat each sample alone")
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or not has_constant_parameters(node):
        raise Refusal(_MIXES)
    before, after = shape_of(input_of(node)), shape_of(node.outputs[0])[-rank:]
    changed = {axis for axis in range(rank) if before[axis] != after[axis]}
    if is_op(node, "Pad"):
        changed.update(np.flatnonzero(constant_padding(node)[0].any(axis=0)).tolist())
    elif is_op(node, "Resize", "Upsample"):
        changed.update(np.flatnonzero(resize_scales(node) != 1).tolist())
    elif is_op(node, "Slice") and (steps := constant_of(optional_input(node, 4))) is not None:
        axes = constant_of(optional_input(node, 3))
        changed.update(int(axis) % rank for axis, step in zip(range(rank) if axes is None else axes, steps) if step < 0)
    return changed


def _axes_gained(node: ir.Node, working_axes: set[int], batch_axis: int) -> int:
    """Return by how many places the batch axis moves back, since the node adds or drops axes before it."""
    if has_trait(node, Trait.REDUCES) and not keeps_axes(node):
        return -sum(1 for axis in working_axes if axis < batch_axis)
    return len(shape_of(node.outputs[0])) - len(shape_of(input_of(node)))


def _reshaped(samples: BatchAxis, before: Shape, after: Shape) -> BatchAxis:
    elements_in_run = samples.run * math.prod(before[samples.axis + 1 :])
    for axis, size in enumerate(after):
        run, rest = divmod(elements_in_run, math.prod(after[axis + 1 :]))
        if not rest and size % (run * samples.count) == 0:
            return replace(samples, axis=axis, run=run)
    raise Refusal("it spreads the batch over several axes")


def _broadcast(samples: BatchAxis, operand: ir.Value, node: ir.Node) -> BatchAxis:
    return replace(samples, axis=samples.axis + len(shape_of(node.outputs[0])) - len(shape_of(operand)))


def _agreed(operands: list[BatchAxis]) -> BatchAxis:
    if len(set(operands)) != 1:
        raise Refusal(_MIXES)
    return operands[0]


def _of_product(node: ir.Node, known: Mapping[ir.Value, BatchAxis]) -> BatchAxis:
    """Return where the batch lies in the result of a matrix product."""
    result, found = shape_of(node.outputs[0]), []
    for position, flag in enumerate(("transA", "transB")):
        operand = input_of(node, position)
        rank = len(shape_of(operand))
        if rank < 2:
            raise Refusal("it multiplies by a vector")
        if operand in known:
            samples = known[operand]
            if attribute(node, flag):
                samples = replace(samples, axis=1 - samples.axis)
            if samples.axis == rank - 1 - position:  # the axis that is summed
                raise Refusal(_MIXES)
            found.append(_broadcast(samples, operand, node))
    if found and (bias := optional_input(node, 2)) is not None and bias in known:
        found.append(_broadcast(known[bias], bias, node))
    samples = _agreed(found)
    from_end = samples.axis - len(result)
    for shape in (shape_of(value) for value in inputs_of(node)[:2] if value not in known):
        if -len(shape) <= from_end < -2 and shape[from_end] > 1:
            raise Refusal("its weights differ between the samples")
    return samples
