"""The figures of a design, under the names that its layers have in the user's file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.finn.boards import RESOURCES
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.labels import origin_of
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.nodes import without_style

_LEFT_OUT = (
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

    @property
    def kind(self) -> str:
        return without_style(self.op_type)


@dataclass(frozen=True)
class Estimates:
    layers: list[LayerEstimate]
    fps: float
    latency_ns: float

    @property
    def resources(self) -> dict[str, int]:
        return {name: sum(layer.resources[name] for layer in self.layers) for name in RESOURCES}

    @property
    def slowest(self) -> LayerEstimate:
        return max(self.layers, key=lambda layer: layer.cycles)

    @property
    def caveat(self) -> str:
        """Say what the figures leave out."""
        uncounted = sum(not any(layer.resources.values()) for layer in self.layers)
        share = f"{uncounted} of the {len(self.layers)} hardware layers"
        return f"{_LEFT_OUT} FINN counts no resources at all for {share}." if uncounted else _LEFT_OUT

    def to_dict(self) -> dict[str, Any]:
        return {
            "resources": self.resources,
            "fps": self.fps,
            "latency_ns": self.latency_ns,
            "slowest_layer": asdict(self.slowest),
            "layers": [asdict(layer) for layer in self.layers],
            "left_out": _LEFT_OUT,
        }


def read_estimates(folder: Path, design: Design, partition: ModelWrapper) -> Estimates:
    """Read FINN's reports on a design. `partition` is the model that the design began as."""
    cycles, resources, speed = (
        json.loads((folder / build_folder.estimate_report(topic)).read_bytes())
        for topic in ("layer_cycles", "layer_resources", "network_performance")
    )
    origins = _origins(design, partition)
    layers = [
        LayerEstimate(
            name=layer.name,
            op_type=f"{layer.kind}_{layer.style}" if layer.style else layer.kind,
            node=origins[layer.outputs[0].name],
            folding={name: layer.attributes[name] for name in ("PE", "SIMD") if name in layer.attributes},
            cycles=int(cycles.get(layer.name, 0)),
            resources={name: round(resources.get(layer.name, {}).get(name, 0)) for name in RESOURCES},
        )
        for layer in design.layers
    ]
    return Estimates(layers, speed["estimated_throughput_fps"], speed["estimated_latency_ns"])


def _origins(design: Design, partition: ModelWrapper) -> dict[str, str]:
    """Give each layer's node in the user's file, by the layer's output.

    A layer that FINN has added has no origin. It takes that of its output in the partition, or else of its reader.
    """
    origins = {node.output[0]: origin_of(node) for node in partition.graph.node}
    for layer in reversed(design.layers):
        output = layer.outputs[0].name
        if layer.origin != layer.name or output not in origins:
            origins[output] = layer.origin
        origins.setdefault(layer.inputs[0].name, origins[output])
    return origins
