"""Which site of one model is which of the other. They are recognised by their values, so names do not matter."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import Shape, shape_of
from qonnx_ext.verification.program import Program, Trace
from qonnx_ext.verification.sites import Site

Layout = tuple[Shape, Shape]  # view a tensor in this shape, then transpose it by this permutation

_NEAREST = 8  # sites remembered upstream of a tensor
_CANDIDATES = 48
_POSITIONS_COMPARED = 512


@dataclass(frozen=True, eq=False)
class Link:
    """The other model's levels are `gain * levels + offset`, in another layout."""

    reference: Site
    layout: Layout
    gain: float
    offset: np.ndarray

    def expected(self, output: np.ndarray) -> np.ndarray:
        """From the reference's output, flattened."""
        return rearranged(self.gain * self.reference.levels(output) + self.offset, self.layout)


def rearranged(data: np.ndarray, layout: Layout) -> np.ndarray:
    return data.reshape(layout[0]).transpose(layout[1]).reshape(-1)


@functools.lru_cache(maxsize=256)
def layouts(source: Shape, target: Shape) -> list[Layout]:
    """The ways in which a Transpose and Reshapes may have turned one shape into the other. The plainest is first."""
    if math.prod(source) != math.prod(target):
        return []
    found: list[Layout] = [((math.prod(source),), (0,))]
    source, target = (tuple(size for size in shape if size > 1) for shape in (source, target))
    for shape, is_source in ((source, True), (target, False)):
        for perm in itertools.islice(itertools.permutations(range(len(shape))), 1, 24):
            if is_source:
                found.append((shape, perm))
            else:
                found.append((tuple(shape[perm.index(axis)] for axis in range(len(shape))), perm))
    return list(dict.fromkeys(found))


class Aligner:
    """Looks for each site's counterpart among the reference's sites just downstream of those already linked."""

    def __init__(self, before: Program, sites: Mapping[ir.Value, Site], after: Program) -> None:
        self._sites, self._after = sites, after
        self._followers: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        nearest = {value: [value] for value in before.inputs}
        for node in before.nodes:
            upstream = _merge(nearest, before.reads[node])
            nearest |= dict.fromkeys(node.outputs, upstream)
            if (value := node.outputs[0]) in sites:
                nearest[value] = [value]
                for source in upstream:
                    self._followers[source].append(value)
        self._anchors = {own: [theirs] for own, theirs in zip(after.inputs, before.inputs)}
        self._taken: set[Site] = set()

    def visit(self, node: ir.Node, site: Site | None, runs: Sequence[tuple[Trace, Trace]]) -> Link | None:
        """To be called for each node of the second model in order, once it has run on these samples."""
        anchors = _merge(self._anchors, self._after.reads[node])
        self._anchors |= dict.fromkeys(node.outputs, anchors)
        if site is None:
            return None
        levels = np.stack([site.levels(after[site.value]).reshape(-1) for _, after in runs])
        best, least = None, 0.5
        for candidate in sorted(self._candidates(anchors), key=self._taken.__contains__):
            for link, disagreement in _links(candidate, [before for before, _ in runs], levels, shape_of(site.value)):
                if disagreement < least:
                    best, least = link, disagreement
                if least == 0:
                    break
            if least == 0:
                break
        if best is not None:
            self._anchors[site.value] = [best.reference.value]
            self._taken.add(best.reference)
        return best

    def _candidates(self, anchors: list[ir.Value]) -> list[Site]:
        """Breadth first. It goes on past the next sites, because redundant ones may have been removed."""
        found = dict.fromkeys(anchors)
        queue = list(found)
        for value in queue:
            queue += [follower for follower in self._followers[value] if follower not in found]
            found |= dict.fromkeys(self._followers[value])
            if len(found) >= _CANDIDATES:
                break
        return [self._sites[value] for value in found if value in self._sites]


def _merge(nearest: Mapping[ir.Value, list[ir.Value]], values: Sequence[ir.Value]) -> list[ir.Value]:
    return list(dict.fromkeys(source for value in values for source in nearest.get(value, ())))[-_NEAREST:]


def _links(reference: Site, traces: Sequence[Trace], levels: np.ndarray, shape: Shape) -> Iterator[tuple[Link, float]]:
    """Each possible link, and its number of wrong values relative to that of guessing a constant."""
    own_shape = shape_of(reference.value)
    if not layouts(own_shape, shape):
        return
    own = np.stack([reference.levels(trace[reference.value]).reshape(-1) for trace in traces])
    size = own.shape[1]
    chosen = (
        np.arange(size) if size <= _POSITIONS_COMPARED else np.random.default_rng(0).choice(size, _POSITIONS_COMPARED)
    )
    theirs = levels[:, chosen]
    shifts = [0 * reference.zero_point, reference.zero_point][: 1 + bool(reference.zero_point.ndim)]
    # Bipolar levels are two apart, and binary ones one.
    gains = (1.0, 0.5, 2.0) if min(np.ptp(own), np.ptp(levels)) <= 1 else (1.0,)
    for layout, shift, gain in itertools.product(layouts(own_shape, shape), shifts, gains):
        positions = rearranged(np.arange(size), layout)[chosen]
        ours = gain * own[:, positions] + (
            np.broadcast_to(shift, own_shape).reshape(-1)[positions] if shift.ndim else 0
        )
        offset = np.sort(theirs - ours, axis=None)[ours.size // 2]
        by_guessing = np.count_nonzero(ours != np.sort(ours, axis=None)[ours.size // 2])
        if by_guessing:
            yield Link(reference, layout, gain, shift + offset), np.count_nonzero(theirs != ours + offset) / by_guessing
