"""Bad input gets a ModelError from the library, and exit status 2 with one line from the command."""

import io
import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from qonnx_ext import ModelError
from qonnx_ext.cli import main
from qonnx_ext.graph import limits
from tests.helpers.builder import QONNX, Graph, ints
from tests.helpers.paths import MODELS

MLP = MODELS / "mlp.onnx"


def quantized(**options):
    g = Graph()
    return g.model(g.dense(g.quant(g.input(1, 4), **options), 2)).model


def rewired(node, inputs=None, outputs=None):
    model = quantized()
    model.graph.node[node].input[:] = inputs or model.graph.node[node].input
    model.graph.node[node].output[:] = outputs or model.graph.node[node].output
    return model


def external(location):
    model = quantized()
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return model


def expanding(size):
    g = Graph()
    return g.model(g.op("Add", g.input(1), g.op("ReduceSum", g.op("ConstantOfShape", ints(*size))))).model


def nested(depth):
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1])
    leaf = body = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "leaf", [], [output])
    for _ in range(depth):
        body = helper.make_graph(
            [helper.make_node("If", ["c"], ["y"], "deep", then_branch=body, else_branch=leaf)], "g", [], [output]
        )
    body.input.extend(
        [
            helper.make_tensor_value_info("x", TensorProto.FLOAT, [1]),
            helper.make_tensor_value_info("c", TensorProto.BOOL, []),
        ]
    )
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 13)])


def nested_past_protobuf():
    model = nested(0)
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    return model


def calling(callees):
    """Function i calls each of `callees[i]` in turn. The graph calls the last function."""
    model = nested(0)
    model.opset_import.add(domain="local", version=1)
    for index, called in enumerate(callees):
        body = [helper.make_node(f"F{f}", [f"t{i}"], [f"t{i + 1}"], domain="local") for i, f in enumerate(called)]
        body.append(helper.make_node("Relu", [f"t{len(called)}"], ["y"]))
        model.functions.append(helper.make_function("local", f"F{index}", ["t0"], ["y"], body, model.opset_import))
    model.graph.node[0].CopyFrom(helper.make_node(f"F{len(callees) - 1}", ["x"], ["y"], "call", domain="local"))
    return model


def untyped_attribute():
    model = quantized()
    model.graph.node[0].attribute[0].ClearField("type")
    return model


def huge_input():
    g = Graph()
    return g.model(g.quant(g.input(1, 10**6, 10**6))).model


def unknown_operator():
    g = Graph()
    return g.model(g.op("QuantGRUCell", g.input(1, 4), domain=QONNX)).model


