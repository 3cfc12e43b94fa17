"""Tensor and node names: fresh ones, and the readable ones of qonnx's cleanup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import onnx

from qonnx_ext.graph.structure import all_names, defined_names, subgraphs
from qonnx_ext.graph.values import ORIGIN_KEY, origin_of


class NamePool:
    """Hands out names that are not in use yet."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        while (name := f"{stem}_{self._counts[stem]}") in self.taken:
            self._counts[stem] += 1
        self.taken.add(name)
        return name


def give_readable_names(graph: onnx.GraphProto) -> None:
    """Name a sorted graph as qonnx's GiveUniqueNodeNames and GiveReadableTensorNames do."""
    constants = {tensor.name for tensor in graph.initializer}
    node_names = NamePool(())
    renames: dict[str, str] = {}
    for node in graph.node:
        origin, node.name = origin_of(node), node_names.fresh(node.op_type)
        if origin_of(node) != origin:
            node.metadata_props.add(key=ORIGIN_KEY, value=origin)
        renames |= {name: f"{node.name}_out{i}" for i, name in enumerate(node.output) if name}
        renames |= {name: f"{node.name}_param{i}" for i, name in enumerate(filter(constants.__contains__, node.input))}
    for stem, values in (("global_in", graph.input), ("global_out", graph.output)):
        renames |= {value.name: f"{stem}_{i}" if i else stem for i, value in enumerate(values)}
    rename_tensors(graph, renames)


def rename_tensors(graph: onnx.GraphProto, renames: Mapping[str, str]) -> None:
    _rename(graph, renames, set(renames.values()), NamePool(all_names(graph) | set(renames.values())))


def _rename(graph: onnx.GraphProto, outer: Mapping[str, str], reserved: set[str], pool: NamePool) -> None:
    # A tensor that keeps its name, as those in a body do, must make way if another one is given that name.
    clashes = sorted(defined_names(graph).intersection(reserved).difference(outer))
    renames = {**outer, **{name: pool.fresh(name) for name in clashes}} if clashes else outer
    for items in (graph.input, graph.output, graph.value_info, graph.initializer):
        for item in items:
            item.name = renames.get(item.name, item.name)
    for annotation in graph.quantization_annotation:
        annotation.tensor_name = renames.get(annotation.tensor_name, annotation.tensor_name)
    for node in graph.node:
        node.input[:] = [renames.get(name, name) for name in node.input]
        node.output[:] = [renames.get(name, name) for name in node.output]
        for body in subgraphs(node):
            _rename(body, renames, reserved, pool)
