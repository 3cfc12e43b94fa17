"""Finds, for each element of an input, the values at which the first quantizers behind it have their steps.

Samples near zero miss them where a model subtracts a mean of 9,000, or scales an int32 down.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import shape_of
from qonnx_ext.verification.kernels.common import EXACT_IN_FLOAT32
from qonnx_ext.verification.program import Program, Trace
from qonnx_ext.verification.roles import ELEMENTWISE, LINEAR, MOVEMENTS, role_of

_MOST_AIMS = 4
_MOST_QUANTIZERS = 256
_MOST_MIXING_NODES = 32  # on the way to a quantizer
_SCANNED = [*(-(2.0**k) for k in range(40, -31, -5)), 0, *(2.0**k for k in range(-30, 41, 5))]
_FAR_OFF = 8  # the RMS of a layer's result past which the inputs are taken to have a mean
_MOST_UNKNOWNS = 256
_MOST_STEPS_SPANNED = 256  # a wider quantizer has room to spare, which real data does not fill

_Steps = tuple[
    np.ndarray, np.ndarray
]  # for each element, a value just before its first step and one just past its last


@dataclass(eq=False)
class Aim:
    """Where to draw the elements of an input, for one quantizer or for several that read different elements."""

    centre: np.ndarray
    spread: np.ndarray  # the deviation of normal samples that use most levels; a power of two
    is_reached: np.ndarray  # whether the quantizers depend on the element
    is_positive: np.ndarray  # whether a negative value gives NaN, as in a logarithm
    near_steps: np.ndarray | None = None  # several inputs on and beside steps, along a new first axis

    def take_over(self, other: Aim) -> None:
        """Draw the elements that the other aim reaches as that does."""
        for name, theirs in vars(other).items():
            if theirs is not None:
                setattr(self, name, np.where(other.is_reached, theirs, getattr(self, name)))


def as_input(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert numbers to the nearest that an input of this type can hold."""
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    # float64 rounds 2^63 - 1 up.
    highest = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max
    clipped = np.clip(data, limits.min, highest)
    return np.asarray(clipped if dtype.kind == "f" else np.rint(clipped), dtype)


