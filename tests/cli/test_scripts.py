"""`covey run campaign.py`: the script is the run's driver."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import COVEY, covey, holders, is_alive, lines, status_of, tasks_of, wait_for, write_script

pytestmark = pytest.mark.usefixtures("workdir")

GATED = """
    import covey, os, sys
    print(os.getpid(), file=open("drivers", "a"), flush=True)
    with covey.Ensemble() as ens:
        print("first", ens.submit(os.urandom, 8).result().hex())
        gated = ens.command("echo $$ >> gate.started; until [ -e gate ]; do sleep .01; done")
        if os.path.exists("crash"):
            os.unlink("crash")
            raise ValueError("a crash")
        gated.result()
"""


def drivers():
    return [int(line) for line in lines("drivers")]


def test_the_ensembles_of_a_script_are_the_run():
    write_script("""
        import covey, os, subprocess, sys
        for _ in range(2):
            with covey.Ensemble(7) as ens:
                print(os.path.basename(ens.dir), sys.argv[1:], ens.submit(os.urandom, 8).result().hex())
                ens.submit(print, "from a task")
        assert covey.connect().dir == ens.dir
        child = "import covey; print(covey.Ensemble(1).dir)"
        assert ens.dir not in subprocess.check_output([sys.executable, "-c", child], text=True)
    """)
    done = covey("run", "script.py", "--dir", "run", "-j", 1, "--", "a b", "--flag")
    first, second = done.stdout.splitlines()
    assert first != second and first.startswith("run ['a b', '--flag'] ") and "ignores max_workers" in done.stderr
    assert covey("logs", "--dir", "run").stdout == done.stdout + "from a task\n" * 2
    assert covey("logs", "--dir", "run", "-f", "--label").stdout.startswith(f"0: {first}\n")
    assert covey("resume", "--dir", "run").stdout == done.stdout
    assert len(tasks_of("run")) == 4 and "script.py has succeeded" in covey("status", "--dir", "run").stdout


def test_tasks_go_on_while_a_crashed_script_is_started_again():
    write_script(GATED)
    Path("crash").touch()
    covey("run", "script.py", "--dir", "run", "-j", 1, "--detach")
    wait_for(lambda: len(drivers()) == 2 and holders("gate"))
    os.kill(drivers()[1], signal.SIGKILL)
    wait_for(lambda: len(drivers()) == 3)
    assert f"running as process {drivers()[2]}" in covey("status", "--dir", "run").stdout
    Path("gate").touch()
    covey("wait", "--dir", "run")
    logs = covey("logs", "--dir", "run")
    assert len(set(logs.stdout.splitlines())) == len(holders("gate")) == 1
    assert "ValueError: a crash" in logs.stderr and logs.stderr.count("is started again") == 2
    assert [task["state"] for task in tasks_of("run")] == ["done", "done"]


@pytest.mark.parametrize(("flags", "starts"), [([], 1), (["--detach"], 3), (["--detach", "--retries", 1], 2)])
def test_a_script_that_keeps_failing_is_given_up_and_can_be_mended(flags, starts):
    write_script("print(1, file=open('drivers', 'a'))\nraise SystemExit('no data')")
    covey("run", "script.py", "--dir", "run", *flags, status=0 if flags else 1)
    summary = covey("wait", "--dir", "run", status=1).stderr
    assert "script.py exited with status 1" in summary and "| no data" in summary and "covey resume" in summary
    assert len(drivers()) == starts and status_of("run")["state"] == "failed"
    write_script("print('mended')")
    assert covey("resume", "--dir", "run").stdout == "mended\n"


@pytest.mark.parametrize("ending", ["stop", "kill the root"])
def test_the_script_ends_with_its_root_and_goes_on_with_the_next(ending):
    write_script(GATED)
    covey("run", "script.py", "--dir", "run", "-j", 1, "--detach")
    wait_for(lambda: holders("gate"))
    if ending == "stop":
        covey("stop", "--dir", "run")
    else:
        os.kill(json.loads(Path("run/nodes/root.1").read_text())["process"][2], signal.SIGKILL)
    wait_for(lambda: not is_alive(drivers()[0]))
    # Linux closes a killed root's sockets before it kills the script, which may so have time to raise RunError.
    assert ending != "stop" or "Traceback" not in covey("logs", "--dir", "run").stderr
    covey("wait", "--dir", "run", status=1)
    with subprocess.Popen([*COVEY, "resume", "--dir", "run"], stdout=subprocess.PIPE) as resumed:
        assert resumed.stdout.readline().startswith(b"first")
        Path("gate").touch()
    assert resumed.returncode == 0 and len(tasks_of("run")) == 2
    assert ending == "stop" or len(holders("gate")) == 1


def test_an_edited_function_stops_the_tasks_of_its_old_code():
    source = """
        import covey, os, time
        print(os.getpid(), file=open("drivers", "a"), flush=True)
        def work():
            print(os.getpid(), file=open("gate.started", "a"), flush=True)
            time.sleep(1000)
        with covey.Ensemble() as ens:
            ens.command("sleep 1000") if "1000" in str(work.__code__.co_consts) else None
            ens.submit(work).result()
    """
    write_script(source)
    covey("run", "script.py", "--dir", "run", "-j", 3, "--detach")
    [old] = wait_for(lambda: holders("gate"))
    write_script(source.replace("time.sleep(1000)", f"assert not os.path.exists('/proc/{old}')"))
    os.kill(drivers()[0], signal.SIGKILL)
    covey("wait", "--dir", "run")
    assert [task["state"] for task in tasks_of("run")] == ["cancelled", "cancelled", "done"]
    assert "because the code of work changed" in covey("logs", "--dir", "run").stderr


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        ("pass\ndef", [], "script.py:2: "),
        ("", ["--cores", 2], "--cores is for tasks"),
        ("", ["100"], "covey run script.py -- 100"),
    ],
)
def test_bad_input_makes_no_run(source, words, message):
    write_script(source)
    assert message in covey("run", "script.py", *words, status=2).stderr
    assert not os.path.exists(".covey")
