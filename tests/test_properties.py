"""Every public transformation, on random graphs."""

import pytest
from hypothesis import given

import qonnx_ext
from qonnx_ext import pipelines
from tests.checks import assert_outputs, lower, op_types, run, samples, streamline
from tests.random_graphs import graphs

pytestmark = pytest.mark.filterwarnings("ignore::qonnx_ext.ModelWarning")

STANDALONE = [
    qonnx_ext.RemoveDeadNodes,
    qonnx_ext.FoldTransposeIntoQuantInit,
    qonnx_ext.NormalizeQuantParams,
    qonnx_ext.ConvertQDQToQuant,
    qonnx_ext.RemoveRedundantQuant,
    qonnx_ext.RemoveIdentityOps,
    qonnx_ext.RemoveConstantOutputs,
    qonnx_ext.PropagateScales,
]


def as_bytes(model):
    return model.model.SerializeToString()


@given(graphs())
def test_transformations_keep_the_function_and_their_input_and_are_idempotent(model):
    sample = samples(model, 1, grid=1 / 16)[0]
    expected, judged = run(model, sample), set()

    def check(source, rewrite):
        original = as_bytes(source)
        result = rewrite(source)
        assert as_bytes(source) == original
        if as_bytes(result) not in judged:
            judged.add(as_bytes(result))
            assert_outputs(run(result, sample), expected)
            assert as_bytes(rewrite(result)) == as_bytes(result)
        return result

    def applying(transformation):
        return lambda source: transformation.apply(source)[0]

    for transformation in STANDALONE:
        check(model, applying(transformation()))
    check(model, applying(qonnx_ext.KeepOutputs(value.name for value in model.graph.output)))
    converted = check(check(model, qonnx_ext.cleanup_model), applying(qonnx_ext.ConvertQONNXtoFINN()))
    assert not {"Quant", "BipolarQuant", "Trunc", "QuantizeLinear", "DequantizeLinear"} & set(op_types(converted))
    streamlined = check(converted, applying(qonnx_ext.Streamline()))
    assert_outputs(run(pipelines.rewrite(streamlined, pipelines.make_static, pipelines.lower), sample), expected)


@given(graphs(exact=False))
def test_arbitrary_scales_change_nothing_but_noise(model):
    report = qonnx_ext.verify(model, lower(model), samples=8)
    assert report, report


@given(graphs(exact=False))
def test_results_are_deterministic(model):
    assert as_bytes(streamline(model)) == as_bytes(streamline(model))
