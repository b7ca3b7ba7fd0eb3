"""What the shared passes ask about an ONNX graph, and how its nodes are evaluated."""
