import gc

import pytest


@pytest.fixture
def no_gc_callbacks():
    """Python discards a KeyboardInterrupt that lands in one, and hypothesis leaves one behind."""
    callbacks = gc.callbacks[:]
    gc.callbacks.clear()
    yield
    gc.callbacks[:] = callbacks
