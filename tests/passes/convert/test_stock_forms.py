"""We accept what qonnx's transformations leave, and hand on the forms that FINN's look for."""

import inspect

import numpy as np
import pytest
from qonnx.core.datatype import DataType
from qonnx.custom_op.general.quantavgpool2d import QuantAvgPool2d
from qonnx.transformation.change_3d_tensors_to_4d import Change3DTo4DTensors
from qonnx.transformation.infer_datatypes import InferDataTypes
from qonnx.transformation.insert_topk import InsertTopK
from qonnx.transformation.merge_onnx_models import MergeONNXModels

import qonnx_ext
from qonnx_ext import cleanup_model
from tests.helpers.builder import QONNX, Graph, ints
from tests.helpers.checks import (
    assert_integer_only,
    assert_outputs,
    assert_same_function,
    convert,
    needs_trunc_2,
    op_types,
    run,
    samples,
    streamline,
)


def old_network(opset):
    """With operators whose attributes later became inputs."""
    g = Graph(opset)
    x = g.act(g.op("Clip", g.batchnorm(g.conv(g.quant(g.input(1, 2, 4, 4)), 3)), min=0.0, max=2.0), 0.17)
    if opset == 10:
        x = g.op("Resize", x, [1, 1, 2, 2])
    else:
        x = g.op("Upsample", x, [1, 1, 2, 2]) if opset == 9 else g.op("Upsample", x, scales=[1.0, 1.0, 2.0, 2.0])
        x = g.op("Slice", x, starts=[1], ends=[6], axes=[3])
    x, _ = g.op("Split", g.op("Pad", x, pads=[0, 0, 1, 0, 0, 0, 0, 2]), axis=1, split=[2, 1], outputs=2)
    x = g.op("Squeeze", g.op("ReduceMax", g.op("ReduceSum", x, axes=[2]), axes=[1]), axes=[1, 2])
    return g.model(g.dense(x, 5, bits=8, scale=0.01))


@pytest.mark.parametrize("opset", [8, 9, 10])
def test_a_topk_inserted_into_an_old_model(opset):
    model = old_network(opset)
    with_topk = model.transform(InsertTopK(k=2))
    for result in (cleanup_model(with_topk), assert_integer_only(streamline(with_topk))):
        (topk,) = result.get_nodes_by_op_type("TopK")
        assert result.get_initializer(topk.input[1]).tolist() == [2]
        for sample in samples(model):
            assert_outputs(run(result, sample), [np.argsort(-run(model, sample)[0])[:, :2]])
    assert qonnx_ext.verify(with_topk, result)


@pytest.mark.parametrize("opset", [10, 11, 13, 18])
def test_old_nodes_under_a_newer_opset(opset):
    relabelled = old_network(9)
    relabelled.model.opset_import[0].version = opset
    assert_integer_only(assert_same_function(old_network(9), streamline(cleanup_model(relabelled))))


@pytest.mark.filterwarnings("ignore:.MergeONNXModels")
@pytest.mark.parametrize("opset", [9, 11])
def test_a_merged_preprocessing_model_and_a_datatype_set_by_hand(opset):
    g, before = Graph(opset=9), Graph(opset)
    x = g.op("Unsqueeze", g.dense(g.quant(g.input(1, 8), 0.07), 4), axes=[2])
    model = cleanup_model(g.model(g.dense(g.act(g.op("Squeeze", g.batchnorm(x), axes=[2]), 0.11), 3)))
    merged = convert(model).transform(MergeONNXModels(before.model(before.op("Div", before.input(1, 8), 255))))
    merged.set_tensor_datatype(merged.graph.input[0].name, DataType["UINT8"])
    result = assert_integer_only(streamline(cleanup_model(merged)))
    assert op_types(result)[0] == "MultiThreshold"
    assert result.get_tensor_datatype(result.graph.input[0].name) == DataType["UINT8"]
    for (pixels,) in samples(merged):
        assert_outputs(run(result, [pixels]), run(model, [pixels / np.float32(255)]))


