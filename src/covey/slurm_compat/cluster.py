"""Describes the run's nodes, present and to come, as the cluster that a job is sized for."""

import os
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from covey.model.nodes import BOUNDLESS, Capacity, Node
from covey.model.pilots import PilotTemplate
from covey.report.timeline import Timeline
from covey.sites.pilot_spec import pilot_template_of

PARTITION = "covey"
"""The name of the partition of a job that names none."""

_ASSUMED_PILOT_NODES = 1024  # for a pilot whose spec does not say


class Cluster(NamedTuple):
    """The nodes that jobs can run on."""

    groups: list[list[Capacity]]  # One job can span the nodes of one group: the run's own, or one pilot's.
    node_names: dict[str, str]  # covey's name for each node, by the name that jobs see
    has_virtual_nodes: bool  # Several nodes are on one host, so jobs see covey's names in place of host names.


def describe_cluster(timeline: Timeline, pilot_specs: Sequence[str]) -> Cluster:
    """Return the cluster as of the timeline's last refresh. `pilot_specs` are those that the run was started with."""
    launchers = [node for node in timeline.nodes.values() if node.capacity and node.state != "stopped"]
    templates = [template for spec in pilot_specs if (template := pilot_template_of(spec))]
    templates += timeline.replayed.added_pilot_templates.values()

    specs = [*pilot_specs, *(template.spec for template in templates)]
    has_local_pilot = any(spec.startswith("local") for spec in specs)
    has_virtual_nodes = has_local_pilot and (len(launchers) > 1 or bool(templates))
    node_names = {node.name if has_virtual_nodes else _host_of(node): node.name for node in launchers}
    return Cluster(_groups(timeline, launchers, templates), node_names, has_virtual_nodes)


def _groups(timeline: Timeline, launchers: list[Node], templates: list[PilotTemplate]) -> list[list[Capacity]]:
    """Return the run's own nodes, if it has any, and the nodes of one pilot of each kind."""
    pilots = timeline.replayed.pilots
    own_nodes = []
    seen_capacities: dict[str, Capacity] = {}  # of the first node of each pilot spec
    for node in launchers:
        assert node.capacity
        if pilot := _pilot_above(node, timeline.nodes, pilots):
            seen_capacities.setdefault(pilots[pilot].spec, node.capacity)
        else:
            own_nodes.append(node.capacity)
    groups = [own_nodes] if own_nodes else []
    for template in templates:
        capacity = seen_capacities.get(template.spec) or _promised_capacity(template)
        groups.append([capacity] * (template.nodes or _ASSUMED_PILOT_NODES))
    return groups


def _pilot_above(node: Node, nodes: Mapping[str, Node], pilots: Container[str]) -> str | None:
    """Return the pilot that a node belongs to, if any. The manager at the top of a pilot has the pilot's name."""
    name = node.parent
    while name and name not in pilots:
        name = nodes[name].parent if name in nodes else None
    return name


def _promised_capacity(template: PilotTemplate) -> Capacity:
    """Return what a pilot's spec says of its nodes, with no bound on what it leaves open."""
    gpus = BOUNDLESS.gpus if template.gpus is None else template.gpus
    return Capacity(template.cores or BOUNDLESS.cores, gpus, template.memory or BOUNDLESS.memory)


def _host_of(node: Node) -> str:
    return node.host or os.uname().nodename
