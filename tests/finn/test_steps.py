"""Estimate-only builds with a real FINN."""

import shutil

import numpy as np
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.util.cleanup import cleanup_model

import qonnx_ext
from qonnx_ext.finn import replace_steps, steps, upstream
from tests.helpers import networks
from tests.helpers.builder import Graph
from tests.helpers.builds import NEEDS_FINN
from tests.helpers.checks import (
    LAYERS,
    assert_integer_only,
    assert_outputs,
    assert_same_function,
    is_integer,
    op_types,
    run,
    samples,
)
from tests.helpers.paths import MODELS

pytestmark = [*NEEDS_FINN, pytest.mark.usefixtures("configuration")]


@pytest.mark.parametrize("make", networks.NETWORKS, ids=lambda make: make.__name__)
def test_a_network_reaches_the_estimates_with_right_numbers(make, build, tmp_path):
    model = networks.network(make)
    saved = build(model)
    assert (tmp_path / "report" / "estimate_network_performance.json").exists()
    assert not {"MatMul", "Conv"} & set(op_types(saved("dataflow_parent")))
    layers = op_types(saved("step_create_dataflow_partition"))
    assert networks.NETWORKS[make] in layers and "Shuffle" not in layers
    for sample in samples(model, 2):  # FINN gives labels as floats
        assert_outputs(run(saved("dataflow_parent"), sample), [np.float32(output) for output in run(model, sample)])


@pytest.mark.parametrize("name", ["transpose_concat", "quant_tensor_outputs_qcdq", "mha"])
def test_an_export_builds_and_its_folder_verifies_after_a_move(name, build, tmp_path, tmp_path_factory):
    build(ModelWrapper(str(MODELS / f"{name}.onnx")))
    moved = shutil.move(tmp_path / "intermediate_models", tmp_path_factory.mktemp("moved"))
    report = qonnx_ext.verify(MODELS / f"{name}.onnx", moved, samples=4)
    assert (report.equivalent, report.step) == (True, "step_create_dataflow_partition")


def test_a_fault_inside_the_partition_is_located(build, tmp_path):
    model = networks.network(networks.signal)
    build(model)
    path = str(tmp_path / "intermediate_models" / "supported_op_partitions" / "partition_0.onnx")
    partition = ModelWrapper(path)
    node = partition.get_nodes_by_op_type("MVAU")[1]
    partition.set_initializer(node.input[1], partition.get_initializer(node.input[1])[:, ::-1])
    partition.save(path)
    report = qonnx_ext.verify(model, tmp_path, samples=8)
    assert (report.step, report.divergence.node) == ("step_create_dataflow_partition", node.name)


@pytest.mark.parametrize("opset", [9, 11])
def test_old_opsets(opset, build):
    model = networks.network(networks.gate_and_padded_pixel if opset == 9 else networks.split_and_concat, opset)
    assert_same_function(model, build(model)("dataflow_parent"), samples(model, 1))


def test_nearly_uniform_thresholds_stay_thresholds(build):
    g = Graph()
    model = g.model(
        g.dense(
            g.quant(g.op("Tanh", g.op("Mul", g.dense(g.quant(g.input(1, 8), 0.01, bits=8), 2), 0.01)), 0.0001, bits=9),
            2,
        )
    )
    layers = op_types(build(model, max_multithreshold_bit_width=9, standalone_thresholds=True)("step_convert_to_hw"))
    assert "Thresholding" in layers and "Requant" not in layers


def test_standalone_thresholds(build):
    model = networks.network(networks.xnor_into_a_narrow_quantizer)
    saved = build(model, standalone_thresholds=True)
    assert op_types(saved("step_create_dataflow_partition")) == ["MVAU", "Thresholding", "MVAU", "Thresholding", "MVAU"]
    assert_same_function(model, saved("dataflow_parent"))


def test_start_step_stop_step_verify_steps_and_a_users_own_step(build, configuration, tmp_path):
    model, seen = networks.network(networks.signal), []
    (sample,) = samples(model, 1)
    np.save(tmp_path / "in.npy", sample[0])
    np.save(tmp_path / "out.npy", run(model, sample)[0])

    def step_mine(model, cfg):
        seen.append(op_types(model))
        return model

    listed = replace_steps(
        [*configuration.estimate_only_dataflow_steps[:3], step_mine, *configuration.estimate_only_dataflow_steps[3:]]
    )
    data = {"verify_input_npy": str(tmp_path / "in.npy"), "verify_expected_output_npy": str(tmp_path / "out.npy")}
    build(
        model,
        steps=listed,
        stop_step="step_streamline",
        verify_steps=[configuration.VerificationStepType.STREAMLINED_PYTHON],
        **data,
    )
    assert not seen and list(tmp_path.glob("verification_output/*streamlined_python*SUCCESS*"))
    build(model, steps=listed, start_step="step_mine")
    assert "Im2Col" in seen[0] and (tmp_path / "report" / "estimate_network_performance.json").exists()


def test_a_step_that_changes_the_function_stops_the_build(build, monkeypatch):
    monkeypatch.setattr(steps, "cleanup_model", lambda model: networks.signal(Graph(seed=1)))
    with pytest.raises(Exception, match="step_tidy_up is NOT equivalent"):
        build(networks.network(networks.signal))


def test_a_blocker_is_reported_in_place_of_finns_assertion(build):
    g = Graph()
    model = g.model(g.dense(g.quant(g.op("Hardmax", g.dense(g.quant(g.input(1, 4)), 4))), 2))
    with pytest.raises(Exception, match=r"(?s)between hardware layers.*Hardmax 'hardmax3'.*no layer for it.*fix:"):
        build(model)


def test_install_reaches_the_default_steps_and_the_stock_conversion(build, configuration):
    model, conversion = networks.network(networks.residual_on_an_accumulator), upstream.conversion_class()
    lookup = upstream.builder_module("build_dataflow_steps").build_dataflow_step_lookup
    before = dict(lookup), conversion.apply
    g = Graph()
    asymmetric = g.model(g.quant(g.input(1, 4), zero_point=3))
    with qonnx_ext.install():
        assert_same_function(model, build(model, steps=configuration.estimate_only_dataflow_steps)("dataflow_parent"))
        assert "MultiThreshold" in op_types(assert_same_function(asymmetric, asymmetric.transform(conversion())))
    assert (lookup, conversion.apply) == before


@pytest.mark.parametrize("name", ["mlp", "cnv", "mobilenet_trunc"])
def test_stock_and_our_stages_mix(name):
    from finn.transformation.streamline import Streamline

    model = ModelWrapper(str(MODELS / f"{name}.onnx"))
    ours_then_stock = qonnx_ext.cleanup_model(model).transform(qonnx_ext.ConvertQONNXtoFINN()).transform(Streamline())
    stock_then_ours = cleanup_model(model).transform(upstream.conversion_class()()).transform(qonnx_ext.Streamline())
    assert all(is_integer(ours_then_stock, node.input) for node in ours_then_stock.graph.node if node.op_type in LAYERS)
    for sample in samples(stock_then_ours, 2):
        assert_outputs(run(ours_then_stock, sample), run(assert_integer_only(stock_then_ours), sample))
