"""Noise is bounded at any depth, and "could not verify" is an outcome of its own."""

import copy
import json

import numpy as np
import pytest
from onnx import TensorProto

from qonnx_ext import VerificationError, Verified, verify
from qonnx_ext.cli import main
from qonnx_ext.graph import limits
from qonnx_ext.transformations import Streamline
from qonnx_ext.verification import program, trial, verify_step
from tests.helpers.builder import QONNX, Graph, ints
from tests.helpers.checks import lower, streamline
from tests.helpers.deep_networks import DEEP_NETWORKS, blocks, chain

pytestmark = pytest.mark.filterwarnings("ignore::qonnx_ext.ModelWarning")


def with_scaled_weights(model, layer, factor):
    changed = copy.deepcopy(model)
    node = changed.get_nodes_by_op_type("MatMul")[layer]
    changed.set_initializer(node.input[1], changed.get_initializer(node.input[1]) * np.float32(factor))
    changed.set_tensor_datatype(node.input[1], None)
    changed.set_tensor_datatype(node.output[0], None)
    return changed


@pytest.mark.parametrize("name", [*DEEP_NETWORKS, "chain of 100"])
def test_a_deep_network_is_accepted_when_right_and_rejected_when_wrong(name, monkeypatch):
    model = DEEP_NETWORKS.get(name, lambda: chain(100))()
    result = streamline(model)
    assert verify(model, result, samples=8)
    monkeypatch.setattr(trial, "_PAIRING_SAMPLES", 2)  # the others would only take time
    for layer, factor in ((-2, -1), (1, 1.01)):
        assert verify(model, with_scaled_weights(result, layer, factor), samples=2).problems


def cancelling(finish, negated):
    """`(x + 1e8) - 1e8` is all rounding error, so the allowance for it covers `-x`."""
    g = Graph()
    x = g.input(1, 16)
    lost = g.op("Neg", x) if negated else g.op("Sub", g.op("Add", x, 1e8), 1e8)
    return g.model(finish(g, x, lost))


