"""Runs quantizers by qonnx and onnxruntime, and by their specifications where those cannot run them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from qonnx.custom_op.general.quant import resolve_rounding_mode

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.values import attribute, describe, inputs_of, optional_input
from qonnx_ext.verification.kernels.by_onnxruntime import onnxruntime_kernel
from qonnx_ext.verification.kernels.by_registry import registered_operator
from qonnx_ext.verification.kernels.common import Kernel, by_position, remembering, required, widened

_ROUNDING_MODES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ROUND": np.round,
    "HALF_EVEN": np.round,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "DOWN": np.trunc,
    "UP": lambda x: np.copysign(np.ceil(np.abs(x)), x),
    "HALF_UP": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "HALF_DOWN": lambda x: np.copysign(np.ceil(np.abs(x) - 0.5), x),
}
_PARAMETERS = {
    ("BipolarQuant", 2): ("scale",),
    ("Quant", 4): ("scale", "zero point", "bit width"),
    ("Trunc", 5): ("scale", "zero point", "bit width", "bit width"),
    ("Trunc", 6): ("scale", "zero point", "bit width", "scale", "bit width"),
}
# The positions of the weights and of their zero point.
WEIGHTS_OF_INTEGER_LAYERS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (3, 5)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (1, 3)),
}


def qonnx_quantizer(node: ir.Node) -> Kernel:
    """Make the kernel of a Quant, BipolarQuant or Trunc."""
    if (node.op_type, len(node.inputs)) not in _PARAMETERS or None in node.inputs:
        raise ValueError(f"it has {len(inputs_of(node))} inputs")
    if _mode(node) not in _ROUNDING_MODES:
        raise ModelError(f"{describe(node)} has the unknown rounding mode {_mode(node)!r}")
    operator = registered_operator(node)
    operator = operator if _runs_as_specified(node, operator) else None
    meanings = _PARAMETERS[node.op_type, len(node.inputs)]
    checks = [remembering(functools.partial(_checked, node, meaning)) for meaning in meanings]
    names = [value.name for value in inputs_of(node)]
    # qonnx gives float32 for any input, which the next node of a float64 model could not read.
    is_float64_model = any(value.dtype == ir.DataType.DOUBLE for value in node.graph.inputs) if node.graph else False

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        x = operands[0]
        parameters = [aligned(check(data), x) for check, data in zip(checks, operands[1:])]
        # No qonnx can run a bit width for each channel.
        has_many_widths = node.op_type != "BipolarQuant" and parameters[-1].size > 1
        result_type = np.float64 if is_float64_model and x.dtype == np.float64 else np.float32
        if operator is None or has_many_widths or result_type is np.float64:
            return [np.asarray(_by_specification(node, x, parameters), result_type)]
        context = dict(zip(names, [x, *parameters]))
        operator.execute_node(context, None)
        return [np.asarray(context[node.outputs[0].name], x.dtype if node.op_type != "Quant" else np.float32)]

    return run


def _by_specification(node: ir.Node, x: np.ndarray, parameters: Sequence[np.ndarray]) -> np.ndarray:
    """Compute a QONNX quantizer's result as its specification says."""
    if node.op_type == "BipolarQuant":
        return np.asarray(np.where(x >= 0, parameters[0], -parameters[0]))
    scale, zero_point, *_, bits = parameters
    levels, rounded = x / scale + zero_point, _ROUNDING_MODES[_mode(node)]
    if node.op_type == "Quant":
        signed, narrow = required(node, "signed"), required(node, "narrow")
        bipolar = np.where(levels >= 0, np.float32(1), np.float32(-1))
        levels = np.where((bits == 1) & bool(signed), bipolar, rounded(_saturated(levels, bits, signed, narrow)))
        return (levels - zero_point) * scale
    divisor = truncation_divisor(parameters)
    levels = np.round(levels) / divisor
    if len(parameters) == 4:  # the first version neither saturates nor rescales
        return (rounded(levels) - zero_point) * scale
    levels = rounded(_saturated(levels, bits, attribute(node, "signed", 1), attribute(node, "narrow", 0)))
    return (levels - zero_point / divisor) * parameters[3]


def truncation_divisor(parameters: Sequence[np.ndarray]) -> np.ndarray:
    """Return what a Trunc divides by: from its bit widths in the first version, else from its scales."""
    if len(parameters) == 4:
        return np.asarray(2 ** (parameters[2] - parameters[3]))
    return np.asarray(2 ** np.round(np.log2(parameters[3] / parameters[0])))


