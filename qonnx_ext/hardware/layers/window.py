"""ConvolutionInputGenerator, FINN's sliding window. Where its RTL works was found by simulating random windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qonnx_ext.graph.values import Shape
from qonnx_ext.hardware.fabric import NOTHING, Fabric, Resources
from qonnx_ext.hardware.layers.routing import Routing
from qonnx_ext.hardware.record import Layer, Settings, record_of
from qonnx_ext.hardware.schedule import EVERY_CYCLE, Schedule, loops
from qonnx_ext.targets import Target


@record_of("ConvolutionInputGenerator")
class ConvolutionInputGenerator(Routing):
    """Gives the pixels under each position of a kernel: tap by tap, or with `parallel_window` all taps in one word."""

    output_type = "outputDataType"
    is_window_generator = is_measured = True

    @property
    def geometry(self) -> SlidingWindow:
        settings = [self.attributes.get(name, (1, 1)) for name in ("IFMDim", "ConvKernelDim", "Stride", "Dilation")]
        rows, columns = (Axis(*along_axis) for along_axis in zip(*settings))
        return SlidingWindow(rows, columns, self.attributes["IFMChannels"], bool(self.attributes.get("depthwise")))

    @property
    def is_parallel(self) -> bool:
        return bool(self.attributes.get("parallel_window"))

    def switches(self) -> dict[str, list[int]]:
        return {"parallel_window": [0, 1] if self.style == "rtl" else [0]}

    def violations(self, target: Target, readers: Sequence[Layer]) -> Iterator[str]:
        if self.style == "rtl" and not self.geometry.works(self.simd, self.is_parallel):
            yield "FINN's sliding window does not work for this image at that SIMD and parallel_window"
        yield from super().violations(target, readers)

    def output_elements(self, port: int) -> int:
        return self.simd * math.prod(self.attributes["ConvKernelDim"]) if self.is_parallel else self.simd

    def schedule(self) -> Schedule | None:
        if self.style != "rtl" or self.attributes.get("dynamic_mode") or self.inputs[0].shape[0] > 1:
            return None
        window = self.geometry
        if self.is_parallel or window.kernel == (1, 1):
            return _parallel_schedule(window, window.channels // self.simd)
        return _tap_by_tap_schedule(window, window.channels // self.simd)

    def alternatives(self, fabric: Fabric) -> list[list[Settings]]:
        styles = ["distributed", "block", "ultra"] if fabric.has_uram else ["distributed", "block"]
        return [[{"ram_style": style} for style in styles]] if self.style == "rtl" else []

    def resources(self, fabric: Fabric) -> Resources:
        """Counters around a ring buffer or, with `parallel_window`, around registers for the taps and line buffers."""
        window, bits = self.geometry, self.input_width(0)
        rows, columns, folds = window.rows, window.columns, window.channels // self.simd
        style = self.attributes.get("ram_style", "distributed")
        counter_bits = (rows.size * columns.size * folds).bit_length()
        if self.style != "rtl":  # a memory for each row of the kernel, and for those that it reads ahead
            lines = fabric.memory(columns.size * folds, bits, style, is_dual_port=True) * (rows.span + rows.stride)
            return lines + fabric.logic(hls_window=1, register_bit=bits)
        if self.is_parallel or window.kernel == (1, 1):
            gap = (rows.dilation * columns.size - columns.span + 1) * folds - 1
            line = fabric.memory(gap, bits, style, is_dual_port=True) if columns.size > 1 else NOTHING
            # Between the taps of a row, the other folds wait in shift registers.
            shifts = math.ceil((columns.dilation * folds - 1) / 32) * (math.prod(window.kernel) - 1) * bits
            around = fabric.logic(counter_bit=counter_bits / 2, register_bit=self.output_width(0))
            return around + Resources(lut=shifts) + line * (rows.kernel - 1)
        ring = fabric.memory((window.buffered_pixels + window.spare_pixels) * folds, bits, style, is_dual_port=True)
        return ring + fabric.logic(counter_bit=counter_bits, register_bit=bits)


@dataclass(frozen=True)
class Axis:
    """The rows or the columns of an image, and how a kernel moves along them."""

    size: int
    kernel: int
    stride: int
    dilation: int

    @property
    def span(self) -> int:
        """The number of pixels from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.size - self.span) // self.stride + 1

    @property
    def used(self) -> int:
        """The number of pixels up to the end of the last window."""
        return self.span + (self.outputs - 1) * self.stride

    def workable(self) -> Axis:
        """Return an axis with the same windows that the generator gets right. It may need the image cropped.

        The generator miscounts if half the pixels are unused, and refuses a stride that is longer than the image.
        """
        if self.outputs > 1:
            return self
        size = self.span if self.size >= 2 * self.span else self.size
        return replace(self, size=size, stride=size - self.span + 1)


