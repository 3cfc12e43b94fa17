"""Files, structure checks, the exchange with qonnx's ModelWrapper, the editor, and the running of passes."""
