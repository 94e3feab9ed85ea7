"""Tests of covey's own YAML format."""

import pytest

from covey.model.errors import InputError
from covey.model.task_spec import Needs, Template


def test_a_sweep_and_its_analysis(read):
    read.write("in.lj", "")
    simulate, analyse = tasks = read.yaml("""
tasks:
  simulate:
    run: lmp -in in.lj -var T {temp} -log out/{temp}-{seed}.log
    sweep: {temp: [1.0, 1.10], seed: 1-50}
    ranks: 4
    inputs: [in.lj]
    outputs: ["out/{temp}-{seed}.log"]
  analyse:
    run: python analyse.py out
    after: [simulate]
""")
    assert (simulate.count, simulate.after, analyse.after) == (100, (), ((-1, 100),))
    assert simulate.template.needs.ranks == 4
    assert read.names(tasks)[-2:] == ["simulate[temp=1.10,seed=50]", "analyse"]
    assert read.words(tasks)[52] == ["lmp", "-in", "in.lj", "-var", "T", "1.10", "-log", "out/1.10-3.log"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("[1.10, 007, no, null, 1e3, '', a b, 1-3]", ["1.10", "007", "no", "null", "1e3", "", "a b", "1-3"]),
        ("0-8:4", ["0", "4", "8"]),
        ("08-10", ["08", "09", "10"]),
        ("1e-5", ["1e-5"]),
    ],
)
def test_values_arrive_as_typed(read, values, expected):
    tasks = read.yaml(f"tasks:\n a:\n  run: |\n   printf %s '{{x}}'\n  sweep:\n   x: {values}")
    assert read.run(tasks) == expected


def test_sweep_zip_and_table_combine_in_the_order_given(read):
    read.write("sub/t.csv", "unused,c\n0,p\n0,q\n")
    text = "tasks:\n s:\n  run: [p, '{c}{a}{b}']\n  table: t.csv\n  zip: {a: [1, 2], b: 3-4}\n  sweep: {d: [z]}"
    tasks = read.file(text, "sub/flow.yml")
    assert [words[1] for words in read.words(tasks)] == ["p13", "p24", "q13", "q24"]
    assert read.names(tasks)[0] == "s[a=1,b=3,d=z,c=p]"


def test_options_override_flags_and_merge(read):
    base = Template(context="k", retries=5, timeout=9, env=((b"A", b"1"),))
    text = """
common: &common {cores: 2, memory: 1G, run: 'echo $A $B $C'}
tasks:
  a:
    cores: 3
    <<: *common
    sweep: {x: [7]}
    name: n{x}
    timeout:
    tags: [1, b]
    resources: {licence: 2}
    env: {B: 007, C: "{x}"}
"""
    tasks = read.yaml(text, base)
    template = tasks[0].template
    assert template.needs == Needs(cores=3, memory=1 << 30, resources=(("licence", 2),))
    assert (template.context, template.retries, template.timeout, template.tags) == ("k", 5, None, ("1", "b"))
    assert (read.names(tasks), read.run(tasks)) == (["n7"], ["1 007 7\n"])


def test_after_costs_one_pair_and_may_point_forwards(read):
    tasks = read.yaml("""
tasks:
  c: {run: p, sweep: {i: 1-3000}, after: [b, a, a]}
  a: {run: p, sweep: {i: 1-3000}}
  b: {run: p, after: a}
""")
    assert [each.after for each in tasks] == [((-3001, 3001),), (), ((-3001, 3000),)]


def test_files_order_tasks(read):
    tasks = read.yaml("""
tasks:
  use: {run: p, sweep: {i: 1-2, j: 1-3}, inputs: ["./d{i}/out"]}
  make: {run: p, sweep: {i: 1-2}, cwd: "d{i}", outputs: out}
  all: {run: p, inputs: [d1/out, d2/../d2/out]}
  covered: {run: p, sweep: {i: 1-2}, inputs: ["d{i}/out"], after: make}
""")
    assert [(each.count, each.after) for each in tasks] == [
        (3, ((-7, 1),)),
        (3, ((-8, 1),)),
        (2, ()),
        (1, ((-7, 2),)),
        (2, ((-7, 2),)),
    ]


