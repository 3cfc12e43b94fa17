"""The page and the commands, as far as they need no FINN."""

import onnx
import pytest

from qonnx_ext.cli import main
from qonnx_ext.finn import upstream
from tests.helpers.builder import Graph
from tests.helpers.pages import Page
from tests.helpers.paths import DIGITS

HOSTILE = '</div><script>alert(1)</script>" onload="x\x1b[2J&amp;'


def test_the_page_of_explain_has_each_node_with_reason_and_advice(tmp_path):
    assert main(["explain", DIGITS, "--input-shape", "1", "--html", str(tmp_path / "page.html")]) == 0
    page = Page(tmp_path / "page.html")
    assert {"/0/Conv", "/5/Conv", "/12/LogSoftmax"} <= set(page.texts)
    assert any("--input-quant" in text for text in page.texts)
    assert page.tags.count("circle") == 14 and "Cycles" not in page.texts


def test_the_rows_of_a_branch_stay_together(tmp_path):
    g = Graph()
    x = g.quant(g.input(1, 4))
    left, right = g.op("Sin", x), g.op("Cos", x)
    g.model(g.op("Add", g.op("Abs", left), g.op("Neg", right))).save(str(tmp_path / "m.onnx"))
    assert main(["explain", str(tmp_path / "m.onnx"), "--html"]) == 0
    rows = [text for text in Page(tmp_path / "m_explain.html").texts if text in ("Sin", "Abs", "Cos", "Neg", "Add")]
    assert rows == ["Sin", "Abs", "Cos", "Neg", "Add"]


def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    g = Graph()
    model = g.model(g.dense(g.quant(g.op("Hardmax", g.dense(g.quant(g.input(1, 4)), 4))), 2)).model
    for node in model.graph.node:
        node.name += HOSTILE
    onnx.save(model, tmp_path / "<b>&.onnx")
    assert main(["explain", str(tmp_path / "<b>&.onnx"), "--html"]) == 0
    page = Page(tmp_path / "<b>&_explain.html")
    assert "hardmax3" + HOSTILE.replace("\x1b", "\\x1b") in page.texts and "What blocks the build" in page.texts
    assert not {"script", "b", "link", "img"} & set(page.tags) and not {"onload", "src", "href"} & page.attributes


@pytest.mark.parametrize(("mixes_samples", "options"), [(False, []), (True, []), (False, ["--input-shape", "1"])])
def test_explain_promises_a_batch_of_one_only_where_build_sets_it(mixes_samples, options, tmp_path, capsys):
    g = Graph()
    x = g.conv(g.quant(g.input(4, 2, 4, 4)), 2)
    g.model(g.op("Softmax", x, axis=0 if mixes_samples else 1)).save(str(tmp_path / "m.onnx"))
    assert main(["explain", str(tmp_path / "m.onnx"), *options]) == 0
    assert ("is set to 1" in capsys.readouterr().out) == (not mixes_samples and not options)


def test_without_finn_build_says_how_to_get_one_and_writes_nothing(tmp_path, monkeypatch, capsys):
    if upstream.is_installed():
        pytest.skip("FINN is installed")
    assert main(["build", DIGITS, "-o", str(tmp_path / "out")]) == 2
    message = capsys.readouterr().err
    assert "pip install finn-plus" in message and "qonnx-ext explain" in message and not list(tmp_path.iterdir())


def test_a_folder_takes_no_option_that_its_configuration_decides(tmp_path, capsys):
    assert main(["build", str(tmp_path), "--clock-ns", "5"]) == 2
    assert "--clock-ns is for a model file" in capsys.readouterr().err


@pytest.mark.parametrize("options", ["--clock-ns nan", "--clock-ns 0", "--fps -1", "--board U50 --part xcu50"])
def test_bad_options_of_build(options):
    with pytest.raises(SystemExit, match="2"):
        main(["build", DIGITS, *options.split()])
