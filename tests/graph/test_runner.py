"""Passes have names, can be traced, and own up to their bugs."""

import functools
import os
import subprocess
import sys

import pytest
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from qonnx_ext import pipelines
from qonnx_ext.cli import main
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
