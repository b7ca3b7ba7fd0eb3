"""Random edits at length, for the sanitizer: python -m tests.long_run SEEDS

A fastfx graph, a stock torch.fx graph and one edited while the switch flips must stay the same.
"""

import pickle
import random
import sys

from torch import fx

import fastfx
from tests import edits

STEPS = 300


def edited(graph_cls, seed, flips=()):
    graph = edits.start(graph_cls)
    for step in range(STEPS):
        if step in flips:
            (fastfx.uninstall if fastfx.status().active else fastfx.install)()
        graph = edits.edit(graph, f"{seed} {step}")
    return graph


def main(seeds):
    for seed in range(seeds):
        expected = edits.describe(edited(fx.Graph, seed))
        native = edited(fastfx.Graph, seed)
        assert edits.describe(pickle.loads(pickle.dumps(native))) == expected, seed
        assert edits.describe(native) == expected, seed
        flips = {0, *random.Random(seed).sample(range(STEPS), 2)}
        assert edits.describe(edited(fx.Graph, seed, flips)) == expected, seed
        fastfx.uninstall()
    print(f"{seeds * STEPS} random edits agree on all three kinds of graph")


if __name__ == "__main__":
    main(int(sys.argv[1]))
