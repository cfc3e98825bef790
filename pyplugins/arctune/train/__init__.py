"""The training step as an ONNX graph, and the loop that runs it."""
