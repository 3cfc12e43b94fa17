"""The reasons of a plan: what blocks the partition, and which layers stay on the host."""

from __future__ import annotations

import json
from dataclasses import dataclass

import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.labels import describe, origin_of
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import is_finn_layer, is_op
from qonnx_ext.hardware.nodes import streams_of
from qonnx_ext.hardware.selection.choice import Role
from qonnx_ext.hardware.selection.placement import Place, place
from qonnx_ext.hardware.selection.planning import Plan
from qonnx_ext.hardware.selection.reasons import Reason, listed
from qonnx_ext.ops.layers import LAYERS_AND_GEMM
from qonnx_ext.ops.qoperators import QOPERATORS, dynamic_quantizer_of
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.scales.form import FloatInput
from qonnx_ext.scales.sweep import analyse_activations

REASON_KEY = "qonnx_ext.reason"


def is_layer(node: ir.Node) -> bool:
    """Whether it multiplies by weights and sums, in any format."""
    quantized = QOPERATORS.get(node.op_type)
    return is_op(node, *LAYERS_AND_GEMM, "XnorPopcountMatMul") or (
        quantized is not None and quantized.op_type in LAYERS_AND_GEMM
    )


def reasons_of(editor: Editor, plan: Plan) -> dict[ir.Node, Reason]:
    """For the nodes that the user has to change. A node that is on floats only for another's sake is not among them."""
    blocking, has_hardware = plan.placed(Place.BLOCKING), bool(plan.placed(Place.HARDWARE))
    layers = [node for node in plan.placed(Place.HOST) if is_layer(node) or _is_embedding(node, plan)]
    nodes = [*blocking, *layers] if blocking or layers or has_hardware else list(plan.refusals)[:1]
    refusals = {node: plan.refusals[node] for node in nodes if node in plan.refusals}
    if any(declared_range(value) is None for node in refusals for value in (*streams_of(node), *node.outputs)):
        refusals |= _causes_of_floats(editor, refusals)
    named = {origin_of(why.node) for node, why in refusals.items() if is_layer(node) and why.node is not None}

    def is_bystander(node: ir.Node) -> bool:
        reads_floats = isinstance(refusals[node], FloatInput) or refusals[node].code is Cause.READS_FLOATS
        is_layout_change = is_op(node, "Transpose", "Reshape")  # most likely for the sake of a neighbour on the host
        return not is_layer(node) and (reads_floats or is_layout_change or origin_of(node) in named)

    culprits = [node for node in refusals if not is_bystander(node)]
    if not any(node in blocking for node in culprits):
        culprits += [node for node in refusals if node in blocking or not culprits]
    return {node: _reason(node, refusals[node]) for node in culprits}


def _is_embedding(node: ir.Node, plan: Plan) -> bool:
    return node in plan.refusals and plan.refusals[node].code is Cause.SIGNED_INDICES


def _causes_of_floats(editor: Editor, refusals: dict[ir.Node, Refusal]) -> dict[ir.Node, Refusal]:
    """Scale propagation knows where the floats began. It adds nodes, so it runs on a copy."""
    copy = open_model(close_model(editor))
    twins = {node.outputs[0].name: node for node in copy.graph}
    analysis, found = analyse_activations(copy), {}
    for node, own in refusals.items():
        twin = twins[node.outputs[0].name]
        form = analysis.forms.get(twin.outputs[0])
        starts_floats = form is not None and form.cause is not None and form.cause.node is twin
        cause = analysis.refusals.get(twin) or (form.cause if form and starts_floats else None)
        if cause is not None and own.code in (Cause.READS_FLOATS, Cause.UNSUPPORTED, Cause.FLOAT_WEIGHTS):
            is_more_exact = is_layer(node) or not isinstance(cause, FloatInput) or own.code is Cause.READS_FLOATS
            if is_more_exact and (cause.code is not Cause.FLOAT_OPERATOR or isinstance(cause, FloatInput)):
                found[node] = cause
    return found


def _reason(node: ir.Node, refusal: Refusal) -> Reason:
    if (quantizer := dynamic_quantizer_of(node)) is not None:
        refusal = Refusal(f"{describe(quantizer)} finds a scale at run time", Cause.DYNAMIC_QUANTIZATION)
    cause = f"it reads floats, since {refusal}" if isinstance(refusal, FloatInput) else str(refusal)
    return Reason(refusal.code, origin_of(node), node.op_type, cause)


def record_reasons(editor: Editor, plan: Plan) -> None:
    """On the nodes, for the step that partitions. By then the float layers hide where the floats began."""
    for node in plan.places:
        node.metadata_props.pop(REASON_KEY, None)
    for node, reason in reasons_of(editor, plan).items():
        node.metadata_props[REASON_KEY] = json.dumps(reason.to_dict())


@dataclass(frozen=True)
class Obstacles:
    stop_the_build: bool
    text: str


def describe_obstacles(model: ModelWrapper) -> Obstacles:
    """For a graph whose hardware layers are made, by us or by anyone."""
    nodes = list(open_model(model).graph)
    places = place(nodes, {node: Role.CORE for node in nodes if is_finn_layer(node)})
    blocking = [node for node in nodes if places[node] is Place.BLOCKING]
    has_hardware = Place.HARDWARE in places.values()
    at_fault = blocking or [node for node in nodes if is_layer(node) or REASON_KEY in node.metadata_props]
    if has_hardware and not at_fault:
        return Obstacles(False, "")
    recorded = [node.metadata_props[REASON_KEY] for node in at_fault if REASON_KEY in node.metadata_props]
    reasons = [Reason.from_dict(json.loads(text)) for text in recorded]
    reasons = reasons or [_reason(node, Refusal("no step has made a hardware layer of it")) for node in at_fault]
    if blocking:
        headline = (
            "these nodes lie between hardware layers but are none themselves, so there can be no single partition:"
        )
    else:
        headline = "these layers stay on the host:" if has_hardware else "no layer becomes hardware:"
    return Obstacles(bool(blocking) or not has_hardware, "\n".join([headline, *listed(reasons)]))
