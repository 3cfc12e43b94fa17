import numpy as np
import pytest

from qonnx_ext import ModelWarning
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.ops.layers import has_matrix_product
from tests.helpers.builder import Graph
from tests.helpers.checks import assert_same_function, convert, op_types
from tests.helpers.streamlining import integer_only


@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bi,io->bo", (1, 4), (4, 3)),
        ("oi, bti -> bot", (3, 4), (1, 2, 4)),
        ("...i,oi", (1, 2, 4), (3, 4)),
        ("...ij,...jk->...ik", (2, 3, 4), (2, 4, 5)),
        ("bhqd,bhkd->bhqk", (1, 2, 3, 4), (1, 2, 5, 4)),
        ("bthd,hdo->bto", (1, 3, 2, 4), (2, 4, 5)),
        ("bti,ihd->bhtd", (1, 3, 4), (4, 2, 5)),
        ("i,i->", (4,), (4,)),
        ("i,j->ji", (4,), (3,)),
    ],
)
def test_a_product_becomes_an_integer_matmul(equation, left, right, has_weights):
    g = Graph()
    operands = [g.quant(g.input(*shape)) for shape in (left, right)]
    if has_weights:
        position = int(not equation.startswith("o"))
        operands[position] = g.weights(*(left, right)[position])
    result = integer_only(g.model(g.op("Einsum", *operands, equation=equation)))
    assert "Einsum" not in op_types(result)
    (product,) = result.get_nodes_by_op_type("MatMul")
    assert (result.get_initializer(product.input[1]) is not None) == has_weights


@pytest.mark.parametrize(("equation", "right"), [("ii,ij->j", (3, 3)), ("ij,jk->k", (3, 2)), ("ij,ij->i", (1, 3))])
def test_any_other_stays_and_says_so(equation, right):
    g = Graph()
    model = g.model(g.op("Einsum", g.input(3, 3), g.input(*right), equation=equation))
    with pytest.warns(ModelWarning, match="is not converted to a MatMul"):
        assert op_types(assert_same_function(model, convert(model))) == ["Einsum"]


def test_which_nodes_have_a_matrix_product():
    g = Graph()
    x = g.input(1, 2, 2)
    products = ["FusedConv", "QGemm", "MatMulNBits", "MultiHeadAttention", "DynamicQuantizeLSTM", "GRU"]
    others = ["RotaryEmbedding", "QLinearAdd", "QuantizeLinear", "Gelu"]
    results = [g.op(op_type, x, domain="com.microsoft") for op_type in products + others]
    results += [g.op("Einsum", x, np.ones(2), equation="bij,j->bi"), g.op("Einsum", x, equation="bij->bji")]
    nodes = open_model(g.model(*results)).graph
    assert [node.op_type for node in nodes if has_matrix_product(node)] == [*products, "Einsum"]
