"""Tells whether two models compute the same and, if not, where they part. It shares no arithmetic with the converter.

Each module uses those that are indented below it:

    equivalence         prepares both models, and reaches the verdict
      graph_checks      inputs, outputs, node order and declarations
      trial             goes through the user_samples, or the made_samples that follow from aiming
        accuracy        the figures, with each model running freely
        comparison      runs both models side by side
          pairing       which of the quantized_tensors of one model is which of the other
          noise         how far float rounding may have moved a value, from each node's rounding_errors
        findings        what the samples have left unexercised
        location        the first wrong node
    program             runs one model by the kernels, under datatype_checks; stacking runs many samples at once
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.base import Transformation

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.files import PathLike, load_model
from qonnx_ext.verification.builds import walk_build
from qonnx_ext.verification.equivalence import compare
from qonnx_ext.verification.made_samples import SampleMaker
from qonnx_ext.verification.program import Program
from qonnx_ext.verification.trial import Effort, Prepared, Settings
from qonnx_ext.verification.user_samples import Inputs, Labels, UserData
from qonnx_ext.verification.verdict import Report, VerificationError

__all__ = [
    "Report",
    "StepVerifier",
    "VerificationError",
    "Verified",
    "check_data",
    "verify",
    "verify_rewrite",
    "verify_step",
]

_EFFORT_FOR_A_STEP = Effort(work=12_000, fewest=2, most=32)
_SAMPLES_FOR_EARLIER_STEPS = 64
_REMEMBERED_ELEMENTS = 2**25  # in the constants and traces of one model


def verify(
    before: ModelWrapper | PathLike,
    after: ModelWrapper | PathLike,
    inputs: Inputs | None = None,
    *,
    labels: Labels | None = None,
    seed: int = 0,
    samples: int | None = None,
) -> Report:
    """Compare two models, or a model and the intermediate models in a FINN build folder.

    `inputs` is an array, a dict of arrays by input name, or an .npy or .npz file, with one sample or many. Without
    it, samples are made from `seed`: as many as `samples`, or a number that suits the size of the models.
    `labels`, as classes or one-hot, give the accuracy of both models. They may also be in the .npz of the inputs.
    """
    reference, settings = load_model(before), Settings(inputs, labels, seed, samples)
    if isinstance(after, ModelWrapper) or not os.path.isdir(after):  # noqa: PTH112, Path.is_dir may raise
        return compare(reference, load_model(after), settings)

    def check(model: ModelWrapper, final: Report | None) -> Report:
        """Give all of the user's data to the hardware.

        Earlier steps get a sample that it fails, or the first ones.
        """
        if final is None or inputs is None:
            return compare(reference, model, settings)
        limit = None if final.failing_input else min(samples or _SAMPLES_FOR_EARLIER_STEPS, _SAMPLES_FOR_EARLIER_STEPS)
        return compare(reference, model, Settings(final.failing_input or inputs, None, seed, limit))

    return walk_build(Path(after), check)


def check_data(model: ModelWrapper | PathLike, inputs: Inputs | None, labels: Labels | None = None) -> None:
    """Raise ModelError if `verify` would refuse this data for the model, so that a build can fail before it starts."""
    settings = Settings(inputs, labels)
    if settings.inputs is not None:
        with np.errstate(all="ignore"):
            program = Program(load_model(model))
            UserData(settings.inputs, labels, program.run(SampleMaker(program, 0)()), (), None)


def verify_rewrite(before: ModelWrapper, after: ModelWrapper) -> Report:
    """Verify a result of our own, whose tensors may be renamed, so that inputs and outputs pair up by position."""
    return _verify_own(before, after, Settings(by_position=True))


def verify_step(before: ModelWrapper, after: ModelWrapper, samples: int | None = None) -> Report:
    """Verify a single step of a build."""
    return StepVerifier(samples).verify(before, after)


class StepVerifier:
    """Verifies the steps of one build, and prepares and runs each model only once.

    It remembers the latest result, which is the next step's reference, and the first reference,
    against which the hardware is held in the end. Models are known by a hash of their content, so
    one that was edited in between is prepared afresh.
    """

    def __init__(self, samples: int | None = None) -> None:
        self._settings = Settings(samples=samples, effort=_EFFORT_FOR_A_STEP, by_position=True)
        self._first_key: bytes | None = None
        self._remembered: dict[bytes, Prepared] = {}

    def verify(self, before: ModelWrapper, after: ModelWrapper) -> Report:
        """Do as `verify_rewrite`, but on fewer samples unless their number was given."""
        before_key, after_key = (hashlib.sha256(model.model.SerializeToString()).digest() for model in (before, after))
        self._first_key = self._first_key or before_key
        reference, result = self._remembered.get(before_key, Prepared()), Prepared()
        self._remembered = {key: kept for key, kept in self._remembered.items() if key == self._first_key}
        report = _verify_own(before, after, self._settings, (reference, result))
        for key, prepared in ((before_key, reference), (after_key, result)):
            if report and key in (self._first_key, after_key) and prepared.elements <= _REMEMBERED_ELEMENTS:
                self._remembered.setdefault(key, prepared)
        return report


def _verify_own(
    before: ModelWrapper, after: ModelWrapper, settings: Settings, prepared: tuple[Prepared, Prepared] | None = None
) -> Report:
    """Compare, but give no verdict if the first model cannot be run, which says nothing against the second."""
    try:
        return compare(before, after, settings, prepared)
    except ModelError as error:
        return Report(unverified=str(error))


class Verified(Transformation):
    """Runs any Transformation until it is done, and raises VerificationError if the model's function changed."""

    def __init__(self, transformation: Transformation, inputs: Inputs | None = None) -> None:
        super().__init__()
        self._transformation, self._inputs = transformation, inputs

    def apply(self, model: ModelWrapper) -> tuple[ModelWrapper, bool]:
        result = model.transform(self._transformation)
        report = verify(model, result, self._inputs)
        if not report:
            raise VerificationError(type(self._transformation).__name__, report)
        return result, False
