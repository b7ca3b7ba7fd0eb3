"""Dynamo's nodes have the same metadata, in the same order, off and on."""

import logging
import re
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo import output_graph

REPLACED = ["torch._dynamo.output_graph:SubgraphTracer._create_proxy"]


def halve(x, times):
    return halve(x / 2, times - 1) if times else x.sin() + x.cos()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def forward(self, x):
        return halve(self.layers(x), 6).relu() + halve(x, 1)


class Branches(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: halve(t, 1), (x,)) + 1


MODELS = {
    "layers": lambda: nn.Sequential(Block(), Block()),
    "cond": Branches,
    "function": lambda: lambda x: halve(x, 2),
}


def captured(model):
    def keep(gm, _):
        modules = [each for each in gm.modules() if isinstance(each, torch.fx.GraphModule)]
        metas.extend((node.name, node.meta.copy()) for m in modules for node in m.graph.nodes)
        return gm

    torch.compiler.reset()
    metas, keys = [], ("stack_trace", "nn_module_stack", "source_fn_stack")
    torch.compile(model, backend=keep, fullgraph=True)(torch.ones(2, 4))
    return [
        (name, list(meta), [re.sub(r"0x\w+", "", str(meta.get(key))) for key in keys])
        for name, meta in metas
    ]


@pytest.mark.parametrize("name", MODELS)
def test_metadata(off_and_on, name):
    model = MODELS[name]()
    stock, fast = off_and_on(lambda: captured(model))
    assert fast == stock


def test_a_retraced_graph_keeps_its_metadata(off_and_on):
    gm = torch.export.export(Block(), (torch.ones(2, 4),)).module()
    stock, fast = off_and_on(lambda: captured(gm), may_hand_over=True)
    assert fast == stock


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Dynamo logs calls from Python 3.11")
def test_calls_are_logged_on_request(switch):
    log = output_graph.trace_call_log
    level = log.level
    log.setLevel(logging.DEBUG)
    try:
        with mock.patch.object(log, "handle") as handle:
            captured(lambda x: x.sin())
    finally:
        log.setLevel(level)
    assert "TRACE FX call sin" in handle.mock_calls[0].args[0].getMessage()
