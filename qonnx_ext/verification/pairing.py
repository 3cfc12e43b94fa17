"""Pairs the quantized tensors of two models.

They are recognised by their levels, so names do not matter.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import Shape
from qonnx_ext.verification.kernels.common import is_whole
from qonnx_ext.verification.program import Program, Trace
from qonnx_ext.verification.quantized_tensors import QuantizedTensor, picked
from qonnx_ext.verification.roles import MOVEMENTS, role_of

Layout = tuple[Shape, Shape]  # view a tensor in this shape, then transpose it by this permutation

_NEAREST = 8  # quantized tensors remembered upstream of a tensor
_MANY_FOLLOWERS = 16  # with more, few candidates would be left for the tensors behind them
_CANDIDATES = 48
_CANDIDATES_BY_CHANNEL = 8
_VALUES_COMPARED = 4096
_VALUES_PER_CHANNEL = 512
_TELLING_VALUES = 4  # off a channel's usual level; with fewer, another channel may match by chance
_MOST_DISAGREEMENT = 0.5
_LOOSE = 0.01  # a pairing that disagrees more may have the wrong partner
# Thresholds may have been moved in front of these, or split into parts that these put together
# again.
_PASSING_LEVELS_ON = MOVEMENTS | {"Concat", "Pad", "MaxPool", "Im2Col", "Add", "Sub"}


@dataclass(frozen=True, eq=False)
class Pairing:
    """How the levels of a tensor in the second model follow from those of its `partner` in the first.

    Flattened, they are `gain * levels[sources] + offset`. Where the offset is NaN, they are unknown.
    """

    partner: QuantizedTensor
    sources: np.ndarray
    gain: np.ndarray
    offset: np.ndarray
    disagreement: float  # its wrong values when it was found, relative to those of guessing a constant
    is_shuffled: bool = False  # whether the same channels are in another order, which may be the fault itself

    def expected(self, partner_data: np.ndarray, positions: np.ndarray | None = None) -> np.ndarray:
        """Compute the second model's levels from the partner's data: all, or those at these flat positions."""
        if positions is None:
            return self.gain * self.partner.levels(partner_data, self.sources) + self.offset
        gain, offset = (picked(x, self.sources.shape, positions) for x in (self.gain, self.offset))
        return gain * self.partner.levels(partner_data, self.sources[positions]) + offset


class PairFinder:
    """Looks for each tensor's partner just downstream of the partners that it has found already.

    Where it finds none, it tries the tensors that pass these levels on. One that fits counts as quantized.
    It also tries them behind a loose fit: thresholds that stand for two quantizers in a row resemble the
    first, though their partner is the second, which may lie behind a Concat or an upsampling.
    """

    def __init__(self, before: Program, after: Program) -> None:
        self._before, self._after = before, after
        self._followers = _Followers(before)
        # For each tensor of the second model: the partners of the nearest paired tensors upstream.
        self._nearest_partners = {own: [partner] for own, partner in zip(after.inputs, before.inputs)}
        self._first_pairing_of: dict[ir.Value, Pairing] = {}  # by partner
        self._unpaired: set[ir.Value] = set()
        # The loose fits whose levels a tensor holds.
        self._loose_sources: dict[ir.Value, dict[ir.Value, Pairing]] = {}
        # The tensors whose pairing the last visit has shown to be wrong.
        self.refuted: list[ir.Value] = []

    def visit(self, node: ir.Node, before: Sequence[Trace], after: Sequence[Trace]) -> Pairing | None:
        """Pair a node's output, if possible.

        Call it for each node of the second model, once that has run.
        """
        program, value = self._after, node.outputs[0]
        nearest_partners = _merged(self._nearest_partners, program.reads[node])
        self._nearest_partners |= dict.fromkeys(program.writes[node], nearest_partners)
        is_quantized, self.refuted = value in program.quantized, []
        lacks_partner = not self._unpaired.isdisjoint(program.reads[node])
        loose = {key: fit for read in program.reads[node] for key, fit in self._loose_sources.get(read, {}).items()}
        if not (is_quantized or ((lacks_partner or loose) and role_of(node) in _PASSING_LEVELS_ON)):
            return None
        tensor = program.quantized_tensors[value] if is_quantized else QuantizedTensor(node)
        target, pairing = _Observed(tensor, after), None
        holds_levels = is_quantized or (value not in program.windows and is_whole(after[0][value]))
        if holds_levels and target.has_one_shape:
            pairing = self._pairing(target, nearest_partners, before)
        if pairing and not is_quantized:
            # With the same partner, the fit is better only because the flips have been undone meanwhile.
            rivals = {key: fit for key, fit in loose.items() if fit.partner.value is not pairing.partner.value}
            self.refuted = [key for key, fit in rivals.items() if pairing.disagreement < fit.disagreement / 4]
        if pairing is None or not (is_quantized or lacks_partner or self.refuted):
            if is_quantized or lacks_partner:
                self._unpaired.update(program.writes[node])
            if not is_quantized and role_of(node) not in ("Add", "Sub"):
                self._loose_sources |= dict.fromkeys(program.writes[node], loose)
            return None
        program.add_quantized(tensor)
        self._nearest_partners[value] = [pairing.partner.value]
        self._first_pairing_of.setdefault(pairing.partner.value, pairing)
        self._loose_sources[value] = {value: pairing} if pairing.disagreement > _LOOSE else {}
        return pairing

    def _pairing(self, target: _Observed, starts: list[ir.Value], before: Sequence[Trace]) -> Pairing | None:
        quantized = [value for value in self._followers.near(starts) if self._is_candidate(value, target)]
        unused_first = sorted(quantized, key=self._first_pairing_of.__contains__)
        candidates = [_Observed(self._before.quantized_tensors[value], before) for value in unused_first]
        pairing = _best_pairing(candidates, target)
        earlier = self._first_pairing_of.get(pairing.partner.value) if pairing else None
        # A second tensor that fits the same partner worse is no copy of the first, but a
        # requantization of it.
        return None if pairing and earlier and pairing.disagreement > 2 * earlier.disagreement + 1e-3 else pairing

    def _is_candidate(self, value: ir.Value, target: _Observed) -> bool:
        """Rule out a larger tensor that is paired as a whole, in which some channels could match by chance."""
        if value not in self._before.quantized:
            return False
        earlier, size = self._first_pairing_of.get(value), math.prod(self._before.shapes[value])
        return earlier is None or not earlier.sources.size == size > math.prod(target.shape)


class _Followers:
    """The quantized tensors that come next after each input and each quantized tensor of a model.

    All steps of an unrolled recurrence read its input, and would crowd each other out of a search.
    So the search takes no shortcut from a tensor with many followers: it goes from step to step.
    """

    def __init__(self, program: Program) -> None:
        self._of: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        nearest = {value: [value] for value in program.inputs}
        sources_of: dict[ir.Value, list[ir.Value]] = {}
        for node in program.nodes:
            upstream = _merged(nearest, program.reads[node])
            nearest |= dict.fromkeys(program.writes[node], upstream)
            if (value := node.outputs[0]) in program.quantized:
                nearest[value], sources_of[value] = [value], upstream
                for source in upstream:
                    self._of[source].append(value)
        # All that lies downstream of each tensor with many followers.
        self._behind = {value: set[ir.Value]() for value, found in self._of.items() if len(found) > _MANY_FOLLOWERS}
        for crowded, behind in self._behind.items():
            for value, sources in sources_of.items():
                if crowded in sources or not behind.isdisjoint(sources):
                    behind.add(value)
            self._of[crowded] = [value for value in self._of[crowded] if behind.isdisjoint(sources_of[value])]

    def near(self, starts: list[ir.Value]) -> list[ir.Value]:
        """Search breadth first, and past the next tensors, since redundant ones may be gone."""
        reached = dict.fromkeys(starts)
        queue = [value for value in reached if self._behind.get(value, set()).isdisjoint(starts)]
        for value in queue:
            if len(reached) < _CANDIDATES:
                queue += [follower for follower in self._of[value] if follower not in reached]
                reached |= dict.fromkeys(self._of[value])
        return list(reached)


def _merged(nearest: Mapping[ir.Value, list[ir.Value]], values: Sequence[ir.Value]) -> list[ir.Value]:
    return list(dict.fromkeys(source for value in values for source in nearest.get(value, ())))[-_NEAREST:]


@dataclass
class _Observed:
    """A quantized tensor on the samples by which the models are paired."""

    tensor: QuantizedTensor
    traces: Sequence[Trace]

    @property
    def shape(self) -> Shape:
        return self.traces[0][self.tensor.value].shape

    @functools.cached_property
    def has_one_shape(self) -> bool:
        """Tell whether its shape is the same on all samples, and not empty."""
        return len({trace[self.tensor.value].shape for trace in self.traces}) == 1 and 0 not in self.shape

    def levels(self, positions: np.ndarray) -> np.ndarray:
        """Pick the levels at these flat positions, with the samples along a new last axis."""
        found = [self.tensor.levels(trace[self.tensor.value], positions.reshape(-1)) for trace in self.traces]
        return np.array(found).T.reshape(*positions.shape, -1)


def _best_pairing(candidates: Sequence[_Observed], target: _Observed) -> Pairing | None:
    """Choose among the candidates. The earlier of two equally good ones wins."""
    positions = _some_positions(math.prod(target.shape), _VALUES_COMPARED // len(target.traces))
    levels, best = target.levels(positions), None
    for candidate in (found for found in candidates if found.has_one_shape):
        for disagreement, make_pairing in _as_a_whole(candidate, target.shape, positions, levels):
            if disagreement < (best.disagreement if best else _MOST_DISAGREEMENT):
                best = make_pairing()
            if not disagreement:
                return best
    # Channels may change places only where nothing else fits. Otherwise two swapped ones would not
    # be located.
    may_reorder = best is None
    usable = (found for found in candidates if found.has_one_shape)
    by_channel = (pairing for found in usable for pairing in _by_channel(found, target, may_reorder))
    for pairing in itertools.islice(by_channel, _CANDIDATES_BY_CHANNEL):
        if best is None or pairing.disagreement < best.disagreement / 2:
            best = pairing
    return best


def _as_a_whole(
    candidate: _Observed, shape: Shape, positions: np.ndarray, wanted: np.ndarray
) -> Iterator[tuple[float, Callable[[], Pairing]]]:
    """Try each layout, with one gain and one offset for the whole tensor.

    `wanted` holds the second model's levels at these positions. Each try gives its disagreement,
    and a function that makes the pairing for all positions.
    """
    zero_point = candidate.tensor.zero_point

    def pairing(layout: Layout, gain: float, offset: np.ndarray, shift: np.ndarray, disagreement: float) -> Pairing:
        sources = rearranged(np.arange(math.prod(shape), dtype=np.int32), layout)
        offset = np.asarray(offset + picked(shift, candidate.shape, sources))
        return Pairing(candidate.tensor, sources, np.array(gain, np.float32), offset, disagreement)

    # With a zero point for each channel, the second model may count from that or from zero.
    shifts = [np.zeros((), np.float32), *([zero_point] if zero_point.size > 1 else [])]
    for view, perm in layouts(candidate.shape, shape):
        index = np.unravel_index(positions, [view[axis] for axis in perm])
        sources = np.asarray(np.ravel_multi_index([index[perm.index(axis)] for axis in range(len(view))], view))
        levels = candidate.levels(sources)
        # Bipolar levels are two apart, and binary ones one.
        gains = (1, -1, 0.5, -0.5, 2, -2) if min(np.ptp(levels), np.ptp(wanted)) <= 1 else (1, -1)
        for shift, gain in itertools.product(shifts, gains):
            found = gain * levels + picked(shift, candidate.shape, sources[:, None])
            offset = _median((wanted - found).reshape(-1))[0]
            if wrong_by_guessing := np.count_nonzero(found != _median(found.reshape(-1))):
                disagreement = np.count_nonzero(wanted != found + offset) / wrong_by_guessing
                yield disagreement, functools.partial(pairing, (view, perm), gain, offset, shift, disagreement)


def _by_channel(candidate: _Observed, target: _Observed, may_reorder: bool) -> Iterator[Pairing]:
    """Try a sign and an offset for each channel.

    The candidate may have more channels, as a Concat has.
    """
    for source_axis, axis in itertools.product(_channel_axes(candidate.shape), _channel_axes(target.shape)):
        source_channels, channels = candidate.shape[source_axis], target.shape[axis]
        pixels = math.prod(target.shape) // channels
        if channels > source_channels or math.prod(candidate.shape) != source_channels * pixels:
            continue
        source_rows, rows = _channel_rows(candidate.shape, source_axis), _channel_rows(target.shape, axis)
        columns = _some_positions(pixels, _VALUES_PER_CHANNEL // len(target.traces))
        levels = candidate.levels(source_rows[:, columns]).reshape(source_channels, -1)
        wanted = target.levels(rows[:, columns]).reshape(channels, -1)
        matches, gain, offset, disagreement = _match_channels(levels, wanted, may_reorder or channels < source_channels)
        if disagreement < _MOST_DISAGREEMENT:
            has_moved = (matches != np.arange(channels)) & ~np.isnan(offset)
            is_shuffled = channels == source_channels and bool(has_moved.any())
            order = np.argsort(rows, axis=None)  # from channel by channel to the target's own order
            gain, offset = np.repeat(gain, pixels)[order], np.repeat(offset, pixels)[order]
            sources = source_rows[matches].reshape(-1)[order]
            yield Pairing(candidate.tensor, sources, gain, offset, disagreement, is_shuffled)


def _match_channels(
    levels: np.ndarray, wanted: np.ndarray, may_reorder: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Find for each row of `wanted` its row of `levels`, a gain and an offset.

    Also return the disagreement.
    """
    channels = matches = np.arange(len(wanted))
    unusual = (wanted != _median(wanted)).sum(axis=1)
    correlation = _normalized(wanted) @ _normalized(levels).T
    if may_reorder:
        preference_to_stay = 1e-4 * np.eye(len(levels)) if len(levels) == len(wanted) else 0
        matches = (np.abs(correlation) + preference_to_stay).argmax(axis=1)
    is_known = np.ptp(levels[matches], axis=1) > 0  # a constant shows no sign
    if len(levels) != len(wanted) or (matches != channels).any():
        is_known &= unusual >= _TELLING_VALUES
    gain = np.where(correlation[channels, matches] < 0, np.float32(-1), np.float32(1))
    differences = wanted - gain[:, None] * levels[matches]
    offset = _median(differences)
    wrong = np.where(is_known, (differences != offset).sum(axis=1), unusual)
    disagreement = float(wrong.sum() / unusual.sum()) if unusual.any() else np.inf
    return matches, gain, np.where(is_known, offset[:, 0], np.nan).astype(np.float32), disagreement


