"""What surrounds each of our build steps: its configuration is checked before, and its result after."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.finn.configuration import check_values
from qonnx_ext.finn.journal import Topic, current_journal, tell, warn
from qonnx_ext.graph import build_folder
from qonnx_ext.hardware.requantization import Replacement
from qonnx_ext.verification import verify_step

Step = Callable[..., ModelWrapper]


@dataclass(frozen=True)
class ExtraOptions:
    """The arguments of `replace_steps`, which FINN's configuration has no place for."""

    approximate: bool = False
    samples: int | None = None
    fastest: bool = False


def build_step(step: Callable[[ModelWrapper, Any, ExtraOptions], ModelWrapper]) -> Step:
    """Make a step that FINN can call, and that ends the build with FINN's kind of error on bad input."""

    @functools.wraps(step)
    def run(model: ModelWrapper, cfg: Any, extra: ExtraOptions | None = None) -> ModelWrapper:
        try:
            check_values(cfg)
            with upstream.mended_python_models():
                return step(model, cfg, extra or ExtraOptions())
        except ModelError as error:
            raise upstream.user_error(str(error)) from error

    return run


def require_equivalent(step: str, before: ModelWrapper, after: ModelWrapper, samples: int | None) -> None:
    """Stop the build if a step has changed what the model computes, and warn if that cannot be told."""
    if after.model == before.model:
        return
    journal = current_journal(samples)
    report = journal.verifications[step] = journal.verifier.verify(before, after)
    if report.unverified:
        warn(f"the result of {step} is NOT VERIFIED, and the build goes on: {report.unverified}", Topic.VERIFICATION)
    elif not report:
        raise ModelError(f"the result of {step} is {report}")
    else:
        tell(f"the result of {step} is {report}", Topic.VERIFICATION)


def check_on_reference_data(model: ModelWrapper, cfg: Any, kind: str) -> None:
    """Run FINN's own verification, if `verify_steps` lists this kind."""
    listed = {step.name: step.value for step in cfg._resolve_verification_steps()}
    if kind not in listed:
        return
    is_simulated = kind == "FOLDED_HLS_CPPSIM"
    if is_simulated:
        for name, *arguments in (("PrepareCppSim",), ("CompileCppSim",), ("SetExecMode", "cppsim")):
            model = model.transform(upstream.stock(name)(*arguments))
    upstream.stock("verify_step")(model, cfg, listed[kind], need_parent=is_simulated)


def report_approximation(
    replaced: list[Replacement], exact: ModelWrapper, result: ModelWrapper, cfg: Any, samples: int | None
) -> None:
    """Measure the approximate hardware against the exact one, for the console and `approximation.json`."""
    figures: dict[str, float | None] = {"output_error": 0.0, "top1_agreement": None}
    if replaced:
        report = verify_step(exact, result, samples)
        figures = {"output_error": report.output_error, "top1_agreement": report.top1_agreement}
    saved = sum(replacement.saved_bits for replacement in replaced)
    layers = [asdict(replacement) for replacement in replaced]
    path = Path(cfg.output_dir, build_folder.APPROXIMATION)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"layers": layers, "saved_bits": saved, **figures}, indent=2))
    if not replaced:
        return tell("no table is worth approximating, so the hardware stays exact")
    names = ", ".join(repr(replacement.origin) for replacement in replaced)
    warn(
        f"the quantizers {names} are approximated to within one step, which saves {saved:,} bits; "
        f"against the exact hardware, the error of the outputs is {figures['output_error']:.3g}"
    )
