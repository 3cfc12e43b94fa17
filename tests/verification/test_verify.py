import copy
import itertools
import json
import shutil
import sys
import time
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.base import Transformation
from qonnx.transformation.general import ConvertSubToAdd, GiveRandomTensorNames

from benchmarks import faults, synth
from qonnx_ext import ModelError, Streamline, VerificationError, Verified, cleanup_model, verify
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.names import rename_tensors
from qonnx_ext.graph.regions import cut_out
from qonnx_ext.verification import StepVerifier, equivalence, verify_step
from qonnx_ext.verification.program import Program
from tests.helpers.builder import QONNX, Graph, ints
from tests.helpers.checks import assert_outputs, convert, lower, run, samples, streamline
from tests.helpers.paths import MODELS
from tests.helpers.random_graphs import graphs


def two_layers(**options):
    g = Graph()
    hidden = g.quant(g.batchnorm(g.dense(g.quant(g.input(1, 8), 0.031, bits=8), 8)), **({"scale": 0.31} | options))
    return g.model(g.dense(hidden, 3), hidden)


@pytest.mark.filterwarnings("ignore::qonnx_ext.ModelWarning")
@settings(max_examples=25)
@given(graphs(exact=False))
def test_the_driver_equals_execute_onnx_bit_for_bit(model):
    for candidate in (cleanup_model(model), lower(model)):
        program, (sample,) = Program(candidate), samples(candidate, 1)
        trace = program.run(sample)
        context = execute_onnx(candidate, {v.name: x for v, x in zip(candidate.graph.input, sample)}, True)
        values = [value for node in program.nodes for value in node.outputs]
        assert_outputs([trace[v] for v in values], [np.asarray(context[v.name]) for v in values], exact=True)


@pytest.mark.parametrize("streamlined", [False, True])
@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_planted_fault_is_found_and_located_after_renaming(fault, streamlined, tmp_path):
    original = ModelWrapper(str(MODELS / "resnet_identity.onnx"))
    converted = (streamline if streamlined else convert)(original)
    random, given_samples = np.random.default_rng(0), samples(converted, 30)
    right = faults.outputs(converted, given_samples)
    plants = (faults.planted(converted, fault, random) for _ in range(20))
    faulty, node = next(plant for plant in plants if not np.array_equal(faults.outputs(plant[0], given_samples), right))
    faulty = faulty.transform(GiveRandomTensorNames())
    report = verify(original, faulty)
    assert not report and report.divergence.node == node.name
    assert 0 < report.divergence.wrong_share <= 1 and report.divergence.largest_error > 0
    assert node.name in str(report) and json.loads(json.dumps(report.to_dict()))["divergence"]["node"] == node.name
    report.save_failing_input(tmp_path / "failing")
    assert not verify(original, faulty, tmp_path / "failing")
    assert verify(original, converted, tmp_path / "failing")


def test_a_part_of_a_split_layer_is_not_blamed_for_a_later_fault():
    g = Graph()
    branches = [g.quant(g.input(1, 6), scale) for scale in (0.3137, 0.2411)]
    model = g.model(g.quant(g.dense(g.op("Concat", *branches, axis=1), 4), 0.31))
    faulty = streamline(model)
    assert len(faulty.get_nodes_by_op_type("MatMul")) == 2
    last = faulty.get_nodes_by_op_type("MultiThreshold")[-1]
    thresholds = faulty.get_initializer(last.input[1]).copy()
    thresholds[0, 7] = thresholds[0, 8]
    faulty.set_initializer(last.input[1], thresholds)
    assert verify(model, faulty).divergence.node == last.name


def test_a_layer_is_not_blamed_for_an_earlier_fault_that_other_samples_reach():
    def rounding(mode):
        g = Graph()
        x = g.quant(g.input(1, 8), 0.25, mode=mode)
        return g.model(g.quant(g.op("MatMul", x, g.weights(8, 16, scale=0.25)), 0.125, bits=8, mode=mode))

    faulty, on_levels = streamline(rounding("HALF_UP")), np.arange(-4, 4)[None] / 4
    blamed = verify(rounding("ROUND"), faulty, on_levels).divergence.node
    assert blamed == faulty.get_nodes_by_op_type("MultiThreshold")[1].name


