"""Telling the installed FINN by its files, and leaving its classes as they were."""

import sys
import types

import numpy as np
import pytest

import qonnx_ext
from qonnx_ext import ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.targets import FINN_DEV, FINN_MAIN, FINN_PLUS


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    def install_files(target, lacking=()):
        (folder := tmp_path / "custom_op" / "fpgadataflow").mkdir(parents=True)
        (folder / "layers.py").write_text("".join(f"class {name}(Op): ...\n" for name in target.layers - {*lacking}))
        if target is FINN_PLUS:
            (tmp_path / "interface").mkdir()
        monkeypatch.setitem(sys.modules, "finn", types.SimpleNamespace(__path__=[str(tmp_path)], __spec__=None))

    return install_files


@pytest.mark.parametrize("target", [FINN_PLUS, FINN_DEV, FINN_MAIN], ids=lambda target: target.name)
def test_each_finn_is_recognized(target, pretend):
    pretend(target)
    assert upstream.installed_target() is target


def test_a_xilinx_finn_is_planned_for_with_the_layers_that_it_has(pretend):
    pretend(FINN_DEV, lacking=["Requant"])
    assert FINN_DEV.layers - upstream.installed_target().layers == {"Requant"}


@pytest.mark.parametrize("way_in", [qonnx_ext.install, lambda: upstream.builder_module("build_dataflow")])
def test_an_old_finn_plus_is_refused_with_the_versions_that_work(way_in, pretend):
    pretend(FINN_PLUS, lacking=["Requant"])
    with pytest.raises(ModelError, match=r"^[^\n]*no Requant layer. Use finn-plus 1.6.1, which needs Python 3.11"):
        way_in()


def test_the_mvau_of_finn_main_is_mended_only_for_a_while(pretend, monkeypatch):
    class MVAU:
        onnx_node = types.SimpleNamespace(input=["x"])

        def get_normal_input_shape(self):
            return (1, 8)

        def execute_node(self, context, graph):
            context["seen"] = context["x"].shape

    def shape_seen():
        MVAU().execute_node(context := {"x": np.zeros((1, 2, 2, 2))}, None)
        return context["seen"]

    pretend(FINN_MAIN)
    module = "finn.custom_op.fpgadataflow.matrixvectoractivation"
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(MVAU=MVAU, __spec__=None))
    with upstream.mended_python_models():
        assert shape_seen() == (1, 8)
    assert shape_seen() == (1, 2, 2, 2)
    upstream.mended_python_models().__enter__()  # as under an install() whose result is dropped
    assert shape_seen() == (1, 8)
