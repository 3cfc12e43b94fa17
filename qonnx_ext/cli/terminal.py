"""The one way by which the command prints."""

from __future__ import annotations

from typing import TextIO

from qonnx_ext.errors import printable


def say(text: object, stream: TextIO | None = None) -> None:
    """Print lines without the control characters that a model's names may hold."""
    print("\n".join(map(printable, str(text).split("\n"))), file=stream, flush=True)
