"""Works out the noise of a run: how far float32 rounding may have moved each value.

Over a few nodes, a bound is carried forward. Such a bound grows by a factor with each layer, while
real errors do not. So further on, the noise is measured too, by a few perturbed runs. In those,
each node's result is off by its full rounding error, up or down at random.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.values import attribute, inputs_of
from qonnx_ext.verification import rounding_errors
from qonnx_ext.verification.kernels.finn_layers import computes_on_integers
from qonnx_ext.verification.program import TensorCache, Trace
from qonnx_ext.verification.quantized_tensors import QuantizedTensor, output_scale_of
from qonnx_ext.verification.roles import (
    ARITHMETIC,
    CURVES,
    PLAIN_SUMS,
    POWERS,
    QUANTIZERS,
    SELECTIONS,
    WEIGHTED_SUMS,
    outputs_of,
    role_of,
)
from qonnx_ext.verification.rounding_errors import EPSILON, NO_ERROR, shaped_like

_MONOTONE = SELECTIONS | ARITHMETIC | PLAIN_SUMS | {"DequantizeLinear"}  # in each operand, or all but so
_SMOOTH = POWERS | CURVES | {"BatchNormalization"}
_SIMPLE = _MONOTONE | _SMOOTH  # moving the inputs up and down bounds their change
_MEASURED_PAST = 8  # depth, to which a node adds 1, or 4 if it mixes its inputs
_PERTURBED_RUNS = 6
_PLENTY = 64  # values within reach of a step: this many, or one in this many
_UNBOUNDED = np.array(np.inf, np.float32)
_MARGIN = 4  # on the deviation of those runs, though full rounding errors are already ten times the usual ones and more
_QOPERATOR_ERROR = np.float32(2**-13)  # of a level's size; onnxruntime's kernels add zero points up to 255 in float32


@dataclass(eq=False)
class _Estimate:
    """The noise of one tensor."""

    bound: np.ndarray
    depth: int = 0  # how far the bound has been carried
    perturbed: list[np.ndarray] | None = None  # the tensor in each perturbed run


class Noise:
    """Works bounds out on demand, and only as far back as the paired tensors, whose levels both models share."""

    def __init__(self, trace: Trace, paired: Container[ir.Value]):
        self.trace, self._program, self.paired = trace, trace.program, paired
        self._known: TensorCache[_Estimate] = TensorCache()
        self._random = np.random.default_rng(0)

    def __contains__(self, value: object) -> bool:
        """Tell whether this tensor's noise is known without a look further upstream."""
        return value in self._known or value in self.paired or value not in self._program.varying

    def of(self, value: ir.Value) -> np.ndarray:
        """Bound the noise of a tensor, by an array that broadcasts to it."""
        return self._estimate(value).bound

    def shrink(self) -> None:
        """Free what a large run can compute again."""
        self._known.shrink()
        self.trace.stored.shrink()

    def extremes_of(self, tensor: QuantizedTensor) -> tuple[np.ndarray, np.ndarray]:
        """Compute what a quantizer would give at either end of its input's noise."""
        node, output = tensor.node, self.trace[tensor.value]
        noise = [self.of(value) for value in self._program.reads[node]]
        self._release_inputs(node)
        if tensor.is_staircase:
            x, *parameters = self.trace.operands(node)
            noise[0] = noise[0] + rounding_errors.before_quantizing(tensor, x)
            if not any(bound.any() for bound in noise[1:]):
                low, high = (self._program.call(node, [end, *parameters])[0] for end in _ends(x, noise[0]))
                return low, high
        is_separable = tensor.is_staircase or role_of(node) in _MONOTONE
        spread = (self._change_by_moves if is_separable else self._change_by_random_moves)(node, noise)[0]
        if (position := output_scale_of(node)) is not None:
            scale = node.inputs[position]
            slack = [_QOPERATOR_ERROR * np.abs(self.trace[v]) if v is scale else NO_ERROR for v in inputs_of(node)]
            spread = spread + self._change_by_moves(node, slack)[0]
        return output - spread, output + spread

    def _estimate(self, value: ir.Value) -> _Estimate:
        program = self._program
        if value not in self._known and value in self:
            return _Estimate(self._at_start(value))
        for node in program.upstream([value], stop=self):
            self._known.update(zip(outputs_of(node), self._through(node)))
            self._release_inputs(node)
        return self._known.get(value) or _Estimate(NO_ERROR)

    def _release_inputs(self, node: ir.Node) -> None:
        for source in self._program.last_reads[node]:
            if known := self._known.get(source):
                self._known.release(source, known.bound.size * (1 + len(known.perturbed or ())))

    def _at_start(self, value: ir.Value) -> np.ndarray:
        """Bound the noise of a paired tensor or a constant."""
        if value in self.paired:
            return rounding_errors.of_dequantizing(self._program.quantized_tensors[value], self.trace[value])
        if _is_computed(value) and not rounding_errors.has_few_digits(data := self.trace[value]):
            return np.asarray(8 * EPSILON * np.abs(data).max(initial=0))
        return NO_ERROR

    def _through(self, node: ir.Node) -> list[_Estimate]:
        """Estimate the noise of a node's outputs from that of its inputs."""
        if node.outputs[0] in self._program.quantized:
            return [self._through_quantizer(self._program.quantized_tensors[node.outputs[0]])]
        role, outputs = role_of(node), outputs_of(node)
        inputs = [self._estimate(value) for value in self._program.reads[node]]
        noise = [estimate.bound for estimate in inputs]
        is_noisy = any(bound.any() for bound in noise)
        errors = [rounding_errors.of_node(self.trace, node, value, is_noisy) for value in outputs]
        if not is_noisy and not any(error.any() for error in errors):
            return [_Estimate(NO_ERROR) for _ in outputs]
        depth = max((estimate.depth for estimate in inputs), default=0) + _depth_added(role)
        if depth <= _MEASURED_PAST or not self._is_continuous(node, noise):
            bounds = [bound + error for bound, error in zip(self._carried(node, noise), errors)]
            return [_Estimate(self._without_nan(value, bound), depth) for value, bound in zip(outputs, bounds)]
        # For the other operators, the carried bound is one number for the whole tensor, and slow to
        # get.
        is_known = role in _SIMPLE or role in WEIGHTED_SUMS
        carried = self._carried(node, noise) if is_known else [_UNBOUNDED] * len(outputs)
        estimates = []
        for value, bound, error, perturbed in zip(outputs, carried, errors, self._perturbed_runs(node, inputs, errors)):
            if role not in SELECTIONS:
                bound = np.fmin(bound, _MARGIN * _deviation(perturbed, self.trace[value]))
            estimates.append(_Estimate(self._without_nan(value, bound + error), depth, perturbed))
        return estimates

    def _through_quantizer(self, tensor: QuantizedTensor) -> _Estimate:
        """Estimate the noise of an unpaired tensor, where a value within reach of a step may be off by all of it."""
        inputs = [self._estimate(value) for value in self._program.reads[tensor.node]]
        output, (low, high) = self.trace[tensor.value], self.extremes_of(tensor)
        jump = np.nan_to_num(np.abs(high.astype(np.float32) - low).reshape(output.shape), nan=np.inf)
        estimate, jumping = _Estimate(jump + rounding_errors.of_dequantizing(tensor, output)), np.count_nonzero(jump)
        if jumping:
            estimate.depth = max(found.depth for found in inputs)
        # Through many of these, the values in reach would snowball. Once there are plenty, they are
        # measured.
        if jumping > max(_PLENTY, output.size / _PLENTY) and estimate.depth > _MEASURED_PAST:
            estimate.perturbed = self._perturbed_runs(tensor.node, inputs, [NO_ERROR])[0]
        return estimate

    def _without_nan(self, value: ir.Value, bound: np.ndarray) -> np.ndarray:
        """Make a bound that is NaN infinite.

        At an infinite value make it zero, since nothing excuses a difference.
        """
        if np.isfinite(bound.max(initial=0)):
            return bound
        data = self.trace[value]
        is_finite = np.isfinite(data) if data.dtype.kind == "f" else True
        return np.where(is_finite, np.where(bound >= 0, bound, np.inf), NO_ERROR)

    def _is_continuous(self, node: ir.Node, noise: Sequence[np.ndarray]) -> bool:
        """Tell whether the node has no jumps, such as a comparison's, which a few perturbed runs could miss."""
        noisy = [value for value, bound in zip(self._program.reads[node], noise) if bound.any()]
        are_floats = all(self.trace[value].dtype.kind == "f" for value in (*noisy, *outputs_of(node)))
        return are_floats and role_of(node) not in (*QUANTIZERS, "Round", "Floor", "Ceil", "MultiThreshold", "Cast")

    def _perturbed_runs(
        self, node: ir.Node, inputs: Sequence[_Estimate], errors: Sequence[np.ndarray]
    ) -> list[list[np.ndarray]]:
        """Compute each of the node's outputs in each perturbed run."""
        operands = self.trace.operands(node)
        for x, estimate in zip(operands, inputs):
            if estimate.perturbed is None:
                estimate.perturbed = [self._jittered(x, estimate.bound) for _ in range(_PERTURBED_RUNS)]
        runs = [self._program.call(node, moved) for moved in zip(*(estimate.perturbed or () for estimate in inputs))]
        return [[self._jittered(x, error) for x in results] for results, error in zip(zip(*runs), errors)]

    def _jittered(self, x: np.ndarray, amount: np.ndarray) -> np.ndarray:
        if not amount.any():
            return x
        is_up = self._random.integers(2, size=x.shape, dtype=bool)
        return shaped_like(x, x + np.where(is_up, amount, -amount))

    def _carried(self, node: ir.Node, noise: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Bound what the noise of the inputs may do to the outputs."""
        role, outputs = role_of(node), [self.trace[value] for value in outputs_of(node)]
        if role in _MONOTONE:
            return self._change_by_moves(node, noise)
        if outputs[0].dtype.kind != "f":
            return self._change_by_random_moves(node, noise)
        if role in WEIGHTED_SUMS and not computes_on_integers(node):
            return [self._through_layer(node, noise)]
        # Any other operator may be as far off as if its inputs had been rounded once more.
        noise = [
            bound + EPSILON * np.abs(x) if value in self._program.varying and x.dtype.kind == "f" else bound
            for value, x, bound in zip(self._program.reads[node], self.trace.operands(node), noise)
        ]
        if role in _SMOOTH:
            return self._change_by_moves(node, noise)
        return [np.asarray(2 * bound.max(initial=0)) for bound in self._change_by_random_moves(node, noise)]

    def _change_by_moves(self, node: ir.Node, noise: Sequence[np.ndarray], at_random: bool = False) -> list[np.ndarray]:
        """Add up the changes in the outputs when each input in turn is moved by its noise, up and down."""
        total = [NO_ERROR] * len(outputs_of(node))
        noisy = [position for position, bound in enumerate(noise) if bound.any()]
        operands = self.trace.operands(node) if noisy else []
        for position in noisy:
            x, shift = operands[position], noise[position]
            if at_random:
                shift = np.where(self._random.integers(2, size=x.shape, dtype=bool), shift, -shift)
            try:
                ends = [[*operands[:position], end, *operands[position + 1 :]] for end in _ends(x, shift)]
                low, high = (self._program.call(node, moved) for moved in ends)
            except (ModelError, ValueError):  # an index has left its range, or the tensor holds no numbers
                return [_UNBOUNDED] * len(total)
            for index, value in enumerate(outputs_of(node)):
                output = self.trace[value]
                total[index] = total[index] + np.maximum(_change(low[index], output), _change(high[index], output))
        return total

    def _change_by_random_moves(self, node: ir.Node, noise: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Move each element its own way, since operators such as Softmax ignore a shift of all alike."""
        trials = [self._change_by_moves(node, noise, at_random=True) for _ in range(8)]
        return [np.max(np.broadcast_arrays(*bounds), axis=0) for bounds in zip(*trials)]

    def _through_layer(self, node: ir.Node, noise: Sequence[np.ndarray]) -> np.ndarray:
        """Carry noise through weighted sums.

        Errors of different elements are independent, so their squares add.
        """
        operands, total = self.trace.operands(node), NO_ERROR
        for position, bound in enumerate(noise[:2]):
            # One last rounding is in the layer's own error.
            if (bound > EPSILON * np.abs(operands[position])).any():
                squares = [np.square(data) for data in operands[:2]]
                squares[position] = np.square(bound / bound.max())
                sums = rounding_errors.layer_magnitudes(self._program, node, operands, squares)
                total = total + 2 * bound.max() * np.sqrt(sums * abs(attribute(node, "alpha", 1.0)))
        if len(noise) > 2 and noise[2].any():
            total = total + rounding_errors.layer_magnitudes(
                self._program, node, operands, [NO_ERROR, operands[1], noise[2]]
            )
        return total


def _depth_added(role: str) -> int:
    return 0 if role in SELECTIONS else 1 if role in _SIMPLE else 4


def _ends(x: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    data = x if x.dtype.kind == "f" else x.astype(np.float64)
    return shaped_like(x, data - shift), shaped_like(x, data + shift)


def _change(result: np.ndarray, output: np.ndarray) -> np.ndarray:
    if result.shape != output.shape or output.dtype.kind == "O":
        return _UNBOUNDED
    return np.abs(result - output.astype(np.result_type(output, np.float32), copy=False))


def _deviation(perturbed: Sequence[np.ndarray], output: np.ndarray) -> np.ndarray:
    """Compute each element's RMS deviation.

    So few runs may agree by chance, so the tensor's mean is the least.
    """
    variance = np.mean([np.square(_change(data, output), dtype=np.float64) for data in perturbed], axis=0)
    return np.sqrt(np.maximum(variance, variance.mean() if variance.size else 0)).astype(np.float32)


def _is_computed(constant: ir.Value) -> bool:
    """Recognise arithmetic on quantized constants, which the other model may have done in another order."""
    node = constant.producer()
    if node is None or role_of(node) not in (*WEIGHTED_SUMS, *ARITHMETIC, *PLAIN_SUMS, "BatchNormalization"):
        return False
    sources = [node]
    for source in sources:
        sources += [found for value in inputs_of(source) if (found := value.producer()) and found not in sources]
    return any(role_of(source) in (*QUANTIZERS, "DequantizeLinear") for source in sources)
