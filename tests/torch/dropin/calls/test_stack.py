"""The blocks of the interpreter's frame stack are reused while the switch is on."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastfx.torch import dropin

resource = pytest.importorskip("resource")


def descend(depth):
    return 1 + descend(depth - 1) if depth else 0


def page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert all(descend(400) == 400 for _ in range(500))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.mark.skipif(not (3, 11) <= sys.version_info < (3, 13), reason="may keep blocks itself")
def test_deep_calls_map_no_new_memory():
    stock = page_faults()
    with dropin.install():
        assert page_faults() < stock / 10


def test_threads_come_and_go_while_the_switch_turns():
    for _ in range(3):
        with ThreadPoolExecutor(4) as pool:
            with dropin.install():
                depths = pool.map(descend, [500] * 200)
            assert set(depths) == {500}
