"""How to feed the hardware and read it, told from the nodes that the parent model keeps on the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.graph.values import Shape, shape_of
from qonnx_ext.hardware.nodes import streams_of
from qonnx_ext.host.recipes import Constants, Linear, NumpyLine, lines_of, number_text
from qonnx_ext.ops.arrays import shrink


@dataclass(frozen=True)
class DriverPort:
    """Where a stream enters or leaves the hardware."""

    index: int
    is_input: bool
    datatype: str
    shape: Shape
    values_per_word: int

    def __str__(self) -> str:
        return f"{'input' if self.is_input else 'output'} {self.index}"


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
        end = repr(self.tensor) if self.is_users else f"tensor {self.tensor!r} of dataflow_parent.onnx"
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


def read_ports(final: ModelWrapper, partition: ModelWrapper) -> list[DriverPort]:
    """Ask FINN's layers for the ports, in the order of the parent model. FINN numbers them as in the final model."""
    inputs, outputs = ([value.name for value in values] for values in (final.graph.input, final.graph.output))
    ports = []
    for name in (value.name for value in (*partition.graph.input, *partition.graph.output)):
        if is_input := name in inputs:
            node = final.find_consumer(name)
            layer, position = getCustomOp(node), list(node.input).index(name)
            datatype, folded_shape = layer.get_input_datatype(position), layer.get_folded_input_shape(position)
        else:
            node = final.find_producer(name)
            layer, position = getCustomOp(node), list(node.output).index(name)
            datatype, folded_shape = layer.get_output_datatype(position), layer.get_folded_output_shape(position)
        index, shape = (inputs if is_input else outputs).index(name), tuple(partition.get_tensor_shape(name))
        ports.append(DriverPort(index, is_input, datatype.name, shape, int(folded_shape[-1])))
    return ports


def trace_routes(
    hardware: ir.Node, ports: list[DriverPort], users_names: dict[ir.Value, str], constants: Constants
) -> list[Route]:
    """Follow each port through the host's nodes, to the user's tensor or as far as there are recipes.

    `hardware` is the parent model's node for the partition, with a port for each input and then each output.
    """
    routes = []
    for port, value in zip(ports, (*hardware.inputs, *hardware.outputs)):
        assert value is not None
        for end, lines in [_way_in(value, constants)] if port.is_input else _ways_out(value, constants):
            linear = list(itertools.takewhile(lambda line: line.move or line.linear, lines))
            route = Route(
                port=port,
                tensor=users_names.get(end, end.name or ""),
                is_users=end in users_names,
                layout=_layout(lines, shape_of(end if port.is_input else value), port.is_input),
                meaning=_meaning_of_input(lines, shape_of(end)) if port.is_input else _meaning_of_output(linear, port),
                is_rounded=not port.is_input and any(line.rounds for line in linear),
                recipe=[f"x = {line.code}" for line in lines],
            )
            routes.append(route)
    return routes


def _way_in(value: ir.Value, constants: Constants) -> tuple[ir.Value, list[NumpyLine]]:
    """Walk back from an input of the hardware. Return the tensor at which that ends, and the lines from there."""
    lines: list[NumpyLine] = []
    while (node := value.producer()) is not None and (more := lines_of(node, constants)) is not None:
        lines, value = more + lines, streams_of(node)[0]
    return value, lines


def _ways_out(start: ir.Value, constants: Constants) -> Iterator[tuple[ir.Value, list[NumpyLine]]]:
    """Walk on from an output of the hardware. Give each tensor at which that ends, and the lines to it."""
    pending: list[tuple[ir.Value, list[NumpyLine]]] = [(start, [])]
    while pending:
        value, lines = pending.pop(0)
        readers = {reader: lines_of(reader, constants) for reader, _ in value.uses()}
        if value.is_graph_output() or None in readers.values():
            yield value, lines
        pending += [(reader.outputs[0], lines + more) for reader, more in readers.items() if more is not None]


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
