"""The ways in which one layer can be built for a frame rate: its foldings, each in all of its implementations."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from qonnx_ext.hardware.boards import Fpga
from qonnx_ext.hardware.fabric import Fabric, Resources
from qonnx_ext.hardware.fifos import LEAST_DEPTH
from qonnx_ext.hardware.folding import Unit
from qonnx_ext.hardware.layers.converter import converter_cycles, converter_resources
from qonnx_ext.hardware.layers.fifo import fifo_resources
from qonnx_ext.hardware.record import Folding, Layer, Settings, Tensor
from qonnx_ext.targets import MAX_WORD_BITS, Target

Words = tuple[int, ...]

# More parallelism than the rate needs can spare a width converter, or fill a memory's words. So much is tried:
_SPARE_FACTOR, _ALWAYS_TRIED = 4, 16
_FORBIDDEN = 1e9  # the LUTs that a width converter is taken to cost if it is too slow or cannot be built


@dataclass(frozen=True)
class Scope:
    """What a design is searched for, and what the user's configuration allows."""

    fpga: Fpga
    target: Target
    max_weight_bits: int  # FINN's `mvau_wwidth_max`
    relaxes: bool = True  # whether a layer that misses the rate sets it for the others
    has_driver: bool = False  # which can load weights into URAM
    keeps_styles: bool = False  # since a folding file knows the layers by them
    fixed: Mapping[str, Folding] = field(default_factory=dict)  # the user's folding, by the layer's name

    @functools.cached_property
    def fabric(self) -> Fabric:
        return self.fpga.fabric

    def shallow_fifo(self, width: int) -> Resources:
        return fifo_resources(self.fabric, LEAST_DEPTH, width, self.target.has_xilinx_fifos)


