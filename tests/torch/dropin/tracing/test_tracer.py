"""Tracing gives PyTorch's graphs, metadata and errors."""

import collections
import dataclasses
import enum
import logging
import operator
from unittest import mock

import pytest
import torch
from torch import fx, nn
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.proxy import GraphAppendingTracer, TracerBase

from fastfx.torch import dropin

REPLACED = ["torch.fx.proxy:TracerBase.create_node", "torch.fx.proxy:TracerBase.create_arg"]

X = torch.ones(2, 3)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Colour(enum.Enum):
    RED = 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.gain = nn.Parameter(torch.ones(3))
        self.register_buffer("bias", torch.ones(3))

    def forward(self, x):
        y = torch.cat([self.linear(x) * self.gain, x + self.bias], dim=0)[1:, ..., None]
        return X[0].add(torch.sum(input=y, dim=(0, 2), dtype=torch.float32))


def model():
    return nn.Sequential(Block(), nn.Unflatten(0, (1, 3)), Block())


def describe(graph, keys=None):
    return str(graph), [
        [(key, repr(value)) for key, value in node.meta.items() if keys is None or key in keys]
        for node in graph.nodes
    ]


def outcome(work):
    try:
        return work()
    except Exception as error:
        return type(error), str(error)


def test_graph_metadata_and_scopes(off_and_on):
    def trace():
        tracer = fx.Tracer()
        return describe(tracer.trace(model())), tracer.node_name_to_scope

    stock, fast = off_and_on(trace)
    assert stock == fast


class Tangled(nn.Module):
    """Its weights have several names, and it moves one while it is traced."""

    def __init__(self, inner_class):
        super().__init__()
        self.register_module("missing", None)
        self.first = inner_class(Block())
        self.second = Block()
        self.second.gain, self.second.bias = self.first[0].gain, self.first[0].bias
        self.second.alias = self.first
        self.first[0].register_parameter("unset", None)

    def forward(self, x):
        x = self.second(x)
        self._parameters["moved"] = self.second._parameters["gain"]
        return self.second(x)


class Renaming(nn.Sequential):
    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        return super().named_modules(memo, "second.alias", remove_duplicate)


@pytest.mark.parametrize("option", [None, "proxy_buffer_attributes", "param_shapes_constant"])
@pytest.mark.parametrize("inner_class", [nn.Sequential, Renaming])
def test_weights_get_their_first_name(off_and_on, inner_class, option):
    def trace():
        tracer = fx.Tracer()
        if option:
            setattr(tracer, option, True)
        return str(tracer.trace(Tangled(inner_class)))

    stock, fast = off_and_on(trace)
    assert stock == fast and "target=moved" in fast


def test_ordinary_calls_are_not_handed_over(installed):
    def count():
        return {name: n for name, n in dropin.status().handovers.items() if ".proxy." in name}

    before = count()
    fx.symbolic_trace(lambda x: torch.cat([x + 1, x[:, 1:].sum(dim=(0,))], dim=0))
    assert count() == before


OPERANDS = {
    "scalars": lambda x: (1, 1.0, True, 1j, "s", None, ..., torch.int8, torch.device("cpu")),
    "containers": lambda x: [(x, [x, {"k": x.shape}]), slice(x, None, x.ndim), range(3)],
    "odd keys": lambda x: {1: x, (2, "b"): x},
    "proxy as key": lambda x: {x: 1},
    "named tuple": lambda x: [Pair(x, 1), torch.Size([1, 2])],
    "ordered dict": lambda x: collections.OrderedDict(a=x),
    "dataclass": lambda x: [Box(x), Colour.RED],
    "tensor": lambda x: {"first": X, "again": X},
    "stray parameter": lambda x: [nn.Parameter(X)],
    "unknown": lambda x: [x, {1, 2}],
}


@pytest.mark.parametrize("tracer_class", [fx.Tracer, GraphAppendingTracer])
@pytest.mark.parametrize("kind", OPERANDS)
def test_operands(off_and_on, kind, tracer_class):
    def function(x):
        return fx.Proxy.__torch_function__(torch.add, (), (x, OPERANDS[kind](x)))

    def trace():
        if tracer_class is fx.Tracer:
            return str(fx.Tracer().trace(function))
        graph = fx.Graph()
        function(fx.Proxy(graph.placeholder("x"), tracer_class(graph)))
        return str(graph)

    stock, fast = off_and_on(lambda: outcome(trace))
    assert stock == fast


def test_a_list_that_contains_itself_is_an_error(switch):
    loop = []
    loop.append(loop)
    with pytest.raises(RecursionError):
        fx.symbolic_trace(lambda x: x.view(loop))


