"""The run's log tells an operator what has happened to nodes and pilots, and why the run stopped."""

import os
import re
import signal

import pytest
from msgspec.structs import replace
from support import covey as cli
from support import lines, processes_of_test, wait_for

import covey
from covey.core.events import WriteStatus
from covey.model.journal_records import PilotStateChanged, RunCounts
from covey.model.nodes import Node, TreeSpec
from covey.runtime.root.event_log import EventLog
from covey.store.run_directory import RunDir
from covey.system import log

PLAN = TreeSpec("root", children=(TreeSpec("n1"), TreeSpec("n2", host="c2")))
LOCAL = Node("n1", "launcher", "here", 10, "root", "up")
REMOTE = Node("n2", "launcher", "c2", 20, "root", "up")


@pytest.fixture
def logged(monkeypatch):
    """Return a function that gives one EventLog a status, and returns what it logs for that."""
    records = []
    monkeypatch.setattr(log, "info", lambda message: records.append(f"INFO {message}"))
    monkeypatch.setattr(log, "warning", lambda message: records.append(f"WARNING {message}"))
    event_log = EventLog(PLAN)

    def update(*nodes, pilots=None, run_state="running"):
        records.clear()
        event_log.update(WriteStatus(RunCounts(run_state), list(nodes), pilots))
        return records

    return update


def test_only_the_start_of_a_node_on_another_host_is_news(logged):
    assert logged(replace(LOCAL, state="starting"), replace(REMOTE, state="starting")) == []
    assert logged(LOCAL, REMOTE) == ["INFO launcher n2 on c2 has started"]
    assert logged(replace(LOCAL, speed=2), replace(REMOTE, speed=2)) == []
    assert logged(replace(LOCAL, state="stopped"), replace(REMOTE, state="stopped"), run_state="done") == []


def test_each_fault_of_a_node_is_logged_once_and_so_is_its_return(logged):
    logged(LOCAL)
    assert logged(replace(LOCAL, state="lost")) == ["WARNING launcher n1 on here is lost"]
    assert logged(replace(LOCAL, state="lost")) == []
    assert logged(LOCAL) == ["INFO launcher n1 on here is back"]
    assert logged(replace(LOCAL, pid=11)) == ["INFO launcher n1 on here has been restarted"]
    (record,) = logged(replace(LOCAL, pid=11, state="sick"))
    assert record.startswith("WARNING launcher n1 on here is quarantined")


def test_each_state_of_a_pilot_is_logged_once(logged):
    pilot = PilotStateChanged("p1", "slurm", "slurm", "queued", "41", "Priority")
    assert logged(pilots=[pilot]) == ["INFO pilot p1: queued, job 41: Priority"]
    assert logged(pilots=[replace(pilot, detail="Resources")]) == []
    failed = replace(pilot, state="failed", detail="exit code 1\n    | no such module")
    assert logged(pilots=[failed]) == ["WARNING pilot p1: failed, job 41: exit code 1"]


def records_of(run):
    """Return the lines of a run's log without their times, which every line must have."""
    return [re.fullmatch(r"[\d-]{10} [\d:,]{12} (.*)", line)[1] for line in lines(f"{run}/log")]


def test_a_live_run_logs_a_restart_and_why_it_stopped(workdir):
    cli("start", "--dir", "run", "--pilot", "local:nodes=2,cores=1")
    run = RunDir("run")
    wait_for(lambda: [node.state for node in run.nodes()] == ["up"] * 3)
    assert records_of("run") == []
    os.kill(run.latest("n2")[1].process.pid, signal.SIGKILL)
    wait_for(lambda: f"INFO root: launcher n2 on {os.uname().nodename} has been restarted" in records_of("run"))
    assert records_of("run")[0].startswith("WARNING root: the process of n2 ")
    root = run.latest("root")[1].process.pid
    os.kill(root, signal.SIGTERM)
    wait_for(lambda: f"WARNING root: the run stopped: process {root} got SIGTERM" in records_of("run"))
    wait_for(lambda: not processes_of_test())


def test_a_live_run_logs_its_pilots(workdir):
    with covey.Ensemble(1, depth=1, dir="run") as ens:
        ens.add_pilot("local:cores=1,site=extra")
        wait_for(lambda: any(re.match(r"INFO root: pilot p1: running", record) for record in records_of("run")))
        wait_for(lambda: any(re.match(r"INFO root: launcher p1-n1 .*started", record) for record in records_of("run")))
