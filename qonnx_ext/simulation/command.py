"""Simulates the design in a build folder, ours or stock FINN's, and holds it to the model that it was built from."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.finn.placeholders import put_placeholders
from qonnx_ext.graph.files import PathLike
from qonnx_ext.graph.values import PARTITION_NODE, inputs_of, shape_of
from qonnx_ext.simulation.generation import generate_code
from qonnx_ext.simulation.result import SimulationReport
from qonnx_ext.simulation.saved_build import SavedBuild
from qonnx_ext.simulation.simulator import Simulation, simulate_layers
from qonnx_ext.simulation.tools import GET_VERILATOR, STAND_IN, CannotSimulate, Tools, find_tools
from qonnx_ext.verification.equivalence import Settings, compare
from qonnx_ext.verification.made_samples import SampleMaker
from qonnx_ext.verification.program import Program, Sample, input_shapes
from qonnx_ext.verification.user_samples import read_samples

_SAMPLES, _SAMPLES_IF_LARGE = 8, 2
_LARGE = 10  # in `Program.work` beyond that of small nodes: some twenty million products
_EQUAL = 1e-5  # of an output's largest value


def simulate_build(folder: PathLike, inputs: PathLike | None, progress: Callable[[str], None]) -> SimulationReport:
    """Generate, compile and run the code of a build. Nothing in its folder is written or executed."""
    build = SavedBuild(Path(folder))
    try:
        with put_placeholders(), np.errstate(all="ignore"):
            return _simulate(build, inputs, find_tools(), progress)
    except CannotSimulate as error:  # of no single layer
        raise ModelError(str(error).partition("\n")[0]) from error
    except OSError as error:
        raise ModelError(f"cannot use {error.filename!r}: {error.strerror}") from error


def _simulate(
    build: SavedBuild, inputs: PathLike | None, tools: Tools, progress: Callable[[str], None]
) -> SimulationReport:
    model, name = build.reference()
    reference, host = Program(model, input_shapes(build.parent)), Program(build.parent)
    if list(map(shape_of, reference.inputs)) != list(map(shape_of, host.inputs)):
        raise ModelError(f"{name} has other inputs than the design in this folder; build it again")
    samples = _made_samples(reference) if inputs is None else read_samples(inputs, reference.inputs, [None])
    partition = next(node for node in host.nodes if node.op_type == PARTITION_NODE)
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
