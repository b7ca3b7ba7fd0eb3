"""`torch.onnx.export` writes the same model with the switch off and on."""

import re

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

apis = pytest.importorskip("onnxscript._framework_apis.torch_2_5")
building = pytest.importorskip("torch.onnx._internal.exporter._building")
pytestmark = pytest.mark.filterwarnings("ignore")

REPLACED = [
    "torch.onnx._internal.exporter._building:OpRecorder.eval",
    "onnxscript._framework_apis.torch_2_5:get_torchlib_ops",
]


def test_the_model_is_the_same(off_and_on):
    layers = [nn.Conv2d(2, 2, 1), nn.LeakyReLU(), nn.Flatten(), nn.Linear(18, 2), nn.Linear(2, 2)]
    model = nn.Sequential(*layers).eval()

    def export():
        FakeTensorMode.cache_clear()
        program = torch.onnx.export(model, (torch.ones(1, 2, 3, 3),), optimize=False, verbose=False)
        attributes = [each for node in program.model.graph for each in node.attributes.values()]
        assert len(set(map(id, attributes))) == len(attributes)
        return re.sub(r"<eval_with_key>\.\d+", "", str(program.model_proto))

    stock, fast = off_and_on(export)
    assert stock == fast


def test_the_translations_are_the_same(off_and_on):
    stock, fast = off_and_on(apis.get_torchlib_ops)
    assert stock == fast and len(fast) > 100


def test_a_wrong_call_gives_the_same_error(off_and_on):
    from onnx.defs import get_schema
    from onnxscript import opset18

    def error():
        with pytest.raises(Exception, match="Relu") as caught:
            building.OpRecorder(opset18, {}).eval(get_schema("Relu"), (), {})
        return repr(caught.value), type(caught.value.__cause__)

    stock, fast = off_and_on(error)
    assert stock == fast
