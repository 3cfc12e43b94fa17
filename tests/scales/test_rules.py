"""One test per rule of the sweep. Scales are arbitrary, so nothing works by a lucky power of two."""

import numpy as np
import pytest

import qonnx_ext
from qonnx_ext import PropagateScales
from tests.helpers.builder import Graph, along, ints
from tests.helpers.checks import (
    LAYERS,
    assert_integer_only,
    assert_same_function,
    is_integer,
    op_types,
    run,
    streamline,
)
from tests.helpers.streamlining import stem


def integer_only(model):
    return assert_integer_only(assert_same_function(model, streamline(model)))


def test_only_the_tail_is_float_and_it_is_one_mul_and_one_add():
    g = Graph()
    model = g.model(g.batchnorm(g.conv(stem(g, 4, 4), 2, bias=[g.normal(2)])))
    assert op_types(integer_only(model)) == ["MultiThreshold", "Conv", "MultiThreshold", "Conv", "Mul", "Add"]


@pytest.mark.parametrize("op_type", ["Add", "Sub"])
@pytest.mark.parametrize("skip_first", [False, True])
@pytest.mark.parametrize("branch_scale", [0.31, 0.62, 0.4173, None], ids=["equal", "double", "unequal", "accumulator"])
def test_residuals(op_type, skip_first, branch_scale):
    g = Graph()
    skip = stem(g, 4, 4)
    branch = g.batchnorm(g.conv(skip, 4, scale=0.07), gamma=[0.9, -1.1, 0, 1.3])
    operands = [g.quant(branch, branch_scale) if branch_scale else branch, skip]
    integer_only(g.model(g.conv(g.act(g.op(op_type, *operands[:: -1 if skip_first else 1]), 0.43), 2)))


def test_a_sum_of_equal_scales_needs_no_quantizer():
    g = Graph()
    skip = stem(g, 4, 4)
    integer_only(g.model(g.conv(g.op("Add", g.quant(g.conv(skip, 4), 0.31), skip), 2)))


@pytest.mark.parametrize("scales", [(1, 0.237), (0.237, 1), (0.2, 0.4), (0.3, 0.17, 0.3)])
@pytest.mark.parametrize("between", [[], ["MaxPool"], ["Flatten"]])
def test_a_concat_of_unequal_scales_into_a_layer(scales, between):
    g = Graph()
    x = stem(g, 4, 4)
    x = g.op("Concat", *(g.quant(g.conv(x, 2), scale) for scale in scales), axis=1)
    for op_type in between:
        x = g.op(op_type, x, kernel_shape=[2, 2] if op_type == "MaxPool" else None)
    integer_only(g.model(g.dense(g.act(g.dense(x, 3) if between == ["Flatten"] else g.conv(x, 3), 0.53), 2)))


def test_a_concat_of_different_activations_into_one_quantizer():
    g = Graph()
    x = stem(g, 4, 4)
    joined = g.op("Concat", g.op("Relu", g.batchnorm(g.conv(x, 2))), g.op("Tanh", g.conv(x, 3)), x, axis=1)
    integer_only(g.model(g.conv(g.quant(joined, 0.21), 2)))


@pytest.mark.parametrize("zero_point", [131, 5.5, along([3, 130, 77], 1, 4)])
@pytest.mark.parametrize("pad", [0, 1])
def test_zero_points_through_convolutions(zero_point, pad):
    g = Graph()
    x = g.quant(g.input(1, 3, 5, 5), 0.029, zero_point, bits=8, signed=0)
    x = g.quant(g.conv(x, 4, pad=pad), 0.043, 121, bits=8, signed=0)
    integer_only(g.model(g.conv(g.act(g.conv(x, 2, pad=pad)), 2, kernel=1, pad=0)))


def test_an_offset_before_a_padded_conv():
    g = Graph()
    integer_only(g.model(g.conv(g.act(g.conv(g.op("Add", stem(g, 4, 4), 0.377), 3)), 2)))


@pytest.mark.parametrize("value", [0.0, 0.62])
def test_an_explicit_pad(value):
    g = Graph()
    x = g.quant(g.conv(g.quant(g.input(1, 2, 3, 3)), 2), 0.31, 3)
    integer_only(g.model(g.conv(g.op("Pad", x, ints(0, 0, 1, 0, 0, 0, 2, 1), value), 2, pad=0)))


