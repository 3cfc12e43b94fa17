"""Sizes past which a model is refused before it exhausts time or memory."""

MAX_TENSOR_ELEMENTS = 2**28
MAX_FOLDED_ELEMENTS = 2**27  # by how much constant folding may grow a model in all
MAX_COPIED_ELEMENTS = 2**29  # each reader of a shared constant gets a copy; these would fill a 2 GB file
MAX_THRESHOLDS = 2**24  # in one node
MAX_UNROLLED_STEPS = 4096  # of a recurrent cell
MAX_SUBGRAPH_DEPTH = 16
MAX_CALL_DEPTH = 64  # of local functions
MAX_INLINED_NODES = 2**18
MAX_BODY_SECONDS = 30  # for one run of an If, Loop or Scan, since a Loop may never end
MIN_OPSET = 7  # older opsets broadcast by other rules
MAX_VERIFIED_ELEMENTS = 2**27  # in the quantizers and outputs of one run; other tensors can be computed again
