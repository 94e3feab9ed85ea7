"""A fixture that reads input as the command line does."""

import os
import subprocess
from pathlib import Path

import pytest

from covey.cli.workflow_planning import prepare_submissions
from covey.formats.detect_format import read_file
from covey.formats.inline_command import read_inline_command
from covey.model.commands import SHELL, argv_of, fill, name_of, params_of
from covey.model.task_spec import Block, Template
from covey.planner.make_plan import make_plan
from covey.planner.plan_and_options import PlannerOptions, Site

DEFAULTS = Template()


class Reader:
    """Reads input as the command line does, and runs the tasks as a launcher would."""

    def file(self, content, name="tasks.txt", base=DEFAULTS):
        read = read_file(self.write(name, content), base)
        return (
            read
            if isinstance(read, list)
            else prepare_submissions(make_plan(read, PlannerOptions([Site("local")], base)))
        )

    def yaml(self, content, base=DEFAULTS):
        return self.file(content, "flow.yaml", base)

    def line(self, command, *, array=None, table=None, base=DEFAULTS):
        words, shell = (None, command) if isinstance(command, str) else (command, None)
        path = None if table is None else self.write("t.csv", table)
        return read_inline_command(base, words=words, shell=shell, array=array, table=path)

    def write(self, name, content):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def members(self, tasks):
        for each in tasks:
            block = Block(each.template, 1, each.count, each.args, each.index)
            yield from ((block, offset) for offset in range(each.count))

    def names(self, tasks):
        return [name_of(block, offset) for block, offset in self.members(tasks)]

    def words(self, tasks):
        return [
            [os.fsdecode(word) for word in argv_of(block.template.work, params_of(block, offset))]
            for block, offset in self.members(tasks)
        ]

    def run(self, tasks, shell="sh"):
        outputs = []
        for block, offset in self.members(tasks):
            command, values = block.template.work, params_of(block, offset)
            words = [shell if word == SHELL else word for word in argv_of(command, values)]
            env = {**os.environb, **dict(block.template.env)}
            env |= {name: fill(value, values) for name, value in command.exports}
            done = subprocess.run(words, env=env, capture_output=True, stdin=subprocess.DEVNULL)
            assert (done.returncode, done.stderr) == (0, b""), words
            outputs.append(os.fsdecode(done.stdout))
        return outputs


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Reader()
