"""make_fx, export and AOTAutograd record the same, down to each `meta` entry, off and on."""

import itertools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fastfx.torch import dropin
from tests.torch.dropin.traces import describe, describe_program, outcome

REPLACED = ["torch.fx.experimental.proxy_tensor:proxy_call"]
pytestmark = pytest.mark.filterwarnings("ignore")
aten = torch.ops.aten


@torch.library.custom_op("fastfx_modes::halves", mutates_args=())
def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x / 2, x.sum(0)


@torch.library.custom_op("fastfx_modes::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


halves.register_fake(lambda x: (torch.empty_like(x), x.new_empty(x.shape[1:])))


def unbacked(x):
    rows = (x > 0).nonzero()
    count = rows.shape[0]
    picked = x[x > 0]
    length = x.sum().long().item()
    torch._check(length >= 0)
    return rows + 1, rows + 1, picked.sum() * count, torch.ones(length, 2).t()


def mutation(x):
    y = x.detach().clone()
    row = y[0]
    y.t().add_(1)
    row.mul_(2)
    y[:, 1:] = 3
    return y + row, y.unsqueeze_(0).relu_()


def cond(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.cos() + 1, (x + 1,))


def autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = x @ x.t()
    with torch.no_grad():
        z = y.float() + 1
    return y @ y, z


def custom(x):
    y, total = halves(x.detach())
    bump(y)
    return halves(y)[0] + total


def constants(x):
    scale = torch.tensor(2.0) * 3
    return x * scale, x + scale.item(), x + torch.tensor([1.0, 2, 3, 4])


def indexing(x):
    return x[0], x[..., None, 1:], x[: x.shape[0] - 1], x[torch.tensor(1)], x[[0, 1]]


def several_results(x):
    values, indices = x.max(1)
    parts = [*x.split(2, 1), *x.split(2, 1), *x.t().t().chunk(2, 1)]
    rows = x.unbind()[0] + x.unbind()[1]
    return torch.cat(parts), values + indices, rows, nn.functional.layer_norm(x, (4,))


def transforms(x):
    return torch.vmap(torch.sin)(x) + torch.func.grad(lambda x: x.cos().sum())(x.detach())


def reads(x):
    y = aten.detach.default(x)
    return y.detach() * y.size(0), y.view(y.numel()), aten.size.default(y)


def mismatch(x):
    return x.sin() @ x.cos()


def branches_on_data(x):
    return x + 1 if x.sin().sum() > 0 else x


FUNCTIONS = [
    *(unbacked, mutation, cond, autocast, custom, constants, indexing, several_results),
    *(transforms, reads, mismatch, branches_on_data),
]


class Model(nn.Module):
    def __init__(self, function=torch.relu):
        super().__init__()
        self.function = function
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))

    def forward(self, x):
        return self.function(self.layers(x))


def example(device="cpu"):
    return torch.ones(3, 4, device=device)


def compared(off_and_on, work, **options):
    """The outcome of some work, which must be the same with the switch off, on and verifying."""

    def run():
        FakeTensorMode.cache_clear()
        torch.compiler.reset()
        return outcome(work)

    stock, fast = off_and_on(run, **options)
    assert stock == fast
    with dropin.install(verify=True):
        assert run() == stock
    return fast


def exported(model, x, **options):
    program = torch.export.export(model, (x,), **options)
    return describe_program(program) + describe_program(program.run_decompositions())


@pytest.mark.parametrize(
    ("function", "mode"),
    [*itertools.product(FUNCTIONS, ["fake", "symbolic"]), (mutation, "real"), (constants, "real")],
)
def test_make_fx(off_and_on, function, mode):
    trace = make_fx(lambda x: function(x + 1), tracing_mode=mode)
    compared(off_and_on, lambda: describe(trace(example())))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_export(off_and_on, function):
    result = compared(off_and_on, lambda: exported(Model(function), example()))
    assert isinstance(result, list) == (function not in (mismatch, branches_on_data, transforms))


@pytest.mark.parametrize("function", [unbacked, mutation, indexing])
def test_export_with_a_dynamic_batch(off_and_on, function):
    shapes = [{0: Dim.AUTO}]
    result = compared(
        off_and_on, lambda: exported(Model(function), example(), dynamic_shapes=shapes)
    )
    assert isinstance(result, list)


