"""The line that a program gets as it exits with failures that it has never looked at."""

import subprocess

from support import write_script

LOOKING = """
    import contextlib, covey
    with covey.Ensemble(2) as ens:
        late = ens.command("exit 1")
        first = ens.submit(int, "x")
        last = ens.submit(abs, ens.submit(abs, first))
        with contextlib.suppress(ValueError):
            list(ens.map(int, "abcdefgh"))
        never = ens.options(begin="2099-01-01").command("true")
        ens.options(after=never).command("true")
        ens.cancel(never)
        ens.put(ens.submit(int, "y")).exception()
        {more}
    late.exception()
    with contextlib.suppress(covey.TaskFailed):
        last.result()
"""


def errors_of(more):
    done = subprocess.run(write_script(LOOKING.format(more=more)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_failure_counts_as_seen_through_a_map_or_a_task_that_waited_for_it(workdir):
    assert errors_of("") == ""


def test_the_others_get_one_line(workdir):
    [line] = errors_of("ens.options(after=ens.command('exit 3')).command('true'); ens.map(int, 'z')").splitlines()
    assert "never looked at the failure of task" in line and "and at least 1 more; see `covey tasks" in line


def test_that_of_an_actor_or_a_service_counts_as_seen_through_a_call_or_its_address(workdir):
    script = """
        import contextlib, covey

        class Broken:
            def __init__(self):
                raise ValueError("no model")

            def ask(self):
                pass

        with covey.Ensemble(2) as ens:
            ignored = ens.options(gpus=99).actor(Broken).ask()
            ens.options(gpus=99).actor(Broken).ask().exception()
            with contextlib.suppress(ValueError):
                ens.actor(Broken).ask().result()
            with contextlib.suppress(covey.TaskFailed):
                ens.service("exit 1 {port}").result()
    """
    done = subprocess.run(write_script(script), capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert "never looked at the failure of task 1 (unfit)" in line and "more;" not in line
