"""The random choices inside a block: quantizers, weights, activations and windows."""

import numpy as np

from tests.helpers.checks import ROUNDING_MODES
from tests.helpers.simulation.traced_graph import DoesNotFit, TracedGraph


class RandomParts(TracedGraph):
    def __init__(self, seed):
        super().__init__(seed, is_exact=seed % 3 != 0)
        self.opset = self.pick(11, 13, 13, 17, 18)
        self.style = self.pick(*["Quant"] * 6, "binary", "QDQ" if self.opset >= 13 else "Quant")

    def size(self, x):
        return max(float(np.abs(self.values[x][:2]).max()), 2.0**-4)

    def per_channel(self, x):
        return tuple(size if axis == 1 else 1 for axis, size in enumerate(self.shape(x)))

    def scale(self, size):
        size = np.maximum(size, 2.0**-6)
        scale = 2.0 ** np.rint(np.log2(size)) if self.is_exact else size * self.random.uniform(0.7, 1.4, np.shape(size))
        if self.style != "QDQ" and self.chance(0.04):
            return scale * self.random.choice([-1, 1], np.shape(size))
        return scale

    def offsets(self, *shape, size=1.0):
        data = self.normal(*shape)
        return np.rint(data * 4) / 4 * 2.0 ** np.rint(np.log2(size)) if self.is_exact else data * size

    def bias(self, width):
        """As a list of operands, which may be empty."""
        return [self.offsets(width)] if self.chance(0.4) else []

    def quantize(self, x, signed=None):
        scale_shape = self.per_channel(x) if self.chance(0.08) else ()
        if self.style == "QDQ":
            dtype, middle = self.pick((np.int8, 0), (np.uint8, 128))
            return self._qdq(x, (middle + self.random.integers(-20, 20, scale_shape)).astype(dtype))
        return self._quant(x, scale_shape, self.chance(0.6) if signed is None else signed)

    def random_weights(self, *shape, axis):
        data = self.normal(*shape)
        if self.chance(0.15) and shape[axis] > 1:
            np.moveaxis(data, axis, 0)[self.random.integers(shape[axis])] = 0  # a dead channel
        scale_shape = [size if index == axis else 1 for index, size in enumerate(shape)] if self.chance(0.45) else ()
        if self.style == "QDQ":
            return self._qdq(self.constant(data), np.zeros(scale_shape, np.int8))
        return self._quant(self.constant(data), scale_shape, self.chance(0.9))

    def normalize(self, x):
        if self.chance(0.55):
            return x
        channels, size = self.shape(x)[1], self.size(x) / 4
        gamma = self.offsets(channels) if self.chance(0.5) else np.abs(self.offsets(channels)) + 0.25
        beta, mean = self.offsets(channels, size=size), self.offsets(channels, size=size)
        return self.op(
            "BatchNormalization", x, gamma, beta, mean, 4.0 ** self.random.integers(0, 2, channels), epsilon=0.0
        )

    def activate(self, x):
        x, kind = self.normalize(x), self.pick(*["none", "Relu"] * 5, "LeakyRelu", "Clip", "PRelu", "SiLU", "pooled")
        if kind == "Relu":
            return self.quantize(self.op(kind, x), signed=None if self.style == "binary" else False)
        if kind == "LeakyRelu":
            x = self.op(kind, x, alpha=0.125)
        elif kind == "Clip":
            x = self.op(kind, x, 0.0, 6.0)
        elif kind == "PRelu":
            x = self.op(kind, x, self.offsets(*self.per_channel(x)[1:]))
        elif kind == "SiLU":
            x = self.op("Mul", x, self.op("Sigmoid", x, rounds=True))
        elif kind == "pooled" and len(self.shape(x)) > 2:
            x = self.op("MaxPool", self.op("Relu", x), **self.pool_window(x))
        return self.quantize(x)

    def conv_window(self, x):
        kernel = np.minimum(self._per_axis(x, 1, 2, 3, 3), np.add(self.shape(x)[2:], 2)).tolist()
        window = {"kernel_shape": kernel, "strides": self._per_axis(x, 1, 1, 1, 2, 2, 3)}
        if self.chance(0.2):
            window["dilations"] = self._per_axis(x, 1, 2, 2)
        return self._padded(x, window)

    def pool_window(self, x):
        kernel = np.minimum(self._per_axis(x, 2, 2, 3), self.shape(x)[2:]).tolist()
        window = self._padded(x, {"kernel_shape": kernel, "strides": self._per_axis(x, 1, 2, 2, 2, 3)})
        if not window.keys() & {"pads", "auto_pad"} and _skips_no_pixel(window) and self.chance(0.4):
            window["ceil_mode"] = 1
        return window

    def _per_axis(self, x, *choices):
        axes = len(self.shape(x)) - 2
        if axes == 0:
            raise DoesNotFit
        return [self.pick(*choices)] * axes if self.chance(0.6) else [self.pick(*choices) for _ in range(axes)]

    def _padded(self, x, window):
        kernel, style = window["kernel_shape"], self.pick("none", "none", "even", "even", "uneven", "auto")
        if style == "even":
            window["pads"] = [size // 2 for size in kernel] * 2
        elif style == "uneven":
            window["pads"] = [int(self.random.integers(size)) for size in kernel * 2]
        elif style == "auto" and "dilations" not in window and _skips_no_pixel(window):
            window["auto_pad"] = self.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        padded = self.shape(x)[2:] + np.reshape(window.get("pads", [0, 0]), (2, -1)).sum(axis=0)
        if (padded <= np.subtract(kernel, 1) * window.get("dilations", 1)).any():
            raise DoesNotFit
        return window

    def _spread(self, scale_shape):
        return 2.0 ** self.random.integers(-1, 1, scale_shape)

    def _qdq(self, x, zero_point):
        scale = np.float32(self.scale(self.size(x) / 64 * self._spread(np.shape(zero_point))))
        if scale.size == 1:
            return self.qdq(x, scale.reshape(()), zero_point.reshape(()))
        return self.qdq(x, scale.ravel(), zero_point.ravel(), axis=int(np.argmax(scale.shape)))

    def _quant(self, x, scale_shape, signed):
        if self.chance(0.75 if self.style == "binary" else 0.03):
            return self.bipolar(x, self.scale(self._spread(scale_shape)))
        bits = self.pick(1, 2, 2, 2, 3, 3, 4, 4, 4, 5, 8)
        largest_level = 2 ** (bits - 1) if signed else 2**bits
        scale = self.scale(self.size(x) * self._spread(scale_shape) / largest_level)
        has_zero_point, narrow = bits > 1 and self.chance(0.1), bits > 1 and self.chance(0.35)
        zero_point = np.float32(self.random.integers(-1, 3, self.pick((), scale_shape))) if has_zero_point else 0
        return self.quant(x, scale, zero_point, bits, signed, narrow, self.pick(*["ROUND"] * 7, *ROUNDING_MODES))


def _skips_no_pixel(window):
    return np.less_equal(window["strides"], window["kernel_shape"]).all()
