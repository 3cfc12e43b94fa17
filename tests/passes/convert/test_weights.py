import numpy as np
import pytest

from qonnx_ext import ModelWarning
from tests.helpers.builder import QONNX, Graph, along, ints
from tests.helpers.checks import LAYERS, assert_same_function, convert, is_integer, op_types, streamline

SCALES = [0.05, 0.11, 0.17, 0.23]


def converted(model):
    """Each layer's constant operand must be an annotated integer tensor."""
    result = assert_same_function(model, convert(model))
    assert not {"Quant", "BipolarQuant", "Gemm"} & set(op_types(result))
    for node in result.graph.node:
        if node.op_type in LAYERS:
            constants = [name for name in node.input if result.get_initializer(name) is not None]
            assert len(node.input) == 2 and constants and is_integer(result, constants)
    assert_same_function(model, streamline(model))
    return result


@pytest.mark.parametrize("weights_first", [False, True])
@pytest.mark.parametrize("scale", [0.1, SCALES, along(SCALES, 0, 2)], ids=["tensor", "columns", "rows"])
@pytest.mark.parametrize("shape", [(4,), (4, 4), (2, 4, 4)])
def test_a_scale_on_either_axis_of_either_matmul_operand(weights_first, scale, shape):
    g = Graph()
    operands = [g.input(*shape), g.weights(4, 4, scale=scale)]
    converted(g.model(g.op("MatMul", *operands[:: -1 if weights_first else 1])))


