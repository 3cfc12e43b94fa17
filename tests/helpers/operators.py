"""Small networks around operators that become hardware by a rewrite, in other axes, orders and widths."""

import numpy as np

from tests.helpers.builder import Graph, ints
from tests.helpers.networks import head, stem
from tests.helpers.transformers import attention, ending, heads, linear, lstm, spelled_norm, tokens

CASES = {}


def cases(opset=13, **variants):
    """Register a function of a graph once for each variant, which is a dict of its further arguments."""

    def register(make):
        for name, options in (variants or {"": {}}).items():
            own = {"opset": opset} | options
            CASES[f"{make.__name__} {name}".strip()] = (make, own.pop("opset"), own)
        return make

    return register


def case(name):
    make, opset, options = CASES[name]
    return make(Graph(opset), **options)


@cases(
    first={},
    last={"order": "xc"},
    around={"order": "cxcc", "scale": 0.3137},
    between={"order": "xcx"},
    floats={"scale": None},
    channels={"axis": 2, "order": "cx"},
    channels_of_one_scale={"axis": -1, "order": "xc", "scale": 0.3137},
    unsigned={"scale": 0.3137, "signed": 0},
    bipolar={"bits": 1, "scale": 0.3137},
)
def constant_tokens(g, order="cx", axis=1, scale=0.113, **quantizer):
    shape = (1, 2, 6) if axis == 1 else (1, 5, 2)
    x = tokens(g, **quantizer)
    constants = [g.weights(*shape, scale=scale) if scale else g.normal(*shape) for _ in order]
    joined = g.op("Concat", *(x if kind == "x" else c for kind, c in zip(order, constants)), axis=axis)
    return ending(g, g.dense(joined, 4))


@cases(opset=17)
def class_token_behind_a_norm(g):
    x = g.op("LayerNormalization", tokens(g), np.ones(6))
    return ending(g, g.op("Concat", g.normal(1, 1, 6), x, axis=1))


@cases()
def coordinate_channels(g):
    return head(g, g.conv(g.op("Concat", stem(g), g.normal(1, 2, 4, 4), axis=1), 2))


@cases(
    matrix={"shape": (4, 5)},
    vector={"shape": (5,)},
    by_head={"shape": (1, 2, 1, 5)},
    more_heads={"shape": (3, 1, 2, 5)},
    bipolar={"shape": (4, 5), "bits": 1},
    right_by_head={"shape": (2, 3, 4), "is_left": False},
    right_vector={"shape": (3,), "is_left": False},
)
def constant_factor(g, shape, is_left=True, **options):
    operands = [g.weights(*shape, **options), g.quant(heads(g, tokens(g), 2), 0.3137, **options)]
    return ending(g, g.op("MatMul", *(operands if is_left else operands[::-1])))


@cases(
    infinite={},
    finite={"fill": -3.0},
    kept_first={"fill": -1e9, "keeps": True},
    lowest={"fill": np.finfo(np.float32).min},
    added={"is_added": True},
)
def causal_mask(g, fill=-np.inf, keeps=False, is_added=False):
    past = np.tri(5, dtype=bool)

    def mask(scores):
        if is_added:
            return g.op("Add", np.where(past, 0, fill), scores)
        return g.op("Where", past, scores, fill) if keeps else g.op("Where", ~past, fill, scores)

    return ending(g, attention(g, tokens(g), mask))


@cases(finite={"fill": -1e4}, large={"fill": -1e9}, lowest={"fill": np.finfo(np.float32).min}, zero={"fill": 0})
def padding_mask(g, fill):
    x, is_padding = tokens(g), g.op("Less", g.input(1, 1, 1, 5), 0)
    return ending(g, attention(g, x, lambda scores: g.op("Where", is_padding, fill, scores)))


@cases(
    opset_11={"opset": 11},
    opset_18={"opset": 18, "square": "Mul", "divide": "Reciprocal"},
    of_tokens={"axes": (1,), "divide": "Pow"},
    of_two_axes={"axes": (1, 2), "epsilon": 1e-2},
    rms={"centers": False, "divide": "Reciprocal"},
    rms_of_tokens={"centers": False, "axes": (1,)},
)
def norm(g, **options):
    return ending(g, g.op("Mul", spelled_norm(g, tokens(g), **options), g.normal(6)))


@cases()
def rms_norm_of_floats(g):
    x = g.op("Mul", spelled_norm(g, tokens(g)), g.normal(6))
    return ending(g, spelled_norm(g, x, centers=False))


@cases()
def attention_without_a_quantizer(g):
    x = tokens(g)
    scores = g.op("MatMul", heads(g, x, 2), g.op("Transpose", heads(g, x, 2), perm=[0, 1, 3, 2]))
    return ending(g, g.op("MatMul", g.op("Softmax", scores), heads(g, x, 2)))


@cases(silu={}, tanh={"function": "Tanh"})
def gated_feed_forward(g, function="Sigmoid"):
    x = tokens(g)
    gate = g.dense(x, 4)
    return ending(g, g.op("Mul", g.op("Mul", gate, g.op(function, gate)), g.dense(x, 4)))


