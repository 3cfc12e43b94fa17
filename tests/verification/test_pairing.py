"""A quantizer is recognised in the other model however its levels are arranged, so that its noise does not spread."""

import numpy as np
import pytest

from qonnx_ext import cleanup_model, verify
from qonnx_ext.graph.values import HARDWARE_DOMAIN
from qonnx_ext.verification.comparison import Comparison
from qonnx_ext.verification.program import Program
from tests.helpers.builder import QONNX, Graph, along, ints
from tests.helpers.checks import streamline
from tests.helpers.transformers import lstm

CHANNELS = 8
WEIGHTS = np.random.default_rng(0).normal(size=(4, CHANNELS, 1, 1))
SIGNS, OFFSETS = (along(np.float32(values), 1, 4) for values in ([1, -1] * 4, range(CHANNELS)))


def reference(arrange=lambda g, x: x, weights=WEIGHTS):
    """Half of the values meet a tie, which float noise decides. The layer then mixes them all."""
    g = Graph()
    x = g.op("Mul", g.op("Mul", g.input(1, CHANNELS, 8, 8, datatype="INT6"), 0.1), 3)
    return g.model(g.op("Conv", g.quant(arrange(g, x), 0.6, bits=6), weights))


def rounded(g, x, bias=0):
    """As the reference, but with all ties rounded up."""
    steps = 2 * np.arange(-31, 32)[None] - 1.0 - bias
    return g.op("MultiThreshold", x, steps, domain=QONNX, out_dtype="INT6", out_bias=-32.0, data_layout="NCHW")


def upsampled(g, x):
    return g.op("Resize", x, "", [1, 1, 2, 2], mode="nearest")


def pixels_to_channels(g, x, bias):
    return g.op("DepthToSpace", rounded(g, g.op("SpaceToDepth", x, blocksize=2), bias), blocksize=2), WEIGHTS


def in_two_parts(g, x, bias):
    parts = [rounded(g, part, bias) for part in g.op("Split", x, axis=2, outputs=2)]
    return g.op("Concat", *parts, axis=2), WEIGHTS


def signs_and_offsets(g, x, bias):
    steps = (
        np.where(SIGNS.reshape(-1, 1) > 0, -1 - bias, 0 + bias) + 2 * np.arange(-31.0, 32) + 2 * OFFSETS.reshape(-1, 1)
    )
    settings = {"domain": QONNX, "out_dtype": "INT6", "out_bias": -32.0, "data_layout": "NCHW"}
    levels = g.op("MultiThreshold", g.op("Mul", x, SIGNS), steps, **settings)
    return g.op("Mul", g.op("Sum", levels, OFFSETS), SIGNS), WEIGHTS


