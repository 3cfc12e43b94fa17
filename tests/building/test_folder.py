"""A build never loses or mixes a user's files."""

import json
import os
import shutil
import signal

import filelock
import pytest
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from qonnx_ext.building import folder
from qonnx_ext.finn import upstream
from qonnx_ext.graph.build_folder import CONFIGURATION, LEDGER, LOCK, PARENT_MODEL, PARTITION
from tests.helpers.builder import Graph
from tests.helpers.builds import NEEDS_FINN, SETTINGS
from tests.helpers.command import files_in, small
from tests.helpers.pages import Page
from tests.helpers.paths import ROOT

pytestmark = NEEDS_FINN


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def configure(out, **settings):
    path = out / CONFIGURATION
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def first_folding(report):
    return next(layer["folding"] for layer in report["estimates"]["layers"] if layer["name"].startswith("MVAU"))


def edit_folding(out):
    (path,) = out.rglob("auto_folding_config.json")
    folding = json.loads(path.read_text())
    next(entry for name, entry in folding.items() if name.startswith("MVAU"))["PE"] = 4
    path.write_text(json.dumps(folding))
    return path


def test_a_folder_whose_name_onnx_cannot_hold_is_refused(build, tmp_path):
    status, printed = build(small(), "-o", tmp_path / os.fsdecode(b"r\xe9seau"))
    assert status == 2 and "not UTF-8" in printed


def test_a_folder_loses_nothing(build, out):
    own = {"notes.txt": b"mine", "report/mine.json": b"{}", "deploy/mine.sh": b""}
    for name, data in own.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(data)
    assert build(small(), "--approximate")[0] == 0
    (out / "model.onnx").chmod(0o600)
    assert build(small())[0] == 0 and (out / "model.onnx").stat().st_mode & 0o777 == 0o600
    assert own.items() <= files_in(out).items() and not (out / "report" / "approximation.json").exists()
    assert set(files_in(out)) - {LOCK} == {*own, LEDGER, *json.loads((out / LEDGER).read_text())}

    before = files_in(out)
    assert build(out / "model.onnx")[0] == 2 and files_in(out) == before
    (out / CONFIGURATION).write_text("edited")
    before = files_in(out)
    status, printed = build(small())
    assert status == 2 and CONFIGURATION in printed and files_in(out) == before
    assert build(None)[0] == 2 and files_in(out) == before
    (out / LEDGER).unlink()
    assert build(small())[0] == 2


def test_a_moved_folder_gives_the_same_report_and_follows_its_configuration(build, out, tmp_path):
    _, first = build(small(), "-o", tmp_path / "first", "--fps", "29.97", "--clock-ns", "5", "--json")
    shutil.move(tmp_path / "first", out)
    assert qonnx_ext.verify(tmp_path / "net.onnx", out, samples=2)
    _, again = build(None, "--json")
    assert first | {"folder": str(out)} == again and again["target_fps"] == 29.97

    configure(out, target_fps=20_000_000)
    _, faster = build(None, "--json")
    assert faster["estimates"]["fps"] > again["estimates"]["fps"]
    assert any("20,000,000" in text for text in Page(out / "report.html").texts)


def test_a_start_step_works_in_a_moved_folder(build, out, tmp_path):
    _, first = build(small(), "-o", tmp_path / "first", "--json")
    shutil.move(tmp_path / "first", out)
    configure(out, start_step="step_specialize_layers")
    status, again = build(None, "--json")
    assert status == 0 and again["estimates"] == first["estimates"] and again["verification"]["equivalent"]
    (partition,) = ModelWrapper(str(out / PARENT_MODEL)).get_nodes_by_op_type("StreamingDataflowPartition")
    assert str(out / PARTITION).encode() in [attribute.s for attribute in partition.attribute]


@pytest.mark.parametrize("is_named", [False, True])
def test_an_edited_folding_is_applied_and_never_overwritten(build, out, is_named):
    assert first_folding(build(small(), "--json")[1])["PE"] == 1
    path = edit_folding(out)
    edited = path.read_bytes()
    status, printed = build(small())
    assert status == 2 and "auto_folding_config.json" in printed
    if is_named:
        configure(out, folding_config_file=str(path.relative_to(out)))
    for _ in range(2):
        _, report = build(None, "--json")
        assert first_folding(report)["PE"] == 4 and path.read_bytes() == edited
        assert any("auto_folding_config.json is applied" in note for note in report["notes"])


def test_an_edited_folding_beside_another_named_one_is_ambiguous(build, out):
    build(small())
    shutil.copy(next(out.rglob("auto_folding_config.json")), out / "mine.json")
    edit_folding(out)
    configure(out, folding_config_file="mine.json")
    status, printed = build(None)
    assert status == 2 and "mine.json" in printed and "auto_folding_config.json" in printed


