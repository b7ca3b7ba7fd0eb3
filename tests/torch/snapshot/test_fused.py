"""PyTorch's transformer modules, frozen with examples, take the paths that the originals take."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel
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


def hooked():
    part = layer()
    part.self_attn.register_forward_hook(lambda _, given, result: (result[0] * 2, None))
    return part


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
    "hook": (encoding, hooked),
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


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def with_own_part():
    part = layer()
    part.linear1 = Doubled(16, 32)
    return part


def parametrized():
    return parametrizations.weight_norm(CASES["attention"][1](), "in_proj_weight")


@pytest.mark.parametrize(
    "case",
    [
        (with_other_weights, layer),
        (with_another_setting, layer),
        (encoding, with_own_part),
        (attending, parametrized),
    ],
)
def test_a_module_that_cannot_stay_a_call_needs_its_fused_path_off(case):
    module = build(*case)
    with pytest.raises(fastfx.FastfxError, match=r"set_fastpath_enabled\(False\)"):
        fastfx.freeze(module, (X, PADDING))
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        frozen = saved_and_loaded(fastfx.freeze(module, (X, PADDING)))
        assert_same_in_each_grad_mode(frozen, module, X, PADDING)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@torch.no_grad()
def test_simplify_takes_such_a_module_if_only_the_rounding_differs():
    module = build(attending, parametrized)
    torch.testing.assert_close(
        fastfx.simplify(module, (X, PADDING))(X, PADDING), module(X, PADDING)
    )
    with pytest.raises(fastfx.FastfxError, match=r"fused path .* output 0 differs"):
        fastfx.simplify(build(encoding, with_own_part), (X, PADDING))


def test_an_encoder_whose_zeros_would_be_lost_is_refused():
    module = build(encoding, lambda: encoder(Scaled))
    with pytest.raises(fastfx.FastfxError, match="enable_nested_tensor=False"):
        fastfx.freeze(module, (X, torch.zeros_like(PADDING)))
    assert_same_in_each_grad_mode(fastfx.freeze(module, (X, None)), module, X, None)


def test_state_beside_a_nested_tensor_is_checked():
    def forward(self, x, padding):
        self.count += 1
        return encoding(self, x, padding) * self.count

    module = build(forward, encoder)
    module.count = 0
    with pytest.raises(fastfx.FastfxError, match="second call"):
        fastfx.freeze(module, (X, PADDING))


def in_and_out_of_a_region(self, x, padding):
    with torch.inference_mode():
        x = encoding(self, x, padding)
    return encoding(self, x.clone(), padding)


def through_a_list(self, x, padding):
    return self.part[0](x @ self.w.exp(), src_key_padding_mask=padding)


def tied():
    part = encoder()
    part.layers[1] = part.layers[0]
    return part


@pytest.mark.parametrize(
    "case",
    [
        (encoding, tied),
        (in_and_out_of_a_region, layer),
        (through_a_list, lambda: [layer().eval()]),
        (encoding, lambda: fastfx.fold_constants(layer())),
    ],
)
def test_a_module_stays_a_call_however_it_is_held(case):
    module = build(*case)
    frozen = fastfx.freeze(module, (X, PADDING))
    safetensors = pytest.importorskip("safetensors.torch")
    frozen.load_state_dict(safetensors.load(safetensors.save(frozen.state_dict())))
    assert_same_in_each_grad_mode(frozen, module, X, PADDING)


def test_only_the_models_own_code_constrains_sizes():
    def forward(self, x):
        y = self.part(x)
        return y * 2 if x.size(1) == 1 else y

    module = build(forward, layer)
    frozen = fastfx.freeze(module, (X,), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    assert_same_in_each_grad_mode(frozen, module, X[:1])
    with pytest.raises(AssertionError, match=r"x\.size\(1\)"):
        frozen(X[:, :1])


@pytest.mark.parametrize("region", [torch.enable_grad, lambda: sdpa_kernel(SDPBackend.MATH)])
def test_a_region_that_export_drops_is_refused_if_it_changes_bits(region):
    def forward(self, x):
        with region():
            return self.part(x)

    with pytest.raises(fastfx.FastfxError, match="a setting that its code makes"):
        fastfx.freeze(build(forward, layer), (X,))
    module = build(forward, nn.Tanh)
    assert torch.equal(fastfx.freeze(module, (X,))(X), module(X))


def test_another_kernel_for_attention_is_refused_whatever_the_examples_hold():
    def forward(self, x):
        with sdpa_kernel(SDPBackend.MATH):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    with pytest.raises(fastfx.FastfxError, match="a setting that its code makes"):
        fastfx.freeze(model(forward), (torch.zeros(1, 2, 5, 16),))
