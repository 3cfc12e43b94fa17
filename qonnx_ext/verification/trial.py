"""Runs two models on the samples, and writes what these show into the report."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from qonnx_ext.errors import ModelError
from qonnx_ext.verification import graph_checks
from qonnx_ext.verification.accuracy import OutputFigures, find_classifier
from qonnx_ext.verification.comparison import Comparison, Run
from qonnx_ext.verification.findings import Findings
from qonnx_ext.verification.location import locate
from qonnx_ext.verification.made_samples import SampleMaker
from qonnx_ext.verification.program import Program, Sample, Trace
from qonnx_ext.verification.progress import Progress
from qonnx_ext.verification.stacking import StackedProgram, UnstackableError
from qonnx_ext.verification.user_samples import Chunk, Inputs, Labels, UserData
from qonnx_ext.verification.verdict import Report, UnverifiableError, blaming_second_model

_PAIRING_SAMPLES = 8
_SAMPLES_TO_PAIR_ANEW = 64
_PAIRING_ELEMENTS = 2**23  # of the first model, held at once
_STACKED_RUNS = 512
_STACKED_ELEMENTS = 2**21
_SAMPLES_AFTER_A_FAULT = 16  # they only refine the output error
_MOST_HARMLESS_ERROR = 1e-5  # of an output's largest value

_BothOutputs = Callable[[Sample], tuple[list[np.ndarray], list[np.ndarray]]]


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
    labels: Labels | None = None
    seed: int = 0
    samples: int | None = None
    effort: Effort = field(default_factory=Effort)
    by_position: bool = False  # whether inputs and outputs pair up by position even where their names match

    def __post_init__(self) -> None:
        if self.samples is not None and self.samples < 1:
            raise ModelError(f"the number of samples must be positive, not {self.samples}")
        if self.seed < 0:
            raise ModelError(f"the seed must not be negative, as {self.seed} is")
        if self.labels is not None and self.inputs is None:
            raise ModelError("labels need the inputs that they belong to")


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


class Trial:
    """One comparison of two prepared models."""

    def __init__(self, first: Prepared, second: Prepared, settings: Settings, progress: Progress, report: Report):
        assert first.program and second.program
        self._settings, self._progress, self._report = settings, progress, report
        self._first, self._second = first, second
        self._before, self._after, self._unstacked_after = first.program, second.program, second.program
        self._maker = first.maker = second.maker = first.maker or SampleMaker(self._before, settings.seed)
        first.traces = first.traces or [self._before.run(self._maker(), progress.update)]
        if (frames := graph_checks.frames_in_a_batch(self._before, self._after)) > 1:
            self._after = StackedProgram(self._after, frames)
        # A stacked program needs the shapes of a run on one frame.
        if frames > 1 or settings.inputs is not None:
            stacks = StackedProgram(second.program, frames).frames_of(first.traces[0].sample)
            with blaming_second_model():
                second.program.run([stack[0, ...] for stack in stacks])
        self._elements = sum(math.prod(self._before.shapes.get(value, ())) for value in self._before.varying)
        self._findings = Findings()
        self._harmless_error = 0.0  # the largest that noise has explained without a flip
        # The verdict leaves float16 roundings out, since an allowance for them would hide faults.
        self._measured_before = self._before.rounding_to_float16()

    def run(self) -> None:
        """Fill the report in."""
        settings, report, known = self._settings, self._report, self._first.traces
        data = None
        if settings.inputs is not None:
            other_names = [value.name for value in self._after.inputs]
            data = UserData(settings.inputs, settings.labels, known[0], other_names, settings.samples)
        self._figures = OutputFigures(data.classifier if data else find_classifier(known[0], for_labels=False))

        # Tensors are paired on made samples even where the user's decide, since those may be few or
        # alike.
        self._before.work, self._after.work = len(known) * self._before.work_per_run, 0
        tried = self._pair(itertools.chain(known, iter(self._maker, None)))
        work_per_sample = (1 + self._before.work + self._after.work) / tried
        affordable = int(np.clip(settings.effort.work / work_per_sample, settings.effort.fewest, settings.effort.most))
        self._first.traces = [run.before for run in self._pairing_runs]
        for run in self._pairing_runs[:1]:
            report.problems += graph_checks.unlike_outputs(run.before, run.after)
        if report.problems:
            return

        if data is None:
            count = settings.samples or max(affordable, tried)
            self._run_made_samples(count, tried)
            count += 0 if settings.samples else self._screen_made_samples(count)
        else:
            count = data.count
            self._run_user_samples(data, affordable)
        self._figures.write_into(report)
        if not report.problems:
            self._conclude(count)

    def _pair(self, samples: Iterator[Sample | Trace]) -> int:
        """Begin a comparison, which pairs the quantized tensors on the first samples.

        Return their number.
        """
        self._comparison = Comparison(self._before, self._after, self._progress.update)
        affordable = min(_PAIRING_SAMPLES, _PAIRING_ELEMENTS // (self._elements + 1))
        started: list[Run | None] = []
        for sample in samples:
            started.append(self._comparison.start(sample))
            if len(started) >= (affordable if any(started) else _PAIRING_SAMPLES):
                break
        self._pairing_runs = [run for run in started if run is not None]
        self._comparison.finish(self._pairing_runs)
        return len(started)

    def _run_made_samples(self, count: int, tried: int) -> None:
        """Judge the runs that paired the tensors, and further ones up to the first that fails."""
        report, samples = self._report, (self._maker() for _ in range(count - tried))
        ready = iter(self._pairing_runs[:count])
        for run in filter(None, itertools.chain(ready, map(self._comparison.run, samples))):
            run = self._judge(run)
            report.samples += 1
            self._progress.activity = f"sample {min(report.samples + 1, count)} of {count}"
            free_trace = self._after.run(run.before.sample) if run.noise_flips else run.after  # with no flip undone
            self._learn_from(run, self._measure(run.before, free_trace))
            if report.samples <= len(self._pairing_runs) and self._after.frames == 1:
                self._second.traces.append(free_trace)
            if report.problems:
                break
            del run, free_trace  # or they would be held while the next are made
        left_over = itertools.chain((run.before.sample for run in ready), samples)
        for sample in itertools.islice(left_over, self._settings.samples or _SAMPLES_AFTER_A_FAULT):
            reference = self._before.run(sample, self._progress.update)
            with blaming_second_model():
                self._measure(reference, self._after.run(sample))

    def _screen_made_samples(self, done: int) -> int:
        """Run further samples, and judge only those with a larger error than any before. Return their number.

        Where the noise takes most of the work, as in a deep float network, many more are affordable so.
        """
        before, after, effort = self._before, self._after, self._settings.effort
        affordable = min(effort.most, int(effort.work / (1 + before.work_per_run + after.work_per_run)))
        for extra in range(affordable - done):
            if self._report.problems or before.work + after.work > 2 * effort.work:
                return extra
            reference, measured = before.run(self._maker(), self._progress.update), self._figures.samples
            with blaming_second_model():
                error = self._measure(reference, after.run(reference.sample))
            self._report.samples += self._figures.samples > measured  # not one with NaN
            if error > self._harmless_error and (run := self._comparison.run(reference)):
                self._learn_from(self._judge(run), error)
        return max(affordable - done, 0)

    def _learn_from(self, run: Run, error: float) -> None:
        """Note the relative error of a judged run, if noise alone has caused it."""
        if not run.noise_flips and error <= _MOST_HARMLESS_ERROR:
            self._harmless_error = max(self._harmless_error, error)

    def _measure(self, before: Trace, after: Trace) -> float:
        """Add one sample to the figures, and return its largest relative error."""
        if self._measured_before is not self._before:
            before = self._measured_before.run(before.sample)
        outputs = zip(self._after.outputs, after.outputs, before.outputs)
        found = [self._after.as_batch(value, data, wanted.shape) for value, data, wanted in outputs]
        return self._figures.add([data[None] for data in before.outputs], [data[None] for data in found])[0]

    def _run_user_samples(self, data: UserData, affordable: int) -> None:
        """Measure all samples, many at a time.

        Judge the first ones, and each with a larger error than any before.
        """
        report = self._report
        report.real_inputs = True
        report.warnings += data.warnings
        before, after = StackedProgram(self._measured_before), StackedProgram(self._unstacked_after, self._after.frames)
        shapes = [self._before.shapes[value] for value in self._before.outputs]
        runs_at_once = int(np.clip(_STACKED_ELEMENTS // (self._elements + 1), 1, _STACKED_RUNS))

        def outputs(samples: Sample) -> tuple[list[np.ndarray], list[np.ndarray]]:
            wanted = before.outputs_for(samples, shapes)
            with blaming_second_model():
                return wanted, after.outputs_for(samples, shapes)

        # Made samples differ in every way, and so show which nodes can take many samples in one
        # call.
        try:
            if runs_at_once > 1:
                outputs([np.stack(arrays) for arrays in zip(*(self._maker() for _ in range(_PAIRING_SAMPLES)))])
        except UnstackableError:
            runs_at_once = 1
        # Models that differ on made samples may agree on real ones, as after --input-quant. Then
        # those pair better.
        if any(run.wrong_outputs for run in self._pairing_runs) and data.count >= _PAIRING_SAMPLES * data.batch:
            self._pair([stack[0, ...] for stack in chunk.inputs] for chunk in data.chunks(1))

        done = 0
        for chunk in data.chunks(runs_at_once):
            for sample, error in self._measure_chunk(chunk, data.batch, outputs):
                done += 1
                self._progress.activity = f"sample {min(done * data.batch, data.count)} of {data.count}"
                self._progress.update()
                is_telling = done <= affordable or error > self._harmless_error
                if is_telling and not report.problems and (run := self._comparison.run(sample)):
                    self._learn_from(self._judge(run), error)
        report.samples = self._figures.samples

    def _measure_chunk(self, chunk: Chunk, batch: int, outputs: _BothOutputs) -> Iterator[tuple[Sample, float]]:
        """Add a chunk to the figures.

        Give each of its runs' inputs, with the largest relative error of that run.
        """
        runs = len(chunk.inputs[0])
        try:
            wanted, found = outputs(chunk.inputs)
        except UnstackableError:  # the size of a tensor depends on the data
            if runs == 1:
                raise
            for index in range(runs):
                yield from self._measure_chunk(chunk.run(index, batch), batch, outputs)
            return
        by_sample = [[_by_sample(data, batch)[: chunk.size] for data in results] for results in (wanted, found)]
        errors = self._figures.add(by_sample[0], by_sample[1], chunk.labels)
        for index in range(runs):
            yield [stack[index, ...] for stack in chunk.inputs], errors[index * batch : (index + 1) * batch].max()

    def _judge(self, run: Run) -> Run:
        """Report the run if an output is wrong.

        Return the run that counts, which may be a second try.
        """
        run = self._comparison.second_opinion(run) if run.wrong_outputs else run
        self._report.noise_flips += run.noise_flips
        if run.wrong_outputs:
            self._report_fault(run)
        else:
            self._findings.add(run, runs_to_keep=len(self._pairing_runs))
        return run

    def _conclude(self, count: int) -> None:
        """Say what weakens the verdict, once no sample has failed."""
        report, comparison, findings = self._report, self._comparison, self._findings
        if not findings.first_runs:
            raise UnverifiableError("the first model gives NaN for every sample")
        if (run := findings.hidden_fault) and not comparison.pairings.keys().isdisjoint(run.wrong_levels):
            self._pursue(run, tries=0 if report.real_inputs else 2 * count)
        if objection := comparison.wide_before.objection([run.before_noise for run in findings.first_runs]):
            report.unverified = f"in the first model, {objection}"
        elif objection := comparison.wide_after.objection([run.after_noise for run in findings.first_runs]):
            report.unverified = f"in the second model, {objection}"
        if report.samples < count:
            report.warnings.append(f"{count - report.samples} samples were left out, since the first model gives NaN")
        report.warnings += findings.blind_spots(report.real_inputs)
        if self._measured_before is not self._before:
            report.warnings.append(
                "the first model computes in float16: the verdict is for float32 arithmetic, "
                "and the figures show what its roundings change"
            )

    def _pursue(self, run: Run, tries: int) -> None:
        """Wander among the samples on which levels differ, in search of one on which an output does."""
        for _ in range(tries):
            attempt = self._comparison.run(self._maker.near(run.before.sample))
            if attempt and attempt.wrong_outputs:
                # If a second try passes, a wrong pairing made the difference.
                if self._comparison.second_opinion(attempt) is attempt:
                    self._measure(attempt.before, self._after.run(attempt.before.sample))
                    self._figures.write_into(self._report)
                    self._report_fault(attempt)
                return
            run = attempt if attempt and attempt.wrong_levels else run
        if not self._is_due_to_pairing(run):
            divergence = locate(self._comparison, run, self._pairing_runs)
            self._report.warnings.append(f"no sample carried this difference to an output: {divergence}")

    def _is_due_to_pairing(self, run: Run) -> bool:
        """Tell whether a run's wrong levels vanish once the tensors are paired on it and on many more samples.

        Where channels were removed, a few samples may not tell the remaining ones apart.
        """
        count = min(_SAMPLES_TO_PAIR_ANEW, _PAIRING_ELEMENTS // (self._elements + 1))
        anew = Comparison(self._before, self._after, self._progress.update)
        started = [anew.start(run.before), *(anew.start(self._maker()) for _ in range(count))]
        runs = list(filter(None, started))
        anew.finish(runs)
        return run.wrong_levels.keys() <= anew.pairings.keys() and not runs[0].wrong_levels

    def _report_fault(self, run: Run) -> None:
        report = self._report
        for reference, output in zip(self._before.outputs, self._after.outputs):
            if (wrong := run.wrong_outputs.get(output)) is not None:
                errors = f"{100 * wrong.share:.3g}% of its values, by up to {wrong.largest:.3g}"
                report.problems.append(f"output {reference.name!r} differs in {errors}")
        report.divergence = locate(self._comparison, run, self._pairing_runs)
        report.failing_input = {value.name or "": data for value, data in zip(self._before.inputs, run.before.sample)}


def _by_sample(runs: np.ndarray, batch: int) -> np.ndarray:
    """Put the samples of several runs of an output along the first axis.

    A constant output is repeated.
    """
    has_batch = batch > 1 and runs.shape[1:2] == (batch,)
    return runs.reshape(len(runs) * batch, *runs.shape[2:]) if has_batch else runs.repeat(batch, axis=0)
