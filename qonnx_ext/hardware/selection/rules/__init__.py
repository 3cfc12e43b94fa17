"""One rule per lowered operator: it gives the hardware for a node, or refuses with the cause."""

from collections.abc import Callable

import onnx_ir as ir

from qonnx_ext.hardware.selection.choice import Choice, Planner
from qonnx_ext.hardware.selection.rules import arithmetic, floats, images, products, quantizers, routing
from qonnx_ext.ops.movement import RESHAPES

RULES: dict[str, Callable[[Planner, ir.Node], Choice]] = {
    "MatMul": products.matmul,
    "XnorPopcountMatMul": products.matmul,
    "Gather": products.lookup,
    "MultiThreshold": quantizers.multithreshold,
    "Quant": quantizers.wide_quantizer,
    "TopK": arithmetic.label_selection,
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Max"), arithmetic.binary),
    "Relu": arithmetic.relu,
    **dict.fromkeys(("Sigmoid", "Tanh"), floats.sigmoid),
    "Softmax": arithmetic.softmax,
    "LayerNormalization": arithmetic.layer_normalization,
    "Im2Col": images.im2col,
    "Pad": images.pad,
    "Slice": images.crop,
    "MaxPoolNHWC": images.max_pool,
    "QuantAvgPool2d": images.truncating_pool,
    "ReduceSum": floats.pixel_sum,
    **dict.fromkeys(("Resize", "Upsample"), images.upsample),
    "ConvTranspose": images.zero_insertion,
    **dict.fromkeys(RESHAPES, routing.reshape),
    "Transpose": routing.transpose,
    "Concat": routing.concat,
    "Split": routing.split,
}
