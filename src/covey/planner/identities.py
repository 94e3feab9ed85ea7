"""What makes a task the same from one plan to the next: the key of its record, and the digest of its command."""

import os
from collections import Counter

from covey.files.catalog import key_of
from covey.formats.pegasus_catalogs import expanded
from covey.model.commands import argv_of, fill
from covey.model.options import digest_extras
from covey.model.task_spec import Command
from covey.planner.plan_state import Plan


class Identities:
    def __init__(self, plan: Plan) -> None:
        """A task is known by its outputs, so it may be renamed or moved. One that has none is known by its name."""
        self._plan = plan
        self._barriers: dict[int, str] = {}
        self._keys: dict[int, str] = {}
        self._scope = plan.space if plan.workflow.logical else ""
        seen: Counter[str] = Counter()
        for position, task in enumerate(plan.workflow.tasks):
            if not task.outputs:
                seen[task.id] += 1
                self._keys[position] = key_of("task", plan.space, os.fsencode(task.id), seen[task.id])

    def key(self, position: int) -> str:
        if position not in self._keys:
            outputs = "\0".join(sorted(self._plan.workflow.tasks[position].outputs))
            self._keys[position] = key_of("outputs", self._scope, os.fsencode(outputs))
        return self._keys[position]

    def staged_key(self, name: str) -> str:
        return key_of("input", self._scope, os.fsencode(name))

    def command(self, position: int) -> str:
        """Followed, after a blank, by a digest of the steps that it waits for."""
        task, graph = self._plan.workflow.tasks[position], self._plan.graph
        if not task.template:
            # Variables that catalogs set differ from site to site, and a move to another site changes nothing.
            profiles = self._plan.workflow.profiles | (task.profiles or {})
            env = sorted(item for item in profiles.items() if item[0].startswith("env."))
            arguments = os.fsencode(expanded(task.arguments))
            return key_of(task.program, arguments, task.streams, env, *digest_extras(self._plan.choices.base))
        template, command, values = task.template, task.template.work, task.values or []
        assert isinstance(command, Command)
        exports = [(name, fill(pattern, values)) for name, pattern in command.exports]
        where = template.cwd, fill(command.cwd, values)
        argv = argv_of(command, values)
        digest = key_of(argv, exports, template.env, where, template.needs.ranks, *digest_extras(template))
        barriers = sorted(self._barrier(node) for node in graph.parents[position] if node >= graph.size)
        return " ".join([digest, *barriers])

    def _barrier(self, node: int) -> str:
        if node not in self._barriers:
            self._barriers[node] = key_of(sorted(map(self.key, self._plan.graph.parents[node])))[:12]
        return self._barriers[node]
