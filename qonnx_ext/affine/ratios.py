"""Integer multipliers that stand in for the ratio of two scales."""

from __future__ import annotations

import math

import numpy as np

# Scales are products of float32 values in float64, so a ratio that is exact on paper is off by about 1e-16.
_FLOAT64_NOISE = 1e-14


def whole_quotient(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray | None:
    """`dividend / divisor` if all of it is whole. 0 / 0 counts as 0."""
    with np.errstate(all="ignore"):
        quotient = np.where(dividend == 0, 0, dividend / divisor)
        rounded = np.rint(quotient)
        return rounded if (np.abs(quotient - rounded) <= _FLOAT64_NOISE * np.abs(rounded)).all() else None


def simplest_fraction(ratio: float, order: int) -> tuple[int, int, bool]:
    """`p`, `q` and whether `p / q` is the ratio itself, which it is if any fraction with `q <= order` is.

    Otherwise it is the mediant of the ratio's two neighbours among those fractions. No fraction with a denominator
    below `q` lies between it and the ratio, and `order < q <= 2 * order`.
    """
    numerator, denominator = abs(ratio).as_integer_ratio()
    sign = int(math.copysign(1, ratio))
    (p0, q0), (p1, q1) = (0, 1), (1, 0)
    while True:
        term, remainder = divmod(numerator, denominator)
        if q0 + term * q1 > order:
            term = (order - q0) // q1 + 1
            p, q = p0 + term * p1, q0 + term * q1
            return sign * p, q, False
        (p0, q0), (p1, q1) = (p1, q1), (p0 + term * p1, q0 + term * q1)
        if remainder == 0 or abs(p1 / q1 - abs(ratio)) <= _FLOAT64_NOISE * abs(ratio):
            return sign * p1, q1, True
        numerator, denominator = denominator, remainder
