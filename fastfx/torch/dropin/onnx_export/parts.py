"""The ONNX exporter's own steps, after the program has been exported and decomposed."""

from fastfx.torch.upstream.part import Part, Patch


def _apply_to_signatures(patch: Patch) -> None:
    from torch.onnx._internal.exporter._building import OpRecorder

    from fastfx.torch.dropin.onnx_export import signatures

    patch.method(OpRecorder, "eval", signatures.record_call)


def _apply_to_torchlib(patch: Patch) -> None:
    from onnxscript._framework_apis.torch_2_5 import get_torchlib_ops

    from fastfx.torch.dropin.onnx_export import torchlib

    patch.function(get_torchlib_ops, torchlib.translations, compare_by=list)


PARTS = [
    Part(
        "onnx signatures",
        {"torch.onnx._internal.exporter._building": ["OpRecorder.eval"]},
        _apply_to_signatures,
    ),
    Part(
        "onnx translations",
        {"onnxscript._framework_apis.torch_2_5": ["get_torchlib_ops"]},
        _apply_to_torchlib,
    ),
]
