"""Converting a transformers, sentence-transformers or timm model to an ONNX backbone.

`data.conversions` runs this package as a process of its own, so that the caller never loads
PyTorch.
"""
