"""The verifier's kernels for FINN's layers, against standard operators and against FINN's own Python."""

import copy

import numpy as np
import pytest
from onnx import helper
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext import verify
from qonnx_ext.finn import upstream
from qonnx_ext.finn.placeholders import put_placeholders
from qonnx_ext.graph.values import HARDWARE_DOMAIN
from qonnx_ext.verification.program import Program
from qonnx_ext.verification.stacking import StackedProgram
from tests.helpers.builder import Graph, ints
from tests.helpers.checks import assert_outputs, samples
from tests.helpers.verifier import outputs

RANDOM = np.random.default_rng(0)
IMAGE, PIXELS = (1, 4, 6, 3), {"numInputVectors": [1, 4, 6]}
TYPES = {"inputDataType": "INT4", "outputDataType": "INT16"}
STEPS = np.sort(RANDOM.integers(-40, 40, (3, 15)))


def whole(*shape, low=-8, high=8):
    return RANDOM.integers(low, high, shape).astype(np.float32)


def layer(op_type, shape=IMAGE, result=IMAGE, constants=(), datatype="INT4", inputs=1, outputs=1, **attributes):
    g = Graph()
    streams = [g.input(*shape, datatype=datatype) for _ in range(inputs)]
    constants = [np.float32(data) for data in constants]
    settings = {"domain": HARDWARE_DOMAIN, "backend": "fpgadataflow", "shape": result, "outputs": outputs}
    results = g.op(op_type, *streams, *constants, **settings, **attributes)
    return g.model(*np.atleast_1d(results).tolist())


def mvau(weights, *steps, datatype="INT4", **attributes):
    types = TYPES | {"inputDataType": datatype, "weightDataType": datatype}
    settings = {"MW": 3, "MH": 3, "noActivation": 0 if steps else 1} | PIXELS | types | attributes
    return layer("MVAU", constants=[weights, *steps], datatype=datatype, **settings)


def vvau(*steps, **attributes):
    settings = {"Dim": [4, 6], "Channels": 3, "Kernel": [2, 1], "weightDataType": "INT4"} | TYPES | attributes
    return layer(
        "VVAU", (1, 4, 6, 6), constants=[whole(3, 1, 2, 1), *steps], noActivation=0 if steps else 1, **settings
    )


def max_pool(size, kernel, result, **attributes):
    settings = {"ImgDim": size, "PoolDim": kernel, "NumChannels": 3, "dataType": "INT4"} | attributes
    return layer("StreamingMaxPool", (1, *size, 3), (1, *result, 3), **settings)


def pool(function, **attributes):
    settings = {"Channels": 3, "KernelSize": [2, 2], "OutImgDims": [4, 6], "InputDataType": "INT4"}
    return layer(
        "Pool",
        (1, 4, 6, 12),
        Function=function,
        OutputDataType="INT6" if function == "AccPool" else "INT4",
        **settings,
        **attributes,
    )


def elementwise(name, constant, kind="INT16"):
    shapes = {"lhs_shape": IMAGE, "rhs_shape": constant.shape, "out_shape": IMAGE}
    return layer(f"Elementwise{name}", constants=[constant], lhs_dtype="INT4", rhs_dtype=kind, out_dtype=kind, **shapes)