def rearranged(data: np.ndarray, layout: Layout) -> np.ndarray:
    """Flatten the data in the order that a layout gives it."""
    return data.reshape(layout[0]).transpose(layout[1]).reshape(-1)


@functools.lru_cache(maxsize=256)
def layouts(source: Shape, target: Shape) -> list[Layout]:
    """List the ways in which a Transpose and Reshapes may turn one shape into the other, the plainest first."""
    if math.prod(source) != math.prod(target):
        return []
    source, target = (tuple(size for size in shape if size != 1) or (1,) for shape in (source, target))
    found = [(source, perm) for perm in _permutations(source)]
    for perm in _permutations(target)[1:]:  # the Reshape may also come first
        found.append((tuple(target[perm.index(axis)] for axis in range(len(target))), perm))
    reshapes = {(view, perm): (view, tuple(view[axis] for axis in perm)) != (source, target) for view, perm in found}
    return sorted(reshapes, key=reshapes.__getitem__)


def _permutations(shape: Shape) -> list[Shape]:
    """List the orders of up to four last axes, starting with the order that they have."""
    return list(itertools.islice(itertools.permutations(range(len(shape))), 24))


def _channel_axes(shape: Shape) -> list[int]:
    """List the axes that may hold channels, the likeliest first."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    return sorted(axes, key=lambda axis: axis not in (1, len(shape) - 1))


def _channel_rows(shape: Shape, axis: int) -> np.ndarray:
    """Arrange the flat positions of a tensor in one row for each channel."""
    positions = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return np.moveaxis(positions, axis, 0).reshape(shape[axis], -1)


def _normalized(rows: np.ndarray) -> np.ndarray:
    centered = rows - rows.mean(axis=1, keepdims=True)
    return np.nan_to_num(centered / np.linalg.norm(centered, axis=1, keepdims=True))


@functools.lru_cache(maxsize=64)
def _some_positions(size: int, count: int) -> np.ndarray:
    return np.arange(size) if size <= count else np.random.default_rng(0).choice(size, count)


def _median(rows: np.ndarray) -> np.ndarray:
    """Take the median along the last axis, which is kept.

    It is one of the values, however many there are.
    """
    return np.sort(rows, axis=-1)[..., rows.shape[-1] // 2, None]
