"""Turning the switch, in this process."""

import importlib.util
import inspect
import pkgutil
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import fx

from fastfx import FastfxError, VerificationError
from fastfx.torch import dropin
from fastfx.torch.dropin import switch as machinery
from fastfx.torch.dropin.catalog import all_parts
from fastfx.torch.fx import known
from fastfx.torch.fx.recompile import refresh
from fastfx.torch.upstream import recognition
from fastfx.torch.upstream.originals import original
from fastfx.torch.upstream.part import Part, Unsupported

X = torch.linspace(-1, 1, 4)


def function(x):
    return torch.relu(x + 1)


def available_parts():
    """The parts whose packages are installed. ExecuTorch is optional."""
    return [
        part
        for part in all_parts()
        if all(importlib.util.find_spec(name.partition(".")[0]) for name in part.upstream)
    ]


def torch_code():
    """Everything that a part could edit: the attributes of classes and the code of functions."""
    found = {}
    for name in {module for part in available_parts() for module in part.upstream}:
        for key, value in vars(__import__(name, fromlist=["_"])).items():
            if getattr(value, "__module__", None) != name:
                continue
            if inspect.isclass(value):
                found.update(((name, key, each), item) for each, item in vars(value).items())
            elif inspect.isfunction(value):
                found[name, key] = value.__code__
    return found


@pytest.fixture
def fresh(monkeypatch):
    """A switch that has said nothing yet, and remembers no fingerprints afterwards."""
    monkeypatch.setattr(machinery._switch, "announced", set())
    for code in (known.codegen, known.recompile, known.dynamo):
        monkeypatch.setattr(code, "_recognised", False)
    recognition._releases.cache_clear()
    yield
    dropin.uninstall()
    recognition._releases.cache_clear()


def test_this_torch_is_supported_whole():
    torch_code()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dropin.install()
    status = dropin.status()
    assert set(status.active) == {part.name for part in available_parts()}
    assert status.installed and status.torch_version == torch.__version__


def test_uninstall_restores_every_object():
    before, finders = torch_code(), list(sys.meta_path)
    for _ in range(3):
        dropin.install()
        dropin.install()
        assert any(value is not before.get(key) for key, value in torch_code().items())
        dropin.uninstall()
        after = torch_code()
        assert after.keys() == before.keys() and all(after[key] is before[key] for key in after)
        dropin.uninstall()
    assert sys.meta_path == finders and not dropin.status().active


def test_signatures_docstrings_and_sources_are_pytorchs():
    def describe(value):
        if isinstance(value, property):
            return value.__doc__, describe(value.fget), value.fset and describe(value.fset)
        value = getattr(value, "__func__", value)
        names = value.__name__, value.__qualname__, value.__module__
        return names, value.__doc__, inspect.signature(value), inspect.getsource(value)

    before = torch_code()
    dropin.install()
    for key, value in torch_code().items():
        stock = before.get(key)
        if value is stock or stock is None:
            continue
        if inspect.iscode(stock):
            assert inspect.getsource(value) == inspect.getsource(stock)
        elif inspect.isfunction(stock) or isinstance(stock, property | classmethod | staticmethod):
            assert describe(pkgutil.resolve_name(".".join(key))) == describe(stock), key


def test_context_managers_leave_the_switch_as_they_found_it():
    with dropin.install():
        with dropin.install():
            with dropin.uninstall():
                assert not dropin.status().active
            assert dropin.status().active
        assert dropin.status().active
    assert not dropin.status().active
    with pytest.raises(KeyError), dropin.install():
        raise KeyError
    assert not dropin.status().active


@pytest.mark.parametrize("start_on", [False, True])
def test_switching_in_the_middle_of_a_trace_and_of_a_run(start_on):
    def turn():
        (dropin.uninstall if dropin.status().installed else dropin.install)()

    def turning(x):
        x = x + 1
        turn()
        return torch.relu(x)

    class Turning(fx.Interpreter):
        def call_function(self, target, args, kwargs):
            turn()
            return super().call_function(target, args, kwargs)

    expected = fx.symbolic_trace(function).code
    if start_on:
        dropin.install()
    gm = fx.symbolic_trace(turning)
    assert gm.code == expected
    assert torch.equal(Turning(gm).run(X), function(X))


def test_threads_may_switch_while_another_builds_graphs():
    done = threading.Event()

    def flip():
        while not done.is_set():
            with dropin.install():
                dropin.status()

    def build():
        graph = fx.Graph()
        graph.output(function(fx.Proxy(graph.placeholder("x"))).node)
        gm = fx.GraphModule({}, graph)
        return gm.code, fx.Interpreter(gm).run(X).tolist()

    expected, interval = build(), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(2) as pool:
        flipping = [pool.submit(flip) for _ in range(2)]
        try:
            assert all(build() == expected for _ in range(200))
        finally:
            done.set()
            sys.setswitchinterval(interval)
        assert [future.exception() for future in flipping] == [None, None]
    assert not dropin.status().active


