"""Integer forms past 2^24, sums of any scales, activations without a quantizer, and quantizers that stay."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qonnx_ext import ModelWarning
from qonnx_ext.scales.ratios import common_denominator, denominators
from tests.helpers.builder import Graph, along, ints
from tests.helpers.checks import (
    LAYERS,
    assert_same_function,
    is_integer,
    op_types,
    run,
    streamline,
)
from tests.helpers.streamlining import integer_only, settled, stem

keeps_wide_quantizers = pytest.mark.filterwarnings("ignore:.*bits exceed the limit")


def widest(model):
    types = [model.get_tensor_datatype(node.output[0]) for node in model.graph.node]
    return max(datatype.bitwidth() for datatype in types if datatype.is_integer())


@given(st.floats(2**-10, 2**14), st.integers(4, 23))
def test_the_denominator_is_the_smallest_within_the_tolerance(ratio, digits):
    tolerance = ratio * 2.0**-digits
    found = int(denominators(np.array(ratio), np.array(tolerance)))

    def error(order):
        return abs(Fraction(ratio).limit_denominator(order) - Fraction(ratio))

    assert error(found) <= tolerance * (1 + 1e-6)
    assert found == 1 or error(found - 1) > tolerance * (1 - 1e-6)


@pytest.mark.parametrize(("count", "bits"), [(1, 14), (2, 17), (3, 19), (50, 23)])
def test_a_common_denominator_gives_each_ratio_within_float32_noise(count, bits):
    ratios = np.random.default_rng(count).uniform(1, 3, count)
    found = common_denominator(ratios, ratios)
    assert found.bit_length() <= bits
    np.testing.assert_allclose(np.rint(ratios * found) / found, ratios, rtol=2**-23)


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_a_layer_past_2_to_the_24_is_integer_and_its_types_hold_at_the_extremes(activation):
    g = Graph(opset=14)
    weights = g.quant(
        np.stack([np.full(4128, 1.0), np.full(4128, -1.0), g.normal(4128, size=0.05)], axis=1), 1e-3, bits=8
    )
    total = g.op("MatMul", g.input(1, 4128, datatype="UINT8"), weights)
    model = g.model(g.dense(g.quant(g.op(activation, g.op("Mul", total, [3e-5, -2e-5, 4e-3])), 0.31), 2))
    extremes = [[np.full((1, 4128), level, np.float32)] for level in (0, 255, 97)]
    assert widest(integer_only(model, extremes)) == 29


def test_thresholds_past_2_to_the_24_are_the_first_float32_values_that_reach_a_step():
    g = Graph()
    model = g.model(g.quant(g.op("Mul", g.input(1, 30, datatype="INT40"), 1.7e-11), 0.93))
    result = streamline(model)
    table = result.get_nodes_by_op_type("MultiThreshold")[0].input[1]
    assert result.get_tensor_datatype(table).name == "INT40"
    steps = result.get_initializer(table)
    around = np.hstack([steps, np.ceil(np.nextafter(steps, -np.inf) - 0.5)])
    assert_same_function(model, result, [[around]], exact=True)


def test_a_form_past_2_to_the_47_is_refused():
    g = Graph()
    model = g.model(g.op("MatMul", g.input(1, 600, datatype="UINT32"), g.quant(np.ones((600, 1)), 0.001, bits=8)))
    with pytest.warns(ModelWarning, match=r"'matmul1' stays on floats: .* past 2\^47"):
        result = assert_same_function(model, streamline(model))
    assert not is_integer(result, result.get_nodes_by_op_type("MatMul")[0].output)


@pytest.mark.parametrize("op_type", ["Add", "Sub"])
@pytest.mark.parametrize("terms", [2, 3, 4])
@pytest.mark.parametrize("reader", ["Conv", "AveragePool", "Mul", "Quant"])
def test_a_sum_of_any_scales_feeds_anything(op_type, terms, reader):
    g = Graph()
    x = total = stem(g, 4, 4)
    for scale in (0.4173, 0.2519, 0.6007)[: terms - 1]:
        total = g.op(op_type, *[g.quant(g.conv(x, 4), scale), total][:: -1 if scale < 0.3 else 1])
    if reader == "AveragePool":
        total = g.op(reader, total, kernel_shape=[2, 2])
    total = g.op("Mul", total, x) if reader == "Mul" else g.conv(total, 3) if reader == "Conv" else total
    assert widest(integer_only(g.model(g.conv(g.quant(total, 0.77), 2)))) <= 30


@pytest.mark.parametrize("mode", ["FLOOR", "CEIL"])
@pytest.mark.parametrize("join", ["Add", "Concat", "Add before the quantizer"])
@pytest.mark.parametrize("seed", range(3))
def test_zero_stays_exactly_zero_under_zero_points(mode, join, seed):
    g = Graph(seed=seed)
    x = g.input(1, 6)
    a, b = (g.quant(x, g.random.uniform(0.1, 0.5, 6), zero_point) for zero_point in (3, -5))
    total = g.op("Concat", a, b, axis=1) if join == "Concat" else g.op("Add", a, b)
    total = total if join == "Add before the quantizer" else g.dense(total, 8)
    settled(g.model(g.quant(total, 0.3, mode=mode)), [[np.zeros((1, 6), np.float32)]], exact=True)


def test_a_residual_stream_without_quantizers_stops_growing():
    g = Graph()
    x = stem(g, 3, 3)
    for scale in g.random.uniform(0.2, 0.5, 12):
        x = g.op("Add", x, g.quant(g.conv(x, 4, scale=0.02), scale))
    assert widest(integer_only(g.model(g.conv(x, 2)))) <= 40


@pytest.mark.parametrize("zero_point", [0, 3])
@pytest.mark.parametrize("nested", [False, True])
def test_each_scale_of_a_concat_gets_a_layer_on_its_narrow_branches(zero_point, nested):
    g = Graph()
    x = stem(g, 4, 4)
    a, b, c, d = (g.quant(g.conv(x, 2), scale, zero_point) for scale in (0.3, 0.1719, 0.4441, 0.3))
    joined = g.op("Concat", *([g.op("Concat", a, b, axis=1)] if nested else [a, b]), c, d, axis=1)
    result = integer_only(g.model(g.conv(g.act(g.conv(joined, 5), 0.53), 2)))
    parts = [node for node in result.get_nodes_by_op_type("Conv") if result.get_tensor_shape(node.input[1])[0] == 5]
    assert sorted(result.get_tensor_shape(node.input[1])[1] for node in parts) == [2, 2, 4]
    assert all(result.get_tensor_datatype(node.input[0]).bitwidth() <= 5 for node in parts)


def test_a_branch_of_two_scales_is_split_again_and_still_summed_on_integers():
    g = Graph()
    x = stem(g, 4, 4)
    a, b = (g.quant(g.conv(x, 2), scale, bits=2) for scale in (0.3, along([0.1719, 0.4441], 1, 4)))
    integer_only(g.model(g.conv(g.act(g.conv(g.op("Concat", a, b, axis=1), 5, kernel=1, pad=0), 0.53), 2)))


@pytest.mark.parametrize("between", ["Identity", "MaxPool", "AveragePool", "GlobalAveragePool", "Pad", "Relu"])
@pytest.mark.parametrize("axis", [1, 3])
def test_a_concat_of_three_scales_along_any_axis(between, axis):
    g = Graph()
    x = stem(g, 4, 3)
    x = g.op("Concat", *(g.quant(g.conv(x, 2), scale) for scale in (0.3, 0.1719, 0.4441)), axis=axis)
    pads = [ints(0, 1, 0, 1, 0, 0, 1, 0), 0.123] if between == "Pad" else []
    x = g.op(between, x, *pads, kernel_shape=[2, 2] if between in ("MaxPool", "AveragePool") else None)
    integer_only(g.model(g.conv(g.act(g.conv(x, 3), 0.53), 2)))


def test_a_scale_per_summed_channel():
    g = Graph()
    x = stem(g, 4, 4, channels=12, scale=along(g.random.uniform(0.2, 0.5, 12), 1, 4))
    integer_only(g.model(g.conv(g.act(g.conv(x, 3)), 2)))


@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize("deviations", [0.25, along([0.229, 0.224, -0.225], 1, 4)], ids=["one", "per channel"])
def test_normalised_pixels_before_a_padded_conv_need_no_thresholds_per_position(group, deviations):
    g = Graph()
    x = g.op("Sub", g.op("Div", g.input(1, 3, 6, 5, datatype="UINT8"), 255), along([0.485, 0.456, 0.406], 1, 4))
    model = g.model(g.conv(g.act(g.conv(g.op("Div", x, deviations), 3, group=group)), 2))
    assert widest(integer_only(model)) <= 32


PIECEWISE = {
    "Relu": lambda g, x: g.op("Relu", x),
    "ReLU6": lambda g, x: g.op("Clip", x, 0, 1.7),
    "Clip without an upper end": lambda g, x: g.op("Clip", x, -0.3, np.inf),
    "LeakyRelu": lambda g, x: g.op("LeakyRelu", x, alpha=0.1),
    "PRelu": lambda g, x: g.op("PRelu", x, along([0.25, 0, -0.5, 1], 1, 4)),
    "Abs": lambda g, x: g.op("Abs", x),
    "HardSigmoid": lambda g, x: g.op("HardSigmoid", x, alpha=0.3, beta=0.4),
    "HardSwish": lambda g, x: g.op("HardSwish", x),
    "HardSwish by Clip": lambda g, x: g.op("Div", g.op("Mul", x, g.op("Clip", g.op("Add", x, 3), 0, 6)), 6),
    "square": lambda g, x: g.op("Mul", x, x),
}
READERS = {
    "Add": lambda g, y, x: g.op("Add", x, y),
    "Mul": lambda g, y, x: g.op("Mul", y, x),
    "GlobalAveragePool": lambda g, y, x: g.op("GlobalAveragePool", y),
    "MaxPool and Add": lambda g, y, x: g.op("Add", g.op("GlobalMaxPool", y), x),
}


@pytest.mark.parametrize("name", PIECEWISE)
@pytest.mark.parametrize("reader", READERS)
def test_an_activation_needs_no_quantizer(name, reader):
    g = Graph(opset=14)
    x = stem(g, 3, 3)
    y = PIECEWISE[name](g, g.quant(g.conv(x, 4), 0.0471, bits=8))
    integer_only(g.model(g.conv(g.quant(READERS[reader](g, y, x), 0.213), 2)))


@pytest.mark.parametrize("name", PIECEWISE)
def test_an_activation_on_integers_is_right_for_every_input(name):
    g = Graph(opset=14)
    inputs = np.tile(np.arange(-128, 128, dtype=np.float32), (1, 4, 1, 1))
    x = g.op("Mul", g.input(*inputs.shape, datatype="INT8"), along([0.047, -0.031, 0, 0.0625], 1, 4))
    y = PIECEWISE[name](g, g.op("Add", x, along([0.37, -1.1, 0.4, 0], 1, 4)))
    model = g.model(g.conv(y, 4, kernel=1, pad=0, group=4))
    result = integer_only(model, [[inputs]])
    np.testing.assert_allclose(*(run(m, [inputs])[0] for m in (result, model)), rtol=1e-6, atol=1e-6)


def test_residual_blocks_with_quantizers_only_before_the_layers():
    g = Graph()
    x = g.op("Relu", g.batchnorm(g.conv(g.quant(g.input(1, 3, 4, 4), 0.037, bits=8), 4), gamma=[0.9, -1.1, 0, 1.3]))
    for scale in (0.31, 0.47):
        x = g.op("Relu", g.op("Add", g.conv(g.quant(x, scale, signed=0), 4, bias=[g.normal(4)]), x))
    integer_only(g.model(g.conv(g.quant(g.op("GlobalAveragePool", x), 0.29), 2)))


def test_a_curved_activation_keeps_only_its_own_nodes_on_floats():
    g = Graph()
    x = stem(g, 3, 3)
    result = settled(g.model(g.conv(g.quant(g.op("Mul", g.op("Sigmoid", g.conv(x, 4)), x), 0.2), 2)))
    assert all(is_integer(result, node.input) for node in result.graph.node if node.op_type in LAYERS)


@keeps_wide_quantizers
@pytest.mark.parametrize(("signed", "zero_point"), [(0, 0), (1, 0), (0, 1000), (1, -2048)])
@pytest.mark.parametrize("activation", ["Identity", "Relu", "Clip"])
def test_a_wide_quantizer_is_a_mul_an_add_and_a_unit_quant(signed, zero_point, activation):
    g = Graph()
    x = g.op(activation, g.batchnorm(g.conv(stem(g, 2, 2), 3), [0.9, -1.1, 1.3]), *[0, 60] * (activation == "Clip"))
    result = settled(g.model(g.conv(g.quant(x, 0.00713, zero_point, 12, signed), 2)))
    (quant,) = result.get_nodes_by_op_type("Quant")
    place = op_types(result).index("Quant")
    assert op_types(result)[place - 3 : place] == ["Conv", "Mul", "Add"]
    assert [result.get_initializer(name) for name in quant.input[1:3]] == [1, 0]
    assert op_types(result).count("Relu") == (zero_point == 1000 and activation != "Identity")
    assert all(is_integer(result, node.input) for node in result.get_nodes_by_op_type("Conv"))


@keeps_wide_quantizers
@pytest.mark.parametrize("mode", ["ROUND", "FLOOR", "CEIL"])
@pytest.mark.parametrize("steps", [1, 2, 3, 6, 7])
def test_a_wide_quantizer_keeps_its_ties(mode, steps):
    g = Graph()
    inputs, scale = np.arange(-4096, 4096, dtype=np.float32)[None], 0.013671875 if steps > 2 else 0.0137
    model = g.model(g.quant(g.op("Mul", g.input(1, 8192, datatype="INT13"), scale), scale * steps, bits=12, mode=mode))
    settled(model, [[inputs]], exact=True)


@keeps_wide_quantizers
def test_a_wide_quantizer_that_changes_nothing_goes():
    g = Graph()
    x = g.op("MaxPool", g.quant(g.conv(stem(g, 4, 4), 2), 0.00713, 7, 12), kernel_shape=[2, 2])
    assert op_types(settled(g.model(g.conv(g.quant(x, 0.00713, 7, 12), 2)))).count("Quant") == 1


def test_an_average_over_unequal_scales_with_a_bias():
    g = Graph()
    x = g.op("Add", g.quant(g.input(1, 2, 3, 3), np.float32([0.35976508, 0.17289764, 0.12959427])), 0.2993845)
    pooled = g.op("AveragePool", x, kernel_shape=[2, 2])
    settled(g.model(g.conv(g.op("Transpose", pooled, perm=[0, 1, 3, 2]), 2, kernel=1, pad=0)))


@pytest.mark.parametrize("fill", [0.5, -0.3, 1.7])
def test_a_sum_of_zeros_keeps_its_sign_behind_a_pad_value(fill):
    g = Graph()
    scales = np.float32([0.10471489, 0.5589909, 0.42135045, 0.4065872])
    sums = g.op("MatMul", g.quant(g.input(1, 2, 3, 2), 1.3354582), g.quant(g.normal(2, 4), scales))
    model = g.model(g.bipolar(g.op("Pad", sums, ints(0, 1, 0, 0, 0, 0, 0, 0), fill)))
    settled(model, [[np.zeros((1, 2, 3, 2), np.float32)]], exact=True)
