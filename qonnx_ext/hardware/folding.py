"""PE and SIMD of each layer: the foldings that work, and the last check."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import is_finn_layer, set_attributes
from qonnx_ext.hardware.design import Design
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

    @property
    def lanes(self) -> int:
        return self.layer.pe * self.layer.simd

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


def hold_to_constraints(editor: Editor, target: Target) -> list[str]:
    """Give a layer that breaks a constraint the nearest folding that works and is no slower. Return what changed."""
    nodes, changes = _nodes_by_output(editor), []
    for unit in foldable_units(Design.of(editor.graph), target):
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


def foldable_units(design: Design, target: Target) -> Iterator[Unit]:
    """Give the units, and refuse one that no folding suits."""
    for unit in units_of(design):
        if why := unit.why_unfoldable(target):
            fix = "change its number of channels, or its implementation in the specialization file"
            raise ModelError(f"no folding suits {_label(unit.layer)}, since {why}; {fix}")
        yield unit


def _nodes_by_output(editor: Editor) -> dict[str | None, ir.Node]:
    """Unlike the names of nodes, those of tensors are unique."""
    return {node.outputs[0].name: node for node in editor.graph if is_finn_layer(node)}


def _label(layer: Layer) -> str:
    return f"layer {layer.name!r}" + (f" (from {layer.origin!r})" if layer.origin != layer.name else "")


@functools.cache
def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
