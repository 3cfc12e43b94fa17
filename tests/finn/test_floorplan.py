"""Kernels that depend on each other become one."""

import pytest
from onnx import helper

from qonnx_ext.finn.floorplan import merge_cyclic_kernels


@pytest.mark.parametrize(
    ("layers", "merged"),
    [
        ([("x", "ab", 0), ("y", "cd", 1), ("ac", "e", 0), ("db", "f", 1), ("f", "g", 2)], [0, 0, 0, 0, 2]),
        ([("x", "ab", 0), ("y", "cd", 1), ("ac", "e", 0), ("bd", "f", 0)], [0, 1, 0, 0]),
        ([("x", "abc", 3), ("a", "d", 1), ("b", "e", 2), ("cde", "f", 3), ("f", "g", 0)], [1, 1, 1, 1, 0]),
    ],
    ids=["crossing", "joining twice", "two cycles"],
)
def test_only_the_kernels_of_a_cycle_are_merged(layers, merged):
    nodes = [helper.make_node("Layer", [*read], [*written], partition_id=kernel) for read, written, kernel in layers]
    merge_cyclic_kernels(graph := helper.make_graph(nodes, "design", [], []))
    assert [helper.get_node_attr_value(node, "partition_id") for node in graph.node] == merged
