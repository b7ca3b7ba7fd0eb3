"""Set-ups for the `race` fixture."""

from functools import partial


def on(build, work):
    """A set-up that builds an input, untimed, and times `work` on it."""
    return lambda: partial(work, build())


def then_called(work, *inputs):
    """Extend work that ends in a module to that module's first call.

    fastfx compiles a `forward` when it is first wanted, and work that is put off is not saved.
    """

    def extended(*args):
        module = work(*args)
        module(*inputs)
        return module

    return extended
