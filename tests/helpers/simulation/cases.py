"""Small networks, one for each thing that FINN's code generators get wrong or refuse if nobody minds it."""

import numpy as np

from tests.helpers.builder import ints


def vector(g, width=6):
    return g.quant(g.input(1, width))


def image(g, *size):
    return g.quant(g.input(1, 2, *size))


def features(g, *size):
    return g.act(g.conv(image(g, *size), 4, kernel=1, pad=0), 0.26)


def pointwise_head(g, x):
    return g.model(g.conv(x, 2, kernel=1, pad=0))


def pooled_head(g, x):
    return g.model(g.dense(g.op("Flatten", g.quant(g.op("GlobalAveragePool", x), 0.131, signed=0)), 3))


def with_weights(g, x, integers, bits=2, signed=1):
    return g.op("MatMul", x, g.quant(integers, 1, bits=bits, signed=signed))


def tokens(g, width=8):
    return g.dense(g.quant(g.input(1, 3, 4)), width)


# Pools. GlobalAccPool reads its height squared pixels.


def global_pool_of_a_square(g):
    return pooled_head(g, features(g, 3, 3))


def global_pool_of_an_oblong(g):
    return pooled_head(g, features(g, 2, 4))


def global_pool_of_a_signal(g):
    return pooled_head(g, features(g, 8))


def padded_average_pool(g):
    x = g.op("AveragePool", features(g, 4, 4), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    return pointwise_head(g, g.quant(x, 0.113, signed=0))


def padded_max_pool_of_signed_values(g):
    x = g.quant(g.conv(image(g, 4, 4), 4, kernel=1, pad=0), 0.26)
    return pointwise_head(g, g.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]))


def padded_max_pool_before_its_quantizer(g):
    x = g.op("Relu", g.conv(g.quant(g.input(1, 3, 6, 6), 0.031, bits=8), 4))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    return pointwise_head(g, g.quant(x, 0.53, signed=0))


def tiled_max_pool(g):
    x = g.quant(g.conv(image(g, 4, 4), 4, kernel=1, pad=0), 0.26)
    return pointwise_head(g, g.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))


def max_pool_of_a_bipolar_signal(g):
    x = g.bipolar(g.batchnorm(g.conv(image(g, 8), 4, kernel=1, pad=0)))
    return pointwise_head(g, g.op("MaxPool", x, kernel_shape=[2], strides=[2]))


# Datatypes that FINN's minimization gets wrong.


def xnor_count_above_a_signed_sum(g):
    """Weights that nearly all agree with an extreme frame, so that the count comes close to the 112 inputs."""
    x = g.op("MatMul", g.bipolar(g.input(1, 112)), g.bipolar(g.normal(112, 16) + np.linspace(-3, 3, 16)))
    return g.model(g.op("MatMul", g.bipolar(g.op("Add", x, 0.5)), g.bipolar(g.normal(16, 4))))


def xnor_thresholds_above_a_signed_sum(g):
    x = g.op("Conv", g.bipolar(g.input(1, 1, 7, 7)), g.bipolar(g.normal(4, 1, 5, 5)))
    return pointwise_head(g, g.quant(x, 2.1))


def xnor_layer_without_an_activation(g):
    """The next layer needs one scale for all channels, so each count gets a multiplier."""
    x = g.op("MatMul", g.bipolar(g.input(1, 12)), g.bipolar(g.normal(12, 4), np.float32([0.31, 0.7, 0.113, 0.9])))
    return g.model(g.dense(x, 3))


def weights_of_zero_and_one(g):
    return g.model(g.dense(g.act(with_weights(g, vector(g), g.random.integers(0, 2, (6, 8))), 0.26), 3))


def weights_of_minus_one_and_zero(g):
    return g.model(g.dense(g.act(with_weights(g, vector(g), g.random.integers(-1, 1, (6, 8))), 0.26), 3))


def one_bit_unsigned_activation(g):
    return g.model(g.dense(g.act(g.dense(vector(g), 8), 0.26, bits=1), 3))


def thresholds_of_minus_one_and_zero(g):
    x = with_weights(g, g.quant(g.input(1, 4), 1), [[1, -2], [0, 1], [-1, 1], [1, 0]])
    return g.model(g.dense(g.bipolar(g.op("Add", x, [0, 1])), 2))


