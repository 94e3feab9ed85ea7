"""Real processes die, pause and come back."""

import os
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import covey as cli
from support import hold, holders, is_alive, lines, processes_of_test, status_of, tasks_of, wait_for, write_script

import covey
from covey.store.run_directory import RunDir

GATED = "echo {i} >> started; until test -e gate; do sleep 0.02; done; echo {i} >> ended"


@pytest.fixture(autouse=True)
def quick_to_give_up(workdir, monkeypatch):
    monkeypatch.setenv("COVEY_LOST_AFTER", "4")


def pid_of(name):
    return RunDir("run").latest(name)[1].process.pid


def state_of(name):
    return next((node.state for node in RunDir("run").nodes() if node.name == name), None)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not is_alive(pid))


@pytest.mark.parametrize(("depth", "victim"), [(2, "m1"), (3, "m1"), (3, "m1-1")])
def test_a_killed_managers_children_keep_their_tasks(depth, victim):
    with covey.Ensemble(pilots=["local:nodes=4,cores=1"], depth=depth, dir="run") as ens:
        futures = [ens.submit(hold, "gate") for _ in range(12)]
        running = wait_for(lambda: len(found := holders("gate")) == 4 and found)
        launchers, old = [pid_of(f"n{n}") for n in range(1, 5)], pid_of(victim)
        kill(old)
        wait_for(lambda: RunDir("run").latest(victim)[0] == 2 and state_of(victim) == state_of("n1") == "up")
        Path("gate").touch()
        assert set(running) == {future.result() for future in futures}
        assert launchers == [pid_of(f"n{n}") for n in range(1, 5)]
    assert len(holders("gate")) == 12 and {task["attempts"] for task in tasks_of("run")} == {1}


def test_a_killed_launcher_is_restarted_and_that_costs_no_retry():
    with covey.Ensemble(pilots=["local:nodes=2,cores=1"], dir="run") as ens:
        futures = [ens.submit(lambda: (hold("gate"), covey.current().node)) for _ in range(2)]
        first = wait_for(lambda: len(found := holders("gate")) == 2 and found)
        doomed = next(pid for pid in first if psutil.Process(pid).ppid() == pid_of("n1"))
        kill(pid_of("n1"))
        wait_for(lambda: len(holders("gate")) == 3)
        assert not is_alive(doomed)
        Path("gate").touch()
        assert {future.result()[0] for future in futures} == set(holders("gate")) - {doomed}


def test_a_launcher_that_keeps_dying_is_given_up():
    with covey.Ensemble(1, depth=1, dir="run") as ens:
        future = ens.submit(lambda: os.kill(os.getppid(), signal.SIGKILL) or time.sleep(600))
        with pytest.raises(covey.RunError, match="every node that could run task 1 has been lost"):
            future.result()
    assert RunDir("run").latest("n1")[0] == 6 and not processes_of_test()


def test_a_paused_launcher_that_wakes_gives_no_second_result():
    with covey.Ensemble(1, depth=1, dir="run") as ens:
        future = ens.submit(hold, "gate")
        wait_for(lambda: holders("gate"))
        os.kill(old := pid_of("n1"), signal.SIGSTOP)
        wait_for(lambda: len(holders("gate")) == 2)
        Path("gate").touch()
        assert future.result() == holders("gate")[1]
        os.kill(old, signal.SIGCONT)
        wait_for(lambda: not is_alive(old))
        assert ens.future(1).result() == future.result() and ens.submit(int, "7").result() == 7
    assert status_of("run")["tasks"]["done"] == 2 and "Traceback" not in Path("run/log").read_text()


def test_a_quiet_node_gets_no_new_work(monkeypatch):
    monkeypatch.setenv("COVEY_LOST_AFTER", "600")
    with covey.Ensemble(pilots=["local:nodes=2,cores=1"], dir="run") as ens:
        wait_for(lambda: state_of("n1") == state_of("n2") == "up")
        os.kill(pid_of("n1"), signal.SIGSTOP)
        wait_for(lambda: state_of("n1") == "quiet")
        assert set(ens.map(lambda _: covey.current().node, range(100))) == {"n2"}
    assert not processes_of_test()


