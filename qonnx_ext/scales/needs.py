"""What the readers of each tensor need of it. That decides which of its integer forms is worth building."""

from __future__ import annotations

import enum

import onnx_ir as ir

from qonnx_ext.graph.values import inputs_of, is_constant
from qonnx_ext.ops.elementwise import ALL_OP_TYPES
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.ops.movement import is_movement
from qonnx_ext.ops.traits import Trait, operators

QUANTIZERS = operators(Trait.INTEGER_QUANTIZER)
RANKINGS = operators(Trait.RANKS)
MAXIMA = operators(Trait.MAXIMUM)
REDUCTIONS = ("GlobalAveragePool", "ReduceMean", "ReduceSum")

_READ_INTEGERS = frozenset({*LAYERS, *RANKINGS, "QuantAvgPool2d"})
_PASS_FUNCTIONS_ON = frozenset({*ALL_OP_TYPES, *MAXIMA, "Concat", "Cast"})
_PASS_INTEGERS_ON = frozenset({*REDUCTIONS, "AveragePool", "Pad"})


class Need(enum.IntEnum):
    """A form that meets one need also meets those before it."""

    FLOATS = 0  # only graph outputs and float operators follow
    ORDER = 1  # thresholds follow, which take any function of an integer
    INTEGERS = 2  # a layer, a sum or the like follows, which takes `scale * integer + bias`


def needs_of(graph: ir.Graph, of_quantizers: Need) -> dict[ir.Value, Need]:
    """Return the highest need among each tensor's readers. Tensors that are needed only as `FLOATS` are left out."""
    nodes = list(graph)
    joins = _joins(nodes)
    needs: dict[ir.Value, Need] = {}
    for node in reversed(nodes):
        behind = max(needs.get(value, Need.FLOATS) for value in node.outputs)
        if node.op_type == "MultiThreshold":
            need = Need.ORDER
        elif node.op_type in QUANTIZERS:
            need = of_quantizers
        elif node.op_type in _READ_INTEGERS:
            need = Need.INTEGERS
        elif behind is Need.FLOATS:
            continue
        elif node not in joins and (node.op_type in _PASS_FUNCTIONS_ON or is_movement(node)):
            need = behind
        elif node in joins or node.op_type in _PASS_INTEGERS_ON:
            need = Need.INTEGERS
        else:
            continue
        for value in inputs_of(node):
            needs[value] = max(need, needs.get(value, need))
    return needs


def _joins(nodes: list[ir.Node]) -> set[ir.Node]:
    """Return the elementwise nodes that read two tensors, and not two functions of one as SiLU's Mul does."""
    joins = set()
    root_of: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        if node.op_type in ALL_OP_TYPES:
            roots = {root_of.get(value, value) for value in inputs_of(node) if not is_constant(value)}
            if len(roots) == 1:
                root_of[node.outputs[0]] = roots.pop()
            else:
                joins.add(node)
    return joins
