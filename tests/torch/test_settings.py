"""A fold follows each global setting that chooses a kernel, and gives way to any mode."""

import contextlib

import pytest
import torch
from torch import fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fastfx
from fastfx.torch.dialect import settings
from tests.torch.helpers import Squared, assert_same, model, operators_run, weight

X = torch.zeros(1)

# PyTorch's other settings: read under another name, or with no bearing on a stored constant.
_COVERED = """cublas_allow_tf32 cudnn_allow_tf32 float32_matmul_precision default_dtype"""
_HARMLESS = """autograd_fallback_mode backcompat_broadcast_warn backcompat_keepdim_warn
    deterministic_fill_uninitialized_memory dispatch_mode dtensor_allow_implicit_replication
    graph_exec_group graph_executor_optimize qengine tensor_metadata tracing_state value_trace
    warnAlways thread_name torch_function_state real_tensor fake_constant fake_dispatch_keys
    fake_item_memo fake_sym_memo"""


def test_every_setting_of_pytorch_is_accounted_for():
    names = set(dir(torch._C))
    settable = {n[5:] for n in names if n.startswith("_get_") and f"_set_{n[5:]}" in names}
    settable |= {n[5:] for n in names if n.startswith("_get_") and "sdp" in n}
    known = f"{settings.ON_ANY_DEVICE} {settings.ON_ACCELERATORS} {_COVERED} {_HARMLESS}"
    assert settable <= set(known.split())


@contextlib.contextmanager
def switched(setter, value):
    setter(value)
    try:
        yield
    finally:
        setter(not value)


def attention(w):
    return functional.scaled_dot_product_attention(w, w, w)


SETTINGS = {
    "denormals": (
        lambda w: w * 1e-20 * 1e-20 * 1e30,
        lambda: switched(torch.set_flush_denormal, True),
    ),
    "attention kernel": (attention, lambda: sdpa_kernel(SDPBackend.MATH)),
    "attention sums": (
        lambda w: attention(w[0].bfloat16()),
        lambda: switched(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp, True),
    ),
    "oneDNN": (
        lambda w: functional.conv2d(w, w[:8, :, :3, :3]),
        lambda: switched(torch._C._set_mkldnn_enabled, False),
    ),
    "NNPACK": (
        lambda w: functional.conv2d(w, w[:8, :, :3, :3]),
        lambda: torch.backends.nnpack.flags(enabled=False),
    ),
    "einsum order": (
        lambda w: torch.einsum("ab,bc,c->a", w[0, 0], w[0, 1], w[0, 2, 0]),
        lambda: torch.backends.opt_einsum.flags(enabled=False),
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
@torch.no_grad()
def test_a_setting_gets_a_fold_of_its_own(name):
    constant, context = SETTINGS[name]
    if name == "einsum order" and not torch.backends.opt_einsum.is_available():
        pytest.skip("opt_einsum is not installed")
    module = fx.symbolic_trace(model(lambda self, x: x + constant(self.w), w=weight(16, 4, 12, 12)))
    folded = fastfx.fold_constants(module)
    graph = folded.graph
    with context():
        assert_same(folded(X), module(X))
        assert folded.graph is not graph and folded.report.folded
    assert_same(folded(X), module(X))
    assert folded.graph is graph


def test_nothing_folds_after_a_node_that_changes_a_backends_flag():
    graph = fx.Graph()
    x, w = graph.placeholder("x"), graph.get_attr("w")
    graph.call_function(torch.backends.cuda.enable_flash_sdp, (True,))
    graph.output(graph.call_function(torch.add, (x, graph.call_function(torch.exp, (w,)))))
    report = fastfx.freeze(fx.GraphModule({"w": X}, graph)).report
    assert "a mode that the graph sets" in report.left["exp"]


class Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        result.copy_(result.bfloat16())
        return result


class Watching(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("mode", "runs_original"),
    [(Rounding, True), (Watching, True), (lambda: torch.device("cpu"), False)],
)
@torch.no_grad()
def test_any_mode_but_a_default_device_runs_the_original(mode, runs_original):
    module = fx.symbolic_trace(Squared())
    folded = fastfx.fold_constants(module)
    with mode():
        results, counts = (folded(X), module(X)), operators_run(folded, X)
    assert_same(*results)
    assert ("mm" in counts) == runs_original
