"""Commands: their argv and shell lines, their output, their failures, and the spawners that start them."""

import os
import subprocess
from pathlib import Path

import pytest
from support import COVEY, is_alive, run_script, wait_for

import covey


def test_a_list_runs_as_it_is_and_a_string_in_a_shell(ens):
    argv = ["$(rm x)", "a b", "it's", "", "*", Path("p"), 7, "ü"]
    assert ens.command(["printf", "%s|", *argv]).result().stdout == "$(rm x)|a b|it's||*|p|7|ü|"
    result = ens.command("echo $((1 + 2)) | cat; echo warning >&2; cat").result()
    assert (result.stdout, result.stderr, result.returncode) == ("3\n", "warning\n", 0)


def test_each_command_of_a_batch_keeps_its_own_output(ens):
    futures = [ens.command(["echo", n]) for n in range(500)]
    assert [future.result().stdout for future in futures] == [f"{n}\n" for n in range(500)]


def test_long_output_and_bytes_that_are_not_text(ens):
    result = ens.command(r"seq 200000; printf '\377\376'").result()
    assert result.stdout == "".join(f"{n}\n" for n in range(1, 200_001)) + "\ufffd\ufffd"
    assert ens.submit(lambda found: len(found.stdout), ens.command("seq 200000")).result() == len(result.stdout) - 2


@pytest.mark.parametrize(
    ("command", "cause", "returncode", "text"),
    [
        ("echo why >&2; exit 4", "exit", 4, "why"),
        ("kill -SEGV $$", "crash", -11, "signal 11"),
        (["no-such-program"], "exit", 127, "no-such-program"),
        (["/"], "exit", 126, "cannot run"),
    ],
)
def test_failures_have_a_cause(ens, command, cause, returncode, text):
    with pytest.raises(covey.TaskFailed, match=text) as caught:
        ens.command(command).result()
    assert (caught.value.cause, caught.value.returncode) == (cause, returncode)


def test_a_missing_directory_is_named(ens):
    assert "nowhere" in str(ens.options(cwd="nowhere").command("true").exception())
    assert isinstance(ens.options(cwd="nowhere").submit(int).exception(), FileNotFoundError)


def test_a_script_with_no_interpreter_line(ens):
    Path("plain").write_text("echo $1\n")
    os.chmod("plain", 0o755)
    assert ens.command(["./plain", "ran"]).result().stdout == "ran\n"


def test_what_a_command_leaves_in_the_background_ends_with_it(ens):
    pid = int(ens.command("sleep 600 & echo $!").result().stdout)
    wait_for(lambda: not is_alive(pid))


def test_a_command_that_always_kills_its_spawner_fails_alone(ens):
    futures = [ens.command(f"[ {n} != 30 ] || kill -9 $PPID") for n in range(60)]
    assert [(n, f.exception().cause) for n, f in enumerate(futures) if f.exception()] == [(30, "lost")]


def test_more_commands_at_once_than_a_process_may_open_files(workdir):
    argv = [
        "sh",
        "-c",
        'ulimit -n 64; exec "$@"',
        "sh",
        *COVEY,
        "run",
        "-j",
        "40",
        "--array",
        "1-40",
        "--",
        "sleep",
        "0.2",
    ]
    assert subprocess.run(argv).returncode == 0


def test_a_spawner_loads_nothing_that_only_rarer_commands_need(workdir):
    loaded = run_script("import sys, covey.executors.command.spawner; print(*sys.modules)").split()
    assert not {"logging", "subprocess", "hashlib", "covey.files", "covey.sites", "covey.model.options"} & set(loaded)
