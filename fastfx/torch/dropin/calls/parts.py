"""The interpreter's own cost for each of the millions of Python calls in a trace."""

from fastfx.torch.upstream.part import Part, Patch


def _apply_to_stack(patch: Patch) -> None:
    from fastfx.torch.dropin.calls import stack

    stack.keep_blocks(True)
    patch.on_undo(lambda: stack.keep_blocks(False))


PARTS = [Part("frame stack", {"torch.fx": []}, _apply_to_stack)]
