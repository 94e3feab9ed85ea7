"""Tells the user's own modules from libraries.

The user's own are sent to hosts that lack them, count in cache keys, and make warm workers stale when they change.
"""

import os

_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_INSTALL_FOLDERS = ("/site-packages/", "/dist-packages/", "/lib-dynload/")


def is_own_path(path: str | bytes) -> bool:
    """Return whether a file or folder is neither in the standard library nor among installed packages."""
    text = os.fsdecode(path) + "/"
    return not text.startswith(_STANDARD_LIBRARY) and not any(folder in text for folder in _INSTALL_FOLDERS)
