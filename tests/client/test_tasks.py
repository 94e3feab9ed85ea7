"""Dependencies, nested tasks, retries, time-outs and cancels, at every depth of the tree."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from support import hold, holders, is_alive, lines, tasks_of, wait_for

import covey


def add(*terms):
    return sum(terms)


def fibonacci(n):
    if n < 2:
        return n
    with covey.connect() as ens:
        return ens.submit(add, ens.submit(fibonacci, n - 1), ens.submit(fibonacci, n - 2)).result()


def cause_of(future):
    error = future.exception()
    assert isinstance(error, covey.TaskFailed), error
    return error.cause


@pytest.mark.parametrize(("nodes", "depth"), [(1, 0), (1, 1), (3, None), (4, 2), (2, 3)])
def test_a_mixed_graph_on_each_kind_of_tree(workdir, nodes, depth):
    with covey.Ensemble(pilots=[f"local:nodes={nodes},cores=1"], depth=depth, dir="run") as ens:
        held = [ens.submit(lambda: hold("go") and covey.current().node) for _ in range(nodes)]
        wait_for(lambda: len(holders("go")) == nodes)
        Path("go").touch()
        assert len({future.result() for future in held}) == nodes
        chain = ens.submit(add, 0)
        for n in range(50):
            chain = ens.submit(add, chain, n)
        written = ens.options(after=chain).command("echo $COVEY_TASK_ID $COVEY_ATTEMPT")
        last = ens.submit(lambda found: (found["sum"][0], found["said"].stdout), {"sum": [chain], "said": written})
        assert last.result() == (1225, f"{written.id} 1\n")
        assert sum(ens.map(abs, range(20_000))) == sum(range(20_000))
        assert ens.submit(add, chain, 1).result() == 1226
    assert Path("run/log").read_text() == ""


def test_after_holds_a_task_back(ens):
    first = ens.submit(hold, "go")
    second = ens.options(after=[first]).submit(os.path.exists, "go")
    assert ens.submit(add, 1).result() == 1 and not second.done()
    Path("go").touch()
    assert second.result()


def test_a_failure_or_cancel_fails_all_that_depends_on_it(ens):
    bad, held = ens.command("exit 3"), ens.submit(hold, "go")
    child = ens.submit(add, bad)
    grandchild = ens.options(after=[child]).submit(add)
    orphan = ens.submit(add, held)
    ens.cancel(held)
    assert (cause_of(bad), bad.exception().returncode) == ("exit", 3)
    assert [cause_of(future) for future in (child, grandchild, orphan, ens.submit(add, bad))] == ["dependency"] * 4


def test_tasks_submit_tasks_deeper_than_there_are_cores(workdir):
    with covey.Ensemble(1) as ens:
        assert ens.submit(fibonacci, 4).result() == 3
        assert ens.submit(lambda inner: sum(inner.map(abs, [-1, -2])), ens).result() == 3
        code = "import covey; print(covey.connect().submit(pow, 2, 5).result())"
        assert ens.command([sys.executable, "-c", code]).result().stdout == "32\n"


def test_another_client_gets_futures_by_id(ens):
    done, failed, held = ens.submit(add, 1, 2), ens.submit(int, "x"), ens.submit(hold, "go")
    assert done.result() == 3 and failed.exception() and held.id
    with covey.connect("run") as other:
        assert other.future(done.id).result() == 3
        assert isinstance(other.future(failed.id).exception(), ValueError)
        watched = other.future(held.id)
        dependent = other.submit(add, watched, other.future(done.id))
        with pytest.raises(covey.InputError, match="no task 99"):
            other.future(99)
        Path("go").touch()
    assert dependent.result() == watched.result() + 3 == held.result() + 3
    assert ens.submit(add, 5).result() == 5


def test_retries(ens):
    def third_time():
        if covey.current().attempt < 3:
            raise OSError("not yet")
        return "lucky"

    assert ens.options(retries=2).submit(third_time).result() == "lucky"
    assert isinstance(ens.options(retries=1).submit(third_time).exception(), OSError)
    assert ens.options(retries=5).command("test $COVEY_ATTEMPT = 2").result().returncode == 0
    assert [task["attempts"] for task in tasks_of("run")] == [3, 2, 2]


def test_time_outs(ens):
    limited = ens.options(timeout=0.2)
    assert cause_of(limited.submit(time.sleep, 600)) == cause_of(limited.command("sleep 600")) == "timeout"
    assert ens.options(timeout="1h").submit(add, 1).result() == 1


def test_a_task_that_kills_its_process_harms_no_other(ens):
    def work(n):
        if n == 500:
            os.kill(os.getpid(), signal.SIGSEGV)
        return n

    with_options = ens.options(retries=2)
    futures = [with_options.submit(work, n) for n in range(1001)]
    assert cause_of(futures.pop(500)) == "crash"
    assert [future.result() for future in futures] == [n for n in range(1001) if n != 500]
    assert [task["attempts"] for task in tasks_of("run")] == [1] * 500 + [3] + [1] * 500


def stuck_in_c(name):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path(f"{name}.started").write_text(f"{os.getpid()}\n")
    ctypes.PyDLL(None).sleep(600)  # keeps the interpreter's lock


def test_a_function_stuck_in_c_is_gone_before_its_core_is_used_again(workdir):
    with covey.Ensemble(1) as ens:
        stuck = ens.submit(stuck_in_c, "go")
        (pid,) = wait_for(lambda: holders("go"))
        following = ens.submit(is_alive, pid)
        ens.cancel(stuck)
        assert stuck.cancelled() and following.result() is False


def test_cancel_ends_every_descendant(ens):
    line = "setsid sh -c 'echo $$ >> pids; exec sleep 600' & (sh -c 'echo $$ >> pids; exec sleep 600' &); sleep 600"
    futures = [ens.command(line), ens.submit(os.system, line)]
    wait_for(lambda: len(lines("pids")) == 4)
    ens.cancel(*futures)
    assert not any(is_alive(int(pid)) for pid in lines("pids"))


def test_a_slow_task_holds_up_none_of_its_batch(ens):
    def work(n):
        return stuck_in_c("go") if n == 3000 else n

    futures = [ens.submit(work, n) for n in range(6000)]
    slow = futures.pop(3000)
    assert sum(future.result() for future in futures) == sum(range(6000)) - 3000
    assert not slow.done()
    os.kill(holders("go")[0], signal.SIGKILL)


def test_unstarted_work_is_taken_back_for_an_idle_node(workdir):
    def work(n):
        return hold("go") if n == 0 else covey.current().node

    with covey.Ensemble(pilots=["local:nodes=4,cores=1"], depth=2) as ens:
        futures = [ens.submit(work, n) for n in range(200)]
        assert len({future.result(60) for future in futures[1:]}) <= 4 and not futures[0].done()
        Path("go").touch()


def test_priorities(workdir):
    with covey.Ensemble(1) as ens:
        ens.submit(hold, "go")
        wait_for(lambda: holders("go"))
        futures = {n: ens.options(priority=n).submit(time.monotonic) for n in (0, 5, -1, 2)}
        assert futures[2].id
        Path("go").touch()
        assert sorted(futures, key=lambda n: futures[n].result()) == [5, 2, 0, -1]


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_a_task_that_closes_its_output_leaves_it_to_the_next(workdir, capfd, executor):
    def save():
        with sys.stdout as file, sys.stderr.buffer:
            file.write("first\n")

    with covey.Ensemble(1) as ens:
        with_options = ens.options(executor=executor)
        with_options.submit(save).result()
        with_options.submit(lambda: print("second") or print("third", file=sys.stderr)).result()
    assert tuple(capfd.readouterr()) == ("first\nsecond\n", "third\n")
