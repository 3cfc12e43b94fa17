"""When a layer reads and writes each word of a frame, if nothing holds it up.

A layer has a clock of its own, which starts with each frame. The clock stops while the layer waits: for a word that
it needs, or for room for a word that it writes. So a schedule gives both the order of its reads and writes and their
timing. Where the hardware is not known exactly, a word must be *needed* no later and *taken* no earlier than in truth.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

# From the numbers of some words in their frame to cycles of the layer's clock. It never falls as the numbers rise.
Timetable = Callable[[np.ndarray], np.ndarray]

_PORT_REGISTERS = 2  # the cycles that a word spends in the registers at an HLS layer's two ports
_RESTART = 4  # the cycles from the end of a drained HLS loop to its next start


@dataclass(frozen=True)
class Schedule:
    iterations: int  # the cycles of one frame, without a restart
    needed: Sequence[Timetable]  # for each input: the clock does not pass that cycle before the word has come
    written: Sequence[Timetable]  # for each output: nor before the word has room
    taken: Sequence[Timetable] = ()  # when a word leaves its FIFO, if not when needed. Below 0 is the frame before
    latency: int = 0  # the cycles from `written` to the output port, beside those of an HLS pipeline
    holds: int = 0  # the written words that the Verilog surely keeps while the FIFO behind it is full
    stages: int = 0  # the likely depth of the HLS pipeline, which only Vitis decides; 0 for RTL
    restarts: bool = False  # whether the HLS loop ends with the frame, and so drains and starts again

    @property
    def cycles(self) -> int:
        """The cycles from the start of a frame to the start of the next."""
        return self.iterations + (self.stages + _RESTART if self.restarts else 0)

    @property
    def delay(self) -> int:
        """The cycles from `written` to the output port."""
        return self.latency + (self.stages + _PORT_REGISTERS if self.stages else 0)


def loops(*inner: tuple[int, int], step: int = 1, start: int = 0) -> Timetable:
    """Make the timetable of nested loops that move one word in each innermost round.

    The outermost loop takes `step` cycles a round. Each of `inner` is a number of rounds and the cycles of one round.
    """

    def cycles_of(words: np.ndarray) -> np.ndarray:
        cycles = start
        for rounds, cycles_a_round in reversed(inner):
            words, position = np.divmod(words, rounds)
            cycles = cycles + position * cycles_a_round
        return cycles + words * step

    return cycles_of


def repeated(cycles: np.ndarray, step: int) -> Timetable:
    """Make the timetable that has these cycles for its first words, and repeats them every `step` cycles."""
    return lambda words: cycles[words % len(cycles)] + words // len(cycles) * step


EVERY_CYCLE = loops()


def gather_then_give(rounds: int, reads: int, writes: int) -> Schedule:
    """Make the schedule of an HLS layer that, in each round, reads some words and only then writes some."""
    step = reads + writes
    needed, written = loops((reads, 1), step=step), loops((writes, 1), step=step, start=reads)
    return Schedule(rounds * step, [needed], [written], stages=2, restarts=True)
