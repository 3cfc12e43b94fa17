"""One small network for each row of the page on what is supported."""

import warnings
from collections import Counter

import numpy as np

from qonnx_ext.report.forecast import forecast
from qonnx_ext.targets import Options
from tests.helpers.builder import QONNX, Graph, along, ints
from tests.helpers.transformers import lstm, spelled_norm


def try_out(make, target):
    """`make` gets a quantized image of 4 channels, and its result goes through a quantizer into a last layer."""
    g = Graph(opset=17)
    image = g.quant(_pointwise(g, g.quant(g.input(1, 4, 6, 6))), 0.31)
    start = len(g.nodes)
    result = make(g, image)
    probed = {node.name for node in g.nodes[start:] if not node.name.startswith("beside_")}
    result = g.quant(result, 0.27)
    model = g.model(_pointwise(g, result) if len(g.shape(result)) == 4 else g.dense(result, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = forecast(model, options=Options(target))
    around = Counter(MVAU=sum(user_node.is_layer and user_node.name not in probed for user_node in found.user_nodes))
    layers = sorted(Counter(layer for user_node in found.user_nodes for layer in user_node.layers) - around)
    return (", ".join(layers) or "folded") if found.builds else "**no**"


def _pointwise(g, x, weights=None):
    return g.op("Conv", x, weights or g.weights(4, g.shape(x)[1], 1, 1), kernel_shape=[1, 1])


def _uncounted(make):
    """For a layer that a feature needs before it."""

    def renamed(g, x):
        start, result = len(g.nodes), make(g, x)
        for node in g.nodes[start:]:
            node.name = f"beside_{node.name}"
        return result

    return renamed


_other = _uncounted(lambda g, x: g.quant(_pointwise(g, x), 0.43))
_vector = _uncounted(lambda g, x: g.quant(g.dense(g.op("Flatten", x), 4)))


def _tokens(g, x):
    return g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 3, 1]), ints(1, 36, 4))


def _unary(op_type, *operands, **attributes):
    return lambda g, x: g.op(op_type, x, *operands, **attributes)


def _resize(mode):
    return _unary("Resize", "", [1, 1, 2, 2], mode=mode)


def _attention(g, x):
    return g.op("MatMul", _tokens(g, x), g.op("Transpose", _tokens(g, _other(g, x)), perm=[0, 2, 1]))


def _masked(make_mask):
    def masked_softmax(g, x):
        return g.op("Softmax", g.op("Where", make_mask(g), -np.inf, _tokens(g, x)))

    return masked_softmax


def _gated(g, x):
    gate = _uncounted(_pointwise)(g, x)
    return g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), _other(g, x))


def _volume(g, x):
    return g.op("Reshape", x, ints(1, 4, 3, 4, 3))


def _lstm(g, x):
    return lstm(g, g.op("Reshape", _vector(g, x), ints(1, 2, 2)), bits=4)[1]


OPERATORS = {
    "MatMul, Gemm": lambda g, x: g.dense(g.op("Flatten", x), 4),
    "MatMul of two activations": _attention,
    "MatMul with the weights on the left": lambda g, x: g.op("MatMul", g.weights(3, 36), _tokens(g, x)),
    "Conv": lambda g, x: g.conv(x, 4),
    "Conv, strided and dilated": lambda g, x: g.conv(x, 4, strides=[2, 2], dilations=[2, 2]),
    "Conv, depthwise": lambda g, x: g.conv(x, 4, group=4),
    "Conv, grouped": lambda g, x: g.conv(x, 4, group=2),
    "Conv in one dimension": lambda g, x: g.op("Flatten", g.conv(g.op("Reshape", x, ints(1, 4, 36)), 4)),
    "Conv in three dimensions": lambda g, x: g.op("Flatten", g.conv(_volume(g, x), 4)),
    "ConvTranspose": lambda g, x: g.op("ConvTranspose", x, g.weights(4, 4, 2, 2), kernel_shape=[2, 2], strides=[2, 2]),
    "BatchNormalization": lambda g, x: g.batchnorm(x),
    "Add, Sub, Mul, Div by a constant": _unary("Mul", along([1, 2, 0.3, 4], 1, 4)),
    **{name: _unary(name) for name in ("Relu", "LeakyRelu", "Selu", "Sigmoid", "Tanh", "HardSwish")},
    "SiLU, as x * Sigmoid(x)": lambda g, x: g.op("Mul", x, g.op("Sigmoid", x)),
    **{f"{name} of two streams": lambda g, x, op=name: g.op(op, x, _other(g, x)) for name in ("Add", "Sub", "Mul")},
    "Concat of channels": lambda g, x: g.op("Concat", x, _other(g, x), axis=1),
    "Concat with a constant, such as a class token": lambda g, x: g.op(
        "Concat", g.normal(1, 1, 4), _tokens(g, x), axis=1
    ),
    "Split of channels": lambda g, x: g.op("Add", *g.op("Split", x, outputs=2, axis=1)),
    "Slice of pixels": _unary("Slice", ints(1, 1), ints(5, 5), ints(2, 3)),
    "Pad with zeros": _unary("Pad", ints(0, 0, 1, 1, 0, 0, 1, 1)),
    "Pad of channels with zeros": _unary("Pad", ints(0, 1, 0, 0, 0, 1, 0, 0)),
    "Pad by replication": _unary("Pad", ints(0, 0, 1, 1, 0, 0, 1, 1), mode="edge"),
    "Pad by reflection": _unary("Pad", ints(0, 0, 1, 1, 0, 0, 1, 1), mode="reflect"),
    "Flatten, Reshape before a MatMul": _unary("Flatten"),
    "Transpose of height and width, then Conv": lambda g, x: g.conv(g.op("Transpose", x, perm=[0, 1, 3, 2]), 4),
    "MaxPool": _unary("MaxPool", kernel_shape=[2, 2], strides=[2, 2]),
    "MaxPool in three dimensions": lambda g, x: g.op("Flatten", g.op("MaxPool", _volume(g, x), kernel_shape=[2, 2, 2])),
    "ReduceMax over tokens": lambda g, x: g.op("ReduceMax", _tokens(g, x), axes=[1], keepdims=0),
    "ReduceMean of floats": lambda g, x: g.op("ReduceMean", g.op("Softmax", _tokens(g, x)), axes=[1], keepdims=0),
    "AveragePool": _unary("AveragePool", kernel_shape=[2, 2], strides=[2, 2]),
    "GlobalAveragePool": _unary("GlobalAveragePool"),
    "Resize by a whole factor, nearest": _resize("nearest"),
    "Resize by a whole factor, linear": _resize("linear"),
    "Resize down, nearest": _unary("Resize", "", [1, 1, 0.5, 0.5]),
    "Resize by a fraction, nearest": _unary("Resize", "", [1, 1, 1.5, 1.5]),
    "Resize by a fraction, linear": _unary("Resize", "", [1, 1, 1.5, 1.5], mode="linear"),
    "Softmax": lambda g, x: g.op("Softmax", _vector(g, x)),
    "LayerNormalization": lambda g, x: g.op("LayerNormalization", _vector(g, x), np.ones(4)),
    "LayerNorm, spelled out": lambda g, x: spelled_norm(g, _vector(g, x)),
    "RMS norm": lambda g, x: spelled_norm(g, _vector(g, x), centers=False),
    "Softmax behind a constant mask": _masked(lambda g: ~np.tri(36, 4, dtype=bool)),
    "Softmax behind a mask that is an input": _masked(lambda g: g.input(1, 1, 4, dtype=bool)),
    "Softmax times an activation, with no quantizer": lambda g, x: g.op(
        "MatMul", g.op("Softmax", _attention(g, x)), _tokens(g, x)
    ),
    "SiLU times a stream, with no quantizer": _gated,
    "QuantLSTMCell": _lstm,
    "LogSoftmax": lambda g, x: g.op("LogSoftmax", _vector(g, x)),
    "InstanceNormalization": _unary("InstanceNormalization", np.ones(4), np.zeros(4)),
}


