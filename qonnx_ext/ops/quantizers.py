"""Reads Quant, BipolarQuant, Trunc and Q/DQ pairs into one record, and writes Quant nodes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    QONNX_DOMAIN,
    attribute,
    constant_of,
    data_of,
    describe,
    has_constant_parameters,
    input_of,
    is_op,
    optional_input,
)
from qonnx_ext.ops.arrays import along, fits, is_whole, shrink
from qonnx_ext.ops.builders import clip_limits
from qonnx_ext.ops.ranges import EXACT_IN_FLOAT32, Range, element_range

Function = Callable[[np.ndarray], np.ndarray]

QONNX_INPUTS = {"Quant": (4,), "BipolarQuant": (2,), "Trunc": (5, 6), "FloatQuant": (6,)}
ROUNDING: dict[str, Function] = {
    "ROUND": np.rint,
    "HALF_EVEN": np.rint,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "DOWN": np.trunc,
    "UP": lambda x: np.sign(x) * np.ceil(np.abs(x)),
    "HALF_UP": lambda x: np.sign(x) * np.floor(np.abs(x) + 0.5),
    "HALF_DOWN": lambda x: np.sign(x) * np.ceil(np.abs(x) - 0.5),
}
_IS_MEANINGFUL: dict[str, Callable[[float], bool]] = {
    "scale": lambda scale: scale != 0,
    "zero point": lambda _: True,
    "bit width": lambda bits: 1 <= bits <= 64,
}
_ZERO, _ONE = np.zeros((), np.float32), np.ones((), np.float32)
QDQ_DOMAINS = ("", "com.microsoft")  # onnxruntime's quantizer uses its own domain for 4 and 16 bits before opset 21
_EXACT_IN_ANY_FLOAT = Range.between(-256, 256)


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Computes `(level(source) - zero_point) * scale`, in the arithmetic of the node that it was read from.

    `level` is monotone, and gives integers in `range`. Its direction is the sign of `step`, the distance
    between the inputs of neighbouring levels. The first version of Trunc does not saturate, so it has no
    range.
    """

    source: ir.Value
    level: Function
    range: Range | None
    step: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    input_zero_point: np.ndarray  # that `level` adds; a Q/DQ pair or a Trunc may take off another

    @property
    def bounds(self) -> Range:
        """The range of a quantizer that is known to saturate."""
        assert self.range is not None
        return self.range

    def __call__(self, data: np.ndarray) -> np.ndarray:
        return self.dequantize(self.level(data))

    def dequantize(self, levels: np.ndarray) -> np.ndarray:
        return np.asarray((levels - self.zero_point) * self.scale, np.float32)


def is_qonnx_quantizer(node: ir.Node) -> bool:
    return node.op_type in QONNX_INPUTS and node.domain == QONNX_DOMAIN


def is_integer_quantizer(node: ir.Node) -> bool:
    """Tell whether `read_quantizer` applies. A Q/DQ pair is read at its DequantizeLinear."""
    return (is_qonnx_quantizer(node) and node.op_type != "FloatQuant") or is_qdq(node, "DequantizeLinear")


def read_quantizer(node: ir.Node) -> Quantizer:
    """Read a quantizer. Raises Refusal if it has no such record, and ModelError if it is meaningless."""
    if node.outputs[0].dtype != ir.DataType.FLOAT:
        raise Refusal("it does not compute in float32")
    if node.op_type == "DequantizeLinear":
        return _read_qdq(node)
    source = input_of(node)
    if not has_constant_parameters(node):
        raise Refusal("its scale, zero point or bit width is computed at run time; quantize statically")
    parameters = [aligned_parameter(node, position) for position in range(1, len(node.inputs))]
    if source.shape != node.outputs[0].shape:
        raise Refusal("its parameters have more axes or elements than its input")
    if node.op_type == "BipolarQuant":
        return Quantizer(source, _sign, Range.between(-1, 1, bipolar=True), _ONE, parameters[0], _ZERO, _ZERO)
    if np.abs(parameters[1].astype(np.float64)).max() > EXACT_IN_FLOAT32 / 2:
        raise Refusal("its zero point is too large for float32 to count levels from")
    return _read_quant(node, *parameters) if node.op_type == "Quant" else _read_trunc(node, *parameters)


