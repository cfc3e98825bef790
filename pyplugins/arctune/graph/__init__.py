"""Loading, saving, rewriting and building ONNX graphs, and their shapes."""
