"""One rule per operator family: it maps the forms of a node's inputs to those of its outputs, or refuses."""

from qonnx_ext.affine.analysis import Rule
from qonnx_ext.affine.rules import elementwise, joins, layers, movement, pooling, quantizers, thresholds, weights
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.ops.movement import MOVEMENTS

_QUANTIZERS = ("Quant", "BipolarQuant", "Trunc")
_SHARED: dict[str, Rule] = {
    **dict.fromkeys(elementwise.OP_TYPES, elementwise.elementwise),
    **dict.fromkeys(MOVEMENTS, movement.movement),
    "Concat": joins.concat,
}

ACTIVATION_RULES: dict[str, Rule] = {
    **_SHARED,
    **dict.fromkeys(LAYERS, layers.layer),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool", "ReduceMax"), pooling.maximum),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean", "ReduceSum"), pooling.reduction),
    **dict.fromkeys(_QUANTIZERS, quantizers.quantizer),
    **dict.fromkeys(("TopK", "ArgMax", "ArgMin"), pooling.ranking),
    "AveragePool": pooling.average_pool,
    "QuantAvgPool2d": pooling.quantized_average_pool,
    "MultiThreshold": thresholds.multithreshold,
    "Cast": elementwise.cast,
}

WEIGHT_RULES: dict[str, Rule] = {
    **_SHARED,
    **dict.fromkeys(LAYERS, weights.weighted_layer),
    **dict.fromkeys((*_QUANTIZERS, "DequantizeLinear"), weights.constant_quantizer),
    "Gather": weights.lookup,
}
