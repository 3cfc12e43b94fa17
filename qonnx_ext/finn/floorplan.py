"""Keeping FINN's floorplan free of cycles.

FINN starts a kernel at each input, and puts a layer that joins streams into the kernel of one of them. Where the
branches of two inputs cross, each kernel then needs the other, and the build stops at the bitfile.
"""

from __future__ import annotations

import contextlib
import graphlib
import importlib
from collections import defaultdict
from typing import Any

import onnx
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.util.basic import get_by_name

from qonnx_ext.finn import upstream


def floorplan_without_cycles() -> contextlib.ExitStack:
    """Have FINN's Floorplan merge the kernels of each cycle, until the block ends."""
    floorplan = importlib.import_module("finn.transformation.fpgadataflow.floorplan").Floorplan
    stock_apply = floorplan.apply

    def apply(transformation: Any, model: ModelWrapper) -> tuple[ModelWrapper, bool]:
        model, is_unfinished = stock_apply(transformation, model)
        merge_cyclic_kernels(model.graph)
        return model, is_unfinished

    return upstream.method_replaced(floorplan, "apply", apply)


def merge_cyclic_kernels(graph: onnx.GraphProto) -> None:
    """Give one `partition_id` to all kernels that depend on each other."""
    kernels = [get_by_name(node.attribute, "partition_id") for node in graph.node]
    writers = {name: kernel for node, kernel in zip(graph.node, kernels) for name in node.output}
    while True:
        sources: dict[int, set[int]] = defaultdict(set)
        for node, kernel in zip(graph.node, kernels):
            sources[kernel.i] |= {writers[name].i for name in node.input if name in writers} - {kernel.i}
        try:
            return graphlib.TopologicalSorter(sources).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
        for kernel in kernels:
            if kernel.i in cycle:
                kernel.i = min(cycle)
