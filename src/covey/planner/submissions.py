"""A plan as the tasks that a run is given: the jobs in the workflow's order, and then the data tasks."""

import os
from urllib.parse import quote

from msgspec.structs import replace

from covey.files.catalog import key_of
from covey.formats.batches import BATCH
from covey.formats.pegasus_catalogs import expanded
from covey.model import file_ops as c
from covey.model.commands import SHELL, argv_of, fill, pack_params, pack_params_and_file_ops
from covey.model.id_ranges import merge_spans
from covey.model.options import merge_for_cluster
from covey.model.task_spec import Command, CommandWithFiles, Condition, Needs, Span, Submission, Template
from covey.planner.checks import split_arguments
from covey.planner.file_locations import FileLocations
from covey.planner.identities import Identities
from covey.planner.plan_state import Plan
from covey.planner.staging import is_external, origin_of
from covey.system.processes import python_command

_After = tuple[tuple[int, int], ...]


def tasks_of(plan: Plan) -> list[Submission]:
    return _Builder(plan).build()


def job_name(plan: Plan, members: list[int]) -> str:
    first = plan.workflow.tasks[members[0]]
    if len(members) == 1:
        return first.label
    label = "label" in plan.choices.clustering and plan.tag(members[0], "label")
    return f"{label} ({len(members):,} tasks)" if label else f"{first.label} and {len(members) - 1:,} more"


