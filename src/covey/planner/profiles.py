"""Pegasus's profiles as covey's options."""

import re
from collections.abc import Callable, Iterable

from covey.formats.abstract_workflow import amount
from covey.formats.pegasus_catalogs import Profiles, expanded
from covey.model.errors import InputError
from covey.model.options import with_option
from covey.model.task_spec import Template
from covey.model.units import parse_count, parse_duration, parse_number


def _megabytes(text: str) -> str:
    return f"{text}M" if re.fullmatch(r"[\d.]+", text) else text


def _minutes(text: str) -> float:
    return 60 * parse_number(text)


# Where one place has two keys for the same option, the later counts.
_OPTIONS: dict[str, tuple[str, Callable[[str], object]]] = {
    "pegasus.pmc_request_cpus": ("cores", str),
    "globus.count": ("cores", str),
    "pegasus.cores": ("cores", str),
    "condor.request_cpus": ("cores", str),
    "pegasus.gpus": ("gpus", str),
    "condor.request_gpus": ("gpus", str),
    "pegasus.pmc_request_memory": ("memory", _megabytes),
    "globus.maxmemory": ("memory", _megabytes),
    "pegasus.memory": ("memory", _megabytes),
    "condor.request_memory": ("memory", _megabytes),
    "pegasus.maxwalltime": ("timeout", _minutes),
    "globus.maxwalltime": ("timeout", _minutes),
    "dagman.retry": ("retries", str),
    "pegasus.pmc_priority": ("priority", str),
    "dagman.priority": ("priority", str),
    "condor.priority": ("priority", str),
}
# What the steps of the planner read, each with what its value must be.
_OF_STEPS: dict[str, Callable[[str], object]] = {
    "pegasus.label": str,
    "pegasus.group": str,
    "pegasus.runtime": lambda text: amount(parse_number(text)) or 0,
    "pegasus.clusters.size": lambda text: parse_count(text, 1),
    "pegasus.clusters.num": lambda text: parse_count(text, 1),
    "pegasus.clusters.maxruntime": parse_duration,
    "globus.jobtype": str,
    "selector.execution.site": str,
    "selector.pfn": str,
}
_RENAMED = {
    "pegasus.collapse": "pegasus.clusters.size",
    "pegasus.bundle": "pegasus.clusters.num",
    "pegasus.job.runtime": "pegasus.runtime",
    "hints.execution.site": "selector.execution.site",
    "hints.executionpool": "selector.execution.site",
    "hints.pfn": "selector.pfn",
}


def apply_profiles(
    template: Template, layers: Iterable[Profiles], ignored: dict[str, None]
) -> tuple[Template, Profiles]:
    """Later layers outrank earlier ones. Give also the variables, and what the steps read."""
    rest: Profiles = {}
    for layer in layers:
        for key in [*(key for key in layer if key not in _OPTIONS), *(key for key in _OPTIONS if key in layer)]:
            text = layer[key] if key.startswith("env.") else expanded(layer[key]).strip()
            key = _RENAMED.get(key, key)
            try:
                if key in _OPTIONS:
                    template = with_option(template, _OPTIONS[key][0], _OPTIONS[key][1](text))
                elif key in _OF_STEPS:
                    rest[key] = str(_OF_STEPS[key](text))
                elif key.startswith("env."):
                    with_option(template, "env", {key[4:]: text})
                    rest[key] = text
                else:
                    ignored[f"the profile {key}"] = None
            except InputError:
                ignored[f'the profile {key} = "{text[:60]}"'] = None
    if rest.get("globus.jobtype") == "mpi":
        template = with_option(with_option(template, "ranks", template.needs.cores), "cores", None)
    return template, rest
