"""What `qonnx-ext simulate` prints, as text and as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from qonnx_ext.simulation.simulator import Simulation


@dataclass
class SimulationReport:
    """True if every layer has run, and the design agrees with the reference. `str()` gives what the command prints."""

    reference: str  # what the design was compared with
    hlslib: str | None  # the folder of finn-hlslib, or None for the stand-in
    samples: int
    layers: Simulation
    problems: list[str] = field(default_factory=list)  # where the design differs
    first_wrong_layer: str | None = None
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.problems and not self.layers.not_run

    def __str__(self) -> str:
        code = "The generated code"
        compared = f"{self.reference} on {self.samples} {'sample' if self.samples == 1 else 'samples'}"
        if self.problems:
            verdict = f"{code} DIFFERS from {compared}."
        elif self.layers.not_run:
            verdict = f"{code} is NOT verified: {len(self.layers.right)} layers agree, but these cannot be run."
        else:
            verdict = f"{code} of all {len(self.layers.right)} layers agrees with {compared}."
        not_run = [f"{name} was not run: {reason}" for name, reason in self._reasons.items()]
        library = "our stand-in, since FINN has not fetched finn-hlslib or FINN_HLSLIB is empty"
        if self.hlslib is not None:
            library = f"finn-hlslib in {self.hlslib!r}"
        details = (f"  {line}" for line in (*self.problems, *not_run))
        return "\n".join([verdict, *details, f"The HLS library is {library}.", *(f"Note: {n}" for n in self.notes)])

    @property
    def _reasons(self) -> dict[str, str]:
        return {name: reason.partition("\n")[0] for name, reason in self.layers.not_run.items()}

    def to_dict(self) -> dict[str, Any]:
        return {
            "agrees": bool(self),
            "reference": self.reference,
            "hlslib": self.hlslib or "stand-in",
            "samples": self.samples,
            "first_wrong_layer": self.first_wrong_layer,
            "problems": self.problems,
            "right_layers": self.layers.right,
            "not_run": self.layers.not_run,
            "notes": self.notes,
        }
