"""The time to fold, against PyTorch's two folders, on a synthetic graph and on a real one."""

import functools
from functools import partial

import pytest
import torch
from torch._inductor.constant_folding import constant_fold
from torch.fx.experimental.const_fold import split_const_subgraphs

import fastfx
from perf.graphs import llama, weighted
from perf.setups import on, then_called

SIZE = 10_000
X = torch.linspace(-1, 1, 16).reshape(4, 4)

pytestmark = pytest.mark.filterwarnings("ignore")


def by_splitting(module):
    folded = split_const_subgraphs(module)
    folded.run_folding()
    return folded


def by_inductor(module):
    constant_fold(module)
    return module


PEERS = {"split_const_subgraphs": by_splitting, "Inductor's constant_fold": by_inductor}


@functools.cache
def exported_llama():
    model, ids = llama(8)
    return torch.export.export(model, (ids,)).run_decompositions(), ids


@pytest.mark.parametrize("peer", PEERS)
def test_fold(race, peer):
    build = partial(weighted, SIZE)
    sides = (on(build, then_called(fold, X)) for fold in (PEERS[peer], fastfx.fold_constants))
    race("fold 10,000 nodes", peer, *sides, digest=lambda folded: folded(X).tolist())


@pytest.mark.parametrize("peer", PEERS)
@torch.no_grad()
def test_fold_llama(race, peer):
    program, ids = exported_llama()
    sides = (
        on(program.module, then_called(fold, ids)) for fold in (PEERS[peer], fastfx.fold_constants)
    )
    race("fold an exported 8-layer Llama", peer, *sides, digest=lambda m: m(ids)[0].tolist())


def test_later_calls(race):
    def five_calls(folded):
        return [folded(X) for _ in range(5)][-1]

    def warmed(fold):
        folded = fold(weighted(SIZE))
        five_calls(folded)
        return folded

    sides = (on(partial(warmed, fold), five_calls) for fold in (by_inductor, fastfx.fold_constants))
    race("later calls", "Inductor's constant_fold", *sides, digest=torch.Tensor.tolist)
