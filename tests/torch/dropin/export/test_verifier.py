"""The verifier of exported programs, off against on."""

import pytest
import torch
from torch._export.verifier import SpecViolationError, Verifier

REPLACED = ["torch._export.verifier:Verifier._check_graph_module"]


class Model(torch.nn.Module):
    def forward(self, x):
        low, _ = x.min(0)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (low,))


@pytest.fixture
def program():
    return torch.export.export(Model(), (torch.ones(2, 2),))


def test_a_subclass_is_asked_about_every_call(off_and_on, program):
    class Listing(Verifier):
        dialect = "LISTING"

        def check_valid_op(self, op):
            self.asked.append(op)

        def check_additional(self, gm):
            self.asked.append(gm)

    def check():
        verifier = Listing()
        verifier.asked = []
        verifier.check(program)
        return verifier.asked

    stock, fast = off_and_on(check)
    assert stock == fast and len(fast) > 6


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda node: node.meta.pop("val"), "missing val"),
        (lambda node: node.meta.update(val=[object()]), "invalid val"),
        (lambda node: setattr(node, "target", print), "not an allowed operator"),
        (lambda node: setattr(node, "target", torch.ops.aten.sin_.default), "not functional"),
    ],
)
def test_faults_get_pytorchs_errors(switch, program, edit, message):
    edit(next(node for node in program.graph.nodes if node.op == "call_function"))
    with pytest.raises(SpecViolationError, match=message):
        Verifier().check(program)
