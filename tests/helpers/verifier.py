"""Running a model by the verifier's own kernels."""

from qonnx_ext.verification.program import Program


def outputs(model, sample):
    return Program(model).run(sample).outputs