def bipolar_weights_beside_wider_inputs(g):
    signed = g.op("MatMul", vector(g), g.bipolar(g.normal(6, 8), 0.13))
    unsigned = g.op("MatMul", g.act(signed, 0.11, bits=2), g.bipolar(g.normal(8, 4), 0.13))
    return g.model(g.dense(g.quant(unsigned, 0.037, bits=2), 2))


def padded_bipolar_convolution(g):
    x = g.bipolar(g.op("Add", g.conv(image(g, 4, 4), 4, kernel=1, pad=0), 0.01))
    return g.model(g.op("Conv", x, g.bipolar(g.normal(2, 4, 3, 3)), pads=[1] * 4))


def grouped_bipolar_convolution(g):
    x = g.bipolar(g.op("Add", g.conv(image(g, 4, 4), 4, kernel=1, pad=0), 0.01))
    counted = g.op("Conv", x, g.bipolar(g.normal(4, 2, 3, 3)), group=2)
    return g.model(g.conv(g.act(counted, 2.1, bits=2), 2, kernel=1, pad=0))


def average_of_nine_signed_values(g):
    x = g.op("AveragePool", g.quant(g.input(1, 2, 4, 4), 0.5, bits=2), kernel_shape=[3, 3])
    return g.model(g.conv(g.quant(x, 0.13), 2, kernel=1, pad=0))


def all_zero_layer(g):
    return g.model(with_weights(g, vector(g, 4), np.zeros((4, 2))))


def narrow_thresholds_behind_a_sum(g):
    x = g.quant(g.dense(vector(g), 8), 0.26)
    return g.model(g.dense(g.quant(g.op("Add", x, g.quant(g.dense(x, 8), 0.26)), 0.41, bits=3, narrow=1), 3))


# Sizes that the generators refuse.


def layer_of_2048_inputs(g):
    return g.model(g.dense(g.act(g.dense(vector(g, 2048), 2), 3.1, bits=2), 3))


def stride_above_the_height(g):
    return g.model(g.op("Conv", image(g, 1, 16), g.weights(2, 2, 1, 3), strides=[2, 2]))


def stride_that_skips_the_last_column(g):
    return g.model(g.op("Conv", image(g, 6, 2), g.weights(2, 2, 2, 1), strides=[1, 2]))


# Streams that meet or part.


def two_inputs_added(g):
    return g.model(g.dense(g.act(g.op("Add", vector(g), vector(g))), 4))


def signed_and_unsigned_added(g):
    x = vector(g)
    return g.model(g.dense(g.op("Add", g.act(g.dense(x, 4), 0.26, bits=2), g.quant(g.dense(x, 4), 0.26, bits=5)), 3))


def inputs_with_finns_own_names(g):
    model = g.model(g.dense(g.quant(g.op("Sub", vector(g, 4), vector(g, 4))), 2))
    model.rename_tensor("x0", "global_in_1")
    model.rename_tensor("x1", "global_in")
    return model


def concat_of_signed_and_unsigned(g):
    x = vector(g)
    return g.model(g.dense(g.op("Concat", g.act(g.dense(x, 4), 0.26), g.quant(g.dense(x, 2), 0.26, bits=3), axis=1), 3))


def concat_on_the_host(g):
    """qonnx's type inference would force the second input into the first one's type."""
    x = vector(g)
    return g.model(g.op("Concat", g.act(g.dense(x, 4), 1, bits=2), g.op("Tanh", g.dense(x, 2)), axis=1))


def uneven_split_into_outputs(g):
    return g.model(*g.op("Split", g.dense(g.act(g.dense(vector(g), 8)), 6), ints(2, 4), axis=1, outputs=2))


def uneven_split_between_layers(g):
    parts = g.op("Split", g.act(g.dense(vector(g), 6), 0.26), ints(2, 4), axis=1, outputs=2)
    return g.model(*(g.dense(part, 2) for part in parts))


def slice_of_channels(g):
    x = g.act(g.dense(vector(g), 8), 0.26)
    total = g.op("Add", g.op("Slice", x, ints(2), ints(6), ints(1)), g.quant(g.dense(x, 4), 0.26))
    return g.model(g.dense(g.quant(total, 0.53), 3))


def product_of_two_activations(g):
    x = g.quant(g.input(1, 3, 4))
    return g.model(g.op("MatMul", g.quant(g.dense(x, 3), 0.26), g.quant(g.dense(x, 2), 0.26)))


