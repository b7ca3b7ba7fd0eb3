"""What a frozen module or program keeps, and how it is saved."""

import copy
import itertools
import pickle
import re
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.nn import functional

import fastfx
from tests.torch.helpers import (
    assert_same,
    captured,
    check_fold,
    compute_nodes,
    history,
    model,
    reloaded,
    saved_and_loaded,
    weight,
)

X = torch.linspace(-1, 1, 16).reshape(4, 4)
FORMS = pytest.mark.parametrize("form", ["module", "program"])


def frozen_as(form, module, x, **options):
    """Return a module that runs the frozen model, and the report."""
    if form == "module":
        frozen = fastfx.freeze(module, **options)
        return frozen, frozen.report
    frozen = fastfx.freeze(torch.export.export(module, (x,)), **options)
    return reloaded(frozen).module(), frozen.report


def memory(module):
    storages = {value.untyped_storage() for value in (*module.parameters(), *module.buffers())}
    return sum(storage.nbytes() for storage in storages)


def product(self, x):
    return x.transpose(0, 1) @ self.w.t()


def attention(self, q):
    return functional.scaled_dot_product_attention(q, q, q, attn_mask=self.w.unsqueeze(0))


@FORMS
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(
    ("forward", "size", "shape"),
    [(product, (300, 512), (2, 16, 512)), (attention, (2, 16, 16), (1, 2, 16, 8))],
)
@torch.no_grad()
def test_a_view_of_a_weight_chooses_the_same_kernel(forward, size, shape, trainable, form):
    module, x = model(forward, w=weight(*size).requires_grad_(trainable)), torch.randn(shape)
    frozen, report = frozen_as(form, module, x)
    assert report.folded or (form, forward) == ("program", product)
    assert_same(frozen(x), module(x))


@FORMS
@pytest.mark.parametrize(
    "rows",
    [
        lambda t: t[:4],
        lambda t: t[1001:1005],
        lambda t: t[None][:, 8:12].transpose(1, 2),
        lambda t: t[4:8] * 2,
        lambda t: t.split(4)[3],
    ],
)
@torch.no_grad()
def test_only_the_rows_that_are_read_are_kept(rows, form):
    module = model(lambda m, x: x @ rows(m.table) + m.table[-4:], table=torch.randn(2048, 4))
    frozen, report = frozen_as(form, module, X)
    assert_same(frozen(X), module(X))
    assert memory(frozen) <= 256
    assert (
        module.table.nbytes - 256 <= report.bytes_freed - report.bytes_added < module.table.nbytes
    )


@FORMS
@pytest.mark.parametrize(("limit", "folds"), [(63_999, False), (64_000, True)])
def test_the_size_limit_is_net_of_what_is_freed(limit, folds, form):
    def forward(self, ids):
        return self.table[ids].repeat(1, 4) @ torch.cat([self.table.t(), self.more])

    module = model(forward, table=weight(2000, 8), more=weight(24, 2000))
    _, report = frozen_as(form, module, torch.arange(3), size_limit=limit)
    assert ("cat" in report.folded) == folds
    assert folds or "raise size_limit" in report.left["cat"]


def test_a_second_copy_of_a_weight_is_stored_only_if_the_limit_is_raised():
    module = model(lambda m, ids: m.table[ids] @ (m.table * 2).t(), table=weight(2000, 8))
    assert "mul" in fastfx.freeze(module).report.left
    assert "mul" in fastfx.freeze(module, size_limit=2 << 20).report.folded


