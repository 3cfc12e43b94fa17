"""Layers that take one channels-last image: windows, pools, padding, cropping and upsampling."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import Shape, attribute, input_of, produced_by, shape_of
from qonnx_ext.hardware.layers.window import Axis, SlidingWindow
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.lowering.images import NO_PADS, repetitions
from qonnx_ext.lowering.products import is_zero_insertion
from qonnx_ext.lowering.views import numbered
from qonnx_ext.ops.movement import move_data
from qonnx_ext.ops.windows import Window, constant_padding, keeps_axes, pool_shift, pooled_axes


def im2col(planner: Planner, node: ir.Node) -> Choice:
    image = _image(node)
    if attribute(node, "pad_value", 0):
        raise Refusal("FINN pads with zeros only")
    # The order of a depthwise window suits only the layer that it is made for.
    is_depthwise = bool(attribute(node, "depthwise") and planner.sole_reader(node.outputs[0], "MatMul"))
    return Choice([window_layers(planner, image, _window_of(node), is_depthwise)], planner.role_for(image))


def window_layers(planner: Planner, image: ir.Value, window: Window, is_depthwise: bool) -> ir.Value:
    """Add the padding, the crop and the ConvolutionInputGenerator that give a vector for each position of a window."""
    image = padding_layer(planner, image, window.pads)
    _, height, width, channels = shape_of(image)
    settings = zip((height, width), window.kernel, window.strides, window.dilations)
    rows, columns = (Axis(*setting).workable() for setting in settings)
    image = crop_layer(planner, image, (0, 0), (rows.size, columns.size))
    geometry = SlidingWindow(rows, columns, channels, is_depthwise)
    if geometry.kernel == (rows.stride, columns.stride) == (1, 1):
        return image
    foldings = [(simd, is_parallel) for simd in (1, channels) for is_parallel in (False, True)]
    if not any(geometry.works(*folding) for folding in foldings):
        raise Refusal("FINN generates no sliding window for so few pixels and channels")
    return planner.layer(
        "ConvolutionInputGenerator",
        [image],
        (1, rows.outputs, columns.outputs, math.prod(geometry.kernel) * channels),
        ConvKernelDim=list(geometry.kernel),
        IFMChannels=channels,
        IFMDim=[rows.size, columns.size],
        OFMDim=[rows.outputs, columns.outputs],
        Stride=[rows.stride, columns.stride],
        Dilation=[rows.dilation, columns.dilation],
        SIMD=channels,
        depthwise=int(is_depthwise),
        is1D=int(1 in (rows.size, columns.size)),
    )


def pool_layer(
    planner: Planner, windows: ir.Value, kernel: Shape, shape: Shape, function: str, shift: int = 0
) -> ir.Value:
    """Add a Pool of depthwise windows. FINN's QuantAvgPool is a sum and a shift, so it serves as a plain sum too."""
    sizes = {"Channels": shape[3], "KernelSize": list(kernel), "OutImgDims": list(shape[1:3])}
    return planner.layer("Pool", [windows], shape, PE=1, Function=function, Size=shift, **sizes)


def max_pool(planner: Planner, node: ir.Node) -> Choice:
    image, shape = _image(node), shape_of(node.outputs[0])
    bounds, window = planner.comparable_integers(image), _window_of(node)
    if any(window.pads) and bounds.min < 0:
        raise Refusal("it pads signed values, and FINN pads with zeros only")
    size = shape_of(image)[1:3]
    tiles = window.kernel == window.strides and not any(window.pads) and not np.mod(size, window.kernel).any()
    is_signal = size[1] == 1 and bounds.bits > 1
    is_square = size[0] == size[1] > 1 and window.kernel[0] == window.kernel[1]
    if planner.has("StreamingMaxPool") and tiles and (is_signal or is_square):
        sizes = {"ImgDim": list(size), "PoolDim": list(window.kernel), "NumChannels": shape[3]}
        return Choice([planner.layer("StreamingMaxPool", [image], shape, PE=1, **sizes)])
    windows = window_layers(planner, image, window, is_depthwise=True)
    return Choice([pool_layer(planner, windows, window.kernel, shape, "MaxPool")])


def truncating_pool(planner: Planner, node: ir.Node) -> Choice:
    if attribute(node, "data_layout") != "NHWC":
        raise Refusal("it is not channels-last")
    image, kernel, stride = _image(node), attribute(node, "kernel"), attribute(node, "stride")
    planner.integers(image)
    window, shift = Window((kernel, kernel), (stride, stride), (1, 1), NO_PADS), pool_shift(node)
    windows = window_layers(planner, image, window, is_depthwise=True)
    return Choice([pool_layer(planner, windows, window.kernel, shape_of(node.outputs[0]), "QuantAvgPool", shift)])


def global_sum(planner: Planner, node: ir.Node) -> Choice:
    image, shape = _image(node), shape_of(node.outputs[0])
    planner.integers(image)
    if pooled_axes(node) != (1, 2) or not keeps_axes(node):
        raise Refusal("it does not sum over all pixels")
    _, height, width, channels = shape_of(image)
    if height == width:  # this layer reads `height` squared pixels, whatever the width
        sizes = {"NumChannels": channels, "numInputVectors": [1, height, width]}
        return Choice([planner.layer("GlobalAccPool", [image], shape, PE=1, **sizes)])
    windows = window_layers(planner, image, Window((height, width), (1, 1), (1, 1), NO_PADS), is_depthwise=True)
    return Choice([pool_layer(planner, windows, (height, width), shape, "QuantAvgPool")])


