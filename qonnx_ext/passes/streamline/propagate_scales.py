"""Scale propagation: scales and biases move forward until thresholds absorb them, so layers work on integers.

This is the driver. The analysis and its rules are in `scales/`.
"""

from __future__ import annotations

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.runner import trace
from qonnx_ext.graph.values import inputs_of, is_constant
from qonnx_ext.ops.ranges import Range
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import FloatInput, NoRule
from qonnx_ext.scales.sweep import analyse_activations, commit

_MAX_SWEEPS = 4


def propagate_scales(editor: Editor) -> dict[ir.Value, Range]:
    """Rebuild a graph with integer weights around its integer tensors, and return their ranges.

    Merging a chain's constants can let a rule through that had refused, so a sweep with refusals is repeated.
    """
    for _ in range(_MAX_SWEEPS):
        analysis = analyse_activations(editor)
        refusals = {node: why for node, why in analysis.refusals.items() if not isinstance(why, (FloatInput, NoRule))}
        noteworthy = [node for node in refusals if _reads_integers(analysis, node)]
        has_changed = commit(analysis)
        trace(editor, "propagate_scales")
        if not has_changed or not refusals:
            break
    for node in noteworthy:
        editor.note(node, f"stays on floats: {refusals[node]}")
    return {value: form.range for value, form in analysis.forms.items() if form.base is value and form.range}


def _reads_integers(analysis: Analysis, node: ir.Node) -> bool:
    return any(not is_constant(value) and analysis.form(value).range is not None for value in inputs_of(node))
