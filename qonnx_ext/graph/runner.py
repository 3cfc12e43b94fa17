"""Runs passes: their contracts, the trace of the graph after each, and whose fault an exception is."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import InternalError, ModelError, ModelWarning
from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.files import save_model
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.serialization import write_proto
from qonnx_ext.graph.values import describe
from qonnx_ext.graph.wrapper import LinearModelWrapper

Pass = Callable[[Editor], object]
_PassT = TypeVar("_PassT", bound=Callable[..., Any])

TRACE_VARIABLE = "QONNX_EXT_TRACE"
_NOTES_SHOWN = 5
# What a slip in a pass raises. Errors of the system, and warnings that the user has made fatal, are not among them.
_SLIPS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError, Refusal)


def contract(
    requires: Sequence[Pass] = (), ensures: Fact = Fact.NONE, keeps: Fact = Fact.NONE
) -> Callable[[_PassT], _PassT]:
    """State what a pass needs and gives.

    The passes that it `requires` run first. What it `ensures` or `keeps` holds for the graph afterwards. If what it
    `ensures` holds already, and no option is given to it, the pass is skipped.
    """

    def decorate(body: _PassT) -> _PassT:
        @functools.wraps(body)
        def apply(editor: Editor, *options: Any, **named: Any) -> None:
            has_options = any(option is not None for option in (*options, *named.values()))
            if has_options or not ensures or ensures not in editor.facts:
                run(editor, *requires)
                body(editor, *options, **named)
                editor.facts |= ensures | keeps

        return cast(_PassT, apply)

    return decorate


def rewrite(model: ModelWrapper, *passes: Pass, readable_names: bool = False) -> ModelWrapper:
    """Return a new model with the passes applied. What they left alone is reported as a ModelWarning."""
    with collector_paused():
        editor = open_model(model)
        run(editor, *passes)
        result, notes = close_model(editor, readable_names), list(dict.fromkeys(editor.notes))
        del editor
    if len(notes) > _NOTES_SHOWN + 1:
        notes[_NOTES_SHOWN:] = [f"{len(notes) - _NOTES_SHOWN} more nodes are left as they are"]
    for note in notes:
        warnings.warn(note, ModelWarning, stacklevel=4)
    result.fix_float64 = model.fix_float64
    return result


def run(editor: Editor, *passes: Pass) -> bool:
    """Apply the passes, and prune and trace after each. Returns whether any of them has reported a change."""
    has_changed = False
    for apply in passes:
        try:
            has_changed |= bool(apply(editor))
        except ModelError:
            raise
        except _SLIPS as error:
            place = "" if editor.cursor is None else f" at {describe(editor.cursor)}"
            raise InternalError(f"a bug in qonnx_ext: pass {name_of(apply)} failed{place}: {error!r}") from error
        editor.prune()
        trace(editor, name_of(apply))
    return has_changed


def name_of(apply: Pass) -> str:
    """Return the name of a pass's function. Give options by `functools.partial`, since a lambda has no name."""
    function = apply.func if isinstance(apply, functools.partial) else apply
    return getattr(function, "__name__", type(function).__name__).strip("_<>")


def trace(editor: Editor, name: str) -> None:
    """Write the graph, if QONNX_EXT_TRACE names a folder. Numbers go on from its files, to make one series."""
    if not os.environ.get(TRACE_VARIABLE):
        return
    folder = Path(os.environ[TRACE_VARIABLE])
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(f"cannot make the folder {str(folder)!r} for {TRACE_VARIABLE}: {error.strerror}") from error
    prefixes = [path.name.partition("_")[0] for path in folder.glob("*_*.onnx")]
    number = 1 + max((int(prefix) for prefix in prefixes if prefix.isdecimal()), default=0)
    save_model(LinearModelWrapper.around(write_proto(editor.model)), folder / f"{number:04}_{name}.onnx")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector. The IR is one big reference cycle, which it would scan in vain as it grows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
