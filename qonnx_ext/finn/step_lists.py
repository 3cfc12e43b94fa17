"""Putting our steps into FINN's lists of build steps, and into the phases that Xilinx dev lists in their place."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.finn.checking import ExtraOptions, Step
from qonnx_ext.finn.steps import STEPS

ESTIMATE_STEP = "step_generate_estimate_reports"  # the last that needs no Vivado

_STOCK_MODULES = ("finn.builder.build_dataflow_steps", "finn.builder.build_dataflow_phases", "qonnx_ext.finn.steps")


def replace_steps(
    steps: Iterable[str | Step] | None = None,
    *,
    approximate: bool = False,
    samples: int | None = None,
    fastest: bool = False,
) -> list[str | Step]:
    """Return a FINN step list with our steps in place of the stock ones. None stands for FINN's default list.

    `approximate` allows a multiplication in place of a table of thresholds, where the result is off by one step at
    most. `samples` is how many each step is verified on; by default, a number that suits the size of the model.
    `fastest` asks for the fastest design that fits the part, in place of one for `target_fps`.
    """
    ours = _our_steps(ExtraOptions(approximate, samples, fastest))
    if steps is None:
        steps = upstream.builder_module("build_dataflow_config").default_build_dataflow_steps
    listed = [(step, _our_version(_stock_name(step), ours)) for step in steps]
    if not any(replacement for _, replacement in listed):
        names = [getattr(step, "__name__", step) for step, _ in listed]
        raise ModelError(f"qonnx_ext replaces none of the steps {names}. It has its own {', '.join(STEPS)}")
    return [replacement or step for step, replacement in listed]


def put_steps_into(cfg: Any, *, approximate: bool = False, samples: int | None = None, fastest: bool = False) -> None:
    """Make `cfg.steps` a list of functions with ours in place, and check `start_step` and `stop_step` against it.

    ESTIMATE_STEP works as `stop_step` on every FINN.
    """
    resolve = upstream.builder_module("build_dataflow").resolve_build_steps
    cfg.steps = replace_steps(cfg.steps, approximate=approximate, samples=samples, fastest=fastest)
    without_injections = copy.copy(cfg)  # the builder injects them itself
    without_injections.inject_steps_before = without_injections.inject_steps_after = {}
    try:
        cfg.steps = resolve(without_injections, partial=False)
    except (KeyError, ValueError) as error:
        raise ModelError(f"the configuration lists a step that this FINN does not have: {error}") from error

    names = [step.__name__ for step in resolve(cfg, partial=False)]
    phase = next((step for step in cfg.steps if ESTIMATE_STEP in _steps_of_phase(step)), None)
    if cfg.stop_step == ESTIMATE_STEP and phase is not None:
        # That phase sizes the FIFOs with Vivado first, unless the estimates are all that is asked for.
        outputs = upstream.builder_module("build_dataflow_config").DataflowOutputType
        cfg.stop_step, cfg.generate_outputs = phase.__name__, [outputs.ESTIMATE_REPORTS]
    for option in ("start_step", "stop_step"):
        if (name := getattr(cfg, option)) not in (None, *names):
            raise ModelError(f"{option} is {name!r}, but this build has only {', '.join(names)}")


def wrap_steps(cfg: Any, around: Callable[[Step], Step]) -> None:
    """After `put_steps_into`, wrap every step, also those that a phase calls."""
    for index, step in enumerate(cfg.steps):
        inner = {name: around(called) for name, called in _steps_of_phase(step).items()}
        cfg.steps[index] = _rebound(step, inner) if inner else around(step)


def step_names(cfg: Any) -> tuple[list[str], list[str]]:
    """After `put_steps_into`, name the steps before `start_step` and those that will run, also inside phases."""
    resolve = upstream.builder_module("build_dataflow").resolve_build_steps
    listed = resolve(cfg, partial=False)
    start = [step.__name__ for step in listed].index(cfg.start_step) if cfg.start_step else 0
    only_estimates = all(output.name == "ESTIMATE_REPORTS" for output in cfg.generate_outputs)

    def names_of(step: Step) -> list[str]:
        inner = [name for name in _steps_of_phase(step) if not (only_estimates and name == "step_set_fifo_depths")]
        return inner or [step.__name__]

    skipped = [name for step in listed[:start] for name in names_of(step)]
    return skipped, [name for step in resolve(cfg) for name in names_of(step)]


def _our_steps(extra: ExtraOptions) -> dict[str, Step]:
    if extra.samples is not None and extra.samples < 1:
        raise ModelError(f"the number of samples must be positive, not {extra.samples}")
    if extra == ExtraOptions():
        return STEPS
    return {name: functools.wraps(step)(functools.partial(step, extra=extra)) for name, step in STEPS.items()}


def _our_version(name: str, ours: dict[str, Step]) -> Step | None:
    """Return our step of this name, or the phase of this name with our steps inside."""
    phase = upstream.phases().get(name) if name.startswith("phase_") else None
    if phase is not None and ours.keys() & _steps_of_phase(phase).keys():
        return _rebound(phase, ours)
    return ours.get(name)


def _stock_name(step: str | Step) -> str:
    """Name a step as FINN's lists do. A user's own keeps its module, so it is left alone whatever it is called."""
    dotted = step if isinstance(step, str) else f"{getattr(step, '__module__', '')}.{getattr(step, '__name__', '')}"
    module, _, name = dotted.rpartition(".")
    return name if module in _STOCK_MODULES else dotted


def _steps_of_phase(phase: Step) -> dict[str, Step]:
    """Find the steps that one of FINN's phases calls. Anything else has none."""
    if _stock_name(phase) not in upstream.phases():
        return {}
    function = inspect.unwrap(phase)
    called = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: step for name, step in called.items() if name.startswith("step_") and callable(step)}


def _rebound(phase: Step, steps: dict[str, Step]) -> Step:
    """Copy a phase so that it calls these steps. It finds them among its module's names, which stay as they are."""
    function = inspect.unwrap(phase)
    names = function.__globals__ | steps
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
