"""A frozen module agrees with the original, or says what it was frozen for."""

import copy
import dataclasses
import threading

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.nn.utils import prune

import fastfx
from tests.torch import zoo
from tests.torch.helpers import Squared, assert_same, history, model, saved_and_loaded, weight

X = torch.linspace(-1, 1, 16).reshape(4, 4)


def build(forward, **members):
    return model(forward, w=weight(4, 4), **members)


def with_copies(frozen):
    return [frozen, copy.deepcopy(frozen), saved_and_loaded(frozen)]


def assert_refuses(frozen, assumption, *args, **kwargs):
    for each in with_copies(frozen):
        with pytest.raises(AssertionError, match=f"frozen for .*{assumption}"):
            each(*args, **kwargs)


@torch.no_grad()
def test_without_examples_the_types_that_decided_a_branch_are_checked():
    def forward(self, x, mask, count):
        x = x[0] if isinstance(x, list) else x
        return (x if mask is None else x * mask) + self.w.exp() * count

    module = build(forward)
    frozen = fastfx.freeze(module)
    assert_same(frozen(X, X, 2), module(X, X, 2))
    assert_refuses(frozen, "a tensor as mask", X, None, 2)
    assert_refuses(frozen, "a tensor as x", [X], X, 2)


@torch.no_grad()
def test_a_number_that_is_augmented_keeps_its_other_uses():
    def forward(self, x):
        rows = more = x.shape[0]
        more += 1
        return self.w.exp() * rows + more

    module = build(forward)
    assert_same(fastfx.freeze(module)(X), module(X))


@pytest.mark.parametrize("name", ["code", "graph", "meta", "class", "a b", "recompile", "report"])
@pytest.mark.parametrize("examples", [None, (X,)])
@torch.no_grad()
def test_a_submodule_with_an_awkward_name(name, examples):
    module = build(lambda self, x: getattr(self, name)(x @ self.w.exp()), **{name: nn.Linear(4, 4)})
    for frozen in with_copies(fastfx.freeze(module, examples)):
        assert_same(frozen(X), module(X))


class Normalizing(Squared):
    def __call__(self, x):
        return super().__call__(x / 255)


def clamping(capture=lambda module: module):
    module = capture(Squared())
    module.requires_grad_(False)
    module.register_forward_pre_hook(lambda module, _: (module.w.clamp_(-0.1, 0.1), None)[1])
    return module


def toggling():
    def forward(self, x):
        self.drop.train()
        x = self.drop(x @ self.w.exp())
        self.drop.eval()
        return x

    return build(forward, drop=nn.Dropout(), lock=threading.Lock())


