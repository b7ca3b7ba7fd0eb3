"""Inductor matches the same patterns and generates the same source, off and on."""

import operator
import os
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor import utils
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
from torch._inductor.graph import GraphLowering
from torch._inductor.pattern_matcher import (
    Arg,
    CallFunction,
    KeywordArg,
    MultiOutputPattern,
    _TargetArgsExpr,
)
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

from fastfx.torch import dropin

REPLACED = [
    "torch._inductor.pattern_matcher:_TargetArgsExpr._match",
    "torch._inductor.lowering:get_promoted_dtype",
]

pytestmark = pytest.mark.filterwarnings("ignore")

aten = torch.ops.aten
SINE = CallFunction(aten.sin, KeywordArg("x"))
SPLIT = CallFunction(aten.split.Tensor, Arg(), 2, _users=2)
PATTERNS = [
    CallFunction(aten.add.Tensor, SINE, Arg()),
    CallFunction(aten.add.Tensor, Arg(), SINE),
    CallFunction(aten.add.Tensor, CallFunction(aten.cos, SINE), 1),
    CallFunction(aten.add.Tensor, SINE, other=Arg(), alpha=1),
    CallFunction([aten.cos, aten.cat], [SINE, Arg()]),
    MultiOutputPattern([CallFunction(operator.getitem, SPLIT, i) for i in range(2)]),
]


class Subclass(CallFunction):
    def _match_fns(self, node):
        return True


def graph():
    def function(x):
        a, b = torch.cat([x.sin(), x]).split(2)
        return (a.sin() + b) + (b.sin().cos() + 1) + x.sin()

    return make_fx(function)(torch.ones(2)).graph


def test_matches_and_the_reasons_for_failures(off_and_on):
    nodes = list(graph().nodes)
    patterns = [*PATTERNS, CallFunction(aten.cos, Subclass(aten.tan, Arg()))]

    def work():
        return [pattern.match(node) for pattern in patterns for node in nodes]

    stock, fast = off_and_on(work)
    assert [(bool(m), str(m)) for m in fast] == [(bool(m), str(m)) for m in stock]
    assert sum(map(bool, fast)) >= 6


def test_a_later_patch_of_matching_is_honoured(installed):
    with mock.patch.object(_TargetArgsExpr, "_match", lambda *_: "matched"):
        assert SINE.match(graph().output_node()) == "matched"


def test_a_new_dtype_rule_takes_effect(switch):
    DtypePropagationOpsHandler()
    rule = utils.OpDtypeRule(None, torch.int8)
    with mock.patch.dict(utils.op_dtype_propagation_rules, {"sin": rule}):
        assert DtypePropagationOpsHandler().sin(torch.float32) == torch.int8
    assert DtypePropagationOpsHandler().sin.keywords.get("dtype") is None


def test_virtualized_values_are_put_back(switch):
    with V.set_current_node("outer"):
        with pytest.raises(KeyError), V.set_current_node("inner"):
            raise KeyError(V.current_node)
        assert V.current_node == "outer"


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 16, 3), nn.Linear(16, 16)

    def forward(self, x, counts):
        y = self.conv(x).relu().flatten(2).transpose(1, 2)
        y = self.linear(y).softmax(-1).repeat_interleave(2, 1) * counts.sum() + counts * 0.5
        return y.half() * torch.tensor(2.0, dtype=torch.float64), counts + 1, counts + True


class Generated(BaseException):
    """Stops Inductor before it calls a C++ compiler."""


@pytest.mark.parametrize("dynamic", [False, True][: int(os.environ.get("FASTFX_TEST_SCALE", "1"))])
def test_generated_source(off_and_on, dynamic):
    def stop(lowering):
        raise Generated(lowering.codegen()[0].value)

    def work():
        torch.compiler.reset()
        with (
            torch.no_grad(),
            torch.compiler.config.patch(force_disable_caches=True),
            torch._inductor.config.patch({"cpp.vec_isa_ok": True}),
            mock.patch.object(GraphLowering, "compile_to_module", stop),
            pytest.raises(Generated) as stopped,
        ):
            torch.compile(model, dynamic=dynamic)(torch.ones(2, 3, 6, 6), torch.arange(16))
        return re.sub(r"# AOT ID.*", "", stopped.value.args[0])

    model = Mixed().eval()
    work()  # which loads the patterns
    stock, fast = off_and_on(work)
    assert fast == stock
    with dropin.install(verify=True):
        assert work() == stock
