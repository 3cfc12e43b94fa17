"""Simulates the design in a build folder, ours or stock FINN's, and holds it to the model that it was built from."""

from __future__ import annotations

import copy
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.finn.boards import fpga_of_board
from qonnx_ext.finn.placeholders import put_placeholders
from qonnx_ext.finn.step_lists import ESTIMATE_STEP
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import PathLike, load_model
from qonnx_ext.graph.regions import splice
from qonnx_ext.graph.values import ORIGIN_KEY, inputs_of, shape_of
from qonnx_ext.simulation.generation import generate_code, plain_layers
from qonnx_ext.simulation.simulator import Simulation, simulate_layers
from qonnx_ext.simulation.tools import GET_VERILATOR, STAND_IN, CannotSimulate, Tools, find_tools
from qonnx_ext.verification.builds import load_step
from qonnx_ext.verification.equivalence import Settings, compare
from qonnx_ext.verification.made_samples import SampleMaker
from qonnx_ext.verification.program import Program, Sample, input_shapes
from qonnx_ext.verification.user_samples import read_samples

_PARTITION = "StreamingDataflowPartition"
_FOLDED_AFTER = (ESTIMATE_STEP, "step_hw_codegen", "step_minimize_bit_width")  # the first that was saved counts
_FIRST_STEPS = ("step_qonnx_to_finn", "step_tidy_up", "step_streamline")
_USUAL_PART, _USUAL_CLOCK_NS = "xczu3eg-sbva484-1-e", 10.0
_SAMPLES, _SAMPLES_IF_LARGE = 8, 2
_LARGE = 10  # in `Program.work` beyond that of small nodes: some twenty million products
_EQUAL = 1e-5  # of an output's largest value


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


def simulate_build(folder: PathLike, inputs: PathLike | None, progress: Callable[[str], None]) -> SimulationReport:
    """Generate, compile and run the code of a build. Nothing in its folder is written or executed."""
    build = _Build(Path(folder))
    try:
        with put_placeholders(), np.errstate(all="ignore"):
            return _simulate(build, inputs, find_tools(), progress)
    except CannotSimulate as error:  # of no single layer
        raise ModelError(str(error).partition("\n")[0]) from error
    except OSError as error:
        raise ModelError(f"cannot use {error.filename!r}: {error.strerror}") from error


class _Build:
    """The files of a build. `source` is its output folder, or the folder of the configuration that names that."""

    def __init__(self, source: Path) -> None:
        self.notes: list[str] = []
        self._source, self._settings = source, _read_json(source / build_folder.CONFIGURATION)
        is_output = (source / build_folder.INTERMEDIATE_MODELS).is_dir()
        self._folder = source if is_output else source / str(self._settings.get("output_dir", ""))
        folded = self._first_saved(_FOLDED_AFTER)
        if folded is None or not (self._folder / build_folder.PARENT_MODEL).is_file():
            missing = f"{build_folder.PARENT_MODEL} and {build_folder.model_after(ESTIMATE_STEP)}"
            raise ModelError(f"{str(source)!r} holds no build that has reached the estimates; it needs {missing}")
        self.folded, self.parent = load_model(folded), load_model(self._folder / build_folder.PARENT_MODEL)
        if len(self.parent.get_nodes_by_op_type(_PARTITION)) != 1:
            raise ModelError(f"the {build_folder.PARENT_MODEL} of {str(source)!r} has not exactly one partition")

    @property
    def is_stock_finns(self) -> bool:
        """Whether none of our steps had a part in it."""
        return not any(entry.key == ORIGIN_KEY for node in self.folded.graph.node for entry in node.metadata_props)

    def _first_saved(self, steps: Sequence[str]) -> Path | None:
        return next(filter(Path.is_file, (self._folder / build_folder.model_after(step) for step in steps)), None)

    def reference(self) -> tuple[ModelWrapper, str]:
        """Return the model to compare with, and what to call it."""
        if _read_json(self._folder / build_folder.APPROXIMATION).get("layers"):
            return load_step(self._folder), "the approximated layers"
        path = self._source / str(self._settings.get("model_path") or build_folder.MODEL)
        if not path.is_file() and (earliest := self._first_saved(_FIRST_STEPS)):
            self.notes.append(f"the folder has no {build_folder.MODEL}; put your model there to compare with it")
            path = earliest
        return load_model(path), path.name

    def target(self) -> tuple[str, float]:
        """Return the part, by which FINN picks its DSPs, and the clock's period."""
        part, board = self._settings.get("fpga_part"), self._settings.get("board")
        if not part and not board:
            self.notes.append(f"no {build_folder.CONFIGURATION} names the part, so the code is for {_USUAL_PART}")
        clock_ns = self._settings.get("synth_clk_period_ns") or _USUAL_CLOCK_NS
        return str(part or (fpga_of_board(str(board)).part if board else _USUAL_PART)), clock_ns

    def network(self) -> ModelWrapper:
        """Return the host's nodes and the folded layers in one graph."""
        network = copy.deepcopy(self.parent)
        index = [node.op_type for node in network.graph.node].index(_PARTITION)
        splice(network.graph, index, plain_layers(self.folded).graph)
        return network


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from error