@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.5, 1.0), (1.0, -2.0)])
@pytest.mark.parametrize("bias", [None, (), (4,), (4, 1)])
def test_gemm_in_every_form(trans_a, trans_b, alpha, beta, bias):
    g = Graph()
    operands = [g.input(4, 4), g.weights(4, 4, scale=along(SCALES, 1 - trans_b, 2))] + (
        [] if bias is None else [g.weights(*bias)]
    )
    converted(g.model(g.op("Gemm", *operands, transA=trans_a, transB=trans_b, alpha=alpha, beta=beta)))


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize("image", [(4,), (4, 4)])
@pytest.mark.parametrize("axis", [0, 1])
def test_convolutions_with_a_scale_per_output_or_input_channel_and_a_quantized_bias(op_type, group, image, axis):
    g = Graph()
    shape = (4, 4 // group, *[2] * len(image))
    weights = g.weights(*shape, scale=along(SCALES[: shape[axis]], axis, len(shape)))
    converted(g.model(g.op(op_type, g.input(1, 4, *image), weights, g.weights(4, scale=0.001, bits=32), group=group)))


@pytest.mark.parametrize("auto_pad", ["VALID", "SAME_UPPER", "SAME_LOWER"])
def test_a_conv_gets_the_attributes_that_finn_reads(auto_pad):
    g = Graph()
    result = converted(
        g.model(
            g.op(
                "Conv", g.op("Add", g.input(1, 2, 5, 4), 0.3), g.weights(3, 2, 2, 3), auto_pad=auto_pad, strides=[2, 1]
            )
        )
    )
    names = {found.name for found in result.get_nodes_by_op_type("Conv")[0].attribute}
    assert names == {"group", "kernel_shape", "strides", "dilations", "pads"}


@pytest.mark.parametrize(("zero_point", "datatype"), [([0] * 4, "UINT4"), (8, "INT4"), ([1, 5, 9, 13], "INT5")])
def test_a_zero_point_goes_into_the_weights(zero_point, datatype):
    g = Graph()
    result = converted(g.model(g.dense(g.input(1, 3), 4, scale=SCALES, zero_point=zero_point, signed=0)))
    assert result.get_tensor_datatype(result.graph.node[0].input[1]).name == datatype


@pytest.mark.parametrize("quantizer", [lambda g, w: g.bipolar(w, SCALES), lambda g, w: g.quant(w, 0.3, bits=1)])
def test_one_bit_weights_are_bipolar(quantizer):
    g = Graph()
    result = converted(g.model(g.op("MatMul", g.input(1, 3), quantizer(g, g.normal(3, 4)))))
    assert result.get_tensor_datatype(result.graph.node[0].input[1]).name == "BIPOLAR"


def test_a_block_applied_twice_shares_its_weights_and_returns_its_first_result():
    g = Graph()
    weights = g.weights(4, 4, scale=SCALES)
    first = g.quant(g.op("MatMul", g.quant(g.input(1, 4)), weights))
    result = converted(g.model(g.op("MatMul", first, weights), first))
    used = [name for node in result.graph.node for name in node.input if result.get_initializer(name) is not None]
    assert len(used) == len(set(used))


@pytest.mark.parametrize(
    "shaped",
    [
        lambda g, w: g.op("Reshape", w, ints(4, 4, 1, 1)),
        lambda g, w: g.op("Unsqueeze", g.op("Slice", w, ints(1), ints(4), ints(0)), ints(2, 3)),
        lambda g, w: g.op("Reshape", g.op("Concat", w, g.op("Mul", w, 0.7), axis=0), ints(8, 4, 1, 1)),
        lambda g, w: g.op("Unsqueeze", g.op("Split", w, outputs=2)[1], ints(2, 3)),
    ],
)
def test_weights_may_be_reshaped_sliced_or_joined_after_their_quantizer(shaped):
    g = Graph()
    converted(g.model(g.op("Conv", g.input(1, 4, 2, 2), shaped(g, g.weights(4, 4, scale=along(SCALES, 0, 2))))))


@pytest.mark.parametrize("scale_axis", [0, 1])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_an_embedding_with_a_scale_on_any_axis(scale_axis, axis):
    g = Graph()
    table = g.weights(4, 4, scale=along(SCALES, scale_axis, 2))
    result = converted(g.model(g.op("Gather", table, g.input(1, 4, dtype=np.int64, datatype="UINT2"), axis=axis)))
    assert "INT4" in [result.get_tensor_datatype(node.input[0]).name for node in result.get_nodes_by_op_type("Gather")]


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div"])
@pytest.mark.parametrize("constant_first", [False, True])
def test_a_quantized_constant_in_arithmetic(op_type, constant_first):
    g = Graph()
    operands = [g.input(1, 4, 2, 2), g.quant(g.random.uniform(0.5, 1, (4, 1, 1)), along(SCALES, 0, 3))]
    converted(g.model(g.quant(g.op(op_type, *operands[:: -1 if constant_first else 1]))))


def test_weights_with_a_power_of_two_for_each_element_lie_on_one_grid():
    g = Graph()
    model = g.model(g.dense(g.input(1, 4), 4, scale=2.0 ** g.random.integers(-3, 0, (4, 4))))
    assert op_types(assert_same_function(model, convert(model))) == ["MatMul", "Mul"]


def test_weights_with_a_scale_per_element_stay_float_and_say_so():
    g = Graph()
    model = g.model(g.dense(g.input(1, 4), 4, scale=g.random.uniform(0.1, 0.2, (4, 4))))
    with pytest.warns(ModelWarning, match="'matmul1' keeps float weights"):
        assert op_types(assert_same_function(model, convert(model))) == ["MatMul"]


@pytest.mark.parametrize(("bias", "scale"), [((4,), (1, 4)), ((4,), (1, 1)), ((), (1,))])
def test_a_bias_whose_scale_has_more_axes(bias, scale):
    g = Graph()
    attributes = {"signed": 1, "narrow": 0, "domain": QONNX, "shape": np.broadcast_shapes(bias, scale)}
    quantized = g.op("Quant", g.normal(*bias), g.random.uniform(0.01, 0.02, scale), 0, 16, **attributes)
    converted(g.model(g.op("Gemm", g.input(1, 3), g.weights(3, 4), quantized)))