def test_a_folder_written_for_stock_finn(build, out, configuration):
    (out / "results" / "report").mkdir(parents=True)
    small().save(str(out / "model.onnx"))
    assert build(None)[0] == 2
    settings = {"output_dir": "results", "generate_outputs": [], "steps": configuration.estimate_only_dataflow_steps}
    (out / CONFIGURATION).write_text(json.dumps(SETTINGS | settings | {"target_fps": None}))
    (out / "results" / "report" / "auto_folding_config.json").write_text("perhaps edited")
    status, printed = build(None)
    assert status == 0 and "Verified: equivalent" in printed and (out / "results" / "report.html").exists()
    assert (out / "results" / "earlier_1" / "report" / "auto_folding_config.json").read_text() == "perhaps edited"
    status, printed = build(None, "--to", "ip")
    assert status == 2 and "steps make no ip" in printed


def test_a_second_build_is_kept_out(build, out, monkeypatch):
    out.mkdir()
    monkeypatch.setattr(folder, "_SECONDS_TO_WAIT", 0)
    with filelock.FileLock(out / LOCK):
        status, printed = build(small())
    assert status == 2 and "another build is running" in printed and set(files_in(out)) <= {LOCK}


@pytest.mark.parametrize("file", ["template_specialize_layers_config.json", "auto_folding_config.json"])
def test_the_folder_is_usable_after_a_sigkill_in_the_middle_of_a_file(build, out, monkeypatch, file):
    write = upstream.stock("extract_model_config_to_json")

    def die_while_writing(model, path, *arguments):
        write(model, path, *arguments)
        if path.name == file:
            path.write_text("{")
            os.kill(os.getpid(), signal.SIGKILL)

    with monkeypatch.context() as patch:
        steps = upstream.builder_module("build_dataflow_steps")
        patch.setattr(steps, "extract_model_config_to_json", die_while_writing)
        status, printed = build(small())
    assert status != 0 and "SIGKILL" in printed
    assert build(None if file.startswith("auto") else small())[0] == 0


def test_edited_fifo_depths_stay_and_unedited_ones_follow_the_folding(build, out):
    build(small())
    configure(out, target_fps=20_000_000)
    assert build(None)[0] == 0
    path = out / "fifo_depths.json"
    depths = json.loads(path.read_text())
    depths["fifo_depths"] = dict.fromkeys(depths["fifo_depths"], 100)
    path.write_text(edited := json.dumps(depths))
    for _ in range(2):
        _, report = build(None, "--json")
        assert {fifo["depth"] for fifo in report["estimates"]["deep_fifos"]} == {100} and path.read_text() == edited
    (out / CONFIGURATION).unlink()
    status, printed = build(small())
    assert status == 2 and "fifo_depths.json" in printed


def test_the_users_shallow_fifos_make_the_rate_an_upper_bound(build, out):
    g = Graph()
    x = g.quant(g.dense(g.quant(g.input(1, 8)), 64))
    assert "which meets the target" in build(g.model(g.dense(g.quant(g.op("Add", x, g.quant(g.dense(x, 64)))), 2)))[1]
    depths = json.loads((out / "fifo_depths.json").read_text())
    depths["fifo_depths"] = dict.fromkeys(depths["fifo_depths"], 2)
    (out / "fifo_depths.json").write_text(json.dumps(depths))
    status, printed = build(None)
    assert status == 0 and "Speed:    at most" in printed and "meets" not in printed
    assert "slower or hang" in (out / "report.html").read_text()


def test_the_verdict_does_not_vouch_for_a_folding_that_finns_rtl_gets_wrong(build, out):
    g = Graph()
    assert "MAY DIFFER" not in build(g.model(g.dense(g.quant(g.input(1, 4), bits=8), 32)), "--board", "ZCU104")[1]
    (out / "mine.json").write_text(json.dumps({"MVAU_rtl_0": {"SIMD": 4}}))
    configure(out, folding_config_file="mine.json")
    status, printed = build(None)
    assert status == 0 and "RTL MAY DIFFER" in printed and "Warning: MVAU_rtl_0 may compute wrongly" in printed
    assert (out / "report.html").read_text().count("card good") == 2


def test_a_folder_of_release_0_2_0_verifies_and_builds_with_its_own_folding(build, out):
    shutil.copytree(ROOT / "tests" / "released" / "v2_build", out)
    assert qonnx_ext.verify(ROOT / "examples" / "resnet.onnx", out, samples=2)
    folding = json.loads((out / "report" / "auto_folding_config.json").read_text())
    configure(out, folding_config_file="report/auto_folding_config.json")
    status, report = build(None, "--json")
    assert status == 0 and report["verification"]["equivalent"]
    built = {layer["name"]: layer["folding"] for layer in report["estimates"]["layers"]}
    assert built.keys() == folding.keys() - {"Defaults"}
    assert all(built[name].items() <= folding[name].items() for name in built)