def _simulate(
    build: _Build, inputs: PathLike | None, tools: Tools, progress: Callable[[str], None]
) -> SimulationReport:
    model, name = build.reference()
    reference, host = Program(model, input_shapes(build.parent)), Program(build.parent)
    if list(map(shape_of, reference.inputs)) != list(map(shape_of, host.inputs)):
        raise ModelError(f"{name} has other inputs than the design in this folder; build it again")
    samples = _made_samples(reference) if inputs is None else read_samples(inputs, reference.inputs, [None])
    partition = next(node for node in host.nodes if node.op_type == _PARTITION)
    traces = [host.start(sample) for sample in samples]  # which compute a tensor when it is asked for
    streams = [np.stack([trace[value].ravel() for trace in traces]) for value in inputs_of(partition)]

    progress("Generating FINN's code")
    with tempfile.TemporaryDirectory(prefix="qonnx_ext_") as scratch:
        try:
            design = generate_code(build.folded, *build.target(), Path(scratch))
        except (ModelError, MemoryError):
            raise
        except Exception as error:  # FINN checks by assertions and bare Exceptions
            raise ModelError(f"the installed FINN cannot take this design: {type(error).__name__}: {error}") from error
        layers = simulate_layers(design, streams, tools, progress)
    hlslib = None if tools.hlslib == STAND_IN else str(tools.hlslib)
    report = SimulationReport(name, hlslib, len(samples), layers, notes=[*build.notes, *_advice(layers, tools)])
    for layer, fault in layers.wrong.items():
        report.first_wrong_layer, report.problems = layer, [f"The first layer that differs is {layer}: it {fault}."]
        return report

    progress(f"Comparing with {name}")
    for value, frames in zip(partition.outputs, layers.outputs, strict=True):
        for trace, frame in zip(traces, frames):
            trace.stored[value] = frame.reshape(shape_of(value)).astype(value.dtype.numpy() if value.dtype else "f")
    differing = [s for s, trace in zip(samples, traces) if not _are_equal(trace.outputs, reference.run(s).outputs)]
    if differing:
        _explain_difference(report, model, build.network(), [value.name or "" for value in reference.inputs], differing)
        if report.problems and build.is_stock_finns:
            advice = "; made samples include ties, so try your own with --inputs" if inputs is None else ""
            report.notes.append(f"stock FINN's thresholds may round a tie the other way than your model{advice}")
    return report


def _made_samples(reference: Program) -> list[list[np.ndarray]]:
    make = SampleMaker(reference, seed=0)
    reference.run(first := make())
    count = _SAMPLES_IF_LARGE if reference.work_per_run - len(reference.nodes) > _LARGE else _SAMPLES
    return [first, *(make() for _ in range(count - 1))]


def _are_equal(found: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> bool:
    return len(found) == len(wanted) and all(
        have.shape == want.shape
        and want.dtype.kind != "O"
        and np.allclose(have, want, rtol=0, atol=_EQUAL * np.abs(want).max(initial=0) if want.dtype.kind == "f" else 0)
        for have, want in zip(found, wanted)
    )


def _explain_difference(
    report: SimulationReport, model: ModelWrapper, network: ModelWrapper, names: list[str], samples: Sequence[Sample]
) -> None:
    """Each layer's code does what the layer says. So the verifier can tell float noise from a wrong layer."""
    verdict = compare(model, network, Settings([dict(zip(names, sample)) for sample in samples], by_position=True))
    if verdict:
        cause = "only by float noise, such as a value that falls on the other side of a quantizer's step"
        report.notes.append(f"on {len(samples)} of the samples, the outputs differ {cause}")
        return
    report.problems = verdict.problems or [f"The outputs differ, and the cause is unknown: {verdict.unverified}."]
    report.notes.append(f"{len(samples)} of the samples differ, though each layer's code does what the layer says")
    if verdict.divergence is not None:
        report.first_wrong_layer = verdict.divergence.node
        report.problems.insert(0, f"The first layer that differs is {verdict.divergence}.")


def _advice(layers: Simulation, tools: Tools) -> Iterator[str]:
    """Tell what may let the layers run that did not compile."""
    causes = [reason.partition("\n")[0] for reason in layers.not_run.values()]
    if any("DSPFP32" in cause for cause in causes):
        yield "only Vivado has a model of the DSPFP32; a layer with the preferred_impl_style 'hls' needs none"
    elif any(cause.startswith(tools.verilator.name) for cause in causes):
        yield f"an old verilator cannot read all of FINN's Verilog; get a new one by {GET_VERILATOR}"
    if tools.hlslib != STAND_IN and any(cause.startswith(tools.compiler.name) for cause in causes):
        yield "finn-hlslib may need more of Vitis's headers; an empty FINN_HLSLIB takes our stand-in"
