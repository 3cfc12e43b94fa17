"""Building small ONNX graphs in readable code."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.ops.shapes import infer_outputs

QONNX = "qonnx.custom_op.general"


class Graph:
    """Tensors are their names. Any other operand becomes an initializer, of float32 unless it is an array."""

    def __init__(self, opset=13, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants, self.types, self.datatypes = [], [], {}, {}, {}

    def input(self, *shape, dtype=np.float32, datatype=None):
        name = f"x{len(self.inputs)}"
        self.inputs.append(name)
        self.types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        if datatype:
            self.datatypes[name] = datatype
        return name

    def constant(self, data):
        name = f"c{len(self.constants)}"
        if not isinstance(data, onnx.TensorProto):
            array = np.asarray(data)
            is_typed = isinstance(data, (np.ndarray, np.generic)) and array.dtype != np.float64
            data = numpy_helper.from_array(array if is_typed else array.astype(np.float32))
        data.name = name
        self.constants[name] = data
        self.types[name] = helper.make_tensor_type_proto(data.data_type, data.dims)
        return name

    def op(self, op_type, *operands, outputs=1, domain="", shape=None, **attributes):
        """Returns the output, or a list of them. Custom operators keep their input's shape unless one is given."""
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        name = f"{op_type.lower()}{len(self.nodes)}"
        results = [f"{name}_{index}" for index in range(outputs)]
        node = helper.make_node(op_type, inputs, results, name, domain=domain, **attributes)
        self.nodes.append(node)
        if op_type == "Einsum":  # older versions of onnx infer only its rank
            shape = np.einsum(attributes["equation"], *(np.zeros(self.shape(name)) for name in inputs)).shape
        if domain or shape is not None:
            kind = helper.make_tensor_type_proto(
                onnx.TensorProto.FLOAT, self.shape(inputs[0]) if shape is None else shape
            )
            self.types |= dict.fromkeys(results, kind)
        else:
            data = {name: self.constants[name] for name in inputs if name in self.constants}
            types = {name: self.types[name] for name in inputs if name}
            self.types |= infer_outputs(node, types, data, [helper.make_opsetid("", self.opset)])
        return results[0] if outputs == 1 else results

    def shape(self, name):
        return tuple(dim.dim_param or dim.dim_value for dim in self.types[name].tensor_type.shape.dim)

    def quant(self, x, scale=0.25, zero_point=0, bits=4, signed=1, narrow=0, mode="ROUND"):
        attributes = {"signed": int(signed), "narrow": int(narrow), "rounding_mode": mode}
        return self.op("Quant", x, scale, zero_point, bits, domain=QONNX, **attributes)

    def bipolar(self, x, scale=1):
        return self.op("BipolarQuant", x, scale, domain=QONNX)

    def act(self, x, scale=0.25, bits=4):
        return self.quant(self.op("Relu", x), scale, bits=bits, signed=0)

    def normal(self, *shape, size=1.0):
        return self.random.normal(0, size, shape)

    def weights(self, *shape, scale=0.1237, **options):
        return self.quant(self.normal(*shape, size=0.4), scale, **options)

    def dense(self, x, width, **options):
        return self.op("MatMul", x, self.weights(self.shape(x)[-1], width, **options))

    def conv(self, x, width, kernel=3, pad=1, group=1, scale=0.1237, bias=(), **attributes):
        _, channels, *image = self.shape(x)
        weights = self.weights(width, channels // group, *[kernel] * len(image), scale=scale)
        attributes |= {"kernel_shape": [kernel] * len(image), "group": group}
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [pad] * 2 * len(image))
        return self.op("Conv", x, weights, *bias, **attributes)

    def batchnorm(self, x, gamma=None):
        channels = self.shape(x)[1]
        gamma = self.random.uniform(0.5, 1.5, channels) if gamma is None else gamma
        statistics = (
            self.normal(channels, size=0.3),
            self.normal(channels, size=0.3),
            self.random.uniform(1, 3, channels),
        )
        return self.op("BatchNormalization", x, gamma, *statistics)

    def qdq(self, x, scale, zero_point=None, **attributes):
        parameters = [scale] if zero_point is None else [scale, zero_point]
        return self.op(
            "DequantizeLinear", self.op("QuantizeLinear", x, *parameters, **attributes), *parameters, **attributes
        )

    def model(self, *outputs, inner_shapes=True):
        def infos(names):
            return [helper.make_value_info(name, self.types[name]) for name in names]

        inner = [name for name in self.types if name not in (*self.inputs, *outputs)] if inner_shapes else []
        graph = helper.make_graph(
            self.nodes, "test", infos(self.inputs), infos(outputs), self.constants.values(), value_info=infos(inner)
        )
        for name, datatype in self.datatypes.items():
            graph.quantization_annotation.add(tensor_name=name).quant_parameter_tensor_names.add(
                key="finn_datatype", value=datatype
            )
        version = 2 if any(node.op_type == "Trunc" and len(node.input) == 6 for node in self.nodes) else 1
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(QONNX, version)]
        opsets += [helper.make_opsetid(name, 1) for name in sorted({node.domain for node in self.nodes} - {"", QONNX})]
        return ModelWrapper(
            helper.make_model(graph, opset_imports=opsets, ir_version=9), fix_missing_initializer_valueinfo=False
        )


def ints(*values):
    return np.array(values, np.int64)


def along(values, axis, rank):
    return np.reshape(values, [-1 if index == axis % rank else 1 for index in range(rank)])
