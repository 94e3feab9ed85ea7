import os
import shlex
from pathlib import Path

import pytest

from covey.sites.job_environment import is_of_job


class Program:
    """A mock of one of a batch system's programs: it gives a set answer, and keeps what it was given."""

    def __init__(self, path, out, err, status):
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = ["#!/bin/sh", 'printf "%s\\0" "$@" >>"$0.words"; env -0 >"$0.env"; cat >"$0.input"']
        path.write_text(
            "\n".join([*lines, f"printf %s {shlex.quote(out)}; printf %s {shlex.quote(err)} >&2; exit {status}"])
        )
        path.chmod(0o755)
        Path(f"{path}.words").write_text("")

    @property
    def words(self):
        """The arguments of all calls, one after the other."""
        return Path(f"{self._path}.words").read_text().split("\0")[:-1]

    @property
    def env(self):
        return dict(item.split("=", 1) for item in Path(f"{self._path}.env").read_text().split("\0")[:-1])

    @property
    def input(self):
        return Path(f"{self._path}.input").read_text()


@pytest.fixture
def program(workdir, monkeypatch):
    for name in filter(is_of_job, list(os.environ)):
        monkeypatch.delenv(name)

    def make(name, out="", err="", status=0, folder="bin"):
        monkeypatch.setenv("PATH", str(workdir / folder), prepend=":")
        return Program(workdir / folder / name, out, err, status)

    make("sinfo", status=1)  # A real one would look for a controller.
    return make
