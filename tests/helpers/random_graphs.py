"""A Hypothesis strategy for quantized graphs with forks, joins, shape operators, shared constants and equal axes."""

import math

import numpy as np
from hypothesis import strategies as st

from tests.helpers.builder import QONNX, Graph, along, ints
from tests.helpers.checks import HAS_TRUNC_2, ROUNDING_MODES

_LINEAR_STEPS = 3  # without a quantizer; more could overflow float32's digits, and turn exact ties into noise


@st.composite
def graphs(draw, exact=True):
    """With `exact`, all constants have few binary digits, so float32 computes the graph without rounding."""
    maker = _Maker(draw(st.integers(0, 2**32)), draw(st.sampled_from([11, 13, 17])), exact)
    steps = draw(st.lists(st.tuples(st.sampled_from(_STEPS), st.integers(0, 5)), min_size=1, max_size=7))
    for step, back in steps:
        x = maker.tensors[-1 - max(back - 3, 0) % len(maker.tensors)]
        if maker.depth[x] >= _LINEAR_STEPS:
            x = maker.keep(maker.quantize(x), 0)
        if (result := step(maker, x)) is not None and result not in maker.depth:
            is_quantizer = step in (_Maker.quantize, _Maker.activation, _Maker.qdq, _Maker.requantize)
            maker.keep(result, 0 if is_quantizer else maker.depth[x] + (step is not _Maker.move))
            if not is_quantizer and maker.chance(0.4):
                maker.keep(maker.quantize(result), 0)
    computed = [name for name in maker.tensors if name not in maker.inputs]
    extra = [maker.pick(computed) for _ in range(draw(st.integers(0, 2)))]
    return maker.model(*dict.fromkeys([computed[-1], *extra]))


