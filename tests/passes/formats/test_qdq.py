import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import qonnx_ext
from qonnx_ext import ConvertQDQToQuant, ModelWarning
from tests.helpers.builder import Graph, ints
from tests.helpers.checks import (
    assert_integer_only,
    assert_outputs,
    assert_same_function,
    convert,
    op_types,
    run,
    samples,
    streamline,
)

QDQ = {"QuantizeLinear", "DequantizeLinear"}
needs_opset_21 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 21, reason="this onnx predates these types")


def imported(model, exact=True):
    """On ties too, and also through the conversion, which reads Q/DQ pairs directly."""
    given = samples(model) + samples(model, grid=1 / 8)
    result = assert_same_function(model, model.transform(ConvertQDQToQuant()), given, exact)
    for converted in (convert(model), convert(result)):
        assert not QDQ & set(op_types(assert_same_function(model, converted, given)))
    assert not QDQ & set(op_types(result))
    return result


def quant_of(model):
    (node,) = model.get_nodes_by_op_type("Quant")
    flags = {found.name: found.i for found in node.attribute}
    return (*(model.get_initializer(name).tolist() for name in node.input[1:]), flags["signed"], flags["narrow"])


@pytest.mark.parametrize("zero_point", [None, np.uint8(0), np.uint8(128), np.uint8(5), np.int8(0), np.int8(-3)])
def test_a_pair_is_one_quant_that_breaks_ties_the_same_way(zero_point):
    g = Graph()
    assert op_types(imported(g.model(g.qdq(g.input(1, 64), 0.25, zero_point)))) == ["Quant"]


@pytest.mark.parametrize("axis", [None, 0, 1, 2, -1, -3])
def test_per_axis_parameters_on_equal_axes(axis):
    g = Graph()
    imported(g.model(g.qdq(g.input(3, 3, 3, 3), [0.25, 0.1, 0.5], np.int8([0, 3, -2]), axis=axis)))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "bits_signed_narrow"),
    [
        (np.int8, -8, 7, (4, 1, 0)),
        (np.int8, -7, 7, (4, 1, 1)),
        (np.uint8, 0, 14, (4, 0, 1)),
        (np.uint8, 0, 1, (1, 0, 0)),
        (np.int8, -3, 5, (4, 1, 0)),
        (np.int8, -1, 0, (2, 1, 0)),
    ],
)
def test_a_clip_between_them_sets_the_range(dtype, low, high, bits_signed_narrow):
    g = Graph()
    levels = g.op("Clip", g.op("QuantizeLinear", g.input(1, 64), 0.25, dtype(0)), dtype(low), dtype(high))
    assert quant_of(imported(g.model(g.op("DequantizeLinear", levels, 0.25, dtype(0)))))[2:] == bits_signed_narrow


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, None), (np.int8, [0, 1, -2]), (np.uint8, [128] * 3)])
def test_stored_weights(axis, dtype, zero_point):
    g = Graph()
    stored = g.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, 3)).astype(dtype)
    parameters = [[0.01, 0.02, 0.03]] + ([] if zero_point is None else [np.array(zero_point, dtype)])
    imported(g.model(g.op("MatMul", g.input(1, 3), g.op("DequantizeLinear", stored, *parameters, axis=axis))))


def test_a_conv_with_size_one_parameters_and_an_int32_bias():
    g = Graph()
    weights = g.op("DequantizeLinear", g.random.integers(-99, 99, (2, 2, 3, 3)).astype(np.int8), [0.01], np.int8([0]))
    bias = g.op("DequantizeLinear", np.int32([70001, -513]), [1e-5], np.int32([0]))
    model = g.model(
        g.qdq(g.op("Conv", g.qdq(g.input(1, 2, 4, 4), 0.03, np.uint8(131)), weights, bias), 0.1, np.int8(0))
    )
    assert_integer_only(assert_same_function(model, streamline(imported(model))))


