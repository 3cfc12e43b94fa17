"""The tensors at which a model rounds to levels. There noise either vanishes, or grows to a whole step."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute, datatype_of, inputs_of, is_op, produced_by, static_shape
from qonnx_ext.ops.quantizers import Quantizer, is_integer_quantizer, read_quantizer
from qonnx_ext.ops.ranges import Range
from qonnx_ext.ops.refusal import Refusal
from qonnx_ext.verification.program import Program


@dataclass(frozen=True, eq=False)
class Site:
    """Levels here rise with the input, and count from the zero point."""

    node: ir.Node
    quantizer: Quantizer | None
    unit: np.ndarray  # what one level is worth in the node's output
    zero_point: np.ndarray

    @property
    def value(self) -> ir.Value:
        return self.node.outputs[0]

    def levels(self, output: np.ndarray) -> np.ndarray:
        if self.quantizer is None:
            return output if self.unit == 1 else output / self.unit
        return np.rint(output / self.unit + self.zero_point) - self.zero_point


def find_sites(program: Program) -> dict[ir.Value, Site]:
    sites = {}
    for node in program.nodes:
        output = node.outputs[0]
        shape = static_shape(output)
        if shape is None or 0 in shape or output.dtype != ir.DataType.FLOAT:
            continue
        if is_integer_quantizer(node):
            with contextlib.suppress(Refusal):
                quantizer = read_quantizer(node)
                direction = np.sign(quantizer.step).astype(np.float32)
                sites[output] = Site(node, quantizer, quantizer.scale * direction, quantizer.zero_point * direction)
        elif _is_difference_of_staircases(node) or _gives_levels(node):
            unit = attribute(node, "out_scale", 1.0) if Range.of_datatype(datatype_of(output)) is None else 1.0
            sites[output] = Site(node, None, np.array(unit or 1.0, np.float32), np.zeros((), np.float32))
    return sites


def _gives_levels(node: ir.Node) -> bool:
    if is_op(node, "MultiThreshold"):
        return not any(_is_difference_of_staircases(reader) for reader, _ in node.outputs[0].uses())
    is_fused_activation = attribute(node, "noActivation") == 0
    return is_fused_activation or (bool(node.domain) and node.op_type.startswith(("Thresh", "Requant", "QuantAvgPool")))


def _is_difference_of_staircases(node: ir.Node) -> bool:
    """How a non-monotone activation and its quantizer are streamlined. Neither half is a site of its own."""
    halves = [produced_by(value, "MultiThreshold") for value in inputs_of(node)]
    return is_op(node, "Sub") and None not in halves and len({half.inputs[0] for half in halves if half}) == 1
