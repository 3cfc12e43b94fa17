"""Networks built in code, and an export, as generated hardware."""

import numpy as np
import pytest
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.finn import upstream
from qonnx_ext.targets import FINN_PLUS
from tests.helpers import networks
from tests.helpers.checks import op_types
from tests.helpers.paths import MODELS
from tests.helpers.simulation import cases
from tests.helpers.simulation.checks import assert_design_gives, assert_right_hardware
from tests.helpers.simulation.generation import estimate, generate_code

pytestmark = [pytest.mark.hardware, pytest.mark.finn]
NETWORKS = cases.CASES | networks.NETWORKS

# Those whose layers or folding these settings change most.
STANDALONE = [
    cases.xnor_count_above_a_signed_sum,
    cases.xnor_thresholds_above_a_signed_sum,
    cases.thresholds_of_minus_one_and_zero,
    cases.one_bit_unsigned_activation,
    cases.bipolar_weights_beside_wider_inputs,
    networks.xnor_into_a_narrow_quantizer,
]
PARALLEL = [
    cases.global_pool_of_an_oblong,
    cases.stride_that_skips_the_last_column,
    cases.concat_of_signed_and_unsigned,
    cases.upsample_of_opset_7,
    cases.transpose_between_layers,
    cases.eight_bit_activation,
    cases.softmax_between_layers,
    networks.depthwise_and_dilated,
    networks.transposed,
    networks.label_of_an_integer_image,
]
RUNS = [
    pytest.param(make, folding, id=f"{make.__name__}-{folding}")
    for folding, chosen in {"default": NETWORKS, "standalone": STANDALONE, "parallel": PARALLEL}.items()
    for make in chosen
]


@pytest.mark.parametrize(("make", "folding"), RUNS)
def test_a_network(make, folding, simulator, tmp_path):
    if NETWORKS[make] not in upstream.installed_target().layers:
        pytest.skip(f"this FINN has no {NETWORKS[make]}")
    kinds = assert_right_hardware(simulator, networks.network(make), tmp_path, folding)
    if upstream.installed_target() == FINN_PLUS:  # the others may do with other layers
        assert NETWORKS[make] in kinds


@pytest.fixture
def dynamic_weights(simulator):
    if not upstream.installed_target().has_dynamic_weights:
        pytest.skip("this FINN does not multiply two activations")


@pytest.mark.usefixtures("dynamic_weights")
@pytest.mark.parametrize("folding", ["default", "parallel"])
@pytest.mark.parametrize("make", cases.PRODUCTS_OF_ACTIVATIONS, ids=lambda make: make.__name__)
def test_a_product_of_activations(make, folding, simulator, tmp_path):
    assert_right_hardware(simulator, networks.network(make), tmp_path, folding)


@pytest.mark.usefixtures("dynamic_weights")
def test_exported_attention_with_several_heads(simulator, tmp_path):
    """Against the outputs of PyTorch."""
    model, data = ModelWrapper(str(MODELS / "mha.onnx")), np.load(MODELS / "mha.npz")
    given = list(zip(*(data[name] for name in data if name.startswith("in/"))))
    wanted = list(zip(*(data[f"out/{value.name}"] for value in model.graph.output)))
    design = generate_code(*estimate(model, tmp_path))
    assert "MatMul" not in op_types(design.parent)
    assert_design_gives(simulator, design, given, wanted)
