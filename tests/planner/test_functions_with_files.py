"""`inputs`, `outputs` and `cache` from Python."""

import os
import threading
from pathlib import Path

import pytest
from flows import write
from support import lines, run_script, status_of

from covey import TaskFailed
from covey.files.fingerprints import fingerprint
from covey.model.errors import InputError

SCRIPT = """
import sys, covey, lab

def note(name):
    with open("ran", "a") as file:
        print(name, file=file)

def read(path):
    note("read")
    return int(open(path).read())

def square(x):
    note(f"square{x}")
    return x * x

def total(parts):
    note("total")
    return lab.add(parts)

with covey.Ensemble(2, dir=DIR) as ens:
    cached = ens.options(cache=True)
    copy = cached.options(inputs="in", outputs="d/out").command("echo copy >> ran; tee d/out < in")
    first = cached.options(inputs=["d/out"]).submit(read, "d/out")
    parts = [cached.submit(square, first), *cached.map(square, [1, 2])]
    print(copy.result().stdout, cached.submit(total, parts).result())
"""


def test_a_rerun_script_skips_finished_calls_until_something_changes():
    def run(script=SCRIPT, dir=None):
        Path("ran").unlink(missing_ok=True)
        printed = run_script(script.replace("DIR", repr(dir)), env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
        return printed.strip(), " ".join(sorted(lines("ran")))

    write("in", "3"), write("lab.py", "def add(parts): return sum(parts)")
    assert run() == ("3 14", "copy read square1 square2 square3 total")
    assert run(SCRIPT.replace("def read", "# A comment\ndef read"), "run") == ("3 14", "")
    assert status_of("run")["tasks"]["reused"] == 6
    write("in", "4")
    assert run() == ("4 21", "copy read square4 total")
    write("lab.py", "def add(parts): return -sum(parts)"), os.remove("d/out")
    assert run() == ("4 -21", "copy total")
    assert run(SCRIPT.replace("x * x", "x + x")) == ("4 -14", "square1 square2 square4 total")


def test_files_order_tasks_and_must_be_written(ens):
    made = ens.options(outputs=Path("a/b")).submit(Path("a/b").write_text, "x")
    assert ens.options(inputs="a/b").submit(Path("a/b").read_text).result() == "x" and made.done()
    for lazy in ens.options(outputs="f").submit(int), ens.options(outputs="g").command("true"):
        with pytest.raises(TaskFailed, match="did not write") as failed:
            lazy.result()
        assert failed.value.cause == "output"


def test_a_call_that_raised_is_not_cached(ens):
    def read():
        return Path("late").read_text()

    assert isinstance(ens.options(cache=True).submit(read).exception(), FileNotFoundError)
    write("late", "x")
    assert ens.options(cache=True).submit(read).result() == "x"


def test_large_results_and_those_of_mpi_functions_are_cached(ens):
    for view in ens.options(cache=True), ens.options(cache=True, ranks=2):
        first = view.submit(os.urandom, 100_000).result()
        assert view.submit(os.urandom, 100_000).result() == first
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["x", "y"]}, "do not exist, .*: x, y"),
        ({"outputs": [""]}, "outputs: a path is empty"),
        ({"cache": "yes"}, "cache: expected True or False"),
        ({"outputs": "f", "replicas": 2}, "copies of a task would write the same files"),
    ],
)
def test_bad_files_are_refused_at_once(ens, options, message):
    with pytest.raises(InputError, match=message):
        ens.options(**options).submit(int)


def test_two_unfinished_tasks_cannot_write_one_file(ens):
    ens.options(outputs="f").command("sleep 100")
    with pytest.raises(InputError, match=r'"\./f" is an output of task 1 too'):
        ens.options(outputs="./f").command("true")


def digest(source, **more):
    exec(source, scope := {"__name__": "notebook", **more})
    return fingerprint(scope["f"])[0]


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return 1",
        "def f(x=1): return x",
        "N = 1\ndef f(): return N",
        "def g(): return 1\ndef f(): return [g() for _ in 'ab']",
        "class C:\n @property\n def p(self): return 1\ndef f(): return C().p",
        "f = (lambda n: lambda: n)(1)",
        "import functools\n@functools.cache\ndef g(): return 1\ndef f(): return g()",
        "import functools\nf = functools.partial(max, {'a', 'b', '1'})",
        "def f(n): return lock and (f(n) or 1)",
    ],
)
def test_all_the_code_that_a_function_reaches_counts(source):
    digests = [digest(text, lock=threading.Lock()) for text in (source, f"\n\n{source}", source.replace("1", "2"))]
    assert digests[0] == digests[1] != digests[2]
