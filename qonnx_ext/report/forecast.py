"""The plan of a build, told by the nodes of the user's file. FINN is not needed for it."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.labels import ORIGIN_KEY, origin_of
from qonnx_ext.graph.values import is_finn_layer, values_read
from qonnx_ext.hardware.selection.obstacles import is_layer, reasons_of
from qonnx_ext.hardware.selection.placement import Place, downstream
from qonnx_ext.hardware.selection.reasons import Reason, listed
from qonnx_ext.passes.cleanup.input_shapes import InputSize
from qonnx_ext.passes.cleanup.outputs import remove_constant_outputs
from qonnx_ext.targets import DEFAULT_MAX_BITS, Options

_KINDS = {Place.HARDWARE: "integer", Place.HOST: "float", Place.BLOCKING: "blocking"}  # as JSON names them


@dataclass
class Part:
    """A node of the user's file that depends on an input."""

    name: str
    op_type: str
    sources: list[int]  # indices of the parts that it reads
    is_layer: bool
    place: Place = Place.HOST
    reason: Reason | None = None
    layers: list[str] = field(default_factory=list)  # the types of the hardware layers that are made of it

    def to_dict(self) -> dict[str, Any]:
        named = {"node": self.name, "op_type": self.op_type, "kind": _KINDS[self.place]}
        return named | {"reason": self.reason.cause if self.reason else None, "layers": self.layers}


@dataclass
class Forecast:
    target: str
    parts: list[Part]
    notes: list[str]

    @property
    def blocking(self) -> list[Reason]:
        return [part.reason for part in self.parts if part.reason and part.place is Place.BLOCKING]

    @property
    def host_layers(self) -> list[Reason]:
        return [part.reason for part in self.parts if part.reason and part.place is Place.HOST]

    @property
    def builds(self) -> bool:
        """Whether all layers go into one hardware partition."""
        return not self.blocking and not self.host_layers and any(part.layers for part in self.parts)

    @property
    def headline(self) -> str:
        layers = [part for part in self.parts if part.is_layer]
        count = sum(part.place is Place.HARDWARE for part in layers)
        return f"{count} of {len(layers)} layers become integer hardware layers on {self.target}."

    def __str__(self) -> str:
        lines = [self.headline]
        if self.blocking:
            lines += ["", "Blocking: between hardware layers, but without a layer in FINN", *listed(self.blocking)]
        if self.host_layers:
            lines += ["", "Layers that stay on the host", *listed(self.host_layers)]
        lines.append("")
        if layers := Counter(kind for part in self.parts for kind in part.layers):
            lines.append(f"In hardware: {_counted(layers)}")
        if others := Counter(part.op_type for part in self.parts if part.place is Place.HOST and not part.reason):
            lines.append(f"On the host, before or behind the hardware: {_counted(others)}")
        lines += [f"Note: {note}." for note in self.notes]
        return "\n".join([*lines, "", "Nothing blocks the build."] if self.builds else lines)

    def to_dict(self) -> dict[str, Any]:
        return {
            "builds": self.builds,
            "target": self.target,
            "blocking": [reason.to_dict() for reason in self.blocking],
            "host_layers": [reason.to_dict() for reason in self.host_layers],
            "notes": self.notes,
            "nodes": [part.to_dict() for part in self.parts],
        }


def forecast(
    model: ModelWrapper,
    input_size: InputSize = None,
    max_bits: int = DEFAULT_MAX_BITS,
    options: Options | None = None,
) -> Forecast:
    """It takes the same passes as the build, and makes the same plan."""
    editor, options = open_model(model), options or Options()
    pipelines.run(editor, functools.partial(pipelines.make_static, input_size=input_size), remove_constant_outputs)
    notes, parts = list(editor.notes), _parts(editor)
    pipelines.run(editor, functools.partial(pipelines.convert, max_bits=max_bits), pipelines.streamline)
    return _planned(editor, options, parts, notes)


def forecast_of_streamlined(model: ModelWrapper, options: Options) -> Forecast:
    editor = open_model(model)
    return _planned(editor, options, _parts(editor, keeps_origins=True), [])


def _planned(editor: Editor, options: Options, parts: dict[str, Part], notes: list[str]) -> Forecast:
    pipelines.lower(editor, options)  # as step_streamline does
    plan = pipelines.plan_for(editor, options)
    places: dict[str, set[Place]] = defaultdict(set)
    for node, where in plan.places.items():
        places[origin_of(node)].add(where)
    for origin, part in parts.items():
        part.place = Place.HARDWARE if Place.HARDWARE in places.get(origin, ()) else Place.HOST
    for node, reason in reasons_of(editor, plan).items():
        part = parts.setdefault(reason.node, Part(reason.node, reason.op_type, [], is_layer(node)))
        if not is_layer(node) and plan.places[node] is Place.HOST and plan.placed(Place.HARDWARE):
            notes.append(f"{part.op_type} {part.name!r} stays on the host: {reason.cause}")
        elif part.place is not Place.BLOCKING:
            part.place, part.reason = plan.places[node], dataclasses.replace(reason, op_type=part.op_type)
    pipelines.make_layers(editor, plan)
    for node in filter(is_finn_layer, editor.graph):
        if origin_of(node) in parts:
            parts[origin_of(node)].layers.append(node.op_type)
    _inherit(list(parts.values()), [origin in places for origin in parts])
    return Forecast(options.target.name, list(parts.values()), notes)


def _parts(editor: Editor, keeps_origins: bool = False) -> dict[str, Part]:
    """By origin. In the user's file that is made unique here; in a streamlined graph several nodes share one."""
    nodes = list(editor.graph)
    varying = downstream(nodes, [node for node in nodes if any(v.is_graph_input() for v in values_read(node))])
    parts: dict[str, Part] = {}
    indices: dict[ir.Node | None, int] = {}
    for node in filter(varying.__contains__, nodes):
        name = origin_of(node)
        if name in parts and keeps_origins:
            parts[name].is_layer |= is_layer(node)
            continue
        if name in parts:
            node.metadata_props[ORIGIN_KEY] = f"{name} ({node.outputs[0].name})"
        sources = [indices[value.producer()] for value in values_read(node) if value.producer() in indices]
        indices[node] = len(parts)
        parts[origin_of(node)] = Part(origin_of(node), node.op_type, list(dict.fromkeys(sources)), is_layer(node))
    return parts


def _inherit(parts: list[Part], has_nodes: list[bool]) -> None:
    """A node that was folded into another, as BatchNorm is into thresholds, goes where its reader goes."""
    for part in reversed(parts):
        for index in part.sources:
            if not has_nodes[index] and part.place is not Place.HOST:
                parts[index].place = Place.HARDWARE


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
