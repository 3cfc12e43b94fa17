"""Runs one node: a standard operator by onnxruntime, and a custom one by qonnx's registry."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper
from qonnx.custom_op import registry

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import constant_of, describe, inputs_of, opset_of
from qonnx_ext.ops.qoperators import QOPERATORS, with_all_inputs

Kernel = Callable[[Sequence[np.ndarray | None]], list[np.ndarray]]

ONNXRUNTIME_DOMAINS = ("com.microsoft", "ai.onnx.ml")


def custom_op(node: onnx.NodeProto, version: int) -> Any | None:
    """Return the CustomOp that qonnx, FINN or the user has registered for a node, if there is one."""
    try:
        return registry.getCustomOp(node, onnx_opset_version=version)
    except Exception:  # older qonnx raises bare Exceptions, and a domain's module may fail in any way
        return None


def run_custom_op(node: ir.Node) -> np.ndarray:
    """Compute the only output of a node of qonnx's registry, whose inputs are all constant."""
    proto = ir.serde.serialize_node(node)
    operator = custom_op(proto, version_of(node))
    if operator is None:
        raise Refusal("the installed qonnx cannot run it")
    tensors = {value.name: np.array(constant_of(value)) for value in inputs_of(node)}
    try:
        operator.execute_node(tensors, None)
    except Exception as error:  # qonnx checks its inputs by assertions and bare Exceptions
        raise ModelError(f"qonnx cannot run {describe(node)}: {error}") from error
    return np.asarray(tensors[proto.output[0]], np.float32)


def version_of(node: ir.Node) -> int:
    """Return the version to run a node with. A qonnx without versions of custom operators wants the default opset."""
    is_versioned = node.domain in ONNXRUNTIME_DOMAINS or hasattr(registry, "get_supported_versions")
    return opset_of(node, node.domain if is_versioned else "")


def kernel_of(node: ir.Node) -> Kernel:
    """Return a standard node without bodies as a function of its inputs, whatever their shapes."""
    label, version = describe(node), version_of(node)
    proto = helper.make_node(node.op_type, [], [f"y{i}" for i in range(len(node.outputs))], domain=node.domain)
    proto.attribute.extend(ir.serde.serialize_attribute(found) for found in node.attributes.values())
    operator = proto.SerializeToString()

    def run(inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        feed = {f"x{i}": np.asarray(data, order="C") for i, data in enumerate(inputs) if data is not None}
        dtypes = tuple(None if data is None else data.dtype for data in inputs)
        try:
            return _session(operator, version, dtypes).run(None, feed)
        except Exception as error:  # onnxruntime's exceptions share no other base
            raise ModelError(f"onnxruntime cannot run {label}: {error}") from error

    return run


def outputs_by_onnxruntime(node: ir.Node) -> list[tuple[ir.TypeProtocol | None, ir.Shape | None]]:
    """Ask onnxruntime for the types and shapes of one of its own operators. None is what it cannot tell."""
    inputs = [ir.serde.serialize_value(value) for value in dict.fromkeys(inputs_of(node))]
    outputs = [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name]
    graph = helper.make_graph([with_all_inputs(node)], "node", inputs, outputs)
    opsets = {"": min(opset_of(node), newest_runnable_opset()), node.domain: version_of(node)}
    try:
        found = {output.name: output for output in start_session(graph, opsets).get_outputs()}
    except Exception as error:  # it has no kernel for the CPU, or none for these inputs
        if node.op_type in (*QOPERATORS, "QLinearConcat"):  # conversion relies on these being well-formed
            raise ModelError(f"onnxruntime cannot run {describe(node)}: {error}") from error
        found = {}
    answers: list[tuple[ir.TypeProtocol | None, ir.Shape | None]] = []
    for output in (found.get(value.name) for value in node.outputs):
        if output is None or not output.type.startswith("tensor("):
            answers.append((None, None))
            continue
        dtype = ir.DataType[output.type.removeprefix("tensor(").removesuffix(")").upper()]
        # It reports an unknown rank as that of a scalar.
        answers.append((ir.TensorType(dtype), ir.Shape(output.shape) if output.shape else None))
    return answers


def start_session(graph: onnx.GraphProto, opsets: dict[str, int]) -> onnxruntime.InferenceSession:
    """Start a quiet session without a thread pool, which costs more to start than a small node takes to run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


@functools.cache
def newest_runnable_opset() -> int:
    """Find the newest opset that onnxruntime runs. It trails onnx by one or more."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
    for opset in range(onnx.defs.onnx_opset_version(), 19, -1):
        try:
            start_session(graph, {"": opset})
        except Exception:
            continue
        return opset
    return 19


@functools.lru_cache(maxsize=512)
def _session(operator: bytes, version: int, dtypes: tuple[np.dtype | None, ...]) -> onnxruntime.InferenceSession:
    node = onnx.NodeProto.FromString(operator)
    node.input.extend("" if dtype is None else f"x{i}" for i, dtype in enumerate(dtypes))
    inputs = [
        helper.make_tensor_value_info(name, ir.DataType.from_numpy(dtype).value, None)
        for name, dtype in zip(node.input, dtypes)
        if dtype is not None
    ]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    return start_session(graph, {node.domain: version if node.domain else min(version, newest_runnable_opset())})
