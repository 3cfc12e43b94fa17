"""Counts the thresholds that a value reaches, by search. qonnx compares each value with all of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute
from qonnx_ext.verification.kernels.by_registry import threshold_axis
from qonnx_ext.verification.kernels.common import Kernel, remembering

_FEW_COMPARISONS = 2**16  # up to here, making them all at once is quicker than a search
_FEW_STEPS = 15  # up to here, so is a comparison with one threshold after the other
_BLOCK = 2**15  # values at a time, so that the search stays in the cache


class ThresholdSearch:
    """Holds one row of thresholds for each channel, or one for all.

    Their order does not matter to the count.
    """

    def __init__(self, thresholds: np.ndarray) -> None:
        if thresholds.ndim != 2:
            raise ValueError(f"its thresholds have shape {list(thresholds.shape)}")
        self._rows = np.sort(thresholds.astype(np.result_type(thresholds, np.float32)), axis=1)
        self._channels, self._steps = thresholds.shape

    def count(self, x: np.ndarray, axis: int) -> np.ndarray:
        """Count the thresholds that each value reaches, as float32.

        The channels of `x` lie along `axis`.
        """
        channels = self._channels
        if channels > 1 and x.shape[axis] != channels:
            raise ValueError(f"it has thresholds for {channels} channels, but its input has shape {list(x.shape)}")
        if not x.size:
            return x.astype(np.float32)
        inner = math.prod(x.shape[axis:][1:]) if channels > 1 else 1
        view = x.reshape(-1, channels, inner)
        if x.size * self._steps <= _FEW_COMPARISONS:
            are_reached = view >= np.ascontiguousarray(self._rows.T)[:, None, :, None]
            return np.add.reduce(are_reached, 0, np.uint32).astype(np.float32).reshape(x.shape)
        counts = np.empty(view.shape, np.float32)
        height, width = max(1, _BLOCK // (channels * inner)), max(1, _BLOCK // inner)
        for top, left in itertools.product(range(0, len(view), height), range(0, channels, width)):
            block = np.s_[top : top + height, left : left + width]
            counts[block] = self._count_block(view[block], channels=block[1])
        return counts.reshape(x.shape)

    def _count_block(self, x: np.ndarray, channels: slice) -> np.ndarray:
        """Guess each count from a line through the thresholds, and bisect where the guess is wrong."""
        if self._steps <= _FEW_STEPS:
            counts = np.zeros(x.shape, np.uint8)
            for column in self._rows[channels].T:
                counts += x >= column[:, None]
            return counts
        slope, offset, fewest, most = self._lines[:, channels, None]
        counts = np.fmin(np.fmax(x * slope + offset, fewest), most).astype(np.intp)
        index = counts + np.arange(self._channels)[channels, None] * (self._steps + 2)
        is_wrong = ~(x >= self._bounds.take(index)) | (x >= self._bounds[1:].take(index))
        if (wrong := np.flatnonzero(is_wrong)).size:
            row_starts = index.reshape(-1)[wrong] - counts.reshape(-1)[wrong]
            counts.flat[wrong] = self._bisect(x.reshape(-1)[wrong], row_starts)
        return counts

    def _bisect(self, x: np.ndarray, row_starts: np.ndarray) -> np.ndarray:
        found, row_ends = row_starts, row_starts + self._steps + 1
        for bit in reversed(range(self._steps.bit_length())):
            further = np.minimum(found + 2**bit, row_ends)
            found = np.where(x >= self._bounds.take(further), further, found)
        return found - row_starts

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        """Flatten the rows, each between -inf and a NaN that nothing reaches.

        Count n holds from bound n to n + 1.
        """
        return np.pad(self._rows, ((0, 0), (1, 1)), constant_values=(-np.inf, np.nan)).reshape(-1)

    @functools.cached_property
    def _lines(self) -> np.ndarray:
        """Fit a slope, an offset, and a least and greatest count to each row.

        Most rows are evenly spaced between a run of equal thresholds at either end.
        """
        rows, steps = self._rows, self._steps
        low_run, high_run = (rows == rows[:, :1]).sum(axis=1), (rows == rows[:, -1:]).sum(axis=1)
        first, last = low_run.clip(max=steps - 1), (steps - 1 - high_run).clip(min=0)
        start, end = (rows[np.arange(len(rows)), index].astype(np.float64) for index in (first, last))
        fewest, most = np.where(low_run > 1, low_run, 0), np.where(high_run > 1, steps - high_run, steps)
        with np.errstate(all="ignore"):
            slope = np.nan_to_num((last - first) / (end - start), posinf=0, neginf=0)
            return np.array([slope, first + 1 - start * slope, fewest, most], np.float32)


def multithreshold(node: ir.Node) -> Kernel:
    """Make the kernel of a MultiThreshold."""
    search, layout = remembering(ThresholdSearch), str(attribute(node, "data_layout", ""))
    scale, bias = attribute(node, "out_scale", 1.0), attribute(node, "out_bias", 0.0)

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        x, thresholds = operands
        counts = search(thresholds).count(x, threshold_axis(x.ndim, layout))
        counts = counts.astype(x.dtype, copy=False) if x.dtype.kind == "f" else counts
        return [counts * scale + bias if (scale, bias) != (1, 0) else counts]

    return run
