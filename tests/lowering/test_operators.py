"""Operators that FINN has no layer for, rewritten to those that it has."""

import pytest

import qonnx_ext
from qonnx_ext.graph.exchange import close_model
from tests.helpers.checks import LAYERS, assert_same_function, lower, op_types
from tests.helpers.operators import CASES, case
from tests.helpers.plans import hardware


@pytest.mark.filterwarnings("ignore:.*reads probabilities in 22 bits")
@pytest.mark.parametrize("name", CASES)
def test_it_becomes_hardware_that_computes_the_same(name):
    model = case(name)
    runnable = qonnx_ext.cleanup_model(model) if "QuantLSTMCell" in op_types(model) else model
    assert_same_function(runnable, lower(model))
    layers = close_model(hardware(model))
    assert not set(LAYERS) & set(op_types(layers))
    assert (report := qonnx_ext.verify(runnable, layers, samples=4)), report