CHANNELS = {"NumChannels": 3} | PIXELS | TYPES
MARGINS = {"CropNorth": 1, "CropWest": 2, "CropSouth": 0, "CropEast": 3}
LAYERS = {
    "MVAU": mvau(whole(3, 3)),
    "MVAU with thresholds": mvau(whole(3, 3), STEPS, ActVal=-8),
    "MVAU to bipolar": mvau(whole(3, 3), STEPS[:, 7:8], outputDataType="BIPOLAR"),
    "bipolar MVAU": mvau(np.sign(whole(3, 3) + 0.5), datatype="BIPOLAR"),
    "XNOR MVAU": mvau(whole(3, 3, low=0, high=2), datatype="BINARY", binaryXnorMode=1),
    "VVAU": vvau(PE=3),
    "VVAU by channel with thresholds": vvau(STEPS, PE=1, ActVal=-8),
    "Thresholding": layer("Thresholding", constants=[STEPS / 5], ActVal=-8, **CHANNELS),
    "Thresholding to bipolar": layer("Thresholding", constants=[[[1]]], **CHANNELS | {"outputDataType": "BIPOLAR"}),
    "Requant": layer("Requant", constants=[[0.5, 1.3, 3], [0.25]], narrow=1, **CHANNELS | {"outputDataType": "INT4"}),
    "window": layer(
        "ConvolutionInputGenerator",
        result=(1, 2, 2, 18),
        **{"ConvKernelDim": [2, 3], "IFMChannels": 3, "IFMDim": [4, 6], "Stride": [1, 2], "Dilation": [2, 1]} | TYPES,
    ),
    "FMPadding": layer("FMPadding", result=(1, 5, 11, 3), ImgDim=[4, 6], NumChannels=3, Padding=[1, 2, 0, 3]),
    "FMPadding_Pixel": layer("FMPadding_Pixel", result=(1, 7, 16, 3), ImgDim=[4, 6], NumChannels=3, Stride=[2, 3]),
    "MaxPool": pool("MaxPool"),
    "AccPool": pool("AccPool"),
    "QuantAvgPool": pool("QuantAvgPool", Size=2),
    "StreamingMaxPool": max_pool((4, 6), (2, 2), (2, 3)),
    "StreamingMaxPool of a signal": max_pool((7, 1), (3, 1), (2, 1)),
    "StreamingMaxPool, rounding up": max_pool((7, 1), (3, 1), (3, 1), CeilMode=1),
    "GlobalAccPool": layer("GlobalAccPool", result=(1, 1, 1, 3), **CHANNELS),
    "DuplicateStreams": layer("DuplicateStreams", outputs=2, **CHANNELS),
    "AddStreams": layer("AddStreams", inputs=2, **CHANNELS),
    "StreamingEltwise": layer("StreamingEltwise", inputs=2, eltwiseOp="Sub", **CHANNELS),
    "ChannelwiseOp": layer("ChannelwiseOp", constants=[whole(3)], Func="mul", **CHANNELS),
    **{f"Elementwise{name}": elementwise(name, whole(6, 1)) for name in ("Add", "Sub", "Mul", "Max")},
    "ElementwiseMul by floats": elementwise("Mul", whole(3) / 3, "FLOAT32"),
    "StreamingConcat": layer("StreamingConcat", result=(1, 4, 6, 6), inputs=2, ChannelsPerStream=[3, 3], **PIXELS),
    "StreamingSplit": layer("StreamingSplit", (1, 4, 6, 6), outputs=2, ChannelsPerStream=[3, 3], **PIXELS),
    "Lookup": layer("Lookup", (1, 4, 6), constants=[whole(8, 3)], datatype="UINT3", InputShape=[1, 4, 6]),
    "Shuffle": layer("Shuffle", result=(1, 3, 24), transpose_in_shape=[1, 24, 3], perm=[0, 2, 1], out_shape=[1, 3, 24]),
    "InnerShuffle": layer("InnerShuffle", result=(1, 4, 3, 6), in_shape=IMAGE, transpose_in_shape=IMAGE),
    "OuterShuffle": layer(
        "OuterShuffle", result=(1, 6, 12), transpose_in_shape=IMAGE, perm=[0, 2, 1, 3], out_shape=[1, 6, 12]
    ),
    "Reshape": layer("Reshape", result=(1, 72), out_shape=[1, 72]),
    "Upsample": layer("UpsampleNearestNeighbour", result=(1, 8, 18, 3), HI=4, WI=6, HO=8, WO=18, NumChannels=3),
    "Upsample on main": layer(
        "UpsampleNearestNeighbour", (1, 2, 2, 3), (1, 6, 6, 3), IFMDim=2, OFMDim=6, NumChannels=3
    ),
    "Crop": layer("Crop", result=(1, 3, 1, 3), ImgDim=[4, 6], NumChannels=3, numInputVectors=[1], **MARGINS),
    "LabelSelect": layer("LabelSelect", (1, 24), (1, 5), Labels=24, K=5),
    "HWSoftmax": layer("HWSoftmax", ifm_dim=IMAGE),
}


