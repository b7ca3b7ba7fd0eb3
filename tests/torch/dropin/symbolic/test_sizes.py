"""Symbolic sizes give the same expressions, guards, assertions and graph nodes, off and on."""

import copy
import logging
import operator
import random
from unittest import mock

import pytest
import sympy
import torch
from torch import SymBool, SymInt
from torch._dynamo.source import ConstantSource
from torch.export import Dim
from torch.fx.experimental import _config as config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    guard_or_false,
    guard_or_true,
    statically_known_true,
)

from fastfx.errors import VerificationError
from fastfx.torch import dropin

REPLACED = [f"torch.fx.experimental.sym_node:SymNode.{name}" for name in ("mul", "add", "wrap_int")]

pytestmark = pytest.mark.filterwarnings("ignore")

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.mul, torch.sym_max, torch.sym_min]
DIVISIONS = [operator.floordiv, operator.mod]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
QUESTIONS = [
    bool,
    guard_or_false,
    guard_or_true,
    statically_known_true,
    lambda truth: truth.node.guard_or_false("", 0),
    lambda truth: truth.node.guard_or_true("", 0),
    lambda truth: truth.node.expect_true("", 0) if truth.node.hint else None,
]


def size(env, name, hint):
    symbol = env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=hint)


def fields(value):
    if not isinstance(value, SymInt | SymBool):
        return repr(value)
    state = {name: held for name, held in vars(value.node).items() if "_expr_" not in name}
    return type(value), list(vars(value.node)), str(state | {"shape_env": None}), str(value)


def learned(env):
    asserts = [str(each.expr) for group in env.deferred_runtime_asserts.values() for each in group]
    guards = [(str(guard.expr), str(guard.sloc)) for guard in env.guards]
    return guards, asserts, str(env.replacements), str(env.var_to_range)


def random_program(seed, sizes):
    """Yield the results of random operations, each done twice so that the second is recalled."""
    rng, integers = random.Random(seed), list(sizes)
    for _ in range(20):
        operands = [rng.choice(integers), rng.choice([*sizes, *sizes, 0, 1, 2, 6])]
        function = rng.choice(ARITHMETIC + DIVISIONS + COMPARISONS)
        if function in DIVISIONS:
            operands[1] = rng.choice([sizes[0], 2, 3])
        else:
            rng.shuffle(operands)
        yield function(*operands)
        yield (result := function(*operands))
        if isinstance(result, SymInt) and len(str(result)) < 20:
            integers.append(result)
        elif isinstance(result, SymBool):
            yield [(True & result) | (sizes[1] > 4) for _ in range(2)][1]
            try:
                yield rng.choice(QUESTIONS)(result)
            except GuardOnDataDependentSymNode:
                yield "data dependent"


@pytest.mark.parametrize("seed", range(12))
def test_random_arithmetic_and_guards(off_and_on, seed):
    def work():
        env = ShapeEnv()
        sizes = [size(env, "a", 6), size(env, "b", 6), size(env, "c", 12)]
        sizes += [env.create_unbacked_symint()] * (seed % 2)
        return [fields(each) for each in random_program(seed, sizes)], learned(env)

    stock, fast = off_and_on(work)
    assert fast == stock
    with dropin.install(verify=True):
        assert work()[0] == stock[0]


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_random_arithmetic_under_make_fx(off_and_on, seed, pre_dispatch):
    def function(x):
        results = list(random_program(seed, x.shape))
        return x.reshape(-1, x.shape[2]).sum(1), [r for r in results if isinstance(r, SymInt)]

    def work():
        gm = make_fx(function, tracing_mode="symbolic", pre_dispatch=pre_dispatch)(x)
        nodes = [(n.name, list(n.meta), str(n.meta.get("val"))) for n in gm.graph.nodes]
        return gm.code, nodes, learned(gm.shape_env)

    x = torch.ones(6, 5, 12)
    stock, fast = off_and_on(work)
    assert fast == stock


def test_each_result_is_a_node_of_its_own(installed):
    a = size(ShapeEnv(), "a", 6)
    assert len({id(each.node) for each in [a * 2, a * 2, a * 2]}) == 3


