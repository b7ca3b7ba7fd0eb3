"""Small models, and the comparisons that every folding test makes."""

import copy
import io
from collections import Counter

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import fastfx


def model(forward, **members):
    """Return a module in eval mode. Plain tensors become buffers."""
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        if type(member) is torch.Tensor:
            module.register_buffer(name, member)
        else:
            setattr(module, name, member)
    return module.eval()


def weight(*shape):
    return nn.Parameter(torch.randn(shape), requires_grad=False)


class Squared(nn.Module):
    """One matrix product to fold, on a trainable weight."""

    def __init__(self, size=4):
        super().__init__()
        self.w = nn.Parameter(torch.randn(size, size))
        self.drop = nn.Dropout(0.5)
        self.eval()

    def forward(self, x):
        return x + self.drop(self.w @ self.w)


class _BufferTracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module, name):
        return isinstance(module, fx.GraphModule) or super().is_leaf_module(module, name)


def captured(form, module, *args):
    """Return a copy of the module in one of the forms that users fold."""
    module, args = copy.deepcopy((module, args))
    if form == "symbolic":
        return fx.GraphModule(module, _BufferTracer().trace(module))
    if form == "make_fx":
        return make_fx(module)(*args)
    if form == "export":
        return torch.export.export(module, args).module()
    return module


def assert_same(actual, expected):
    """Require the same structure, types, dtypes, strides and bits."""
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    for got, want in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert type(got) is type(want)
        if isinstance(want, torch.Tensor):
            assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
            assert got.requires_grad == want.requires_grad
            assert torch.equal(_bits(got), _bits(want))
        else:
            assert repr(got) == repr(want)


def _bits(tensor):
    dense = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return dense.reshape(-1).view(torch.uint8)


def history(module, *args, calls=3):
    """Return what some seeded calls gave and left behind, with a caller that spoils its results."""
    torch.manual_seed(1)
    seen = []
    with torch.no_grad():
        for _ in range(calls):
            given = copy.deepcopy(args)
            result = module(*given)
            seen.append(copy.deepcopy((result, given)))
            for leaf in pytree.tree_leaves(result):
                if (
                    isinstance(leaf, torch.Tensor)
                    and leaf.is_floating_point()
                    and all(leaf.stride())
                ):
                    leaf.add_(1)
    return seen, torch.rand(1)


def check_fold(make, *args, **options):
    """Fold `make()`, require that it behaves as another `make()` does, and return it."""
    torch.manual_seed(2)
    original = make()
    torch.manual_seed(2)
    folded = fastfx.fold_constants(make(), **options)
    assert_same(history(folded, *args), history(original, *args))
    assert_same(dict(folded.state_dict()), dict(original.state_dict()))
    return folded


def compute_nodes(module):
    return sum(node.op.startswith("call") for node in module.graph.nodes)


def operators_run(function, *args, **kwargs):
    """Count the ATen operators that a warm call runs. A dispatch mode would run the original."""
    function(*args, **kwargs)
    with torch.autograd.profiler.profile() as profile:
        function(*args, **kwargs)
    return Counter(event.name.removeprefix("aten::") for event in profile.function_events)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)
