"""The verifier's own kernels give what qonnx and onnxruntime give."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from qonnx.custom_op.general.multithreshold import multithreshold

from qonnx_ext import verify
from qonnx_ext.verification.kernels import quantizer_nodes, threshold_search
from tests.helpers.builder import QONNX, Graph
from tests.helpers.checks import HAS_TRUNC_2, ROUNDING_MODES, assert_outputs, run, samples
from tests.helpers.verifier import outputs


def assert_runs_as_in_qonnx(model, **options):
    for sample in samples(model, **options):
        assert_outputs(outputs(model, sample), run(model, sample), exact=True)


ROWS = {
    "even": lambda random, steps: random.normal() * 20 + np.ceil(random.uniform(0.2, 3) * np.arange(steps)),
    "clipped": lambda random, steps: np.clip(np.arange(steps) - steps / 2, *np.sort(random.integers(-20, 20, 2))),
    "unsorted": lambda random, steps: np.rint(random.normal(0, 30, steps)),
    "unbounded": lambda random, steps: random.choice([-np.inf, np.inf, np.nan, 3e38, *range(5)], steps),
    "flat": lambda random, steps: np.full(steps, 3),
}


@given(st.sampled_from(list(ROWS)), st.sampled_from([1, 3, 15, 16, 31, 255]), st.booleans(), st.integers(0, 2**32))
def test_the_search_counts_the_thresholds_that_qonnx_counts(kind, steps, is_shared, seed):
    random = np.random.default_rng(seed)
    table = np.array([ROWS[kind](random, steps) for _ in range(1 if is_shared else 5)], np.float32)
    x = (random.integers(-120, 120, (2, 5, 3, 7)) / 2).astype(np.float32)
    x.flat[:4] = np.nan, np.inf, -np.inf, 3e38
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(threshold_search, "_FEW_COMPARISONS", 0)
        patch.setattr(threshold_search, "_BLOCK", random.choice([16, 50, 1000]))
        assert (threshold_search.ThresholdSearch(table).count(x, 1) == multithreshold(x, table)).all()
        last = threshold_search.ThresholdSearch(table).count(np.moveaxis(x, 1, -1), -1)
        assert (np.moveaxis(last, -1, 1) == multithreshold(x, table)).all()


@pytest.mark.parametrize(
    ("rank", "layout"), [(2, {}), (3, {}), (4, {"data_layout": "NCHW"}), (4, {"data_layout": "NHWC"})]
)
def test_a_multithreshold_has_the_channel_axis_of_the_installed_qonnx(rank, layout):
    g = Graph()
    settings = {"out_dtype": "FLOAT32", "out_scale": 0.3, "out_bias": -1.7} | layout
    assert_runs_as_in_qonnx(
        g.model(g.op("MultiThreshold", g.input(*[3] * rank), g.normal(3, 9), domain=QONNX, **settings))
    )


@given(
    st.sampled_from([1, 1, 2]),
    st.lists(st.integers(1, 3), min_size=6, max_size=6),
    st.lists(st.integers(0, 2), min_size=4, max_size=4),
)
def test_im2col(batch, sizes, pads):
    kernel, stride, dilations = np.reshape(sizes, (3, 2))
    image = (np.array([7, 8]) + pads[:2] + pads[2:] - (kernel - 1) * dilations - 1) // stride + 1
    g = Graph()
    x = g.input(batch, 7, 8, 3, datatype="INT8")
    window = {"kernel_size": kernel.tolist(), "stride": stride.tolist(), "dilations": dilations.tolist()}
    padding = {"pad_amount": pads, "pad_value": -1, "input_shape": str(g.shape(x))}
    shape = (batch, *image.tolist(), int(3 * kernel.prod()))
    assert_runs_as_in_qonnx(g.model(g.op("Im2Col", x, domain=QONNX, shape=shape, **window, **padding)), count=1)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_quant_avg_pool(layout):
    g = Graph()
    settings = {"kernel": 3, "stride": 2, "ibits": 4, "obits": 5, "signed": 1, "data_layout": layout}
    shape = (1, 7, 3, 3) if layout == "NCHW" else (1, 3, 3, 7)
    x = g.input(1, 7, 7, 7, datatype="INT4")
    assert_runs_as_in_qonnx(g.model(g.op("QuantAvgPool2d", x, domain=QONNX, shape=shape, **settings)))


def test_channels_last_operators():
    g, domain = Graph(), "qonnx.custom_op.channels_last"
    window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0], "strides": [1, 2]}
    x = g.op(
        "Conv", g.input(1, 6, 8, 2), g.normal(4, 3, 2, 2), g.normal(4), domain=domain, shape=(1, 6, 4, 4), **window
    )
    x = g.op("BatchNormalization", x, *g.random.uniform(1, 2, (4, 4)), domain=domain)
    x = g.op("MaxPool", x, domain=domain, shape=(1, 6, 2, 4), **window)
    model = g.model(g.op("MaxPoolNHWC", x, domain=QONNX, shape=(1, 6, 1, 4), **window))
    model.model.opset_import.add(domain=domain, version=13)
    for sample in samples(model):
        assert_outputs(outputs(model, sample), run(model, sample))


@pytest.mark.parametrize("mode", ROUNDING_MODES)
def test_quantizers_by_their_specification(mode, monkeypatch):
    g = Graph()
    x, scale = g.input(8, 4), [0.25, -0.5, 0.3, 0.125]
    results = [g.bipolar(x, scale), g.op("Trunc", x, 0.0625, 1, 8, 6, domain=QONNX, rounding_mode=mode)]
    for bits, signed, narrow in ((1, 1, 0), (1, 0, 0), (3, 1, 0), (3, 1, 1), (3, 0, 1)):
        results.append(g.quant(x, scale, 1, bits, signed, narrow, mode))
    monkeypatch.setattr(quantizer_nodes, "_runs_as_specified", lambda *_: False)
    assert_runs_as_in_qonnx(g.model(*results), grid=0.0625)
    if HAS_TRUNC_2:
        g = Graph()
        second = g.op("Trunc", g.input(8, 4), 0.0625, 4, 8, 0.25, 3, domain=QONNX, rounding_mode=mode, narrow=1)
        assert_runs_as_in_qonnx(g.model(second), grid=0.0625)


def test_a_bit_width_for_each_channel_is_that_many_quantizers():
    g, widths = Graph(), [1, 2, 5]
    x = g.input(16, 3)
    together = g.model(g.quant(x, bits=widths))
    parts = [g.quant(part, bits=bits) for part, bits in zip(g.op("Split", x, axis=1, outputs=3), widths)]
    del g.nodes[0]
    apart = g.model(g.op("Concat", *parts, axis=1))
    for sample in samples(apart):
        assert_outputs(outputs(together, sample), run(apart, sample), exact=True)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 23, reason="this onnx cannot run 4-bit blocks")
@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4, TensorProto.INT8])
@pytest.mark.parametrize(("shape", "settings"), [([5], {"axis": -2}), ([3, 4], {"axis": 0, "block_size": 2})])
def test_packed_and_blocked_quantizers_as_in_onnx(kind, shape, settings):
    g = Graph(opset=21)
    zero_point = g.constant(helper.make_tensor("", kind, shape, g.random.integers(0, 4, shape).ravel().tolist()))
    model = g.model(g.qdq(g.input(5, 4), g.random.uniform(0.1, 0.3, shape), zero_point, **settings))
    for sample in samples(model):
        assert_outputs(outputs(model, sample), ReferenceEvaluator(model.model).run(None, {"x0": sample[0]}), exact=True)


def qoperator_chain(spelled_out, last_scale=0.37):
    """Two layers, as onnxruntime's QLinearMatMul or as the float operator between quantizers."""
    g = Graph()
    scale, zero_point = np.float32(0.031), np.uint8(120)
    x = g.op("QuantizeLinear", g.input(64, 32), scale, zero_point)
    for result_scale in np.float32([0.093, last_scale]):
        weights = g.random.integers(-127, 128, (32, 32), np.int8), np.float32(0.0071), np.int8(0)
        if spelled_out:
            product = g.op("MatMul", g.op("DequantizeLinear", x, scale, zero_point), g.op("DequantizeLinear", *weights))
            x = g.op("QuantizeLinear", product, result_scale, zero_point)
        else:
            x = g.op("QLinearMatMul", x, scale, zero_point, *weights, result_scale, zero_point)
        scale = result_scale
    return g.model(x)


def test_the_integer_result_of_a_qoperator_is_a_quantizers():
    report = verify(qoperator_chain(False), qoperator_chain(True))
    assert report and report.noise_flips
    assert verify(qoperator_chain(False), qoperator_chain(True, last_scale=0.3705)).problems
