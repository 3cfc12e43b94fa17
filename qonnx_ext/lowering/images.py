"""Channels-last images of batch size 1, the only kind that FINN's windowed layers take."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import QONNX_DOMAIN, Shape, attribute, shape_of
from qonnx_ext.lowering.streams import Streams
from qonnx_ext.ops.windows import Window

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)  # the permutations that lead to each layout


def image_shape(value: ir.Value) -> Shape:
    """The carrier shape for a channels-first tensor. A signal becomes an image of width 1."""
    shape = shape_of(value)
    if len(shape) not in (3, 4):
        raise Refusal("FINN has windows of one and two dimensions only")
    if shape[0] != 1:
        raise Refusal(f"it works on a batch of {shape[0]}, and FINN's windows take one image at a time", Cause.BATCH)
    return (1, *(*shape[2:], 1)[:2], shape[1])


def planar(window: Window) -> Window:
    if len(window.kernel) != 1:
        return window
    return Window(
        (*window.kernel, 1), (*window.strides, 1), (*window.dilations, 1), (window.pads[0], 0, window.pads[1], 0)
    )


def window_of(node: ir.Node) -> Window:
    """Of an Im2Col or a MaxPoolNHWC."""
    names = ("kernel_size", "stride", "pad_amount") if node.op_type == "Im2Col" else ("kernel_shape", "strides", "pads")
    kernel, strides, pads = (tuple(attribute(node, name, ())) for name in names)
    return Window(kernel, strides or (1, 1), tuple(attribute(node, "dilations", (1, 1))), pads or (0, 0, 0, 0))


def padded(streams: Streams, image: ir.Value, pads: Shape) -> ir.Value:
    """With zeros around it."""
    _, height, width, channels = shape_of(image)
    shape = (1, height + pads[0] + pads[2], width + pads[1] + pads[3], channels)
    amounts = [0, *pads[:2], 0, 0, *pads[2:], 0]
    if streams.editor.opset < 11:
        return streams.add("Pad", [image], shape, image, pads=amounts)
    return streams.add("Pad", [image, streams.editor.constant(amounts, np.int64)], shape, image)


def sliding_windows(streams: Streams, image: ir.Value, window: Window, result: Shape, depthwise: bool) -> ir.Value:
    """Im2Col: one vector per output pixel, tap by tap."""
    sizes = shape_of(image)[1:3]
    if any(size == 1 and (window.pads[axis] or window.pads[axis + 2]) for axis, size in enumerate(sizes)):
        # Im2Col takes an axis of length 1 for a dummy, and allows it neither a kernel nor padding.
        image, window = padded(streams, image, window.pads), replace(window, pads=(0, 0, 0, 0))
    shape = shape_of(image)
    return streams.add(
        "Im2Col",
        [image],
        (*result[:3], math.prod(window.kernel) * shape[3]),
        image,
        domain=QONNX_DOMAIN,
        kernel_size=list(window.kernel),
        stride=list(window.strides),
        dilations=list(window.dilations),
        pad_amount=list(window.pads),
        input_shape=f"({','.join(map(str, shape))})",
        depthwise=int(depthwise),
    )
