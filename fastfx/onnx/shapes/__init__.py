"""The types and shapes of the values in an ONNX model."""
