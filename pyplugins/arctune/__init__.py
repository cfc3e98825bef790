"""Fine-tune ONNX models where they are deployed."""
