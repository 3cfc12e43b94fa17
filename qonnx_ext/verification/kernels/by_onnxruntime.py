"""Runs standard operators and onnxruntime's own, with one reused session for each kind of node."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.values import Shape, describe, values_read
from qonnx_ext.verification.kernels.common import Kernel, widened
from qonnx_ext.verification.roles import outputs_of
from qonnx_ext.verification.verdict import UnsupportedError, UnverifiableError

_SHAPE_DATA_ELEMENTS = 64  # larger constants are weights, which no shape depends on
# How onnxruntime says that a valid node lacks a kernel for its types, or has a type that numpy
# lacks.
_SIGNS_OF_A_VALID_NODE = ("NOT_IMPLEMENTED", "Numpy_type", "No corresponding Numpy type")

_Opsets = tuple[tuple[str, int], ...]
_InputTypes = tuple[tuple[np.dtype, bool], ...]  # each one's element type, and whether it is a sequence


def onnxruntime_kernel(node: ir.Node, op_type: str | None = None) -> Kernel:
    """Make the kernel of a node, or of the standard operator `op_type` with its inputs and attributes."""
    domain = "" if op_type else node.domain
    outputs = [f"y{position}" if value.name else "" for position, value in enumerate(node.outputs)]
    inputs = ["" if value is None else f"x{position}" for position, value in enumerate(node.inputs)]
    proto = helper.make_node(op_type or node.op_type, inputs, outputs, domain=domain)
    proto.attribute.extend(ir.serde.serialize_attribute(found) for found in node.attributes.values())
    operator, opsets = proto.SerializeToString(), _opsets(node, domain)

    lacks_float64 = False

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        nonlocal lacks_float64
        if lacks_float64:
            operands = [x.astype(np.float32) if x.dtype == np.float64 else x for x in operands]
        feed = dict(zip(filter(None, inputs), map(_exported, operands)))
        try:
            session = _session(operator, opsets, tuple(map(_element_type, operands)))
            results = list(map(_imported, session.run(None, feed)))
        except Exception as error:  # onnxruntime's exceptions share no other base
            if "NOT_IMPLEMENTED" in str(error) and any(x.dtype == np.float64 for x in operands):
                lacks_float64 = True  # as for Conv
                return run(operands)
            raise _failure(node, error) from error
        return [x.astype(np.float64) if x.dtype == np.float32 else x for x in results] if lacks_float64 else results

    return run


def kernel_with_bodies(node: ir.Node) -> Kernel:
    """Make the kernel of an If, Loop or Scan.

    The tensors that its bodies capture are inputs of the session.
    """
    names = [value.name or "" for value in values_read(node)]
    outputs = [onnx.ValueInfoProto(name=value.name) for value in outputs_of(node)]

    @functools.cache
    def session(types: _InputTypes) -> onnxruntime.InferenceSession:
        inputs = [_value_info(name, *kind) for name, kind in dict(zip(names, types)).items()]
        return _start(helper.make_graph([ir.serde.serialize_node(node)], "node", inputs, outputs), _opsets(node, ""))

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4
        watchdog = threading.Timer(limits.MAX_BODY_SECONDS, setattr, (options, "terminate", True))
        watchdog.start()
        try:
            feed = dict(zip(names, map(_exported, operands)))
            return list(map(_imported, session(tuple(map(_element_type, operands))).run(None, feed, options)))
        except Exception as error:  # onnxruntime's exceptions share no other base
            if options.terminate:
                raise UnverifiableError(f"{describe(node)} does not end within {limits.MAX_BODY_SECONDS} s") from error
            raise _failure(node, error) from error
        finally:
            watchdog.cancel()

    return run


def expected_shapes(node: ir.Node, proto: onnx.NodeProto, tensors: dict[str, np.ndarray]) -> list[Shape]:
    """Infer the output shapes of the standard node `proto` in the place of `node`, if ONNX can."""
    opset = dict(_opsets(node, ""))[""]
    try:
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(data.dtype), data.shape)
            for name, data in tensors.items()
        }
        small = {name: numpy_helper.from_array(x) for name, x in tensors.items() if x.size <= _SHAPE_DATA_ELEMENTS}
        found = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(proto.op_type, opset), proto, types, small)
    except Exception:  # onnx's C++ raises several unrelated types; running the node will name the fault
        return []
    return [tuple(dim.dim_value for dim in kind.tensor_type.shape.dim) for kind in found.values()]


def require_sane_size(source: ir.Node | str, shape: Sequence[int]) -> None:
    """Refuse a node's result, or a tensor so described, before it is allocated."""
    if math.prod(shape) > (limit := limits.MAX_TENSOR_ELEMENTS):
        label = source if isinstance(source, str) else f"the result of {describe(source)}"
        raise UnsupportedError(f"{label} has shape {list(shape)}, more than {limit} elements")


def _failure(node: ir.Node, error: Exception) -> ModelError:
    """Tell from onnxruntime's message whether the node is wrong, or merely beyond it."""
    message = f"onnxruntime cannot run {describe(node)}: {error}"
    if "is not a registered function/op" in str(error):
        return UnsupportedError(message)
    is_valid = any(sign in str(error) for sign in _SIGNS_OF_A_VALID_NODE)
    return UnverifiableError(message) if is_valid else ModelError(message)


def _is_sequence(data: np.ndarray) -> bool:
    return data.dtype.kind == "O" and data.size > 0 and isinstance(data.flat[0], np.ndarray)


def _imported(result: object) -> np.ndarray:
    """Turn onnxruntime's result into an array. A sequence or map becomes an array of objects."""
    if isinstance(result, np.ndarray):
        return widened(result)
    items = result if isinstance(result, list) else [result]
    return np.fromiter(items, object, len(items))


def _exported(data: np.ndarray) -> np.ndarray | list[np.ndarray]:
    return list(data) if _is_sequence(data) else np.asarray(data, order="C")


def _element_type(data: np.ndarray) -> tuple[np.dtype, bool]:
    return (data.flat[0].dtype, True) if _is_sequence(data) else (data.dtype, False)


def _value_info(name: str, dtype: np.dtype, is_sequence: bool) -> onnx.ValueInfoProto:
    make = helper.make_tensor_sequence_value_info if is_sequence else helper.make_tensor_value_info
    return make(name, ir.DataType.from_numpy(dtype).value, None)


def _opsets(node: ir.Node, domain: str) -> _Opsets:
    assert node.graph is not None
    imports = node.graph.opset_imports
    return tuple(({domain: imports[domain]} | {"": min(imports[""], _newest_runnable_opset())}).items())


@functools.cache
def _newest_runnable_opset() -> int:
    """Find the newest opset that onnxruntime runs, which trails onnx by one or more."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
    for opset in range(onnx.defs.onnx_opset_version(), 19, -1):
        with contextlib.suppress(Exception):
            _start(graph, (("", opset),))
            return opset
    return 19


@functools.lru_cache(maxsize=512)
def _session(operator: bytes, opsets: _Opsets, types: _InputTypes) -> onnxruntime.InferenceSession:
    node = onnx.NodeProto.FromString(operator)
    inputs = [_value_info(name, *kind) for name, kind in zip(filter(None, node.input), types)]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    return _start(helper.make_graph([node], "node", inputs, outputs), opsets)


def _start(graph: onnx.GraphProto, opsets: _Opsets) -> onnxruntime.InferenceSession:
    """Start a quiet session without a thread pool, which costs more to start than a small node takes to run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*entry) for entry in opsets], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