def product_of_two_activations_by_head(g):
    x = g.quant(g.input(1, 2, 3, 4))
    return g.model(g.op("MatMul", g.quant(g.dense(x, 3), 0.26), g.quant(g.dense(x, 2), 0.26)))


# Layers that FINN's automatic folding passes over.


def transposed_convolution_first(g):
    return g.model(g.op("ConvTranspose", image(g, 3, 3), g.weights(2, 2, 2, 2), strides=[2, 2]))


def upsample_of_opset_7(g):
    g.opset = 8
    return g.model(g.conv(g.op("Upsample", features(g, 4, 4), scales=[1.0, 1.0, 2.0, 2.0]), 2))


def transpose_between_layers(g):
    return g.model(g.dense(g.op("Transpose", g.act(tokens(g, 6), 0.26), perm=[0, 2, 1]), 2))


def eight_bit_activation(g):
    """Too many thresholds to fuse into the MVAU."""
    return g.model(g.dense(g.quant(g.batchnorm(g.dense(g.quant(g.input(1, 8), 0.031, bits=8), 32)), 0.0173, bits=8), 2))


def twelve_bit_activation(g):
    """Too many levels for a table."""
    return g.model(g.dense(g.quant(g.dense(vector(g), 4), 0.00173, bits=12), 2))


# Layers that compute in floats, or choose.


def softmax_between_layers(g):
    return g.model(g.dense(g.quant(g.op("Softmax", tokens(g), axis=-1), 0.061, signed=0), 2))


def softmax_over_another_axis(g):
    return g.model(g.dense(g.quant(g.op("Softmax", tokens(g), axis=1), 0.061, signed=0), 2))


def layer_normalization(g):
    """Of so small a variance that the epsilon counts."""
    g.opset = 17
    x = g.op("LayerNormalization", g.op("Mul", tokens(g), 0.002), g.normal(8), g.normal(8))
    return g.model(g.dense(g.quant(x, 0.131), 2))


def three_labels_among_equal_values(g):
    return g.model(g.op("TopK", g.act(g.dense(vector(g), 4), 0.9, bits=2), ints(3), outputs=2)[1])


# Each with a hardware layer that it must end up with.
CASES = {
    global_pool_of_a_square: "GlobalAccPool",
    global_pool_of_an_oblong: "Pool",
    global_pool_of_a_signal: "Pool",
    padded_average_pool: "Pool",
    padded_max_pool_of_signed_values: "Pool",
    padded_max_pool_before_its_quantizer: "Pool",
    tiled_max_pool: "Pool",
    max_pool_of_a_bipolar_signal: "Pool",
    xnor_count_above_a_signed_sum: "MVAU",
    xnor_thresholds_above_a_signed_sum: "MVAU",
    weights_of_zero_and_one: "MVAU",
    weights_of_minus_one_and_zero: "MVAU",
    one_bit_unsigned_activation: "MVAU",
    thresholds_of_minus_one_and_zero: "MVAU",
    bipolar_weights_beside_wider_inputs: "MVAU",
    padded_bipolar_convolution: "FMPadding",
    grouped_bipolar_convolution: "StreamingConcat",
    average_of_nine_signed_values: "Pool",
    all_zero_layer: "MVAU",
    xnor_layer_without_an_activation: "ElementwiseMul",
    narrow_thresholds_behind_a_sum: "Thresholding",
    layer_of_2048_inputs: "MVAU",
    stride_above_the_height: "ConvolutionInputGenerator",
    stride_that_skips_the_last_column: "ConvolutionInputGenerator",
    two_inputs_added: "MVAU",
    signed_and_unsigned_added: "MVAU",
    inputs_with_finns_own_names: "MVAU",
    concat_of_signed_and_unsigned: "StreamingConcat",
    concat_on_the_host: "MVAU",
    uneven_split_into_outputs: "MVAU",
    uneven_split_between_layers: "MVAU",
    slice_of_channels: "MVAU",
    transposed_convolution_first: "MVAU",
    upsample_of_opset_7: "UpsampleNearestNeighbour",
    transpose_between_layers: "Shuffle",
    eight_bit_activation: "MVAU",
    twelve_bit_activation: "Requant",
    softmax_between_layers: "HWSoftmax",
    softmax_over_another_axis: "HWSoftmax",
    layer_normalization: "LayerNorm",
    three_labels_among_equal_values: "LabelSelect",
}
PRODUCTS_OF_ACTIVATIONS = [product_of_two_activations, product_of_two_activations_by_head]