def test_export_of_cuda_tensors_without_a_gpu(off_and_on):
    def work():
        with FakeTensorMode():
            x = example("cuda")
        return exported(nn.Sequential(nn.ReLU(), nn.Softmax(1), nn.ReLU(), nn.Flatten(0)), x)

    assert "cuda:0" in str(compared(off_and_on, work)[0])


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: TwoTensor(x, x + 1)], ids=["plain", "two"])
@pytest.mark.parametrize("function", [mutation, autocast])
def test_training_graphs(off_and_on, function, wrap):
    def work():
        graphs = []

        def keep(module, _):
            graphs.append(describe(module))
            return module

        backend = aot_autograd(fw_compiler=keep, bw_compiler=keep)
        x = wrap(example()).requires_grad_()
        results = torch.compile(lambda x: (x.sin(), *function(x)), backend=backend)(x)
        results[0].sum().backward()
        return graphs

    assert len(compared(off_and_on, work)) == 2


def test_a_tensor_subclass_in_make_fx(off_and_on):
    def function(x):
        pair = TwoTensor(x, x + 1).sin() * 2
        return pair.a + pair.b

    trace = make_fx(function, tracing_mode="fake")
    assert isinstance(compared(off_and_on, lambda: describe(trace(example()))), list)


def test_other_modes_see_every_call(off_and_on):
    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    def function(x):
        with Functions(), Operators():
            return x.sin().sin()

    def work():
        seen.clear()
        with Functions():
            graph = describe(make_fx(function, tracing_mode="fake")(example()))
        return graph, exported(Model(function), example()), list(seen)

    seen = []
    stock, fast = off_and_on(work)
    assert stock == fast and "aten.sin.default" in fast[2]


def test_a_rule_for_the_fake_mode_is_honoured(off_and_on):
    def work():
        calls = []

        def rule(mode, func, types, args, kwargs):
            calls.append(func)
            return mode.__torch_dispatch__(func, types, args, kwargs)

        with torch.library._scoped_library("aten", "FRAGMENT") as library:
            torch.library.register_torch_dispatch(
                aten.sin.default, FakeTensorMode, rule, lib=library
            )
            make_fx(lambda x: x.sin().sin().sin(), tracing_mode="fake")(example())
        return calls

    assert compared(off_and_on, work) == [aten.sin.default] * 3


def test_a_kernel_registered_later_is_decomposed(installed):
    def targets():
        graph = make_fx(lambda x: aten.sinh.default(x), tracing_mode="fake")(example()).graph
        return [node.target for node in graph.nodes if node.op == "call_function"]

    assert targets() == [aten.sinh.default]
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    with (
        mock.patch.dict(aten.sinh.default.py_kernels, {key: torch.cosh}),
        mock.patch.object(torch._C, "_dispatch_has_kernel_for_dispatch_key", return_value=False),
    ):
        assert targets() == [aten.cosh.default]


@pytest.mark.parametrize("name", ["proxy_call", "track_tensor", "set_meta", "extract_val"])
def test_a_patched_function_is_called(off_and_on, name):
    def work():
        with mock.patch.object(proxy_tensor, name, wraps=getattr(proxy_tensor, name)) as spy:
            make_fx(lambda x: x.sin() + 1, tracing_mode="fake")(example())
        return spy.call_count

    assert compared(off_and_on, work, may_hand_over=True) > 1


def test_precision_barriers_are_marked(off_and_on):
    def work():
        with torch._inductor.config.patch(emulate_precision_casts=True):
            return describe(make_fx(lambda x: x.half().sin(), tracing_mode="fake")(example()))

    assert "low_precision_pointwise_barrier" in str(compared(off_and_on, work))


def test_warnings_point_to_the_same_place(off_and_on):
    def work():
        model = Model(lambda x: nn.functional.softmax(x) + x[:1, :1].std())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.export.export(model, (example(),))
        return [(str(each.message), each.filename, each.lineno) for each in caught]

    assert "Implicit dimension" in str(compared(off_and_on, work))


def test_leaked_fake_tensors_are_still_found(off_and_on):
    def work():
        leaked = []
        with (
            torch._export.config.patch(detect_non_strict_fake_tensor_leaks=True),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            torch.export.export(Model(lambda x: leaked.append(x.sin()) or x), (example(),))
        return [str(each.message)[:60] for each in caught]

    stock, fast = off_and_on(work)
    assert stock == fast and "still alive" in str(fast)


def test_the_default_decompositions_are_the_same(off_and_on):
    stock, fast = off_and_on(
        lambda: set(torch.export.default_decompositions().materialize()), may_hand_over=True
    )
    assert stock == fast and aten.linear.default in fast


def test_registering_a_kernel_twice_fails(switch):
    with pytest.raises(RuntimeError, match="Trying to override a python impl"):
        aten.matmul.default.py_impl(torch._C.DispatchKey.CompositeImplicitAutograd)(torch.add)