class Aimer:
    """Probes the front of a model with values for one input. The other inputs are zero."""

    def __init__(self, program: Program, value: ir.Value, random: np.random.Generator) -> None:
        self._program, self._value, self._random, self._shape = program, value, random, shape_of(value)
        self._blanks = {v: np.zeros(shape_of(v), v.dtype.numpy() if v.dtype else None) for v in program.inputs}
        self._origins = self._elementwise_origins()

    def aims(self) -> list[Aim]:
        """Find at least one aim. It has no `near_steps` if no quantizer is near enough."""
        aims: list[Aim] = []
        for quantized, path in self._first_quantizers() if math.prod(self._shape) else ():
            aim, steps = self._normalizing(path, quantized)
            free = next((other for other in aims if not (other.is_reached & aim.is_reached).any()), None)
            if free is None and len(aims) == _MOST_AIMS:
                break
            if quantized not in self._origins:
                self._cancel_offset(aim, path)
            if not self._spread_over(aim, quantized, steps):
                aim.spread = aim.spread * self._spanning_factor(aim, quantized)
            count = min(8, 1 + 512 // math.prod(self._shape))
            aim.near_steps = np.concatenate([self._near_steps(aim, quantized) for _ in range(count)])
            if free:
                free.take_over(aim)
            else:
                aims.append(aim)
        return aims or [self._normalizing(self._program.nodes, None)[0]]

    def _trace(self, data: np.ndarray) -> Trace:
        """Begin a run whose tensors are computed on demand.

        Datatypes are not checked, since a probe need not fit.
        """
        inputs = self._blanks | {self._value: as_input(data, self._blanks[self._value].dtype)}
        return Trace(self._program, self._program.frames_of(list(inputs.values())), check=False)

    def _levels(self, tensor: ir.Value, data: np.ndarray) -> np.ndarray:
        """Compute a tensor's levels. One that is not quantized is given steps at -1, 0, 1 and 2."""
        result = self._trace(data)[tensor]
        if tensor in self._program.quantized:
            return self._program.quantized_tensors[tensor].levels(result)
        return np.floor(result.astype(np.float64)).clip(-2, 2).reshape(-1)

    def _elementwise_origins(self) -> dict[ir.Value, np.ndarray]:
        """Find the tensors in which each element depends on one element of the input, up to the first quantizers.

        For each, give the flat positions of those elements, counted from 1. Where there is none, give 0.
        """
        program, size = self._program, math.prod(self._shape)
        if size > EXACT_IN_FLOAT32:  # positions pass through the kernels as floats
            return {}
        origins = {self._value: np.arange(1, size + 1, dtype=np.float32).reshape(self._shape)}
        trace = self._trace(np.zeros(self._shape))
        for node in program.nodes:
            reads, role = program.reads[node], role_of(node)
            varying = [value for value in reads if value in program.varying]
            known = [origins[value] for value in varying if value in origins and value not in program.quantized]
            if not known or (role != "Concat" and len(known) < len(varying)):
                continue
            if role == "Concat":
                is_known = [value in origins and value not in program.quantized for value in reads]
                parts = [origins[v] if k else np.zeros(trace[v].shape, np.float32) for v, k in zip(reads, is_known)]
                origins[node.outputs[0]] = program.call(node, parts)[0]
            elif role in MOVEMENTS and varying == reads[:1]:
                origins.update(zip(program.writes[node], program.call(node, [known[0], *trace.operands(node)[1:]])))
            elif role in ELEMENTWISE and all(np.array_equal(known[0], other) for other in known):
                shape = trace[node.outputs[0]].shape
                is_broadcast = known[0].size != math.prod(shape)
                origins[node.outputs[0]] = np.broadcast_to(known[0], shape) if is_broadcast else known[0].reshape(shape)
        return origins

    def _first_quantizers(self) -> Iterator[tuple[ir.Value, list[ir.Node]]]:
        """Go through the quantized tensors that the input reaches first, each with the nodes that compute it."""
        program, reached, found = self._program, {self._value}, 0
        for node in (node for node in program.nodes if not reached.isdisjoint(program.reads[node])):
            if node.outputs[0] not in program.quantized:
                reached.update(program.varying.intersection(program.writes[node]))
            elif (found := found + 1) <= _MOST_QUANTIZERS:
                path = program.upstream([node.outputs[0]])
                if sum(step.outputs[0] not in self._origins for step in path) <= _MOST_MIXING_NODES:
                    yield node.outputs[0], path

    def _normalizing(self, path: list[ir.Node], quantized: ir.Value | None) -> tuple[Aim, _Steps]:
        """Centre each element on the steps of a quantizer that it alone decides.

        Where a layer mixes the elements first, centre them on the values that it reads as about zero.
        Also return where those steps begin and end.
        """
        mixing = [node for node in path if node.outputs[0] not in self._origins]
        mixed = [value for node in mixing for value in self._program.reads[node] if value in self._origins]
        ends = [quantized] if quantized is not None and quantized in self._origins else list(dict.fromkeys(mixed))
        first, last = np.zeros(self._shape), np.zeros(self._shape)
        is_reached, is_positive = np.full(self._shape, not ends), np.zeros(self._shape, bool)
        for end in ends:
            levels, is_read = self._levels_by_element(end)
            if end is not self._value:
                found = _outermost_steps(levels, self._shape)
                first, last = (np.where(is_read & ~is_reached, *pair) for pair in zip(found, (first, last)))
                is_positive |= is_read & np.isnan(levels(np.full(self._shape, -(2.0**20))))
            is_reached |= is_read
        width = last - first
        typical = np.median(width[width > 0]) if width.any() else 1
        spread = 2 ** np.trunc(np.log2(np.where(width > 0, width / typical, 1)))
        # Zero is kept where it serves. Any other centre is a round number, so that round samples
        # still meet ties.
        is_near_zero = (first - width / 2 <= 0) & (last + width / 2 >= 0)
        grid = 2 ** np.floor(np.log2(np.where(width > 0, width / 8, 2.0**-20)))
        centre = np.where(is_near_zero, 0, np.rint((first + last) / 2 / grid) * grid)
        return Aim(centre, spread, is_reached, is_positive), (first, last)

    def _levels_by_element(self, tensor: ir.Value) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
        """Make a function from an input to the level that each of its elements decides.

        Also tell which decide any.
        """
        origins = self._origins[tensor].reshape(-1).astype(np.intp)
        decided = np.full(1 + math.prod(self._shape), -1)
        decided[origins] = np.arange(origins.size)
        decided = decided[1:].reshape(self._shape)
        return lambda data: self._levels(tensor, data).take(decided) if origins.size else 0 * data, decided >= 0

    def _cancel_offset(self, aim: Aim, path: list[ir.Node]) -> None:
        """Where the mean is subtracted behind a float layer, solve for inputs that cancel it, by least squares."""
        mixing = [node for node in path if node.outputs[0] not in self._origins]
        linear = next((index for index, node in enumerate(mixing) if role_of(node) not in LINEAR), 0)
        if not linear:
            return

        def result(data: np.ndarray) -> np.ndarray:
            flat = self._trace(data)[mixing[linear - 1].outputs[0]].reshape(-1)
            return np.nan_to_num(flat[:: 1 + flat.size // 4096 | 1].astype(np.float64))

        offset = result(aim.centre)
        if np.square(offset).sum() <= _FAR_OFF**2 * offset.size:
            return
        # Each feature has a mean of its own. In a large input, each channel has: that is its
        # shortest axis.
        groups = self._shape
        if math.prod(groups) > _MOST_UNKNOWNS:
            channels = min(size for size in groups if size > 1)
            axis = groups.index(channels) if channels <= _MOST_UNKNOWNS else None
            groups = tuple(size if index == axis else 1 for index, size in enumerate(groups))
        stride = 1024 * aim.spread
        slopes = [result(aim.centre + stride * unit.reshape(groups)) - offset for unit in np.eye(math.prod(groups))]
        strides = np.linalg.lstsq(np.transpose(slopes), -offset, rcond=1e-6)[0]
        aim.centre = aim.centre + stride * strides.reshape(groups)

    def _spread_over(self, aim: Aim, quantized: ir.Value, steps: _Steps) -> bool:
        """Fit the spread to each element's own steps.

        Return False if there are too few or too many to go by.
        """
        if quantized not in self._origins:
            return False
        (first, last), (levels, _) = steps, self._levels_by_element(quantized)
        counts, has_steps = np.abs(levels(last) - levels(first)), last > first
        if not ((counts >= 2) & (counts <= _MOST_STEPS_SPANNED))[has_steps].all():
            return False
        reach = np.maximum(last - aim.centre, aim.centre - first) + (last - first) / (counts - 1)
        aim.spread = 2 ** np.rint(np.log2(np.where(has_steps, reach / 2, 1)))
        return bool(has_steps.any())

    def _spanning_factor(self, aim: Aim, quantized: ir.Value) -> float:
        """Find the power of two that spreads normal samples most evenly over the levels, preferring 1."""
        values_in_a_draw = min(aim.is_reached.sum(), self._levels(quantized, aim.centre).size)
        draws = self._random.standard_normal((min(8, 1 + 256 // max(values_in_a_draw, 1)), *self._shape))

        def score(exponent: int) -> float:
            levels = [self._levels(quantized, aim.centre + draw * aim.spread * 2.0**exponent) for draw in draws]
            shares = np.unique(levels, return_counts=True)[1] / np.size(levels)
            entropy = float(-(shares * np.log2(shares)).sum())
            return entropy - 0.03 * abs(exponent)

        coarse = max(range(-30, 37, 3), key=score)
        return 2.0 ** max(range(coarse - 2, coarse + 3), key=score)

    def _near_steps(self, aim: Aim, quantized: ir.Value) -> np.ndarray:
        """Find inputs just below and just above a step, and the round number nearest to it, where exact ties are."""
        one, other = aim.centre + self._random.standard_normal((2, *self._shape)) * 1.5 * aim.spread
        if quantized in self._origins:
            one, other = _bisected(self._levels_by_element(quantized)[0], one, other, rounds=32)
        grid = aim.spread / 2**12
        return np.stack([one, other, np.rint(other / grid) * grid])


def _outermost_steps(levels: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]) -> list[np.ndarray]:
    """Find each element's lowest and highest value at which its level changes, or 0 if it never does."""
    # These index the scanned value just past each element's first step, and past its last.
    first, last = np.zeros(shape, np.uint8), np.zeros(shape, np.uint8)
    previous = levels(np.full(shape, _SCANNED[0]))
    for index, probe in enumerate(_SCANNED[1:], start=1):
        current = levels(np.full(shape, probe))
        has_stepped = np.abs(current - previous) > 0  # NaN is no level
        first[has_stepped & (first == 0)], last[has_stepped], previous = index, index, current
    scanned = np.array(_SCANNED)
    ends = [(scanned[first - 1 * (first > 0)], scanned[first]), (scanned[last], scanned[last - 1 * (last > 0)])]
    for _ in range(5):  # until they are known to a small part of the distance between them
        ends = [_bisected(levels, outside, inside, rounds=7) for outside, inside in ends]
        if all((np.abs(outside - inside) <= np.abs(ends[1][1] - ends[0][1]) / 8).all() for outside, inside in ends):
            break
    return [np.where(first > 0, outside, 0) for outside, _ in ends]


def _bisected(
    levels: Callable[[np.ndarray], np.ndarray], start: np.ndarray, end: np.ndarray, rounds: int
) -> tuple[np.ndarray, np.ndarray]:
    """Close in on a value between `start` and `end` at which each element leaves its level at `start`."""
    at_start = levels(start)
    for _ in range(rounds):
        middle = (start + end) / 2
        has_stepped = levels(middle) != at_start
        start, end = np.where(has_stepped, start, middle), np.where(has_stepped, middle, end)
    return start, end
