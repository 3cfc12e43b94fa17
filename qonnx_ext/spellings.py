"""Reading numbers, shapes and quantizers as people type them. Nothing heavy is imported here."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from qonnx_ext.errors import ModelError

FASTEST = "max"
INPUT_QUANT = "[NAME=]TYPE[:SCALE[:ZERO_POINT]][:mean=M,...][:std=S,...]"

_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,' ]\d{3})+(\.\d*)?")
_STATISTIC = re.compile(r":(mean|std)=([^:=]*)$")
_MULTIPLES = {"k": "e3", "K": "e3", "M": "e6"}


def positive_number(text: str) -> float:
    """Read 1e4, 10,000, 10k or 29.97. A whole number comes back as an int."""
    digits = text.strip()
    if _IN_THOUSANDS.fullmatch(digits):
        digits = re.sub("[,' ]", "", digits)
    elif "," in digits:
        raise ModelError(f"{text!r} is ambiguous: write a decimal point as in 29.97, and thousands as in 10,000")
    try:
        number = float(digits[:-1] + _MULTIPLES.get(digits[-1:], digits[-1:]))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ModelError(f"{text!r} is not a positive number")
    return int(number) if number.is_integer() else number


def frame_rate(text: str) -> float | str:
    """Read a positive number, or the word that asks for the fastest design that fits."""
    return FASTEST if text.strip().lower() == FASTEST else positive_number(text)


def positive_whole_number(text: str) -> int:
    number = positive_number(text)
    if not isinstance(number, int):
        raise ModelError(f"{text!r} is not a whole number")
    return number


def input_size(text: str) -> str:
    """Put commas between the sizes of a shape such as 1x3x32x32."""
    return re.sub(r"(?<=\d)(\s*[xX*\N{MULTIPLICATION SIGN}]\s*|\s+)(?=\d)", ",", text)


class InputQuant(NamedTuple):
    """The arguments of QuantizeInput."""

    datatype: str
    scale: float = 1
    zero_point: float = 0
    name: str | None = None
    mean: float | list[float] = 0
    deviation: float | list[float] = 1

    @property
    def assumption(self) -> str:
        """Say what the input must hold for the quantizer to change nothing."""
        levels = f"{self.datatype.upper()} whole numbers"
        levels += f" minus {self.zero_point:g}" if self.zero_point else ""
        levels += f" times {self.scale:.6g}" if self.scale != 1 else ""
        levels += ", normalized by that mean and std" if (self.mean, self.deviation) != (0, 1) else ""
        return f"{repr(self.name) if self.name else 'the input'} holds only {levels}"


def input_quant(text: str) -> InputQuant:
    """Read an `--input-quant`, such as UINT8:1/255:mean=0.5,0.4,0.4:std=0.25."""
    rest = text
    statistics: dict[str, float | list[float]] = {}
    try:
        while found := _STATISTIC.search(rest):
            figures = list(map(_fraction, found[2].split(",")))
            statistics[found[1]] = figures if len(figures) > 1 else figures[0]
            rest = rest[: found.start()]
        name, has_name, grid = rest.rpartition("=")  # a name may hold both = and :
        datatype, *numbers = grid.split(":")
        defaults = ["1", "0"]
        scale, zero_point = map(_fraction, numbers + defaults[len(numbers) :])
    except (ValueError, ZeroDivisionError) as error:
        raise ModelError(f"{text!r} is not of the form {INPUT_QUANT}, as UINT8:1/255 is") from error
    mean, deviation = statistics.get("mean", 0), statistics.get("std", 1)
    return InputQuant(datatype, scale, zero_point, name if has_name else None, mean, deviation)


def _fraction(text: str) -> float:
    numerator, is_fraction, denominator = text.partition("/")
    return float(numerator) / float(denominator) if is_fraction else float(numerator)
