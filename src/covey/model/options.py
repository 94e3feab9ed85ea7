"""All that follows from the table of task options in model/option_table.py.

Python keywords, command-line flags, YAML keys, the MCP schema, `covey why`, the planner's clustering, the keys of
batches, workers and caches, what a volunteer is sent, and the manual's table all read `OPTIONS`. None of them has a
list of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from covey.model import limits
from covey.model import option_row as row
from covey.model.errors import InputError
from covey.model.option_row import Option, Way
from covey.model.option_table import COPY_IS_ON_ONE_NODE
from covey.model.option_table import OPTIONS as OPTIONS
from covey.model.task_spec import Needs, Replication, Software, Template

SOFTWARE_OPTIONS = frozenset(name for name, option in OPTIONS.items() if option.part == "software")
"""After setting any of these, a submitter must call `identify_software`."""


def with_option(template: Template, name: str, value: object) -> Template:
    """Return a template like this one, with an option set to what a user gave. None restores the default.

    The InputError for a bad value does not name the option, since only the caller knows how it was spelt.
    """
    option = OPTIONS[name]
    if value is None:
        return option.put(template, option.default)
    parsed: Any = option.parse(value)
    if option.adds_up:
        parsed = tuple(dict(option.value_in(template) + parsed).items())
    return option.put(template, parsed)


# Options that cannot go together.


def _refusals_by_way() -> dict[Way, list[tuple[Option, str]]]:
    refusals: dict[Way, list[tuple[Option, str]]] = {}
    for option in OPTIONS.values():
        for way, message in option.refused_for.items():
            refusals.setdefault(way, []).append((option, message))
    return refusals


_REFUSALS = _refusals_by_way()


def why_refused(template: Template) -> str | None:
    """Return why a template's options cannot work together or with its kind of work, or None if they can."""
    if template.replication and (reason := _why_not_replicated(template.replication, template.needs)):
        return reason
    if template.needs.role and (reason := _why_not_long_lived(template)):
        return reason
    software = template.needs.software
    if software and software.conda and (software.python or software.container):
        return "conda brings its own programs and Python, so it cannot go with python or container"
    for way, refusals in _REFUSALS.items():
        if row.IS_IN_WAY[way](template):
            for option, message in refusals:
                if option.is_set_in(template):
                    return message
    return None


def check_options(template: Template) -> None:
    """Raise InputError if `why_refused` has a reason."""
    if reason := why_refused(template):
        raise InputError(reason)


def _why_not_long_lived(template: Template) -> str | None:
    if template.replication:
        return "an actor or a service has no replicas; for several instances of an actor, give `count`"
    if row.IS_IN_WAY["threads"](template):
        return 'an actor has a process to itself, so it cannot have executor="thread"; async methods overlap'
    if row.IS_IN_WAY["volunteers"](template):
        return "volunteers cannot be called, so an actor or a service cannot be for their site"
    return None


def _why_not_replicated(replication: Replication, needs: Needs) -> str | None:
    if replication.quorum > replication.replicas:
        return f"quorum={replication.quorum} needs as many replicas, and it has replicas={replication.replicas}"
    if replication.spares and not replication.size:
        return "spares are for the processes of a group; give its size"
    if needs.spread:
        return COPY_IS_ON_ONE_NODE
    count = replication.size * replication.replicas + replication.spares
    if count > limits.GROUP_COPIES:
        return f"{count:,} copies are too many for one group; the limit is {limits.GROUP_COPIES:,}"
    return None


# The keys of batches, workers and caches.


def _getter(*splits: str) -> Callable[[Template], object]:
    """Return a quick function that gives a template's context, and its values of the options that split these."""
    paths = []
    for option in OPTIONS.values():
        if option.splits in splits:
            # A part that may be None is compared whole.
            within_needs = {"needs": f"needs.{option.name}", "software": "needs.software"}
            paths.append(within_needs.get(option.part) or option.part or option.name)
    return attrgetter("context", *dict.fromkeys(paths))


_batch_options = _getter("batches", "workers")
_worker_options = _getter("workers")


def batch_key(template: Template) -> object:
    """Return what is equal for two templates if one process can run their tasks in one batch."""
    return type(template.work), _batch_options(template)


def worker_key(template: Template) -> object:
    """Return what must be equal for two templates if one warm worker is to run the tasks of both."""
    return _worker_options(template)


_HASHED_BY_POSITION = ("cwd", "env", "ranks")


def digest_extras(template: Template) -> list[tuple[str, object]]:
    """Return what must be appended to the parts of a cache key or a command's digest, for it to count every option.

    `cwd`, `env` and `ranks` have had places of their own in each digest since the first release. Any other hashed
    option follows by name, and only if it is set, so that the digests in old catalogs stay valid.
    """
    extras: list[tuple[str, object]] = [
        (option.name, option.value_in(template))
        for option in OPTIONS.values()
        if option.hashed and option.name not in _HASHED_BY_POSITION and option.is_set_in(template)
    ]
    if template.needs.software:
        extras.append(("software", template.needs.software.digest))
    return extras


# The planner's clusters.

_NEVER_CLUSTERED = [option for option in OPTIONS.values() if not option.merge]


def can_be_clustered(template: Template) -> bool:
    """Return whether a task's options allow it to run with others as one task."""
    return not any(option.is_set_in(template) for option in _NEVER_CLUSTERED)


def merge_for_cluster(members: Sequence[Template], base: Template) -> Template:
    """Return the template of a task that runs these one after the other. `base` has the command line's options."""
    merged = members[0]
    for option in OPTIONS.values():
        if option.merge:
            value = option.merge([option.value_in(member) for member in members], option.value_in(base))
            if value != option.value_in(merged):
                merged = option.put(merged, value)
    return merged


# What others are told of a template.


def for_untrusted_host(template: Template) -> Template:
    """Return the whole template, less its private options and the variables of the submitter's own environment."""
    for option in _PRIVATE:
        template = option.put(template, option.default)
    return replace(template, env=template.own_env, ambient=())


_PRIVATE = [option for option in OPTIONS.values() if option.private]


def describe_needs(needs: Needs) -> str:
    """Return the resources that a task asks for in the words of the options, as in `ranks=4, cores=2`."""
    template = Template(needs=replace(needs, software=None))
    described = dict(_described(template))
    if not needs.nodes:
        described.setdefault("cores", f"cores={needs.cores}")
    widest_first = [described.pop(name, "") for name in ("nodes", "ranks", "cores")]
    return ", ".join(filter(None, [*widest_first, *described.values()]))


def describe_software(software: Software) -> str:
    return ", ".join(describe_other_options(Template(needs=Needs(software=software))))


def describe_other_options(template: Template) -> list[str]:
    """Return `name=value` for each option that is set, apart from those in `describe_needs`."""
    return [text for name, text in _described(template) if OPTIONS[name].part != "needs"]


def _described(template: Template) -> Iterator[tuple[str, str]]:
    for option in OPTIONS.values():
        if option.show and option.is_set_in(template):
            text = option.show(option.value_in(template))
            # Amounts bring their own names.
            yield option.name, text if option.form == "amounts" else f"{option.name}={text}"
