"""Runs a model on many samples at once, whatever batch size it was exported with.

That makes long data sets quick, and lets hardware for one sample be held against a model with a batch.
A frame is what the model itself takes in one run. Each tensor that depends on the sample gets a new
first axis, along which the frames lie.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.values import Shape, shape_of
from qonnx_ext.verification.kernels import kernel_for
from qonnx_ext.verification.kernels.common import Kernel, largest
from qonnx_ext.verification.program import Program, Sample
from qonnx_ext.verification.roles import role_of
from qonnx_ext.verification.verdict import UnverifiableError

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


class UnstackableError(UnverifiableError):
    """The size of a tensor differs from frame to frame."""


class StackedProgram(Program):
    """A program that has run once, made to take stacks of frames.

    It shares all but its kernels with that one.
    """

    def __init__(self, program: Program, frames: int = 1) -> None:
        """`frames` is how many of its frames make up one sample of the model that it is held against."""
        vars(self).update(vars(program))
        self.frames = frames
        self._kernels = {node: _StackedKernel(program, node, self._kernels[node]) for node in program.nodes}
        self._work_of = {}

    def frames_of(self, sample: Sample) -> Sample:
        """Split the other model's sample, or a stack of them, into frames.

        An input without a batch is repeated.
        """
        arrays = super().frames_of(sample)
        stacks = [data.reshape(-1, *shape_of(value)) for data, value in zip(arrays, self.inputs)]
        count = max(map(len, stacks))
        return [stack if len(stack) == count else stack.repeat(self.frames, axis=0) for stack in stacks]

    def as_batch(self, value: ir.Value, data: np.ndarray, shape: Shape) -> np.ndarray:
        """Join an output's frames into batches of the other model's shape, if they fit that."""
        frame = data.shape[1:]
        if value not in self.varying or self.frames * math.prod(frame) != math.prod(shape):
            return data
        axis = next((axis for axis, (own, other) in enumerate(zip(frame, shape)) if own != other), 0)
        if len(frame) == len(shape) and (*frame[:axis], *frame[axis + 1 :]) != (*shape[:axis], *shape[axis + 1 :]):
            return data
        batches = data.reshape(-1, self.frames, *frame)
        batches = np.moveaxis(batches, 1, 1 + axis) if len(frame) == len(shape) else batches
        return batches.reshape(shape if len(batches) == 1 else (len(batches), *shape))

    def outputs_for(self, samples: Sample, shapes: Sequence[Shape]) -> list[np.ndarray]:
        """Run a stack of the other model's samples, and give each output with those along its first axis."""
        count, trace = len(samples[0]), self.run(samples)
        outputs = []
        for value, shape in zip(self.outputs, shapes):
            data = trace[value]
            if value not in self.varying:
                data = np.broadcast_to(data, (count, *data.shape))
            elif self.frames > 1:
                data = self.as_batch(value, data, shape).reshape(count, *shape)
            outputs.append(data)
        return outputs


class _StackedKernel:
    """Runs a node on a stack of frames: in one call where that has proved to give the same, else frame by frame."""

    def __init__(self, program: Program, node: ir.Node, for_one: Kernel) -> None:
        self._program, self._node = program, node
        self._is_stacked = [value in program.varying for value in program.reads[node]]
        self._for_one = for_one
        self._for_many: Kernel | None = kernel_for(node, any_batch=True)
        self._proven_shapes: list[Shape] | None = None  # of one frame's results, once one call is trusted
        if role_of(node) in _RESHAPES and not any(self._is_stacked[1:]):
            self._for_many = lambda operands: [operands[0]]

    def __call__(self, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._node.outputs[0] not in self._program.varying:
            return self._for_one(self._frame(operands, 0))  # such as a Shape, which is the same for all
        count = max((len(x) for x, is_stacked in zip(operands, self._is_stacked) if is_stacked), default=1)
        if self._proven_shapes is not None:
            with contextlib.suppress(ModelError, ValueError):
                return self._in_one_call(operands, count, self._proven_shapes)
        by_frame = [self._for_one(self._frame(operands, index)) for index in range(count)]
        try:
            results = [np.stack(frames) for frames in zip(*by_frame)]
        except ValueError as error:
            raise UnstackableError(
                "the models differ in batch size, and a tensor's size depends on the data"
            ) from error
        # Only frames that differ can show whether the node keeps them apart.
        if self._for_many and self._proven_shapes is None and _tells_frames_apart(results[0]):
            self._try_one_call(operands, results)
        return results

    def _frame(self, operands: Sequence[np.ndarray], index: int) -> list[np.ndarray]:
        """Take one frame of each stacked operand.

        A random tensor has only one, which serves all.
        """
        return [x[index % len(x), ...] if is_stacked else x for x, is_stacked in zip(operands, self._is_stacked)]

    def _in_one_call(self, operands: Sequence[np.ndarray], count: int, shapes: list[Shape]) -> list[np.ndarray]:
        """Pass the frames as one batch, joined along their own first axis."""
        assert self._for_many is not None
        joined = [x.reshape(-1, *x.shape[2:]) if is_stacked else x for x, is_stacked in zip(operands, self._is_stacked)]
        return [data.reshape(count, *shape) for data, shape in zip(self._for_many(joined), shapes)]

    def _try_one_call(self, operands: Sequence[np.ndarray], wanted: list[np.ndarray]) -> None:
        shapes = [data.shape[1:] for data in wanted]
        with contextlib.suppress(ModelError, ValueError):
            if all(map(_are_alike, self._in_one_call(operands, len(wanted[0]), shapes), wanted)):
                self._proven_shapes = shapes
        self._for_many = None if self._proven_shapes is None else self._for_many


def _tells_frames_apart(stack: np.ndarray) -> bool:
    return stack.dtype.kind in "biuf" and len(stack) > 2 and bool((stack != stack[0]).any())


def _are_alike(found: np.ndarray, wanted: np.ndarray) -> bool:
    """Compare two results of one node.

    A matrix product may add its terms in another order for a larger batch.
    """
    if wanted.dtype.kind != "f":
        return np.array_equal(found, wanted)
    return np.allclose(found, wanted, rtol=0, atol=1e-5 * largest(wanted[np.isfinite(wanted)]), equal_nan=True)
