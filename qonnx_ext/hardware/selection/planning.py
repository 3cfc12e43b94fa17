"""The plan: for each node of a lowered graph its hardware, or why it has none. Builds and forecasts both use it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import inputs_of, is_constant, is_finn_layer, is_op, shape_of, static_shape
from qonnx_ext.hardware.nodes import add_layer, add_pass_through, kind_of, streams_of
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.hardware.selection.placement import Place, place
from qonnx_ext.hardware.selection.rules import RULES
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.targets import Fault, Options


@dataclass(frozen=True)
class Plan:
    options: Options
    places: dict[ir.Node, Place]  # of all nodes, in order
    choices: dict[ir.Node, Choice]
    refusals: dict[ir.Node, Refusal]  # of the nodes without a choice

    def placed(self, where: Place) -> list[ir.Node]:
        return [node for node, found in self.places.items() if found is where]


def plan(editor: Editor, options: Options) -> Plan:
    """The layers are made beside the graph, which computes as before. Unless it is carried out, pruning drops them."""
    planner, nodes = Planner(editor, options), list(editor.graph)
    for node in editor.nodes():
        try:
            if node not in planner.choices:
                planner.choices[node] = _choose(planner, node)
            planner.has_core |= planner.choices[node].role is Role.CORE
        except Refusal as refusal:
            planner.refusals[node] = refusal.with_traceback(None)
    roles = {node: _role(node, choice) for node, choice in planner.choices.items()}
    if not planner.has_core and not has_weights(editor.graph):
        quantizers = [node for node in roles if is_op(node, "MultiThreshold")]
        roles |= dict.fromkeys(quantizers or [node for node in roles if roles[node] is Role.STREAM], Role.CORE)
    return Plan(options, place(nodes, roles), planner.choices, planner.refusals)


def _role(node: ir.Node, choice: Choice) -> Role:
    """FINN's driver takes a stream's first axis for the batch, so no other stream may enter or leave the hardware."""
    if choice.role is Role.STREAM and any(shape_of(value)[0] != 1 for value in (*streams_of(node), *node.outputs)):
        return Role.LINK
    return choice.role


def has_weights(graph: ir.Graph) -> bool:
    """Without any, a model's hardware is its quantizers, or else its other nodes on integers."""
    return any(is_op(node, *LAYERS, "XnorPopcountMatMul") for node in graph)


def carry_out(editor: Editor, chosen: Plan) -> None:
    for node in chosen.placed(Place.HARDWARE):
        editor.cursor = node
        for old, new in zip(node.outputs, chosen.choices[node].outputs):
            if new is not None:
                editor.replace(old, _present(new, chosen))
    editor.cursor = None
    editor.prune()
    _duplicate_forks(editor)
    if Fault.LOSES_LONE_LAYERS in chosen.options.target.faults:
        _accompany_lone_layers(editor)


def _present(value: ir.Value, chosen: Plan) -> ir.Value:
    """A node that needs no layer hands on its input, which may have been replaced itself by now."""
    while (producer := value.producer()) is not None and chosen.places.get(producer) is Place.HARDWARE:
        planned = chosen.choices[producer].outputs[producer.outputs.index(value)]
        if planned is None or planned is value:
            break
        value = planned
    return value


def _choose(planner: Planner, node: ir.Node) -> Choice:
    if is_finn_layer(node):  # a step of the user's has made it
        return Choice(node.outputs, Role.CORE)
    if node.op_type not in RULES or not is_op(node, node.op_type):
        raise Refusal("FINN has no layer for it")
    shapes = [static_shape(value) for value in (*inputs_of(node), *node.outputs) if not is_constant(value)]
    if not all(shape and all(shape) for shape in shapes):
        raise Refusal("it works on a scalar, or on a shape that is empty or not static", Cause.NOT_STATIC)
    return RULES[node.op_type](planner, node)


def _accompany_lone_layers(editor: Editor) -> None:
    """A relay behind each layer that is joined to no other keeps it in the build."""
    layers = list(filter(is_finn_layer, editor.graph))
    for node in layers if len(layers) > 1 else ():
        output = node.outputs[0]
        neighbours = [*(value.producer() for value in streams_of(node)), *(reader for reader, _ in output.uses())]
        if len(node.outputs) == 1 and not any(map(kind_of, neighbours)):
            editor.cursor = node
            moved = editor.copy(node, node.inputs)[0]
            editor.replace(output, add_pass_through(editor, moved))
    editor.cursor = None


def _duplicate_forks(editor: Editor) -> None:
    """A stream has one reader. The host's readers of a layer's result share one more stream."""
    for node in editor.nodes():
        for value in dict.fromkeys(streams_of(node)) if is_finn_layer(node) else ():
            ports = [(reader, position) for reader, position in value.uses() if is_finn_layer(reader)]
            producer = value.producer()
            is_read_by_host = len(value.uses()) > len(ports) or value.is_graph_output()
            leaves = is_read_by_host and producer is not None and is_finn_layer(producer)
            if len(ports) + int(leaves) > 1:
                _duplicate(editor, value, ports, leaves)


def _duplicate(editor: Editor, value: ir.Value, ports: list[tuple[ir.Node, int]], leaves: bool) -> None:
    shape, count = shape_of(value), len(ports) + int(leaves)
    sizes = {"NumChannels": shape[-1], "NumOutputStreams": count, "numInputVectors": list(shape[:-1])}
    copies = add_layer(editor, "DuplicateStreams", [value], [shape] * count, PE=1, **sizes)
    for copy in copies:
        copy.type = value.type
    for (reader, position), copy in zip(ports, copies):
        editor.set_input(reader, position, copy)
    if leaves:
        layer = copies[-1].producer()
        assert layer is not None
        editor.replace(value, copies[-1])
        editor.set_input(layer, 0, value)
