"""All that is known about a model after `explain` or `build`. The summary, the JSON and the page tell this record."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.finn.boards import Fpga
from qonnx_ext.finn.journal import Message
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.files import load_model
from qonnx_ext.host.ports import Stream, read_ports, trace_streams
from qonnx_ext.host.recipes import Constants
from qonnx_ext.report.estimates import LEFT_OUT, Estimates, read_estimates
from qonnx_ext.report.forecast import Forecast
from qonnx_ext.report.host_nodes import HostNode, host_nodes
from qonnx_ext.verification import Report

ADVICE_ON_SIZE = "Try a lower --fps, --approximate, fewer bits, or a larger part."


@dataclass(frozen=True)
class Goal:
    fpga: Fpga
    fps: float | None
    clock_ns: float

    @property
    def cycles(self) -> float:
        """That a layer may take for one frame."""
        return 1e9 / self.clock_ns / self.fps if self.fps else math.inf

    def __str__(self) -> str:
        return f"{self.fpga} at {1000 / self.clock_ns:.4g} MHz"


@dataclass(frozen=True)
class Hardware:
    """What a finished build has made."""

    estimates: Estimates
    host: list[HostNode]
    streams: list[Stream]
    constants: dict[str, np.ndarray]  # those that the streams' recipes name


@dataclass
class Outcome:
    model: str  # the file's name
    forecast: Forecast
    goal: Goal | None = None  # None for `explain`
    folder: Path | None = None
    messages: list[Message] = field(default_factory=list)
    hardware: Hardware | None = None
    failure: str | None = None
    step_verifications: dict[str, Report] = field(default_factory=dict)
    verification: Report | None = None  # of the partitioned model against the user's
    is_approximate: bool = False  # whether it is meant to differ
    products: list[str] = field(default_factory=list)  # the subfolders that Vivado's steps have filled

    @property
    def notes(self) -> list[str]:
        """Warnings first."""
        warnings = [f"Warning: {message.text}" for message in self.messages if message.is_warning]
        others = [message.text for message in self.messages if not message.is_warning] + self.forecast.notes
        return list(dict.fromkeys([*warnings, *(f"Note: {text}" for text in others)]))

    @property
    def _exceeded(self) -> list[str]:
        """The resources of which the estimates need more than the part is known to have."""
        if self.hardware is None or self.goal is None or (capacity := self.goal.fpga.capacity) is None:
            return []
        return [name for name, used in self.hardware.estimates.resources.items() if used > capacity[name]]

    @property
    def fits(self) -> bool | None:
        """None if unknown. FINN counts URAM even for a part without any, where synthesis would take other memory."""
        if self.hardware is None or self.goal is None or (capacity := self.goal.fpga.capacity) is None:
            return None
        return None if self._exceeded == ["URAM"] and not capacity["URAM"] else not self._exceeded

    @property
    def fit_text(self) -> str:
        if self.fits is not None:
            return "yes, by FINN's estimates" if self.fits else f"NO, it needs too many {' and '.join(self._exceeded)}"
        if self._exceeded:
            return "unknown, since FINN counts URAM, of which the part has none"
        return "unknown, since neither FINN nor qonnx_ext has this part's totals"

    @property
    def reaches_fps(self) -> bool | None:
        if self.hardware is None or self.goal is None or self.goal.fps is None:
            return None
        return self.hardware.estimates.fps >= self.goal.fps

    @property
    def verification_text(self) -> str:
        """Its first line is the verdict."""
        report = self.verification
        if report is None:
            return "not run"
        if not self.is_approximate or report.output_error is None:
            return str(report)
        agreement = "" if report.top1_agreement is None else f", top-1 agreement {report.top1_agreement:.1%}"
        return f"approximate, as asked for\n  output error {report.output_error:.2g} (relative RMS){agreement}"

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON. What a failed build has not reached is None."""
        assert self.goal is not None
        fpga, hardware = self.goal.fpga, self.hardware
        return {
            "built": self.failure is None,
            "failure": self.failure,
            "folder": str(self.folder),
            "products": self.products,
            "board": fpga.board,
            "part": fpga.part,
            "clock_ns": self.goal.clock_ns,
            "target_fps": self.goal.fps,
            "capacity": fpga.capacity,
            "fits": self.fits,
            "estimates": _estimates_dict(hardware.estimates) if hardware else None,
            "host": [asdict(node) for node in hardware.host] if hardware else None,
            "inputs": [s.to_dict() for s in hardware.streams if s.port.is_input] if hardware else None,
            "outputs": [s.to_dict() for s in hardware.streams if not s.port.is_input] if hardware else None,
            "approximate": self.is_approximate,
            "verification": None if self.verification is None else self.verification.to_dict(),
            "step_verifications": {step: report.to_dict() for step, report in self.step_verifications.items()},
            "warnings": [message.text for message in self.messages if message.is_warning],
            "notes": [message.text for message in self.messages if not message.is_warning],
            "explanation": self.forecast.to_dict(),
        }


def read_hardware(folder: Path, final: ModelWrapper, users: ModelWrapper, found: Forecast) -> Hardware:
    """From a finished build of this model, whose inputs and outputs the parent model has by position."""
    partition = load_model(folder / build_folder.PARTITION)
    parent = open_model(load_model(folder / build_folder.PARENT_MODEL)).graph
    hardware = next(node for node in parent if node.op_type == "StreamingDataflowPartition")
    own = open_model(users).graph
    pairs = [*zip(parent.outputs, own.outputs), *zip(parent.inputs, own.inputs)]
    constants = Constants()
    streams = trace_streams(hardware, read_ports(final, partition), {a: b.name or "" for a, b in pairs}, constants)
    host = host_nodes(hardware, found.host_layers)
    return Hardware(read_estimates(folder, final, partition), host, streams, constants.arrays)


def _estimates_dict(estimates: Estimates) -> dict[str, Any]:
    return {
        "resources": estimates.resources,
        "fps": estimates.fps,
        "latency_ns": estimates.latency_ns,
        "slowest_layer": asdict(estimates.slowest),
        "layers": [asdict(layer) for layer in estimates.layers],
        "left_out": LEFT_OUT,
    }
