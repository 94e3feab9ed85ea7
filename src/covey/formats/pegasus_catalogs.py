"""Pegasus's catalogs: where files are, where programs are, and what sites are like."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from covey.stored import stored_name

Profiles = dict[str, str]
"""By `namespace.key`, in lower case but for the names of variables."""

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_PROGRAM = re.compile(r"(?:(.*?)::)?(.*?)(?::([^:]*))?", re.DOTALL)


def profile_key(namespace: str, key: str) -> str:
    return f"env.{key}" if namespace.lower() == "env" else f"{namespace}.{key}".lower()


def program_name(namespace: str | None, name: str, version: str | None) -> str:
    return f"{namespace or ''}::{name}:{version or ''}"


def split_program(program: str) -> tuple[str, str, str]:
    match = _PROGRAM.fullmatch(program)
    assert match
    return match[1] or "", match[2], match[3] or ""


def expanded(text: str) -> str:
    """With the planner's own `${VARIABLES}` filled in, as Pegasus does."""
    return _VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), text) if "${" in text else text


def location(text: str, file: str) -> str:
    """A URL, or an absolute path. A relative one starts from the file that names it."""
    text = expanded(text.strip())
    if text.startswith("file:"):
        text = re.sub(r"^file:(?://(?:localhost(?=/))?)?", "", text)
        text = text if "%" not in text or os.path.exists(text) else unquote(text)
    elif "://" in text:
        return text
    return text if text.startswith("/") else os.path.abspath(os.path.join(os.path.dirname(file), text))


@stored_name
@dataclass(slots=True)
class ReplicaEntry:
    site: str
    location: str


@stored_name
@dataclass
class Installation:
    location: str
    installed: bool  # or else it is copied to wherever it is to run
    profiles: Profiles = field(default_factory=dict)
    sha256: str = ""


@stored_name
@dataclass
class Transformation:
    sites: dict[str, Installation] = field(default_factory=dict)
    profiles: Profiles = field(default_factory=dict)
    requires: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


@stored_name
@dataclass
class SiteEntry:
    scratch: str = ""
    scratch_url: str = ""
    storage: str = ""  # a path or a URL
    profiles: Profiles = field(default_factory=dict)


@stored_name
@dataclass
class Catalogs:
    replicas: dict[str, list[ReplicaEntry]] = field(default_factory=dict)
    patterns: list[tuple[re.Pattern[str], list[ReplicaEntry]]] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)
    transformations: dict[str, Transformation] = field(default_factory=dict)
    sites: dict[str, SiteEntry] = field(default_factory=dict)
    profiles: Profiles = field(default_factory=dict)  # of the properties file
    ignored: dict[str, None] = field(default_factory=dict)  # what was read, and has no meaning here

    def add(self, lesser: "Catalogs") -> None:
        """Take in what these do not say already."""
        for name, replicas in lesser.replicas.items():
            self.replicas.setdefault(name, []).extend(replicas)
        for name, other in lesser.transformations.items():
            own = self.transformations.setdefault(name, other)
            own.sites, own.profiles = own.sites | (other.sites | own.sites), other.profiles | own.profiles
        self.patterns += lesser.patterns
        self.checksums = lesser.checksums | self.checksums
        self.sites = lesser.sites | self.sites
        self.profiles = lesser.profiles | self.profiles
        self.ignored |= lesser.ignored

    def replicas_of(self, name: str, by_pattern: bool = True) -> list[ReplicaEntry]:
        """In a pattern's locations, `[0]` stands for the name, and `[1]` for its first group."""
        found = self.replicas.get(name, [])
        for pattern, replicas in self.patterns if by_pattern else ():
            if match := pattern.fullmatch(name):
                groups = {f"[{number}]": match[number] or "" for number in range(pattern.groups + 1)}
                for each in replicas:
                    parts = re.split(r"(\[\d+\])", each.location)
                    found = [*found, ReplicaEntry(each.site, "".join(groups.get(part, part) for part in parts))]
        return found

    def transformation(self, program: str) -> tuple[str, Transformation] | None:
        """A namespace or version that either side leaves out matches any."""
        if program in self.transformations:
            return program, self.transformations[program]
        wanted = split_program(program)
        for name, found in self.transformations.items():
            if all(a == b or not (a and b) for a, b in zip(wanted, split_program(name), strict=True)):
                return name, found
        return None
