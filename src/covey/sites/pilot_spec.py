"""Pilots as users write them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from covey.model.errors import InputError
from covey.model.pilots import Options, PilotTemplate
from covey.sites.pilot_keys import KINDS, SHAPE, check_options, check_together, keys_of, show_options, split_options
from covey.stored import stored_name

_PROGRAMS = {"slurm": "sbatch", "pbs": "qsub", "ssh": "ssh"}


@stored_name
class PilotSpec(NamedTuple):
    """A pilot whose values have been checked, with its site's filled in."""

    kind: str
    options: Options

    @property
    def site(self) -> str:
        return str(self.options.get("site", self.kind))

    def __str__(self) -> str:
        return f"{self.kind}:{show_options(self.options)}" if self.options else self.kind


@stored_name
class Pilot:
    """A set of nodes for a run: `Pilot("slurm", nodes=4, walltime="1h")`, or as text, `"slurm:nodes=4,walltime=1h"`.

    The first argument is a kind (`local`, `slurm`, `pbs`, `ssh`) or the name of a site in `covey.toml`.
    """

    def __init__(self, kind: str, /, **options: object) -> None:
        self._spec = _resolve(kind, options)

    def __str__(self) -> str:
        return str(self._spec)

    def __repr__(self) -> str:
        return f"<Pilot {self}>"


def parse_pilot(text: str) -> Pilot:
    kind, _, rest = text.partition(":")
    try:
        options = split_options(rest)
    except InputError as error:
        raise InputError(f'pilot "{text[:200]}": {error}') from None
    return Pilot(kind.strip(), **options)


def read_spec(text: str) -> PilotSpec:
    return parse_pilot(text)._spec


def local_nodes(max_workers: int | None, pilots: Sequence[str]) -> list[dict[str, int]]:
    """What is asked of each launcher on this machine. With pilots, the run has one of its own only on request."""
    wishes = [] if pilots and not max_workers else [{"cores": max_workers} if max_workers else {}]
    for kind, options in map(read_spec, pilots):
        if kind == "local":
            wishes += [{key: options[key] for key in SHAPE if key in options}] * options.get("nodes", 1)
    return wishes


def offer_of(text: str) -> PilotTemplate | None:
    spec = read_spec(text)
    kind, options = spec
    if kind == "local":
        return None
    parts = [options, *options.get("component", ())]
    nodes: int | None = sum(part.get("nodes", 1) for part in parts)
    if kind == "ssh":
        from covey.sites.hosts import parse_hosts

        parts = [options | {"cores": host.cores or options.get("cores")} for host in parse_hosts(options["hosts"])]
        nodes = len(parts)
    elif "job" in options or re.search(r"(?:^| )(?:-[NnwF]|--n(?:ode|tasks))", " ".join(options.get("extra", ()))):
        nodes = None
    least: int = options.get("min", 0)
    return PilotTemplate(
        str(spec),
        spec.site,
        nodes,
        cores=_largest(part.get("cores") for part in parts),
        gpus=_largest(_gpus_of(kind, part) for part in parts),
        memory=_largest(part.get("memory") for part in parts),
        walltime=options.get("walltime"),
        min=least,
        max=options.get("max", max(1, least)),
        idle=options.get("idle", 60.0),
        once="job" in options,
    )


def check(text: str) -> None:
    """Refuse a pilot that could never be submitted from this machine."""
    kind, options = read_spec(text)
    program = "srun" if kind == "slurm" and "job" in options else _PROGRAMS.get(kind)
    if program:
        from shutil import which

        if not which(program):
            raise InputError(f"pilot {kind}: {program} is not on the PATH; load its module, or run where it is")


def _largest(amounts: Iterable[int | None]) -> int | None:
    known = list(amounts)
    return None if None in known else max(amount or 0 for amount in known)


def _gpus_of(kind: str, part: Options) -> int | None:
    counts = re.findall(r"(?:^|,)gpu(?::(?!\d+(?:,|$))[^:,]+)?(?::(\d+))?(?=,|$)", part.get("gres", ""))
    if counts or "gpus" in part:
        return int(part.get("gpus", 0)) + sum(int(count or 1) for count in counts)
    # A whole node comes with whatever it has. A part of one has only what was asked for.
    return 0 if kind in ("slurm", "pbs") and "cores" in part and not {"extra", "select"} & set(part) else None


def _resolve(name: str, given: Mapping[str, object]) -> PilotSpec:
    kind = name
    options: Options = {}
    if name not in KINDS:
        from covey.sites.config_file import find_site

        kind, options = find_site(name)
    try:
        own = check_options(keys_of(kind), given)
        options = options | own
        check_together(kind, options)
    except InputError as error:
        raise InputError(f"pilot {name}: {error}") from None
    return PilotSpec(kind, {key: options[key] for key in keys_of(kind) if key in options})