def test_the_first_use_may_be_inside_a_backend(fresh):
    def backend(gm, _inputs):
        refreshed = fx.GraphModule({}, gm.graph)
        refresh(refreshed)
        assert type(vars(type(refreshed))["forward"]).__name__ == "PendingForward"
        dropin.install()
        return refreshed

    torch.compiler.reset()
    assert torch.equal(torch.compile(function, backend=backend)(X), function(X))
    assert "module under dynamo" in dropin.status().active


def test_status_counts_hand_overs(installed):
    name = "torch.fx.proxy.TracerBase.create_node"
    before = dropin.status().handovers.get(name, 0)
    tracer = fx.Tracer()
    tracer.record_stack_traces = True
    tracer.trace(function)
    assert dropin.status().handovers[name] == before + 4
    assert name in str(dropin.status())


def test_code_that_somebody_patched_is_left_alone_and_named_once(fresh):
    stock = fx.Interpreter.run_node

    def theirs(self, n):
        return stock(self, n)

    theirs.__wrapped__ = stock
    with mock.patch.object(fx.Interpreter, "run_node", theirs):
        with pytest.warns(RuntimeWarning, match="Interpreter.run_node has been patched") as said:
            for _ in range(2):
                dropin.uninstall()
                dropin.install()
        assert len(said) == 1
        assert fx.Interpreter.run_node is theirs
        assert "patched" in dropin.status().inactive["interpreter"]
        assert "module" in dropin.status().active
        dropin.uninstall()
    dropin.install()
    assert "interpreter" in dropin.status().active


def test_a_patch_on_top_outlives_uninstall():
    stock = fx.Interpreter.run_node
    dropin.install()
    with mock.patch.object(fx.Interpreter, "run_node") as theirs:
        dropin.uninstall()
        assert fx.Interpreter.run_node is theirs
    # They have put fastfx's method back. It works, and the next turn tidies it away.
    assert torch.equal(fx.Interpreter(fx.symbolic_trace(function)).run(X), function(X))
    with dropin.install():
        assert "interpreter" in dropin.status().active
    assert fx.Interpreter.run_node is stock


def test_an_unknown_torch_is_left_alone_and_named_once(fresh, monkeypatch):
    before = torch_code()
    monkeypatch.setattr(recognition, "known_fingerprints", dict)
    with pytest.warns(RuntimeWarning, match="not a version that fastfx knows") as said:
        dropin.install()
        dropin.install()
    status = dropin.status()
    assert len(said) == 1
    assert set(status.inactive) == {part.name for part in all_parts() if part.names}
    assert status.inactive["make_fx"] == "needs tracer"
    assert torch_code() == before
    gm = fx.symbolic_trace(function)
    refresh(gm)
    assert inspect.isfunction(vars(type(gm))["forward"]) and torch.equal(gm(X), function(X))


@pytest.mark.parametrize("error", [Unsupported("odd layout"), ImportError("odd layout")])
def test_a_part_that_fails_half_way_is_undone_without_raising(fresh, monkeypatch, capsys, error):
    def apply(patch):
        patch.attribute(fx.Proxy, "half_way", 1)
        raise error

    monkeypatch.setattr(machinery, "all_parts", lambda: [Part("odd", {}, apply)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dropin.install()
    assert "half_way" not in vars(fx.Proxy)
    assert "odd layout" in dropin.status().inactive["odd"]
    assert "odd layout" in capsys.readouterr().err


def test_a_skipped_part_stays_off_with_those_that_need_it():
    with dropin.install(skip=["node"]):
        dropin.install()
        inactive = dropin.status().inactive
        assert (inactive["node"], inactive["graph"]) == ("skipped on request", "needs node")
        with dropin.install(skip=[]):
            assert "graph" in dropin.status().active
        with dropin.uninstall():
            pass
        assert dropin.status().inactive == inactive


def test_the_environment_names_parts_to_skip(monkeypatch):
    monkeypatch.setenv("FASTFX_SKIP", "codegen, module under dynamo")
    dropin.install()
    assert dropin.status().inactive["module under dynamo"] == "skipped on request"
    assert "codegen" not in dropin.status().active


def test_an_unknown_part_is_refused():
    with pytest.raises(FastfxError, match=r"no part is named 'nod'; the parts are: .*node"):
        dropin.install(skip=["nod"])
    assert not dropin.status().installed


@pytest.mark.parametrize("asked_by", ["argument", "variable"])
def test_verification_names_a_fast_path_that_differs(monkeypatch, asked_by):
    graph = fx.symbolic_trace(function).graph
    if asked_by == "variable":
        monkeypatch.setenv("FASTFX", "verify")
    dropin.install(verify=asked_by == "argument" or None)
    code = graph.python_code("self")
    stock = original("torch.fx.graph:Graph.python_code")
    monkeypatch.setattr(stock, "function", lambda *_: replace(code, src="other"))
    with pytest.raises(VerificationError, match=r"Graph.python_code: .*PyTorch .*other"):
        graph.python_code("self")
    monkeypatch.undo()
