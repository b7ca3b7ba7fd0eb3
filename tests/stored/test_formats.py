"""Pickles that an earlier fastfx wrote. They are never rewritten: a new format adds files."""

import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import fastfx
from fastfx.formats import Versioned

GRAPH = {
    *("ir.graph.Graph", "ir.source.CodeGen", "ir.module.Attributes", "ir.module.GraphModule"),
    *("ir.pickling.restore_graph", "ir.pickling.restore_node"),
}
REPORT = "passes.report.FoldReport"
# For each file: the extra it needs, the module with its format, and the names that must stay.
KINDS = {
    "graph_module": ("numpy", "ir.module", GRAPH),
    "folded_numpy": ("numpy", "numpy.folding", {*GRAPH, "numpy.folding.FoldedModule"}),
    "fold_report": ("numpy", "passes.report", {REPORT}),
    "pass_report": (
        "numpy",
        "passes.manager",
        {*GRAPH, "passes.manager.PassReport", "passes.manager.PassRun"},
    ),
    "onnx_report": ("onnx", "onnx.report", {"onnx.report.Report"}),
    "folded_plain": ("torch", "torch.folding", {"torch.folding._restore"}),
    "folded_torch": ("torch", "torch.folding", {"torch.folding._restore", "torch.folding._Named"}),
    "folded_graph_module": (
        "torch",
        "torch.const_fold",
        {REPORT, "torch.const_fold._restore", "torch.const_fold._Constants"},
    ),
}


def stored(kind):
    pytest.importorskip(KINDS[kind][0])
    return Path(__file__).with_name(f"{kind}_format_1.pickle").read_bytes()


def load(kind):
    return pickle.loads(stored(kind))


def names_in(data):
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recording(io.BytesIO(data)).load()
    return {name.removeprefix("fastfx.") for name in names if name.startswith("fastfx.")}


@pytest.mark.parametrize("kind", KINDS)
def test_old_and_new_pickles_name_the_same_paths(kind):
    assert names_in(stored(kind)) == names_in(pickle.dumps(load(kind))) == KINDS[kind][2]


@pytest.mark.parametrize("kind", KINDS)
def test_a_newer_format_is_refused_by_name(kind, monkeypatch):
    value = load(kind)
    owner = type(value) if isinstance(value, Versioned) else sys.modules[f"fastfx.{KINDS[kind][1]}"]
    with monkeypatch.context() as patch:
        patch.setattr(owner, "_FORMAT", 99)
        newer = pickle.dumps(value)
    with pytest.raises(fastfx.FastfxError, match="format 99"):
        pickle.loads(newer)


@pytest.mark.parametrize("kind", ["graph_module", "folded_numpy"])
def test_a_numpy_module_runs_and_follows_its_array(kind):
    module = load(kind)
    assert module(np.ones(2)).tolist() == [2, 5]
    module.layer.w[0] = 3
    assert module(np.ones(2)).tolist() == [10, 5]


def test_reports():
    report = load("fold_report")
    assert (report.folded, list(report.left), report.bytes_added) == (("mul",), ["neg"], 16)
    assert load("folded_numpy").report == report
    passes = load("pass_report")
    assert [(run.name, run.changed) for run in passes.runs] == [("fold_constants", True)]
    assert passes.subject(np.ones(2)).tolist() == [2, 5]


def test_an_onnx_report():
    report = load("onnx_report")
    assert (report.nodes, report.files) == ((2, 1), ("out.onnx",))
    assert (report.as_dict()["rules"], report.declined) == ({}, ())
    assert "all nodes" in str(report)


def test_a_folded_plain_module():
    torch = pytest.importorskip("torch")
    module = load("folded_plain")
    assert isinstance(module, torch.nn.Linear)
    assert module(torch.ones(2)).tolist() == [3, 7]


@pytest.mark.parametrize(
    ("kind", "folded"), [("folded_torch", 1), ("folded_graph_module", 2)], ids=["fold", "split"]
)
def test_a_torch_module_runs_and_follows_its_weight(kind, folded):
    torch = pytest.importorskip("torch")
    module = load(kind)
    assert (list(module.state_dict()), len(module.report.folded)) == (["w"], folded)
    with torch.no_grad():
        assert module(torch.ones(2)).tolist() == [2, 6]
        module.w[0] = 3
        assert module(torch.ones(2)).tolist() == [12, 6]