def test_a_chain_inside_one_step(read):
    read.write("0", "")
    tasks = read.yaml("tasks:\n a: {run: p, zip: {i: 0-2, j: 1-3}, inputs: '{i}', outputs: '{j}'}")
    assert [each.after for each in tasks] == [(), ((-1, 1),), ((-2, 1),)]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("", "1: there is nothing to run"),
        (" - run: p", '1: "tasks" must be a mapping'),
        (" a: p", '2: step "a" must be a mapping'),
        (" a: {cores: 1}", '2: step "a" has no command'),
        (" a: {run: []}", "2: the command is empty"),
        (" a:\n  run: p\n  rank: 2", '4: unknown key "rank"; did you mean "ranks"?'),
        (" a: {run: p}\ntask: 1", '3: unknown key "task"'),
        (" a:\n  run: p\n  cores: many", "4: cores: expected a number"),
        (" a:\n  run: p\n  env: [A]", '4: "env" must be a mapping'),
        (" a:\n  run: p\n  env:\n   A: a{x}", "5: unknown placeholder {x}"),
        (" a:\n  sweep: {temp: [1]}\n  run: p {tmp}", '4: unknown placeholder {tmp}; did you mean "temp"?'),
        (" a:\n  run: [p, {x}]", "3: a word must be one value"),
        (' a:\n  run: "p\\0"', '3: "run" holds a NUL'),
        (" a:\n  run: !p q", '3: "!p" is read as a YAML tag'),
        (" a: {run: p}\n a: {run: q}", '3: "a" is given twice, first on line 2'),
        (" a: {run: p, after: b}", '2: unknown step "b"'),
        (" a: {run: p, sweep: {x: []}}", '2: "x" has no values'),
        (" a: {run: p, sweep: {x: 0.1-0.5}}", '2: "0.1-0.5" is not an index or a range'),
        (" a: {run: p, sweep: {x: [1]}, zip: {x: [1]}}", '2: "x" has values already'),
        (" a: {run: p, zip: {x: 1-2, y: 1-3}}", '2: "y" has 3 values and "x" has 2'),
        (" a: {run: p, sweep: {x: 1-9999999999}}", "2: more than 2,500,000 tasks"),
        (" a: {run: p, sweep: {x: 1-2000}, zip: {y: 1-2000}}", "2: more than 2,500,000 tasks"),
        (" a: {run: p, table: no.csv}", "2: no.csv: cannot be read"),
        (" a: {run: 'p $(({x}))', sweep: {x: [1, b]}}", '2: {x} is "b"'),
        (" a:\n\trun: p", "3: not valid YAML"),
        (" a:\n  run: 'p\n\n", "3: not valid YAML"),
        (" a:\n  run: é\x07", "3: YAML does not allow the character U+0007"),
        (" a: {run: p}\n---\nb: 1", "4: a second YAML document"),
        (" a: &a {run: *a}", "2: no anchor &a"),
        (" a: " + "[" * 40 + "]" * 40, "2: nested more than 32"),
        (" a: " + "[" * 100_000, "2: "),
        (" a:\n  run:\xa0p\n  cores: 1", "4: not valid YAML"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_bad_workflows(read, steps, message):
    with pytest.raises(InputError) as error:
        read.yaml(f"tasks:\n{steps}")
    assert str(error.value).startswith(f"flow.yaml:{message}")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (" a: {run: p, after: a}", "a -> a;"),
        (" a: {run: p, after: b}\n b: {run: p, after: c}\n c: {run: p, after: a}", "a -> b -> c -> a;"),
        (" a: {run: p, after: b, outputs: f}\n b: {run: p, inputs: f}", "a -> b -> a;"),
        (
            " a: {run: p, zip: {i: [1, 2], j: [2, 1]}, inputs: '{i}', outputs: '{j}'}",
            "a[i=1,j=2] -> a[i=2,j=1] -> a[i=1,j=2];",
        ),
        (
            " a: {run: p, outputs: f}\n b: {run: p, outputs: ./f}",
            '"f" is an output of both a (flow.yaml:2) and b',
        ),
        (" a: {run: p, sweep: {i: 1-2}, outputs: f}", "both a[i=1] (flow.yaml:2) and a[i=2]"),
        (
            " a: {run: p, inputs: [f, g]}\n b: {run: p, inputs: h}",
            ":2: f\n  flow.yaml:2: g\n  flow.yaml:3: h",
        ),
    ],
)
def test_bad_dependencies(read, steps, message):
    with pytest.raises(InputError, match=r"^flow\.yaml:\d: ") as error:
        read.yaml(f"tasks:\n{steps}")
    assert message in str(error.value)


def test_an_alias_bomb_is_refused(read):
    levels = "".join(f"l{n + 1}: &l{n + 1} [{f'*l{n}, ' * 9}]\n" for n in range(20))
    with pytest.raises(InputError, match="aliases written out"):
        read.yaml(f"l0: &l0 x\n{levels}tasks: {{a: {{run: *l20}}}}")


def test_a_long_chain_of_steps(read):
    steps = "".join(f" s{n}: {{run: p, after: s{n + 1}}}\n" for n in range(2000))
    assert len(read.yaml(f"tasks:\n{steps} s2000: {{run: p}}")) == 2001
