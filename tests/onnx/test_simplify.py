"""`simplify` as a whole: its options, its command and its documentation."""

import json
import re
from functools import partial
from pathlib import Path

import onnx
import pytest

from fastfx.cli import main
from fastfx.errors import FastfxError
from fastfx.onnx import simplify, simplify_file
from fastfx.onnx.rules.catalog import GRAPH_RULES, RULES
from tests.onnx import judge
from tests.onnx.cases import CASES
from tests.onnx.helpers import parse
from tests.onnx.rules.helpers import kinds, normal


@pytest.fixture
def linear(tmp_path):
    text = "g (float[n, 4] x) => (float[n, 4] y) { i = Identity(x) p = MatMul(i, w) y = Add(p, b) }"
    onnx.save(parse(text, w=normal(4, 4), b=normal(4)), path := tmp_path / "model.onnx")
    return path


@pytest.mark.parametrize(
    ("options", "left"),
    [
        (["--check"], ["Gemm"]),
        (["--exact"], ["MatMul", "Add"]),
        (["--skip", "Add"], ["MatMul", "Add"]),
        (["--skip-rules", "identity"], ["Identity", "Gemm"]),
        (["--skip-rules", "all"], ["Identity", "MatMul", "Add"]),
    ],
)
def test_the_command(linear, options, left, capsys):
    assert main(["simplify", str(linear), str(linear), "--json", *options]) == 0
    assert kinds(onnx.load(linear)) == left
    assert json.loads(capsys.readouterr().out)["nodes"] == [3, len(left)]


def test_the_command_takes_a_saved_program(tmp_path):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()
    torch.export.save(torch.export.export(model, (torch.ones(2, 4),)), path := tmp_path / "a.pt2")
    for options, is_kept in ((["--exact"], True), (["--check"], False)):
        assert main(["simplify", str(path), str(tmp_path / "b.pt2"), *options]) == 0
        assert ("batch_norm" in torch.export.load(tmp_path / "b.pt2").graph_module.code) == is_kept


def test_an_unknown_rule_name_is_an_error(linear):
    with pytest.raises(FastfxError, match="no built-in rule 'merge_pads': did you mean merge_pad"):
        simplify(onnx.load(linear), skip_rules=["merge_pads"])


def test_simplifying_again_changes_nothing(linear):
    once = simplify(onnx.load(linear))
    assert simplify(once) == once


@pytest.mark.parametrize("name", CASES)
def test_what_trips_a_folder_does_not_trip_exact_rules(name):
    problems = judge.check(CASES[name](), partial(simplify_file, exact=True)) or ""
    assert [each for each in problems.split("; ") if each and not each.startswith("kept")] == []


def test_the_docs_list_every_rule_and_whether_it_is_exact():
    page = (Path(__file__).parents[2] / "docs/simplify.md").read_text("utf-8")
    section = page[page.index("## ONNX") : page.index("### What is declined")]
    rows = re.findall(r"^\| (`.*?`) \| .* \| (yes|no) \|$", section, re.M)
    listed = {name: exact == "yes" for names, exact in rows for name in re.findall(r"\w+", names)}
    assert listed == {rule.name: rule.exact for rule in (*RULES, *GRAPH_RULES)}
