"""Reads the intermediate models of a FINN build, and finds the first that is wrong."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import load_model
from qonnx_ext.graph.regions import splice
from qonnx_ext.graph.values import PARTITION_NODE
from qonnx_ext.verification.verdict import Report

_PARTITIONING = "step_create_dataflow_partition"
_STOCK_STEPS = (
    "step_qonnx_to_finn",
    "step_tidy_up",
    "step_streamline",
    "step_convert_to_hw",
    "step_minimize_bit_width_initial",
    _PARTITIONING,
)


def walk_build(folder: Path, check: Callable[[ModelWrapper, Report | None], Report]) -> Report:
    """Check each step's model up to the partitioning. Later ones need a simulator to run.

    The last model comes first, since the figures are the hardware's. `check` gets its report with each other model.
    """
    if not (steps := _steps(folder)):
        raise ModelError(f"{str(folder)!r} is a folder without the intermediate models of a FINN build")
    final = replace(check(load_step(folder, steps[-1]), None), step=steps[-1])
    figures = {name: getattr(final, name) for name in ("samples", "output_error", "top1_agreement", "accuracy")}
    for step in steps[:-1]:
        report = check(load_step(folder, step), final)
        if report.problems or (report.unverified and not final.problems):
            built = folder / build_folder.MODEL
            if step == steps[0] and built.is_file() and check(load_model(built), final).problems:
                cause = "is another function already, as after --input-quant or --weight-quant"
                report.problems.append(f"the folder's own {build_folder.MODEL} {cause}")
            return replace(report, step=step, **figures)
    return final


def load_step(folder: Path, step: str = _PARTITIONING) -> ModelWrapper:
    """Load the whole network after a step, with the host's nodes and the partition's layers in one graph."""
    name = build_folder.PARENT_MODEL if step == _PARTITIONING else build_folder.model_after(step)
    model = load_model(_path(folder, name))
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == PARTITION_NODE:
            # FINN records an absolute path, which leads astray once the folder is moved or copied.
            recorded = next((found.s.decode() for found in node.attribute if found.name == "model"), "")
            partition = load_model(_path(folder, build_folder.PARTITIONS) / Path(recorded).name)
            splice(model.graph, index, partition.graph)
    return model


def _path(folder: Path, name: str) -> Path:
    """Locate an intermediate file, given the build folder or its folder of intermediate models."""
    if (folder / build_folder.INTERMEDIATE_MODELS).is_dir():
        return folder / name
    return folder / Path(name).relative_to(build_folder.INTERMEDIATE_MODELS)


def _steps(folder: Path) -> list[str]:
    """List FINN's own steps in their order, with custom ones put in by the time at which they were written."""
    parent_model = _path(folder, build_folder.PARENT_MODEL)
    written = {
        path.stem: path.stat().st_mtime_ns
        for path in parent_model.parent.glob("*.onnx")
        if path.is_file() and path != parent_model and not path.stem.startswith("verify_")
    }
    steps = [step for step in _STOCK_STEPS if step in written]
    for custom in sorted(written.keys() - set(steps), key=lambda name: (written[name], name)):
        later = (index for index, step in enumerate(steps) if step in _STOCK_STEPS and written[step] > written[custom])
        steps.insert(next(later, len(steps)), custom)
    return steps[: steps.index(_PARTITIONING) + 1] if _PARTITIONING in steps else steps
