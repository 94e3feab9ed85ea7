"""Tells the user's own modules from libraries.

The user's own are sent to hosts that lack them, count in cache keys, and are imported by each worker for itself.
"""

import os
import sys
from types import ModuleType

_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_INSTALL_FOLDERS = ("/site-packages/", "/dist-packages/", "/lib-dynload/")


def is_own_path(path: str | bytes) -> bool:
    """Return whether a file or folder is neither in the standard library nor among installed packages."""
    text = os.fsdecode(path) + "/"
    return not text.startswith(_STANDARD_LIBRARY) and not any(folder in text for folder in _INSTALL_FOLDERS)


def is_library_folder(path: bytes) -> bool:
    """Return whether an entry of any Python's module path has its standard library or its installed packages."""
    text = os.fsdecode(path).rstrip("/")
    above, name = os.path.split(text)
    is_standard = name.startswith("python3") and os.path.basename(above) in ("lib", "lib64")
    return is_standard or any(folder in text + "/" for folder in _INSTALL_FOLDERS)


def take_module_path(submitters: tuple[bytes, ...], has_own_packages: bool) -> None:
    """Put a submitter's module path before this process's own.

    A process that `has_own_packages` takes only the user's folders. Those that came after the submitter's libraries,
    as editable installs do, come after its own.
    """
    before, after = list(submitters), []
    if has_own_packages:
        end = next((position for position, path in enumerate(before) if is_library_folder(path)), len(before))
        before, after = before[:end], [path for path in before[end:] if not is_library_folder(path)]
    sys.path[:] = dict.fromkeys([*map(os.fsdecode, before), *sys.path, *map(os.fsdecode, after)])


def loaded_modules() -> tuple[dict[str, ModuleType], dict[str, ModuleType]]:
    """Return the libraries that this process has loaded from files, and the user's own modules, each by name.

    The script and covey itself are in neither.
    """
    libraries: dict[str, ModuleType] = {}
    own: dict[str, ModuleType] = {}
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in ("__main__", "__mp_main__", "covey") or not issubclass(type(module), ModuleType):
            continue
        file = object.__getattribute__(module, "__dict__").get("__file__")  # `getattr` would load a lazy module.
        if isinstance(file, str):
            (own if is_own_path(file) else libraries)[name] = module
    return libraries, own
