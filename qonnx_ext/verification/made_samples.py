"""Makes seeded samples that matter: valid for each input, spanning its first quantizer, and on and beside the steps."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute, shape_of, static_shape
from qonnx_ext.verification.aiming import Aim, Aimer, as_input
from qonnx_ext.verification.datatype_checks import annotated_type
from qonnx_ext.verification.kernels.common import EXACT_IN_FLOAT32
from qonnx_ext.verification.program import Program, Sample
from qonnx_ext.verification.roles import MOVEMENTS, layer_name, role_of
from qonnx_ext.verification.verdict import UnverifiableError

_Maker = Callable[[int], np.ndarray]  # from the number of a sample to the data for one input

_KINDS = 8  # of samples, which follow each other in turn
_FEW_VALUES = 256  # uniform samples reach all of so many


class SampleMaker:
    """Gives the next sample at each call."""

    def __init__(self, program: Program, seed: int) -> None:
        self._random, self._count = np.random.default_rng(seed), 0
        self._types = [_element_type(value) for value in program.inputs]
        self._makers = [_maker(program, value, self._random) for value in program.inputs]

    def __call__(self) -> list[np.ndarray]:
        self._count += 1
        arrays = (make(self._count - 1) for make in self._makers)
        return [
            np.asarray(data != 0) if dtype.kind == "b" else as_input(data, dtype)
            for data, dtype in zip(arrays, self._types)
        ]

    def near(self, sample: Sample) -> list[np.ndarray]:
        """Copy a sample, with a few of its elements drawn anew."""
        share = 2 ** self._random.uniform(-7, -1)
        return [np.where(self._random.random(old.shape) < share, new, old) for old, new in zip(sample, self())]


def _element_type(value: ir.Value) -> np.dtype:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype.numpy().kind not in "biuf":
        raise UnverifiableError(f"input {value.name!r} has type {value.type}, for which no samples can be made")
    return value.type.dtype.numpy()


def _maker(program: Program, value: ir.Value, random: np.random.Generator) -> _Maker:
    """Choose how to draw an input: as indices, uniformly from its datatype, or aimed at its quantizers."""
    datatype, element, shape = annotated_type(value), _element_type(value), shape_of(value)
    rows, step = _rows_indexed(program, value), datatype.step if datatype else 1
    if datatype is not None and datatype.name == "BIPOLAR":
        return lambda _: random.choice([-1, 1], shape)
    if datatype is not None:
        low, high = int(datatype.low / step), int(datatype.high / step)
    elif element.kind in "iu":
        low, high = np.iinfo(element.name).min, np.iinfo(element.name).max
    elif element.kind == "b" or rows is not None:
        low, high = 0, rows or 1
    else:
        aims = Aimer(program, value, random).aims()
        return lambda number: _aimed(aims, number, random)
    if rows is not None:
        return lambda _: random.integers(0, min(high, max(rows - 1, 0)), shape, endpoint=True) * step
    is_wide = high - low > EXACT_IN_FLOAT32  # such a type says nothing about the values
    aims = Aimer(program, value, random).aims() if high - low > _FEW_VALUES else []
    least, most = (max(low, -255), 255) if is_wide else (low, high)
    is_aimed = bool(aims) and aims[0].near_steps is not None

    def make(number: int) -> np.ndarray:
        kind = number % _KINDS
        if is_aimed and kind not in ((3,) if is_wide else (0, 4, 6)):
            steps = np.rint(_aimed(aims, number, random) / step)
            return steps.clip(low, high if not is_wide else high - high // EXACT_IN_FLOAT32) * step
        shrink = 4 ** max(kind - 5, 0)  # the last two kinds are quieter
        return random.integers(least // shrink, -(-most // shrink), shape, endpoint=True) * step

    return make


def _aimed(aims: list[Aim], number: int, random: np.random.Generator) -> np.ndarray:
    """Draw real numbers. Each aim in turn gets one sample of every kind."""
    aim, kind = aims[number // _KINDS % len(aims)], number % _KINDS
    shape = aim.centre.shape
    deviations = random.standard_normal(shape)
    if kind == 1 and aim.near_steps is not None:
        choice = random.integers(len(aim.near_steps), size=(1, *shape))
        data = np.take_along_axis(aim.near_steps, choice, axis=0)[0]
        return np.where(aim.is_positive, np.abs(data), data)
    if kind == 2:  # few binary digits, which puts sums on ties further in
        grid = 2.0 ** -random.integers(1, 7)
        deviations = np.rint(deviations / grid) * grid
    elif kind == 3:  # quiet
        deviations = deviations * 10 ** random.uniform(-3.5, -0.5)
    elif kind == 4:  # all on one side
        deviations = random.uniform(0, 3, shape)
    elif kind == 5:  # with offsets along the axes, which pooling does not average away
        offsets = (random.standard_normal([size if random.random() < 0.5 else 1 for size in shape]) for _ in range(3))
        deviations = sum(offsets, deviations) * 0.6
    elif kind:  # louder
        deviations = deviations * 2 ** random.uniform(-1, 2)
    data = aim.centre + deviations * aim.spread
    return np.where(aim.is_positive, np.abs(data), data)


def _rows_indexed(program: Program, value: ir.Value) -> int | None:
    """Find the length of the shortest axis that this input indexes, if it indexes any."""
    sizes, pending, seen = [], [value], {value}
    while pending:
        for reader, position in pending.pop().uses():
            # FINN's Lookup has its operands the other way round.
            indices = 0 if layer_name(reader) else 1
            if role_of(reader) in ("Gather", "GatherElements") and position == indices:
                table = reader.inputs[1 - indices]
                shape = program.constants[table].shape if table in program.constants else table and static_shape(table)
                sizes += [shape[attribute(reader, "axis", 0)]] if shape else []
            elif role_of(reader) in ("Cast", "Concat") or (position == 0 and role_of(reader) in MOVEMENTS):
                pending += [output for output in reader.outputs if output not in seen]
                seen.update(reader.outputs)
    return min(sizes, default=None)
