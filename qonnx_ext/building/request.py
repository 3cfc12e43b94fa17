"""What the user asks of a build, and what comes back. Nothing heavy is imported here."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qonnx_ext.errors import ModelError
from qonnx_ext.spellings import FASTEST

DEFAULT_BOARD = "Pynq-Z1"
DEFAULT_FPS = 1000
DEFAULT_CLOCK_NS = 10.0
PRODUCTS = ("estimates", "ip", "bitfile")

_FOR_MODELS_ONLY = (
    "output",
    "board",
    "part",
    "fps",
    "clock_ns",
    "input_shape",
    "input_quant",
    "weight_quant",
    "max_bits",
)


@dataclass(frozen=True)
class Request:
    """The arguments of `build`. None stands for the default, or for what a folder's configuration says."""

    source: str  # paths are as the user typed them
    output: str | None
    to: str | None
    board: str | None
    part: str | None
    fps: float | str | None
    clock_ns: float | None
    input_shape: int | str | Sequence[int] | None
    input_quant: str | Sequence[str] | None
    weight_quant: str | None
    max_bits: int | None
    inputs: Any  # as `verify` takes them
    labels: Any
    approximate: bool
    samples: int | None
    strict: bool

    def __post_init__(self) -> None:
        if self.to not in (None, *PRODUCTS):
            raise ModelError(f"a build goes to {' or '.join(PRODUCTS)}, not to {self.to!r}")
        if self.board and self.part:
            raise ModelError("give a board or a part, not both")
        for name in ("fps", "clock_ns", "max_bits", "samples"):
            number = getattr(self, name)
            if number is None or (name, number) == ("fps", FASTEST):
                continue
            if not (isinstance(number, numbers.Real) and 0 < float(number) < math.inf):
                raise ModelError(f"{name} must be a positive number, not {number!r}")
        for name in _FOR_MODELS_ONLY if self.is_folder else ():
            if getattr(self, name) is not None:
                option = f"--{name.replace('_', '-')}"
                raise ModelError(f"{option} is for a model file; a folder is built by its own configuration")

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.source)  # noqa: PTH112, Path.is_dir may raise


@dataclass(frozen=True)
class BuildResult:
    """What a build has come to. It is true if the build succeeded. A figure that it did not reach is None."""

    failure: str | None  # why the build failed
    folder: Path  # where its files are
    fits: bool | None  # whether the design fits the FPGA; None if it is tight or unknown
    fps: float | None  # frames a second
    latency_ns: float | None  # the time from the start of a frame to the end of its result
    resources: dict[str, int] | None  # LUT, BRAM_18K, URAM and DSP, of the whole design
    accuracy: dict[str, Any] | None  # given `inputs`: that of the `model` and the `hardware`, and their `agreement`
    summary: str = field(repr=False)  # what `qonnx-ext build` prints
    report: dict[str, Any] = field(repr=False)  # what `qonnx-ext build --json` prints

    def __bool__(self) -> bool:
        return self.failure is None
