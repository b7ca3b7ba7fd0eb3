"""All that tracing records, in a form that compares equal between two runs in one process."""

import re

import torch
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_flatten


def provenance(sources):
    return [(s.name, s.target, s.pass_name, s.action, provenance(s.from_node)) for s in sources]


class Values:
    """Describes values, numbering storages in the order in which it meets them."""

    def __init__(self):
        self.storages = {}
        self.shape_envs = {}

    def __call__(self, tree):
        leaves, spec = tree_flatten(tree)
        return [str(spec), *map(self.leaf, leaves)]

    def leaf(self, leaf):
        if not isinstance(leaf, FakeTensor):
            return repr(leaf)
        if leaf.fake_mode.shape_env is not None:
            self.shape_envs[leaf.fake_mode.shape_env] = None
        facts = [leaf, leaf.requires_grad, torch._C._dispatch_keys(leaf), leaf._is_view()]
        facts += [(name, held) for name, held in vars(leaf).items() if name != "fake_mode"]
        if leaf.layout is torch.strided:
            storage = leaf.untyped_storage()
            number = self.storages.setdefault(storage, len(self.storages))
            facts += [leaf.stride(), leaf.storage_offset(), number, storage.nbytes()]
        return repr(facts)

    def symbols(self):
        """What the ShapeEnvs of the values so far have learned."""
        return [
            str((env.replacements, env.var_to_range, [guard.expr for guard in env.guards]))
            for env in self.shape_envs
        ]


def describe(graph_module):
    """A module's nodes with every `meta` entry, its code, and its symbols and guards."""
    values, first_seq_nr = Values(), []

    def entry(key, held):
        if key == "from_node":
            return provenance(held)
        if key == "seq_nr":  # Autograd counts through the process.
            first_seq_nr.append(held)
            return held - first_seq_nr[0]
        # Generated files are numbered through the process, and objects have addresses.
        return re.sub(r"<eval_with_key>\.\d+|0x\w+", "", str(values(held)))

    modules = [m for m in graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    nodes = [
        (node.name, list(map(str, node.users)), [(k, entry(k, v)) for k, v in node.meta.items()])
        for module in modules
        for node in module.graph.nodes
    ]
    return [*nodes, *(module.code for module in modules), *values.symbols()]


def describe_program(program):
    signature = str((program.graph_signature, program.range_constraints))
    return [*describe(program.graph_module), signature]


def outcome(work, *args):
    """The result of a call, or its error less addresses, C++ frames and lines of torch."""
    try:
        return work(*args)
    except Exception as error:
        message = str(error).partition("\nframe #0")[0]
        return type(error), re.sub(r"0x\w+|\(\S+\.py:\d+ in \S+\)", "", message)
