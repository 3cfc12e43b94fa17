"""The plan of a build, told by the nodes of the user's file. FINN is not needed for it."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.runner import Pass
from qonnx_ext.graph.values import ORIGIN_KEY, is_finn_layer, is_op, origin_of, values_read
from qonnx_ext.hardware.selection.obstacles import is_layer
from qonnx_ext.hardware.selection.placement import Place, downstream, places_as_built, upstream
from qonnx_ext.hardware.selection.reasons import Reason, listed
from qonnx_ext.passes.cleanup.outputs import remove_constant_outputs
from qonnx_ext.report.wording import counted
from qonnx_ext.targets import DEFAULT_MAX_BITS, Options, Target


@dataclass
class UserNode:
    """A node of the user's file that depends on an input."""

    name: str
    op_type: str
    sources: list[int]  # indices of the nodes that it reads
    is_layer: bool
    place: Place = Place.HOST
    reason: Reason | None = None
    layers: list[str] = field(default_factory=list)  # the types of the hardware layers that are made of it

    @property
    def caption(self) -> str:
        return f"{self.name}: {self.reason.cause}" if self.reason else self.name

    def to_dict(self) -> dict[str, Any]:
        named = {"node": self.name, "op_type": self.op_type, "kind": self.place.value}
        return named | {"reason": self.reason.cause if self.reason else None, "layers": self.layers}


@dataclass
class Forecast:
    """Where each node of the user's file runs, and why."""

    target: str
    inputs: list[str]  # the names in the user's file
    outputs: list[str]  # the same, without constant ones
    user_nodes: list[UserNode]
    notes: list[str]
    is_placed: bool = False  # until then it only lists the nodes

    @property
    def blocking(self) -> list[Reason]:
        return [node.reason for node in self.user_nodes if node.reason and node.place is Place.BLOCKING]

    @property
    def host_layers(self) -> list[Reason]:
        return [node.reason for node in self.user_nodes if node.reason and node.place is Place.HOST]

    @property
    def builds(self) -> bool:
        """Whether all layers go into one hardware partition."""
        return not self.blocking and not self.host_layers and any(node.layers for node in self.user_nodes)

    @property
    def headline(self) -> str:
        layers = [node for node in self.user_nodes if node.is_layer]
        count = sum(node.place is Place.HARDWARE for node in layers)
        return f"{count} of {len(layers)} layers become integer hardware layers on {self.target}."

    def __str__(self) -> str:
        lines = [self.headline]
        if self.blocking:
            lines += ["", "Blocking: between hardware layers, but without a layer in FINN", *listed(self.blocking)]
        if self.host_layers:
            lines += ["", "Layers that stay on the host", *listed(self.host_layers)]
        lines.append("")
        if layers := [kind for node in self.user_nodes for kind in node.layers]:
            lines.append(f"In hardware: {counted(layers)}")
        if others := [node.op_type for node in self.user_nodes if node.place is Place.HOST and not node.reason]:
            lines.append(f"On the host, before or behind the hardware: {counted(others)}")
        lines += [f"Note: {note}." for note in self.notes]
        return "\n".join([*lines, "", "Nothing blocks the build."] if self.builds else lines)

    def to_dict(self) -> dict[str, Any]:
        return {
            "builds": self.builds,
            "target": self.target,
            "blocking": [reason.to_dict() for reason in self.blocking],
            "host_layers": [reason.to_dict() for reason in self.host_layers],
            "notes": self.notes,
            "nodes": [node.to_dict() for node in self.user_nodes],
        }


def forecast(
    model: ModelWrapper, *preparation: Pass, max_bits: int = DEFAULT_MAX_BITS, options: Options | None = None
) -> Forecast:
    """Run the passes of a build as far as the hardware layers, and read the result as a build's is read."""
    editor, options = open_model(model), options or Options()
    pipelines.run(editor, *preparation, pipelines.make_static, remove_constant_outputs, make_origins_unique)
    found = _outline(editor, options.target)
    pipelines.run(editor, functools.partial(pipelines.convert, max_bits=max_bits), pipelines.streamline)
    pipelines.convert_to_hardware(editor, options)
    return _placed(found, editor.graph)


def forecast_of_streamlined(model: ModelWrapper, options: Options) -> Forecast:
    editor = open_model(model)
    found = _outline(editor, options.target)
    pipelines.convert_to_hardware(editor, options)
    return _placed(found, editor.graph)


