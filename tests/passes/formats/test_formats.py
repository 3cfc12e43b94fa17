"""Other spellings of quantizers, layers and upsampling become the ordinary ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qonnx.transformation.channels_last import ConvertToChannelsLastAndClean
from qonnx.util import cleanup as stock

import qonnx_ext
from qonnx_ext import ModelWarning
from qonnx_ext.graph.values import origin_of
from tests.helpers.builder import Graph, ints
from tests.helpers.checks import assert_integer_only, assert_same_function, convert, op_types, samples, streamline


def imported(model, given=None):
    """The operators after conversion, once the results are checked."""
    converted = assert_same_function(model, convert(model), given)
    assert convert(converted).model == converted.model
    assert {origin_of(node) for node in converted.graph.node} <= set(map(origin_of, model.graph.node))
    assert_integer_only(assert_same_function(model, streamline(model), given))
    return op_types(converted)


@pytest.mark.parametrize("image", [(6, 4), (6,)])
@pytest.mark.parametrize("is_input_last", [False, True])
def test_channels_last_operators(image, is_input_last):
    g, ones = Graph(opset=11), [1] * len(image)
    window = {"strides": ones, "dilations": ones}
    x = g.batchnorm(g.conv(g.quant(g.input(1, 3, *image)), 4, bias=[g.normal(4)], **window))
    x = g.op("MaxPool", g.act(x, 0.31), kernel_shape=[2] * len(image), strides=ones, pads=[0, 0] * len(image))
    plain = stock.cleanup_model(g.model(g.conv(x, 2, group=2, **window)))
    model = plain.transform(ConvertToChannelsLastAndClean(make_input_channels_last=is_input_last))
    assert sum("channels_last" in node.domain for node in model.graph.node) == 4
    imported(model)
    assert not any("channels_last" in node.domain for node in convert(model).graph.node)


def chain(g, x, *steps):
    for op_type, *constants in steps:
        x = g.op(op_type, x, *constants)
    return x


BY_CHANNEL = np.reshape([0.25, 0.5, 0.125], (3, 1))
SPELLINGS = {
    "symmetric": [("Div", 0.25), ("Round",), ("Clip", -8, 7), ("Mul", 0.25)],
    "offset first": [("Div", 0.5), ("Add", 3), ("Round",), ("Clip", 0, 15), ("Sub", 3), ("Mul", 0.5)],
    "odd offset last": [("Div", 0.5), ("Round",), ("Add", 3), ("Clip", 0, 15), ("Sub", 3), ("Mul", 0.5)],
    "by channel": [("Div", BY_CHANNEL), ("Round",), ("Add", [[1], [2], [5]]), ("Clip", 0, 7), ("Mul", 0.3)],
    "clip first": [("Mul", 4), ("Clip", -7, 7), ("Round",), ("Div", 4)],
    "clip before the scale": [("Clip", 0, 1.5), ("Div", 1.5), ("Mul", 3), ("Round",), ("Mul", 0.5)],
    "max and min": [("Mul", 4), ("Round",), ("Min", 5), ("Max", -2), ("Mul", 0.7)],
    "half up": [("Relu",), ("Mul", 4), ("Add", 0.5), ("Floor",), ("Min", 15), ("Mul", 0.25)],
    "ceiling": [("Mul", 2), ("Ceil",), ("Sub", 1), ("Clip", -4, 3)],
    "two clips": [("Clip", 0, 100), ("Mul", 4), ("Round",), ("Add", 1), ("Clip", 2, 9)],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_quantizer_that_is_spelled_out(name):
    g = Graph()
    x = chain(g, g.input(1, 3, 8), *SPELLINGS[name])
    model = g.model(g.dense(x, 2), x)
    found = imported(model, samples(model, grid=1 / 16))
    assert found.count("MultiThreshold") == 1 and not {"Round", "Floor", "Ceil", "Quant"} & set(found)


def test_rounding_with_a_straight_through_gradient():
    g = Graph()
    x = g.op("Div", g.input(1, 8), 0.25)
    rounded = g.op("Add", x, g.op("Sub", g.op("Round", x), x))
    model = g.model(g.dense(g.op("Clip", rounded, -4, 3), 2))
    assert "Round" not in imported(model, samples(model, grid=1 / 8))


STEPS = st.one_of(
    st.tuples(st.sampled_from(["Round", "Floor", "Ceil", "Relu"])),
    st.tuples(st.sampled_from(["Add", "Sub", "Max", "Min"]), st.sampled_from([-3, -0.5, 0, 1, 2, 2.25, [1, 4]])),
    st.tuples(st.sampled_from(["Mul", "Div"]), st.sampled_from([-2, 0.25, 4, [0.5, -1]])),
    st.tuples(st.just("Clip"), st.sampled_from([-8, -1, -0.5, 0, 3]), st.sampled_from([0, 1, 2.5, 7])),
)


@settings(max_examples=settings().max_examples * 2)
@given(st.lists(STEPS, min_size=2, max_size=6))
def test_any_chain_of_rounding_and_clipping_keeps_its_values(steps):
    g = Graph()
    model = g.model(chain(g, g.input(160, 2), *steps))
    assert_same_function(
        model, convert(model), [[np.arange(-10, 10, 1 / 8, np.float32).repeat(2).reshape(-1, 2)]], True
    )


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize(
    ("op_type", "shape", "axis", "attributes"),
    [
        ("Conv", (4, 3, 3), 0, {}),
        ("ConvTranspose", (3, 4, 3), 1, {}),
        ("MatMul", (6, 4), 1, {}),
        ("Gemm", (4, 18), 0, {"transB": 1}),
    ],
)
def test_weights_that_were_quantized_before_they_were_saved(op_type, shape, axis, attributes, by_channel):
    g = Graph()
    scale = g.random.uniform(0.004, 0.01, [4 if by_channel and index == axis else 1 for index in range(len(shape))])
    weights = chain(
        g, g.constant(g.normal(*shape, size=0.4)), ("Div", scale), ("Round",), ("Clip", -127, 127), ("Mul", scale)
    )
    x = g.quant(g.input(1, 3, 6))
    imported(g.model(g.op(op_type, g.op("Flatten", x) if op_type == "Gemm" else x, weights, **attributes)))


def test_weights_that_are_only_near_a_grid_stay():
    g = Graph()
    weights = g.random.integers(-7, 8, (12, 3)) * 0.1
    weights[-1, -1] = 0.300001
    result = convert(g.model(g.op("MatMul", g.input(1, 12), weights)))
    assert np.array_equal(result.get_initializer(result.graph.node[0].input[1]), np.float32(weights))


REPEATS = {
    "expand": [("Reshape", ints(1, 2, 3, 1, 4, 1)), ("Expand", ints(1, 2, 3, 2, 4, 3)), ("Reshape", ints(1, 2, 6, 12))],
    "axis by axis": [
        *[("Reshape", ints(1, 2, 3, 1, 4)), ("Tile", ints(1, 1, 1, 2, 1)), ("Reshape", ints(1, 2, 6, 4))],
        *[("Reshape", ints(1, 2, 6, 4, 1)), ("Tile", ints(1, 1, 1, 1, 2)), ("Reshape", ints(1, 2, 6, 8))],
    ],
    "channels last": [
        ("Reshape", ints(1, 2, 1, 3, 1, 4)),
        ("Expand", ints(1, 2, 2, 3, 2, 4)),
        ("Reshape", ints(1, 4, 6, 4)),
    ],
}


@pytest.mark.parametrize("opset", [8, 9, 10, 11, 13])
@pytest.mark.parametrize("name", REPEATS)
def test_repeated_pixels_become_one_resize(name, opset):
    g = Graph(opset)
    found = imported(g.model(g.conv(chain(g, g.quant(g.input(1, 2, 3, 4)), *REPEATS[name]), 2)))
    assert found.count("Resize" if opset > 9 else "Upsample") == 1 and not {"Expand", "Tile", "Reshape"} & set(found)


def test_other_copies_stay():
    g = Graph()
    x = g.quant(g.input(1, 2, 3, 4))
    gate = g.op("Expand", g.op("GlobalMaxPool", x), ints(1, 2, 3, 4))
    model = g.model(g.op("Tile", x, ints(1, 1, 2, 2)), g.op("Mul", x, gate))
    assert "Resize" not in imported(model)


def interpolated(g, x, factors, mode="half_pixel"):
    return g.op("Resize", x, "", factors, mode="linear", coordinate_transformation_mode=mode)


@pytest.mark.parametrize("mode", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize(
    ("shape", "factors"),
    [
        ((1, 2, 3, 4), (1, 1, 2, 2)),
        ((1, 2, 2, 3), (1, 1, 3, 4)),
        ((1, 2, 1, 3), (1, 1, 2, 5)),
        ((1, 2, 3, 3), (1, 1, 1, 2)),
        ((1, 3, 2, 2), (1, 2, 2, 1)),
    ],
)
def test_linear_upsampling_is_exact_up_to_the_borders(shape, factors, mode):
    g = Graph()
    larger = interpolated(g, g.quant(g.input(*shape), 0.23, zero_point=5, signed=0), factors, mode)
    imported(g.model(g.conv(larger, 2), larger))


def test_one_upsampling_may_follow_another_and_be_given_by_sizes():
    g = Graph()
    x = g.op(
        "Resize", interpolated(g, g.act(g.input(1, 2, 2, 2)), [1, 1, 2, 2]), "", "", ints(1, 2, 8, 4), mode="linear"
    )
    imported(g.model(g.conv(x, 2)))


def test_upsampling_of_floats_or_behind_the_last_layer_stays():
    g = Graph()
    x = g.quant(interpolated(g, g.input(1, 2, 2, 2), [1, 1, 2, 2]))
    found = imported(g.model(interpolated(g, g.conv(x, 2), [1, 1, 2, 2])))
    assert (found.count("Resize"), found.count("Conv")) == (2, 1)


def test_upsampling_by_a_fraction_says_why_it_stays():
    g = Graph()
    model = g.model(g.conv(g.quant(interpolated(g, g.quant(g.input(1, 2, 2, 2)), [1, 1, 1.5, 2]), 0.13), 2))
    with pytest.warns(ModelWarning, match="'resize1' is not converted to layers: its factors are not whole"):
        assert qonnx_ext.verify(model, convert(model))
