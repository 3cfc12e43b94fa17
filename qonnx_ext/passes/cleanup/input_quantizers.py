"""A quantizer on a graph input, where the user knows the grid that the data lies on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.labels import ORIGIN_KEY
from qonnx_ext.graph.values import QONNX_DOMAIN, attribute, constant_of, is_op, producer_of
from qonnx_ext.ops.arrays import fits
from qonnx_ext.ops.quantizers import add_quant
from qonnx_ext.ops.ranges import Range

_MAX_BITS = 24  # float32 cannot tell more levels apart


@dataclass(frozen=True, eq=False)
class InputGrid:
    """The input holds `(level - zero_point) * scale`."""

    levels: Range
    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def checked(cls, datatype: object, scale: ArrayLike, zero_point: ArrayLike) -> InputGrid:
        """`datatype` is a QONNX DataType or its name."""
        name = str(getattr(datatype, "name", datatype)).upper()
        levels = Range.of_datatype(name)
        if levels is None or levels.bits > _MAX_BITS or name == "INT1":
            choices = f"UINT1 to UINT{_MAX_BITS}, INT2 to INT{_MAX_BITS}, BINARY, BIPOLAR or TERNARY"
            raise ModelError(f"an input cannot be quantized to {datatype!r}; choose {choices}")
        grid = cls(levels, _finite(scale, "scale"), _finite(zero_point, "zero point"))
        if (grid.scale <= 0).any():
            raise ModelError(f"the scale of an input must be positive, not {grid.scale}")
        if levels.bipolar and grid.zero_point.any():
            raise ModelError("a BIPOLAR input cannot have a zero point")
        return grid


def quantize_input(editor: Editor, grid: InputGrid, name: str | None = None) -> None:
    source = _chosen_input(editor, name)
    shape = tuple(size if isinstance(size, int) else 1 for size in source.shape or ())
    if not fits(grid.scale.shape, shape) or not fits(grid.zero_point.shape, shape):
        raise ModelError(f"the scale or zero point does not broadcast to input {source.name!r} of shape {source.shape}")
    uses = source.uses()
    editor.cursor = editor.graph[0]
    if grid.levels.bipolar:
        quantized = editor.add("BipolarQuant", [source, editor.constant(grid.scale)], domain=QONNX_DOMAIN)
    else:
        quantized = add_quant(editor, source, grid.scale, grid.zero_point, grid.levels)
    editor.cursor = None
    quantizer = producer_of(quantized)
    quantizer.metadata_props[ORIGIN_KEY] = f"quantizer of {source.name}"
    for reader, position in uses:
        if not _is_same_quantizer(reader, quantizer):
            editor.set_input(reader, position, quantized)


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
    source = editor.graph.inputs[0] if name is None else inputs[name]
    if source.dtype != ir.DataType.FLOAT:
        raise ModelError(f"input {source.name!r} is of type {source.dtype}, and only a float32 input can be quantized")
    return source


def _is_same_quantizer(node: ir.Node, quantizer: ir.Node) -> bool:
    if not is_op(node, quantizer.op_type) or len(node.inputs) != len(quantizer.inputs):
        return False
    parameters = [(constant_of(a), constant_of(b)) for a, b in zip(node.inputs[1:], quantizer.inputs[1:])]
    has_same_parameters = all(a is not None and b is not None and np.array_equal(a, b) for a, b in parameters)
    return has_same_parameters and all(
        attribute(node, key) == attribute(quantizer, key) for key in quantizer.attributes
    )
