"""The host's nodes as lines of numpy, each of which makes a new `x` of the last."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import attribute, constant_of, input_of, is_op, shape_of, static_shape
from qonnx_ext.hardware.layers import streams_of
from qonnx_ext.ops.arrays import fits, is_whole, shrink
from qonnx_ext.ops.movement import RESHAPES, permutation
from qonnx_ext.ops.multithreshold import Staircase, read_staircase
from qonnx_ext.ops.quantizers import read_quantizer

_EVEN_WITHIN = 0.01  # of a step
_NEIGHBOURS_TRIED = 3
_FUNCTIONS = {"Relu": "np.maximum(x, 0)", "Tanh": "np.tanh(x)", "Sigmoid": "0.5 + 0.5 * np.tanh(x / 2)"}
_SYMBOLS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/"}


class Constants:
    """The arrays that are too long for a line. They go into host_constants.npz, which the lines know as `c`."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def spell(self, data: np.ndarray, stem: str) -> str:
        """A number has the fewest digits that give its float32 back."""
        data = np.asarray(data, np.float32)
        if data.ndim == 0 and np.isfinite(data):
            return number_text(data)
        name = f"{stem}_{len(self.arrays)}"
        self.arrays[name] = data
        return f'c["{name}"]'

    def spell_addend(self, data: np.ndarray) -> str:
        """With its sign."""
        return f"- {self.spell(-data, 'offset')}" if data.ndim == 0 and data < 0 else f"+ {self.spell(data, 'offset')}"


@dataclass(frozen=True, eq=False)
class Linear:
    """`factor * x + addend`, in float64."""

    factor: np.ndarray
    addend: np.ndarray


@dataclass(frozen=True, eq=False)
class Line:
    code: str  # an expression in x
    move: Callable[[np.ndarray], np.ndarray] | None = None  # if it only rearranges
    linear: Linear | None = None  # if it is linear, but for the rounding and clipping of a quantizer
    rounds: bool = False


def number_text(number: np.ndarray) -> str:
    return str(np.float32(number)).removesuffix(".0")


def lines_of(node: ir.Node, constants: Constants) -> list[Line] | None:
    """None for a node that takes more than a few lines, as a convolution does."""
    rule = _RULES.get(node.op_type)
    is_chained = len(streams_of(node)) == len(node.outputs) == 1
    if rule is None or not is_op(node, node.op_type) or not is_chained or static_shape(node.outputs[0]) is None:
        return None
    if node.op_type not in _SYMBOLS and streams_of(node)[0] is not node.inputs[0]:
        return None
    try:
        return rule(node, constants)
    except Refusal:
        return None


def _transpose(node: ir.Node, _: Constants) -> list[Line]:
    order = tuple(permutation(node, len(shape_of(input_of(node)))))
    return [Line(f"x.transpose({', '.join(map(str, order))})", move=lambda x: x.transpose(order))]


def _reshape(node: ir.Node, _: Constants) -> list[Line]:
    shape = shape_of(node.outputs[0])
    return [Line(f"x.reshape({', '.join(map(str, shape)) or '()'})", move=lambda x: x.reshape(shape))]


def _cast(node: ir.Node, _: Constants) -> list[Line]:
    dtype = node.outputs[0].dtype
    if dtype is None or dtype.numpy().kind not in "iuf":
        raise Refusal("numpy lacks its type")
    return [Line(f"x.astype(np.{dtype.numpy().name})", move=(lambda x: x) if dtype.numpy().kind == "f" else None)]


def _arithmetic(node: ir.Node, constants: Constants) -> list[Line]:
    (source,) = streams_of(node)
    is_first = source is node.inputs[0]
    given = constant_of(input_of(node, 1 if is_first else 0))
    if given is None or given.dtype != np.float32 or not fits(given.shape, shape_of(source)):
        raise Refusal("it is no scale or offset")
    data = shrink(given).astype(np.float64)
    one, zero, symbol = np.ones(()), np.zeros(()), _SYMBOLS[node.op_type]
    if not is_first and symbol in "-/":
        code = f"{constants.spell(data, 'constant')} {symbol} x"
        return [Line(code, linear=Linear(-one, data) if symbol == "-" else None)]
    if symbol in "+-":
        addend = data if symbol == "+" else -data
        return [Line(f"x {constants.spell_addend(addend)}", linear=Linear(one, addend))]
    factor = data if symbol == "*" else 1 / data
    return [Line(f"x {symbol} {constants.spell(data, 'scale')}", linear=Linear(factor, zero))]


def _function(node: ir.Node, _: Constants) -> list[Line]:
    return [Line(_FUNCTIONS[node.op_type])]


def _softmax(node: ir.Node, _: Constants) -> list[Line]:
    assert node.graph is not None
    rank, has_one_axis = len(shape_of(input_of(node))), node.graph.opset_imports[""] >= 13
    axis = attribute(node, "axis", -1 if has_one_axis else 1) % rank
    axes = axis if has_one_axis or axis == rank - 1 else tuple(range(axis, rank))
    logarithm = f"x - np.logaddexp.reduce(x, {axes}, keepdims=True)"
    return [Line(logarithm if node.op_type == "LogSoftmax" else f"np.exp({logarithm})")]


