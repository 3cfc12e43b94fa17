"""A build's last verifications: the hardware against the user's model and data, and then host.py."""

from __future__ import annotations

import json
from pathlib import Path

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.building.preparation import Source
from qonnx_ext.building.request import Request
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import write_atomically
from qonnx_ext.host.check import verify_host
from qonnx_ext.host.files import host_files
from qonnx_ext.host.program import HostProgram
from qonnx_ext.report.evidence import APPROXIMATE, Evidence
from qonnx_ext.report.outcome import Outcome
from qonnx_ext.verification import StepVerifier, verify

_WRONG = "The hardware does not compute what your model does."


class BuildFailure(Exception):
    """The build cannot go on, for the reason that the message gives."""


def check_on_made_samples(
    evidence: Evidence, source: Source, built: ModelWrapper, verifier: StepVerifier, request: Request, folder: Path
) -> None:
    """Hold the sum of all steps, with the final datatypes, to the model.

    If the preparation has changed its batch size or added nodes, as for float16, that is verified too.
    """
    if request.approximate and json.loads((folder / build_folder.APPROXIMATION).read_bytes())["layers"]:
        evidence.changes[APPROXIMATE] = "quantizers that are off by one step do no harm"
    evidence.on_made_samples = verifier.verify(source.model, built)
    if evidence.on_made_samples.problems and APPROXIMATE not in evidence.changes:
        raise BuildFailure(_WRONG)
    given = source.behind_options
    if _batch_size(given) > _batch_size(source.model) or len(given.graph.node) < len(source.model.graph.node):
        evidence.steps["the preparation"] = report = verifier.verify(given, source.model)
        if report.problems:
            raise BuildFailure(f"After its preparation for the build, the model is {report}")


def check_on_data(evidence: Evidence, source: Source, built: ModelWrapper, request: Request) -> None:
    """Hold the hardware to the user's own file. A difference is a fault, unless it comes from an option."""
    evidence.on_data = verify(source.original, built, request.inputs, labels=request.labels)
    if not evidence.on_data.problems or APPROXIMATE in evidence.changes:
        return
    if not evidence.changes:
        raise BuildFailure(_WRONG)
    behind_options = verify(source.behind_options, built, request.inputs, labels=request.labels)
    if behind_options.problems:
        raise BuildFailure(f"{_WRONG} On your data, and apart from the options, it is {behind_options}")


def write_and_check_host(outcome: Outcome, program: HostProgram, built: ModelWrapper, folder: Path) -> None:
    """Write host.py and run it around the hardware's layers. A wrong one does not stay."""
    for name, data in host_files(program).items():
        write_atomically(folder / name, data)
    if program.obstacle is not None:
        outcome.warnings.append(f"there is no {build_folder.HOST_CODE}, since {program.obstacle}")
        return
    outcome.evidence.host = report = verify_host(folder, program, built)
    if report.problems:
        (folder / build_folder.HOST_CODE).unlink()
        raise BuildFailure(f"{report.problems[0]}. That is a bug in qonnx_ext; please report it.")
    if report.unverified:
        outcome.warnings.append(f"{build_folder.HOST_CODE} is not verified: {report.unverified}")


def _batch_size(model: ModelWrapper) -> int:
    """Give the first axis of the first input, or 0 if that is symbolic."""
    weights = {tensor.name for tensor in model.graph.initializer}
    first = next(value for value in model.graph.input if value.name not in weights)
    return next((dimension.dim_value for dimension in first.type.tensor_type.shape.dim), 0)
