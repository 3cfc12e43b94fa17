"""Folding and specialization files: a build's own give its design again, and those of stock FINN keep applying."""

import json

import numpy as np
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.finn import replace_steps, steps
from qonnx_ext.finn.journal import Topic, keep_journal
from tests.helpers.builder import Graph, ints
from tests.helpers.builds import NEEDS_FINN, SETTINGS
from tests.helpers.paths import MODELS

pytestmark = [*NEEDS_FINN, pytest.mark.filterwarnings("ignore::qonnx_ext.ModelWarning")]
EXPORTS = sorted(path.stem for path in MODELS.glob("*.onnx") if path.stem != "minifloat")  # which does not build
STEPS_FROM_STREAMLINING = [
    *(steps.step_streamline, steps.step_convert_to_hw, steps.step_create_dataflow_partition),
    *(steps.step_specialize_layers, steps.step_target_fps_parallelization, steps.step_apply_folding_config),
    steps.step_minimize_bit_width,
]


@pytest.fixture
def design_of(configuration, tmp_path, monkeypatch):
    """Runs the steps without FINN's builder and without verification, which other tests have, to be quick."""
    monkeypatch.setattr(steps, "require_equivalent", lambda *arguments: None)

    def run(name, **options):
        settings = SETTINGS | {"target_fps": 100_000} | options
        cfg = configuration.DataflowBuildConfig(output_dir=str(tmp_path), generate_outputs=[], **settings)
        if name not in converted:
            converted[name] = steps.step_qonnx_to_finn(ModelWrapper(str(MODELS / f"{name}.onnx")), cfg)
        model = converted[name]
        for step in STEPS_FROM_STREAMLINING:
            model = step(model, cfg)
        return {node.name: settings_of(node) for node in model.graph.node}

    converted = {}
    return run


def settings_of(node):
    layer = getCustomOp(node)
    names = [name for name in layer.get_nodeattr_types() if name != "cycles_estimate"]
    return {name: str(layer.get_nodeattr(name)) for name in names}


def own_files(folder):
    return next(folder.rglob("auto_folding_config.json")), folder / "template_specialize_layers_config.json"


@pytest.mark.parametrize("name", EXPORTS)
def test_its_own_folding_file_gives_an_export_the_same_design(name, design_of, tmp_path):
    design = design_of(name)
    assert design_of(name, folding_config_file=own_files(tmp_path)[0], target_fps=None) == design


@pytest.mark.parametrize("name", ["mlp", "ort_pertensor", "unet_deconv"])
def test_its_own_specialization_file_gives_the_same_design(name, design_of, tmp_path):
    design = design_of(name)
    assert design_of(name, specialize_layers_config_file=own_files(tmp_path)[1]) == design


def test_edits_in_place_apply_and_stay_also_with_the_entries_sorted(design_of, tmp_path):
    design = design_of("ort_pertensor")
    folding, styles = own_files(tmp_path)
    entries = json.loads(folding.read_text())
    layer = next(name for name, entry in entries.items() if name.startswith("MVAU") and entry["PE"] > 1)
    entries[layer]["PE"], design[layer]["PE"] = 1, "1"
    folding.write_text(json.dumps(entries, sort_keys=True))
    styles.write_text(json.dumps(json.loads(styles.read_text()), sort_keys=True))
    edited = folding.read_text(), styles.read_text()
    assert design_of("ort_pertensor", folding_config_file=folding, specialize_layers_config_file=styles) == design
    assert (folding.read_text(), styles.read_text()) == edited


def test_a_file_that_a_stock_step_writes_stays_as_the_user_edited_it(design_of, tmp_path):
    (path := tmp_path / "report" / "applied_folding_config.json").parent.mkdir()
    path.write_text('{"Defaults": {}}')
    design_of("mlp", folding_config_file=path)
    assert path.read_text() == '{"Defaults": {}}'


@pytest.mark.parametrize(("pe", "channels"), [(3, 6), (4, 8)])
def test_layers_of_the_same_names_get_the_channels_that_the_file_was_written_for(pe, channels, build, tmp_path):
    g, is_live = Graph(), np.array([1, 0, 1, 1, 1, 1, 0, 1.0])  # we drop the two stuck channels, and stock does not
    x = g.op("Mul", g.dense(g.quant(g.input(1, 12)), 8), is_live)
    model = g.model(g.dense(g.act(x, 0.31), 3))
    build(model)
    entries = json.loads((folding := own_files(tmp_path)[0]).read_text())
    entries["MVAU_hls_0"]["PE"] = pe
    folding.write_text(json.dumps(entries))
    layer = getCustomOp(build(model, folding_config_file=folding)().get_node_from_name("MVAU_hls_0"))
    assert (layer.get_nodeattr("PE"), layer.get_nodeattr("MH")) == (pe, channels)


def test_a_step_is_not_skipped_after_a_users_step_has_changed_the_folding(build, configuration):
    def step_fold_by_hand(model, cfg):
        getCustomOp(model.graph.node[0]).set_nodeattr("SIMD", 5)
        return model

    g, listed = Graph(), replace_steps(configuration.estimate_only_dataflow_steps, samples=1)
    listed.insert([step.__name__ for step in listed].index("step_apply_folding_config"), step_fold_by_hand)
    with pytest.raises(Exception, match="SIMD=5, which must divide 12"):
        build(g.model(g.dense(g.act(g.dense(g.quant(g.input(1, 12)), 8)), 3)), steps=listed)


@pytest.mark.parametrize("kind", ["Crop", "Requant"])
def test_rtl_that_finn_gets_wrong_is_kept_with_a_warning(kind, build, configuration, tmp_path):
    g = Graph()
    image = g.quant(g.conv(g.quant(g.input(1, 2, 6, 6)), 4), 0.00371, bits=12, signed=0)
    model = g.model(g.conv(g.op("Slice", image, ints(1), ints(3), ints(3)), 2))
    path = tmp_path / "styles.json"
    path.write_text(json.dumps({f"{kind}_0": {"preferred_impl_style": "rtl"}}))
    ours = replace_steps(configuration.estimate_only_dataflow_steps, samples=1)
    with keep_journal() as journal:
        built = build(model, steps=ours, specialize_layers_config_file=path)()
    (warning,) = (message.text for message in journal.messages if message.topic is Topic.FAULTY_RTL)
    assert built.get_nodes_by_op_type(f"{kind}_rtl") and warning.startswith(f"{kind}_rtl_0 may compute wrongly")
