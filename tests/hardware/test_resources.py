"""The resource model against Vivado's results, and the verdict on a design."""

import numpy as np
import onnx_ir as ir
import pytest
from qonnx.core.modelwrapper import ModelWrapper

from benchmarks import fit_resources
from qonnx_ext.finn import estimate_resources
from qonnx_ext.graph.exchange import close_model
from qonnx_ext.hardware.boards import BOARDS, Fpga, fpga_of_board
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.fabric import NOTHING, Resources
from qonnx_ext.hardware.layers.fifo import fifo_resources
from qonnx_ext.hardware.lut_prices import LUT_PRICES
from qonnx_ext.hardware.record import RECORDS, Tensor, UnknownLayer
from qonnx_ext.hardware.resources import Usage, usage_of
from qonnx_ext.targets import FINN_MAIN, FINN_PLUS
from tests.helpers import networks
from tests.helpers.builder import Graph
from tests.helpers.plans import hardware, layers

PYNQ, ZCU104 = fpga_of_board("Pynq-Z1"), fpga_of_board("ZCU104")


@pytest.fixture(scope="module")
def observations():
    return fit_resources.observations()


def test_the_prices_are_those_that_the_data_give(observations):
    assert list(LUT_PRICES.values()) == pytest.approx(list(fit_resources.fit(observations)), rel=0.01)


def test_the_error_on_designs_that_were_left_out(observations):
    lut, bram, *_ = np.transpose(list(fit_resources.held_out_errors(observations).values()))
    assert len(lut) == 11 and np.median(abs(lut)) < 0.075 and lut.min() > -0.235
    assert abs(bram).max() < 0.175


@pytest.mark.parametrize(
    ("fpga", "words", "bits", "style", "wanted"),
    [
        (PYNQ, 1152, 24, "block", Resources(bram=3)),
        (PYNQ, 8192, 72, "ultra", Resources(bram=32)),  # it has no URAM
        (ZCU104, 8192, 73, "ultra", Resources(uram=4)),
        (PYNQ, 14, 3584, "auto", Resources(bram=100)),
        (ZCU104, 14, 3584, "auto", Resources(lut=1792)),
        (ZCU104, 64, 8, "distributed", Resources(lut=8)),
    ],
)
def test_a_memory(fpga, words, bits, style, wanted):
    assert fpga.fabric.memory(words, bits, style) == wanted


def test_a_deep_fifo_takes_the_memory_that_its_finn_gives_it():
    plus, xilinx = (fifo_resources(ZCU104.fabric, 5000, 72, is_xilinx) for is_xilinx in (False, True))
    assert (plus.uram, plus.bram, xilinx.uram, xilinx.bram) == (2, 0, 0, 32)


ONE_FOR_EACH_LAYER = {kind: make for make, kind in networks.NETWORKS.items()}.values()
ON_MAIN = [networks.split_and_concat, networks.residual_on_an_accumulator]


@pytest.mark.parametrize(
    ("make", "target"), [*((make, FINN_PLUS) for make in ONE_FOR_EACH_LAYER), *((make, FINN_MAIN) for make in ON_MAIN)]
)
def test_no_layer_is_free_and_none_needs_the_shapes_of_its_streams(make, target):
    model = close_model(hardware(networks.network(make), target=target))
    names = [node.name for node in model.graph.node if "finn" in node.domain]
    found = estimate_resources(model, "xczu7ev-ffvc1156-2-e")
    assert list(found) == names and all(each["LUT"] > 0 for each in found.values())
    bare = ModelWrapper(model.model, make_deepcopy=True)
    del bare.graph.value_info[:]
    assert estimate_resources(bare, "xczu7ev-ffvc1156-2-e") == found


def layer(kind, attributes, inputs, outputs):
    return RECORDS.get(kind, UnknownLayer)(kind, kind, kind, "rtl", attributes, tuple(inputs), tuple(outputs))


def test_a_transposition_holds_its_image():
    stream = Tensor("x", (1, 1024, 1024), "INT8")
    shuffle = layer("InnerShuffle", {"transpose_in_shape": stream.shape, "SIMD": 1}, [stream], [stream])
    assert shuffle.resources(PYNQ.fabric).bram == 1024


