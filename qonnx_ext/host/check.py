"""Runs a folder's host.py around the hardware's layers, and holds it to the network that the build has verified."""

from __future__ import annotations

import runpy
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.values import attribute, input_of
from qonnx_ext.host.program import HostProgram
from qonnx_ext.verification import Report
from qonnx_ext.verification.made_samples import SampleMaker
from qonnx_ext.verification.noise import Noise
from qonnx_ext.verification.program import Program, Trace

_SAMPLES = 2  # the second lies on the steps of the first quantizer
_ROUNDING = 1e-5  # of a tensor's largest value, since numpy's functions are not onnxruntime's
_HALF_ROUNDING = 1e-3  # the verifier does not round to float16


def verify_host(folder: Path, program: HostProgram, network: ModelWrapper) -> Report:
    """`network` is the parent model with the partition's layers in it. All samples go through one call of `run`."""
    try:
        with np.errstate(all="ignore"):
            return Report(samples=_SAMPLES, problems=_problems(folder, program, Program(network)))
    except ModelError as error:
        return Report(unverified=str(error))


def _problems(folder: Path, host: HostProgram, network: Program) -> list[str]:
    by_name = {value.name: value for value in network.varying}
    streams_in, streams_out = ([by_name[value.name] for value in side] for side in (host.streams_in, host.streams_out))
    make = SampleMaker(network, seed=0)
    traces = [network.run(make()) for _ in range(_SAMPLES)]
    network.varying -= set(streams_out)  # host.py is given these very values, so they carry no noise
    calls: list[list[np.ndarray]] = []

    def execute(streams: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
        calls.append(streams)
        results = [np.concatenate([trace[value] for trace in traces], dtype=np.float32) for value in streams_out]
        return results if len(results) > 1 else results[0]

    try:
        run = runpy.run_path(str(folder / build_folder.HOST_CODE))["run"]
        outputs = run(execute, *map(np.stack, zip(*(trace.sample for trace in traces))))
    except Exception as error:  # onnxruntime's exceptions share no other base
        return [f"{build_folder.HOST_CODE} fails with {type(error).__name__}: {error}"]
    labels = [f"the accelerator's input {index}" for index in range(len(streams_in))]
    labels += [f"output {host.users_names[value]!r}" for value in host.graph.outputs]
    return [
        f"{build_folder.HOST_CODE} gives wrong values for {label}"
        for label, value, found in zip(labels, (*streams_in, *network.outputs), (*calls[0], *outputs), strict=True)
        if not _is_right(found, value, traces)
    ]


def _is_right(found: Any, value: ir.Value, traces: list[Trace]) -> bool:
    """Compare one tensor on all samples. Of a sequence of tensors, only the length is compared."""
    if (node := value.producer()) is not None and node.op_type == "ZipMap":
        classes = attribute(node, "classlabels_int64s") or attribute(node, "classlabels_strings")
        scores = np.array([[by_class[label] for label in classes] for by_class in found])
        return _is_right(scores, input_of(node), traces)
    if traces[0][value].dtype.kind == "O":
        return len(found) == sum(len(trace[value]) for trace in traces)
    parts = found if isinstance(found, list) else np.split(found, len(traces))
    return all(_is_within_noise(np.asarray(part), value, trace) for part, trace in zip(parts, traces, strict=True))


def _is_within_noise(found: np.ndarray, value: ir.Value, trace: Trace) -> bool:
    have, want = (np.atleast_1d(data).astype(np.float64) for data in (found, trace[value]))
    if have.shape != want.shape or np.array_equal(have, want):
        return have.shape == want.shape
    rounding = _HALF_ROUNDING if found.dtype == np.float16 else _ROUNDING
    allowed = 2 * Noise(trace, ()).of(value) + rounding * np.abs(want[np.isfinite(want)]).max(initial=0)
    return bool(((have == want) | (np.abs(have - want) <= allowed) | np.isnan(want)).all())
