"""What a user asks of a run, checked before anything starts."""

from collections.abc import Iterable, Mapping

from covey.model import limits
from covey.model.errors import InputError
from covey.model.options import parse_resources
from covey.model.units import parse_count
from covey.sites.pilots import Pilot, local_nodes, parse_pilot
from covey.store.rundir import Setup


def make_setup(
    max_workers: int | None,
    pilots: Iterable[Pilot | str] | Pilot | str,
    depth: int | None,
    resources: Mapping[str, object] | None,
    *,
    standing: bool = False,
) -> Setup:
    given = [pilots] if isinstance(pilots, Pilot | str) else pilots
    specs = tuple(str(parse_pilot(str(pilot))) for pilot in given)
    max_workers, depth = _count("max_workers", max_workers, 1, limits.CORES), _count("depth", depth, 0, 3)
    try:
        totals = dict(parse_resources(resources or {}))
    except InputError as error:
        raise InputError(f"resources: {error}") from None
    if depth == 0 and (nodes := len(local_nodes(max_workers, specs))) > 1:
        raise InputError(f"depth 0 is one launcher alone, and this run has {nodes} nodes; leave the depth out")
    return Setup(max_workers=max_workers, pilots=specs, depth=depth, resources=totals, standing=standing)


def _count(name: str, value: object, least: int, most: int) -> int | None:
    try:
        return None if value is None else parse_count(value, least, most)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