class Converters:
    """Prices the width converter that a stream needs, with the second FIFO that comes with it."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.between = functools.cache(self._between)
        self._table = functools.cache(self._tabulate)

    def luts(self, bits: int, words_in: Words, words_out: Words, allowed_cycles: int) -> np.ndarray:
        """Give the LUTs for each pair of these numbers of words, in which a frame of so many bits may move."""
        luts, cycles = self._table(bits, words_in, words_out)
        return np.where(cycles > allowed_cycles, _FORBIDDEN, luts)

    def _tabulate(self, bits: int, words_in: Words, words_out: Words) -> np.ndarray:
        return np.array([[self.between(bits, a, b) for a in words_in] for b in words_out], float).T

    def _between(self, bits: int, words_in: int, words_out: int) -> tuple[float, int]:
        """Return the LUTs and the cycles for a frame of so many bits."""
        if words_in == words_out:
            return 0, 0
        width_in, width_out = bits // words_in, bits // words_out
        resources = converter_resources(self._scope.fabric, width_in, width_out) + self._scope.shallow_fifo(width_out)
        # Where neither width divides the other, Xilinx FINN's is in HLS, and gathers a multiple of both.
        is_too_wide = math.lcm(width_in, width_out) > max(MAX_WORD_BITS, width_in, width_out)
        return _FORBIDDEN if is_too_wide else resources.lut, converter_cycles(words_in, words_out)


@dataclass(frozen=True)
class Candidate:
    unit: Unit
    cycles: int
    resources: Resources  # with a shallow FIFO behind each output


class Shortlist:
    """Candidates, and their figures as arrays. Units that are alike share one."""

    def __init__(self, candidates: list[Candidate]) -> None:
        self.candidates = candidates
        self.costs = np.array([candidate.resources.amounts for candidate in candidates], float)
        self.words = functools.cache(self._words)

    def _words(self, port: int, is_output: bool) -> tuple[Words, np.ndarray]:
        """Return the numbers of words in which the candidates move a frame through a port, and which each has."""
        units = [candidate.unit for candidate in self.candidates]
        words = [unit.layer.output_words(port) if is_output else unit.layers[0].input_words(port) for unit in units]
        distinct, indices = np.unique(words, return_inverse=True)
        return tuple(distinct.tolist()), indices


class Candidates:
    """All ways to build a unit, or any other with the same `likeness`. They are priced as they are asked for."""

    def __init__(self, unit: Unit, scope: Scope, converters: Converters, cycles_of: Callable[[Layer], int]) -> None:
        self._scope, self._converters, self._cycles_of = scope, converters, cycles_of
        working = [folded for styled in _in_each_style(unit, scope) for folded in styled.working(scope.target)]
        fixed = [folded for folded in working if _keeps(folded, scope.fixed)] or working  # the last check mends those
        self.is_fixed = len(fixed) < len(working)
        fixed = [folded for folded in fixed if folded.layer.hazard(scope.fabric) is None] or fixed
        fixed = [folded for folded in fixed if folded.layer.has_usual_folding] or fixed
        most_bits = max(scope.max_weight_bits, min(folded.layer.weight_width() for folded in fixed))
        self._timed = [(self._cycles(each), each) for each in fixed if each.layer.weight_width() <= most_bits]
        self._too_wide = [folded for folded in fixed if folded.layer.weight_width() > most_bits]
        self.fewest_cycles = min(cycles for cycles, _ in self._timed)
        self.most_cycles = max(cycles for cycles, _ in self._timed)
        self._priced = functools.cache(self._price)
        self._shortlist = functools.cache(self._list)

    @property
    def is_capped(self) -> bool:
        """Whether it would be faster without the limit on the width of its weights."""
        return any(self._cycles(folded) < self.fewest_cycles for folded in self._too_wide)

    def within(self, budget: int, loads_weights: bool) -> Shortlist:
        """List the candidates that take at most so many cycles, or else the fastest."""
        allowed = max(budget, self.fewest_cycles)
        fast_enough = {index: unit.lanes for index, (cycles, unit) in enumerate(self._timed) if cycles <= allowed}
        most_lanes = max(_SPARE_FACTOR * min(fast_enough.values()), _ALWAYS_TRIED)
        return self._shortlist(
            tuple(index for index, lanes in fast_enough.items() if lanes <= most_lanes), loads_weights
        )

    def _list(self, indices: tuple[int, ...], loads_weights: bool) -> Shortlist:
        priced = (pair for index in indices for pair in self._priced(index))
        return Shortlist([candidate for candidate, is_loaded in priced if loads_weights or not is_loaded])

    def _price(self, index: int) -> list[tuple[Candidate, bool]]:
        """Give a folding in each of its implementations, and tell whether the driver must then load its weights."""
        (cycles, unit), scope = self._timed[index], self._scope
        fifos = [scope.shallow_fifo(layer.output_width(0)) * len(layer.outputs) for layer in unit.layers]
        around = sum(fifos, Resources(lut=self._inner_conversion(unit)[0]))
        windows = [None] if unit.window is None else implemented(unit.window, scope)
        priced = []
        for layer, window in itertools.product(implemented(unit.layer, scope), windows):
            built = Unit(layer, window)
            resources = sum((each.resources(scope.fabric) for each in built.layers), around)
            priced.append((Candidate(built, cycles, resources), layer.is_writeable and not unit.layer.is_writeable))
        return priced

    def _cycles(self, unit: Unit) -> int:
        return max(self._inner_conversion(unit)[1], *map(self._cycles_of, unit.layers))

    def _inner_conversion(self, unit: Unit) -> tuple[float, int]:
        if unit.window is None:
            return 0, 0
        return self._converters.between(
            unit.window.outputs[0].bits, unit.window.output_words(), unit.layer.input_words()
        )


def likeness(unit: Unit, scope: Scope) -> Hashable:
    """Return all that a unit's candidates depend on. A deep network repeats a few units many times."""

    def of_tensor(tensor: Tensor) -> Hashable:
        values = None if tensor.constant is None else (tensor.live_bits, tensor.is_narrow)
        return tensor.shape, tensor.datatype, values

    def of_layer(layer: Layer) -> Hashable:
        settings = repr(layer.attributes), repr(scope.fixed.get(layer.name))
        return layer.kind, layer.style, settings, *map(of_tensor, layer.inputs + layer.outputs)

    return *map(of_layer, unit.layers), *((reader.kind, reader.inputs[0].shape) for reader in unit.readers)


def _in_each_style(unit: Unit, scope: Scope) -> Iterator[Unit]:
    """A style stays if the user has asked for it, or for something that only it has."""
    is_free = not scope.keeps_styles and not unit.layer.attributes.keys() & {"preferred_impl_style", "resType"}
    styles = unit.layer.styles(scope.fabric, scope.target) if is_free else [unit.layer.style]
    return (replace(unit, layer=replace(unit.layer, style=style)) for style in styles)


def _keeps(unit: Unit, fixed: Mapping[str, Folding]) -> bool:
    wanted = ((layer, name, number) for layer in unit.layers for name, number in fixed.get(layer.name, {}).items())
    return all(layer.folding.get(name, number) == number for layer, name, number in wanted)


def implemented(layer: Layer, scope: Scope) -> list[Layer]:
    """Give the layer in each combination of its alternatives. An attribute that it already has is the user's."""

    def is_open(alternatives: list[Settings]) -> bool:
        return all(layer.attributes.keys().isdisjoint(settings) for settings in alternatives)

    combinations = itertools.product(*filter(is_open, layer.alternatives(scope.fabric)))
    return [functools.reduce(Layer.folded, combination, layer) for combination in combinations]
