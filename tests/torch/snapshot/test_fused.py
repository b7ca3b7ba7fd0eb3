"""PyTorch's transformer modules, frozen with examples, take the paths that the originals take."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import parametrizations

import fastfx
from tests.torch.helpers import assert_same, model, saved_and_loaded, weight

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

X = torch.linspace(-1, 1, 2 * 5 * 16).reshape(2, 5, 16).sin()
PADDING = torch.arange(5) >= torch.tensor([[3], [5]])


class Scaled(nn.TransformerEncoderLayer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scale = lambda x: x * 2

    def forward(self, src, *args, **kwargs):
        return self.scale(super().forward(src, *args, **kwargs))


def layer(kind=nn.TransformerEncoderLayer):
    return kind(16, 2, 32, batch_first=True)


def encoder(kind=nn.TransformerEncoderLayer, **options):
    return nn.TransformerEncoder(layer(kind), 2, **options)


def encoding(self, x, padding):
    return self.part(x @ self.w.exp(), src_key_padding_mask=padding) + 1


def in_a_region(self, x, padding):
    with torch.no_grad():
        x = encoding(self, x, padding)
    return x * self.w[0].exp()


def attending(self, x, padding):
    y, weights = self.part(x, x, x, key_padding_mask=padding)
    z, _ = self.part(y, y, y, need_weights=False)
    return z @ self.w.exp() + self.part.out_proj.bias, weights


def translating(self, x, padding):
    return self.part(x, x @ self.w.exp(), src_key_padding_mask=padding)


CASES = {
    "encoder": (encoding, encoder),
    "layer": (encoding, layer),
    "subclass": (encoding, lambda: layer(Scaled)),
    "own layers": (encoding, lambda: encoder(Scaled, enable_nested_tensor=False)),
    "region": (in_a_region, encoder),
    "attention": (attending, lambda: nn.MultiheadAttention(16, 2, batch_first=True)),
    "transformer": (translating, lambda: nn.Transformer(16, 2, 1, 1, 32, batch_first=True)),
}


def build(forward, part):
    torch.manual_seed(0)
    return model(forward, part=part(), w=weight(16, 16)).eval()


def assert_same_in_each_grad_mode(frozen, module, *args, **kwargs):
    for mode in torch.no_grad, nullcontext:
        with mode():
            assert_same(frozen(*args, **kwargs), module(*args, **kwargs))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_results_are_the_originals_with_gradients_and_without(case):
    module = build(*case)
    frozen = fastfx.freeze(module, (X, torch.zeros_like(PADDING)))
    assert frozen.report.folded
    for each in frozen, saved_and_loaded(copy.deepcopy(frozen)):
        assert_same_in_each_grad_mode(each, module, X, PADDING)


def test_a_bare_encoder_is_frozen_with_its_own_weights_and_dynamic_sizes():
    module, sizes = encoder().eval(), {1: Dim("length")}
    shapes = {"src": sizes, "src_key_padding_mask": sizes}
    frozen = fastfx.freeze(module, (X,), {"src_key_padding_mask": PADDING}, dynamic_shapes=shapes)
    original = copy.deepcopy(module)
    nn.init.zeros_(module.layers[0].linear1.weight)
    assert_same_in_each_grad_mode(frozen, original, X[:, :4], src_key_padding_mask=PADDING[:, :4])


def test_weights_keep_their_names_and_the_result_can_be_exported():
    module = build(encoding, encoder)
    simplified = fastfx.simplify(module, (X, PADDING), exact=True)
    assert set(module.state_dict()) - set(simplified.state_dict()) == {"w"}
    assert_same_in_each_grad_mode(simplified, module, X, PADDING)
    program = torch.export.export(simplified, (X, PADDING))
    assert_same(program.module()(X, PADDING), module(X, PADDING))


def with_other_weights(self, x, padding):
    bias = self.part.linear2.bias * 2
    swapped = {"linear2.bias": bias}
    return torch.func.functional_call(self.part, swapped, (x,), {"src_key_padding_mask": padding})


def with_another_setting(self, x, padding):
    self.part.norm_first = True
    y = encoding(self, x, padding)
    self.part.norm_first = False
    return y


@pytest.mark.parametrize("forward", [with_other_weights, with_another_setting])
def test_a_module_that_the_code_changes_is_recorded_as_it_then_is(forward):
    module = build(forward, layer)
    frozen = fastfx.freeze(module, (X, PADDING))
    assert_same(frozen(X, PADDING), module(X, PADDING))


def test_an_encoder_whose_zeros_would_be_lost_is_refused():
    module = build(encoding, lambda: encoder(Scaled))
    with pytest.raises(fastfx.FastfxError, match="enable_nested_tensor=False"):
        fastfx.freeze(module, (X, torch.zeros_like(PADDING)))
    assert_same_in_each_grad_mode(fastfx.freeze(module, (X, None)), module, X, None)


def test_a_part_that_the_fused_path_passes_over_is_refused():
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    module = build(encoding, layer)
    module.part.linear1 = Doubled(16, 32)
    with pytest.raises(fastfx.FastfxError, match="output 0 differs"):
        fastfx.freeze(module, (X, PADDING))
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert_same_in_each_grad_mode(fastfx.freeze(module, (X, PADDING)), module, X, PADDING)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_a_parametrized_weight_still_folds():
    module = build(attending, CASES["attention"][1])
    parametrizations.weight_norm(module.part, "in_proj_weight")
    frozen = saved_and_loaded(fastfx.freeze(module, (X, PADDING)))
    assert not any("original" in name for name in frozen.state_dict())
    assert_same(frozen(X, PADDING), module(X, PADDING))


def test_state_beside_a_nested_tensor_is_checked():
    def forward(self, x, padding):
        self.count += 1
        return encoding(self, x, padding) * self.count

    module = build(forward, encoder)
    module.count = 0
    with pytest.raises(fastfx.FastfxError, match="second call"):
        fastfx.freeze(module, (X, PADDING))
