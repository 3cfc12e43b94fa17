"""Small networks, one for each thing that lowering has to get into hardware."""

import numpy as np

from tests.helpers.builder import Graph, ints


def stem(g, *image, channels=4):
    return g.act(g.batchnorm(g.conv(g.quant(g.input(1, 2, *(image or (4, 4))), 0.037, bits=8), channels)), 0.31)


def head(g, x):
    return g.model(g.conv(g.quant(x, 0.43), 2, kernel=1, pad=0))


def residual_on_an_accumulator(g):
    x = stem(g)
    return head(g, g.op("Add", x, g.batchnorm(g.conv(x, 4), gamma=[1, -0.9, 1.1, 0.7])))


def forked_accumulator(g):
    accumulator = g.conv(stem(g), 4)
    return head(g, g.op("Add", g.act(accumulator, 0.37), g.quant(accumulator, 0.37)))


def fork_into_an_output(g):
    x = stem(g)
    return g.model(g.conv(x, 2), x)


def two_inputs_each_forked(g):
    inputs = [g.quant(g.input(1, 4), 0.21) for _ in "ab"]
    return g.model(*(g.op("Add", *(g.quant(g.dense(x, 3), 0.33) for x in inputs)) for _ in "ab"))


def split_and_concat(g):
    first, second = g.op("Split", stem(g), axis=1, outputs=2)
    return head(g, g.conv(g.op("Concat", first, g.act(g.conv(second, 2), 0.31), axis=1), 3))


def chunks_as_slices(g):
    x = stem(g)
    first, second = (g.op("Slice", x, ints(start), ints(start + 2), ints(1)) for start in (0, 2))
    return head(g, g.op("Add", first, g.act(g.conv(second, 2), 0.31)))


def channel_shuffle(g):
    x = g.op("Transpose", g.op("Reshape", stem(g), ints(1, 2, 2, 4, 4)), perm=[0, 2, 1, 3, 4])
    return head(g, g.conv(g.op("Reshape", x, ints(1, 4, 4, 4)), 4, group=2))


def depthwise_and_dilated(g):
    return head(g, g.conv(g.act(g.conv(stem(g, 6, 5), 4, group=4, strides=[2, 1]), 0.29), 3, pad=2, dilations=[2, 2]))


def signal(g):
    x = g.op("MaxPool", stem(g, 12), kernel_shape=[2], strides=[2])
    return g.model(g.dense(g.op("Flatten", g.act(g.conv(x, 3, pads=[2, 0]), 0.29)), 2))


def transposed(g):
    weights = g.weights(4, 3, 3, 3)
    return head(g, g.op("ConvTranspose", stem(g, 3, 3), weights, strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]))


def transposed_and_dilated(g):
    return head(g, g.op("ConvTranspose", stem(g, 3, 3), g.weights(4, 3, 2, 2), strides=[2, 3], dilations=[2, 1]))


def upsampled(g):
    return head(g, g.conv(g.op("Resize", stem(g, 2, 3), [], [1, 1, 2, 2], mode="nearest"), 2))


def window_average(g):
    return head(g, g.op("AveragePool", stem(g, 6, 6), kernel_shape=[3, 3], strides=[3, 3]))


def padded_average(g):
    return head(g, g.op("AveragePool", stem(g), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1))


def uneven_signed_max_pool(g):
    return head(
        g, g.conv(g.op("MaxPool", g.quant(g.conv(stem(g), 4), 0.37), kernel_shape=[2, 2], pads=[0, 0, 1, 1]), 2)
    )


def gate_and_padded_pixel(g):
    x = stem(g)
    gate = g.act(g.conv(g.quant(g.op("GlobalAveragePool", x), 0.113), 4), 0.13)
    return head(g, g.op("Mul", gate, x))


def explicit_pad_and_silu(g):
    x = g.batchnorm(g.conv(g.op("Pad", stem(g), ints(0, 0, 0, 0, 0, 0, 1, 1)), 4, pad=0, strides=[2, 2]))
    return g.model(g.conv(g.quant(g.op("Mul", x, g.op("Sigmoid", x)), 0.13), 2))


def tokens(g):
    table = g.op("Gather", g.weights(16, 4), g.input(1, 4, dtype=np.int64, datatype="UINT4"))
    x = g.act(g.op("Add", g.dense(table, 4), g.normal(4)), 0.13)
    return g.model(g.dense(g.quant(g.op("ReduceMean", x, axes=[1], keepdims=0), 0.071), 2))


def xnor_into_a_narrow_quantizer(g):
    x = g.bipolar(g.batchnorm(g.dense(g.quant(g.input(1, 6)), 16)))
    x = g.quant(g.batchnorm(g.op("MatMul", x, g.bipolar(g.normal(16, 4), 0.3))), 0.7, bits=2, narrow=1)
    return g.model(g.dense(x, 2))


def padded_bipolar(g):
    x = g.bipolar(g.batchnorm(g.conv(g.quant(g.input(1, 2, 4, 4)), 4)))
    return head(g, g.op("Conv", x, g.bipolar(g.normal(3, 4, 3, 3), 0.13), pads=[1] * 4))


def pooled_bipolar(g):
    x = g.bipolar(g.batchnorm(g.conv(g.quant(g.input(1, 2, 8)), 4)))
    return head(g, g.conv(g.op("MaxPool", x, kernel_shape=[2], strides=[2]), 2, pad=0))


def label_of_an_integer_image(g):
    x = g.quant(g.op("Div", g.input(1, 2, 3, 3, datatype="UINT8"), 255), 0.07, signed=0)
    return g.model(g.op("TopK", g.dense(g.op("Flatten", g.act(g.conv(x, 3), 0.11)), 4), ints(1), outputs=2)[1])


def separate_towers(g):
    deep = g.dense(g.act(g.dense(g.quant(g.input(1, 4)), 4), 0.31), 2)
    return g.model(deep, g.dense(g.quant(g.input(1, 4)), 2))


# Each with a hardware layer that it must end up with.
NETWORKS = {
    residual_on_an_accumulator: "ElementwiseAdd",
    forked_accumulator: "DuplicateStreams",
    fork_into_an_output: "DuplicateStreams",
    two_inputs_each_forked: "DuplicateStreams",
    separate_towers: "MVAU",
    split_and_concat: "StreamingSplit",
    chunks_as_slices: "StreamingSplit",
    channel_shuffle: "MVAU",
    depthwise_and_dilated: "VVAU",
    signal: "Pool",
    transposed: "Crop",
    transposed_and_dilated: "FMPadding_Pixel",
    upsampled: "UpsampleNearestNeighbour",
    window_average: "Pool",
    padded_average: "Pool",
    uneven_signed_max_pool: "Pool",
    gate_and_padded_pixel: "GlobalAccPool",
    explicit_pad_and_silu: "ElementwiseSub",
    tokens: "Lookup",
    xnor_into_a_narrow_quantizer: "MVAU",
    padded_bipolar: "FMPadding",
    pooled_bipolar: "Pool",
    label_of_an_integer_image: "LabelSelect",
}


def network(make, opset=13):
    return make(Graph(opset))
