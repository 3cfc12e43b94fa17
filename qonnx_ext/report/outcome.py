"""All that is known about a model after `explain` or `build`. The summary, the JSON and the page tell this record."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.graph import build_folder
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.files import load_model
from qonnx_ext.hardware.boards import Fpga
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.resources import Fit, usage_of
from qonnx_ext.host.program import HostProgram, read_ports
from qonnx_ext.host.routes import Route, routes_of
from qonnx_ext.report.estimates import Estimates, estimate
from qonnx_ext.report.forecast import Forecast
from qonnx_ext.report.host_nodes import HostNode, host_nodes
from qonnx_ext.targets import Target
from qonnx_ext.verification import Report


@dataclass(frozen=True)
class Goal:
    """What a build aims at."""

    target: Target
    fpga: Fpga
    fps: float | None
    clock_ns: float

    @property
    def cycles(self) -> float:
        """The cycles that a layer may take for one frame."""
        return 1e9 / self.clock_ns / self.fps if self.fps else math.inf

    def __str__(self) -> str:
        return f"{self.fpga} at {1000 / self.clock_ns:.4g} MHz"


@dataclass(frozen=True)
class Hardware:
    """What a build has made, once it has reached the estimates."""

    estimates: Estimates
    host: list[HostNode]
    routes: list[Route]
    program: HostProgram

    def to_dict(self) -> dict[str, Any]:
        return {
            "estimates": self.estimates.to_dict(),
            "host": [asdict(node) for node in self.host],
            "inputs": [route.to_dict() for route in self.routes if route.port.is_input],
            "outputs": [route.to_dict() for route in self.routes if not route.port.is_input],
        }


def read_hardware(folder: Path, final: ModelWrapper, found: Forecast, goal: Goal) -> Hardware:
    """Read a build. `final` is the folded partition on which FINN has reported."""
    partition = load_model(folder / build_folder.PARTITION)
    parent = load_model(folder / build_folder.PARENT_MODEL)
    partition_node = next(node for node in open_model(parent).graph if node.op_type == "StreamingDataflowPartition")
    program = HostProgram(parent, read_ports(final, partition), found.inputs, found.outputs)
    design = Design.of(open_model(final).graph)
    usage = usage_of(design, goal.fpga, goal.target)
    return Hardware(
        estimates=estimate(design, usage, partition, folder, goal.clock_ns),
        host=host_nodes(partition_node, found.host_layers),
        routes=routes_of(program),
        program=program,
    )


@dataclass
class Outcome:
    model: str  # the file's name
    forecast: Forecast
    goal: Goal | None = None  # None for `explain`
    folder: Path | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    hardware: Hardware | None = None
    failure: str | None = None
    step_verifications: dict[str, Report] = field(default_factory=dict)
    verification: Report | None = None  # of the partitioned model against the user's
    host_verification: Report | None = None  # of host.py against the partitioned model
    is_approximate: bool = False  # whether it is meant to differ
    products: list[str] = field(default_factory=list)  # the subfolders that Vivado's steps have filled

    @property
    def headline(self) -> str:
        return self.forecast.headline if self.forecast.is_placed else "The build has ended before the hardware layers."

    @property
    def remarks(self) -> list[str]:
        """The warnings and then the notes, as they are shown."""
        warnings = [f"Warning: {text}" for text in self.warnings]
        notes = [f"Note: {text}" for text in (*self.notes, *self.forecast.notes)]
        return list(dict.fromkeys(warnings + notes))

    @property
    def fit(self) -> Fit:
        return self.hardware.estimates.usage.fit if self.hardware else Fit("unknown", "the build has no estimates")

    @property
    def fit_text(self) -> str:
        word = "NO" if self.fit.fits is False else self.fit.word
        return f"{word}: {self.fit.why}" if self.fit.why else word

    @property
    def reaches_fps(self) -> bool | None:
        if self.hardware is None or self.goal is None or self.goal.fps is None:
            return None
        return self.hardware.estimates.fps >= self.goal.fps

    @property
    def is_right(self) -> bool | None:
        """Whether the hardware computes what the user's file does. None if that is unknown or was not asked for."""
        if self.verification is None or self.verification.unverified or self.is_approximate:
            return None
        return bool(self.verification)

    @property
    def verdict(self) -> list[str]:
        """The result of the last verification in a line, and then its details."""
        report = self.verification
        if report is None:
            return ["not run"]
        if not self.is_approximate or report.output_error is None:
            return _lines_of(report)
        agreement = "" if report.top1_agreement is None else f", top-1 agreement {report.top1_agreement:.1%}"
        return ["approximate, as asked for", f"output error {report.output_error:.2g} (relative RMS){agreement}"]

    @property
    def comparisons(self) -> dict[str, list[str]]:
        """The result of each verification, by what it compared."""
        results = {f"{step} against its input": _lines_of(report) for step, report in self.step_verifications.items()}
        if self.verification is not None:
            results["the hardware and the host's nodes against your model"] = self.verdict
        if self.host_verification is not None:
            results["host.py around the hardware's layers"] = _lines_of(self.host_verification)
        return results

    def to_dict(self) -> dict[str, Any]:
        """Give the JSON of a build. What a failed build has not reached is None."""
        assert self.goal is not None
        return {
            "built": self.failure is None,
            "failure": self.failure,
            "folder": str(self.folder),
            "products": self.products,
            "board": self.goal.fpga.board,
            "part": self.goal.fpga.part,
            "clock_ns": self.goal.clock_ns,
            "target_fps": self.goal.fps,
            "capacity": self.goal.fpga.capacity,
            "fits": self.fit.fits,
            "fit": self.fit.word,
            "fit_reason": self.fit.why or None,
            **(self.hardware.to_dict() if self.hardware else dict.fromkeys(("estimates", "host", "inputs", "outputs"))),
            "approximate": self.is_approximate,
            "verification": None if self.verification is None else self.verification.to_dict(),
            "host_verification": None if self.host_verification is None else self.host_verification.to_dict(),
            "step_verifications": {step: report.to_dict() for step, report in self.step_verifications.items()},
            "warnings": self.warnings,
            "notes": self.notes,
            "explanation": self.forecast.to_dict(),
        }


def _lines_of(report: Report) -> list[str]:
    return [line.strip() for line in str(report).splitlines()]
