import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from qonnx_ext import pipelines
from qonnx_ext.cli import main
from tests.helpers.builder import Graph
from tests.helpers.checks import assert_integer_only, op_types
from tests.helpers.paths import MODELS


def command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture
def small(tmp_path):
    g = Graph()
    hidden = g.act(g.dense(g.quant(g.input("N", 4), 0.03, bits=8), 4), 0.31)
    g.model(g.dense(hidden, 2), hidden, g.op("Add", 0.25, 0.25)).save(str(tmp_path / "small.onnx"))
    return tmp_path / "small.onnx"


def test_convert_streamlines_verifies_writes_and_sums_up(small, capsys):
    assert command("convert", small) == 0
    printed = capsys.readouterr()
    for phrase in (
        "dropped constant outputs: 'add7_0'",
        "2 of 2 layers on integers (100%)",
        "2 of 2 layers become integer hardware layers",
        "verified: equivalent",
        "small_finn.onnx",
    ):
        assert phrase in printed.out
    assert printed.err == "warning: input 'x0' has a symbolic batch size, which is set to 1\n"
    assert len(assert_integer_only(ModelWrapper(str(small.with_name("small_finn.onnx")))).graph.output) == 2


def test_the_options_of_convert(small, tmp_path, capsys):
    options = ["--input-shape", "3,4", "--keep-output", "quant4_0", "--max-bits", 4, "--no-streamline", "--no-verify"]
    assert command("convert", small, "-o", tmp_path / "out", *options) == 0
    result = ModelWrapper(onnx.load(tmp_path / "out"))
    assert op_types(result) == ["Quant", "MatMul", "Mul", "MultiThreshold", "Mul"]
    assert result.get_tensor_shape("global_out") == [3, 4]
    assert "not verified" in capsys.readouterr().out


def test_cleanup_keeps_all_outputs(small):
    assert command("cleanup", small) == 0
    assert len(onnx.load(small.with_name("small_clean.onnx")).graph.output) == 3


def test_a_failed_verification_writes_nothing(small, tmp_path, monkeypatch, capsys):
    def negate_output(editor):
        editor.set_outputs([editor.add("Neg", [editor.graph.outputs[0]]), *editor.graph.outputs[1:]])

    monkeypatch.setattr(pipelines, "streamline", negate_output)
    (target := tmp_path / "out.onnx").write_bytes(b"earlier")
    assert command("convert", small, "-o", target) == 1
    assert target.read_bytes() == b"earlier"
    assert "first divergence: Neg node" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(28, "No space left on device"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_write_that_breaks_off_leaves_the_old_output(small, tmp_path, monkeypatch, failure, status):
    (target := tmp_path / "out.onnx").write_bytes(b"earlier")

    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[:50])
        raise failure

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert command("convert", small, "-o", target, "--no-verify") == status
    assert (target.read_bytes(), sorted(tmp_path.iterdir())) == (b"earlier", [target, small])


def test_the_input_is_never_the_output(small, tmp_path):
    (tmp_path / "link.onnx").symlink_to(small)
    before = small.read_bytes()
    assert [command("convert", small, "-o", target) for target in (small, tmp_path / "link.onnx", tmp_path)] == [
        2,
        2,
        2,
    ]
    assert small.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("NET.ONNX", "NET_clean.onnx"),
        ("net", "net_clean.onnx"),
        ("x.onnx/réseau 1.onnx", "x.onnx/réseau 1_clean.onnx"),
        ("net.json", "net.json_clean.onnx"),
    ],
)
def test_any_file_name(small, tmp_path, name, written):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    shutil.copy(small, tmp_path / name)
    assert command("cleanup", tmp_path / name, "--no-verify") == 0
    assert (tmp_path / written).is_file()


@pytest.mark.parametrize("variant", ["external data", "unsorted", "unnamed", "duplicate names", "no domain version"])
def test_a_file_as_users_save_it_gives_the_same_result(tmp_path, variant):
    model = onnx.load(MODELS / "resnet_down.onnx")
    if variant == "unsorted":
        model.graph.node.reverse()
    if variant == "no domain version":
        next(opset for opset in model.opset_import if opset.domain).ClearField("version")
    for node in model.graph.node if "name" in variant else ():
        node.name = "" if variant == "unnamed" else "layer"
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=variant == "external data", size_threshold=0)
    assert command("convert", tmp_path / "m.onnx", "--no-verify") == 0
    assert command("verify", MODELS / "resnet_down.onnx", tmp_path / "m_finn.onnx", "--samples", 8) == 0
    assert_integer_only(ModelWrapper(str(tmp_path / "m_finn.onnx")))


