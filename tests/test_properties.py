"""Every public transformation and the planner, on random graphs."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qonnx_ext
from qonnx_ext import pipelines
from qonnx_ext.graph.values import HARDWARE_DOMAIN
from qonnx_ext.targets import TARGETS, Options
from tests.helpers.checks import as_if_from_a_file, assert_outputs, lower_streamlined, op_types, run, samples
from tests.helpers.random_graphs import graphs

pytestmark = pytest.mark.filterwarnings("ignore::qonnx_ext.ModelWarning")

STANDALONE = [
    qonnx_ext.RemoveDeadNodes,
    qonnx_ext.FoldTransposeIntoQuantInit,
    qonnx_ext.NormalizeQuantParams,
    qonnx_ext.ConvertQDQToQuant,
    qonnx_ext.RemoveRedundantQuant,
    qonnx_ext.RemoveIdentityOps,
    qonnx_ext.RemoveConstantOutputs,
    qonnx_ext.KeepOutputs,
    qonnx_ext.PropagateScales,
    qonnx_ext.ConvertQONNXtoFINN,
]


def as_bytes(model):
    return model.model.SerializeToString()


def stages(model, kind):
    """One transformation alone on the raw model, then the usual sequence: (source, rewrite, result)."""
    alone = applying(kind([value.name for value in model.graph.output]) if kind is qonnx_ext.KeepOutputs else kind())
    yield model, alone, alone(model)
    for rewrite in (
        qonnx_ext.cleanup_model,
        applying(qonnx_ext.ConvertQONNXtoFINN()),
        applying(qonnx_ext.Streamline()),
    ):
        source, model = model, rewrite(model)
        yield source, rewrite, model


def applying(transformation):
    """Without the copy that `transform` makes first, so that a write to the source would show."""
    return lambda source: transformation.apply(source)[0]


def make_layers(editor, options):
    pipelines.make_layers(editor, pipelines.plan_for(editor, options))


@given(graphs(), st.sampled_from(STANDALONE))
def test_transformations_keep_the_function_are_idempotent_and_leave_their_input_alone(model, kind):
    sample, original = samples(model, 1, grid=1 / 16)[0], as_bytes(model)
    expected, results = run(model, sample), []
    for source, rewrite, result in stages(model, kind):
        assert as_bytes(rewrite(as_if_from_a_file(source))) == as_bytes(result)
        assert as_bytes(rewrite(as_if_from_a_file(result))) == as_bytes(result)
        results.append(result)
    assert as_bytes(model) == original
    assert not {"Quant", "BipolarQuant", "Trunc", "QuantizeLinear", "DequantizeLinear"} & set(op_types(results[-2]))
    results.append(lower_streamlined(results[-1]))
    for result in {as_bytes(result): result for result in results}.values():
        assert_outputs(run(result, sample), expected)


@given(graphs(exact=False), st.sampled_from(list(TARGETS.values())))
def test_the_planned_layers_differ_by_nothing_but_noise_for_any_scales(model, target):
    plan = functools.partial(make_layers, options=Options(target))
    hardware = pipelines.rewrite(model, pipelines.convert, pipelines.streamline, plan)
    assert {node.op_type for node in hardware.graph.node if node.domain == HARDWARE_DOMAIN} <= target.layers
    report = qonnx_ext.verify(model, hardware, samples=8)
    assert report, report
