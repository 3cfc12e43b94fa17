"""RemoveDeadNodes, RemoveIdentityOps, RemoveConstantOutputs and KeepOutputs."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import qonnx_ext
from qonnx_ext import KeepOutputs, ModelError, RemoveConstantOutputs, RemoveDeadNodes, RemoveIdentityOps
from tests.helpers.builder import Graph, ints
from tests.helpers.checks import assert_outputs, assert_same_function, convert, op_types, run, samples, streamline


def output_names(model):
    return [value.name for value in model.graph.output]


def test_a_dead_branch_and_a_dead_cycle_go_with_their_weights():
    g = Graph()
    x = g.input(1, 4)
    g.dense(x, 3)
    model = g.model(g.op("Relu", x))
    model.graph.node.extend([helper.make_node("Add", [x, "b"], ["a"]), helper.make_node("Neg", ["a"], ["b"])])
    result = model.transform(RemoveDeadNodes())
    assert (op_types(result), len(result.graph.initializer)) == (["Relu"], 0)


IDENTITIES = {
    "Identity": lambda g, x: g.op("Identity", x),
    "add zero": lambda g, x: g.op("Add", np.zeros(3), x),
    "subtract zero": lambda g, x: g.op("Sub", x, 0),
    "times one": lambda g, x: g.op("Mul", 1, x),
    "divide by one": lambda g, x: g.op("Div", x, [[1]]),
    "same shape": lambda g, x: g.op("Reshape", x, ints(3, -1)),
    "same order": lambda g, x: g.op("Transpose", x, perm=[0, 1]),
    "same type": lambda g, x: g.op("Cast", x, to=TensorProto.FLOAT),
    "no padding": lambda g, x: g.op("Pad", x, ints(0, 0, 0, 0)),
    "Dropout": lambda g, x: g.op("Dropout", x),
}
LOOKALIKES = {
    "epsilon": lambda g, x: g.op("Add", x, 1e-5),
    "nearly one": lambda g, x: g.op("Mul", x, 1.000001),
    "zero minus": lambda g, x: g.op("Sub", 0, x),
    "one over": lambda g, x: g.op("Div", 1, x),
    "broadcast": lambda g, x: g.op("Add", x, np.zeros((2, 1, 1))),
    "square transpose": lambda g, x: g.op("Transpose", x),
    "reversed": lambda g, x: g.op("Slice", x, ints(-1), ints(-9), ints(0), ints(-1)),
    "shifted": lambda g, x: g.op("Pad", x, ints(1, 0, -1, 0)),
}


@pytest.mark.parametrize("name", [*IDENTITIES, *LOOKALIKES])
def test_only_exact_identities_go(name):
    g = Graph()
    model = g.model(g.op("Neg", (IDENTITIES | LOOKALIKES)[name](g, g.input(3, 3))))
    result = assert_same_function(model, model.transform(RemoveIdentityOps()), exact=True)
    assert len(result.graph.node) == 1 + (name in LOOKALIKES)


def test_a_written_out_layer_norm_keeps_its_epsilon():
    g = Graph()
    x = g.input(1, 8)
    centered = g.op("Sub", x, g.op("ReduceMean", x, axes=[1]))
    deviation = g.op("Sqrt", g.op("Add", g.op("ReduceMean", g.op("Mul", centered, centered), axes=[1]), 1e-5))
    model = g.model(g.dense(g.quant(g.op("Div", centered, deviation)), 3))
    assert_same_function(model, streamline(model), [[x * 0.002] for (x,) in samples(model)])


@pytest.mark.parametrize("fed_back", [False, True])
def test_an_identity_after_a_fork_may_be_an_output(fed_back):
    g = Graph()
    hidden = g.quant(g.dense(g.quant(g.input(1, 4)), 4))
    tap = g.op("Identity", hidden)
    model = g.model(g.dense(tap if fed_back else hidden, 2), tap, hidden)
    for result in (model.transform(RemoveIdentityOps()), convert(model), streamline(model)):
        assert output_names(assert_same_function(model, result)) == output_names(model)


def test_an_annotation_follows_the_output_that_it_was_on():
    g = Graph()
    output = g.op("Identity", g.op("Round", g.op("Clip", g.input(1, 4), -2, 1)))
    g.datatypes[output] = "INT2"
    result = g.model(output).transform(RemoveIdentityOps())
    assert (op_types(result), result.get_tensor_datatype(output).name) == (["Clip", "Round"], "INT2")


def test_an_input_may_be_an_output():
    g = Graph()
    model = g.model(g.op("Mul", g.input(1, 4), 1))
    assert op_types(assert_same_function(model, model.transform(RemoveIdentityOps()))) == ["Identity"]


def with_body(g, kind, activation, weight):
    """A node whose body alone reads `activation` and `weight`."""

    def info(name, shape=(1, 4), element_type=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, element_type, shape)

    if kind == "If":
        then = helper.make_graph(
            [helper.make_node("MatMul", [activation, weight], ["Relu_0_out0"])], "t", [], [info("Relu_0_out0")]
        )
        otherwise = helper.make_graph([helper.make_node("Neg", [activation], ["negated"])], "e", [], [info("negated")])
        condition = g.op("Greater", g.op("ReduceSum", g.inputs[0], keepdims=0), 0)
        return g.op("If", condition, then_branch=then, else_branch=otherwise, shape=(1, 4))
    nodes = [
        helper.make_node("MatMul", ["state", weight], ["mixed"]),
        helper.make_node("Add", ["mixed", activation], ["next"]),
    ]
    if kind == "Scan":
        body = helper.make_graph(nodes, "b", [info("state"), info("item", ())], [info("next")])
        return g.op("Scan", np.ones((1, 4)), np.zeros(3), body=body, num_scan_inputs=1, shape=(1, 4))
    nodes.append(helper.make_node("Identity", ["go"], ["go_on"]))
    inputs = [info("i", (), TensorProto.INT64), info("go", (), TensorProto.BOOL), info("state")]
    body = helper.make_graph(nodes, "b", inputs, [info("go_on", (), TensorProto.BOOL), info("next")])
    return g.op("Loop", np.int64(3), np.bool_(True), np.ones((1, 4)), body=body, shape=(1, 4))


@pytest.mark.parametrize("kind", ["If", "Loop", "Scan"])
def test_tensors_that_only_a_body_reads_survive(kind):
    g = Graph()
    model = g.model(with_body(g, kind, g.op("Identity", g.op("Relu", g.input(1, 4))), g.constant(g.normal(4, 4))))

    def outputs(wrapper, x):
        return onnxruntime.InferenceSession(wrapper.model.SerializeToString()).run(
            None, {wrapper.graph.input[0].name: x}
        )

    results = [model.transform(RemoveDeadNodes()), model.transform(RemoveIdentityOps()), qonnx_ext.cleanup_model(model)]
    assert "Identity" not in op_types(results[1])
    for result in results:
        for (x,) in samples(model, 4):
            assert_outputs(outputs(result, x), outputs(model, x), exact=True)


def test_a_body_may_read_quantized_tensors():
    g = Graph()
    model = g.model(with_body(g, "If", g.quant(g.dense(g.quant(g.input(1, 4)), 4), 0.3), g.weights(4, 4)))
    result = streamline(model)
    assert "Quant" not in op_types(result)
    assert qonnx_ext.verify(model, result)


def quant_tensor_export():
    """As Brevitas returns a QuantTensor: its value, a scale computed from constants, and a bare initializer."""
    g = Graph()
    x = g.quant(g.input(1, 4))
    value = g.op("Add", g.quant(g.dense(x, 4)), x)
    outputs = [g.op("Div", g.op("Add", 0.25, 0.25), 2), value, g.constant(0), g.op("Shape", value)]
    return g.model(*outputs), outputs


def test_constant_outputs_survive_everything_else():
    model, _ = quant_tensor_export()
    assert_same_function(model, streamline(qonnx_ext.cleanup_model(model)))


def test_constant_outputs_go_with_their_nodes():
    model, outputs = quant_tensor_export()
    result = model.transform(RemoveConstantOutputs())
    assert output_names(result) == [outputs[1]]
    assert not {"Div", "Shape"} & set(op_types(result))
    sample = samples(model)[0]
    assert_outputs(run(result, sample), run(model, sample)[1:2], exact=True)


def test_kept_outputs_stay_in_the_order_of_the_graph():
    model, outputs = quant_tensor_export()
    assert output_names(model.transform(KeepOutputs([outputs[1], outputs[0]]))) == outputs[:2]
    assert op_types(model.transform(KeepOutputs(outputs[0]))) == ["Add", "Div"]


@pytest.mark.parametrize(("names", "message"), [(["logits"], "no output 'logits'"), ([], "at least one")])
def test_keeping_what_is_not_there_is_an_error(names, message):
    with pytest.raises(ModelError, match=message):
        quant_tensor_export()[0].transform(KeepOutputs(names))
