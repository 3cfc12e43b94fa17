"""Streamlining leaves no layer that its neighbours can do for free, and no range wider than can be shown."""

import numpy as np
import pytest

from qonnx_ext import pipelines
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.scales.sweep import analyse_activations
from tests.helpers.builder import Graph, along, ints
from tests.helpers.checks import is_integer, op_types, streamline
from tests.helpers.streamlining import integer_only, settled, stem

GAMMA = [0.9, -1.1, -0.7, 1.3]


def tables(model):
    return [model.get_initializer(node.input[1]).shape for node in model.get_nodes_by_op_type("MultiThreshold")]


def shuffled(g, x):
    halves = g.op("Transpose", g.op("Reshape", x, ints(1, 2, 2, 4, 4)), perm=[0, 2, 1, 3, 4])
    return g.op("Reshape", halves, ints(1, 4, 4, 4))


MOVES = {
    "nothing": lambda g, x: x,
    "Squeeze": lambda g, x: g.op("Squeeze", g.op("Unsqueeze", x, ints(2)), ints(2)),
    "shuffle": shuffled,
    "Slice": lambda g, x: g.op("Slice", x, ints(1), ints(4), ints(3)),
    "Gather": lambda g, x: g.op("Gather", x, ints(3, 0, 0, 1), axis=1),
    "Resize": lambda g, x: g.op("Resize", x, "", [1, 1, 2, 2], mode="nearest"),
    "MaxPool": lambda g, x: g.op("MaxPool", x, kernel_shape=[2, 2]),
}
JOINS = {
    "GlobalAveragePool": lambda g, x: g.op("GlobalAveragePool", x),
    "AveragePool": lambda g, x: g.op("AveragePool", x, kernel_shape=[2, 2]),
    "Concat": lambda g, x: g.op("Concat", g.conv(g.quant(x), 1), g.conv(g.quant(x), 3), axis=1),
    "Add": lambda g, x: g.op("Add", g.conv(g.quant(x), 4), g.conv(g.quant(x), 4)),
}


@pytest.mark.parametrize("activation", ["Clip", "Relu", "Tanh", "Sqrt"])
@pytest.mark.parametrize("between", ["nothing", "MaxPool", "Concat"])
def test_a_channel_that_is_flat_only_in_its_own_range(activation, between):
    """Its neighbours are negated, or reach further, so the inputs of all channels together would wake it."""
    g = Graph()
    inputs = np.tile(np.arange(16, dtype=np.float32).repeat(2), (1, 4, 2, 1))
    x = g.op("Mul", g.input(*inputs.shape, datatype="UINT4"), along([-0.125, -0.125, 0.125, -3], 1, 4))
    x = g.op("Add", x, along([2, -0.25, 0, -20], 1, 4))
    x = g.op("Sqrt", g.op("Add", x, along([0, 2.25, 0, 66], 1, 4))) if activation == "Sqrt" else x
    x = g.op(activation, x, *[0, 6] * (activation == "Clip"))
    if between == "Concat":
        x = g.op("Concat", x, g.op("Sub", g.quant(x, 0.01, bits=8), 0.3), axis=1)
    x = g.op("MaxPool", x, kernel_shape=[2, 2]) if between == "MaxPool" else x
    settled(g.model(g.quant(x, 0.125)), [[inputs]], exact=True)


@pytest.mark.parametrize("name", [*MOVES, *JOINS])
@pytest.mark.parametrize("quantizer", ["sign", "unsigned"])
def test_a_negative_gamma_leaves_no_mul_between_layers(name, quantizer):
    g = Graph()
    x = g.batchnorm((MOVES | JOINS)[name](g, g.conv(stem(g, 4, 4), 4)), GAMMA)
    pad = int(quantizer == "sign" or name not in ("MaxPool", "Gather"))  # their signs can only go forward
    x = g.bipolar(x) if quantizer == "sign" else g.act(x)
    assert op_types(integer_only(g.model(g.conv(g.act(g.conv(x, 3, 1, pad)), 2)))).count("Mul") == 1


@pytest.mark.parametrize("name", ["nothing", "Squeeze", "MaxPool"])
@pytest.mark.parametrize("first", ["layer", "input"])
def test_a_negative_gamma_on_floats_leaves_no_mul(name, first):
    g = Graph()
    x = g.input(1, 4, 4, 4)
    x = MOVES[name](g, g.conv(x, 4) if first == "layer" else x)
    result = settled(g.model(g.conv(g.bipolar(g.batchnorm(x, GAMMA)), 2)))
    assert (op_types(result).count("Mul"), op_types(result).count("Add")) == (1, 0)


def test_signs_stay_where_a_second_reader_needs_the_other_ones():
    g = Graph()
    x = g.conv(stem(g, 4, 4), 4)
    model = g.model(g.conv(g.act(g.batchnorm(x, GAMMA)), 2), g.conv(g.act(x), 2))
    assert op_types(integer_only(model)).count("Mul") == 3


