"""Importing this loads `concurrent.futures` without `logging`, which takes most of its time to load.

Most of covey's processes need that package only for the base class of `RunError`. Only a process that has just started,
and so has no other thread, may import this.
"""

from covey.system.postponed_imports import import_without


class _Logger:
    """Stands for the logger of this name, which is made when it is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        import logging

        return getattr(logging.getLogger(self._name), attribute)


import_without("concurrent.futures", {"logging": {"getLogger": _Logger}})
