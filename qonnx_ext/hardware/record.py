"""What is known of a hardware layer. Each kind of layer has one record: a subclass of `Layer` in `layers/`.

An instance is one layer of a graph, as a value. It does not refer to its node, so foldings can be tried on it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import onnx_ir as ir
from qonnx.core.datatype import DataType

from qonnx_ext.graph.values import Shape, datatype_of, inputs_of, is_finn_layer, origin_of, static_shape
from qonnx_ext.hardware.fabric import NOTHING, Fabric, Resources
from qonnx_ext.hardware.nodes import FLOAT, without_style
from qonnx_ext.hardware.schedule import EVERY_CYCLE, Schedule
from qonnx_ext.targets import MAX_WORD_BITS, Fault, Target

if TYPE_CHECKING:
    from qonnx_ext.hardware.datatypes import OutputType, Typing

Folding = dict[str, int]  # by attribute: PE, SIMD and parallel_window
Settings = Mapping[str, int | str]  # any attributes
Record = TypeVar("Record", bound="type[Layer]")

RECORDS: dict[str, type[Layer]] = {}  # by FINN's name for the layer, without `_hls` or `_rtl`


@dataclass(frozen=True)
class Tensor:
    """An input or output of a layer."""

    name: str
    shape: Shape
    datatype: str
    constant: ir.TensorProtocol | None = None  # the data of weights or thresholds; None for a stream

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[-1]

    @property
    def element_bits(self) -> int:
        return bits_of(self.datatype)

    @property
    def bits(self) -> int:
        return self.size * self.element_bits

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest value of a constant, and those of a stream's datatype."""
        if self.constant is None:
            return DataType[self.datatype].min(), DataType[self.datatype].max()
        data = self.constant.numpy()
        return float(np.min(data)), float(np.max(data))

    @functools.cached_property
    def live_bits(self) -> int:
        """The bits of an element that its values need. Synthesis drops the others from a table."""
        lowest, highest = self.extremes
        if not DataType[self.datatype].is_integer():
            return self.element_bits
        return min(self.element_bits, max(1, int(highest - lowest).bit_length()))

    @functools.cached_property
    def is_narrow(self) -> bool:
        """Whether no element has the lowest value of its datatype."""
        return self.extremes[0] > DataType[self.datatype].min()


@dataclass(frozen=True)
class Layer:
    """The defaults describe a layer that takes and gives PE channels in each cycle.

    A *port* is a position among the inputs or the outputs. A *word* is what moves through a port in one cycle.
    """

    name: str
    origin: str  # the node of the user's file that it is made of
    kind: str  # as `MVAU`
    style: str  # "hls" or "rtl", and "" before FINN has specialized it
    attributes: Mapping[str, Any]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    input_types: ClassVar[tuple[str, ...]] = ("inputDataType",)  # the attribute for each input's datatype
    output_type: ClassVar[str] = ""  # the same for its outputs, unless FINN derives their datatype
    parallelism: ClassVar[str] = "PE"  # the attribute for the number of channels in a word
    takes_bipolar: ClassVar[bool] = False
    passes_bits_on: ClassVar[bool] = False  # whether a one-bit stream to an XNOR layer may lead through it
    reads_depthwise_windows: ClassVar[bool] = False
    is_window_generator: ClassVar[bool] = False
    is_decomposed_by_finn: ClassVar[bool] = False  # whether a later step of FINN's makes other layers of it
    has_choice_of_style: ClassVar[bool] = False  # whether `styles` may list more than FINN's choice
    is_measured: ClassVar[bool] = False  # whether its resources were held against Vivado's, or only reasoned
    rtl_fault: ClassVar[Fault | None] = None  # on a target with this fault, the RTL style may compute wrongly

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        """Give the node's constants their datatypes, and return the range and the datatype of its outputs."""
        raise NotImplementedError

    @classmethod
    def takes_any_output_type(cls, node: ir.Node) -> bool:
        """Tell whether the node's result can be made wider than it need be."""
        return False

    @property
    def streams(self) -> list[Tensor]:
        """The inputs that are not constants."""
        return [tensor for tensor in self.inputs if tensor.constant is None]

    @property
    def pe(self) -> int:
        return self.attributes.get("PE") or 1

    @property
    def simd(self) -> int:
        return self.attributes.get("SIMD") or 1

    def limits(self) -> Folding:
        """Return, for PE and SIMD, the number that each must divide. Folding raises the first of them first."""
        channels = [tensor.channels for tensor in (*self.streams, *self.outputs)]
        return {self.parallelism: math.gcd(*channels)}

    def switches(self) -> dict[str, list[int]]:
        """Return the other attributes that belong to a folding, each with its values from the cheapest on."""
        return {}

    @property
    def folding(self) -> Folding:
        numbers = {name: self.attributes.get(name) or 1 for name in self.limits()}
        return numbers | {name: self.attributes.get(name, 0) for name in self.switches()}

    @property
    def is_writeable(self) -> bool:
        """Whether the driver writes its weights or thresholds."""
        return bool(self.attributes.get("runtime_writeable_weights"))

    def folded(self, settings: Settings) -> Layer:
        """Return the same layer with another folding, or other settings."""
        return replace(self, attributes={**self.attributes, **settings})

    def styles(self, fabric: Fabric, target: Target) -> list[str]:
        """List the styles among which the search may choose."""
        return [self.style]

    def alternatives(self, fabric: Fabric) -> list[list[Settings]]:
        """List what the search may choose beside the folding, none of which changes the timing. One of each list."""
        return []

    def violations(self, target: Target, readers: Sequence[Layer]) -> Iterator[str]:
        """Name each constraint that its folding breaks, given that PE and SIMD divide what they must."""
        if self.style != "rtl" and max(self.word_widths()) > MAX_WORD_BITS:
            yield f"a stream of an HLS layer has at most {MAX_WORD_BITS} bits"

    @property
    def has_usual_folding(self) -> bool:
        """Whether the search may choose its folding without being asked to."""
        return True

    def hazard(self, fabric: Fabric) -> str | None:
        """Say how its folding may give wrong results, though FINN takes it. The search avoids that if it can."""
        return None

    def input_elements(self, port: int) -> int:
        """Return the number of elements in a word of this input."""
        return self.attributes.get(self.parallelism) or 1

    def output_elements(self, port: int) -> int:
        return self.attributes.get(self.parallelism) or 1

    def input_width(self, port: int) -> int:
        """Return the number of bits in a word of this input."""
        return self.input_elements(port) * self.inputs[port].element_bits

    def output_width(self, port: int) -> int:
        return self.output_elements(port) * self.outputs[port].element_bits

    def input_words(self, port: int = 0) -> int:
        """Return the number of words in a frame of this input."""
        return self.inputs[port].size // self.input_elements(port)

    def output_words(self, port: int = 0) -> int:
        return self.outputs[port].size // self.output_elements(port)

    def word_widths(self) -> Iterator[int]:
        """Give the width in bits of each of its streams."""
        yield from (self.input_width(port) for port, tensor in enumerate(self.inputs) if tensor.constant is None)
        yield from map(self.output_width, range(len(self.outputs)))

    def weight_width(self) -> int:
        """Return the bits of weights that one PE reads in a cycle, where FINN's `mvau_wwidth_max` limits them."""
        return 0

    def schedule(self) -> Schedule | None:
        """Return when it reads and writes its words, or None if that is not known."""
        return self.word_by_word()

    def cycles(self) -> int | None:
        """Return the cycles from one frame to the next by its schedule, if it has one."""
        schedule = self.schedule()
        return None if schedule is None else schedule.cycles

    def word_by_word(self, stages: int = 2, rtl_latency: int = 1) -> Schedule:
        """Return the schedule of a loop over the frame that moves a word through every port in every cycle."""
        ports = [EVERY_CYCLE] * len(self.inputs), [EVERY_CYCLE] * len(self.outputs)
        if self.style == "rtl":
            return Schedule(self.output_words(), *ports, latency=rtl_latency)
        return Schedule(self.output_words(), *ports, stages=stages, restarts=True)

    def resources(self, fabric: Fabric) -> Resources:
        """Estimate what it takes, from its attributes and constants. The default is for one that only moves words."""
        control = fabric.logic(rtl_layer=1) if self.style == "rtl" else fabric.logic(hls_layer=1)
        return control + fabric.logic(register_bit=self.output_width(0) * len(self.outputs))


