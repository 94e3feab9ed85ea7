"""Runs a function once a module has been imported, so that a process can set a library up without loading it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_hooks: dict[str, list[Callable[[Any], object]]] = {}


def when_imported(name: str, hook: Callable[[Any], object]) -> None:
    """Call the hook with the module of this name: now if it is loaded, and otherwise as soon as it is."""
    if module := sys.modules.get(name):
        hook(module)
        return
    if _HookFinder not in sys.meta_path:
        sys.meta_path.insert(0, _HookFinder)
    _hooks.setdefault(name, []).append(hook)


class _HookFinder:
    """Lets the other finders find a module that has hooks, and makes its loader call them."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _hooks:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not _HookFinder)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _HookLoader(spec, spec.loader)  # type: ignore[assignment]
        return spec


class _HookLoader:
    """Stands for a module's real loader until the module is about to run."""

    def __init__(self, spec: ModuleSpec, loader: Any) -> None:
        self._spec = spec
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for hook in _hooks.pop(self._spec.name, ()):
            hook(sys.modules[self._spec.name])
