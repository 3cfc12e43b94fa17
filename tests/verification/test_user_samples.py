"""The user's inputs and labels, in the forms in which people save them, and the figures that follow."""

import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from onnx import TensorProto

from qonnx_ext import ModelError, QuantizeInput, verify
from qonnx_ext.graph import build_folder
from qonnx_ext.verification import check_data, trial, user_samples
from tests.helpers.builder import Graph, ints
from tests.helpers.checks import lower, run, streamline
from tests.helpers.verifier import outputs

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(10, 8)).astype(np.float32)
# The first three features are the scores, and the first three labels are wrong.
Y = (X[:, :3].argmax(axis=1) + (np.arange(10) < 3)) % 3


@pytest.fixture(autouse=True)
def few_judged_at_first(monkeypatch):
    """So that most samples take the way of those in a long data set, in several chunks."""
    monkeypatch.setattr(trial.Effort.__init__, "__defaults__", (0, 2, 2))
    monkeypatch.setattr(trial, "_STACKED_RUNS", 4)


def scores(batch=1, finish=lambda g, x: x, weights=None):
    g = Graph()
    return g.model(finish(g, g.op("MatMul", g.input(batch, 8), np.eye(8, 3) if weights is None else weights)))


@pytest.mark.parametrize(("shape", "count"), [((8,), 1), ((1, 8), 1), ((5, 8), 5), ((5, 1, 8), 5), ((5, 8, 1), 5)])
@pytest.mark.parametrize("form", ["array", "dict", "dicts", "npy", "npz", "npz by position"])
def test_inputs_in_every_form(tmp_path, shape, count, form):
    data = RANDOM.normal(size=shape)
    np.save(tmp_path / "npy.npy", data)
    np.savez(tmp_path / "npz.npz", x0=data.astype(np.float32), other=data, labels=np.arange(3))
    np.savez(tmp_path / "npz by position.npz", data)
    given = {"array": data, "dict": {"x0": data}, "dicts": [{"x0": row} for row in data.reshape(-1, 8)]}
    report = verify(scores(), scores(), given.get(form, tmp_path / f"{form}.{form[:3]}"))
    assert (report.equivalent, report.samples, report.accuracy) == (True, count, None)