@pytest.mark.parametrize("opset", sorted({9, 10, 12, 13, 18, onnx.defs.onnx_opset_version()}))
def test_opsets_from_9_to_the_newest(tmp_path, opset, capsys):
    g = Graph(opset)
    x = g.op("MaxPool", g.act(g.batchnorm(g.conv(g.quant(g.input(1, 2, 4, 4)), 3)), 0.31), kernel_shape=[2, 2])
    g.model(g.dense(g.quant(g.op("Flatten", g.op("GlobalAveragePool", x)), 0.137), 2)).save(str(tmp_path / "m.onnx"))
    assert (command("convert", tmp_path / "m.onnx"), command("explain", tmp_path / "m.onnx")) == (0, 0)
    assert "Nothing blocks the build" in capsys.readouterr().out


def test_verify_as_json_with_a_saved_failing_input(small, tmp_path, capsys):
    wrong = ModelWrapper(str(small))
    wrong.set_initializer("c7", wrong.get_initializer("c7") * 1.01)
    wrong.save(str(tmp_path / "wrong.onnx"))
    assert command("verify", small, tmp_path / "wrong.onnx", "--json", "--save-failing", tmp_path / "x.npz") == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["equivalent"], report["divergence"]["node"]) == (False, "quant4")
    assert [
        command("verify", small, other, "--inputs", tmp_path / "x.npz") for other in (tmp_path / "wrong.onnx", small)
    ] == [1, 0]


def test_help_and_version_import_neither_onnxruntime_nor_finn():
    for option, expected in (("--help", "explain"), ("--version", qonnx_ext.__version__)):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "qonnx_ext", option], capture_output=True, text=True, check=True
        )
        assert expected in done.stdout
        assert not {"onnx", "onnxruntime", "finn", "numpy"} & {
            line.split("|")[-1].strip() for line in done.stderr.splitlines()
        }


def test_a_bad_option_is_one_line(capsys):
    with pytest.raises(SystemExit) as caught:
        command("convert", "m.onnx", "--max-bits", "0")
    assert (caught.value.code, capsys.readouterr().err.count("\n")) == (2, 1)


@pytest.mark.parametrize("spelling", ["w.bin", "./w.bin", "sub/../w.bin", "link"])
def test_external_weights_are_never_overwritten(tmp_path, monkeypatch, capsys, spelling):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(MODELS / "mlp.onnx"), "m.onnx", save_as_external_data=True, location="w.bin")
    Path("sub").mkdir()
    Path("link").symlink_to("w.bin")
    weights = Path("w.bin").read_bytes()
    for start in (
        "cleanup m.onnx -o",
        "convert m.onnx -o",
        "explain m.onnx --svg",
        "verify m.onnx m.onnx --save-failing",
    ):
        assert command(*start.split(), spelling) == 2
        assert "holds the weights" in capsys.readouterr().err
    with pytest.raises(qonnx_ext.ModelError, match="holds the weights"):
        qonnx_ext.cleanup("m.onnx", out_file=spelling)
    assert Path("w.bin").read_bytes() == weights


@pytest.mark.parametrize("option", ["explain --html", "explain --svg", "verify --save-failing"])
@pytest.mark.parametrize("name", ["other.onnx", "other"])
def test_an_option_for_another_kind_of_file_spares_a_model(small, tmp_path, option, name):
    """As in `explain --html *.onnx`, where the shell makes the first model the option's value."""
    other = Path(shutil.copy(small, tmp_path / name))
    models = [small] * (2 if option.startswith("verify") else 1)
    assert command(*option.split(), other, *models) == 2 and other.read_bytes() == small.read_bytes()


def test_a_replaced_file_keeps_its_mode(small, tmp_path):
    (target := tmp_path / "private.onnx").touch(0o600)
    assert command("cleanup", small, "-o", target, "--no-verify") == 0
    assert target.stat().st_size and target.stat().st_mode & 0o777 == 0o600


def test_names_reach_the_terminal_without_control_characters(tmp_path, capsys):
    g = Graph()
    model = g.model(g.dense(g.quant(g.op("Hardmax", g.dense(g.quant(g.input(1, 4)), 4))), 2))
    model.get_nodes_by_op_type("Hardmax")[0].name = "\x1b[2J\x07"
    model.save(str(tmp_path / "m.onnx"))
    assert command("explain", tmp_path / "m.onnx") == 0
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "\x1b[31m"
    model.save(str(tmp_path / "m.onnx"))
    assert command("explain", tmp_path / "m.onnx") == 2
    printed = "".join(capsys.readouterr())
    assert "[2J" in printed and "[31m" in printed and printed.replace("\n", "").isprintable()
