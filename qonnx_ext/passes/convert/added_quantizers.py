"""Adds the quantizers that the user asks for: on a graph input, and on float weights. These change the results."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.values import (
    ORIGIN_KEY,
    QONNX_DOMAIN,
    Shape,
    attribute,
    constant_of,
    describe,
    input_of,
    is_constant,
    is_op,
    producer_of,
    set_datatype,
    shape_of,
    values_read,
)
from qonnx_ext.ops.arrays import along, fits, is_whole, shrink
from qonnx_ext.ops.layers import einsum_labels
from qonnx_ext.ops.quantizers import add_quant
from qonnx_ext.ops.ranges import Range, element_range
from qonnx_ext.passes.cleanup.float_types import compute_in_float32
from qonnx_ext.passes.formats.spelled_quantizers import weight_grid

_MAX_BITS = 24  # float32 cannot tell more levels apart


@dataclass(frozen=True, eq=False)
class InputGrid:
    """The input holds `((level - zero_point) * scale - mean) / deviation`."""

    levels: Range
    scale: np.ndarray
    zero_point: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def checked(
        cls, datatype: object, scale: ArrayLike, zero_point: ArrayLike, mean: ArrayLike, deviation: ArrayLike
    ) -> InputGrid:
        """Check the user's numbers. `datatype` is a QONNX DataType or its name."""
        levels = _levels_of(datatype)
        if levels is None:
            choices = f"UINT1 to UINT{_MAX_BITS}, INT2 to INT{_MAX_BITS}, BINARY, BIPOLAR or TERNARY"
            raise ModelError(f"an input cannot be quantized to {datatype!r}; choose {choices}")
        roles = ("scale", "zero point", "mean", "deviation")
        grid = cls(levels, *map(_finite, (scale, zero_point, mean, deviation), roles))
        for role, numbers in (("scale", grid.scale), ("deviation", grid.deviation)):
            if (numbers <= 0).any():
                raise ModelError(f"the {role} of an input must be positive, not {numbers}")
        if levels.bipolar and (grid.zero_point.any() or grid.mean.any()):
            raise ModelError("a BIPOLAR input cannot have a zero point or a mean")
        return grid

    def quant_parameters(self, source: ir.Value) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and zero point of the Quant that has this grid, shaped to broadcast to the input."""
        shape = tuple(size if isinstance(size, int) else 1 for size in source.shape or ())
        mean, deviation = (_along_channels(numbers, shape, source) for numbers in (self.mean, self.deviation))
        if not all(fits(numbers.shape, shape) for numbers in (self.scale, self.zero_point, mean, deviation)):
            raise ModelError(
                f"the scale, zero point, mean or deviation does not broadcast to input {source.name!r} "
                f"of shape {source.shape}"
            )
        zero_point = self.zero_point + mean / self.scale.astype(np.float64) if mean.any() else self.zero_point
        return self.scale / deviation, zero_point


def quantize_input(editor: Editor, grid: InputGrid, name: str | None = None) -> None:
    """Put a quantizer on an input of floats. An input of integers only gets the datatype."""
    source = _chosen_input(editor, name)
    scale, zero_point = grid.quant_parameters(source)
    if element_range(source) is not None:
        if (scale != 1).any() or zero_point.any():
            raise ModelError(f"input {source.name!r} holds integers, so it takes a datatype and no scale or offset")
        set_datatype(source, grid.levels.datatype)
        editor.facts = Fact.NONE
        return
    compute_in_float32(editor)
    origin, editor.cursor = f"quantizer of {source.name}", editor.graph[0]
    if source.dtype != ir.DataType.FLOAT:
        source = _behind_cast(source)
        editor.cursor = next((node for node in editor.graph if source in values_read(node)), None)
    uses = source.uses()
    if grid.levels.bipolar:
        quantized = editor.add("BipolarQuant", [source, editor.constant(scale)], domain=QONNX_DOMAIN)
    else:
        quantized = add_quant(editor, source, scale, zero_point, grid.levels)
    editor.cursor = None
    quantizer = producer_of(quantized)
    quantizer.metadata_props[ORIGIN_KEY] = origin
    for reader, position in uses:
        if not _is_same_quantizer(reader, quantizer):
            editor.set_input(reader, position, quantized)


def weight_levels(datatype: object) -> Range:
    """Return the levels for weights of a QONNX DataType or its name. They are symmetric around 0."""
    levels = _levels_of(datatype)
    if levels is None or levels.min >= 0 or levels.bipolar:
        raise ModelError(f"weights cannot be quantized to {datatype!r}; choose INT2 to INT{_MAX_BITS}, or TERNARY")
    return Range.between(-levels.max, levels.max)


def quantize_weights(editor: Editor, levels: Range) -> None:
    """Put a Quant on all float weights. The largest weight of each output channel gets the highest level."""
    for node in editor.nodes():
        for position, value in enumerate(node.inputs):
            weights = None if is_constant(node.outputs[0]) else constant_of(value)
            if weights is None or weights.dtype != np.float32 or (axes := _summed_axes(node, position)) is None:
                continue
            if not np.isfinite(weights).all():
                raise ModelError(f"{describe(node)} has weights that are not finite, so they cannot be quantized")
            if not weights.size or is_whole(weights) or (position == 1 and weight_grid(node) is not None):
                continue  # conversion takes these as they are
            # A ConvTranspose has its groups on the first axis, and each group's outputs on the second.
            groups = np.split(np.abs(weights), attribute(node, "group", 1) if is_op(node, "ConvTranspose") else 1)
            largest = shrink(np.concatenate([np.broadcast_to(g.max(axes, keepdims=True), g.shape) for g in groups]))
            scale = np.maximum(np.where(largest == 0, largest.max(), largest) / levels.max, np.finfo(np.float32).tiny)
            editor.set_input(node, position, add_quant(editor, editor.constant(weights), scale, 0, levels))


def _summed_axes(node: ir.Node, position: int) -> Shape | None:
    """Return the axes of a constant input that one output channel sums over, or None if it is no layer's weights."""
    shape = shape_of(input_of(node, position))
    axes = range(len(shape))
    if node.op_type == "Conv" and position == 1:  # channels-last too
        return tuple(axes[1:])
    if is_op(node, "ConvTranspose") and position == 1:
        return (0, *axes[2:])
    if is_op(node, "MatMul", "Gemm") and position < 2:
        is_transposed = bool(attribute(node, "transB" if position else "transA"))
        return (axes[-1] if bool(position) == is_transposed else axes[-2:][0],)
    if is_op(node, "LSTM", "GRU", "RNN") and position in (1, 2):
        return (axes[-1],)
    if is_op(node, "Einsum") and (labels := einsum_labels(node)) is not None:
        return tuple(axis for axis in axes if labels[position][axis] not in labels[2]) or None
    # An embedding gets one scale, since the next layer sums over its channels.
    is_embedding = is_op(node, "Gather") and position == 0 and len(shape) == 2 and min(shape) > 1
    return tuple(axes) if is_embedding else None


