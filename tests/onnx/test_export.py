"""`fastfx.onnx.export`, over both of PyTorch's exporters."""

import io
import sys

import numpy as np
import onnx
import pytest

from fastfx.errors import FastfxError
from fastfx.onnx import export
from tests.onnx.helpers import operators, run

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


def test_a_missing_onnxscript_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(FastfxError, match="pip install onnxscript"):
        export(MODEL, (X,), io.BytesIO())


def test_the_options_of_a_fold_apply(tmp_path):
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    report = export(MODEL, (X,), tmp_path / "m.onnx", dims={"batch": 7}, check=True, **options)
    batch, _ = onnx.load(tmp_path / "m.onnx").graph.input[0].type.tensor_type.shape.dim
    assert (batch.dim_value, report.difference) == (7, 0)


class Tabled(torch.nn.Module):
    """A convolution with a batch norm, and a table that is far larger than what it comes from."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv1d(2, 64, 1), torch.nn.BatchNorm1d(64))
        self.periods = torch.nn.Parameter(torch.rand(64, 1))

    def forward(self, x):
        return self.layers(x) * (self.periods * torch.arange(512.0))


@pytest.mark.parametrize("dynamo", [False, True])
def test_no_more_nodes_are_left_than_by_a_plain_export(tmp_path, dynamo):
    model, args = Tabled().eval(), (torch.ones(1, 2, 512),)
    torch.onnx.export(model, args, tmp_path / "plain.onnx", dynamo=dynamo)
    report = export(model, args, tmp_path / "ours.onnx", dynamo=dynamo, check=True)
    assert report.nodes[1] == 2 <= len(onnx.load(tmp_path / "plain.onnx").graph.node)


def test_a_tied_weight_is_transposed_as_the_older_exporter_does(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(5000, 128), torch.nn.Linear(128, 5000, False))
    model[1].weight = model[0].weight
    args = (torch.zeros(1, 3, dtype=torch.long),)
    torch.onnx.export(model.eval(), args, tmp_path / "plain.onnx", dynamo=False)
    export(model, args, tmp_path / "ours.onnx", dynamo=False)
    plain, ours = (operators(onnx.load(tmp_path / name)) for name in ("plain.onnx", "ours.onnx"))
    assert ours == plain == {"Gather": 1, "MatMul": 1}
