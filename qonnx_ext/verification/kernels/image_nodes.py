"""Runs qonnx's operators on channels-last images."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute
from qonnx_ext.verification.kernels.by_onnxruntime import onnxruntime_kernel, require_sane_size
from qonnx_ext.verification.kernels.by_registry import registry_kernel
from qonnx_ext.verification.kernels.common import Kernel, required


def padded(node: ir.Node, image: np.ndarray, amounts: Sequence[int], value: float = 0) -> np.ndarray:
    """Pad a batch of channels-last images at the top, left, bottom and right."""
    top, left, bottom, right = amounts
    batch, height, width, channels = image.shape
    shape = (batch, top + height + bottom, left + width + right, channels)
    require_sane_size(node, shape)
    result = np.full(shape, value, image.dtype)
    result[:, top : top + height, left : left + width] = image
    return result


def sliding_windows(
    node: ir.Node, image: np.ndarray, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> np.ndarray:
    """Give each output pixel its window, row by row, with the channels innermost."""
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    room = [size - span for size, span in zip(image.shape[1:-1], spans, strict=True)]
    if min(*kernel, *stride, *dilation) < 1 or min(room) < 0:
        raise ValueError("its kernel, stride and dilation must be positive, and fit the image")
    pixels = (len(image), room[0] // stride[0] + 1, room[1] // stride[1] + 1)
    shape = (*pixels, *kernel, image.shape[-1])
    require_sane_size(node, shape)
    image = np.ascontiguousarray(image)
    frame, row, column, channel = image.strides
    strides = (frame, row * stride[0], column * stride[1], row * dilation[0], column * dilation[1], channel)
    return np.ndarray(shape, image.dtype, image, strides=strides).reshape(*pixels, -1)


def im2col(node: ir.Node) -> Kernel:
    """Make the kernel of an Im2Col."""
    kernel, stride = required(node, "kernel_size"), required(node, "stride")
    dilation = attribute(node, "dilations", (1, 1))
    amounts, value = attribute(node, "pad_amount", (0, 0, 0, 0)), attribute(node, "pad_value", 0)
    by_qonnx = functools.cache(lambda: registry_kernel(node))

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        if len(operands[0]) > 1:  # qonnx mixes the images of a batch, and that is what a user would get
            return by_qonnx()(operands)
        return [sliding_windows(node, padded(node, operands[0], amounts, value), kernel, stride, dilation)]

    return run


def channels_last(node: ir.Node) -> Kernel:
    """Run MaxPoolNHWC, and qonnx's channels-last Conv, MaxPool and BatchNormalization, by the standard operators."""
    inner = onnxruntime_kernel(node, node.op_type.removesuffix("NHWC"))
    images = 2 if node.op_type == "Conv" else 1  # its weights are channels-last too

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        channels_first = [np.moveaxis(data, -1, 1) for data in operands[:images]]
        results = inner([*channels_first, *operands[images:]])
        return [np.ascontiguousarray(np.moveaxis(data, 1, -1)) for data in results]

    return run


def quant_avg_pool(node: ir.Node) -> Kernel:
    """Sum each window, and shift the sum right so that the largest possible one fits the output's bits."""
    size, stride = required(node, "kernel"), required(node, "stride")
    largest_sum = (2 ** required(node, "ibits") - 1) * size**2
    shift = max(largest_sum.bit_length() - required(node, "obits"), 0)
    axis = -1 if attribute(node, "data_layout") == "NHWC" else 1

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        image = np.moveaxis(operands[0], axis, -1)
        windows = sliding_windows(node, image, (size, size), (stride, stride), (1, 1))
        sums = windows.reshape(*windows.shape[:3], size**2, -1).sum(axis=3, dtype=np.float64)
        return [np.moveaxis(np.floor(np.rint(sums) / 2**shift), -1, axis).astype(np.float32, order="C")]

    return run
