"""The host's nodes as lines of numpy, each of which makes a new `x` of the last."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import attribute, constant_of, input_of, is_op, shape_of, static_shape
from qonnx_ext.hardware.nodes import streams_of
from qonnx_ext.ops.arrays import fits, is_whole, shrink
from qonnx_ext.ops.builders import normalized_axes
from qonnx_ext.ops.movement import RESHAPES, permutation
from qonnx_ext.ops.multithreshold import ThresholdTable, read_table
from qonnx_ext.ops.quantizers import read_quantizer

_EVEN_WITHIN = 0.01  # of a step
_NEIGHBOURS_TRIED = 3
_FUNCTIONS = {"Relu": "np.maximum(x, 0)", "Tanh": "np.tanh(x)", "Sigmoid": "0.5 + 0.5 * np.tanh(x / 2)"}
_SYMBOLS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/"}


class Constants:
    """The arrays that are too long for a line. They go into host_constants.npz, which the lines know as `c`."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def literal(self, data: np.ndarray, stem: str) -> str:
        """Write a number with the fewest digits that give its float32 back, or store an array and name it."""
        data = np.asarray(data, np.float32)
        if data.ndim == 0 and np.isfinite(data):
            return number_text(data)
        name = f"{stem}_{len(self.arrays)}"
        self.arrays[name] = data
        return f'c["{name}"]'

    def added(self, data: np.ndarray) -> str:
        """Write `+ data`, or `- data` for a negative number."""
        return (
            f"- {self.literal(-data, 'offset')}" if data.ndim == 0 and data < 0 else f"+ {self.literal(data, 'offset')}"
        )


@dataclass(frozen=True, eq=False)
class Linear:
    """`factor * x + addend`, in float64."""

    factor: np.ndarray
    addend: np.ndarray


@dataclass(frozen=True, eq=False)
class NumpyLine:
    """One line of a recipe, and what is known of its effect."""

    code: str  # an expression in x
    move: Callable[[np.ndarray], np.ndarray] | None = None  # if it only rearranges
    linear: Linear | None = None  # if it is linear, but for the rounding and clipping of a quantizer
    rounds: bool = False


def number_text(number: np.ndarray) -> str:
    return str(np.float32(number)).removesuffix(".0")


def lines_of(node: ir.Node, constants: Constants) -> list[NumpyLine] | None:
    """Write a node as numpy. Give None if that takes more than a few lines, as a convolution does."""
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


def _transpose(node: ir.Node, _: Constants) -> list[NumpyLine]:
    order = tuple(permutation(node, len(shape_of(input_of(node)))))
    return [NumpyLine(f"x.transpose({', '.join(map(str, order))})", move=lambda x: x.transpose(order))]


def _reshape(node: ir.Node, _: Constants) -> list[NumpyLine]:
    shape = shape_of(node.outputs[0])
    return [NumpyLine(f"x.reshape({', '.join(map(str, shape)) or '()'})", move=lambda x: x.reshape(shape))]


def _cast(node: ir.Node, _: Constants) -> list[NumpyLine]:
    dtype = node.outputs[0].dtype
    if dtype is None or dtype.numpy().kind not in "iuf":
        raise Refusal("numpy lacks its type")
    return [NumpyLine(f"x.astype(np.{dtype.numpy().name})", move=(lambda x: x) if dtype.numpy().kind == "f" else None)]


def _arithmetic(node: ir.Node, constants: Constants) -> list[NumpyLine]:
    (source,) = streams_of(node)
    is_first = source is node.inputs[0]
    given = constant_of(input_of(node, 1 if is_first else 0))
    if given is None or given.dtype != np.float32 or not fits(given.shape, shape_of(source)):
        raise Refusal("it is no scale or offset")
    data = shrink(given).astype(np.float64)
    one, zero, symbol = np.ones(()), np.zeros(()), _SYMBOLS[node.op_type]
    if not is_first and symbol in "-/":
        code = f"{constants.literal(data, 'constant')} {symbol} x"
        return [NumpyLine(code, linear=Linear(-one, data) if symbol == "-" else None)]
    if symbol in "+-":
        addend = data if symbol == "+" else -data
        return [NumpyLine(f"x {constants.added(addend)}", linear=Linear(one, addend))]
    factor = data if symbol == "*" else 1 / data
    return [NumpyLine(f"x {symbol} {constants.literal(data, 'scale')}", linear=Linear(factor, zero))]


def _function(node: ir.Node, _: Constants) -> list[NumpyLine]:
    return [NumpyLine(_FUNCTIONS[node.op_type])]


def _softmax(node: ir.Node, _: Constants) -> list[NumpyLine]:
    axes = normalized_axes(node)
    logarithm = f"x - np.logaddexp.reduce(x, {axes[0] if len(axes) == 1 else axes}, keepdims=True)"
    return [NumpyLine(logarithm if node.op_type == "LogSoftmax" else f"np.exp({logarithm})")]


