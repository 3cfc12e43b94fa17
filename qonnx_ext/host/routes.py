"""How to feed the hardware and read it, told from the steps of the host's program next to each port."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import Shape, is_op, shape_of
from qonnx_ext.hardware.nodes import streams_of
from qonnx_ext.host.lines import Linear, NumpyLine, number_text
from qonnx_ext.host.program import DriverPort, HostProgram, NumpyStep
from qonnx_ext.ops.arrays import shrink


@dataclass(frozen=True, eq=False)
class Route:
    """The way between a port and one tensor on the host. A port whose results go two ways has two of these."""

    port: DriverPort
    tensor: str
    is_users: bool  # an input or output of the user's model. Otherwise a tensor inside the parent model
    layout: str
    meaning: Linear | None  # the floats that the stream's integers stand for, broadcast to the stream
    is_rounded: bool  # whether the host rounds or clips those floats
    recipe: list[str]  # lines of numpy that take x from the tensor to the stream, or from the stream to the tensor

    @property
    def headline(self) -> str:
        port = self.port
        end = repr(self.tensor) if self.is_users else f"tensor {self.tensor!r} (host.py has the rest)"
        form = f"{port.datatype} {list(port.shape)}, {self.layout}, {port.values_per_word} per word"
        return f"{port}: {form}, {'from' if port.is_input else 'to'} {end}"

    @property
    def meaning_text(self) -> str:
        bipolar = "; a bit of 0 stands for -1" if self.port.datatype == "BIPOLAR" else ""
        if self.meaning is None:
            return f"no scale and offset describe these levels{bipolar}"
        scale, offset = (_summed_up(numbers) for numbers in (self.meaning.factor, self.meaning.addend))
        rounded = ", then rounded" if self.is_rounded else ""
        return f"float = scale * value + offset{rounded}; scale {scale}, offset {offset}{bipolar}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "index": self.port.index,
            "datatype": self.port.datatype,
            "shape": list(self.port.shape),
            "layout": self.layout,
            "values_per_word": self.port.values_per_word,
            "tensor": self.tensor,
            "is_users_tensor": self.is_users,
            "scale": self.meaning.factor.tolist() if self.meaning else None,
            "offset": self.meaning.addend.tolist() if self.meaning else None,
            "recipe": self.recipe,
        }


def routes_of(program: HostProgram) -> list[Route]:
    """Follow each port through the program's steps, to the user's tensor or as far as they form a chain."""
    steps = (step for step in (*program.before, *program.after) if isinstance(step, NumpyStep))
    links = {step.node: step for step in steps if _is_link(step)}
    routes = []
    for port, value in program.ports.items():
        for end, lines in [_way_in(value, links)] if port.is_input else _ways_out(value, links):
            linear = list(itertools.takewhile(lambda line: line.move or line.linear, lines))
            route = Route(
                port=port,
                tensor=program.users_names.get(end, end.name or ""),
                is_users=end in program.users_names,
                layout=_layout(lines, shape_of(end if port.is_input else value), port.is_input),
                meaning=_meaning_of_input(lines, shape_of(end)) if port.is_input else _meaning_of_output(linear, port),
                is_rounded=not port.is_input and any(line.rounds for line in linear),
                recipe=[f"x = {line.code}" for line in lines],
            )
            routes.append(route)
    return routes


def _is_link(step: NumpyStep) -> bool:
    """Tell whether a step reads `x` alone, and makes one value of each."""
    keeps_size = step.source.shape == step.result.shape or all(line.move for line in step.lines)
    is_window = is_op(step.node, "Im2Col", "MaxPoolNHWC", "QuantAvgPool2d")
    return streams_of(step.node) == [step.source] and keeps_size and not is_window


def _way_in(value: ir.Value, links: dict[ir.Node, NumpyStep]) -> tuple[ir.Value, list[NumpyLine]]:
    """Walk back from an input of the hardware. Return the tensor at which that ends, and the lines from there."""
    lines: list[NumpyLine] = []
    while (node := value.producer()) is not None and node in links:
        lines, value = links[node].lines + lines, links[node].source
    return value, lines


def _ways_out(start: ir.Value, links: dict[ir.Node, NumpyStep]) -> Iterator[tuple[ir.Value, list[NumpyLine]]]:
    """Walk on from an output of the hardware. Give each tensor at which that ends, and the lines to it."""
    pending: list[tuple[ir.Value, list[NumpyLine]]] = [(start, [])]
    while pending:
        value, lines = pending.pop(0)
        steps = [links[reader] for reader in value.consumers() if reader in links]
        if value.is_graph_output() or not steps or len(steps) < len(value.consumers()):
            yield value, lines
        pending += [(step.result, lines + step.lines) for step in steps]


def _layout(lines: list[NumpyLine], start: Shape, is_input: bool) -> str:
    """Name the order of the stream's values, compared with that of the host's tensor."""
    before = after = np.arange(math.prod(start)).reshape(start)
    for line in lines:
        after = line.move(after) if line.move else after
    host, stream = (before, after) if is_input else (after, before)
    if host.ndim > 2 and not np.array_equal(host, stream):
        channels_last = np.moveaxis(host, 1, -1)
        if np.array_equal(channels_last.ravel(), stream.ravel()) and stream.shape[-1] == host.shape[1]:
            return "NHWC" if stream.ndim == 4 else "channels last"
    return "in the tensor's order" if np.array_equal(host.ravel(), stream.ravel()) else "reordered"


def _meaning_of_input(lines: list[NumpyLine], start: Shape) -> Linear | None:
    """Invert the lines, to tell which float each integer stands for. Give None if one is not linear."""
    factor, addend = np.ones(start), np.zeros(start)  # from the host's tensor to x
    for line in lines:
        if line.move:
            factor, addend = line.move(factor), line.move(addend)
        elif line.linear:
            factor, addend = factor * line.linear.factor, addend * line.linear.factor + line.linear.addend
        else:
            return None
    return _shrunk(1 / factor, -addend / factor) if factor.all() else None


def _meaning_of_output(lines: list[NumpyLine], port: DriverPort) -> Linear:
    """Merge the lines before the first function that is not linear. Before a Softmax, the floats are its logits."""
    factor, addend = np.ones(port.shape), np.zeros(port.shape)
    positions = np.arange(factor.size).reshape(port.shape)
    for line in lines:
        if line.move:
            factor, addend, positions = map(line.move, (factor, addend, positions))
        elif line.linear:
            factor, addend = factor * line.linear.factor, addend * line.linear.factor + line.linear.addend
    stream_order = positions.ravel().argsort().reshape(port.shape)
    return _shrunk(factor.ravel()[stream_order], addend.ravel()[stream_order])


def _shrunk(factor: np.ndarray, addend: np.ndarray) -> Linear:
    return Linear(shrink(factor), shrink(addend + 0.0))  # no -0.0


def _summed_up(numbers: np.ndarray) -> str:
    if numbers.ndim == 0:
        return number_text(numbers)
    return f"{numbers.min():.4g} to {numbers.max():.4g} ({numbers.size} values)"
