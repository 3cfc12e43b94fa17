"""One rule per operator family: it maps the forms of a node's inputs to those of its outputs, or refuses."""

from qonnx_ext.ops.elementwise import ALL_OP_TYPES
from qonnx_ext.ops.movement import MOVEMENTS
from qonnx_ext.ops.traits import Trait, operators
from qonnx_ext.scales.analysis import Rule
from qonnx_ext.scales.rules import elementwise, movement_and_pools, quantizers, thresholds, weighted_sums, weights

REDUCTIONS = ("GlobalAveragePool", "ReduceMean", "ReduceSum")

_SHARED: dict[str, Rule] = {
    **dict.fromkeys(ALL_OP_TYPES, elementwise.elementwise),
    **dict.fromkeys(MOVEMENTS, movement_and_pools.movement),
    "Concat": elementwise.concat,
}

# For a model whose quantizers are yet to become thresholds.
RULES_BEFORE_CONVERSION: dict[str, Rule] = {
    **_SHARED,
    **dict.fromkeys(operators(Trait.LAYER), weighted_sums.weighted_sum),
    **dict.fromkeys(operators(Trait.MAXIMUM), movement_and_pools.maximum),
    **dict.fromkeys(REDUCTIONS, movement_and_pools.reduction),
    **dict.fromkeys(operators(Trait.INTEGER_QUANTIZER), quantizers.unit_quantizer),
    **dict.fromkeys(operators(Trait.RANKS), movement_and_pools.ranking),
    "AveragePool": movement_and_pools.average_pool,
    "QuantAvgPool2d": movement_and_pools.quantized_average_pool,
    "MultiThreshold": thresholds.multithreshold,
    "Cast": elementwise.cast,
}

ACTIVATION_RULES: dict[str, Rule] = {**RULES_BEFORE_CONVERSION, "Quant": quantizers.requantization}

WEIGHT_RULES: dict[str, Rule] = {
    **_SHARED,
    **dict.fromkeys(operators(Trait.LAYER), weights.weighted_layer),
    **dict.fromkeys((*operators(Trait.INTEGER_QUANTIZER), "DequantizeLinear"), weights.constant_quantizer),
    "Gather": weights.lookup,
}
