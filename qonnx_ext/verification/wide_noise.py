"""Watches for an allowance for noise that is not small beside the signal, since that would excuse any fault."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.verification.noise import Noise
from qonnx_ext.verification.roles import describe_tensor

_WIDE = 0.01  # noise past this share of a tensor's RMS
_MOSTLY = 0.7  # rounding on exact halves can leave half of a tensor undecided, with nothing amiss
_NEGLIGIBLE = 1e-3
_RUNS_TO_JUDGE_A_POSITION = 4


def signal_of(data: np.ndarray) -> float:
    """Compute the RMS of the finite values."""
    finite = data[np.isfinite(data)].astype(np.float64)
    return float(np.sqrt(finite @ finite / max(finite.size, 1)))


class WideNoise:
    """Records where, in one model, wide noise has excused a difference.

    That is in order on a rare sample, behind a value that fell across a step which the other model
    does not have. If the noise there is wide on most samples, the comparison proves nothing.
    """

    def __init__(self) -> None:
        self._positions: dict[ir.Value, np.ndarray] = {}

    def note(self, noise: Noise, value: ir.Value, positions: np.ndarray | None) -> None:
        """Note that this tensor's noise has excused a difference at these flat positions, or at unknown ones."""
        data, bound = noise.trace[value], noise.of(value)
        if data.dtype.kind == "O" or not (is_wide := bound > _WIDE * signal_of(data)).any():
            return
        wide = np.flatnonzero(np.broadcast_to(is_wide, data.shape))
        if (wide := wide if positions is None else np.intersect1d(wide, positions)).size:
            self._positions[value] = np.union1d(self._positions.get(value, wide), wide)

    def objection(self, runs: Sequence[Noise]) -> str | None:
        """Say why the comparison proves nothing, if that is so on these runs of the model."""
        for value, positions in self._positions.items():
            runs = [noise for noise in runs if noise.trace[value].size > positions[-1]]
            judged = positions if len(runs) >= _RUNS_TO_JUDGE_A_POSITION else slice(None)
            tensors = [noise.trace[value] for noise in runs]
            bounds = [np.broadcast_to(noise.of(value), data.shape) for noise, data in zip(runs, tensors)]
            wide = active = 0
            for data, bound in zip(tensors, bounds):
                wide += int((bound.reshape(-1)[judged] > _WIDE * signal_of(data)).sum())
                # What a Relu has cut off does not count.
                active += int(((bound != 0) | (data != 0)).reshape(-1)[judged].sum())
            if wide > _MOSTLY * active and not _is_zero_by_cancelling(runs, value):
                allowance = np.median(np.concatenate([bound[bound != 0] for bound in bounds]))
                signal = np.median([signal_of(data) for data in tensors])
                return (
                    f"float rounding can move {describe_tensor(value)} by {allowance:.2g}, "
                    f"beside a signal of {signal:.2g}, and so large an allowance proves nothing"
                )
        return None


def _is_zero_by_cancelling(runs: Sequence[Noise], value: ir.Value) -> bool:
    """Recognise a tensor like `x - x`, whose noise is wide only for want of a signal.

    Such noise is negligible beside the signal of every tensor that it is computed from.
    """
    trace, program = runs[0].trace, runs[0].trace.program
    sources = [found for node in program.upstream([value], stop=runs[0].paired) for found in program.reads[node]]
    least_signal, most_noise = np.inf, 0.0
    for tensor in {value, *program.varying.intersection(sources)}:
        if trace[tensor].dtype.kind == "O":
            continue
        signal = max(signal_of(noise.trace[tensor]) for noise in runs)
        bound = max(float(noise.of(tensor).max(initial=0)) for noise in runs)
        if bound > _WIDE * signal or tensor is value:
            most_noise = max(most_noise, bound)
        elif signal:
            least_signal = min(least_signal, signal)
    return most_noise < _NEGLIGIBLE * least_signal < np.inf
