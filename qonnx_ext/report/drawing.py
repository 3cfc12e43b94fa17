"""The layout of the drawn graph: a row with a dot for each node, and skip connections in lanes on the left.

Each row is drawn by itself, in shares of its height, so that the page may give a row as many lines as its text needs.
"""

from __future__ import annotations

import graphlib
from dataclasses import dataclass
from typing import NamedTuple

from qonnx_ext.report.forecast import UserNode

_LANE_WIDTH, _MARGIN = 10, 10  # in pixels
_MOST_LANES = 10  # further skip connections share the outermost
_TOP, _MIDDLE, _BOTTOM = "0", "50%", "100%"


class Segment(NamedTuple):
    """The attributes of an SVG line."""

    x1: int
    y1: str
    x2: int
    y2: str


@dataclass(frozen=True)
class Row:
    user_node: UserNode
    segments: list[Segment]  # the pieces of the connections that touch or pass this row


@dataclass(frozen=True)
class Drawing:
    rows: list[Row]
    dots_x: int

    @property
    def width(self) -> int:
        return self.dots_x + _MARGIN


def lay_out(user_nodes: list[UserNode]) -> Drawing:
    """Give each node its row, and each connection its line."""
    order = _branch_by_branch(user_nodes)
    row_of = {index: row for row, index in enumerate(order)}
    connections = sorted((row_of[source], row_of[index]) for index in order for source in user_nodes[index].sources)
    lanes = _assign_lanes([(start, end) for start, end in connections if end > start + 1])
    dots_x = _MARGIN + _LANE_WIDTH * len(lanes)
    rows = [Row(user_nodes[index], []) for index in order]
    for start in (start for start, end in connections if end == start + 1):
        rows[start].segments.append(Segment(dots_x, _MIDDLE, dots_x, _BOTTOM))
        rows[start + 1].segments.append(Segment(dots_x, _TOP, dots_x, _MIDDLE))
    for number, skips in enumerate(lanes, start=1):
        x, drawn_to = dots_x - _LANE_WIDTH * number, 0
        for start, end in skips:
            rows[start].segments.append(Segment(dots_x, _MIDDLE, x, _BOTTOM))
            for passed in rows[max(start + 1, drawn_to) : end]:
                passed.segments.append(Segment(x, _TOP, x, _BOTTOM))
            rows[end].segments.append(Segment(x, _TOP, dots_x, _MIDDLE))
            drawn_to = max(drawn_to, end)
    return Drawing(rows, dots_x)


def _branch_by_branch(user_nodes: list[UserNode]) -> list[int]:
    """Order the nodes so that a branch runs to its end before the next begins. Exporters interleave them."""
    sorter = graphlib.TopologicalSorter({index: user_node.sources for index, user_node in enumerate(user_nodes)})
    sorter.prepare()
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        ready += sorted(sorter.get_ready(), reverse=True)
        order.append(ready.pop())
        sorter.done(order[-1])
    return order


def _assign_lanes(skips: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """Put each skip connection, as its first and last row, into the innermost lane that is free."""
    lanes: list[list[tuple[int, int]]] = []
    for start, end in skips:
        free = [lane for lane in lanes if lane[-1][1] <= start]
        if not free and len(lanes) < _MOST_LANES:
            lanes.append([])
        (free[0] if free else lanes[-1]).append((start, end))
    return lanes
