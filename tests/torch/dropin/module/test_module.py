"""A GraphModule's `forward` is an ordinary function to everybody, however late it is compiled."""

import copy
import gc
import inspect
import io
import linecache
import operator
import pickle
import traceback
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import fx, nn
from torch.fx import graph_module
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils.checkpoint import checkpoint

from fastfx.torch import dropin
from fastfx.torch.fx.recompile import refresh

REPLACED = ["torch.fx.graph_module:GraphModule.recompile"]

X = torch.linspace(-1, 1, 6).reshape(2, 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
        return torch.relu(self.linear(x)) * scale


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) + 1


@fx.wrap
def untraceable(x):
    return x if x.sum() > 0 else -x


def is_compiled(gm):
    return type(vars(type(gm))["forward"]) is types.FunctionType


def retarget(gm, old, new):
    for node in gm.graph.find_nodes(op="call_function", target=old):
        node.target = new


def test_source_is_compiled_only_when_forward_is_wanted(installed):
    gm = fx.symbolic_trace(Net())
    assert "torch.relu" in gm.code and not is_compiled(gm)
    gm(X)
    assert is_compiled(gm)


def test_the_function_is_the_one_that_pytorch_makes(off_and_on):
    def describe():
        first = graph_module._loader.next_id
        modules = [fx.symbolic_trace(Net()) for _ in range(2)]
        gm, forward = modules[1], type(modules[1]).forward
        assert type(forward) is types.FunctionType
        assert forward.__code__.co_filename.startswith(f"<eval_with_key>.{first + 1} from ")
        return (
            forward.__code__.co_code,
            list(forward.__globals__),
            (forward.__qualname__, forward.__module__, forward.__defaults__),
            (inspect.signature(gm.forward), inspect.signature(gm), gm.__call__.__qualname__),
            (inspect.getsource(gm.forward), inspect.getsource(gm.__call__)),
            (list(vars(gm)), list(vars(type(gm))), gm._lineno_map, gm._prologue_start),
        )

    stock, fast = off_and_on(describe)
    assert stock == fast


def test_static_inspection_sees_a_function(switch):
    gm = fx.symbolic_trace(Net())
    found = inspect.getattr_static(gm, "forward")
    assert inspect.isfunction(found)
    assert found.__code__ is gm.forward.__code__
    assert torch.equal(found(gm, X), gm(X))
    found.note = "kept"
    assert gm.forward.note == "kept"


def test_the_source_is_a_snapshot(switch):
    net = Net()
    gm = fx.symbolic_trace(net)
    retarget(gm, torch.relu, torch.neg)
    assert torch.equal(gm(X), net(X))
    gm.recompile()
    assert torch.equal(gm(X), -net.linear(X) * 2)


def test_a_stale_forward_does_not_displace_a_newer_one(switch):
    gm = fx.symbolic_trace(lambda x: torch.relu(x))
    stale = vars(type(gm))["forward"]
    retarget(gm, torch.relu, torch.neg)
    gm.recompile()
    assert torch.equal(stale(gm, X), X.relu())
    assert torch.equal(gm(X), -X)


def test_forward_can_be_mocked_and_restored(switch):
    gm = fx.symbolic_trace(lambda x: -x)
    with mock.patch.object(type(gm), "forward", lambda self, x: "mocked"):
        assert gm(X) == "mocked"
    assert torch.equal(gm(X), -X)


def test_tracebacks_show_the_generated_line(switch, capsys):
    def square(x):
        return x @ x

    gm = fx.symbolic_trace(square)
    with pytest.raises(RuntimeError) as caught:
        gm.forward(X)
    assert "matmul = x @ x" in traceback.extract_tb(caught.tb)[-1].line
    with pytest.raises(RuntimeError):
        gm(X)
    assert "<--- HERE" in capsys.readouterr().err
    assert "".join(linecache.getlines(gm.forward.__code__.co_filename)).strip() == gm.code.strip()


def test_an_error_in_defining_forward_names_its_cause(switch):
    class Broken:
        def __repr__(self):
            return "torch.no_such_thing"

    graph = fx.Graph()
    graph.output(graph.placeholder("x", default_value=Broken()))
    with pytest.raises((AttributeError, RuntimeError), match="no_such_thing"):
        fx.GraphModule({}, graph)(X)


def test_wrapped_functions_are_registered_before_the_first_call(switch):
    inner = fx.symbolic_trace(lambda x: untraceable(x))
    outer = fx.symbolic_trace(Outer(inner))
    assert outer.graph.find_nodes(op="call_function", target=untraceable)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "use",
    [
        copy.copy,
        copy.deepcopy,
        lambda gm: pickle.loads(pickle.dumps(gm)),
        pytest.param(
            getattr(torch.jit, "script", None),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript"),
        ),
        fx.symbolic_trace,
        _LazyGraphModule.from_graphmodule,
        lambda gm: torch.export.export(gm, (X,)).module(),
    ],
    ids=["copy", "deepcopy", "pickle", "script", "retrace", "lazy", "export"],
)
def test_a_module_that_was_never_called_can_be_used(switch, use):
    net = Net()
    assert torch.equal(use(fx.symbolic_trace(net))(X), net(X))


