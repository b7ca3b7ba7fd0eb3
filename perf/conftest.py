"""The `race` fixture: fastfx and a peer take turns at one task, in one run."""

import contextlib
import gc
import time

import pytest

import fastfx

_ROWS = []


@contextlib.contextmanager
def _settled():
    """Leave the collector on, but make it pay only for what the timed work allocates."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@pytest.fixture
def record(benchmark):
    """Add a row to the results: its `label`, `peer`, `peer_seconds`, `seconds` and any more."""

    def add(**row):
        benchmark.extra_info.update(row)
        _ROWS.append(benchmark.extra_info)

    return add


@pytest.fixture
def race(benchmark, record):
    """Time both sides, check that they agree, and return the peer's best time over fastfx's.

    A set-up builds its input untimed and returns the work to time. Without `our_setup`, fastfx's
    side is the peer's work under `install()`. `digest` turns a result into something comparable.
    """

    def run(label, peer_name, peer_setup, our_setup=None, digest=str, rounds=3):
        peer_times, digests, results = [], [], []
        our_round = contextlib.ExitStack()

        def prepare():
            work = peer_setup()
            with _settled():
                start = time.perf_counter()
                result = work()
                peer_times.append(time.perf_counter() - start)
            digests.append(digest(result))
            del work, result
            if our_setup is None:
                our_round.enter_context(fastfx.install())
            work = (our_setup or peer_setup)()
            our_round.enter_context(_settled())
            return (work,), {}

        def finish(work):
            with our_round:
                assert digest(results.pop()) == digests.pop()

        benchmark.group = label
        with our_round:
            benchmark.pedantic(
                lambda work: results.append(work()), setup=prepare, teardown=finish, rounds=rounds
            )
        if benchmark.disabled:
            return None
        ours, theirs = benchmark.stats.stats.min, min(peer_times)
        record(label=label, peer=peer_name, peer_seconds=theirs, seconds=ours)
        return theirs / ours

    return run


def pytest_terminal_summary(terminalreporter):
    if _ROWS:
        terminalreporter.section("ratios")
    for row in _ROWS:
        terminalreporter.write_line(
            f"{row['label']:64}{row['peer_seconds'] / row['seconds']:9.2f}x  {row['peer']}"
        )