def _quant(node: ir.Node, constants: Constants) -> list[Line]:
    """One that is too wide for thresholds."""
    quantizer = read_quantizer(node)
    rounds_to_even = str(attribute(node, "rounding_mode", "ROUND")).upper() in ("ROUND", "HALF_EVEN")
    if quantizer.range is None or quantizer.range.bipolar or quantizer.range.low.ndim or not rounds_to_even:
        raise Refusal("it is no plain rounding")
    rounding = _Rounding("round", quantizer.scale, quantizer.zero_point, quantizer.range.min, quantizer.range.max)
    lines = [rounding.line(constants)]
    if quantizer.zero_point.any():
        code = f"x - {constants.spell(quantizer.zero_point, 'offset')}"
        lines.append(Line(code, linear=Linear(np.ones(()), -quantizer.zero_point.astype(np.float64))))
    if (quantizer.scale != 1).any():
        code = f"x * {constants.spell(quantizer.scale, 'scale')}"
        lines.append(Line(code, linear=Linear(quantizer.scale.astype(np.float64), np.zeros(()))))
    return lines


@dataclass(frozen=True, eq=False)
class _Rounding:
    """`clip(function(x / scale + zero_point), low, high)`, in float32."""

    function: str
    scale: np.ndarray
    zero_point: np.ndarray
    low: int
    high: int

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return getattr(np, self.function)(x / self.scale + self.zero_point).clip(self.low, self.high)

    def line(self, constants: Constants) -> Line:
        divided = "x" if (self.scale == 1).all() else f"x / {constants.spell(self.scale, 'scale')}"
        shifted = f"{divided} {constants.spell_addend(self.zero_point)}" if self.zero_point.any() else divided
        linear = Linear(1 / self.scale.astype(np.float64), self.zero_point.astype(np.float64))
        return Line(f"np.{self.function}({shifted}).clip({self.low}, {self.high})", linear=linear, rounds=True)


def _multithreshold(node: ir.Node, constants: Constants) -> list[Line]:
    """A rounding where that is the same for every float32, ties included. Otherwise the comparisons themselves."""
    stairs, scale, bias = read_staircase(node)
    if (scale, bias) != (1, 0):
        raise Refusal("its levels are scaled")
    stairs = _without_padding(stairs)
    shape, steps = stairs.channels.parameter_shape, stairs.thresholds.shape[1]
    table = stairs.thresholds.astype(np.float32).T.reshape(steps, *shape)
    if steps == 1:
        high = 1 if stairs.bipolar else stairs.lowest + 1
        code = f"np.where(x >= {constants.spell(shrink(table[0]), 'threshold')}, {high}, {stairs.lowest})"
        return [Line(f"np.float32({code})", rounds=True)]
    grid = _grid(table, stairs.lowest)
    levels = np.arange(stairs.lowest, stairs.lowest + steps).reshape(steps, *[1] * len(shape))
    just_below = np.nextafter(table, np.float32(-np.inf))
    for rounding in _roundings_near(grid, stairs) if grid else ():
        if (rounding(just_below) == levels).all() and (rounding(table) == levels + 1).all():
            return [rounding.line(constants)]
    if len(stairs.thresholds) == 1:
        count = f"np.float32(np.searchsorted({constants.spell(table.ravel(), 'thresholds')}, x, 'right'))"
    else:
        count = f"(x[..., None] >= {constants.spell(np.moveaxis(table, 0, -1), 'thresholds')}).sum(-1, np.float32)"
    start = f" {constants.spell_addend(np.array(stairs.lowest))}" if stairs.lowest else ""
    return [Line(count + start, linear=grid, rounds=True)]


def _without_padding(stairs: Staircase) -> Staircase:
    """Infinite thresholds only fill the table up to the size that its datatype asks for."""
    always, never = ((stairs.thresholds == end).all(axis=0) for end in (-np.inf, np.inf))
    if (always | never).all():
        return stairs
    return replace(stairs, thresholds=stairs.thresholds[:, ~(always | never)], lowest=stairs.lowest + int(always.sum()))


def _grid(table: np.ndarray, lowest: int) -> Linear | None:
    """What is rounded to the nearest level, if the thresholds are evenly spaced."""
    if not np.isfinite(table).all() or (table[0] == table[-1]).any():
        return None
    first, last = table[0].astype(np.float64), table[-1].astype(np.float64)
    step = (last - first) / (len(table) - 1)
    if (abs(np.linspace(first, last, len(table)) - table) > _EVEN_WITHIN * step).any():
        return None
    return Linear(shrink(1 / step), shrink(np.round(lowest + 0.5 - first / step, 4) + 0.0))


def _roundings_near(grid: Linear, stairs: Staircase) -> Iterator[_Rounding]:
    """The thresholds give the scale only to within a few float32 values."""
    low, high = stairs.lowest, stairs.lowest + stairs.thresholds.shape[1]
    scale = np.asarray(1 / grid.factor, np.float32)
    for distance in sorted(range(-_NEIGHBOURS_TRIED, _NEIGHBOURS_TRIED + 1), key=abs):
        nearby = np.asarray(scale.view(np.int32) + np.int32(distance)).view(np.float32)
        for function, shift in (("round", 0.0), ("floor", 0.5), ("ceil", -0.5)):
            zero_point = np.round(grid.addend + shift, 2)
            if is_whole(np.asarray(zero_point)):
                yield _Rounding(function, nearby, np.asarray(zero_point, np.float32), low, high)


_RULES: dict[str, Callable[[ir.Node, Constants], list[Line]]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(_SYMBOLS, _arithmetic),
    **dict.fromkeys(_FUNCTIONS, _function),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "Transpose": _transpose,
    "Cast": _cast,
    "Quant": _quant,
    "MultiThreshold": _multithreshold,
}
