"""Runs two models side by side, so that noise at a quantizer's step cannot cascade.

A flip is a value that lies so close to a step that float noise gives it another level in each model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qonnx_ext.verification.datatype_checks import annotated_type
from qonnx_ext.verification.noise import Noise
from qonnx_ext.verification.pairing import PairFinder, Pairing
from qonnx_ext.verification.program import Program, Sample, Trace
from qonnx_ext.verification.quantized_tensors import QuantizedTensor
from qonnx_ext.verification.verdict import blaming_second_model
from qonnx_ext.verification.wide_noise import WideNoise, signal_of

_POOR_FIT = 0.02  # the share of wrong values from which on a pairing is in doubt
_MOST_POOR_FITS = 3  # more are the wake of a fault
_NOTABLE = 1e-3  # of an output's RMS; a smaller difference is small whatever the allowance for it


@dataclass(frozen=True)
class Difference:
    """How much of a tensor differs by more than noise, and by how much at most."""

    share: float
    largest: float

    @classmethod
    def of(cls, errors: np.ndarray, size: int) -> Difference:
        """Sum up the errors of the wrong values in a tensor of this size."""
        magnitudes = np.nan_to_num(np.abs(errors), nan=np.inf, posinf=np.inf)
        return cls(errors.size / size, float(magnitudes.max(initial=0)))


@dataclass(eq=False)
class Run:
    """Both models on one sample. Differences go by the tensors of the second model."""

    before: Trace
    after: Trace
    before_noise: Noise
    after_noise: Noise
    noise_flips: int = 0
    wrong_levels: dict[ir.Value, Difference] = field(default_factory=dict)
    wrong_outputs: dict[ir.Value, Difference] = field(default_factory=dict)


class Comparison:
    """Compares two models, sample by sample.

    Only the outputs decide. Paired quantized tensors serve to undo flips, and to tell where a fault began.
    """

    def __init__(self, before: Program, after: Program, on_progress: Callable[[], None]) -> None:
        self.before, self.after, self._on_progress = before, after, on_progress
        self.pairings: dict[ir.Value, Pairing] = {}  # by the tensor of the second model
        self.wide_before, self.wide_after = WideNoise(), WideNoise()
        self._partners: set[ir.Value] = set()
        self._poor_fits: list[ir.Value] = []
        self._finder: PairFinder | None = PairFinder(before, after)

    def start(self, sample: Sample | Trace) -> Run | None:
        """Run the first model, unless its trace is given. Return None if it gives NaN."""
        before = sample if isinstance(sample, Trace) else self.before.run(sample, self._on_progress)
        observed = (before[value] for value in (*self.before.outputs, *self.before.quantized))
        if any(data.dtype.kind == "f" and np.isnan(data.min(initial=0)) for data in observed):
            return None
        after = self.after.start(before.sample)
        return Run(before, after, Noise(before, self._partners), Noise(after, self.pairings))

    def finish(self, runs: Sequence[Run]) -> None:
        """Run the second model and compare.

        The first call pairs the tensors, so it should get several runs.
        """
        befores, afters = [run.before for run in runs], [run.after for run in runs]
        for node in self.after.nodes if runs else ():
            with blaming_second_model():
                for trace in afters:
                    trace.run(node)
            self._on_progress()
            value = node.outputs[0]
            if self._finder and (pairing := self._finder.visit(node, befores, afters)):
                self._set_pairing(value, pairing)
                self._retract(self._finder.refuted, runs)
            for run in runs if value in self.pairings else ():
                self._undo_flips(run, self.after.quantized_tensors[value], self.pairings[value])
        if self._finder and runs:
            self._poor_fits = [value for value in self.pairings if _wrong_share(runs, value) > _POOR_FIT]
            self._finder = None
        for run in runs:
            for reference, output in zip(self.before.outputs, self.after.outputs):
                self._compare_output(run, reference, output)
            run.before_noise.shrink()
            run.after_noise.shrink()

    def run(self, sample: Sample | Trace) -> Run | None:
        """Compare the models on one sample. Return None if the first model gives NaN."""
        if run := self.start(sample):
            self.finish([run])
        return run

    def second_opinion(self, failed: Run) -> Run:
        """Try a failing sample again with other pairings. Return a run that passes, or else the failed one.

        A pairing that fits poorly may join two different quantities, and then misleads. If the sample
        passes without it, it stays out. And a channel that was quiet on the first samples has no
        partner, so that a flip in it cascades. So in the end, the tensors are paired anew on this sample.
        """
        for value in self._poor_fits if len(self._poor_fits) <= _MOST_POOR_FITS else ():
            pairing = self.pairings.get(value)
            self._set_pairing(value, None)
            run = self.run(failed.before)
            if run and not run.wrong_outputs and set(run.wrong_levels) <= set(self._poor_fits):
                return run
            self._set_pairing(value, pairing)
        if not any(np.isnan(pairing.offset).any() for pairing in self.pairings.values()):
            return failed
        anew = Comparison(self.before, self.after, self._on_progress)
        anew.wide_before, anew.wide_after = self.wide_before, self.wide_after
        run = anew.run(failed.before)
        return run if run and not run.wrong_outputs and not run.wrong_levels else failed

    def _set_pairing(self, value: ir.Value, pairing: Pairing | None) -> None:
        if pairing is not None:
            self.pairings[value] = pairing
            self._partners.add(pairing.partner.value)
        elif self.pairings.pop(value, None):
            self._partners.intersection_update(kept.partner.value for kept in self.pairings.values())

    def _retract(self, values: Sequence[ir.Value], runs: Sequence[Run]) -> None:
        """Drop these tensors' pairings, and what the runs have concluded from them."""
        for value in values:
            self._set_pairing(value, None)
        for run in runs if values else ():
            run.wrong_levels = {value: found for value, found in run.wrong_levels.items() if value not in values}
            run.before_noise, run.after_noise = Noise(run.before, self._partners), Noise(run.after, self.pairings)

    def _undo_flips(self, run: Run, tensor: QuantizedTensor, pairing: Pairing) -> None:
        """Where noise in either model explains a different level, feed the first model's level onward."""
        data, partner_data = run.after[tensor.value], run.before[pairing.partner.value]
        if data.size != pairing.sources.size or partner_data.shape != self.before.shapes[pairing.partner.value]:
            return  # the sizes depend on the data
        found, wanted = tensor.levels(data), pairing.expected(partner_data)
        differing = (found != wanted).nonzero()[0]
        if not (differing := differing[~np.isnan(wanted[differing])]).size:
            return
        found, wanted = found[differing], wanted[differing]

        low, high = run.before_noise.extremes_of(pairing.partner)
        is_flip = _is_between(found, pairing.expected(low, differing), pairing.expected(high, differing))
        _note_flips(self.wide_before, run.before_noise, pairing.partner, pairing.sources[differing[is_flip]])
        if not is_flip.all():
            low, high = run.after_noise.extremes_of(tensor)
            is_own_flip = _is_between(wanted, tensor.levels(low, differing), tensor.levels(high, differing))
            _note_flips(self.wide_after, run.after_noise, tensor, differing[is_own_flip & ~is_flip])
            is_flip |= is_own_flip
        # Thresholds that stand for two quantizers may saturate before the one that they are paired with.
        if pairing.disagreement and (datatype := annotated_type(tensor.value)):
            wanted_values = tensor.values_of(wanted, differing, data)
            is_flip &= (datatype.low <= wanted_values) & (wanted_values <= datatype.high)
        run.noise_flips += int(is_flip.sum())
        run.after.stored[tensor.value] = tensor.with_levels(data, differing[is_flip], wanted[is_flip])

        if (wrong := differing[~is_flip]).size:
            errors = data.flat[wrong].astype(np.float64) - tensor.values_of(wanted[~is_flip], wrong, data)
            run.wrong_levels[tensor.value] = Difference.of(errors, data.size)

    def _compare_output(self, run: Run, reference: ir.Value, output: ir.Value) -> None:
        wanted = run.before[reference]
        found = self.after.as_batch(output, run.after[output], wanted.shape)
        if are_equal(wanted, found):
            return
        if wanted.shape != found.shape or "O" in (wanted.dtype.kind, found.dtype.kind):
            run.wrong_outputs[output] = Difference(1.0, np.inf)
            return
        errors = np.asarray(np.abs(found.astype(np.float64) - wanted.astype(np.float64)))
        own_noise = np.broadcast_to(run.after_noise.of(output), run.after[output].shape)
        own_noise = self.after.as_batch(output, own_noise, wanted.shape)
        is_wrong = np.asarray((found != wanted) & ~(errors <= own_noise))
        # The first model's noise takes longer to work out, and is seldom needed.
        if needs_both := is_wrong.any():
            is_wrong &= ~(errors <= run.before_noise.of(reference) + own_noise)
        if is_wrong.any():
            run.wrong_outputs[output] = Difference.of(errors[is_wrong], errors.size)
        elif (notable := np.flatnonzero(errors > _NOTABLE * signal_of(wanted))).size:
            self.wide_after.note(run.after_noise, output, notable)
            if needs_both:
                self.wide_before.note(run.before_noise, reference, notable)


def are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    """Compare two tensors, or two sequences, which are arrays of arrays."""
    if one.dtype.kind == other.dtype.kind == "O":
        return one.shape == other.shape and all(map(np.array_equal, one.flat, other.flat))
    return np.array_equal(one, other)


def _wrong_share(runs: Sequence[Run], value: ir.Value) -> float:
    return sum(run.wrong_levels[value].share for run in runs if value in run.wrong_levels) / len(runs)


def _is_between(x: np.ndarray, one_end: np.ndarray, other_end: np.ndarray) -> np.ndarray:
    return (np.minimum(one_end, other_end) <= x) & (x <= np.maximum(one_end, other_end))


def _note_flips(record: WideNoise, noise: Noise, tensor: QuantizedTensor, flipped: np.ndarray) -> None:
    """Note that the noise of a quantizer's inputs has excused the levels at these flat positions."""
    trace = noise.trace
    for source in trace.program.reads[tensor.node] if flipped.size else ():
        if source in trace.program.varying and noise.of(source).any():
            is_elementwise = tensor.is_staircase and trace[source].size == trace[tensor.value].size
            record.note(noise, source, flipped if is_elementwise else None)
