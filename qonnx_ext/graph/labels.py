"""The former home of these names. Import them from `values.py`."""

from qonnx_ext.graph.values import ORIGIN_KEY, describe, origin_of

__all__ = ["ORIGIN_KEY", "describe", "origin_of"]
