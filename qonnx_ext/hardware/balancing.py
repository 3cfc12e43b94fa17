"""Choosing one candidate for each layer, so that the scarcest resource is used least. It knows nothing of FINN.

At fixed prices for the resources, dynamic programming finds the cheapest choice along the streams. Single changes then
even out the shares, and the prices follow what is scarce.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_NORM = 16  # of the shares: so high that it is nearly their maximum, but it still falls if one of two equal ones does
_THRIFT = 0.1  # the weight of the shares' sum, so that a plentiful resource is not spent for next to nothing
_MAX_SWEEPS = 4


@dataclass(frozen=True)
class Joint:
    """What a stream between two layers costs. The writer comes before the reader."""

    writer: int
    reader: int
    rows: np.ndarray  # for each candidate of the writer, its row of `luts`
    columns: np.ndarray  # for each candidate of the reader, its column
    luts: np.ndarray


class Balance:
    """`costs` has for each layer a row of resources for each candidate. LUTs are the first column."""

    def __init__(self, costs: Sequence[np.ndarray], joints: Sequence[Joint]) -> None:
        self.costs, self.joints = costs, joints
        self.inputs: list[list[Joint]] = [[] for _ in costs]
        self.outputs: list[list[Joint]] = [[] for _ in costs]
        for joint in joints:
            self.inputs[joint.reader].append(joint)
            self.outputs[joint.writer].append(joint)

    def solve(self, available: np.ndarray, taken: np.ndarray, rounds: int) -> list[int]:
        """Return a candidate for each layer. `taken` is what the design uses beside them."""
        prices, tried = np.ones(len(available)), []
        for _ in range(rounds):
            chosen = self._cheapest(prices / available)
            shares = self._even_out(chosen, available, taken) / available
            tried.append((float(_strain(shares)), chosen))
            slopes = (shares / shares.max()) ** (_NORM - 1) + _THRIFT
            prices = slopes if len(tried) == 1 else (prices + slopes) / 2
        return min(tried)[1]

    def total(self, chosen: list[int]) -> np.ndarray:
        total = sum((costs[index] for costs, index in zip(self.costs, chosen)), np.zeros(4))
        for joint in self.joints:
            total[0] += joint.luts[joint.rows[chosen[joint.writer]], joint.columns[chosen[joint.reader]]]
        return total

    def _cheapest(self, prices: np.ndarray) -> list[int]:
        """The streams into the first inputs form trees, for which this is exact. A join's others are seen late."""
        in_luts = [costs @ (prices / prices[0]) for costs in self.costs]
        for layer in reversed(range(len(in_luts))):
            for joint in self.inputs[layer][:1]:
                in_luts[joint.writer] += (joint.luts[:, joint.columns] + in_luts[layer]).min(axis=1)[joint.rows]
        chosen: list[int] = []
        for layer, own in enumerate(in_luts):
            chosen.append(int((own + self._luts_before(layer, chosen)).argmin()))
        return chosen

    def _even_out(self, chosen: list[int], available: np.ndarray, taken: np.ndarray) -> np.ndarray:
        """Change one layer at a time for as long as that helps. Return the resources of the result."""
        total = taken + self.total(chosen)
        for _ in range(_MAX_SWEEPS):
            before = list(chosen)
            for layer, costs in enumerate(self.costs):
                own = costs.copy()
                own[:, 0] += self._luts_before(layer, chosen) + self._luts_behind(layer, chosen)
                totals = own + (total - own[chosen[layer]])
                chosen[layer] = int(_strain(totals / available).argmin())
                total = totals[chosen[layer]]
            if chosen == before:
                break
        return total

    def _luts_before(self, layer: int, chosen: list[int]) -> np.ndarray | int:
        return sum(joint.luts[joint.rows[chosen[joint.writer]]][joint.columns] for joint in self.inputs[layer])

    def _luts_behind(self, layer: int, chosen: list[int]) -> np.ndarray | int:
        return sum(joint.luts[:, joint.columns[chosen[joint.reader]]][joint.rows] for joint in self.outputs[layer])


def _strain(shares: np.ndarray) -> np.ndarray:
    """Return what is to be least, for the shares along the last axis."""
    return (shares**_NORM).sum(axis=-1) ** (1 / _NORM) + _THRIFT * shares.sum(axis=-1)