@pytest.mark.filterwarnings("ignore::qonnx_ext.ModelWarning")
def test_a_quantizer_of_an_empty_tensor():
    g = Graph()
    x = g.input(1, 4)
    model = g.model(g.op("Concat", g.quant(x), g.quant(g.op("Slice", x, ints(2), ints(2), ints(1))), axis=1))
    assert verify(model, streamline(model), samples=8)


def test_every_output_counts():
    model = two_layers()
    changed = copy.deepcopy(model)
    changed.graph.node.append(
        changed.graph.node[0].__class__(op_type="Neg", input=[model.graph.output[1].name], output=["negated"])
    )
    changed.graph.output[1].name = "negated"
    assert verify(model, changed).divergence.op_type == "Neg"


def test_outputs_match_by_name_before_position():
    model = two_layers()
    swapped = copy.deepcopy(model)
    swapped.graph.output.reverse()
    assert verify(model, swapped, samples=4)
    del swapped.graph.output[0]
    assert "outputs" in verify(model, swapped).problems[0]


@pytest.mark.parametrize(("scale", "equivalent"), [(0.25, False), (0.3, True)], ids=["exact ties", "noisy ties"])
def test_only_exact_ties_must_match(scale, equivalent):
    def halving(mode):
        g = Graph()
        return g.model(g.quant(g.op("Add", *(g.quant(g.input(1, 32), scale) for _ in "ab")), 2 * scale, mode=mode))

    g = Graph()
    x = g.op("Add", *(g.quant(g.input(1, 32), scale) for _ in "ab"))
    thresholds = (np.arange(-8, 7)[None] + 0.5) * 2 * scale
    half_up = g.model(
        g.op("Mul", g.op("MultiThreshold", x, thresholds, domain=QONNX, out_dtype="INT4", out_bias=-8.0), 2 * scale)
    )
    report = verify(halving("ROUND"), half_up)
    assert report.equivalent == equivalent
    assert (report.noise_flips > 0) == equivalent


def test_noise_does_not_cascade_through_a_deep_network():
    model = ModelWrapper(synth.mlp(12))
    for node in model.get_nodes_by_op_type("Quant")[:1]:
        node.input[1] = "scale"
        model.set_initializer("scale", np.float32(0.3))
    nudged = copy.deepcopy(model)
    nudged.set_initializer("scale", np.nextafter(np.float32(0.3), np.float32(1)))
    report = verify(model, streamline(nudged), samples=16)
    assert report and report.noise_flips


def test_a_lost_epsilon_shows_on_quiet_samples():
    def normalized(epsilon):
        g = Graph()
        x = g.input(1, 8)
        return g.model(
            g.quant(g.op("Div", x, g.op("Sqrt", g.op("Add", g.op("ReduceMean", g.op("Mul", x, x)), epsilon))))
        )

    assert not verify(normalized(1e-5), normalized(0))


def test_a_tensor_without_a_producer_is_not_taken_for_zeros():
    broken = two_layers()
    broken.graph.node[-1].input[0] = "gone"
    assert "'gone', which nothing produces" in verify(two_layers(), broken).problems[0]
    with pytest.raises(ModelError, match="nothing produces"):
        verify(broken, two_layers())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.graph.node.reverse(), "comes before the producer"),
        (lambda model: model.set_tensor_shape(model.graph.node[0].output[0], [8, 1]), "declared with shape"),
        (
            lambda model: model.set_tensor_datatype(
                model.graph.node[0].output[0], model.get_tensor_datatype(model.graph.node[1].input[1])
            ),
            "annotated INT",
        ),
    ],
)
def test_order_shapes_and_annotations_must_be_true(spoil, message):
    result = streamline(two_layers())
    spoil(result)
    assert message in verify(two_layers(), result, samples=4).problems[0]
    assert verify(result, result, samples=4)


def test_outputs_that_ignore_the_samples_earn_a_warning():
    model = two_layers(scale=1000)
    assert "hardly depend" in verify(model, model, samples=8).warnings[0]


class DropBatchNorm(Transformation):
    def apply(self, model):
        (node,) = model.get_nodes_by_op_type("BatchNormalization")
        node.op_type = "Identity"
        del node.input[1:]
        return model, False


