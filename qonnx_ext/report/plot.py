"""The layout of the page's plot: the share of the part that each frame rate takes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from qonnx_ext.hardware.search import Point

_WIDTH, _HEIGHT = 440, 200  # of the area between the axes, in pixels
_LARGEST_SHARE = 1.25  # a line that goes higher runs along the top

Position = tuple[float, float]


@dataclass(frozen=True)
class Plot:
    lines: dict[str, list[Position]]  # by resource
    marks: dict[str, Position]  # of the design that was built, by resource
    rate_ticks: dict[str, float]  # the x of each label
    share_ticks: dict[str, float]  # the y of each label
    width: int = _WIDTH
    height: int = _HEIGHT


def lay_out_plot(frontier: list[Point], built: Point, capacity: dict[str, int]) -> Plot:
    """Place the designs that the search has tried, and the one that was built. The rate's axis is logarithmic."""
    exponents = [math.log10(point.fps) for point in (*frontier, built)]
    lowest, highest = math.floor(min(exponents)), math.floor(max(exponents)) + 1

    def x_of(fps: float) -> float:
        return round(_WIDTH * (math.log10(fps) - lowest) / (highest - lowest), 1)

    def y_of(share: float) -> float:
        return round(_HEIGHT * (1 - min(share / _LARGEST_SHARE, 1)), 1)

    def position(point: Point, resource: str) -> Position:
        return x_of(point.fps), y_of(point.resources[resource] / capacity[resource])

    resources = [name for name, total in capacity.items() if total]
    return Plot(
        lines={name: [position(point, name) for point in frontier] for name in resources},
        marks={name: position(built, name) for name in resources},
        rate_ticks={_power_of_ten(exponent): x_of(10**exponent) for exponent in range(lowest, highest + 1)},
        share_ticks={f"{share:.0%}": y_of(share) for share in (0, 0.25, 0.5, 0.75, 1)},
    )


def _power_of_ten(exponent: int) -> str:
    """Write it short, as 10k."""
    thousands = min(max(exponent // 3, 0), 2)
    return f"{10.0 ** (exponent - 3 * thousands):g}{('', 'k', 'M')[thousands]}"
