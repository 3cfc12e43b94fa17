"""The search in FINN's builds: what it writes, and what of the user's it keeps."""

import itertools
import json

import pytest
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.finn import replace_steps, upstream
from qonnx_ext.finn.journal import keep_journal
from qonnx_ext.graph import build_folder
from qonnx_ext.hardware.layers.shuffle import last_axes_in_chain
from qonnx_ext.hardware.search import SearchReport
from qonnx_ext.targets import Fault
from tests.helpers.builder import Graph, along
from tests.helpers.builds import NEEDS_FINN

pytestmark = NEEDS_FINN
SETTINGS = ("PE", "SIMD", "ram_style", "resType", "depth_trigger_bram", "outputDataType", "weightDataType")


def dense_layers(*widths):
    g = Graph()
    x = g.quant(g.input(1, widths[0]))
    for width in widths[1:-1]:
        x = g.act(g.dense(x, width))
    return g.model(g.dense(x, widths[-1]))


def described(model):
    def settings(layer):
        return {name: layer.get_nodeattr(name) for name in SETTINGS if name in layer.get_nodeattr_types()}

    return {node.name: settings(getCustomOp(node)) for node in model.graph.node}


def findings(folder):
    return SearchReport.from_dict(json.loads((folder / build_folder.SEARCH).read_text()))


@pytest.mark.parametrize("fps", [None, 1000])
def test_a_folding_file_brings_back_the_styles_that_the_search_chose(fps, build, tmp_path):
    model, options = dense_layers(*[128] * 5), {"standalone_thresholds": True, "mvau_wwidth_max": 10_000}
    searched = described(build(model, target_fps=3e6, **options)())
    assert any(name.startswith("MVAU_hls") for name in searched)  # which FINN would make in RTL
    path = next(tmp_path.rglob("auto_folding_config.json")).rename(tmp_path / "mine.json")
    assert described(build(model, target_fps=fps, folding_config_file=str(path), **options)()) == searched


def test_a_folding_file_of_version_0_2_still_finds_its_layers(build, tmp_path):
    """That version fused these thresholds, and it split off those that all channels share."""
    g = Graph()
    x = g.act(g.op("Add", g.dense(g.quant(g.input(1, 288)), 64), g.normal(64)), 0.26)
    model = g.model(g.dense(g.act(g.dense(x, 64), 0.26), 2))
    names = ["MVAU_hls_0", "MVAU_rtl_0", "Thresholding_rtl_0", "MVAU_rtl_1"]
    assert list(described(build(model)())) != names
    (tmp_path / "folding.json").write_text(json.dumps({name: {"PE": 2} for name in names}))
    layers = described(build(model, folding_config_file=str(tmp_path / "folding.json"))())
    assert {name: layer["PE"] for name, layer in layers.items()} == dict.fromkeys(names, 2)


def test_the_search_works_around_the_users_settings(build, tmp_path):
    model, folding, styles = dense_layers(48, 48, 8), tmp_path / "folding.json", tmp_path / "styles.json"
    styles.write_text(json.dumps({"Defaults": {"preferred_impl_style": ["hls", ["MVAU"]]}}))
    options = {"standalone_thresholds": True, "target_fps": 1e6, "specialize_layers_config_file": str(styles)}
    assert {"MVAU_hls_0", "MVAU_hls_1"} <= described(build(model, **options)()).keys()
    users = {"SIMD": 1, "ram_style": "auto"}
    folding.write_text(json.dumps({"Defaults": {"resType": ["lut", ["MVAU_hls"]]}, "MVAU_hls_0": users}))
    layers = described(build(model, folding_config_file=str(folding), **options)())
    assert layers["MVAU_hls_0"].items() >= (users | {"PE": 48, "resType": "lut"}).items()
    assert layers["MVAU_hls_1"]["resType"] == "lut" and not findings(tmp_path).advice


def test_a_script_can_ask_for_the_fastest_design_within_its_options(build, configuration, tmp_path):
    steps = replace_steps(configuration.estimate_only_dataflow_steps, samples=2, fastest=True)
    layers = described(build(dense_layers(32, 4), steps=steps, target_fps=None, mvau_wwidth_max=16)())
    assert [(layer["PE"], layer["SIMD"]) for layer in layers.values()] == [(4, 4)]
    found = findings(tmp_path)
    assert found.limit.startswith("mvau_wwidth_max=16") and found.best_fps == found.frontier[-1].fps


def test_a_users_folding_that_can_lose_results_is_kept_with_a_warning(build, tmp_path):
    if Fault.STALLED_MVU_LOSES_INPUT in upstream.installed_target().faults:
        pytest.skip("this FINN's RTL MVAU gets a warning of its own")
    (tmp_path / "folding.json").write_text(json.dumps({"MVAU_rtl_0": {"SIMD": 8}}))
    with keep_journal() as journal:
        layers = described(build(dense_layers(8, 4), folding_config_file=str(tmp_path / "folding.json"))())
    assert layers["MVAU_rtl_0"]["SIMD"] == 8
    assert any("MVAU_rtl_0 may compute wrongly" in message.text for message in journal.messages if message.is_warning)


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_we_know_which_axes_come_last_in_the_chain_of_a_shuffle(rank, configuration):
    finns = pytest.importorskip("finn.transformation.fpgadataflow.transpose_decomposition")
    for perm in itertools.permutations(range(rank)):
        order, last_axes = list(range(rank)), {rank - 1}
        for link in finns.decompose_transpose_with_constraints(list(perm))[0]:
            order = [order[axis] for axis in link]
            last_axes.add(order[-1])
        assert last_axes_in_chain(*perm) == last_axes, perm


def test_a_fast_shuffle_gets_a_simd_that_suits_its_whole_chain(build, configuration):
    g = Graph()
    reversed_axes = g.op("Transpose", g.quant(g.dense(g.quant(g.input(1, 12, 2, 4)), 3)), perm=[0, 3, 2, 1])
    steps = replace_steps(configuration.estimate_only_dataflow_steps, samples=1)
    built = build(g.model(g.dense(reversed_axes, 2)), steps=steps, target_fps=10_000_000)()
    assert [getCustomOp(node).get_nodeattr("SIMD") for node in built.get_nodes_by_op_type("Shuffle")] == [1]


def test_sums_too_short_for_the_rtl_go_to_hls_on_a_versal(build, configuration, tmp_path):
    g = Graph()
    depthwise = g.op("Conv", g.quant(g.input(1, 4, 4, 4)), g.quant(along([-1.0, 0.5, 0.75, 1.5], 0, 4)), group=4)
    steps = replace_steps(configuration.estimate_only_dataflow_steps, samples=1)

    def vvau(**options):
        built = build(g.model(depthwise), steps=steps, fpga_part="xcvc1902-vsva2197-2MP-e-S", **options)()
        return next(node.op_type for node in built.graph.node if node.op_type.startswith("VVAU"))

    with keep_journal() as journal:
        assert vvau(target_fps=None) == "VVAU_rtl"
    assert any("VVAU_rtl_0 may compute wrongly" in message.text for message in journal.messages)
    assert vvau(target_fps=1000) == "VVAU_hls"
    assert vvau(target_fps=None, folding_config_file=next(tmp_path.rglob("auto_folding_config.json"))) == "VVAU_hls"
