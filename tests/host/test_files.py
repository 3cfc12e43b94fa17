"""host.py, on graphs in which the Neg nodes stand for the hardware."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper
from qonnx.custom_op import general

from qonnx_ext.host.check import verify_host
from qonnx_ext.host.files import host_files
from qonnx_ext.host.routes import routes_of
from tests.helpers.builder import QONNX, Graph, along, ints
from tests.helpers.checks import ROUNDING_MODES, assert_outputs, run, samples
from tests.host.parents import program_of

PER_CHANNEL = along([0.5, 0.03, 0.31], 1, 4)


def execute(arrays):
    """As strict as FINN's drivers."""
    assert type(arrays) is list
    assert all(data.dtype == np.float32 and data.flags.c_contiguous for data in arrays)
    return [-data for data in arrays[::-1]] if len(arrays) > 1 else -arrays[0]


def written(model, folder, names=None, datatype="FLOAT32"):
    program = program_of(model, names, datatype)
    for name, data in host_files(program).items():
        (folder / name).write_bytes(data)
    return program, runpy.run_path(str(folder / "host.py"))["run"]


def assert_right_host(model, folder, onnx_files):
    """Against qonnx's executor, for one sample and for three."""
    program, run_host = written(model, folder)
    given = samples(model)
    wanted = [run(model, sample) for sample in given]
    assert_outputs(run_host(execute, *given[0]), wanted[0])
    joined = [[np.concatenate(list(map(np.atleast_1d, parts))) for parts in zip(*side)] for side in (given, wanted)]
    assert_outputs(run_host(execute, *joined[0]), joined[1])
    assert len(list(folder.glob("*.onnx"))) == onnx_files
    assert ("onnxruntime" in (folder / "host.py").read_text()) == bool(onnx_files)
    assert verify_host(folder, program, model)
    assert len(routes_of(program)) >= len(program.ports)


def pooled(g, x, **options):
    return g.op(
        "QuantAvgPool2d", g.quant(x, 1), domain=QONNX, kernel=2, stride=1, ibits=4, obits=4, signed=1, **options
    )


def annotated(g, x):
    g.datatypes[x] = "FLOAT32"
    return x


def bits(g, x):
    return g.quant(x, 1, bits=1, signed=0)


IN_NUMPY = {
    **{
        f"rounding {mode}": lambda g, x, mode=mode: g.quant(x, PER_CHANNEL, 2, 12, mode=mode) for mode in ROUNDING_MODES
    },
    "narrow and unsigned": lambda g, x: g.quant(x, 0.25, 0, 2, signed=0, narrow=1),
    "one bit": lambda g, x: g.quant(x, 0.3, bits=1),
    "fractional bits": lambda g, x: g.quant(x, 0.1, bits=3.5),
    "scale at run time": lambda g, x: g.quant(x, g.op("Add", g.op("Relu", x), 0.37)),
    "bipolar": lambda g, x: g.op("BipolarQuant", x, PER_CHANNEL, domain=QONNX),
    "trunc": lambda g, x: g.op("Trunc", x, 0.01, 0, 10, 7, domain=QONNX, rounding_mode="FLOOR"),
    "scaled thresholds": lambda g, x: g.op(
        "MultiThreshold", x, np.sort(g.normal(3, 5)), domain=QONNX, out_dtype="FLOAT32", out_scale=0.3, out_bias=-0.1
    ),
    "windows": lambda g, x: g.op(
        "Im2Col",
        annotated(g, x),
        domain=QONNX,
        shape=(1, 2, 2, 20),
        kernel_size=[2, 2],
        stride=[2, 1],
        dilations=[1, 3],
        pad_amount=[1, 0, 0, 1],
        input_shape="(1,3,4,5)",
    ),
    "max pool": lambda g, x: g.op(
        "MaxPoolNHWC", x, domain=QONNX, shape=(1, 2, 3, 5), kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1]
    ),
    "average pool": lambda g, x: pooled(g, x, shape=(1, 3, 3, 4), data_layout="NCHW"),
    "average pool, channels last": lambda g, x: pooled(g, x, shape=(1, 2, 3, 5), data_layout="NHWC"),
    "xnor": lambda g, x: g.op(
        "XnorPopcountMatMul", bits(g, g.op("Flatten", x)), bits(g, g.normal(60, 2)), domain=QONNX, shape=(1, 2)
    ),
    "fork": lambda g, x: g.op("Concat", g.normal(1, 1, 4, 5), g.op("Mul", g.op("Sigmoid", x), x), x, axis=1),
    "square": lambda g, x: g.op("Mul", y := g.op("Add", x, 1), y),
    "broadcast": lambda g, x: g.op("Sub", g.normal(1, 2, 1, 1, 1), x),
}
if hasattr(general, "FloatQuant"):
    IN_NUMPY["minifloat"] = lambda g, x: g.op(
        "FloatQuant", x, 0.01, 3, 2, 2, 40, domain=QONNX, rounding_mode="ROUND", saturation=1, **SPECIAL_VALUES
    )
