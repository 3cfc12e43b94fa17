"""The layers that transpose."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from qonnx_ext.hardware.fabric import Fabric, Resources
from qonnx_ext.hardware.layers.routing import Routing
from qonnx_ext.hardware.record import Folding, record_of
from qonnx_ext.hardware.schedule import Schedule, loops, repeated
from qonnx_ext.ops.ranges import Range

_POINTER_DELAY = 4  # the cycles until an OuterShuffle can give a word that it has taken


@record_of("Shuffle")
class Shuffle(Routing):
    """Reshapes, transposes and reshapes again. FINN later makes a chain of InnerShuffle and OuterShuffle of it."""

    input_types = ("data_type",)
    is_decomposed_by_finn = True

    @classmethod
    def output_range(cls, inputs: Range) -> Range:
        return inputs.hull()

    def limits(self) -> Folding:
        transposed = [self.attributes[name][-1] for name in ("transpose_in_shape", "transpose_out_shape")]
        return {"SIMD": math.gcd(super().limits()["SIMD"], *transposed)}

    @property
    def has_usual_folding(self) -> bool:
        """Where SIMD does not divide an axis that comes last within the chain, FINN takes another SIMD, or fails."""
        return self.simd == 1 or all(self._shape[axis] % self.simd == 0 for axis in last_axes_in_chain(*self._perm))

    def schedule(self) -> Schedule | None:
        return None  # it depends on that chain

    def cycles(self) -> int | None:
        """A chain with an InnerShuffle takes two cycles a word, where FINN counts one."""
        if self.is_decomposed_by_finn and not self._moves_whole_words:
            return 2 * self.output_words()
        return super().cycles()

    @property
    def _shape(self) -> Sequence[int]:
        return self.attributes.get("transpose_in_shape") or self.attributes["in_shape"]  # Xilinx dev's InnerShuffle

    @property
    def _perm(self) -> Sequence[int]:
        rank = len(self._shape)
        return self.attributes.get("perm") or [*range(rank - 2), rank - 1, rank - 2]

    @property
    def _moves_whole_words(self) -> bool:
        return self._perm[-1] == len(self._perm) - 1

    def resources(self, fabric: Fabric) -> Resources:
        """It holds two pages, in a bank for each of SIMD elements. A page is what the unmoved leading axes repeat."""
        shape, perm = self._shape, self._perm
        unmoved = sum(1 for _ in itertools.takewhile(lambda axis: perm[axis] == axis, range(len(perm))))
        words, bits = 2 * math.prod(shape[unmoved:]) // self.simd, self.inputs[0].element_bits
        counters = fabric.logic(hls_layer=1, counter_bit=words.bit_length())
        if self._moves_whole_words:  # through one ring buffer
            ring = fabric.memory(1 << (words // 2).bit_length(), self.simd * bits, is_dual_port=True)
            return counters + ring + fabric.logic(register_bit=3 * self.simd * bits)
        # Each bank has its own address, and a crossbar on either side.
        switching = fabric.logic(adder_bit=2 * words.bit_length(), kept_bit=2 * self.simd * bits)
        return counters + (fabric.memory(words, bits, is_dual_port=True) + switching) * self.simd


@record_of("InnerShuffle")
class InnerShuffle(Shuffle):
    """Swaps the last two axes. It has two pages of memory, and gives one when it is full while it fills the other."""

    is_decomposed_by_finn = False

    def limits(self) -> Folding:
        return {}  # the Shuffle that it is made of was folded

    def schedule(self) -> Schedule:
        """It gives a word in every second cycle, as only three reads fit into the six cycles that each takes."""
        page = math.prod(self._shape[-2:]) // self.simd
        needed, taken = loops((page, 0), step=2 * page), loops((page, 1), step=2 * page, start=-2 * page)
        return Schedule(2 * self.output_words(), [needed], [loops(step=2)], [taken], latency=7)


@record_of("OuterShuffle")
class OuterShuffle(InnerShuffle):
    """Reorders whole words, through a ring buffer."""

    def schedule(self) -> Schedule:
        order, free_pointer = self._pointers()
        page = len(order)
        needed = np.minimum.accumulate(np.argsort(order)[::-1])[::-1]  # when it, or a later word, is first given
        # The ring is as long as the read pointer ever steps back, plus the delay of the write pointer.
        ring = 1 << (max(0, -int(np.diff(order, prepend=0).min())) + _POINTER_DELAY + 1).bit_length()
        words = np.arange(-page, page)  # of the page before too, since it may keep the input busy
        has_room = repeated(np.searchsorted(free_pointer, np.arange(page), "right"), step=page)(words - ring)
        taken = (np.maximum.accumulate(has_room - words) + words)[page:]
        pause = max(0, int((taken + _POINTER_DELAY - needed).max()))  # if a page cannot come in early enough
        taken -= pause
        taken[ring:] = np.maximum(taken[ring:], has_room[page + ring :])  # these wait for words of their own page
        step = page + pause
        timetables = [repeated(needed, step)], [loops((page, 1), step=step)], [repeated(taken, step)]
        return Schedule(self.output_words() // page * step, *timetables, stages=8)

    def _pointers(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each cycle of a page the word that is given, and the first word that is still kept.

        A page is what the leading axes that stay in place repeat.
        """
        *outer, channels = self.attributes["transpose_in_shape"]
        shape, perm = [*outer, channels // self.simd], self.attributes["perm"]
        moved = list(itertools.dropwhile(lambda axis: axis == perm[axis], range(len(perm) - 1)))
        order, free_pointer = np.zeros(1, np.int64), np.zeros(1, np.int64)
        enclosing_stride = math.prod(shape[axis] for axis in moved) * shape[-1]
        for axis in (perm[position] for position in (*moved, -1)):
            stride = math.prod(shape[axis + 1 :])
            # The free pointer follows the outer loops, for as long as each stays within a step of the one around it.
            enclosing_stride = stride if stride * shape[axis] <= enclosing_stride else 0
            order = np.add.outer(order, np.arange(shape[axis]) * stride).ravel()
            free_pointer = np.add.outer(free_pointer, np.arange(shape[axis]) * enclosing_stride).ravel()
        return order, free_pointer


@functools.cache
def last_axes_in_chain(*perm: int) -> frozenset[int]:
    """Return the axes that come last somewhere in the chain that FINN makes of a Shuffle.

    That chain is the first of the shortest, where each link swaps the last two axes or else any two others.
    """
    last = len(perm) - 1
    swaps = [(last - 1, last), *itertools.combinations(range(last), 2)]
    orders = [tuple(range(len(perm)))]  # grows while it is walked, breadth first
    last_axes = {orders[0]: frozenset([last])}  # on the way to each order
    for order in itertools.takewhile(lambda _: perm not in last_axes, orders):
        for first, second in swaps:
            swapped = list(order)
            swapped[first], swapped[second] = order[second], order[first]
            if tuple(swapped) not in last_axes:
                last_axes[tuple(swapped)] = last_axes[order] | {swapped[-1]}
                orders.append(tuple(swapped))
    return last_axes[perm]
