"""Constants that are baked in give the original's bits in any mode, or the call is refused."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

import fastfx
from fastfx import passes
from tests.torch.helpers import (
    assert_same,
    captured,
    compute_nodes,
    model,
    reloaded,
    saved_and_loaded,
    weight,
)

X = torch.linspace(-1, 1, 16).reshape(4, 4)
ALIAS = torch.ops.aten._unsafe_view.default


def exported(module, x):
    with torch._C._DisableAutocast():
        return torch.export.export(module, (x,))


def after_the_pass(subject):
    assert passes.fold_constants(subject)
    return subject


FREEZERS = {
    "module": lambda m, x: saved_and_loaded(fastfx.freeze(m)),
    "examples": lambda m, x: saved_and_loaded(fastfx.freeze(m, (x,))),
    "program": lambda m, x: reloaded(fastfx.freeze(exported(m, x))).module(),
    "pickled": lambda m, x: saved_and_loaded(fastfx.freeze(fastfx.freeze(exported(m, x)).module())),
    "exact": lambda m, x: fastfx.simplify(exported(m, x), exact=True).module(),
    "twice": lambda m, x: fastfx.simplify(fastfx.freeze(exported(m, x)), exact=True).module(),
}
BAKERS = FREEZERS | {
    "pass": lambda m, x: copy.deepcopy(after_the_pass(captured("symbolic", m))),
    "program pass": lambda m, x: reloaded(after_the_pass(exported(m, x))).module(),
}


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("bake", BAKERS.values(), ids=BAKERS)
def test_constants_follow_autocast_and_calls_check_it(bake):
    module = model(lambda m, x: x @ (m.w @ m.w), w=weight(4, 4))
    plain = bake(module, X)
    assert_same(plain(X), module(X))
    with torch.autocast("cpu"):
        mixed = bake(module, X)
        assert_same(mixed(X), module(X))
        with pytest.raises(AssertionError, match=r"is_autocast_enabled\('cpu'\) ?=+ ?False"):
            plain(X)
    with pytest.raises(AssertionError, match=r"is_autocast_enabled\('cpu'\) ?=+ ?True"):
        mixed(X)
    with torch.autocast("cpu", torch.float16), pytest.raises(AssertionError, match="bfloat16"):
        mixed(X)


@pytest.mark.parametrize("bake", BAKERS.values(), ids=BAKERS)
def test_constants_that_no_setting_changes_serve_under_any(bake):
    def forward(self, x):
        return x @ self.w.exp().mul_(2).t() + self.steps.float() + self.steps.to(torch.float32)

    module = model(forward, w=weight(4, 4), steps=torch.arange(4))
    baked = bake(module, X)
    for setting in torch.autocast("cpu"), default_dtype(torch.float64):
        with setting:
            assert_same(baked(X), module(X))


@pytest.mark.parametrize("form", ["module", "program"])
@pytest.mark.parametrize("is_on", [False, True])
def test_a_product_in_autocasts_own_dtype_still_depends_on_it(form, is_on):
    module = model(lambda m, x: x + m.w @ m.w, w=weight(4, 4)).bfloat16()
    with torch.autocast("cpu", enabled=is_on):
        baked = BAKERS[form](module, X)
    for enabled in False, True:
        with torch.autocast("cpu", enabled=enabled):
            assert_same(baked(X), module(X))
    with torch.autocast("cpu", torch.float16), pytest.raises(AssertionError, match="autocast"):
        baked(X)


def two_regions(self, x):
    with torch.no_grad():
        first = self.w.exp()
    x = x + first
    with torch.no_grad():
        second = self.w @ self.w
    return x + second


@pytest.mark.parametrize(
    "forward",
    [
        two_regions,
        lambda m, x: x + torch.einsum("ij,jk->ijk", m.w, m.w)[0] + torch.einsum("ij,jk", m.w, m.w),
        lambda m, x: x + torch.linalg.multi_dot([m.w, m.w, m.w]).float(),
    ],
)
def test_a_product_is_found_after_a_like_call_that_has_none(forward):
    frozen = fastfx.freeze(exported(model(forward, w=weight(4, 4)), X))
    with torch.autocast("cpu"), pytest.raises(AssertionError, match="autocast"):
        frozen.module()(X)


def ramp_in_a_region(self, x):
    with torch.no_grad():
        ramp = self.w[0] * (torch.arange(4) / 3)
    return x * ramp


@pytest.mark.parametrize(
    ("forward", "form"),
    [
        *((lambda m, x: x * (m.steps / 3), form) for form in BAKERS),
        (lambda m, x: x * torch.ones(4, dtype=torch.float32) * torch.ones(4), "module"),
        (lambda m, x: x * torch.tensor([0.1]).float(), "module"),
        (lambda m, x: x * (m.steps > 2**24 + 0.5), "module"),
        (lambda m, x: x * torch.where(m.steps > 1, 0.1, 0.2), "program"),
        (lambda m, x: x * torch.linspace(m.w[0, 0], m.w[0, 1], 4), "program"),
        (lambda m, x: x * torch.full((4,), m.w[0, 0]), "module"),
        (ramp_in_a_region, "program"),
    ],
)
def test_calls_check_the_default_dtype_that_a_constant_took(forward, form):
    module = model(forward, w=weight(4, 4), steps=torch.arange(4))
    baked = BAKERS[form](module, X)
    assert_same(baked(X), module(X))
    with default_dtype(torch.float64), pytest.raises(AssertionError, match="default_dtype"):
        baked(X)


def test_a_program_that_cannot_check_keeps_what_depends_on_a_setting():
    module = model(lambda m, x: x @ (m.w.exp() @ m.w), w=weight(4, 4))
    program = exported(module, X)
    program.example_inputs = None
    frozen = fastfx.freeze(program)
    assert frozen.report.folded == ("exp",) and "example_inputs" in frozen.report.left["matmul"]
    with torch.autocast("cpu"):
        assert_same(frozen.module()(X), module(X))


def test_a_programs_check_adds_no_node():
    program = exported(model(lambda m, x: x @ (m.w @ m.w), w=weight(4, 4)), X)
    assert compute_nodes(fastfx.freeze(program.run_decompositions()).graph_module) == 1


def test_rules_that_may_round_merge_for_any_autocast():
    module = model(lambda m, x: x @ (m.w @ m.w), w=weight(4, 4))
    with torch.autocast("cpu"):
        simplified = fastfx.simplify(exported(module, X)).module()
        assert simplified(X).dtype is torch.bfloat16
    torch.testing.assert_close(simplified(X), module(X))


def test_the_pass_checks_a_setting_once_or_on_request_not_at_all():
    module = model(lambda m, x: x @ (m.w @ m.w) @ (m.w @ m.w.t()), w=weight(4, 4))
    checked, bare = captured("symbolic", module), captured("symbolic", module)
    assert passes.fold_constants(checked, skip=lambda node: node.target == "t")
    assert passes.fold_constants(checked) and not passes.fold_constants(checked)
    assert len(checked.graph.find_nodes(op="call_function", target=torch._assert)) == 1
    assert passes.fold_constants(bare, check_settings=False) and compute_nodes(bare) == 2


def trainable(*shape):
    return nn.Parameter(torch.randn(shape) / 8)


def written_later(self, x):
    w = self.w * 2
    w[0] += self.w[1]
    return x.transpose(0, 1) @ w


def attention(self, x):
    q = x[None]
    return functional.scaled_dot_product_attention(q, q, q, attn_mask=self.w[:16, :16].exp())


@pytest.mark.parametrize(
    ("forward", "form"),
    [
        *((lambda m, x: x.transpose(0, 1) @ (m.w * 2), form) for form in FREEZERS),
        (lambda m, x: x.transpose(0, 1) @ m.w.clone(), "exact"),
        (lambda m, x: x.transpose(0, 1) @ m.w.double().float(), "exact"),
        *(
            (forward, form)
            for form in ("module", "program")
            for forward in (
                attention,
                written_later,
                lambda m, x: functional.linear(x.transpose(0, 1), (m.w * 2).t()),
                lambda m, x: (m.w * 2)[:, :16] @ x,
                lambda m, x: x.transpose(0, 1) @ (x[0, 0, :, None] * m.w.exp()),
                lambda m, x: x @ (m.w * 2)[:, 1:2].t()[..., None].transpose(0, 2)[0],
                lambda m, x: x.transpose(0, 1) @ (m.w * 2).detach(),
                lambda m, x: x * torch.linalg.svdvals(m.w)[-1],
                lambda m, x: torch.kron(x, m.w.sum()),
            )
        ),
    ],
)
def test_a_frozen_model_chooses_the_same_kernels_in_each_grad_mode(forward, form):
    module, x = model(forward, w=trainable(256, 64)), torch.randn(2, 16, 256)
    frozen = FREEZERS[form](module, x)
    for mode in torch.no_grad, torch.inference_mode, nullcontext:
        with mode():
            assert_same(frozen(x), module(x))
    gradients = [torch.autograd.grad(f(x.requires_grad_()).sum(), x) for f in (frozen, module)]
    assert_same(*gradients)


def test_a_constant_from_a_no_grad_region_requires_no_gradients():
    def forward(self, x):
        with torch.no_grad():
            y = x.transpose(0, 1) @ (self.w * 2)
        return y, x.transpose(0, 1) @ (self.w * 3)

    module, x = model(forward, w=trainable(256, 64)), torch.randn(2, 16, 256)
    frozen = fastfx.freeze(exported(module, x))
    assert sorted(value.requires_grad for value in frozen.state_dict.values()) == [False, True]
    assert_same(frozen.module()(x), module(x))


def test_what_has_other_bits_with_gradients_on_folds_once_the_weights_need_none():
    module = model(lambda m, x: x * torch.linalg.svdvals(m.w), w=trainable(64, 48))
    assert "requires_grad_(False)" in fastfx.freeze(module).report.left["linalg_svdvals"]
    assert fastfx.freeze(module.requires_grad_(False)).report.folded == ("linalg_svdvals",)


def test_work_that_autograd_refuses_still_folds():
    def forward(self, x):
        return x + torch.exp(self.w, out=torch.zeros(4, 4))

    module = model(forward, w=trainable(4, 4))
    frozen = fastfx.freeze(module)
    with torch.no_grad():
        assert "exp" in frozen.report.folded
        assert_same(frozen(X), module(X))


@pytest.mark.parametrize(
    ("forward", "shape", "aliases"),
    [
        (lambda m, x: x + m.w.exp(), (2, 4, 4), 0),
        (lambda m, x: x @ m.w.exp().t(), (4, 4), 0),
        (lambda m, x: functional.layer_norm(x, [4]).relu() @ m.w.exp(), (2, 4, 4), 0),
        (lambda m, x: functional.conv1d(x, m.w.exp()[..., None]), (2, 4, 4), 0),
        (lambda m, x: x.relu() @ m.w.exp(), (2, 4, 4), 1),
    ],
)
def test_an_alias_is_added_only_where_a_kernel_may_depend_on_it(forward, shape, aliases):
    module, x = model(forward, w=trainable(4, 4)), torch.randn(shape)
    frozen = fastfx.freeze(exported(module, x))
    assert len(frozen.graph.find_nodes(op="call_function", target=ALIAS)) == aliases
    for given in x, x.mT.contiguous().mT:
        with torch.no_grad():
            assert_same(frozen.module()(given), module(given))


@pytest.mark.parametrize("check_settings", [False, True])
def test_the_pass_repeats_a_call_only_to_find_settings_to_check(check_settings):
    calls = []

    def double(w):
        calls.append(w)
        return w * 2

    graph = fastfx.Graph()
    doubled = graph.call_function(double, (graph.get_attr("w"),))
    graph.output(graph.call_function(torch.add, (graph.placeholder("x"), doubled)))
    module = fastfx.GraphModule({"w": X}, graph)
    assert passes.fold_constants(module, pure=[double], check_settings=check_settings)
    assert (len(calls) > 1) is check_settings
