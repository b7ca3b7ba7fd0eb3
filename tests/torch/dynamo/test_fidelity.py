"""Python that Dynamo alone would imitate inexactly gives the original's results."""

import copy
import random

import pytest
import torch
from torch import nn

import fastfx
from tests.torch.helpers import assert_same, model, weight

X = torch.linspace(-1, 1, 4)
TRAINABLE = torch.ones(2, requires_grad=True)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def captured(body, **members):
    """Return a model that needs Dynamo, and has work to fold before `body`."""

    def forward(self, x):
        assert x.dim()
        return body(self, x * self.w.exp().sum())

    return model(forward, w=weight(4), **members)


def test_constants_that_are_equal_but_not_the_same():
    module = captured(lambda self, x: torch.tensor(self.values).reciprocal(), values=None)
    folded = fastfx.fold_constants(module)
    for module.values in [(0.0,), (-0.0,), (0j,)]:
        assert_same(folded(X), module(X))
    module = captured(lambda self, x: x.bool() + self.values[0], values=None)
    folded = fastfx.fold_constants(module)
    for module.values in [(True,), (1,), (1.0,)]:
        assert_same(folded(X), module(X))


def through_attributes(self, x):
    self.first.gain, self.second.gain = 1, 2
    return x * self.first.gain


def through_values(self, x):
    self.first["gain"], self.second["gain"] = 1, 2
    return x * sum(self.first.values()) * sum(self.second.values())


@pytest.mark.parametrize(
    ("body", "shared"),
    [
        (through_attributes, type("Holder", (), {})()),
        (through_values, {"gain": 0}),
        (lambda self, x: x * (self.first is self.second), []),
    ],
)
def test_two_objects_that_become_one(body, shared):
    module = captured(body, first=shared, second=None)
    folded = fastfx.fold_constants(module)
    for module.second in (copy.copy(shared), shared, copy.copy(shared)):
        assert_same(folded(X), module(X))
    assert folded.report.folded and not folded.report.left


def test_pythons_max_picks_one_of_its_arguments():
    module = captured(lambda self, x: (max(x.sum(), 100), min(x.sum(), x.sum() * torch.nan)))
    assert_same(fastfx.fold_constants(module)(X), module(X))


def test_floats_from_a_size_that_varies(monkeypatch):
    monkeypatch.setattr("fastfx.torch.dynamo.route._STATIC_COMPILATIONS", 1)
    module = captured(lambda self, x: (max(len(x), 1.0), x * (len(x) * 0.1 * 3 == len(x) * 0.3)))
    folded = fastfx.fold_constants(module)
    for size in (4, 5, 7):
        assert_same(folded(torch.ones(size)), module(torch.ones(size)))


