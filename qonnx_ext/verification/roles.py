"""Sorts nodes by their role: the standard or QONNX operator that computes as they do.

So a Thresholding layer has the role MultiThreshold, and is treated as one.
"""

from __future__ import annotations

import onnx_ir as ir

from qonnx_ext.graph.values import HARDWARE_DOMAIN, attribute, describe

ONNXRUNTIME_DOMAINS = ("", "com.microsoft", "ai.onnx.ml")

WEIGHTED_SUMS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "MVAU", "VVAU"})
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
PLAIN_SUMS = frozenset({"AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum"})
QUANTIZERS = frozenset({"Quant", "BipolarQuant", "Trunc", "QuantizeLinear"})
ROUNDINGS = frozenset({"Round", "Floor", "Ceil", "Sign", "FloatQuant"})
# Each result is an element of the first input.
MOVEMENTS = frozenset(
    {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Transpose", "Slice", "Split", "Gather", "Expand"}
    | {"DepthToSpace", "SpaceToDepth", "Tile"}
)
# These round nothing: each result is an element of an input, a constant or a truth value.
SELECTIONS = MOVEMENTS | frozenset(
    {"Relu", "Clip", "Max", "Min", "Abs", "Neg", "Concat", "Pad", "Where", "Cast", "Dropout", "Im2Col"}
    | {"MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "MultiThreshold"}
    | {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
)
# Elementwise, with an error relative to the result.
POWERS = frozenset({"LeakyRelu", "PRelu", "Sqrt", "Exp", "Pow", "Reciprocal", "Sum"})
# Elementwise, with an error relative to 1 as well.
CURVES = frozenset(
    {"Sigmoid", "HardSigmoid", "Tanh", "Erf", "Log", "Softplus", "Softsign", "Atan", "Celu", "Gelu", "HardSwish"}
    | {"Mish", "Elu", "Selu", "Swish"}
)
# Each element of the result depends on the same element of each input, after broadcasting.
ELEMENTWISE = frozenset(
    {"Relu", "Clip", "Max", "Min", "Abs", "Neg", "Cast", "Dropout", "BatchNormalization", "Scaler"}
    | {"DequantizeLinear", "MultiThreshold", "Requant", *ARITHMETIC, *POWERS, *CURVES, *QUANTIZERS, *ROUNDINGS}
)
# A constant offset on an input moves the result in proportion.
LINEAR = frozenset(
    {"BatchNormalization", "Cast", "Concat", "Pad", "MaxPool", "Im2Col", "Einsum"}
    | {*WEIGHTED_SUMS, *PLAIN_SUMS, *ARITHMETIC, *MOVEMENTS}
)

_ROLES_OF_LAYERS = {
    "Thresholding": "MultiThreshold",
    "ConvolutionInputGenerator": "Im2Col",
    "FMPadding": "Pad",
    "FMPadding_Pixel": "Pad",
    "DuplicateStreams": "Identity",
    "ReplicateStream": "Identity",
    "StreamingFIFO": "Identity",
    "StreamingDataWidthConverter": "Identity",
    "StreamingConcat": "Concat",
    "StreamingSplit": "Split",
    "StreamingMaxPool": "MaxPool",
    "AddStreams": "Add",
    "GlobalAccPool": "ReduceSum",
    "UpsampleNearestNeighbour": "Expand",
    "Shuffle": "Transpose",
    "InnerShuffle": "Transpose",
    "OuterShuffle": "Transpose",
    "Crop": "Slice",
    "Lookup": "Gather",
}
_ROLES_OF_FUNCTIONS = {
    "MaxPool": "MaxPool",
    "AccPool": "ReduceSum",
    "AvgPool": "ReduceMean",
    "QuantAvgPool": "QuantAvgPool2d",
    "add": "Add",
    "mul": "Mul",
    "Sub": "Sub",
}
_FUNCTION_ATTRIBUTES = {"Pool": "Function", "ChannelwiseOp": "Func", "StreamingEltwise": "eltwiseOp"}


def layer_name(node: ir.Node) -> str | None:
    """Return the name of a hardware layer without `_hls` or `_rtl`, or None for any other node."""
    return node.op_type.removesuffix("_hls").removesuffix("_rtl") if node.domain.startswith(HARDWARE_DOMAIN) else None


def role_of(node: ir.Node | None) -> str:
    """Name the standard or QONNX operator that computes as this node does, whatever the layout."""
    if node is None:
        return ""
    if (layer := layer_name(node)) in _FUNCTION_ATTRIBUTES:
        return _ROLES_OF_FUNCTIONS.get(str(attribute(node, _FUNCTION_ATTRIBUTES[layer])), layer)
    if layer is not None:
        return _ROLES_OF_LAYERS.get(layer, layer.removeprefix("Elementwise"))
    if node.domain not in ONNXRUNTIME_DOMAINS and not node.domain.startswith("qonnx."):
        return f"{node.domain}.{node.op_type}"  # a namesake need not compute alike
    if node.op_type in ("Resize", "Upsample") and attribute(node, "mode", "nearest") == "nearest":
        return "Expand"
    return {"MaxPoolNHWC": "MaxPool", "ZipMap": "Identity"}.get(node.op_type, node.op_type)


def has_fused_thresholds(node: ir.Node) -> bool:
    """Tell whether this is an MVAU or VVAU with an activation."""
    return layer_name(node) in ("MVAU", "VVAU") and not attribute(node, "noActivation", 0)


def describe_tensor(value: ir.Value) -> str:
    """Name a tensor in a message, by its producer if it has one."""
    return f"the result of {describe(node)}" if (node := value.producer()) else repr(value.name)


def outputs_of(node: ir.Node) -> list[ir.Value]:
    """List the node's outputs that are not omitted."""
    return [value for value in node.outputs if value.name]