def aligned(parameter: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Shape a parameter to broadcast to `x`.

    Some exporters write a vector for an axis other than the last.
    """
    if parameter.ndim != 1 or parameter.size == 1 or x.shape[-1:] in ((), (1,), parameter.shape):
        return parameter
    if x.shape.count(parameter.size) == 1:
        return parameter.reshape([-1 if size == parameter.size else 1 for size in x.shape])
    return parameter[:1] if (parameter == parameter[0]).all() else parameter


def _mode(node: ir.Node) -> str:
    return str(attribute(node, "rounding_mode", "FLOOR" if node.op_type == "Trunc" else "ROUND")).upper()


def _runs_as_specified(node: ir.Node, operator: object) -> bool:
    """Tell whether qonnx runs the node rightly.

    Older ones lack rounding modes and Trunc's second version.
    """
    try:
        resolve_rounding_mode(_mode(node))
        attributes = operator.get_nodeattr_types()  # type: ignore[attr-defined]
    except (ValueError, AttributeError):
        return False
    return node.op_type != "Trunc" or ("signed" in attributes) == (len(node.inputs) == 6)


def _checked(node: ir.Node, meaning: str, parameter: np.ndarray) -> np.ndarray:
    """Refuse a stored scale, zero point or bit width that makes no sense."""
    numbers = parameter if parameter.dtype.kind == "f" else parameter.astype(np.float32)
    is_senseless = ~np.isfinite(numbers)
    if meaning != "zero point":
        is_senseless |= numbers == 0 if meaning == "scale" else (numbers < 1) | (numbers > 64)
    if is_senseless.any() and all(value.const_value is not None for value in inputs_of(node)[1:]):
        raise ModelError(f"{describe(node)} has a {meaning} of {numbers[is_senseless].flat[0]:g}")
    # The type of a scale or zero point decides the precision of the sum, so it stays. 2**bits
    # overflows an int8.
    return numbers if meaning == "bit width" else parameter


def _saturated(levels: np.ndarray, bits: np.ndarray, signed: int, narrow: int) -> np.ndarray:
    count, spared = 2.0 ** bits.astype(np.float64), 1 if narrow else 0
    low, high = (spared - count / 2, count / 2 - 1) if signed else (0 * count, count - 1 - spared)
    return np.minimum(np.maximum(levels, low.astype(levels.dtype)), high.astype(levels.dtype))


def linear_parameters(node: ir.Node, operands: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and zero point of a QuantizeLinear or DequantizeLinear, shaped to broadcast to its input."""
    x, axis, block = operands[0], attribute(node, "axis", 1), attribute(node, "block_size", 0)

    def spread(data: np.ndarray) -> np.ndarray:
        if data.size == 1:
            return data.reshape(())
        if block:
            return data.repeat(block, axis).take(range(x.shape[axis]), axis)
        return data.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))

    zero_point = operands[2] if len(operands) > 2 else np.zeros(())
    return spread(operands[1]), spread(zero_point.astype(np.float32))


def linear_quantizer(node: ir.Node) -> Kernel:
    """Make the kernel of a QuantizeLinear or DequantizeLinear.

    Older onnxruntime has no blocks, and numpy cannot give it 4-bit tensors, so those are done here.
    """
    target = _target_type(node) if node.op_type == "QuantizeLinear" else None
    if not is_packed(target) and not attribute(node, "block_size"):
        return onnxruntime_kernel(node)

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        scale, zero_point = linear_parameters(node, operands)
        if node.op_type == "DequantizeLinear":
            return [np.asarray((operands[0].astype(np.float32) - zero_point) * scale, scale.dtype)]
        kind = target or (ir.DataType.from_numpy(operands[2].dtype) if len(operands) > 2 else ir.DataType.UINT8)
        low = -(2 ** (kind.bitwidth - 1)) if kind.name.startswith("INT") else 0
        levels = np.clip(np.round(operands[0] / scale) + zero_point, low, low + 2**kind.bitwidth - 1)
        return [np.asarray(levels, _unpacked_type(kind))]

    return run


def packing_cast(node: ir.Node) -> Kernel:
    """Make the kernel of a Cast to integers of fewer than 8 bits, which wraps around."""
    kind = ir.DataType(required(node, "to"))
    return lambda x: [x[0].astype(np.float32).astype(kind.numpy()).astype(_unpacked_type(kind))]


def is_packed(kind: ir.DataType | None) -> bool:
    """Tell whether this is an integer type of fewer than 8 bits."""
    return kind is not None and kind.name in ("INT4", "UINT4", "INT2", "UINT2")


def unpacked(tensor: ir.TensorProtocol) -> np.ndarray:
    """Return the data of a constant in the type in which kernels take it."""
    return tensor.numpy().astype(_unpacked_type(tensor.dtype)) if is_packed(tensor.dtype) else widened(tensor.numpy())


def _unpacked_type(kind: ir.DataType) -> np.dtype:
    """Return numpy's type for this one. Integers of fewer than 8 bits travel in bytes."""
    if not is_packed(kind):
        return kind.numpy()
    return np.dtype(np.int8 if kind.name.startswith("INT") else np.uint8)


def _target_type(node: ir.Node) -> ir.DataType | None:
    """Return the type of a QuantizeLinear's result, where the graph states it."""
    stated, value = attribute(node, "output_dtype"), optional_input(node, 2)
    while not stated and value is not None and (source := value.producer()) is not None:
        stated = attribute(source, "to") or getattr(attribute(source, "value"), "dtype", None)
        value = optional_input(source, 0)
    if stated:
        return ir.DataType(stated)
    return None if value is None else value.dtype


def integer_layer(node: ir.Node) -> Kernel:
    """Make the kernel of a layer such as QLinearConv, with its weights made unsigned.

    Without VNNI, onnxruntime's product of unsigned and signed bytes saturates. That of unsigned ones is exact.
    """
    inner, (weights, zero_point) = onnxruntime_kernel(node), WEIGHTS_OF_INTEGER_LAYERS[node.op_type]
    unsigned = remembering(_unsigned)

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = by_position(node, operands)
        if (given[0].dtype, given[weights].dtype) == (np.uint8, np.int8) and zero_point in given:
            given |= {weights: unsigned(given[weights]), zero_point: _unsigned(given[zero_point])}
        return inner(list(given.values()))

    return run


def _unsigned(data: np.ndarray) -> np.ndarray:
    return np.asarray(data.astype(np.int16) + 128, np.uint8)
