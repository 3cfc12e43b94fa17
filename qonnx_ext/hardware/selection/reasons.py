"""Why a node is no hardware: a code, the node in the user's file, the cause and advice."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause

REASON_KEY = "qonnx_ext.reason"
_WRAPPER = textwrap.TextWrapper(
    width=100, initial_indent=" " * 6, subsequent_indent=" " * 11, break_long_words=False, break_on_hyphens=False
)
ADVICE = {
    Cause.UNSUPPORTED: "Replace it by operators that FINN has layers for, or move it before the first or behind the "
    "last layer.",
    Cause.UNQUANTIZED_INPUT: "Say how the input is quantized: for 8-bit pixels over 255, add --input-quant UINT8:1/255 "
    "(in Python, qonnx_ext.QuantizeInput).",
    Cause.FLOAT_WEIGHTS: "For float weights, add --weight-quant INT8 (in Python, qonnx_ext.QuantizeWeights) and check "
    "the accuracy. Quantized weights need one scale per tensor or per output channel.",
    Cause.FLOAT_OPERATOR: "Move that operator behind the last layer, or put a quantizer after it if FINN has a float "
    "layer for it.",
    Cause.NO_QUANTIZER_FOLLOWS: "Put a quantizer after that activation.",
    Cause.MIXED_SCALES: "Put a quantizer with one scale for the whole tensor before it.",
    Cause.FRACTIONAL_OFFSET: "Put a quantizer with a whole zero point before it.",
    Cause.NOT_MONOTONE: "Put a quantizer between it and the function before it.",
    Cause.TOO_WIDE: "Put a quantizer before it, or use fewer bits.",
    Cause.TOO_MANY_BITS: "Use fewer bits, or raise max_multithreshold_bit_width (--max-bits).",
    Cause.TOO_MANY_THRESHOLDS: "Use fewer bits, or one scale and bias per channel.",
    Cause.MINIFLOAT: "Use integer quantizers.",
    Cause.NOT_FLOAT32: "Export the model in float32.",
    Cause.NOT_STATIC: "Export with static shapes, and with constant weights and scales.",
    Cause.DYNAMIC_QUANTIZATION: "Quantize the model statically, as onnxruntime.quantization.quantize_static does.",
    Cause.READS_FLOATS: "Put a quantizer before it. To quantize a whole network, calibrate it with onnxruntime's "
    "quantize_static, or train it with Brevitas.",
    Cause.BATCH: "Give it a batch size of 1: --input-shape 1, or cleanup_model(model, override_inpsize=1). "
    "`qonnx-ext build` does so by itself where the samples are independent.",
    Cause.INTERPOLATES: "Resize by nearest neighbour, or bilinearly by whole factors.",
    Cause.SIGNED_INDICES: "Annotate the indices with an unsigned datatype, by model.set_tensor_datatype.",
    Cause.NOT_FINITE: "Use finite numbers: for a mask, -1e9 in place of minus infinity.",
    Cause.NEWER_FINN: "Use finn-plus, which has the most layers, or change the network here.",
}


@dataclass(frozen=True)
class Reason:
    """What the user has to change, for a node to become hardware."""

    code: Cause
    node: str  # in the user's file
    op_type: str
    cause: str
    own_advice: str = ""  # where that for the code would not do

    @property
    def advice(self) -> str:
        return self.own_advice or ADVICE[self.code]

    def to_dict(self) -> dict[str, str]:
        named = {"node": self.node, "op_type": self.op_type, "code": self.code.value}
        return named | {"reason": self.cause, "advice": self.advice}

    def write_on(self, node: ir.Node) -> None:
        node.metadata_props[REASON_KEY] = json.dumps(self.to_dict())

    @classmethod
    def recorded_on(cls, node: ir.Node) -> Reason | None:
        if REASON_KEY not in node.metadata_props:
            return None
        fields = json.loads(node.metadata_props[REASON_KEY])
        return cls(Cause(fields["code"]), fields["node"], fields["op_type"], fields["reason"], fields["advice"])


def listed(reasons: Sequence[Reason]) -> list[str]:
    """Return the lines that tell these reasons. Nodes with the same cause share an entry."""
    groups: dict[tuple[str, str], list[Reason]] = {}
    for reason in dict.fromkeys(reasons):
        groups.setdefault((reason.cause, reason.advice), []).append(reason)
    lines = []
    for (cause, advice), group in groups.items():
        lines += [f"  {reason.op_type} {reason.node!r}" for reason in group]
        lines += [*_WRAPPER.wrap(f"why: {cause}"), *_WRAPPER.wrap(f"fix: {advice}")]
    return lines
