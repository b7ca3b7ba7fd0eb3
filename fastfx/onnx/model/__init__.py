"""An ONNX model in memory: a flat graph of operators, with weights left in their files."""
