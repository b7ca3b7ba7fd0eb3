"""PyTorch's own samples of each operator trace to the same graph with the switch off and on.

A usual run takes a seeded share of the operators. FASTFX_TEST_SCALE=20 takes them all.
"""

import itertools
import os
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from fastfx.torch import dropin
from tests.torch.dropin.traces import describe, describe_program, outcome

pytest.importorskip("expecttest")
pytestmark = pytest.mark.filterwarnings("ignore")

SCALE = int(os.environ.get("FASTFX_TEST_SCALE", "1"))
SHARES, SAMPLES = 20, 2
HANDLER = "torch.fx.experimental.proxy_tensor.ProxyTorchDispatchMode.__torch_dispatch__"


class Twice(torch.nn.Module):
    """Calls an operator twice, so that its second call hits the fake tensors' cache."""

    def __init__(self, info, sample):
        super().__init__()
        self.info = info
        self.leaves, self.spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.inputs = tuple(leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor))

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return [self.info.op(*args, **kwargs) for _ in range(2)]


def traced(mode):
    return lambda call: describe(make_fx(call.forward, tracing_mode=mode)(*call.inputs))


def decomposed(call):
    return describe_program(torch.export.export(call, call.inputs).run_decompositions())


def cases(share):
    # Importing the samples freezes torch.backends' flags and reseeds, so both are put back.
    with torch.random.fork_rng(), torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    for info in random.Random(0).sample(op_db, len(op_db))[share::SHARES]:
        dtypes = sorted(info.supported_dtypes("cpu"), key=lambda t: (t != torch.float32, str(t)))
        for dtype in dtypes[:1]:
            requires_grad = info.supports_autograd and dtype.is_floating_point
            samples = info.sample_inputs("cpu", dtype, requires_grad=requires_grad)
            samples = list(itertools.islice(samples, 30))
            for sample in random.Random(0).sample(samples, min(SAMPLES, len(samples))):
                yield Twice(info, sample)


@pytest.mark.parametrize("share", range(min(SCALE, SHARES)))
@pytest.mark.parametrize("mode", ["fake", "symbolic", "decomposed"])
def test_samples(mode, share):
    calls = list(cases(share))[:: 4 if mode == "decomposed" else 1]
    work = decomposed if mode == "decomposed" else traced(mode)

    def trace_all():
        FakeTensorMode.cache_clear()
        return [outcome(work, call) for call in calls], FakeTensorMode.cache_hits

    stock, stock_hits = trace_all()
    with dropin.install():
        assert {"fake tensors", "proxy mode"} <= set(dropin.status().active)
        before = dropin.status().handovers.get(HANDLER, 0)
        fast, hits = trace_all()
        handed_over = dropin.status().handovers.get(HANDLER, 0) - before
    for call, theirs, ours in zip(calls, stock, fast, strict=True):
        assert ours == theirs, call.info.name
    graphs = [each for each in fast if isinstance(each, list)]
    assert hits == stock_hits > 0
    assert len(graphs) > len(calls) / 2 and handed_over < sum(map(len, graphs)) / 2
