"""Running two models side by side, so that noise at a quantizer's step cannot cascade."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.verification.alignment import Aligner, Link
from qonnx_ext.verification.noise import Noise
from qonnx_ext.verification.program import Program, Trace
from qonnx_ext.verification.sites import Site, find_sites

Sample = Sequence[np.ndarray]


class SecondModelError(ModelError):
    """The model under test cannot be run. That is a verdict on it, and not bad input."""


@dataclass(frozen=True)
class Difference:
    """Of one tensor, beyond noise."""

    share: float
    largest: float

    @classmethod
    def where(cls, wrong: np.ndarray, errors: np.ndarray) -> Difference:
        return cls(float(wrong.mean()), float(np.nan_to_num(np.abs(errors[wrong]), nan=np.inf, posinf=np.inf).max()))


@dataclass(eq=False)
class Run:
    """Both models on one sample. Differences are by the second model's tensors."""

    sample: Sample
    before: Trace
    after: Trace
    before_noise: Noise
    after_noise: Noise
    noise_flips: int = 0
    wrong_sites: dict[ir.Value, Difference] = field(default_factory=dict)
    wrong_outputs: dict[ir.Value, Difference] = field(default_factory=dict)


class Comparison:
    """Only the outputs decide. Sites serve to undo flips that noise explains, and to tell where a fault began."""

    def __init__(self, before: Program, after: Program) -> None:
        self.before, self.after = before, after
        self.before_sites, self.after_sites = find_sites(before), find_sites(after)
        self.links: dict[ir.Value, Link] = {}
        self._linked_references: set[ir.Value] = set()
        self._aligner: Aligner | None = Aligner(before, self.before_sites, after)

    def run(self, samples: Sequence[Sample]) -> list[Run]:
        """The first call links the sites, so it should get several samples. Those that give NaN are left out."""
        runs = [run for sample in samples if (run := self._start(sample)) is not None]
        if not runs:
            return []
        for node in self.after.nodes:
            for run in runs:
                try:
                    self.after.run(run.after, [node])
                except ModelError as error:
                    raise SecondModelError(str(error)) from error
            site = self.after_sites.get(node.outputs[0])
            if self._aligner and (link := self._aligner.visit(node, site, [(run.before, run.after) for run in runs])):
                self.links[node.outputs[0]] = link
                self._linked_references.add(link.reference.value)
            if site is not None and site.value in self.links:
                for run in runs:
                    self._reconcile(run, site, self.links[site.value])
        self._aligner = None
        for run in runs:
            for reference, output in zip(self.before.outputs, self.after.outputs):
                _compare_output(run, reference, output)
        return runs

    def _start(self, sample: Sample) -> Run | None:
        before = self.before.run(self.before.start(sample))
        observed = [*self.before.outputs, *self.before_sites]
        if any(before[value].dtype.kind == "f" and np.isnan(before[value].min(initial=0)) for value in observed):
            return None
        after = self.after.start(sample)
        before_noise = Noise(self.before, before, self.before_sites, self._linked_references)
        return Run(sample, before, after, before_noise, Noise(self.after, after, self.after_sites, self.links))

    def _reconcile(self, run: Run, site: Site, link: Link) -> None:
        """Where noise in either model explains a different level, the reference's level is fed onward."""
        output = run.after[site.value]
        have, want = site.levels(output).reshape(-1), link.expected(run.before[link.reference.value])
        differs = have != want
        if not differs.any():
            return
        explained = _between(have, *map(link.expected, run.before_noise.outputs_in_reach(link.reference)))
        if (differs & ~explained).any():
            ends = run.after_noise.outputs_in_reach(site)
            explained |= _between(want, *(site.levels(end).reshape(-1) for end in ends))
        flipped, wrong = differs & explained, differs & ~explained
        run.noise_flips += int(flipped.sum())
        corrected = (want.reshape(output.shape) * site.unit).astype(output.dtype)
        run.after[site.value] = np.where(flipped.reshape(output.shape), corrected, output)
        if wrong.any():
            run.wrong_sites[site.value] = Difference.where(wrong, (output - corrected).reshape(-1))


def _between(x: np.ndarray, one_end: np.ndarray, other_end: np.ndarray) -> np.ndarray:
    return (np.minimum(one_end, other_end) <= x) & (x <= np.maximum(one_end, other_end))


def _compare_output(run: Run, reference: ir.Value, output: ir.Value) -> None:
    want, have = run.before[reference], run.after[output]
    if np.array_equal(want, have):
        return
    if want.shape != have.shape or "O" in (want.dtype.kind, have.dtype.kind):
        run.wrong_outputs[output] = Difference(1.0, np.inf)
        return
    errors = np.asarray(have.astype(np.float64) - want.astype(np.float64))
    wrong = np.asarray((have != want) & ~(np.abs(errors) <= run.after_noise.of(output)))
    if wrong.any():
        wrong &= ~(np.abs(errors) <= run.before_noise.of(reference) + run.after_noise.of(output))
    if wrong.any():
        run.wrong_outputs[output] = Difference.where(wrong, errors)
