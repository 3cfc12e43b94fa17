"""Random networks of a few blocks, each from a quantized tensor to a quantized tensor."""

import contextlib
import math

from onnx.shape_inference import InferenceError
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from tests.helpers.builder import QONNX, ints
from tests.helpers.simulation.random_parts import RandomParts
from tests.helpers.simulation.traced_graph import DoesNotFit


class RandomNetwork(RandomParts):
    def __init__(self, seed):
        super().__init__(seed)
        channels, height, width = self.pick(1, 2, 3, 4, 4, 6), self.pick(1, 3, 4, 5, 6, 8), self.pick(2, 4, 5, 6, 7)
        images = [(1, channels, height, width)] * 3 + [(1, channels, width, width)] * 4
        shape = self.pick(*images, *[(1, channels, width + 4)] * 2, (1, channels * width), (1, 3, channels))
        self.tensors = [self.source(shape)]
        blocks = [self.convolution] * 5 + [self.pool, self.join, self.movement] * 2
        blocks += [self.fully_connected, self.transposed_convolution, self.gate, self.requantization]
        blocks += [self.concat, self.split, self.resize, self.pad]
        for _ in range(self.pick(1, 2, 2, 3, 3, 4)):
            self.grow(blocks)
        self.grow([self.last_layer])
        inner = [x for x in self.tensors if x not in self.inputs]
        more = [self.pick(*inner) for _ in range(self.pick(0, 0, 0, 0, 1, 2))]
        self.outputs = list(dict.fromkeys([self.tensors[-1], *more]))

    def grow(self, blocks):
        for _ in range(20):
            with contextlib.suppress(DoesNotFit, InferenceError, Fail, InvalidArgument, RuntimeException):
                self.tensors.append(self.pick(*blocks)(self.tensors[-1]))
                return

    def source(self, shape):
        if self.chance(0.85):
            return self.quantize(self.input(*shape))
        datatype = "BIPOLAR" if self.style == "binary" else self.pick("UINT8", "INT4", "BINARY")
        return self.input(*shape, datatype=datatype)

    def last_layer(self, x):
        x = self.pick(self._conv_sums, self._dense_sums, self._dense_sums)(x)
        x = self.normalize(x) if self.chance(0.7) else self.activate(x)
        if len(self.shape(x)) == 2 and x not in self.rounded and self.chance(0.15):
            return self.op("TopK", x, ints(1), outputs=2)[1]
        return x

    def convolution(self, x):
        return self.activate(self._conv_sums(x))

    def fully_connected(self, x):
        return self.activate(self._dense_sums(x))

    def transposed_convolution(self, x):
        window, channels = self.conv_window(x), self.shape(x)[1]
        window.pop("auto_pad", None)
        if self.chance(0.3):
            window["output_padding"] = [int(self.random.integers(stride)) for stride in window["strides"]]
        group, width = self.pick(1, 1, channels), self.pick(1, 2, 3)
        weights = self.random_weights(channels, width, *window["kernel_shape"], axis=1)
        return self.activate(self.op("ConvTranspose", x, weights, *self.bias(width * group), group=group, **window))

    def pool(self, x):
        window, kind = self.pool_window(x), self.pick(*["MaxPool"] * 3, *["AveragePool"] * 2, "global")
        if kind == "MaxPool":
            return self.op(kind, x, **window)
        if kind == "AveragePool":
            rounds = max(window["kernel_shape"]) > 2
            return self.quantize(self.op(kind, x, rounds=rounds, count_include_pad=self.pick(0, 1, 1), **window))
        if self.chance(0.3):
            return self.op("GlobalMaxPool", x)
        axes, rounds = list(range(2, len(self.shape(x)))), not math.log2(math.prod(self.shape(x)[2:])).is_integer()
        if self.chance(0.6):
            mean = self.op("GlobalAveragePool", x, rounds=rounds)
        elif self.opset >= 18:
            mean = self.op("ReduceMean", x, ints(*axes), rounds=rounds, keepdims=self.pick(0, 1))
        else:
            mean = self.op("ReduceMean", x, axes=axes, rounds=rounds, keepdims=self.pick(0, 1))
        return self.quantize(mean) if self.chance(0.7) else mean

    def join(self, x):
        operands = self._in_either_order(x, self._branch(x))
        return self.activate(self.op(self.pick("Add", "Add", "Add", "Sub", "Mul"), *operands))

    def gate(self, x):
        """Squeeze and excite, or a mask over the pixels."""
        _, channels, *image = self.shape(x)
        if not image:
            raise DoesNotFit
        source, width = (self.op("GlobalMaxPool", x), channels) if self.chance(0.6) else (x, 1)
        gate = self.activate(self.op("Conv", source, self.random_weights(width, channels, *[1] * len(image), axis=0)))
        return self.activate(self.op(self.pick("Mul", "Add"), *self._in_either_order(x, gate)))

    def concat(self, x):
        operands = self._in_either_order(x, *(self._branch(x) for _ in range(self.pick(1, 1, 2))))
        joined = self.op("Concat", *operands, axis=self.pick(1, 1, 1, -1))
        return self.quantize(joined) if self.chance(0.5) else joined

    def split(self, x):
        channels = self.shape(x)[1]
        if channels < 2:
            raise DoesNotFit
        cut = int(self.random.integers(1, channels))
        if self.chance(0.5):
            parts = [self.op("Slice", x, ints(start), ints(end), ints(1)) for start, end in ((0, cut), (cut, channels))]
        elif self.opset >= 13:
            parts = self.op("Split", x, ints(cut, channels - cut), axis=1, outputs=2)
        else:
            parts = self.op("Split", x, split=[cut, channels - cut], axis=1, outputs=2)
        operands = self._in_either_order(parts[0], self._layer_of_the_same_shape(parts[1]))
        return self.quantize(self.op("Concat", *operands, axis=1))

    def movement(self, x):
        shape = self.shape(x)
        rank, kind = len(shape), self.pick("Transpose", "shuffle", "Slice", "DepthToSpace", "SpaceToDepth", "tokens")
        if kind == "Transpose" and rank > 2:
            return self.op(kind, x, perm=[0, *(1 + self.random.permutation(rank - 1)).tolist()])
        if kind == "shuffle" and shape[1] % 2 == 0:
            halves = self.op("Reshape", x, ints(1, 2, shape[1] // 2, *shape[2:]))
            return self.op("Reshape", self.op("Transpose", halves, perm=[0, 2, 1, *range(3, rank + 1)]), ints(*shape))
        if kind == "Slice":
            start, end, step = self.pick((1, 99, 1), (0, 99, 2), (-1, -99, -1))
            return self.op(kind, x, ints(start), ints(end), ints(self.random.integers(1, rank)), ints(step))
        if kind == "DepthToSpace" and rank == 4 and shape[1] % 4 == 0:
            return self.op(kind, x, blocksize=2, mode=self.pick("DCR", "CRD"))
        if kind == "SpaceToDepth" and rank == 4 and shape[2] % 2 == shape[3] % 2 == 0:
            return self.op(kind, x, blocksize=2)
        if kind == "tokens" and rank == 4:
            return self.op("Transpose", self.op("Reshape", x, ints(*shape[:2], -1)), perm=[0, 2, 1])
        raise DoesNotFit

    def requantization(self, x):
        if self.style == "QDQ" or self.chance(0.7):
            return self.activate(x)
        scale, mode = self.scale(self.size(x) / 32), self.pick("FLOOR", "ROUND")
        return self.op("Trunc", self.quant(x, scale, bits=6), scale, 0, 6, 4, domain=QONNX, rounding_mode=mode)

    def resize(self, x):
        if len(self.shape(x)) < 3:
            raise DoesNotFit
        factors = [self.pick(2, 2, 3)] * (len(self.shape(x)) - 2)
        if self.chance(0.3):
            factors[-1] = 1
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"} if self.chance(0.7) else {}
        return self.op("Resize", x, [] if self.opset < 13 else "", [1, 1, *factors], mode="nearest", **options)

    def pad(self, x):
        rank = len(self.shape(x))
        if rank < 3:
            raise DoesNotFit
        pads = self.random.integers(0, 3, (2, rank))
        pads[:, :2] = 0
        return self.op("Pad", x, pads.ravel())

    def _conv_sums(self, x):
        window, channels = self.conv_window(x), self.shape(x)[1]
        group = self.pick(1, 1, 1, channels, math.gcd(channels, 2))
        width = group * self.pick(1, 1, 2) if group > 1 else self.pick(1, 2, 3, 4, 6)
        weights = self.random_weights(width, channels // group, *window["kernel_shape"], axis=0)
        return self.op("Conv", x, weights, *self.bias(width), group=group, **window)

    def _dense_sums(self, x):
        if len(self.shape(x)) > 2 and self.chance(0.7):
            x = self.op("Flatten", x) if self.chance(0.5) else self.op("Reshape", x, ints(1, -1))
        depth, width = self.shape(x)[-1], self.pick(1, 2, 4, 5, 8)
        if len(self.shape(x)) == 2 and self.chance(0.5):
            return self.op("Gemm", x, self.random_weights(width, depth, axis=0), *self.bias(width), transB=1)
        return self.op("MatMul", x, self.random_weights(depth, width, axis=1))

    def _layer_of_the_same_shape(self, x):
        _, channels, *image = self.shape(x)
        if not image:
            return self.activate(self.op("MatMul", x, self.random_weights(channels, channels, axis=1)))
        size, group = self.pick(1, 3), self.pick(1, 1, 1, channels)
        weights = self.random_weights(channels, channels // group, *[size] * len(image), axis=0)
        window = {"kernel_shape": [size] * len(image), "pads": [size // 2] * 2 * len(image)}
        return self.activate(self.op("Conv", x, weights, *self.bias(channels), group=group, **window))

    def _branch(self, x):
        """Another tensor of this shape: an earlier one, a new input, or a layer on an earlier one."""
        earlier = self.pick(*(other for other in self.tensors if self.shape(other) == self.shape(x)))
        if self.chance(0.25):
            return earlier
        return self.source(self.shape(x)) if self.chance(0.2) else self._layer_of_the_same_shape(earlier)

    def _in_either_order(self, *operands):
        return operands if self.chance(0.5) else operands[::-1]