@pytest.mark.parametrize("image", [(4,), (4, 4)], ids=["1-D with as many positions as channels", "2-D"])
def test_a_negative_gamma_goes_into_the_weights_even_across_max_pooling(image):
    g = Graph()
    x = g.op(
        "Relu",
        g.batchnorm(
            g.conv(stem(g, *image), 4, scale=along([0.1, 0.07, 0.12, 0.2], 0, 2 + len(image))), [1, -1.2, 0, -0.7]
        ),
    )
    x = g.quant(g.op("MaxPool", x, kernel_shape=[2] * len(image)), 0.23, signed=0)
    assert op_types(integer_only(g.model(g.conv(x, 2)))).count("Mul") == 1


@pytest.mark.parametrize(
    ("group", "scales"), [(4, [0.2, 0.3, 0.37, 0.5]), (2, [0.2, 0.2, 0.37, 0.37]), (1, [0.1, 0.2, 0.4, 0.1])]
)
def test_per_channel_activation_scales_into_grouped_convolutions(group, scales):
    g = Graph()
    integer_only(g.model(g.conv(g.act(g.conv(stem(g, 4, 4, scale=along(scales, 1, 4)), 4, group=group)), 2)))


@pytest.mark.parametrize("zero_point", [0, 3])
def test_transposed_convolution(zero_point):
    g = Graph()
    x = g.quant(g.conv(g.quant(g.input(1, 2, 3, 3)), 4), 0.31, zero_point)
    larger = g.op(
        "ConvTranspose", x, g.weights(4, 3, 3, 3, scale=along([0.1, 0.13, 0.2], 1, 4)), g.normal(3), strides=[2, 2]
    )
    integer_only(g.model(g.conv(g.act(larger), 2)))


@pytest.mark.parametrize(
    "pool",
    [
        lambda g, x: g.op("GlobalAveragePool", x),
        lambda g, x: g.op("ReduceMean", x, axes=[2], keepdims=0),
        lambda g, x: g.op("AveragePool", x, kernel_shape=[3, 2], strides=[2, 1]),
        lambda g, x: g.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
        lambda g, x: g.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda g, x: g.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    ],
)
@pytest.mark.parametrize("opset", [11, 13])
def test_averages_become_integer_sums(pool, opset):
    g = Graph(opset)
    result = integer_only(g.model(g.conv(g.quant(pool(g, stem(g, 5, 5)), 0.0937), 2, kernel=1, pad=0)))
    assert not {"GlobalAveragePool", "ReduceMean", "AveragePool"} & set(op_types(result))


@pytest.mark.parametrize(
    "move",
    [
        lambda g, x: g.op("Transpose", x, perm=[0, 2, 3, 1]),
        lambda g, x: g.op("Reshape", x, ints(1, 2, 8, 4)),
        lambda g, x: g.op("Flatten", x),
        lambda g, x: g.op("Slice", x, ints(1), ints(4), ints(1)),
        lambda g, x: g.op("Split", x, axis=1, outputs=2)[1],
        lambda g, x: g.op("Gather", x, ints(3, 0, 0), axis=1),
        lambda g, x: g.op("Resize", x, [], [1, 1, 2, 1.5], mode="nearest"),
        lambda g, x: g.op("DepthToSpace", x, blocksize=2),
    ],
)
def test_per_channel_scales_move_with_the_data(move):
    g = Graph()
    integer_only(g.model(g.dense(g.quant(move(g, g.op("Relu", g.batchnorm(g.conv(stem(g, 4, 4), 4)))), 0.27), 2)))


@pytest.mark.parametrize("gate_first", [False, True])
def test_a_squeeze_excite_gate(gate_first):
    g = Graph()
    x = stem(g, 4, 4)
    gate = g.quant(
        g.op("Sigmoid", g.conv(g.quant(g.op("GlobalAveragePool", x), 0.113), 4, kernel=1, pad=0)), 0.066, signed=0
    )
    integer_only(g.model(g.conv(g.act(g.op("Mul", *[x, gate][:: -1 if gate_first else 1]), 0.17), 2)))


def test_both_matmuls_of_attention_run_on_integers():
    g = Graph()
    x = g.quant(g.input(1, 3, 4), 0.21)
    query, key, value = (
        g.quant(g.dense(x, 4), scale, zero_point) for scale, zero_point in ((0.2, 0), (0.3, 1), (0.27, 0))
    )
    scores = g.op("Softmax", g.op("Div", g.op("MatMul", query, g.op("Transpose", key, perm=[0, 2, 1])), 2))
    model = g.model(g.op("MatMul", g.quant(scores, 0.066, signed=0), value))
    result = assert_same_function(model, streamline(model))
    assert [is_integer(result, node.input) for node in result.get_nodes_by_op_type("MatMul")] == [True] * 5


