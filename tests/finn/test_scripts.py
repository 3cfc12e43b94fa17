"""Users' own FINN scripts under `install()`: their steps, their options and their configuration files."""

import inspect
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from onnx import helper
from qonnx.core.datatype import DataType
from qonnx.transformation.change_3d_tensors_to_4d import Change3DTo4DTensors
from qonnx.transformation.insert_topk import InsertTopK
from qonnx.transformation.merge_onnx_models import MergeONNXModels

import qonnx_ext
from qonnx_ext import ModelWarning
from qonnx_ext.finn import configuration as classes
from qonnx_ext.finn import replace_steps, upstream
from qonnx_ext.finn.steps import STEPS
from tests.helpers import networks
from tests.helpers.builder import Graph, ints
from tests.helpers.builds import NEEDS_FINN
from tests.helpers.checks import assert_outputs, assert_same_function, op_types, run, samples

pytestmark = [*NEEDS_FINN, pytest.mark.usefixtures("configuration")]
# The others are a second name of one of these, or FINN's own step on a mended floorplan.
REWRITTEN_STEPS = [name for name in STEPS if "synthesi" not in name and not name.endswith("datatype_only")]


def perceptron(g, bits=4, width=8):
    x = g.act(g.batchnorm(g.dense(g.quant(g.input(1, 12), 0.21), width)), 0.31 / 2 ** (bits - 4), bits)
    return g.model(g.dense(g.act(g.dense(x, 8), 0.29), 4))


def convolutional(g, *image):
    """With all attributes spelled out, as stock FINN needs them."""
    ones, twos = [1] * len(image), [2] * len(image)

    def block(x):
        return g.act(g.batchnorm(g.conv(x, 4, strides=ones, dilations=ones)), 0.31)

    x = block(g.act(g.input(1, 2, *image), 0.037, bits=8))
    x = block(g.op("MaxPool", x, kernel_shape=twos, strides=twos, pads=[0, 0] * len(image)))
    return g.model(g.dense(g.op("Reshape", x, ints(1, -1)), 3))


def attribute(node, name):
    return helper.get_node_attr_value(node, name)


def layers_and_host(saved):
    """As a user would compare them. Thresholds may be fused or stand alone."""
    layers = [name for name in op_types(saved()) if not name.startswith(("Thresholding", "Requant"))]
    return layers, [name for name in op_types(saved("dataflow_parent")) if name in ("MatMul", "Conv", "TopK")]


def step_label(model, cfg):
    return model.transform(InsertTopK(k=1))


def step_to_images(model, cfg):
    return model.transform(Change3DTo4DTensors())


def step_merge_preprocessing(model, cfg):
    g = Graph()
    scaling = g.model(g.op("Div", g.input(*model.get_tensor_shape(model.graph.input[0].name), datatype="UINT8"), 255))
    return model.transform(MergeONNXModels(scaling))


def step_type_the_input(model, cfg):
    model.set_tensor_datatype(model.graph.input[0].name, DataType["INT4"])
    return model


def stock_under_another_name(name):
    def step_mine(model, cfg):
        return upstream.stock(name)(model, cfg)

    return step_mine


@pytest.mark.parametrize(
    ("model", "position", "step"),
    [
        (perceptron(Graph(9)), "step_qonnx_to_finn", step_label),
        (convolutional(Graph(), 8), "step_streamline", step_to_images),
        (convolutional(Graph(), 4, 4), "step_tidy_up", step_merge_preprocessing),
        (perceptron(Graph()), "step_qonnx_to_finn", step_type_the_input),
    ],
    ids=["label", "signal as image", "preprocessing", "input datatype"],
)
def test_a_script_with_a_step_of_its_own_gets_no_worse_hardware(model, position, step, build, configuration):
    steps = list(configuration.estimate_only_dataflow_steps)
    steps.insert(steps.index(position), step)
    stock_layers, stock_host = layers_and_host(build(model, steps=steps))
    with qonnx_ext.install():
        saved = build(model, steps=steps)
    layers, host = layers_and_host(saved)
    assert len(layers) <= len(stock_layers) and len(host) <= len(stock_host)
    reference = saved(step.__name__) if position != "step_qonnx_to_finn" else saved("step_qonnx_to_finn")
    for sample in samples(reference, 2):
        assert_outputs(run(saved("dataflow_parent"), sample), [np.float32(y) for y in run(reference, sample)])


@pytest.mark.parametrize("name", REWRITTEN_STEPS)
def test_any_one_step_may_be_stock(name, build, configuration):
    steps = replace_steps(configuration.estimate_only_dataflow_steps, samples=4)
    steps = [stock_under_another_name(name) if step.__name__ == name else step for step in steps]
    model = convolutional(Graph(), 4, 4)
    saved = build(model, steps=steps)
    assert "MatMul" not in op_types(saved("dataflow_parent"))
    assert_same_function(model, saved("dataflow_parent"), samples(model, 1))


