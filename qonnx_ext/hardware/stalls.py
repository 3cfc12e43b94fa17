"""How long each stage of a pipeline has waited by each point of its frame.

An event happens at its cycle on its stage's own clock plus the stage's *stall* by then, which never falls. Two rules
tie the stalls together: a word is written before it is needed, and it has room only once an earlier one is taken.
Frames follow each other every `period` cycles, so the stalls of one frame say all.

A long stream is followed in packets of words, so the work does not grow with the size of a frame.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Set
from dataclasses import dataclass

import numpy as np

from qonnx_ext.hardware.pipeline import Link, Pipeline
from qonnx_ext.hardware.schedule import Schedule

_PACKETS = 2048, 8192  # the least and the most packets of a frame, where it has more words than that
_PORT_WORDS = 2  # what the registers at a port of an HLS layer hold
_FIFO_CYCLES = 2  # until a FIFO shows a word that has come, or the room that one has left


@dataclass(frozen=True)
class _Events:
    """One event of a stage for each packet of a link."""

    stage: int
    marks: np.ndarray  # indices into the stage's stalls
    cycles: np.ndarray  # when they happen without a stall

    def at(self, packets: np.ndarray, later: np.ndarray | int) -> _Events:
        return _Events(self.stage, self.marks[packets], self.cycles[packets] + later)


@dataclass(frozen=True)
class _Packets:
    """What happens to the packets of a link."""

    last_words: np.ndarray
    held: int  # the words that fit beside those in the FIFO
    claimed: _Events  # its first word needs room
    arrived: _Events  # its last word has reached the reader
    needed: _Events  # the reader needs its first word
    freed: _Events  # the writer sees that its last word is taken


@dataclass(frozen=True)
class _Rule:
    """Events of a stage that wait for events of another."""

    awaited_stage: int
    awaited_marks: np.ndarray
    marks: np.ndarray
    lead: np.ndarray  # by how much the stall here must exceed the one there

    @classmethod
    def of(cls, events: _Events, awaited: _Events) -> _Rule:
        return cls(awaited.stage, awaited.marks, events.marks, awaited.cycles - events.cycles)


class Stalls:
    def __init__(self, pipeline: Pipeline, period: int, is_cautious: bool = True) -> None:
        """Start without stalls, and with FIFOs of any depth.

        If cautious, no rule is weaker than in the hardware. Otherwise the rules are as near to it as can be: only each
        packet's last word is followed, and an HLS pipeline holds words, as it does unless it is stalled.
        """
        self.pipeline, self.period = pipeline, period
        schedules = [stage.schedule for stage in pipeline.stages]
        cycles = [_own_cycles(link, schedules, is_cautious) for link in pipeline.links]
        cycles_of_stage: list[list[np.ndarray]] = [[] for _ in schedules]
        for link, (_, claimed, written, needed, taken) in zip(pipeline.links, cycles):
            cycles_of_stage[link.writer.stage] += [claimed, written]
            cycles_of_stage[link.reader.stage] += [needed, taken % schedules[link.reader.stage].iterations]
        # A stage's stall is kept only at its *marks*, the cycles at which it has an event.
        marks = [np.unique(np.concatenate(own)) for own in cycles_of_stage]

        def events(stage: int, own: np.ndarray, later: int = 0) -> _Events:
            frames, own = np.divmod(own, schedules[stage].iterations)
            return _Events(stage, np.searchsorted(marks[stage], own), own + frames * period + later)

        self._slack = [period - schedule.cycles for schedule in schedules]
        self.of_stage = {stage: np.zeros_like(own) for stage, own in enumerate(marks)}  # a stall for each mark
        self._marks = marks
        self._packets: list[_Packets] = []
        self._rules: list[dict[int, _Rule]] = [{} for _ in schedules]  # of each stage, by link
        self._neighbours: list[set[int]] = [set() for _ in schedules]
        for index, (link, (last_words, claimed, written, needed, taken)) in enumerate(zip(pipeline.links, cycles)):
            writer, reader = link.writer.stage, link.reader.stage
            held, room_delay = _room(schedules[writer], schedules[reader], is_cautious)
            arrived = events(writer, written, later=schedules[writer].delay + _FIFO_CYCLES)
            freed = events(reader, taken, later=room_delay)
            self._packets.append(
                _Packets(last_words, held, events(writer, claimed), arrived, events(reader, needed), freed)
            )
            self._rules[reader][index] = _Rule.of(self._packets[index].needed, arrived)
            self._neighbours[writer].add(reader)
            self._neighbours[reader].add(writer)

    def spread(self) -> None:
        """Stall each stage evenly, so that its work fills the period."""
        for index, stage in enumerate(self.pipeline.stages):
            self.of_stage[index] = self._marks[index] * self._slack[index] // stage.schedule.iterations

    def packet_words(self, link: int) -> int:
        return int(self._packets[link].last_words[0]) + 1

    def limit(self, link: int, depth: int) -> None:
        """Add the rule that a FIFO holds at most so many words, in place of an earlier one."""
        packets, words = self._packets[link], self.pipeline.links[link].words
        frames, in_the_way = np.divmod(packets.last_words - depth - packets.held, words)
        freed = packets.freed.at(in_the_way // self.packet_words(link), later=frames * self.period)
        self._rules[packets.claimed.stage][link] = _Rule.of(packets.claimed, freed)

    def peak(self, link: int) -> int:
        """Return the least depth of a FIFO with which the present stalls obey its rule."""
        packets, words = self._packets[link], self.pipeline.links[link].words
        claimed, freed = self._times(packets.claimed), self._times(packets.freed)
        frames = (claimed - freed[0]) // self.period
        last_freed = packets.last_words[np.searchsorted(freed, claimed - frames * self.period, "right") - 1]
        return int((packets.last_words - last_freed - frames * words).max()) - packets.held

    def lateness(self, link: int) -> np.ndarray:
        """Return how long after it is needed each packet arrives. The rule holds if that is nowhere above 0."""
        return self._times(self._packets[link].arrived) - self._times(self._packets[link].needed)

    def last_read(self, link: int) -> int:
        return int(self._times(self._packets[link].needed)[-1])

    def shift(self, stages: Collection[int], cycles: int) -> None:
        for stage in stages:
            self.of_stage[stage] = self.of_stage[stage] + cycles

    def settle(self, stages: Set[int], changed: Collection[int], max_sweeps: int) -> bool:
        """Raise the stalls of these stages until all rules among them hold, and tell whether so many sweeps did it.

        If the FIFOs are too shallow for the period, the stalls rise for ever.
        """
        order, pending = sorted(stages), set(changed)
        for _ in range(max_sweeps):
            for stage in (*order, *reversed(order)):
                if stage in pending:
                    pending.remove(stage)
                    if self._obey_rules(stage, stages):
                        pending |= self._neighbours[stage] & stages
            if not pending:
                return True
        return False

    def _obey_rules(self, stage: int, among: Set[int]) -> bool:
        """Raise one stage's stalls as far as its rules ask, and tell whether any rose."""
        stalls = self.of_stage[stage].copy()
        for rule in self._rules[stage].values():
            if rule.awaited_stage in among:
                awaited = self.of_stage[rule.awaited_stage][rule.awaited_marks]
                # Of packets that share a mark, the last is assigned last, and it waits longest.
                stalls[rule.marks] = np.maximum(stalls[rule.marks], awaited + rule.lead)
        if np.array_equal(stalls, self.of_stage[stage]):
            return False
        stalls = np.maximum.accumulate(stalls)
        self.of_stage[stage] = np.maximum(stalls, stalls[-1] - self._slack[stage])  # the frame before has ended
        return True

    def _times(self, events: _Events) -> np.ndarray:
        return events.cycles + self.of_stage[events.stage][events.marks]


