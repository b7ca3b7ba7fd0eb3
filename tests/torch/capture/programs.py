"""Modules drawn from ordinary Python, and changes to make to them between calls."""

import itertools
import sys
import textwrap
import types

import torch

_TEMPLATE = """
import contextlib, dataclasses, enum, functools, math, random
import numpy as np, torch, torch.nn.functional as F
from torch import nn

GAIN, TABLE, LOG = 1.5, torch.ones(4), []

def helper(x, k=1.25, *, j=0.5):
    return x * helper.gain * k + j * GAIN
helper.gain = 0.75

def closure(c=0.5):
    return lambda x: x * c

@functools.lru_cache
def noise(n):
    return torch.randn(n)

@dataclasses.dataclass
class Config:
    scale: float = 0.5
    def apply(self, x):
        return x + self.scale

class Activation(enum.Enum):
    TANH = 1
    def apply(self, x):
        return x.tanh() if isinstance(x, torch.Tensor) else x

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.v = nn.Parameter(torch.randn(4, 4) / 4)
    def forward(self, x, extra=None):
        x = self.post(x @ (self.v @ self.v))
        return x if extra is None else x + extra
    def post(self, x):
        return x + 1

class Parent(nn.Module):
    factor = 0.5
    def post(self, x):
        return x - 1
    @property
    def squared(self):
        return self.w @ self.w

class Model(Parent):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(4, 4) / 4)
        self.register_buffer("steps", torch.zeros(1))
        self.linear, self.drop, self.norm = nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.heads = nn.ModuleDict({"class": Block()})
        self.biases = nn.ParameterList([torch.randn(4)])
        self.config, self.scale, self.options = Config(), closure(), {"a": 0.5}
        self.act = functools.partial(F.leaky_relu, negative_slope=0.1)
        self.flag, self.calls, self.cached, self.name = True, 0, None, "post"
    def post(self, x):
        return super().post(x) * 0.5
    def forward(self, x, mask=None, gain=1):
        x = x @ (self.w @ self.w + self.w)
%s
        return x
"""

INSIDE = [
    "x = self.linear(x) + self.linear(self.w)[0]",
    "x = x @ self.drop(self.squared)",
    "x = self.norm(x)",
    "x = F.dropout(x, 0.5, self.training) + torch.randn(4)",
    "for block in self.blocks:\n    x = block(x)",
    "for i, block in enumerate(self.blocks[1:]):\n    x = block(x, extra=i)",
    "x = torch.stack([block(x) for block in reversed(self.blocks)]).mean(0)",
    "for name, head in self.heads.items():\n    x = head(x) if name != 'skip' else x",
    "for bias in self.biases:\n    x = x + bias.exp()",
    "x = getattr(self, self.name)(x) * self.factor",
    "x = helper(x) + TABLE.exp() * self.options['a']",
    "x = self.scale(self.config.apply(x)) / math.sqrt(2)",
    "if self.flag and mask is not None:\n    x = x * mask",
    "x = x * gain + (-1) ** self.steps",
    "rows, columns = x.shape\nx = x.view(rows, columns) / rows",
    "y = x\ny += self.w[0]\ny[0] = 1",
    "total = 0\ntotal += x\nx = total",
    "self.steps.add_(1)\nx = x + self.steps * 2",
]
OUTSIDE = [
    "self.calls += 1\nx = x + self.calls",
    "if self.cached is None:\n    self.cached = self.w.detach().exp()\nx = x + self.cached[0]",
    "LOG.append(x.shape)\nx = x * len(LOG)",
    "was = self.drop.training\nself.drop.train()\nx = self.drop(x)\nself.drop.train(was)",
    "h = self.linear.register_forward_hook(lambda m, i, o: o * 2)\nx = self.linear(x)\nh.remove()",
    "with torch.no_grad():\n    x = x * self.w.exp()[0]",
    "with torch.autocast('cpu', enabled=False):\n    x = x.float() @ self.squared.float()",
    "try:\n    x = x.view(3, 4) + 1\nexcept RuntimeError:\n    x = x - 1",
    "try:\n    x = x[x.isnan().long()[:, 0] + 2]\nexcept IndexError:\n    x = x + self.w[0].exp()",
    "if x.sum() > 0:\n    x = self.blocks[0](x)",
    "for block in self.blocks:\n    x = block(x) if x.mean().item() > 0 else block(-x)",
    "x = x * random.random() + float(np.sqrt(GAIN))",
    "x = x + noise(4)",
    "x = self.act(Activation.TANH.apply(x)) * getattr(self, 'late', 1.0)",
    "x = x + (1 if torch.compiler.is_compiling() else 2) * torch.is_grad_enabled()",
    "assert x.shape[0] < 5, f'{x.shape[0]} rows'",
    "x = x + sum(self.w[i] for i in range(min(x.shape[0], 4)))",
    "x = torch.addcmul(x, self.w[0], self.w[1], value=0.3).lerp_(self.w[2].float(), 0.7)",
]
CHANGES = [
    "m.w.data.mul_(0.9)",
    "m.blocks[1].v.data.add_(0.1); m.heads['class'].v.data.neg_()",
    "m.w = nn.Parameter(torch.randn(4, 4) / 4)",
    "vars(m)['w'] = torch.randn(4, 4) / 4",
    "m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}, assign=True)",
    "m.train(not m.training)",
    "m.requires_grad_(False)",
    "m.flag = not m.flag; m.late = 2.0; m.factor = 0.25",
    "m.config.scale += 1; m.options['a'] += 1; m.act.keywords['negative_slope'] = 0.5",
    "m.scale.__closure__[0].cell_contents = 2.0",
    "GAIN += 1; TABLE.add_(1); helper.gain += 1",
    "helper.__defaults__ = (2.0,); helper.__kwdefaults__['j'] = 3.0",
    "helper.__code__ = (lambda x, k=1, *, j=1: x - k).__code__",
    "m.blocks.append(Block()); m.biases.append(torch.ones(4))",
    "m.heads['skip'] = Block(); m.linear = nn.Linear(4, 4)",
    "m.linear.register_forward_hook(lambda m, i, o: o * 2)",
    "m.blocks[1].register_forward_pre_hook(lambda m, i: i[0] * 2)",
    "m.blocks[1].forward = lambda x, extra=None: x * 3",
    "m.blocks[1].post = lambda x: x * 3; m.post = lambda x: x * 2",
    "Block.post = lambda self, x: x * 2; Parent.post = lambda self, x: x + 2",
    "Block.post.__code__ = (lambda self, x: x - 2).__code__",
    "Model.factor = 2.0; Config.apply = Activation.apply = lambda self, x: x * 2",
    "Parent.squared = property(lambda self: self.w.t() * 2)",
    "nn.utils.parametrize.register_parametrization(m.linear, 'weight', nn.Tanh())",
    "noise.cache_clear(); m.cached = None",
]
_numbers = itertools.count()


def define(statements, monkeypatch):
    """Return the globals of a new Python module, in which `m` is a model with these statements."""
    module = types.ModuleType(f"drawn_{next(_numbers)}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(_TEMPLATE % textwrap.indent("\n".join(statements), " " * 8), vars(module))
    torch.manual_seed(0)
    module.m = module.Model().eval()
    return vars(module)