@pytest.mark.parametrize("first", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_a_copy_can_be_saved_and_copied_again(first):
    def forward(self, x):
        self.steps.add_(1)
        pooled = functional.max_pool2d(x[None], 2).sum()
        return pooled + self.w.exp() + torch.rand_like(self.w) + self.steps

    module = captured("symbolic", model(forward, w=weight(4, 4), steps=torch.zeros(1)))
    frozen = fastfx.freeze(module)
    for each in (module, frozen):
        each.register_forward_hook(_negated)
    again = copy.deepcopy(saved_and_loaded(saved_and_loaded(first(frozen))))
    assert_same(history(again, X), history(module, X))


def _negated(module, args, result):
    return -result


@pytest.mark.parametrize("fold", [fastfx.fold_constants, fastfx.split_const_subgraphs])
def test_a_graph_with_a_wrapped_function_is_saved(fold):
    traced = fx.symbolic_trace(
        model(lambda m, x: functional.max_pool2d(x[None] + m.w.exp(), 2), w=weight(4, 4))
    )
    assert_same(saved_and_loaded(fold(traced))(X), traced(X))


@pytest.mark.parametrize("fold", [fastfx.freeze, fastfx.split_const_subgraphs])
def test_a_graph_with_a_memory_format_is_saved(fold):
    def forward(self, x):
        return (x + self.w.exp()).view(1, 4, 2, 2).contiguous(memory_format=torch.channels_last)

    module = model(forward, w=weight(4, 4))
    result = saved_and_loaded(fold(module))(X)
    assert torch.equal(result, module(X)) and result.stride() == module(X).stride()


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x @ (m.w + 1).t(),
        lambda m, x: x @ m.w @ m.w.t(),
        lambda m, x: x @ m.w.t() + m.w.view(-1)[:4],
        lambda m, x: (
            x * m.w.chunk(2, 1)[0].sum() + x[:, 2:].sum() * m.w.chunk(2, 1)[1].repeat(1, 2)
        ),
        lambda m, x: x + m.w[0].exp().expand(4, 4),
        lambda m, x: x @ (m.w.t() + 1),
        lambda m, x: x.view(2, 2, 4) * m.w.view(4, 2, 2).permute(1, 2, 0).exp(),
        lambda m, x: x[:2, :2] * m.w[1:3, 1:3],
        lambda m, x: x[:3] * (w := m.w.exp())[1:] + (x @ w)[:3] * w.view(-1)[2:6],
        lambda m, x: x * (w := m.w.exp()) + x * w.view(torch.int32),
        lambda m, x: x * m.w.view(torch.int32) + x * m.w[0],
    ],
)
@FORMS
@torch.no_grad()
def test_the_state_goes_through_safetensors(forward, form):
    safetensors = pytest.importorskip("safetensors.torch")
    module, other = (model(forward, w=weight(4, 4)) for _ in range(2))
    if form == "module":
        states, other = [saved_and_loaded(fastfx.freeze(module)).state_dict()], fastfx.freeze(other)
    else:
        frozen = fastfx.freeze(torch.export.export(module, (X,)))
        states = [frozen.state_dict, reloaded(frozen).state_dict]
        other = reloaded(fastfx.freeze(torch.export.export(other, (X,)))).module()
    for state in states:
        other.load_state_dict(safetensors.load(safetensors.save(state)), assign=form == "program")
        assert_same(other(X), module(X))
        assert other(X).stride() == module(X).stride()


@pytest.mark.parametrize("exact", [False, True])
@torch.no_grad()
def test_a_transposed_weight_is_copied_only_if_its_bits_may_change(exact):
    program = torch.export.export(nn.Linear(4, 8), (X,)).run_decompositions()
    result = fastfx.simplify(program, exact=exact)
    assert compute_nodes(result) == 1 + exact
    assert all(value.is_contiguous() for value in result.state_dict.values())
    torch.testing.assert_close(result.module()(X), program.module()(X))


@torch.no_grad()
def test_a_part_of_a_weight_is_not_copied_while_another_keeps_all_of_it():
    def forward(self, x):
        first, second = self.w.chunk(2)
        return nn.functional.linear(x, first) + x @ second

    module = model(forward, w=weight(8, 4))
    result = fastfx.simplify(torch.export.export(module, (X,)).run_decompositions())
    storages = {value.untyped_storage() for value in result.state_dict.values()}
    assert sum(storage.nbytes() for storage in storages) == module.w.nbytes
    torch.testing.assert_close(result.module()(X), module(X))


def test_a_detached_view_stays_so_beside_a_trainable_one():
    def forward(self, x):
        x = x.transpose(0, 1)
        return x @ self.w[1:].t(), x @ self.w.detach()[:-1].t()

    module, x = model(forward, w=weight(768, 256).requires_grad_()), torch.randn(2, 7, 256)
    frozen = fastfx.freeze(torch.export.export(module, (x,)))
    for each in frozen, reloaded(frozen):
        assert [y.requires_grad for y in each.module()(x)] == [True, False]
        with torch.no_grad():
            assert_same(each.module()(x), module(x))


