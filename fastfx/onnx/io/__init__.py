"""Reading and writing ONNX files and their external data."""
