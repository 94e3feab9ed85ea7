"""Reads the user's own modules once in a warm parent, for all the workers that have been ordered by then.

Each worker still runs those modules itself. Code that was read before a worker was ordered is never given to it, so
the worker sees an edit just as it would by reading the file.
"""

import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from time import monotonic
from types import CodeType, ModuleType
from typing import NamedTuple


class _Module(NamedTuple):
    searched: list[str]
    spec: ModuleSpec | None  # With None, the worker has to look for it.
    code: CodeType | None


class OwnCodeCache:
    """Holds compiled modules. In a worker it is a finder, which gives each of them out once."""

    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}
        self._read_since = 0.0

    def forget_if_older_than(self, ordered_at: float) -> None:
        if self._read_since <= ordered_at:
            self._modules.clear()
            self._read_since = monotonic()

    def read(self, names: Iterable[str]) -> None:
        """Read these modules, and the packages that they are in, as an import would find them."""
        for name in names:
            self._read(name)

    def install(self) -> None:
        """Serve the imports of this new worker."""
        if self._modules:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        searched, spec, code = self._modules.pop(name, ([], None, None))
        if not spec or searched != list(sys.path if path is None else path):
            return None
        overrides = vars(spec.loader)

        def get_code_once(name: str) -> CodeType | None:
            del overrides["get_code"]
            return code

        overrides["get_code"] = get_code_once
        return spec

    def _read(self, name: str) -> ModuleSpec | None:
        if name not in self._modules:
            package, _, _ = name.rpartition(".")
            searched = sys.path
            if package:
                outer = self._read(package)
                searched = (outer and outer.submodule_search_locations) or []
            self._modules[name] = _compile(name, list(searched))
        return self._modules[name].spec


def _compile(name: str, searched: list[str]) -> _Module:
    try:
        spec = PathFinder.find_spec(name, searched)
        if spec and type(spec.loader) is SourceFileLoader:
            return _Module(searched, spec, spec.loader.get_code(name))
    except Exception:  # The worker will meet the same error, and report it.
        pass
    return _Module(searched, None, None)
