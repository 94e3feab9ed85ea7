"""Chooses the files that make up this process's Python environment."""

import json
import os
import re
import site
import sys
from collections.abc import Iterator
from glob import escape, glob

from covey.data.own_modules import is_own_path
from covey.system.processes import PYTHON

COVEY_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
STANDARD_LIBRARY = os.path.dirname(os.__file__)
INTERPRETER = os.path.join(sys.base_prefix, "bin", f"python{PYTHON}")
"""Where the package has the interpreter's program. From there, it finds the standard library by itself."""

_NEVER_PACKED = ("__pycache__", ".covey", ".git")
_NOT_OF_STANDARD_LIBRARY = r"test|idlelib|(site|dist)-packages|config-.*"
_NOT_OF_PREFIX = r"pkgs|envs"  # The first environment of a conda installation holds its downloads and the others.
_PATH_IN_FINDER = r"""['"](/[^'"\n]+)['"]"""


class Contents:
    """The files of the environment. A file's name is its absolute path, as Python spells it."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}  # The path from which each is read.
        self.links: dict[str, str] = {}  # The name to which each symbolic link leads.
        self.texts: dict[str, str] = {}  # These are made for the package.
        self.mentions: dict[str, list[str]] = {}  # The paths in each of these files, which must follow the copy.
        self.is_conda = os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
        is_virtual = sys.prefix != sys.base_prefix
        libraries = [folder for folder in sys.path if not is_own_path(folder) and os.path.isdir(folder)]
        self.whole_folders = [*([sys.prefix] if is_virtual or self.is_conda else []), *libraries]
        self._real_folders = {os.path.realpath(folder): folder for folder in self.whole_folders}
        self._walked: set[str] = set()

        for folder in self.whole_folders:
            self._add_folder(folder)
        self._add_folder(COVEY_FOLDER)
        for folder in libraries:
            self._add_editable_installs(folder)
        self._add_interpreter(is_virtual)
        self._add_search_path(libraries)

    def _add_folder(self, folder: str, above: frozenset[str] = frozenset()) -> None:
        """Add all that is in a folder. `above` has the real paths of those around it, to which a link may lead back."""
        real = os.path.realpath(folder)
        if folder in self._walked or real in above:
            return
        self._walked.add(folder)
        left_out = {STANDARD_LIBRARY: _NOT_OF_STANDARD_LIBRARY, sys.prefix: _NOT_OF_PREFIX}.get(folder)
        for entry in os.scandir(folder):
            if entry.name in _NEVER_PACKED or (left_out and re.fullmatch(left_out, entry.name)):
                continue
            if entry.is_symlink() and (target := self._packed_target(entry.path)):
                self.links[entry.path] = target
            elif entry.is_dir():
                self._add_folder(entry.path, above | {real})
            elif entry.is_file():
                self.files[entry.path] = entry.path

    def _packed_target(self, link: str) -> str | None:
        """Return the name of what a link leads to, if that is packed under a name of its own."""
        real = os.path.realpath(link)
        for real_folder, folder in self._real_folders.items():
            if f"{real}/".startswith(f"{real_folder}/"):
                target = folder + real.removeprefix(real_folder)
                return None if target == link else target
        return None

    def _add_editable_installs(self, library: str) -> None:
        """Add the code to which a folder's path files, and the import hooks of editable installs, point."""
        for name in [*glob(f"{escape(library)}/*.pth"), *glob(f"{escape(library)}/*editable*.py")]:
            with open(name, errors="surrogateescape") as file:
                text = file.read()
            named = [*re.findall(r"(?m)^(/.*?)\s*$", text), *re.findall(_PATH_IN_FINDER, text)]
            for path in filter(os.path.exists, map(os.path.normpath, named)):
                self.mentions.setdefault(name, []).append(path)
                self._add_importable(path)
            for module in filter(os.path.isfile, (f"{path}.py" for path in named)):  # setuptools omits the suffix.
                self.mentions.setdefault(name, []).append(module.removesuffix(".py"))
                self._add_importable(module)

    def _add_importable(self, path: str) -> None:
        """Add a module, a package, or those that are in a folder. A project's other files, such as data, stay out."""
        if os.path.isfile(path):
            self.files[path] = path
        elif (
            os.path.exists(f"{path}/__init__.py") or path.endswith((".egg-info", ".dist-info")) or not is_own_path(path)
        ):
            self._add_folder(path)
        elif not any(os.path.exists(f"{path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta")):
            for entry in os.scandir(path):
                is_namespace = entry.name.isidentifier() and entry.name != "__pycache__" and not entry.is_symlink()
                is_code = entry.name.endswith((".py", ".so", "-info")) or os.path.exists(f"{entry.path}/__init__.py")
                if is_code or (is_namespace and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)):
                    self._add_importable(entry.path)

    def _add_interpreter(self, is_virtual: bool) -> None:
        folder = os.path.dirname(sys.executable)
        names = [sys.executable, *(f"{folder}/python{version}" for version in ("", "3", PYTHON))]
        for name in filter(os.path.exists, names):
            if name == sys.executable or is_virtual:
                self.files.pop(name, None)
                self.links[name] = INTERPRETER
        self.links.pop(INTERPRETER, None)
        self.files[INTERPRETER] = os.path.realpath("/proc/self/exe")
        if is_virtual:
            settings = os.path.join(sys.prefix, "pyvenv.cfg")
            home = os.path.dirname(INTERPRETER)
            self.files.pop(settings, None)
            self.texts[settings] = f"home = {home}\ninclude-system-site-packages = false\n"
            self.mentions[settings] = [home]

    def _add_search_path(self, libraries: list[str]) -> None:
        """Have the copy find the libraries that this process has from its variables, its user or its base Python."""
        own = [folder for folder in site.getsitepackages([sys.prefix]) if os.path.isdir(folder)]
        found_anyway = [*own, STANDARD_LIBRARY]
        others = [folder for folder in libraries if folder not in found_anyway and not folder.endswith("/lib-dynload")]
        earlier = [folder for folder in others if own and sys.path.index(folder) < sys.path.index(own[0])]
        with_covey = os.path.dirname(COVEY_FOLDER)
        name = os.path.join((own or site.getsitepackages())[0], "covey-shipped.pth")
        self.texts[name] = (
            f"import site, sys; sys.path[:0] = {earlier!r}; "
            f"list(map(site.addsitedir, {others!r})); sys.path.append({with_covey!r})\n"
        )
        self.mentions[name] = [*others, with_covey]

    def compiled(self) -> Iterator[str]:
        """Yield the bytecode files that there are. They come and go, so they are no part of the content."""
        tag = sys.implementation.cache_tag
        for name in self.files:
            folder, _, module = name.rpartition("/")
            cached = f"{folder}/__pycache__/{module.removesuffix('.py')}.{tag}.pyc"
            if module.endswith(".py") and name not in self.mentions and os.path.isfile(cached):
                yield cached

    def may_name_prefix(self, name: str) -> bool:
        """Tell whether an installer may have written the environment's own path into this file."""
        return self.is_conda or (sys.prefix != sys.base_prefix and name.startswith(f"{sys.prefix}/bin/"))

    def manifest(self) -> str:
        """Return what unpack.py and paths.py need to know."""
        return json.dumps({"folders": [*self.whole_folders, sys.executable], "mentions": self.mentions}, sort_keys=True)
