"""`build`: from a model or a build folder to FINN's estimates, an IP block or a bitfile."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from qonnx_ext.building.process import build_in_child
from qonnx_ext.building.request import BuildResult, Request

__all__ = ["BuildResult", "build"]


def build(
    model_or_folder: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    to: str | None = None,
    board: str | None = None,
    part: str | None = None,
    fps: float | str | None = None,
    clock_ns: float | None = None,
    input_shape: int | str | Sequence[int] | None = None,
    input_quant: str | Sequence[str] | None = None,
    weight_quant: str | None = None,
    max_bits: int | None = None,
    inputs: Any = None,
    labels: Any = None,
    approximate: bool = False,
    samples: int | None = None,
    strict: bool = False,
    progress: Callable[[str], None] | None = None,
) -> BuildResult:
    """Build an ONNX file or a build folder with FINN, as `qonnx-ext build` does with the options of these names.

    `inputs` and `labels` are files or arrays, as for `verify`.
    `progress` is called with a line of text as each stage begins. Bad input raises ModelError, and a build that fails
    gives a result with a `failure`. FINN runs in a child process, so the caller's process stays as it is.
    """
    request = Request(
        source=os.fspath(model_or_folder),
        output=None if output is None else os.fspath(output),
        to=to,
        board=board,
        part=part,
        fps=fps,
        clock_ns=clock_ns,
        input_shape=input_shape,
        input_quant=input_quant,
        weight_quant=weight_quant,
        max_bits=max_bits,
        inputs=_absolute(inputs),
        labels=_absolute(labels),
        approximate=approximate,
        samples=samples,
        strict=strict,
    )
    return build_in_child(request, progress or (lambda line: None))


def _absolute(data: Any) -> Any:
    """Keep a file's name valid when the build changes its working folder. Arrays pass."""
    return Path(data).absolute() if isinstance(data, (str, os.PathLike)) else data
