"""Measures accuracy, top-1 agreement and output error, with each model running freely from the inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import input_of
from qonnx_ext.verification.comparison import are_equal
from qonnx_ext.verification.program import Trace
from qonnx_ext.verification.roles import WEIGHTED_SUMS, role_of
from qonnx_ext.verification.verdict import Accuracy, Report


@dataclass(frozen=True)
class Classifier:
    """How one of a model's outputs tells classes.

    Each decision is a row of `width` numbers in it.
    """

    output: int  # its position
    decisions: int  # in one run
    width: int
    classes: int | None  # how many there are; None if a row lists class numbers, the best first
    threshold: float = 0  # a row of one score means class 1 if it is above this

    def decide(self, data: np.ndarray) -> np.ndarray:
        """Read the classes from the output of several samples, which lie along the first axis."""
        rows = data.reshape(len(data), -1, self.width)
        if self.classes is None:
            return rows[..., 0]
        return rows.argmax(axis=-1) if self.width > 1 else rows[..., 0] > self.threshold


def find_classifier(trace: Trace, for_labels: bool) -> Classifier | None:
    """Find the one output that tells classes.

    Without labels, only a lone row of scores or classes is taken for one.
    """
    outputs = [(index, value) for index, value in enumerate(trace.program.outputs) if value in trace.program.varying]
    if len(outputs) > 1 and not for_labels:
        return None
    chosen, scores, binary = [], [], []
    for index, value in outputs:
        data, source = trace[value], _before_rearranging(value)
        if not data.size or data.dtype.kind not in "biuf":
            continue
        role, batch = role_of(source.producer()), trace.sample[0].shape[:1]
        row = [size for size in (data.shape[1:] if data.ndim > 1 or data.shape == batch else data.shape) if size > 1]
        if role == "LabelSelect" or (role == "TopK" and source.index() == 1):
            width = trace[source].shape[-1]
            chosen.append(Classifier(index, data.size // width, width, None))
        elif role == "ArgMax" or (data.dtype == np.int64 and not row):
            chosen.append(Classifier(index, data.size, 1, None))
        elif len(row) == 1:
            scores.append(Classifier(index, data.size // row[0], row[0], classes=row[0]))
        elif not row and for_labels:
            binary.append(Classifier(index, data.size, 1, classes=2, threshold=0.5 * _is_probability(trace, value)))
    candidates = chosen or scores or binary
    return candidates[0] if len(candidates) == 1 else None


def _before_rearranging(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and role_of(node) in ("Cast", "Identity", "Reshape", "Flatten", "Squeeze"):
        value = input_of(node)
    return value


def _is_probability(trace: Trace, value: ir.Value) -> bool:
    """Tell whether a Sigmoid follows the last layer, so that 0.5 divides two classes, and not 0."""
    roles = map(role_of, reversed(trace.program.upstream([value])))
    return next((role for role in roles if role in WEIGHTED_SUMS or "Sigmoid" in role), "").endswith("Sigmoid")


class OutputFigures:
    """Sums the figures up over the samples that it is given."""

    def __init__(self, classifier: Classifier | None) -> None:
        self._classifier = classifier
        self._squared_error = self._squared_signal = 0.0
        self.samples = self._decisions = self._agreeing = self._labelled = 0
        self._right = np.zeros(2, np.int64)  # by the first model, and by the second

    def add(
        self, wanted: Sequence[np.ndarray], found: Sequence[np.ndarray], labels: np.ndarray | None = None
    ) -> np.ndarray:
        """Add the outputs of both models, with the samples along the first axis. Those with NaN are left out.

        Return each sample's largest error, relative to the largest value of that output.
        """
        is_kept, worst = np.ones(len(wanted[0]), bool), np.zeros(len(wanted[0]))
        for data in (data for data in wanted if data.dtype.kind == "f"):
            is_kept &= ~np.isnan(data.reshape(len(data), -1)).any(axis=1)
        self.samples += int(is_kept.sum())
        for want, have in zip(wanted, found):
            if want.shape != have.shape or "O" in (want.dtype.kind, have.dtype.kind):
                if not are_equal(want, have):
                    self._squared_error = worst[:] = math.inf
                continue
            want, have = (data.reshape(len(data), -1)[is_kept].astype(np.float64) for data in (want, have))
            errors = np.nan_to_num(np.where(have == want, 0, np.abs(have - want)), nan=np.inf, posinf=np.inf)
            signal = np.where(np.isfinite(want), np.abs(want), 0)
            self._squared_error += float(np.square(errors).sum())
            self._squared_signal += float(np.square(signal).sum())
            worst[is_kept] = np.fmax(worst[is_kept], errors.max(axis=1, initial=0) / signal.max(axis=1, initial=0))
        if self._classifier:
            scores = wanted[self._classifier.output], found[self._classifier.output]
            if scores[0].shape == scores[1].shape and scores[0].size and not scores[0].size % self._classifier.width:
                decided = [self._classifier.decide(data)[is_kept] for data in scores]
                self._add_decisions(decided, None if labels is None else labels[is_kept])
        return worst

    def _add_decisions(self, decided: list[np.ndarray], labels: np.ndarray | None) -> None:
        self._decisions += decided[0].size
        self._agreeing += int((decided[0] == decided[1]).sum())
        if labels is not None:
            self._labelled += labels.size
            self._right += [(classes == labels).sum() for classes in decided]

    def write_into(self, report: Report) -> None:
        """Fill in the figures for which there were samples."""
        if self._squared_error and not (self._squared_signal and math.isfinite(self._squared_error)):
            report.output_error = math.inf
        elif self.samples:
            report.output_error = math.sqrt(self._squared_error / (self._squared_signal or 1))
        if self._decisions:
            report.top1_agreement = self._agreeing / self._decisions
        if self._labelled:
            report.accuracy = Accuracy(*(self._right / self._labelled).tolist())