@cases(halves={}, interleaved={"is_interleaved": True})
def rotary_positions(g, is_interleaved=False):
    def rotate(x):
        cuts = [(1, 4, 2), (0, 4, 2)] if is_interleaved else [(2, 4, 1), (0, 2, 1)]
        second, first = (g.op("Slice", x, ints(start), ints(end), ints(3), ints(step)) for start, end, step in cuts)
        turned = g.op("Concat", g.op("Neg", second), first, axis=3)
        terms = (g.op("Mul", term, g.weights(5, 4, scale=0.00781, bits=8)) for term in (x, turned))
        return g.quant(g.op("Add", *terms), 0.2113)

    return ending(g, attention(g, tokens(g), position=rotate, width=4))


@cases(
    opset=17,
    maximum={"op_type": "ReduceMax"},
    maximum_of_channels={"op_type": "ReduceMax", "axis": 3},
    mean={"op_type": "ReduceMean"},
    mean_of_heads={"op_type": "ReduceMean", "axis": 1},
    mean_of_floats={"op_type": "ReduceMean", "is_float": True},
)
def reduction(g, op_type, axis=2, is_float=False):
    x = heads(g, tokens(g), 2)
    x = g.op("LayerNormalization", x, np.ones(3)) if is_float else x
    return ending(g, g.op(op_type, x, axes=[axis], keepdims=0))


@cases(
    opset=19,
    reflect={"mode": "reflect"},
    edge={"mode": "edge"},
    wrap={"mode": "wrap"},
    of_a_signal={"mode": "reflect", "pads": (0, 0, 3, 0, 0, 0), "image": (7,)},
    of_channels={"mode": "constant", "pads": (0, 1, 0, 0, 0, 2, 1, 0)},
)
def padding(g, mode, pads=(0, 0, 2, 1, 0, 0, 0, 2), image=(4, 5)):
    return head(g, g.conv(g.op("Pad", stem(g, *image), ints(*pads), mode=mode), 2, pad=0))


@cases(down={"size": (2, 3)}, up={"size": (7, 11)}, both={"size": (3, 9)}, ragged={"size": (4, 33), "image": (2, 22)})
def nearest_resize(g, size, image=(4, 6)):
    x = stem(g, *image)
    scales = [1, 1, *(np.add(size, 0.01) / image)]
    return head(g, g.op("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"))


@cases(gathered={"indices": (3, 0, 1, 1)}, flipped={"indices": (4, 3, 2, 1, 0)})
def chosen_tokens(g, indices):
    x = tokens(g)
    y = g.op("Gather", x, ints(*indices), axis=1)
    return ending(g, g.op("Add", linear(g, g.op("Slice", x, ints(0), ints(len(indices)), ints(1)), 6), y))


@cases(
    plain={},
    strided={"strides": [2, 2, 1], "pads": [0, 1, 1, 1, 0, 0]},
    dilated={"dilations": [1, 2, 2], "group": 2},
    pointwise={"kernel": 1, "pad": 0},
)
def volume(g, **options):
    x = g.quant(g.conv(stem(g, 3, 5, 4, channels=2), 2, **options), 0.53)
    return head(g, g.op("MaxPool", x, kernel_shape=[2, 2, 2], strides=[1, 2, 2], pads=[1, 0, 0, 0, 0, 1]))


@cases(two={"blocks": 2}, three={"blocks": 3}, six={"blocks": 6}, of_a_conv={"blocks": 2, "is_conv": True})
def weights_in_blocks(g, blocks, is_conv=False):
    scales = g.random.uniform(0.08, 0.15, (blocks, 4)).repeat(12 // blocks, axis=0)
    if is_conv:
        weights = g.weights(4, 12, 3, 3, scale=scales.T[:, :, None, None])
        return head(g, g.op("Conv", stem(g, channels=12), weights, kernel_shape=[3, 3]))
    return ending(g, g.op("MatMul", tokens(g, width=12), g.weights(12, 4, scale=scales)))


def sequence(g, steps=3, batch_first=1):
    return g.quant(g.input(*(1, steps)[:: 1 if batch_first else -1], 2), 0.0213, bits=8)


@cases(plain={}, coupled={"cifg": 1, "bits": 4}, time_first={"batch_first": 0, "has_bias": False, "bits": 6})
def recurrent(g, **options):
    _, last, _ = lstm(g, sequence(g, batch_first=options.get("batch_first", 1)), **options)
    return g.model(g.dense(last, 2))


@cases()
def recurrent_stacked_in_both_directions(g):
    x = sequence(g, steps=2)
    both = g.op("Concat", *(lstm(g, x, reverse_input=reverse, bits=5)[0] for reverse in (0, 1)), axis=2)
    return g.model(g.dense(lstm(g, both, bits=5)[0], 2))


@cases()
def recurrent_step(g):
    x = sequence(g, steps=1)
    return g.model(*lstm(g, x, states=[g.quant(g.input(1, 3), scale, bits=8) for scale in (0.0063, 0.0171)])[1:])
