"""The format numbers in pickles of fastfx's own objects."""

from typing import Any, ClassVar

from fastfx.errors import FastfxError


def check_format(what: str, stored: Any, known: int) -> None:
    """Refuse a pickle whose layout this release does not know."""
    if stored != known:
        raise FastfxError(f"this {what} has format {stored}; fastfx reads {known}: upgrade it")


class Versioned:
    """Pickles as its class's `_FORMAT` and its fields."""

    _FORMAT: ClassVar[int]

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        return self._FORMAT, self.__dict__

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        version, fields = state
        check_format(type(self).__name__, version, self._FORMAT)
        self.__dict__.update(fields)
