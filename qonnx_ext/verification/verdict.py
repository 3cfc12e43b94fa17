"""The result of a verification, and the errors that end one early."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.files import PathLike, write_atomically


@dataclass(frozen=True)
class Divergence:
    """The first node of the second model that differs from the first model by more than noise."""

    node: str
    op_type: str
    origin: str  # the node of the user's file that it came from
    tensor: str
    wrong_share: float
    largest_error: float
    suspects: tuple[str, ...]  # all nodes between the last tensors known to be right and the first known to be wrong

    def __str__(self) -> str:
        origin = "" if self.origin == self.node else f" (from {self.origin!r})"
        errors = f"{100 * self.wrong_share:.3g}% of its values are wrong, by up to {self.largest_error:.3g}"
        return f"{self.op_type} node {self.node!r}{origin}: {errors}"


@dataclass(frozen=True)
class Accuracy:
    """The share of the labels that each model gets right."""

    model: float  # the first model
    hardware: float  # the second


@dataclass
class Report:
    """The verdict on two models: true if they are equivalent. `str()` gives what the command prints."""

    samples: int = 0  # how many were compared
    noise_flips: int = 0  # values within rounding noise of a quantizer's step that landed on its other side
    problems: list[str] = field(default_factory=list)  # why the models are not equivalent
    warnings: list[str] = field(default_factory=list)  # what weakens the verdict
    divergence: Divergence | None = None  # the first node that differs, with its `origin` in the user's file
    failing_input: dict[str, np.ndarray] | None = field(default=None, repr=False, compare=False)  # by input name
    step: str | None = None  # for a build folder: the step that diverged, or the last one checked
    unverified: str | None = None  # why there is no verdict
    output_error: float | None = None  # relative RMS difference of the outputs, each model running freely
    top1_agreement: float | None = None  # for a classifier: the share of samples that get the same class
    accuracy: Accuracy | None = None  # given labels: the share that the first `model` and the `hardware` get right
    real_inputs: bool = False  # whether the samples were the user's; made ones say nothing about accuracy

    @property
    def equivalent(self) -> bool:
        """Tell whether there is a verdict, and no problem."""
        return not self.problems and self.unverified is None

    def __bool__(self) -> bool:
        return self.equivalent

    def __str__(self) -> str:
        lines = [self._verdict(), *self.problems]
        if self.divergence:
            lines.append(f"first divergence: {self.divergence}")
            if others := [repr(name) for name in self.divergence.suspects if name != self.divergence.node]:
                shown = others if len(others) <= 6 else [*others[:6], "..."]
                lines.append(f"also since the last right tensor: {', '.join(shown)}")
        lines += self.figures()
        if self.noise_flips:
            lines.append(
                f"values within float noise of a quantizer step that fell on its other side: {self.noise_flips}"
            )
        return "\n  ".join([*lines, *(f"warning: {warning}" for warning in self.warnings)])

    def figures(self) -> list[str]:
        """Give the lines on accuracy, agreement and output error. Agreement on made samples is left out."""
        lines = []
        if self.accuracy:
            lines.append(f"accuracy: model {self.accuracy.model:.1%}, hardware {self.accuracy.hardware:.1%}")
        if self.output_error is not None:
            agreement = "" if self.top1_agreement is None else f", top-1 agreement {_percent(self.top1_agreement)}"
            ending = agreement if self.real_inputs else " on made samples"
            lines.append(f"output error {self.output_error:.2g} (relative RMS){ending}")
        return lines

    def _verdict(self) -> str:
        if self.equivalent:
            reach = f" up to {self.step}" if self.step else ""
            return f"equivalent{reach} on {self.samples} {'sample' if self.samples == 1 else 'samples'}"
        start = f" from {self.step}" if self.step else ""
        return f"NOT equivalent{start}" if self.problems else f"not verified{start}: {self.unverified}"

    def to_dict(self) -> dict[str, Any]:
        """Return all but the failing input, ready for JSON. An error without a finite size is None."""
        divergence = asdict(self.divergence) if self.divergence else None
        if divergence:
            divergence["largest_error"] = _finite(divergence["largest_error"])
        names = ("equivalent", "unverified", "step", "samples", "noise_flips", "problems", "warnings", "top1_agreement")
        fields = {name: getattr(self, name) for name in names}
        accuracy = asdict(self.accuracy) if self.accuracy else None
        figures = {"real_inputs": self.real_inputs, "accuracy": accuracy, "output_error": _finite(self.output_error)}
        return fields | figures | {"divergence": divergence}

    def save_failing_input(self, path: PathLike) -> None:
        """Write the failing input as an .npz file that `verify` accepts as inputs."""
        if self.failing_input is None:
            raise ValueError("this report has no failing input")
        buffer = io.BytesIO()
        arrays: dict[str, Any] = {f"in/{name}": data for name, data in self.failing_input.items()}
        np.savez(buffer, **arrays)
        write_atomically(path, buffer.getvalue())


def _percent(share: float) -> str:
    """Format a share, which shows as 100% only if it is the whole."""
    return f"{share if share == 1 else min(share, 0.999):.1%}"


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


class VerificationError(Exception):
    """A transformation changed what a model computes, or could not be shown not to."""

    def __init__(self, what: str, report: Report) -> None:
        super().__init__(what, report)
        self.report = report

    def __str__(self) -> str:
        return f"the result of {self.args[0]} is {self.report}"


class UnverifiableError(ModelError):
    """The model may be right, but is beyond the verifier. This becomes `Report.unverified`."""


class UnsupportedError(ModelError):
    """Every command refuses such a model as its input. As a second model it is unverified, and not broken."""


class BrokenResultError(ModelError):
    """The second model cannot be run. That is a verdict on it, and not bad input."""


@contextmanager
def blaming_second_model() -> Iterator[None]:
    """Turn a ModelError, which would mean bad input, into a verdict on the second model."""
    try:
        yield
    except (UnverifiableError, BrokenResultError):
        raise
    except UnsupportedError as error:
        raise UnverifiableError(f"in the second model, {error}") from error
    except ModelError as error:
        raise BrokenResultError(f"the second model is broken: {error}") from error
