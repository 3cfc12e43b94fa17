"""A ModelWrapper whose constructor and cleanup() take linear time and know about subgraphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import onnx
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.graph.dead_nodes import topological_order
from qonnx_ext.graph.editor import Fact
from qonnx_ext.graph.names import NamePool
from qonnx_ext.graph.structure import all_names, reads

COMMUTATIVE = frozenset({"Add", "Mul", "And", "Or", "Xor", "Sum"})


class LinearModelWrapper(ModelWrapper):
    """Our transformations return this class, since qonnx's `transform()` ends with the result's `cleanup()`."""

    _remembered: tuple[int, Fact] | None = None

    @classmethod
    def around(cls, proto: onnx.ModelProto) -> LinearModelWrapper:
        wrapper = cls(onnx.ModelProto())  # the constructor is quadratic in the graph that it is given
        wrapper.model = proto
        return wrapper

    def cleanup(self) -> LinearModelWrapper:
        """Tidy the graph in place, as qonnx does.

        It ends up sorted, without unused tensors or constant inputs, and with constants last and unshared.
        """
        graph = self.graph
        constants = {tensor.name for tensor in graph.initializer}
        graph.value_info.extend(value for value in graph.input if value.name in constants)
        _keep(graph.input, lambda value: value.name not in constants)
        _drop_unused_tensors(graph)
        _sort_nodes(graph)
        for node in graph.node:
            if node.op_type in COMMUTATIVE:
                node.input[:] = sorted(node.input, key=constants.__contains__)
        _unshare_constants(graph)
        _sort_tensors(graph)
        return self

    def remember(self, facts: Fact) -> None:
        """Record what holds for the model as it is now."""
        self._remembered = _fingerprint(self.model), facts

    def recall(self) -> Fact | None:
        """Return what was recorded, unless anyone has changed the model since."""
        if self._remembered is None or self._remembered[0] != _fingerprint(self.model):
            return None
        return self._remembered[1]


def _fingerprint(model: onnx.ModelProto) -> int:
    """Hash all that passes read. It goes part by part, since protobuf cannot serialize more than 2 GB at once."""
    graph = model.graph
    tensors = (graph.input, graph.output, graph.value_info, graph.initializer, graph.sparse_initializer)
    lists = (model.opset_import, model.functions, graph.node, graph.quantization_annotation, *tensors)
    return hash(tuple(tuple(hash(item.SerializeToString()) for item in items) for items in lists))


def _keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    for index in reversed([index for index, item in enumerate(items) if not wanted(item)]):
        del items[index]


def _tensor_names(graph: onnx.GraphProto) -> list[str]:
    """List what each node reads and writes, in order."""
    return [name for node in graph.node for name in reads(node) + node.output[:]]


def _drop_unused_tensors(graph: onnx.GraphProto) -> None:
    used = set(_tensor_names(graph))
    used.update(value.name for value in (*graph.input, *graph.output))
    _keep(graph.initializer, lambda tensor: tensor.name in used)
    _keep(graph.value_info, lambda value: value.name in used)
    _keep(graph.quantization_annotation, lambda annotation: annotation.tensor_name in used)


def _sort_nodes(graph: onnx.GraphProto) -> None:
    nodes = list(graph.node)
    order = topological_order(nodes)
    if order != list(range(len(nodes))):
        del graph.node[:]
        graph.node.extend(nodes[index] for index in order)


def _sort_tensors(graph: onnx.GraphProto) -> None:
    """Sort the tensors by first use, so that equal graphs are equal byte for byte."""
    names = dict.fromkeys(_tensor_names(graph))
    positions = defaultdict(int, {name: position for position, name in enumerate(names)})
    graph.initializer.sort(key=lambda tensor: positions[tensor.name])
    graph.value_info.sort(key=lambda value: positions[value.name])
    graph.quantization_annotation.sort(key=lambda annotation: positions[annotation.tensor_name])


def _unshare_constants(graph: onnx.GraphProto) -> None:
    """Give each reader its own copy of a constant, since qonnx and FINN write into a node's constants."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    seen: set[str] = set()
    repeats = []
    for node in graph.node:
        for position, name in enumerate(node.input[:]):
            if name in seen:
                repeats.append((node, position, name))
            elif name in tensors:
                seen.add(name)
    if not repeats:
        return
    names = NamePool(all_names(graph))
    annotations = {annotation.tensor_name: annotation for annotation in graph.quantization_annotation}
    for node, position, name in repeats:
        copy = graph.initializer.add()
        copy.CopyFrom(tensors[name])
        copy.name = node.input[position] = names.fresh(name)
        graph.value_info.append(onnx.helper.make_tensor_value_info(copy.name, copy.data_type, copy.dims))
        if name in annotations:
            entries = annotations[name].quant_parameter_tensor_names
            graph.quantization_annotation.add(tensor_name=copy.name, quant_parameter_tensor_names=entries)
