"""Lookup and LabelSelect, the layers that take or give indices."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute, constant_of, input_of, set_datatype
from qonnx_ext.hardware.datatypes import OutputType, Typing, range_of_type, type_of
from qonnx_ext.hardware.fabric import DMA, Fabric, Resources
from qonnx_ext.hardware.record import Folding, Layer, record_of
from qonnx_ext.hardware.schedule import Schedule, gather_then_give
from qonnx_ext.ops.ranges import Range


@record_of("Lookup")
class Lookup(Layer):
    """Takes one index in a cycle, and gives that whole row of an embedding table."""

    input_types = ("InputType", "EmbeddingType")

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        embeddings = np.asarray(constant_of(input_of(node, 1)))
        bounds = Range.between(embeddings.min(axis=0), embeddings.max(axis=0))
        datatype = typing.output_type_for(node, bounds.hull())
        set_datatype(input_of(node, 1), datatype)
        return bounds, datatype

    def limits(self) -> Folding:
        return {}

    def output_elements(self, port: int) -> int:
        return self.outputs[0].channels

    def schedule(self) -> Schedule | None:
        return None if self.attributes.get("mem_mode") == "external" else self.word_by_word()

    def resources(self, fabric: Fabric) -> Resources:
        if self.attributes.get("mem_mode") == "external":
            return DMA
        rows, bits = self.attributes["NumEmbeddings"], self.attributes["EmbeddingDim"] * self.inputs[1].element_bits
        table = fabric.table(rows, bits, self.attributes.get("ram_style", "block"))
        return fabric.logic(hls_layer=1, register_bit=bits) + table


@record_of("LabelSelect")
class LabelSelect(Layer):
    """Gives the indices of the K largest elements of a vector, one in a cycle."""

    output_type = "outputDataType"
    is_measured = True

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        inputs, declared = typing.integers(node), range_of_type(type_of(input_of(node)))
        if attribute(node, "K") > 1 and inputs.min == declared.min:  # the type's lowest value would get the label 0
            typing.widen_inputs(node, Range.between(inputs.min - 1, declared.max).datatype)
        labels = Range.between(0, attribute(node, "Labels") - 1)
        return labels, attribute(node, "outputDataType") or labels.datatype

    def limits(self) -> Folding:
        return {"PE": self.inputs[0].channels}

    def output_elements(self, port: int) -> int:
        return 1

    def schedule(self) -> Schedule:
        reads, writes = self.attributes["Labels"] // self.pe, self.attributes["K"]
        return gather_then_give(self.input_words() // reads, reads, writes)

    def resources(self, fabric: Fabric) -> Resources:
        """Each PE compares with the K largest so far, and replaces them and their labels."""
        bits = self.pe * self.attributes["K"] * (self.inputs[0].element_bits + self.outputs[0].element_bits)
        return fabric.logic(hls_layer=1, adder_bit=bits, register_bit=bits)