ARCHIVES = {
    "x and y": {"x": X, "y": Y},
    "labels first": {"Y_test": Y.astype(np.uint8), "X_test": X.astype(np.float64)},
    "one-hot": {"images": X.astype(np.float16), "labels": np.eye(3)[Y]},
    "one-hot truth values": {"data": X.astype(">f4"), "target": np.eye(3, dtype=bool)[Y]},
    "a column": {"testX": np.asfortranarray(X), "testY": Y[:, None].astype(np.float32)},
    "unnamed": {"arr_0": X, "arr_1": Y},
    "with others": {"features": X, "targets": Y, "class_names": np.array(["a", "b", None]), "ids": np.arange(10)},
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("name", ARCHIVES)
def test_an_npz_holds_inputs_and_labels_under_any_usual_names(tmp_path, name, save):
    save(path := tmp_path / "data.npz", **ARCHIVES[name])
    for labels in (None, path):
        report = verify(scores(), scores(), path, labels=labels)
        assert report.to_dict()["accuracy"] == {"model": 0.7, "hardware": 0.7} and not report.warnings
    assert "accuracy: model 70.0%, hardware 70.0%" in str(report)


ENDINGS = {
    "scores of an image": lambda g, x: g.op("Unsqueeze", x, ints(2, 3)),
    "no batch": lambda g, x: g.op("Squeeze", x),
    "ArgMax": lambda g, x: g.op("Cast", g.op("ArgMax", x, axis=1), to=TensorProto.FLOAT),
    "TopK": lambda g, x: g.op("TopK", x, ints(2), outputs=2)[1],
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_model_has_its_own_accuracy_on_all_samples(ending):
    swapped = np.eye(8, 3)[:, [0, 2, 1]]
    report = verify(scores(1, ENDINGS[ending]), scores(1, ENDINGS[ending], swapped), X, labels=Y.tolist())
    classes = (X @ swapped).argmax(axis=1)
    assert report.problems and report.samples == 10
    assert (report.accuracy.model, report.accuracy.hardware) == (0.7, np.mean(classes == Y))
    assert report.top1_agreement == np.mean(classes == X[:, :3].argmax(axis=1))


@pytest.mark.parametrize("ending", ["Identity", "Sigmoid", "Sign"])
@pytest.mark.parametrize("negative", [0, -1])
def test_one_score_tells_two_classes(ending, negative):
    model = scores(1, lambda g, x: g.op(ending, x), np.eye(8, 1))
    assert verify(model, model, X, labels=np.where(X[:, 0] > 0, 1, negative)).accuracy.model == 1


@pytest.mark.parametrize(("batch", "built_for"), [(4, 4), (4, 1), (32, 1), (4, 2), ("N", 1)])
def test_any_count_suits_any_batch(batch, built_for):
    report = verify(scores(batch), scores(built_for), X, labels=Y)
    assert (report.equivalent, report.samples, report.accuracy.hardware) == (True, 10, 0.7)
    assert verify(scores(batch), scores(built_for), X, labels=Y, samples=5).accuracy.hardware == 0.4


def network(batch, scale=0.31, mixes=False):
    g = Graph()
    x = g.act(g.batchnorm(g.conv(g.quant(g.op("Mul", g.input(batch, 2, 4, 4), 0.3), 0.031, bits=8), 3)), scale)
    x = g.dense(g.op("Reshape", x, ints(batch, 48)), 4)
    x = g.op("Sub", x, g.op("ReduceMean", x, axes=[0])) if mixes else x
    return g.model(x, g.op("Transpose", g.op("Unsqueeze", x, ints(2)), perm=[1, 0, 2]))


def test_hardware_for_one_sample_is_held_against_a_model_with_a_batch():
    nudged = network(1)
    nudged.set_initializer(nudged.graph.node[0].input[1], np.nextafter(np.float32(0.3), np.float32(1)))
    report = verify(network(4), lower(nudged), samples=8)
    assert report and report.noise_flips
    assert verify(network(4), lower(network(1, scale=0.315)), samples=8).divergence.op_type == "MultiThreshold"
    assert verify(network(4, mixes=True), network(1, mixes=True), samples=8).problems
    assert verify(network(1), network(4)).problems


@pytest.mark.parametrize(
    "finish",
    [
        lambda g, x: g.op("Softmax", x, axis=0),
        lambda g, x: g.op("Add", x, g.op("CumSum", x, np.int64(0))),
        lambda g, x: g.op("Flatten", g.op("Transpose", x), axis=0),
        lambda g, x: g.op("Reshape", x, g.op("Shape", x), shape=(1, 3)),
        lambda g, x: g.op("Mul", x, g.op("ReduceMax", g.op("Abs", x), keepdims=0)),
        lambda g, x: g.op("Add", x, g.op("ReduceSum", g.op("Compress", x, g.op("Flatten", g.op("Greater", x, 0))))),
    ],
)
def test_samples_that_run_at_once_stay_apart(finish):
    model, other = scores(1, finish), scores(1, finish, np.eye(8, 3) + np.eye(8, 3, -1))
    wanted, found = (np.array([outputs(one, [x[None]])[0] for x in X]) for one in (model, other))
    assert verify(model, other, X).output_error == pytest.approx(
        np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    )


@pytest.mark.parametrize("error", [1, 2**-20])
def test_a_fault_on_one_late_sample_is_found(error):
    data = np.round(RANDOM.uniform(-1, 1, (50, 8)) * 4) / 4
    data[47, 0] = 4
    faulty = scores(1, lambda g, x: g.op("Add", x, g.op("Mul", g.op("Relu", g.op("Sub", x, 3)), error)))
    assert verify(scores(), faulty, data[:47])
    assert (verify(scores(), faulty, data).failing_input["x0"] == data[47]).all()


def test_an_input_quantizer_is_judged_by_its_effect_on_the_data(tmp_path):
    g = Graph()
    model = g.model(g.dense(g.act(g.dense(g.input(1, 8), 8), 0.1237 / 2), 3))
    data = RANDOM.integers(0, 17, (40, 8)) / 16
    reports = []
    for scale in (1 / 16, 1):
        built = model.transform(QuantizeInput("UINT8", scale))
        (tmp_path / build_folder.INTERMEDIATE_MODELS).mkdir(exist_ok=True)
        built.save(str(tmp_path / build_folder.MODEL))
        built.save(str(tmp_path / build_folder.model_after("step_tidy_up")))
        streamline(built).save(str(tmp_path / build_folder.model_after("step_streamline")))
        reports.append(verify(model, tmp_path, data, labels=[run(model, [np.float32([x])])[0].argmax() for x in data]))
    right, wrong = reports
    assert right and right.step == "step_streamline" and right.accuracy.hardware > 0.9
    assert wrong.step == "step_tidy_up" and "--input-quant" in wrong.problems[-1]
    assert (wrong.samples, wrong.accuracy.model) == (40, 1) and wrong.accuracy.hardware < 0.9


def test_memory_does_not_grow_with_a_compressed_file(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "_STACKED_RUNS", 64)
    monkeypatch.setattr(user_samples, "_CHECKED_AT_ONCE", 2**16)
    g = Graph()
    model = g.model(g.op("MatMul", g.input(1, 1024), np.eye(1024, 2)))
    data = np.zeros((4096, 1024), np.float32)
    np.savez_compressed(tmp_path / "data.npz", x=data, y=np.zeros(len(data)))
    tracemalloc.start()
    report = verify(model, model, tmp_path / "data.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (report.samples, report.accuracy.model) == (4096, 1) and peak < data.nbytes / 4


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (np.zeros((2, 4)), None, r"shape \[2, 4\]"),
        (np.r_[X, np.full((1, 8), np.nan)], None, "finite"),
        (np.full(8, 1e300), None, "does not fit its type"),
        ({"a": 1, "b": 2}, None, "inputs are"),
        ({"x_train": X, "x_test": X, "y_test": Y}, None, r"any of the arrays \['x_train', 'x_test'\] could be"),
        (X, {"y_train": Y, "y_test": Y}, "could be the labels"),
        (X, Y[:9], "must be 10 class numbers"),
        (X, np.eye(4)[Y], "must be 10 class numbers"),
        (X, Y.astype(str), "must be 10 class numbers"),
        (X, Y + 1, "hold 3, but the model's classes are 0 to 2"),
        (X, Y / 2, "hold 0.5"),
        (X, np.ones((10, 3)), "not one-hot"),
        (None, Y, "labels need the inputs"),
    ],
)
def test_bad_or_ambiguous_data_gets_a_message(inputs, labels, message):
    with pytest.raises(ModelError, match=message):
        verify(scores(), scores(), inputs, labels=labels)
    with pytest.raises(ModelError, match=message):
        check_data(scores(), inputs, labels)


def test_labels_that_nobody_asked_for_are_no_error():
    report = verify(scores(), scores(), {"x": X, "y": X[:, 0]})
    assert report and report.accuracy is None and "there is no accuracy, since the labels hold" in report.warnings[0]


def test_a_bad_file_is_refused_and_never_unpickled(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(X))
    np.save(tmp_path / "cut.npy", X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-5])
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(X))
    for name in ("objects.npy", "pickle.npy", "cut.npy", "other.zip"):
        with pytest.raises(ModelError, match="pickles are never loaded"):
            verify(scores(), scores(), tmp_path / name)
    with pytest.raises(ModelError, match="cannot read"):
        verify(scores(), scores(), tmp_path / "absent.npy")
