"""One rule per operator family: it maps the forms of a node's inputs to those of its outputs, or refuses."""

from qonnx_ext.ops.elementwise import ALL_OP_TYPES
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.ops.movement import MOVEMENTS
from qonnx_ext.scales.analysis import Rule
from qonnx_ext.scales.needs import MAXIMA, QUANTIZERS, RANKINGS, REDUCTIONS
from qonnx_ext.scales.rules import elementwise, joins, movement, pooling, quantizers, thresholds, weighted_sums, weights

_SHARED: dict[str, Rule] = {
    **dict.fromkeys(ALL_OP_TYPES, elementwise.elementwise),
    **dict.fromkeys(MOVEMENTS, movement.movement),
    "Concat": joins.concat,
}

# For a model whose quantizers are yet to become thresholds.
RULES_BEFORE_CONVERSION: dict[str, Rule] = {
    **_SHARED,
    **dict.fromkeys(LAYERS, weighted_sums.weighted_sum),
    **dict.fromkeys(MAXIMA, pooling.maximum),
    **dict.fromkeys(REDUCTIONS, pooling.reduction),
    **dict.fromkeys(QUANTIZERS, quantizers.unit_quantizer),
    **dict.fromkeys(RANKINGS, pooling.ranking),
    "AveragePool": pooling.average_pool,
    "QuantAvgPool2d": pooling.quantized_average_pool,
    "MultiThreshold": thresholds.multithreshold,
    "Cast": elementwise.cast,
}

ACTIVATION_RULES: dict[str, Rule] = {**RULES_BEFORE_CONVERSION, "Quant": quantizers.requantization}

WEIGHT_RULES: dict[str, Rule] = {
    **_SHARED,
    **dict.fromkeys(LAYERS, weights.weighted_layer),
    **dict.fromkeys((*QUANTIZERS, "DequantizeLinear"), weights.constant_quantizer),
    "Gather": weights.lookup,
}
