"""Operators that FINN has no layer for, rewritten to those that it has."""

import pytest

import qonnx_ext
from qonnx_ext import pipelines
from qonnx_ext.hardware.selection.placement import Place
from qonnx_ext.targets import Options
from tests.helpers.checks import LAYERS, assert_same_function, lower, op_types, samples
from tests.helpers.operators import CASES, case


def make_layers(editor):
    plan = pipelines.plan_for(editor, Options())
    assert not plan.placed(Place.BLOCKING), {node.op_type: str(why) for node, why in plan.refusals.items()}
    pipelines.make_layers(editor, plan)


@pytest.mark.filterwarnings("error::qonnx_ext.ModelWarning", "ignore:.*reads probabilities in 22 bits")
@pytest.mark.parametrize("name", CASES)
def test_it_becomes_hardware_that_computes_the_same(name):
    model = qonnx_ext.cleanup_model(case(name)) if name.startswith("recurrent") else case(name)
    lowered = assert_same_function(model, lower(model), samples(model, count=1))
    layers = pipelines.rewrite(lowered, make_layers)
    assert not set(LAYERS) & set(op_types(layers))
    assert (report := qonnx_ext.verify(model, layers, samples=4)), report
