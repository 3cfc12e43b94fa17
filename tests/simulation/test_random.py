"""Random networks as generated hardware. Long runs: QONNX_EXT_NETWORKS=500 make test-hardware"""

import os

import pytest

from qonnx_ext.finn import upstream
from tests.helpers.simulation.checks import FOLDINGS, assert_design_gives
from tests.helpers.simulation.generation import estimate, generate_code
from tests.helpers.simulation.random_networks import RandomNetwork

pytestmark = [pytest.mark.hardware, pytest.mark.finn]
SEEDS = range(int(os.environ.get("QONNX_EXT_NETWORKS", "16")))
FOLDING_IN_TURN = ["default", "parallel", "default", "standalone"]


@pytest.mark.parametrize("seed", SEEDS, ids="seed{}".format)
def test_a_random_network_is_right_or_refused(seed, simulator, tmp_path):
    network, folding = RandomNetwork(seed), FOLDINGS[FOLDING_IN_TURN[seed % len(FOLDING_IN_TURN)]]
    model = network.model(*network.outputs)
    try:
        design, settings = estimate(model, tmp_path, **folding)
    except type(upstream.user_error("")) as error:
        if "NOT equivalent" in str(error):
            raise
        pytest.skip(f"refused: {' '.join(str(error).split())[:200]}")
    given, wanted = network.samples_of(network.inputs), network.samples_of(network.outputs)
    assert_design_gives(simulator, generate_code(design, settings), given, wanted)