def test_one_quantize_feeds_two_dequantizes_with_different_scales_through_casts():
    g = Graph()
    levels = g.op("QuantizeLinear", g.input(1, 32), 0.25, np.uint8(9))
    first = g.op("DequantizeLinear", g.op("Cast", levels, to=TensorProto.UINT8), 0.25, np.uint8(9))
    imported(g.model(g.op("Add", first, g.op("DequantizeLinear", levels, 0.1, np.uint8(3)))))


def test_a_cast_that_wraps_around_is_not_looked_through():
    g = Graph()
    wrapped = g.op("Cast", g.op("QuantizeLinear", g.input(1, 32), 0.25, np.uint8(128)), to=TensorProto.INT8)
    imported(g.model(g.op("DequantizeLinear", wrapped, 0.25, np.int8(0))))


def test_integers_may_be_inputs_outputs_and_move_in_between():
    g = Graph()
    x = g.op("DequantizeLinear", g.input(1, 4, dtype=np.uint8, datatype="UINT8"), 0.02, np.uint8(100))
    levels = g.op("QuantizeLinear", g.dense(x, 6), 0.05, np.int8(1))
    moved = g.op("DequantizeLinear", g.op("Reshape", levels, ints(2, 3)), 0.05, np.int8(1))
    model = g.model(g.dense(moved, 2), levels)
    assert_integer_only(assert_same_function(model, streamline(imported(model))))


def test_a_model_without_inner_shapes():
    g = Graph()
    output = g.qdq(g.op("MatMul", g.qdq(g.input(1, 4), 0.1, np.int8(0)), g.qdq(g.normal(4, 3), 0.02, np.int8(0))), 0.1)
    assert_same_function(g.model(output), g.model(output, inner_shapes=False).transform(ConvertQDQToQuant()))


@needs_opset_21
@pytest.mark.parametrize(
    ("element_type", "low", "high"),
    [("INT4", -8, 7), ("UINT4", 0, 15), ("INT16", -32768, 32767), ("UINT16", 0, 65535)],
)
def test_4_and_16_bit_types(element_type, low, high):
    g = Graph(opset=21)
    zero_point = g.constant(helper.make_tensor("", getattr(TensorProto, element_type), [], [2]))
    model = g.model(g.qdq(g.input(1, 64), 0.125, zero_point))
    result, (x,) = model.transform(ConvertQDQToQuant()), samples(model)[0]
    assert quant_of(result) == (0.125, 2, (high - low).bit_length(), int(low < 0), 0)
    assert_outputs(run(result, [x]), [(np.clip(np.rint(x * 8) + 2, low, high) - 2) / 8], exact=True)
    assert qonnx_ext.verify(model, result)


@needs_opset_21
def test_blocked_weights_are_converted_but_stay_float_by_name():
    g = Graph(opset=21)
    stored, scales = g.random.integers(-8, 8, (5, 2)).astype(np.int8), g.random.uniform(0.1, 0.3, (3, 2))
    weights = g.op("DequantizeLinear", stored, scales, axis=0, block_size=2)
    model = g.model(g.op("MatMul", g.input(1, 5), weights))
    (x,) = samples(model)[0]
    expected = [(x @ (stored * scales.repeat(2, axis=0)[:5])).astype(np.float32)]
    assert_outputs(run(model.transform(ConvertQDQToQuant()), [x]), expected)
    with pytest.warns(ModelWarning, match="MatMul node 'matmul1' keeps float weights"):
        assert_outputs(run(convert(model), [x]), expected)


def test_a_scale_computed_at_run_time_is_refused_by_name():
    g = Graph()
    x = g.input(1, 8)
    model = g.model(g.qdq(x, g.op("ReduceMax", g.op("Abs", x), keepdims=0), np.int8(0)))
    with pytest.warns(ModelWarning, match="'dequantizelinear3' is not converted: its scale .* at run time"):
        assert op_types(model.transform(ConvertQDQToQuant())) == op_types(model)
