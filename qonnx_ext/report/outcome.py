"""All that is known about a model after `explain` or `build`. The summary, the JSON and the page tell this record."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.graph import build_folder
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.files import load_model
from qonnx_ext.graph.values import PARTITION_NODE
from qonnx_ext.hardware.boards import Fpga
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.resources import Fit, usage_of
from qonnx_ext.hardware.search import SearchReport
from qonnx_ext.host.program import HostProgram, read_ports
from qonnx_ext.host.routes import Route, routes_of
from qonnx_ext.report.estimates import Estimates, estimate
from qonnx_ext.report.evidence import Evidence
from qonnx_ext.report.forecast import Forecast
from qonnx_ext.report.host_nodes import HostNode, host_nodes
from qonnx_ext.report.wording import frame_rate
from qonnx_ext.targets import Target

_OF_HARDWARE = ("estimates", "search", "host", "inputs", "outputs")  # the keys of the JSON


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
    search: SearchReport | None  # None if no frame rate was asked for

    def to_dict(self) -> dict[str, Any]:
        return {
            "estimates": self.estimates.to_dict(),
            "search": self.search.to_dict() if self.search else None,
            "host": [asdict(node) for node in self.host],
            "inputs": [route.to_dict() for route in self.routes if route.port.is_input],
            "outputs": [route.to_dict() for route in self.routes if not route.port.is_input],
        }


def read_hardware(folder: Path, final: ModelWrapper, found: Forecast, goal: Goal) -> Hardware:
    """Read a build. `final` is the folded partition on which FINN has reported."""
    partition = load_model(folder / build_folder.PARTITION)
    parent = load_model(folder / build_folder.PARENT_MODEL)
    partition_node = next(node for node in open_model(parent).graph if node.op_type == PARTITION_NODE)
    program = HostProgram(parent, read_ports(final, partition), found.inputs, found.outputs)
    design = Design.of(open_model(final).graph)
    usage = usage_of(design, goal.fpga, goal.target)
    findings = folder / build_folder.SEARCH
    return Hardware(
        estimates=estimate(design, usage, partition, folder, goal.clock_ns),
        host=host_nodes(partition_node, found.host_layers),
        routes=routes_of(program),
        program=program,
        search=SearchReport.from_dict(json.loads(findings.read_bytes())) if findings.exists() else None,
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
    evidence: Evidence = field(default_factory=Evidence)
    products: list[str] = field(default_factory=list)  # the subfolders that Vivado's steps have filled
    has_shallow_fifos: bool = False  # whether the user's depths are below those that the frame rate needs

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
    def advice(self) -> str:
        """What limits the frame rate, and the best that fits. It is empty if the build has met its target."""
        search = self.hardware.search if self.hardware else None
        if search and search.advice:
            return f"{search.advice[0].upper()}{search.advice[1:]}."
        if search and search.limit:
            return f"This is the fastest design that plainly fits: the limit is {search.limit}."
        return "Try less parallelism, --approximate, fewer bits, or a larger part." if self.fit.fits is False else ""

    @property
    def reaches_fps(self) -> bool | None:
        """None if no rate was asked for, or if it depends on the user's FIFOs."""
        if self.hardware is None or self.goal is None or self.goal.fps is None:
            return None
        is_fast_enough = self.hardware.estimates.fps >= self.goal.fps
        return None if is_fast_enough and self.has_shallow_fifos else is_fast_enough

    @property
    def rate_text(self) -> str:
        assert self.hardware is not None
        rate = frame_rate(self.hardware.estimates.fps)
        return f"at most {rate}" if self.has_shallow_fifos else rate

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
            **(self.hardware.to_dict() if self.hardware else dict.fromkeys(_OF_HARDWARE)),
            **self.evidence.to_dict(),
            "warnings": self.warnings,
            "notes": self.notes,
            "explanation": self.forecast.to_dict(),
        }