@pytest.mark.parametrize("start", ["step_streamline", "step_convert_to_hw", "step_create_dataflow_partition"])
def test_a_build_goes_on_from_a_file_that_stock_finn_wrote(start, build, configuration):
    model = convolutional(Graph(), 4, 4)
    build(model, steps=configuration.estimate_only_dataflow_steps)
    saved = build(model, start_step=start)
    assert_same_function(model, saved("dataflow_parent"), samples(model, 1))


def test_injected_steps_run_around_ours(build):
    seen = []

    def step_look(model, cfg):
        seen.append("MVAU" in op_types(model))
        return model

    around = {"step_convert_to_hw": [step_look]}
    build(perceptron(Graph()), inject_steps_before=around, inject_steps_after=around)
    assert seen == [False, True]


def test_every_option_that_a_replaced_step_reads_is_classed(configuration):
    module, config = upstream.builder_module("build_dataflow_steps"), configuration.DataflowBuildConfig
    pending, seen, read = [upstream.stock(name) for name in REWRITTEN_STEPS if hasattr(module, name)], set(), set()
    while pending:
        seen.add(function := pending.pop())
        source = inspect.getsource(function)
        names = set(re.findall(r"\b(?:cfg|self)\.(\w+)", source))
        read |= names & config.__dataclass_fields__.keys()
        called = [vars(config).get(name) for name in names]
        called += [vars(module).get(name) for name in re.findall(r"\b(_\w+)\(", source)]
        pending += [found for found in called if inspect.isfunction(found) and found not in seen]
    assert "standalone_thresholds" in read
    assert read <= {*classes.HONOURED, *classes.LEFT_TO_FINN, *classes.WARNED_ABOUT}


@pytest.mark.parametrize("standalone", [False, True])
def test_the_folding_file_of_a_stock_build_applies_unchanged(standalone, build, configuration, tmp_path, capsys):
    model, options = perceptron(Graph(), bits=6), {"standalone_thresholds": standalone}
    stock = build(model, steps=configuration.estimate_only_dataflow_steps, target_fps=10**7, **options)()
    folding = tmp_path / "folding.json"
    folding.write_bytes(next(tmp_path.rglob("auto_folding_config.json")).read_bytes())
    with pytest.warns(ModelWarning, match="match no layer: ElementwiseMul_hls_0. The layers are: Thresholding_rtl_0"):
        ours = build(model, folding_config_file=folding, target_fps=None, **options)()
    lanes = [{node.name: attribute(node, "PE") for node in result.graph.node} for result in (ours, stock)]
    assert lanes[0].items() < lanes[1].items() and max(lanes[0].values()) > 1
    assert standalone or "without the savings that would rename them" in capsys.readouterr().out


def test_a_folding_that_does_not_divide_stops_with_the_layer_and_the_choices(build, tmp_path):
    (tmp_path / "folding.json").write_text(json.dumps({"MVAU_hls_0": {"SIMD": 5}}))
    with pytest.raises(Exception, match=r"'MVAU_hls_0' \(from '\w+'\) has SIMD=5, which must divide 12.*\[1, 2, 3, 4"):
        build(perceptron(Graph()), folding_config_file=tmp_path / "folding.json")


def test_a_window_that_would_mix_up_channels_is_mended_with_a_warning(build, tmp_path):
    entries = {"ConvolutionInputGenerator_rtl_1": {"SIMD": 4}, "Pool_hls_0": {"PE": 2}}
    (tmp_path / "folding.json").write_text(json.dumps(entries))
    with pytest.warns(ModelWarning, match="must equal this PE"):
        result = build(convolutional(Graph(), 4, 4), folding_config_file=tmp_path / "folding.json")()
    assert attribute(result.get_node_from_name("ConvolutionInputGenerator_rtl_1"), "SIMD") == 2


def test_the_first_transpose_goes_into_hardware_on_request(build):
    model = convolutional(Graph(), 4, 4)
    saved = build(model, infer_shuffle_skip_first=False)
    assert "Transpose" not in op_types(assert_same_function(model, saved("dataflow_parent"), samples(model, 1)))
    assert op_types(saved())[0] == "Shuffle"


def test_accumulators_stay_wide_on_request(build):
    last = build(perceptron(Graph()), minimize_bit_width=False)().graph.node[-1]
    assert attribute(last, "accDataType") == b"INT32"


@pytest.mark.parametrize(("threshold", "count"), [(9, 1), (None, 0), (4, 2)])
def test_the_requant_threshold_decides_once_it_is_changed(threshold, count, build):
    model = perceptron(Graph(), bits=8, width=96)
    saved = build(model, requant_bitwidth_threshold=threshold, standalone_thresholds=True)
    assert op_types(saved()).count("Requant_hls") == count
    assert_same_function(model, saved("dataflow_parent"))


