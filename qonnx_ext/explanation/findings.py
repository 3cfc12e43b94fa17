"""What is said about one node of the user's file, and how a list of such findings reads."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

_WIDTH = 100
_NEWER_FINN = "finn-plus and FINN dev have a float layer for it, which the build then uses."

# The first entry whose phrase occurs in "OP_TYPE: reason" applies.
_ADVICE = (
    ("minifloat", "Use integer quantizers."),
    ("FloatQuant", "Use integer quantizers."),
    ("bits exceed the limit", "Use fewer bits, or raise max_multithreshold_bit_width (--max-bits)."),
    ("is not quantized", "Quantize the input, or annotate it with an integer datatype."),
    ("its weights are not", "Quantize its weights, with one scale per tensor or per output channel."),
    ("keeps float weights", "Quantize its weights, with one scale per tensor or per output channel."),
    ("2^24", "Give the branches of a sum one shared quantizer, or use fewer bits."),
    ("unequal scale", "Put a quantizer after the sum, or give its branches one shared quantizer."),
    ("different scales", "Give these activations one scale per tensor, or one shared quantizer."),
    ("no quantizer follows", "Put a quantizer after that activation."),
    ("Softmax: ", f"Move it behind the last layer. {_NEWER_FINN}"),
    ("LayerNormalization: ", f"Use BatchNorm, which folds into thresholds. {_NEWER_FINN}"),
    ("not a constant matrix", "Avoid products of two activations. finn-plus and FINN dev have an MVAU for some."),
    ("batch of", "Export with a batch size of 1."),
    ("repeat each pixel", "Use nearest-neighbour upsampling by whole factors."),
    ("interpolates", "Use nearest-neighbour upsampling by whole factors."),
    ("reads floats", "Put a quantizer before it."),
    ("Transpose: ", "Keep channels on one axis throughout, or use finn-plus or FINN dev, which have a Shuffle layer."),
    ("this FINN", "Use finn-plus, which has the most layers, or change the network here."),
    ("", "Replace it by operators that FINN has layers for, or move it before the first or behind the last layer."),
)


@dataclass(frozen=True)
class Finding:
    node: str
    op_type: str
    reason: str

    @property
    def advice(self) -> str:
        return next(advice for phrase, advice in _ADVICE if phrase in f"{self.op_type}: {self.reason}")


def listed(findings: Sequence[Finding], with_advice: bool = True) -> list[str]:
    """Findings with the same reason share an entry."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.op_type, finding.reason), []).append(finding)
    lines = []
    for (op_type, reason), group in groups.items():
        lines += [f"  {op_type} {finding.node!r}" for finding in group]
        for label, text in [("why:", reason), ("fix:", group[0].advice)][: 1 + with_advice]:
            wrapper = textwrap.TextWrapper(
                _WIDTH, f"      {label} ", " " * 11, break_long_words=False, break_on_hyphens=False
            )
            lines += wrapper.wrap(text)
    return lines
