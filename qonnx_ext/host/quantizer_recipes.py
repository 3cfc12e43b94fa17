"""QONNX's quantizers and MultiThreshold as lines of numpy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import attribute, input_of, is_constant
from qonnx_ext.host.lines import UNCHANGED, Linear, Names, NumpyLine, Rule
from qonnx_ext.ops.arrays import is_whole, shrink
from qonnx_ext.ops.multithreshold import ThresholdTable, read_table
from qonnx_ext.ops.quantizers import aligned_parameter, level_bounds, read_quantizer

_EVEN_WITHIN = 0.01  # of a step
_NEIGHBOURS_TRIED = 3
_SIGN = NumpyLine("np.float32(np.where(x >= 0, 1, -1))", rounds=True)
_ROUNDINGS = {
    "ROUND": "np.round({x})",
    "HALF_EVEN": "np.round({x})",
    "CEIL": "np.ceil({x})",
    "FLOOR": "np.floor({x})",
    "DOWN": "np.trunc({x})",
    "UP": "np.sign({x}) * np.ceil(abs({x}))",
    "HALF_UP": "np.sign({x}) * np.floor(abs({x}) + 0.5)",
    "HALF_DOWN": "np.sign({x}) * np.ceil(abs({x}) - 0.5)",
}


def _parameter(node: ir.Node, position: int) -> np.ndarray | ir.Value:
    """Return a parameter's data, or its tensor if it is computed at run time."""
    value = input_of(node, position)
    return aligned_parameter(node, position) if is_constant(value) else value


def _constant(node: ir.Node, position: int) -> np.ndarray:
    if not is_constant(input_of(node, position)):
        raise Refusal("its number format is computed at run time")
    return aligned_parameter(node, position)


def _rounded(node: ir.Node, operand: str = "x") -> str:
    mode = attribute(node, "rounding_mode", "FLOOR" if node.op_type == "Trunc" else "ROUND")
    return _ROUNDINGS[mode.upper()].format(x=operand)


def _rounding_line(code: str) -> NumpyLine:
    return NumpyLine(code, linear=UNCHANGED, rounds=True)


def _clipped(low: np.ndarray, high: np.ndarray, names: Names) -> NumpyLine:
    return _rounding_line(f"x.clip({names.literal(low, 'lowest')}, {names.literal(high, 'highest')})")


def _saturated(node: ir.Node, low: np.ndarray, high: np.ndarray, names: Names) -> list[NumpyLine]:
    """Write the clipping and then the rounding. Between whole bounds their order is free, and one line will do."""
    clipping, rounding = _clipped(low, high, names), _rounded(node)
    if is_whole(low) and is_whole(high) and "*" not in rounding:
        return [_rounding_line(rounding + clipping.code.removeprefix("x"))]
    return [clipping, _rounding_line(rounding)]


def _quant(node: ir.Node, names: Names) -> list[NumpyLine]:
    scale, zero_point, bits = _parameter(node, 1), _parameter(node, 2), _constant(node, 3)
    is_signed, is_narrow = bool(attribute(node, "signed")), bool(attribute(node, "narrow"))
    lines = [*names.scaled(scale, "/"), *names.shifted(zero_point)]
    if is_signed and (bits == 1).all():
        lines.append(_SIGN)
    else:
        lines += _saturated(node, *level_bounds(bits, is_signed, is_narrow), names)
    return [*lines, *names.shifted(zero_point, "-"), *names.scaled(scale)]


def _bipolar_quant(node: ir.Node, names: Names) -> list[NumpyLine]:
    return [_SIGN, *names.scaled(_parameter(node, 1))]


def _trunc(node: ir.Node, names: Names) -> list[NumpyLine]:
    quantizer, input_scale = read_quantizer(node), _constant(node, 1)
    lines = [*names.scaled(input_scale, "/"), *names.shifted(quantizer.input_zero_point), _rounding_line("np.round(x)")]
    lines += names.scaled(quantizer.step / input_scale, "/")
    if quantizer.range is None:
        lines.append(_rounding_line(_rounded(node)))
    else:
        lines += _saturated(node, quantizer.range.low, quantizer.range.high, names)
    return [*lines, *names.shifted(quantizer.zero_point, "-"), *names.scaled(quantizer.scale)]


