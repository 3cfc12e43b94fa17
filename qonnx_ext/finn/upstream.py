"""Reaching into the installed FINN, which may be Xilinx's `main` or `dev`, or finn-plus."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.errors import ModelError
from qonnx_ext.targets import FINN_DEV, FINN_MAIN, FINN_PLUS, Fault, Target


def is_installed() -> bool:
    return "finn" in sys.modules or importlib.util.find_spec("finn") is not None


def installed_target() -> Target | None:
    """Tell which FINN is installed, with the layers that it really has. Refuse a finn-plus that is too old."""
    return _target_at(tuple(importlib.import_module("finn").__path__)) if is_installed() else None


def is_finn_plus() -> bool:
    """Tell whether builds are for finn-plus, which is also assumed where no FINN is installed."""
    return (installed_target() or FINN_PLUS).name == FINN_PLUS.name


@functools.cache
def _target_at(roots: tuple[str, ...]) -> Target:
    """FINN is slow to import, so its files are read."""
    sources = [path for root in roots for path in Path(root, "custom_op", "fpgadataflow").glob("*.py")]
    classes = {name.decode() for path in sources for name in re.findall(rb"(?m)^class (\w+)", path.read_bytes())}
    has_launcher = any(Path(root, "interface").is_dir() for root in roots)
    target = FINN_PLUS if has_launcher else FINN_DEV if "ElementwiseAdd" in classes else FINN_MAIN
    if not (missing := target.layers - classes):
        return target
    if has_launcher:  # the code that its older releases generate was never simulated
        raise ModelError(
            f"the installed finn-plus is too old: it has no {', '.join(sorted(missing))} layer. "
            "Use finn-plus 1.6.1, which needs Python 3.11 or newer, or Xilinx FINN's main or dev"
        )
    return dataclasses.replace(target, layers=target.layers - missing)


def builder_module(name: str) -> Any:
    """One of `build_dataflow`, `build_dataflow_config` and `build_dataflow_steps`."""
    if installed_target() is None:
        raise ModelError("FINN is not installed; run this in FINN's container, or install finn-plus")
    return importlib.import_module(f"finn.builder.{name}")


def phases() -> dict[str, Callable[..., Any]]:
    """Return by name the groups of steps that Xilinx dev lists. The other FINNs have none."""
    has_phases = is_installed() and importlib.util.find_spec("finn.builder.build_dataflow_phases") is not None
    return builder_module("build_dataflow_phases").build_dataflow_phase_lookup if has_phases else {}


def stock(name: str) -> Any:
    """A step of FINN's own, also while `install()` is in force, or anything else that its steps use."""
    return inspect.unwrap(getattr(builder_module("build_dataflow_steps"), name))


def conversion_class() -> Any:
    return importlib.import_module("finn.transformation.qonnx.convert_qonnx_to_finn").ConvertQONNXtoFINN


def cycles_of(layer: ir.Node) -> int:
    """For one frame, by FINN's own model of the layer."""
    return int(getCustomOp(ir.serde.serialize_node(layer)).get_exp_cycles())


def mended_python_models() -> contextlib.AbstractContextManager[Any]:
    """Let FINN main execute an MVAU behind a flattened image. Its own steps drop that Flatten as ours do."""
    target = installed_target()
    if target is None or Fault.MVAU_MODEL_KEEPS_SHAPE not in target.faults:
        return contextlib.nullcontext()
    mvau = importlib.import_module("finn.custom_op.fpgadataflow.matrixvectoractivation").MVAU
    execute = mvau.execute_node

    def execute_on_vectors(layer: Any, context: dict[str, Any], graph: Any) -> None:
        name = layer.onnx_node.input[0]
        given, context[name] = context[name], context[name].reshape(layer.get_normal_input_shape())
        execute(layer, context, graph)
        context[name] = given

    return method_replaced(mvau, "execute_node", execute_on_vectors)


def method_replaced(owner: type, name: str, replacement: Callable[..., Any]) -> contextlib.ExitStack:
    """Give one of FINN's classes another method, until the result is closed."""
    undo = contextlib.ExitStack()  # a generator would undo it as soon as a script drops the result of `install()`
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, replacement)
    return undo


def user_error(message: str) -> Exception:
    """finn-plus prints its FINNUserError without a traceback."""
    has_own = importlib.util.find_spec("finn.util.exception") is not None
    return importlib.import_module("finn.util.exception").FINNUserError(message) if has_own else RuntimeError(message)
