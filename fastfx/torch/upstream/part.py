"""What a part of the drop-in is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fastfx.torch.upstream.fingerprints import Release
from fastfx.torch.upstream.patch import Patch
from fastfx.torch.upstream.recognition import Unsupported, qualified, recognise

__all__ = ["Part", "Patch", "Unsupported"]


@dataclass(frozen=True, eq=False)
class Part:
    """A group of replacements that go on and off together.

    `upstream` maps torch's modules to the functions, classes and module-level constants that the
    part replaces or inlines. The part waits until the program has imported all of these modules,
    and goes on only if that code is known and the parts that it `needs` are on.

    `apply` imports the compiled code and makes its edits through the Patch. It may raise
    Unsupported, and then whatever it has done is undone.

    `wrappable` names functions that torch itself wraps at times, and that the replacement
    therefore checks at each call.
    """

    name: str
    upstream: Mapping[str, Sequence[str]]
    apply: Callable[[Patch], None]
    needs: Sequence[str] = ()
    wrappable: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return qualified(self.upstream)

    def recognise(self) -> Release:
        """The oldest release with this part's upstream code, or Unsupported. Edits nothing."""
        return recognise(self.names, self.wrappable)
