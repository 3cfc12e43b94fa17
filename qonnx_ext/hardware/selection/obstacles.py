"""Why nodes are not hardware: those that block the partition, the layers that stay on the host, and all others."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    describe,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    origin_of,
    produced_by,
    shape_of,
    static_shape,
)
from qonnx_ext.hardware.nodes import streams_of
from qonnx_ext.hardware.selection.choice import Role
from qonnx_ext.hardware.selection.placement import Place, downstream, places_as_built, upstream
from qonnx_ext.hardware.selection.planning import Plan
from qonnx_ext.hardware.selection.reasons import ADVICE, REASON_KEY, Reason, listed
from qonnx_ext.lowering import REFUSAL_KEY
from qonnx_ext.ops.layers import has_matrix_product
from qonnx_ext.ops.movement import MOVEMENTS, RESHAPES
from qonnx_ext.ops.qoperators import dynamic_quantizer_of
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.scales.form import FloatInput
from qonnx_ext.scales.sweep import analyse_activations

_WHY_KEY = "qonnx_ext.why_on_host"
_BLOCKED = "these nodes lie between hardware layers but are none themselves, so there can be no single partition:"
_UNPLANNED = "no step has made a hardware layer of it"


def is_layer(node: ir.Node) -> bool:
    """Tell whether a node has weights or a matrix product, in any format. Such a node belongs in hardware."""
    return has_matrix_product(node) or _is_embedding(node)


def _is_embedding(node: ir.Node) -> bool:
    """Tell whether a node looks the model's input up in a table of weights. The table may have a quantizer."""
    # A table with one number a row holds labels, or the scales of the rows of another.
    if not is_op(node, "Gather") or math.prod((static_shape(input_of(node)) or ())[1:]) <= 1:
        return False
    indices, table = input_of(node, 1), input_of(node)
    while (producer := produced_by(indices, *MOVEMENTS, "Cast", "Quant", "MultiThreshold")) is not None:
        indices = input_of(producer)
    while indices.is_graph_input() and not is_constant(table) and (producer := table.producer()) and producer.inputs:
        table = input_of(producer)
    return indices.is_graph_input() and is_constant(table)


def record_reasons(editor: Editor, plan: Plan) -> None:
    """Write on each node that is not hardware why that is so. Once the layers are made, they hide where floats began.

    A node that the user has to change also gets a `Reason`, with advice.
    """
    reasons = _reasons(editor, plan)
    before_hardware = upstream(list(plan.places), plan.placed(Place.HARDWARE))
    for node, where in plan.places.items():
        for key in (REASON_KEY, _WHY_KEY, REFUSAL_KEY):
            node.metadata_props.pop(key, None)
        if node in reasons:
            reasons[node].write_on(node)
        elif where is not Place.HARDWARE:
            node.metadata_props[_WHY_KEY] = _ordinary_host_work(node, plan, is_before=node in before_hardware)


def why_on_host(node: ir.Node) -> str:
    """Return what the plan has recorded on a node that is not hardware."""
    reason = Reason.recorded_on(node)
    return reason.cause if reason else node.metadata_props.get(_WHY_KEY, _UNPLANNED)


def _ordinary_host_work(node: ir.Node, plan: Plan, is_before: bool) -> str:
    """Say why a node is on the host, though the user need not change it."""
    reads_floats = any(declared_range(value) is None for value in streams_of(node))
    gives_floats = declared_range(node.outputs[0]) is None
    if is_op(node, "Transpose", *RESHAPES):
        return "it only reorders, between your layout and the stream's"
    if is_op(node, "Add", "Sub", "Mul", "Div") and len(streams_of(node)) == 1 and gives_floats:
        return "it scales floats" if is_before else "it turns the hardware's integers into floats"
    if is_op(node, "MultiThreshold", "Quant") and reads_floats and is_before:
        return "it quantizes floats, so that the hardware takes integers"
    if node in plan.refusals:
        return str(plan.refusals[node])
    if plan.choices[node].role is Role.FLOAT:
        return "it works on floats, which hardware does only between layers"
    return "it only rearranges" if plan.choices[node].role is Role.LINK else "it is not joined to the hardware"


def _reasons(editor: Editor, plan: Plan) -> dict[ir.Node, Reason]:
    """Return a reason for each node that the user has to change."""
    blocking = plan.placed(Place.BLOCKING)
    at_fault = blocking + [node for node in plan.placed(Place.HOST) if is_layer(node)]
    if not at_fault and not plan.placed(Place.HARDWARE):
        at_fault = list(plan.refusals)[:1]
    refusals = {node: plan.refusals[node] for node in at_fault if node in plan.refusals}
    if any(declared_range(value) is None for node in refusals for value in (*streams_of(node), *node.outputs)):
        refusals |= _causes_of_floats(editor, refusals)
    blamed_by_layers = {origin_of(why.node) for node, why in refusals.items() if is_layer(node) and why.node}

    def is_bystander(node: ir.Node) -> bool:
        """Tell whether a node is refused only for the sake of another, or is named in a layer's reason already."""
        reads_floats = isinstance(refusals[node], FloatInput) or refusals[node].code is Cause.READS_FLOATS
        changes_layout = is_op(node, "Transpose", "Reshape")  # most likely for a neighbour on the host
        return not is_layer(node) and (reads_floats or changes_layout or origin_of(node) in blamed_by_layers)

    culprits = [node for node in refusals if not is_bystander(node)] or list(refusals)
    if set(blocking).isdisjoint(culprits):  # what blocks the build must not go unnamed
        culprits += [node for node in blocking if node in refusals]
    lacking_quantizers = _layers_on_float_activations(list(plan.places)) if culprits else set()
    return {node: _reason(node, refusals[node], node in lacking_quantizers) for node in culprits}