def _float_quant(node: ir.Node, names: Names) -> list[NumpyLine]:
    scale = _parameter(node, 1)
    exponent_bits, mantissa_bits, bias, limit = (_constant(node, position) for position in range(2, 6))
    largest = np.minimum(limit, (2 - 2.0**-mantissa_bits) * 2.0 ** (2.0**exponent_bits - 1 - bias))
    exponent = f"np.floor(np.log2(np.maximum(abs(x), {names.literal(2.0 ** (1 - bias), 'smallest')})))"
    step = f"np.exp2({exponent} - {names.literal(mantissa_bits, 'bits')})"
    lines = [*names.scaled(scale, "/"), _rounding_line(f"(step := {step}) * {_rounded(node, 'x / step')}")]
    if attribute(node, "saturation", 1):
        lines.append(_clipped(-largest, largest, names))
    else:
        overflow = "np.copysign(np.inf, x)" if attribute(node, "has_inf") else "np.nan"
        lines.append(_rounding_line(f"np.where(abs(x) > {names.literal(largest, 'highest')}, {overflow}, x)"))
    return [*lines, *names.scaled(scale)]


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

    def line(self, names: Names) -> NumpyLine:
        divided = "x" if (self.scale == 1).all() else f"x / {names.literal(self.scale, 'scale')}"
        shifted = f"{divided} {names.added(self.zero_point)}" if self.zero_point.any() else divided
        linear = Linear(1 / self.scale.astype(np.float64), self.zero_point.astype(np.float64))
        return NumpyLine(f"np.{self.function}({shifted}).clip({self.low}, {self.high})", linear=linear, rounds=True)


def _multithreshold(node: ir.Node, names: Names) -> list[NumpyLine]:
    table, scale, bias = read_table(node)
    return [*_levels(table, names), *names.scaled(np.float32(scale)), *names.shifted(np.float32(bias))]


def _levels(table: ThresholdTable, names: Names) -> list[NumpyLine]:
    """Write a rounding if that is the same for every float32, ties included, and otherwise the comparisons."""
    table = _without_padding(table)
    shape, steps = table.channels.parameter_shape, table.thresholds.shape[1]
    thresholds = table.thresholds.astype(np.float32).T.reshape(steps, *shape)
    if steps == 1:
        high = 1 if table.bipolar else table.lowest + 1
        code = f"np.where(x >= {names.literal(shrink(thresholds[0]), 'threshold')}, {high}, {table.lowest})"
        return [NumpyLine(f"np.float32({code})", rounds=True)]
    grid = _grid(thresholds, table.lowest)
    levels = np.arange(table.lowest, table.lowest + steps).reshape(steps, *[1] * len(shape))
    just_below = np.nextafter(thresholds, np.float32(-np.inf))
    for rounding in _roundings_near(grid, table) if grid else ():
        if (rounding(just_below) == levels).all() and (rounding(thresholds) == levels + 1).all():
            return [rounding.line(names)]
    if len(table.thresholds) == 1:
        count = f"np.float32(np.searchsorted({names.literal(thresholds.ravel(), 'thresholds')}, x, 'right'))"
    else:
        count = f"(x[..., None] >= {names.literal(np.moveaxis(thresholds, 0, -1), 'thresholds')}).sum(-1, np.float32)"
    start = f" {names.added(np.array(table.lowest))}" if table.lowest else ""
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


QUANTIZER_RULES: dict[str, Rule] = {
    "Quant": _quant,
    "BipolarQuant": _bipolar_quant,
    "Trunc": _trunc,
    "FloatQuant": _float_quant,
    "MultiThreshold": _multithreshold,
}
