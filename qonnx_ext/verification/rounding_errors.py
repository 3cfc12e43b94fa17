"""Bounds how far one node's own float32 rounding may move its result.

Exact arithmetic moves nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute
from qonnx_ext.verification.datatype_checks import annotated_type
from qonnx_ext.verification.kernels.common import EXACT_IN_FLOAT32, is_whole, largest
from qonnx_ext.verification.kernels.finn_layers import computes_on_integers
from qonnx_ext.verification.program import Program, Trace
from qonnx_ext.verification.quantized_tensors import QuantizedTensor
from qonnx_ext.verification.roles import ARITHMETIC, CURVES, PLAIN_SUMS, POWERS, SELECTIONS, WEIGHTED_SUMS, role_of

EPSILON = np.float32(2**-22)  # per operation: two units in the last place
NO_ERROR = np.zeros((), np.float32)

_GLANCE = 256  # values that are enough to guess which power of two divides all of a tensor


def of_node(trace: Trace, node: ir.Node, output: ir.Value, is_noisy: bool) -> np.ndarray:
    """Bound the error that a node adds to an output.

    `is_noisy` tells whether the operands are themselves inexact.
    """
    role = role_of(node)
    if role in SELECTIONS and role != "Cast":
        return NO_ERROR
    result = trace[output]
    if result.dtype.kind != "f":
        return NO_ERROR
    if role == "Cast" and attribute(node, "to") == ir.DataType.FLOAT16:
        return np.asarray(np.spacing(np.abs(result).astype(np.float16)), np.float32)
    if role == "Cast" and result.dtype == np.float32 and (x := trace.operands(node)[0]).dtype == np.float64:
        return np.where((x == result) & (not is_noisy), NO_ERROR, EPSILON * np.abs(result))
    if role == "Cast" or computes_on_integers(node):
        return of_large_integers(result) if result.dtype == np.float32 else NO_ERROR
    if role == "DequantizeLinear":
        return of_large_integers(result) if has_few_digits(trace.operands(node)[1]) else EPSILON * np.abs(result)
    if role in WEIGHTED_SUMS:
        return _of_layer(trace, node, is_noisy)
    if role in ARITHMETIC:
        return _of_arithmetic(trace, node, is_noisy)
    if role in PLAIN_SUMS:
        return _of_sum(trace, node, is_noisy)
    if annotated_type(output) is not None and not is_noisy:
        return of_large_integers(result)
    if role == "BatchNormalization":
        x, gain, bias, mean, variance = trace.operands(node)
        offsets = trace.program.call(node, [0 * x, np.abs(gain), np.abs(bias), -np.abs(mean), variance])[0]
        return EPSILON * (np.abs(result) + offsets)
    if role in POWERS:
        return EPSILON * np.abs(result)
    if role in CURVES:
        return EPSILON * (np.abs(result) + 1)
    return np.asarray(4 * EPSILON * np.abs(result).max(initial=0))


def of_large_integers(data: np.ndarray) -> np.ndarray:
    """Bound the error of integers in float32, which rounds those past 2^24."""
    if largest(data) < EXACT_IN_FLOAT32:
        return NO_ERROR
    return np.where(np.abs(data) < EXACT_IN_FLOAT32, NO_ERROR, EPSILON * np.abs(data))


def before_quantizing(tensor: QuantizedTensor, x: np.ndarray) -> np.ndarray:
    """Bound the error that a quantizer makes before it rounds, as a change of its input."""
    if tensor.step is None:  # a threshold past 2^24 is a rounded integer
        return of_large_integers(x) if role_of(tensor.node) == "MultiThreshold" else NO_ERROR
    # A Requant reads a stream of any shape, and its hardware rounds in a way of its own.
    if role_of(tensor.node) == "Requant":
        offset = np.abs(tensor.shift * tensor.step)
        return EPSILON * (np.abs(x).reshape(-1, offset.size) + offset).reshape(x.shape)
    error = EPSILON * (np.abs(x) + np.abs(tensor.shift * tensor.step))
    if not has_few_digits(tensor.step):
        return error
    steps = x / tensor.step
    is_exact = (steps.astype(np.float64) * tensor.step == x) & (steps + tensor.shift - tensor.shift == steps)
    return np.where(is_exact, NO_ERROR, error)


def of_dequantizing(tensor: QuantizedTensor, output: np.ndarray) -> np.ndarray:
    """Bound the error that a quantizer makes as it scales its levels."""
    is_exact = has_few_digits(tensor.unit) and is_whole(tensor.zero_point) and has_few_digits(tensor.origin % 1)
    return NO_ERROR if is_exact else EPSILON * (np.abs(output) + np.abs(tensor.origin))


def layer_magnitudes(
    program: Program, node: ir.Node, operands: Sequence[np.ndarray], changed: Sequence[np.ndarray]
) -> np.ndarray:
    """Run a layer on `changed` operands, which are not negative.

    A bias that is left out there is zero.
    """
    sign = np.sign(attribute(node, "alpha", 1.0) * attribute(node, "beta", 1.0))
    biases = [sign * changed[2] if len(changed) > 2 else NO_ERROR for _ in operands[2:]]
    return np.abs(program.call(node, list(map(shaped_like, operands, [*changed[:2], *biases])))[0])


def shaped_like(template: np.ndarray, data: np.ndarray) -> np.ndarray:
    """Give the data the template's shape and type."""
    if template.dtype.kind == "b":
        data = data > 0.5
    elif template.dtype.kind in "iu":
        data = np.clip(data, np.iinfo(template.dtype).min, np.iinfo(template.dtype).max)
    if data.size != template.size:
        data = np.broadcast_to(data, template.shape)
    return np.asarray(data, template.dtype).reshape(template.shape)