@dataclass(frozen=True)
class SlidingWindow:
    """The geometry of a ConvolutionInputGenerator. Its *folds* are the words that make up a pixel."""

    rows: Axis
    columns: Axis
    channels: int
    is_depthwise: bool

    @property
    def kernel(self) -> Shape:
        return self.rows.kernel, self.columns.kernel

    @property
    def buffered_pixels(self) -> int:
        """The number of pixels in the stream from a window's first tap to its last."""
        return (self.rows.span - 1) * self.columns.size + self.columns.span

    @property
    def spare_pixels(self) -> int:
        """The number of pixels beside those of a window that the buffer holds, to read ahead over a stride."""
        taps, skipped_pixels = math.prod(self.kernel), (self.rows.stride - 1) * self.columns.size
        return max(0, self.columns.stride - 1 - taps) + max(0, skipped_pixels - taps)

    def works(self, simd: int, parallel_window: bool) -> bool:
        """Tell whether the RTL gives the right windows with this folding."""
        folds = self.channels // simd
        if parallel_window or self.kernel == (1, 1):
            return self._works_in_parallel(folds)
        loops = [self.rows.outputs, self.columns.outputs, *self.kernel, folds]
        return _counter_has_bits(loops) and self._jumps_fit_buffer(folds)

    def _works_in_parallel(self, folds: int) -> bool:
        if folds > 1 and not self.is_depthwise and self.kernel != (1, 1):
            return False
        # The line buffers give zeros where hardly a pixel lies between one row of a window and the next.
        if self.rows.kernel > 1 and self.columns.size > 1 and self.columns.size - self.columns.span < 2:
            return False
        return _counter_has_bits([self.rows.outputs, self.columns.outputs, folds])

    def _jumps_fit_buffer(self, folds: int) -> bool:
        """Tell whether the jumps to the next window and to the next row of windows stay within the buffer."""
        rows, columns = self.rows, self.columns
        window_words = self.buffered_pixels * folds
        skipped_pixels = (rows.stride - 1) * columns.size
        to_next_window = columns.stride * folds + 1 - window_words
        to_next_row = (columns.size - columns.used + columns.span + skipped_pixels) * folds + 1 - window_words
        return max(abs(to_next_window), abs(to_next_row)) <= window_words + self.spare_pixels * folds


def _counter_has_bits(loops: list[int]) -> bool:
    """The loop counter has log2(longest loop - 1) bits, and the innermost loop that repeats counts one less."""
    repeating = [count for count in loops if count > 1]
    return len(repeating) > 1 or math.prod(repeating) > 2


def _parallel_schedule(window: SlidingWindow, folds: int) -> Schedule:
    """It takes a word in every cycle, and gives a window's taps as soon as the last of them is in."""
    rows, columns = window.rows, window.columns
    words, row = rows.size * columns.size * folds, columns.size * folds
    steps = (columns.outputs, columns.stride * folds), (folds, 1)
    written = loops(*steps, step=rows.stride * row, start=(window.buffered_pixels - 1) * folds)
    ends_with_a_window = rows.used == rows.size and columns.used == columns.size  # the next frame waits for it
    return Schedule(words + ends_with_a_window, [EVERY_CYCLE], [written], latency=1)


@functools.lru_cache(maxsize=64)
def _tap_by_tap_schedule(window: SlidingWindow, folds: int) -> Schedule:
    """It fills a ring buffer on one side and gives taps on the other. A frame starts only when the last is out."""
    rows, columns, taps = window.rows, window.columns, math.prod(window.kernel)
    words, length = rows.size * columns.size * folds, taps * folds  # of the frame, and of a window
    span, ring = window.buffered_pixels * folds, (window.buffered_pixels + window.spare_pixels) * folds
    tops, lefts = np.arange(rows.outputs) * rows.stride, np.arange(columns.outputs) * columns.stride
    firsts = (tops[:, None] * columns.size + lefts).ravel() * folds  # each window's first word
    # A depthwise window is given fold by fold, so it needs its last pixel sooner and frees its first one later.
    fold_cycles = taps if window.is_depthwise else 1
    lag = (folds - 1) * (fold_cycles - 1)

    # The words that have room once a window has begun, up to `ring` words past the next window's first.
    admitted = np.minimum(np.append(firsts, words) + ring, words)
    start_list, filled_list = [], [int(admitted[0])]  # when each window starts, and when those words are all in
    start = -length
    for ahead, new in zip((admitted[:-1] - firsts - span).tolist(), np.diff(admitted).tolist()):
        last_tap_is_in = filled_list[-1] - ahead
        start = max(start + length, last_tap_is_in - (length - 1) + lag)
        start_list.append(start)
        filled_list.append(max(filled_list[-1], start + 1 + lag) + new if new else filled_list[-1])
    starts, filled = np.array(start_list), np.array(filled_list)
    ends = np.append(0, starts + length)

    def taken(word: np.ndarray) -> np.ndarray:
        batch = np.searchsorted(admitted, word, "right")
        return filled[batch] - (admitted[batch] - word)

    def needed(word: np.ndarray) -> np.ndarray:
        user = np.searchsorted(firsts + span, word, "right")  # the first window that reaches it
        own = np.minimum(user, len(starts) - 1)
        before_last = firsts[own] + span - 1 - word
        tap = length - 1 - before_last - np.minimum(before_last, folds - 1) * (fold_cycles - 1)
        # It goes into the buffer a cycle before it is given. A word that no window reaches still holds the frame up.
        return np.maximum(np.where(user == own, starts[own] + tap - 1, taken(word)), ends[user])

    def written(word: np.ndarray) -> np.ndarray:
        return starts[word // length] + word % length

    return Schedule(int(max(ends[-1] + 1, filled[-1])), [needed], [written], [taken], latency=1)
