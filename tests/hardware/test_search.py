"""The search for foldings and implementations, on designs that need no FINN."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qonnx_ext.hardware.balancing import Balance, Joint
from qonnx_ext.hardware.boards import Fpga, fpga_of_board
from qonnx_ext.hardware.candidates import Scope
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.fifos import with_sized_fifos
from qonnx_ext.hardware.layers.converter import WidthConverter, converter_cycles
from qonnx_ext.hardware.pipeline import Pipeline
from qonnx_ext.hardware.record import Layer, Tensor
from qonnx_ext.hardware.resources import shares_of, usage_of
from qonnx_ext.hardware.search import Search, SearchReport
from qonnx_ext.targets import FINN_MAIN, FINN_PLUS
from tests.helpers import networks
from tests.helpers.builder import Graph
from tests.helpers.plans import hardware

HERTZ = 100e6
PYNQ, ZCU104 = fpga_of_board("Pynq-Z1"), fpga_of_board("ZCU104")
IN_RTL = ("ConvolutionInputGenerator", "FMPadding", "Thresholding")


def design_of(model, target=FINN_PLUS):
    layers = Design.of(hardware(model, target=target, standalone_thresholds=True).graph).layers
    styled = [replace(layer, style="rtl" if layer.kind in IN_RTL else "hls") for layer in layers]
    return Design(tuple(replace(layer, name=f"layer{index}") for index, layer in enumerate(styled)))


def dense_layers(*widths, target=FINN_PLUS):
    g = Graph()
    x = g.quant(g.input(1, widths[0]))
    for width in widths[1:-1]:
        x = g.act(g.dense(x, width))
    return design_of(g.model(g.dense(x, widths[-1])), target)


def explore(design, budget, fpga=PYNQ, target=FINN_PLUS, max_weight_bits=2**30, **scope):
    """Return the design with its FIFOs, its usage and the findings."""

    def judge(chosen):
        return usage_of(with_sized_fifos(chosen), fpga, target)

    search = Search(design, Scope(fpga, target, max_weight_bits, **scope), Layer.cycles, judge)
    sketch, findings = search.explore(budget, HERTZ)
    chosen = search.design_of(sketch)
    assert sketch.cycles == Pipeline.of(chosen).cycles
    return chosen, judge(chosen), findings


def cycles(design):
    return Pipeline.of(design).cycles


def mvaus(design):
    return [layer for layer in design.layers if layer.kind == "MVAU"]


@settings(max_examples=10, deadline=None)
@given(st.lists(st.sampled_from([6, 10, 12, 15, 30, 96]), min_size=3, max_size=5), st.integers(20, 400))
def test_no_layer_or_converter_is_slower_than_the_budget(widths, budget):
    chosen, _, findings = explore(dense_layers(*widths), budget, ZCU104)
    assert cycles(chosen) <= budget and not findings.advice


@given(st.sampled_from([1, 2, 3, 4, 6, 12]), st.sampled_from([1, 2, 3, 4, 6, 12]))
def test_a_converters_cycles_are_those_of_its_schedule(words_in, words_out):
    converter = WidthConverter.between(Tensor("x", (12,), "INT4"), words_in, words_out)
    assert converter_cycles(words_in, words_out) == converter.schedule().cycles


@pytest.mark.parametrize("make", [networks.residual_on_an_accumulator, networks.depthwise_and_dilated])
def test_the_search_is_deterministic_and_meets_the_rate_with_forks_and_windows(make):
    design = design_of(networks.network(make))
    (first, _, findings), (second, _, again) = explore(design, 500), explore(design, 500)
    assert [layer.attributes for layer in first.layers] == [layer.attributes for layer in second.layers]
    assert cycles(first) <= 500 and findings == again == SearchReport.from_dict(findings.to_dict())
    rates = [point.fps for point in findings.frontier]
    assert len(rates) > 2 and rates == sorted(set(rates))


def test_multipliers_go_to_luts_once_dsps_are_scarcer():
    design, fpga = dense_layers(*[128] * 5), fpga_of_board("Ultra96")
    (slow, few, _), (fast, many, _) = explore(design, 1024, fpga), explore(design, 32, fpga)
    assert {layer.style for layer in mvaus(slow)} == {"rtl"} and few.total.dsp > 0
    assert {(layer.style, layer.attributes.get("resType")) for layer in mvaus(fast)} == {("hls", "lut"), ("rtl", None)}
    dsps_in_rtl = 4 * 128 * 128 / 32 / 4  # each serves four PEs
    assert max(shares_of(many.total, fpga.totals).values()) < dsps_in_rtl / fpga.totals.dsp


def test_the_fastest_design_fits_and_a_faster_one_does_not():
    design = dense_layers(256, 256, 256, 64)
    best, usage, findings = explore(design, None)
    assert usage.fit.word == "yes" and findings.best_fps == HERTZ / cycles(best) and "the part's" in findings.limit
    faster, too_much, told = explore(design, int(cycles(best) / 1.5))
    assert too_much.fit.word != "yes" and cycles(faster) < cycles(best)
    advised = float(told.advice.split(" is ")[1].split()[0].replace(",", ""))
    assert advised > findings.best_fps / 1.1 and explore(design, int(HERTZ / advised))[1].fit.word == "yes"


def test_weights_go_to_uram_only_where_bram_would_not_do_and_a_driver_loads_them():
    small, large = dense_layers(256, 512, 8), dense_layers(1024, 2048, 1024)
    assert not explore(small, 10**6, ZCU104, has_driver=True)[2].loaded_by_driver
    chosen, usage, findings = explore(large, 10**6, ZCU104, has_driver=True)
    assert usage.fit.word == "yes" and findings.loaded_by_driver
    assert all(layer.is_writeable == (layer.attributes["ram_style"] == "ultra") for layer in mvaus(chosen))
    chosen, usage, findings = explore(large, 10**6, ZCU104)
    assert usage.fit.word == "no" and not any(layer.is_writeable for layer in chosen.layers)
    assert findings.best_fps is None and "at any frame rate: the limit is the part's BRAM_18K" in findings.advice


def test_a_versal_fills_its_uram_without_a_driver():
    chosen, usage, _ = explore(dense_layers(1024, 2048, 1024), 10**5, fpga_of_board("VCK190"))
    assert usage.total.uram > 0 and not any(layer.is_writeable for layer in chosen.layers)


@pytest.mark.parametrize(
    ("scope", "limit"),
    [
        ({"max_weight_bits": 8}, "mvau_wwidth_max=8, which holds the SIMD of the MVAU of"),
        ({"fixed": {"layer0": {"PE": 1}}}, "your folding of the MVAU of"),
        ({"keeps_styles": True}, "which takes 10 cycles a frame at its fastest"),
    ],
)
def test_a_missed_rate_is_put_down_to_its_true_limit(scope, limit):
    chosen, _, findings = explore(dense_layers(16, 8), 1, **scope)
    assert limit in findings.limit and limit in findings.advice and findings.best_fps == HERTZ / cycles(chosen)


def test_the_users_settings_stay():
    first, *others = dense_layers(24, 24, 24).layers
    users = first.folded({"ram_style": "auto", "resType": "lut"})
    chosen, _, _ = explore(Design((users, *others)), 100, fixed={"layer0": {"SIMD": 2}})
    kept = chosen.layers[0]
    assert (kept.style, kept.simd, kept.attributes["ram_style"], kept.attributes["resType"]) == (
        "hls",
        2,
        "auto",
        "lut",
    )
    assert cycles(chosen) <= 100


@pytest.mark.parametrize(("board", "cycles_a_result"), [("ZCU104", 2), ("VCK190", 3)])
def test_an_rtl_mvau_never_gives_results_faster_than_its_queue_can_catch_them(board, cycles_a_result):
    fpga = fpga_of_board(board)
    (layer,) = explore(dense_layers(48, 8), 1, fpga)[0].layers
    assert (layer.style, layer.pe, layer.simd) == ("rtl", 8, 48 // cycles_a_result)
    assert "a SIMD of at most" in layer.folded({"SIMD": 48}).hazard(fpga.fabric)


def test_finn_main_gets_no_rtl_mvau():
    chosen, _, _ = explore(dense_layers(24, 24, 24, target=FINN_MAIN), 100, target=FINN_MAIN)
    assert {layer.style for layer in mvaus(chosen)} == {"hls"}


def test_a_part_of_unknown_size_gets_a_design_and_no_advice():
    chosen, usage, findings = explore(dense_layers(256, 256, 64), 16, Fpga("xczu19eg-ffvc1760-2-i"))
    assert cycles(chosen) <= 16 and usage.fit.word == "unknown" and not findings.advice


def test_balancing_comes_close_to_trying_everything():
    random, ratios = np.random.default_rng(0), []
    for _ in range(20):
        costs, four = [random.random((4, 4)) for _ in range(5)], np.arange(4)
        links = [(0, 1), (1, 2), (1, 3), (2, 4), (3, 4)]
        balance = Balance(costs, [Joint(*link, four, four, random.random((4, 4)) / 4) for link in links])
        least = min(balance.total(chosen).max() for chosen in itertools.product(four, repeat=5))
        ratios.append(balance.total(balance.solve(np.ones(4), np.zeros(4), rounds=4)).max() / least)
    assert np.mean(ratios) < 1.05