@pytest.mark.parametrize(
    "tail",
    [
        lambda g, x: g.op("Add", g.op("Mul", x, 0.37), 1.2),
        lambda g, x: g.op("Mul", x, -0.37),
        lambda g, x: g.op("Add", x, g.normal(5)),
        lambda g, x: g.batchnorm(x, [0.9, -1.1, 0, 1.3, 0.2]),
    ],
)
@pytest.mark.parametrize("pool", ["GlobalAveragePool", "GlobalMaxPool"])
def test_top_k_ranks_integers(tail, pool):
    g = Graph()
    x = tail(g, g.op("Flatten", g.op(pool, g.conv(stem(g, 5, 5), 5))))
    result = settled(g.model(g.op("TopK", x, ints(2), outputs=2)[1]))
    assert all(is_integer(result, node.input[:1]) for node in result.graph.node[1:])


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize("gamma", [None, [0.9, 1.1, 0.7, 1.3]])
@pytest.mark.parametrize("second", ["sign", "3 bits"])
def test_two_tables_in_a_row_become_one(name, gamma, second):
    g = Graph()
    x = MOVES[name](g, stem(g, 4, 4))
    x = g.op("Sub", x if gamma is None else g.batchnorm(x, gamma), 0.9)
    result = integer_only(g.model(g.conv(g.bipolar(x) if second == "sign" else g.quant(x, 0.43, bits=3), 2)))
    # Gather copies a channel to two that then get different thresholds.
    assert len(tables(result)) == (3 if name == "Gather" and gamma else 2)


def test_a_table_behind_a_sign_is_merged():
    g = Graph()
    x = g.batchnorm(g.bipolar(g.batchnorm(g.conv(stem(g, 4, 4), 4))))
    assert len(tables(integer_only(g.model(g.conv(g.quant(x, 0.3, bits=3), 2))))) == 3


def test_tables_stay_apart_where_one_would_be_far_larger_or_the_first_has_another_reader():
    g = Graph()
    x = stem(g, 2, 2, channels=64)
    assert tables(integer_only(g.model(g.conv(g.quant(x, 0.0171, bits=8, signed=0), 2))))[1:] == [(64, 15), (1, 255)]
    assert len(tables(integer_only(g.model(g.conv(g.quant(x, 0.7, bits=2), 2), g.conv(x, 2))))) == 3


@pytest.mark.parametrize("scale", [0.31, 0.155, along([0.31, 0.3101, 0.3099, 0.31], 1, 4)])
def test_a_table_that_only_renumbers_goes(scale):
    g = Graph()
    x = stem(g, 4, 4)
    assert len(tables(integer_only(g.model(g.conv(g.quant(x, scale, bits=8), 2), g.conv(x, 2))))) == 2


def test_rows_that_differ_only_where_no_input_reaches_are_one():
    g = Graph()
    x = g.op("MatMul", g.input(1, 1, datatype="UINT4"), g.quant([[1.0, 2.0]], 1))
    # The first channel ends at 15, and up to there both scales give the same thresholds.
    assert tables(settled(g.model(g.quant(x, [4.1, 4.2], bits=3, signed=0, mode="FLOOR")))) == [(1, 7)]


@pytest.mark.parametrize("activation", ["HardSwish", "Gelu"])
def test_a_function_that_dips_needs_no_more_bits_than_its_quantizer(activation):
    """One channel starts before the dip, one in it, one behind it, and one never gets there."""
    g = Graph(opset=20)
    inputs = np.arange(1024, dtype=np.float32).reshape(-1, 1)
    x = g.op("MatMul", g.input(1024, 1, datatype="UINT10"), g.quant([[4.0, 2, 1, -1]], 1))
    x = g.op(activation, g.op("Add", g.op("Mul", x, 2.0**-8), [-5, -1.25, 0.5, -0.25]))
    result = settled(g.model(g.quant(x, 0.0311, bits=8)), [[inputs]])
    assert result.get_tensor_datatype(result.get_nodes_by_op_type("Sub")[0].output[0]).name == "INT8"
    assert max(steps for _, steps in tables(result)) == 255


def test_a_layer_s_range_comes_from_the_range_of_each_input_channel():
    g = Graph()
    x = g.op("Mul", g.input(1, 3, datatype="UINT4"), [1, 0.2, 0])
    model = g.model(g.op("MatMul", g.quant(x, 1, signed=0), g.quant([[1.0, 0], [7, -2], [7, 7]], 1)))
    editor = open_model(streamline(model))
    pipelines.make_static(editor)
    bounds = analyse_activations(editor).forms[editor.graph.outputs[0]].range
    assert (bounds.low.ravel().tolist(), bounds.high.ravel().tolist()) == ([0, -6], [15 + 3 * 7, 0])
