"""A driver that is run again gets the tasks that its calls had before."""

import dataclasses
import os
import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import covey as cli
from support import hold, holders, is_alive, lines, run_script, status_of, tasks_of, wait_for, write_script

import covey

pytestmark = pytest.mark.usefixtures("workdir")


def driver(cores=2, **arguments):
    return covey.Ensemble(cores, dir="run", resume=True, **arguments)


@contextmanager
def dying_driver(cores=2):
    """A driver whose connection breaks at the end of the block, as if it had been killed."""
    ens = driver(cores)
    yield ens
    session = ens._submitter.session
    session.synchronise()
    session.stop()
    session.join()


def draw(*args, **kwargs):
    """A result that no second execution gives again."""
    return os.urandom(8).hex()


def fail(*args):
    raise KeyError(draw())


def states():
    return [task["state"] for task in tasks_of("run")]


def every_kind_of_call(ens):
    first = ens.submit(draw, 1)
    return [
        first.result(),
        [future.result() for future in [ens.submit(draw) for _ in range(5)]],
        ens.submit(draw, {"a": [first]}, b={2, "x"}).result(),
        ens.submit(draw, ens.submit(draw, 1 << 80)).result(),
        ens.options(after=first).submit(draw).result(),
        list(ens.map(draw, range(3, 300, 2))),
        list(ens.map(draw, range(3, 30, 2), buffersize=4)),
        list(ens.map(draw, [1, 1, 2.0, 1], "abab")),
        list(ens.map(draw, ([n, first] for n in range(3)))),
        ens.command("echo $$").result().stdout,
        ens.submit(os.urandom, 200_000).result(),
        ens.options(ranks=2).submit(draw).result(),
        ens.options(replicas=1, quorum=1, executor="thread").submit(draw).result(),
        ens.group(draw, 2).result(),
        ens.options(outputs="made").command("echo $$ | tee made").result().stdout,
        ens.options(inputs="made", cache=True).submit(draw).result(),
        ens.submit(fail).exception().args,
        ens.submit(draw, ens.submit(fail, 1)).exception().cause,
    ]


def test_every_kind_of_call_gets_its_outcome_again(capsys):
    with driver() as ens:
        outcomes = every_kind_of_call(ens)
    tasks = tasks_of("run")
    assert len(set(outcomes[1])) == 5 and not capsys.readouterr().err
    for _ in range(2):
        with driver() as ens:
            assert every_kind_of_call(ens) == outcomes
        [notice] = capsys.readouterr().err.splitlines()
        assert "had failed" in notice
    assert tasks_of("run") == tasks


def test_only_what_is_new_runs():
    with driver() as ens:
        earlier = list(ens.map(draw, range(5, 10))), list(ens.map(draw, "bd")), ens.submit(draw).result()
    with driver() as ens:
        numbers, letters = list(ens.map(draw, range(15))), list(ens.map(draw, "abcd"))
        draws = [ens.submit(draw).result() for _ in range(2)]
    assert (numbers[5:10], letters[1::2], draws[0]) == earlier
    with driver() as ens:
        assert list(ens.map(draw, range(15))) == numbers
    assert len(states()) == len({*numbers, *letters, *draws}) == 21


SCRIPT = """
    import covey, os
    SCALE = 1

    def helper(x):
        return x + 10

    def work(x):
        return helper(x) * SCALE

    def total(xs):
        return sum(xs)

    with covey.Ensemble(1, dir="run", resume=True) as ens:
        view = ens.options(env={"MODE": "a"})
        print(ens.submit(total, [view.submit(work, x).result() for x in (100, 200)]).result())
"""


@pytest.mark.parametrize(
    ("old", "new", "answer", "cause"),
    [
        ("SCALE = 1", "SCALE = 2", 640, "the value of SCALE"),
        ("x + 10", "x + 20", 340, "the code of helper"),
        ("(100, 200)", "(300, 400)", 720, "its arguments or files"),
        ('"a"', '"b"', 320, "the option env"),
    ],
)
def test_a_change_is_run_anew_and_named_once(old, new, answer, cause):
    def run(source):
        done = subprocess.run(write_script(source), capture_output=True, text=True)
        return int(done.stdout), done.stderr

    assert run(SCRIPT) == (320, "")
    assert run(SCRIPT.replace(old, new)) == (answer, f"covey: calls of work run anew, because {cause} changed\n")
    count = len(states())
    assert run("# Only a comment.\n" + SCRIPT.replace(old, new).replace("\n    ", "\n")) == (answer, "")
    assert len(states()) == count >= 5


def test_a_changed_input_file_counts():
    def length():
        with driver() as ens:
            return ens.options(inputs="text").command("wc -c < text; echo $$").result().stdout.split()

    Path("text").write_text("ab")
    assert length() == length()
    Path("text").write_text("abc")
    assert length()[0] == "3"


