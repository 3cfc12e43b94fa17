"""A design as FINN stitches it: its layers and the width converters between them, all joined by FIFOs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from qonnx_ext.hardware.design import Design, Port, Stream
from qonnx_ext.hardware.layers.converter import WidthConverter
from qonnx_ext.hardware.record import Layer
from qonnx_ext.hardware.schedule import EVERY_CYCLE, Schedule


class UnknownSchedule(Exception):
    """The design has a layer of which we do not know when it reads and writes."""


@dataclass(frozen=True)
class Stage:
    layer: Layer | None  # None for the sender of an input and the receiver of an output, which never pause
    schedule: Schedule


@dataclass(frozen=True)
class End:
    """Where a FIFO meets a stage."""

    stage: int  # an index into `Pipeline.stages`
    position: int = 0  # among that stage's inputs or outputs
    port: Port | None = None  # the same place in the design; None on a stage that is no layer of it


@dataclass(frozen=True)
class Link:
    """The place of one FIFO. A stream that needs a width converter has two."""

    writer: End
    reader: End
    words: int  # in a frame
    width: int  # of a word, in bits

    @property
    def depth(self) -> int:
        """The depth that the layers at its ends ask for."""
        return max(end.port.depth for end in (self.writer, self.reader) if end.port is not None)


@dataclass(frozen=True)
class Pipeline:
    stages: list[Stage] = field(default_factory=list)  # each comes after those that it reads
    links: list[Link] = field(default_factory=list)  # in the order of their readers

    @classmethod
    def of(cls, design: Design) -> Pipeline:
        """Raises UnknownSchedule if a layer's schedule is not known."""
        layers = [_stage_of(layer) for layer in design.layers]
        streams_into: dict[int | None, list[Stream]] = defaultdict(list)
        for stream in design.streams:
            streams_into[stream.reader.layer if stream.reader else None].append(stream)
        pipeline = cls()
        stage_numbers: list[int] = []  # of the layers

        def written(port: Port) -> tuple[End, int, int]:
            layer, end = design.layers[port.layer], End(stage_numbers[port.layer], port.position, port)
            return end, layer.output_words(port.position), layer.output_width(port.position)

        for index, (layer, stage) in enumerate(zip(design.layers, layers)):
            inputs = []
            for stream in streams_into[index]:
                assert stream.reader is not None
                words, width = layer.input_words(stream.reader.position), layer.input_width(stream.reader.position)
                if stream.writer is None:
                    writer = pipeline._add(Stage(None, Schedule(words, [], [EVERY_CYCLE])))
                else:
                    writer, words_written, width_written = written(stream.writer)
                    if words_written != words:
                        converting = WidthConverter.between(stream.tensor, words_written, words)
                        converter = pipeline._add(_stage_of(replace(converting, origin=layer.origin)))
                        pipeline.links.append(Link(writer, converter, words_written, width_written))
                        writer = converter
                inputs.append((writer, stream.reader, words, width))
            stage_numbers.append(pipeline._add(stage).stage)
            for writer, port, words, width in inputs:
                pipeline.links.append(Link(writer, End(stage_numbers[index], port.position, port), words, width))
        for stream in streams_into[None]:
            assert stream.writer is not None
            writer, words, width = written(stream.writer)
            receiver = pipeline._add(Stage(None, Schedule(words, [EVERY_CYCLE], [])))
            pipeline.links.append(Link(writer, receiver, words, width))
        return pipeline

    @property
    def cycles(self) -> int:
        """The cycles a frame, with FIFOs that are deep enough: those of the slowest stage."""
        return max(stage.schedule.cycles for stage in self.stages)

    @property
    def slowest(self) -> tuple[Layer, int]:
        """The layer with the most cycles, and those. A width converter counts only if it is slower than all others."""
        timed = [(stage.layer, stage.schedule.cycles) for stage in self.stages if stage.layer is not None]
        return max(timed, key=lambda pair: (pair[1], bool(pair[0].name)))

    def _add(self, stage: Stage) -> End:
        self.stages.append(stage)
        return End(len(self.stages) - 1)


def _stage_of(layer: Layer) -> Stage:
    schedule = layer.schedule() if layer.style else None  # HLS and RTL differ, so FINN must have chosen
    if schedule is None or not _covers_its_streams(schedule, layer):
        kind = "_".join(filter(None, (layer.kind, layer.style)))
        raise UnknownSchedule(f"the timing of layer {layer.name!r} ({kind}) is not known")
    return Stage(layer, schedule)


def _covers_its_streams(schedule: Schedule, layer: Layer) -> bool:
    """Someone else's graph may have a stream where the record expects a constant, or shapes that it does not expect."""
    streams = [port for port, tensor in enumerate(layer.inputs) if tensor.constant is None]
    if not streams or streams[-1] >= len(schedule.needed):
        return False
    ports = [(schedule.needed[port], layer.input_words(port)) for port in streams]
    ports += [(timetable, layer.output_words(port)) for port, timetable in enumerate(schedule.written)]
    return all(words > 0 and timetable(np.array([words - 1]))[0] < schedule.iterations for timetable, words in ports)