class _Builder:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._tasks = plan, plan.workflow.tasks
        self._identities = Identities(plan)
        self._replicas = FileLocations(plan, self._identities)
        self._named = CommandWithFiles(((0,),), label=(0,), file_context=plan.setting)  # Its one param is its name.
        self._barriers: dict[int, list[Span]] = {}
        self._last: tuple[object, _After] = None, ()
        self._built: list[tuple[Template, _After, list[bytes]]] = []

    def build(self) -> list[Submission]:
        plan = self._plan
        for job, members in enumerate(plan.jobs):
            self._add_job(job, members)
        base = plan.choices.base
        plain = Template(self._named, base.context, level=base.level, retries=base.retries, env=base.env)
        for task in plan.data:
            needs, name = Needs(site=task.site), task.label.partition(" ")[0]
            after = _counted([(job, job + 1) for job in task.after])
            argument = pack_params_and_file_ops([os.fsencode(task.label)], task.chores)
            self._add(replace(plain, needs=needs, name=name), after, argument)
        return [Submission(template, len(args), args, after=after) for template, after, args in self._built]

    def _add(self, template: Template, after: _After, argument: bytes) -> None:
        last = self._built[-1] if self._built else None
        if last and len(last[2]) < BATCH and last[1] == after and last[0] == template:
            last[2].append(argument)
        else:
            self._built.append((template, after, [argument]))

    def _add_job(self, job: int, members: list[int]) -> None:
        plan, first = self._plan, self._tasks[members[0]]
        template, values = self._template(members), [os.fsencode(job_name(plan, members))]
        if not plan.runs[members[0]]:
            self._add(replace(template, work=Command(((0,),), label=(0,)), reused=True), (), pack_params(values))
            return
        if plan.choices.simulated:
            self._add(
                replace(template, work=Command(((0,),), label=(0,))), self._after(job, members), pack_params(values)
            )
            return
        work = self._named
        own = not plan.pretends and len(members) == 1 and bool(first.template or template.needs.ranks)
        if own:  # Its launcher must see its words, if only to put an MPI launcher before them.
            work, values = self._own_command(members[0], values)
        if plan.pretends:
            chores: list[c.FileOp] = [self._stand_in(position) for position in members]
        else:
            places = {position: at for at, position in enumerate(members)}
            chores = [*(self._run(position, places, own) for position in members), *plan.tails.get(job, ())]
        self._add(replace(template, work=work), self._after(job, members), pack_params_and_file_ops(values, chores))

    def _own_command(self, position: int, name: list[bytes]) -> tuple[CommandWithFiles, list[bytes]]:
        task = self._tasks[position]
        if task.template and isinstance(work := task.template.work, Command) and work.words:
            patterns = work.words, work.exports, work.label, work.cwd
            return CommandWithFiles(*patterns, file_context=self._plan.setting), task.values or []
        site = self._plan.sites[position] or next(iter(self._plan.bindings[position].templates))
        return replace(self._named, words=tuple((word,) for word in self._words(position, site))), name

    # Options.

    def _template(self, members: list[int]) -> Template:
        plan, choices, site = self._plan, self._plan.choices, self._plan.sites[members[0]]
        every = [plan.bindings[position].templates for position in members]
        templates = [each.get(site) or next(iter(each.values())) for each in every]
        template = templates[0] if len(members) == 1 else merge_for_cluster(templates, choices.base)
        runtimes = [plan.runtime(position, site) for position in members]
        estimate = sum(filter(None, runtimes)) if any(each is not None for each in runtimes) else template.estimate
        needs, timeout = template.needs, template.timeout
        if choices.replay is not None and not choices.simulated:
            # A stand-in only sleeps, so it asks for what the command line does, and not for what the program would.
            estimate = estimate and estimate * choices.replay
            needs, timeout, template = choices.base.needs, choices.base.timeout, replace(template, cwd=None, stall=None)
        if when := template.when:
            template = replace(template, when=replace(when, clauses=self._renumbered(when.clauses)))
        needs = replace(needs, site=site) if site else needs
        name = template.name or self._tasks[members[0]].name
        return replace(template, needs=needs, timeout=timeout, estimate=estimate, name=name)

    def _renumbered(self, clauses: tuple[tuple[Condition, ...], ...]) -> tuple[tuple[Condition, ...], ...]:
        def moved(each: Condition) -> Condition:
            return replace(each, first=-1 - self._plan.job_of[-1 - each.first]) if each.first < 0 else each

        return tuple(tuple(map(moved, clause)) for clause in clauses)

    def _after(self, job: int, members: list[int]) -> _After:
        plan, graph = self._plan, self._plan.graph
        parents = [parent for position in members for parent in graph.parents[position]]
        key = parents, plan.waits.get(job, []), len(members) > 1 and job
        if key != self._last[0]:
            spans = [(number, number + 1) for number in key[1]]
            for parent in dict.fromkeys(parents):
                if parent < graph.size:
                    spans.append((plan.job_of[parent], plan.job_of[parent] + 1))
                elif parent not in plan.workflow.conditional:
                    spans += self._barrier(parent)
            if len(members) > 1:
                spans = [part for low, high in spans for part in ((low, min(high, job)), (max(low, job + 1), high))]
            self._last = key, _counted([(low, high) for low, high in spans if low < high])
        return self._last[1]

    def _barrier(self, node: int) -> list[Span]:
        if node not in self._barriers:
            jobs = map(self._plan.job_of.__getitem__, self._plan.graph.parents[node])
            self._barriers[node] = merge_spans((job, job + 1) for job in jobs)
        return self._barriers[node]

    # Chores.

    def _stand_in(self, position: int) -> c.FileOp:
        plan, task = self._plan, self._tasks[position]
        seconds = (plan.runtime(position, plan.sites[position]) or 0) * (plan.choices.replay or 0)
        inputs = [_flat(name) for name in task.inputs if not is_external(plan, name, position)]
        return c.Placeholder(_text(task.label), seconds, inputs, list(map(_flat, task.outputs)))

    def _run(self, position: int, places: dict[int, int], own: bool) -> c.FileOp:
        plan, task, identities = self._plan, self._tasks[position], self._identities
        inputs = [
            origin_of(plan, identities, name, position)
            for name in dict.fromkeys(task.inputs)
            if name not in task.optional or not is_external(plan, name, position) or self._replicas.sources(name)
        ]
        sites = [""] if task.template else [plan.sites[position]] if plan.sites[position] else None
        programs = {site: self._program(position, site, own) for site in sites or plan.bindings[position].templates}
        stdin, stdout, stderr = (os.fsencode(name) if name else None for name in task.streams)
        warning = (task.template or plan.choices.base).signal
        return c.RunProgram(
            _text(task.label),
            "" if plan.has_copies(position) else identities.key(position),  # One copy's record would stop the others.
            identities.command(position),
            plan.since[position],
            inputs,
            list(map(os.fsencode, dict.fromkeys(task.outputs))),
            programs,
            (stdin, stdout, stderr),
            tuple(map(os.fsencode, task.optional)),
            tuple(map(os.fsencode, task.outputs if warning and task.template else task.checkpoints)),
            self._earlier(position, places) if len(places) > 1 else (),
            warning=warning[0] if warning else 0,
        )

    def _earlier(self, position: int, places: dict[int, int]) -> tuple[int, ...]:
        """The members of its cluster that it waits for."""
        graph, found = self._plan.graph, []
        for parent in graph.parents[position]:
            if parent in places:
                found.append(places[parent])
            elif parent >= graph.size and "label" in self._plan.choices.clustering:
                found += [at for member, at in places.items() if member in graph.parents[parent]]
        return tuple(found)

    def _program(self, position: int, site: str, own: bool) -> c.Program:
        task, binding = self._tasks[position], self._plan.bindings[position]
        if task.template and own:
            return c.Program()
        if task.template:
            template, command, values = task.template, task.template.work, task.values or []
            assert isinstance(command, Command)
            env = (*template.env, *((name, fill(pattern, values)) for name, pattern in command.exports))
            cwd = os.path.join(os.fsencode(self._plan.home), template.cwd or b"", fill(command.cwd, values))
            return c.Program(self._words(position, site), env, cwd.rstrip(b"/") or b"/")
        variables = [(key[4:], expanded(text)) for key, text in binding.profiles[site].items() if key[:4] == "env."]
        env = tuple((os.fsencode(name), os.fsencode(text)) for name, text in variables)
        return c.Program(None if own else self._words(position, site), env, installed=binding.installed.get(site))

    def _words(self, position: int, site: str) -> list[bytes]:
        task = self._tasks[position]
        if task.template:
            assert isinstance(task.template.work, Command)
            return argv_of(task.template.work, task.values or [])
        if task.kind == "script":
            return [SHELL, b"-c", os.fsencode(task.program)]
        if task.kind == "workflow":
            words = [*python_command("covey.stored:run_subworkflow"), self._plan.home, self._identities.key(position)]
        else:
            program = self._plan.bindings[position].programs[site]
            words = [f"./{program}" if program in task.inputs else program]
        return list(map(os.fsencode, [*words, *split_arguments(expanded(task.arguments))]))


def _counted(spans: list[Span]) -> _After:
    return tuple((-1 - first, end - first) for first, end in merge_spans(spans))


def _flat(name: str) -> bytes:
    """Any logical name, as one in a folder."""
    flat = quote(os.fsencode(name), safe="")
    return (flat if flat.strip(".") and len(flat) < 200 else f"{flat[:100]}%{key_of(os.fsencode(name))}").encode()


def _text(label: str) -> str:
    return label.encode(errors="replace").decode()
