"""PE and SIMD of each layer: the foldings that work, the cheapest for a frame rate, and the last check."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import is_finn_layer, make_attributes, set_attributes
from qonnx_ext.hardware.design import Design, Port, Stream
from qonnx_ext.hardware.layers.converter import WidthConverter
from qonnx_ext.hardware.record import Folding, Layer, UnknownLayer
from qonnx_ext.targets import Target


@dataclass(frozen=True)
class Unit:
    """What is folded as one: a layer, and the depthwise window generator before it, whose SIMD must be its PE."""

    layer: Layer
    window: Layer | None = None
    readers: tuple[Layer, ...] = ()

    @property
    def layers(self) -> list[Layer]:
        return [self.window, self.layer] if self.window else [self.layer]

    @property
    def folding(self) -> Folding:
        """The layer's folding, with the window generator's `parallel_window`."""
        switches = {name: self.window.folding[name] for name in self.window.switches()} if self.window else {}
        return self.layer.folding | switches

    def folded(self, folding: Folding) -> Unit:
        if self.window is None:
            return Unit(self.layer.folded(folding), None, self.readers)
        switches = {name: folding[name] for name in self.window.switches()}
        layer = self.layer.folded({name: number for name, number in folding.items() if name not in switches})
        return Unit(layer, self.window.folded({"SIMD": layer.pe, **switches}), self.readers)

    def violation(self, target: Target) -> str | None:
        """Name the first constraint that its folding breaks."""
        of_window = self.window.violations(target, [self.layer]) if self.window else ()
        return next(itertools.chain(of_window, self.layer.violations(target, self.readers)), None)

    def foldings(self) -> list[Folding]:
        """List all foldings from the cheapest on. Equal ones are in the order in which FINN's own would reach them."""
        numbers = {name: _divisors(limit) for name, limit in self.layer.limits().items()}
        switches = self.layers[0].switches()
        by_size = sorted(itertools.product(*numbers.values()), key=lambda each: (math.prod(each), each[::-1]))
        return [
            dict(zip([*numbers, *switches], chosen + switched))
            for switched in itertools.product(*switches.values())
            for chosen in by_size
        ]

    def working(self, target: Target) -> Iterator[Unit]:
        """Give the unit in each folding that breaks no constraint, from the cheapest on."""
        return (unit for unit in map(self.folded, self.foldings()) if unit.violation(target) is None)

    def why_unfoldable(self, target: Target) -> str | None:
        """Say what the cheapest and the dearest folding break, if no folding works."""
        if self.violation(target) is None or any(self.working(target)):
            return None
        foldings = self.foldings()
        broken = [self.folded(folding).violation(target) or "" for folding in (foldings[0], foldings[-1])]
        return ", and ".join(dict.fromkeys(broken))


def units_of(design: Design) -> list[Unit]:
    """Group the layers that have a record into units."""
    units, windows = [], {}
    for index, layer in enumerate(design.layers):
        readers = tuple(design.layers[reader] for reader in design.readers[index])
        if layer.is_window_generator and readers and readers[0].reads_depthwise_windows:
            windows[design.readers[index][0]] = layer
        elif not isinstance(layer, UnknownLayer):
            units.append(Unit(layer, windows.get(index), readers))
    return units


def fold_for_cycles(
    editor: Editor, target: Target, cycles: Callable[[ir.Node], int], budget: int, max_weight_bits: int, relaxes: bool
) -> None:
    """Give each layer its cheapest folding within a budget of cycles a frame, or else its fastest.

    `cycles` is FINN's own count, for the layers without a schedule. `max_weight_bits` is FINN's
    `mvau_wwidth_max`. With `relaxes`, a layer that misses the budget sets it for the others.
    """
    nodes = _nodes_by_output(editor)

    def cycles_of(layer: Layer) -> int:
        return layer.cycles() or cycles(_folded_copy(nodes[layer.outputs[0].name], layer.folding))

    def timed_foldings(unit: Unit) -> list[tuple[int, Unit]]:
        """List the foldings that work with their cycles, up to the first within the budget."""
        timed: list[tuple[int, Unit]] = []
        for folded in _within_weight_width(unit, target, max_weight_bits):
            timed.append((max(map(cycles_of, folded.layers)), folded))
            if timed[-1][0] <= budget:
                break
        return timed

    units = list(_foldable_units(editor, target))
    timings = [timed_foldings(unit) for unit in units]
    fewest_cycles = [min(count for count, _ in timed) for timed in timings]
    slowest = max(fewest_cycles, default=0)
    allowed = [max(budget, slowest if relaxes else fewest) for fewest in fewest_cycles]
    chosen = [next(unit for count, unit in timed if count <= most) for timed, most in zip(timings, allowed)]

    @functools.cache
    def choices(index: int) -> list[Unit]:
        working = _within_weight_width(units[index], target, max_weight_bits)
        return [unit for unit in working if max(map(cycles_of, unit.layers)) <= allowed[index]]

    _speed_up_converters(Design.of(editor.graph), chosen, choices, allowed)
    for layer in (layer for unit in chosen for layer in unit.layers):
        set_attributes(nodes[layer.outputs[0].name], layer.folding | {"cycles_estimate": cycles_of(layer)})


