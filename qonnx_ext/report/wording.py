"""The phrases that the summary and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from qonnx_ext.graph import build_folder

if TYPE_CHECKING:
    from qonnx_ext.report.outcome import Hardware

ON_HOST_CODE = (
    f"On the board, {build_folder.HOST_CODE} does all of the host's part: host.run(accelerator.execute, samples)."
)


def frame_rate(fps: float) -> str:
    return f"{fps:,.0f}" if fps >= 100 else f"{fps:.3g}"


def duration(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:,.1f} ms" if nanoseconds >= 1e6 else f"{nanoseconds / 1e3:.3g} us"


def counted(names: Iterable[str]) -> str:
    """List each name once, as in "2 Mul, Add"."""
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(names).items())


def recipe_premise(hardware: Hardware) -> str:
    constants = f' and c = np.load("{build_folder.HOST_CONSTANTS}")' if hardware.program.names.constants else ""
    return f"with x in float32{constants}"
