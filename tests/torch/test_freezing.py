import copy
import os
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import fx, nn

import fastfx
from fastfx import passes
from fastfx.torch.pipeline.files import freeze_file
from tests.torch.helpers import (
    Squared,
    assert_same,
    captured,
    compute_nodes,
    history,
    model,
    saved_and_loaded,
    weight,
)
from tests.torch.test_folding import PROGRAMS, X, build


@pytest.mark.parametrize("form", ["module", "make_fx"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_frozen_module_and_its_copies_behave_like_the_original(name, form):
    original = captured(form, build(PROGRAMS[name]), X)
    frozen = fastfx.freeze(original)
    copies = [frozen, copy.deepcopy(frozen), saved_and_loaded(frozen)]
    results = [history(module, X) for module in copies]
    assert_same(results, [history(original, X)] * 3)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    "name", ["chain", "tuples", "returned view", "batch norm", "read_then_write", "write_argument"]
)
def test_a_frozen_program_behaves_like_the_original(name, decompose):
    program = torch.export.export(build(PROGRAMS[name]), (X.clone(),))
    program = program.run_decompositions() if decompose else program
    code = program.graph_module.code
    frozen = fastfx.freeze(program)
    frozen.validate()
    assert_same(history(frozen.module(), X), history(program.module(), X))
    assert program.graph_module.code == code


@torch.no_grad()
def test_unused_weights_are_dropped_and_the_rest_are_its_own():
    original = model(lambda m, x: m.head(x + m.w.exp()), w=weight(4, 4), head=nn.Linear(4, 4))
    frozen, expected = fastfx.freeze(original), original(X)
    assert isinstance(frozen, fx.GraphModule) and not frozen.training
    assert sorted(frozen.state_dict()) == ["_FX_CONST_FOLDED_ATTRS_0", "head.bias", "head.weight"]
    assert (frozen.report.bytes_added, frozen.report.bytes_freed) == (64, 64)
    original.head.weight.zero_()
    assert_same(frozen(X), expected)


def test_a_copied_weight_is_aligned_as_the_original_was():
    odd = torch.frombuffer(bytearray(200), dtype=torch.float32, count=16, offset=4).view(4, 4)
    frozen = fastfx.freeze(model(lambda self, x: x @ self.w, w=odd.copy_(X)))
    assert frozen.w.data_ptr() != odd.data_ptr() and frozen.w.data_ptr() % 64 == odd.data_ptr() % 64
    assert_same(saved_and_loaded(frozen).w, odd)


def test_a_program_drops_the_weights_that_it_merges():
    original = model(lambda m, x: x @ (m.w + m.v), w=weight(64, 64), v=weight(64, 64))
    frozen = fastfx.freeze(torch.export.export(original, (torch.ones(64),)))
    assert list(frozen.state_dict) == ["_FX_CONST_FOLDED_ATTRS_0"]
    assert frozen.report.bytes_freed == 2 * frozen.report.bytes_added == 2 * original.w.nbytes


def test_a_number_that_a_program_reads_from_a_weight_stays():
    original = model(lambda self, x: x * self.w.max().item(), w=weight(4, 4))
    frozen = fastfx.freeze(torch.export.export(original, (X,)))
    assert "symbolic sizes" in frozen.report.left["item"]
    assert_same(frozen.module()(X), original(X))


def test_a_tied_weight_is_stored_once():
    def forward(self, ids):
        return self.table[ids] @ (self.head * 2).t() + self.table[ids] @ self.head.t()

    shared = weight(256, 64)
    frozen = fastfx.freeze(model(forward, table=shared, head=shared))
    assert len({tensor.untyped_storage() for tensor in frozen.state_dict().values()}) == 1


@torch.no_grad()
def test_an_optional_argument_that_decides_a_branch_is_checked():
    def forward(self, x, mask=None, *, gain=2.0):
        return (x + self.w.exp() if mask is None else x * mask) * gain

    original = model(forward, w=weight(4, 4))
    frozen = fastfx.freeze(original)
    assert_same((frozen(X), frozen(X, gain=3)), (original(X), original(X, gain=3)))
    with pytest.raises(AssertionError, match="frozen for mask=None"):
        frozen(X, X)


def test_frozen_models_load_without_fastfx(tmp_path):
    original = Squared()
    program = torch.export.export(original, (X,))
    torch.save((fastfx.freeze(program.module()), X, original(X)), tmp_path / "module.pt")
    torch.export.save(fastfx.freeze(program), tmp_path / "program.pt2")
    script = """
import sys
sys.modules["fastfx"] = None
import torch
module, x, expected = torch.load("module.pt", weights_only=False)
assert torch.equal(module(x), expected)
assert torch.equal(torch.export.load("program.pt2").module()(x), expected)
"""
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@torch.no_grad()
def test_a_file_keeps_views_dynamic_shapes_and_extra_files(tmp_path):
    def forward(self, x):
        wide = (self.w + 1)[0].expand(4, 4)
        return x @ self.w.t()[:, 1:].exp()[:, 1:] + (x @ wide)[:, :2] + self.v[2:4], x * self.w[1]

    original, path = model(forward, w=weight(4, 4), v=weight(8)), tmp_path / "mödel 1.pt2"
    program = torch.export.export(original, (X,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, path, extra_files={"notes": "kept"})
    assert freeze_file(path, path).fold.folded
    extra = {"notes": ""}
    frozen = torch.export.load(path, extra_files=extra)
    assert_same(frozen.module()(X[:3]), original(X[:3]))
    assert compute_nodes(frozen) < compute_nodes(program) and extra == {"notes": "kept"}


@torch.no_grad()
def test_a_program_with_awkward_names_and_values_can_be_saved(tmp_path):
    def forward(self, input):
        conjugate = torch.complex(self.w, self.w).conj()
        bits = input + self.w.view(torch.int32) + self.w
        return input, input * conjugate, torch.cat([input, self.w[:0]]), bits

    original = model(forward, w=weight(4, 4))
    torch.export.save(fastfx.freeze(torch.export.export(original, (X,))), tmp_path / "m.pt2")
    assert_same(torch.export.load(tmp_path / "m.pt2").module()(X), original(X))


def test_a_frozen_program_can_be_unflattened():
    original = nn.Sequential(Squared(), Squared()).requires_grad_(False)
    program = torch.export.export(original, (X,), preserve_module_call_signature=("0",))
    assert_same(torch.export.unflatten(fastfx.freeze(program))(X), original(X))


def _other_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "text")


def _truncated(path):
    torch.export.save(torch.export.export(Squared(), (X,)), path)
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text(""), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (lambda path: torch.save(Squared().state_dict(), path), "cannot be read"),
        (_other_zip, "cannot be read"),
        (_truncated, "truncated|corrupted"),
    ],
)
def test_a_bad_file_gets_one_line_and_no_output(write, message, tmp_path):
    write(tmp_path / "in.pt2")
    with pytest.raises(fastfx.FastfxError, match=message) as raised:
        freeze_file(tmp_path / "in.pt2", tmp_path / "out.pt2")
    assert "\n" not in str(raised.value)
    assert [path.name for path in tmp_path.iterdir()] == ["in.pt2"]