@pytest.fixture
def without_tools():
    with put_placeholders():
        yield


@pytest.mark.finn
@pytest.mark.skipif(not upstream.is_installed(), reason="FINN is not installed")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_computes_what_finns_python_computes(name, without_tools):
    model = LAYERS[name]
    graph, (node,), (sample,) = model.graph, model.graph.node, samples(model, 1)
    try:
        operator = getCustomOp(node)
        for key in {"Function", "HI", "OFMDim"}.intersection(found.name for found in node.attribute):
            operator.get_nodeattr(key)
    except Exception:  # qonnx raises a bare one
        pytest.skip("this FINN has no such layer, or not in this form")
    context = {value.name: np.zeros(model.get_tensor_shape(value.name), np.float32) for value in graph.output}
    context |= {tensor.name: model.get_initializer(tensor.name) for tensor in graph.initializer}
    context |= {value.name: x.astype(np.int64) if name == "Lookup" else x for value, x in zip(graph.input, sample)}
    operator.execute_node(context, graph)
    assert_outputs(outputs(model, sample), [np.float32(context[value.name]) for value in graph.output])


@pytest.mark.parametrize("name", LAYERS)
def test_a_stream_has_no_shape(name):
    model, (sample,) = LAYERS[name], samples(LAYERS[name], 1)
    assert_outputs(outputs(model, [x.reshape(-1) for x in sample]), outputs(model, sample), exact=True)


def test_an_inner_shuffle_gives_the_shape_of_the_reshape_that_it_has_taken_on():
    g = Graph()
    standard = g.model(g.op("Reshape", g.op("Transpose", g.input(*IMAGE), perm=[0, 1, 3, 2]), ints(1, 12, 1, 6)))
    assert verify(standard, layer("InnerShuffle", result=(1, 12, 1, 6), datatype=None, in_shape=IMAGE), samples=2)


def test_layer_norm_equals_the_standard_operator():
    g = Graph(opset=17)
    standard = g.model(g.op("LayerNormalization", g.input(*IMAGE), np.ones(3), epsilon=1e-3))
    assert verify(standard, layer("LayerNorm", datatype=None, ifm_dim=IMAGE, epsilon=1e-3), samples=8)
    assert verify(standard, layer("LayerNorm", datatype=None, ifm_dim=IMAGE, epsilon=1e-5), samples=8).problems


def test_integers_stay_exact_past_2_to_the_24_from_layer_to_layer():
    g = Graph()
    hardware = {"domain": HARDWARE_DOMAIN, "shape": (1, 1), "outputDataType": "INT32", "inputDataType": "INT32"}
    weights = np.float32([[2**20], [1]])
    x = g.op("MVAU", g.input(1, 2), weights, MW=2, MH=1, noActivation=1, weightDataType="INT32", **hardware)
    shapes = {f"{side}_shape": [1, 1] for side in ("lhs", "rhs", "out")}
    model = g.model(g.op("ElementwiseSub", x, np.float32([[2**30]]), **shapes, **hardware))
    assert outputs(model, [np.float32([[2**10, 3]])])[0].tolist() == [[3]]


def with_attributes(model, **attributes):
    changed = copy.deepcopy(model)
    node = changed.graph.node[-1]
    kept = [found for found in node.attribute if found.name not in attributes]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*entry) for entry in attributes.items())])
    return changed


