"""The field numbers of onnx.proto that locate a model's parts. They stand in fields.pxd."""
