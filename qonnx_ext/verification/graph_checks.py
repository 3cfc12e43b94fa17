"""Checks what can be wrong with a model apart from its numbers: its inputs, outputs, order and declarations."""

from __future__ import annotations

import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.graph.structure import reads
from qonnx_ext.graph.values import describe, input_of, is_constant, is_op, produced_by, shape_of, static_shape
from qonnx_ext.verification.program import Program, Trace
from qonnx_ext.verification.roles import ARITHMETIC, WEIGHTED_SUMS
from qonnx_ext.verification.verdict import Report


def match_interfaces(before: Program, after: Program, by_position: bool) -> Report:
    """Put the second model's inputs and outputs in the first's order, and begin the report with what does not fit.

    They go by name if all names match. FINN's names in FINN's order only count the positions, so they do not.
    """
    report = Report()
    varying = [value for value in before.outputs if value in before.varying]
    if len(before.outputs) > len(after.outputs) == len(varying):
        dropped = [value.name for value in before.outputs if value not in before.varying]
        report.warnings.append(f"the constant outputs {dropped} are missing from the second model")
        before.outputs = varying
    for kind, ours, theirs in (("input", before.inputs, after.inputs), ("output", before.outputs, after.outputs)):
        names = [value.name for value in ours]
        if len(ours) != len(theirs):
            report.problems.append(f"the first model has the {kind}s {names}, the second {[v.name for v in theirs]}")
        elif not by_position and not _has_finns_names(theirs) and {value.name for value in theirs} == set(names):
            theirs[:] = map({value.name: value for value in theirs}.__getitem__, names)
    frames = frames_in_a_batch(before, after)
    for one, other in zip(before.inputs, after.inputs):
        as_batch = tuple(size * frames if axis == 0 else size for axis, size in enumerate(shape_of(other)))
        if one.dtype != other.dtype or shape_of(one) not in (shape_of(other), as_batch):
            kinds = f"{one.dtype} {one.shape} in the first model, but {other.dtype} {other.shape}"
            report.problems.append(f"input {one.name!r} is {kinds} in the second")
    return report


def frames_in_a_batch(before: Program, after: Program) -> int:
    """Count how often the second model must run to take one batch of the first."""
    shapes = [(shape_of(one), shape_of(other)) for one, other in zip(before.inputs, after.inputs)]
    return max([1, *(one[0] // other[0] for one, other in shapes if len(one) > 1 and other[:1] > (0,))])


def unlike_outputs(before: Trace, after: Trace) -> list[str]:
    """Describe the outputs whose type or shape differs in a run.

    What the files declare may be stale.
    """
    faults = []
    for reference, output in zip(before.program.outputs, after.program.outputs):
        wanted = before[reference]
        found = after.program.as_batch(output, after[output], wanted.shape)
        one, other = (f"{data.dtype} {list(data.shape)}" for data in (wanted, found))
        if one != other:
            faults.append(f"output {reference.name!r} is {one} in the first model, but {other} in the second")
    return faults


def _has_finns_names(values: list[ir.Value]) -> bool:
    suffixes = ["", *(f"_{position}" for position in range(1, len(values)))]
    return any([v.name for v in values] == [stem + end for end in suffixes] for stem in ("global_in", "global_out"))


def check_declarations(
    before: tuple[ModelWrapper, Program], after: tuple[ModelWrapper, Program], report: Report
) -> None:
    """Report disorder, and false shapes and types, once both programs have run.

    A kind of fault that the first model has too is only a warning.
    """
    inherited, found = (
        [
            _disorder(model),
            *(check(program) for check in (_false_shapes, _mixed_floats, _false_datatypes, _narrow_layers)),
        ]
        for model, program in (before, after)
    )
    for is_inherited, faults in zip(inherited, found):
        (report.warnings if is_inherited else report.problems).extend(faults[:3])
    report.unverified = None if report.problems else report.unverified


def _disorder(model: ModelWrapper) -> list[str]:
    """Name a node that comes before one that it reads from, which qonnx and FINN cannot run."""
    pending = {name for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        if early := pending.intersection(reads(node)):
            return [f"{describe(node)} comes before the producer of {min(early)!r}"]
        pending.difference_update(node.output)
    return []


def _false_shapes(program: Program) -> list[str]:
    return [
        f"tensor {value.name!r} is declared with shape {list(declared)}, but has {list(shape)}"
        for value, shape in program.shapes.items()
        if isinstance(value.type, ir.TensorType) and (declared := static_shape(value)) and shape != declared
    ]


def _mixed_floats(program: Program) -> list[str]:
    """Name the nodes that combine float16 with float32.

    ONNX forbids that, but here all is run in float32.
    """
    arithmetic = (node for node in program.nodes if is_op(node, *ARITHMETIC, *WEIGHTED_SUMS))
    both = {ir.DataType.FLOAT16, ir.DataType.FLOAT}
    mixing = (node for node in arithmetic if both <= {value.dtype for value in program.reads[node]})
    return [f"{describe(node)} reads both float16 and float32" for node in mixing]


def _narrow_layers(program: Program) -> list[str]:
    return list(program.datatypes.narrow_layers.values())


def _false_datatypes(program: Program) -> list[str]:
    return [fault for value, fault in program.datatypes.false_annotations.items() if not _awaits_its_bias(value)]


def _awaits_its_bias(value: ir.Value) -> bool:
    """Recognise a signed quantizer's count, to which stock conversion gives its type after the next Add."""
    readers = [reader for reader, _ in value.uses()]
    is_biased = bool(readers) and all(is_op(reader, "Add") and is_constant(input_of(reader, 1)) for reader in readers)
    return is_biased and produced_by(value, "MultiThreshold") is not None
