"""Send the partitioner's calls of `networkx.minimum_cut`, and no others, to fastfx's."""

import functools
import sys
from typing import Any

import networkx

from fastfx.errors import VerificationError
from fastfx.torch.dropin.compiling.min_cut import minimum_cut
from fastfx.torch.upstream.originals import original
from fastfx.torch.upstream.part import Patch


def intercept(patch: Patch) -> None:
    record = original("networkx:minimum_cut")
    record.function = stock = networkx.minimum_cut

    @functools.wraps(stock)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if kwargs or sys._getframe(1).f_globals.get("__name__") != "torch._functorch.partitioners":
            return stock(*args, **kwargs)
        cut = minimum_cut(*args)
        if cut is None:
            return record.because("unusual capacities")(*args)
        if patch.verify and cut != stock(*args):
            raise VerificationError("min_cut_rematerialization_partition: fastfx found another cut")
        return cut

    def restore() -> None:
        if networkx.minimum_cut is dispatch:
            networkx.minimum_cut = stock

    networkx.minimum_cut = dispatch
    patch.on_undo(restore)
