"""The name of the user, who owns every job of the run."""

import os
import pwd
from functools import cache


@cache
def user_name() -> str:
    """Return the user's name, or their uid if the system has no name for it."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