def _levels_of(datatype: object) -> Range | None:
    name = str(getattr(datatype, "name", datatype)).upper()
    levels = Range.of_datatype(name)
    return None if levels is None or levels.bits > _MAX_BITS or name == "INT1" else levels


def _along_channels(numbers: np.ndarray, shape: Shape, source: ir.Value) -> np.ndarray:
    """Put a list of numbers along the input's channels, which come first or last."""
    if numbers.ndim != 1 or numbers.size == 1:
        return numbers
    axes = {axis for axis in (1, len(shape) - 1) if shape[axis : axis + 1] == numbers.shape}
    if len(axes) != 1:
        fault = "could go along its second or its last axis" if axes else "fit neither its second nor its last axis"
        raise ModelError(
            f"input {source.name!r} has shape {source.shape}, and {numbers.size} means or deviations {fault}"
        )
    return along(numbers, axes.pop(), len(shape))


def _behind_cast(source: ir.Value) -> ir.Value:
    """Return the float32 tensor that a graph input of another float type is cast to."""
    casts = [node for node in source.consumers() if attribute(node, "to") == ir.DataType.FLOAT]
    if len(casts) != 1 or len(source.uses()) != 1:
        raise ModelError(f"input {source.name!r} is of type {source.dtype}, and cannot be quantized; use float32")
    result = casts[0].outputs[0]
    result.type, result.shape = ir.TensorType(ir.DataType.FLOAT), source.shape
    return result


def _finite(numbers: ArrayLike, role: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            array = np.array(numbers, np.float32)
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(f"the {role} of an input must be a number, not {numbers!r}") from error
    if not array.size or not np.isfinite(array).all():
        raise ModelError(f"the {role} of an input must be a finite number, not {numbers!r}")
    return array


def _chosen_input(editor: Editor, name: str | None) -> ir.Value:
    inputs = {value.name: value for value in editor.graph.inputs}
    if name is None and len(inputs) != 1:
        raise ModelError(f"name the input to quantize; the model's inputs are {list(inputs)}")
    if name is not None and name not in inputs:
        raise ModelError(f"the model has no input {name!r}; its inputs are {list(inputs)}")
    return editor.graph.inputs[0] if name is None else inputs[name]


def _is_same_quantizer(node: ir.Node, quantizer: ir.Node) -> bool:
    if not is_op(node, quantizer.op_type) or len(node.inputs) != len(quantizer.inputs):
        return False
    parameters = [(constant_of(a), constant_of(b)) for a, b in zip(node.inputs[1:], quantizer.inputs[1:])]
    has_same_parameters = all(a is not None and b is not None and np.array_equal(a, b) for a, b in parameters)
    return has_same_parameters and all(
        attribute(node, key) == attribute(quantizer, key) for key in quantizer.attributes
    )