class _Maker(Graph):
    def __init__(self, seed, opset, exact):
        super().__init__(opset, seed)
        self.exact, self.tensors, self.depth, self.shared = exact, [], {}, {}
        n = self.pick([2, 3, 4])
        x = self.input(*self.pick([(1, n), (n, n), (1, n, n), (1, n, 4), (1, n, n, n), (1, 2, 4, 4), (1, 4, 3, 2)]))
        self.keep(self.quantize(x), 0)
        if self.chance(0.15):
            self.keep(x, 0)

    def keep(self, name, depth):
        self.tensors.append(name)
        self.depth[name] = depth
        return name

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def scales(self, *shape):
        if self.exact:
            return 2.0 ** self.random.integers(-3, 0, shape) * self.pick([1, 1, 1, 1.5])
        return self.random.uniform(0.1, 0.6, shape)

    def offsets(self, *shape):
        return self.random.integers(-8, 9, shape) / 8 if self.exact else self.normal(*shape, size=0.5)

    def parameter_shape(self, shape, per_axis=0.35):
        if not shape or not self.chance(per_axis):
            return self.pick([(), (), (1,)]) if shape else ()
        axes = self.random.integers(len(shape), size=self.pick([1, 1, 1, 2]))
        full = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
        return full[min(axes) :] if self.chance(0.3) else full

    def quantize(self, x, per_axis=0.2, parameters=None):
        if not isinstance(x, str):
            x = self.constant(x)
        shape = self.parameter_shape(self.shape(x), per_axis) if parameters is None else parameters
        scale = self.scales(*shape) * (self.random.choice([-1, 1], shape) if self.chance(0.08) else 1)
        if self.chance(0.1):
            return self.bipolar(x, scale)
        if not shape:
            scale = self.shared.setdefault(float(scale), self.constant(scale))
        zero_point = self.random.integers(-1, 3, self.pick([(), shape])) if self.chance(0.2) else 0
        bits, mode = self.pick([1, 2, 3, 4, 4, 4, 5, 8]), self.pick(["ROUND"] * 5 + ROUNDING_MODES)
        return self.quant(x, scale, zero_point, bits, self.chance(0.7), bits > 1 and self.chance(0.3), mode)

    def qdq(self, x):
        dtype, shape, attributes = self.pick([np.int8, np.uint8]), (), {}
        if self.opset >= 13 and self.chance(0.3):
            attributes["axis"] = int(self.random.integers(-len(self.shape(x)), len(self.shape(x))))
            shape = (self.shape(x)[attributes["axis"]],)
        parameters = self.constant(self.scales(*shape)), self.constant(self.random.integers(0, 9, shape).astype(dtype))
        levels = self.op("QuantizeLinear", x, *parameters, **attributes)
        if self.opset >= 13 and self.chance(0.5):
            levels = self.op("Clip", levels, dtype(self.pick([0, 1])), dtype(self.pick([7, 14, 15])))
        if not shape and self.chance(0.2):
            levels = self.op("Transpose", levels)
        return self.op("DequantizeLinear", levels, *parameters, **attributes)

    def truncate(self, x):
        scale = float(self.scales())
        x, mode = self.quant(x, scale, bits=6), self.pick(["FLOOR", "ROUND"])
        if HAS_TRUNC_2 and self.opset != 11:
            return self.op("Trunc", x, scale, 0, 6, scale * 4, 3, domain=QONNX, rounding_mode=mode, signed=1, narrow=0)
        return self.op("Trunc", x, scale, 0, 6, 4, domain=QONNX, rounding_mode=mode)

    def quantized_weights(self, *shape, output_axis):
        if shape in self.shared and self.chance(0.5):
            return self.shared[shape]
        perm = self.random.permutation(len(shape)) if self.chance(0.4) else np.arange(len(shape))
        stored = tuple(np.array(shape)[np.argsort(perm)].tolist())
        parameters = (
            along(np.empty(shape[output_axis]), perm[output_axis], len(shape)).shape if self.chance(0.4) else None
        )
        weights = self.quantize(self.normal(*stored, size=0.6), 0.15, parameters)
        self.shared[shape] = (
            weights if list(perm) == sorted(perm) else self.op("Transpose", weights, perm=perm.tolist())
        )
        return self.shared[shape]

    def product(self, x):
        shape, width = self.shape(x), self.pick([1, 2, 3, 4])
        if len(shape) == 2 and self.chance(0.5):
            flipped = self.chance(0.5)
            weights = self.quantized_weights(*(shape[1], width)[:: -1 if flipped else 1], output_axis=int(not flipped))
            bias = [self.offsets(width)] * self.chance(0.7)
            return self.op(
                "Gemm", x, weights, *bias, transB=int(flipped), alpha=self.pick([1.0, 0.5]), beta=self.pick([1.0, 2.0])
            )
        if len(shape) > 1 and self.chance(0.15):
            return self.op("MatMul", self.quantized_weights(width, shape[-2], output_axis=0), x)
        if len(shape) > 1 and self.depth[x] == 0 and self.chance(0.15):
            perm = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            return self.op("MatMul", x, self.op("Transpose", self.quantize(x), perm=perm))
        return self.op("MatMul", x, self.quantized_weights(shape[-1], width, output_axis=1))

    def convolve(self, x):
        shape = self.shape(x)
        if len(shape) not in (3, 4) or math.prod(shape) > 300:
            return self.product(x)
        group = self.pick([1, 1, shape[1], 2 - shape[1] % 2])
        width, axes = group * self.pick([1, 1, 2]), len(shape) - 2
        kernel = [int(self.random.integers(1, min(size, 3) + 1)) for size in shape[2:]]
        pads = [int(self.random.integers(k)) for k in kernel * 2] if self.chance(0.6) else [0] * 2 * axes
        attributes = {"group": group, "pads": pads, "strides": [self.pick([1, 1, 2]) for _ in kernel]}
        bias = [self.pick([self.constant, self.quantize])(self.offsets(width))] if self.chance(0.4) else []
        if self.chance(0.2):
            weights = self.quantized_weights(shape[1], width // group, *kernel, output_axis=1)
            return self.op("ConvTranspose", x, weights, *bias, **attributes)
        return self.op(
            "Conv", x, self.quantized_weights(width, shape[1] // group, *kernel, output_axis=0), *bias, **attributes
        )

    def arithmetic(self, x):
        shape = self.parameter_shape(self.shape(x), 0.6)
        op_type = self.pick(["Add", "Sub", "Mul", "Div", "BatchNormalization", "Neg"])
        if op_type == "BatchNormalization" and len(self.shape(x)) > 1:
            gamma, beta, mean = (self.offsets(self.shape(x)[1]) for _ in range(3))
            return self.op(op_type, x, gamma, beta, mean, 4.0 ** self.random.integers(0, 2, len(beta)), epsilon=0.0)
        if op_type in ("Neg", "BatchNormalization"):
            return self.op("Neg", x)
        if op_type == "Div":
            return self.op("Div", x, self.random.choice([-2, 1, 2, 4], shape).astype(float))
        constant = self.pick([self.constant, self.constant, self.quantize])(self.offsets(*shape))
        return self.op(op_type, *self.pick([(x, constant), (constant, x)]))

    def activation(self, x):
        op = self.op
        makers = [
            lambda: op("Relu", x),
            lambda: op("Relu", x),
            lambda: op("LeakyRelu", x, alpha=0.125),
            lambda: op("PRelu", x, self.offsets(*self.parameter_shape(self.shape(x), 0.7))),
            lambda: op("Clip", x, self.pick([0.0, -1.0]), 1.5),
            lambda: op("Abs", x),
            lambda: op("Mul", x, x),
            lambda: op("Mul", x, op("HardSigmoid", x, alpha=0.25)),
            lambda: op(self.pick(["Tanh", "Sigmoid", "Selu"]), x),
            lambda: op("Mul", op("Sigmoid", x), x),
        ]
        index = self.random.integers(len(makers))
        result = makers[index]()
        if index < 5 and self.chance(0.4):
            self.keep(result, self.depth[x] + 1)
            result = self.pick([self.move, self.pool, self.concat])(result) or result
        # These functions saturate, where the last digit decides a directed rounding.
        return self.quant(result, self.scales(), bits=4) if index >= 8 else self.quantize(result)

    def bare_activation(self, x):
        """With no quantizer behind it."""
        makers = [
            lambda: self.op("Relu", x),
            lambda: self.op("LeakyRelu", x, alpha=0.125),
            lambda: self.op("PRelu", x, self.offsets(*self.parameter_shape(self.shape(x), 0.7))),
            lambda: self.op("Clip", x, self.pick([0.0, -1.0]), 1.5),
            lambda: self.op(self.pick(["Max", "Min"]), x, self.offsets(*self.parameter_shape(self.shape(x), 0.7))),
            lambda: self.op("Abs", x),
            lambda: self.op("HardSigmoid", x, alpha=0.25),
        ]
        result = self.keep(self.pick(makers)(), self.depth[x] + 1)
        return self.pick([self.join, self.pool, self.concat, self.move])(result)

    def requantize(self, x):
        """Two quantizers in a row, with a change of sign or a move between."""
        x = self.keep(self.quantize(x), 0) if self.depth[x] else x
        for step in self.random.permutation([self.arithmetic, self.move, self.pool])[: self.pick([0, 1, 2])]:
            x = step(x) or x
            self.depth.setdefault(x, 1)
        return self.quantize(x)

    def move(self, x):
        shape = self.shape(x)
        axis = int(self.random.integers(len(shape)))
        kind = self.pick(
            ["Transpose", "Transpose", "Reshape", "Flatten", "Unsqueeze", "Slice", "Gather", "Split", "Pad", "Resize"]
        )
        if kind == "Transpose":
            return self.op(kind, x, perm=self.random.permutation(len(shape)).tolist() if self.chance(0.8) else None)
        if kind == "Reshape":
            return self.op(kind, x, ints(*self.random.permutation(shape)))
        if kind == "Flatten":
            return self.op(kind, x, axis=axis)
        if kind == "Unsqueeze" and len(shape) < 5:
            return self.op(kind, x, ints(axis)) if self.opset >= 13 else self.op(kind, x, axes=[axis])
        if kind == "Slice" and shape[axis] > 1:
            return self.op(kind, x, *map(ints, self.pick([(1, 9, axis, 1), (0, 9, axis, 2), (-1, -9, axis, -1)])))
        if kind == "Gather":
            return self.op(kind, x, self.random.integers(shape[axis], size=self.pick([1, 2, 3])), axis=axis)
        if kind == "Split" and shape[axis] % 2 == 0:
            first, second = self.op(kind, x, axis=axis, outputs=2)
            self.keep(first, self.depth[x])
            return second
        if kind == "Pad" and math.prod(shape) < 100:
            pads = np.zeros((2, len(shape)), np.int64)
            pads[self.pick([0, 1]), axis] = 1
            return self.op(
                kind, x, pads.reshape(-1), *[0.5] * self.chance(0.2), mode=self.pick(["constant", "constant", "edge"])
            )
        if kind == "Resize" and len(shape) == 4 and math.prod(shape) < 100:
            return self.op(kind, x, [], [1, 1, 2, self.pick([1, 2])], mode="nearest")
        return self.op("Identity", x)

    def pool(self, x):
        shape = self.shape(x)
        axes = [axis for axis, size in enumerate(shape) if size in (2, 4) and self.chance(0.6)]
        if axes and len(axes) < len(shape) and self.chance(0.3):
            return self.op(self.pick(["ReduceMean", "ReduceMax"]), x, axes=axes, keepdims=int(self.chance(0.5)))
        if len(shape) not in (3, 4) or min(shape[2:]) < 2:
            return None
        if set(shape[2:]) <= {2, 4} and self.chance(0.3):
            return self.op(self.pick(["GlobalAveragePool", "GlobalMaxPool"]), x)
        count = len(shape) - 2
        attributes = {"kernel_shape": [2] * count, "strides": [self.pick([1, 2])] * count}
        attributes |= self.pick(
            [{}, {}, {"pads": [1] * 2 * count}, {"pads": [0] * count + [1] * count}, {"ceil_mode": 1}]
        )
        if self.chance(0.6):
            return self.op("MaxPool", x, **attributes)
        return self.op("AveragePool", x, count_include_pad=int("pads" in attributes and self.chance(0.5)), **attributes)

    def sibling(self, x):
        """A tensor of the same shape: an earlier one, or a new branch."""
        earlier = [t for t in self.tensors if self.shape(t) == self.shape(x) and self.depth[t] <= self.depth[x]]
        if self.chance(0.5):
            return self.pick(earlier)
        source = self.pick(earlier)
        return self.quantize(self.op("MatMul", source, self.quantized_weights(*self.shape(x)[-1:] * 2, output_axis=1)))

    def join(self, x):
        op_type = self.pick(["Add", "Add", "Sub", "Mul"] if self.depth[x] == 0 else ["Add", "Sub"])
        other = self.sibling(x)
        if self.chance(0.15):
            other = self.op("ReduceMax", other, axes=[int(self.random.integers(len(self.shape(x))))])
        return self.op(op_type, *self.pick([(x, other), (other, x)]))

    def concat(self, x):
        if math.prod(self.shape(x)) > 200:
            return None
        operands = [x, *(self.sibling(x) for _ in range(self.pick([1, 1, 2])))][:: self.pick([1, -1])]
        return self.op("Concat", *operands, axis=self.pick([min(1, len(self.shape(x)) - 1)] * 2 + [-1, 0]))


_STEPS = [
    *(_Maker.convolve, _Maker.convolve, _Maker.product, _Maker.quantize, _Maker.activation, _Maker.arithmetic),
    *(_Maker.move, _Maker.move, _Maker.pool, _Maker.join, _Maker.join, _Maker.concat, _Maker.qdq, _Maker.truncate),
    *(_Maker.bare_activation, _Maker.requantize),
]