@pytest.mark.parametrize(
    ("unused", "error"),
    [
        (lambda x: 1 // (len(x) - 7), ZeroDivisionError),
        (lambda x: (0 % (len(x) - 7)) * 0, ZeroDivisionError),
        (lambda x: 1 << (6 - len(x)), ValueError),
        (lambda x: range(0, 3, len(x) - 7), ValueError),
        (lambda x: x[:4][torch.arange(len(x)) // 6 * 4], IndexError),
    ],
)
def test_unused_work_on_a_size_that_varies_still_raises(unused, error, monkeypatch):
    monkeypatch.setattr("fastfx.torch.dynamo.route._STATIC_COMPILATIONS", 1)
    module = captured(lambda self, x: (unused(x), x + 1)[1])
    folded = fastfx.fold_constants(module)
    for size in (5, 6):
        assert_same(folded(torch.ones(size)), module(torch.ones(size)))
    assert folded.report.folded and not folded.report.left
    with pytest.raises(error):
        folded(torch.ones(7))


def test_rounding_a_size_that_varies(monkeypatch):
    monkeypatch.setattr("fastfx.torch.dynamo.route._STATIC_COMPILATIONS", 1)
    folded = fastfx.fold_constants(captured(lambda self, x: round(len(x), -1)))
    assert [folded(torch.ones(size)) for size in (4, 6, 17)] == [0, 10, 20]


def test_pythons_random_gives_the_originals_sequence():
    def drawing(self, x):
        order = random.sample(range(4), 4)
        random.shuffle(order)
        return x[order] * random.random(), self.own.random(), type(random.Random().random())

    module, histories = captured(drawing, own=random.Random()), []
    for called in (module, fastfx.fold_constants(module)):
        random.seed(0)
        module.own.seed(1)
        histories.append([(called(X), random.random()) for _ in range(3)])
    assert_same(*histories)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.unsqueeze_(0),
        lambda x: torch.ops.aten.unsqueeze_.default(x.contiguous(), 0),
        lambda x: x[:2].add_(TRAINABLE),
    ],
)
def test_a_tensor_that_is_changed_in_place_describes_itself_anew(change):
    module = captured(lambda self, x: (change(x), x.shape, x.requires_grad))
    with torch.enable_grad():
        assert_same(fastfx.fold_constants(module)(X), module(X))


@pytest.mark.parametrize(
    "question",
    [
        lambda x: 5 in x.shape,
        lambda x: 1 in [x[0] / x[0]],
        lambda x: x in [x],
        lambda x: len(x) in range(5),
        lambda x: (len(x) > 4) is True,
    ],
)
def test_in_and_is_give_the_originals_bool(question, monkeypatch):
    monkeypatch.setattr("fastfx.torch.dynamo.route._STATIC_COMPILATIONS", 1)
    module = captured(lambda self, x: question(x))
    folded = fastfx.fold_constants(module)
    for size in (4, 5):
        assert_same(folded(torch.ones(size)), module(torch.ones(size)))


@pytest.mark.parametrize("question", [lambda x: x.is_contiguous(), torch.Tensor.stride])
def test_the_strides_of_a_result_are_the_kernels(question):
    module = captured(lambda self, x: question(nn.functional.logsigmoid(x.view(2, 2).t())))
    assert_same(fastfx.fold_constants(module)(X), module(X))


def test_a_weight_can_be_swapped_after_a_compilation():
    module = captured(lambda self, x: x)
    folded = fastfx.fold_constants(module)
    folded(X)
    torch.utils.swap_tensors(module.w, weight(4))
    assert_same(folded(X), module(X))


def test_objects_and_generators_are_finalized():
    log = []

    class Resource:
        def __del__(self):
            log.append("object")

    def rows(x):
        try:
            yield x
        finally:
            log.append("generator")

    for body in (lambda self, x: Resource() and x, lambda self, x: next(rows(x))):
        fastfx.fold_constants(captured(body))(X)
    assert log == ["object", "generator"]


@pytest.mark.parametrize("prepare", [fastfx.fold_constants, torch.compile(backend="fastfx")])
def test_equal_inputs_of_attention_stay_distinct(prepare):
    torch.manual_seed(0)
    attention, x = nn.MultiheadAttention(4, 2, batch_first=True), torch.randn(4, 4)
    module = captured(
        lambda self, x: self.attention(x[None], x[None], x[None], need_weights=False),
        attention=attention,
    )
    assert_same(prepare(module)(x), module(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_idle_dropout_returns_its_input(mode, monkeypatch):
    monkeypatch.setattr("fastfx.torch.dynamo.route._STATIC_COMPILATIONS", 1)
    folded = fastfx.fold_constants(captured(lambda self, x: self.drop(x) is x, drop=nn.Dropout()))
    with mode():
        assert folded(torch.ones(4)) and folded(torch.ones(5))
        assert not folded.train()(torch.ones(5))
    assert folded.report.folded and not folded.report.left


def test_asking_where_a_weights_class_is_from_is_no_graph_break():
    module = captured(lambda self, x: x * type(self.w).__module__.startswith("torch."))
    folded = fastfx.fold_constants(module)
    assert_same(folded(X), module(X))
    assert folded.report.folded and not folded.report.left


def test_an_assertion_on_a_tensor_raises_the_originals_error():
    folded = fastfx.fold_constants(captured(lambda self, x: torch._assert(x[0] > 0, "negative")))
    with pytest.raises(AssertionError, match="negative"):
        folded(X)


def writing_while_reversed(self, x):
    parts, total = [x, x + 1, x + 2], 0
    for part in reversed(parts):
        parts[0], total = part * 2, total + part
    return total


def setting_again(self, x):
    del self.first
    self.first = 1
    return [name for name in vars(self) if name in ("first", "second")]


@pytest.mark.parametrize(
    "body", [writing_while_reversed, setting_again, lambda self, x: [x.sum()].count(x.sum())]
)
def test_lists_and_attributes_behave_as_pythons(body):
    folded, module = (captured(body, first=1, second=2) for _ in range(2))
    module.load_state_dict(folded.state_dict())
    assert_same(fastfx.fold_constants(folded)(X), module(X))
