"""What a selection rule is given, and what it returns."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import ORIGIN_KEY, Shape, datatype_of, is_op, origin_of, producer_of, values_read
from qonnx_ext.hardware.folding import Unit
from qonnx_ext.hardware.nodes import add_layer
from qonnx_ext.hardware.record import read_layer
from qonnx_ext.ops.ranges import Range, declared_range
from qonnx_ext.targets import MAX_INTEGER_BITS, TARGETS, Options


class Role(enum.IntEnum):
    """How much a node is worth in hardware, and so where it becomes hardware."""

    FLOAT = 0  # float arithmetic: only between core layers
    LINK = 1  # reordering, which the host does as well: only behind a core layer, and where another layer follows
    STREAM = 2  # other work on integers: wherever it is joined to the hardware
    CORE = 3  # what the hardware is for: always


@dataclass(frozen=True)
class Choice:
    """Hardware for one node. Its layers stand beside the node, on the same inputs, until the plan is carried out."""

    outputs: Sequence[ir.Value | None]  # in place of the node's own; None for one that nothing will read
    role: Role = Role.STREAM


class Planner:
    """The choices made so far on the walk through the graph, and the moves that the rules share."""

    def __init__(self, editor: Editor, options: Options) -> None:
        self.editor, self.options, self.target = editor, options, options.target
        self.choices: dict[ir.Node, Choice] = {}
        self.refusals: dict[ir.Node, Refusal] = {}
        self.has_core = False  # among the nodes so far
        # Planned layers add readers to the tensors, so the original ones are counted first.
        self._reads = Counter(value for node in editor.graph for value in values_read(node))
        self._reads.update(editor.graph.outputs)

    def has(self, kind: str) -> bool:
        """Tell whether the target has this layer."""
        return kind in self.target.layers

    def layer(self, kind: str, inputs: Sequence[ir.Value], shape: Shape, **attributes: Any) -> ir.Value:
        """Add a layer and return its output, or refuse if the target lacks it or no folding would work."""
        return self.layer_with_outputs(kind, inputs, [shape], **attributes)[0]

    def layer_with_outputs(
        self, kind: str, inputs: Sequence[ir.Value], shapes: Sequence[Shape], **attributes: Any
    ) -> list[ir.Value]:
        if not self.has(kind):
            others = " and ".join(name for name, target in TARGETS.items() if kind in target.layers)
            raise Refusal(f"it needs the {kind} layer of {others}", Cause.NEWER_FINN)
        outputs = add_layer(self.editor, kind, inputs, shapes, **attributes)
        # It is judged as HLS, which is stricter. A user's file may ask for RTL, so then the build has the last word.
        layer = read_layer(producer_of(outputs[0]), default_datatype=datatype_of(inputs[0]) or "INT2")
        if not self.options.keeps_stock_layers and (why := Unit(layer).why_unfoldable(self.target)):
            raise Refusal(f"no folding suits its {kind} layer, since {why}", Cause.TOO_WIDE)
        return outputs

    def altered(
        self, layer: ir.Node, inputs: Sequence[ir.Value | None], shapes: Sequence[Shape] | None = None, **settings: Any
    ) -> list[ir.Value]:
        """Add a copy of a planned layer that takes on the work of the node behind it. It keeps the layer's origin."""
        outputs = self.editor.copy(layer, inputs, shapes, **settings)
        producer_of(outputs[0]).metadata_props[ORIGIN_KEY] = origin_of(layer)
        return outputs

    def is_read_once(self, value: ir.Value) -> bool:
        return self._reads[value] == 1

    def sole_reader(self, value: ir.Value, *op_types: str) -> ir.Node | None:
        """Return the node of these types that alone reads the tensor, as its first input."""
        readers = [reader for reader, position in value.uses() if position == 0 and is_op(reader, *op_types)]
        return readers[0] if readers and self.is_read_once(value) else None

    def layer_before(self, value: ir.Value) -> ir.Node | None:
        """Return the layer that is planned to give this tensor, if no other reader would mind a change to it."""
        producer = value.producer()
        if producer not in self.choices or not self.is_read_once(value) or len(producer.outputs) > 1:
            return None
        (planned,) = self.choices[producer].outputs
        return None if planned is None or planned in producer.inputs else planned.producer()

    def integers(self, value: ir.Value) -> Range:
        """Return the range of a tensor that a layer needs as integers, or refuse."""
        bounds = declared_range(value)
        if bounds is None:
            raise Refusal("it reads floats", Cause.READS_FLOATS)
        if bounds.bits > MAX_INTEGER_BITS:
            raise Refusal(f"it reads integers of {bounds.bits} bits, more than {MAX_INTEGER_BITS}", Cause.TOO_WIDE)
        return bounds

    def comparable_integers(self, value: ir.Value) -> Range:
        """Do the same for a search of the maximum. HLS starts that from the type's lowest value, computed in an int."""
        bounds = self.integers(value)
        if bounds.min < 0 and bounds.bits > 32:
            raise Refusal(f"it compares signed integers of {bounds.bits} bits, more than 32", Cause.TOO_WIDE)
        return bounds

    def role_for(self, *inputs: ir.Value, on_integers: Role = Role.STREAM) -> Role:
        """Return the role of a layer that takes floats as well as integers, where the target has floats at all."""
        if self.target.has_floats and any(declared_range(value) is None for value in inputs):
            return Role.FLOAT
        for value in inputs:
            self.integers(value)
        return on_integers