def test_verified_wraps_any_transformation():
    model = two_layers()
    result = convert(model).transform(Verified(ConvertSubToAdd())).transform(Verified(Streamline()))
    assert_outputs(run(result, samples(model)[0]), run(model, samples(model)[0]))
    with pytest.raises(VerificationError, match="DropBatchNorm is NOT equivalent") as caught:
        model.transform(Verified(DropBatchNorm()))
    assert caught.value.report.divergence.node == "quant4"


def test_a_build_folder_is_walked_to_the_first_wrong_step(tmp_path):
    folder = tmp_path / "intermediate_models"
    folder.mkdir()
    wrong = streamline(two_layers(scale=0.32))
    for step, model in (("convert_to_hw", wrong), ("streamline", wrong), ("qonnx_to_finn", convert(two_layers()))):
        model.save(str(folder / f"step_{step}.onnx"))
    report = verify(two_layers(), tmp_path, samples=16)
    assert (report.equivalent, report.step) == (False, "step_streamline")


def test_a_copied_build_folder_is_read_with_its_own_partition(tmp_path):
    def write_build(folder, model):
        partition, parent = folder / build_folder.PARTITION, copy.deepcopy(model.model)
        partition.parent.mkdir(parents=True)
        onnx.save(onnx.helper.make_model(cut_out(parent.graph, range(len(parent.graph.node)))), partition)
        parent.graph.node[-1].op_type = "StreamingDataflowPartition"
        recorded = str(tmp_path / "old" / build_folder.PARTITION)
        parent.graph.node[-1].attribute.append(onnx.helper.make_attribute("model", recorded))
        for name in (build_folder.PARENT_MODEL, build_folder.model_after("step_create_dataflow_partition")):
            onnx.save(parent, folder / name)

    g = Graph()
    x = g.input(1, 4)
    right, wrong = g.model(g.op("Mul", x, 2)), g.model(g.op("Mul", x, 3))
    write_build(tmp_path / "old", wrong)
    write_build(tmp_path / "copy", right)
    assert verify(right, tmp_path / "copy", samples=2) and not verify(right, tmp_path / "old", samples=2)
    shutil.rmtree(tmp_path / "old")
    assert verify(right, tmp_path / "copy" / build_folder.INTERMEDIATE_MODELS, samples=2)


def test_the_steps_of_a_build_prepare_and_run_each_model_once():
    model = two_layers()
    converted, streamlined, lowered = convert(model), streamline(model), lower(model)
    steps = [(model, converted), (converted, streamlined), (streamlined, lowered), (model, lowered)]
    verifier = StepVerifier(samples=8)
    with (
        mock.patch.object(equivalence, "Program", wraps=Program) as prepared,
        mock.patch.object(Program, "start", autospec=True, side_effect=Program.start) as started,
    ):
        reports = [verifier.verify(*step) for step in steps]
    assert all(reports) and prepared.call_count == 5
    runs_after_flips = started.call_count - 5 * 8
    assert runs_after_flips <= sum(report.noise_flips for report in reports)


def test_a_model_that_is_edited_between_two_steps_is_not_taken_for_its_former_self():
    model, verifier = two_layers(), StepVerifier()
    converted = convert(model)
    assert verifier.verify(model, converted)
    unedited = copy.deepcopy(converted)
    scale = converted.get_nodes_by_op_type("Mul")[-1].input[1]
    converted.set_initializer(scale, converted.get_initializer(scale) * np.float32(2))
    assert verifier.verify(converted, streamline(converted))
    assert verifier.verify(converted, unedited).problems and verifier.verify(model, converted).problems


def test_a_long_run_shows_progress_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    verify(two_layers(), two_layers(), samples=12)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    verify(two_layers(), two_layers(), samples=12)
    assert "sample 12 of 12" in capsys.readouterr().err