def _quant(node: ir.Node, constants: Constants) -> list[NumpyLine]:
    """Write a quantizer that was too wide for thresholds."""
    quantizer = read_quantizer(node)
    rounds_to_even = str(attribute(node, "rounding_mode", "ROUND")).upper() in ("ROUND", "HALF_EVEN")
    if quantizer.range is None or quantizer.range.bipolar or quantizer.range.low.ndim or not rounds_to_even:
        raise Refusal("it is no plain rounding")
    rounding = _Rounding("round", quantizer.scale, quantizer.zero_point, quantizer.range.min, quantizer.range.max)
    lines = [rounding.line(constants)]
    if quantizer.zero_point.any():
        code = f"x - {constants.literal(quantizer.zero_point, 'offset')}"
        lines.append(NumpyLine(code, linear=Linear(np.ones(()), -quantizer.zero_point.astype(np.float64))))
    if (quantizer.scale != 1).any():
        code = f"x * {constants.literal(quantizer.scale, 'scale')}"
        lines.append(NumpyLine(code, linear=Linear(quantizer.scale.astype(np.float64), np.zeros(()))))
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

    def line(self, constants: Constants) -> NumpyLine:
        divided = "x" if (self.scale == 1).all() else f"x / {constants.literal(self.scale, 'scale')}"
        shifted = f"{divided} {constants.added(self.zero_point)}" if self.zero_point.any() else divided
        linear = Linear(1 / self.scale.astype(np.float64), self.zero_point.astype(np.float64))
        return NumpyLine(f"np.{self.function}({shifted}).clip({self.low}, {self.high})", linear=linear, rounds=True)


def _multithreshold(node: ir.Node, constants: Constants) -> list[NumpyLine]:
    """Write a rounding if that is the same for every float32, ties included, and otherwise the comparisons."""
    table, scale, bias = read_table(node)
    if (scale, bias) != (1, 0):
        raise Refusal("its levels are scaled")
    table = _without_padding(table)
    shape, steps = table.channels.parameter_shape, table.thresholds.shape[1]
    thresholds = table.thresholds.astype(np.float32).T.reshape(steps, *shape)
    if steps == 1:
        high = 1 if table.bipolar else table.lowest + 1
        code = f"np.where(x >= {constants.literal(shrink(thresholds[0]), 'threshold')}, {high}, {table.lowest})"
        return [NumpyLine(f"np.float32({code})", rounds=True)]
    grid = _grid(thresholds, table.lowest)
    levels = np.arange(table.lowest, table.lowest + steps).reshape(steps, *[1] * len(shape))
    just_below = np.nextafter(thresholds, np.float32(-np.inf))
    for rounding in _roundings_near(grid, table) if grid else ():
        if (rounding(just_below) == levels).all() and (rounding(thresholds) == levels + 1).all():
            return [rounding.line(constants)]
    if len(table.thresholds) == 1:
        count = f"np.float32(np.searchsorted({constants.literal(thresholds.ravel(), 'thresholds')}, x, 'right'))"
    else:
        count = (
            f"(x[..., None] >= {constants.literal(np.moveaxis(thresholds, 0, -1), 'thresholds')}).sum(-1, np.float32)"
        )
    start = f" {constants.added(np.array(table.lowest))}" if table.lowest else ""
    return [NumpyLine(count + start, linear=grid, rounds=True)]


def _without_padding(table: ThresholdTable) -> ThresholdTable:
    """Drop the infinite thresholds, which only fill the table up to the size that its datatype asks for."""
    always, never = ((table.thresholds == end).all(axis=0) for end in (-np.inf, np.inf))
    if (always | never).all():
        return table
    return replace(table, thresholds=table.thresholds[:, ~(always | never)], lowest=table.lowest + int(always.sum()))


def _grid(thresholds: np.ndarray, lowest: int) -> Linear | None:
    """Find the linear function whose nearest level the thresholds give, if they are evenly spaced."""
    if not np.isfinite(thresholds).all() or (thresholds[0] == thresholds[-1]).any():
        return None
    first, last = thresholds[0].astype(np.float64), thresholds[-1].astype(np.float64)
    step = (last - first) / (len(thresholds) - 1)
    if (abs(np.linspace(first, last, len(thresholds)) - thresholds) > _EVEN_WITHIN * step).any():
        return None
    return Linear(shrink(1 / step), shrink(np.round(lowest + 0.5 - first / step, 4) + 0.0))


def _roundings_near(grid: Linear, table: ThresholdTable) -> Iterator[_Rounding]:
    """Give the roundings to try. The thresholds tell the scale only to within a few float32 values."""
    low, high = table.lowest, table.lowest + table.thresholds.shape[1]
    scale = np.asarray(1 / grid.factor, np.float32)
    for distance in sorted(range(-_NEIGHBOURS_TRIED, _NEIGHBOURS_TRIED + 1), key=abs):
        nearby = np.asarray(scale.view(np.int32) + np.int32(distance)).view(np.float32)
        for function, shift in (("round", 0.0), ("floor", 0.5), ("ceil", -0.5)):
            zero_point = np.round(grid.addend + shift, 2)
            if is_whole(np.asarray(zero_point)):
                yield _Rounding(function, nearby, np.asarray(zero_point, np.float32), low, high)


_RULES: dict[str, Callable[[ir.Node, Constants], list[NumpyLine]]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(_SYMBOLS, _arithmetic),
    **dict.fromkeys(_FUNCTIONS, _function),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "Transpose": _transpose,
    "Cast": _cast,
    "Quant": _quant,
    "MultiThreshold": _multithreshold,
}
