"""Designs that are put together from the layers' records, without FINN and without a graph."""

import math
import random

import onnx_ir as ir

from qonnx_ext.hardware import layers  # noqa: F401  (it registers the records)
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.record import RECORDS, Tensor


class Network:
    """Each method adds layers with a random folding, and returns their result. Images are channels-last."""

    def __init__(self, seed=0):
        self.random, self.layers = random.Random(seed), []

    def design(self):
        return Design(tuple(self.layers))

    def input(self, *shape):
        return Tensor(f"input_{self.random.random()}", shape, "UINT4")

    def divisor(self, number):
        return self.random.choice([each for each in range(1, number + 1) if number % each == 0])

    def add(self, op_type, inputs, shapes, **attributes):
        kind, _, style = op_type.rpartition("_")
        name = f"{op_type}_{len(self.layers)}"
        outputs = tuple(Tensor(f"{name}_out{port}", tuple(shape), "UINT4") for port, shape in enumerate(shapes))
        self.layers.append(RECORDS[kind](name, name, kind, style, attributes, tuple(inputs), outputs))
        return outputs if len(outputs) > 1 else outputs[0]

    def constant(self, *shape):
        return Tensor("constant", shape, "INT4", ir.tensor([0]))

    def fork(self, x, count=2):
        return self.add("DuplicateStreams_hls", [x], [x.shape] * count, PE=self.divisor(x.channels))

    def threshold(self, x):
        op_type = self.random.choice(["Thresholding_hls", "Thresholding_rtl"])
        return self.add(op_type, [x, self.constant(1, 15)], [x.shape], PE=self.divisor(x.channels))

    def dense(self, x, channels, style=None):
        style = style or self.random.choice(["hls", "rtl"])
        sizes = {"MW": x.channels, "MH": channels, "SIMD": self.divisor(x.channels), "PE": self.divisor(channels)}
        weights = self.constant(x.channels, channels)
        return self.add(f"MVAU_{style}", [x, weights], [(*x.shape[:-1], channels)], **sizes)

    def product(self, x, weights):
        """Multiply each vector of x by a matrix that is a stream."""
        rows, columns = weights.shape[-2:]
        sizes = {"MW": rows, "MH": columns, "SIMD": self.divisor(rows), "PE": self.divisor(columns)}
        return self.add("MVAU_hls", [x, weights], [(*x.shape[:-1], columns)], mem_mode="dynamic", **sizes)

    def pad(self, x, margins):
        (_, height, width, channels), (top, left, bottom, right) = x.shape, margins
        shape = (1, top + height + bottom, left + width + right, channels)
        sizes = {"ImgDim": (height, width), "Padding": margins, "SIMD": self.divisor(channels)}
        return self.add("FMPadding_rtl", [x], [shape], **sizes)

    def windows(self, x, kernel, stride=(1, 1), dilation=(1, 1), depthwise=0, parallel_window=0, simd=None):
        _, *image, channels = x.shape
        outputs = [(size - (k - 1) * d - 1) // s + 1 for size, k, s, d in zip(image, kernel, stride, dilation)]
        simd = simd or (channels if parallel_window and not depthwise else self.divisor(channels))
        sizes = {"IFMDim": image, "ConvKernelDim": kernel, "Stride": stride, "Dilation": dilation, "SIMD": simd}
        sizes |= {"IFMChannels": channels, "depthwise": depthwise, "parallel_window": parallel_window}
        return self.add("ConvolutionInputGenerator_rtl", [x], [(1, *outputs, math.prod(kernel) * channels)], **sizes)

    def conv(self, x, channels):
        kernel = self.random.choice([(3, 3), (1, 3), (3, 1), (2, 2)])
        dilation = self.random.choice([(1, 1), (1, 1), (2, 2)])
        down, across = ((k - 1) * d for k, d in zip(kernel, dilation))
        padded = self.pad(x, (down // 2, across // 2, down - down // 2, across - across // 2))
        is_parallel = int(self.random.random() < 0.3)
        return self.dense(self.windows(padded, kernel, dilation=dilation, parallel_window=is_parallel), channels)

    def pool(self, x):
        taps = self.windows(x, (2, 2), stride=(2, 2), depthwise=1)
        return self.add("Pool_hls", [taps], [(*taps.shape[:-1], x.channels)], PE=self.layers[-1].simd)

    def upsample(self, x):
        _, height, width, channels = x.shape
        shape = (1, 2 * height, 2 * width, channels)
        return self.add("UpsampleNearestNeighbour_hls", [x], [shape], SIMD=self.divisor(channels))

    def global_pool(self, x):
        return self.add("GlobalAccPool_hls", [x], [(1, 1, 1, x.channels)], PE=self.divisor(x.channels))

    def softmax(self, x):
        return self.add("HWSoftmax_hls", [x], [x.shape], SIMD=self.divisor(x.channels))

    def transpose(self, x):
        """Swap the rows and the columns of an image."""
        one, height, width, channels = x.shape
        sizes = {"transpose_in_shape": x.shape, "perm": (0, 2, 1, 3), "SIMD": self.divisor(channels)}
        return self.add("OuterShuffle_hls", [x], [(one, width, height, channels)], **sizes)

    def swap_last_axes(self, x):
        *outer, rows, columns = x.shape
        sizes = {"transpose_in_shape": x.shape, "SIMD": self.divisor(math.gcd(rows, columns))}
        return self.add("InnerShuffle_rtl", [x], [(*outer, columns, rows)], **sizes)

    def sum(self, x, other):
        """The other operand may be broadcast."""
        operands = self.random.sample([x, other], 2)
        return self.add("ElementwiseAdd_hls", operands, [x.shape], PE=self.divisor(x.channels))

    def concat(self, parts):
        shape = (*parts[0].shape[:-1], sum(part.channels for part in parts))
        simd = self.divisor(math.gcd(*(part.channels for part in parts)))
        return self.add("StreamingConcat_hls", parts, [shape], SIMD=simd)

    def split(self, x, sizes):
        shapes = [(*x.shape[:-1], size) for size in sizes]
        return self.add("StreamingSplit_hls", [x], shapes, SIMD=self.divisor(math.gcd(*sizes)))

    def block(self, x, nesting):
        """Add random layers that keep the shape, with forks in forks up to this depth."""
        plain = ["conv", "conv", "threshold", "dense", "softmax", "transposes"]
        forked = ["residual", "concat", "split", "squeeze", "u", "crossing", "output", "input", "attention"]
        match self.random.choice(forked if nesting else plain):
            case "conv":
                return self.conv(x, x.channels)
            case "threshold":
                return self.threshold(x)
            case "dense":
                return self.dense(self.dense(x, self.random.choice([1, 3, 10])), x.channels)
            case "softmax":
                return self.softmax(x)
            case "transposes":
                return self.transpose(self.transpose(x))
            case "residual":
                skip, x = self.fork(x)
                return self.sum(self.block(self.block(x, nesting - 1), 0), skip)
            case "concat":
                first, second, third = self.fork(x, 3)
                parts = [first, self.block(second, nesting - 1), self.conv(third, 2)]
                return self.dense(self.concat(self.random.sample(parts, 3)), x.channels)
            case "split" if x.channels > 2:
                first, second = self.split(x, [2, x.channels - 2])
                return self.concat([self.block(second, nesting - 1), first])
            case "squeeze":
                skip, x = self.fork(x)
                return self.sum(skip, self.dense(self.global_pool(x), x.channels))
            case "u" if x.shape[1] % 2 == x.shape[2] % 2 == 0:
                skip, x = self.fork(x)
                return self.sum(self.upsample(self.block(self.pool(x), nesting - 1)), skip)
            case "crossing":  # no nesting of forks and joins makes this
                first, second = self.fork(x)
                (a, b), (c, d) = self.fork(self.block(first, 0)), self.fork(second)
                return self.sum(self.block(self.sum(a, c), 0), self.sum(b, self.block(d, nesting - 1)))
            case "output":
                x, head = self.fork(x)
                self.block(head, nesting - 1)
                return x
            case "input":
                return self.sum(x, self.block(self.input(*x.shape), nesting - 1))
            case _:  # attention within each row
                queries, keys, values = self.fork(x, 3)
                return self.product(self.softmax(self.product(queries, self.swap_last_axes(keys))), values)


def random_design(seed, blocks=2, image=None):
    network = Network(seed)
    height, width = image or network.random.choice([(4, 4), (4, 6), (8, 4), (5, 3)])
    x = network.input(1, height, width, network.random.choice([2, 4, 6]))
    for _ in range(blocks):
        x = network.block(x, nesting=network.random.choice([1, 2]))
    network.threshold(x)
    return network.design()
