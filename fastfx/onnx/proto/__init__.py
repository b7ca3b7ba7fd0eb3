"""Protobuf's wire format and ONNX's field numbers."""
