"""The parts that notice changes, where a whole model would not reach their edges."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import fx, nn

import fastfx
from fastfx.torch.watching.assumptions import Assumptions
from fastfx.torch.watching.stamps import Stamp, all_match
from tests.torch.helpers import Squared, assert_same, model, operators_run, weight

X = torch.ones(4, 4)


def stamped(tensor, trust_version=False):
    stamp = Stamp(tensor)
    stamp.watch(tensor, trust_version)
    return stamp


def through_backend(module, **options):
    torch.compiler.reset()
    return torch.compile(module, backend="fastfx", options=options)


FOLDERS = pytest.mark.parametrize("fold", [fastfx.fold_constants, through_backend])


@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[1:, ::2], lambda t: t[2].expand(9, 4), lambda t: t[3, 2]]
)
def test_a_stamp_sees_each_element_of_a_view_change_sign(view):
    tensor = view(torch.zeros(4, 4))
    stamp = stamped(tensor)
    for index in torch.ones(tensor.shape).nonzero().tolist():
        tensor.data[tuple(index)].neg_()
        assert not stamp.matches(tensor)
        tensor.data[tuple(index)].neg_()
        assert stamp.matches(tensor)


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_threads_that_share_a_checksum_see_each_piece(threads):
    sizes = (5 << 20) + 3, 7, 0, 2 << 20
    tensors = [torch.zeros(size, dtype=torch.uint8) for size in sizes]
    stamps = list(map(stamped, tensors))
    for tensor in tensors:
        for index in (i for edge in range(0, len(tensor), 1 << 20) for i in (edge - 1, edge)):
            tensor.data[index] = 1
            assert not all_match(stamps, tensors)
            tensor.data[index] = 0
    assert all_match(stamps, tensors)
    torch.set_num_threads(1)
    assert all_match(stamps, tensors)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("threads", [2], indirect=True)
def test_a_forked_child_checks_without_its_parents_threads(threads):
    stamp = stamped(tensor := torch.ones(2 << 20))
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(0 if stamp.matches(tensor) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_stamp_never_reads_memory_that_is_gone():
    tensor = torch.ones(1 << 20)
    stamp = stamped(tensor)
    tensor.untyped_storage().resize_(8)
    assert not stamp.matches(tensor)
    assert stamped(tensor).matches(tensor)
    del tensor
    assert not stamp.matches(torch.ones(1 << 20))
    assert not stamp.matches(torch.eye(2).to_sparse())


def test_misuse_raises():
    with pytest.raises(TypeError):
        Stamp("tensor")
    with pytest.raises(TypeError):
        Assumptions().hold_stamp(torch.ones(2), None)
    with pytest.raises(TypeError):
        Assumptions().hold_class(3)
    for stamps, tensors in ([None], [X]), ([X], [X]), ([Stamp(X)], []), ([Stamp(X)], None):
        with pytest.raises((TypeError, IndexError)):
            all_match(stamps, tensors)
    stamp = Stamp(tensor := torch.ones(2))
    stamp.watch(torch.ones(1 << 20), False)
    assert not stamp.matches(tensor)


def test_threads_cause_no_crash_and_no_stale_result():
    command = [sys.executable, "-m", "tests.torch.watching.stress", "1.5"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()


@FOLDERS
@pytest.mark.parametrize("alias", [lambda w: w, lambda w: w.data])
@torch.no_grad()
def test_a_write_during_a_fold_that_is_undone_later(fold, alias, monkeypatch):
    module = model(lambda self, x: x + self.w.exp(), w=nn.Parameter(torch.zeros(4, 4)))
    folded = fold(module)
    folded(X)
    alias(module.w).fill_(1)
    exp = torch.Tensor.exp
    with monkeypatch.context() as patch:
        # The next fold notes the weight as ones, and then reads twos.
        patch.setattr(torch.Tensor, "exp", lambda w: (alias(module.w).fill_(2), exp(w))[1])
        folded(X)
    alias(module.w).fill_(1)
    assert_same(folded(X), module(X))


@FOLDERS
@torch.no_grad()
def test_a_write_through_a_saved_address(fold):
    module, x = Squared(256), torch.ones(256)
    address, folded = module.w.data_ptr(), fold(module)
    assert "mm" not in operators_run(folded, x)
    ctypes.memset(address + 4096, 0, 4)
    assert_same(folded(x), module(x))


@torch.no_grad()
def test_copy_on_write_works_before_and_after_folding():
    module, x = Squared(160), torch.ones(160)
    early, before = torch._lazy_clone(module.w), module.w.clone()
    folded = fastfx.fold_constants(module)
    late = torch._lazy_clone(module.w.data)
    module.w.data.add_(1)
    assert_same((folded(x), early, late), (module(x), before, before))


@FOLDERS
@torch.no_grad()
def test_trusted_versions_see_ordinary_writes_and_read_no_contents(fold):
    module = Squared()
    folded = fold(module, trust_versions=True)
    for change in (
        lambda: module.w.mul_(2),
        lambda: module.load_state_dict({"w": X}),
        lambda: setattr(module.w, "data", X * 3),
    ):
        folded(X)
        change()
        assert_same(folded(X), module(X))
    before = folded(X)
    module.w.data.add_(1)
    assert_same(folded(X), before)


@torch.inference_mode()
def test_a_weight_without_a_version_counter_is_checked_by_content():
    module = Squared()
    folded = fastfx.fold_constants(module, trust_versions=True)
    assert "mm" not in operators_run(folded, X)
    module.w.add_(1)
    assert_same(folded(X), module(X))


class _Elsewhere(torch.Tensor):
    """A CPU tensor that says it is on an accelerator."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False