KEPT = [6, 0, 3, 2, 7]
FORMS = {
    "sub-pixel": (reference(), pixels_to_channels),
    "in two parts": (reference(), in_two_parts),
    "signs and offsets": (reference(), signs_and_offsets),
    "before an upsampling": (reference(upsampled), lambda g, x, bias: (upsampled(g, rounded(g, x, bias)), WEIGHTS)),
    "pruned and reordered": (
        reference(weights=WEIGHTS * along(np.isin(range(CHANNELS), KEPT), 1, 4)),
        lambda g, x, bias: (rounded(g, g.op("Gather", x, ints(*KEPT), axis=1), bias), WEIGHTS[:, KEPT]),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_noise_is_undone_and_a_fault_is_not(form):
    model, rewrite = FORMS[form]

    def rewritten(bias):
        g = Graph()
        levels, weights = rewrite(g, g.input(1, CHANNELS, 8, 8, datatype="INT6"), bias)
        return g.model(g.op("Conv", levels, weights * 0.6))

    report = verify(model, rewritten(0), samples=8)
    assert report and report.noise_flips and not report.warnings
    assert verify(model, rewritten(1), samples=8).problems


def test_a_quantizer_that_only_resembles_one_of_the_reference_misleads_nobody():
    """Some values are one level lower in it, and raised again later. At a tie, that looks like noise."""

    def shifted(steps):
        g = Graph()
        x = g.op("Mul", g.op("Mul", g.input(16, 16, datatype="INT4"), 0.1), 3)
        levels = g.quant(g.op("Sub", x, steps * 1.2), 1.2, bits=6)
        return g.model(g.op("Add", levels, steps * 1.2))

    some = np.random.default_rng(0).random((16, 16)) < 0.1
    assert verify(shifted(np.zeros(1)), shifted(some * 1.0), samples=8)


@pytest.mark.parametrize("branches", [1, 5])
@pytest.mark.parametrize("is_upsampled", [False, True])
def test_a_requantized_branch_is_not_paired_with_the_quantizer_that_it_resembles(branches, is_upsampled):
    """Each branch's quantizer is merged with the one behind the Concat, whose step is a little larger."""
    own_step, step = 0.3, 0.325

    def network(is_merged):
        g = Graph()
        parts = [g.op("Mul", g.op("Mul", g.input(1, 4, 4, 4, datatype="INT5"), 0.05), 3) for _ in range(branches)]
        if is_merged:  # half of the values are ties, which the thresholds break upwards
            requantized = np.rint(np.arange(-8, 8) * own_step / step)
            starts = np.r_[-99, -7:8, 99][np.searchsorted(requantized, range(-7, 8))]
            steps = [(start - 0.51) * own_step for start in starts]
            settings = {"domain": QONNX, "out_dtype": "INT4", "out_bias": -8.0, "data_layout": "NCHW"}
            parts = [g.op("MultiThreshold", x, np.array([steps]), **settings) for x in parts]
        else:
            parts = [g.quant(x, own_step) for x in parts]
        parts = [upsampled(g, x) if is_upsampled else x for x in parts]
        other = g.input(1, 2, *g.shape(parts[0])[2:], datatype="INT4")
        joined = g.op("Concat", *parts, other if is_merged else g.op("Mul", other, step), axis=1)
        joined = g.op("Mul", joined, step) if is_merged else g.quant(joined, step)
        return g.model(g.op("Conv", joined, g.normal(2, 4 * branches + 2, 1, 1)))

    report = verify(network(False), network(True), samples=16)
    assert report and report.noise_flips and not report.warnings


def test_channels_that_few_samples_cannot_tell_apart_earn_no_false_warning():
    """The channels depend on only two inputs, every other one is removed, and none reaches the output."""
    weights = np.random.default_rng(0).normal(size=(2, 64))

    def network(kept, moved=0):
        g = Graph()
        x = g.input(1, 2)
        steps = np.array([[-1, moved, 1]], np.float32)
        levels = g.op("MultiThreshold", g.op("MatMul", x, weights[:, kept]), steps, domain=QONNX, out_dtype="UINT2")
        return g.model(g.op("Add", x, g.op("MatMul", levels, np.zeros((len(kept), 2)))))

    report = verify(network(range(64)), network(range(1, 64, 2)), samples=16)
    assert report and not report.warnings
    assert "no sample carried" in verify(network(range(64)), network(range(64), moved=0.1), samples=16).warnings[0]


def test_a_gross_fault_before_many_quantizers_is_not_put_down_to_their_noise():
    """None of them finds its counterpart, so each may hand a whole step on to the next."""

    def network(sign):
        g = Graph()
        x = g.op("Mul", g.input(64, 64), sign)
        for _ in range(16):
            x = g.quant(g.op("MatMul", x, g.normal(64, 64, size=1 / 8)), 0.0313, bits=8)
        return g.model(g.op("Mul", x, x))

    assert verify(network(1), network(np.resize([1.0, -1.0], 64)), samples=2).problems


@pytest.mark.parametrize("layers", [1, 2])
def test_each_step_of_a_long_recurrence_is_paired(layers):
    """The gates of all steps read one input, and are more than a search has candidates."""
    g = Graph()
    x = g.quant(g.input(1, 14, 8), 0.0213, bits=8)
    for _ in range(layers):
        x = lstm(g, x, width=8)[0]
    model = g.model(x)
    comparison = Comparison(Program(model), Program(streamline(cleanup_model(model))), lambda: None)
    samples = np.random.default_rng(0).normal(size=(4, 1, 14, 8)).astype(np.float32)
    with np.errstate(all="ignore"):
        comparison.finish([comparison.start([sample]) for sample in samples])
    assert comparison.pairings.keys() == comparison.after.quantized
    assert all(pairing.disagreement < 0.05 for pairing in comparison.pairings.values())


def test_a_fork_behind_many_flips_does_not_take_their_pairing_away():
    def with_two_readers(g, x):
        return g.model(*(g.op("Mul", branch, 0.6) for branch in g.op("Split", x, axis=1, outputs=2)))

    g = Graph()
    x = g.op("Mul", g.op("Mul", g.input(1, CHANNELS, 8, 8, datatype="INT6"), 0.1), 3)
    before = with_two_readers(g, g.op("Div", g.quant(x, 0.6, bits=6), 0.6))
    g = Graph()
    levels = rounded(g, g.input(1, CHANNELS, 8, 8, datatype="INT6"))
    fork = {"domain": HARDWARE_DOMAIN, "NumChannels": 8, "numInputVectors": [1, CHANNELS, 8], "outputs": 2}
    copies = g.op("DuplicateStreams", levels, shape=g.shape(levels), **fork)
    after = g.model(
        *(g.op("Mul", g.op("Split", copy, axis=1, outputs=2)[half], 0.6) for half, copy in enumerate(copies))
    )
    report = verify(before, after, samples=64)
    assert report and report.noise_flips, report


def test_a_flip_does_not_lift_merged_thresholds_past_their_datatype():
    g = Graph()
    picked = g.op("Gather", g.quant(g.input(1, 4, 4, 4), 0.54985803, signed=0), ints(3, 0), axis=2)
    model = g.model(g.dense(g.quant(picked, 0.5147), 4))
    assert (report := verify(model, streamline(model))), report