def test_a_missed_frame_rate_names_the_slowest_layer(build):
    with pytest.warns(ModelWarning, match=r"slowest layer, \w+ \(from 'conv\d+'\), allows [\d,]+ frames a second"):
        build(convolutional(Graph(), 4, 4), target_fps=10**7)


def test_layers_that_finn_does_not_fold_meet_the_frame_rate(build, tmp_path):
    g = Graph()
    x = g.op("Transpose", g.op("Resize", networks.stem(g, 4, 4, channels=8), "", [1, 1, 4, 4]), perm=[0, 2, 1, 3])
    build(g.model(g.conv(x, 1, kernel=1, pad=0)), target_fps=80_000)
    cycles = json.loads((tmp_path / "report" / "estimate_layer_cycles.json").read_text())
    assert any("Shuffle" in name for name in cycles) and max(cycles.values()) <= 1250


def test_an_approximation_is_reported_and_within_a_step(build, configuration, tmp_path):
    g = Graph()
    x = g.op("MatMul", g.quant(g.input(1, 64), 0.021, bits=8), g.weights(64, 64, scale=0.0093, bits=8))
    model = g.model(g.quant(g.op("Tanh", g.op("Mul", x, g.random.uniform(0.01, 0.02, 64))), 0.0017, bits=8))
    assert "Requant_hls" not in op_types(build(model)())
    steps = replace_steps(configuration.estimate_only_dataflow_steps, approximate=True)
    with pytest.warns(ModelWarning, match="approximated to within one step"):
        parent = build(model, steps=steps)("dataflow_parent")
    report = json.loads((tmp_path / "report" / "approximation.json").read_text())
    assert report["saved_bits"] > 200_000 and 0 < report["output_error"] < 0.02
    for sample in samples(model):
        assert np.abs(run(parent, sample)[0] - run(model, sample)[0]).max() < 1.5 * 0.0017


@pytest.mark.parametrize(
    "make",
    [
        lambda g: g.act(g.input(1, 3, 4, 4)),
        lambda g: g.dense(g.op("Gather", g.act(g.dense(g.quant(g.input(1, 5, 8)), 4)), ints(1, 2), axis=1), 2),
        lambda g: g.dense(g.quant(g.dense(g.quant(g.input(1, 8)), 4), 0.001, bits=12), 2),
        lambda g: g.dense(
            g.quant(g.op("LayerNormalization", g.dense(g.quant(g.input(1, 3, 8)), 4), g.normal(4), epsilon=0.01)), 2
        ),
        lambda g: g.op("TopK", g.op("Flatten", g.op("GlobalMaxPool", networks.stem(g))), ints(1), outputs=2)[1],
    ],
    ids=["thresholds alone", "crop", "12 bits", "layer normalization", "label of a pool"],
)
def test_what_stock_finn_has_a_layer_for_goes_into_hardware(make, build):
    g = Graph(17)
    model = g.model(make(g))
    parent = build(model)("dataflow_parent")
    assert set(op_types(parent)) <= {"MultiThreshold", "Transpose", "Reshape", "Mul", "StreamingDataflowPartition"}
    for sample in samples(model, 2):
        assert_outputs(run(parent, sample), [np.float32(y) for y in run(model, sample)])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"synth_clk_period_ns": float("nan")}, "must be a positive number"), ({"verify_steps": ["all"]}, "known ones")],
)
def test_a_meaningless_option_is_named(options, message, build):
    with pytest.raises(Exception, match=message):
        build(perceptron(Graph()), **options)


def test_verify_steps_may_be_strings(build, tmp_path):
    model = perceptron(Graph())
    (sample,) = samples(model, 1)
    np.save(tmp_path / "in.npy", sample[0])
    np.save(tmp_path / "out.npy", run(model, sample)[0])
    data = {"verify_input_npy": str(tmp_path / "in.npy"), "verify_expected_output_npy": str(tmp_path / "out.npy")}
    build(model, verify_steps=["streamlined_python", "TIDY_UP_PYTHON"], **data)
    assert len(list(tmp_path.glob("verification_output/*SUCCESS*"))) == 2


def run_without_finn_variables(script, home):
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("FINN_", "XILINX_"))}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment | {"HOME": str(home)})


def test_undoing_install_leaves_nothing_behind_and_the_users_build_folder_counts(tmp_path):
    (tmp_path / ".finn").mkdir()
    (tmp_path / ".finn" / "settings.yaml").write_text(f"finn_build_dir: {tmp_path / 'mine'}\n")
    script = """
import os, sys, qonnx_ext
from finn.util import settings
before = dict(os.environ)
with qonnx_ext.install():
    assert settings.get_settings().finn_build_dir.name == "mine"
assert dict(os.environ) == before and settings._SETTINGS is None
assert "torch" not in sys.modules or sys.modules["torch"].__spec__
"""
    run_without_finn_variables(script, home=tmp_path)
