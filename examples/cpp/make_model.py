"""Writes a model of one arctune node, for margin_loss.cc: `python make_model.py MODEL.onnx`."""

import sys

import onnx

TEXT = """
<ir_version: 8, opset_import: ["": 18, "ai.arctune": 1]>
arcface (float[rows, classes] cosines, int64[rows] labels) => (float[rows] loss) {
  loss = ai.arctune.MarginCrossEntropy<margin2 = 0.5, scale = 64.0>(cosines, labels)
}
"""

onnx.save(onnx.parser.parse_model(TEXT), sys.argv[1])