class UnknownLayer(Layer):
    """A layer without a record, such as attention, a loop or a user's own. It keeps its datatypes and its folding."""

    input_types = ()

    def limits(self) -> Folding:
        return {}

    def schedule(self) -> None:
        return None

    def resources(self, fabric: Fabric) -> Resources:
        """Give the least that it can take: a loop, its constants, and the layers of a body that it has."""
        bodies = [graph for graph in self.attributes.values() if isinstance(graph, ir.Graph)]
        inner = [read_layer(node).resources(fabric) for body in bodies for node in body if is_finn_layer(node)]
        constants = [tensor for tensor in self.inputs if tensor.constant is not None and not bodies]
        tables = [fabric.table(tensor.size, tensor.element_bits) for tensor in constants]
        return super().resources(fabric) + sum(inner + tables, NOTHING)


def record_of(*kinds: str) -> Callable[[Record], Record]:
    """Make the decorated class the record of the layers with these names."""

    def register(record: Record) -> Record:
        RECORDS.update(dict.fromkeys(kinds, record))
        return record

    return register


def record_for(op_type: str) -> type[Layer]:
    """Return the record for an operator type such as `MVAU` or `MVAU_hls`."""
    return RECORDS.get(without_style(op_type), UnknownLayer)


def read_layer(node: ir.Node, default_datatype: str = FLOAT) -> Layer:
    """Return a layer's node as a value. Its datatype attributes count before its tensors' annotations."""
    record, kind = record_for(node.op_type), without_style(node.op_type)
    attributes = {name: found.value for name, found in node.attributes.items()}

    def tensor(value: ir.Value, type_attribute: str) -> Tensor:
        datatype = attributes.get(type_attribute) or datatype_of(value) or default_datatype
        return Tensor(value.name or "", static_shape(value) or (1,), datatype, value.const_value)

    input_types = dict(enumerate(record.input_types))
    return record(
        name=node.name or "",
        origin=origin_of(node),
        kind=kind,
        style=node.op_type.removeprefix(kind).lstrip("_"),
        attributes=attributes,
        inputs=tuple(tensor(value, input_types.get(port, "")) for port, value in enumerate(inputs_of(node))),
        outputs=tuple(tensor(value, record.output_type) for value in node.outputs),
    )


@functools.cache
def bits_of(datatype: str) -> int:
    return DataType[datatype].bitwidth()