def test_a_changed_input_counts_beside_one_that_an_earlier_task_writes_without_listing_it():
    def read():
        with driver() as ens:
            writer = ens.command("until [ -e gate ]; do sleep .01; done; echo $$ > late")
            reader = ens.options(after=writer, inputs=["text", "late"]).command("cat text late")
            Path("gate").touch()
            return reader.result().stdout.split()[0], reader.id

    Path("text").write_text("a ")
    assert read() == read() == ("a", 2)
    Path("text").write_text("bc ")
    assert read() == read() == ("bc", 3)


def test_a_variable_counts_if_the_program_sets_it_and_the_task_names_it(monkeypatch, capsys):
    def calls(temperature):
        monkeypatch.setenv("TEMPERATURE", temperature)
        monkeypatch.setenv("SET_BY_A_LIBRARY", draw())
        with driver() as ens:
            futures = ens.submit(lambda: os.environ["TEMPERATURE"]), ens.command("printf ${TEMPERATURE}")
            return futures[0].result(), futures[1].result().stdout, ens.submit(draw).id

    assert calls("300") == calls("300") == ("300", "300", 3)
    assert calls("400") == ("400", "400", 3) and len(states()) == 5
    assert "because the variable TEMPERATURE changed" in capsys.readouterr().err


def test_a_task_runs_again_if_a_changed_program_has_overwritten_its_output():
    def write(word):
        with driver() as ens:
            ens.options(outputs="out").command(f"echo {word} > out")
            return ens.options(inputs="out").command("cat out").result().stdout.split() + lines("out")

    assert [write(word) for word in "abaab"] == [[word] * 2 for word in "abaab"]
    assert len(states()) == 8


def test_a_file_that_a_loop_overwrites_is_not_mistaken_for_the_earlier_one(capsys):
    def loop(words, reader):
        with driver() as ens:
            for word in words:
                ens.options(outputs="out").command(f"echo {word} > out")
                assert ens.options(inputs="out").command(reader).result().stdout == f"{word}\n"

    loop("ab", "cat out")
    loop("abc", "cat out")
    assert "out no longer has what task 1 wrote" in capsys.readouterr().err and len(states()) == 6
    with pytest.raises(covey.InputError, match="no longer has what task 1 wrote"):
        loop("abc", "head out")


def test_a_killed_driver_gets_its_unended_tasks_and_the_others_never_start():
    script = write_script("""
        import covey, sys
        with covey.Ensemble(1, dir="run", resume=True) as ens:
            gate = ens.command("echo $$ >> gate.started; until [ -e gate ]; do sleep .01; done")
            if sys.argv[1:]:
                ens.command("touch unwanted")
            print(gate.id, ens.options(after=gate).command("true").id, flush=True)
    """)
    first = subprocess.Popen([*script, "more"], stdout=subprocess.PIPE, text=True)
    assert first.stdout.readline() == "1 3\n"
    [pid] = wait_for(lambda: holders("gate"))
    refused = subprocess.run(script, capture_output=True, text=True)
    assert f"has a driver already, which is process {first.pid}" in refused.stderr
    first.kill()
    second = subprocess.Popen(script, stdout=subprocess.PIPE, text=True)
    wait_for(lambda: len(holders("gate")) == 2)
    assert not is_alive(pid)
    Path("gate").touch()
    assert second.communicate()[0] == "1 3\n"
    assert states() == ["done", "cancelled", "done"] and not os.path.exists("unwanted")
    assert subprocess.run([*script, "more"]).returncode == 0
    assert states() == ["done", "cancelled", "done", "done"] and os.path.exists("unwanted")


@pytest.fixture
def standing(workdir):
    cli("start", "--dir", "run", "-j", 1)
    yield
    cli("stop", "--dir", "run")


@pytest.mark.usefixtures("standing")
def test_on_a_live_run_a_running_task_is_rejoined():
    with dying_driver() as ens:
        ens.submit(hold, "gate")
        waiting = ens.map(draw, range(3))
        [pid] = wait_for(lambda: holders("gate"))
    with driver() as ens:
        future, waiting = ens.submit(hold, "gate"), ens.map(draw, range(3))
        wait_for(future.running)
        Path("gate").touch()
        assert future.result() == pid and len(list(waiting)) == 3
    assert holders("gate") == [pid] and states() == ["done"] * 4