@pytest.mark.parametrize(
    ("name", "attribute", "enough", "too_narrow"),
    [
        ("MVAU", "accDataType", "INT9", "INT6"),
        ("MVAU", "outputDataType", "INT9", "UINT9"),
        ("MVAU", "weightDataType", "INT5", "INT2"),
        ("MVAU", "inputDataType", "INT5", "INT3"),
        ("MVAU with thresholds", "accDataType", "INT9", "INT6"),
        ("MVAU with thresholds", "outputDataType", "INT4", "INT3"),
        ("VVAU by channel with thresholds", "accDataType", "INT9", "INT5"),
        ("QuantAvgPool", "AccumBits", 6, 5),
        ("AccPool", "OutputDataType", "INT6", "INT5"),
        ("ElementwiseAdd", "out_dtype", "INT5", "INT4"),
        ("ElementwiseAdd", "rhs_dtype", "INT4", "UINT4"),
        ("StreamingConcat", "inputDataTypes", ["INT4", "INT4"], ["INT4", "INT3"]),
        ("Lookup", "EmbeddingType", "INT4", "INT3"),
        ("DuplicateStreams", "inputDataType", "INT4", "UINT4"),
    ],
)
def test_a_layer_is_held_to_its_own_datatypes(name, attribute, enough, too_narrow):
    model = LAYERS[name]
    assert verify(model, with_attributes(model, **{attribute: enough}), samples=8)
    report = verify(model, with_attributes(model, **{attribute: too_narrow}), samples=8)
    assert report.problems and report.output_error > 0.01


def test_a_sum_that_overflows_wraps_around_and_the_attribute_is_named():
    narrow = mvau(np.diag([3, 1, 1]), accDataType="INT4")
    assert outputs(narrow, [np.full(IMAGE, 3, np.float32)])[0][0, 0, 0].tolist() == [-7, 3, 3]
    assert "MVAU node 'mvau0' has the accDataType INT4" in str(verify(mvau(np.diag([3, 1, 1])), narrow))


@pytest.mark.parametrize("name", LAYERS)
def test_a_stack_of_frames_gives_what_each_frame_gives(name):
    program, frames = Program(LAYERS[name]), samples(LAYERS[name], 4)
    wanted = [np.stack(column) for column in zip(*(program.run(frame).outputs for frame in frames))]
    stacked, stacks = StackedProgram(program), [np.stack(column) for column in zip(*frames)]
    for _ in ("frame by frame", "in one call"):
        assert_outputs(stacked.run(stacks).outputs, wanted, exact=True)


@pytest.mark.parametrize("form", ["fused", "Thresholding", "Requant"])
def test_each_layer_that_rounds_is_a_quantizer(form):
    """The reference meets a noisy tie in every other value. Hardware rounds all those up, and then sums them."""
    weights = whole(16, 16)
    g = Graph()
    sums = g.op("MatMul", g.op("Mul", g.input(1, 16, datatype="INT3"), 0.3), weights)
    reference = g.model(g.op("ReduceSum", g.quant(sums, 0.6, bits=8), ints(1)))

    def hardware(bias):
        g = Graph()
        layer = {"domain": HARDWARE_DOMAIN, "inputDataType": "INT3", "outputDataType": "INT8", "ActVal": -128}
        matrix = {"MW": 16, "MH": 16, "weightDataType": "INT4"} | layer
        x, steps = g.input(1, 16, datatype="INT3"), np.float32([2 * np.arange(-127, 128) - 1 - bias])
        if form == "fused":
            x = g.op("MVAU", x, weights, steps, **matrix)
        else:
            x = g.op("MVAU", x, weights, noActivation=1, **matrix | {"outputDataType": "INT12"})
            layer["inputDataType"] = "INT12"
            x = g.op(form, x, *([steps] if form == "Thresholding" else [[0.5], [bias / 2]]), NumChannels=16, **layer)
        return g.model(g.op("Mul", g.op("ReduceSum", x, ints(1)), 0.6))

    report = verify(reference, hardware(0), samples=8)
    assert report and report.noise_flips
    assert verify(reference, hardware(1), samples=8).problems
