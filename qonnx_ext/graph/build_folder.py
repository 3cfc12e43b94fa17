"""The names of all files in a build folder, FINN's and ours, relative to that folder."""

MODEL = "model.onnx"
CONFIGURATION = "dataflow_build_config.json"

# Ours
ORIGINAL = "original.onnx"  # the user's model, where options have made MODEL compute something else
PAGE = "report.html"
CONSOLE_LOG = "console.log"
HOST_CODE = "host.py"
HOST_CONSTANTS = "host_constants.npz"
HOST_MODELS = "host_part_*.onnx"  # what host.py leaves to onnxruntime
HOST_FILES = (HOST_CODE, HOST_MODELS, HOST_CONSTANTS)
FIFO_DEPTHS = "fifo_depths.json"  # for finn-plus
FOLDING_WITH_DEPTHS = "folding_with_fifo_depths.json"  # for Xilinx FINN
LEDGER = ".qonnx_ext_files.json"
LOCK = ".qonnx_ext.lock"
EARLIER = "earlier_"  # with a number: a folder for what a new build must neither lose nor mix with its own files

# FINN's
FINN_LOG = "build_dataflow.log"
SPECIALIZATION_TEMPLATE = "template_specialize_layers_config.json"
AUTO_FOLDING = "auto_folding_config.json"  # finn-plus keeps it among the REPORTS
REPORTS = "report"
APPROXIMATION = f"{REPORTS}/approximation.json"
SEARCH = f"{REPORTS}/search.json"
INTERMEDIATE_MODELS = "intermediate_models"
PARENT_MODEL = f"{INTERMEDIATE_MODELS}/dataflow_parent.onnx"
PARTITIONS = f"{INTERMEDIATE_MODELS}/supported_op_partitions"
PARTITION = f"{PARTITIONS}/partition_0.onnx"
STITCHED_IP = "stitched_ip"
DEPLOYMENT = "deploy"

# Patterns for FINN's results, without the two files that it writes for the user to edit
UP_TO_ESTIMATES = (
    *(FINN_LOG, "time_per_step.json", PARENT_MODEL, PARTITION, f"{INTERMEDIATE_MODELS}/step_*.onnx", APPROXIMATION),
    *(f"{REPORTS}/{stem}.json" for stem in ("estimate_*", "op_and_param_counts", "applied_folding_config")),
    *(f"{REPORTS}/{stem}.json" for stem in ("metadata_builder", "time_per_step", "search")),
)
AFTER_ESTIMATES = (
    *(STITCHED_IP, "bitfile", "driver", DEPLOYMENT, "final_hw_config.json", f"{INTERMEDIATE_MODELS}/kernel_partitions"),
    *(f"{REPORTS}/{stem}" for stem in ("post_*", "ooc_*", "rtlsim_*", "fifo_*", "folding_config.json", "final_*")),
)


def model_after(step: str) -> str:
    """Name the file in which FINN saves the result of a build step."""
    return f"{INTERMEDIATE_MODELS}/{step}.onnx"


def estimate_report(topic: str) -> str:
    """Name one of FINN's estimates, such as that of `layer_cycles`."""
    return f"{REPORTS}/estimate_{topic}.json"
