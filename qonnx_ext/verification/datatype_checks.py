"""Holds tensors to their FINN datatypes: those of their annotations, and those of the layers that they connect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.values import attribute, datatype_of, describe, input_of, inputs_of
from qonnx_ext.verification.kernels.common import DiscreteType, discrete_type
from qonnx_ext.verification.roles import MOVEMENTS, describe_tensor, has_fused_thresholds, layer_name, role_of

# qonnx's executor rounds an integer-annotated tensor that is off by no more than this.
_ROUNDED_BY_QONNX = 0.01
# The attributes in which FINN's layers state the datatypes of their ports.
_OF_FIRST_INPUT = (
    *("inputDataType", "InputDataType", "inputDataType0", "InputType", "input_data_type", "lhs_dtype"),
    *("inp_dtype", "dataType", "DataType", "data_type", "dtype"),
)
_OF_SECOND_INPUT = ("weightDataType", "inputDataType1", "rhs_dtype", "EmbeddingType", "paramDataType")
_OF_OUTPUTS = ("outputDataType", "OutputDataType", "out_dtype")


class DatatypeChecks:
    """Checks each tensor of a model as it is computed, and collects a sentence for each that does not fit."""

    def __init__(self, values: Iterable[ir.Value], nodes: Iterable[ir.Node]) -> None:
        self.false_annotations: dict[ir.Value, str] = {}
        self.narrow_layers: dict[ir.Value, str] = {}
        annotated = {value: annotated_type(value) for value in values}
        self._annotated = {
            value: datatype
            for value, datatype in annotated.items()
            if datatype and not _is_checked_upstream(value, datatype)
        }
        # For each tensor: the datatypes that layers give it, each with a layer and the name of its
        # attribute.
        self._ports: dict[ir.Value, dict[DiscreteType, tuple[ir.Node, str]]] = defaultdict(dict)
        for node in filter(layer_name, nodes):
            for value, name, datatype_name in _port_types(node):
                datatype = _looked_up(datatype_name, node) if datatype_name else None
                if datatype and (datatype != annotated[value] or value in self._annotated):
                    self._ports[value].setdefault(datatype, (node, name))

    def checked(self, value: ir.Value, data: np.ndarray) -> np.ndarray:
        """Check a tensor's data, and return it as qonnx's executor or a hardware layer would pass it on."""
        annotated, ports = self._annotated.get(value), self._ports.get(value, {})
        if not (annotated or ports) or not data.size or data.dtype.kind not in "biuf":
            return data
        fits_annotation = annotated is None or annotated.holds(data)
        if annotated and not fits_annotation:
            if (
                annotated.step == 1
                and data.dtype.kind == "f"
                and np.abs(np.rint(data) - data).max() <= _ROUNDED_BY_QONNX
            ):
                data = np.asarray(np.rint(data))
            if not annotated.holds(data) and not np.isnan(data).any():
                fault = f"is annotated {annotated.name}, but {_excess(data)}"
                self.false_annotations.setdefault(value, f"{describe_tensor(value)} {fault}")
        for datatype, (node, name) in ports.items():
            if (
                not (datatype == annotated and fits_annotation)
                and not datatype.holds(data)
                and not np.isnan(data).any()
            ):
                fault = f"has the {name} {datatype.name}, but tensor {value.name!r} {_excess(data)}"
                self.narrow_layers.setdefault(value, f"{describe(node)} {fault}")
                data = datatype.wrapped(data)
        return data


def _excess(data: np.ndarray) -> str:
    return f"holds values from {data.min():g} to {data.max():g} that it cannot represent"


def annotated_type(value: ir.Value) -> DiscreteType | None:
    """Return the tensor's annotation, if that is an integer or fixed-point type."""
    name = datatype_of(value)
    return _looked_up(name, value) if name else None


def _looked_up(name: str, owner: ir.Value | ir.Node) -> DiscreteType | None:
    try:
        return discrete_type(name)
    except ValueError as error:
        label = describe(owner) if isinstance(owner, ir.Node) else f"tensor {owner.name!r}"
        raise ModelError(f"{label} has {error}") from error


def _port_types(node: ir.Node) -> Iterator[tuple[ir.Value, str, str]]:
    """Go through a hardware layer's tensors, each with the name and the text of an attribute that types it."""
    inputs, outputs = inputs_of(node), [value for value in node.outputs if value.name]
    for name, found in node.attributes.items():
        typed: list[ir.Value] = []
        if name == "inputDataTypes":
            yield from ((value, name, text) for value, text in zip(inputs, found.value))
        elif name in _OF_FIRST_INPUT:
            typed = inputs if layer_name(node) in ("AddStreams", "StreamingConcat") else inputs[:1]
        elif name in _OF_SECOND_INPUT:
            typed = inputs[1:2]
        elif name in _OF_OUTPUTS or (name == "accDataType" and not has_fused_thresholds(node)):
            typed = outputs
        yield from ((value, name, found.value) for value in typed)


def _is_checked_upstream(value: ir.Value, datatype: DiscreteType) -> bool:
    """Tell whether the tensor only rearranges one of the same datatype."""
    node = value.producer()
    if node is None or (role := role_of(node)) == "Gather" or (role not in MOVEMENTS and role != "Im2Col"):
        return False
    is_padded = any(attribute(node, "pad_amount", ()))
    padding_fits = not is_padded or datatype.holds(np.array(attribute(node, "pad_value", 0)))
    return padding_fits and annotated_type(input_of(node)) == datatype