def test_an_input_datatype_set_by_hand_needs_no_quantizer():
    g = Graph()
    model = g.model(g.dense(g.act(g.dense(g.op("Div", g.input(1, 4), 7), 3), 0.21), 2))
    model.set_tensor_datatype("x0", DataType["INT4"])
    assert_integer_only(assert_same_function(model, streamline(cleanup_model(model))))


@pytest.mark.parametrize("prepare", [convert, streamline])
def test_a_one_dimensional_network_made_two_dimensional(prepare):
    g = Graph()
    x = g.act(
        g.batchnorm(g.conv(g.op("Reshape", g.quant(g.input(1, 16)), ints(1, 2, 8)), 4), gamma=[1, -1, 2, 0.5]), 0.17
    )
    x = g.op("MaxPool", x, kernel_shape=[2], strides=[2], pads=[0, 0], dilations=[1])
    model = g.model(g.dense(g.op("Flatten", g.quant(g.conv(x, 4, bias=[g.normal(4)]), 0.31), axis=1), 3))
    widened = prepare(model).transform(Change3DTo4DTensors())
    result = assert_integer_only(streamline(widened))
    for (x,) in samples(model):
        assert_outputs(run(result, [x]), run(model, [x]))


def pooled(g, signed, kernel, stride, scale=0.3, **quantizer):
    x = g.batchnorm(g.conv(g.quant(g.input(1, 2, 6, 6)), 2), gamma=[2, -2])
    x = g.quant(x, scale, signed=signed, **quantizer)
    return g.op("AveragePool", x, kernel_shape=[kernel] * 2, strides=[stride] * 2)


def first_trunc(g, mean, count, scale=0.3, bits=(8, 4), mode="FLOOR"):
    return g.op("Trunc", g.op("Mul", mean, count), scale, 0, *bits, domain=QONNX, rounding_mode=mode)


def assert_pool(model, is_stock_form):
    if is_stock_form and "round" not in inspect.getsource(QuantAvgPool2d.execute_node):
        pytest.skip("qonnx 0.3 cuts off a sum that float32 puts just below a whole number")
    converted = assert_same_function(model, convert(model).transform(InferDataTypes()))
    assert ("QuantAvgPool2d" in op_types(converted)) == is_stock_form
    assert qonnx_ext.verify(model, assert_integer_only(assert_same_function(model, streamline(model))))


@pytest.mark.parametrize("signed", [0, 1])
@pytest.mark.parametrize(
    ("kernel", "stride", "bits", "scale"),
    [(4, 4, (8, 4), 0.3), (3, 3, (8, 4), 0.3), (3, 1, (8, 2), 0.3), (2, 2, (12, 12), [[[0.3]], [[0.17]]])],
)
def test_a_truncating_pool_gets_the_form_of_stock(signed, kernel, stride, bits, scale):
    g = Graph()
    levels = first_trunc(g, pooled(g, signed, kernel, stride, scale), kernel**2, scale, bits)
    assert_pool(g.model(g.conv(levels, 2, group=2)), is_stock_form=True)


@needs_trunc_2
@pytest.mark.parametrize(("bits", "is_stock_form"), [(4, True), (3, False)])
def test_the_second_version_of_trunc_does_unless_it_saturates(bits, is_stock_form):
    g = Graph()
    flags = {"rounding_mode": "FLOOR", "signed": 1, "narrow": 0}
    levels = g.op("Trunc", pooled(g, 1, 2, 2), 0.075, 0, 6, 0.3, bits, domain=QONNX, **flags)
    assert_pool(g.model(g.conv(levels, 2)), is_stock_form)


@pytest.mark.parametrize(
    ("pool", "trunc"), [({}, {"mode": "ROUND"}), ({}, {"scale": 0.23}), ({"zero_point": 2}, {}), ({"stride": 3}, {})]
)
def test_a_pool_that_is_no_shifted_sum_becomes_thresholds(pool, trunc):
    g = Graph()
    levels = first_trunc(g, pooled(g, 0, **{"kernel": 2, "stride": 2} | pool), 4, **trunc)
    assert_pool(g.model(g.conv(levels, 2)), is_stock_form=False)
