"""Judging generated hardware by the model that it was built from."""

import numpy as np

from tests.helpers.checks import LAYERS, assert_outputs, op_types, run, samples
from tests.helpers.simulation.generation import estimate, generate_code

FOLDINGS = {
    "default": {},
    "standalone": {"standalone_thresholds": True},
    "parallel": {"target_fps": 100_000_000},  # a frame a cycle, so every layer is unfolded as far as it goes
}


def assert_right_hardware(simulator, model, folder, folding):
    """Returns the kinds of its layers. No Conv or MatMul may be left on the host."""
    design, settings = estimate(model, folder, **FOLDINGS[folding])
    kinds = {name.removesuffix("_hls").removesuffix("_rtl") for name in op_types(design.layers)}
    assert not {*LAYERS, "XnorPopcountMatMul"} & set(op_types(design.parent))
    assert_same_as_model(simulator, generate_code(design, settings), model)
    return kinds


def assert_same_as_model(simulator, design, model):
    given = samples(model)
    assert_design_gives(simulator, design, given, [run(model, sample) for sample in given])


def assert_design_gives(simulator, design, given, wanted):
    for have, want in zip(simulator.run(design, given), wanted, strict=True):
        assert_outputs(list(map(np.float32, have)), list(map(np.float32, want)))  # FINN gives labels as floats
