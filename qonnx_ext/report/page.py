"""An outcome as one HTML page that needs no other file and runs no script, and its graph alone as SVG."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import jinja2

from qonnx_ext import __version__
from qonnx_ext.errors import printable
from qonnx_ext.hardware.fabric import RESOURCES
from qonnx_ext.hardware.search import Point
from qonnx_ext.hardware.selection.placement import Place
from qonnx_ext.report import wording
from qonnx_ext.report.drawing import lay_out
from qonnx_ext.report.estimates import LayerEstimate
from qonnx_ext.report.forecast import Forecast, UserNode
from qonnx_ext.report.outcome import Outcome
from qonnx_ext.report.plot import Plot, lay_out_plot

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("qonnx_ext.report"),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,  # a macro's markup is a subclass
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(wording=wording, version=__version__, RESOURCES=RESOURCES)
_TEMPLATES.filters.update(thousands="{:,}".format)


def render_page(outcome: Outcome) -> bytes:
    layers_of: dict[str, list[LayerEstimate]] = defaultdict(list)  # by the node of the user's file
    for layer in outcome.hardware.estimates.layers if outcome.hardware else ():
        layers_of[layer.node].append(layer)
    known = {user_node.name for user_node in outcome.forecast.user_nodes}
    added = [UserNode(name, "", [], False, Place.HARDWARE) for name in layers_of if name not in known]
    figures = {name: _figures(layers) for name, layers in layers_of.items()}
    drawing = lay_out([*outcome.forecast.user_nodes, *added])
    plot = _plot(outcome)
    return _render("page.html", outcome=outcome, drawing=drawing, layers_of=layers_of, figures=figures, plot=plot)


def render_svg(forecast: Forecast, title: str) -> bytes:
    return _render("graph.svg", title=title, drawing=lay_out(forecast.user_nodes))


def _plot(outcome: Outcome) -> Plot | None:
    hardware, capacity = outcome.hardware, outcome.goal.fpga.capacity if outcome.goal else None
    if hardware is None or hardware.search is None or capacity is None:
        return None
    built = Point(hardware.estimates.fps, hardware.estimates.resources, outcome.fit.fits is True)
    return lay_out_plot(hardware.search.frontier, built, capacity)


def _figures(layers: list[LayerEstimate]) -> dict[str, int]:
    """Give the cycles of a node's slowest layer, and the resources of all."""
    resources = {name: sum(layer.resources[name] for layer in layers) for name in RESOURCES}
    return {"Cycles": max(layer.cycles for layer in layers), **resources}


def _render(template: str, **values: Any) -> bytes:
    return _TEMPLATES.get_template(template).render(values).encode()
