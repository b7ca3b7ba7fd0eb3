"""Whatever is done to a folded module, it gives what the original would."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import fastfx
from tests.torch.helpers import (
    Squared,
    assert_same,
    captured,
    model,
    operators_run,
    saved_and_loaded,
    weight,
)

# A small weight always folds, and a large one only where that pays for checking it.
SMALL, LARGE = 4, 160


def fresh(m):
    return torch.randn_like(m.w)


def train_step(m, **options):
    with torch.enable_grad():
        m(fresh(m)).sum().backward()
    torch.optim.Adam(m.parameters(), lr=0.1, **options).step()


def offload_and_reload(m):
    storage = m.w.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    m.w.data.copy_(fresh(m))


def write_in_inference_mode(m):
    with torch.inference_mode():
        m.w.data.add_(1)


def replace_by_inference_tensor(m):
    with torch.inference_mode():
        m.w = nn.Parameter(fresh(m), requires_grad=False)
        m(fresh(m))
        m.w.add_(1)


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict({"w": fresh(m)}),
    "load with assign": lambda m: m.load_state_dict({"w": fresh(m)}, assign=True),
    "in place": lambda m: m.w.mul_(2),
    "through data": lambda m: m.w.data[-1, -1:].add_(1),
    "through state_dict": lambda m: m.state_dict()["w"].add_(1),
    "through numpy": lambda m: m.w.detach().numpy().fill(2),
    "through storage": lambda m: m.w.untyped_storage().fill_(1),
    "new data": lambda m: setattr(m.w, "data", fresh(m)),
    "transposed data": lambda m: setattr(m.w, "data", m.w.data.t()),
    "set_": lambda m: m.w.set_(fresh(m)),
    "swap_tensors": lambda m: torch.utils.swap_tensors(m.w, nn.Parameter(fresh(m))),
    "new parameter": lambda m: setattr(m, "w", nn.Parameter(fresh(m))),
    "shared memory": lambda m: m.share_memory().w.data.add_(1),
    "double": lambda m: m.double(),
    "train": lambda m: m.train(),
    "freeze": lambda m: m.requires_grad_(False),
    "new submodule": lambda m: setattr(m, "drop", nn.Tanh()),
    "hook": lambda m: m.drop.register_forward_hook(lambda _, __, out: out.mul_(2)),
    "root hook": lambda m: m.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "step": train_step,
    "fused step": lambda m: train_step(m, fused=True),
    "offload": offload_and_reload,
    "inference write": write_in_inference_mode,
    "inference tensor": replace_by_inference_tensor,
}


def pair(form="symbolic", size=SMALL):
    original = captured(form, Squared(size), torch.ones(size, size))
    subject = copy.deepcopy(original)
    return original, subject, fastfx.fold_constants(subject)


@pytest.mark.parametrize("through", ["folded", "original"])
@pytest.mark.parametrize(("form", "size"), [("module", SMALL), ("symbolic", LARGE)])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_call(change, form, size, through):
    original, subject, folded = pair(form, size)

    def outcome(called, changed):
        torch.manual_seed(1)
        with torch.no_grad():
            before = called(fresh(changed))
            CHANGES[change](changed)
            return before, called(fresh(changed)), called(fresh(changed))

    changed = folded if through == "folded" else subject
    assert_same(outcome(folded, changed), outcome(original, original))
    with torch.no_grad():
        assert "mm" not in operators_run(folded, fresh(folded)) or change == "hook"


def numpy_alias(module):
    return module.w.detach().numpy()


def dlpack_alias(module):
    return np.from_dlpack(module.w.detach())


def numpy_backed(module):
    array = module.w.detach().numpy().copy()
    module.w = nn.Parameter(torch.from_numpy(array))
    return array


@pytest.mark.parametrize("alias", [numpy_alias, dlpack_alias, numpy_backed])
@pytest.mark.parametrize("made_first", [True, False])
@torch.no_grad()
def test_writes_that_bypass_pytorch(alias, made_first):
    module = Squared(LARGE)
    array = alias(module) if made_first else None
    folded, x = fastfx.fold_constants(module), fresh(module)
    array = array if made_first else alias(module)
    for _ in range(3):
        assert "mm" not in operators_run(folded, x)
        array[-1, -1] += 1
        assert_same(folded(x), module(x))


@torch.no_grad()
def test_weights_mapped_from_a_file(tmp_path):
    torch.save(Squared(LARGE).state_dict(), tmp_path / "weights.pt")
    module = Squared(LARGE)
    module.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    folded, x = fastfx.fold_constants(module), fresh(module)
    assert "mm" not in operators_run(folded, x)
    assert folded.report.bytes_added == module.w.nbytes
    module.w.data.neg_().add_(1)
    assert_same(folded(x), module(x))


@torch.no_grad()
def test_a_large_weight_is_watched_without_a_copy():
    module = Squared(LARGE)
    folded = fastfx.fold_constants(module)
    assert folded.report.bytes_added == module.w.nbytes
    del folded
    module.w.data.resize_(2 * LARGE, LARGE).fill_(1)


@torch.no_grad()
def test_a_large_buffer_can_grow():
    module = model(lambda self, x: x + self.table.sum(), table=torch.ones(LARGE, LARGE))
    folded = fastfx.fold_constants(module)
    module.table.resize_(2 * LARGE, LARGE).fill_(2)
    assert folded(0.0) == 4 * LARGE * LARGE


@torch.no_grad()
def test_two_folded_modules_watch_one_weight():
    module = Squared(LARGE)
    first, second, x = fastfx.fold_constants(module), fastfx.fold_constants(module), fresh(module)
    for _ in range(3):
        module.w.data.add_(1)
        assert_same((first(x), second(x)), (module(x), module(x)))


@torch.no_grad()
def test_a_view_follows_its_weight_without_being_watched():
    module = model(lambda self, x: x @ self.w.t(), w=weight(4, 4))
    folded, x = fastfx.fold_constants(module), fresh(module)
    graph = folded.graph
    module.w.data.add_(1)
    assert_same(folded(x), module(x))
    assert folded.graph is graph and folded.report.bytes_added == 0
    torch.utils.swap_tensors(module.w, weight(4, 4))
    assert_same(folded(x), module(x))


@torch.no_grad()
def test_weights_that_change_on_every_call_are_not_folded_every_time():
    module = Squared()
    folds = []
    folded = fastfx.fold_constants(
        module, skip=lambda node: node.op == "get_attr" and folds.append(1)
    )
    for _ in range(200):
        x = module.w.normal_()
        assert_same(folded(x), module(x))
    assert len(folds) < 20


class _Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.Tensor.matmul else result


def _global_hook():
    return nn.modules.module.register_module_forward_hook(lambda _, __, out: out * 2)


@pytest.mark.parametrize("form", ["module", "symbolic"])
@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        torch.inference_mode,
        torch.enable_grad,
        _Doubling,
        _global_hook,
    ],
)
@torch.no_grad()
def test_the_callers_context(context, form):
    original, _, folded = pair(form)
    x = fresh(original)
    with context():
        assert_same(folded(x), original(x))
    assert_same(folded(x), original(x))


def test_the_default_dtype_and_device():
    module = model(lambda self, x: x + torch.ones(2).exp())
    folded = fastfx.fold_constants(module)
    with torch.device("meta"):
        assert folded(1).is_meta
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(folded(1), module(1))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("form", ["module", "symbolic", "export"])
def test_gradients_reach_the_original_parameters(form):
    original = captured(form, Squared(), torch.ones(4, 4))
    original.requires_grad_(False)
    with torch.inference_mode():
        folded = fastfx.fold_constants(original)
    x = fresh(original).requires_grad_()
    assert "mm" not in operators_run(folded, x)
    (folded(x) * x).sum().backward()
    original.requires_grad_(True)
    expected = torch.autograd.grad(original(x).sum(), original.w)
    assert_same(torch.autograd.grad(folded(x).sum(), original.w), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("form", ["module", "symbolic", "export"])
@torch.no_grad()
def test_copies_are_independent_and_folded(duplicate, form):
    x = torch.ones(4, 4)
    original = captured(form, Squared(), x)
    other = duplicate(fastfx.fold_constants(original, skip=lambda node: node.name == "add"))
    before = original(x)
    assert_same(other(x), before)
    other.w.zero_()
    assert_same((other(x), original(x)), (x, before))
    assert "mm" not in operators_run(other, x)


RECAPTURES = {
    "symbolic_trace": lambda m, x: fx.symbolic_trace(m),
    "make_fx": lambda m, x: make_fx(m)(x),
    "export": lambda m, x: torch.export.export(m, (x,)).module(),
    "strict export": lambda m, x: torch.export.export(m, (x,), strict=True).module(),
    "compile": lambda m, x: torch.compile(m, backend="eager", fullgraph=True),
    "fold": lambda m, x: fastfx.fold_constants(m),
    "vmap": lambda m, x: lambda y: torch.vmap(m)(y[None])[0],
    "split": lambda m, x: fastfx.split_const_subgraphs(m),
    "as a submodule": lambda m, x: fx.symbolic_trace(nn.Sequential(m)),
}


@pytest.mark.parametrize("recapture", RECAPTURES)
@pytest.mark.parametrize("form", ["module", "symbolic"])
@torch.no_grad()
def test_capturing_a_folded_module_bakes_nothing_in(recapture, form):
    _, subject, folded = pair(form)
    x = fresh(subject)
    again = RECAPTURES[recapture](folded, x)
    again(x)
    subject.w.add_(1)
    assert_same(again(x), subject(x))


@torch.no_grad()
def test_a_parametrization_that_is_added_later():
    original, subject, folded = pair("module")
    for module in (original, folded):
        nn.utils.parametrize.register_parametrization(module, "w", nn.Tanh())
    x = fresh(original)
    assert_same((folded(x), subject(x)), (original(x), original(x)))
    assert operators_run(folded, x) == {"add": 1}


@torch.no_grad()
def test_functional_call():
    original, _, folded = pair()
    x, weights = fresh(original), {"w": fresh(original)}
    results = [torch.func.functional_call(m, weights, x) for m in (folded, original)]
    assert_same((results[0], folded(x)), (results[1], original(x)))


def test_an_edited_graph_is_followed_once_recompiled():
    _, subject, folded = pair()
    list(subject.graph.nodes)[-2].target = torch.sub
    subject.recompile()
    with torch.no_grad():
        assert_same(folded(subject.w), subject(subject.w))


@pytest.mark.parametrize("form", ["module", "symbolic"])
def test_threads_with_different_modes(form):
    original, subject, folded = pair(form, LARGE)
    x, start = fresh(original), threading.Barrier(4)

    def work(index):
        start.wait()
        with torch.set_grad_enabled(index == 0), torch.autocast("cpu", enabled=index == 1):
            for _ in range(3):
                assert_same(folded(x), original(x))

    with ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            list(pool.map(work, range(4)))
            original.w.data.mul_(0.5)
            subject.w.data.mul_(0.5)


@pytest.mark.parametrize(
    "fold", [fastfx.fold_constants, fastfx.freeze, fastfx.split_const_subgraphs]
)
@pytest.mark.parametrize("form", ["module", "symbolic"])
@torch.no_grad()
def test_weights_and_constants_are_released(fold, form):
    original = captured(form, Squared(LARGE))
    folded = fold(original)
    folded(fresh(original))
    constant = getattr(folded, folded.graph.find_nodes(op="get_attr")[0].target)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (original.w, constant)]
    del original, folded, constant
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


@torch.no_grad()
def test_old_constants_are_released_without_the_collector():
    _, subject, folded = pair(size=LARGE)
    name = folded.graph.find_nodes(op="get_attr")[0].target
    old = weakref.ref(getattr(folded, name).untyped_storage())
    gc.disable()
    try:
        subject.w.add_(1)
        folded(subject.w)
        assert old() is None
    finally:
        gc.enable()