def test_what_the_shape_env_learns_changes_later_results(off_and_on):
    def work():
        env = ShapeEnv()
        a, b, c = size(env, "a", 6), size(env, "b", 6), size(env, "c", 7)
        total = a + b
        results = [total + c, total + c, a - b]
        assert (a - b).node.maybe_as_int() is None
        assert a == b
        assert (a - b).node.maybe_as_int() == 0
        return list(map(fields, [*results, total + c, total + c, a + b]))

    stock, fast = off_and_on(work)
    assert fast == stock


def test_a_remainder_follows_the_ranges_of_its_own_shape_env(switch):
    kinds = []
    for is_bounded in (False, True, False):
        env = ShapeEnv()
        u = env.create_unbacked_symint()
        if is_bounded:
            torch._check(u >= 0)
        kinds.append(type((u % 3).node.expr).__name__)
    assert kinds == ["PythonMod", "Mod", "PythonMod"]


def test_hints_are_not_shared_between_shape_envs(switch):
    assert [(size(ShapeEnv(), "a", n) * 3).node.hint for n in (4, 5)] == [12, 15]


def test_rare_operands_and_errors(off_and_on):
    def work():
        env = ShapeEnv()
        a = size(env, "a", 6)
        results = [a * 2.5, a + True, (a > 2) + 1, a / 2, a == "a", a * sympy.Integer(2)]
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                a // (a - 6)
        return list(map(str, results)), learned(env), fields(copy.deepcopy(a.node) and a * a)

    stock, fast = off_and_on(work, may_hand_over=True)
    assert fast == stock


def test_size_oblivious_questions_record_no_guard(switch):
    env = ShapeEnv()
    with config.patch(backed_size_oblivious=True):
        assert not (size(env, "a", 6) == 6).node.guard_or_false("", 0)
    assert not env.guards


def test_recorded_events_are_all_there(off_and_on):
    def work():
        env = ShapeEnv(should_record_events=True)
        a = size(env, "a", 6)
        assert a * 2 == a * 2 > 4
        return [event.name for event in env.events]

    stock, fast = off_and_on(work, may_hand_over=True)
    assert fast == stock


def test_logging_shows_every_operation(installed):
    a = size(ShapeEnv(), "a", 6)
    a * 2
    log = torch.fx.experimental.sym_node.sym_node_log
    level = log.level
    log.setLevel(logging.DEBUG)
    try:
        with mock.patch.object(log, "handle") as handle:
            a * 2
    finally:
        log.setLevel(level)
    assert any("MAGIC mul" in call.args[0].getMessage() for call in handle.mock_calls)


def test_a_later_patch_of_sym_node_is_honoured(installed):
    a = size(ShapeEnv(), "a", 6)
    a * 2
    with mock.patch.object(SymNode, "mul", lambda self, other: self.wrap_int(7)):
        assert a * 2 == 7


def test_verify_names_the_operation():
    with dropin.install(verify=True):
        a = size(ShapeEnv(), "a", 6)
        a * 5
        with (
            mock.patch.object(SymNode, "_mul", SymNode._add),
            pytest.raises(VerificationError, match=r"SymNode\.mul"),
        ):
            a * 5


def test_purity_of_builtins(switch):
    graph = torch.fx.Graph()
    targets = operator.mul, torch.sin, torch.rand, torch._assert_async, operator.setitem
    answers = [graph.call_function(target).is_impure() for target in targets]
    with dropin.uninstall():
        assert answers == [node.is_impure() for node in graph.nodes]
    assert answers[:3] == [False, False, True]


class Selects(torch.nn.Module):
    def forward(self, x, y, count):
        kept = x[x[:, 0] > 0]
        n = count.item()
        torch._check(n >= 2)
        torch._check(n <= y.shape[0])
        if x.shape[0] * 2 == y.shape[0]:
            x = torch.cat([x, x]) + y
        return kept.reshape(-1, 2).t().contiguous() * 2, x[:n].sum(0), y.view(-1, 2 * y.shape[1])


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_unbacked_and_derived_sizes(off_and_on, strict):
    def work():
        dim = Dim("n", min=2, max=64)
        inputs = torch.ones(5, 4), torch.ones(10, 4), torch.tensor(3)
        shapes = {0: dim}, {0: 2 * dim}, None
        program = torch.export.export(Selects(), inputs, dynamic_shapes=shapes, strict=strict)
        program = program.run_decompositions()
        env = next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env
        return str(program), learned(env)

    stock, fast = off_and_on(work)
    assert fast == stock
