"""The kinds of standard and QONNX operators. The stages' tables of rules are keyed by these."""

from __future__ import annotations

import enum
import functools

import onnx_ir as ir

from qonnx_ext.graph.values import is_op


class Trait(enum.Flag):
    ELEMENTWISE = enum.auto()  # each result depends only on the operands' elements at its place, after broadcasting
    RESHAPES = enum.auto()  # the elements of the first input, in their order
    MOVES = enum.auto()  # only selects and rearranges the elements of the first input
    MOVES_IN_SOME_MODES = enum.auto()
    CHANNELS_FIRST = enum.auto()  # takes `[batch, channels, ...]`, and treats each sample alone
    LAYER = enum.auto()  # multiplies by weights and sums
    MAXIMUM = enum.auto()  # the largest element of each window
    REDUCES = enum.auto()  # combines the elements along its `axes`
    ALONG_AXIS = enum.auto()  # works along its `axis`, and treats each position on the other axes alone
    RANKS = enum.auto()  # gives the indices of the largest or smallest elements
    INTEGER_QUANTIZER = enum.auto()
    READS_SHAPE = enum.auto()  # needs only the shape of its input
    RANDOM = enum.auto()


_TABLE = {
    "Add Sub Mul Div Pow Mod Max Min Sum Mean Neg Abs Sign Ceil Floor Round Clip Reciprocal Sqrt": Trait.ELEMENTWISE,
    "Exp Log Erf Sin Cos Tan Atan Tanh Sigmoid HardSigmoid Softplus Softsign": Trait.ELEMENTWISE,
    "Relu LeakyRelu PRelu ThresholdedRelu Elu Selu Celu Gelu HardSwish Swish Mish": Trait.ELEMENTWISE,
    "Cast Where Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not FloatQuant": Trait.ELEMENTWISE,
    "Quant BipolarQuant Trunc": Trait.ELEMENTWISE | Trait.INTEGER_QUANTIZER,
    "Reshape Flatten Squeeze Unsqueeze Identity": Trait.RESHAPES | Trait.MOVES,
    "Transpose Slice Gather Expand Tile": Trait.MOVES,
    "Split": Trait.MOVES | Trait.ALONG_AXIS,
    "DepthToSpace SpaceToDepth": Trait.MOVES | Trait.CHANNELS_FIRST,
    "Resize Upsample Pad": Trait.MOVES_IN_SOME_MODES,
    "Conv ConvTranspose": Trait.LAYER | Trait.CHANNELS_FIRST,
    "MatMul": Trait.LAYER,
    "BatchNormalization InstanceNormalization GroupNormalization LRN": Trait.CHANNELS_FIRST,
    "AveragePool GlobalAveragePool": Trait.CHANNELS_FIRST,
    "MaxPool GlobalMaxPool": Trait.CHANNELS_FIRST | Trait.MAXIMUM,
    "ReduceMax": Trait.REDUCES | Trait.MAXIMUM,
    "ReduceMin ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp": Trait.REDUCES,
    "Concat Softmax LogSoftmax Hardmax LayerNormalization RMSNormalization LpNormalization": Trait.ALONG_AXIS,
    "TopK ArgMax ArgMin": Trait.ALONG_AXIS | Trait.RANKS,
    "Shape Size": Trait.READS_SHAPE,
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial": Trait.RANDOM,
}
_TRAITS = {op_type: traits for op_types, traits in _TABLE.items() for op_type in op_types.split()}


@functools.cache
def operators(traits: Trait) -> tuple[str, ...]:
    """Return the operators that have any of these traits."""
    return tuple(op_type for op_type, own in _TRAITS.items() if own & traits)


def has_trait(node: ir.Node, traits: Trait) -> bool:
    """Tell whether the node has any of these traits. A namesake from another domain has none."""
    return node.op_type in operators(traits) and is_op(node, node.op_type)
