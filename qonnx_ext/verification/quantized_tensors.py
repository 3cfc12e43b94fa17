"""Finds the tensors that a model rounds to levels.

There noise either vanishes, or grows to a whole step.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import Shape, attribute, input_of, inputs_of, optional_input
from qonnx_ext.verification.kernels.common import is_whole
from qonnx_ext.verification.kernels.quantizer_nodes import aligned, linear_parameters, truncation_divisor
from qonnx_ext.verification.roles import QUANTIZERS, ROUNDINGS, has_fused_thresholds, role_of

# Where onnxruntime's QOperator nodes have their output scale, if not behind a single operand's
# three inputs.
_OUTPUT_SCALES = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
    "QLinearConcat": 0,
}
# These are monotone step functions of their first input.
_STAIRCASES = QUANTIZERS | ROUNDINGS | {"Clip", "MultiThreshold", "Requant", "QuantAvgPool2d"}
_ROUNDS_TO_INTEGERS = ("Round", "Floor", "Ceil")


def _scalar(number: float) -> np.ndarray:
    return np.array(number, np.float32)


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """The output of a node, which is `levels * unit + origin`.

    Levels rise with the node's input, and count from the zero point.
    """

    node: ir.Node
    unit: np.ndarray = field(default_factory=lambda: _scalar(1))
    origin: np.ndarray = field(default_factory=lambda: _scalar(0))
    zero_point: np.ndarray = field(default_factory=lambda: _scalar(0))
    # Before it rounds, a quantizer computes `input / step + shift`, which has an error of its own.
    step: np.ndarray | None = None
    shift: np.ndarray = field(default_factory=lambda: _scalar(0))

    @functools.cached_property
    def value(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def is_staircase(self) -> bool:
        """Tell whether it is a monotone function of the node's first input."""
        return role_of(self.node) in _STAIRCASES

    @functools.cached_property
    def _is_plain(self) -> bool:
        """Tell whether the data are the levels themselves, as with thresholds."""
        return bool((self.unit == 1).all()) and not self.origin.any()

    @functools.cached_property
    def _fraction(self) -> np.ndarray:
        """Return what to add to the levels to make them integers: the zero point, if that is no integer."""
        return self.zero_point if not is_whole(self.zero_point) else _scalar(0)

    def levels(self, data: np.ndarray, positions: np.ndarray | None = None) -> np.ndarray:
        """Turn the tensor's data into a flat array of levels: all, or those at these flat positions."""
        chosen = data if positions is None else data.take(positions)
        chosen = chosen.astype(np.result_type(data, np.float32), copy=False)
        if self._is_plain:
            return chosen.reshape(-1)
        unit, origin, fraction = self.unit, self.origin, self._fraction
        if positions is not None:
            unit, origin, fraction = (picked(x, data.shape, positions) for x in (unit, origin, fraction))
        return (np.rint((chosen - origin) / unit + fraction) - fraction).reshape(-1)

    def values_of(self, levels: np.ndarray, positions: np.ndarray, data: np.ndarray) -> np.ndarray:
        """Turn levels into the values that they would be at these flat positions of the tensor's data."""
        unit, origin = (picked(x, data.shape, positions) for x in (self.unit, self.origin))
        return (levels * unit + origin).astype(data.dtype)

    def with_levels(self, data: np.ndarray, positions: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Copy the tensor's data, with other levels at these flat positions."""
        changed = np.array(data, order="C")
        changed.flat[positions] = self.values_of(levels, positions, data)
        return changed


def picked(parameter: np.ndarray, shape: Shape, positions: np.ndarray) -> np.ndarray:
    """Broadcast a parameter to this shape, and pick the elements at these flat positions."""
    if parameter.size == 1:
        return parameter.reshape(())
    return np.broadcast_to(parameter, shape)[np.unravel_index(positions, shape)]


def gives_levels(node: ir.Node, varying: Container[ir.Value]) -> bool:
    """Tell whether the node's output is a quantized tensor.

    Of a quantizer of several nodes, the last one counts.
    """
    role = role_of(node)
    if role == "Sub":
        return _is_difference_of_thresholds(node)
    if role in _STAIRCASES and any(value in varying for value in inputs_of(node)[1:]):
        return False
    if role == "MultiThreshold":
        return not any(map(_is_difference_of_thresholds, node.outputs[0].consumers()))
    if role in ("QuantizeLinear", *_ROUNDS_TO_INTEGERS):
        return not _is_clipped_next(node.outputs[0])
    if role == "Clip":
        return _is_rounded(optional_input(node, 0))
    return role in _STAIRCASES or has_fused_thresholds(node) or output_scale_of(node) is not None


def output_scale_of(node: ir.Node) -> int | None:
    """Find which input of a QOperator node is the scale of its integer result.

    Other nodes give None.
    """
    if not node.op_type.startswith(("QLinear", "QGemm")):
        return None
    position = _OUTPUT_SCALES.get(node.op_type, 3)
    return position if optional_input(node, position) is not None else None


def read_quantized(node: ir.Node, operands: Sequence[np.ndarray]) -> QuantizedTensor:
    """Read how a node's output encodes levels, from the operands of any one run."""
    role, x = role_of(node), operands[0]
    if role == "QuantizeLinear":
        scale, zero_point = linear_parameters(node, operands)
        sign = np.sign(scale).astype(np.float32)
        return QuantizedTensor(node, sign, zero_point, zero_point * sign, step=scale, shift=zero_point)
    if role == "BipolarQuant":
        return QuantizedTensor(node, aligned(operands[1], x))
    if role in ("Quant", "Trunc"):
        parameters = [aligned(data.astype(np.result_type(data, np.float32)), x) for data in operands[1:]]
        scale, shift = unit, zero_point = parameters[:2]
        if len(parameters) == 5:  # Trunc's second version has an output scale
            unit, zero_point = parameters[3], zero_point / truncation_divisor(parameters)
        sign = np.sign(scale)
        return QuantizedTensor(node, unit * sign, zero_point=zero_point * sign, step=scale, shift=shift)
    if role == "FloatQuant":
        return QuantizedTensor(node, step=operands[1])
    if role == "Requant":
        scale, bias = (data.reshape(-1) for data in operands[1:])
        return QuantizedTensor(node, step=np.nan_to_num(1 / scale, posinf=0, neginf=0), shift=np.abs(bias) + 1)
    scale, bias = attribute(node, "out_scale", 1.0), attribute(node, "out_bias", 0.0)
    if scale and not (float(scale).is_integer() and float(bias).is_integer()):
        return QuantizedTensor(node, _scalar(scale), origin=_scalar(bias))
    return QuantizedTensor(node)


def _is_rounded(value: ir.Value | None) -> bool:
    """Tell whether this is a rounding's result, as it is or with a zero point added."""
    node = None if value is None else value.producer()
    if node is not None and role_of(node) in ("Add", "Sub"):
        return any(role_of(term.producer()) in _ROUNDS_TO_INTEGERS for term in inputs_of(node))
    return role_of(node) in ("QuantizeLinear", *_ROUNDS_TO_INTEGERS)


def _is_clipped_next(value: ir.Value) -> bool:
    """Tell whether only Clips read this tensor, as it is or with a zero point added."""
    readers = list(value.consumers())
    if len(readers) == 1 and role_of(readers[0]) in ("Add", "Sub"):
        readers = list(readers[0].outputs[0].consumers())
    return bool(readers) and all(role_of(reader) == "Clip" for reader in readers) and not value.is_graph_output()


def _is_difference_of_thresholds(node: ir.Node) -> bool:
    """Recognise a streamlined non-monotone activation: the difference of two MultiThresholds of one tensor."""
    halves = [value.producer() for value in inputs_of(node)]
    if role_of(node) != "Sub" or any(role_of(half) != "MultiThreshold" for half in halves):
        return False
    return len({_before_moves(input_of(half)) for half in halves if half}) == 1


def _before_moves(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and role_of(node) in ("Identity", "Reshape", "Transpose"):
        value = input_of(node)
    return value
