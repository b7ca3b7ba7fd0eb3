"""Rewrite rules on torch.fx graphs, and the calls of models that `simplify` has merged."""

import copy
import inspect
import time
from collections import Counter
from functools import partial

import pytest
import torch
from torch import fx
from torch._guards import TracingContext, tracing
from torch._inductor import pattern_matcher as inductor
from torch._inductor.virtualized import V
from torch.nn.utils.fusion import fuse_conv_bn_eval

import fastfx
from fastfx.passes import rewrite
from fastfx.rewrite import Rule
from perf.rule_graphs import IDENTITIES, SHAPE, Calling, aten, tempting_graph

RULES = [Rule(*pair) for pair in IDENTITIES]
NODES = 50_000
CALLS = 5


def on_aten(function):
    """Return a function of tensors, as Inductor traces them."""
    if len(inspect.signature(function).parameters) == 2:
        return lambda a: function(aten, a)
    return lambda a, b: function(aten, a, b)


def inductors_pass(size):
    graph, patterns = fx.GraphModule({}, tempting_graph(size)).graph, inductor.PatternMatcherPass()
    mode = next(iter(graph.nodes)).meta["val"].fake_mode
    trace = partial(inductor.fwd_only, get_decomp_fn=dict)
    for pattern, replacement in IDENTITIES:
        with mode:
            inputs = [torch.empty(SHAPE) for _ in range(pattern.__code__.co_argcount - 1)]
            inductor.register_replacement(
                on_aten(pattern), on_aten(replacement), inputs, trace, patterns
            )

    def work():
        with V.set_fake_mode(mode), tracing(TracingContext(mode)):
            patterns.apply(graph)
        return graph

    return work


def inductors_handlers(size):
    """The quickest use of that matcher: handlers that edit the graph, and compute no metadata."""
    graph, patterns = fx.GraphModule({}, tempting_graph(size)).graph, inductor.PatternMatcherPass()
    adding = Calling(lambda target, *args: graph.call_function(target, args))

    def handle(replacement, match, **operands):
        root = match.output_node()
        with graph.inserting_before(root):
            new = replacement(adding, **operands)
        new.meta.update(root.meta)
        root.replace_all_uses_with(new)
        match.erase_nodes()

    for pattern, replacement in IDENTITIES:
        operands = map(inductor.KeywordArg, list(inspect.signature(pattern).parameters)[1:])
        calls = pattern(Calling(inductor.CallFunction), *operands)
        inductor.register_graph_pattern(calls, pass_dict=patterns)(partial(handle, replacement))
    return lambda: patterns.apply(graph) and graph


def our_pass(size):
    graph = tempting_graph(size)
    return lambda: rewrite(graph, RULES) and graph


def operators(graph):
    return Counter(node.target for node in graph.nodes)


PEERS = {
    "Inductor's register_replacement": inductors_pass,
    "Inductor's matcher, with handlers by hand": inductors_handlers,
}


@pytest.mark.parametrize("peer", PEERS)
def test_rules(race, peer):
    sides = partial(PEERS[peer], NODES), partial(our_pass, NODES)
    label = f"{len(RULES)} rules on {NODES:,} torch.fx nodes"
    race(label, peer, *sides, digest=operators, rounds=1)


def test_time_in_proportion(benchmark, record):
    """A ratio of 1 means that a million nodes take as long as a hundred graphs of 10,000."""

    def seconds(size):
        work = our_pass(size)
        start = time.process_time()
        work()
        return time.process_time() - start

    small = min(seconds(10_000) for _ in range(5))
    large = benchmark.pedantic(seconds, (1_000_000,), rounds=1)
    label = f"{len(RULES)} rules on 1,000,000 torch.fx nodes"
    record(label=label, peer="100 times 10,000 nodes", peer_seconds=100 * small, seconds=large)


def resnet_50():
    from transformers import ResNetConfig, ResNetModel
    from transformers.models.resnet.modeling_resnet import ResNetConvLayer, ResNetShortCut

    model = ResNetModel(ResNetConfig()).eval()
    fused = copy.deepcopy(model)
    for part in fused.modules():
        if isinstance(part, ResNetConvLayer | ResNetShortCut):
            part.convolution = fuse_conv_bn_eval(part.convolution, part.normalization)
            part.normalization = torch.nn.Identity()
    return model, fused, torch.randn(1, 3, 224, 224)


def llama_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}
    base = LlamaModel(LlamaConfig(**sizes, num_attention_heads=8, vocab_size=1000, use_cache=False))
    adapters = LoraConfig(
        r=16, lora_dropout=0.1, target_modules="all-linear", init_lora_weights=False
    )
    model = get_peft_model(base, adapters).eval()
    return model, copy.deepcopy(model).merge_and_unload(), torch.randint(1000, (1, 32))


MODELS = {
    "ResNet-50": (resnet_50, "fuse_conv_bn_eval"),
    "Llama with LoRA": (llama_with_lora, "merge_and_unload"),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_calls_after_simplify(race, name):
    torch.manual_seed(0)
    build, peer = MODELS[name]
    model, merged, x = build()
    simplified = fastfx.simplify(model, (x,))
    expected = model(x).last_hidden_state

    def side(module):
        module(x)
        return lambda: [module(x) for _ in range(CALLS)][-1]

    def is_right(result):
        torch.testing.assert_close(result.last_hidden_state, expected, rtol=1e-3, atol=1e-3)

    sides = partial(side, merged), partial(side, simplified)
    race(f"calls of a simplified {name}", peer, *sides, digest=is_right, rounds=7)
