"""The names of the user and of the group that own every job of the run."""

import grp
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


@cache
def group_name() -> str:
    """Return the same for the user's group."""
    try:
        return grp.getgrgid(os.getgid()).gr_name
    except KeyError:
        return str(os.getgid())
