"""Each task's program and options, from the transformation and site catalogs, at each site that can run it."""

from covey.formats.abstract_workflow import WorkflowTask
from covey.formats.pegasus_catalogs import Installation, ReplicaEntry, SiteEntry, Transformation, split_program
from covey.model.task_spec import Template
from covey.planner.graph import Graph
from covey.planner.plan_state import Binding, Plan, Site
from covey.planner.profiles import apply_profiles

_TAGS = ("pegasus.label", "pegasus.group")


def bind(plan: Plan) -> None:
    known: dict[object, Binding] = {}
    for task in plan.workflow.tasks:
        if task.template:
            if id(task.template) not in known:
                known[id(task.template)] = _bind_command(plan, task.template)
            plan.bindings.append(known[id(task.template)])
            continue
        own = tuple(item for item in task.profiles.items() if item[0] not in _TAGS) if task.profiles else ()
        key = task.kind, task.kind == "program" and task.program, task.requires, own
        if key not in known:
            known[key] = _bind_program(plan, task, dict(own))
        plan.bindings.append(known[key])
    if plan.workflow.logical and not plan.pretends and _complete_files(plan):
        plan.graph = Graph(plan.workflow)
    if ignored := plan.workflow.catalogs.ignored:
        plan.notes.append(f"{plan.workflow.file}: these have no meaning here, and are ignored: {', '.join(ignored)}")


def _fitting(sites: list[Site], templates: dict[str, Template]) -> dict[str, Template]:
    """If there is none, the run itself will say what is lacking."""
    fits = {}
    for site in sites:
        if template := templates.get(site.name):
            needs, node = template.needs, site.node
            if needs.cores <= node.cores and needs.memory <= node.memory and needs.gpus <= node.amounts[1]:
                fits[site.name] = template
    return fits or templates


def _bind_command(plan: Plan, template: Template) -> Binding:
    sites = plan.choices.sites
    if template.needs.site:
        return Binding({template.needs.site: template})
    return Binding(_fitting(sites, {site.name: template for site in sites}))


def _bind_program(plan: Plan, task: WorkflowTask, own: dict[str, str]) -> Binding:
    workflow, base, sites = plan.workflow, plan.choices.base, plan.choices.sites
    catalogs = workflow.catalogs
    name, transformation = (task.kind == "program" and catalogs.transformation(task.program)) or ("", Transformation())
    binding = Binding({})
    files = dict.fromkeys(transformation.files)
    for site, (listed, installation) in _installations(transformation, sites).items():
        at_site = catalogs.sites.get(site, SiteEntry()).profiles
        layers = catalogs.profiles, workflow.profiles, own, at_site, transformation.profiles
        template, profiles = apply_profiles(base, (*layers, installation.profiles), catalogs.ignored)
        binding.templates[site], binding.profiles[site] = template, profiles
        if "selector.pfn" in profiles or task.kind != "program" or not installation.location:
            binding.programs[site] = profiles.get("selector.pfn") or split_program(task.program)[1]
        elif installation.installed:
            binding.programs[site], binding.installed[site] = installation.location, (listed, installation.location)
        else:
            files[staged := _stage(plan, name, listed, installation)] = None
            binding.programs[site] = f"./{staged}"
    files |= _required_files(plan, [*task.requires, *transformation.requires], {name})
    binding.files = tuple(files)
    asked = base.needs.site or binding.profile("").get("selector.execution.site")
    if asked in binding.templates:
        binding.templates = {asked: binding.templates[asked]}
    elif asked and not base.needs.site:
        catalogs.ignored[f'the execution site "{asked}"'] = None
    binding.free = len(binding.templates) == len(sites) and len(set(binding.templates.values())) == 1
    binding.templates = _fitting(sites, binding.templates)
    return binding


def _installations(transformation: Transformation, sites: list[Site]) -> dict[str, tuple[str, Installation]]:
    """A catalog that knows none of the run's sites was written for others, and any of its entries is worth a try."""
    entries = transformation.sites
    ranked = sorted(entries.items(), key=lambda item: (item[1].installed, item[0] != "local"))
    spare = ranked[0] if ranked else ("", Installation("", installed=True))
    serves_all = not spare[1].installed or all(site.name not in entries for site in sites)
    return {
        site.name: (site.name, entries[site.name]) if site.name in entries else spare
        for site in sites
        if site.name in entries or serves_all
    }


def _stage(plan: Plan, program: str, site: str, installation: Installation) -> str:
    """Make a program a file like any other, under the name that Pegasus gives it."""
    catalogs, name = plan.workflow.catalogs, "-".join(filter(None, split_program(program)))
    if name in plan.executables and catalogs.replicas[name][0].location != installation.location:
        name = f"{name}-{site}"
    catalogs.replicas[name] = [ReplicaEntry(site, installation.location)]
    if installation.sha256:
        catalogs.checksums[name] = installation.sha256
    plan.executables.add(name)
    return name


def _required_files(plan: Plan, programs: list[str], seen: set[str]) -> dict[str, None]:
    files: dict[str, None] = {}
    while programs:
        found = plan.workflow.catalogs.transformation(programs.pop())
        if found and found[0] not in seen:
            name, transformation = found
            seen.add(name)
            programs += transformation.requires
            files |= dict.fromkeys(transformation.files)
            if entry := next((item for item in transformation.sites.items() if not item[1].installed), None):
                files[_stage(plan, name, *entry)] = None
    return files


def _complete_files(plan: Plan) -> bool:
    """Add those that tasks use without listing them. Tell whether there were any."""
    written, added = set(plan.graph.producers), False
    for task, binding in zip(plan.workflow.tasks, plan.bindings, strict=True):
        if binding.files or task.kind == "workflow" or any(task.streams):
            before = len(task.inputs) + len(task.outputs)
            wanted = [*binding.files, task.streams[0], task.program if task.kind == "workflow" else None]
            task.inputs += [name for name in dict.fromkeys(wanted) if name and name not in task.inputs]
            for name in task.streams[1:]:
                if name and name not in written:
                    written.add(name)
                    task.outputs.append(name)
            added |= len(task.inputs) + len(task.outputs) > before
    return added