def in_type(model, dtype):
    """Give all floats of a model another type."""
    changed, kind = copy.deepcopy(model), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for tensor in changed.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    for value in (*changed.graph.input, *changed.graph.value_info, *changed.graph.output):
        value.type.tensor_type.elem_type = kind
    return changed


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_model_of_another_float_type_is_held_against_float32_between_casts(dtype):
    def network(scale, kind=None):
        g = Graph()
        x = g.input(1, 2, 4, 4, dtype=dtype if kind else np.float32)
        x = g.op("Cast", x, to=onnx.TensorProto.FLOAT) if kind else x
        x = g.act(g.batchnorm(g.conv(g.quant(g.op("Mul", x, 0.7), 0.031, bits=8), 3)), scale)
        x = g.op("Add", g.dense(g.op("Flatten", x), 4), g.normal(4))
        model = g.model(g.op("Cast", x, to=kind) if kind else x)
        for name in g.constants:
            model.set_initializer(name, model.get_initializer(name).astype(dtype).astype(np.float32))
        return model

    model, kind = in_type(network(0.31), dtype), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for inputs in (None, np.random.default_rng(0).normal(size=(16, 2, 4, 4))):
        assert verify(model, network(0.31, kind), inputs, samples=16)
        assert verify(model, network(0.315, kind), inputs, samples=16).problems
    invalid = copy.deepcopy(model)
    invalid.set_initializer(invalid.graph.node[0].input[1], np.float32(dtype(0.7)))
    assert verify(model, invalid, samples=4).problems


@pytest.mark.parametrize("inputs", [None, np.linspace(1, 2, 64).reshape(16, 4)], ids=["made", "given"])
def test_the_figures_show_what_float16_arithmetic_rounds_away(inputs):
    g = Graph()
    model = in_type(g.model(g.op("Sub", g.op("Add", g.input(1, 4), 64), 64)), np.float16)
    g = Graph()
    report = verify(model, g.model(g.op("Identity", g.input(1, 4, dtype=np.float16))), inputs, samples=16)
    assert report and 0.005 < report.output_error < 0.05 and "computes in float16" in report.warnings[-1]


@pytest.mark.parametrize("classes", [{"classlabels_int64s": [0, 1, 2]}, {"classlabels_strings": ["a", "b", "c"]}])
def test_the_scores_in_a_zipmap_are_compared(classes):
    def classifier(factors, **labels):
        g = Graph()
        x = g.op("Mul", g.op("Mul", g.input(1, 3), factors[0]), factors[1])
        zipped = g.op("ZipMap", g.op("Softmax", x), domain="ai.onnx.ml", **labels)
        key = onnx.TensorProto.INT64 if "classlabels_int64s" in labels else onnx.TensorProto.STRING
        scores = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
        g.types[zipped] = onnx.helper.make_sequence_type_proto(onnx.helper.make_map_type_proto(key, scores))
        return g.model(g.op("ArgMax", x, axis=1, keepdims=0), zipped)

    model = classifier([0.3, 0.7], **classes)
    assert verify(model, classifier([0.7, 0.3], **classes), np.eye(3), labels=[0, 1, 1]).accuracy.hardware == 2 / 3
    assert verify(model, classifier([0.7, 0.3], **classes), samples=8)
    assert verify(model, classifier([0.7, 0.31], **classes), samples=8).problems
    assert verify(model, classifier([0.3, 0.7], **{name: labels[::-1] for name, labels in classes.items()})).problems


def difference_of(names):
    g = Graph()
    model = g.model(g.op("Sub", g.input(1, 4), g.input(1, 4)))
    rename_tensors(model.graph, dict(zip([value.name for value in model.graph.input], names)))
    return model


def test_finns_names_only_count_positions():
    assert verify(difference_of(["global_in_1", "global_in"]), difference_of(["global_in", "global_in_1"]))
    assert not verify(difference_of("ab"), difference_of("ba"))
    assert verify_step(difference_of("ab"), difference_of("ba"))


def test_the_report_gives_output_error_and_top1_agreement():
    def scaled(factor, shape=(1, 4)):
        g = Graph()
        return g.model(g.op("Mul", g.input(*shape), factor))

    same, larger, negated = (verify(scaled(1), scaled(factor), samples=8) for factor in (1, 1.25, -1))
    assert (same.output_error, same.top1_agreement) == (0, 1)
    assert (larger.output_error, larger.top1_agreement) == (pytest.approx(0.25), 1)
    assert (negated.to_dict()["output_error"], negated.to_dict()["top1_agreement"]) == (2, 0)
    assert "output error 0.25 (relative RMS) on made samples" in str(larger) and "agreement" not in str(larger)
    assert "0.25 (relative RMS), top-1 agreement 100.0%" in str(verify(scaled(1), scaled(1.25), np.eye(4)))
    assert verify(scaled(1, (1, 2, 4, 4)), scaled(1, (1, 2, 4, 4)), samples=1).top1_agreement is None