def check_parameters(node: ir.Node) -> None:
    """Raise ModelError for a quantizer whose constant parameters have no meaning."""
    count = len(node.inputs)
    if is_qonnx_quantizer(node) and (count not in QONNX_INPUTS[node.op_type] or None in node.inputs):
        raise ModelError(f"{describe(node)} needs {' or '.join(map(str, QONNX_INPUTS[node.op_type]))} inputs")
    roles = {1: "scale", 2: "zero point"}
    if node.op_type in ("Quant", "Trunc"):
        roles |= {3: "bit width", 4: "scale" if count == 6 else "bit width", 5: "bit width"}
        _rounding(node)
    for position, role in roles.items():
        data = constant_of(optional_input(node, position))
        if data is None:
            continue
        if data.dtype.kind in "OSUcb" or not data.size:
            raise ModelError(f"{describe(node)} has a {role} that is not a real number")
        for number in map(float, data.reshape(1) if data.size == 1 else np.unique(data.astype(np.float64))):
            if not math.isfinite(number) or not _IS_MEANINGFUL[role](number):
                raise ModelError(f"{describe(node)} has a {role} of {number:g}")


def aligned_parameter(node: ir.Node, position: int) -> np.ndarray:
    """Return a quantizer's constant parameter, shrunk. A vector that fits only one other axis is put along it."""
    data, shape = shrink(data_of(input_of(node, position))), input_of(node).shape
    if data.ndim == 0 or shape is None:
        return data
    aligned_sizes = zip(data.shape[::-1], shape.dims[::-1])
    if all(own == 1 or size in (1, own) or not isinstance(size, int) for own, size in aligned_sizes):
        return data  # it broadcasts
    axes = [axis for axis, size in enumerate(shape) if data.shape == (size,)]
    if len(axes) != 1:
        fault = "could mean any of several axes of" if axes else "does not broadcast to"
        raise ModelError(f"{describe(node)} has a parameter of shape {list(data.shape)} that {fault} its input {shape}")
    return along(data, axes[0], len(shape))


