"""A node starts once: its workers and spawners are forks, and the user's modules are read for many of them together."""

import os
import sys
from importlib import import_module
from pathlib import Path
from time import monotonic

import pytest
from support import run_script, wait_for

import covey
from covey.executors.function.own_code_cache import OwnCodeCache


@pytest.fixture
def cache(workdir, monkeypatch):
    """Return a cache that has read the package `lab`, and serves imports."""
    Path("lab").mkdir()
    Path("lab/__init__.py").write_text("")
    Path("lab/model.py").write_text("VERSION = 1\n")
    monkeypatch.syspath_prepend(workdir)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    cache = OwnCodeCache()
    cache.forget_if_older_than(monotonic())
    cache.read(["lab.model"])
    cache.install()
    Path("lab/model.py").write_text("VERSION = 22\n")
    yield cache
    del sys.modules["lab"], sys.modules["lab.model"]


def test_a_worker_that_was_ordered_before_a_module_was_read_does_not_read_it_again(cache):
    cache.forget_if_older_than(0)
    model = import_module("lab.model")
    assert (model.VERSION, model.__file__) == (1, os.path.abspath("lab/model.py"))
    assert import_module("importlib").reload(model).VERSION == 22


def test_a_worker_that_is_ordered_later_sees_an_edit(cache):
    cache.forget_if_older_than(monotonic())
    assert import_module("lab.model").VERSION == 22


def test_a_worker_with_another_search_path_looks_for_itself(cache, monkeypatch):
    Path("other/lab").mkdir(parents=True)
    Path("other/lab/__init__.py").write_text("")
    Path("other/lab/model.py").write_text("VERSION = 3\n")
    monkeypatch.syspath_prepend("other")
    assert import_module("lab.model").VERSION == 3


def test_each_new_worker_runs_the_users_module_as_it_is_then(workdir):
    Path("lab.py").write_text("import os\nPID = os.getpid()\ndef look():\n    return 1, PID == os.getpid()\n")
    printed = run_script("""
        import pathlib, covey, lab
        with covey.Ensemble(1, max_tasks_per_child=1) as ens:
            print(ens.submit(lab.look).result())
            path = pathlib.Path("lab.py")
            path.write_text(path.read_text().replace("1", "22"))
            print(ens.submit(lab.look).result())
    """)
    assert printed.splitlines() == ["(1, True)", "(22, True)"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one CPU gets one spawner")
def test_spawners_are_forks_of_one_process(workdir):
    # Only forks have their stacks at the same address, which is field 28.
    line = "echo $PPID $(cut -d' ' -f28 /proc/$PPID/stat) >new$$; mv new$$ seen$$; until [ -e go ]; do sleep 0.02; done"
    with covey.Ensemble(2) as ens:
        ens.command(line), ens.command(line)
        wait_for(lambda: len(list(workdir.glob("seen*"))) == 2)
        Path("go").touch()
    pids, stacks = zip(*(path.read_text().split() for path in workdir.glob("seen*")), strict=True)
    assert (len(set(pids)), len(set(stacks))) == (2, 1)
