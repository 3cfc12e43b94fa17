"""Lines of numpy, each of which makes a new `x` of the last, and the names that they use."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from qonnx_ext.graph.values import constant_of


@dataclass(frozen=True, eq=False)
class Linear:
    """`factor * x + addend`, in float64."""

    factor: np.ndarray
    addend: np.ndarray


UNCHANGED = Linear(np.ones(()), np.zeros(()))


@dataclass(frozen=True, eq=False)
class NumpyLine:
    """One line of a recipe, and what is known of its effect."""

    code: str  # an expression in x
    move: Callable[[np.ndarray], np.ndarray] | None = None  # if it only rearranges
    linear: Linear | None = None  # if it is linear, but for the rounding and clipping of a quantizer
    rounds: bool = False


def number_text(number: np.ndarray) -> str:
    """Write a number with the fewest digits that give its float32 back."""
    return str(np.float32(number)).removesuffix(".0")


class Names:
    """What the lines call tensors and constants. No name comes from the model, so none can become code."""

    def __init__(self) -> None:
        self.variables: dict[ir.Value, str] = {}
        self.constants: dict[str, np.ndarray] = {}  # too long for a line. They go into a file, which is known as `c`
        self._numbers = itertools.count()

    def of(self, value: ir.Value) -> str:
        """Name a tensor's variable, or write its data if it is constant."""
        if (data := constant_of(value)) is not None:
            return self._stored(data, "constant")
        if value not in self.variables:
            self.variables[value] = f"tensor_{next(self._numbers)}"
        return self.variables[value]

    def literal(self, numbers: ArrayLike, stem: str) -> str:
        """Write a float32 number, or store an array and name it."""
        data = np.asarray(numbers, np.float32)
        return number_text(data) if data.ndim == 0 and np.isfinite(data) else self._stored(data, stem)

    def added(self, data: np.ndarray) -> str:
        """Write `+ data`, or `- data` for a negative number."""
        is_negative = data.ndim == 0 and data < 0
        return f"- {self.literal(-data, 'offset')}" if is_negative else f"+ {self.literal(data, 'offset')}"

    def shifted(self, offset: ArrayLike | ir.Value, symbol: str = "+") -> list[NumpyLine]:
        """Write `x + offset` or `x - offset`, unless that changes nothing."""
        if isinstance(offset, ir.Value):
            return [NumpyLine(f"x {symbol} {self.of(offset)}")]
        addend = np.asarray(offset, np.float64) * (1 if symbol == "+" else -1)
        return [NumpyLine(f"x {self.added(addend)}", linear=Linear(np.ones(()), addend))] if addend.any() else []

    def scaled(self, scale: ArrayLike | ir.Value, symbol: str = "*") -> list[NumpyLine]:
        """Write `x * scale` or `x / scale`, unless that changes nothing."""
        if isinstance(scale, ir.Value):
            return [NumpyLine(f"x {symbol} {self.of(scale)}")]
        data = np.asarray(scale, np.float64)
        if (data == 1).all():
            return []
        linear = Linear(data if symbol == "*" else 1 / data, np.zeros(()))
        return [NumpyLine(f"x {symbol} {self.literal(data, 'scale')}", linear=linear)]

    def _stored(self, data: np.ndarray, stem: str) -> str:
        name = f"{stem}_{len(self.constants)}"
        self.constants[name] = data
        return f'c["{name}"]'


Rule = Callable[[ir.Node, Names], list[NumpyLine]]
