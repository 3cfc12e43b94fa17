"""Our FIFO depths on their way into FINN."""

import json

import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext import ModelWarning
from qonnx_ext.finn import SizeFIFOs, replace_steps, step_size_fifos, upstream
from qonnx_ext.finn.boards import fpga_of_configuration
from qonnx_ext.finn.fifo_files import require_same_names
from qonnx_ext.finn.fifos import _sized
from qonnx_ext.finn.step_lists import ESTIMATE_STEP
from qonnx_ext.graph import build_folder
from qonnx_ext.targets import FINN_PLUS
from tests.helpers import networks
from tests.helpers.builder import Graph
from tests.helpers.builds import NEEDS_FINN, SETTINGS
from tests.helpers.paths import MODELS

pytestmark = NEEDS_FINN
IS_FINN_PLUS = upstream.installed_target() == FINN_PLUS
only_finn_plus = pytest.mark.skipif(not IS_FINN_PLUS, reason="only finn-plus has a file of FIFO depths")


@pytest.fixture
def cfg(configuration, tmp_path):
    outputs = [configuration.DataflowOutputType.ESTIMATE_REPORTS]
    options = {"output_dir": str(tmp_path), "generate_outputs": outputs, "stop_step": ESTIMATE_STEP}
    return configuration.DataflowBuildConfig(**options, **SETTINGS)


@pytest.fixture
def folded(build, configuration):
    """A residual block, as far as the estimates."""
    steps = replace_steps(configuration.estimate_only_dataflow_steps, samples=1)
    return build(networks.network(networks.residual_on_an_accumulator), steps=steps, target_fps=100_000)()


def fork_of(model):
    return getCustomOp(model.get_nodes_by_op_type("DuplicateStreams_hls")[0])


def depths(model):
    layers = map(getCustomOp, model.graph.node)
    return [(layer.get_nodeattr("inFIFODepths"), layer.get_nodeattr("outFIFODepths")) for layer in layers]


def refolded(model):
    """The fork takes all channels at once, so that its streams have fewer words."""
    fork_of(model).set_nodeattr("PE", fork_of(model).get_nodeattr("NumChannels"))
    return model


def test_without_the_step_finn_still_sizes(folded, tmp_path):
    assert {depth for pair in depths(folded) for ports in pair for depth in ports} == {2}
    assert not (tmp_path / build_folder.FIFO_DEPTHS).exists()


def test_depths_follow_the_folding_and_nothing_else_changes_them(folded):
    sized = folded.transform(SizeFIFOs())
    assert sized.transform(SizeFIFOs()).model == sized.model
    before = depths(sized)
    assert before != depths(refolded(sized).transform(SizeFIFOs())) == depths(refolded(folded).transform(SizeFIFOs()))


def test_a_users_depth_is_kept_with_a_warning_if_it_is_too_small(folded):
    fork_of(folded).set_nodeattr("outFIFODepths", [3, 3])
    with pytest.warns(ModelWarning, match=r"may be slow or hang: DuplicateStreams_hls_0\[\d\] > .* has 3, not \d\d"):
        sized = folded.transform(SizeFIFOs()).transform(SizeFIFOs())
    assert fork_of(sized).get_nodeattr("outFIFODepths") == [3, 3]
    fork_of(sized).set_nodeattr("outFIFODepths", [1000, 2000])
    assert fork_of(sized.transform(SizeFIFOs())).get_nodeattr("outFIFODepths") == [1000, 2000]


@pytest.mark.parametrize(
    "make", [networks.two_inputs_each_forked, networks.fork_into_an_output, networks.separate_towers]
)
def test_fifos_get_the_names_that_we_expect(build, configuration, cfg, make):
    steps = replace_steps(configuration.estimate_only_dataflow_steps, samples=1)
    model = build(networks.network(make), steps=steps, target_fps=300_000)()
    # Each FIFO gets a depth of its own, so that any two names in the wrong order show.
    fabric = fpga_of_configuration(cfg).fabric
    result, fifos = _sized(model, fabric, lambda fifos: {fifo.name: 1000 + number for number, fifo in enumerate(fifos)})
    require_same_names(result, fifos, cfg)


