"""The frame rate and the latency of a design, and what its FIFOs are for. docs/timing.md describes the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.nodes import DEFAULT_FIFO_DEPTH
from qonnx_ext.hardware.pipeline import Pipeline, UnknownSchedule
from qonnx_ext.hardware.record import Layer
from qonnx_ext.hardware.stalls import Stalls

__all__ = ["SizedFifo", "Timing", "UnknownSchedule", "timing_of"]

_ONE_FRAME = 1 << 40  # a period after which no frame waits for another
_MAX_SWEEPS = 24


@dataclass(frozen=True)
class SizedFifo:
    writer: Layer | None  # None at the edge of the hardware
    reader: Layer | None
    depth: int
    width: int
    fork: Layer | None  # the layer where this branch parted from one that it waits for

    @property
    def bits(self) -> int:
        return self.depth * self.width


@dataclass(frozen=True)
class Timing:
    cycles: int  # from one frame to the next
    latency: int  # in cycles, from the first word offered to the last word of the first frame
    slowest: Layer
    layer_cycles: Mapping[str, int]  # by the layer's name
    fifos: list[SizedFifo]  # those that have been given a depth


def timing_of(design: Design) -> Timing:
    """Time a design with the FIFO depths that its layers ask for. Where they ask for none, a FIFO is deep enough.

    Raises UnknownSchedule if a layer's schedule is not known.
    """
    pipeline = Pipeline.of(design)
    stages, links = pipeline.stages, pipeline.links
    depths = {index: link.depth for index, link in enumerate(links) if link.depth > DEFAULT_FIFO_DEPTH}
    latency, forks = first_frame(pipeline, depths)
    fifos = []
    for index, depth in depths.items():
        link, fork = links[index], stages[forks[index]].layer if index in forks else None
        fifos.append(
            SizedFifo(stages[link.writer.stage].layer, stages[link.reader.stage].layer, depth, link.width, fork)
        )
    slowest, cycles = pipeline.slowest
    by_name = {stage.layer.name: stage.schedule.cycles for stage in stages if stage.layer and stage.layer.name}
    return Timing(cycles, latency, slowest, by_name, fifos)


def first_frame(pipeline: Pipeline, depths: Mapping[int, int]) -> tuple[int, dict[int, int]]:
    """Return the latency, and for each link that waits for another branch the stage where the two parted."""
    stalls, stages = Stalls(pipeline, _ONE_FRAME, is_cautious=False), set(range(len(pipeline.stages)))
    stalls.settle(stages, stages, max_sweeps=1)
    forks = _awaited_forks(pipeline, [stalls.lateness(link).mean() for link in range(len(pipeline.links))])
    for link, depth in depths.items():
        stalls.limit(link, depth)
    stalls.settle(stages, stages, _MAX_SWEEPS)
    outputs = [index for index, link in enumerate(pipeline.links) if pipeline.stages[link.reader.stage].layer is None]
    return 1 + max(map(stalls.last_read, outputs)), forks


def _awaited_forks(pipeline: Pipeline, lateness: list[float]) -> dict[int, int]:
    """At each join, the inputs wait for the one whose words come latest, and so do the links that lead only to them."""
    writers = [link.writer.stage for link in pipeline.links]
    inputs: list[list[int]] = [[] for _ in pipeline.stages]
    ancestors = [1 << stage for stage in range(len(pipeline.stages))]  # as bits, with the stage itself
    for link, reader in enumerate(each.reader.stage for each in pipeline.links):
        inputs[reader].append(link)
        ancestors[reader] |= ancestors[writers[link]]

    def branch(link: int) -> list[int]:
        """List a link and those before it, up to the last fork or join."""
        links = [link]
        while len(inputs[writer := writers[links[-1]]]) == len(pipeline.stages[writer].schedule.written) == 1:
            links += inputs[writer]
        return links

    forks: dict[int, int] = {}
    for joined in filter(None, inputs):
        latest = max(joined, key=lateness.__getitem__)
        for link in joined:
            if link != latest and (shared := ancestors[writers[link]] & ancestors[writers[latest]]):
                forks |= dict.fromkeys(branch(link), shared.bit_length() - 1)
    return forks
