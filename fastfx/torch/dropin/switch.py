"""Turn the parts on and off, and say which are on."""

import importlib
import importlib.util
import sys
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from fastfx import autoload
from fastfx.errors import FastfxError, require
from fastfx.torch.dropin.catalog import all_parts
from fastfx.torch.dropin.imports import ImportWatcher
from fastfx.torch.dropin.state import Status
from fastfx.torch.upstream.originals import handed_over
from fastfx.torch.upstream.part import Part, Patch, Unsupported


@dataclass(frozen=True)
class _Settings:
    """How the switch is on."""

    verify: bool
    skip: frozenset[str]


class _Switch:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.settings: _Settings | None = None  # None while the switch is off
        self.touched = False
        self.applied: dict[str, Patch] = {}
        self.refused: dict[str, str] = {}
        self.announced: set[str] = set()
        self.applying = False
        modules = [module for part in all_parts() for module in part.upstream]
        self.watcher = ImportWatcher(modules, self.after_import)

    def turn(self, settings: _Settings | None) -> _Settings | None:
        """Turn the switch off, or on with these settings, and return how it stood."""
        if settings and "torch" in sys.modules:
            importlib.import_module("torch")  # Waits, if another thread is importing it.
        with self.lock:
            before, self.settings, self.touched = self.settings, settings, True
            if settings != before:
                self.refused.clear()
                while self.applied:
                    self.applied.popitem()[1].undo()
            if settings:
                self.watcher.start()
                self.catch_up()
            else:
                self.watcher.stop()
            return before

    def after_import(self) -> None:
        # This thread holds a module's import lock, for which the holder of ours may be waiting.
        if self.lock.acquire(timeout=5):
            try:
                self.catch_up()
            finally:
                self.lock.release()

    def catch_up(self) -> None:
        """Try each part that has nothing left to wait for."""
        if self.settings is None or self.applying:
            return
        self.applying = True
        try:
            # Applying one part may import the modules that another waits for.
            while part := next(filter(self.is_due, all_parts()), None):
                self.apply(part, self.settings.verify)
        finally:
            self.applying = False
        self.announce()

    def is_due(self, part: Part) -> bool:
        tried = part.name in self.applied or part.name in self.refused
        return not tried and self.obstacle(part) is None

    def obstacle(self, part: Part) -> str | None:
        if self.settings is None:
            if autoload.is_requested() and not self.touched:
                return autoload.obstacle() or "waits for torch to be imported"
            return "install() is not in effect"
        if part.name in self.settings.skip:
            return "skipped on request"
        for module in part.upstream:
            if not self.watcher.is_imported(module):
                return f"waits for {module} to be imported"
        return next((f"needs {name}" for name in part.needs if name not in self.applied), None)

    def apply(self, part: Part, verify: bool) -> None:
        try:
            patch = Patch(part.recognise(), verify)
            try:
                part.apply(patch)
            except BaseException:
                patch.undo()
                raise
            self.applied[part.name] = patch
        except Unsupported as reason:
            self.refused[part.name] = str(reason)
        except Exception as error:
            # An unknown torch may fail in any way, and its user is still owed a working torch.
            self.refused[part.name] = f"{type(error).__name__}: {error}"

    def announce(self) -> None:
        news = {name: why for name, why in self.refused.items() if name not in self.announced}
        if not news:
            return
        self.announced.update(news)
        reasons = "; ".join(f"{name} ({why})" for name, why in news.items())
        message = f"fastfx leaves these to PyTorch, so they are not accelerated: {reasons}"
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        except RuntimeWarning:  # Warnings are errors here, and this may be inside `import torch`.
            print(message, file=sys.stderr)

    def status(self) -> Status:
        with self.lock:
            self.catch_up()
            version = getattr(sys.modules.get("torch"), "__version__", None)
            records = {each.name.replace(":", "."): each for each in handed_over()}
            return Status(
                installed=self.settings is not None,
                torch_version=version and str(version),
                active=tuple(self.applied),
                inactive={
                    part.name: self.refused.get(part.name) or str(self.obstacle(part))
                    for part in all_parts()
                    if part.name not in self.applied
                },
                handovers={name: each.handovers for name, each in records.items()},
                reasons={name: dict(each.reasons) for name, each in records.items()},
            )


_switch = _Switch()


class Switched:
    """A turn of the switch that has taken effect. As a context manager, it turns back on exit."""

    def __init__(self, settings: _Settings | None) -> None:
        self._before = _switch.turn(settings)
        self._changed = settings != self._before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if self._changed:
            _switch.turn(self._before)


def install(*, verify: bool | None = None, skip: Iterable[str] | None = None) -> Switched:
    """Make torch.fx, and the tracing around it, run on fastfx in the whole process from now on.

    It does not import torch: each part goes on when the code that it replaces is imported.
    `with install():` leaves the switch as it found it.

    Args:
        verify: Also run PyTorch's code beside each fast path that can be repeated, and raise
            VerificationError at the first difference.
        skip: The names of parts to keep off.

    An argument that is left out stays as it is if the switch is on, and otherwise comes from the
    variables FASTFX and FASTFX_SKIP.
    """
    if importlib.util.find_spec("torch") is None:
        require("torch")
    current = _switch.settings or _Settings(autoload.wants_verification(), autoload.skipped())
    names = current.skip if skip is None else frozenset([skip] if isinstance(skip, str) else skip)
    parts = [part.name for part in all_parts()]
    if unknown := names.difference(parts):
        raise FastfxError(
            f"no part is named {min(map(repr, unknown))}; the parts are: {', '.join(parts)}"
        )
    return Switched(_Settings(current.verify if verify is None else bool(verify), names))


def uninstall() -> Switched:
    """Give torch.fx its own code back, however often `install` was called.

    Graphs and modules made in between keep working. `with uninstall():` leaves the switch as it
    found it.
    """
    return Switched(None)


def install_by_default() -> None:
    """Install, unless the program has already made its own choice."""
    if not _switch.touched:
        install()


def status() -> Status:
    """Tell what is accelerated, what is not and why, and how often PyTorch's code took over."""
    return _switch.status()
