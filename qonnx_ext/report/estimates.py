"""The figures of a design, under the names that its layers have in the user's file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.graph import build_folder
from qonnx_ext.graph.values import origin_of
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.fabric import NOTHING
from qonnx_ext.hardware.nodes import without_style
from qonnx_ext.hardware.record import Layer
from qonnx_ext.hardware.resources import CAVEAT, Usage
from qonnx_ext.hardware.timing import UnknownSchedule, timing_of

_ON_SPEED = "Speed is by a model of each layer's cycles, without the time of the host and the DMAs."
_DEEP_FIFO = 32  # words. Up to this, a FIFO is a shift register of one LUT a bit


@dataclass(frozen=True)
class LayerEstimate:
    name: str  # FINN's, by which a folding file knows it
    op_type: str
    node: str  # in the user's file
    folding: dict[str, int]
    cycles: int
    resources: dict[str, int]
    is_reasoned: bool  # whether its resources rest on no synthesis results

    @property
    def kind(self) -> str:
        return without_style(self.op_type)


@dataclass(frozen=True)
class DeepFifo:
    """A FIFO that takes memory. Its neighbours go by FINN's name and, in brackets, their node in the user's file."""

    writer: str
    reader: str
    depth: int
    width: int
    waits_for: str | None  # the fork whose other branch is slower


@dataclass(frozen=True)
class Estimates:
    usage: Usage
    layers: list[LayerEstimate]
    fps: float
    latency_ns: float
    slowest: LayerEstimate  # it may be a width converter, which FINN has yet to insert
    deep_fifos: list[DeepFifo]
    on_speed: str  # how the speed was found

    @property
    def resources(self) -> dict[str, int]:
        """Those of the whole design."""
        return self.usage.total.to_dict()

    @property
    def beside_layers(self) -> dict[str, dict[str, int]]:
        """The resources of what FINN adds around the layers."""
        usage = self.usage
        return {
            "fifos": usage.fifos.to_dict(),
            "converters": usage.converters.to_dict(),
            "shell": usage.shell.to_dict(),
        }

    @property
    def caveat(self) -> str:
        """Say what the figures rest on, and what they leave out."""
        return f"{CAVEAT} {self.on_speed}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "resources": self.resources,
            "beside_layers": self.beside_layers,
            "fps": self.fps,
            "latency_ns": self.latency_ns,
            "slowest_layer": asdict(self.slowest),
            "layers": [asdict(layer) for layer in self.layers],
            "deep_fifos": [asdict(fifo) for fifo in self.deep_fifos],
            "left_out": self.caveat,
        }


def estimate(design: Design, usage: Usage, partition: ModelWrapper, folder: Path, clock_ns: float) -> Estimates:
    """Work out the figures of a design. `partition` is the model that it began as."""
    origins, reasoned = _origins(design, partition), set(usage.reasoned)

    def figures(layer: Layer, cycles: int) -> LayerEstimate:
        return LayerEstimate(
            name=layer.name or layer.kind,
            op_type=f"{layer.kind}_{layer.style}" if layer.style else layer.kind,
            node=origins.get(layer.outputs[0].name, layer.origin),
            folding={name: layer.attributes[name] for name in ("PE", "SIMD") if name in layer.attributes},
            cycles=int(cycles),
            resources=usage.layers.get(layer.name, NOTHING).to_dict(),
            is_reasoned=layer.name in reasoned,
        )

    def label(layer: Layer | None) -> str:
        return "the DMA" if layer is None else "{0.name} ({0.node})".format(figures(layer, 0))

    try:
        timing = timing_of(design)
    except UnknownSchedule as unknown:
        cycles, speed = _finns_report(folder, "layer_cycles"), _finns_report(folder, "network_performance")
        layers = [figures(layer, cycles.get(layer.name, 0)) for layer in design.layers]
        fps, latency_ns = speed["estimated_throughput_fps"], speed["estimated_latency_ns"]
        on_speed = f"Speed is by FINN's formulas, which can be far too high, since {unknown}."
        return Estimates(usage, layers, fps, latency_ns, max(layers, key=lambda layer: layer.cycles), [], on_speed)
    return Estimates(
        usage=usage,
        layers=[figures(layer, timing.layer_cycles.get(layer.name, 0)) for layer in design.layers],
        fps=1e9 / clock_ns / timing.cycles,
        latency_ns=timing.latency * clock_ns,
        slowest=figures(timing.slowest, timing.cycles),
        deep_fifos=[
            DeepFifo(
                label(fifo.writer), label(fifo.reader), fifo.depth, fifo.width, label(fifo.fork) if fifo.fork else None
            )
            for fifo in sorted(timing.fifos, key=lambda fifo: -fifo.bits)
            if fifo.depth > _DEEP_FIFO
        ],
        on_speed=_ON_SPEED,
    )


def _finns_report(folder: Path, topic: str) -> Any:
    return json.loads((folder / build_folder.estimate_report(topic)).read_bytes())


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