BAD_FILES = {
    "empty": (lambda: b"", "is empty"),
    "truncated": (lambda: MLP.read_bytes()[:3000], "truncated"),
    "lfs": (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
    "checkpoint": (lambda: b"PK\x03\x04" + bytes(60), "PyTorch checkpoint"),
    "old checkpoint": (lambda: b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
    "missing data": (lambda: external("absent.bin"), "external data.*absent.bin"),
    "escaping data": (lambda: external("../outside.bin"), "external data.*outside"),
    "cycle": (
        lambda: rewired(0, inputs=["matmul2_0", "c0", "c1", "c2"]),
        "cycle: Quant node 'quant0' -> MatMul node 'matmul2' -> Quant",
    ),
    "dangling": (lambda: rewired(2, inputs=["gone", "quant1_0"]), "'matmul2' reads 'gone'"),
    "two producers": (
        lambda: rewired(1, outputs=["quant0_0"]),
        "two producers: Quant node 'quant0' and Quant node 'quant1'",
    ),
    "NaN scale": (lambda: quantized(scale=np.nan), "'quant0' has a scale of nan"),
    "zero scale": (lambda: quantized(scale=[1, 0, 1, 1]), "'quant0' has a scale of 0"),
    "zero bits": (lambda: quantized(bits=0), "'quant0' has a bit width of 0"),
    "rounding mode": (lambda: quantized(mode="NEAREST"), "'quant0' has the unknown rounding mode"),
    "huge shape": (huge_input, "'x0' has shape .* more than"),
    "huge constant": (lambda: expanding([10**5, 10**5]), "'constantofshape0' has shape"),
    "large constant": (lambda: expanding([2**14, 2**14]), "'constantofshape0' grows the constants"),
    "nesting": (lambda: nested(18), "'deep' nests subgraphs"),
    "deep nesting": (nested_past_protobuf, "nests subgraphs"),
    "doubling functions": (lambda: calling([[], *([i, i] for i in range(30))]), "'call' expands local functions"),
    "recursive function": (lambda: calling([[0]]), "nests local functions"),
    "name not UTF-8": (lambda: quantized().SerializeToString().replace(b"matmul2", b"matmul\xe9"), "matmul.*UTF-8"),
    "untyped attribute": (untyped_attribute, "'narrow' of Quant node 'quant0' has no type"),
    "unknown operator": (unknown_operator, "QuantGRUCell node 'quantgrucell0'"),
}


def write_bad_file(name, folder):
    (folder / "outside.bin").write_bytes(bytes(4))
    path, content = folder / "models" / f"{list(BAD_FILES).index(name)}.onnx", BAD_FILES[name][0]()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return path


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is(name, tmp_path, capsys):
    path, message = write_bad_file(name, tmp_path), BAD_FILES[name][1]
    with pytest.raises(ModelError, match=message):
        qonnx_ext.cleanup(path)
    for command in (["cleanup"], ["convert"], ["explain"], ["verify", str(path)]):
        assert main([*command, str(path)]) == 2
        printed = capsys.readouterr()
        assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "size", ["junk", "__import__('os').getcwd()", "", 0, -1, 1.5, True, (1, 0), (), "(1, 2, 3)", "9" * 30]
)
def test_a_junk_input_size(size):
    with pytest.raises(ModelError, match=r"input size|does not fit"):
        qonnx_ext.cleanup_model(ModelWrapper(str(MLP)), override_inpsize=size)


CAPPED_COMMAND = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30, 4 * 2**30))
from qonnx_ext.cli import main
print(*(main(["convert", path]) for path in sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and a cap on the address space")
def test_bad_files_are_refused_under_a_memory_cap(tmp_path):
    g = Graph()
    x, weights = g.input(1, 2**12), g.quant(g.op("ConstantOfShape", ints(2**12, 2**12)))
    for _ in range(200):
        x = g.op("MatMul", x, weights)
    g.model(x).save(str(tmp_path / "shared.onnx"))
    for name, start in (("large.pt", b"PK\x03\x04"), ("large.bin", b"")):
        (tmp_path / name).write_bytes(start)
        os.truncate(tmp_path / name, 5 * 2**30)
    paths = [*sorted(tmp_path.iterdir()), *(write_bad_file(name, tmp_path) for name in BAD_FILES)]
    done = subprocess.run([sys.executable, "-c", CAPPED_COMMAND, *paths], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["2"] * len(paths)
    causes = ["2 GB limit", "PyTorch checkpoint", "copies of shared constants", *(m for _, m in BAD_FILES.values())]
    lines = [line for line in done.stderr.splitlines() if not line.startswith("[libprotobuf")]  # protobuf 3 logs too
    for cause, line in zip(causes, lines, strict=True):
        assert re.search(cause, line)


def test_a_loop_that_never_ends(monkeypatch):
    def infos(**types):
        return [helper.make_tensor_value_info(name, kind, []) for name, kind in types.items()]

    steps = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Relu", ["a"], ["b"])]
    inputs = infos(i=TensorProto.INT64, go=TensorProto.BOOL, a=TensorProto.FLOAT)
    body = helper.make_graph(steps, "body", inputs, infos(on=TensorProto.BOOL, b=TensorProto.FLOAT))
    g = Graph()
    model = g.model(g.op("Loop", np.int64(2**62), np.bool_(True), g.input(), body=body, shape=()))
    monkeypatch.setattr(limits, "MAX_BODY_SECONDS", 0.05)
    assert "'loop0' does not end" in qonnx_ext.verify(model, model).unverified


def saved(save, *arrays):
    buffer = io.BytesIO()
    save(buffer, *arrays)
    return buffer.getvalue()


def checkpoint(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02")


def huge_header(buffer):
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<f4", "fortran_order": False, "shape": (10**8, 10**8)})


ROWS = np.linspace(-1, 1, 1000).reshape(50, 20)
COMPRESSED = saved(np.savez_compressed, ROWS)
BAD_DATA = {
    "checkpoint": (saved(checkpoint), "not a .npy or .npz"),
    "broken header": (saved(np.save, ROWS).replace(b": (", b":[["), "is damaged"),
    "broken stream": (
        COMPRESSED[:60] + b"\xff" * 20 + COMPRESSED[80:],
        "is damaged",
    ),
    "huge shape": (saved(huge_header), "does not fit in memory|one sample is"),
    "past float32": (saved(np.save, ROWS * 1e300), "does not fit its type"),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_a_bad_data_file(name, tmp_path):
    (tmp_path / "data").write_bytes(BAD_DATA[name][0])
    with pytest.raises(ModelError, match=BAD_DATA[name][1]):
        qonnx_ext.verify(MLP, MLP, tmp_path / "data")


def test_a_file_name_that_is_too_long(tmp_path):
    long = str(tmp_path / ("a" * 300))
    commands = (["convert", long], ["convert", str(MLP), "--no-verify", "-o", long], ["verify", str(MLP), long])
    assert [main(command) for command in commands] == [2, 2, 2]