def _with_weights(make):
    return lambda g, x: _pointwise(g, x, make(g, g.normal(4, 4, 1, 1)))


def _behind_a_layer(make):
    return lambda g, x: _pointwise(g, make(g, _pointwise(g, x)))


def _qcdq(g, x):
    levels = g.op("Clip", g.op("QuantizeLinear", x, 0.2, np.int8(0)), np.int8(-8), np.int8(7))
    return g.op("DequantizeLinear", levels, 0.2, np.int8(0))


def _qoperator(g, x):
    grid, weights = (0.05, np.uint8(128)), np.int8(g.normal(4, 4, 1, 1) * 20)
    levels = g.op("QLinearConv", g.op("QuantizeLinear", x, *grid), *grid, weights, 0.01, np.int8(0), *grid)
    return g.op("DequantizeLinear", levels, *grid)


def _minifloat(g, x):
    return g.op("FloatQuant", x, 1.0, 4.0, 3.0, 7.0, 448.0, domain=QONNX)


FORMATS = {
    "QONNX Quant, from Brevitas or QKeras": _behind_a_layer(lambda g, x: g.quant(x)),
    "The same with a zero point": _behind_a_layer(lambda g, x: g.quant(x, zero_point=3, signed=0)),
    "Weights with a scale per channel": _with_weights(lambda g, w: g.quant(w, along([0.1, 0.2, 0.3, 0.4], 0, 4))),
    "Weights with a scale per block": _with_weights(
        lambda g, w: g.quant(w, g.random.uniform(0.1, 0.2, (4, 2, 1, 1)).repeat(2, axis=1))
    ),
    "QuantizeLinear and DequantizeLinear (QDQ)": _behind_a_layer(lambda g, x: g.qdq(x, 0.05, np.uint8(121))),
    "The same around a Clip (QCDQ)": _behind_a_layer(_qcdq),
    "QLinearConv and its kin (QOperator)": _qoperator,
    "Round and Clip, spelled out": _behind_a_layer(lambda g, x: g.op("Clip", g.op("Round", x), -8, 7)),
    "Minifloats (FloatQuant)": _behind_a_layer(_minifloat),
    "Float weights": _with_weights(lambda g, w: g.constant(w)),
}


def _rounding_to(bits):
    return lambda g, x: g.quant(x, 4 / 2**bits, bits=bits)


BIT_WIDTHS = {
    "Weights of 1 bit (BipolarQuant)": _with_weights(lambda g, w: g.bipolar(w)),
    **{f"Weights of {bits} bits": _with_weights(_rounding_to(bits)) for bits in (2, 4, 8, 16)},
    "Activations of 1 bit (BipolarQuant)": _behind_a_layer(lambda g, x: g.bipolar(x)),
    **{f"Activations of {bits} bits": _behind_a_layer(_rounding_to(bits)) for bits in (2, 4, 8, 12, 16, 24)},
}