def test_a_relu_after_a_signed_quantizer_stays_integer():
    g = Graph()
    integer_only(g.model(g.dense(g.op("Relu", g.quant(g.dense(g.quant(g.input(1, 4)), 4), 0.31)), 2)))


def test_a_second_graph_input_may_be_an_operand():
    g = Graph()
    model = g.model(g.quant(g.op("Mul", g.dense(g.quant(g.input(1, 4)), 4), g.input(1, 4)), 0.31))
    assert_same_function(model, streamline(model))


def test_an_offset_after_a_unit_scale_quantizer():
    g = Graph()
    model = g.model(g.op("Add", g.act(g.input(1, 16), 1), 3))
    assert_same_function(model, streamline(model), exact=True)


def test_top_k_ranks_the_integers():
    g = Graph()
    model = g.model(g.op("TopK", g.dense(g.quant(g.input(1, 8), 0.01, bits=8), 5, scale=0.13), ints(2), outputs=2)[1])
    assert op_types(assert_same_function(model, streamline(model))) == ["MultiThreshold", "MatMul", "TopK"]


def test_datatypes_are_the_tightest():
    g = Graph()
    x = g.quant(g.op("Relu", g.input(1, 2)), 0.31, bits=4)
    result = streamline(g.model(g.op("MatMul", x, g.quant([[0.1, 0.3], [0.2, -0.1]], 0.1, bits=8))))
    matmul = result.get_nodes_by_op_type("MatMul")[0]
    assert [result.get_tensor_datatype(name).name for name in (*matmul.input, *matmul.output)] == [
        "UINT3",
        "INT3",
        "INT6",
    ]


def test_propagate_scales_keeps_the_quant_nodes_with_a_scale_of_one():
    g = Graph()
    model = g.model(g.conv(g.op("MaxPool", stem(g, 4, 4), kernel_shape=[2, 2]), 2))
    result = assert_same_function(model, model.transform(PropagateScales()))
    assert [result.get_initializer(node.input[1]) for node in result.get_nodes_by_op_type("Quant")] == [1, 1]
    assert all(is_integer(result, node.input) for node in result.graph.node if node.op_type in LAYERS)


def test_tensor_quantization_sees_through_shape_operators():
    g = Graph()
    x = g.input(2, 3)
    moved = g.op("Unsqueeze", g.op("Transpose", g.quant(x, [0.5, 0.25, 2], zero_point=1)), ints(0))
    weights = g.op("Transpose", g.quant([[0.5, -1.0]], 0.5))
    shifted = g.op("Add", g.op("MatMul", moved, weights), 1.5)
    curved = g.op("Tanh", shifted)
    found = qonnx_ext.tensor_quantization(g.model(curved))
    assert (found[moved].scale.tolist(), found[moved].range, found[moved].datatype) == (
        [[[0.5], [0.25], [2]]],
        (-9, 6),
        "INT5",
    )
    assert (found[weights].scale, found[weights].range) == (0.5, (-8, 7))
    assert (found[shifted].scale.ravel().tolist(), found[shifted].bias, found[shifted].range) == (
        [0.25, 0.125, 1],
        1.5,
        (-21, 24),
    )
    assert (found[x].scale, found[x].reason) == (None, "'x0' is not quantized")
    assert "Tanh node" in found[curved].reason


def test_tensor_quantization_gives_a_qdq_pair_a_positive_scale():
    g = Graph()
    output = g.qdq(g.input(1, 4), 0.5, np.uint8(3))
    found = qonnx_ext.tensor_quantization(g.model(output))[output]
    assert (found.scale, found.range) == (0.5, (-3, 252))


def test_a_zero_point_that_cancels_leaves_no_residue():
    """The thresholds count from the top, since the scale before them is negative."""
    g = Graph()
    x = g.qdq(g.op("Neg", g.quant(g.input(1, 8), 0.1865, signed=0)), 0.36880001, np.uint8(7))
    result = streamline(g.model(x))
    assert run(result, [np.zeros((1, 8), np.float32)])[0].tolist() == [[0] * 8]
