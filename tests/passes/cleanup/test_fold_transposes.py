import itertools

import numpy as np
import pytest

from qonnx_ext import FoldTransposeIntoQuantInit, cleanup_model
from tests.helpers.builder import Graph, along
from tests.helpers.checks import assert_same_function, convert, op_types


def folded(model):
    return assert_same_function(model, model.transform(FoldTransposeIntoQuantInit()), exact=True)


@pytest.mark.parametrize("perm", [*itertools.permutations(range(3)), None])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1), (3, 1, 1), (3, 1, 3)])
def test_parameters_of_any_rank_move_with_their_axes(perm, shape):
    g = Graph()
    scale, zero_point = g.random.uniform(0.05, 0.3, shape), g.random.integers(-2, 3, shape[::-1]).astype(float)
    weights = g.op("Transpose", g.quant(g.normal(3, 3, 3), scale, zero_point), perm=perm)
    assert op_types(folded(g.model(g.op("MatMul", g.input(3, 3, 3), weights)))) == ["Quant", "MatMul"]


def test_a_bit_width_per_row_moves_too():
    g = Graph()
    weights = g.op("Transpose", g.quant(g.normal(3, 3), 0.05, bits=along([2, 4, 6], 0, 2)))
    result = g.model(g.op("MatMul", g.input(1, 3), weights)).transform(FoldTransposeIntoQuantInit())
    assert result.get_initializer(result.graph.node[0].input[3]).tolist() == [[2, 4, 6]]


def test_a_chain_of_transposes_folds():
    g = Graph()
    weights = g.bipolar(g.normal(2, 3, 4), along([0.1, 0.2, 0.3], 1, 3))
    weights = g.op("Transpose", g.op("Transpose", weights, perm=[1, 0, 2]), perm=[0, 2, 1])
    assert op_types(folded(g.model(g.op("MatMul", g.input(3, 1, 4), weights)))) == ["BipolarQuant", "MatMul"]


def test_a_tied_autoencoder_keeps_both_orientations():
    g = Graph()
    weights = g.weights(4, 4, scale=[0.1, 0.2, 0.05, 0.15])
    decoded = g.op("MatMul", g.op("MatMul", g.input(1, 4), weights), g.op("Transpose", weights))
    assert "Transpose" not in op_types(folded(g.model(decoded)))


def test_a_shared_initializer_is_not_transposed_for_its_other_reader():
    g = Graph()
    x, shared = g.input(1, 4), g.constant(g.normal(4, 4))
    plain, flipped = g.op("MatMul", x, g.quant(shared)), g.op("MatMul", x, g.op("Transpose", g.quant(shared)))
    assert "Transpose" not in op_types(folded(g.model(plain, flipped)))


@pytest.mark.parametrize("perm", [[0, 2, 1, 3], [0, 2, 3, 1]])
@pytest.mark.parametrize("axis", [1, 3])
def test_an_activation_quantizer_is_never_folded_into(perm, axis):
    g = Graph()
    x = g.quant(g.input(1, 2, 4, 4))
    branches = [g.op("Transpose", g.quant(g.conv(x, 4), along([0.1, 0.2, 0.3, 0.4], 1, 4)), perm=perm) for _ in "ab"]
    model = g.model(g.op("Concat", *branches, axis=axis))
    assert op_types(folded(model)).count("Transpose") == 2
    assert_same_function(model, convert(cleanup_model(model)))


def test_transposed_weights_may_be_an_output():
    g = Graph()
    weights = g.op("Transpose", g.weights(2, 3))
    result = folded(g.model(g.op("MatMul", g.input(1, 3), weights), weights))
    assert result.graph.output[1].name == weights
    assert np.shape(result.get_initializer(result.graph.node[0].input[0])) == (3, 2)
