"""Reaches the verdict on two models."""

from __future__ import annotations

from contextlib import closing

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.graph.runner import collector_paused
from qonnx_ext.graph.values import static_shape
from qonnx_ext.verification import graph_checks
from qonnx_ext.verification.program import Program, input_shapes
from qonnx_ext.verification.progress import Progress
from qonnx_ext.verification.trial import Prepared, Settings, Trial
from qonnx_ext.verification.verdict import BrokenResultError, Report, UnverifiableError, blaming_second_model


def compare(
    before: ModelWrapper, after: ModelWrapper, settings: Settings, prepared: tuple[Prepared, Prepared] | None = None
) -> Report:
    """Compare two models, and fill in what is `prepared` of each.

    A bad first model or bad data raises ModelError. A bad second model is not equivalent.
    """
    first, second = prepared or (Prepared(), Prepared())
    try:
        with np.errstate(all="ignore"), closing(Progress()) as progress:
            with collector_paused():
                first.program = first.program or Program(before, input_shapes(after))
                with blaming_second_model():
                    second.program = Program(after, [static_shape(value) for value in first.program.inputs])
            first.program.reset()
            report = graph_checks.match_interfaces(first.program, second.program, settings.by_position)
            if not report.problems:
                Trial(first, second, settings, progress, report).run()
                graph_checks.check_declarations((before, first.program), (after, second.program), report)
            return report
    except BrokenResultError as error:
        return Report(problems=[str(error)])
    except UnverifiableError as error:
        return Report(unverified=str(error))
    except MemoryError:
        return Report(unverified="a run of the models does not fit in memory")
