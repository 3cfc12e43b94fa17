"""Searches for thresholds. Unlike a formula, that is exact for any rounding mode, tie and activation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.ops.arrays import shrink
from qonnx_ext.ops.ranges import LARGEST_FLOAT, Range
from qonnx_ext.scales.form import Expression, Interval

Predicate = Callable[[np.ndarray], np.ndarray]

_LARGEST_KEY = int(LARGEST_FLOAT.view(np.int32))
_PROBES_PER_CALL = 2048  # below this, numpy's time goes into the call and not into the elements
_MAX_OPEN_INTERVALS = 2**22
_GUESS_NOISE = 2.0**-20  # the rounding of a few float32 steps
_INFINITY = np.float32(np.inf)


def first_reaching(reached: Predicate, shape: tuple[int, ...]) -> np.ndarray:
    """Find, for each element, the smallest float32 from which on `reached` holds: -inf for always, inf for never.

    `reached` gets its inputs with an extra first axis.
    """
    start = np.full(shape, -_LARGEST_KEY, np.int64)
    keys = _bisect(lambda keys: reached(_float_in_order(keys)), start, np.array(_LARGEST_KEY))
    found = _float_in_order(np.minimum(keys, _LARGEST_KEY))
    return np.where(keys > _LARGEST_KEY, _INFINITY, np.where(keys == -_LARGEST_KEY, -_INFINITY, found))


def crossings(function: Expression, thresholds: np.ndarray, inputs: Range | None) -> np.ndarray:
    """Find the smallest inputs at which a rising function reaches each threshold: -inf for always, inf for never.

    Thresholds are `[channels, steps]`, and the function's constants and the inputs' bounds are `[channels,
    1]`. Inputs are any float32, or the integers in each channel's own range: outside of that the function
    need not rise.
    """
    if inputs is None:
        return first_reaching(lambda x: function(x) >= thresholds, thresholds.shape)

    def reached(keys: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return function(keys.astype(np.float32)) >= thresholds

    is_always, is_never = reached(inputs.low), ~reached(inputs.high)
    is_settled = is_always | is_never
    low, high = np.broadcast_to(inputs.low, thresholds.shape), inputs.high
    if (near := _near_crossings(function, thresholds, inputs)) is not None:
        before, after = near
        if (is_settled | (~reached(before) & reached(after))).all():
            low, high = before, after
    found = _bisect(reached, low.astype(np.int64), np.where(is_settled, low, high).astype(np.int64))
    return np.where(is_always, -_INFINITY, np.where(is_never, _INFINITY, found.astype(np.float32)))


def directions(function: Expression, inputs: Range | None) -> np.ndarray:
    """Return 1 for the channels in which a monotone function rises, and -1 for those in which it falls.

    A channel in which it is flat falls if all others do, so that one sign serves all.
    """
    ends = [np.array(-LARGEST_FLOAT), np.array(LARGEST_FLOAT)]
    if inputs is not None:
        channels = inputs.merged_to(np.broadcast_shapes(*(constant.shape for constant in function.constants())))
        ends = [channels.low, channels.high]
    with np.errstate(all="ignore"):
        first, last = (function(end.astype(np.float32)) for end in ends)
    if np.isnan(first).any() or np.isnan(last).any():
        raise Refusal("the function before it is undefined for some inputs")
    if (last < first).any() and not (last > first).any():
        return np.array(-1.0)
    return shrink(np.where(last < first, -1.0, 1.0))


def rises_and_falls(
    function: Expression, thresholds: np.ndarray, inputs: Range
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find where `count(function(x) >= thresholds)` steps up and down, for any function of integers.

    The constants, the ranges and the thresholds' rows are per channel. Returns the count at the lowest input,
    and the inputs at which it rises and falls by one, `[channels, steps]` and padded with inf. Intervals are
    halved until their bounds show that the count does not change in them.
    """
    channels = np.arange(len(thresholds))
    low, high = (end.reshape(-1).astype(np.float32) for end in (inputs.low, inputs.high))
    steps = []
    with np.errstate(all="ignore"):
        start = _count(function(low), thresholds, channels)
        while len(channels):
            if len(channels) > _MAX_OPEN_INTERVALS:
                raise Refusal("the function before it has too many steps to search", Cause.TOO_MANY_THRESHOLDS)
            least, most = _of_channels(function, channels).bounds(low, high)
            varies = ~(least <= most) | (_count(least, thresholds, channels) != _count(most, thresholds, channels))
            middle = np.floor((low.astype(np.float64) + high) / 2).astype(np.float32)
            adjacent = varies & ((middle == low) | (middle == high))  # no integer that float32 can hold lies between
            rows = channels[adjacent]
            ends = [_of_channels(function, rows)(end[adjacent]) for end in (low, high)]
            if np.isnan(ends).any():
                raise Refusal("the function before it is undefined for some inputs")
            before, after = (_count(end, thresholds, rows) for end in ends)
            steps.append((rows, high[adjacent], after - before))
            channels, low, middle, high = (array[varies & ~adjacent] for array in (channels, low, middle, high))
            channels, low, high = np.tile(channels, 2), np.append(low, middle), np.append(middle, high)
    rows, positions, changes = map(np.concatenate, zip(*steps))
    rises, falls = (
        _thresholds_by_channel(rows, positions, np.maximum(sign * changes, 0), len(thresholds)) for sign in (1, -1)
    )
    if falls.shape[1] > 4 * thresholds.shape[1]:
        raise Refusal("the function before it changes direction too often", Cause.NOT_MONOTONE)
    return start, rises, falls


