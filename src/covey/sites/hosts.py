"""Lists of hosts: Slurm's `n[1-3,7]`, and the host files of MPI and PBS."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from covey.model import limits
from covey.model.errors import InputError
from covey.model.pilots import Host
from covey.model.units import parse_count

MOST_HOSTS = 200_000
_FILE_BYTES = 32 << 20
_ENTRY = re.compile(r"(\w[\w.@-]*)(?::(\d+))?")
_EXPECTED = "expected a host, as in n1, n1:8 or n1 slots=8"


def expand(text: str) -> list[str]:
    """Every name in a list such as `a[08-11],b[1,3]-ib`, in the order written."""
    names: list[str] = []
    for pattern in re.findall(r"(?:\[[^][]*\]|[^,\s])+", text):
        found = [""]
        for position, part in enumerate(re.split(r"\[([\d,-]+)\]", pattern)):
            choices = _numbers(part) if position % 2 else [part]
            _check_count(len(names) + len(found) * len(choices))
            found = [name + choice for name in found for choice in choices]
        names += found
    return names


def _numbers(text: str) -> list[str]:
    numbers: list[str] = []
    for span in text.split(","):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", span)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f'expected a range such as [1-4], got "[{text}]"')
        low, high = int(match[1]), int(match[2] or match[1])
        _check_count(len(numbers) + high - low)
        numbers += [str(number).zfill(len(match[1])) for number in range(low, high + 1)]
    return numbers


def _check_count(count: int) -> None:
    if count > MOST_HOSTS:
        raise InputError(f"more than the limit of {MOST_HOSTS:,} hosts")


def compress(names: Iterable[str]) -> str:
    """The inverse of `expand`."""
    parts = []
    split = [(name.rstrip("0123456789"), name) for name in names]
    for stem, group in groupby(split, lambda pair: pair[0] if pair[0] != pair[1] else None):
        if stem is None:
            parts += [name for _, name in group]
            continue
        spans: list[list[str]] = []
        for number in (name[len(stem) :] for _, name in group):
            if spans and number == str(int(spans[-1][-1]) + 1).zfill(len(spans[-1][0])):
                spans[-1][1:] = [number]
            else:
                spans.append([number])
        inner = ",".join(map("-".join, spans))
        parts.append(stem + (inner if inner.isdecimal() else f"[{inner}]"))
    return ",".join(parts)


def parse_hosts(text: str) -> list[Host]:
    return merge_hosts(_entries(text))


def show_hosts(hosts: Sequence[Host]) -> str:
    if not any(host.cores for host in hosts):
        return compress(host.name for host in hosts)
    return ",".join(f"{host.name}:{host.cores}" if host.cores else host.name for host in hosts)


def _entries(text: str) -> list[Host]:
    hosts = []
    for entry in expand(text):
        if not (match := _ENTRY.fullmatch(entry)):
            raise InputError(f'{_EXPECTED}; got "{entry[:80]}"')
        hosts.append(Host(match[1], parse_count(match[2], 1, limits.CORES) if match[2] else None))
    return hosts


def merge_hosts(entries: Sequence[Host]) -> list[Host]:
    """In a list that names any host twice, each mention stands for one core."""
    if not entries:
        raise InputError("no host is named")
    cores: Counter[str] = Counter()
    for entry in entries:
        cores[entry.name] += entry.cores or 1
    return list(entries) if len(cores) == len(entries) else [Host(name, count) for name, count in cores.items()]


def read_hostfile(path: str) -> list[Host]:
    entries: list[Host] = []
    text, where = read_small(os.path.expanduser(path)), path
    try:
        for number, line in enumerate(text.split("\n"), 1):
            where = f"{path}:{number}"
            line = re.sub(r"\s*([=:])\s*", r"\1", " ".join(line.partition("#")[0].split()))
            match = re.fullmatch(r"(\S+)((?: (?:slots|max[_-]slots|cpu|cores)=\d+)*)| *", line)
            if not match:
                raise InputError(f'{_EXPECTED}; got "{line[:80]}"')
            counts = dict(word.split("=") for word in (match[2] or "").split())
            count = counts.get("slots") or next(iter(counts.values()), None)
            entries += _entries(f"{match[1]}:{count}" if count else match[1] or "")
        where = path
        return merge_hosts(entries)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def read_small(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text; save it as plain text in UTF-8") from None
    if len(text) > _FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {_FILE_BYTES >> 20}M")
    return text