@pytest.mark.parametrize("part", ["graph_module", "graph"])
def test_the_pass_refuses_to_break_a_program(part):
    module, x = model(lambda self, x: x + torch.arange(4) * 2), torch.ones(4)
    program = torch.export.export(module, (x,))
    before = str(program.graph)
    with pytest.raises(fastfx.FastfxError, match="the program itself"):
        passes.fold_constants(getattr(program, part))
    program.validate()
    assert (str(program.graph), list(program.graph_module.buffers())) == (before, [])
    for other in (program.module(), captured("make_fx", module, x)):
        assert passes.fold_constants(other)
        assert_same(other(x), module(x))


STOCK = {
    "batch norm": lambda: nn.BatchNorm1d(4).eval(),
    "training batch norm": lambda: nn.BatchNorm1d(4),
    "lstm": lambda: nn.LSTM(4, 4),
    "gru": lambda: nn.GRU(4, 4),
    "encoder layer": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("kind", STOCK)
def test_a_bare_stock_module_freezes(kind):
    module, x = STOCK[kind](), torch.randn(3, 4, 4)
    frozen = fastfx.freeze(module)
    assert isinstance(frozen, fx.GraphModule)
    assert bool(frozen.report.folded) == (kind == "weight norm")
    loaded, expected = saved_and_loaded(frozen), history(module, x)
    assert_same(history(frozen, x), expected)
    assert_same(history(loaded, x), expected)


@torch.no_grad()
def test_a_frozen_stock_module_takes_its_optional_arguments():
    module, x, state = nn.GRU(4, 4), torch.randn(3, 4), torch.randn(1, 4)
    assert_same(fastfx.freeze(module)(input=x, hx=state), module(x, state))
