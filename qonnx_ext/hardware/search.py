"""The search for the design that strains a part least at a frame rate, and for the fastest that fits it.

It works on sketches, whose FIFOs are all shallow. Only a design near the part's limits is judged with its FIFOs sized.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from qonnx_ext.hardware.balancing import Balance, Joint
from qonnx_ext.hardware.boards import TYPICAL_TOTALS
from qonnx_ext.hardware.candidates import Candidate, Candidates, Converters, Scope, likeness
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.fabric import NOTHING, RESOURCES, Resources
from qonnx_ext.hardware.folding import Unit, foldable_units
from qonnx_ext.hardware.record import Layer
from qonnx_ext.hardware.resources import SAFE_SHARES, Usage

_ROOMY = 0.7  # the load below which no FIFOs or margins are expected to make a design tight
_NEAR_ENOUGH = 1.1  # the cycles of a design that fits, to those of one that does not
_WORTH_LOADING = 1.05  # how much a design that is too large anyway must gain from weights in URAM
_LAYERS_A_SECOND = 4000  # about so many are balanced once in a second


@dataclass(frozen=True)
class Point:
    """A design on the frontier of frame rate against resources. Its deep FIFOs are not counted."""

    fps: float
    resources: dict[str, int]
    fits: bool


@dataclass(frozen=True)
class SearchReport:
    """What a search has learnt beside its design."""

    frontier: list[Point]
    limit: str | None  # what caps the rate, if more was asked for than fits or can be reached
    best_fps: float | None  # the best rate that plainly fits, if it was looked for and there is one
    advice: str  # these two as a sentence, if the design is too slow or does not plainly fit
    loaded_by_driver: list[str]  # the nodes of the user's model whose weights the search has put into URAM

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> SearchReport:
        return replace(cls(**stored), frontier=[Point(**point) for point in stored["frontier"]])


@dataclass(frozen=True)
class Sketch:
    chosen: list[Candidate]  # for each unit
    cycles: int
    resources: Resources  # with the shell, the width converters and shallow FIFOs
    hidden: Resources = NOTHING  # what deep FIFOs and the margins for doubt add, as far as is known
    is_judged: bool = False  # whether that is known of this very design

    @property
    def total(self) -> Resources:
        return self.resources + self.hidden


class _Stream(NamedTuple):
    writer: int  # an index into the units
    output: int  # the writer's port
    reader: int
    input: int
    bits: int  # of a frame


class Search:
    """`cycles_of` gives a layer's cycles a frame. `judge` gives the usage of a design as the build will finish it."""

    def __init__(
        self, design: Design, scope: Scope, cycles_of: Callable[[Layer], int], judge: Callable[[Design], Usage]
    ) -> None:
        self._design, self._scope, self._judge = design, scope, judge
        self._units = list(foldable_units(design, scope.target))
        self._converters = Converters(scope)
        alike: dict[Hashable, Candidates] = {}
        self._candidates = []
        for unit in self._units:
            if (key := likeness(unit, scope)) not in alike:
                alike[key] = Candidates(unit, scope, self._converters, cycles_of)
            self._candidates.append(alike[key])
        self._distinct = list(alike.values())
        self._fewest_cycles = max((each.fewest_cycles for each in self._distinct), default=1)
        # A layer that the user has slowed down holds up no other.
        self._relaxed_cycles = max((each.fewest_cycles for each in self._distinct if not each.is_fixed), default=1)
        self._most_cycles = max((each.most_cycles for each in self._distinct), default=1)

        self._streams = list(_streams_between(self._units, design))
        self._shell = scope.fpga.shell(design.streams_to_host)
        self._totals = np.maximum((scope.fpga.totals or TYPICAL_TOTALS).amounts, 1.0)
        self._safe = self._totals * list(SAFE_SHARES.values())
        self._may_load = scope.has_driver and scope.fabric.has_uram
        self._at = functools.cache(self._attempt)

    def explore(self, budget: int | None, hertz: float) -> tuple[Sketch, SearchReport]:
        """Find the design for a budget of cycles a frame, or the fastest that fits. If it falls short, say why."""
        if budget is None or budget < 2 * self._fewest_cycles:  # a converter takes less than twice what its ends do
            self._allow_for_converters()
        if budget is None:
            wanted, best, falls_short = None, self._fastest_that_fits(), False
        else:
            wanted = self._at(budget)
            is_too_large = self._scope.fpga.totals is not None and not self._fits(wanted)
            best = self._fastest_that_fits(too_few=wanted.cycles) if is_too_large else wanted
            falls_short = is_too_large or wanted.cycles > budget
        chosen = wanted or best or self._at(self._most_cycles)
        limit = self._limit(best) if budget is None or falls_short else None
        return chosen, SearchReport(
            frontier=[Point(hertz / each.cycles, each.total.to_dict(), self._fits(each)) for each in self._frontier()],
            limit=limit,
            best_fps=hertz / best.cycles if best and limit else None,
            advice=self._advice(best, limit, hertz) if best is None or falls_short else "",
            loaded_by_driver=self._loaded_by_driver(chosen),
        )

    def design_of(self, sketch: Sketch) -> Design:
        """Give each layer the style and the attributes of its candidate, which may be of another layer like it."""
        built = {}
        for unit, candidate in zip(self._units, sketch.chosen):
            for layer, chosen in zip(unit.layers, candidate.unit.layers):
                built[layer.outputs[0].name] = replace(layer, style=chosen.style, attributes=chosen.attributes)
        return Design(tuple(built.get(layer.outputs[0].name, layer) for layer in self._design.layers))

    def _advice(self, best: Sketch | None, limit: str | None, hertz: float) -> str:
        if best is None:
            return f"no design of this model plainly fits, at any frame rate: the limit is {limit}"
        rate = "rate" if self._scope.fpga.totals is None else "rate that plainly fits"
        return f"the best {rate} is {_rounded_down(hertz / best.cycles)} frames a second: the limit is {limit}"

    def _loaded_by_driver(self, sketch: Sketch) -> list[str]:
        pairs = ((unit.layer, candidate.unit.layer) for unit, candidate in zip(self._units, sketch.chosen))
        return [before.origin for before, after in pairs if after.is_writeable and not before.is_writeable]

    def _allow_for_converters(self) -> None:
        """Raise the fewest cycles to what the width converters between the fastest layers allow."""
        too_few, enough = self._fewest_cycles, self._quick_sketch(self._fewest_cycles, NOTHING).cycles
        while enough > too_few + 1:
            middle = (too_few + enough) // 2
            cycles = self._quick_sketch(middle, NOTHING).cycles
            too_few, enough = (too_few, cycles) if cycles <= middle else (middle, enough)
        if enough > self._fewest_cycles:
            self._fewest_cycles = self._relaxed_cycles = enough

    def _fits(self, sketch: Sketch) -> bool:
        return self._load(sketch) <= 1

    def _attempt(self, budget: int) -> Sketch:
        """Find the design for so many cycles a frame: the first of these attempts that fits, or else the smallest."""
        attempts = [(self._totals, False), (self._safe, False)]  # what is available, and whether URAM may hold weights
        if self._may_load:
            attempts.append((self._safe, True))
        tried: list[tuple[float, Sketch]] = []  # each with a handicap
        hidden = NOTHING
        for available, loads_weights in attempts:
            for _ in range(1 if available is self._totals else 2):  # once more, with what the FIFOs turn out to take
                sketch = self._sketch(budget, available, hidden, loads_weights, self._rounds)
                if self._scope.fpga.totals is None or self._is_roomy(sketch):
                    return sketch
                if self._fits(sketch):
                    hidden = self._judge(self.design_of(sketch)).cautious_total - sketch.resources
                    sketch = replace(sketch, hidden=hidden, is_judged=True)
                if self._fits(sketch):
                    return sketch
                tried.append((_WORTH_LOADING if loads_weights else 1, sketch))
                if not sketch.is_judged:
                    break
            if self._load(sketch) > 2 and not self._may_load:  # no other balance makes up for that
                break
        shares = [handicap * max((each.resources + hidden).amounts / self._totals) for handicap, each in tried]
        return tried[int(np.argmin(shares))][1]

    def _fastest_that_fits(self, too_few: int = 0) -> Sketch | None:
        """Find the design with the fewest cycles that plainly fits, given that `too_few` do not."""
        too_few, hidden = max(too_few, self._fewest_cycles - 1), NOTHING
        while True:
            budget = self._least_budget(too_few, hidden)
            if self._fits(best := self._at(budget)):
                break
            if budget >= self._most_cycles:
                return None
            too_few, hidden = max(budget, int(too_few * _NEAR_ENOUGH)), best.hidden
        # The FIFOs of a design that did not fit may have been unusually large, so look between the two.
        while hidden != NOTHING and (enough := min(budget, best.cycles)) > max(too_few + 1, too_few * _NEAR_ENOUGH):
            middle = max(too_few + 1, math.isqrt(too_few * enough))
            if self._fits(self._at(middle)):
                budget, best = middle, self._at(middle)
            else:
                too_few = middle
        return best

    def _frontier(self) -> Iterator[Sketch]:
        """Give designs from the slowest on, up to the first that exceeds the part. A large design gets fewer."""
        count = int(np.clip(_LAYERS_A_SECOND // (2 * len(self._units) or 1), 3, 12))
        cycles = math.inf
        for budget in np.geomspace(self._most_cycles, self._fewest_cycles, count).round().astype(int).tolist():
            if budget < cycles:
                sketch = self._quick_sketch(budget, NOTHING)
                yield sketch
                cycles = sketch.cycles
                if self._scope.fpga.totals and max(sketch.total.amounts / self._totals) > 1:
                    return

    def _limit(self, best: Sketch | None) -> str:
        """Name what keeps the fastest design that fits from being faster."""
        if best is None or best.cycles > self._fewest_cycles:
            faster = self._quick_sketch(best.cycles - 1, best.hidden) if best else self._at(self._most_cycles)
            loads = faster.total.amounts / self._safe
            if best is None or faster.cycles < best.cycles:
                scarce = [name for name, load in zip(RESOURCES, loads) if load >= min(1, max(loads))]
                return f"the part's {' and '.join(scarce)}"
        unit, slowest = max(zip(self._units, self._candidates), key=lambda pair: pair[1].fewest_cycles)
        if slowest.is_fixed:
            return f"your folding of {_label(unit.layer)}"
        if slowest.is_capped:
            return f"mvau_wwidth_max={self._scope.max_weight_bits}, which holds the SIMD of {_label(unit.layer)}"
        if slowest.fewest_cycles < self._fewest_cycles:
            return f"a width converter, which takes {self._fewest_cycles:,} cycles a frame between the fastest layers"
        return f"{_label(unit.layers[0])}, which takes {slowest.fewest_cycles:,} cycles a frame at its fastest"

    @property
    def _rounds(self) -> int:
        return int(np.clip(_LAYERS_A_SECOND // (2 * len(self._units) or 1), 2, 4))

    def _load(self, sketch: Sketch) -> float:
        """Return how much of the scarcest resource it takes, where 1 is the most that plainly fits."""
        return float(max(sketch.total.amounts / self._safe))

    def _is_roomy(self, sketch: Sketch) -> bool:
        """A FIFO is deep where a branch waits for another, and then holds a frame at most."""
        joins = (layer for layer in self._design.layers if len(layer.streams) > 1)
        waiting_bits = sum(stream.bits for layer in joins for stream in layer.streams)
        _, bram, uram, _ = self._safe
        return self._load(sketch) + waiting_bits / (bram * 18_432 + uram * 36_864) < _ROOMY

    def _least_budget(self, too_few: int, hidden: Resources) -> int:
        """Bisect for the fewest cycles, above `too_few`, at which a sketch fits. If none does, give the most."""
        enough = max(self._most_cycles, too_few + 1)
        if self._fits(self._quick_sketch(too_few + 1, hidden)):
            return too_few + 1
        if not self._fits(self._quick_sketch(enough, hidden)):
            return enough
        while enough > max(too_few + 1, too_few * 1.01):
            middle = max(too_few + 1, math.isqrt(too_few * enough))
            sketch = self._quick_sketch(middle, hidden)
            if self._fits(sketch):
                enough = max(too_few + 1, min(middle, sketch.cycles))
            else:
                too_few = middle
        return enough

    def _quick_sketch(self, budget: int, hidden: Resources) -> Sketch:
        sketch = self._sketch(budget, self._safe, hidden, False, self._rounds // 2)
        if self._may_load and not self._fits(sketch):
            return self._sketch(budget, self._safe, hidden, True, self._rounds // 2)
        return sketch

    def _sketch(self, budget: int, available: np.ndarray, hidden: Resources, loads: bool, rounds: int) -> Sketch:
        if self._scope.relaxes:
            budget = max(budget, self._relaxed_cycles)
        shortlist_of = {each: each.within(budget, loads) for each in self._distinct}
        lists = [shortlist_of[each] for each in self._candidates]
        joints = []
        for writer, output, reader, input_, bits in self._streams:
            words_in, rows = lists[writer].words(output, is_output=True)
            words_out, columns = lists[reader].words(input_, is_output=False)
            allowed = max(budget, self._candidates[writer].fewest_cycles, self._candidates[reader].fewest_cycles)
            luts = self._converters.luts(bits, words_in, words_out, allowed)
            joints.append(Joint(writer, reader, rows, columns, luts))
        balance = Balance([each.costs for each in lists], joints)
        indices = balance.solve(available, np.array((self._shell + hidden).amounts), rounds)
        chosen = [each.candidates[index] for each, index in zip(lists, indices)]
        return self._summed_up(chosen, hidden)

    def _summed_up(self, chosen: list[Candidate], hidden: Resources) -> Sketch:
        resources = sum((candidate.resources for candidate in chosen), self._shell)
        slowest = max((candidate.cycles for candidate in chosen), default=1)
        for writer, output, reader, input_, bits in self._streams:
            words = chosen[writer].unit.layer.output_words(output), chosen[reader].unit.layers[0].input_words(input_)
            luts, cycles = self._converters.between(bits, *words)
            resources, slowest = resources + Resources(lut=luts), max(slowest, cycles)
        return Sketch(chosen, slowest, resources, hidden)


def _streams_between(units: list[Unit], design: Design) -> Iterator[_Stream]:
    """Leave out the streams inside a unit, and those that touch the host or a layer without a record."""
    index_of = {layer.outputs[0].name: index for index, unit in enumerate(units) for layer in unit.layers}
    for stream in design.streams:
        if stream.writer and stream.reader:
            ends = (design.layers[port.layer].outputs[0].name for port in (stream.writer, stream.reader))
            writer, reader = map(index_of.get, ends)
            if writer is not None and reader is not None and writer != reader:
                yield _Stream(writer, stream.writer.position, reader, stream.reader.position, stream.tensor.bits)


def _rounded_down(fps: float) -> str:
    """Write a rate so that it can be asked for."""
    decimals = max(0, 2 - math.floor(math.log10(fps)))
    return f"{math.floor(fps * 10**decimals) / 10**decimals:,.{decimals}f}"


def _label(layer: Layer) -> str:
    """Leave out the layer's own name, which changes with the styles."""
    return f"the {layer.kind} of {layer.origin!r}"
