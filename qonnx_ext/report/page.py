"""An outcome as one HTML page that needs no other file and runs no script."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from qonnx_ext import __version__
from qonnx_ext.errors import printable
from qonnx_ext.finn.boards import RESOURCES
from qonnx_ext.hardware.layers import without_style
from qonnx_ext.hardware.selection.placement import Place
from qonnx_ext.hardware.selection.reasons import Reason
from qonnx_ext.report.drawing import STYLES, add_rail, by_branch
from qonnx_ext.report.drawing import add_element as add
from qonnx_ext.report.estimates import Estimates, LayerEstimate
from qonnx_ext.report.forecast import Part
from qonnx_ext.report.outcome import ADVICE_ON_SIZE, Goal, Hardware, Outcome
from qonnx_ext.report.style import ROW_HEIGHT, STYLE_SHEET
from qonnx_ext.report.summary import duration_text, fps_text, left_out_text, recipe_premise

_BARS = ("Cycles", "LUT", "BRAM_18K", "DSP")
_LAYERS_RANKED = 5
_ROWS_AT_A_GLANCE = 30


def render_page(outcome: Outcome) -> bytes:
    html = Element("html", lang="en")
    head, body = add(html, "head"), add(html, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width")
    add(head, "title", f"{outcome.model}: qonnx_ext")
    SubElement(head, "style").text = STYLE_SHEET
    add(body, "h1", outcome.model)
    add(body, "p", f"For {outcome.goal}. {outcome.forecast.headline}" if outcome.goal else outcome.forecast.headline)
    if outcome.failure is not None:
        _add_lines(add(body, "div", "The build failed.", class_="reason blocking"), outcome.failure.splitlines())
    elif outcome.goal is None and outcome.forecast.builds:
        add(body, "p", "Nothing blocks the build. For resources, speed and verification, run qonnx-ext build.")
    if outcome.hardware is not None and outcome.goal is not None:
        _add_answers(body, outcome, outcome.goal, outcome.hardware.estimates)
    _add_reasons(body, outcome)
    _add_graph(body, outcome)
    if outcome.hardware is not None:
        _add_host(body, outcome.hardware)
    _add_verification(body, outcome)
    add(body, "p", f"Written by qonnx_ext {__version__}.", class_="quiet")
    return b"<!doctype html>\n" + tostring(html, "unicode", method="html").encode()


def _add_answers(body: Element, outcome: Outcome, goal: Goal, estimates: Estimates) -> None:
    cards = add(body, "div", class_="cards")

    def card(question: str, answer: str, is_good: bool | None) -> Element:
        made = add(cards, "div", class_={True: "card good", False: "card bad", None: "card"}[is_good])
        add(made, "span", question, class_="quiet")
        add(made, "strong", answer[0].upper() + answer[1:])
        return made

    fit = card("Does it fit?", outcome.fit_text, outcome.fits)
    for name, used in estimates.resources.items():
        if goal.fpga.capacity is None:
            _add_bar(fit, f"{name} {used:,}", 0)
        elif used or goal.fpga.capacity[name]:
            total = goal.fpga.capacity[name]
            _add_bar(fit, f"{name} {used:,} of {total:,}", used / max(total, 1), is_over=used > total)
    if outcome.fits is False:
        add(fit, "p", ADVICE_ON_SIZE)
    speed = card("How fast is it?", f"{fps_text(estimates.fps)} frames a second", outcome.reaches_fps)
    aim, slowest = "meets" if outcome.reaches_fps else "misses", estimates.slowest
    if goal.fps:
        add(speed, "p", f"That {aim} the target of {goal.fps:,}.")
    add(speed, "p", f"Latency is up to {duration_text(estimates.latency_ns)}.")
    add(speed, "p", f"The slowest layer is {slowest.node} ({slowest.name}), with {slowest.cycles:,} cycles.")
    verdict, *details = outcome.verification_text.splitlines()
    has_verdict = outcome.verification is not None and not outcome.verification.unverified
    is_right = bool(outcome.verification) if has_verdict and not outcome.is_approximate else None
    right = card("Is it still right?", verdict, is_right)
    for detail in details:
        add(right, "p", detail.strip())
    add(body, "p", left_out_text(estimates), class_="quiet")


def _add_reasons(body: Element, outcome: Outcome) -> None:
    found = outcome.forecast
    for place, heading, reasons in (
        (Place.BLOCKING, "What blocks the build", found.blocking),
        (Place.HOST, "Layers that stay on the host", found.host_layers),
    ):
        groups: dict[str, list[Reason]] = defaultdict(list)
        for reason in reasons:
            groups[reason.cause].append(reason)
        if groups:
            add(body, "h2", heading)
        for cause, group in groups.items():
            box = add(body, "div", class_=f"reason {place.value}")
            add(add(box, "p"), "strong", ", ".join(f"{reason.op_type} {reason.node}" for reason in group))
            add(box, "p", f"Why: {cause}.")
            add(box, "p", f"Fix: {group[0].advice}")
    if outcome.notes:
        add(body, "h2", "Notes")
        items = add(body, "ul")
        for note in outcome.notes:
            add(items, "li", note.removeprefix("Note: "))


def _add_graph(body: Element, outcome: Outcome) -> None:
    layers: dict[str, list[LayerEstimate]] = defaultdict(list)
    for layer in outcome.hardware.estimates.layers if outcome.hardware else ():
        layers[layer.node].append(layer)
    known = {part.name for part in outcome.forecast.parts}
    parts = by_branch(outcome.forecast.parts)
    parts += [Part(name, "", [], False, Place.HARDWARE) for name in layers if name not in known]
    figures = {name: _figures(group) for name, group in layers.items()}
    if figures and len(parts) > _ROWS_AT_A_GLANCE:
        _add_ranking(body, figures)
    add(body, "h2", "The graph")
    legend = add(body, "p")
    for place, style in STYLES.items():
        add(legend, "span", style.legend, class_=f"chip {place.value}")
    remark = "A node without layers of its own is folded into a neighbour."
    if figures:
        remark += " Cycles are those of a node's slowest layer, in orange above the target's."
    add(legend, "span", remark, class_="quiet")
    graph = add(body, "div", class_="graph figures" if figures else "graph")
    add_rail(graph, parts, ROW_HEIGHT)
    rows = add(graph, "div", class_="rows")
    head = add(rows, "div", class_="row head")
    for title in ("Node in your file", "Operator", "Hardware layers", *(_BARS if figures else ())):
        add(head, "div", title)
    peaks = {name: max((each[name] for each in figures.values()), default=0) for name in _BARS}
    for part in parts:
        row = _add_node(rows, part, [layer.op_type for layer in layers[part.name]] if figures else part.layers)
        for name, figure in figures.get(part.name, {}).items():
            is_slow = name == "Cycles" and outcome.goal is not None and figure > outcome.goal.cycles
            _add_bar(row, f"{figure:,}" if figure else "", figure / max(peaks[name], 1), is_over=is_slow)
    if outcome.hardware is not None:
        _add_finn_layers(body, outcome.hardware.estimates)


def _figures(layers: list[LayerEstimate]) -> dict[str, int]:
    sums = {name: sum(layer.resources[name] for layer in layers) for name in _BARS if name in RESOURCES}
    return {"Cycles": max(layer.cycles for layer in layers), **sums}


def _add_node(rows: Element, part: Part, kinds: list[str]) -> Element:
    row = add(rows, "div", class_="row")
    add(add(row, "div", class_="name", title=part.name), "bdi", part.name, dir="ltr")  # a long one keeps its end
    add(row, "div", part.op_type, class_=part.place.value, title=f"{part.op_type}: {STYLES[part.place].legend}")
    counts = Counter(without_style(kind) for kind in reversed(kinds))
    text = ", ".join(kind if count == 1 else f"{count} {kind}" for kind, count in counts.items())
    text = part.reason.cause if part.reason else text
    add(row, "div", text, class_="quiet", title=text)
    return row


def _add_ranking(body: Element, figures: dict[str, dict[str, int]]) -> None:
    """For a graph that does not fit the screen."""
    add(body, "h2", "The largest nodes")
    cards = add(body, "div", class_="cards")
    for name in RESOURCES:
        ranked = sorted(((each.get(name, 0), node) for node, each in figures.items()), key=lambda pair: -pair[0])
        if total := sum(amount for amount, _ in ranked):
            card = add(cards, "div", class_="card")
            add(card, "strong", name)
            for amount, node in ranked[:_LAYERS_RANKED]:
                if amount:
                    _add_bar(card, f"{amount / total:.0%} {node}", amount / total)


def _add_finn_layers(body: Element, estimates: Estimates) -> None:
    details = add(body, "details")
    add(details, "summary", f"All {len(estimates.layers)} hardware layers, by the names that a folding file uses")
    rows = []
    for layer in estimates.layers:
        folding = ", ".join(f"{name} {lanes}" for name, lanes in layer.folding.items())
        rows.append([layer.name, layer.node, folding, *(f"{n:,}" for n in (layer.cycles, *layer.resources.values()))])
    _add_table(details, ["Layer", "Node in your file", "Folding", "Cycles", *RESOURCES], rows)


def _add_host(body: Element, hardware: Hardware) -> None:
    add(body, "h2", "Feeding and reading the hardware")
    add(body, "p", f"The lines are numpy, {recipe_premise(hardware)}.", class_="quiet")
    for stream in hardware.streams:
        add(add(body, "p"), "strong", stream.headline)
        _add_lines(body, [f"# {stream.meaning_text}", *stream.recipe])
    if hardware.host:
        add(body, "h2", "On the host")
        rows = [["before" if n.is_before else "after", n.op_type, n.node, n.why] for n in hardware.host]
        _add_table(body, ["When", "Operator", "From node", "Why"], rows)


def _add_verification(body: Element, outcome: Outcome) -> None:
    results = {f"{step} against its input": str(report) for step, report in outcome.step_verifications.items()}
    if outcome.verification is not None:
        results["the hardware and the host's nodes against your model"] = outcome.verification_text
    if rows := [[what, "; ".join(map(str.strip, text.splitlines()))] for what, text in results.items()]:
        add(body, "h2", "Verification")
        _add_table(body, ["Compared", "Result"], rows)
        add(body, "p", "On made samples, by a model of each layer. No generated code was simulated.", class_="quiet")


def _add_bar(parent: Element, label: str, share: float, is_over: bool = False) -> None:
    bar = add(parent, "div", label, class_="bar over" if is_over else "bar")
    add(bar, "i", style=f"width:{min(share, 1):.1%}")


def _add_lines(parent: Element, lines: Iterable[str]) -> None:
    add(parent, "pre").text = "\n".join(map(printable, lines))


def _add_table(parent: Element, titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = add(parent, "table")
    for tag, cells in [("th", titles), *(("td", row) for row in rows)]:
        line = add(table, "tr")
        for cell in cells:
            add(line, tag, cell)
