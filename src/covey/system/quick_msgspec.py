"""Importing this loads msgspec in about half of the usual time, by leaving out three modules that covey does not need.

From Python 3.11 on, `typing` has all that msgspec would take from its optional `typing_extensions`. It needs `textwrap`
only for JSON schemas, and `uuid` needs `platform` only for the name of the system. Only a process that has just
started, and so has no other thread, may import this. Tasks can still import all three afterwards.
"""

import os
import sys

from covey.system.postponed_imports import import_without

if "typing_extensions" not in sys.modules:
    sys.modules["typing_extensions"] = None  # type: ignore[assignment]  # This makes its import fail.
    try:
        import_without("msgspec", {"textwrap": {}, "platform": {"system": lambda: os.uname().sysname}})
    finally:
        del sys.modules["typing_extensions"]
