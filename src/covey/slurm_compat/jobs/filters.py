"""The options with which squeue, scancel and sacct choose among jobs."""

import os
from collections.abc import Iterable, Iterator

from covey.sites.spec_parsing.host_lists import expand
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.fields import STATE_CODES, JobFields
from covey.slurm_compat.jobs.rows import JobRow
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.jobs.user import user_name
from covey.slurm_compat.parsing.grammar import Options
from covey.slurm_compat.parsing.values import split_list

# Each of these options lists values for the attribute of JobFields that has its name.
_FIELD_FILTERS = ("name", "partition", "account", "qos")

FILTER_OPTIONS = (*_FIELD_FILTERS, "user", "me", "state", "states", "nodelist")


def filter_rows(jobs: JobTable, rows: Iterable[JobRow], options: Options) -> Iterator[JobRow]:
    """Yield the rows that pass every filter among the options."""
    states = _wanted_states(options)
    if "user" in options and not {user_name(), str(os.getuid())} & set(split_list(options["user"])):
        return
    wanted_values = {name: set(split_list(options[name])) for name in _FIELD_FILTERS if name in options}
    nodes = set(expand(options.get("nodelist", "")))
    for row in rows:
        fields = JobFields(jobs, row)
        if not states & {"ALL", fields.state, fields.state_code}:
            continue
        if any(getattr(fields, name) not in wanted for name, wanted in wanted_values.items()):
            continue
        if not nodes or any(node.name in nodes for node in fields.nodes):
            yield row


def _wanted_states(options: Options) -> set[str]:
    """Return the names and codes of states that are asked for. squeue's option is `states`, the others' `state`."""
    states = set(split_list(options.get("states", options.get("state", "all")).upper()))
    if unknown := sorted(states - {"ALL", *STATE_CODES, *STATE_CODES.values()}):
        raise SlurmError(f"Invalid job state specified: {unknown[0]}")
    return states
