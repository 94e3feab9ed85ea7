"""`covey tasks --params`, which pandas reads."""

import io
import os
from functools import partial, wraps
from pathlib import Path

import pandas
from support import run_script

from covey.client.param_names import param_names_of


def test_the_cells_of_a_table_and_what_each_command_has_printed(covey):
    Path("runs.csv").write_text("name,shift,code\n=a,-1.5,0\nb c,2e3,0\nd,007,3\n")
    covey("run", "--table", "runs.csv", "--shell", ": {name}; echo {shift}; exit {code}", status=1)
    frame = pandas.read_csv(io.StringIO(covey("tasks", "--params", "--csv").stdout))
    assert list(frame.columns[-4:]) == ["param.name", "shift", "code", "result"]
    assert list(frame["param.name"]) == ["'=a", "b c", "d"] and list(frame["shift"]) == [-1.5, 2000, 7]
    assert list(frame["result"][:2]) == [-1.5, 2000] and frame["result"].isna()[2]
    [failed] = covey.tasks("--params", "--state", "failed")
    assert (failed["id"], failed["shift"]) == (3, "007") and "result" not in failed
    header, first, *_ = covey("tasks", "--params").stdout.splitlines()
    assert header.split()[-4:] == list(frame.columns[-4:]) and first.split()[-4:] == ["=a", "-1.5", "0", "-1.5"]


def test_arrays_and_sweeps_keep_their_params_also_when_they_are_reused(covey):
    covey("run", "--array", "2-4:2", "--shell", """echo '{"square":' $(({i} * {i})) '}'""")
    assert [(row["i"], row["result.square"]) for row in covey.tasks("--params")] == [(2, 4), (4, 16)]
    Path("flow.yaml").write_text("tasks: {a: {run: 'seq 9999 | tee {t}', sweep: {t: [x, y]}, outputs: ['{t}']}}")
    for state, result in (("done", "<47.74K>"), ("reused", None)):
        covey("run", "flow.yaml")
        rows = [(row["state"], row["name"], row["t"], row.get("result")) for row in covey.tasks("--params")]
        assert rows == [(state, f"a[t={t}]", t, result) for t in "xy"]


def test_arguments_and_results_of_functions_are_read_without_running_any_code(covey):
    Path("lab.py").write_text("open('imported', 'w')\nclass Model:\n    _weights = None\ndef fit(model, rate): pass\n")
    run_script("""
        import collections, dataclasses, pathlib, covey, lab, numpy

        @dataclasses.dataclass
        class Config:
            depth: int
            kind: str

        Pair = collections.namedtuple("Pair", "low high")

        def simulate(heat, config, field=None, *, out=None):
            return {"energy": numpy.float32(heat / 2), "span": Pair(1, 2), "field": numpy.ones(200_000)}

        with covey.Ensemble(1, dir="run") as ens:
            field = numpy.ones((400, 400))
            first = ens.submit(simulate, numpy.float64(3), Config(2, "a"), field, out=pathlib.Path("x/y"))
            ens.submit(lab.fit, first, rate=float("-inf"))
            ens.options(cache=True).submit(lab.fit, lab.Model(), numpy.arange(3))
            list(ens.map(abs, range(-2, 0)))
            ens.submit(lab.fit, ens.put("text"), 1).result()
            ens.command("echo 12")
    """)
    os.unlink("imported")
    own = set(covey.tasks("--dir", "run")[0])
    rows = [{key: row[key] for key in row if key not in own} for row in covey.tasks("--params", "--dir", "run")]
    arguments = {"heat": 3.0, "config.depth": 2, "config.kind": "a", "field": "<array 400x400>", "out": "x/y"}
    results = {"result.energy": 1.5, "result.span.low": 1, "result.span.high": 2, "result.field": "<array 200000>"}
    assert rows == [
        arguments | results,
        {"model": "<task 1>", "rate": "-inf", "result": None},
        {"model": "<Model>", "rate": [0, 1, 2], "result": None},
        {"arg1": -2, "result": 2},
        {"arg1": -1, "result": 1},
        {"model": "<shared value>", "rate": 1, "result": None},
        {"result": "12"},
    ]
    as_json = pandas.read_json(io.StringIO(covey("tasks", "--params", "--json", "--dir", "run").stdout), lines=True)
    as_csv = pandas.read_csv(io.StringIO(covey("tasks", "--params", "--csv", "--dir", "run").stdout))
    for frame in (as_json, as_csv):
        assert frame["result.energy"][0] == 1.5 and frame["result"].sum() == 15
    assert not os.path.exists("imported")


def test_the_names_of_parameters_are_those_that_a_call_fills():
    class Model:
        def __init__(self, size): ...

        def __call__(self, x, y): ...

    def fit(data, rate, *more, seed): ...

    wrapped = wraps(fit)(lambda *args: None)
    callables = fit, wrapped, partial(wrapped, 1), Model, Model(1), partial(Model(1).__call__, 1), abs, dict
    names = [" ".join(param_names_of(each)) for each in callables]
    assert names == ["data rate", "data rate", "rate", "size", "x y", "y", "", ""]
