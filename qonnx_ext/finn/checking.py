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
from qonnx_ext.finn.journal import Topic, record_verification
from qonnx_ext.finn.messages import tell, warn
from qonnx_ext.graph import build_folder
from qonnx_ext.hardware.requantization import Replacement
from qonnx_ext.verification import verify_step


@dataclass(frozen=True)
class Wishes:
    """The arguments of `replace_steps`, which FINN's configuration has no place for."""

    approximate: bool = False
    samples: int | None = None


Step = Callable[..., ModelWrapper]


def build_step(step: Callable[[ModelWrapper, Any, Wishes], ModelWrapper]) -> Step:
    """Bad input ends the build with FINN's kind of error."""

    @functools.wraps(step)
    def run(model: ModelWrapper, cfg: Any, wishes: Wishes | None = None) -> ModelWrapper:
        try:
            check_values(cfg)
            with upstream.mended_python_models():
                return step(model, cfg, wishes or Wishes())
        except ModelError as error:
            raise upstream.user_error(str(error)) from error

    return run


def require_equivalent(name: str, before: ModelWrapper, after: ModelWrapper, wishes: Wishes) -> None:
    if after.model == before.model:
        return
    report = verify_step(before, after, wishes.samples)
    record_verification(name, report)
    if report.unverified:
        warn(f"the result of {name} is NOT VERIFIED, and the build goes on: {report.unverified}", Topic.VERIFICATION)
    elif not report:
        raise upstream.user_error(f"the result of {name} is {report}")
    else:
        tell(f"the result of {name} is {report}", Topic.VERIFICATION)


def check_on_reference_data(model: ModelWrapper, cfg: Any, kind: str) -> None:
    """FINN's own verification, where `verify_steps` lists this kind."""
    for configured in cfg._resolve_verification_steps():
        if configured.name != kind:
            continue
        is_simulated = kind == "FOLDED_HLS_CPPSIM"
        if is_simulated:
            for name, *arguments in (("PrepareCppSim",), ("CompileCppSim",), ("SetExecMode", "cppsim")):
                model = model.transform(upstream.stock(name)(*arguments))
        upstream.stock("verify_step")(model, cfg, configured.value, need_parent=is_simulated)


def report_approximation(
    replaced: list[Replacement], exact: ModelWrapper, result: ModelWrapper, cfg: Any, wishes: Wishes
) -> None:
    """On the console, and in `report/approximation.json`."""
    figures = (
        compare_outputs(exact, result, wishes.samples) if replaced else {"output_error": 0.0, "top1_agreement": None}
    )
    saved = sum(replacement.saved_bits for replacement in replaced)
    path = Path(cfg.output_dir, build_folder.APPROXIMATION)
    path.parent.mkdir(parents=True, exist_ok=True)
    layers = [asdict(replacement) for replacement in replaced]
    path.write_text(json.dumps({"layers": layers, "saved_bits": saved, **figures}, indent=2))
    if not replaced:
        return tell("no table is worth approximating, so the hardware stays exact")
    names = ", ".join(repr(replacement.origin) for replacement in replaced)
    measured = ", ".join(f"{name} {figure:.3g}" for name, figure in figures.items() if figure is not None)
    warn(
        f"the quantizers {names} are approximated to within one step, which saves {saved:,} bits; "
        f"against the exact hardware, {measured}"
    )


def compare_outputs(exact: ModelWrapper, result: ModelWrapper, samples: int | None) -> dict[str, float | None]:
    report = verify_step(exact, result, samples)
    return {"output_error": report.output_error, "top1_agreement": report.top1_agreement}