def test_a_stalled_file_system_does_not_make_a_node_look_dead(monkeypatch):
    """The launcher's loop hangs in a write, for longer than its time-out."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os, time\n"
        "def write(fd, data, real=os.write):\n"
        "    if b'STALL' in bytes(data) and 'journal/n1' in os.readlink(f'/proc/self/fd/{fd}'):\n"
        "        time.sleep(6)\n"
        "    return real(fd, data)\n"
        "os.write = write\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"))
    with covey.Ensemble(1, depth=1, dir="run") as ens:
        start = time.monotonic()
        assert ens.command("echo STALL | tr -d '\\n'").result().stdout == "STALL"
        assert time.monotonic() - start > 6, "the stall did not happen"
    assert RunDir("run").latest("n1")[0] == 1


@pytest.mark.parametrize("tree", [["-j", 4], ["--pilot", "local:nodes=4,cores=1", "--depth", 2]], ids=["one", "four"])
def test_tasks_outlive_the_root_of_a_detached_run(tree):
    cli("run", "--dir", "run", "--detach", *tree, "--array", "1-20", "--shell", GATED)
    wait_for(lambda: len(lines("started")) == 4)
    kill(pid_of("root"))
    Path("gate").touch()
    wait_for(lambda: len(lines("ended")) >= 4)
    assert status_of("run")["state"] == "stopped"
    cli("resume", "--dir", "run")
    assert sorted(map(int, lines("started"))) == list(range(1, 21))
    assert RunDir("run").latest("n1")[0] == 1 and not processes_of_test()


def test_a_client_finds_its_task_again_after_the_root_has_died():
    cli("start", "--dir", "run", "-j", 1)
    with covey.connect("run") as ens:
        future = ens.submit(hold, "gate")
        wait_for(lambda: holders("gate"))
        kill(pid_of("root"))
        assert isinstance(future.exception(), covey.RunError)
    cli("resume", "--dir", "run", "--detach")
    with covey.connect("run") as ens:
        again = ens.future(future.id)
        Path("gate").touch()
        assert [again.result()] == holders("gate")
    cli("stop", "--dir", "run")


def test_launchers_give_up_after_the_grace_period(monkeypatch):
    monkeypatch.setenv("COVEY_GRACE", "3")
    cli("run", "--dir", "run", "--detach", "--array", "1-2", "--shell", GATED)
    wait_for(lambda: lines("started"))
    kill(pid_of("root"))
    wait_for(lambda: not processes_of_test())
    Path("gate").touch()
    cli("resume", "--dir", "run")
    assert sorted(lines("ended")) == ["1", "2"]


OWNER = """
    import covey, os, subprocess, sys, time

    def work(n):
        with open("ran", "a") as file:
            file.write(f"{n}\\n")
        if n >= 8 and not os.path.exists("gate"):
            subprocess.run("setsid sleep 600 & echo $! >> pids; wait", shell=True)
        return n

    with covey.Ensemble(pilots=[sys.argv[1]], dir="run") as ens:
        futures = [ens.submit(work, n) for n in range(12)]
        total = ens.submit(lambda *found: print(sum(found)), *futures)
        print(total.id, file=open("submitted", "w"))
        total.result()
"""


@pytest.mark.parametrize("pilot", ["local:cores=2", "local:nodes=2,cores=1"])
@pytest.mark.parametrize("fault", ["interrupt", "owner", "root", "everything"])
def test_an_attached_run_ends_whole_and_resumes(pilot, fault):
    with open("stderr", "w") as stderr:
        owner = subprocess.Popen([*write_script(OWNER), pilot], stderr=stderr)
    wait_for(lambda: len(lines("pids")) == 2 and os.path.exists("submitted"))
    finished = [task["id"] - 1 for task in tasks_of("run") if task["state"] == "done" and task["id"] <= 12]
    if fault == "everything":
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes_of_test():
                process.send_signal(number)
    elif fault == "root":
        os.kill(pid_of("root"), signal.SIGKILL)
    else:
        os.kill(owner.pid, signal.SIGINT if fault == "interrupt" else signal.SIGKILL)
    assert owner.wait() != 0
    assert fault != "interrupt" or "to go on: covey resume --dir" in Path("stderr").read_text()
    wait_for(lambda: not processes_of_test(), timeout=10)
    Path("gate").touch()
    cli("resume", "--dir", "run")
    assert cli("logs", "--dir", "run", 13).stdout == "66\n"
    runs = Counter(map(int, lines("ran")))
    assert sorted(runs) == list(range(12)) and finished and all(runs[n] == 1 for n in finished)


@pytest.mark.parametrize("ending", ["interrupt", "failure", "choice"])
def test_resume_finishes_a_map_unless_its_program_chose_to_leave_it(ending):
    def work(n):
        assert n or ending != "failure" or os.path.exists("gate")
        return n and hold("gate")

    with covey.Ensemble(1, dir="run") as ens:
        results = ens.map(work, range(10))
        with suppress(AssertionError, KeyboardInterrupt):
            next(results)
            if ending == "interrupt":
                results.throw(KeyboardInterrupt)
            else:
                results.close()
        wait_for(lambda: status_of("run")["tasks"]["cancelled"] >= 8)
        Path("gate").touch()
    cli("resume", "--dir", "run", status=1 if ending == "choice" else 0)
    assert (status_of("run")["tasks"]["done"] == 10) == (ending != "choice")


def test_a_power_cut_costs_only_what_was_not_on_the_disk():
    cli("run", "--dir", "run", "-j", 2, "--array", "1-300", "--shell", "echo {i} >> ran; echo out {i}")
    for name, kept in (("root.1", 0.5), ("n1.1", 0.8)):
        path = Path("run/journal", name)
        data = path.read_bytes()
        cut = max(int(len(data) * kept), data.index(b"ended") if name == "root.1" else 0)
        path.write_bytes(data[:cut] + bytes(100))
    Path("run/tally").write_bytes(b"")
    cli("resume", "--dir", "run")
    assert cli("logs", "--dir", "run").stdout == "".join(f"out {n}\n" for n in range(1, 301))
    assert 300 < len(lines("ran")) < 400


def test_runs_that_share_a_host_leave_each_other_alone():
    with covey.Ensemble(1, depth=1) as kept, covey.Ensemble(1, depth=1) as stopped:
        futures = [ens.submit(hold, "gate") for ens in (kept, stopped)]
        pids = wait_for(lambda: len(found := holders("gate")) == 2 and found)
        cli("stop", "--dir", stopped.dir)
        assert isinstance(futures[1].exception(), covey.RunError)
        Path("gate").touch()
        assert futures[0].result() in pids and kept.dir != stopped.dir
