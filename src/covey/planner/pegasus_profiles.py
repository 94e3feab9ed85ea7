"""The translation of Pegasus's profiles into covey's task options."""

import math
import re
from collections.abc import Callable, Iterable

from covey.formats.abstract_workflow import parse_amount
from covey.formats.pegasus_catalogs import CONTAINER_PROFILE, Profiles, expand_variables
from covey.model.errors import InputError
from covey.model.options import with_option
from covey.model.task_spec import Template
from covey.model.units import parse_count, parse_duration, parse_number


def _megabytes(text: str) -> str:
    return f"{text}M" if re.fullmatch(r"[\d.]+", text) else text


def _minutes(text: str) -> float:
    return 60 * parse_number(text)


def _data_configuration(text: str) -> str:
    if text.lower() not in ("sharedfs", "nonsharedfs", "condorio"):
        raise InputError("unknown data configuration")
    return text.lower()


_CHECKPOINT_SECONDS = 5.0  # Without `maxwalltime`, Pegasus gives a job so long to write its checkpoint.

# The profiles that set a task option, each with that option and the conversion of its value.
# If one layer has two keys for the same option, the one that comes later here counts.
_OPTIONS: dict[str, tuple[str, Callable[[str], object]]] = {
    "pegasus.pmc_request_cpus": ("cores", str),
    "globus.count": ("cores", str),
    "pegasus.cores": ("cores", str),
    "condor.request_cpus": ("cores", str),
    "pegasus.gpus": ("gpus", str),
    "condor.request_gpus": ("gpus", str),
    "globus.maxmemory": ("memory", _megabytes),
    "pegasus.memory": ("memory", _megabytes),
    "condor.request_memory": ("memory", _megabytes),
    "pegasus.maxwalltime": ("timeout", _minutes),
    "globus.maxwalltime": ("timeout", _minutes),
    CONTAINER_PROFILE: ("container", str),
    "dagman.retry": ("retries", str),
    "pegasus.pmc_priority": ("priority", str),
    "dagman.priority": ("priority", str),
    "condor.priority": ("priority", str),
}
# The profiles that the steps of planning read, each with the parser that checks its value.
_FOR_PLANNING: dict[str, Callable[[str], object]] = {
    "pegasus.label": str,
    "pegasus.group": str,
    "pegasus.runtime": lambda text: parse_amount(parse_number(text)) or 0,
    "pegasus.clusters.size": lambda text: parse_count(text, 1),
    "pegasus.clusters.num": lambda text: parse_count(text, 1),
    "pegasus.clusters.maxruntime": parse_duration,
    "pegasus.clusterer.preference": str.lower,
    "pegasus.data.configuration": _data_configuration,
    "pegasus.exitcode.failuremsg": str,
    "pegasus.exitcode.successmsg": str,
    "pegasus.checkpoint.time": lambda text: parse_duration(_minutes(text)),
    "pegasus.nodes": lambda text: parse_count(text, 1),
    "pegasus.ppn": lambda text: parse_count(text, 1),
    "globus.jobtype": str,
    "selector.execution.site": str,
    "selector.pfn": str,
}
# Older versions of Pegasus had other names for these.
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
    """Return the template with the options that the profiles set, and the profiles for variables and for planning.

    Later layers outrank earlier ones. Profiles that are unknown or malformed are added to `ignored`.
    """
    kept: Profiles = {}
    for layer in layers:
        options = [key for key in _OPTIONS if key in layer]
        others = [key for key in layer if key not in _OPTIONS]
        for given_key in others + options:
            key = _RENAMED.get(given_key, given_key)
            text = layer[given_key]
            if not key.startswith("env."):
                text = expand_variables(text).strip()
            try:
                if key in _OPTIONS:
                    option, convert = _OPTIONS[key]
                    template = with_option(template, option, convert(text))
                elif key in _FOR_PLANNING:
                    kept[key] = str(_FOR_PLANNING[key](text))
                elif key.startswith("env."):
                    with_option(template, "env", {key.removeprefix("env."): text})  # This only checks it.
                    kept[key] = text
                else:
                    ignored[f"the profile {key}"] = None
            except InputError:
                ignored[f'the profile {key} = "{text[:60]}"'] = None
    layout = [key for key in ("pegasus.nodes", "pegasus.ppn") if key in kept]
    if kept.get("globus.jobtype") == "mpi":  # What was counted as cores is then the number of ranks.
        ranks = template.needs.cores if template.needs.cores > 1 else math.prod(int(kept[key]) for key in layout)
        template = with_option(with_option(template, "ranks", ranks), "cores", None)
    else:
        ignored |= dict.fromkeys(f"the profile {key}" for key in layout)
    if checkpoint_time := float(kept.get("pegasus.checkpoint.time", 0)):
        # Pegasus sends SIGTERM then, and SIGKILL when half of the remaining time has passed.
        lead = max(0, (template.timeout or 0) - checkpoint_time) / 2 or _CHECKPOINT_SECONDS
        template = with_option(with_option(template, "timeout", checkpoint_time + lead), "signal", f"TERM@{lead:f}")
    if template.needs.software:
        from covey.files.software_identity import identify_software

        template = identify_software(template)
    return template, kept
