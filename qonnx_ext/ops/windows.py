"""The windows of convolutions and pools, the axes of reductions, and the amounts of padding."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    Shape,
    attribute,
    constant_of,
    has_constant_parameters,
    input_of,
    optional_input,
    shape_of,
)


@dataclass(frozen=True)
class Window:
    """A sliding window with explicit padding: all begins, then all ends, as in ONNX."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Shape

    @classmethod
    def of(cls, node: ir.Node) -> Window:
        """Read the window of a Conv or pool. `auto_pad` and `ceil_mode` become padding."""
        inputs, outputs = (np.array(shape_of(value)[2:]) for value in (input_of(node), node.outputs[0]))
        kernel = np.array(attribute(node, "kernel_shape") or shape_of(input_of(node, 1))[2:])
        strides, dilations = (np.array(attribute(node, name, [1] * len(kernel))) for name in ("strides", "dilations"))
        needed = np.maximum((outputs - 1) * strides + (kernel - 1) * dilations + 1 - inputs, 0)
        begins, ends = np.reshape(attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1))
        if (auto_pad := attribute(node, "auto_pad", "NOTSET")).startswith("SAME"):
            begins = (needed + (auto_pad == "SAME_LOWER")) // 2
        pads = np.append(begins, np.maximum(ends, needed - begins))
        return cls(*(tuple(array.tolist()) for array in (kernel, strides, dilations, pads)))

    @property
    def attributes(self) -> dict[str, Any]:
        fields = {"kernel_shape": self.kernel, "strides": self.strides, "dilations": self.dilations, "pads": self.pads}
        return {name: list(sizes) for name, sizes in fields.items()}

    def inputs_per_output(self, image: Shape) -> np.ndarray:
        """Count the elements of each window that lie inside the image."""
        counts = []
        for axis, size in enumerate(image):
            taps = np.arange(self.kernel[axis]) * self.dilations[axis]
            before, after = self.pads[axis], self.pads[axis + len(image)]
            positions = np.arange(-before, size + after - taps[-1], self.strides[axis])[:, None] + taps
            counts.append(((positions >= 0) & (positions < size)).sum(axis=1))
        return functools.reduce(np.multiply.outer, counts)


def pooled_axes(node: ir.Node) -> Shape:
    """Return the axes over which a pool or reduction combines elements."""
    rank = len(shape_of(input_of(node)))
    if not node.op_type.startswith("Reduce"):
        return tuple(range(2, rank))
    given = optional_input(node, 1)
    axes = attribute(node, "axes", ()) if given is None else constant_of(given)
    if axes is None:
        raise Refusal("its axes are computed at run time")
    if len(axes) == 0 and not attribute(node, "noop_with_empty_axes", 0):
        return tuple(range(rank))
    return tuple(sorted({int(axis) % rank for axis in axes}))


def keeps_axes(node: ir.Node) -> bool:
    return bool(attribute(node, "keepdims", 1))


def constant_padding(node: ir.Node) -> tuple[np.ndarray, float]:
    """Return a constant Pad's amounts before and after each axis, as `[2, rank]`, and its value."""
    pads, fill, axes = (constant_of(optional_input(node, position)) for position in (1, 2, 3))
    if not has_constant_parameters(node):
        raise Refusal("its pads are computed at run time")
    amounts = np.zeros((2, len(shape_of(input_of(node)))), int)
    amounts[:, slice(None) if axes is None else axes] = np.reshape(attribute(node, "pads", pads), (2, -1))
    return amounts, float(attribute(node, "value", 0.0) if fill is None else fill.item())


def zero_padding(node: ir.Node) -> Shape | None:
    """Return a Pad's amounts as those of a 2D window, if it only puts zeros around a channels-first image."""
    if attribute(node, "mode", "constant") != "constant" or not has_constant_parameters(node):
        return None
    amounts, fill = constant_padding(node)
    if fill or amounts[:, :2].any() or (amounts < 0).any() or amounts.shape[1] not in (3, 4):
        return None
    return tuple(np.pad(amounts[:, 2:], ((0, 0), (0, 4 - amounts.shape[1]))).reshape(-1).tolist())


def pool_sum_bits(input_bits: int, taps: int) -> int:
    """Return the width that qonnx and FINN take the sums of a QuantAvgPool2d to have."""
    return ((2**input_bits - 1) * taps).bit_length()


def pool_shift(node: ir.Node) -> int:
    """Return by how many bits a QuantAvgPool2d shifts its sums."""
    sum_bits = pool_sum_bits(attribute(node, "ibits"), attribute(node, "kernel") ** 2)
    return max(sum_bits - attribute(node, "obits"), 0)


def transposed_conv_size(node: ir.Node) -> np.ndarray:
    """Return the size of a ConvTranspose's image, before `pads` or `output_shape` crop it."""
    image, kernel = (np.array(shape_of(input_of(node, position))[2:]) for position in (0, 1))
    strides, dilations = (attribute(node, name, 1) for name in ("strides", "dilations"))
    return (image - 1) * strides + (kernel - 1) * dilations + 1 + attribute(node, "output_padding", 0)
