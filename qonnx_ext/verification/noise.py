"""How far float32 rounding may have moved each value of one run. Exact arithmetic has no noise at all."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute, datatype_of, is_constant, is_op
from qonnx_ext.ops import elementwise
from qonnx_ext.ops.arrays import is_whole
from qonnx_ext.ops.layers import LAYERS_AND_GEMM
from qonnx_ext.ops.movement import is_movement
from qonnx_ext.ops.qdq import is_qdq
from qonnx_ext.ops.ranges import EXACT_IN_FLOAT32, Range
from qonnx_ext.verification.program import Program, Trace
from qonnx_ext.verification.sites import Site

EPSILON = np.float32(2**-22)  # per operation: two units in the last place

_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_SELECTING = (
    *("Relu", "Clip", "Max", "Min", "Abs", "Neg", "Floor", "Ceil", "Round", "Sign", "Concat", "Pad", "Where", "Cast"),
    *("MaxPool", "GlobalMaxPool", "MaxPoolNHWC", "ReduceMax", "ReduceMin", "Im2Col", "MultiThreshold", "FloatQuant"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "QuantAvgPool2d", "Dropout"),
)
_RELATIVE = ("LeakyRelu", "PRelu", "Sqrt", "Exp", "Pow", "Reciprocal", "Sum")
_SUMS = ("AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum")
_NONE = np.zeros((), np.float32)


class Noise:
    """Bounds are worked out on demand, and only as far back as the sites whose levels both models agree on."""

    def __init__(self, program: Program, trace: Trace, sites: Mapping[ir.Value, Site], agreed: Container[ir.Value]):
        self._program, self._trace, self._sites, self._agreed = program, trace, sites, agreed
        self._known: dict[ir.Value, np.ndarray] = {}

    def __contains__(self, value: object) -> bool:
        return value in self._known or value in self._agreed

    def of(self, value: ir.Value) -> np.ndarray:
        for node in self._program.upstream([value], stop=self):
            for output, bound in zip(node.outputs, self._through(node)):
                self._known[output] = np.where(
                    np.isfinite(self._trace[output]), np.nan_to_num(bound, nan=np.inf), _NONE
                )
        if value in self._agreed:
            return self._of_dequantizing(self._sites[value])
        if value not in self._program.varying and _is_computed(value) and not _is_short(data := self._trace[value]):
            return 8 * EPSILON * np.abs(data).max(initial=0)
        return self._known.get(value, _NONE)

    def outputs_in_reach(self, site: Site) -> tuple[np.ndarray, np.ndarray]:
        """What the site would give at either end of its input's noise."""
        quantizer = site.quantizer
        if quantizer is None:
            output, spread = self._trace[site.value], self._spread(site.node, self._input_noise(site.node))[0]
            return output - spread, output + spread
        x, step, zero_point = self._trace[quantizer.source], quantizer.step, quantizer.input_zero_point
        own = EPSILON * (np.abs(x) + np.abs(zero_point * step))
        if _is_short(step):
            steps = x / step
            own = np.where(
                (steps.astype(np.float64) * step == x) & (steps + zero_point - zero_point == steps), _NONE, own
            )
        reach = (self.of(quantizer.source) + own).astype(x.dtype)
        return quantizer(x - reach), quantizer(x + reach)

    def _of_dequantizing(self, site: Site) -> np.ndarray:
        is_exact = _is_short(site.unit) and is_whole(site.zero_point)
        return _NONE if is_exact else EPSILON * np.abs(self._trace[site.value])

    def _input_noise(self, node: ir.Node) -> list[np.ndarray]:
        return [self.of(value) for value in self._program.reads[node]]

    def _through(self, node: ir.Node) -> list[np.ndarray]:
        outputs = [self._trace[value] for value in node.outputs]
        if (site := self._sites.get(node.outputs[0])) is not None:
            low, high = self.outputs_in_reach(site)
            return [np.abs(high - low) + self._of_dequantizing(site)]
        operands, noise = [self._trace[value] for value in self._program.reads[node]], self._input_noise(node)
        is_noisy = any(bound.any() for bound in noise)
        if Range.of_datatype(datatype_of(node.outputs[0])) and not is_noisy:
            return [_NONE] * len(outputs)
        if is_movement(node) or is_qdq(node) or is_op(node, *_SELECTING):
            return self._spread(node, noise)
        if outputs[0].dtype.kind != "f":
            return self._shaken(node, noise)
        if is_op(node, *LAYERS_AND_GEMM):
            return [self._of_layer(node, operands, noise)]
        result = np.abs(outputs[0])
        if is_op(node, *_ARITHMETIC):
            return [self._spread(node, noise)[0] + self._of_arithmetic(node, operands, is_noisy)]
        if is_op(node, *_SUMS):
            return [self._spread(node, noise)[0] + self._of_sum(node, operands, is_noisy)]
        # Any other operator may be as far off as if its inputs had been rounded once more.
        noise = [
            bound + EPSILON * np.abs(x) if value in self._program.varying and x.dtype.kind == "f" else bound
            for value, x, bound in zip(self._program.reads[node], operands, noise)
        ]
        if is_op(node, "BatchNormalization"):
            offsets = [0 * operands[0], np.abs(operands[1]), np.abs(operands[2]), -np.abs(operands[3]), operands[4]]
            return [self._spread(node, noise)[0] + EPSILON * (result + self._program.call(node, offsets)[0])]
        if is_op(node, *elementwise.OP_TYPES, *_RELATIVE):
            return [self._spread(node, noise)[0] + EPSILON * (result + (node.op_type not in _RELATIVE))]
        return [
            2 * bound.max(initial=0) + 4 * EPSILON * np.abs(output).max(initial=0)
            if output.dtype.kind == "f"
            else bound
            for bound, output in zip(self._shaken(node, noise), outputs)
        ]

    def _spread(
        self, node: ir.Node, noise: Sequence[np.ndarray], signs: np.random.Generator | None = None
    ) -> list[np.ndarray]:
        """The change in the outputs when each input in turn is moved by its noise, up and down."""
        operands = [self._trace[value] for value in self._program.reads[node]]
        outputs = [self._trace[value].astype(np.float32) for value in node.outputs]
        total = [_NONE] * len(outputs)
        for position, (x, bound) in enumerate(zip(operands, noise)):
            if not bound.any():
                continue
            if x.dtype.kind != "f" and not (
                position == 0 and (is_movement(node) or is_op(node, "Cast") or is_qdq(node))
            ):
                return [np.full(output.shape, np.inf, np.float32) for output in outputs]  # an index or condition
            shift = bound if signs is None else bound * signs.choice([-1, 1], x.shape)
            moved = [_like(x, x.astype(np.float64) + sign * shift) for sign in (1, -1)]
            results = [self._program.call(node, [*operands[:position], y, *operands[position + 1 :]]) for y in moved]
            for index, output in enumerate(outputs):
                changes = [np.abs(r[index] - output) if r[index].shape == output.shape else np.inf for r in results]
                total[index] = total[index] + np.maximum(changes[0], changes[1])
        return total

    def _shaken(self, node: ir.Node, noise: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For operators such as Softmax and ArgMax, which ignore a shift of all their inputs alike."""
        signs = np.random.default_rng(0)
        trials = [self._spread(node, noise, signs) for _ in range(8)]
        return [np.max(bounds, axis=0) for bounds in zip(*trials)]

    def _of_arithmetic(self, node: ir.Node, operands: Sequence[np.ndarray], is_noisy: bool) -> np.ndarray:
        """A constant with many digits is itself a rounded value."""
        result = self._trace[node.outputs[0]]
        constants = [x for value, x in zip(self._program.reads[node], operands) if value not in self._program.varying]
        if rounded := [x for x in constants if not _is_short(x) and not is_whole(x)]:
            return EPSILON * (np.abs(result) + np.abs(rounded[0]) * (node.op_type in ("Add", "Sub")))
        is_exact = not is_noisy and _ARITHMETIC[node.op_type](*(x.astype(np.float64) for x in operands)) == result
        return np.where(is_exact, _NONE, EPSILON * np.abs(result))

    def _of_sum(self, node: ir.Node, operands: Sequence[np.ndarray], is_noisy: bool) -> np.ndarray:
        x, output = operands[0], self._trace[node.outputs[0]]
        count = math.prod(attribute(node, "kernel_shape", [x.size // max(output.size, 1)]))
        divides_exactly = node.op_type == "ReduceSum" or (
            _is_short(np.float32(1) / np.float32(count)) and not any(attribute(node, "pads", ()))
        )
        if not is_noisy and divides_exactly and np.abs(x).max(initial=0) * count < EXACT_IN_FLOAT32 * _grid(x):
            return _NONE
        return EPSILON * math.sqrt(count) * self._program.call(node, [np.abs(x), *operands[1:]])[0]

    def _of_layer(self, node: ir.Node, operands: Sequence[np.ndarray], noise: Sequence[np.ndarray]) -> np.ndarray:
        x, weights, *bias = operands
        alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)

        def layer(a: np.ndarray, b: np.ndarray, c: Sequence[np.ndarray] = ()) -> np.ndarray:
            third = [_like(old, np.sign(alpha * beta) * c[0] if c else 0 * old) for old in bias]
            return np.abs(self._program.call(node, [_like(x, a), _like(weights, b), *third])[0])

        magnitude = layer(np.abs(x), np.abs(weights), [np.abs(b) for b in bias])
        if not any(bound.any() for bound in noise):
            grid = min([_grid(x) * _grid(weights) * _grid(np.float32(alpha)), *(_grid(b * beta) for b in bias)])
            if magnitude.max(initial=0) < EXACT_IN_FLOAT32 * grid:
                return _NONE
        terms = x.shape[-1] if node.op_type in ("MatMul", "Gemm") else weights.size // len(weights)
        total = EPSILON * max(2, terms**0.25 / 2) * magnitude
        # Errors of different elements are independent, so their squares add. A last rounding is counted above.
        for position, bound in enumerate(noise[:2]):
            if (bound > EPSILON * np.abs(operands[position])).any():
                squares = [np.square(x), np.square(weights)]
                squares[position] = np.square(bound / bound.max())
                total = total + 2 * bound.max() * np.sqrt(layer(squares[0], squares[1]) * abs(alpha))
        return total + (layer(0 * x, weights, noise[2:]) if bias and noise[2].any() else _NONE)


def _is_computed(constant: ir.Value) -> bool:
    """From quantized constants by arithmetic, which the other model may have done in another order."""
    node = constant.producer()
    is_arithmetic = is_op(node, *LAYERS_AND_GEMM, *_ARITHMETIC, *_SUMS, "BatchNormalization")
    return is_arithmetic and not is_constant(constant) and constant.dtype == ir.DataType.FLOAT


def _like(template: np.ndarray, data: np.ndarray) -> np.ndarray:
    if template.dtype.kind in "iu":
        data = np.clip(data, np.iinfo(template.dtype).min, np.iinfo(template.dtype).max)
    return np.broadcast_to(data, template.shape).astype(template.dtype)


def _is_short(data: np.ndarray | np.floating) -> bool:
    """Whether these have so few binary digits that multiplying levels by them is exact."""
    return is_whole(np.frexp(data)[0] * 2**8)


def _grid(data: np.ndarray | np.floating) -> float:
    """The largest power of two of which all values are multiples."""
    fractions, exponents = np.frexp(np.asarray(data)[np.asarray(data) != 0])
    digits = (np.nan_to_num(fractions.astype(np.float64)) * 2**53).astype(np.int64)
    return float(np.ldexp((digits & -digits).astype(np.float64), exponents - 53).min(initial=np.inf))
