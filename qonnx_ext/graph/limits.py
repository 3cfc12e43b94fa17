"""Sizes past which a model is refused before it exhausts time or memory."""

MAX_TENSOR_ELEMENTS = 2**28
MAX_FOLDED_ELEMENTS = 2**27  # by how much constant folding may grow a model in all
MAX_THRESHOLDS = 2**24  # in one node
MAX_SUBGRAPH_DEPTH = 16
MIN_OPSET = 7  # older opsets broadcast by other rules
MAX_VERIFIED_ELEMENTS = 2**27  # in all tensors of one run
