"""Measures how far the outputs of two models are apart when each runs freely from the inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qonnx_ext.verification.comparison import are_equal


class OutputFigures:
    """Sums up the output error and the top-1 agreement over the samples that it is given."""

    def __init__(self) -> None:
        self._squared_error = self._squared_signal = 0.0
        self._samples = self._rows = self._rows_agreeing = 0

    def add(self, wanted: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> None:
        """Add the outputs of the first and of the second model on one sample."""
        self._samples += 1
        for want, have in zip(wanted, found):
            if want.shape != have.shape or "O" in (want.dtype.kind, have.dtype.kind):
                self._squared_error += 0 if are_equal(want, have) else math.inf
                continue
            want, have = want.astype(np.float64), have.astype(np.float64)
            self._squared_error += float(np.square(have - want)[have != want].sum())
            self._squared_signal += float(np.square(want[np.isfinite(want)]).sum())
        if len(wanted) == 1 and _holds_class_scores(wanted[0]) and wanted[0].shape == found[0].shape:
            want, have = (scores.reshape(len(scores), -1) for scores in (wanted[0], found[0]))
            self._rows += len(want)
            self._rows_agreeing += int((want.argmax(axis=1) == have.argmax(axis=1)).sum())

    @property
    def output_error(self) -> float | None:
        if not self._samples:
            return None
        if not self._squared_error:
            return 0.0
        is_finite = self._squared_signal and math.isfinite(self._squared_error)
        return math.sqrt(self._squared_error / self._squared_signal) if is_finite else math.inf

    @property
    def top1_agreement(self) -> float | None:
        return self._rows_agreeing / self._rows if self._rows else None


def _holds_class_scores(output: np.ndarray) -> bool:
    """Recognise a batch of rows with two or more scores each, in any shape such as [N, C] or [N, C, 1, 1]."""
    is_numeric = output.size > 0 and output.dtype.kind in "fiu"
    return is_numeric and [size > 1 for size in output.shape[1:]].count(True) == 1
