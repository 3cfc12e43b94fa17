"""Reaches the verdict on two models: chooses the samples, runs them, and writes the report."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.runner import collector_paused
from qonnx_ext.graph.values import static_shape
from qonnx_ext.verification import graph_checks
from qonnx_ext.verification.accuracy import OutputFigures
from qonnx_ext.verification.comparison import Comparison, Run
from qonnx_ext.verification.location import locate
from qonnx_ext.verification.made_samples import SampleMaker
from qonnx_ext.verification.program import Program, Sample, Trace, input_shapes
from qonnx_ext.verification.user_samples import Inputs, read_samples
from qonnx_ext.verification.verdict import BrokenResultError, Report, UnverifiableError, blaming_second_model

_PAIRING_SAMPLES = 8
_PAIRING_ELEMENTS = 2**23  # of the first model, held at once
_SAMPLES_AFTER_A_FAULT = 16  # they only refine the output error
_QUIET_SECONDS = 1
_SECONDS_PER_UPDATE = 0.25


@dataclass(frozen=True)
class Effort:
    """How many samples are made: as many as this much `Program.work` pays for, within bounds."""

    work: int = 40_000
    fewest: int = 4
    most: int = 256


@dataclass(frozen=True)
class Settings:
    """What a comparison runs on."""

    inputs: Inputs | None = None
    seed: int = 0
    samples: int | None = None
    effort: Effort = field(default_factory=Effort)
    by_position: bool = False  # whether inputs and outputs pair up by position even where their names match


@dataclass
class Prepared:
    """What a comparison has worked out about one model, which a later comparison can start from."""

    program: Program | None = None
    maker: SampleMaker | None = None
    traces: list[Trace] = field(default_factory=list)  # on samples from the maker

    @property
    def elements(self) -> int:
        """Count the numbers that it holds."""
        tensors = [self.program.constants if self.program else {}, *(trace.stored for trace in self.traces)]
        return sum(data.size for held in tensors for data in held.values())


def compare(
    before: ModelWrapper, after: ModelWrapper, settings: Settings, prepared: tuple[Prepared, Prepared] | None = None
) -> Report:
    """Compare two models, and fill in what is `prepared` of each.

    A bad first model or bad data raises ModelError. A bad second model is not equivalent.
    """
    if settings.samples is not None and settings.samples < 1:
        raise ModelError(f"the number of samples must be positive, not {settings.samples}")
    if settings.seed < 0:
        raise ModelError(f"the seed must not be negative, as {settings.seed} is")
    first, second = prepared or (Prepared(), Prepared())
    try:
        with np.errstate(all="ignore"), closing(_Progress()) as progress:
            with collector_paused():
                first.program = first.program or Program(before, input_shapes(after))
                with blaming_second_model():
                    second.program = Program(after, [static_shape(value) for value in first.program.inputs])
            first.program.reset()
            report = graph_checks.match_interfaces(first.program, second.program, settings.by_position)
            if not report.problems:
                comparison = Comparison(first.program, second.program, progress.update)
                _Trial(comparison, settings, progress, report).run(first, second)
                graph_checks.check_declarations((before, first.program), (after, second.program), report)
            return report
    except BrokenResultError as error:
        return Report(problems=[str(error)])
    except UnverifiableError as error:
        return Report(unverified=str(error))
    except MemoryError:
        return Report(unverified="a run of the models does not fit in memory")


class _Trial:
    """Runs the samples, and writes what they show into the report."""

    def __init__(self, comparison: Comparison, settings: Settings, progress: _Progress, report: Report) -> None:
        self._comparison, self._settings, self._progress, self._report = comparison, settings, progress, report
        self._before, self._after = comparison.before, comparison.after
        self._figures = OutputFigures()
        self._pairing_runs: list[Run] = []
        self._free_traces: list[Trace] = []  # of the second model, on the samples of those runs

    def run(self, first: Prepared, second: Prepared) -> None:
        settings, given = self._settings, None
        if settings.inputs is not None:
            other_names = [value.name for value in self._after.inputs]
            given = read_samples(settings.inputs, self._before.inputs, other_names)[: settings.samples]
        self._maker = first.maker = second.maker = first.maker or SampleMaker(self._before, settings.seed)
        # Tensors are paired on made samples even where the user's decide, since those may be few or alike.
        tried, work_per_sample = self._pair(first.traces)
        first.traces, second.traces = [run.before for run in self._pairing_runs], self._free_traces
        if self._pairing_runs:
            self._report.problems += graph_checks.unlike_outputs(first.traces[0], self._pairing_runs[0].after)
        if self._report.problems:
            return
        if given is not None:
            count, ready, samples, tried = len(given), iter(list[Run]()), iter(given), 0
        else:
            affordable = np.clip(settings.effort.work / work_per_sample, settings.effort.fewest, settings.effort.most)
            count = settings.samples or max(int(affordable), tried)
            ready, samples = iter(self._pairing_runs[:count]), (self._maker() for _ in range(count - tried))
        self._judge(itertools.chain(ready, self._runs(samples, range(tried, count))), count)
        self._measure_rest(itertools.chain((run.before.sample for run in ready), samples))
        self._report.output_error = self._figures.output_error
        self._report.top1_agreement = self._figures.top1_agreement

    def _pair(self, known: list[Trace]) -> tuple[int, float]:
        """Pair the quantized tensors on the first samples. Return their number, and the work for each."""
        before, after = self._before, self._after
        before.work, after.work = len(known) * before.work_per_run, 0
        started = [self._comparison.start(sample) for sample in known] or [self._comparison.start(self._maker())]
        elements = sum(math.prod(before.shapes.get(value, ())) for value in before.varying)
        affordable = min(_PAIRING_SAMPLES, _PAIRING_ELEMENTS // (elements + 1))
        while len(started) < (affordable if any(started) else _PAIRING_SAMPLES):
            started.append(self._comparison.start(self._maker()))
        self._pairing_runs = [run for run in started if run is not None]
        self._comparison.finish(self._pairing_runs)
        return len(started), (1 + before.work + after.work) / len(started)

    def _runs(self, samples: Iterable[Sample], numbers: range) -> Iterator[Run]:
        """Run the samples one by one, and leave out those on which the first model gives NaN."""
        for number, sample in zip(numbers, samples):
            self._progress.activity = f"sample {number + 1} of {numbers.stop}"
            yield from filter(None, [self._comparison.run(sample)])

    def _judge(self, runs: Iterator[Run], count: int) -> None:
        """Go through the runs up to the first with a wrong output."""
        report, comparison = self._report, self._comparison
        outputs_seen: Counter[int] = Counter()
        first_runs: list[Run] = []
        hidden_fault = None  # a run with wrong levels, but right outputs
        for run in runs:
            run = comparison.second_opinion(run) if run.wrong_outputs else run
            report.samples += 1
            report.noise_flips += run.noise_flips
            free_trace = self._measure(run)
            outputs_seen[_fingerprint(run.before.outputs)] += 1
            if run.wrong_outputs:
                return self._report_fault(run)
            if len(first_runs) < max(1, len(self._pairing_runs)):
                first_runs.append(run)
                self._free_traces.append(free_trace)
            hidden_fault = hidden_fault or (run if run.wrong_levels else None)
            del run, free_trace  # or they would be held while the next are made
        if not report.samples:
            raise UnverifiableError("the first model gives NaN for every sample")
        if hidden_fault is not None and not comparison.pairings.keys().isdisjoint(hidden_fault.wrong_levels):
            self._pursue(hidden_fault, tries=2 * count if self._settings.inputs is None else 0)
        if objection := comparison.wide_before.objection([run.before_noise for run in first_runs]):
            report.unverified = f"in the first model, {objection}"
        elif objection := comparison.wide_after.objection([run.after_noise for run in first_runs]):
            report.unverified = f"in the second model, {objection}"
        if report.samples < count:
            report.warnings.append(f"{count - report.samples} samples were left out, since the first model gives NaN")
        if report.samples >= 4 and max(outputs_seen.values()) > 0.9 * report.samples:
            report.warnings.append("the outputs hardly depend on the samples, so this shows little; give real inputs")

    def _measure(self, run: Run) -> Trace:
        """Add a run to the figures. Return the second model's trace with no flip undone."""
        free_trace = self._after.run(run.before.sample) if run.noise_flips else run.after
        self._figures.add(run.before.outputs, free_trace.outputs)
        return free_trace

    def _measure_rest(self, samples: Iterable[Sample]) -> None:
        """Add the samples that a fault has left over to the figures."""
        is_asked_for = self._settings.inputs is not None or self._settings.samples is not None
        self._progress.activity = "output error"
        for sample in itertools.islice(samples, None if is_asked_for else _SAMPLES_AFTER_A_FAULT):
            wanted = self._before.run(sample, self._progress.update).outputs
            if not any(data.dtype.kind == "f" and np.isnan(data).any() for data in wanted):
                with blaming_second_model():
                    self._figures.add(wanted, self._after.run(sample).outputs)

    def _pursue(self, run: Run, tries: int) -> None:
        """Wander among the samples on which levels differ, in search of one on which an output does."""

        def nearby() -> Iterator[Sample]:
            while True:
                yield self._maker.near(run.before.sample)

        for attempt in self._runs(nearby(), range(tries)):
            if attempt.wrong_outputs:
                if self._comparison.second_opinion(attempt) is attempt:  # else a wrong pairing made the difference
                    self._measure(attempt)
                    self._report_fault(attempt)
                return
            run = attempt if attempt.wrong_levels else run
        divergence = locate(self._comparison, run, self._pairing_runs)
        self._report.warnings.append(f"no sample carried this difference to an output: {divergence}")

    def _report_fault(self, run: Run) -> None:
        report = self._report
        for reference, output in zip(self._before.outputs, self._after.outputs):
            if (wrong := run.wrong_outputs.get(output)) is not None:
                errors = f"{100 * wrong.share:.3g}% of its values, by up to {wrong.largest:.3g}"
                report.problems.append(f"output {reference.name!r} differs in {errors}")
        report.divergence = locate(self._comparison, run, self._pairing_runs)
        report.failing_input = {value.name or "": data for value, data in zip(self._before.inputs, run.before.sample)}


def _fingerprint(outputs: list[np.ndarray]) -> int:
    return hash(tuple(number for data in outputs if data.dtype.kind != "O" for number in data.flat[:4096].tolist()))


class _Progress:
    """Keeps one line on the terminal up to date, once a verification has taken a second."""

    def __init__(self) -> None:
        streams = (sys.stderr, sys.__stderr__)  # during a build, FINN sends the first to its log
        self._terminal = next((stream for stream in streams if getattr(stream, "isatty", bool)()), None)
        self._start = time.monotonic()
        self._next_update = self._start + _QUIET_SECONDS
        self.activity = "first samples"

    def update(self) -> None:
        if self._terminal is not None and (now := time.monotonic()) >= self._next_update:
            line = f"\rverifying: {self.activity} ({now - self._start:.0f} s)\x1b[K"
            print(line, end="", file=self._terminal, flush=True)
            self._next_update = now + _SECONDS_PER_UPDATE

    def close(self) -> None:
        """Erase the line, if it was shown."""
        if self._next_update > self._start + _QUIET_SECONDS:
            print("\r\x1b[K", end="", file=self._terminal, flush=True)