SPECIAL_VALUES = {"has_inf": 0, "has_nan": 0, "has_subnormal": 1}


@pytest.mark.parametrize("kind", IN_NUMPY)
def test_numpy_alone_runs_qonnxs_operators_on_both_sides(kind, tmp_path):
    g = Graph()
    x = g.input(1, 3, 4, 5)
    outputs = [g.op("Neg", IN_NUMPY[kind](g, x)), IN_NUMPY[kind](g, g.op("Neg", x))]
    assert_right_host(g.model(*outputs), tmp_path, onnx_files=0)


@pytest.mark.parametrize("opset", [11, 18])
def test_float_layers_and_a_mask_share_one_file_a_side(opset, tmp_path):
    g = Graph(opset)
    x, mask = g.input(1, 3, 4, 4), g.input(1, 2, 4, 4, dtype=bool)
    first = g.op("Where", mask, g.op("Mul", g.op("Conv", x, g.quant(g.normal(2, 3, 1, 1))), 3), 0)
    result = g.op("Neg", g.quant(first))
    last = g.op("MatMul", g.op("Relu", g.op("Where", mask, result, first)), g.normal(4, 2))
    assert_right_host(g.model(last, g.op("ArgMax", last, axis=1)), tmp_path, onnx_files=2)


def test_a_quantizer_between_float_layers_splits_the_file(tmp_path):
    g = Graph()
    assert_right_host(g.model(g.op("Sin", g.quant(g.op("Cos", g.op("Neg", g.input(1, 4)))))), tmp_path, onnx_files=2)


def test_several_streams_and_an_input_that_is_also_an_output(tmp_path):
    g = Graph()
    x, y = g.input(1, 4), g.input(1, 2, 3)
    results = [g.op("Neg", g.op("Transpose", y, perm=[0, 2, 1])), g.op("Neg", x)]
    assert_right_host(g.model(g.op("Identity", x), *results, g.op("Add", results[1], x)), tmp_path, onnx_files=0)


@pytest.mark.parametrize(("op_type", "onnx_files"), [("Relu", 0), ("Sin", 1)])
def test_outputs_that_also_feed_the_hardware(op_type, onnx_files, tmp_path):
    g = Graph()
    early = g.op(op_type, g.input(1, 4))
    stream = g.quant(early)
    assert_right_host(g.model(early, g.op("Neg", stream), stream), tmp_path, onnx_files)


def test_a_batch_that_stays_and_a_scalar(tmp_path):
    g = Graph()
    result = g.op("Neg", g.op("Reshape", g.op("Softmax", g.input(4, 3), axis=0), ints(1, 12)))
    total = g.quant(g.op("ReduceSum", result, keepdims=0), 0.7)
    assert_right_host(g.model(g.op("Reshape", result, ints(4, 3)), total), tmp_path, onnx_files=1)


def test_a_zipmap_gives_a_dict_for_each_sample(tmp_path):
    g = Graph()
    model = g.model(scores := g.op("Relu", g.op("Neg", g.input(1, 2))))
    model.graph.node.append(
        helper.make_node("ZipMap", [scores], ["map"], domain="ai.onnx.ml", classlabels_int64s=[7, 9])
    )
    model.graph.output.add(name="map")
    model.model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    program, run_host = written(model, tmp_path)
    assert run_host(execute, [[-1, 2], [-3, -4]])[1] == [{7: 1, 9: 0}, {7: 3, 9: 4}]
    assert verify_host(tmp_path, program, model)


