"""Compare the effect tables with what operators do to PyTorch's OpInfo samples.

    python -m tests.torch.dialect.opinfo_sweep [SHARE]

SHARE is the seeded fraction of the operators to try, and all of them by default. Each call is
judged twice: as the function that the user wrote, and as the ATen operators that it dispatches to.
Importing OpInfo changes PyTorch's global settings, so this runs in a process of its own.
"""

import itertools
import random
import sys
import warnings

import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fastfx.analysis.dialect import ALL
from fastfx.torch.dialect.effects.functions import function_rule
from fastfx.torch.dialect.effects.specs import effect_of

SAMPLES = 40


def dense_tensors(value):
    leaves = tree_leaves(value)
    return [t for t in leaves if isinstance(t, torch.Tensor) and t.layout is torch.strided]


def addresses(value):
    return {t.untyped_storage().data_ptr() for t in dense_tensors(value) if t.numel()}


def contents(value):
    return [(t.shape, t.stride(), t.untyped_storage().clone()) for t in dense_tensors(value)]


def same_contents(before, after):
    def as_bytes(storage):
        return torch.empty(0, dtype=torch.uint8).set_(storage)

    pairs = zip(before, after, strict=True)
    return all(a[:2] == b[:2] and torch.equal(as_bytes(a[2]), as_bytes(b[2])) for a, b in pairs)


class Judge:
    def __init__(self):
        self.faults, self.calls = set(), 0

    def call(self, function, args, kwargs):
        """Run a call, and note whatever it does that its effect leaves out."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            graph = fx.Graph()
            symbols = tree_map_only(torch.Tensor, lambda _: graph.placeholder("x"), (args, kwargs))
            effect = effect_of(function_rule(function), graph.call_function(function, *symbols))
            arguments = {**dict(enumerate(args)), **kwargs}
            before = {slot: contents(value) for slot, value in arguments.items()}
            state = torch.get_rng_state()
        result = function(*args, **kwargs)
        if effect.unknown:
            return result
        self.calls += 1

        def allowed(slots):
            return addresses([v for slot, v in arguments.items() if {*ALL, slot} & {*slots}])

        with _disable_current_modes(), torch._C.DisableTorchFunction():
            name = str(function) if hasattr(function, "_schema") else function.__qualname__
            if not effect.random and not torch.equal(state, torch.get_rng_state()):
                self.faults.add(f"{name} draws random numbers")
            if isinstance(result, tuple | list) and dense_tensors(result) and not effect.container:
                self.faults.add(f"{name} returns several tensors")
            for slot, value in arguments.items():
                if addresses(value) & addresses(result) - allowed(effect.aliases):
                    self.faults.add(f"{name} aliases argument {slot}")
                may_write = not addresses(value) - allowed(effect.writes)
                if not may_write and not same_contents(before[slot], contents(value)):
                    self.faults.add(f"{name} writes argument {slot}")
        return result


class Functions(TorchFunctionMode):
    def __init__(self, judge):
        super().__init__()
        self.judge = judge

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self.judge.call(function, args, kwargs or {})


class Operators(TorchDispatchMode):
    def __init__(self, judge):
        super().__init__()
        self.judge = judge

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return self.judge.call(function, args, kwargs or {})


def sweep(infos, judge):
    for info in infos:
        supported = info.supported_dtypes("cpu")
        dtype = next(
            (d for d in (torch.float32, torch.int64, torch.cfloat) if d in supported), None
        )
        samples = info.sample_inputs("cpu", dtype) if dtype else ()
        variants = [info.op, info.method_variant, info.inplace_variant]
        for sample in itertools.islice(samples, SAMPLES):
            for variant, mode in itertools.product(filter(None, variants), (Functions, Operators)):
                try:
                    with mode(judge):
                        variant(sample.input, *sample.args, **sample.kwargs)
                except Exception:
                    pass  # Not every sample suits every variant.


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    share = float(sys.argv[1]) if sys.argv[1:] else 1
    judge = Judge()
    sweep(random.Random(0).sample(op_db, round(share * len(op_db))), judge)
    print(f"{judge.calls} calls judged", *sorted(judge.faults), sep="\n")
    sys.exit(bool(judge.faults))