def pad(planner: Planner, node: ir.Node) -> Choice:
    image = _image(node)
    amounts, fill = constant_padding(node)
    if fill or attribute(node, "mode", "constant") != "constant" or amounts[:, [0, 3]].any() or (amounts < 0).any():
        raise Refusal("FINN pads only the pixels of an image, and only with zeros")
    return Choice([padding_layer(planner, image, tuple(amounts[:, 1:3].reshape(-1).tolist()))], planner.role_for(image))


def crop(planner: Planner, node: ir.Node) -> Choice:
    image, shape = _image(node), shape_of(node.outputs[0])
    positions = numbered(shape_of(image))
    taken = move_data(node, positions)[0]
    _, top, left, _ = (int(index) for index in np.unravel_index(taken.flat[0], positions.shape))
    if not np.array_equal(taken, positions[:, top : top + shape[1], left : left + shape[2]]):
        raise Refusal("it does not cut a rectangle out of an image")
    return Choice([crop_layer(planner, image, (top, left), shape[1:3])], planner.role_for(image, on_integers=Role.LINK))


def upsample(planner: Planner, node: ir.Node) -> Choice:
    image, shape = _image(node), shape_of(node.outputs[0])
    role, (_, height, width, channels) = planner.role_for(image), shape_of(image)
    factors = repetitions(node)
    if (factors[0], factors[3]) != (1, 1):
        raise Refusal("it does not repeat whole pixels")
    if shape == shape_of(image):
        return Choice([image], role)
    if planner.target.upsamples_any_image:
        sizes = {"HI": height, "WI": width, "HO": shape[1], "WO": shape[2], "SIMD": 1}
    elif (height, shape[1]) == (width, shape[2]) or (shape[2] == 1 and height > 1):
        sizes = {"IFMDim": height, "OFMDim": shape[1], "DimMode": int(shape[2] == 1)}
    else:
        raise Refusal("this FINN upsamples only signals, and square images by one factor", Cause.NEWER_FINN)
    return Choice([planner.layer("UpsampleNearestNeighbour", [image], shape, NumChannels=channels, **sizes)], role)


def zero_insertion(planner: Planner, node: ir.Node) -> Choice:
    """Make one FMPadding_Pixel of three nodes: the ConvTranspose that lowering writes, and the Transposes around it."""
    source, output = input_of(node), node.outputs[0]
    planner.integers(source)
    before, after = produced_by(source, "Transpose"), planner.sole_reader(output, "Transpose")
    if not is_zero_insertion(node) or before is None or after is None:
        raise Refusal("FINN has no layer for it")
    image = _image(before)
    _, height, width, channels = shape_of(image)
    sizes = {"ImgDim": [height, width], "Stride": list(attribute(node, "strides")), "NumChannels": channels}
    spaced = planner.layer("FMPadding_Pixel", [image], shape_of(after.outputs[0]), SIMD=channels, **sizes)
    planner.choices[before], planner.choices[after] = Choice([None]), Choice([spaced])
    planner.refusals.pop(before, None)
    return Choice([None])


def _window_of(node: ir.Node) -> Window:
    """Read the window of an Im2Col or a MaxPoolNHWC, which name their attributes differently."""
    names = ("kernel_size", "stride", "pad_amount") if node.op_type == "Im2Col" else ("kernel_shape", "strides", "pads")
    kernel, strides, pads = (tuple(attribute(node, name, ())) for name in names)
    return Window(kernel, strides or (1, 1), tuple(attribute(node, "dilations", (1, 1))), pads or NO_PADS)


def _image(node: ir.Node) -> ir.Value:
    """Return the node's input, or refuse unless that is one image."""
    image = input_of(node)
    if len(shape_of(image)) != 4 or shape_of(image)[0] != 1:
        raise Refusal("it does not read one channels-last image")
    return image


def padding_layer(planner: Planner, image: ir.Value, pads: Shape) -> ir.Value:
    if not any(pads):
        return image
    _, height, width, channels = shape_of(image)
    shape = (1, height + pads[0] + pads[2], width + pads[1] + pads[3], channels)
    sizes = {"ImgDim": [height, width], "Padding": list(pads), "NumChannels": channels}
    return planner.layer("FMPadding", [image], shape, SIMD=channels, **sizes)


def crop_layer(planner: Planner, image: ir.Value, corner: Shape, size: Shape) -> ir.Value:
    _, height, width, channels = shape_of(image)
    if size == (height, width):
        return image
    (top, left), (rows, columns) = corner, size
    margins = {"CropNorth": top, "CropWest": left, "CropSouth": height - top - rows, "CropEast": width - left - columns}
    sizes = {"ImgDim": [height, width], "NumChannels": channels, "numInputVectors": [1]}
    # The RTL takes the first word behind a gap even if its two registers are full, and loses it.
    shape = (1, *size, channels)
    return planner.layer("Crop", [image], shape, SIMD=1, preferred_impl_style="hls", **sizes, **margins)
