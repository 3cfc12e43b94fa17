"""Passes have names and contracts, can be traced, and own up to their bugs."""

import functools
import os
import subprocess
import sys

import pytest
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from qonnx_ext import pipelines
from qonnx_ext.cli import main
from qonnx_ext.graph import exchange
from qonnx_ext.graph.editor import Fact
from qonnx_ext.graph.values import set_datatype
from qonnx_ext.passes.convert import weights
from tests.helpers.builder import Graph
from tests.helpers.checks import assert_same_function, convert, op_types, streamline
from tests.helpers.paths import MODELS

MLP = str(MODELS / "mlp.onnx")


def small():
    g = Graph()
    return g.model(g.act(g.dense(g.quant(g.input(1, 4)), 3)))


def slip(editor, **options):
    for node in editor.nodes("Quant"):
        node.inputs[9]


def test_the_graph_is_written_after_each_pass(tmp_path, monkeypatch):
    model, folder = small(), tmp_path / "new" / "trace"
    untraced = convert(model)
    monkeypatch.setenv("QONNX_EXT_TRACE", str(folder))
    assert convert(model).model == untraced.model
    files = sorted(folder.iterdir())
    assert [int(path.name[:4]) for path in files] == list(range(1, len(files) + 1))
    steps = {path.stem[5:]: assert_same_function(model, ModelWrapper(str(path))) for path in files}
    assert op_types(steps["fold_weights"]).count("Quant") == 2
    assert op_types(steps["convert_activations"]).count("MultiThreshold") == 2
    streamline(model)
    later = [path.stem[5:] for path in sorted(folder.iterdir())[len(files) :]]
    assert later[: len(files)] == [path.stem[5:] for path in files] and "propagate_scales" in later


def counting(monkeypatch, module, name):
    """The list that gets an entry for each call of a function."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(name) or function(*arguments))
    return calls


def test_a_stage_does_not_repeat_the_work_of_an_earlier_one(monkeypatch):
    spied = [(exchange, "validate"), (pipelines, "infer"), (weights, "analyse_weights")]
    calls = [counting(monkeypatch, module, name) for module, name in spied]
    streamline(qonnx_ext.cleanup_model(small()))
    assert list(map(len, calls)) == [1, 1, 1]


def test_a_result_that_is_edited_in_place_is_checked_and_inferred_again():
    resized, broken, reweighted = (qonnx_ext.cleanup_model(small()) for _ in range(3))
    resized.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 5
    assert convert(resized).get_tensor_shape("global_out") == [5, 3]
    broken.graph.node[-1].input[0] = "gone"
    with pytest.raises(qonnx_ext.ModelError, match="'gone', which nothing produces"):
        convert(broken)
    reweighted.graph.initializer[0].raw_data = b"\0"
    assert reweighted.recall() is None


def test_an_edit_voids_all_facts_but_the_shapes():
    editor = exchange.open_model(convert(small()))
    assert Fact.INTEGER_WEIGHTS in editor.facts
    editor.constant(1)
    assert editor.facts == Fact.STATIC_SHAPES


def test_a_fork_shares_no_edit_or_annotation():
    editor = exchange.open_model(convert(small()))
    before = exchange.close_model(editor).model
    copy, twins = editor.fork()
    assert exchange.close_model(copy).model == before
    for node, twin in twins.items():
        assert twin.name == node.name
        set_datatype(twin.outputs[0], "INT3")
    pipelines.streamline(copy)
    assert exchange.close_model(editor).model == before


def test_a_trace_folder_that_cannot_be_made(monkeypatch):
    monkeypatch.setenv("QONNX_EXT_TRACE", MLP)
    with pytest.raises(qonnx_ext.ModelError, match="QONNX_EXT_TRACE"):
        convert(small())


def test_a_bug_is_reported_as_ours(monkeypatch, tmp_path, capsys):
    with pytest.raises(qonnx_ext.InternalError, match="bug in qonnx_ext: pass slip failed at Quant node") as caught:
        pipelines.rewrite(small(), functools.partial(slip, option=1))
    assert isinstance(caught.value.__cause__, IndexError)
    monkeypatch.setattr(pipelines, "fold_constants", slip)
    assert main(["convert", MLP, "-o", str(tmp_path / "out.onnx")]) == 3
    printed = capsys.readouterr().err
    assert "node.inputs[9]" in printed and "a bug in qonnx_ext" in printed and "malformed" not in printed


def test_a_bug_in_the_filter_function_is_not():
    with pytest.raises(qonnx_ext.ModelError, match="filter function failed on Quant node 'quant0': KeyError"):
        small().transform(qonnx_ext.ConvertQONNXtoFINN(lambda model, node: {}[node.name]))


@pytest.mark.parametrize("arguments", [["--help"], ["explain", MLP]])
def test_a_closed_pipe_ends_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "qonnx_ext", *arguments]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": ""})
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
