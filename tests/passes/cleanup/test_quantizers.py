"""NormalizeQuantParams and RemoveRedundantQuant."""

import numpy as np
import pytest

from qonnx_ext import ModelError, NormalizeQuantParams, RemoveRedundantQuant
from tests.helpers.builder import QONNX, Graph, along, ints
from tests.helpers.checks import assert_same_function, op_types, run, samples, streamline


def parameters(model):
    return [model.get_initializer(name) for name in model.graph.node[0].input[1:]]


@pytest.mark.parametrize("scale", [[0.5], [[0.5]], [0.5] * 3, np.full((2, 3), 0.5)])
def test_parameters_that_do_not_vary_become_scalars(scale):
    g = Graph()
    model = g.model(g.quant(g.input(2, 3), scale, np.zeros(3), [4]))
    result = assert_same_function(model, model.transform(NormalizeQuantParams()), exact=True)
    assert [parameter.tolist() for parameter in parameters(result)] == [0.5, 0, 4]


def test_a_per_axis_parameter_gets_the_rank_of_its_tensor_and_loses_constant_axes():
    g = Graph()
    model = g.model(g.quant(g.input(1, 2, 3, 3), np.repeat(along([0.1, 0.2], 0, 3), 3, axis=2)))
    result = assert_same_function(model, model.transform(NormalizeQuantParams()), exact=True)
    assert parameters(result)[0].shape == (1, 2, 1, 1)


def test_a_vector_that_fits_one_inner_axis_is_put_along_it():
    g = Graph()
    result = g.model(g.quant(g.input(1, 2, 3, 3), [0.1, 0.2])).transform(NormalizeQuantParams())
    assert parameters(result)[0].shape == (1, 2, 1, 1)


def test_a_vector_that_fits_several_inner_axes_is_ambiguous():
    g = Graph()
    with pytest.raises(ModelError, match=r"'quant0'.*several axes"):
        g.model(g.quant(g.input(2, 2, 3), [0.1, 0.2])).transform(NormalizeQuantParams())


@pytest.mark.parametrize("op_type", ["Quant", "IntQuant"])
@pytest.mark.parametrize("domain", [QONNX, "finn", "finn.custom_op.general", "onnx.brevitas"])
def test_old_and_new_spellings_without_an_opset_import_become_one(op_type, domain):
    g = Graph(opset=9)
    model = g.model(g.dense(g.op("Unsqueeze", g.quant(g.input(4)), axes=[0]), 3))
    sample = samples(model)[0]
    expected = run(model, sample)
    del model.model.opset_import[1:]
    for node in model.get_nodes_by_op_type("Quant"):
        node.op_type, node.domain = op_type, domain
    result = model.transform(NormalizeQuantParams())
    assert {(node.op_type, node.domain) for node in result.graph.node if node.domain} == {("Quant", QONNX)}
    assert [opset.domain for opset in result.model.opset_import] == ["", QONNX]
    np.testing.assert_allclose(run(streamline(model), sample), expected, atol=1e-6)


def quantizers_left(model):
    result = assert_same_function(model, model.transform(RemoveRedundantQuant()), samples(model, 8), exact=True)
    return sum(op_type in ("Quant", "BipolarQuant", "DequantizeLinear") for op_type in op_types(result))


@pytest.mark.parametrize(
    ("second", "left"),
    [
        ({"scale": 0.3}, 1),
        ({"scale": 0.3, "bits": 8}, 1),
        ({"scale": 0.15, "bits": 5}, 1),
        ({"scale": 0.3, "bits": 5, "zero_point": 3}, 1),
        ({"scale": 0.3, "bits": 3}, 2),
        ({"scale": 0.3, "narrow": 1}, 2),
        ({"scale": 0.3, "signed": 0}, 2),
        ({"scale": 0.30001}, 2),
    ],
)
def test_a_quantizer_after_two_unsqueezes_goes_only_if_it_keeps_every_level(second, left):
    g = Graph()
    x = g.op("Unsqueeze", g.op("Unsqueeze", g.quant(g.input(1, 24), 0.3), ints(1)), ints(1))
    assert quantizers_left(g.model(g.quant(x, **second))) == left


@pytest.mark.parametrize(("axis", "left"), [(0, 1), (1, 2)])
def test_a_per_axis_scale_is_followed_through_a_transpose(axis, left):
    g = Graph()
    x = g.op("Transpose", g.quant(g.input(3, 3), [0.1, 0.2, 0.3]))
    assert quantizers_left(g.model(g.quant(x, along([0.1, 0.2, 0.3], axis, 2)))) == left


def test_equal_scales_do_not_make_a_flooring_quantizer_redundant():
    levels, scale = np.arange(-128, 128, dtype=np.float32), np.float32(0.3)
    assert (np.floor(levels * scale / scale) != levels).any()
    g = Graph()
    assert quantizers_left(g.model(g.quant(g.quant(g.input(1, 64), 0.3, bits=8), 0.3, bits=8, mode="FLOOR"))) == 2


def test_a_repeated_qdq_pair_after_max_pooling_goes():
    g = Graph()
    pooled = g.op("MaxPool", g.qdq(g.input(1, 2, 4, 4), 0.1, np.uint8(7)), kernel_shape=[2, 2])
    assert quantizers_left(g.model(g.qdq(pooled, 0.1, np.uint8(7)))) == 1
