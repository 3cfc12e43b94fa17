"""`install()`: our transformations behind the names that existing scripts already use."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import transformations
from qonnx_ext.finn import upstream
from qonnx_ext.finn.placeholders import put_placeholders
from qonnx_ext.finn.steps import STEPS

_STAND_IN = "_qonnx_ext_stand_in"


class Installation:
    """Undo it with `uninstall()`, or use it in a `with` statement."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Any, Any]] = []
        self._holders: list[Any] = []  # besides modules: the class and the table that hold stock functions
        self._undo = contextlib.ExitStack()

    def uninstall(self) -> None:
        self._swap([(ours, stock) for stock, ours in self._pairs])
        self._pairs = []
        self._undo.close()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def _stand_in(self, stock: Any, ours: Callable[..., Any]) -> None:
        if not hasattr(stock, _STAND_IN):  # otherwise an earlier installation is in force, and undoes itself
            wrapper = functools.wraps(stock)(lambda *arguments, **options: ours(*arguments, **options))
            setattr(wrapper, _STAND_IN, True)
            self._pairs.append((stock, wrapper))

    def _swap(self, pairs: list[tuple[Any, Any]]) -> None:
        """In every module, since a script's `from ... import` may well come before `install()`."""
        replacements = {id(old): new for old, new in pairs}
        for holder in (*sys.modules.values(), *self._holders):
            entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            for name, item in [(name, item) for name, item in list(entries.items()) if id(item) in replacements]:
                if isinstance(entries, dict):
                    entries[name] = replacements[id(item)]
                else:
                    setattr(holder, name, replacements[id(item)])


def install() -> Installation:
    """Put ours behind qonnx's `cleanup` and, if FINN is there, its `ConvertQONNXtoFINN` and default build steps."""
    installation, target = Installation(), upstream.installed_target()
    cleanup = importlib.import_module("qonnx.util.cleanup")
    installation._stand_in(cleanup.cleanup_model, functools.partial(_clean, transformations.cleanup_model))
    installation._stand_in(cleanup.cleanup, functools.partial(_clean, transformations.cleanup))
    if target is not None:
        installation._undo.enter_context(put_placeholders())
        installation._undo.enter_context(upstream.mended_python_models())
        conversion, steps = upstream.conversion_class(), upstream.builder_module("build_dataflow_steps")
        installation._holders += [conversion, steps.build_dataflow_step_lookup]
        installation._stand_in(conversion.apply, _convert)
        for name, step in STEPS.items():
            if hasattr(steps, name):
                installation._stand_in(getattr(steps, name), step)
    installation._swap(installation._pairs)
    return installation


def _clean(clean: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if "override_batchsize" in options:  # the name in qonnx 0.3
        options["override_inpsize"] = options.pop("override_batchsize")
    return clean(*arguments, **options)


def _convert(stock: Any, model: ModelWrapper) -> tuple[ModelWrapper, bool]:
    return transformations.ConvertQONNXtoFINN(stock._filter_function).apply(model)
