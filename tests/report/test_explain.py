import functools
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines
from qonnx_ext.cli import main
from qonnx_ext.graph.refusal import Cause
from qonnx_ext.hardware.selection.reasons import Reason
from qonnx_ext.report.forecast import forecast
from qonnx_ext.report.page import render_svg
from qonnx_ext.targets import TARGETS, Options
from qonnx_ext.verification import verify_step
from tests.helpers.builder import QONNX, Graph, ints
from tests.helpers.paths import MODELS


def around(middle):
    g = Graph()
    return g.model(g.conv(middle(g, g.act(g.conv(g.quant(g.input(1, 2, 4, 4)), 4), 0.31)), 2))


def float_weights(g, x, is_mended):
    weights = g.weights(2, 4, 1, 1) if is_mended else g.normal(2, 4, 1, 1)
    return g.quant(g.op("Conv", x, weights))


def activation_without_quantizer(g, x, is_mended):
    curved = g.op("Tanh", g.conv(x, 4))
    return g.quant(g.conv(g.quant(curved) if is_mended else curved, 2))


def too_many_bits(g, x, is_mended):
    return g.quant(g.conv(x, 2), 0.01, bits=8 if is_mended else 20, mode="FLOOR")


def fractional_resize(g, x, is_mended):
    return g.quant(g.op("Resize", x, "", [1, 1, 2, 2] if is_mended else [1, 1, 1.5, 1.5], mode="linear"))


def minifloat(g, x, is_mended):
    y = g.conv(x, 2)
    return g.quant(y) if is_mended else g.op("FloatQuant", y, 0.5, 4, 3, 7, 448, domain=QONNX)


@pytest.mark.parametrize(
    ("middle", "op_type", "code", "cause"),
    [
        (float_weights, "Conv", Cause.FLOAT_WEIGHTS, "weights are not integers"),
        (activation_without_quantizer, "Conv", Cause.NO_QUANTIZER_FOLLOWS, "Tanh node 'tanh"),
        (too_many_bits, "Quant", Cause.TOO_MANY_BITS, "20 bits exceed"),
        (fractional_resize, "Resize", Cause.INTERPOLATES, "whole number"),
        (minifloat, "Conv", Cause.MINIFLOAT, "FloatQuant node"),
    ],
)
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_one_node_is_named_with_the_true_cause_and_its_advice_works(middle, op_type, code, cause, target):
    model, mended = (around(functools.partial(middle, is_mended=is_mended)) for is_mended in (False, True))
    found = forecast(model, options=Options(target))
    (reason,) = found.blocking + found.host_layers
    assert not found.builds and (reason.op_type, reason.code) == (op_type, code) and cause in reason.cause
    assert (reason.op_type, reason.node) in [(node.op_type, node.name) for node in model.graph.node]
    assert forecast(mended, options=Options(target)).builds


@pytest.mark.parametrize(
    "middle",
    [
        lambda g, x: g.quant(g.op("Softmax", x, axis=1)),
        lambda g, x: g.op("Slice", x, ints(1), ints(4), ints(2)),
        lambda g, x: g.op("Transpose", x, perm=[0, 1, 3, 2]),
        lambda g, x: g.quant(g.op("Mul", x, g.act(g.conv(x, 4)))),
    ],
)
def test_finn_main_is_told_that_a_newer_finn_has_the_layer(middle):
    on_main = forecast(around(middle), options=Options(TARGETS["finn-main"]))
    assert [reason.code for reason in on_main.blocking] == [Cause.NEWER_FINN]
    assert forecast(around(middle)).builds


def test_every_cause_has_advice_of_its_own():
    assert len({Reason(code, "", "", "").advice for code in Cause}) == len(Cause)


def test_a_layer_on_unquantized_input_stays_on_the_host():
    g = Graph()
    found = forecast(g.model(g.dense(g.act(g.dense(g.input(1, 4), 4)), 2)))
    assert ([finding.node for finding in found.host_layers], found.blocking) == (["matmul1"], [])
    assert "--input-quant" in found.host_layers[0].advice


def test_a_batch_of_images_is_explained():
    g = Graph()
    assert "batch size of 1" in str(forecast(g.model(g.conv(g.quant(g.input(2, 2, 4, 4)), 2))))


@pytest.mark.parametrize(
    ("name", "blamed"),
    [("resnet_down", set()), ("unet_deconv", set()), ("mha", {"Softmax", "MatMul"}), ("minifloat", {"Conv", "MatMul"})],
)
def test_json_for_exports(name, blamed, capsys):
    assert (
        main(
            [
                "explain",
                str(MODELS / f"{name}.onnx"),
                "--json",
                "--target",
                "finn-main" if name == "mha" else "finn-plus",
            ]
        )
        == 0
    )
    found = json.loads(capsys.readouterr().out)
    assert {entry["op_type"] for entry in found["blocking"] + found["host_layers"]} - {"Transpose"} == blamed
    assert found["builds"] == (not blamed)


def test_the_drawing_has_three_colours_and_keeps_names_as_text():
    model = around(lambda g, x: g.quant(g.op("Hardmax", x)))
    for node in model.graph.node:
        node.name = "<script>&\x00"
    elements = list(ElementTree.fromstring(render_svg(forecast(model), "a<b")).iter())
    assert {element.tag.split("}")[1] for element in elements} == {"svg", "rect", "text", "line", "circle"}
    assert len({element.get("fill") for element in elements if element.tag.endswith("circle")}) == 3
    assert sum((element.text or "").startswith("<script>&\\x00") for element in elements) == 7


def test_the_kind_of_a_node_is_its_place():
    nodes = forecast(around(lambda g, x: g.quant(g.op("Softmax", x, axis=1)))).to_dict()["nodes"]
    assert [node["kind"] for node in nodes] == ["host", *["hardware"] * 6]


def test_the_input_quantizer_of_a_qoperator_model_is_on_the_host():
    g = Graph()
    grid, weights = (0.1, np.uint8(0)), np.uint8(np.arange(12).reshape(4, 3) % 5)
    levels = g.op("QLinearMatMul", g.op("QuantizeLinear", g.input(1, 4), *grid), *grid, weights, *grid, *grid)
    nodes = forecast(g.model(g.op("DequantizeLinear", levels, *grid))).to_dict()["nodes"]
    assert [node["kind"] for node in nodes[:2]] == ["host", "hardware"]


def test_a_blocked_product_still_computes_the_same():
    """So a build names the product, and does not stop at a graph whose shapes no longer fit."""
    model = ModelWrapper(str(MODELS / "mha.onnx"))
    convert_to_hardware = functools.partial(pipelines.convert_to_hardware, options=Options(TARGETS["finn-dev"]))
    built = pipelines.rewrite(model, pipelines.convert, pipelines.streamline, convert_to_hardware)
    assert built.get_nodes_by_op_type("MatMul") and verify_step(model, built, samples=2)