NEEDING_EXAMPLES = {
    "own call": Normalizing,
    "hook": clamping,
    "hook on a graph": lambda: clamping(torch.fx.symbolic_trace),
    "mode": toggling,
    "pruned": lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
    "weight norm": lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4))),
    "varargs": lambda: torch.optim.swa_utils.AveragedModel(Squared()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", NEEDING_EXAMPLES)
def test_other_modules_ask_for_examples_and_are_left_unchanged(kind):
    module = NEEDING_EXAMPLES[kind]()
    with pytest.raises(fastfx.FastfxError, match=r"without example inputs, because .*; pass some"):
        fastfx.freeze(module)
    members = [list(map(id, vars(part).values())) for part in module.modules()]
    frozen = with_copies(fastfx.freeze(module, (X,)))
    assert members == [list(map(id, vars(part).values())) for part in module.modules()]
    assert_same([history(each, X) for each in frozen], [history(module, X)] * 3)


@torch.no_grad()
def test_every_fact_about_the_examples_is_checked():
    def forward(self, x, extra, mask=None, *, gain=1.0, mode="a"):
        return torch.cat([x, *extra["rows"]]) @ self.w.exp() * gain

    module, extra = build(forward), {"rows": [X, X]}
    keywords = {"gain": 0.0, "mode": "b"}
    frozen = fastfx.freeze(module, (X, extra, None), keywords)
    other = (X + 1, {"rows": [X + 2, X + 3]}, None)
    assert_same(frozen(*other, **keywords), module(*other, **keywords))
    assert_refuses(frozen, r"x.shape=\(4, 4\)", X[:3], extra, None, **keywords)
    assert_refuses(frozen, "x.shape", X[..., None], extra, None, **keywords)
    assert_refuses(frozen, "x.dtype", X.double(), extra, None, **keywords)
    assert_refuses(frozen, "extra like", X, {"rows": [X, X, X]}, None, **keywords)
    assert_refuses(frozen, "mask=None", X, extra, X, **keywords)
    assert_refuses(frozen, "gain=0.0", X, extra, None, gain=-0.0, mode="b")
    assert_refuses(frozen, "mode='b'", X, extra, None, gain=0.0, mode="a")


@torch.no_grad()
def test_a_tensor_that_is_given_twice_stands_for_two_inputs():
    module = build(lambda self, a, b: (a - 2 * b) @ self.w.exp())
    assert_same(fastfx.freeze(module, (X, X))(X, X + 1), module(X, X + 1))


@torch.no_grad()
def test_dynamic_sizes_are_checked_against_ranges_and_each_other():
    module, rows = (
        build(lambda self, a, b: torch.cat([a, b]) @ self.w.exp()),
        Dim("n", min=3, max=6),
    )
    shapes = ({0: rows}, {0: 2 * rows + 1})
    frozen = fastfx.freeze(module, (X, torch.ones(9, 4)), dynamic_shapes=shapes)
    for each in with_copies(frozen):
        assert_same(each(X[:3], torch.ones(7, 4)), module(X[:3], torch.ones(7, 4)))
    assert_refuses(frozen, r"b.size\(0\)", X, torch.ones(8, 4))
    assert_refuses(frozen, r"a.size\(0\) >= 3", X[:2], torch.ones(5, 4))
    assert_refuses(frozen, r"a.size\(0\) <= 6", torch.ones(7, 4), torch.ones(15, 4))
    assert_refuses(frozen, r"a.size\(1\)=4", X[:, :3], torch.ones(9, 4))


@pytest.mark.parametrize(
    ("condition", "good", "bad"),
    [
        (lambda rows: rows % 2 == 0, 6, 5),
        (lambda rows: rows > 3, 9, 3),
        (lambda rows: rows != 7, 5, 7),
        (lambda rows: rows != 1, 5, 1),
    ],
)
@torch.no_grad()
def test_a_branch_on_a_dynamic_size_is_checked(condition, good, bad):
    module = build(lambda self, x: x @ self.w.exp() if condition(x.shape[0]) else x)
    frozen = fastfx.freeze(module, (X,), dynamic_shapes=[{0: Dim.AUTO}])
    assert_same(frozen(torch.ones(good, 4)), module(torch.ones(good, 4)))
    assert_refuses(frozen, r"x.size\(0\)", torch.ones(bad, 4))


@torch.no_grad()
def test_a_dynamic_batch_may_be_one():
    module = build(lambda self, x: (x + self.w.exp()[0]).reshape(x.shape[0], 2, 2).softmax(-1))
    frozen = fastfx.freeze(module, (X,), dynamic_shapes=[{0: Dim.AUTO}])
    assert_same(frozen(X[:1]), module(X[:1]))


@pytest.mark.parametrize("while_freezing", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_regions_are_kept(while_freezing):
    def forward(self, x):
        with torch.no_grad():
            y = x * 2
        with torch.autocast("cpu", enabled=False):
            return y * x @ self.w.exp()

    module, x = build(forward), X.clone().requires_grad_()
    with while_freezing():
        frozen = fastfx.freeze(module, (X,))
    with torch.autocast("cpu"):
        results = [each(x) for each in (frozen, module)]
    assert_same(*[(result, torch.autograd.grad(result.sum(), x)) for result in results])


@pytest.mark.parametrize("mode", [False, True])
def test_a_question_about_the_grad_mode_is_checked(mode):
    module = build(lambda self, x: x @ self.w.exp() * (2 if torch.is_grad_enabled() else 1))
    with torch.set_grad_enabled(mode):
        frozen = fastfx.freeze(module, (X,))
        assert_same(frozen(X), module(X))
    with torch.set_grad_enabled(not mode):
        assert_refuses(frozen, rf"is_grad_enabled\(\)={mode}", X)


def test_what_export_refuses_gets_one_line():
    with pytest.raises(fastfx.FastfxError, match=r"because torch\.export raised") as raised:
        fastfx.freeze(build(lambda self, x: x if x.sum() > 0 else -x), (X,))
    assert "\n" not in str(raised.value)
    with pytest.raises(TypeError, match="example inputs"):
        fastfx.freeze(Squared(), dynamic_shapes=[{0: Dim.AUTO}])


@torch.no_grad()
def test_a_dataclass_of_settings_needs_no_examples():
    config = dataclasses.make_dataclass("Config", ["scale"])(2.0)
    module = build(lambda self, x: x @ self.w.exp() * self.config.scale, config=config)
    assert_same(fastfx.freeze(module)(X), module(X))


@torch.no_grad()
def test_a_transformer_with_keyword_inputs_and_dynamic_shapes():
    module, ids = zoo.architecture("bert")
    inputs = {"input_ids": ids, "attention_mask": ids.gt(2).long()}
    shapes = {name: {0: Dim.AUTO, 1: Dim.AUTO} for name in inputs}
    frozen = fastfx.freeze(module.model, (), inputs, dynamic_shapes=shapes)
    smaller = {name: value[:1, :5] for name, value in inputs.items()}
    for each in with_copies(frozen):
        assert_same(each(**smaller), module.model(**smaller))


@pytest.mark.parametrize("fold", [fastfx.freeze, fastfx.simplify])
@torch.no_grad()
def test_an_input_may_have_other_strides_than_its_example(fold):
    module = build(lambda self, x: (x * self.w.exp()).contiguous().view(-1).sin())
    assert_same(fold(module, (X,))(X.t()), module(X.t()))
    assert "contiguous" not in vars(torch.Tensor)


def test_a_tensor_without_values_is_named():
    with FakeTensorMode():
        module = nn.Linear(4, 4)
        x = torch.ones(2, 4)
    with pytest.raises(fastfx.FastfxError, match="no values"):
        fastfx.freeze(module, (x,))


def test_a_module_that_is_frozen_under_autocast_runs_under_it():
    def forward(self, x):
        y = x @ self.w
        return y.float() + x.to(y.dtype) * (2 if torch.is_autocast_enabled("cpu") else 1)

    module = build(forward)
    with torch.autocast("cpu"):
        frozen = fastfx.freeze(module, (X,))
        assert_same(frozen(X), module(X))
    with pytest.raises(AssertionError, match="is_autocast_enabled"):
        frozen(X)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, y: x.to(y.dtype),
        lambda x, y: x.to(y),
        lambda x, y: y.new_tensor([0.1]),
        lambda x, y: x.clamp(max=0.5) if y.dtype is torch.float16 else x,
        lambda x, y: x * y.element_size(),
    ],
)
def test_a_dtype_that_autocast_may_choose_is_checked_once_the_code_reads_it(use):
    module = build(lambda self, x: use(x, x @ self.w))
    frozen = fastfx.freeze(module, (X,))
    assert_same(frozen(X), module(X))
    with torch.autocast("cpu"):
        assert_refuses(frozen, "is_autocast_enabled", X)


@pytest.mark.parametrize("is_on", [False, True])
def test_a_module_that_reads_no_such_dtype_serves_under_any_autocast(is_on):
    module = build(lambda self, x: x @ self.w + torch.ones(4, dtype=self.w.dtype))
    with torch.autocast("cpu", enabled=is_on):
        frozen = fastfx.freeze(module, (X,))
    with torch.autocast("cpu", enabled=not is_on):
        assert_same(frozen(X), module(X))


def test_a_part_may_be_a_folded_graph():
    part = fastfx.fold_constants(torch.fx.symbolic_trace(nn.Linear(4, 4)))
    module = nn.Sequential(part)
    assert_same(fastfx.freeze(module, (X,))(X), module(X))
