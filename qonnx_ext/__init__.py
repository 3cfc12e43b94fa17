"""Turn quantized ONNX models into verified integer graphs that FINN builds."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from qonnx_ext.building import BuildResult, build
from qonnx_ext.errors import InternalError, ModelError, ModelWarning

if TYPE_CHECKING:
    from qonnx_ext.hooks import install
    from qonnx_ext.quantization import TensorQuantization, tensor_quantization
    from qonnx_ext.transformations import (
        ConvertQDQToQuant,
        ConvertQONNXtoFINN,
        FoldTransposeIntoQuantInit,
        KeepOutputs,
        NormalizeQuantParams,
        PropagateScales,
        QuantizeInput,
        QuantizeWeights,
        RemoveConstantOutputs,
        RemoveDeadNodes,
        RemoveIdentityOps,
        RemoveRedundantQuant,
        Streamline,
        cleanup,
        cleanup_model,
    )
    from qonnx_ext.verification import Report, VerificationError, Verified, verify

__version__ = "0.3.0"
__all__ = [
    "BuildResult",
    "ConvertQDQToQuant",
    "ConvertQONNXtoFINN",
    "FoldTransposeIntoQuantInit",
    "InternalError",
    "KeepOutputs",
    "ModelError",
    "ModelWarning",
    "NormalizeQuantParams",
    "PropagateScales",
    "QuantizeInput",
    "QuantizeWeights",
    "RemoveConstantOutputs",
    "RemoveDeadNodes",
    "RemoveIdentityOps",
    "RemoveRedundantQuant",
    "Report",
    "Streamline",
    "TensorQuantization",
    "VerificationError",
    "Verified",
    "build",
    "cleanup",
    "cleanup_model",
    "install",
    "tensor_quantization",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `qonnx-ext --help` does not wait for onnxruntime."""
    if name == "finn":
        return importlib.import_module("qonnx_ext.finn")
    if name in __all__:
        for module_name in ("transformations", "quantization", "verification", "hooks"):
            module = importlib.import_module(f"qonnx_ext.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'qonnx_ext' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
