"""Each refusal of the scale propagation has a code, and names the first cause upstream."""

import pytest

from qonnx_ext import pipelines
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.refusal import Cause
from qonnx_ext.scales.form import FloatInput
from qonnx_ext.scales.sweep import analyse_activations
from tests.helpers.builder import QONNX, Graph
from tests.helpers.checks import streamline

pytestmark = pytest.mark.filterwarnings("ignore::qonnx_ext.ModelWarning")


def refusal_of_the_last_layer(g, x):
    editor = open_model(streamline(g.model(g.dense(g.op("Transpose", g.op("Add", x, 0.3)), 2))))
    pipelines.make_static(editor)
    last = [node for node in editor.graph if node.op_type == "MatMul"][-1]
    return analyse_activations(editor).refusals[last]


def test_an_unquantized_input_is_named_through_layers():
    g = Graph()
    refusal = refusal_of_the_last_layer(g, g.op("Relu", g.dense(g.input(4, 4), 4)))
    assert isinstance(refusal, FloatInput)
    assert (refusal.code, refusal.node, refusal.tensor.name) == (Cause.UNQUANTIZED_INPUT, None, "x0")


@pytest.mark.parametrize(
    ("make", "code", "op_type"),
    [
        (lambda g, x: g.op("Softmax", x), Cause.FLOAT_OPERATOR, "Softmax"),
        (lambda g, x: g.op("MatMul", x, g.normal(4, 4)), Cause.FLOAT_WEIGHTS, "MatMul"),
        (
            lambda g, x: g.op("Tanh", g.dense(g.quant(x, 0.01, bits=8), 4, bits=8, scale=0.001)),
            Cause.NO_QUANTIZER_FOLLOWS,
            "Tanh",
        ),
        (lambda g, x: g.op("FloatQuant", x, 1, 4, 3, 7, 448, domain=QONNX), Cause.MINIFLOAT, "FloatQuant"),
    ],
)
def test_the_node_at_fault_is_named(make, code, op_type):
    g = Graph()
    refusal = refusal_of_the_last_layer(g, make(g, g.quant(g.input(4, 4), 0.02, bits=8)))
    assert (refusal.code, refusal.node.op_type, refusal.tensor) == (code, op_type, None)
