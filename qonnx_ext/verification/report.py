"""The result of a verification."""

from __future__ import annotations

import io
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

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


@dataclass
class Report:
    """True if the models are equivalent. `str()` gives the text that the command prints."""

    samples: int = 0
    noise_flips: int = 0  # values within rounding noise of a quantizer's step that landed on its other side
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    divergence: Divergence | None = None
    failing_input: dict[str, np.ndarray] | None = field(default=None, repr=False, compare=False)
    step: str | None = None  # for a build folder: the step that diverged, or the last one checked

    @property
    def equivalent(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.equivalent

    def __str__(self) -> str:
        verdict = "equivalent" if self.equivalent else "NOT equivalent"
        if self.step:
            verdict += f" {'up to' if self.equivalent else 'from'} {self.step}"
        if self.equivalent:
            verdict += f" on {self.samples} sample{'s' * (self.samples != 1)}"
        lines = [verdict, *self.problems]
        if self.divergence:
            lines.append(f"first divergence: {self.divergence}")
            if others := [repr(name) for name in self.divergence.suspects if name != self.divergence.node]:
                lines.append(f"also since the last right tensor: {', '.join(others[:6])}{', ...' * (len(others) > 6)}")
        if self.noise_flips:
            lines.append(
                f"values within float noise of a quantizer step that fell on its other side: {self.noise_flips}"
            )
        return "\n  ".join([*lines, *(f"warning: {warning}" for warning in self.warnings)])

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON. An error without a finite size is None."""
        divergence = asdict(self.divergence) if self.divergence else None
        if divergence and not math.isfinite(divergence["largest_error"]):
            divergence["largest_error"] = None
        fields = {
            name: getattr(self, name)
            for name in ("equivalent", "step", "samples", "noise_flips", "problems", "warnings")
        }
        return fields | {"divergence": divergence}

    def save_failing_input(self, path: PathLike) -> None:
        """Write it as an .npz file that `verify` accepts as inputs."""
        if self.failing_input is None:
            raise ValueError("this report has no failing input")
        buffer = io.BytesIO()
        arrays: dict[str, Any] = {f"in/{name}": data for name, data in self.failing_input.items()}
        np.savez(buffer, **arrays)
        write_atomically(path, buffer.getvalue())


class VerificationError(Exception):
    """A transformation changed what a model computes."""

    def __init__(self, what: str, report: Report) -> None:
        super().__init__(what, report)
        self.report = report

    def __str__(self) -> str:
        return f"the result of {self.args[0]} is {self.report}"
