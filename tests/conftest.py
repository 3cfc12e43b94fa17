import functools
import os

import onnxruntime
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.helpers.builds"]

# Long runs: QONNX_EXT_EXAMPLES=20000 pytest tests/test_properties.py --hypothesis-seed=1
_EXAMPLES = os.environ.get("QONNX_EXT_EXAMPLES")
settings.register_profile(
    "project",
    max_examples=int(_EXAMPLES or 100),
    derandomize=_EXAMPLES is None,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("few", settings.get_profile("project"), max_examples=25)
settings.load_profile("project")

# execute_onnx starts a session for every node of every run. Reusing them, without thread pools, halves the test time.
_start = onnxruntime.InferenceSession
_options = onnxruntime.SessionOptions()
_options.intra_op_num_threads, _options.log_severity_level = 1, 4
_reused = functools.lru_cache(maxsize=2048)(lambda model: _start(model, _options))
onnxruntime.InferenceSession = lambda model, *rest, **more: (
    _start(model, *rest, **more) if rest or more else _reused(model)
)
