"""Set-ups for the `race` fixture."""

from functools import partial


def on(build, work):
    """A set-up that builds an input, untimed, and times `work` on it."""
    return lambda: partial(work, build())