def test_errors(off_and_on):
    def errors():
        one, other = (fx.Proxy(fx.Graph().placeholder("x")) for _ in range(2))
        return [
            outcome(lambda: torch.add(one, other))[0],
            outcome(lambda: one.tracer.create_proxy("call_function", abs, [one], {})),
            outcome(lambda: one.tracer.create_proxy("call_function", abs, (one,), None)),
            outcome(lambda: fx.Proxy.__torch_function__(torch.add, (), (1, 2))),
            outcome(lambda: torch.ops.higher_order.wrap(len, one)),
        ]

    stock, fast = off_and_on(errors)
    assert repr(stock) == repr(fast)


def test_mutation_check(switch):
    tracer = fx.Tracer()
    tracer.check_mutable_operations = True
    with pytest.raises(RuntimeError, match="mutable"):
        tracer.trace(lambda x: torch.sigmoid(x, out=x))


def test_overrides_see_every_call(off_and_on):
    def calls():
        seen = []

        class Mixin(TracerBase):
            def create_arg(self, a):
                seen.append(type(a))
                return super().create_arg(a)

        class Watching(fx.Tracer):
            def create_node(self, kind, *args, **kwargs):
                seen.append(kind)
                return super().create_node(kind, *args, **kwargs)

            def proxy(self, node):
                seen.append(node.name)
                return super().proxy(node)

        class Beneath(fx.Tracer, Mixin):
            pass

        patched = fx.Tracer()
        patched.create_arg = lambda a: seen.append(type(a)) or fx.Tracer.create_arg(patched, a)
        for tracer in (Watching(), Beneath(), patched):
            tracer.trace(model())
        return seen

    stock, fast = off_and_on(calls)
    assert stock == fast


def test_an_override_of_create_arg_keeps_the_fast_path(off_and_on):
    class Rounding(fx.Tracer):
        def create_arg(self, a):
            return round(a) if isinstance(a, float) else super().create_arg(a)

    def handovers():
        return {name: n for name, n in dropin.status().handovers.items() if "Tracer" in name}

    def trace():
        before = handovers()
        graph = Rounding().trace(lambda x: torch.cat([x + 2.2, x[1:, None]], dim=0))
        return str(graph), handovers() == before

    stock, fast = off_and_on(trace)
    assert stock == fast and fast[1] and "2.2" not in fast[0]


def test_a_changed_table_of_converters_is_honoured(switch):
    with mock.patch.dict(fx.proxy._create_arg_bypass, {float: lambda _, a: round(a)}):
        assert "x + 2;" in fx.symbolic_trace(lambda x: x + 2.2).code


@pytest.mark.parametrize("forward_only", [False, True])
def test_stack_traces(off_and_on, forward_only):
    def trace():
        tracer = fx.Tracer()
        tracer.record_stack_traces = True
        tracer._record_forward_stack_traces_only = forward_only
        return describe(tracer.trace(model()))

    stock, fast = off_and_on(trace, may_hand_over=not forward_only)
    assert stock == fast and "self.linear(x)" in str(fast)


def test_annotations_and_their_frames(off_and_on):
    @fx_traceback.annotate_fn({"stage": 1})
    def helper(x):
        return x.sin()

    def trace():
        with fx_traceback.preserve_node_meta():
            gm = make_fx(lambda x: helper(x).cos(), record_stack_traces=True)(X)
        return describe(gm.graph, {"custom", "stack_trace"})

    stock, fast = off_and_on(trace)
    assert stock == fast and "stage" in str(fast) and "x.sin()" in str(fast)


def test_retracing_copies_metadata(off_and_on):
    def retrace():
        gm = fx.symbolic_trace(model())
        replayed = next(iter(gm.graph.nodes))
        replayed.meta.update(custom={"replayed": True}, seq_nr=7)
        for node in gm.graph.find_nodes(op="call_function", target=operator.mul):
            node.stack_trace = fx_traceback.GRADIENT_ACC_SPECIAL_STACK
        with fx_traceback.set_current_replay_node(replayed):
            twin = fx.Transformer(gm).transform()
        for old, new in zip(gm.graph.nodes, twin.graph.nodes, strict=True):
            if old.op == "call_function":
                assert old.meta["nn_module_stack"] is not new.meta["nn_module_stack"]
            new.meta["from_node"] = [source.name for source in new.meta.get("from_node", ())]
        return describe(twin.graph)

    stock, fast = off_and_on(retrace)
    assert stock == fast and "is_gradient_acc" in str(fast)


def test_debug_logging(off_and_on):
    def records():
        with mock.patch.object(fx.proxy.log, "handle") as handle:
            fx.symbolic_trace(lambda x: -x)
        return [(call.args[0].funcName, call.args[0].getMessage()) for call in handle.mock_calls]

    level = fx.proxy.log.level
    fx.proxy.log.setLevel(logging.DEBUG)
    try:
        stock, fast = off_and_on(records)
    finally:
        fx.proxy.log.setLevel(level)
    assert stock == fast and len(fast) == 3
