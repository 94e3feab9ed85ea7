"""Importing this loads msgspec without its optional `typing_extensions`, which takes a third of its time to load.

From Python 3.11 on, `typing` has all that msgspec would take from there. Only a process that has just started, and so
has no other thread, may import this. Tasks can still import `typing_extensions` afterwards.
"""

import sys

if "typing_extensions" not in sys.modules:
    sys.modules["typing_extensions"] = None  # type: ignore[assignment]  # This makes its import fail.
    try:
        import msgspec  # noqa: F401
    finally:
        del sys.modules["typing_extensions"]
