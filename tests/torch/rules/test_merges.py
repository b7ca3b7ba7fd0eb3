"""Batch norms, scales, biases and adapters: what merges, and what is declined and why."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastfx
from tests.torch.helpers import model
from tests.torch.rules.helpers import calls, in_form, simplified, trained

FORMS = ["exported", "decomposed"]
PRODUCTS = {"linear", "mm", "addmm", "matmul", "conv1d", "conv2d", "convolution", "embedding"}


def declined(result):
    return "\n".join(result.report.rules.declined.values())


@pytest.mark.parametrize("form", ["module", "traced", *FORMS])
def test_batch_norm_merges_into_convolutions(form):
    net = nn.Sequential(
        *(nn.Conv2d(4, 4, 3, padding="same", bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.ConvTranspose2d(4, 6, 2, stride=2, groups=2), nn.BatchNorm2d(6, affine=False)),
        nn.Dropout2d(),
    )
    before = copy.deepcopy(trained(net).state_dict())
    result = simplified(form, net, torch.randn(2, 4, 5, 5))
    assert len(calls(result)) == 3
    assert result.report.rules.uses["batch_norm_after"] == 2
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_batch_norm_merges_into_a_linear_layer_from_both_sides(form):
    net = trained(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 4), nn.BatchNorm1d(4)))
    assert len(calls(simplified(form, net, torch.randn(5, 3)))) == 1


def test_batch_norm_over_another_dimension_stays():
    net, x = trained(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), torch.randn(2, 4, 4)
    assert "another dimension" in declined(simplified("exported", net, x))
    assert "give example inputs" in declined(simplified("traced", net, x))


@pytest.mark.parametrize("form", ["traced", *FORMS])
def test_batch_norm_in_training_stays(form):
    net = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
    assert not simplified(form, net, torch.randn(2, 2, 3, 3)).report.rules


@pytest.mark.parametrize("form", FORMS)
def test_scales_and_biases_merge_with_dynamic_shapes(form):
    def forward(self, x):
        return ((x * self.before) @ self.w + self.b) / 4 * self.after - 1

    vectors = {"before": torch.randn(3), "b": torch.randn(5), "after": torch.randn(1, 1, 5)}
    net = model(forward, w=torch.randn(3, 5), **vectors)
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
    result = fastfx.simplify(in_form(form, net, torch.randn(2, 4, 3), dynamic_shapes=sizes))
    assert [name for name in calls(result) if name in PRODUCTS | {"add", "div", "sub"}] in (
        ["linear"],
        ["addmm"],
    )
    for x in torch.randn(7, 1, 3), torch.randn(0, 2, 3):
        torch.testing.assert_close(result.module()(x), net(x))


@pytest.mark.parametrize("shape", [(2, 4, 3), (2, 3, 4, 3)])
@torch.no_grad()
def test_a_layer_on_a_transposed_input_merges_after_decomposition(shape):
    def forward(self, x):
        x = x.transpose(0, 1)
        return (self.base(x) + self.up(self.down(x)) * 2) * self.scale - 1

    layers = {"base": nn.Linear(3, 5), "down": nn.Linear(3, 2, False), "up": nn.Linear(2, 5)}
    net = model(forward, scale=torch.rand(5), **layers).requires_grad_(False)
    assert "bmm" in calls(in_form("decomposed", net, torch.randn(shape)))
    left = calls(simplified("decomposed", net, torch.randn(shape)))
    assert [name for name in left if name in PRODUCTS | {"bmm", "add", "mul"}] == ["bmm", "add"]


def test_a_merge_inside_a_no_grad_region():
    def forward(self, x):
        with torch.no_grad():
            y = self.net(x * 1)
        return self.net[1](y)

    net = model(forward, net=trained(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))))
    x = torch.randn(1, 2, 3, 3, requires_grad=True)
    result = fastfx.simplify(torch.export.export(net, (x,)))
    assert result.report.rules.uses["batch_norm_after"] == 1
    assert calls(result).count("batch_norm") == 1
    torch.testing.assert_close(result.module()(x), net(x))
    assert torch.autograd.grad(result.module()(x).sum(), x, allow_unused=True) == (None,)


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_a_large_shared_weight_is_not_doubled(form):
    def forward(self, x):
        return F.linear(F.linear(x, self.w).sin(), self.w) * 3

    net, x = model(forward, w=nn.Parameter(torch.randn(64, 64) / 8)), torch.randn(2, 64)
    result = simplified(form, net, x, size_limit=1000)
    assert calls(result) == ["linear", "sin", "linear", "mul"]
    assert "computed on every call" in declined(result)
    assert calls(simplified(form, net, x, size_limit=1 << 30)) == ["linear", "sin", "linear"]


@pytest.mark.parametrize(
    ("weight", "scale", "reason"),
    [
        (1000, 1000, "overflow"),
        (1e-3, 1e-4, "underflow"),
        (1, torch.inf, "not finite"),
        (1, 3, None),
    ],
)
def test_half_precision_weights_must_keep_their_range(weight, scale, reason):
    net = model(lambda self, x: x @ self.w * scale, w=torch.full((2, 2), weight).half())
    result = simplified("exported", net, torch.full((1, 2), 0.01).half(), tolerance=1e-2)
    assert reason in declined(result) if reason else calls(result) == ["matmul"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: (x * 0.1 * 10).long(),
        lambda self, x: F.conv2d(x, self.window) / 25 == 1,
        lambda self, x: (F.conv2d(x, self.window) / 25).flatten().sub(x[0, 0, 0, 0]).abs() > 0,
        lambda self, x: (x * 0.1 * 10).exp().floor_(),
        lambda self, x: torch.div((x * 0.1 * 10).split(2, 2)[1], 1, rounding_mode="floor"),
        lambda self, x: self.norm(F.conv2d(x, self.window)).relu().sign(),
    ],
)
def test_a_merge_whose_result_is_rounded_or_compared_is_declined(forward):
    net = model(forward, window=torch.ones(1, 1, 5, 5), norm=nn.BatchNorm2d(1)).eval()
    assert "rounded or compared" in declined(simplified("exported", net, torch.ones(1, 1, 6, 6)))


@pytest.mark.parametrize(
    ("form", "after"),
    [
        ("exported", lambda self, y: F.conv2d(y, self.conv.weight) > 0),
        ("exported", lambda self, y: y + (torch.ones_like(y) > 0)),
        ("traced", lambda self, y: y.double().view(y.size(0) // 2, -1) * (y.shape[1] > 1)),
        ("decomposed", lambda self, y: F.prelu(y, self.norm.weight)),
    ],
)
def test_a_step_that_the_last_bits_do_not_move_stops_no_merge(form, after):
    def forward(self, x):
        return after(self, self.norm(self.conv(x)))

    net = trained(model(forward, conv=nn.Conv2d(2, 2, 1), norm=nn.BatchNorm2d(2)))
    assert "batch_norm_after" in simplified(form, net, torch.randn(2, 2, 3, 3)).report.rules.uses


def test_batch_norm_merges_through_flattened_rows():
    def forward(self, x):
        return self.norm(self.layer(x).flatten(0, 1))

    net = trained(model(forward, layer=nn.Linear(2, 3), norm=nn.BatchNorm1d(3)))
    assert calls(simplified("exported", net, torch.randn(2, 3, 2))) == ["linear", "flatten"]


def test_a_literal_tensor_is_a_constant():
    net = model(lambda self, x: self.layer(x) * torch.tensor([2.0, 3.0]), layer=nn.Linear(2, 2))
    assert calls(simplified("exported", net, torch.randn(3, 2))) == ["linear"]


def test_a_bias_that_rounds_stays():
    net = model(lambda self, x: self.layer(x) + 12582912.0 - 12582912.0, layer=nn.Linear(2, 2))
    assert "rounds the result" in declined(simplified("exported", net, torch.randn(3, 2)))


@pytest.mark.parametrize(
    "weight",
    [
        lambda self: self.codes.float() * 0.01,
        lambda self: torch.fake_quantize_per_tensor_affine(self.w, 0.1, 0, -8, 7),
    ],
)
def test_quantized_weights_stay(weight):
    codes = torch.randint(-100, 100, (4, 4), dtype=torch.int8)
    net = model(lambda self, x: F.linear(x, weight(self)) * 3, codes=codes, w=torch.randn(4, 4))
    assert "quantized" in declined(simplified("exported", net, torch.randn(2, 4)))


def test_skipped_nodes_and_rules_stay():
    net = trained(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Dropout()))
    x = torch.randn(1, 2, 3, 3)
    for options in {"skip": lambda n: "norm" in n.name}, {"skip_rules": ["batch_norm_after"]}:
        assert calls(simplified("exported", net, x, **options)) == ["conv2d", "batch_norm"]
    assert calls(simplified("traced", net, x, exact=True, tolerance=0)) == ["0", "1"]
    with pytest.raises(ValueError, match="no built-in PyTorch rule is named 'lore'"):
        fastfx.simplify(net, skip_rules=["lore"])


class Mixed(nn.Module):
    """Each kind of layer that peft adapts."""

    def __init__(self):
        super().__init__()
        from transformers.pytorch_utils import Conv1D

        self.table, self.linear, self.gpt = nn.Embedding(10, 8), nn.Linear(8, 6), Conv1D(6, 6)
        self.conv = nn.Conv2d(1, 2, 3, stride=2, padding=1)

    def forward(self, ids):
        return self.conv(self.gpt(self.linear(self.table(ids)).sin()).sin()[:, None])


def adapted(dtype=torch.float32, targets=("table", "linear", "gpt", "conv"), count=1, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2,
        lora_alpha=3,
        lora_dropout=0.1,
        target_modules=targets,
        init_lora_weights=False,
        **options,
    )
    net = peft.get_peft_model(Mixed().to(dtype), config)
    if count > 1:
        net.add_adapter("second", config)
        net.base_model.set_adapter(["default", "second"])
    return net.eval(), torch.randint(10, (2, 5))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"count": 2},
        {"dtype": torch.bfloat16, "count": 2},
        {"use_dora": True, "targets": ["linear", "conv"]},
        {"lora_bias": True, "targets": ["linear", "conv"]},
    ],
    ids=["plain", "two", "bfloat16", "dora", "bias"],
)
def test_adapters_merge(form, options):
    result = simplified(form, *adapted(**options), tolerance=0.3 if "dtype" in options else 1e-4)
    assert sum(name in PRODUCTS for name in calls(result)) == 4, result.report
    assert {"add", "mul", "to", "_to_copy"}.isdisjoint(calls(result))


def test_an_update_that_half_precision_would_lose_stays():
    net, ids = adapted(torch.bfloat16, targets=["linear"])
    net.base_model.model.linear.lora_B.default.weight.data *= 1e-3
    result = simplified("exported", net, ids, tolerance=1e-2)
    assert "would lose the update" in declined(result)
    assert calls(result).count("linear") == 3