def test_a_result_of_no_fixed_size_comes_sample_by_sample(tmp_path):
    g = Graph()
    _, run_host = written(g.model(g.op("NonZero", g.op("Neg", g.input(1, 2)))), tmp_path)
    assert [found.shape for found in run_host(execute, [[1, 2], [0, 4]])[0]] == [(2, 2), (2, 1)]


def test_it_runs_after_a_move_without_our_packages_and_names_stay_text(tmp_path):
    g = Graph()
    (tmp_path / "built").mkdir()
    name = '"""\'\n\\ \u2028 {{ 1 }} ); raise SystemExit(1) #'
    written(g.model(g.op("Abs", g.op("Mul", g.op("Neg", g.input(1, 2)), [2, 3]))), tmp_path / "built", [name])
    moved = (tmp_path / "built").rename(tmp_path / "moved")
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["qonnx_ext", "qonnx", "finn", "onnx"]))
sys.path.insert(0, sys.argv[1])
import host
assert host.INPUTS[0][0] == {name!a}
print(host.run(lambda arrays: -arrays[0], [[1, 2]])[0].tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script, moved], text=True) == "[[2.0, 6.0]]\n"


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([np.ones((1, 2, 3))], "but 1 were given"),
        ([np.ones((1, 3, 2)), [[1]]], r"'x0' has the shape \(1, 3, 2\)"),
        ([np.ones((0, 2, 3)), [[1]]], "'x0' has the shape"),
        ([np.ones((2, 2, 3)), [[1]]], "different numbers of samples"),
        ([np.ones((1, 2, 3)), [[1.5]]], "do not fit int64"),
    ],
)
def test_wrong_inputs_are_refused(inputs, message, tmp_path):
    g = Graph()
    floats, index = g.input(1, 2, 3), g.op("Cast", g.input(1, 1, dtype=np.int64), to=TensorProto.FLOAT)
    _, run_host = written(g.model(g.op("Neg", floats), g.op("Neg", index)), tmp_path)
    with pytest.raises(ValueError, match=message):
        run_host(execute, *inputs)


@pytest.mark.parametrize(
    ("datatype", "dtype", "ends"),
    [("UINT8", np.uint8, [0, 255]), ("INT8", np.int8, [-128, 127]), ("UINT6", np.float32, [0, 63])],
)
def test_the_driver_gets_bytes_as_bytes_and_nothing_that_would_wrap(datatype, dtype, ends, tmp_path):
    g = Graph()
    _, run_host = written(g.model(g.op("Neg", g.input(1, 2))), tmp_path, datatype=datatype)
    given = []
    run_host(lambda arrays: given.extend(arrays) or arrays, [ends])
    assert (given[0].dtype, given[0].tolist()) == (dtype, [ends])
    for wrong in (ends[0] - 1, ends[1] + 1, 0.5, np.nan):
        with pytest.raises(ValueError, match=f"takes integers from {ends[0]} to {ends[1]}"):
            run_host(execute, [[0, wrong]])


def test_an_operator_of_the_users_own_leaves_the_recipes_but_no_file():
    g = Graph()
    program = program_of(g.model(g.op("Mine", g.op("Mul", g.op("Neg", g.input(1, 2)), [2, 3]), domain="my.ops")))
    assert "Mine" in program.obstacle
    assert list(host_files(program)) == ["host_constants.npz"]
    assert routes_of(program)[1].recipe == ['x = x * c["scale_0"]']


@pytest.mark.parametrize(
    ("right", "wrong", "problem"),
    [
        ("np.round", "np.floor", "wrong values for the accelerator's input 0"),
        ("x * 3", "x * 3.001", "wrong values for output"),
        ("x * 3", "x * y", "fails with NameError"),
    ],
)
def test_the_check_finds_a_wrong_file(right, wrong, problem, tmp_path):
    g = Graph()
    model = g.model(g.op("Mul", g.op("Neg", g.quant(g.input(1, 16))), 3))
    program, _ = written(model, tmp_path)
    (tmp_path / "host.py").write_text((tmp_path / "host.py").read_text().replace(right, wrong))
    assert problem in str(verify_host(tmp_path, program, model))