def even_lengths():
    module = model(lambda m, x: x * m.w.exp() if x.shape[0] % 2 == 0 else x, w=weight(1))
    shapes = ({0: torch.export.Dim.AUTO},)
    return torch.export.export(module, (torch.ones(4),), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    "route",
    [
        lambda program: reloaded(fastfx.freeze(reloaded(program))).module(),
        lambda program: fastfx.freeze(fastfx.freeze(reloaded(program))).module(),
        lambda program: saved_and_loaded(saved_and_loaded(fastfx.freeze(program.module()))),
        lambda program: fastfx.freeze(saved_and_loaded(fastfx.freeze(program.module()))),
        lambda program: saved_and_loaded(fastfx.fold_constants(program)),
    ],
)
def test_shape_guards_are_kept(route):
    program = even_lengths()
    module = route(program)
    assert_same(module(torch.ones(6)), program.module()(torch.ones(6)))
    with pytest.raises(AssertionError, match="Guard failed"):
        module(torch.ones(5))


@pytest.mark.parametrize(
    "guard",
    [
        "a == 4 or b == 5",
        "not (a % 2 == 1 and b > 4) and (a < 6 or b < 6 or a == b)",
        "(a if a > b else b) != 7",
        "round(a / 3) <= torch.sym_float(b) ** 0.5",
    ],
)
def test_a_guard_that_branches_is_saved(guard):
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(nn.ReLU(), (torch.ones(4, 5),), dynamic_shapes=(sizes,))
    source = re.sub(r"\b[ab]\b", lambda size: f"L['input'].size()[{'ab'.index(size[0])}]", guard)
    program._guards_code += [source, "L['input'].size()[0] != 3"]
    loaded = saved_and_loaded(fastfx.freeze(program.module()))
    for a, b in itertools.product(range(2, 8), repeat=2):
        holds = eval(guard) and a != 3
        with nullcontext() if holds else pytest.raises(AssertionError, match="Guard failed"):
            loaded(torch.ones(a, b))


@pytest.mark.parametrize("fold", [fastfx.freeze, fastfx.fold_constants])
@pytest.mark.parametrize("region", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_skip_reaches_into_a_region_on_constants_alone(region, fold):
    def forward(self, x):
        with region():
            ramp = torch.arange(4) * 2
        return x * ramp

    program = torch.export.export(model(forward), (X,))
    assert compute_nodes(fold(program)) < compute_nodes(fold(program, skip=_is_arange))
    assert "it is skipped on request" in fold(program, skip=_is_arange).report.left.values()


def _is_arange(node):
    return node.target is torch.ops.aten.arange.default


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Parameter(torch.ones(4, 4, device="meta")), "load the weights first"),
        (lambda: torch.ones(4, 4, dtype=torch.int8), "dequantizes"),
    ],
)
def test_a_program_says_why_a_weight_stays(make, reason):
    module = model(lambda m, x: x @ (m.w * 0.5), w=make())
    program = torch.export.export(module, (X.to(module.w.device),))
    assert reason in str(fastfx.freeze(program).report)


def test_a_reason_names_the_writer_and_what_to_do():
    graph = fx.Graph()
    x, w = graph.placeholder("x"), graph.get_attr("w")
    graph.output(graph.call_function(torch.add, (x, graph.call_function(_unknown, (w,)))))
    left = fastfx.freeze(fx.GraphModule({"w": X}, graph)).report.left
    assert "'_unknown', which is not known to be pure: list it in pure=" in left["w"]


def _unknown(w):
    return w * 2


@pytest.mark.parametrize(("start", "folds"), [(3, False), (4, True)])
def test_weights_in_one_array_are_told_apart_by_their_addresses(start, folds):
    def make():
        array = np.zeros(8, np.float32)
        written, read = torch.from_numpy(array[:4]), torch.from_numpy(array[start : start + 4])
        return model(lambda m, x: m.written.add_(x) + m.read.exp(), written=written, read=read)

    assert bool(check_fold(make, X[0]).report.folded) == folds


def test_without_fastfx_a_module_that_tracing_would_change_is_not_saved_again(monkeypatch):
    noisy = fastfx.freeze(model(lambda m, x: x + m.w.exp() + torch.rand(4), w=weight(4)))
    plain = fastfx.freeze(model(lambda m, x: x + m.w.exp(), w=weight(4)))
    monkeypatch.delitem(sys.modules, "fastfx")
    assert_same(saved_and_loaded(saved_and_loaded(plain))(X), plain(X))
    with pytest.raises(pickle.PicklingError, match="import_fastfx_before_loading"):
        saved_and_loaded(copy.deepcopy(saved_and_loaded(noisy)))
