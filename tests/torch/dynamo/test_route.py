"""The Dynamo route: its report, its limits, and its life beside the user's own torch.compile."""

import collections
import contextlib
import copy
import gc
import logging
import os
import random
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fastfx
from fastfx.torch.dynamo import route
from tests.torch.helpers import (
    Squared,
    assert_same,
    check_fold,
    model,
    operators_run,
    saved_and_loaded,
    weight,
)

X = torch.linspace(-1, 1, 16).reshape(4, 4)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Checked(Squared):
    def forward(self, x):
        assert x.dim() == 2
        return x @ (self.w @ self.w)


class Branching(Squared):
    def forward(self, x):
        x = x @ (self.w @ self.w)
        if x.sum() > 0:
            x = -x
        return x + self.w.exp()[0]


def test_the_report_says_that_a_method_has_bypassed_the_fold():
    class Wrapper(Checked):
        def generate(self, x):
            return self.drop(x)

    folded = fastfx.fold_constants(Wrapper())
    folded.generate(X)
    assert not folded.report.folded and "fold that submodule" in str(folded.report)
    folded(X)
    assert folded.report.folded and not folded.report.left


def test_the_report_covers_the_graphs_that_have_run():
    module = Branching()
    folded = fastfx.fold_constants(module)
    assert "no call has run yet" in str(folded.report) and not folded.report.folded
    assert_same(folded(X), module(X))
    assert {"graph0.matmul", "graph1.exp"} <= set(folded.report.folded)
    line = Branching.forward.__code__.co_firstlineno + 2
    assert folded.report.left[f"{__file__}:{line}"].startswith("graph break: ")
    assert "exp" not in [node.target for node in folded.graph.nodes]
    assert "exp" not in operators_run(folded, X)


