"""Parts of transformers and recurrent networks, written as their exporters write them."""

import numpy as np

from tests.helpers.builder import QONNX, ints

LSTM_QUANTIZERS = {  # each with its scale at 8 bits
    "output": 0.0063,
    "cell_state": 0.0171,
    **{f"{gate}_acc": 0.0311 + 0.0013 * i for i, gate in enumerate(("input", "forget", "cell", "output"))},
    "input_sigmoid": 0.00371,
    "forget_sigmoid": 0.00383,
    "cell_tanh": 0.00751,
    "output_sigmoid": 0.00397,
    "hidden_state_tanh": 0.00733,
}


def linear(g, x, width, scale=0.3137, **quantizer):
    return g.quant(g.op("Add", g.dense(x, width), g.normal(width, size=0.3)), scale, **quantizer)


def tokens(g, count=5, width=6, **quantizer):
    """Return `[1, count, width]` levels that a hardware layer gives."""
    return linear(g, g.quant(g.input(1, count, 3), 0.0371, bits=8), width, **quantizer)


def ending(g, x):
    return g.model(g.dense(g.quant(x, 0.1713), 2))


def heads(g, x, count, width=3):
    by_token = g.op("Reshape", linear(g, x, count * width), ints(1, -1, count, width))
    return g.op("Transpose", by_token, perm=[0, 2, 1, 3])


def attention(g, x, mask=lambda scores: scores, position=lambda x: x, width=3):
    query, key, value = (heads(g, x, 2, width) for _ in "qkv")
    scores = g.op("MatMul", position(query), g.op("Transpose", position(key), perm=[0, 1, 3, 2]))
    weights = g.op("Softmax", mask(g.op("Mul", scores, 0.577)), axis=-1)
    return g.op("MatMul", g.quant(weights, 0.0613, signed=0), value)


def spelled_norm(g, x, axes=(-1,), centers=True, square="Pow", divide="Div", epsilon=1e-5):
    def mean(x):
        return g.op("ReduceMean", x, ints(*axes)) if g.opset >= 18 else g.op("ReduceMean", x, axes=axes)

    deviation = g.op("Sub", x, mean(x)) if centers else x
    variance = g.op("Add", mean(g.op(square, deviation, 2 if square == "Pow" else deviation)), epsilon)
    if divide == "Div":
        return g.op("Div", deviation, g.op("Sqrt", variance))
    if divide == "Pow":
        return g.op("Mul", g.op("Pow", variance, -0.5), deviation)
    return g.op("Mul", deviation, g.op("Reciprocal", g.op("Sqrt", variance)))


def lstm(g, x, width=3, states=None, bits=8, batch_first=1, reverse_input=0, cifg=0, has_bias=True):
    """Add a QuantLSTMCell, and return all hidden states and the two last states."""
    *leading, features = g.shape(x)
    state = (leading[1 - batch_first], width)
    weights = [g.weights(width, size) for size in (features, width) for _ in range(4)]
    biases = [g.quant(g.normal(width, size=0.3), 1e-3, bits=32) if has_bias else 0 for _ in range(4)]
    parameters = [number for scale in LSTM_QUANTIZERS.values() for number in (scale * 2 ** (8 - bits), 0, bits)]
    attributes = {"batch_first": batch_first, "reverse_input": reverse_input, "cifg": cifg}
    for name in LSTM_QUANTIZERS:
        narrow = "narrow_range" if name == "output_sigmoid" else "narrow"
        attributes |= {f"{name}_{narrow}": 0, f"{name}_signed": int("sigmoid" not in name)}
        attributes[f"{name}_rounding_mode"] = "ROUND"
    operands = [x, *(states or [np.zeros(state)] * 2), *weights, *biases, *parameters]
    results = g.op("QuantLSTMCell", *operands, outputs=3, domain=QONNX, shape=state, **attributes)
    g.types[results[0]] = g.types[g.op("Identity", np.zeros((*leading, width)))]
    return results
