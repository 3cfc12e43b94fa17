"""FINN's estimates for a build, under the names that the layers have in the user's file."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.finn.boards import RESOURCES
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.labels import ORIGIN_KEY, origin_of

LEFT_OUT = (
    "Fit and speed are FINN's formulas, not synthesis. They leave out FIFOs, width converters, DMA and the "
    "board's shell, all time on the host, and whether the clock is met."
)


@dataclass(frozen=True)
class LayerEstimate:
    name: str  # FINN's, by which a folding file knows it
    op_type: str
    node: str  # in the user's file
    folding: dict[str, int]
    cycles: int
    resources: dict[str, int]


@dataclass(frozen=True)
class Estimates:
    layers: list[LayerEstimate]
    fps: float
    latency_ns: float

    @property
    def resources(self) -> dict[str, int]:
        return {resource: sum(layer.resources[resource] for layer in self.layers) for resource in RESOURCES}

    @property
    def slowest(self) -> LayerEstimate:
        return max(self.layers, key=lambda layer: layer.cycles)

    @property
    def uncounted(self) -> list[LayerEstimate]:
        """The layers for which FINN has no formula, and so reports nothing."""
        return [layer for layer in self.layers if not any(layer.resources.values())]


def read_estimates(folder: Path, final: ModelWrapper, partition: ModelWrapper) -> Estimates:
    """`final` is the model that FINN reported on, and `partition` the one that it began as."""

    def report(name: str) -> Any:
        return json.loads((folder / build_folder.estimate_report(name)).read_bytes())

    cycles, resources, speed = report("layer_cycles"), report("layer_resources"), report("network_performance")
    origins = _origins(final, partition)
    layers = [
        LayerEstimate(
            name=node.name,
            op_type=node.op_type,
            node=origins[node.output[0]],
            folding={found.name: found.i for found in node.attribute if found.name in ("PE", "SIMD")},
            cycles=int(cycles.get(node.name, 0)),
            resources={resource: round(resources.get(node.name, {}).get(resource, 0)) for resource in RESOURCES},
        )
        for node in final.graph.node
    ]
    return Estimates(layers, speed["estimated_throughput_fps"], speed["estimated_latency_ns"])


def _origins(final: ModelWrapper, partition: ModelWrapper) -> dict[str, str]:
    """By output. FINN makes a chain of new layers of a Shuffle, of which only the last gives a known tensor."""
    origins = {node.output[0]: origin_of(node) for node in partition.graph.node}
    for node in reversed(final.graph.node):
        if _has_origin(node) or node.output[0] not in origins:
            origins[node.output[0]] = origin_of(node)
        origins.setdefault(node.input[0], origins[node.output[0]])
    return origins


def _has_origin(node: onnx.NodeProto) -> bool:
    return any(entry.key == ORIGIN_KEY for entry in node.metadata_props)
