"""A run's sites, and the folders in which each keeps a workflow's files."""

import os
from dataclasses import replace

import msgspec

from covey.formats.pegasus_catalogs import SiteEntry, expanded
from covey.model.file_ops import SiteStorage
from covey.model.nodes import BOUNDLESS
from covey.planner.plan_state import Plan, Site
from covey.sites.cpus import granted_cores
from covey.sites.pilot_spec import offer_of, read_spec
from covey.store.run_directory import RunConfig


def sites_of(setup: RunConfig) -> list[Site]:
    """A node whose cores are not stated is taken to be like this one."""
    pilots = [*setup.pilots, *filter(None, [setup.batch])]
    own = [] if pilots and not setup.max_workers else [Site("local", setup.max_workers or granted_cores())]
    sites = {site.name: site for site in own}
    for pilot in pilots:
        spec, offer = read_spec(pilot), offer_of(pilot)
        shape = msgspec.structs.asdict(offer) if offer else spec.options
        known = {key: shape[key] for key in ("cores", "gpus", "memory") if shape.get(key) is not None}
        cores = (shape.get("nodes") or 1) * known.get("cores", granted_cores()) * shape.get("max", 1)
        scratch = os.path.expanduser(expanded(spec.options.get("scratch", "")))
        node = msgspec.structs.replace(BOUNDLESS, **known)
        site = Site(spec.site, cores, node, scratch=scratch, remote=offer is not None)
        if other := sites.get(site.name):
            site = replace(site, cores=cores + other.cores, node=BOUNDLESS, scratch=scratch or other.scratch)
        sites[site.name] = site
    return list(sites.values())


def find_places(plan: Plan) -> None:
    """Below each scratch directory there is a folder of the workflow's own, so that all in it is covey's."""
    if not plan.workflow.logical:
        plan.places = {"": SiteStorage("", os.fsencode(plan.home))}
        return
    own = f"covey-{plan.space}"
    for site in plan.choices.sites:
        entry = plan.workflow.catalogs.sites.get(site.name, SiteEntry())
        scratch = site.scratch or entry.scratch
        folder = os.path.join(plan.home, scratch or ".covey/scratch", own)
        url = f"{entry.scratch_url.rstrip('/')}/{own}" if entry.scratch_url and scratch == entry.scratch else ""
        plan.places[site.name] = SiteStorage(site.name, os.fsencode(folder), url, private=site.remote and bool(scratch))


def output_dir(plan: Plan) -> str:
    stated = plan.choices.output_dir or plan.workflow.catalogs.sites.get("local", SiteEntry()).storage
    return stated or os.path.join(plan.home, "output")
