import json
import os
import signal
import subprocess
import sysconfig
import time
from contextlib import suppress

import psutil
import pytest

SCRIPTS = sysconfig.get_path("scripts")


class Covey:
    """The installed command, in an empty directory. All that it starts is known by a variable of this test's."""

    def __init__(self, folder):
        self.folder = folder
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("COVEY_")}
        self.env = inherited | {"PATH": f"{SCRIPTS}:{os.environ['PATH']}", "STARTED_BY_TEST": str(folder)}
        self._children = []

    def spawn(self, *words, env=None, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [f"{SCRIPTS}/covey", *(word if isinstance(word, bytes) else str(word) for word in words)]
        self._children.append(subprocess.Popen(command, env=self.env | (env or {}), **streams | options))
        return self._children[-1]

    def finish(self, child, status, stdin=None):
        out, err = (data.decode(errors="surrogateescape") for data in child.communicate(stdin))
        assert "Traceback" not in err and child.returncode == status, err
        return subprocess.CompletedProcess(child.args, status, out, err)

    def __call__(self, *words, status=0, stdin=b"", env=None):
        return self.finish(self.spawn(*words, stdin=subprocess.PIPE, env=env), status, stdin)

    def shell(self, script):
        return subprocess.run(["bash", "-ec", script], env=self.env, capture_output=True, text=True)

    def status(self, *words):
        return json.loads(self("status", "--json", *words).stdout)

    def tasks(self, *words):
        return [json.loads(line) for line in self("tasks", "--json", *words).stdout.splitlines()]

    def states(self, *words):
        return [row["state"] for row in self.tasks(*words)]

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get("STARTED_BY_TEST") == str(self.folder)]

    def until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.02)

    def clear_up(self):
        while left := self.processes():
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        for child in self._children:
            with child:
                pass


@pytest.fixture
def covey(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Where bytecode is not kept, compiling would be most of each command's time.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
    command = Covey(tmp_path)
    yield command
    command.clear_up()
