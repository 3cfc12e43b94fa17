"""A graph that computes each tensor as it is built, by onnxruntime and qonnx's own operators."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from qonnx.core.datatype import DataType
from qonnx.custom_op.registry import getCustomOp

from tests.helpers.builder import Graph

SAMPLES = 4
MAX_ELEMENTS = 3000
_QUANTIZERS = ("Quant", "BipolarQuant", "Trunc", "QuantizeLinear")
_NOISE = np.float32(2e-6)  # of a tensor's largest value


class DoesNotFit(Exception):
    """This block cannot follow this tensor."""


class TracedGraph(Graph):
    """An exact graph has only powers of two for scales, so float32 computes it without rounding."""

    def __init__(self, seed, is_exact):
        super().__init__(seed=seed)
        self.is_exact, self.values, self.rounded, self.rectified = is_exact, {}, set(), set()
        self.in_doubt = set()  # the samples with a value within float noise of a quantizer's step

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def input(self, *shape, datatype=None):
        name, shape = super().input(*shape, datatype=datatype), (SAMPLES, *shape)
        if datatype == "BIPOLAR":
            data = self.random.choice([-1, 1], shape)
        elif datatype:
            data = self.random.integers(DataType[datatype].min(), DataType[datatype].max() + 1, shape)
        else:  # two ordinary samples, one on ties, and one that saturates
            data = self.normal(*shape)
            if self.is_exact:
                data[2] = np.rint(data[2] * 8) / 8
            data[3] = 1000 * self.pick(data[3], np.abs(data[3]), -np.abs(data[3]))
        self.values[name] = list(data.astype(np.float32))
        return name

    def constant(self, data):
        name = super().constant(data)
        self.values[name] = [numpy_helper.to_array(self.constants[name])] * SAMPLES
        return name

    def op(self, op_type, *operands, rounds=False, **options):
        """`rounds` says that float32 cannot hold the result even in an exact graph."""
        result = super().op(op_type, *operands, **options)
        node = self.nodes[-1]
        run = self._runner(node)
        feeds = [{name: self.values[name][sample] for name in node.input if name} for sample in range(SAMPLES)]
        results = list(map(run, feeds))
        if not 0 < results[0][0].size <= MAX_ELEMENTS:
            raise DoesNotFit
        for name, values in zip(node.output, zip(*results)):
            self.values[name] = list(map(np.asarray, values))
            kind = helper.np_dtype_to_tensor_dtype(values[0].dtype)
            self.types[name] = helper.make_tensor_type_proto(kind, values[0].shape)
        if op_type in _QUANTIZERS:
            self._note_doubts(node.input[0], feeds, run)
        elif self.rounded.intersection(node.input) or np.abs(results[0][0]).max() > 2**20:
            rounds = True
        if rounds or not self.is_exact:
            self.rounded.update(node.output)
        if op_type == "Relu":
            self.rectified.add(result)
        return result

    def model(self, *outputs):
        """Without the nodes and inputs of blocks that were given up."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update([*node.input, *node.output])
                kept.append(node)
        self.nodes, self.inputs = kept[::-1], [name for name in self.inputs if name in needed]
        self.constants = {name: data for name, data in self.constants.items() if name in needed}
        self.datatypes = {name: datatype for name, datatype in self.datatypes.items() if name in needed}
        return super().model(*outputs, inner_shapes=False)

    def samples_of(self, tensors):
        """Those that are not in doubt."""
        return [[self.values[x][sample] for x in tensors] for sample in range(SAMPLES) if sample not in self.in_doubt]

    def _note_doubts(self, source, feeds, quantize):
        if source not in self.rounded:
            return
        for sample, feed in enumerate(feeds):
            x = feed[source]
            margin = _NOISE * np.abs(x).max()
            if source in self.rectified:  # its zeros are exact
                margin = np.where(x == 0, np.float32(0), margin)
            low, high = (quantize(feed | {source: moved})[0] for moved in (x - margin, x + margin))
            if (low != high).any():
                self.in_doubt.add(sample)

    def _runner(self, node):
        """A function from the node's inputs, by name, to its outputs."""
        if node.domain:

            def run(feed):
                context = dict(feed)
                getCustomOp(node).execute_node(context, None)
                return [np.float32(context[node.output[0]])]

            return run
        inputs = [helper.make_value_info(name, self.types[name]) for name in dict.fromkeys(node.input) if name]
        graph = helper.make_graph([node], "one", inputs, list(map(helper.make_empty_tensor_value_info, node.output)))
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)
        session = onnxruntime.InferenceSession(model.SerializeToString())
        return lambda feed: session.run(None, feed)
