"""Real architectures fold bit for bit, and at least as far as with PyTorch's own folders."""

import copy

import pytest
import torch
from torch import fx, nn
from torch._inductor.constant_folding import constant_fold
from torch.fx.experimental.const_fold import split_const_subgraphs

import fastfx
from tests.torch.helpers import assert_same, compute_nodes

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}


def architecture(name):
    if name == "Bert":
        return transformers.BertModel(transformers.BertConfig(intermediate_size=64, **SIZES))
    if name == "GPT2":
        return transformers.GPT2Model(transformers.GPT2Config(use_cache=False, **SIZES))
    config = transformers.LlamaConfig(intermediate_size=64, use_cache=False, **SIZES)
    return transformers.LlamaModel(config)


def fewest_left_by_pytorch(module):
    by_inductor = copy.deepcopy(module)
    constant_fold(by_inductor)
    return min(map(compute_nodes, (by_inductor, split_const_subgraphs(copy.deepcopy(module)))))


@pytest.mark.parametrize("name", ["Bert", "GPT2", "Llama"])
@torch.no_grad()
def test_exported_transformers(name):
    ids = torch.randint(64, (1, 8))
    exported = torch.export.export(architecture(name).eval(), (ids,))
    for program in (exported, exported.run_decompositions()):
        module, folded = program.module(), fastfx.fold_constants(program)
        frozen = fastfx.freeze(program).module()
        assert_same((folded(ids), frozen(ids)), (module(ids), module(ids)))
        assert folded.state_dict().keys() == program.state_dict.keys()
        assert max(map(compute_nodes, (folded, frozen))) <= fewest_left_by_pytorch(module)


class _StandardizedConv(nn.Conv2d):
    def forward(self, x):
        centered = self.weight - self.weight.mean(dim=(1, 2, 3), keepdim=True)
        return self._conv_forward(x, centered / (centered.std() + 1e-5), self.bias)


@torch.no_grad()
def test_a_traced_conv_net():
    blocks = [(_StandardizedConv(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True)) for _ in range(2)]
    net = nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten()).eval()
    traced, x = fx.symbolic_trace(net), torch.randn(2, 3, 8, 8)
    by_pytorch = compute_nodes(split_const_subgraphs(copy.deepcopy(traced)))
    for folded in (fastfx.fold_constants(traced), fastfx.fold_constants(net), fastfx.freeze(net)):
        assert_same(folded(x), net(x))
        assert 7 == compute_nodes(folded) <= by_pytorch
