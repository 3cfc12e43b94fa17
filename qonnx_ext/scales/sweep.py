"""The walks of scale propagation.

One goes back to find what the readers of each tensor need, one forward to give each tensor a form, and one
back again to switch from the original graph to the integer one.
"""

from __future__ import annotations

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor, effective_steps
from qonnx_ext.graph.values import (
    has_constant_parameters,
    input_of,
    inputs_of,
    is_constant,
    produced_by,
    set_datatype,
    values_read,
)
from qonnx_ext.ops.elementwise import ALL_OP_TYPES
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.ops.movement import is_movement
from qonnx_ext.ops.quantizers import is_integer_quantizer
from qonnx_ext.ops.traits import Trait, operators
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import Form, Need
from qonnx_ext.scales.rules import ACTIVATION_RULES, REDUCTIONS, RULES_BEFORE_CONVERSION, WEIGHT_RULES

_READ_INTEGERS = frozenset({*operators(Trait.LAYER | Trait.RANKS), "QuantAvgPool2d"})
_PASS_FUNCTIONS_ON = frozenset({*ALL_OP_TYPES, *operators(Trait.MAXIMUM), "Concat", "Cast"})
_PASS_INTEGERS_ON = frozenset({*REDUCTIONS, "AveragePool", "Pad"})


def analyse_activations(editor: Editor, quantizers_stay: bool = True) -> Analysis:
    """Give each tensor a form, and build the integer graph beside the original.

    Unless `quantizers_stay`, QONNX's quantizers are taken for the thresholds that they will become.
    """
    rules, need = (ACTIVATION_RULES, Need.INTEGERS) if quantizers_stay else (RULES_BEFORE_CONVERSION, Need.ORDER)
    analysis = Analysis(editor, rules, _needs_of(editor.graph, of_quantizers=need))
    for node in editor.nodes():
        if not is_constant(node.outputs[0]):
            analysis.visit(node)
    return analysis


def analyse_weights(editor: Editor) -> Analysis:
    """Follow quantized constants as far as the layers that read them. Activations are not looked at."""
    analysis = Analysis(editor, WEIGHT_RULES)
    for node in editor.nodes():
        computed = [value for value in inputs_of(node) if not is_constant(value)]
        is_weight = [value in analysis.forms and is_constant(analysis.forms[value].base) for value in computed]
        takes_activations = node.op_type in (*LAYERS, "Gather")
        if is_integer_quantizer(node) or (any(is_weight) and (all(is_weight) or takes_activations)):
            analysis.visit(node)
    return analysis


def analyse_corrections(editor: Editor) -> Analysis:
    """Fold the `2 * count - K` after each XNOR layer into what follows, and leave the rest of the graph alone."""
    analysis = Analysis(editor, ACTIVATION_RULES)
    for node in editor.nodes("Mul", "Add", "MultiThreshold", "TopK"):
        source = input_of(node)
        is_pending = source in analysis.forms and analysis.forms[source].base is not source
        if (is_pending or produced_by(source, "XnorPopcountMatMul")) and has_constant_parameters(node):
            analysis.visit(node)
    return analysis


def commit(analysis: Analysis) -> bool:
    """Switch to the integer graph, and annotate its tensors. Returns whether any tensor changed.

    Each tensor that the outputs still need is rebuilt from its form, as a Mul and an Add of its base.
    """
    editor, has_changed = analysis.editor, False
    pending, seen = list(editor.graph.outputs), set()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        form, editor.cursor = analysis.forms.get(value), value.producer()
        if form is not None and (rebuilt := _rebuilt(analysis, value, form)) is not None:
            editor.replace(value, rebuilt)
            pending.append(form.base)
            has_changed = True
        elif editor.cursor is not None:
            pending += values_read(editor.cursor)
    editor.cursor = None
    editor.prune()
    annotate(analysis)
    return has_changed


def annotate(analysis: Analysis) -> None:
    """Give each integer tensor that a node computes, or that a layer reads, its smallest datatype."""
    for node in analysis.editor.graph:
        constants = filter(is_constant, inputs_of(node)) if node.op_type in (*LAYERS, "Gather", "Concat") else ()
        for value in (*node.outputs, *constants):
            form = analysis.forms.get(value)
            if form is not None and form.base is value and form.range is not None:
                set_datatype(value, form.range.datatype)


def _rebuilt(analysis: Analysis, value: ir.Value, form: Form) -> ir.Value | None:
    """Compute the value from its base, or return None if the nodes that compute it now are as good."""
    editor = analysis.editor
    if form.base is value or value.dtype != ir.DataType.FLOAT:
        return None
    if is_constant(form.base):
        data = analysis.constant(value)
        return None if data is None else editor.constant(data)
    # What reads a quotient may round it, and only the division itself lands exactly on a tie.
    if form.expression.affine is None or (form.expression.divides and not value.is_graph_output()):
        return None
    scale, bias = form.expression.affine
    steps = effective_steps(("Mul", scale), ("Add", bias))
    is_as_short = form.distance is not None and form.distance <= len(steps)
    return None if is_as_short else editor.add_arithmetic(form.base, *steps)


def _needs_of(graph: ir.Graph, of_quantizers: Need) -> dict[ir.Value, Need]:
    """Return the highest need among each tensor's readers. Tensors that are needed only as `FLOATS` are left out."""
    nodes = list(graph)
    joins = _joins(nodes)
    needs: dict[ir.Value, Need] = {}
    for node in reversed(nodes):
        behind = max(needs.get(value, Need.FLOATS) for value in node.outputs)
        if node.op_type == "MultiThreshold":
            need = Need.ORDER
        elif node.op_type in operators(Trait.INTEGER_QUANTIZER):
            need = of_quantizers
        elif node.op_type in _READ_INTEGERS:
            need = Need.INTEGERS
        elif behind is Need.FLOATS:
            continue
        elif node not in joins and (node.op_type in _PASS_FUNCTIONS_ON or is_movement(node)):
            need = behind
        elif node in joins or node.op_type in _PASS_INTEGERS_ON:
            need = Need.INTEGERS
        else:
            continue
        for value in inputs_of(node):
            needs[value] = max(need, needs.get(value, need))
    return needs


def _joins(nodes: list[ir.Node]) -> set[ir.Node]:
    """Return the elementwise nodes that read two tensors, and not two functions of one as SiLU's Mul does."""
    joins = set()
    root_of: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        if node.op_type in ALL_OP_TYPES:
            roots = {root_of.get(value, value) for value in inputs_of(node) if not is_constant(value)}
            if len(roots) == 1:
                root_of[node.outputs[0]] = roots.pop()
            else:
                joins.add(node)
    return joins
