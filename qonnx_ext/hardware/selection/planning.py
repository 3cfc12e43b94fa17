"""The plan: for each node of a lowered graph its hardware, or why it has none. Builds and forecasts both use it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import is_finn_layer, is_op, producer_of, shape_of, static_shape
from qonnx_ext.hardware.nodes import add_layer, add_pass_through, kind_of, streams_of, vector_attributes
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.hardware.selection.placement import Place, place
from qonnx_ext.hardware.selection.rules import RULES
from qonnx_ext.lowering import has_weights, refusal_to_lower
from qonnx_ext.targets import Fault, Options, Target


@dataclass(frozen=True)
class Plan:
    options: Options
    places: dict[ir.Node, Place]  # of all nodes, in order
    choices: dict[ir.Node, Choice]
    refusals: dict[ir.Node, Refusal]  # of the nodes without a choice

    def placed(self, where: Place) -> list[ir.Node]:
        return [node for node, found in self.places.items() if found is where]


def plan(editor: Editor, options: Options) -> Plan:
    """Make each node's layers beside it. The graph computes as before, and pruning drops a plan not carried out."""
    planner, nodes = Planner(editor, options), list(editor.graph)
    for node in editor.nodes():
        try:
            if node not in planner.choices:
                planner.choices[node] = _choose(planner, node)
            planner.has_core |= planner.choices[node].role is Role.CORE
        except Refusal as refusal:  # if lowering has refused the node, that is the first cause
            planner.refusals[node] = refusal_to_lower(node) or refusal.with_traceback(None)
    roles = {node: _role(node, choice) for node, choice in planner.choices.items()}
    if not planner.has_core and not has_weights(editor.graph):
        quantizers = [node for node in roles if is_op(node, "MultiThreshold")]
        on_integers = [node for node in roles if roles[node] is Role.STREAM]
        roles |= dict.fromkeys(quantizers or on_integers, Role.CORE)
    return Plan(options, place(nodes, roles), planner.choices, planner.refusals)


def _choose(planner: Planner, node: ir.Node) -> Choice:
    if is_finn_layer(node):  # a step of the user's has made it
        return Choice(node.outputs, Role.CORE)
    if node.op_type not in RULES or not is_op(node, node.op_type):
        raise Refusal("FINN has no layer for it")
    shapes = map(static_shape, (*streams_of(node), *node.outputs))
    if not all(shape and all(shape) for shape in shapes):
        raise Refusal("it works on a scalar, or on a shape that is empty or not static", Cause.NOT_STATIC)
    return RULES[node.op_type](planner, node)


def _role(node: ir.Node, choice: Choice) -> Role:
    """FINN's driver takes a stream's first axis for the batch, so no other stream may enter or leave the hardware."""
    if choice.role is Role.STREAM and any(shape_of(value)[0] != 1 for value in (*streams_of(node), *node.outputs)):
        return Role.LINK
    return choice.role


def carry_out(editor: Editor, chosen: Plan) -> None:
    """Put the planned layers in place of their nodes, and give each stream a single reader."""
    for node in chosen.placed(Place.HARDWARE):
        editor.cursor = node
        for old, new in zip(node.outputs, chosen.choices[node].outputs):
            if new is not None:
                stream = _latest(new, chosen)
                for reader, position in old.uses():  # a stream may have another shape, which only layers do not mind
                    if chosen.places.get(reader) is Place.BLOCKING and shape_of(stream) != shape_of(old):
                        editor.set_input(reader, position, editor.reshape(stream, shape_of(old)))
                editor.replace(old, stream)
    editor.cursor = None
    editor.prune()
    _duplicate_forks(editor, chosen.options.target)
    if Fault.LOSES_LONE_LAYERS in chosen.options.target.faults:
        _accompany_lone_layers(editor)


def _latest(value: ir.Value, chosen: Plan) -> ir.Value:
    """A node that needs no layer hands on its input, which may itself have been replaced. Return what replaced it."""
    while (producer := value.producer()) is not None and chosen.places.get(producer) is Place.HARDWARE:
        planned = chosen.choices[producer].outputs[producer.outputs.index(value)]
        if planned is None or planned is value:
            break
        value = planned
    return value


def _duplicate_forks(editor: Editor, target: Target) -> None:
    """Put DuplicateStreams behind a tensor that several layers read. The host's readers share one more copy."""
    for node in filter(is_finn_layer, editor.nodes()):
        for value in dict.fromkeys(streams_of(node)):
            ports = [(reader, position) for reader, position in value.uses() if is_finn_layer(reader)]
            is_read_by_host = len(value.uses()) > len(ports) or value.is_graph_output()
            leaves_hardware = is_read_by_host and bool(kind_of(value.producer()))
            if len(ports) + leaves_hardware > 1:
                _duplicate(editor, value, ports, leaves_hardware, target)


def _duplicate(
    editor: Editor, value: ir.Value, ports: list[tuple[ir.Node, int]], leaves_hardware: bool, target: Target
) -> None:
    shape, count = shape_of(value), len(ports) + leaves_hardware
    attributes = {"NumOutputStreams": count, "PE": 1, **vector_attributes(shape)}
    copies = add_layer(editor, "DuplicateStreams", [value], [shape] * count, **attributes)
    if leaves_hardware and Fault.MISWIRES_LATER_OUTPUTS in target.faults:
        copies = [*copies[1:], copies[0]]
    for copy in copies:
        copy.type = value.type
    for (reader, position), copy in zip(ports, copies):
        editor.set_input(reader, position, copy)
    if leaves_hardware:
        editor.replace(value, copies[-1])
        editor.set_input(producer_of(copies[-1]), 0, value)  # that has redirected the new layer too


def _accompany_lone_layers(editor: Editor) -> None:
    """Put a pass-through behind each layer that is joined to no other, which FINN main would drop."""
    has_several_layers = sum(map(is_finn_layer, editor.graph)) > 1
    for node in filter(is_finn_layer, editor.nodes()):
        neighbours = [*(value.producer() for value in streams_of(node)), *node.outputs[0].consumers()]
        if has_several_layers and len(node.outputs) == 1 and not any(map(kind_of, neighbours)):
            editor.replace(node.outputs[0], add_pass_through(editor, editor.copy(node, node.inputs)[0]))
