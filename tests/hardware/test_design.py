"""The Design that is read from a graph, and the folding rules of FINN main on it."""

import pytest

from qonnx_ext.graph.values import attribute, set_attributes
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.folding import hold_to_constraints, units_of
from qonnx_ext.hardware.record import UnknownLayer
from qonnx_ext.targets import FINN_MAIN, FINN_PLUS
from tests.helpers import networks
from tests.helpers.builder import Graph
from tests.helpers.plans import hardware, layers


def two_dense_layers():
    g = Graph()
    return hardware(g.model(g.dense(g.act(g.batchnorm(g.dense(g.quant(g.input(1, 12)), 8)), bits=3), 2)))


def test_streams_have_the_widths_and_the_depths_of_their_ports():
    editor = two_dense_layers()
    first, second = layers(editor)
    set_attributes(first, {"SIMD": 3, "PE": 4, "outFIFODepths": [5]})
    set_attributes(second, {"SIMD": 2, "inFIFODepths": [32]})
    entering, between, leaving = Design.of(editor.graph).streams
    assert (entering.writer, entering.reader.width, entering.tensor.shape) == (None, 3 * 4, (1, 12))
    assert (between.writer.width, between.reader.width, between.depth) == (4 * 3, 2 * 3, 32)
    assert (between.tensor.datatype, leaving.writer.layer, leaving.reader) == ("UINT3", 1, None)


def test_a_folding_is_tried_without_a_change_to_the_node():
    editor = two_dense_layers()
    layer = Design.of(editor.graph).layers[0]
    assert (layer.folded({"SIMD": 6, "PE": 2}).cycles(), layer.cycles()) == (8 + 9, 96 + 9)  # with a restart
    assert attribute(layers(editor)[0], "SIMD") == 1


def test_a_layer_without_a_record_is_read_but_not_folded():
    editor = two_dense_layers()
    layers(editor)[0].op_type = "MyLayer_rtl"
    design = Design.of(editor.graph)
    unknown = design.layers[0]
    assert isinstance(unknown, UnknownLayer) and (unknown.kind, unknown.style) == ("MyLayer", "rtl")
    assert [unit.layer.kind for unit in units_of(design)] == ["MVAU"]
    assert design.streams[1].writer.width is None


@pytest.mark.parametrize(("target", "simd"), [(FINN_PLUS, 8), (FINN_MAIN, 4)])
def test_on_finn_main_simd_divides_the_channels_of_a_flattened_image(target, simd):
    g = Graph()
    editor = hardware(g.model(g.dense(g.op("Flatten", networks.stem(g, channels=4)), 1)), target=target)
    set_attributes(layers(editor)[-1], {"SIMD": 8})
    changes = hold_to_constraints(editor, target)
    assert attribute(layers(editor)[-1], "SIMD") == simd
    assert any("flattened image" in change for change in changes) == (target is FINN_MAIN)


def test_on_finn_main_an_input_of_a_concat_that_is_unlike_the_first_arrives_whole():
    g = Graph()
    x = networks.stem(g)
    joined = g.op("Concat", g.quant(g.conv(x, 2)), g.quant(g.conv(x, 6)), axis=1)
    editor = hardware(g.model(g.conv(joined, 2)), target=FINN_MAIN)
    (change,) = hold_to_constraints(editor, FINN_MAIN)
    (pass_through,) = layers(editor, "ChannelwiseOp")
    assert attribute(pass_through, "PE") == 6 and "Concat of unequal widths" in change
    assert not hold_to_constraints(editor, FINN_MAIN)


def test_on_finn_main_a_concat_and_an_upsampler_move_whole_pixels():
    g = Graph()
    x = g.op("Resize", networks.stem(g), "", [1, 1, 2, 2])
    editor = hardware(g.model(g.conv(g.op("Concat", x, x, axis=1), 2)), target=FINN_MAIN)
    by_kind = {layer.kind: layer for layer in Design.of(editor.graph).layers}
    upsampler, concat = by_kind["UpsampleNearestNeighbour"], by_kind["StreamingConcat"]
    assert upsampler.limits() == concat.limits() == {}
    assert (upsampler.output_elements(0), concat.input_elements(1), concat.output_elements(0)) == (4, 4, 8)
