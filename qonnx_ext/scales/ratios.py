"""Finds the fractions that stand in for the ratios of scales."""

from __future__ import annotations

import math

import numpy as np

# Scales are products of float32 values in float64, so a ratio that is exact on paper is off by about 1e-16.
FLOAT64_NOISE = 1e-14
# Two float32 results, each rounded once, can have a ratio that is off by this much.
FLOAT32_NOISE = 2.0**-23

_FINEST_PARTS = 2**22  # in this many parts of the smallest value, any value is whole to within float32's noise
_MAX_PARTS_TRIED = 2**20
_MAX_EXACT_PARTS = 256


def whole_quotient(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray | None:
    """Return `dividend / divisor` if all of it is whole, and otherwise None. 0 / 0 counts as 0."""
    with np.errstate(all="ignore"):
        quotient = np.where(dividend == 0, 0, dividend / divisor)
        rounded = np.rint(quotient)
        return rounded if (np.abs(quotient - rounded) <= FLOAT64_NOISE * np.abs(rounded)).all() else None


def nearest_multiple(value: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """Return the whole number of units nearest to the value, among those that a float32 constant can hold."""
    with np.errstate(over="ignore"):
        return np.asarray(np.rint(value / unit), np.float32).astype(np.float64) + 0.0  # adding 0 turns -0 into 0


def denominators(ratio: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Return the smallest denominator of a fraction within the tolerance of each ratio, by its continued fraction."""
    low, high = np.abs(ratio) - tolerance, np.abs(ratio) + tolerance
    before, current = np.ones(low.shape), np.zeros(low.shape)
    is_open = np.ones(low.shape, bool)
    with np.errstate(all="ignore"):
        while is_open.any():
            is_last = ~(np.ceil(low) > high)
            term = np.where(is_last, np.ceil(low), np.floor(low))
            before, current = current, np.where(is_open, term * current + before, current)
            low, high = 1 / (high - term), 1 / (low - term)
            is_open &= ~is_last
    return current


def close_denominators(ratio: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    """Return denominators that give each ratio to within float32's noise on `magnitude`.

    A ratio that has few digits keeps them all: float32 computes with it exactly, so its ties are real.
    """
    exact = denominators(ratio, FLOAT64_NOISE * np.abs(ratio))
    has_few_digits = (exact <= _MAX_EXACT_PARTS) & (exact * np.abs(ratio) <= 2 / FLOAT32_NOISE)
    return np.where(has_few_digits, exact, denominators(ratio, FLOAT32_NOISE * magnitude))


def common_denominator(ratios: np.ndarray, magnitudes: np.ndarray) -> int:
    """Return the smallest denominator that gives all ratios, each to within float32's noise on its magnitude.

    Magnitudes are 1 or more. Two ratios take about 15 bits, three take 17, and no number of them takes over
    22.
    """
    rows = np.unique(np.stack([magnitudes, np.abs(ratios)], axis=1), axis=0)  # the strictest first
    first = 1
    while first < _MAX_PARTS_TRIED:
        candidates = np.arange(first, min(first * 32, first + 2**16), dtype=np.float64)
        first += len(candidates)
        for magnitude, ratio in rows.tolist():
            multiples = candidates * ratio
            candidates = candidates[np.abs(multiples - np.rint(multiples)) <= candidates * (FLOAT32_NOISE * magnitude)]
            if not len(candidates):
                break
        else:
            return int(candidates[0])
    return _FINEST_PARTS


def simplest_fraction(ratio: float, order: int) -> tuple[int, int, bool]:
    """Return `p`, `q` and whether `p / q` is the ratio itself, which it is if any fraction with `q <= order` is.

    Otherwise it is the mediant of the ratio's two neighbours among those fractions. No fraction with a
    denominator below `q` lies between it and the ratio, and `order < q <= 2 * order`.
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
        if remainder == 0 or abs(p1 / q1 - abs(ratio)) <= FLOAT64_NOISE * abs(ratio):
            return sign * p1, q1, True
        numerator, denominator = denominator, remainder
