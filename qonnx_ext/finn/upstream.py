"""Reaching into the installed FINN, which may be Xilinx's `main` or `dev`, or finn-plus."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

from qonnx_ext.errors import ModelError


def is_installed() -> bool:
    return "finn" in sys.modules or importlib.util.find_spec("finn") is not None


def builder_module(name: str) -> Any:
    """One of `build_dataflow`, `build_dataflow_config` and `build_dataflow_steps`."""
    if not is_installed():
        raise ModelError("FINN is not installed; run this in FINN's container, or install finn-plus")
    return importlib.import_module(f"finn.builder.{name}")


def stock_step(name: str) -> Any:
    """FINN's own step, also while `install()` is in force."""
    return inspect.unwrap(getattr(builder_module("build_dataflow_steps"), name))


def conversion_class() -> Any:
    return importlib.import_module("finn.transformation.qonnx.convert_qonnx_to_finn").ConvertQONNXtoFINN


@functools.cache
def inferences() -> dict[str, Any]:
    """The `Infer*` transformations by name. Xilinx FINN has them in one module, and finn-plus in a package."""
    package = importlib.import_module("finn.transformation.fpgadataflow")
    names = [name for _, name, _ in pkgutil.iter_modules(package.__path__) if name.startswith("convert_to_hw")]
    modules = [importlib.import_module(f"{package.__name__}.{name}") for name in names]
    for module in list(modules):
        for found in pkgutil.iter_modules(getattr(module, "__path__", ())):
            modules.append(importlib.import_module(f"{module.__name__}.{found.name}"))
    return {name: item for module in modules for name, item in vars(module).items() if name.startswith("Infer")}


def mend_folding_of_concat() -> None:
    """FINN dev folds a Concat or Split by numpy integers, which its own qonnx then refuses as attribute values."""
    folding = importlib.import_module("finn.transformation.fpgadataflow.set_folding")
    divisors = getattr(folding, "common_divisors", None)
    if divisors is not None and not all(type(divisor) is int for divisor in divisors([2, 2])):
        vars(folding)["common_divisors"] = lambda numbers: [int(divisor) for divisor in divisors(numbers)]


def user_error(message: str) -> Exception:
    """finn-plus prints its FINNUserError without a traceback."""
    has_own = importlib.util.find_spec("finn.util.exception") is not None
    return importlib.import_module("finn.util.exception").FINNUserError(message) if has_own else RuntimeError(message)


def allow_import_without_tools() -> None:
    """FINN asks for Vivado, its simulator and torch as it is imported, though estimates use none of them."""
    if not is_installed():
        return
    os.environ.setdefault("FINN_BUILD_DIR", tempfile.gettempdir())
    if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
        sys.modules.update({name: types.ModuleType(name) for name in ("torch", "torch.nn", "torch.nn.functional")})
        vars(sys.modules["torch"])["Tensor"] = type("Tensor", (), {})  # scipy looks for it in a loaded torch
    os.environ.setdefault("XILINX_VIVADO", "/not-installed/Vivado/2024.2")
    if not Path(os.environ["XILINX_VIVADO"]).exists() and importlib.util.find_spec("finn.xsi") is not None:
        vars(importlib.import_module("finn.xsi")).setdefault("SimEngine", None)