def test_the_step_sizes_a_graph_that_stock_finn_made(build, configuration, cfg):
    model = build(ModelWrapper(str(MODELS / "cnv.onnx")), steps=configuration.estimate_only_dataflow_steps)()
    sized = step_size_fifos(model, cfg)
    assert not cfg.auto_fifo_depths and all(ins[0] >= 5 and outs[0] >= 5 for ins, outs in depths(sized))


def test_an_unknown_layer_leaves_the_sizing_to_finn(folded, cfg):
    cfg.auto_fifo_depths = False
    window = folded.get_nodes_by_op_type("ConvolutionInputGenerator_rtl")[0]
    getCustomOp(window).set_nodeattr("dynamic_mode", 1)
    with pytest.warns(ModelWarning, match=f"the timing of layer '{window.name}'.* so FINN sizes the FIFOs"):
        assert step_size_fifos(folded, cfg).model == folded.model
    assert cfg.auto_fifo_depths


@only_finn_plus
def test_so_does_an_mvau_that_must_not_be_held_up(build, configuration, cfg):
    g = Graph()
    steps = replace_steps(configuration.estimate_only_dataflow_steps, samples=1)
    model = build(g.model(g.dense(g.quant(g.input(1, 4), bits=8), 32)), steps=steps, target_fps=None)()
    getCustomOp(model.get_nodes_by_op_type("MVAU_rtl")[0]).set_nodeattr("SIMD", 4)
    with pytest.warns(ModelWarning, match="makes 'MVAU_rtl_0' lose results, so FINN sizes the FIFOs"):
        step_size_fifos(model, cfg)
    assert cfg.auto_fifo_depths


@only_finn_plus
def test_our_file_is_written_anew_until_the_user_edits_it(folded, cfg):
    step_size_fifos(folded, cfg)
    path = cfg.fifo_config_file
    first = path.read_text()
    step_size_fifos(other := refolded(folded.transform(SizeFIFOs())), cfg)
    assert path.read_text() != first

    content = json.loads(path.read_text())
    content["fifo_depths"]["StreamingFIFO_rtl_0"] = 777
    path.write_text(edited := json.dumps(content))
    assert depths(step_size_fifos(other, cfg))[0][0][0] == 777
    with pytest.raises(Exception, match="has depths for other FIFOs than those of this design"):
        step_size_fifos(folded, cfg)
    assert path.read_text() == edited


@only_finn_plus
@pytest.mark.parametrize(("text", "message"), [("[", "cannot read the FIFO depths"), ("{}", "for other FIFOs")])
def test_a_users_file_that_finn_would_refuse_hours_later_is_refused_now(folded, cfg, tmp_path, text, message):
    cfg.fifo_config_file = tmp_path / "mine.json"
    cfg.fifo_config_file.write_text(text)
    with pytest.raises(Exception, match=message):
        step_size_fifos(folded, cfg)


@pytest.mark.skipif(IS_FINN_PLUS, reason="only Xilinx FINN takes depths in the folding file")
def test_xilinx_finn_gets_a_folding_file_and_its_own_entries_count(folded, cfg, tmp_path):
    cfg.folding_config_file = tmp_path / "mine.json"
    cfg.folding_config_file.write_text(json.dumps({"StreamingFIFO_rtl_0": {"depth": 777}}))
    sized = step_size_fifos(folded, cfg)
    written = json.loads((tmp_path / build_folder.FOLDING_WITH_DEPTHS).read_text())
    assert written[sized.graph.node[0].name]["inFIFODepths"][0] == 777
    assert written["DuplicateStreams_hls_0"]["outFIFODepths"] == fork_of(sized).get_nodeattr("outFIFODepths")
