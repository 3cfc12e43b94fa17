"""How a rewrite declines."""

from __future__ import annotations

import enum

import onnx_ir as ir


class Cause(enum.Enum):
    """The kind of a refusal. Callers choose their advice by it, and never by the message."""

    UNSUPPORTED = "unsupported"  # any other setting of an operator
    UNQUANTIZED_INPUT = "unquantized_input"  # a graph input holds floats
    FLOAT_WEIGHTS = "float_weights"  # a constant is not quantized, or not with one scale per output channel
    FLOAT_OPERATOR = "float_operator"  # float by nature, as Softmax is
    NO_QUANTIZER_FOLLOWS = "no_quantizer_follows"  # a non-linear function whose result is needed as integers
    MIXED_SCALES = "mixed_scales"  # scales or biases differ among values that are summed or compared
    FRACTIONAL_OFFSET = "fractional_offset"  # a zero point or pad value is no whole number of steps
    NOT_MONOTONE = "not_monotone"  # a maximum or a threshold needs a function that keeps the order
    TOO_WIDE = "too_wide"  # the integers would need too many bits
    TOO_MANY_BITS = "too_many_bits"  # a quantizer is above the limit for threshold tables
    TOO_MANY_THRESHOLDS = "too_many_thresholds"
    MINIFLOAT = "minifloat"
    NOT_FLOAT32 = "not_float32"  # tensors of another element type
    DYNAMIC_QUANTIZATION = "dynamic_quantization"  # a scale is computed from the data
    NOT_STATIC = "not_static"  # a shape, a parameter or weights are known only at run time
    READS_FLOATS = "reads_floats"  # a hardware layer takes integers only
    BATCH = "batch"  # FINN's windows take one image at a time
    INTERPOLATES = "interpolates"  # a Resize that does not repeat pixels
    SIGNED_INDICES = "signed_indices"
    NOT_FINITE = "not_finite"  # a constant holds an infinity or NaN
    NEWER_FINN = "newer_finn"  # another target has the layer


class Refusal(Exception):
    """A rewrite cannot be shown to be right. The message says why, and the node stays as it is.

    `node` is the node at fault, once that is known. If the fault lies with a graph input or a constant, `tensor` is it.
    """

    def __init__(
        self, message: str, code: Cause = Cause.UNSUPPORTED, node: ir.Node | None = None, tensor: ir.Value | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.node = node
        self.tensor = tensor
