"""Elementwise operators as float32 functions, with what it takes to bound them over an interval."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute
from qonnx_ext.ops.runtime import kernel_of

_TINY = float(np.finfo(np.float32).tiny)
_POLE = (-_TINY, _TINY)


@dataclass(frozen=True)
class Elementwise:
    """A function that rises or falls with each operand, but for `turning_operand` at the points in `turns`."""

    name: str
    function: Callable[..., np.ndarray]
    turns: tuple[float, ...] = ()
    turning_operand: int = 0
    settings: tuple[float, ...] = ()  # the attributes that place its straight pieces


ADD = Elementwise("Add", np.add)
SUB = Elementwise("Sub", np.subtract)
MUL = Elementwise("Mul", np.multiply)
DIV = Elementwise("Div", np.divide, _POLE, turning_operand=1)
MAX = Elementwise("Max", np.maximum)
MIN = Elementwise("Min", np.minimum)
RELU = Elementwise("Relu", lambda x: np.maximum(x, np.float32(0)))
PRELU = Elementwise("PRelu", lambda x, slope: np.where(x >= 0, x, x * slope), (0.0,))
MONOTONE_PRELU = Elementwise("PRelu", PRELU.function)

# IEEE 754 fixes the results of these, so numpy agrees with onnxruntime bit for bit.
_BY_NUMPY = {
    operator.name: operator
    for operator in (
        *(ADD, SUB, MUL, DIV, MAX, MIN, RELU),
        Elementwise("Abs", np.abs, (0.0,)),
        Elementwise("Ceil", np.ceil),
        Elementwise("Floor", np.floor),
        Elementwise("Round", np.rint),
        Elementwise("Sign", np.sign),
    )
}
_MONOTONE = ("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Softplus", "Softsign", "Atan", "Celu")
_TURNS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(_MONOTONE, ()),
    "Gelu": (-0.7517915, -0.7524614),  # the minimum of the exact form, and of the tanh form
    "HardSwish": (-1.5,),
    "Mish": (-1.1924312,),
    "Reciprocal": _POLE,
    "Pow": (*_POLE, 0.0),
}
OP_TYPES = frozenset({*_BY_NUMPY, *_TURNS, "Elu", "Selu", "Swish"})
ALL_OP_TYPES = OP_TYPES | {"Neg", "Clip", "LeakyRelu", "PRelu", "BatchNormalization"}  # these are made of the others


def elementwise_of(node: ir.Node) -> Elementwise:
    """Return the function of a node whose type is in OP_TYPES."""
    if node.op_type in _BY_NUMPY:
        return _BY_NUMPY[node.op_type]
    kernel = kernel_of(node)
    turns = _TURNS.get(node.op_type, ())
    alpha = attribute(node, "alpha", 1.0)
    if node.op_type in ("Elu", "Selu") and alpha < 0:
        turns = (0.0,)
    elif node.op_type == "Swish" and alpha:
        turns = (-1.2784645 / alpha,)
    is_sloped = node.op_type == "HardSigmoid"
    settings = (attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)) if is_sloped else ()
    return Elementwise(node.op_type, lambda *operands: kernel(operands)[0], turns, settings=settings)
