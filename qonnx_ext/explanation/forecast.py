"""What a FINN build will make of each node of the user's file, worked out without FINN."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines
from qonnx_ext.explanation.findings import Finding, listed
from qonnx_ext.explanation.floats import BYSTANDERS, float_reasons, is_layer, reads_floats
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.labels import ORIGIN_KEY, origin_of
from qonnx_ext.graph.values import is_op, values_read
from qonnx_ext.lowering.placement import Place, downstream, place
from qonnx_ext.ops.movement import is_movement
from qonnx_ext.passes.outputs import remove_constant_outputs

_NO_LAYER = "FINN has no layer for it"
_SEPARATED = "it lies before or behind a node that stays on the host"


@dataclass
class Part:
    """A node of the user's file that depends on an input."""

    name: str
    op_type: str
    sources: list[int]  # indices of the parts that it reads
    is_layer: bool
    kind: str = "float"  # or "integer", which is hardware, or "blocking"
    reason: str = ""

    @property
    def finding(self) -> Finding:
        return Finding(self.name, self.op_type, self.reason)


@dataclass
class Forecast:
    parts: list[Part]
    notes: list[str]

    @property
    def blocking(self) -> list[Finding]:
        return [part.finding for part in self.parts if part.kind == "blocking"]

    @property
    def host_layers(self) -> list[Finding]:
        return [part.finding for part in self.parts if part.is_layer and part.kind == "float"]

    @property
    def builds(self) -> bool:
        """Whether all layers go into one hardware partition."""
        return not self.blocking and not self.host_layers and any(part.kind == "integer" for part in self.parts)

    def __str__(self) -> str:
        layers = [part for part in self.parts if part.is_layer]
        count = sum(part.kind == "integer" for part in layers)
        lines = [f"{count} of {len(layers)} layers become integer hardware layers."]
        if self.blocking:
            lines += [
                "",
                "Blocking: between hardware layers, but without an integer layer in FINN",
                *listed(self.blocking),
            ]
        if self.host_layers:
            lines += ["", "Layers that stay on the host", *listed(self.host_layers)]
        if others := Counter(part.op_type for part in self.parts if part.kind == "float" and not part.is_layer):
            counts = ", ".join(f"{count} {op_type}" for op_type, count in others.items())
            lines += ["", f"On the host, before or behind the hardware: {counts}"]
        lines += [f"Note: {note}." for note in self.notes]
        return "\n".join([*lines, "", "Nothing blocks the build."] if self.builds else lines)

    def to_dict(self) -> dict[str, Any]:
        def entries(findings: list[Finding]) -> list[dict[str, str]]:
            return [vars(finding) | {"advice": finding.advice} for finding in findings]

        nodes = [{"node": p.name, "op_type": p.op_type, "kind": p.kind, "reason": p.reason or None} for p in self.parts]
        findings = {"blocking": entries(self.blocking), "host_layers": entries(self.host_layers)}
        return {"builds": self.builds, **findings, "notes": self.notes, "nodes": nodes}


def forecast(model: ModelWrapper, input_size: Any = None, max_bits: int = pipelines.DEFAULT_MAX_BITS) -> Forecast:
    editor = open_model(model)
    pipelines.run(editor, functools.partial(pipelines.make_static, input_size=input_size), remove_constant_outputs)
    notes, parts = list(editor.notes), _parts(editor)
    pipelines.run(editor, functools.partial(pipelines.convert, max_bits=max_bits), pipelines.streamline)
    reasons: dict[str, str] = {}
    for node, reason in sorted(float_reasons(editor).items(), key=lambda item: item[1].startswith(BYSTANDERS)):
        reasons.setdefault(origin_of(node), reason)
    unlowered = pipelines.lower(editor)
    places, found = place(editor.graph), defaultdict(list)
    for node in places:
        found[origin_of(node)].append(node)
    blocking = {
        node: reasons.get(origin_of(node), "it reads floats") if reads_floats(node) else unlowered.get(node, _NO_LAYER)
        for node, where in places.items()
        if where is Place.BLOCKING
    }
    # Scaling that is there only for another node's sake is not blamed while that node can be.
    blamed = {
        n: why for n, why in blocking.items() if not is_movement(n) and not why.startswith(BYSTANDERS)
    } or blocking
    for origin, part in parts.items():
        nodes = [
            n for n in found.get(origin, ()) if not part.is_layer or is_layer(n) or not reads_floats(n) or n in blamed
        ]
        if culprits := [node for node in nodes if node in blamed]:
            part.kind, part.reason = "blocking", blamed[culprits[0]]
        elif any(places[node] is not Place.HOST for node in nodes):
            part.kind = "integer" if any(places[node] is Place.HARDWARE for node in nodes) else "float"
        elif nodes:
            part.reason = reasons.get(origin, "") if reads_floats(nodes[0]) else unlowered.get(nodes[0], _SEPARATED)
    _inherit(list(parts.values()), [origin in found for origin in parts])
    tables = [part for part in parts.values() if part.op_type == "Gather" and "indices" in part.reason]
    notes += [f"embedding {part.name!r} stays on the host: {part.reason}" for part in tables]
    shuffles = [
        node for node in places if places[node] is Place.HARDWARE and is_op(node, "Transpose") and not _cancels(node)
    ]
    if names := ", ".join(dict.fromkeys(repr(origin_of(node)) for node in shuffles)):
        notes.append(f"data is reordered at {names}; that needs the Shuffle layer of finn-plus or FINN dev")
    return Forecast(list(parts.values()), notes)


def _parts(editor: Editor) -> dict[str, Part]:
    """By origin, which is made unique here."""
    nodes = list(editor.graph)
    varying = downstream(nodes, [node for node in nodes if any(v.is_graph_input() for v in values_read(node))])
    parts: dict[str, Part] = {}
    indices: dict[ir.Node | None, int] = {}
    for node in filter(varying.__contains__, nodes):
        name = origin_of(node)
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
            if not has_nodes[index] and (part.kind != "float"):
                parts[index].kind = "integer"


def _cancels(node: ir.Node) -> bool:
    """Transposes around a pool or pixel padding vanish when FINN's layers are inferred."""
    neighbours = [*(value.producer() for value in values_read(node)), *(reader for reader, _ in node.outputs[0].uses())]
    return any(is_op(neighbour, "MaxPool", "ConvTranspose") for neighbour in neighbours)