@pytest.mark.usefixtures("standing")
def test_an_old_task_gives_way_to_new_ones(monkeypatch):
    monkeypatch.setattr("covey.client.resume.campaign._PATIENCE_SECONDS", 0.05)
    with dying_driver() as ens:
        ens.submit(hold, "gate")
        [pid] = wait_for(lambda: holders("gate"))
    with driver() as ens:
        assert ens.submit(abs, -1).result() == 1
        assert not is_alive(pid)
        Path("gate").touch()
        assert ens.submit(hold, "gate").result() != pid
    assert states() == ["cancelled", "done", "done"]


@pytest.mark.usefixtures("standing")
def test_an_old_task_has_gone_before_a_new_one_with_its_output_is_submitted():
    with dying_driver() as ens:
        ens.options(outputs="out").submit(hold, "gate")
        [pid] = wait_for(lambda: holders("gate"))
    with driver() as ens:
        ens.options(outputs="out").command("touch out")
        assert not is_alive(pid)


def test_a_driver_that_raises_leaves_the_old_tasks_for_the_next():
    with dying_driver() as ens:
        ens.submit(hold, "gate")
    with suppress(ZeroDivisionError), driver():
        raise ZeroDivisionError
    assert status_of("run")["state"] == "stopped"
    Path("gate").touch()
    with driver() as ens:
        assert ens.submit(hold, "gate").id == 1
    assert states() == ["done"]


def test_which_failed_and_cancelled_calls_run_again():
    with dying_driver(1) as ens:
        slow = ens.options(timeout=0.01)
        assert slow.submit(hold, "gate").exception().cause == "timeout"
        samples = [ens.options(cores=cores).submit(draw) for cores in (2, 1)]
        assert samples[0].exception().cause == "unfit"
        second_sample = samples[1].result()
        ens.cancel(ens.submit(hold, "never"))
        with suppress(TimeoutError):
            next(ens.map(hold, ["gate"] * 4, timeout=0))
        wait_for(lambda: states().count("cancelled") >= 4)
    Path("gate").touch()
    seen = []
    for _ in range(2):
        with driver() as ens:
            seen.append([ens.options(cores=cores).submit(draw).result() for cores in (2, 1)])
            seen[-1] += [ens.options(timeout=60).submit(hold, "gate").result(), *ens.map(hold, ["gate"] * 4)]
            with pytest.raises(CancelledError):
                ens.submit(hold, "never").result()
        seen[-1].append(len(states()))
    assert seen[0] == seen[1] and seen[0][1] == second_sample


def test_a_waiting_task_takes_new_settings():
    with dying_driver() as ens:
        ens.options(begin="1h", timeout=0.001).submit(draw)
    with driver() as ens:
        ens.submit(draw).result()
    assert states() == ["cancelled", "done"]


def test_a_key_names_one_task():
    with driver() as ens:
        first = ens.options(key="a").submit(draw, 1)
        result = first.result()
        assert ens.options(key="a").submit(draw, 2) is first
        follower = ens.submit(draw, first).result()
        del first
        assert ens.submit(draw, ens.options(key="a").command("false")).result() != follower
        assert ens.options(key="b").submit(fail).exception()
        with pytest.raises(covey.InputError, match="a key names one task"):
            ens.options(key="c").map(draw, [1])
    with driver() as ens:
        again = ens.options(key="a").submit(draw, threading.Lock())
        assert (again.id, again.result(), ens.submit(draw, again).result()) == (1, result, follower)
        ens.submit(draw, again)
        mended = ens.options(key="b").submit(draw)
        assert mended.id == 5
        with covey.connect("run") as other:
            assert other.options(key="b").submit(fail).result() == mended.result()
            assert other.submit(str, other.options(key="a").submit(fail)).result() == result
        assert cli("submit", "--dir", "run", "--key", "a", "--", "false").stdout == "1\n"
        assert "a key names one task" in cli("run", "--key", "z", "--array", "1-2", "--", "true", status=2).stderr


@dataclasses.dataclass
class State:
    futures: list
    ens: covey.Ensemble


def test_a_checkpoint_brings_back_futures_and_moves_on_past_equal_calls():
    with dying_driver(3) as ens:
        prepared = ens.submit(draw, "before restored").result()
        assert ens.restored is None
        done, failed = ens.submit(draw), ens.submit(fail)
        ens.options(outputs="made").command("until [ -e gate ]; do sleep .01; done; echo text > made")
        blocked = ens.submit(str, ens.submit(hold, "gate"))
        before, error = done.result(), failed.exception()
        ens.checkpoint(State([done, failed, blocked, blocked], ens))
        after = ens.submit(draw).result()
    with driver(3) as ens:
        assert ens.submit(draw, "before restored").result() == prepared
        assert ens.restored is ens.restored and ens.restored.ens is ens
        done, failed, blocked, same = ens.restored.futures
        assert (done.result(), failed.exception().args, same) == (before, error.args, blocked)
        assert ens.submit(draw).result() == after != before
        reader = ens.options(inputs="made").command("cat made")
        Path("gate").touch()
        assert int(blocked.result()) == holders("gate")[-1] and reader.result().stdout == "text\n"
    assert states().count("done") == len(states()) - 1 == 7


