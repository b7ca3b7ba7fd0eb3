"""Export a Llama with the switch off and on. Then fold one, beside PyTorch's two folders."""

import argparse
import gc
import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable

import torch
from torch import fx, nn
from torch._inductor.constant_folding import constant_fold
from torch.fx.experimental.const_fold import split_const_subgraphs
from transformers import LlamaConfig, LlamaModel

import fastfx

ROUNDS = 3


def by_splitting(module: fx.GraphModule) -> nn.Module:
    folded = split_const_subgraphs(module)
    folded.run_folding()
    return folded


def by_inductor(module: fx.GraphModule) -> nn.Module:
    constant_fold(module)
    return module


FOLDERS: dict[str, Callable[[fx.GraphModule], nn.Module]] = {
    "fastfx.fold_constants": fastfx.fold_constants,
    "torch split_const_subgraphs": by_splitting,
    "Inductor constant_fold": by_inductor,
}


def llama(layers: int) -> nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=1024,
        use_cache=False,
    )
    return LlamaModel(config).eval()


def best_of(
    fold: Callable[[fx.GraphModule], nn.Module],
    program: torch.export.ExportedProgram,
    ids: torch.Tensor,
) -> tuple[float, nn.Module]:
    """Return a folder's best time up to its result's first call, and that result."""
    times = []
    for _ in range(ROUNDS):
        module = program.module()
        gc.collect()
        start = time.perf_counter()
        folded = fold(module)
        folded(ids)
        times.append(time.perf_counter() - start)
    return min(times), folded


def compute_nodes(module: nn.Module) -> int:
    return sum(node.op.startswith("call") for node in module.graph.nodes)


def race_an_export(layers: int) -> bool:
    """Print the time of a cold export with the switch off and on, and tell if they agree."""
    print(
        f"Exporting a narrow Llama of {layers} layers with torch {torch.__version__}...", flush=True
    )
    command = [sys.executable, "-m", "perf.jobs", "decompose", f"llama-{layers}"]
    figures = json.loads(subprocess.check_output(command).splitlines()[-1])
    off, on = figures["peer_seconds"], figures["seconds"]
    verdict = "identical" if figures["identical"] else "DIFFERENT"
    print(f"Export, decomposition and first call take {off:.2f} s with the switch off")
    print(f"and {on:.2f} s with it on: {off / on:.1f}x, and the programs are {verdict}.\n")
    return bool(figures["identical"])


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    layers = parser.parse_args().layers
    warnings.simplefilter("ignore")

    is_identical = race_an_export(layers)
    print("Folding an exported Llama, up to the first call...", flush=True)
    model, ids = llama(layers), torch.randint(1024, (1, 32))
    program = torch.export.export(model, (ids,)).run_decompositions()
    original = program.module()
    expected = original(ids)[0]
    print(f"It has {compute_nodes(original):,} compute nodes.\n")

    results = {name: best_of(fold, program, ids) for name, fold in FOLDERS.items()}
    our_seconds, ours = results["fastfx.fold_constants"]
    print(f"{'':28}{'time':>10}{'vs fastfx':>11}{'nodes left':>12}  output")
    for name, (seconds, folded) in results.items():
        is_equal = torch.equal(folded(ids)[0], expected)
        print(
            f"{name:28}{seconds * 1e3:7.1f} ms{seconds / our_seconds:10.1f}x"
            f"{compute_nodes(folded):12,}  {'bit-equal' if is_equal else 'DIFFERENT'}"
        )
    print(f"\n{ours.report}\n")

    holds = torch.equal(ours(ids)[0], expected)
    for tensor in (*ours.parameters(), *ours.buffers()):
        tensor.data.mul_(0.5)
    follows = torch.equal(ours(ids)[0], program.module()(ids)[0])
    print(f"After halving every weight through .data: {'bit-equal' if follows else 'DIFFERENT'}")
    return 0 if is_identical and holds and follows else 1


if __name__ == "__main__":
    sys.exit(main())
