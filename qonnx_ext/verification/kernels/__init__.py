"""Kernels: each runs one node on the tensors that it reads.

No arithmetic here is the converter's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.serialization import read_tensor
from qonnx_ext.graph.values import CHANNELS_LAST_DOMAIN, QONNX_DOMAIN, attribute, describe, inner_nodes
from qonnx_ext.verification.kernels import image_nodes, quantizer_nodes, threshold_search
from qonnx_ext.verification.kernels.by_onnxruntime import kernel_with_bodies, onnxruntime_kernel
from qonnx_ext.verification.kernels.by_registry import registry_kernel
from qonnx_ext.verification.kernels.common import Kernel
from qonnx_ext.verification.kernels.finn_layers import layer_kernel
from qonnx_ext.verification.roles import ONNXRUNTIME_DOMAINS, layer_name

_QONNX_KERNELS: dict[str, Callable[[ir.Node], Kernel]] = {
    **dict.fromkeys(("Quant", "BipolarQuant", "Trunc"), quantizer_nodes.qonnx_quantizer),
    "MultiThreshold": threshold_search.multithreshold,
    "Im2Col": image_nodes.im2col,
    "MaxPoolNHWC": image_nodes.channels_last,
    "QuantAvgPool2d": image_nodes.quant_avg_pool,
}


def kernel_for(node: ir.Node, any_batch: bool = False) -> Kernel:
    """Make the node's kernel, which raises ModelError if the node is malformed or its operands do not fit.

    With `any_batch`, a hardware layer takes any number of frames, joined along their first axis.
    """
    kernel: Kernel | None = None

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        nonlocal kernel
        try:
            kernel = kernel or _choose(node, any_batch)
            return kernel(operands)
        except (ModelError, MemoryError):
            raise
        except Exception as error:  # numpy refuses what does not fit; qonnx raises bare Exceptions
            raise ModelError(f"cannot run {describe(node)}: {error}") from error

    return run


def _choose(node: ir.Node, any_batch: bool) -> Kernel:
    if layer_name(node):
        return layer_kernel(node, any_batch) or registry_kernel(node)
    if node.domain == CHANNELS_LAST_DOMAIN and node.op_type in ("Conv", "MaxPool", "BatchNormalization"):
        return image_nodes.channels_last(node)
    if node.domain == QONNX_DOMAIN and node.op_type in _QONNX_KERNELS:
        if len(node.outputs) != 1:
            raise ValueError(f"it has {len(node.outputs)} outputs, not one")
        return _QONNX_KERNELS[node.op_type](node)
    if node.domain not in ONNXRUNTIME_DOMAINS:
        return registry_kernel(node)
    if not node.domain and not onnx.defs.has(node.op_type):
        raise ModelError(f"{describe(node)} is not supported: ONNX does not define it")
    if inner_nodes(node):
        return kernel_with_bodies(node)
    # A ZipMap's dicts hold the scores, which are compared in the order of their classes.
    if node.op_type == "ZipMap":
        order = np.argsort(attribute(node, "classlabels_int64s") or attribute(node, "classlabels_strings"))
        return lambda x: [x[0][..., order]]
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return quantizer_nodes.linear_quantizer(node)
    if node.op_type in quantizer_nodes.WEIGHTS_OF_INTEGER_LAYERS:
        return quantizer_nodes.integer_layer(node)
    if node.op_type == "Cast" and quantizer_nodes.is_packed(ir.DataType(attribute(node, "to", 0))):
        return quantizer_nodes.packing_cast(node)
    if node.op_type == "Constant" and isinstance(tensor := attribute(node, "value"), ir.TensorProtocol):
        return lambda _: [quantizer_nodes.unpacked(read_tensor(ir.serde.serialize_tensor(tensor)))]
    return onnxruntime_kernel(node)
