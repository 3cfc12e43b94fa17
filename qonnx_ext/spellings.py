"""Reading numbers, shapes and quantizers as people type them. Nothing heavy is imported here."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from qonnx_ext.errors import ModelError

INPUT_QUANT = "[NAME=]TYPE[:SCALE[:ZERO_POINT]]"

_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,' ]\d{3})+(\.\d*)?")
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


def input_quant(text: str) -> InputQuant:
    name, has_name, grid = text.rpartition("=")  # a name may hold both = and :
    datatype, *numbers = grid.split(":")
    defaults = ["1", "0"]
    try:
        scale, zero_point = map(_fraction, numbers + defaults[len(numbers) :])
    except (ValueError, ZeroDivisionError) as error:
        raise ModelError(f"{text!r} is not of the form {INPUT_QUANT}, as UINT8:1/255 is") from error
    return InputQuant(datatype, scale, zero_point, name if has_name else None)


def _fraction(text: str) -> float:
    numerator, is_fraction, denominator = text.partition("/")
    return float(numerator) / float(denominator) if is_fraction else float(numerator)