@torch.no_grad()
def test_weights_on_an_accelerator_fold_only_if_versions_are_trusted():
    graph = fx.Graph()
    x, w = graph.placeholder("x"), graph.get_attr("w")
    graph.output(graph.call_function(torch.add, (x, graph.call_function(torch.exp, (w,)))))
    module = fx.GraphModule({"w": torch.ones(4).as_subclass(_Elsewhere)}, graph)
    assert "trust_versions=True" in fastfx.fold_constants(module).report.left["w"]
    folded = fastfx.fold_constants(module, trust_versions=True)
    assert folded.report.folded == ("exp",)
    module.w.add_(1)
    assert_same(folded(X), module(X))


def test_a_class_is_held_with_its_bases():
    class Base:
        def method(self): ...

    class Derived(Base): ...

    guard, method = Assumptions(), Base.method
    guard.hold_class(Derived)
    assert Derived.method and guard.holds() and guard.holds()
    Base.method = print
    assert not guard.holds()
    Base.method = method
    assert guard.holds()
    Derived.method = method
    assert not guard.holds()


@pytest.mark.parametrize("nested", [False, True])
@torch.no_grad()
def test_a_patch_of_a_graph_modules_generated_class(nested):
    patched = module = fx.symbolic_trace(Squared())
    if nested:
        graph = fx.Graph()
        x, inner = graph.placeholder("x"), graph.call_module("inner", (graph.get_attr("v"),))
        graph.output(graph.call_function(torch.add, (x, inner)))
        module = fx.GraphModule({"inner": patched, "v": weight(4, 4)}, graph)
    folded = fastfx.fold_constants(module)
    assert "mm" not in operators_run(folded, X)
    type(patched).forward = lambda self, x: x * 7
    assert_same((folded(X), fastfx.fold_constants(module)(X)), (module(X), module(X)))


@torch.no_grad()
def test_a_patch_of_the_function_behind_a_stock_module(monkeypatch):
    module = model(lambda m, x: x + m.layer(m.w), layer=nn.Linear(4, 4), w=weight(4, 4))
    folded, gains = fastfx.fold_constants(module), [1]
    assert folded.report.folded
    monkeypatch.setattr(nn.functional, "linear", lambda x, w, b: x * gains[0])
    for gains[0] in (2, 3):
        assert_same(folded(X), module(X))
    monkeypatch.setattr(nn.functional, "linear", torch.addcmul)
    assert_same(folded(X), module(X))
