"""Work that `torch.onnx.export` repeats needlessly, for each export or for each node."""
