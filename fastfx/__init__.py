"""A compiled graph and pass runtime for torch.fx, NumPy and ONNX graphs."""