def _bisect(reached: Predicate, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Find the first key from `low` to `high` at which `reached` holds, or a key past `high` if there is none."""
    # Each round tries several evenly spaced keys at once, and keeps the section after the last that fails.
    start, width = low, int((high - low).max()) + 2  # the answer stays within `width` keys from `start`
    probes = min(max(1, _PROBES_PER_CALL // start.size), width - 1)
    offsets = np.arange(1, probes + 1, dtype=np.int64).reshape(-1, *[1] * start.ndim)
    with np.errstate(all="ignore"):
        while width > 1:
            width = -(-width // (probes + 1))
            keys = np.minimum(start + (offsets * width - 1), high)
            start = start + width * (probes - reached(keys).sum(axis=0))
    return start


def _near_crossings(function: Expression, thresholds: np.ndarray, inputs: Range) -> Interval | None:
    """Guess inputs just before and after each crossing from the function's trend, which saves most of the search."""
    if thresholds.size <= _PROBES_PER_CALL or (trend := function.trend) is None:
        return None
    scale, bias = trend
    with np.errstate(all="ignore"):
        guess = np.nan_to_num((thresholds - bias) / scale).clip(inputs.low, inputs.high)
        margin = 1 + np.nan_to_num(_GUESS_NOISE * (np.abs(guess) + np.abs(bias / scale)))
        return np.maximum(np.floor(guess - margin), inputs.low), np.minimum(np.ceil(guess + margin), inputs.high)


def _float_in_order(keys: np.ndarray) -> np.ndarray:
    """Turn integer keys into floats in the same order. Floats of one sign are ordered like their bit patterns."""
    magnitudes = np.abs(keys).astype(np.int32).view(np.float32)
    return np.where(keys < 0, -magnitudes, magnitudes)


def _of_channels(function: Expression, channels: np.ndarray) -> Expression:
    return function.mapped(lambda constant: constant[channels])


def _count(values: np.ndarray, thresholds: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Count the thresholds of its row that each value reaches."""
    steps = thresholds.shape[1]
    count = np.zeros(len(rows), np.int64)
    for bit in reversed(range(steps.bit_length())):
        more = np.minimum(count + (1 << bit), steps)
        count = np.where(values >= thresholds[rows, more - 1], more, count)
    return count


def _thresholds_by_channel(rows: np.ndarray, positions: np.ndarray, repeats: np.ndarray, channels: int) -> np.ndarray:
    """Collect the positions, each so many times, into one ascending row for each channel, padded with inf."""
    order = np.lexsort((positions, rows))
    rows, positions = np.repeat(rows[order], repeats[order]), np.repeat(positions[order], repeats[order])
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    table = np.full((channels, columns.max(initial=-1) + 1), np.inf, np.float32)
    table[rows, columns] = positions
    return table