def has_few_digits(data: np.ndarray | np.floating) -> bool:
    """Tell whether these have so few binary digits that multiplying levels by them is exact."""
    return is_whole(np.frexp(data)[0] * 2**8)


def _of_arithmetic(trace: Trace, node: ir.Node, is_noisy: bool) -> np.ndarray:
    program, role, result = trace.program, role_of(node), trace[node.outputs[0]]
    constants = [trace[value] for value in program.reads[node] if value not in program.varying]
    # A constant with many digits is itself a rounded value.
    if rounded := [x for x in constants if not (has_few_digits(x) or (is_whole(x) and largest(x) <= EXACT_IN_FLOAT32))]:
        return EPSILON * (np.abs(result) + np.abs(rounded[0]) if role in ("Add", "Sub") else np.abs(result))
    if is_noisy:
        return EPSILON * np.abs(result)
    operation = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}[role]
    operands = [x.astype(np.float64) for x in trace.operands(node)]
    for position, (value, x) in enumerate(zip(program.reads[node], operands)):
        if x.size == result.size:  # a stream may have any shape
            operands[position] = x.reshape(result.shape)
        elif program.frames > 1 and value in program.varying:  # its frames stay on the first axis
            operands[position] = np.expand_dims(x, tuple(range(1, 1 + result.ndim - x.ndim)))
    exact = operation(*operands)
    return np.where(exact == result, NO_ERROR, EPSILON * np.abs(result))


def _of_sum(trace: Trace, node: ir.Node, is_noisy: bool) -> np.ndarray:
    x, *settings = trace.operands(node)
    terms_of_a_reduction = x.size // max(trace[node.outputs[0]].size, 1)
    count = max(1, math.prod(attribute(node, "kernel_shape", [terms_of_a_reduction])))
    has_round_divisor = has_few_digits(np.float32(1) / np.float32(count)) and not any(attribute(node, "pads", ()))
    divides_exactly = role_of(node) == "ReduceSum" or has_round_divisor
    if not is_noisy and divides_exactly and _are_sums_exact(largest(x) * count, [x]):
        return NO_ERROR
    return EPSILON * math.sqrt(count) * trace.program.call(node, [np.abs(x), *settings])[0]


def _of_layer(trace: Trace, node: ir.Node, is_noisy: bool) -> np.ndarray:
    operands = x, weights, *bias = trace.operands(node)
    magnitude = layer_magnitudes(trace.program, node, operands, [np.abs(data) for data in operands])
    if not is_noisy:
        alpha, beta = (np.array(attribute(node, name, 1.0), np.float32) for name in ("alpha", "beta"))
        sums = [[x, weights, alpha], *([data, beta] for data in bias)]
        if all(_are_sums_exact(largest(magnitude), factors) for factors in sums):
            return NO_ERROR
    terms = x.shape[-1] if role_of(node) in ("MatMul", "Gemm", "MVAU") else weights.size // max(len(weights), 1)
    # Where the products do not cancel, each partial sum is about as large as the whole, and each is
    # rounded.
    drift = np.abs(trace[node.outputs[0]]) + sum(map(largest, bias))
    return EPSILON * (2 * magnitude + 0.4 * math.sqrt(terms) * drift)


def _are_sums_exact(bound: float, factors: Sequence[np.ndarray]) -> bool:
    """Tell whether float32 holds all sums up to this bound, of products with one element of each factor."""
    guesses = [_common_power_of_two(np.ravel(data)[:: data.size // _GLANCE | 1]) for data in factors]
    if bound >= EXACT_IN_FLOAT32 * math.prod(guesses):  # the true powers can only be smaller
        return False
    powers = [
        guess if guess < np.inf and is_whole(data / guess) else _common_power_of_two(data)
        for guess, data in zip(guesses, factors)
    ]
    return bound < EXACT_IN_FLOAT32 * math.prod(powers)


def _common_power_of_two(data: np.ndarray) -> float:
    """Find the largest power of two of which all values are multiples."""
    fractions, exponents = np.frexp(data[data != 0])
    digits = (np.nan_to_num(fractions.astype(np.float64)) * 2**53).astype(np.int64)
    return float(np.ldexp((digits & -digits).astype(np.float64), exponents - 53).min(initial=np.inf))
