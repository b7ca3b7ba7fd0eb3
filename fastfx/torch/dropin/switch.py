"""Turn the parts on and off, and say which are on."""

import importlib
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from fastfx import autoload
from fastfx.errors import require
from fastfx.torch.dropin.imports import ImportWatcher
from fastfx.torch.dropin.originals import handovers
from fastfx.torch.dropin.part import Part, Patch, Unsupported
from fastfx.torch.dropin.parts import all_parts


@dataclass(frozen=True)
class Status:
    """What is accelerated in this process.

    `active` names the parts that are on, and `inactive` gives the reason for each of the others.
    `handovers` counts, by PyTorch function, the calls that a fast path left to it.
    """

    installed: bool
    torch_version: str | None
    active: tuple[str, ...]
    inactive: dict[str, str]
    handovers: dict[str, int]

    def table(self) -> str:
        """One line for each part."""
        states = dict.fromkeys(self.active, "on")
        states.update((name, f"off: {reason}") for name, reason in self.inactive.items())
        width = max(map(len, states))
        return "\n".join(f"  {name:{width}}  {state}" for name, state in states.items())

    def __str__(self) -> str:
        torch = f"torch {self.torch_version or 'is not imported'}"
        lines = [f"fastfx is {'on' if self.installed else 'off'}; {torch}", self.table()]
        if self.handovers:
            lines.append("calls handed over to PyTorch")
            lines += [f"  {count:9,}  {name}" for name, count in self.handovers.items()]
        return "\n".join(lines)


class _Switch:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.installed = False
        self.touched = False
        self.applied: dict[str, Patch] = {}
        self.refused: dict[str, str] = {}
        self.announced: set[str] = set()
        self.applying = False
        modules = [module for part in all_parts() for module in part.upstream]
        self.watcher = ImportWatcher(modules, self.after_import)

    def turn(self, on: bool) -> bool:
        """Returns whether that changed anything."""
        if on and "torch" in sys.modules:
            importlib.import_module("torch")  # Waits, if another thread is importing it.
        with self.lock:
            changed, self.installed, self.touched = on != self.installed, on, True
            if on:
                self.watcher.start()
                self.catch_up()
            else:
                self.watcher.stop()
                self.refused.clear()
                while self.applied:
                    self.applied.popitem()[1].undo()
            return changed

    def after_import(self) -> None:
        # This thread holds a module's import lock, for which the holder of ours may be waiting.
        if self.lock.acquire(timeout=5):
            try:
                self.catch_up()
            finally:
                self.lock.release()

    def catch_up(self) -> None:
        """Try each part that has nothing left to wait for."""
        if not self.installed or self.applying:
            return
        self.applying = True
        try:
            # Applying one part may import the modules that another waits for.
            while part := next(filter(self.is_due, all_parts()), None):
                self.apply(part)
        finally:
            self.applying = False
        self.announce()

    def is_due(self, part: Part) -> bool:
        tried = part.name in self.applied or part.name in self.refused
        return not tried and self.obstacle(part) is None

    def obstacle(self, part: Part) -> str | None:
        if not self.installed:
            if autoload.is_requested() and not self.touched:
                return autoload.obstacle() or "waits for torch to be imported"
            return "install() is not in effect"
        for module in part.upstream:
            if not self.watcher.is_imported(module):
                return f"waits for {module} to be imported"
        return next((f"needs {name}" for name in part.needs if name not in self.applied), None)

    def apply(self, part: Part) -> None:
        try:
            patch = Patch(part.recognise())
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
            return Status(
                installed=self.installed,
                torch_version=version and str(version),
                active=tuple(self.applied),
                inactive={
                    part.name: self.refused.get(part.name) or str(self.obstacle(part))
                    for part in all_parts()
                    if part.name not in self.applied
                },
                handovers={name.replace(":", "."): n for name, n in handovers().items()},
            )


_switch = _Switch()


class Switched:
    """A turn of the switch that has taken effect. As a context manager, it turns back on exit."""

    def __init__(self, turn_back: Callable[[], object] | None) -> None:
        self._turn_back = turn_back

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if self._turn_back:
            self._turn_back()


def install() -> Switched:
    """Make torch.fx run on fastfx, in the whole process, from now on.

    It does not import torch: each part goes on when the code that it replaces is imported.
    Calling it again changes nothing. `with install():` leaves the switch as it found it.
    """
    if importlib.util.find_spec("torch") is None:
        require("torch")
    return Switched(uninstall if _switch.turn(True) else None)


def uninstall() -> Switched:
    """Give torch.fx its own code back, however often `install` was called.

    Graphs and modules made in between keep working. `with uninstall():` leaves the switch as it
    found it.
    """
    return Switched(install if _switch.turn(False) else None)


def install_by_default() -> None:
    """Install, unless the program has already made its own choice."""
    if not _switch.touched:
        install()


def status() -> Status:
    """What is accelerated, what is not and why, and how often PyTorch's own code took over."""
    return _switch.status()