@pytest.mark.parametrize("still_on", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda gm: gm,
        Outer,
        lambda gm: lambda x: gm(x),
        lambda gm: lambda x: gm.forward(x),
        lambda gm: lambda x: type(gm).forward(gm, x),
        lambda gm: lambda x: gm.forward(x) * gm.forward.__code__.co_argcount,
        lambda gm: lambda x: checkpoint(gm.forward, x, use_reentrant=False),
    ],
    ids=["itself", "child", "closure", "forward", "unbound", "code", "checkpoint"],
)
def test_dynamo_traces_a_module_that_was_never_called(wrap, still_on):
    def captured(make):
        graphs = []

        def backend(gm, _inputs):
            graphs.append(gm.code)
            return gm

        torch.compiler.reset()
        compiled = torch.compile(wrap(make()), backend=backend, fullgraph=True)
        return graphs, [compiled(X).tolist() for _ in range(2)]

    def made_under_install():
        dropin.install()
        gm = fx.symbolic_trace(net)
        if not still_on:
            dropin.uninstall()
        return gm

    net = Net()
    assert captured(lambda: fx.symbolic_trace(net)) == captured(made_under_install)


def test_dynamo_can_inspect_a_module_that_was_never_called(switch):
    def count(x):
        return x * len(inspect.signature(gm.forward).parameters)

    gm = fx.symbolic_trace(Net())
    assert torch.equal(torch.compile(count, backend="eager", fullgraph=True)(X), X * 2)


def test_strict_export_of_a_child_that_was_never_called(switch):
    net = Net()
    program = torch.export.export(Outer(fx.symbolic_trace(net)), (X,), strict=True)
    assert torch.equal(program.module()(X), net(X) + 1)


def test_modules_made_by_a_backend_are_not_traced_again(switch):
    calls = []

    def backend(gm, _inputs):
        calls.append(gm)
        rebuilt = fx.GraphModule(gm, copy.deepcopy(gm.graph))
        assert is_compiled(rebuilt) != switch
        return rebuilt

    torch.compiler.reset()
    assert torch.equal(torch.compile(lambda x: x.sin(), backend=backend)(X), X.sin())
    assert len(calls) == 1


def test_saved_files_do_not_depend_on_the_switch(off_and_on):
    def saved():
        file = io.BytesIO()
        torch.save(fx.symbolic_trace(net), file)
        return file.getvalue()

    net = Net()
    stock, fast = off_and_on(saved)
    assert b"fastfx" not in fast and len(stock) == len(fast)
    assert torch.equal(torch.load(io.BytesIO(fast), weights_only=False)(X), net(X))


def test_a_subclass_keeps_its_own_call_and_recompile(switch):
    class Counting(fx.GraphModule):
        recompiled = 0

        def __call__(self, x):
            return super().__call__(x) + 1

        def recompile(self):
            self.recompiled += 1
            return super().recompile()

    gm = Counting({}, fx.symbolic_trace(lambda x: -x).graph)
    refresh(gm)
    assert gm.recompiled == 2
    assert torch.equal(gm(X), 1 - X)


@pytest.mark.parametrize("name", ["_forward_from_src", "_method_from_src", "_exec_with_source"])
def test_a_debugger_that_patches_compilation_sees_it_at_once(switch, name):
    with mock.patch.object(graph_module, name, wraps=getattr(graph_module, name)) as spy:
        fx.symbolic_trace(Net())
    spy.assert_called_once()


def test_profiler_metadata(off_and_on):
    with fx.experimental._config.patch(enrich_profiler_metadata=True):
        stock, fast = off_and_on(lambda: fx.symbolic_trace(Net()).code, may_hand_over=True)
    assert stock == fast and "_RecordFunctionFast" in fast


def test_threads_agree_on_one_function(installed):
    gm = fx.symbolic_trace(Net())
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: type(gm).forward, range(32)))) == 1


def test_a_module_that_was_never_called_is_freed(switch):
    gm = fx.symbolic_trace(Net())
    references = [weakref.ref(gm), weakref.ref(type(gm)), weakref.ref(gm.linear.weight)]
    del gm
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_refresh_reaches_children_and_needs_no_install(switch):
    inner = fx.symbolic_trace(lambda x: torch.relu(x))
    graph = fx.Graph()
    child = graph.call_module("inner", (graph.placeholder("x"),))
    graph.output(graph.call_function(operator.add, (child, 1)))
    outer = fx.GraphModule({"inner": inner}, graph)
    retarget(inner, torch.relu, torch.neg)
    retarget(outer, operator.add, operator.sub)
    refresh(outer)
    assert not is_compiled(outer) and not is_compiled(inner)
    assert outer.code == graph.python_code("self").src
    assert torch.equal(outer(X), -X - 1)
