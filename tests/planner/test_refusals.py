"""Tests of the workflows that are refused, and of the messages that say why."""

import json
import os

import pytest
from flows import job, pegasus, plan_of, replica, write
from support import covey

from covey.model.errors import InputError


def dax(body):
    return f'<adag version="3.6">\n{body}\n</adag>'


def wfformat(*tasks, version="1.4"):
    return json.dumps({"schemaVersion": version, "workflow": {"tasks": tasks}}, indent=1)


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
ALIASES = "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(12))
JOB = '<job id="a" name="p"/>'
BAD = {
    f'<!DOCTYPE adag [<!ENTITY e0 "ha">{ENTITIES}]>{dax("&e12;")}': "1: XML entities",
    f'<!DOCTYPE adag [<!ENTITY e SYSTEM "secret">]>{dax("&e;")}': "1: XML entities",
    f"pegasus: 5.0\nx-0: &a0 ha\n{ALIASES}": "9: with its aliases written out the file is too large",
    "pegasus: 5.0\njobs: " + "[" * 5000: "2: .*32 levels",
    '{"workflow": ' + "[" * 100_000: "1: not valid JSON",
    dax("<x>" * 100): "2: nested more than 32",
    dax(JOB)[:-3]: "3: not valid XML",
    dax(""): "1: the workflow has no task",
    dax(f"{JOB}\n{JOB}"): '3: the id "a" is taken by flow:2',
    dax('<job name="p"/>'): '2: <job> has no "id"',
    dax(f'{JOB}\n<child ref="a"><parent ref="z"/></child>'): '3: no job has the id "z"',
    dax(f'{JOB}<child ref="a"><parent ref="a"/></child>'): "2: a cycle.*: p_a -> p_a;",
    dax('<job id="a" name="p"><uses name="f" link="in"/></job>'): '2: link="in" is none of',
    "<html></html>": "1: this XML starts with <html>",
    "pegasus: 6.0\njobs: []": "1: this is version 6.0",
    "pegasus: 5.0\nsites: []": "1: this is a catalog; give it with --catalog",
    "pegasus: 5.0\njobs:\n- {name: p}": '3: this entry has no "id"',
    "pegasus: 5.0\njobs:\n- {id: a, name: p, uses: f}": '3: "uses" must be a list',
    "pegasus: 5.0\njobs:\n- {id: a, name: p}\njobDependencies:\n- {id: a, children: [z]}": '5: no job has the id "z"',
    wfformat({"name": "a", "parents": ["z"]}): '6: a names "z", which is no task',
    wfformat({"name": "a", "files": 3}): r"1: not valid WfFormat .*tasks\[0\].files",
    wfformat({"name": "a"}, version="2.0"): "1: this is WfFormat 2.0",
    '```json\n{"workflow": {}}\n```': "1: no workflow starts like this",
    '{"a": 1}': "1: JSON that is no workflow",
    "tasks:\n a: {run: p, inputs: y, outputs: x}\n b: {run: p, inputs: x, outputs: y}": "2: a cycle.*: a -> b -> a;",
}


@pytest.mark.parametrize("text", BAD, ids=list(BAD.values()))
def test_a_file_that_cannot_be_read_names_its_line_and_the_cause(text):
    with pytest.raises(InputError, match=f"^flow:{BAD[text]}"):
        plan_of(write("flow", text).name)


def test_a_cycle_is_printed_as_a_path():
    pegasus([job("out", "c"), job("a", "c", "a"), job("b", "a", "b"), job("c", "b", "c")])
    assert ": join_a -> join_c -> join_b -> join_a;" in covey("plan", "flow.yml", status=2).stderr


def test_all_faults_are_listed_before_anything_runs():
    jobs = [job("fine"), job("a", "x y", "f"), job("b", "z", "f"), job("c", name="no-such-program")]
    pegasus([*jobs, {"type": "condorWorkflow", "id": "d", "file": "old.dag"}], [replica("z", "/no/z")])
    said = covey("run", "flow.yml", status=2).stderr
    assert [line.split(": ", 1)[1] for line in said.splitlines() if line.startswith("  ")] == [
        "x",
        "y",
        "z (not at /no/z)",
        "no-such-program",
    ]
    assert '"f" is an output of both join_a (flow.yml:' in said and "and join_b;" in said
    assert 'd is a <dag> node, and "old.dag"' in said and sorted(os.listdir()) == ["bin", "flow.yml"]
    assert covey("plan", "flow.yml").stderr.count("warning") == 4


def test_a_broken_workflow_is_not_taken_for_a_list_of_commands():
    with pytest.raises(InputError, match=r"flow\.json:1: no workflow starts like this"):
        plan_of(write("flow.json", f"// mine\n{wfformat({'name': 'a'})}"))


def test_a_runtime_that_is_no_number_is_reported():
    for text in wfformat({"name": "a", "runtime": "1,5"}), dax('<job id="a" name="p" runtime="1,5"/>'):
        assert plan_of(write("flow", text)).notes[0].endswith('ignored: the runtime "1,5"')


def test_names_that_the_locale_cannot_spell_are_refused(monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    covey("plan", pegasus([job("a", "", "f")], name="caf\u00e9"))
    assert "set PYTHONUTF8=1" in covey("plan", pegasus([job("a", "", "caf\u00e9")]), status=2).stderr


def test_a_replay_only_warns_of_two_producers_but_refuses_a_dag():
    plan = plan_of(pegasus([job("a", "x", "f"), job("b", "", "f")]), "--replay=1")
    assert not plan.faults and "is an output of both" in plan.notes[0]
    assert "<dag>" in plan_of(write("flow", dax('<dag id="d" file="x.dag"/>')), "--replay=1").faults[0]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cluster=size", "size needs a value"),
        ("--cluster=size=0", "--cluster: "),
        ("--cluster=lable", 'did you mean "label"'),
        ("--replay=-1", "--replay: expected a scale"),
        ("--replay=nan", "--replay: "),
        ("--input-dir=none", 'there is no directory "none"'),
        ("--catalog=flow.yml", "not a Pegasus 5 catalog"),
    ],
)
def test_bad_flags(flag, message):
    with pytest.raises(InputError, match=message):
        plan_of(pegasus([job("a")]), flag)