def _room(writer: Schedule, reader: Schedule, is_cautious: bool) -> tuple[int, int]:
    """Return the words that fit beside those in a FIFO, and the cycles until the writer can use a freed place."""
    if is_cautious:  # the registers at an HLS output count as no room, but they make up for the FIFO's delay
        return writer.holds, 0 if writer.stages else _FIFO_CYCLES
    registers = sum(_PORT_WORDS for end in (writer, reader) if end.stages)
    under_way = 0 if writer.holds else writer.delay  # a word needs its place only when it has reached the port
    return writer.holds + registers, _FIFO_CYCLES - under_way


def _own_cycles(link: Link, schedules: list[Schedule], is_cautious: bool) -> tuple[np.ndarray, ...]:
    """Return the last word of each packet, and when the packet is claimed, written, needed and taken."""
    # A FIFO gets deeper by a few packets. For the fewest bits from a total of packets, each link's go by this root.
    packets = int(np.clip(2 * math.sqrt(link.words * link.width), *_PACKETS))
    packet_words = -(-link.words // packets)
    first_words = np.arange(0, link.words, packet_words)
    last_words = np.minimum(first_words + packet_words, link.words) - 1
    first_words = first_words if is_cautious else last_words
    written, reader = schedules[link.writer.stage].written[link.writer.position], schedules[link.reader.stage]
    needed, taken = reader.needed[link.reader.position], (reader.taken or reader.needed)[link.reader.position]
    return last_words, written(first_words), written(last_words), needed(first_words), taken(last_words)