@pytest.mark.parametrize(("bits", "dsps"), [(4, 2 * 6), (8, 4 * 6)])
def test_the_pes_of_an_rtl_mvau_share_dsps(bits, dsps):
    weights = Tensor("w", (12, 8), f"INT{bits}", ir.tensor([-3, 3]))
    ports = [Tensor("x", (1, 12), f"UINT{bits}"), weights], [Tensor("y", (1, 8), "INT20")]
    assert layer("MVAU", {"MW": 12, "MH": 8, "PE": 8, "SIMD": 6}, *ports).resources(ZCU104.fabric).dsp == dsps


def test_fifos_converters_and_dmas_are_counted():
    x, y, z = (Tensor(name, (1, 64), "INT8") for name in "xyz")
    first = layer("Reshape", {"PE": 8, "outFIFODepths": [1024]}, [x], [y])
    second = layer("Reshape", {"PE": 1, "inFIFODepths": [2000]}, [y], [z])
    for target in (FINN_PLUS, FINN_MAIN):
        usage = usage_of(Design((first, second)), PYNQ, target)
        assert usage.fifos.bram == 4 + 1 and usage.converters.lut > 20
        assert usage.shell == Resources(lut=7000, bram=3) and usage.total.bram == 8


@pytest.mark.parametrize(
    ("used", "doubts", "word", "why"),
    [
        (Resources(lut=37_000, bram=224, dsp=176), {}, "yes", ""),
        (Resources(lut=38_000), {}, "tight", "71% of the LUT, and above 70%"),
        (Resources(bram=280), {}, "tight", "100% of the BRAM_18K"),
        (Resources(lut=60_000, dsp=440), {}, "no", "113% of the LUT and 200% of the DSP"),
        (Resources(lut=30_000), {"reasoned": ("layer",)}, "tight", "only reasoned"),
        (Resources(lut=30_000), {"has_sized_fifos": False}, "tight", "not sized"),
        (Resources(lut=100), {"unknown": ("layer",)}, "unknown", "no formula for layer"),
        (Resources(lut=100), {"fpga": Fpga("xczu19eg-ffvc1760-2-i")}, "unknown", "totals"),
    ],
)
def test_the_verdict(used, doubts, word, why):
    plain = {"fpga": PYNQ, "reasoned": (), "unknown": (), "has_sized_fifos": True}
    fit = Usage(layers={"layer": used}, fifos=NOTHING, converters=NOTHING, shell=NOTHING, **plain | doubts).fit
    assert fit.word == word and why in fit.why and fit.fits is {"yes": True, "no": False}.get(word)


@pytest.mark.finn
def test_the_boards_are_finns():
    from finn.util.basic import get_dsp_block, part_map

    from qonnx_ext.finn import boards

    assert part_map.keys() <= BOARDS.keys()
    for fpga in map(fpga_of_board, part_map):
        assert fpga == boards.fpga_of_board(fpga.board) and fpga.capacity
        blocks = {"SERIES_7": "DSP48E1", "ULTRASCALE": "DSP48E2", "VERSAL": "DSP58"}
        assert blocks[fpga.fabric.family.name] == get_dsp_block(fpga.part)


@pytest.mark.parametrize(
    ("inputs", "channels", "bits", "kinds", "in_0_2"),
    [
        (36, 16, 4, [], []),
        (288, 64, 4, ["Thresholding"], []),  # so that the MVAU can be in RTL
        (36, 16, 8, ["Thresholding"], ["Requant"]),
        (288, 64, 8, ["Requant"], ["Requant"]),
    ],
)
def test_the_plan_quantizes_in_the_cheapest_way(inputs, channels, bits, kinds, in_0_2):
    g = Graph()
    x = g.op("Add", g.dense(g.quant(g.input(1, inputs), bits=bits), channels, bits=bits), g.normal(channels))
    model = g.model(g.dense(g.act(x, 0.26, bits=bits), 2))
    for by_bits, between in ((False, kinds), (True, in_0_2)):
        made = [node.op_type for node in layers(hardware(model, chooses_by_bits=by_bits))]
        assert made == ["MVAU", *between, "MVAU"]
