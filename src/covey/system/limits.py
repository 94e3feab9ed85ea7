"""Reads and writes the resource limits that a process passes on to its children."""

import resource
from collections.abc import Iterable

Limit = tuple[int, int, int]
"""The number of a resource, its soft limit and its hard one."""

_NAMES = (
    *("cpu", "fsize", "data", "stack", "core", "rss", "nproc", "nofile"),
    *("memlock", "as", "locks", "sigpending", "msgqueue", "nice", "rtprio", "rttime"),
)


def own_limits() -> tuple[Limit, ...]:
    return tuple((number, *resource.getrlimit(number)) for number in range(len(_NAMES)))


def approach_limits(limits: Iterable[Limit]) -> None:
    """Give this process these limits, or as much of each as its own hard limit allows."""
    for number, *amounts in limits:
        _, ceiling = resource.getrlimit(number)
        if ceiling != resource.RLIM_INFINITY:
            amounts = [ceiling if each == resource.RLIM_INFINITY else min(each, ceiling) for each in amounts]
        resource.setrlimit(number, (amounts[0], amounts[1]))


def limit_flags(limits: Iterable[Limit]) -> list[str]:
    """Return the options with which the program prlimit sets these limits."""

    def text(amount: int) -> str:
        return "unlimited" if amount == resource.RLIM_INFINITY else str(amount)

    return [f"--{_NAMES[number]}={text(soft)}:{text(hard)}" for number, soft, hard in limits]
