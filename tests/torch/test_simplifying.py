"""`simplify` on real architectures, on saved programs, and in ExecuTorch."""

import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fastfx
from fastfx.rewrite import Rule
from fastfx.torch.pipeline.files import freeze_file
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.simplifying import RULES, simplify_options
from tests.torch import zoo
from tests.torch.helpers import model
from tests.torch.rules.helpers import calls, trained

IS_LONG = int(os.environ.get("FASTFX_TEST_SCALE", "1")) > 1


@pytest.mark.parametrize("name", zoo.NAMES if IS_LONG else ["resnet", "gpt2", "convnext"])
@torch.no_grad()
def test_architectures(name):
    net, x = zoo.architecture(name)
    program = torch.export.export(trained(net), (x,))
    for form in program, program.run_decompositions():
        expected = form.module()(x)
        loose, exact = (fastfx.simplify(form, exact=exact) for exact in (False, True))
        torch.testing.assert_close(loose.module()(x), expected, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(exact.module()(x), expected, rtol=0, atol=0)
        assert len(calls(loose)) <= len(calls(exact)) <= len(calls(fastfx.freeze(form)))
        assert not loose.report.rules.unsettled
        assert name != "resnet" or "batch_norm" not in loose.graph_module.code
        assert not fastfx.simplify(loose).report.rules


def test_the_docs_list_each_rule_and_whether_it_is_exact():
    page = (Path(__file__).parents[2] / "docs/simplify.md").read_text("utf-8")
    rows = re.findall(r"^\| (`.*?) \|.* (yes|no) \|$", page.partition("## PyTorch")[2], re.M)
    listed = {name: exact == "yes" for names, exact in rows for name in re.findall(r"\w+", names)}
    assert listed == {rule.name: rule.exact for rule in RULES}


def block():
    def forward(self, x):
        y = self.drop(self.norm(self.conv(x))).relu().flatten(2).transpose(1, 2)
        return self.linear(y) * self.scale + (-y)

    parts = {"conv": nn.Conv2d(3, 4, 3), "norm": nn.BatchNorm2d(4), "linear": nn.Linear(4, 4)}
    net = trained(model(forward, drop=nn.Dropout(), scale=torch.rand(4), **parts))
    x = torch.randn(1, 3, 6, 6)
    return net, x, torch.export.export(net, (x,))


def test_a_saved_program(tmp_path):
    net, x, program = block()
    torch.export.save(program, tmp_path / "in.pt2")
    options = FoldOptions(**simplify_options())
    report = freeze_file(tmp_path / "in.pt2", tmp_path / "out.pt2", options, check=True)
    assert "batch_norm_after: 1" in str(report)
    assert report.as_dict()["rules"]["uses"]["scale_after"] == 1
    torch.testing.assert_close(torch.export.load(tmp_path / "out.pt2").module()(x), net(x))


@pytest.mark.parametrize("simplify", [False, True])
def test_executorch_takes_the_passes(simplify):
    exir = pytest.importorskip("executorch.exir")
    from executorch.runtime import Runtime

    from fastfx.torch.executorch import FoldPass, SimplifyPass

    net, x, program = block()
    subtract = Rule(lambda op, a, b: a + (-b), lambda op, a, b: a - b)
    step = SimplifyPass(rules=[subtract]) if simplify else FoldPass()
    edge = exir.to_edge_transform_and_lower(program, transform_passes=[step])
    left = calls(edge.exported_program())
    assert step.report.folded
    assert left.count("permute") == 1
    assert {"mul", "neg", "getitem"}.isdisjoint(left) == simplify
    method = Runtime.get().load_program(edge.to_executorch().buffer).load_method("forward")
    torch.testing.assert_close(method.execute([x])[0], net(x))


@torch.no_grad()
def test_a_merge_in_a_branch_of_an_edge_program():
    exir = pytest.importorskip("executorch.exir")

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.conv(x) * 2 + 1, torch.sin, (x,))

    net, x = model(forward, conv=nn.Conv2d(2, 2, 1)), torch.rand(1, 2, 3, 3)
    result = fastfx.simplify(exir.to_edge(torch.export.export(net, (x,))).exported_program())
    assert result.report.rules.uses == {"scale_after": 1, "bias_after": 1}
    torch.testing.assert_close(result.module()(x), net(x))
