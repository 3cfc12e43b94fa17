"""Taking part of a graph out as a graph of its own, and putting one back."""

from __future__ import annotations

from collections.abc import Collection

import onnx

from qonnx_ext.graph.names import NamePool, rename_tensors
from qonnx_ext.graph.structure import all_names, reads


def cut_out(graph: onnx.GraphProto, indices: Collection[int]) -> onnx.GraphProto:
    """Move these nodes into a new graph, and append one placeholder node with that graph's inputs and outputs."""
    inside = [node for index, node in enumerate(graph.node) if index in indices]
    outside = [node for index, node in enumerate(graph.node) if index not in indices]
    produced = dict.fromkeys(name for node in inside for name in node.output)
    read = dict.fromkeys(name for node in inside for name in reads(node))
    needed = {name for node in outside for name in reads(node)} | {value.name for value in graph.output}
    constants = [tensor for tensor in graph.initializer if tensor.name in read]
    internal = produced.keys() | {tensor.name for tensor in constants}
    inputs, outputs = [name for name in read if name not in internal], [name for name in produced if name in needed]
    infos = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
    region = onnx.GraphProto(
        name=graph.name,
        node=inside,
        initializer=constants,
        input=[infos[name] for name in inputs],
        output=[infos[name] for name in outputs],
        value_info=[value for name, value in infos.items() if name in internal and name not in needed],
        quantization_annotation=[
            a for a in graph.quantization_annotation if a.tensor_name in read or a.tensor_name in produced
        ],
    )
    del graph.node[:]
    graph.node.extend([*outside, onnx.helper.make_node("Region", inputs, outputs)])
    return region


def splice(graph: onnx.GraphProto, index: int, region: onnx.GraphProto) -> None:
    """Replace a node by the nodes of a graph, whose inputs and outputs correspond to the node's by position."""
    node, names = graph.node[index], NamePool(all_names(graph))
    inputs = dict(zip([value.name for value in region.input], node.input))
    outputs = dict(zip([value.name for value in region.output], node.output))
    renames = {name: (inputs | outputs).get(name) or names.fresh(name) for name in sorted(all_names(region))}
    rename_tensors(region, renames)
    graph.initializer.extend(region.initializer)
    graph.value_info.extend(region.value_info)
    annotations = {
        entry.tensor_name: entry for entry in (*graph.quantization_annotation, *region.quantization_annotation)
    }
    annotations |= {
        entry.tensor_name: entry for entry in graph.quantization_annotation if entry.tensor_name in node.input
    }
    following = list(graph.node[index + 1 :])
    del graph.node[index:], graph.quantization_annotation[:]
    graph.node.extend([*region.node, *following])
    graph.quantization_annotation.extend(annotations.values())