def test_options_reach_the_graphs():
    folded = fastfx.fold_constants(Checked(), skip=lambda node: node.name == "matmul")
    folded(X)
    assert list(folded.report.left) == ["matmul"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_are_independent_and_folded(duplicate):
    folded = fastfx.fold_constants(Checked())
    before = folded(X)
    other = duplicate(folded)
    other.w.zero_()
    assert_same((other(X), folded(X)), (X @ other.w, before))
    assert other.report.folded


def test_bad_arguments_raise_the_originals_error_and_do_no_harm(caplog):
    folded = fastfx.fold_constants(Checked())
    with (
        caplog.at_level(logging.WARNING),
        pytest.raises(RuntimeError, match="cannot be multiplied"),
    ):
        folded(torch.ones(3, 3))
    with pytest.raises(AssertionError):
        folded(X[0])
    assert operators_run(folded, X)["mm"] == 1


def test_the_users_own_compilations_are_not_disturbed(monkeypatch):
    monkeypatch.setattr(route, "_MAX_COMPILATIONS", 3)
    torch.compiler.reset()
    module, backend = Branching(), CompileCounterWithBackend("eager")
    folded = fastfx.fold_constants(module)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in range(2, 7):
            assert_same(folded(X[:1].repeat(rows, 1)), module(X[:1].repeat(rows, 1)))
    assert "too many ways" in str(folded.report)
    assert_same(torch.compile(module, backend=backend)(X), module(X))
    assert backend.frame_count == 2
    assert "Sym(" not in backend.graphs[0].print_readable(print_output=False)


def test_the_users_compiled_code_is_not_run_in_its_place(monkeypatch):
    monkeypatch.setattr(route, "_MAX_COMPILATIONS", 1)
    module = Branching()
    torch.compile(module, backend=lambda graph, _: lambda *args: graph(*(-a for a in args)))(X)
    folded = fastfx.fold_constants(module)
    for x in (X[:2], X, X):
        assert_same(folded(x), module(x))


@pytest.mark.parametrize("how", ["wrapped", "in place", "function"])
def test_a_part_with_its_own_compiler_keeps_it(how):
    def doubling(graph, _):
        return lambda *args: [2 * result for result in graph(*args)]

    part = model(lambda self, x: x.sin())
    if how == "in place":
        part.compile(backend=doubling)
    else:
        part = torch.compile(part if how == "wrapped" else lambda x: x.sin(), backend=doubling)
    module = model(lambda self, x: self.last(self.part(x)), part=part, last=Checked())
    folded = fastfx.fold_constants(module)
    assert_same(folded(X), module.last(2 * X.sin()))
    assert folded.report.folded


def test_a_folded_module_inside_another_and_inside_torch_compile():
    inner = fastfx.fold_constants(Checked())
    module = nn.Sequential(inner, Branching())
    assert_same(fastfx.fold_constants(module)(X), module(X))
    assert_same(torch.compile(inner, backend="eager", fullgraph=True)(X), inner(X))


def test_layers_that_share_a_frame_keep_their_own_patches():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if x.sum() > -1e9 else x
        return x

    module = model(forward, layers=nn.ModuleList([Checked(), Checked()]))
    folded = fastfx.fold_constants(module)
    assert_same(folded(X), module(X))
    vars(module.layers[1])["w"] = X.clone()
    assert_same(folded(X), module(X))


def test_layers_past_the_limit_fold_through_their_parts(monkeypatch):
    class Numbered(nn.Module):
        def __init__(self, number):
            super().__init__()
            self.number, self.part = number, Checked()

        def forward(self, x):
            x = self.part(x)
            return x[self.number :].sum() + x

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if x.dim() and x.sum() > -1e9 else x
        return x

    monkeypatch.setattr(route, "_MAX_COMPILATIONS", 2)
    module = model(forward, layers=nn.ModuleList(map(Numbered, range(4))))
    folded = fastfx.fold_constants(module)
    assert_same(folded(X), module(X))
    assert operators_run(folded, X)["mm"] == 4


def test_the_sign_of_a_zero_counts():
    module = model(lambda m, x: x / (m.w.exp() * getattr(m, "zero", 1)), w=weight(4), zero=0.0)
    folded = fastfx.fold_constants(module)
    for module.zero in (0.0, -0.0):
        assert_same(folded(X), module(X))


def test_stock_layers_keep_their_fused_kernels():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    module = model(lambda m, x: m.layer(x + m.w.exp()) if x.dim() else x, layer=layer, w=weight(8))
    x = torch.randn(2, 3, 8)
    assert_same(fastfx.fold_constants(module)(x), module(x))


def test_varied_shapes_settle_on_one_dynamic_graph():
    module = Checked()
    folded = fastfx.fold_constants(module)
    for rows in range(2, 14):
        assert_same(folded(X[:1].repeat(rows, 1)), module(X[:1].repeat(rows, 1)))
    assert len(folded.report.folded) == 4


def test_threads_with_their_own_models():
    def work(index):
        module = Branching()
        folded = fastfx.fold_constants(module, skip=lambda node: index and node.name == "exp")
        with torch.no_grad():
            for _ in range(3):
                assert_same(folded(X), module(X))
        return any(name.endswith("exp") for name in folded.report.folded)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [True, False]


def test_other_threads_are_not_told_that_they_are_being_compiled():
    with ThreadPoolExecutor(1) as pool:
        told = []
        ask = lambda _: told.append(pool.submit(torch.compiler.is_compiling).result())  # noqa: E731
        fastfx.fold_constants(Checked(), skip=ask)(X)
    assert set(told) == {False}


@pytest.mark.parametrize("draw", [lambda: torch.rand(4).tolist(), random.random])
def test_a_compilation_does_not_repeat_the_draws_of_other_threads(draw):
    setstate, drawn = random.setstate, []
    with ThreadPoolExecutor(1) as pool:
        fastfx.fold_constants(Checked(), skip=lambda _: drawn.append(pool.submit(draw).result()))(X)
    assert drawn and draw() not in drawn
    assert random.setstate is setstate


def test_an_interrupted_compilation_leaves_pythons_random_working():
    def interrupt(node):
        if "example_value" in node.meta:
            raise KeyboardInterrupt

    setstate, folded = random.setstate, fastfx.fold_constants(Checked(), skip=interrupt)
    with pytest.raises(KeyboardInterrupt):
        folded(X)
    assert random.setstate is setstate


def test_a_call_keeps_to_its_route_when_another_thread_enters_one():
    @torch.compiler.disable
    def enter_other_route():
        route.hook.set_eval_frame_isolate_recompiles_id(first._runner._dynamo._id)

    def forward(self, x):
        enter_other_route()
        return x @ self.w.exp()

    module = model(forward, w=weight(4, 4))
    first, second = fastfx.fold_constants(module), fastfx.fold_constants(module, skip=bool)
    for folded in (first, second):
        assert_same(folded(X), X @ module.w.exp())
    assert first._runner._dynamo.folded_runs == 1
    assert "it is skipped on request" in second.report.left.values()


def test_inside_distributed_data_parallel(monkeypatch):
    active = types.SimpleNamespace(bucket_bytes_cap=1 << 20)
    monkeypatch.setattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", active)
    module = Checked()
    folded = fastfx.fold_constants(module)
    assert_same(folded(X), module(X))
    assert folded.report.folded


@pytest.mark.parametrize("kind", [Checked, Branching])
def test_the_model_and_its_constants_are_released(kind):
    module = kind()
    folded = fastfx.fold_constants(module)
    folded(X)
    held = [module, module.w.untyped_storage(), folded._runner._dynamo.latest]
    held = list(map(weakref.ref, held))
    del module, folded
    gc.collect()
    assert [each() for each in held] == [None] * 3


def retrying(self, x):
    try:
        return self.factorize(x)
    except torch.linalg.LinAlgError:
        return x + self.w.exp()


def retrying_anything(self, x):
    try:
        return self.factorize(x)
    except:  # noqa: E722
        return x + self.w.exp()


def suppressing(self, x):
    with contextlib.suppress(RuntimeError):
        return self.factorize(x)
    return x + self.w.exp()


@pytest.mark.parametrize("forward", [retrying, retrying_anything, suppressing])
def test_the_model_catches_what_an_operator_raises(forward):
    factorize = model(lambda self, x: torch.linalg.cholesky(x) + self.w.exp(), w=weight(4))
    module = model(forward, factorize=factorize, w=weight(4))
    folded = fastfx.fold_constants(module)
    for x in (torch.eye(4), -torch.eye(4)):
        assert_same(folded(x), module(x))
    assert folded.report.folded


def test_an_operator_that_raises_leaves_no_region_open():
    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            return torch.linalg.cholesky(x)

    with torch.enable_grad():
        with pytest.raises(torch.linalg.LinAlgError):
            fastfx.fold_constants(model(forward))(-torch.eye(4))
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        assert torch.get_autocast_dtype("cpu") is torch.bfloat16


def test_a_key_that_was_missing_is_noticed():
    def forward(self, x):
        try:
            gain = self.table["gain"]
        except KeyError:
            gain = 1
        return x @ self.w.exp() * gain

    module = model(forward, w=weight(4, 4), table={})
    folded = fastfx.fold_constants(module)
    for _ in range(2):
        assert_same(folded(X), module(X))
        module.table["gain"] = 2
    assert len(folded.report.folded) == 2


def test_a_bounded_deque_stays_bounded():
    def make():
        def forward(self, x):
            self.recent.append(x)
            return sum(self.recent) @ self.w.exp()

        return model(forward, w=weight(4, 4), recent=collections.deque(maxlen=2))

    check_fold(make, X)


def test_an_ordered_dict_that_is_rotated():
    def forward(self, x):
        self.gains.move_to_end(next(iter(self.gains)))
        return x * next(iter(self.gains.values()))

    check_fold(lambda: model(forward, gains=collections.OrderedDict(a=1, b=2, c=3)), X)


def test_a_checkpoint_draws_the_same_numbers_for_its_gradients():
    def forward(self, x):
        return checkpoint(lambda y: nn.functional.dropout(y) ** 2, x, use_reentrant=False)

    module, x, gradients = model(forward), X.clone().requires_grad_(), []
    for each in (fastfx.fold_constants(module), module):
        torch.manual_seed(1)
        with torch.enable_grad():
            gradients.append(torch.autograd.grad(each(x).sum(), x))
    assert_same(*gradients)


def test_an_attribute_that_was_missing_is_noticed():
    def forward(self, x):
        try:
            gain = self.config.gain
        except AttributeError:
            gain = 1
        return x @ self.w.exp() * gain

    module = model(forward, w=weight(4, 4), config=types.SimpleNamespace())
    folded = fastfx.fold_constants(module)
    for _ in range(2):
        assert_same(folded(X), module(X))
        module.config.gain = 2


def test_a_generator_of_the_models_own_goes_on_drawing():
    def forward(self, x):
        return x * self.rng.random() * self.rng.randint(1, 5)

    check_fold(lambda: model(forward, rng=random.Random(1)), X)


def test_a_numpy_array_is_updated_once_for_each_call():
    def forward(self, x):
        self.counts += 1
        return x * torch.from_numpy(self.counts)

    check_fold(lambda: model(forward, counts=np.zeros(4, np.float32)), X)


def test_the_shape_of_a_numpy_array_is_read_on_each_call():
    module = model(lambda self, x: x * self.bins.shape[0], bins=np.zeros(4))
    folded = fastfx.fold_constants(module)
    for _ in range(2):
        assert_same(folded(X), module(X))
        module.bins = np.zeros(2)


def test_an_environment_variable_is_followed(monkeypatch):
    module = model(lambda self, x: x @ self.w.exp() * int(os.getenv("GAIN", "1")), w=weight(4, 4))
    folded = fastfx.fold_constants(module)
    for gain in "233":
        assert_same(folded(X), module(X))
        monkeypatch.setenv("GAIN", gain)
    assert folded.report.folded


@pytest.mark.parametrize("gain", [np.float32(2), np.float64(2), np.int64(2)])
@torch.inference_mode()
def test_numpy_scalars_under_inference_mode(gain):
    module = model(lambda m, x, k: m.last(x) * m.gain * k, last=Checked(), gain=gain)
    folded = fastfx.fold_constants(module)
    for _ in range(2):
        assert_same(folded(X, gain), module(X, gain))
        module.gain += 1
    assert folded.report.folded


def test_a_weight_whose_data_is_replaced_gets_the_originals_gradient():
    def forward(self, x):
        y = x @ self.w.exp()
        self.w.data = self.w.data * 0.9
        return y @ self.w.exp()

    gradients = []
    for prepare in (fastfx.fold_constants, lambda module: module):
        module = model(forward, w=nn.Parameter(X.clone()))
        with torch.enable_grad():
            prepare(module)(X).sum().backward()
        gradients.append((module.w.grad, module.w.data))
        with torch.inference_mode():
            prepare(module)(X)
        assert module.w.is_inference()
    assert_same(*gradients)


def test_layers_with_a_base_class_in_common_compile_once():
    class Scaled(Checked):
        def forward(self, x):
            return self.act(super().forward(x)) * self.part(x)

    module = Scaled()
    module.act, module.part = nn.Tanh(), Checked()
    folded = fastfx.fold_constants(module)
    for _ in range(3):
        assert_same(folded(X), module(X))
    assert folded._runner._dynamo.attempts == 1 and folded.report.folded


def test_asking_for_an_attribute_compiles_once():
    class Config:
        gain = 2

        def __getattribute__(self, name):
            return super().__getattribute__(name)

    def forward(self, x):
        return x @ self.w.exp() * getattr(self.config, "gain", 1) * hasattr(self.config, "bias")

    module = model(forward, w=weight(4, 4), config=Config())
    module.config.bias = True
    folded = fastfx.fold_constants(module)
    for _ in range(3):
        assert_same(folded(X), module(X))
    assert folded._runner._dynamo.attempts == 1 and folded.report.folded


@pytest.mark.parametrize("ask", [lambda x: x.is_leaf, lambda x: x._base is None])
def test_questions_about_a_tensors_origin_are_asked_on_each_call(ask):
    module = model(lambda self, x: self.last(x) + ask(x), last=Checked())
    folded, leaf = fastfx.fold_constants(module), X.clone().requires_grad_()
    with torch.enable_grad():
        inputs = [leaf, leaf.view(4, 4)]
    for x in inputs:
        assert_same(folded(x), module(x))
    assert folded.report.folded