def outline(model: ModelWrapper, target: Target) -> Forecast:
    """List the nodes of a model that is about to be built. As yet, all are on the host."""
    editor = open_model(model)
    pipelines.run(editor, pipelines.require_buildable, pipelines.make_static, remove_constant_outputs)
    return _outline(editor, target)


def forecast_of_built(outlined: Forecast, built: ModelWrapper) -> Forecast:
    """Tell where each node of the outline has gone, by the graph in which the hardware layers are made."""
    return _placed(outlined, open_model(built).graph)


def make_origins_unique(editor: Editor) -> None:
    """Tell nodes of the same name apart by their outputs, so that each has a row of its own in the report."""
    seen = set()
    for node in editor.graph:
        if origin_of(node) in seen:
            node.metadata_props[ORIGIN_KEY] = f"{origin_of(node)} ({node.outputs[0].name})"
        seen.add(origin_of(node))


def _outline(editor: Editor, target: Target) -> Forecast:
    inputs, outputs = ([value.name or "" for value in ends] for ends in (editor.graph.inputs, editor.graph.outputs))
    return Forecast(target.name, inputs, outputs, _user_nodes(editor.graph), list(editor.notes))


def _placed(outlined: Forecast, graph: ir.Graph) -> Forecast:
    user_nodes = {user_node.name: dataclasses.replace(user_node, layers=[]) for user_node in outlined.user_nodes}
    nodes, notes = list(graph), list(outlined.notes)
    places = places_as_built(nodes)
    has_hardware = Place.HARDWARE in places.values()
    for node in filter(is_finn_layer, nodes):
        if origin_of(node) in user_nodes:
            user_nodes[origin_of(node)].place = Place.HARDWARE
            user_nodes[origin_of(node)].layers.append(node.op_type)
    for node in nodes:
        if is_finn_layer(node) or (reason := Reason.recorded_on(node)) is None:
            continue
        user_node = user_nodes.setdefault(reason.node, UserNode(reason.node, reason.op_type, [], is_layer(node)))
        if not is_layer(node) and places[node] is Place.HOST and has_hardware:
            notes.append(f"{user_node.op_type} {user_node.name!r} stays on the host: {reason.cause}")
        elif user_node.place is not Place.BLOCKING:
            user_node.place, user_node.reason = places[node], dataclasses.replace(reason, op_type=user_node.op_type)
    before_hardware = upstream(nodes, [node for node in nodes if is_finn_layer(node)])
    host_quantizers = [n for n in before_hardware if places[n] is Place.HOST and is_op(n, "MultiThreshold", "Quant")]
    _inherit(list(user_nodes.values()), set(map(origin_of, nodes)), set(map(origin_of, host_quantizers)))
    return dataclasses.replace(outlined, user_nodes=list(user_nodes.values()), notes=notes, is_placed=True)


def _user_nodes(graph: ir.Graph) -> list[UserNode]:
    """Give one for each origin. In a streamlined graph, several nodes share one."""
    nodes = list(graph)
    varying = downstream(nodes, [node for node in nodes if any(v.is_graph_input() for v in values_read(node))])
    user_nodes: dict[str, UserNode] = {}
    indices: dict[ir.Node | None, int] = {}
    for node in filter(varying.__contains__, nodes):
        name = origin_of(node)
        if name in user_nodes:
            user_nodes[name].is_layer |= is_layer(node)
            continue
        sources = [indices[value.producer()] for value in values_read(node) if value.producer() in indices]
        indices[node] = len(user_nodes)
        user_nodes[name] = UserNode(name, node.op_type, list(dict.fromkeys(sources)), is_layer(node))
    return list(user_nodes.values())


def _inherit(user_nodes: list[UserNode], still_there: set[str], quantized_on_host: set[str]) -> None:
    """Place each node that was folded into its reader, as BatchNorm is into thresholds, where that reader is.

    A reader may have left the quantizing of its input on the host, as a QLinearConv does. Then the node is there.
    """
    for reader in reversed(user_nodes):
        if reader.place is not Place.HOST and reader.name not in quantized_on_host:
            for source in (user_nodes[index] for index in reader.sources):
                if source.name not in still_there:
                    source.place = Place.HARDWARE
