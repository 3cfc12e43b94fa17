"""What FINN needs before it can be imported, and only its own launchers provide.

It asks for Vivado, its simulator and torch, though estimates use none of them. Those get placeholders.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import tempfile
import types
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import numpy as np

from qonnx_ext.finn import upstream

NO_VIVADO = "/not-installed/Vivado/2024.2"  # FINN reads the version from this path


def put_placeholders() -> contextlib.ExitStack:
    """Provide whatever is missing. Closing the result takes it away again."""
    undo = contextlib.ExitStack()
    if upstream.installed_target() is None:
        return undo

    def provide(holder: MutableMapping[str, Any], name: str, placeholder: Any) -> None:
        if name not in holder:
            holder[name] = placeholder
            undo.callback(lambda: holder.pop(name) if holder.get(name) == placeholder else None)

    if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
        for name, module in _torch().items():
            provide(sys.modules, name, module)
    provide(os.environ, "XILINX_VIVADO", NO_VIVADO)
    if importlib.util.find_spec("finn.util.settings") is None:
        provide(os.environ, "FINN_BUILD_DIR", tempfile.gettempdir())
    else:
        settings = _provide_settings(undo)
        provide(os.environ, "FINN_RTLLIB", settings.finn_rtllib)  # its Tcl scripts read these two
        provide(os.environ, "FINN_CUSTOM_HLS", settings.finn_custom_hls)
    if importlib.util.find_spec("finn.xsi") is not None:
        provide(vars(importlib.import_module("finn.xsi")), "SimEngine", _LateSimEngine)
    return undo


class _LateSimEngine:
    """Importing the real class makes finn-plus compile its simulator into site-packages. This waits for a use."""

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        xsi = importlib.import_module("finn.xsi")
        xsi.ensure_available()
        return xsi.SimEngine(*arguments, **options)


def _provide_settings(undo: contextlib.ExitStack) -> Any:
    """Give finn-plus the settings that its own command would, but without making the folder ~/.finn."""
    holder = vars(importlib.import_module("finn.util.settings"))
    if holder["_SETTINGS"] is None:
        beside_finn = importlib.import_module("finn.interface.settings").FINN_ROOT / "settings.yaml"
        file = os.environ.get("FINN_SETTINGS", beside_finn if beside_finn.exists() else "~/.finn/settings.yaml")
        settings = holder["_SETTINGS"] = holder["FINNSettings"].init(
            override_settings_path=Path(file).expanduser(),
            flow_config=Path(tempfile.gettempdir(), f"finn_{os.getuid()}", "flow.yaml"),  # FINN_TMP lies beside it
            auto_set_environment_vars=False,
        )
        settings.finn_build_dir.mkdir(parents=True, exist_ok=True)
        undo.callback(lambda: holder.update(_SETTINGS=None) if holder["_SETTINGS"] is settings else None)
    return holder["_SETTINGS"]


def _torch() -> dict[str, types.ModuleType]:
    """Imitate what FINN's Python model of LayerNorm calls, and the class that scipy looks for in a loaded torch."""

    def layer_norm(x: np.ndarray, shape: list[int], eps: float) -> np.ndarray:
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)

    modules = {name: types.ModuleType(name) for name in ("torch", "torch.nn", "torch.nn.functional")}
    vars(modules["torch"]).update(Tensor=type("Tensor", (), {}), from_numpy=np.asarray)
    vars(modules["torch.nn.functional"]).update(layer_norm=layer_norm)
    return modules