def _speed_up_converters(
    design: Design, chosen: list[Unit], choices: Callable[[int], list[Unit]], allowed: list[int]
) -> None:
    """Replace chosen units where the width converter between two of them would be slower than they may be.

    That happens only where neither width divides the other. A unit only ever moves on to a dearer choice.
    """
    unit_of = {layer.outputs[0].name: index for index, unit in enumerate(chosen) for layer in unit.layers}

    def index_at(port: Port | None) -> int | None:
        return None if port is None else unit_of.get(design.layers[port.layer].outputs[0].name)

    def converter_cycles(stream: Stream, writer: Unit, reader: Unit) -> int:
        assert stream.writer and stream.reader
        words_in = writer.layer.output_words(stream.writer.position)
        words_out = reader.layers[0].input_words(stream.reader.position)
        return WidthConverter.between(stream.tensor, words_in, words_out).schedule().cycles

    def onwards(index: int) -> list[Unit]:
        return list(itertools.dropwhile(lambda unit: unit.folding != chosen[index].folding, choices(index)))

    is_settled = False
    while not is_settled:
        is_settled = True
        for stream in design.streams:
            writer, reader = index_at(stream.writer), index_at(stream.reader)
            if writer is None or reader is None or writer == reader:
                continue
            most = max(allowed[writer], allowed[reader])
            if converter_cycles(stream, chosen[writer], chosen[reader]) > most:
                pairs = sorted(itertools.product(onwards(writer), onwards(reader)), key=_lanes)
                if fast := next((pair for pair in pairs if converter_cycles(stream, *pair) <= most), None):
                    chosen[writer], chosen[reader] = fast
                    is_settled = False


def _lanes(units: Iterable[Unit]) -> int:
    return sum(unit.layer.pe * unit.layer.simd for unit in units)


def hold_to_constraints(editor: Editor, target: Target) -> list[str]:
    """Give a layer that breaks a constraint the nearest folding that works and is no slower. Return what changed."""
    nodes, changes = _nodes_by_output(editor), []
    for unit in _foldable_units(editor, target):
        present, limits = unit.folding, unit.layer.limits()
        for name, limit in limits.items():
            if present[name] < 1 or limit % present[name]:
                fix = f"choose one of {_divisors(limit)} in the folding configuration"
                raise ModelError(f"{_label(unit.layer)} has {name}={present[name]}, which must divide {limit}; {fix}")
        broken = unit.folded(present).violation(target)
        if broken is None and unit.window is not None and unit.window.simd != unit.layer.pe:
            broken = f"the SIMD of {unit.window.name} must equal this PE, or the channels get mixed up"
        if broken is not None:
            working = [folded.folding for folded in unit.working(target)]
            no_slower = [folding for folding in working if all(folding[name] >= present[name] for name in limits)]
            chosen = present if present in working else next(iter(no_slower), working[-1])
            for layer in unit.folded(chosen).layers:
                set_attributes(nodes[layer.outputs[0].name], layer.folding)
            settings = ", ".join(f"{name}={number}" for name, number in chosen.items())
            changes.append(f"{_label(unit.layer)} is folded with {settings}, since {broken}")
    return changes


def _foldable_units(editor: Editor, target: Target) -> Iterator[Unit]:
    for unit in units_of(Design.of(editor.graph)):
        if why := unit.why_unfoldable(target):
            fix = "change its number of channels, or its implementation in the specialization file"
            raise ModelError(f"no folding suits {_label(unit.layer)}, since {why}; {fix}")
        yield unit


def _within_weight_width(unit: Unit, target: Target, max_bits: int) -> Iterator[Unit]:
    """Give the foldings that work and keep to the limit. If none keeps to it, give those that pass it least."""
    if next(unit.working(target)).layer.weight_width() > max_bits:
        max_bits = max(max_bits, min(folded.layer.weight_width() for folded in unit.working(target)))
    return (folded for folded in unit.working(target) if folded.layer.weight_width() <= max_bits)


def _nodes_by_output(editor: Editor) -> dict[str | None, ir.Node]:
    """Unlike the names of nodes, those of tensors are unique."""
    return {node.outputs[0].name: node for node in editor.graph if is_finn_layer(node)}


def _folded_copy(node: ir.Node, folding: Folding) -> ir.Node:
    """Make a node outside the graph, from which FINN can read a layer's attributes."""
    attributes = [*node.attributes.values(), *make_attributes(folding)]
    return ir.Node(node.domain, node.op_type, [], attributes, num_outputs=0, name=node.name)


def _label(layer: Layer) -> str:
    return f"layer {layer.name!r}" + (f" (from {layer.origin!r})" if layer.origin != layer.name else "")


@functools.cache
def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
