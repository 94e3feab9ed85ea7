"""Groups and replicated tasks, on real processes."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from support import COVEY, hold, holders, is_alive, lines, tasks_of, wait_for
from support import covey as cli

import covey
from covey.store.run_directory import RunDir


@pytest.fixture
def ens(workdir):
    with covey.Ensemble(pilots=["local:nodes=4,cores=1"], dir="run") as ensemble:
        yield ensemble
        ensemble._submitter.session.stop()


def note(path, *words):
    with open(path, "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def ring(space, laps=3):
    total = 0
    for lap in range(laps):
        space.put(("to", (space.rank + 1) % space.size, lap), space.rank + lap)
        total += space.get(("to", space.rank, lap))
    return total


def test_the_verbs(ens):
    def talk(space, big):
        if space.rank == 0:
            space.put("a", 1)
            space.put("a", {"over": np.arange(3)})
            space.put(1, big)
            space.put("1", Path("not plain"))
            space.put("ready", None)
            return space.size, space.restored
        space.read("ready")
        seen = [space.read("a")["over"].tolist(), space.get("a")["over"].sum(), len(space.get(1)), space.get("1")]
        with pytest.raises(TimeoutError, match=r"get\('a'\) found nothing"):
            space.get("a", timeout=0.05)
        with pytest.raises(covey.InputError, match="a tag is text"):
            space.put(1.5, 0)
        with pytest.raises(covey.InputError, match="the limit is 1,024"):
            space.put("x" * 2000, 0)
        return seen

    future = ens.options(replicas=2).group(talk, 2, bytes(1 << 20))
    assert future.result() == [(2, None), [[0, 1, 2], 3, 1 << 20, Path("not plain")]]
    assert ens.submit(len, future).result() == 2


@pytest.mark.parametrize(("size", "replicas"), [(4, 1), (2, 2), (5, 2)])
def test_a_ring_with_or_without_a_core_for_each_copy(ens, size, replicas):
    expected = [3 * ((rank - 1) % size) + 3 for rank in range(size)]
    assert ens.options(replicas=replicas).group(ring, size).result() == expected


def test_the_fastest_copy_sets_the_pace_and_the_slow_one_gets_the_same_answers(ens):
    def count(space):
        slow = not os.path.exists("taken") and not os.system("mkdir taken 2>/dev/null")
        if slow:
            hold("slow")
        seen = []
        for n in range(5):
            space.put("n", n)
            seen.append(space.get("n"))
        note("seen", seen)
        hold("end")
        return seen

    future = ens.options(replicas=2).group(count, 1)
    wait_for(lambda: len(lines("seen")) == 1 and holders("slow"))
    Path("slow").touch()
    wait_for(lambda: len(lines("seen")) == 2)
    Path("end").touch()
    assert future.result() == [[0, 1, 2, 3, 4]] and set(lines("seen")) == {"[0, 1, 2, 3, 4]"}


def steps(space):
    """Both ranks save after step 1, and rank 0 then waits for a file."""
    step, total = space.restored or (0, 0)
    note("began", space.rank, step)
    while step < 4:
        space.put((1 - space.rank, step), 10 * step + space.rank)
        total += space.get((space.rank, step))
        step += 1
        if step == 2:
            space.checkpoint((step, total))
        if step == 3 and space.rank == 0:
            hold("go")
    return total


def test_a_dead_copy_is_replaced_from_its_checkpoint_at_no_cost_in_retries(ens):
    future = ens.group(steps, 2)
    os.kill(wait_for(lambda: holders("go"))[0], signal.SIGKILL)
    wait_for(lambda: len(holders("go")) == 2)
    Path("go").touch()
    assert future.result() == [64, 60]
    assert sorted(lines("began")) == ["0 0", "0 2", "1 0"]


def test_a_hot_spare_has_done_its_set_up_before_it_is_needed(ens):
    def prepared(space):
        note("warm", os.getpid())
        return steps(space)

    future = ens.options(spares=1).group(prepared, 2)
    (victim,) = wait_for(lambda: holders("go"))
    warm = wait_for(lambda: len(found := lines("warm")) == 3 and found)
    assert len(lines("began")) == 2
    os.kill(victim, signal.SIGKILL)
    successor = wait_for(lambda: holders("go")[1:])[0]
    Path("go").touch()
    assert future.result() == [64, 60] and str(successor) in warm


def test_the_dataspace_outlives_the_root(workdir):
    cli("start", "--dir", "run", "--pilot", "local:nodes=2,cores=1")
    ens = covey.connect("run")
    id = ens.group(steps, 2).id
    wait_for(lambda: holders("go"))
    root = RunDir("run").live_root()[1].process.pid
    os.kill(root, signal.SIGKILL)
    wait_for(lambda: not is_alive(root))
    Path("go").touch()
    cli("resume", "--dir", "run", "--detach")
    with covey.connect("run") as ens:
        assert ens.future(id).result() == [64, 60]
    cli("stop", "--dir", "run")
    assert sorted(lines("began")) == ["0 0", "1 0"]
    assert covey.results("run")[id].result() == [64, 60]


def test_a_stopped_run_resumes_its_group_from_the_checkpoints(workdir):
    cli("start", "--dir", "run", "-j", "2")
    id = covey.connect("run").group(steps, 2).id
    wait_for(lambda: holders("go"))
    cli("stop", "--dir", "run")
    Path("go").touch()
    cli("resume", "--dir", "run", "--detach")
    cli("wait", "--dir", "run")
    cli("stop", "--dir", "run")
    assert covey.results("run")[id].result() == [64, 60] and "0 2" in lines("began")


def test_a_deadlock_names_the_tags(ens):
    error = ens.group(lambda space: space.get(("from", 1 - space.rank)), 2).exception()
    assert error.cause == "stalled" and "rank 0 in get(('from', 1)), rank 1 in get(('from', 0))" in str(error)


def test_a_copy_that_diverges_is_reported_and_changes_nothing(ens, capfd):
    def stray(space):
        if not os.system("mkdir first 2>/dev/null"):
            space.put("x", 1)
            hold("go")
        else:
            wait_for(lambda: holders("go"))
            space.put("x", 2)
        return space.get("x")

    future = ens.options(replicas=2).group(stray, 1)
    printed = []
    wait_for(lambda: printed.append(capfd.readouterr().err) or "diverged" in "".join(printed))
    Path("go").touch()
    assert future.result() == [1] and "its call 1 was put('x') with another value" in "".join(printed)


def test_a_program_that_ignores_its_checkpoint_is_told_so(ens):
    def forgetful(space):
        space.put("first", 1)
        space.checkpoint("half")
        space.put("second", 2)
        os.kill(os.getpid(), signal.SIGKILL)

    error = ens.group(forgetful, 1).exception()
    assert error.cause == "output" and "diverged" in str(error) and "`restored`" in str(error)


def test_an_exception_in_one_process_ends_the_group(ens):
    future = ens.group(lambda space: 1 / 0 if space.rank else hold("never"), 2)
    assert isinstance(future.exception(), ZeroDivisionError)
    wait_for(lambda: not any(map(is_alive, holders("never"))))


def test_cancelling_stops_every_copy(ens):
    future = ens.options(replicas=2).group(lambda space: hold("never"), 2)
    pids = wait_for(lambda: len(found := holders("never")) == 4 and found)
    ens.cancel(future)
    assert not any(map(is_alive, pids)) and [task["state"] for task in tasks_of("run")] == ["cancelled"]


def test_programs_in_other_languages(workdir):
    Path("ring.sh").write_text(
        """space() { "$1" -m covey space "${@:2}"; }
        rank=$(space $1 rank)
        space $1 restored && exit 9
        printf 'from $(%s)' $rank | space $1 put "to $((1 - rank))"
        space $1 get --timeout 0 nothing && exit 8
        space $1 get "to $rank" > got.$rank
        """
    )
    cli("run", "-j", "2", "--size", "2", "--", "bash", "ring.sh", COVEY[0])
    assert lines("got.0") + lines("got.1") == ["from $(1)", "from $(0)"]
    assert "only the processes of a group" in cli("space", "rank", status=2).stderr


def test_the_first_result_of_a_replicated_task_wins_and_the_rest_are_stopped(ens):
    def race():
        if not os.system("mkdir first 2>/dev/null"):
            wait_for(lambda: len(holders("never")) == 2)
            return "first"
        return hold("never")

    assert ens.options(replicas=3).submit(race).result() == "first"
    wait_for(lambda: not any(map(is_alive, holders("never"))))
    assert [(task["id"], task["state"]) for task in tasks_of("run")] == [(1, "done")]


def test_a_quorum_outvotes_a_wrong_node(ens):
    def faulty(n):
        return {"square": n * n + (covey.current().node == "n1")}

    with_options = ens.options(replicas=3, quorum=2)
    assert [each["square"] for each in with_options.map(faulty, range(20))] == [n * n for n in range(20)]
    assert with_options.command("test $COVEY_NODE = n1 && echo wrong || echo right").result().stdout == "right\n"
    error = with_options.submit(os.getpid).exception()
    assert error.cause == "output" and "no 2 of its results agree" in str(error)


def test_what_cannot_be_replicated_is_refused(ens):
    assert ens.options(replicas=5, quorum=5).submit(int).exception().cause == "unfit"
    assert "all its 1000 processes at once" in str(ens.group(ring, 1000).exception())
    for options, cause in [({"quorum": 2}, "needs as many replicas"), ({"spares": 1}, "give its size")]:
        with pytest.raises(covey.InputError, match=cause):
            ens.options(**options).submit(int)