def level_bounds(bits: np.ndarray, signed: bool, narrow: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest level of a Quant."""
    count = 2.0 ** np.asarray(bits, np.float64)
    dropped = 1 if narrow else 0  # a signed range loses its lowest level, and an unsigned one its highest
    if signed:
        return -count / 2 + dropped, count / 2 - 1
    return np.zeros_like(count), count - 1 - dropped


def _read_qdq(node: ir.Node) -> Quantizer:
    scale, zero_point = qdq_parameters(node)
    integer_type_range(input_of(node))
    levels, bounds = trace_levels(input_of(node))
    low, high = np.float32(bounds.min), np.float32(bounds.max)
    quantize = levels.producer()
    if quantize is None or not is_qdq(quantize, "QuantizeLinear"):
        return Quantizer(levels, lambda x: x.astype(np.float32).clip(low, high), bounds, _ONE, scale, zero_point, _ZERO)
    if input_of(quantize).dtype != ir.DataType.FLOAT:
        raise Refusal("it does not compute in float32")
    step, offset = qdq_parameters(quantize)

    def level(x: np.ndarray) -> np.ndarray:
        # Unlike Quant, this rounds before the zero point is added.
        return np.clip(np.rint(x / step) + offset, low, high)

    return Quantizer(input_of(quantize), level, bounds, step, scale, zero_point, offset)


def _read_quant(node: ir.Node, scale: np.ndarray, zero_point: np.ndarray, bits: np.ndarray) -> Quantizer:
    signed, narrow = (_flag(node, name) for name in ("signed", "narrow"))
    rounding = _rounding(node)
    if signed and (bits == 1).all():
        bounds = Range.between(-1, 1, bipolar=True)
        return Quantizer(
            input_of(node), lambda x: _sign(x / scale + zero_point), bounds, scale, scale, zero_point, zero_point
        )
    if not is_whole(bits) or (signed and (bits == 1).any()):
        raise Refusal("its bit width is fractional, or bipolar in some channels only")
    bounds = Range.between(*level_bounds(bits, signed, narrow))

    def level(x: np.ndarray) -> np.ndarray:
        return rounding(_saturate(x / scale + zero_point, bounds))

    return Quantizer(input_of(node), level, bounds, scale, scale, zero_point, zero_point)


def _read_trunc(
    node: ir.Node, scale: np.ndarray, zero_point: np.ndarray, input_bits: np.ndarray, *rest: np.ndarray
) -> Quantizer:
    rounding = _rounding(node)
    if len(rest) == 1:  # the first version, whose last input is the output's bit width
        divisor, bounds, output_scale, output_zero = 2.0 ** (input_bits - rest[0]), None, scale, zero_point
    else:
        output_scale, bits = rest
        if (output_scale / scale < 0).any():
            raise ModelError(f"{describe(node)} has input and output scales of different signs")
        if not is_whole(bits):
            raise Refusal("its bit width is fractional")
        divisor = 2 ** np.rint(np.log2(output_scale / scale))
        bounds = Range.between(*level_bounds(bits, _flag(node, "signed", 1), _flag(node, "narrow", 0)))
        output_zero = zero_point / divisor

    def level(x: np.ndarray) -> np.ndarray:
        shifted = np.rint(x / scale + zero_point) / divisor
        return rounding(shifted if bounds is None else _saturate(shifted, bounds))

    step, output_zero = np.asarray(scale * divisor), np.asarray(output_zero)
    return Quantizer(input_of(node), level, bounds, step, output_scale, output_zero, zero_point)


def _saturate(x: np.ndarray, bounds: Range) -> np.ndarray:
    return np.minimum(np.maximum(x, bounds.low.astype(x.dtype)), bounds.high.astype(x.dtype))


def _sign(x: np.ndarray) -> np.ndarray:
    return np.where(x >= 0, _ONE, -_ONE)


def _flag(node: ir.Node, name: str, default: int | None = None) -> bool:
    flag = attribute(node, name, default)
    if not isinstance(flag, int):
        raise ModelError(f"{describe(node)} lacks the integer attribute {name!r}")
    return bool(flag)


def _rounding(node: ir.Node) -> Function:
    mode = attribute(node, "rounding_mode", "FLOOR" if node.op_type == "Trunc" else "ROUND")
    if str(mode).upper() not in ROUNDING:
        raise ModelError(f"{describe(node)} has the unknown rounding mode {mode!r}")
    return ROUNDING[mode.upper()]


def add_quant(
    editor: Editor, x: ir.Value, scale: ArrayLike, zero_point: ArrayLike, levels: Range, rounding: str = "ROUND"
) -> ir.Value:
    """Add the Quant with the smallest range that holds these levels."""
    covering = _covering(levels, allow_narrow=True)
    is_narrow = covering.max - covering.min < 2**levels.bits - 1
    inputs = [x, editor.constant(scale), editor.constant(zero_point), editor.constant(levels.bits)]
    flags = {"signed": int(levels.min < 0), "narrow": int(is_narrow)}
    return editor.add("Quant", inputs, None, None, QONNX_DOMAIN, **flags, rounding_mode=rounding)


def add_rounding_first(
    editor: Editor, x: ir.Value, scale: np.ndarray, zero_point: np.ndarray, levels: Range, rounding: str = "ROUND"
) -> ir.Value:
    """Add a Quant that rounds before it adds its whole zero point, as QuantizeLinear does.

    Quant rounds after it adds the zero point, so under an odd one, ties to even would go the other way.
    Numbering the levels from the other end makes it even, and the scale negative.
    """
    odd = (zero_point % 2 == 1) & (rounding == "ROUND")
    covering = _covering(levels, allow_narrow=not odd.any())
    if (covering.min, covering.max) != (levels.min, levels.max):
        ends = (levels.min - zero_point) * scale, (levels.max - zero_point) * scale
        x = editor.add("Max", [x, editor.constant(np.minimum(*ends))])
        x = editor.add("Min", [x, editor.constant(np.maximum(*ends))])
    mirrored = np.where(odd, covering.min + covering.max - zero_point, zero_point)
    return add_quant(editor, x, shrink(np.where(odd, -scale, scale)), shrink(mirrored), covering, rounding)


def add_weights(editor: Editor, levels: np.ndarray, scale: ArrayLike) -> ir.Value:
    """Add a quantized constant: these whole numbers times the scale."""
    bounds = Range.between(min(levels.min(), 0), levels.max())
    return add_quant(editor, editor.constant(levels * np.asarray(scale, np.float32)), scale, 0, bounds)


def _covering(levels: Range, allow_narrow: bool) -> Range:
    """Return the smallest range of a Quant that holds these levels."""
    narrow = Range.between(*level_bounds(np.array(levels.bits), levels.min < 0, narrow=True))
    if allow_narrow and levels.bits > 1 and (narrow.min, narrow.max) == (levels.min, levels.max):
        return narrow
    return Range.between(*level_bounds(np.array(levels.bits), levels.min < 0, narrow=False))


def is_qdq(node: ir.Node | None, *op_types: str) -> bool:
    wanted = op_types or ("QuantizeLinear", "DequantizeLinear")
    return node is not None and node.op_type in wanted and node.domain in QDQ_DOMAINS


def passes_levels_on(node: ir.Node) -> bool:
    """Tell whether this is one of the nodes that exporters put between QuantizeLinear and DequantizeLinear."""
    return is_op(node, "Cast", "Clip", "Identity") and has_constant_parameters(node)


def qdq_parameters(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and zero point of a QuantizeLinear or DequantizeLinear, shaped to broadcast."""
    if not has_constant_parameters(node):
        raise Refusal("its scale or zero point is computed at run time; quantize statically")
    if input_of(node, 1).dtype != ir.DataType.FLOAT:
        raise Refusal("it does not compute in float32")
    shape, axis, block = input_of(node).shape, attribute(node, "axis", 1), attribute(node, "block_size", 0)

    def spread(data: np.ndarray | None) -> np.ndarray:
        data = np.zeros((), np.float32) if data is None else data.astype(np.float32)
        if data.size == 1:
            return data.reshape(())
        if shape is None:
            raise Refusal("the shape of its input is unknown")
        if -len(shape) <= axis < len(shape) and isinstance(size := shape[axis], int):
            if block > 0 and data.ndim == len(shape) and data.shape[axis] == -(-size // block):
                data = data.take(np.arange(size) // block, axis)
            elif data.ndim == 1:
                data = along(data, axis, len(shape))
            if fits(data.shape, tuple(d if isinstance(d, int) else 1 for d in shape)):
                return shrink(data)
        raise ModelError(f"{describe(node)} has {data.size} scales or zero points for axis {axis} of shape {shape}")

    return spread(constant_of(input_of(node, 1))), spread(constant_of(optional_input(node, 2)))


def integer_type_range(value: ir.Value) -> Range:
    found = element_range(value)
    if found is None:
        raise Refusal(f"it quantizes to {value.dtype}, which is not an integer type")
    return found


def trace_levels(value: ir.Value) -> tuple[ir.Value, Range]:
    """Follow integer levels back through Clips and lossless Casts. Returns their source and their clipped range."""
    path = []
    while (node := value.producer()) is not None and passes_levels_on(node):
        path.append(node)
        value = input_of(node)
    while path and element_range(value) is None:
        value = path.pop().outputs[0]
    start = integer_type_range(value)
    low, high = start.min, start.max
    for node in reversed(path):
        output = node.outputs[0]
        holds = element_range(output) or _EXACT_IN_ANY_FLOAT
        lower, upper = (constant_of(optional_input(node, position)) for position in (1, 2))
        has_whole_limits = all(limit is None or is_whole(limit) for limit in (lower, upper))
        if not holds.min <= low <= high <= holds.max or not has_whole_limits:  # it changes levels, so they start here
            value, low, high = output, holds.min, holds.max
        elif node.op_type == "Clip":
            floor, ceiling = clip_limits(node)
            low, high = (int(min(max(bound, floor), ceiling)) for bound in (low, high))
    return value, Range.between(low, high)
