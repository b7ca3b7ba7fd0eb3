"""Telling whether Dynamo is tracing, without importing it."""

import torch

# Set in place of PyTorch's flag while a folded module compiles.
is_route_compiling = False


def is_being_compiled() -> bool:
    """Tell the truth, even where the model's own code is told that it is not being compiled."""
    return is_route_compiling or torch.compiler.is_compiling()


vars(is_being_compiled)["_dynamo_marked_constant"] = True  # Dynamo calls it, and does not trace it.
