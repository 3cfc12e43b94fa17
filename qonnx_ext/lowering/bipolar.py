"""Bipolar streams. FINN counts bits when both factors are bipolar, and has no bipolar zero to pad with."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    QONNX_DOMAIN,
    attribute,
    constant_of,
    data_of,
    datatype_of,
    has_one_reader,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    produced_by,
    set_attributes,
    set_datatype,
    shape_of,
)
from qonnx_ext.lowering.products import depthwise_kernel
from qonnx_ext.ops.movement import RESHAPES
from qonnx_ext.ops.ranges import Range


@dataclass(frozen=True)
class _Reach:
    """Where the levels of a bipolar tensor go."""

    tensors: list[ir.Value]  # those that hold these same levels
    readers: list[ir.Node]  # the nodes that finally compute with them

    @classmethod
    def of(cls, source: ir.Value) -> _Reach:
        tensors, readers = [source], []
        for value in tensors:
            for reader, _ in value.uses():
                is_padded = any(attribute(reader, "pad_amount", attribute(reader, "pads", ())))
                if is_op(reader, *RESHAPES, "Transpose", "Split", "Im2Col", "MaxPoolNHWC") and not is_padded:
                    tensors += reader.outputs
                else:
                    readers.append(reader)
        return cls(tensors, readers)

    def ends_in_xnor_layers(self) -> bool:
        if not self.readers or any(value.is_graph_output() for value in self.tensors):
            return False
        matrices = map(_dense_weights, self.readers)
        return all(matrix is not None and (np.abs(matrix) == 1).all() for matrix in matrices)

    def can_stay_bipolar(self) -> bool:
        """Tell whether only MVAUs read it, with weights that FINN cannot narrow to one bit and take for bipolar."""
        if any(produced_by(value, "MaxPoolNHWC") for value in self.tensors):  # HLS reads the bit for +1 as -1
            return False
        matrices = map(_dense_weights, self.readers)
        return all(each is not None and (np.abs(each).max() > 1 or len(np.unique(each)) == 3) for each in matrices)


def encode_bipolar_streams(editor: Editor, fuses_thresholds: bool) -> bool:
    """Make a bipolar quantizer binary before XNOR layers, leave it inside an MVAU, and else make it two bits wide.

    Return whether XNOR layers were made. Their correction, `2 * count - K`, is still to be streamlined away.
    """
    of_inputs = [_Reach.of(value) for value in editor.graph.inputs if datatype_of(value) == "BIPOLAR"]
    stay_bipolar = {value for reach in of_inputs if reach.can_stay_bipolar() for value in reach.tensors}
    xnor_layers: list[ir.Node] = []
    for node in editor.nodes("MultiThreshold"):
        thresholds = input_of(node, 1)
        if datatype_of(node.outputs[0]) != "BIPOLAR" or not is_constant(thresholds):
            continue
        reach, source = _Reach.of(node.outputs[0]), input_of(node)
        follows_dense_layer = _dense_weights(source.producer()) is not None and has_one_reader(source)
        if reach.ends_in_xnor_layers():
            _set_levels(node, reach, "BINARY", lowest=0.0)
            xnor_layers += reach.readers
        elif fuses_thresholds and follows_dense_layer and reach.can_stay_bipolar():
            stay_bipolar.update(reach.tensors)
        else:  # two steps at each threshold lead from -1 to 1
            doubled = editor.constant(data_of(thresholds).repeat(2, axis=1), datatype=datatype_of(thresholds))
            editor.set_input(node, 1, doubled)
            _set_levels(node, reach, "INT2", lowest=-1.0)
    for node in xnor_layers:
        _count_bits(editor, node)
    editor.prune()
    streams = [*editor.graph.inputs, *(value for node in editor.graph for value in node.outputs)]
    operands = [value for node in editor.nodes("Gather", "Add", "Mul") for value in inputs_of(node)]
    for value in (*streams, *filter(is_constant, operands)):
        if datatype_of(value) == "BIPOLAR" and value not in stay_bipolar:
            set_datatype(value, "INT2")
    return bool(xnor_layers)


def annotate_scaled_counts(editor: Editor) -> None:
    """Annotate `factor * count` as integers where the corrected count stays for a reader of integers, such as a layer.

    The factor is 2, times any multiplier that has been folded into the correction.
    """
    for node in editor.nodes("Add"):
        scaling = produced_by(input_of(node), "Mul")
        if scaling is None or datatype_of(node.outputs[0]) is None:
            continue
        counting, factor = produced_by(input_of(scaling), "XnorPopcountMatMul"), constant_of(input_of(scaling, 1))
        if counting is not None and factor is not None and (factors := Range.of_data(factor)) is not None:
            counts = Range.between(0, shape_of(input_of(counting))[-1])
            set_datatype(input_of(node), (counts * factors.hull()).datatype)


def _dense_weights(node: ir.Node | None) -> np.ndarray | None:
    """Return the integer matrix of a MatMul that becomes an MVAU, and None for any other node."""
    if node is None or not is_op(node, "MatMul") or depthwise_kernel(node):
        return None
    weights = constant_of(input_of(node, 1))
    return weights if weights is not None and weights.ndim == 2 and Range.of_data(weights) else None


def _set_levels(node: ir.Node, reach: _Reach, datatype: str, lowest: float) -> None:
    set_attributes(node, {"out_dtype": datatype, "out_scale": 1.0, "out_bias": lowest})
    for value in reach.tensors:
        set_datatype(value, datatype)


def _count_bits(editor: Editor, node: ir.Node) -> None:
    """Write a product of K bipolar pairs as `2 * count - K`, where `count` is the number of equal pairs."""
    editor.cursor, weights = node, data_of(input_of(node, 1))
    inputs = [input_of(node), editor.constant(weights > 0, datatype="BINARY")]
    count = editor.add("XnorPopcountMatMul", inputs, node.outputs[0].shape, domain=QONNX_DOMAIN)
    set_datatype(count, Range.between(0, len(weights)).datatype)
    product = editor.add_arithmetic(count, ("Mul", np.array(2)), ("Add", np.array(-len(weights))))
    editor.replace(node.outputs[0], product)
