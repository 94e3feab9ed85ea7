"""Pegasus's catalogs, which say where files are, where programs are, and what sites are like.

The settings of sub-workflows are pickles of these dataclasses, so keep the names of their fields.
"""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from covey.stored import stored_name

Profiles = dict[str, str]
"""The values of profiles by `namespace.key`, which is in lower case but for the names of variables."""

CONTAINER_PROFILE = "container.image"
"""Under this key, an installation's profiles have the image in which its program runs."""

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_PROGRAM = re.compile(r"(?:(.*?)::)?(.*?)(?::([^:]*))?", re.DOTALL)


class ProgramName(NamedTuple):
    """The parts of a transformation's `namespace::name:version`. A part that is left out is empty."""

    namespace: str
    name: str
    version: str

    def matches(self, other: "ProgramName") -> bool:
        """Return whether the two agree in every part that both have."""
        return all(own == theirs for own, theirs in zip(self, other, strict=True) if own and theirs)


def profile_key(namespace: str, key: str) -> str:
    """Return the key under which `Profiles` holds a profile."""
    return f"env.{key}" if namespace.lower() == "env" else f"{namespace}.{key}".lower()


def program_name(namespace: str | None, name: str, version: str | None) -> str:
    """Return a transformation's full name, `namespace::name:version`."""
    return f"{namespace or ''}::{name}:{version or ''}"


def split_program(program: str) -> ProgramName:
    match = _PROGRAM.fullmatch(program)
    assert match
    return ProgramName(*match.groups(default=""))


def expand_variables(text: str) -> str:
    """Return the text with each `${VARIABLE}` that the planner's environment has filled in, as Pegasus does."""
    if "${" not in text:
        return text
    return _VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), text)


def resolve_location(text: str, file: str) -> str:
    """Return a location as a URL or an absolute path. A relative path starts from the `file` that names it."""
    text = expand_variables(text.strip())
    if text.startswith("file:"):
        text = re.sub(r"^file:(?://(?:localhost(?=/))?)?", "", text)
        if "%" in text and not os.path.exists(text):
            text = unquote(text)
    elif "://" in text:
        return text
    return text if text.startswith("/") else os.path.abspath(os.path.join(os.path.dirname(file), text))


@stored_name
@dataclass(slots=True)
class ReplicaEntry:
    """One location of a file in the replica catalog."""

    site: str
    location: str


@stored_name
@dataclass
class Installation:
    """A transformation's program at one site."""

    location: str
    installed: bool  # Otherwise it is copied to wherever it is to run.
    profiles: Profiles = field(default_factory=dict)
    sha256: str = ""


@stored_name
@dataclass
class Transformation:
    """A program in the transformation catalog, with the other transformations and the files that it needs."""

    sites: dict[str, Installation] = field(default_factory=dict)
    profiles: Profiles = field(default_factory=dict)
    requires: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


@stored_name
@dataclass
class SiteEntry:
    """A site in the site catalog."""

    scratch: str = ""
    scratch_url: str = ""
    storage: str = ""  # The path or URL to which outputs are delivered.
    profiles: Profiles = field(default_factory=dict)


@stored_name
@dataclass
class Catalogs:
    """The replica, transformation and site catalogs of one workflow."""

    replicas: dict[str, list[ReplicaEntry]] = field(default_factory=dict)
    patterns: list[tuple[re.Pattern[str], list[ReplicaEntry]]] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)
    transformations: dict[str, Transformation] = field(default_factory=dict)
    sites: dict[str, SiteEntry] = field(default_factory=dict)
    profiles: Profiles = field(default_factory=dict)  # Those of the properties file.
    ignored: dict[str, None] = field(default_factory=dict)  # An ordered set of what has no meaning here.
    site_profiles: tuple[tuple[str, str, str], ...] = ()  # Each is a site, a key and a value from the properties file.
    registry: tuple[str, bool] | None = None  # The replica catalog for outputs, and whether it is text or else YAML.

    def add(self, lesser: "Catalogs") -> None:
        """Merge other catalogs into these. Where both speak of the same thing, these count."""
        for name, replicas in lesser.replicas.items():
            self.replicas.setdefault(name, []).extend(replicas)
        for name, other in lesser.transformations.items():
            own = self.transformations.setdefault(name, other)
            new_sites = {site: entry for site, entry in other.sites.items() if site not in own.sites}
            own.sites = own.sites | new_sites
            own.profiles = other.profiles | own.profiles
        self.patterns += lesser.patterns
        self.checksums = lesser.checksums | self.checksums
        self.sites = lesser.sites | self.sites
        self.profiles = lesser.profiles | self.profiles
        self.ignored |= lesser.ignored
        self.site_profiles = lesser.site_profiles + self.site_profiles
        self.registry = self.registry or lesser.registry

    def profiles_of_site(self, site: str) -> Profiles:
        """Return a site's profiles. Those in the properties file outrank those in the site catalog."""
        overrides = {key: value for name, key, value in self.site_profiles if name == site}
        return self.sites.get(site, SiteEntry()).profiles | overrides

    def replicas_of(self, name: str) -> list[ReplicaEntry]:
        """Return the replica catalog's entries for a file, followed by those of the patterns that match its name."""
        entries = self.replicas.get(name, [])
        for pattern, pattern_entries in self.patterns:
            if match := pattern.fullmatch(name):
                entries = entries + [_with_groups(entry, match) for entry in pattern_entries]
        return entries

    def transformation(self, program: str) -> tuple[str, Transformation] | None:
        """Return the full name and the entry of a program. A namespace or version that is left out matches any."""
        if program in self.transformations:
            return program, self.transformations[program]
        wanted = split_program(program)
        for name, transformation in self.transformations.items():
            if wanted.matches(split_program(name)):
                return name, transformation
        return None


def _with_groups(entry: ReplicaEntry, match: re.Match[str]) -> ReplicaEntry:
    """Return a pattern's entry for one file. In its location, `[0]` is the name and `[1]` its first group."""
    groups = {f"[{number}]": match[number] or "" for number in range(match.re.groups + 1)}
    filled = re.sub(r"\[\d+\]", lambda reference: groups.get(reference[0], reference[0]), entry.location)
    return ReplicaEntry(entry.site, filled)
