"""The one place where a graph is changed."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from qonnx_ext.graph.dead_nodes import remove_dead_nodes
from qonnx_ext.graph.names import NamePool
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    ANNOTATIONS_KEY,
    ORIGIN_KEY,
    Shape,
    all_values,
    annotations_of,
    describe,
    make_attributes,
    origin_of,
    set_datatype,
    shape_of,
    shared_shape,
)

NEUTRAL_OPERAND = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}  # as the second input, it changes nothing


class Fact(enum.Flag):
    """What a pass has ensured. An edit keeps the static shapes, since each new tensor gets one, and voids the rest."""

    NONE = 0
    STATIC_SHAPES = enum.auto()  # the operators are known, the inputs are static, and all shapes are inferred
    FOLDED_CONSTANTS = enum.auto()  # nothing but a quantizer computes on constants
    INTEGER_WEIGHTS = enum.auto()  # layers are plain Conv and MatMul nodes, with the weights' scales behind them
    LOWERED = enum.auto()  # streams are channels-last, and convolutions are windows and matrices
    TYPED = enum.auto()  # each hardware layer has the datatypes that follow from its ranges
    FOLDED = enum.auto()  # each hardware layer has a folding that its generator accepts


class Editor:
    """Adds nodes and constants, and redirects uses. Nothing deletes a node: `prune` drops what no output needs.

    New nodes go before `cursor`, the node being rewritten, so the graph stays sorted. They inherit its origin.
    """

    def __init__(self, model: ir.Model, tensor_names: set[str]) -> None:
        self.model = model
        self.graph = model.graph
        self.cursor: ir.Node | None = None
        self.notes: list[str] = []
        self.facts = Fact.NONE
        self._names = NamePool(tensor_names | {node.name or "" for node in self.graph})
        self._newly_named: set[ir.Value] = set()
        self._is_pruned = False

    @property
    def opset(self) -> int:
        return self.graph.opset_imports[""]

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """Put the cursor on each present node in turn (of these types, if given). New nodes are not visited."""
        for node in [node for node in self.graph if not op_types or node.op_type in op_types]:
            self.cursor = node
            yield node
        self.cursor = None

    def fork(self) -> tuple[Editor, dict[ir.Node, ir.Node]]:
        """Return an editor of a copy, for a question that needs edits, and each node's twin in it. Data is shared."""
        copy = Editor(self.model.clone(), self._names.taken)
        copy.facts = self.facts
        for value, twin in zip(all_values(self.graph), all_values(copy.graph), strict=True):
            twin.const_value, twin.meta[ANNOTATIONS_KEY] = value.const_value, dict(annotations_of(value))
        return copy, dict(zip(self.graph, copy.graph))

    def note(self, node: ir.Node, remark: str) -> None:
        """Record for the user why a node was left as it is."""
        self.notes.append(f"{describe(node)} {remark}")

    @contextlib.contextmanager
    def noting_refusal(self, node: ir.Node, outcome: str) -> Iterator[None]:
        """Turn a Refusal in the block into a note. `outcome` is what becomes of the node, as "is not converted"."""
        try:
            yield
        except Refusal as refusal:
            self.note(node, f"{outcome}: {refusal}")

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = np.float32, datatype: str | None = None) -> ir.Value:
        """Add an initializer with this data. `datatype` is its QONNX annotation."""
        value = self.initializer(ir.Tensor(np.asarray(data, dtype)))
        if datatype:
            set_datatype(value, datatype)
        return value

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = self._value("param", tuple(tensor.shape.numpy()), tensor.dtype)
        value.const_value = tensor
        self.graph.initializers.add(value)
        return value

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        shape: Shape | ir.Shape | None = None,
        dtype: ir.DataType | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Value:
        """Add a node, and return its only output. That has the first input's shape and type, unless they are given."""
        first = inputs[0]
        assert first is not None
        output = self._value(f"{op_type}_out", first.shape if shape is None else shape, dtype or first.dtype)
        self._insert(ir.Node(domain, op_type, inputs, make_attributes(attributes), outputs=[output]))
        return output

    def add_arithmetic(self, x: ir.Value, *steps: tuple[str, np.ndarray]) -> ir.Value:
        """Apply steps such as `("Mul", scale), ("Add", bias)` to `x`, and leave out those that change nothing."""
        for op_type, constant in effective_steps(*steps):
            x = self.add(op_type, [x, self.constant(constant)])
        return x

    def add_with_outputs(
        self, op_type: str, inputs: Sequence[ir.Value], shapes: Sequence[Shape], **attributes: Any
    ) -> list[ir.Value]:
        """Add a standard node with an output for each of these shapes, and return the outputs."""
        outputs = [self._value(f"{op_type}_out", shape, inputs[0].dtype) for shape in shapes]
        self._insert(ir.Node("", op_type, inputs, make_attributes(attributes), outputs=outputs))
        return outputs

    def copy(
        self,
        node: ir.Node,
        inputs: Sequence[ir.Value | None],
        shapes: Sequence[Shape] | None = None,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> list[ir.Value]:
        """Add a node like this one on other inputs, and return its outputs. The given attributes override its own."""
        outputs = [
            self._value(f"{node.op_type}_out", shapes[i] if shapes else old.shape, dtype or old.dtype)
            for i, old in enumerate(node.outputs)
        ]
        kept = [found for name, found in node.attributes.items() if name not in attributes]
        changed = make_attributes(attributes)
        self._insert(ir.Node(node.domain, node.op_type, inputs, [*kept, *changed], outputs=outputs))
        return outputs

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        if shape_of(value) == shape:
            return value
        return self.add("Reshape", [value, self.constant(shape, np.int64)], shape)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.add("Cast", [value], dtype=dtype, to=dtype.value)

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        return self.add("Transpose", [value], tuple(shape_of(value)[axis] for axis in perm), perm=list(perm))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Make the readers of a node's output read an equal value. Output names and annotations carry over."""
        if old is new:
            return
        self._mark_edited()
        for reader, position in old.uses():
            reader.replace_input_with(position, new)
        if old.is_graph_output():
            new = new if self.can_be_output(new) else self.add("Identity", [new])
            self.replace_output(old, new)
        elif new in self._newly_named:
            self._take_name(old, new)
        for key, entry in annotations_of(old).items():
            annotations_of(new).setdefault(key, entry)

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """Put a value in the place of a graph output, under its name. Nodes go on reading the old one."""
        self.graph.outputs[self.graph.outputs.index(old)] = new
        new.doc_string = old.doc_string
        self._take_name(old, new)

    def set_input(self, node: ir.Node, position: int, value: ir.Value) -> None:
        self._mark_edited()
        if position >= len(node.inputs):
            node.resize_inputs(position + 1)
        node.replace_input_with(position, value)

    def set_outputs(self, values: Sequence[ir.Value]) -> None:
        self._mark_edited()
        self.graph.outputs.clear()
        self.graph.outputs.extend(values)

    @staticmethod
    def can_be_output(value: ir.Value) -> bool:
        """Tell whether a value can become a graph output. qonnx needs each to come from a node of its own."""
        return value.producer() is not None and not value.is_graph_output()

    def prune(self) -> None:
        """Drop the nodes and initializers that no graph output depends on."""
        if not self._is_pruned:
            remove_dead_nodes(self.graph)
            self._newly_named = {value for value in self._newly_named if value.uses()}
            self._is_pruned = True

    def _mark_edited(self) -> None:
        self._is_pruned = False
        self.facts = self.facts & Fact.STATIC_SHAPES

    def _value(self, stem: str, shape: Shape | ir.Shape | None, dtype: ir.DataType | None) -> ir.Value:
        value = ir.Value(
            name=self._names.fresh(stem),
            shape=shared_shape(shape) if isinstance(shape, tuple) else shape,
            type=None if dtype is None else ir.TensorType(dtype),
        )
        self._newly_named.add(value)
        self._mark_edited()
        return value

    def _insert(self, node: ir.Node) -> None:
        node.name = self._names.fresh(node.op_type)
        self.graph.opset_imports.setdefault(node.domain, 1)
        if self.cursor is None:
            self.graph.append(node)
        else:
            node.metadata_props[ORIGIN_KEY] = origin_of(self.cursor)
            self.graph.insert_before(self.cursor, node)

    def _take_name(self, old: ir.Value, new: ir.Value) -> None:
        """Give the new value the old one's name. An unnamed producer was known by it, so it gets an origin."""
        producer = old.producer()
        if producer is not None and not producer.name:
            producer.metadata_props[ORIGIN_KEY] = origin_of(producer)
        name, old.name = old.name, self._names.fresh("replaced")
        new.name = name
        self._newly_named.discard(new)


def effective_steps(*steps: tuple[str, np.ndarray]) -> list[tuple[str, np.ndarray]]:
    """Return the steps, each an operator and its constant, that change their input."""
    return [(op_type, constant) for op_type, constant in steps if (constant != NEUTRAL_OPERAND[op_type]).any()]
