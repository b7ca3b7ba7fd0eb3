"""The time of each call, folded against unfolded, on models that have real work to fold."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

import fastfx

CALLS = 20
# These calls are bound by memory, whose speed on a shared machine swings by a fifth between rounds.
ROUNDS = 10


def weight_normalized():
    """The residual stack of a streaming vocoder, on a short chunk."""
    layers = [(weight_norm(nn.Conv1d(256, 256, 7, padding=3)), nn.LeakyReLU(0.1)) for _ in range(6)]
    return nn.Sequential(*(layer for pair in layers for layer in pair)), torch.randn(1, 256, 32)


class LowRankLinear(nn.Linear):
    def __init__(self, width, rank):
        super().__init__(width, width)
        self.down = nn.Parameter(torch.randn(rank, width) / width)
        self.up = nn.Parameter(torch.randn(width, rank) / rank)

    def forward(self, x):
        return F.linear(x, self.weight + self.up @ self.down * 0.5, self.bias)


def low_rank_update():
    return nn.Sequential(*(LowRankLinear(1024, 16) for _ in range(4))), torch.randn(8, 1024)


class WindowAttention(nn.Module):
    """Attention in a square window, with a bias that a small network makes from each offset."""

    def __init__(self, width, heads, side):
        super().__init__()
        self.heads, self.tokens = heads, side * side
        self.project = nn.Linear(width, 3 * width)
        self.bias = nn.Sequential(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, heads))
        steps, cells = torch.arange(1 - side, side), torch.arange(side)
        self.register_buffer("offsets", torch.cartesian_prod(steps, steps) / side)
        places = torch.cartesian_prod(cells, cells)
        rows, columns = (places[:, None] - places[None] + side - 1).unbind(-1)
        self.register_buffer("index", rows * (2 * side - 1) + columns)

    def forward(self, x):
        bias = 16 * self.bias(self.offsets)[self.index].permute(2, 0, 1).contiguous().sigmoid()
        parts = self.project(x).view(-1, self.tokens, 3, self.heads, 32).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(parts[0], parts[1], parts[2], attn_mask=bias)
        return x + mixed.transpose(1, 2).flatten(2)


def relative_position_bias():
    return nn.Sequential(*(WindowAttention(256, 8, 8) for _ in range(4))), torch.randn(1, 64, 256)


MODELS = {
    "weight-normalized convolutions": weight_normalized,
    "low-rank update": low_rank_update,
    "relative position bias": relative_position_bias,
}
FOLDERS = {
    "fold_constants": fastfx.fold_constants,
    "trusting versions": lambda model: fastfx.fold_constants(model, trust_versions=True),
    "freeze": fastfx.freeze,
    "the backend": lambda model: torch.compile(model, backend="fastfx"),
}


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_inference(race, name, folder):
    def side(prepare):
        def setup():
            torch.manual_seed(0)
            torch.compiler.reset()
            model, x = MODELS[name]()
            model = prepare(model.eval())
            model(x)
            return lambda: [model(x) for _ in range(CALLS)][-1]

        return setup

    sides = side(lambda model: model), side(FOLDERS[folder])
    race(
        f"{name}, {folder}", "the unfolded model", *sides, digest=torch.Tensor.tolist, rounds=ROUNDS
    )