ENDINGS = {
    "as it is": lambda g, x, lost: lost,
    "scaled down": lambda g, x, lost: g.op("Mul", lost, 1e-9),
    "rectified": lambda g, x, lost: g.op("Relu", lost),
    "a small part of the output": lambda g, x, lost: g.op("Concat", lost, *[x] * 15, axis=1),
    "quantized": lambda g, x, lost: g.quant(g.op("Add", g.op("Mul", x, 4), lost), 0.5, bits=6),
    "before a layer": lambda g, x, lost: g.quant(g.dense(g.op("Add", g.op("Mul", x, 4), lost), 4), 0.5, bits=6),
    "ranked": lambda g, x, lost: g.op("ArgMax", lost, axis=1),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("order", [(False, True), (True, False)], ids=["in the first", "in the second"])
def test_an_allowance_as_large_as_the_signal_proves_nothing(ending, order):
    assert not verify(*(cancelling(ENDINGS[ending], negated) for negated in order), samples=32)
    same = cancelling(ENDINGS[ending], negated=False)
    assert verify(same, same, samples=8)


def test_an_unverified_report_is_neither_verdict(tmp_path, capsys):
    models = [cancelling(ENDINGS["as it is"], negated) for negated in (False, True)]
    report = verify(*models, np.ones((1, 16)))
    assert not report and not report.problems and "equivalent" not in str(report)
    assert "Sub node 'sub1'" in report.unverified and "proves nothing" in report.unverified
    paths = [str(tmp_path / name) for name in "ab"]
    for model, path in zip(models, paths):
        model.save(path)
    assert main(["verify", *paths, "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert printed["equivalent"] is False and "proves nothing" in printed["unverified"]


def one_node(op_type, *operands, dtype=np.float32, **attributes):
    g = Graph()
    return g.model(g.op(op_type, g.input(1, 4, dtype=dtype), *operands, **attributes))


def always_nan():
    g = Graph()
    return g.model(g.op("Sqrt", g.op("Sub", -1, g.op("Abs", g.input(1, 4)))))


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (one_node("Relu"), one_node("Secret", domain="vendor"), "no custom operator is registered"),
        (*[one_node("CumSum", np.int64(0), dtype=np.uint64)] * 2, "onnxruntime cannot run CumSum"),
        (*[one_node("Cast", dtype=object, to=TensorProto.FLOAT)] * 2, "no samples can be made"),
        (always_nan(), always_nan(), "NaN for every sample"),
    ],
)
def test_what_cannot_be_run_is_unverified(first, second, cause):
    report = verify(first, second)
    assert cause in report.unverified and not report.problems


def test_a_model_past_the_size_limit_is_unverified_and_not_written(monkeypatch, tmp_path, capsys):
    g = Graph()
    model = g.model(g.quant(g.conv(g.quant(g.input(1, 2, 8, 8)), 2)))
    monkeypatch.setattr(limits, "MAX_VERIFIED_ELEMENTS", 200)
    assert "more than 200 values" in verify_step(model, streamline(model)).unverified
    with pytest.raises(VerificationError, match="Streamline is not verified"):
        model.transform(Verified(Streamline()))
    model.save(str(tmp_path / "m.onnx"))
    assert main(["convert", str(tmp_path / "m.onnx")]) == 2
    assert "--no-verify" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1


def test_tensors_that_do_not_fit_in_memory_are_computed_again(monkeypatch):
    model = blocks(3, quantized=True)
    results = [streamline(model), with_scaled_weights(streamline(model), -1, 1.01)]
    roomy = [verify(model, result, samples=4) for result in results]
    monkeypatch.setattr(program, "_SPARE_ELEMENTS", 0)
    assert [verify(model, result, samples=4) for result in results] == roomy
    assert [report.equivalent for report in roomy] == [True, False]


def test_integers_past_2_to_the_24_may_be_rounded_in_another_order():
    def wide_sum(order, error=0):
        g = Graph()
        x = g.op("Gather", g.input(1, 2048, datatype="UINT8"), ints(*order), axis=1)
        sums = g.op("MatMul", x, g.random.integers(64, 128, (2048, 8)).astype(np.float32)[order])
        steps = 2.5e7 + error + 2**12 * np.arange(-127, 128)[None]
        levels = g.op("MultiThreshold", sums, steps, domain=QONNX, out_dtype="UINT8")
        g.datatypes[sums] = "INT32"
        return g.model(sums, levels)

    order = np.arange(2048)
    report = verify(wide_sum(order), wide_sum(order[::-1]))
    assert report and report.output_error > 0
    assert verify(wide_sum(order), wide_sum(order[::-1], error=512)).problems


def test_a_sequence_between_two_nodes():
    def picking(position):
        g = Graph()
        parts = g.op("SplitToSequence", g.op("Mul", g.input(2, 4), 0.3))
        return g.model(g.op("SequenceAt", parts, np.int64(position), shape=(1, 4)))

    assert verify(picking(0), picking(0), samples=4) and not verify(picking(0), picking(1), samples=4)


def test_sliding_windows_do_not_count_towards_the_size_limit(monkeypatch):
    g = Graph()
    model = g.model(g.act(g.conv(g.act(g.conv(g.quant(g.input(1, 4, 16, 16)), 4)), 4)))
    monkeypatch.setattr(limits, "MAX_VERIFIED_ELEMENTS", 8 * 4 * 16 * 16)  # one window alone is 9 images
    assert verify_step(model, lower(model))


def test_a_result_that_cancels_to_zero_has_no_signal_to_lose():
    def difference(factors):
        g = Graph()
        x = g.input(1, 16)
        return g.model(g.op("Sub", g.op("Mul", g.op("Mul", x, factors[0]), factors[1]), g.op("Mul", x, 0.21)))

    report = verify(difference([0.3, 0.7]), difference([0.7, 0.3]), samples=8)
    assert report and report.output_error > 0.1


def test_a_flip_in_a_channel_that_made_samples_leave_quiet_does_not_cascade():
    pattern = np.where(np.arange(64) % 3, 1, -1)

    def network(channels, quiet_bias):
        g = Graph()
        weights = np.c_[np.round(g.normal(64, 2)), pattern, np.zeros(64)][:, :channels]
        sums = g.op("Mul", g.op("MatMul", g.quant(g.input(16, 64), 1), weights), 0.1)
        levels = g.quant(g.op("Add", sums, [3.03, 3.03, quiet_bias, -1][:channels]), 1, signed=0)
        return g.model(g.quant(g.op("MatMul", levels, np.ones((channels, 2))), 1, bits=8))

    sample = np.tile(7 * pattern, (16, 1)).astype(np.float32)
    sample[:, :23] -= pattern[:23] * (np.arange(23) < 8 + np.arange(16)[:, None])  # the last sum is 425, a tie
    report = verify(network(4, -40), network(3, -40 + 4e-6), sample)
    assert report and report.noise_flips
