"""Learn when the program imports certain modules, without importing them."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from itertools import accumulate
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder that calls back after an import of one of `modules` or of their packages.

    Where such imports nest it calls back once, after the outermost, when none is half run.
    """

    def __init__(self, modules: Iterable[str], callback: Callable[[], None]) -> None:
        self._watched = {
            name for module in modules for name in accumulate(module.split("."), "{}.{}".format)
        }
        self._callback = callback
        self._finished: set[str] = set()
        self._thread = threading.local()

    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        # A new list, since another thread may be part of the way through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def is_imported(self, name: str) -> bool:
        """Whether a module has run to its end."""
        module = sys.modules.get(name)
        running = getattr(getattr(module, "__spec__", None), "_initializing", False)
        return module is not None and (name in self._finished or not running)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = sys.meta_path
        if name not in self._watched or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def run(self, loader: Any, module: ModuleType) -> None:
        depth = getattr(self._thread, "depth", 0)
        self._thread.depth = depth + 1
        try:
            loader.exec_module(module)
        finally:
            self._thread.depth = depth
        self._finished.add(module.__name__)
        if depth == 0:
            self._callback()


class _Loader:
    """Stands in for a module's loader until the module runs, and leaves no trace on it."""

    def __init__(self, loader: Any, watcher: ImportWatcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.run(self._loader, module)
