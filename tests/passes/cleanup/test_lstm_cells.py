"""Brevitas's QuantLSTMCell: cleanup and the verifier each write it out, and share no code for that."""

import numpy as np
import pytest
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from qonnx_ext import pipelines
from qonnx_ext.verification.program import Program
from tests.helpers.builder import Graph
from tests.helpers.checks import assert_outputs, op_types, run, streamline
from tests.helpers.operators import CASES, case, sequence
from tests.helpers.paths import MODELS
from tests.helpers.transformers import lstm


def test_both_give_the_outputs_of_brevitas():
    model = ModelWrapper(str(MODELS / "recurrent/brevitas_lstm.onnx"))
    data = np.load(MODELS / "recurrent/brevitas_lstm.npz")
    cleaned, program = qonnx_ext.cleanup_model(model), Program(model)
    assert "QuantLSTMCell" not in op_types(cleaned)
    for given, wanted in zip(data[f"in/{model.graph.input[0].name}"], data[f"out/{model.graph.output[0].name}"]):
        assert_outputs(run(cleaned, [given]), [wanted])
        assert_outputs(program.run([given]).outputs, [wanted])


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("recurrent")])
def test_they_agree_on_every_form(name):
    model = case(name)
    assert (report := qonnx_ext.verify(model, streamline(model), samples=4)), report


def test_a_batch_with_learned_first_states():
    g = Graph()
    x = g.quant(g.input(3, 2, 4), 0.0213, bits=8)
    states = [g.weights(2, 3, scale=scale, bits=8) for scale in (0.0063, 0.0171)]
    model = g.model(*lstm(g, x, states=states, batch_first=0, reverse_input=1))
    assert (report := qonnx_ext.verify(model, streamline(model), samples=4)), report


def test_the_verifier_finds_another_direction():
    models = []
    for reverse_input in (0, 1):
        g = Graph()
        models.append(g.model(lstm(g, sequence(g), reverse_input=reverse_input)[0]))
    assert qonnx_ext.verify(models[0], qonnx_ext.cleanup_model(models[1]), samples=4).problems


def network(steps):
    g = Graph()
    return g.model(lstm(g, sequence(g, steps), bits=4)[1])


def test_a_long_sequence_is_cleaned_but_not_built():
    pipelines.rewrite(network(32), pipelines.require_buildable)
    assert op_types(qonnx_ext.cleanup_model(network(33))).count("Tanh") == 66
    with pytest.raises(qonnx_ext.ModelError, match=r"33 time steps, and at most 32 become hardware\. Export a single"):
        pipelines.rewrite(network(33), pipelines.require_buildable)
    with pytest.raises(qonnx_ext.ModelError, match="at most 4096 are unrolled"):
        qonnx_ext.cleanup_model(network(4097))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda node: node.input.pop(), "needs 48 inputs"),
        (lambda node: node.input.__setitem__(3, node.input[7]), "do not fit a sequence"),
        (lambda node: node.attribute.pop(), "lacks an attribute"),
    ],
)
def test_a_malformed_cell_is_named(harm, message):
    model = network(2)
    (cell,) = model.get_nodes_by_op_type("QuantLSTMCell")
    cell.attribute.sort(key=lambda attribute: attribute.name == "output_signed")
    harm(cell)
    with pytest.raises(qonnx_ext.ModelError, match=f"QuantLSTMCell.*{message}"):
        qonnx_ext.cleanup_model(model)
