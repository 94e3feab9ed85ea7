import json
import os
import subprocess
import sysconfig

import pytest

SCRIPTS = sysconfig.get_path("scripts")


class Covey:
    """The installed command. Its input and output may be any bytes."""

    def __init__(self):
        self.children = []

    def spawn(self, *words, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [f"{SCRIPTS}/covey", *(word if isinstance(word, bytes) else str(word) for word in words)]
        env = os.environ | options.pop("env", {})
        self.children.append(subprocess.Popen(command, env=env, **streams | options))
        return self.children[-1]

    def finish(self, child, status, stdin=None):
        out, err = (data.decode(errors="surrogateescape") for data in child.communicate(stdin))
        assert "\nTraceback" not in f"\n{err}" and child.returncode == status, err
        return subprocess.CompletedProcess(child.args, status, out, err)

    def __call__(self, *words, status=0, stdin=b"", **options):
        return self.finish(self.spawn(*words, stdin=subprocess.PIPE, **options), status, stdin)

    def shell(self, script):
        return subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, text=True)

    def status(self, *words):
        return json.loads(self("status", "--json", *words).stdout)

    def tasks(self, *words):
        return [json.loads(line) for line in self("tasks", "--json", *words).stdout.splitlines()]

    def states(self, *words):
        return [row["state"] for row in self.tasks(*words)]


@pytest.fixture
def covey(workdir, monkeypatch):
    monkeypatch.setenv("PATH", SCRIPTS, prepend=":")
    for name in ("COVEY_DIR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    command = Covey()
    yield command
    for child in command.children:
        with child:
            child.kill()