def _layers_on_float_activations(nodes: list[ir.Node]) -> set[ir.Node]:
    """Return the layers for which a quantizer on the model's input is not enough.

    Those read another layer without a quantizer between. If all but the first layers do, the first count too.
    """
    layers = set(filter(is_layer, nodes))
    readers = {reader for layer in layers for value in layer.outputs for reader in value.consumers()}
    non_quantizers = [node for node in nodes if not is_op(node, "MultiThreshold", "Quant")]
    unquantized = layers & downstream(non_quantizers, readers.intersection(non_quantizers))
    return layers if unquantized and unquantized == layers & downstream(nodes, readers) else unquantized


def _causes_of_floats(editor: Editor, refusals: dict[ir.Node, Refusal]) -> dict[ir.Node, Refusal]:
    """Ask scale propagation where the floats began, for the nodes of which it knows more than the plan does."""
    copy, twins = editor.fork()
    copy.prune()  # the planned layers
    analysis, causes = analyse_activations(copy), {}
    for node, own in refusals.items():
        twin = twins[node]
        cause, form = analysis.refusals.get(twin), analysis.forms.get(twin.outputs[0])
        if cause is None and form and form.cause and form.cause.node is twin:  # floats begin at this node
            cause = form.cause
        if cause is not None and _says_more(cause, own, node):
            causes[node] = cause
    return causes


def _says_more(cause: Refusal, own: Refusal, node: ir.Node) -> bool:
    """Tell whether what scale propagation has against a node is more exact than the plan's own refusal."""
    if own.code not in (Cause.READS_FLOATS, Cause.UNSUPPORTED, Cause.FLOAT_WEIGHTS):
        return False
    if isinstance(cause, FloatInput):
        return is_layer(node) or own.code is Cause.READS_FLOATS
    return cause.code is not Cause.FLOAT_OPERATOR


def _reason(node: ir.Node, refusal: Refusal, is_on_float_activations: bool) -> Reason:
    """Put a refusal into words, with the code whose advice helps this node."""
    code, advice = refusal.code, ""
    cause = f"it reads floats, since {refusal}" if isinstance(refusal, FloatInput) else str(refusal)
    if (quantizer := dynamic_quantizer_of(node)) is not None:
        code, cause = Cause.DYNAMIC_QUANTIZATION, f"{describe(quantizer)} finds a scale at run time"
    elif code is Cause.UNQUANTIZED_INPUT and is_on_float_activations:
        code, cause = Cause.READS_FLOATS, "the activations between the layers are not quantized"
    elif code is Cause.FLOAT_WEIGHTS and isinstance(refusal, FloatInput) and not _blames_weights(refusal):
        code = Cause.READS_FLOATS
    elif code is Cause.UNQUANTIZED_INPUT and _has_float_weights(node):
        cause, advice = f"{cause}, and its weights are floats too", f"{ADVICE[code]} {ADVICE[Cause.FLOAT_WEIGHTS]}"
    elif code is Cause.SIGNED_INDICES and _is_embedding(node):
        bits = max((shape_of(input_of(node))[0] - 1).bit_length(), 2)
        advice = f"Say that they are not: add --input-quant UINT{bits} (in Python, qonnx_ext.QuantizeInput)."
    return Reason(code, origin_of(node), node.op_type, cause, advice)


def _blames_weights(refusal: Refusal) -> bool:
    """Tell whether floats begin at a layer's weights, and not at another constant."""
    readers = refusal.tensor.consumers() if refusal.tensor else ()
    return any(is_layer(node) for node in (refusal.node, *readers) if node)


def _has_float_weights(node: ir.Node) -> bool:
    return is_layer(node) and any(is_constant(value) and not declared_range(value) for value in inputs_of(node)[:2])


@dataclass(frozen=True)
class Obstacles:
    stop_the_build: bool
    text: str


def describe_obstacles(model: ModelWrapper) -> Obstacles:
    """Say what keeps a graph from being one whole partition, after its hardware layers are made by us or by anyone."""
    places = places_as_built(list(open_model(model).graph))
    blocking = [node for node in places if places[node] is Place.BLOCKING]
    has_hardware = Place.HARDWARE in places.values()
    at_fault = blocking or [node for node in places if is_layer(node) or Reason.recorded_on(node)]
    if has_hardware and not at_fault:
        return Obstacles(False, "")
    reasons = list(filter(None, map(Reason.recorded_on, at_fault)))
    reasons = reasons or [_reason(node, Refusal(_UNPLANNED), False) for node in at_fault]
    headline = "these layers stay on the host:" if has_hardware else "no layer becomes hardware:"
    if blocking:
        headline = _BLOCKED
    return Obstacles(bool(blocking) or not has_hardware, "\n".join([headline, *listed(reasons)]))
