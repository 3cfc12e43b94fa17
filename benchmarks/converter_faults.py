"""Faults in the converter's own code. Each is a context in which conversion and streamlining go wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np

from qonnx_ext.ops import quantizers
from qonnx_ext.ops.windows import Window
from qonnx_ext.scales import crossings


def rounding_down() -> AbstractContextManager[Any]:
    return mock.patch.dict(quantizers.ROUNDING, ROUND=np.floor)


def ties_away_from_zero() -> AbstractContextManager[Any]:
    return mock.patch.dict(quantizers.ROUNDING, ROUND=quantizers.ROUNDING["HALF_UP"])


def narrow_range_reversed() -> AbstractContextManager[Any]:
    right = quantizers.level_bounds
    return mock.patch.object(quantizers, "level_bounds", lambda bits, signed, narrow: right(bits, signed, not narrow))


def zero_point_off_by_one() -> AbstractContextManager[Any]:
    """Levels are worked out with the right zero point, and turned back into values with a wrong one."""
    right = quantizers.Quantizer

    def wrong(*arguments: Any, **keywords: Any) -> quantizers.Quantizer:
        quantizer = right(*arguments, **keywords)
        return dataclasses.replace(quantizer, zero_point=np.asarray(quantizer.zero_point + 1, np.float32))

    return mock.patch.object(quantizers, "Quantizer", wrong)


def thresholds_exclusive() -> AbstractContextManager[Any]:
    """Each threshold is one integer, or one float, too high: as if the hardware compared by > and not by >=."""
    right = crossings._bisect
    return mock.patch.object(crossings, "_bisect", lambda *arguments: right(*arguments) + 1)


def pool_window_shifted() -> AbstractContextManager[Any]:
    """A padded window starts one column early. The shape of the result stays right."""
    right = Window.of

    def wrong(node: Any) -> Window:
        window = right(node)
        pads = np.reshape(window.pads, (2, -1))
        if pads[1, -1]:
            pads[:, -1] += [1, -1]
        return dataclasses.replace(window, pads=tuple(pads.reshape(-1).tolist()))

    return mock.patch.object(Window, "of", wrong)


CONVERTER_FAULTS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "rounds down": rounding_down,
    "breaks ties away from zero": ties_away_from_zero,
    "reverses the narrow range": narrow_range_reversed,
    "has the zero point off by one": zero_point_off_by_one,
    "compares by > in place of >=": thresholds_exclusive,
    "shifts a pool's window": pool_window_shifted,
}
