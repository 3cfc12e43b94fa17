"""The walk forward that gives each tensor a form, and the switch from the original graph to the integer one."""

from __future__ import annotations

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import input_of, inputs_of, is_constant, produced_by, set_datatype, values_read
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.ops.quantizers import is_integer_quantizer
from qonnx_ext.scales.analysis import Analysis, affine_steps
from qonnx_ext.scales.form import Form
from qonnx_ext.scales.needs import Need, needs_of
from qonnx_ext.scales.rules import ACTIVATION_RULES, RULES_BEFORE_CONVERSION, WEIGHT_RULES


def analyse_activations(editor: Editor, quantizers_stay: bool = True) -> Analysis:
    """Unless `quantizers_stay`, QONNX's quantizers are taken for the thresholds that they will become."""
    rules, need = (ACTIVATION_RULES, Need.INTEGERS) if quantizers_stay else (RULES_BEFORE_CONVERSION, Need.ORDER)
    analysis = Analysis(editor, rules, needs_of(editor.graph, of_quantizers=need))
    for node in editor.nodes():
        if not is_constant(node.outputs[0]):
            analysis.visit(node)
    return analysis


def analyse_weights(editor: Editor) -> Analysis:
    """Follow quantized constants as far as the layers that read them. Activations are not looked at."""
    analysis = Analysis(editor, WEIGHT_RULES)
    for node in editor.nodes():
        operands = inputs_of(node)
        is_weight = [
            not is_constant(v) and v in analysis.forms and is_constant(analysis.forms[v].base) for v in operands
        ]
        others_are_constant = all(weight or is_constant(v) for v, weight in zip(operands, is_weight))
        takes_activations = node.op_type in (*LAYERS, "Gather")
        if is_integer_quantizer(node) or (any(is_weight) and (others_are_constant or takes_activations)):
            analysis.visit(node)
    return analysis


def analyse_corrections(editor: Editor) -> Analysis:
    """Fold the `2 * count - K` after each XNOR layer into what follows, and leave the rest of the graph alone."""
    analysis = Analysis(editor, ACTIVATION_RULES)
    for node in editor.nodes("Mul", "Add", "MultiThreshold", "TopK"):
        source = input_of(node)
        is_pending = source in analysis.forms and analysis.forms[source].base is not source
        if (is_pending or produced_by(source, "XnorPopcountMatMul")) and all(map(is_constant, inputs_of(node)[1:])):
            analysis.visit(node)
    return analysis


def commit(analysis: Analysis) -> bool:
    """Walk back from the outputs, and spell each tensor that is still needed by its form: a Mul and an Add.

    Returns whether any tensor changed.
    """
    editor, has_changed = analysis.editor, False
    pending, seen = list(editor.graph.outputs), set()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        form, editor.cursor = analysis.forms.get(value), value.producer()
        if form is not None and (spelled := _spell(analysis, value, form)) is not None:
            editor.replace(value, spelled)
            pending.append(form.base)
            has_changed = True
        elif editor.cursor is not None:
            pending += values_read(editor.cursor)
    editor.cursor = None
    editor.prune()
    return has_changed


def annotate(analysis: Analysis) -> None:
    """Give each integer tensor that a node computes, or that a layer reads, its smallest datatype."""
    for node in analysis.editor.graph:
        constants = filter(is_constant, inputs_of(node)) if node.op_type in (*LAYERS, "Gather", "Concat") else ()
        for value in (*node.outputs, *constants):
            form = analysis.forms.get(value)
            if form is not None and form.base is value and form.range is not None:
                set_datatype(value, form.range.datatype)


def _spell(analysis: Analysis, value: ir.Value, form: Form) -> ir.Value | None:
    """None where the nodes that compute the value now are as good."""
    editor = analysis.editor
    if form.base is value or value.dtype != ir.DataType.FLOAT:
        return None
    if is_constant(form.base):
        data = analysis.constant(value)
        return None if data is None else editor.constant(data)
    # What reads a quotient may round it, and only the division itself lands exactly on a tie.
    if form.expression.affine is None or (form.expression.divides and not value.is_graph_output()):
        return None
    steps = affine_steps(*form.expression.affine)
    if form.distance is not None and form.distance <= len(steps):
        return None
    result = form.base
    for op_type, constant in steps:
        result = editor.add(op_type, [result, editor.constant(constant)])
    return result
