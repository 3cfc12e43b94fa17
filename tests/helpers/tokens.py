"""Plain simulations that move one token at a time, to hold the timing model and the FIFO depths against.

`deadlocks` knows no time, and runs programs that are written here from the layers' sources, without their schedules.
`frame_ends` runs the schedules cycle by cycle.
"""

import itertools
import math

import numpy as np

# The steps of a program, each with a port. Words count from the start of the frame.
NEED, ADMIT, WRITE = "need", "admit", "write"  # wait for so many words; let so many leave the FIFO; wait for room


def loop(layer):
    """Give for each round of an HLS loop without a buffer the inputs that it reads and the outputs that it writes."""
    streams = [port for port, tensor in enumerate(layer.inputs) if tensor.constant is None]
    outputs, attributes = range(len(layer.outputs)), layer.attributes
    if layer.kind == "MVAU":
        reads, passes = attributes["MW"] // layer.simd, attributes["MH"] // layer.pe
        for _, each, word in np.ndindex(layer.output_words() // passes, passes, reads):
            yield [0] * (each == 0), [0] * (word == reads - 1)
    elif layer.kind in ("Pool", "VVAU"):
        taps = layer.input_words() // layer.output_words()
        yield from (([0], [0] * (tap == taps - 1)) for _, tap in np.ndindex(layer.output_words(), taps))
    elif layer.kind == "GlobalAccPool":
        yield from [([0], [])] * layer.input_words() + [([], [0])] * layer.output_words()
    elif layer.kind in ("StreamingConcat", "StreamingSplit"):
        parts = layer.inputs if len(streams) > 1 else layer.outputs
        turns = [port for port, part in enumerate(parts) for _ in range(part.channels // layer.simd)]
        for port in turns * math.prod(parts[0].shape[:-1]):
            yield ([port], [0]) if len(streams) > 1 else ([0], [port])
    elif layer.kind == "FMPadding":
        (top, left, _, _), (height, width) = attributes["Padding"], attributes["ImgDim"]
        for y, x, _ in np.ndindex(*layer.outputs[0].shape[1:3], layer.inputs[0].channels // layer.simd):
            yield [0] * (0 <= y - top < height and 0 <= x - left < width), [0]
    elif layer.kind == "UpsampleNearestNeighbour":
        down, across = (new // old for new, old in zip(layer.outputs[0].shape[1:3], layer.inputs[0].shape[1:3]))
        for y, x, _ in np.ndindex(*layer.outputs[0].shape[1:3], layer.inputs[0].channels // layer.simd):
            yield [0] * (y % down == x % across == 0), [0]
    else:  # word by word, where an operand may be broadcast
        *outer, channels = layer.outputs[0].shape
        for index in np.ndindex(*outer, channels // layer.output_elements(0)):
            sizes = {port: layer.inputs[port].shape for port in streams}
            yield [port for port in streams if all(i < n for i, n in zip(index[::-1], sizes[port][::-1]))], outputs


def _in_order(rounds):
    """A round takes its words only when its results have room, so the layer holds nothing."""
    read = {}
    for inputs, outputs in rounds:
        read |= {port: read.get(port, 0) + 1 for port in inputs}
        yield from ((NEED, port, read[port]) for port in inputs)
        yield from ((WRITE, port, 0) for port in outputs)
        yield from ((ADMIT, port, read[port]) for port in inputs)


def _replayed(order, ring, words):
    """Give words in this order from a ring buffer, which starts each frame empty."""
    oldest_in_use = [*np.minimum.accumulate(order[::-1])[::-1], words]
    yield ADMIT, 0, min(ring, words)
    for word, oldest in zip(order, oldest_in_use[1:]):
        yield from [(NEED, 0, word + 1), (WRITE, 0, 0), (ADMIT, 0, min(oldest + ring, words))]
    yield NEED, 0, words


def _window(layer):
    window, words = layer.geometry, layer.input_words()
    rows, columns, folds = window.rows, window.columns, window.channels // layer.simd
    y, x, i, j, fold = np.ogrid[: rows.outputs, : columns.outputs, : rows.kernel, : columns.kernel, :folds]
    pixels = (y * rows.stride + i * rows.dilation) * columns.size + x * columns.stride + j * columns.dilation
    order = pixels * folds + fold
    if layer.is_parallel or window.kernel == (1, 1):
        last_taps = set(order[:, :, -1, -1].ravel())
        return _in_order(([0], [0] * (word in last_taps)) for word in range(words))
    order = order.transpose(0, 1, 4, 2, 3) if window.is_depthwise else order
    return _replayed(order.ravel(), (window.buffered_pixels + window.spare_pixels) * folds, words)


def _pages(layer, page, ahead):
    """Give nothing of a page before all of it is in."""
    for word in range(layer.output_words()):
        yield ADMIT, 0, ahead(word)
        yield from [(NEED, 0, (word // page + 1) * page), (WRITE, 0, 0)]
    yield ADMIT, 0, ahead(layer.output_words())


def _mvau(layer):
    """The RTL has a ring for a vector, and weights that are a stream go into two banks."""
    reads, passes = layer.attributes["MW"] // layer.simd, layer.attributes["MH"] // layer.pe
    ring = max(2, 2 ** math.ceil(math.log2(reads))) if layer.style == "rtl" and passes > 1 else 0
    vectors, matrix = layer.output_words() // passes, layer.attributes["MW"] * passes
    for vector, each, word in np.ndindex(vectors, passes, reads):
        if layer.inputs[1].constant is None:
            matrices_used = vector * (layer.input_words(1) // matrix) // vectors
            yield from [(ADMIT, 1, (matrices_used + 2) * matrix), (NEED, 1, (matrices_used + 1) * matrix)]
        yield from [(ADMIT, 0, vector * reads + ring), (NEED, 0, vector * reads + word + 1)]
        yield from [(WRITE, 0, 0)] * (word == reads - 1)
        if each == (passes - 1 if ring else 0):
            yield ADMIT, 0, vector * reads + word + 1 + ring


def _converter(layer):
    """It has room for one word of each side."""
    word_in, word_out = layer.input_elements(0), layer.output_elements(0)
    for word in range(layer.output_words()):
        yield ADMIT, 0, math.ceil((word + 1) * word_out / word_in)
        yield from [(NEED, 0, math.ceil((word + 1) * word_out / word_in)), (WRITE, 0, 0)]


def program(stage):
    """Give the steps of one frame."""
    layer = stage.layer
    if layer is None:
        ports = ([], [0]) if stage.schedule.written else ([0], [])
        return _in_order([ports] * stage.schedule.iterations)
    match layer.kind:
        case "ConvolutionInputGenerator":
            return _window(layer)
        case "MVAU":
            return _mvau(layer)
        case "StreamingDataWidthConverter":
            return _converter(layer)
        case "HWSoftmax":
            vector = layer.inputs[0].channels // layer.simd
            return _pages(layer, vector, ahead=lambda word: word + vector)
        case "InnerShuffle":
            page = math.prod(layer.inputs[0].shape[-2:]) // layer.simd
            return _pages(layer, page, ahead=lambda word: (word // page + 2) * page)
        case "OuterShuffle":
            return _rows_and_columns_swapped(layer)
    return _in_order(loop(layer))


def _rows_and_columns_swapped(layer):
    """Its ring frees the top pixel of each column that it has given, and all else with the last column."""
    _, height, width, _ = layer.inputs[0].shape
    order = np.arange(layer.input_words()).reshape(height, width, -1).swapaxes(0, 1)
    ring = 2 ** math.ceil(math.log2(max(0, -np.diff(order.ravel(), prepend=0).min()) + 6))
    for column in order:
        yield ADMIT, 0, column[0, 0] + ring
        for word in column.ravel():
            yield from [(NEED, 0, word + 1), (WRITE, 0, 0)]


def _run(actors):
    """Let each actor go on until it yields, for as long as any moves. Tell whether all have ended."""
    while actors:
        moves = [(actor, next(actor, None)) for actor in actors]
        if all(moved is False for _, moved in moves):
            return False
        actors = [actor for actor, moved in moves if moved is not None]
    return True


def _links_at_ports(pipeline):
    inputs = {(link.reader.stage, link.reader.position): index for index, link in enumerate(pipeline.links)}
    return inputs, {(link.writer.stage, link.writer.position): index for index, link in enumerate(pipeline.links)}


def deadlocks(pipeline, depths, frames=3):
    """Tell whether the frames get stuck, where only FIFOs, ring buffers and the queues of RTL layers hold words."""
    (inputs, outputs), links = _links_at_ports(pipeline), pipeline.links
    written, admitted = [0] * len(links), [0] * len(links)

    def actor(index, stage):
        moved = False
        for frame, (step, port, words) in itertools.product(range(frames), list(program(stage))):
            link = (outputs if step == WRITE else inputs)[index, port]
            words += frame * links[link].words
            while (step == NEED and written[link] < words) or (
                step == WRITE and written[link] - admitted[link] >= depths[link] + stage.schedule.holds
            ):
                yield moved
                moved = False
            written[link] += step == WRITE
            admitted[link] = max(admitted[link], words if step == ADMIT else 0)
            moved = True

    return not _run([actor(*numbered) for numbered in enumerate(pipeline.stages)])


def frame_ends(pipeline, depths, frames):
    """Return the cycle in which each frame is out, if each stage follows its schedule and waits where it must."""
    (inputs, outputs), links = _links_at_ports(pipeline), pipeline.links
    arrived, freed = [[] for _ in links], [[] for _ in links]  # the cycles, word by word
    ends = [0] * frames

    def events(index, schedule):
        """In one cycle, a stage first waits and then acts."""
        tables = [(0, "need", inputs, schedule.needed), (1, "take", inputs, schedule.taken or schedule.needed)]
        tables += [(0, "claim", outputs, schedule.written), (1, "write", outputs, schedule.written)]
        for order, kind, links_at, timetables in tables:
            for port, timetable in enumerate(timetables):
                if (link := links_at.get((index, port))) is not None:
                    words = links[link].words
                    for frame, (word, cycle) in itertools.product(
                        range(frames), enumerate(timetable(np.arange(words)))
                    ):
                        earlier, own = divmod(int(cycle), schedule.iterations)
                        yield (frame + earlier) * schedule.cycles + own, order, kind, link, frame * words + word

    def actor(index, stage):
        stall, moved, schedule = 0, False, stage.schedule
        for cycle, _, kind, link, word in sorted(events(index, schedule)):
            if kind == "take":
                freed[link].append(cycle + stall)
            elif kind == "write":
                arrived[link].append(cycle + stall + schedule.delay + 2)
            elif (awaited := word if kind == "need" else word - depths[link] - schedule.holds) >= 0:
                times = (arrived if kind == "need" else freed)[link]
                while len(times) <= awaited:
                    yield moved
                    moved = False
                shown = 2 if kind == "claim" and not schedule.stages else 0
                stall = max(stall, times[awaited] + shown - cycle)
            if stage.layer is None and kind == "need":
                ends[word // links[link].words] = max(ends[word // links[link].words], cycle + stall + 1)
            moved = True

    assert _run([actor(*numbered) for numbered in enumerate(pipeline.stages)]), "deadlock"
    return ends
