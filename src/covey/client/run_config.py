"""What a user asks of a run, checked before anything starts."""

from collections.abc import Iterable, Mapping

from covey.model import limits
from covey.model.errors import InputError
from covey.model.option_parsers import parse_resources
from covey.model.pilots import PilotTemplate
from covey.model.units import parse_count
from covey.sites.pilot_spec import Pilot, check, local_nodes, offer_of, parse_pilot, read_spec
from covey.store.run_directory import RunConfig


def make_setup(
    max_workers: int | None,
    pilots: Iterable[Pilot | str] | Pilot | str,
    depth: int | None,
    total_resources: Mapping[str, object] | None,
    *,
    standing: bool = False,
    batch: str | None = None,
    routing: object = None,
    order: object = None,
) -> RunConfig:
    given = [pilots] if isinstance(pilots, Pilot | str) else pilots
    specs = tuple(map(_checked, given))
    max_workers, depth = _count("max_workers", max_workers, 1, limits.CORES), _count("depth", depth, 0, 3)
    try:
        totals = dict(parse_resources(total_resources or {}))
    except InputError as error:
        raise InputError(f"total_resources: {error}") from None
    if depth == 0 and (nodes := len(local_nodes(max_workers, specs))) > 1:
        raise InputError(f"depth 0 is one launcher alone, and this run has {nodes} nodes; leave the depth out")
    if depth == 0 and any(map(offer_of, specs)):
        raise InputError("depth 0 is one launcher alone, and this run has pilots; leave the depth out")
    if batch is not None:
        if read_spec(batch).kind in ("local", "ssh") or "job" in read_spec(batch).options:
            raise InputError("--batch needs a pilot that a batch system queues, such as slurm:nodes=4,walltime=1h")
        if max_workers or specs or standing:
            raise InputError("--batch runs on its own allocations, until its tasks are done; leave -j and --pilot out")
        batch = _checked(batch)
    setup = RunConfig(
        max_workers=max_workers, pilots=specs, depth=depth, total_resources=totals, standing=standing, batch=batch
    )
    if routing is None and order is None:
        return setup
    from covey.client.policies import with_policies

    return with_policies(setup, routing, order)


def _checked(pilot: Pilot | str) -> str:
    check(spec := str(parse_pilot(str(pilot))))
    return spec


def read_offer(pilot: Pilot | str) -> PilotTemplate:
    """For a live run. A `local` pilot starts at once and stays, as it would have with the run."""
    spec = read_spec(text := _checked(pilot))
    cores, gpus, memory = map(spec.options.get, ("cores", "gpus", "memory"))
    return offer_of(text) or PilotTemplate(text, spec.site, spec.options.get("nodes", 1), cores, gpus, memory, min=1)


def _count(name: str, value: object, least: int, most: int) -> int | None:
    try:
        return None if value is None else parse_count(value, least, most)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
