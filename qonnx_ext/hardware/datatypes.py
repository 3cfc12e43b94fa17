"""The datatypes of all hardware layers, from the exact range of each channel. It replaces FINN's minimisation."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    attribute,
    datatype_of,
    describe,
    input_of,
    inputs_of,
    is_finn_layer,
    producer_of,
    set_attributes,
    set_datatype,
    shape_of,
)
from qonnx_ext.hardware.nodes import FLOAT, PASS_THROUGH, add_pass_through, kind_of, streams_of
from qonnx_ext.hardware.record import RECORDS, record_for
from qonnx_ext.ops.ranges import Range, declared_range
from qonnx_ext.targets import Options

OutputType = tuple[Range | None, str]  # the range of a layer's outputs (None for floats), and their datatype


def set_datatypes(editor: Editor, options: Options) -> dict[ir.Value, Range | None]:
    """Type each layer by its record's rule, and return the range of each stream. Unknown layers keep their types."""
    typing = Typing(editor, options)
    for node in filter(is_finn_layer, editor.nodes()):
        typing.visit(node)
    return typing.ranges


def datatype_for(bounds: Range, signed: bool = False) -> str:
    """Return the smallest datatype of at least two bits. FINN's generators take any one-bit type for bipolar."""
    low = min(bounds.min, -1) if signed else bounds.min
    high = max(bounds.max, 2) if low >= 0 else bounds.max
    return Range.between(low, high).datatype


def range_of_type(datatype: str) -> Range:
    """Return the range of a datatype that is known to be an integer type."""
    bounds = Range.of_datatype(datatype)
    assert bounds is not None
    return bounds


def type_of(value: ir.Value) -> str:
    return datatype_of(value) or FLOAT


class Typing:
    """The ranges found so far on the walk through the layers, and the moves that the records' rules share."""

    def __init__(self, editor: Editor, options: Options) -> None:
        self.editor, self.options = editor, options
        self.ranges: dict[ir.Value, Range | None] = {}  # per channel of the last axis; None for floats
        self._xnor_streams = _streams_into_xnor_layers(editor.graph)

    def visit(self, node: ir.Node) -> None:
        """Set the datatypes of a layer whose producers have been visited."""
        record = RECORDS.get(kind_of(node))
        if record is None or _has_other_number_formats(node):
            return
        for value in streams_of(node):
            if not kind_of(value.producer()):
                self._type_input_of_hardware(value)
            if type_of(value) == "BIPOLAR" and not record.takes_bipolar:
                raise ModelError(
                    f"{describe(node)} reads a BIPOLAR stream, which its generator misreads; make that INT2"
                )
        bounds, datatype = record.datatypes(self, node)
        set_attributes(node, dict(zip(record.input_types, map(type_of, inputs_of(node)))))
        if record.output_type:
            set_attributes(node, {record.output_type: datatype})
        for value in node.outputs:
            self.ranges[value] = bounds
            set_datatype(value, datatype)

    def range_of(self, value: ir.Value, channels: int | None = None) -> Range | None:
        """Return a tensor's range per channel, when it is read as vectors of so many channels (by default its own)."""
        bounds = self.ranges[value] if value in self.ranges else declared_range(value)
        if bounds is None or max(bounds.low.size, bounds.high.size) == 1:
            return bounds
        # Channels recur in a stream, so their ranges fit any multiple of their number.
        low, high = np.broadcast_arrays(bounds.low.reshape(-1), bounds.high.reshape(-1))
        repeats, remainder = divmod(channels or shape_of(value)[-1], low.size)
        return bounds.hull() if remainder else Range(np.tile(low, repeats), np.tile(high, repeats))

    def integers(self, node: ir.Node, channels: int | None = None, port: int = 0) -> Range:
        """Return the range of an input that must hold integers."""
        bounds = self.range_of(input_of(node, port), channels)
        if bounds is None:
            raise ModelError(f"{describe(node)} reads floats, but the layer takes only integers")
        return bounds

    def output_type_for(self, node: ir.Node, bounds: Range) -> str:
        return "BINARY" if node.outputs[0] in self._xnor_streams else datatype_for(bounds)

    def widen_inputs(self, node: ir.Node, datatype: str) -> None:
        """Make the layer's streams arrive in this datatype, which holds their ranges."""
        for port, value in enumerate(inputs_of(node)):
            if type_of(value) == datatype:
                continue
            producer = value.producer()
            if producer is not None and is_finn_layer(producer):
                if not record_for(producer.op_type).takes_any_output_type(producer):
                    producer = self._insert_pass_through(node, port)
                set_attributes(producer, {record_for(producer.op_type).output_type: datatype})
                if "accDataType" in producer.attributes:
                    set_attributes(producer, {"accDataType": datatype})
            set_datatype(input_of(node, port), datatype)

    def _insert_pass_through(self, node: ir.Node, port: int) -> ir.Node:
        if PASS_THROUGH not in self.options.target.layers:
            raise ModelError(f"{describe(node)} needs a wider input type than the layer before it can give")
        layer = producer_of(add_pass_through(self.editor, input_of(node, port)))
        if node.op_type != kind_of(node):  # the layers are specialized already
            layer.op_type, layer.domain = f"{layer.op_type}_hls", f"{layer.domain}.hls"
        self.visit(layer)
        self.editor.set_input(node, port, layer.outputs[0])
        return layer

    def _type_input_of_hardware(self, value: ir.Value) -> None:
        if declared_range(value) is None:
            set_datatype(value, FLOAT)
        elif datatype_of(value) == "BINARY" and value not in self._xnor_streams:
            self.ranges[value] = declared_range(value)
            set_datatype(value, "UINT2")


def _streams_into_xnor_layers(graph: ir.Graph) -> set[ir.Value]:
    """Find the streams that stay one bit wide, since an XNOR layer counts their bits."""
    found: set[ir.Value] = set()
    for node in filter(is_finn_layer, reversed(graph)):
        leads_to_one = record_for(node.op_type).passes_bits_on and found.intersection(node.outputs)
        if leads_to_one or attribute(node, "binaryXnorMode"):
            found.add(input_of(node))
    return found


def _has_other_number_formats(node: ir.Node) -> bool:
    """Tell whether someone else has given the layer fixed-point or float16 inputs."""
    datatypes = [attribute(node, name, FLOAT) for name in record_for(node.op_type).input_types]
    return any(datatype != FLOAT and Range.of_datatype(datatype) is None for datatype in datatypes)
