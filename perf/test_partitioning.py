"""torch.fx's partitioner, splitter, sorts and matcher, with the switch off and on."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch import fx  # noqa: E402
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner  # noqa: E402
from torch.fx.passes.operator_support import create_op_support  # noqa: E402
from torch.fx.passes.split_module import split_module  # noqa: E402
from torch.fx.passes.tools_common import legalize_graph, stable_topological_sort  # noqa: E402

import fastfx  # noqa: E402
from perf.graphs import MUL, NEG, SIN, TANH, llama, residual  # noqa: E402
from perf.setups import on, then_called  # noqa: E402

SIZE = 10_000
X = torch.linspace(-1, 1, 16).reshape(4, 4)


def partitioner(module, unsupported=(SIN,), **options):
    support = create_op_support(
        lambda _, n: n.op == "call_function" and n.target not in unsupported
    )
    return CapabilityBasedPartitioner(module, support, True, **options)


def propose(module, **options):
    return partitioner(module, **options).propose_partitions()


def listed(partitions):
    return [(p.id, [node.name for node in p.nodes]) for p in partitions]


def all_code(module):
    return [each.code for each in module.modules() if isinstance(each, fx.GraphModule)]


@pytest.mark.parametrize("vertical", [False, True])
def test_propose_partitions(race, vertical):
    label = f"propose_partitions{', vertical only' * vertical}, 1,000 nodes"
    work = partial(propose, skip_horizontal_fusion=vertical)
    race(label, "torch.fx", on(partial(residual, 1000), work), digest=listed, rounds=2)


def test_twenty_times_the_nodes(race):
    """A ratio above 1 means that fastfx does the larger graph sooner."""

    def extra_partitions(module):
        return len(propose(module)) - len(module.graph.nodes) // 8

    def installed(module):
        with fastfx.install():
            return extra_partitions(module)

    small = on(partial(residual, 1000), extra_partitions)
    large = on(partial(residual, 20_000), installed)
    label = "propose_partitions, 20,000 nodes"
    race(label, "torch.fx on 1,000 nodes", small, large, rounds=2)


@pytest.mark.parametrize(
    ("shape", "size", "unsupported"), [("251 partitions", 2000, (SIN,)), ("1 partition", SIZE, ())]
)
def test_fuse_partitions(race, shape, size, unsupported):
    def proposed():
        # PyTorch would take minutes to propose them, and would find the same.
        with fastfx.install():
            ready = partitioner(residual(size), unsupported)
            return partial(then_called(ready.fuse_partitions, X), ready.propose_partitions())

    race(f"fuse_partitions, {shape}", "torch.fx", proposed, digest=all_code)


def test_llama_partitioned_fused_and_run(race):
    pytest.importorskip("transformers")
    model, ids = llama(32)
    program = torch.export.export(model, (ids,))
    expected = model(ids).last_hidden_state
    attention = (torch.ops.aten.scaled_dot_product_attention.default,)

    def work(module):
        fused = partitioner(module, attention).partition_and_fuse()
        return fused, fused(ids).last_hidden_state

    def digest(result):
        fused, output = result
        assert torch.equal(output, expected)
        assert sum(name.startswith("fused_") for name, _ in fused.named_children()) == 33
        return all_code(fused)

    label = "partition, fuse and run a 32-layer Llama"
    race(label, "torch.fx", on(program.module, work), digest=digest, rounds=1)


def test_split_module(race):
    def split(module):
        part = {node: index * 8 // (SIZE + 2) for index, node in enumerate(module.graph.nodes)}
        return split_module(module, module, part.__getitem__)

    race(
        "split_module",
        "torch.fx",
        on(partial(residual, SIZE), then_called(split, X)),
        digest=all_code,
    )


@pytest.mark.parametrize("sort", [stable_topological_sort, legalize_graph])
def test_sorting(race, sort):
    race(
        sort.__name__,
        "torch.fx",
        on(partial(residual, SIZE), then_called(sort, X)),
        digest=all_code,
    )


def test_replace_pattern(race):
    def replace(module):
        fx.replace_pattern(module, lambda a: TANH(MUL(a, 2)), lambda a: NEG(a))
        return module

    race(
        "replace_pattern",
        "torch.fx",
        on(partial(residual, SIZE), then_called(replace, X)),
        digest=all_code,
        rounds=2,
    )
