"""The hardware of a FINN graph as a value: its layers with their foldings, and the streams between them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from qonnx_ext.graph.values import is_finn_layer
from qonnx_ext.hardware.nodes import DEFAULT_FIFO_DEPTH
from qonnx_ext.hardware.record import Layer, Tensor, UnknownLayer, read_layer


@dataclass(frozen=True)
class Port:
    """One end of a stream."""

    layer: int  # an index into `Design.layers`
    position: int  # among that layer's inputs or outputs
    width: int | None  # of a word, in bits; None on a layer without a record
    depth: int  # of the FIFO that this layer asks for, in words


@dataclass(frozen=True)
class Stream:
    """A tensor on its way from a layer to a layer. Where their widths differ, FINN inserts a width converter."""

    tensor: Tensor
    writer: Port | None  # None for an input of the hardware
    reader: Port | None  # None for an output of the hardware

    @property
    def depth(self) -> int:
        """The depth of the FIFO that FINN would insert."""
        return max(port.depth for port in (self.writer, self.reader) if port is not None)


@dataclass(frozen=True)
class Design:
    layers: tuple[Layer, ...]  # in the order of the graph, so each comes after those that it reads

    @classmethod
    def of(cls, nodes: Iterable[ir.Node]) -> Design:
        """Read the layers of a graph, whoever made them. The host's nodes are left out."""
        return cls(tuple(read_layer(node) for node in nodes if is_finn_layer(node)))

    @functools.cached_property
    def streams(self) -> list[Stream]:
        """The streams in the order of their readers, and then those that no layer reads."""
        streams: list[Stream] = []
        written: dict[str, Stream] = {}
        for index, layer in enumerate(self.layers):
            is_known = not isinstance(layer, UnknownLayer)
            for position, tensor in enumerate(layer.inputs):
                if tensor.constant is None:
                    width = layer.input_width(position) if is_known else None
                    reader = Port(index, position, width, _depth(layer, "inFIFODepths", position))
                    writer = written[tensor.name].writer if tensor.name in written else None
                    streams.append(Stream(tensor, writer, reader))
            for position, tensor in enumerate(layer.outputs):
                width = layer.output_width(position) if is_known else None
                writer = Port(index, position, width, _depth(layer, "outFIFODepths", position))
                written[tensor.name] = Stream(tensor, writer, None)
        read = {stream.tensor.name for stream in streams}
        return streams + [stream for name, stream in written.items() if name not in read]

    @property
    def streams_to_host(self) -> int:
        """The number of the hardware's inputs and outputs."""
        return sum(stream.writer is None or stream.reader is None for stream in self.streams)

    @functools.cached_property
    def readers(self) -> dict[int, list[int]]:
        """For the index of a layer, the indices of the layers that read it."""
        readers = defaultdict(list)
        for stream in self.streams:
            if stream.writer and stream.reader:
                readers[stream.writer.layer].append(stream.reader.layer)
        return readers


def _depth(layer: Layer, attribute: str, position: int) -> int:
    depths = layer.attributes.get(attribute, ())
    return depths[position] if position < len(depths) else DEFAULT_FIFO_DEPTH
