"""FIFO depths with which a design cannot deadlock and runs at its full rate. docs/timing.md has the argument.

Stalls that obey all rules are a proof: hardware that acts as soon as it can is never later than they are. So the
depths are the peaks of such stalls, and all else here only looks for stalls whose peaks are low.
"""

from __future__ import annotations

import graphlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from qonnx_ext.errors import InternalError
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.nodes import DEFAULT_FIFO_DEPTH
from qonnx_ext.hardware.pipeline import Pipeline, Stage
from qonnx_ext.hardware.stalls import Stalls

LEAST_DEPTH = 5  # what finn-plus's FIFO holds whatever its depth

_MAX_HLS_STAGES = 16  # of an integer pipeline. A float pipeline may have twice its likely depth
_SPARE_CYCLES = 0.004  # the share that a sizing adds to the cycles of a frame, since the last bit of rate is dear
_LOST_CYCLES = 0.008  # the same at most, where the HLS pipelines are shallower than was sized for
_MAX_SECTION = 32  # stages that are sized together
_MAX_SWEEPS = 5  # after which a depth is taken to be too small
_NEAR_ENOUGH = 1.125  # a depth that works, to one that does not

Group = frozenset[int]  # stages whose stalls obey all rules among them, so that they can only be shifted together


def with_sized_fifos(design: Design) -> Design:
    """Return the design with our depth at every port. Raises UnknownSchedule if a layer's schedule is not known."""
    pipeline = Pipeline.of(design)
    return with_depths(design, pipeline, dict(enumerate(size_fifos(pipeline))))


def with_depths(design: Design, pipeline: Pipeline, depths: Mapping[int, int]) -> Design:
    """Put the depths of these links into `outFIFODepths` and `inFIFODepths` of the layers at their ends."""
    inputs = [[DEFAULT_FIFO_DEPTH] * len(layer.inputs) for layer in design.layers]
    outputs = [[DEFAULT_FIFO_DEPTH] * len(layer.outputs) for layer in design.layers]
    for index, link in enumerate(pipeline.links):
        for port, lists in ((link.writer.port, outputs), (link.reader.port, inputs)):
            if port is not None:
                lists[port.layer][port.position] = depths.get(index, port.depth)
    layers = [
        replace(layer, attributes={**layer.attributes, "inFIFODepths": before, "outFIFODepths": behind})
        for layer, before, behind in zip(design.layers, inputs, outputs)
    ]
    return Design(tuple(layers))


def size_fifos(pipeline: Pipeline) -> list[int]:
    """Return a depth for each link."""
    depths, period = [LEAST_DEPTH] * len(pipeline.links), math.inf
    for case in _with_each_hls_depth(pipeline):
        # What works for deep pipelines works for shallow ones, but they restart sooner, and so may allow a higher rate.
        if period > case.cycles * (1 + _LOST_CYCLES):
            period = int(case.cycles * (1 + _SPARE_CYCLES))
            depths = _Sizing(case, period).depths(floors=depths)
    return depths


def _with_each_hls_depth(pipeline: Pipeline) -> Iterator[Pipeline]:
    """Give the pipeline with the deepest HLS layers that are sized for, and then with ever shallower ones."""

    def with_depth(stage: Stage, hls_stages: int) -> Stage:
        return replace(stage, schedule=replace(stage.schedule, stages=hls_stages)) if stage.schedule.stages else stage

    deepest = [with_depth(stage, max(_MAX_HLS_STAGES, 2 * stage.schedule.stages)) for stage in pipeline.stages]
    yield Pipeline(deepest, pipeline.links)
    for hls_stages in range(_MAX_HLS_STAGES, 0, -1):
        yield Pipeline([with_depth(stage, hls_stages) for stage in pipeline.stages], pipeline.links)