def test_shared_values_count_by_content_or_by_task_and_come_back_from_a_checkpoint():
    def calls(ens, value, result):
        return [
            ens.submit(draw, value, result).result(),
            ens.options(after=[value, result]).submit(lambda: (draw(), len(value), len(result))).result(),
            ens.options(cache=True).submit(draw, value, result).result(),
        ]

    def share(ens, size):
        return ens.put({"a", "b", bytes(size)}), ens.put(ens.submit(os.urandom, 200_000))

    with driver() as ens:
        shared = share(ens, 100_000)
        before = calls(ens, *shared)
        ens.checkpoint(shared)
        after = calls(ens, *shared)
    assert before[:2] != after[:2] and before[2] == after[2]
    with driver() as ens:
        assert calls(ens, *share(ens, 100_000)) == before
    with driver() as ens:
        assert calls(ens, *ens.restored) == after
        value, _ = ens.restored
        assert ens.submit(lambda a, b: a is b and len(a), value, value).result() == 3
    with driver() as ens:
        assert not set(calls(ens, *share(ens, 100_001))) & set(before)


class Tally:
    total = 0

    def add(self, amount):
        self.total += amount
        return self.total


@pytest.mark.parametrize("is_live", [False, True])
def test_actors_and_services_come_back_from_a_checkpoint(request, capsys, is_live):
    if is_live:
        cli("start", "--dir", "run", "-j", 3)
        request.addfinalizer(lambda: cli("stop", "--dir", "run"))
    with dying_driver(3) as ens:
        tally = ens.actor(Tally)
        web = ens.service([sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "{port}"])
        assert tally.add(1).result() == 1 and web.result()
        with pytest.raises(covey.InputError, match="save its result"):
            ens.checkpoint(tally.add(0))
        ens.checkpoint((tally, web))
    with driver(3) as ens:
        tally, web = ens.restored
        assert ens.submit(lambda tally, web: (tally.add(10).result(), web), tally, web).result() == (
            10 + is_live,
            web.result(),
        )
        assert tally.add(0).result() == 10 + is_live
    assert ("keeps the state" if is_live else "starts from its first state") in capsys.readouterr().err


def grow(data):
    print(len(data), file=open("steps", "a"), flush=True)  # noqa: SIM115
    return data + bytes(100_000)


def test_a_result_that_was_not_kept_is_made_again_only_if_it_is_needed():
    def run(steps):
        with driver() as ens:
            data = b""
            for _ in range(steps):
                data = ens.options(keep=False).submit(grow, data)
            return ens.submit(len, data).result()

    assert run(2) == run(2) == 200_000 and lines("steps") == ["0", "100000"]
    assert run(3) == 300_000 and lines("steps")[2:] == ["0", "100000", "200000"]


def test_a_driver_that_was_killed_while_it_made_the_run_is_no_obstacle():
    os.makedirs("run/journal")
    os.mkdir("run/mail")
    with driver() as ens:
        assert ens.submit(abs, -1).result() == 1


def test_a_checkpoint_that_a_power_cut_has_spoilt_gives_way_to_the_last_synced_one(monkeypatch):
    monkeypatch.setattr("covey.client.resume.checkpoints._SYNC_INTERVAL", 1000)
    with driver() as ens:
        ens.checkpoint("synced")
        ens.checkpoint("latest")
    with driver() as ens:
        assert ens.restored == "latest"
    os.truncate("run/driver/checkpoint", 20)
    with driver() as ens:
        assert ens.restored == "synced"


def test_a_script_gets_its_own_classes_back_from_a_checkpoint():
    script = """
        import covey, enum
        class Phase(enum.Enum):
            HOT = 1
        with covey.Ensemble(1, dir="run", resume=True) as ens:
            phase, function = ens.restored or (None, int)
            print(phase is Phase.HOT, function())
            ens.checkpoint((Phase.HOT, lambda: 7))
    """
    assert [run_script(script) for _ in range(2)] == ["False 0\n", "True 7\n"]


def test_what_cannot_be_resumed_is_refused():
    with pytest.raises(covey.InputError, match="needs dir="):
        covey.Ensemble(resume=True)
    with covey.Ensemble(1) as ens, pytest.raises(covey.InputError, match="resume=True"):
        assert ens.restored is None
        ens.checkpoint(1)
    Path("run").mkdir()
    Path("run/notes").write_text("mine")
    with pytest.raises(covey.InputError, match="not empty"):
        driver()
    assert lines("run/notes") == ["mine"]
