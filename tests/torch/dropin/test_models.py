"""Real architectures go through PyTorch's compilers with the same code and results, off and on."""

import io
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.graph import GraphLowering
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

REPLACED = ["torch.fx.graph:Graph.create_node", "torch.fx.proxy:TracerBase.create_node"]

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "bert": {"intermediate_size": 16, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "llama": {"intermediate_size": 16, "num_key_value_heads": 1},
}
IDS = torch.arange(12).reshape(2, 6)


class Encoder(nn.Module):
    def __init__(self, name):
        super().__init__()
        config = transformers.AutoConfig.for_model(name, use_cache=False, **SIZES, **CONFIGS[name])
        # With fused attention, PyTorch cannot decompose GPT-2 for a dynamic batch.
        attention = "eager" if name == "gpt2" else "sdpa"
        self.model = transformers.AutoModel.from_config(config, attn_implementation=attention)

    def forward(self, ids):
        return self.model(ids).last_hidden_state


@pytest.fixture(params=CONFIGS)
def model(request):
    torch.manual_seed(0)
    return Encoder(request.param).eval()


def provenance(sources):
    return [(each.name, each.pass_name, provenance(each.from_node)) for each in sources]


def describe(gm):
    """All that tracing records, but for what differs between any two runs."""
    nodes = [
        (
            node.name,
            [user.name for user in node.users],
            list(node.meta),
            [str(node.meta.get(key)) for key in ("stack_trace", "nn_module_stack", "torch_fn")],
            provenance(node.meta.get("from_node", ())),
        )
        for node in gm.graph.nodes
    ]
    readable = gm.print_readable(print_output=False, include_stride=True)
    # In torch 2.14 stack traces name generated files, which are numbered through the process.
    return gm.code, *(re.sub(r"(<eval_with_key>)\.\d+", r"\1", str(x)) for x in (readable, nodes))


def load(file):
    return torch.export.load(io.BytesIO(file.getvalue()))


def train_step(model, **options):
    torch.compiler.reset()
    model.zero_grad()
    output = torch.compile(model, fullgraph=True, **options)(IDS)
    (output * torch.arange(16)).sum().backward()
    return output.tolist(), [p.grad.tolist() for p in model.parameters() if p.grad is not None]


def test_make_fx(off_and_on, model):
    def trace():
        gm = make_fx(model, record_stack_traces=True, _error_on_data_dependent_ops=False)(IDS)
        return describe(gm), gm(IDS).tolist()

    stock, fast = off_and_on(trace)
    assert stock == fast


def test_export_decompose_save_and_load(off_and_on, model):
    longer, files = torch.arange(27).reshape(3, 9), []

    def export():
        shapes = [{0: Dim("batch", max=8), 1: Dim("length", max=32)}]
        exported = torch.export.export(model, (IDS,), dynamic_shapes=shapes)
        decomposed = exported.run_decompositions()
        files.append(io.BytesIO())
        torch.export.save(decomposed, files[-1])
        loaded = load(files[0])
        programs = [describe(each.graph_module) for each in (exported, decomposed, loaded)]
        return programs, loaded.module()(longer).tolist()

    stock, fast = off_and_on(export)
    assert stock == fast
    assert b"fastfx" not in files[1].getvalue()
    assert load(files[1]).module()(longer).tolist() == stock[1]


def test_aot_eager(off_and_on, model):
    def compiled():
        graphs = []

        def record(gm, _inputs):
            graphs.append(describe(gm))
            return gm

        def backend(gm, inputs):
            return aot_autograd(fw_compiler=record, bw_compiler=record)(record(gm, inputs), inputs)

        results = train_step(model, backend=backend), train_step(model, backend="aot_eager")
        assert len(graphs) == 3
        return graphs, results

    stock, fast = off_and_on(compiled)
    assert stock == fast


def test_inductor(off_and_on, model):
    def compiled():
        sources = []
        with (
            mock.patch.object(GraphLowering, "save_output_code", sources.append),
            torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            results = train_step(model)
        assert len(sources) == 2
        return [re.sub(r"# AOT ID: .*", "", source) for source in sources], results

    stock, fast = off_and_on(compiled)
    assert stock == fast


def test_inductors_caches_still_hit(off_and_on):
    def hits():
        torch.compiler.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        result = torch.compile(lambda x: (x * 2).sum(0))(torch.ones(2, 3))
        return result.tolist(), counters["inductor"]["fxgraph_cache_hit"]

    stock, fast = off_and_on(hits)
    assert fast == (stock[0], 1)
