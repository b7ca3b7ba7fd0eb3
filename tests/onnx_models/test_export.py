"""`fastfx.onnx.export`, over both of PyTorch's exporters."""

import io

import numpy as np
import onnx
import pytest

from fastfx.onnx import export
from tests.onnx_models.helpers import operators, run

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight = torch.nn.Parameter(torch.rand(32, 16))

    def forward(self, x):
        return x @ self.weight.sqrt().t()


MODEL, X = Scaled().eval(), torch.ones(2, 16)


def assert_right(model):
    expected = MODEL(X).detach().numpy()
    np.testing.assert_allclose(run(model, x=X.numpy())[0], expected, rtol=1e-5)


@pytest.mark.parametrize("dynamo", [False, True])
def test_export_to_a_path(tmp_path, dynamo):
    report = export(MODEL, (X,), tmp_path / "m.onnx", input_names=["x"], dynamo=dynamo)
    assert report.operators["Sqrt"] == (1, 0)
    assert sorted(map(str, tmp_path.iterdir())) == list(report.files)
    assert operators(onnx.load(tmp_path / "m.onnx")) == {"MatMul": 1}
    assert_right(tmp_path / "m.onnx")


@pytest.mark.parametrize("folding", [False, True])
def test_export_to_a_file_object(folding):
    export(MODEL, (X,), file := io.BytesIO(), folding, input_names=["x"], dynamo=False)
    model = onnx.load_from_string(file.getvalue())
    assert ("Sqrt" not in operators(model)) == folding
    assert_right(model)
