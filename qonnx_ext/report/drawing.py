"""A forecast as SVG: one row per node, with skip connections in lanes on the left."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element, SubElement, tostring

from qonnx_ext.errors import printable
from qonnx_ext.hardware.selection.placement import Place
from qonnx_ext.report.forecast import Forecast, Part


@dataclass(frozen=True)
class Style:
    fill: str
    outline: str
    legend: str


STYLES = {
    Place.HARDWARE: Style("#cfe8d5", "#2e7d46", "hardware"),
    Place.HOST: Style("#dce6f5", "#4a6fa5", "on the host"),
    Place.BLOCKING: Style("#f8d0c8", "#c0311a", "blocking"),
}
_ROW, _BOX_HEIGHT, _BOX_WIDTH, _LANE, _MARGIN, _TOP, _CHARACTER = 34, 22, 170, 12, 16, 76, 7.3
_EDGE = {"fill": "none", "stroke": "#666"}
_MAX_RAIL_LANES_WIDTH = 120


@dataclass(frozen=True)
class _Skip:
    """A connection between rows that are no neighbours."""

    start: int
    end: int
    lane: int


def add_element(parent: Element, tag: str, text: object = None, **attributes: object) -> Element:
    """ElementTree escapes the markup in names, and `printable` the characters that XML forbids."""
    named = {name.rstrip("_").replace("_", "-"): printable(str(value)) for name, value in attributes.items()}
    element = SubElement(parent, tag, named)
    element.text = None if text is None else printable(str(text))
    return element


def draw(forecast: Forecast, title: str) -> bytes:
    """A picture of its own, with a box and a caption for each node."""
    parts, skips = forecast.parts, _skips(forecast.parts)
    left = _MARGIN + _LANE * (max((skip.lane for skip in skips), default=0) + 2)
    captions = [printable(f"{part.name}: {part.reason.cause}" if part.reason else part.name) for part in parts]
    rows_width = left + _BOX_WIDTH + _CHARACTER * max(map(len, captions), default=0)
    width = max(rows_width, _CHARACTER * 1.2 * len(title), 560) + 40
    size = {"width": f"{width:.0f}", "height": str(_TOP + _ROW * len(parts))}
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "12", **size})
    add_element(svg, "rect", fill="white", **size)
    add_element(svg, "text", title, x=_MARGIN, y=22, font_size=14, font_weight="bold")
    for index, (place, style) in enumerate(STYLES.items()):
        _add_box(svg, _MARGIN + index * (_BOX_WIDTH + 10), 34, place, style.legend)
    for skip in skips:
        start, end, x = _TOP + _ROW * skip.start + 15, _TOP + _ROW * skip.end + 7, left - _LANE * (skip.lane + 1.5)
        add_element(svg, "path", d=f"M{left},{start} H{x} V{end} H{left} l-5,-3 m5,3 l-5,3", **_EDGE)
    for row, (part, caption) in enumerate(zip(parts, captions)):
        y = _TOP + _ROW * row
        if row - 1 in part.sources:
            arrow = f"M{left + _BOX_WIDTH / 2},{y - _ROW + _BOX_HEIGHT} V{y} l-3,-5 m3,5 l3,-5"
            add_element(svg, "path", d=arrow, **_EDGE)
        _add_box(svg, left, y, part.place, part.op_type)
        colour = STYLES[Place.BLOCKING].outline if part.place is Place.BLOCKING else "#444"
        add_element(svg, "text", caption, x=left + _BOX_WIDTH + 10, y=y + 15, fill=colour)
    return tostring(svg, "utf-8", xml_declaration=True)


def by_branch(parts: list[Part]) -> list[Part]:
    """In an order in which a branch runs to its end before the next begins. Exporters interleave them."""
    readers: list[list[int]] = [[] for _ in parts]
    for index, part in enumerate(parts):
        for source in part.sources:
            readers[source].append(index)
    waiting = [len(part.sources) for part in parts]
    ready, rows = [index for index in reversed(range(len(parts))) if not waiting[index]], dict[int, int]()
    while ready:
        index = ready.pop()
        rows[index] = len(rows)
        for reader in reversed(readers[index]):
            waiting[reader] -= 1
            if not waiting[reader]:
                ready.append(reader)
    return [replace(parts[index], sources=[rows[source] for source in parts[index].sources]) for index in rows]


def add_rail(parent: Element, parts: list[Part], row_height: int) -> None:
    """The graph alone, as dots to stand beside the rows of a table. Layers with weights get larger ones."""
    skips = _skips(parts)
    lanes = max((skip.lane + 1 for skip in skips), default=0)
    spacing = min(_LANE, _MAX_RAIL_LANES_WIDTH / max(lanes, 1))
    x = round(spacing * lanes) + _MARGIN
    svg = add_element(parent, "svg", width=x + _MARGIN, height=row_height * len(parts))

    def middle(row: int) -> float:
        return row_height * (row + 0.5)

    for skip in skips:
        lane, start, end = x - 4 - spacing * (skip.lane + 1), middle(skip.start), middle(skip.end)
        add_element(svg, "path", d=f"M{x},{start} L{lane:.1f},{start + 10} V{end - 10} L{x},{end}", **_EDGE)
    for row, part in enumerate(parts):
        if row - 1 in part.sources:
            add_element(svg, "path", d=f"M{x},{middle(row - 1)} V{middle(row)}", **_EDGE)
    for row, part in enumerate(parts):
        add_element(svg, "circle", cx=x, cy=middle(row), r=6.5 if part.is_layer else 4, fill=STYLES[part.place].outline)


def _add_box(svg: Element, x: float, y: float, place: Place, label: str) -> None:
    style, thickness = STYLES[place], 2 if place is Place.BLOCKING else 1
    looks = {"rx": 4, "fill": style.fill, "stroke": style.outline, "stroke_width": thickness}
    add_element(svg, "rect", x=x, y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, **looks)
    add_element(svg, "text", label, x=x + _BOX_WIDTH / 2, y=y + 15, text_anchor="middle")


def _skips(parts: list[Part]) -> list[_Skip]:
    """Each in the lowest lane that is free over its rows."""
    spans = sorted((source, row) for row, part in enumerate(parts) for source in part.sources if source != row - 1)
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    skips = []
    for start, end in spans:
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        skips.append(_Skip(start, end, heapq.heappop(free) if free else len(busy)))
        heapq.heappush(busy, (end, skips[-1].lane))
    return skips
