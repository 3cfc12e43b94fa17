"""onnxruntime's operators on quantized tensors: what each computes, and where it has its scales and zero points."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx
import onnx_ir as ir

from qonnx_ext.graph.values import input_of, inputs_of


class Grid(NamedTuple):
    """The positions of a quantized tensor's scale and zero point among a node's inputs."""

    scale: int | None
    zero_point: int


@dataclass(frozen=True, eq=False)
class QOperator:
    """A float operator between the dequantization of its operands and the quantization of its result."""

    op_type: str  # of the float operator, which has the same attributes
    operands: Mapping[int, Grid]  # by position
    result: Grid | None  # None for int32 sums
    bias: int | None = None  # the position of int32 values, whose scale is the product of the operands'
    rounds_last: bool = False  # its kernel adds the zero point before it rounds, which QuantizeLinear does after


_ONE = {0: Grid(1, 2)}
_TWO = {0: Grid(1, 2), 3: Grid(4, 5)}
_TWO_UNSCALED = {0: Grid(None, 2), 1: Grid(None, 3)}

QOPERATORS = {
    "QLinearConv": QOperator("Conv", _TWO, Grid(6, 7), bias=8),
    "QLinearMatMul": QOperator("MatMul", _TWO, Grid(6, 7)),
    "QGemm": QOperator("Gemm", _TWO, Grid(7, 8), bias=6),
    "QLinearAdd": QOperator("Add", _TWO, Grid(6, 7), rounds_last=True),
    "QLinearMul": QOperator("Mul", _TWO, Grid(6, 7), rounds_last=True),
    "QLinearLeakyRelu": QOperator("LeakyRelu", _ONE, Grid(3, 4)),
    "QLinearSigmoid": QOperator("Sigmoid", _ONE, Grid(3, 4)),
    "QLinearAveragePool": QOperator("AveragePool", _ONE, Grid(3, 4), rounds_last=True),
    "QLinearGlobalAveragePool": QOperator("GlobalAveragePool", _ONE, Grid(3, 4)),
    "QLinearWhere": QOperator("Where", {1: Grid(2, 3), 4: Grid(5, 6)}, Grid(7, 8)),
    "ConvInteger": QOperator("Conv", _TWO_UNSCALED, None),
    "MatMulInteger": QOperator("MatMul", _TWO_UNSCALED, None),
}
DYNAMIC_QUANTIZERS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


def dynamic_quantizer_of(node: ir.Node) -> ir.Node | None:
    """Return the node that finds the scale of this one's operands at run time. That may be the node itself."""
    candidates = (node, *(value.producer() for value in inputs_of(node)))
    return next((found for found in candidates if found is not None and found.op_type in DYNAMIC_QUANTIZERS), None)


def with_all_inputs(node: ir.Node) -> onnx.NodeProto:
    """Return the node with empty names for omitted inputs. onnxruntime ends the process if some have too few."""
    required, count = [], 0
    if node.op_type == "QLinearConcat":
        # The result's scale and zero point, then each operand with its own.
        required = list(range(2 + 3 * max(len(node.inputs) // 3, 1)))
    elif node.op_type == "QLinearWhere":
        required = list(range(9))
    elif (operator := QOPERATORS.get(node.op_type)) is not None and operator.result is not None:
        required = [*operator.operands, *(grid.scale for grid in operator.operands.values() if grid.scale)]
        count = operator.result.zero_point + 1
    for position in required:
        input_of(node, position)
    proto = ir.serde.serialize_node(node)
    proto.input.extend([""] * (count - len(proto.input)))
    return proto
