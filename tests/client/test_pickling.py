"""Any function travels with no set-up, and what cannot travel fails its own task alone."""

import importlib.util
import os
import pickle
import subprocess
import sys
import threading
import traceback
from functools import partial
from pathlib import Path

import pytest
from support import run_script

import covey


def test_functions_from_main_a_closure_and_a_neighbour_need_no_guard(workdir):
    Path("neighbour.py").write_text("def triple(x):\n    return 3 * x\n")
    printed = run_script("""
        import covey, dataclasses, neighbour

        @dataclasses.dataclass
        class Point:
            x: int

        def adder(n):
            return lambda x: x + n

        def move(point):
            return Point(neighbour.triple(point.x))

        with covey.Ensemble(1) as ens:
            print(ens.submit(adder(2), 1).result(), ens.submit(neighbour.triple, 2).result())
            print(ens.submit(move, Point(2)).result() == Point(6))
    """)
    assert printed == "3 6\nTrue\n"


def test_a_function_typed_at_a_prompt(workdir):
    source = "import covey\nens = covey.Ensemble(1)\ndef f(x): return x + 1\n\nprint(ens.submit(f, 1).result())\n"
    assert subprocess.run([sys.executable, "-i"], input=source, capture_output=True, text=True).stdout == "2\n"


def test_a_module_loaded_from_a_path(ens, monkeypatch):
    Path("elsewhere").mkdir()
    Path("elsewhere/plugin.py").write_text("def answer():\n    return 42\n")
    spec = importlib.util.spec_from_file_location("plugin_by_path", "elsewhere/plugin.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert ens.submit(module.answer).result() == 42


def test_a_function_sees_its_globals_as_they_were_when_it_was_submitted(workdir):
    printed = run_script("""
        import covey
        scale, table = 1, {"offset": 0}

        def inner(x):
            return scale * x + table["offset"]

        def outer(x):
            return inner(x) + late

        with covey.Ensemble(1) as ens:
            print(type(ens.submit(outer, 1).exception()).__name__)
            late = 0
            first = ens.submit(outer, 1)
            scale = 10
            second = ens.submit(outer, 1)
            table["offset"] = 5
            print(first.result(), second.result(), ens.submit(outer, 1).result())
    """)
    assert printed == "NameError\n1 10 15\n"


def test_an_initializer_loads_once_for_each_worker(workdir):
    printed = run_script("""
        import covey, os
        model = None

        def load(weight):
            global model
            model = {"weight": weight}
            with open("loads", "a") as file:
                file.write("x")

        def infer(x):
            return model["weight"] * x

        with covey.Ensemble(2, initializer=load, initargs=(3,)) as ens:
            print(sum(ens.map(infer, range(1000))), ens.submit(lambda: model["weight"]).result())
    """)
    assert printed == "1498500 3\n" and len(Path("loads").read_text()) <= 2


def test_an_initializer_that_fails_is_named(workdir):
    with covey.Ensemble(1, initializer=lambda: 1 / 0) as ens, pytest.raises(covey.RunError, match="ZeroDivisionError"):
        ens.submit(int).result()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def throw(error):
    raise error()


def test_what_cannot_travel_fails_its_task_alone(ens):
    lock = threading.Lock()
    cases = {
        "argument": (ens.submit(id, lock), TypeError, "cannot pickle"),
        "function": (ens.submit(lambda: lock), TypeError, "cannot pickle"),
        "result": (ens.submit(threading.Lock), TypeError, "cannot pickle"),
        "exception": (ens.submit(throw, lambda: OSError(threading.Lock())), pickle.PicklingError, "raised OSError"),
        "argument, loading": (ens.submit(id, Unloadable()), ValueError, "not a number"),
        "result, loading": (ens.submit(Unloadable), ValueError, "not a number"),
        "exception, loading": (ens.submit(throw, lambda: OSError(Unloadable())), pickle.UnpicklingError, "OSError"),
        "awkward exception": (ens.submit(throw, lambda: Awkward(1, 2)), Awkward, "1 and 2"),
    }
    others = ens.map(abs, range(-50, 0))
    for name, (future, kind, text) in cases.items():
        assert isinstance(future.exception(), kind) and text in str(future.exception()), name
    assert list(others) == list(range(50, 0, -1))


class CallCounter:
    def __init__(self):
        self.seen = []

    def __call__(self, item):
        self.seen.append(item)
        return len(self.seen)


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_what_a_callable_holds_is_new_for_each_task_as_in_a_process_pool(ens, executor):
    with_options = ens.options(executor=executor)
    for function in (
        CallCounter(),
        CallCounter().__call__,
        partial(CallCounter()),
        partial(CallCounter.__call__, CallCounter()),
    ):
        assert list(with_options.map(function, range(20))) == [1] * 20
    assert [with_options.submit([1, 2, 3].pop).result() for _ in range(5)] == [3] * 5
    assert with_options.submit(partial(dict, [("a", 1)], b=[2], c=3), c=4).result() == {"a": 1, "b": [2], "c": 4}


def test_a_cached_function_of_the_script_keeps_its_cache_in_the_worker(workdir):
    printed = run_script("""
        import covey, functools

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.lru_cache(maxsize=1)
        def model():
            print("loaded")
            return 3

        def infer(scales, x):
            return model() * scales[0] * x

        with covey.Ensemble(1) as ens:
            print(sum(ens.map(functools.partial(infer, [2]), range(100))), ens.submit(fibonacci, 60).result())
    """)
    assert printed == "loaded\n29700 1548008755920\n"


def test_endless_recursion_comes_back_as_itself(ens):
    def descend(depth):
        return descend(depth + 1)

    error = ens.submit(descend, 0).exception()
    assert type(error) is RecursionError and "descend(depth + 1)" in "".join(traceback.format_exception(error))


def test_tasks_start_where_the_initializer_has_gone(workdir):
    os.mkdir("a")
    with covey.Ensemble(1, initializer=os.chdir, initargs=["a"]) as ens:
        assert ens.submit(os.getcwd).result() == str(workdir / "a")


def test_a_function_with_a_constant_slice(ens):
    """From Python 3.14 on, only the newest format of marshal can hold it."""
    assert ens.submit(lambda: "covey"[1:] + str.lower("AB")[:1]).result() == "oveya"