class _Sizing:
    """Limits one FIFO after the other, first those where a cycle of waiting costs the most bits.

    A FIFO without a limit lets its two sides run at any distance, so a trial depth only concerns the stages that
    limited FIFOs tie to it. To keep that group small, the FIFOs between sections are never limited.
    """

    def __init__(self, pipeline: Pipeline, period: int) -> None:
        self.links, self.stalls = pipeline.links, Stalls(pipeline, period)
        self.stalls.spread()  # even streams need the least room
        self.writers = [link.writer.stage for link in self.links]
        self.readers = [link.reader.stage for link in self.links]
        self.group_of = [Group([stage]) for stage in range(len(pipeline.stages))]
        self.inputs: list[list[int]] = [[] for _ in pipeline.stages]
        self.outputs: list[list[int]] = [[] for _ in pipeline.stages]
        for link, (writer, reader) in enumerate(zip(self.writers, self.readers)):
            self.outputs[writer].append(link)
            self.inputs[reader].append(link)

    def depths(self, floors: list[int]) -> list[int]:
        for section in self._sections():
            inner = [link for stage in sorted(section) for link in self.inputs[stage] if self.writers[link] in section]
            for link in sorted(inner, key=self._bits_a_frame, reverse=True):
                self._shrink(link, self._tie(link, section), floors[link])
        self._line_up(set(self.group_of))
        if any(self.stalls.lateness(link).max() > 0 for link in range(len(self.links))):
            raise InternalError("the FIFOs were sized for a word that is read before it is written")
        return [max(floor, self.stalls.peak(link)) for link, floor in enumerate(floors)]

    def _bits_a_frame(self, link: int) -> int:
        return self.links[link].words * self.links[link].width

    def _sections(self) -> Iterator[set[int]]:
        """Cut the stages, in an order that has each as late as can be, where the fewest bits cross."""
        to_the_end = [0] * len(self.group_of)
        for writer, reader in zip(reversed(self.writers), reversed(self.readers)):
            to_the_end[writer] = max(to_the_end[writer], to_the_end[reader] + 1)
        order = sorted(range(len(to_the_end)), key=to_the_end.__getitem__, reverse=True)
        gains = (
            sum(map(self._bits_a_frame, self.outputs[stage])) - sum(map(self._bits_a_frame, self.inputs[stage]))
            for stage in order
        )
        crossing, start = list(itertools.accumulate(gains, initial=0)), 0
        while len(order) - start > _MAX_SECTION:
            end = min(range(start + _MAX_SECTION // 2, start + _MAX_SECTION), key=crossing.__getitem__)
            yield set(order[start:end])
            start = end
        yield set(order[start:])

    def _tie(self, link: int, section: set[int]) -> Group:
        """Make one group of the two ends of a link, and of all that lies on another way between them."""

        def reached(start: int, links_of: list[list[int]], far_ends: list[int]) -> set[Group]:
            found, pending = {self.group_of[start]}, [self.group_of[start]]
            while pending:
                neighbours = {far_ends[each] for stage in pending.pop() for each in links_of[stage]}
                new = {self.group_of[stage] for stage in neighbours & section} - found
                found |= new
                pending += new
            return found

        groups = reached(self.writers[link], self.outputs, self.readers)
        groups &= reached(self.readers[link], self.inputs, self.writers)
        self._line_up(groups)
        merged = Group().union(*groups)
        for stage in merged:
            self.group_of[stage] = merged
        return merged

    def _line_up(self, groups: set[Group]) -> None:
        """Shift each group to start as soon as its words come. One that reads none starts as late as it can."""
        inputs: dict[Group, list[int]] = {group: [] for group in groups}
        outputs: dict[Group, list[int]] = {group: [] for group in groups}
        for link in (link for group in groups for stage in group for link in self.inputs[stage]):
            source, target = self.group_of[self.writers[link]], self.group_of[self.readers[link]]
            if source is not target and source in groups:
                outputs[source].append(link)
                inputs[target].append(link)

        def lateness(links: list[int]) -> int:
            return max((int(self.stalls.lateness(link).max()) for link in links), default=0)

        sources = {group: [self.group_of[self.writers[link]] for link in links] for group, links in inputs.items()}
        for group in graphlib.TopologicalSorter(sources).static_order():
            self.stalls.shift(group, lateness(inputs[group]))
        for group in (group for group in groups if not inputs[group]):
            self.stalls.shift(group, -lateness(outputs[group]))

    def _shrink(self, link: int, group: Group, floor: int) -> None:
        """Limit a FIFO to about the least depth for which stalls are found. The floor mostly does, so it goes first."""
        floor = max(floor, 3 * self.stalls.packet_words(link))  # one being written, one under way and one being read
        if self.stalls.peak(link) > floor and not self._works(link, floor, group):
            too_small = floor
            while (depth := self.stalls.peak(link)) > max(too_small + 1, _NEAR_ENOUGH * too_small):
                trial = max(too_small + 1, math.isqrt(too_small * depth))
                if not self._works(link, trial, group):
                    too_small = trial
        self.stalls.limit(link, max(floor, self.stalls.peak(link)))

    def _works(self, link: int, depth: int, group: Group) -> bool:
        """Look for stalls that suit this depth. If none are found, keep the present ones."""
        before = {stage: self.stalls.of_stage[stage] for stage in group}
        self.stalls.limit(link, depth)
        if self.stalls.settle(group, [self.writers[link]], _MAX_SWEEPS):
            return True
        self.stalls.of_stage.update(before)
        return False
