from pathlib import Path

import msgspec
import pytest

from covey.model.errors import InputError
from covey.model.limits import ARGUMENT_BYTES
from covey.model.option_parsers import to_bytes
from covey.model.option_table import NOT_OPTIONS
from covey.model.options import (
    OPTIONS,
    SOFTWARE_OPTIONS,
    batch_key,
    can_be_clustered,
    describe_needs,
    describe_other_options,
    digest_extras,
    for_untrusted_host,
    merge_for_cluster,
    why_refused,
    with_option,
    worker_key,
)
from covey.model.task_spec import Command, Function, Needs, Replication, Software, Template, When

GOOD = {
    "site": ("big", "big"),
    "signal": ("SIGusr1@2m", (10, 120.0)),
    "cores": ("4", 4),
    "gpus": (0.29, 290),
    "memory": ("1G", 1 << 30),
    "ranks": (2, 2),
    "mpi": ("none", "none"),
    "nodes": (1, 1),
    "resources": ({"z": 1, "licence": "2"}, (("licence", 2), ("z", 1))),
    "retries": ("3", 3),
    "timeout": ("2m", 120),
    "stall": (5, 5),
    "estimate": ("1:00", 60),
    "priority": ("-1.5", -1.5),
    "name": ("模拟\udcff", "模拟?"),
    "key": ("md-1", "md-1"),
    "tags": ("gpu", ("gpu",)),
    "env": ({"A": 1, "B": None}, ((b"A", b"1"), (b"B", None))),
    "cwd": (Path("a b"), b"a b"),
    "setup": (["module load a", "umask 7"], b"module load a\numask 7"),
    "python": (Path("venv"), b"venv"),
    "conda": ("env.yml", b"env.yml"),
    "container": ("a.sif", b"a.sif"),
    "executor": ("thread", "thread"),
    "shell": ("bash -l", "bash -l"),
    "strict": ("yes", True),
    "keep": ("false", False),
    "replicas": ("3", 3),
    "quorum": (2, 2),
    "spares": ("1", 1),
    "threshold": ("0.5", 0.5),
    "size": (32, 32),
    "begin": ("2h", 7200),
    "deadline": ("2030-01-01T00:00+00:00", 1893456000),
}


@pytest.mark.parametrize("key", OPTIONS)
def test_each_option_is_parsed_journalled_and_restored_by_none(key):
    value, parsed = GOOD[key]
    template = with_option(Template(), key, value)
    part = template.when or template.replication or template.needs.software or template.needs
    assert getattr(template if hasattr(template, key) else part, key) == parsed
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(template), type=Template) == template
    assert with_option(template, key, None) == Template()


def test_env_adds_to_what_is_set():
    template = with_option(with_option(Template(), "env", {"A": "1", "B": "2"}), "env", {"B": "3"})
    assert dict(template.env) == {b"A": b"1", b"B": b"3"}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("cores", 0, "a whole number from 1"),
        ("gpus", 1.5, "a whole number, or a fraction"),
        ("gpus", -1, "a whole number, or a fraction"),
        ("gpus", 0.0001, "a whole number, or a fraction"),
        ("resources", "licence", "expected names with values"),
        ("resources", {"licence": 0}, "a whole number from 1"),
        ("resources", {"%4": 1}, "cannot be the name of a resource"),
        ("resources", {"": 1}, "cannot be the name of a resource"),
        ("replicas", 0, "a whole number from 1"),
        ("threshold", 1.5, "a number from 0 to 1"),
        ("name", 7, "expected text"),
        ("tags", [["a"]], "expected text"),
        ("env", {"A=B": "1"}, "cannot be the name of a variable"),
        ("env", {"A": ["1"]}, "expected text, a path or a number"),
        ("env", {"A": "\ud800"}, r"'\\ud800' cannot be passed to a program"),
        ("cwd", "a\0b", "a NUL byte"),
        ("cwd", "x" * (ARGUMENT_BYTES + 1), "too long for one argument"),
        ("executor", "threads", 'did you mean "thread"'),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_values(key, value, cause):
    with pytest.raises(InputError, match=cause):
        with_option(Template(), key, value)


def test_words_reach_the_system_unchanged():
    values = [b"\xff", "\udcff", "é", Path("a/b"), 7, 1.5]
    assert list(map(to_bytes, values)) == [b"\xff", b"\xff", b"\xc3\xa9", b"a/b", b"7", b"1.5"]


def template_with(work=None, **options):
    template = Template(work or Function(b"", "f"))
    for name, value in options.items():
        template = with_option(template, name, value)
    return template


@pytest.mark.parametrize(
    ("part", "struct"),
    [("", Template), ("needs", Needs), ("software", Software), ("when", When), ("replication", Replication)],
)
def test_every_field_is_an_option_or_declared_not_to_be(part, struct):
    options = [name for name, option in OPTIONS.items() if option.part == part]
    parts = [] if part else [name for name in NOT_OPTIONS if name not in ("", "software")]
    assert sorted([*options, *NOT_OPTIONS[part], *parts]) == sorted(struct.__struct_fields__)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_untrusted_host_gets_every_option_but_cwd(name):
    template = template_with(**{name: GOOD[name][0]})
    assert for_untrusted_host(template) == (template_with() if name == "cwd" else template)


def test_an_untrusted_host_gets_none_of_the_submitters_own_variables():
    template = Template(env=((b"TOKEN", b"secret"), (b"SEED", b"1")), ambient=(b"TOKEN",))
    assert for_untrusted_host(template) == Template(env=((b"SEED", b"1"),))


@pytest.mark.parametrize("name", OPTIONS)
def test_only_some_options_split_batches_and_workers(name):
    plain, changed = template_with(), template_with(**{name: GOOD[name][0]})
    assert (batch_key(plain) != batch_key(changed)) == (
        name in ("env", "cwd", "executor", "ranks", "mpi", *SOFTWARE_OPTIONS)
    )
    assert (worker_key(plain) != worker_key(changed)) == (name in ("executor", "ranks", "mpi", *SOFTWARE_OPTIONS))


@pytest.mark.parametrize("name", ["cwd", "env", "ranks", "cores", "timeout"])
def test_the_first_releases_options_add_nothing_to_its_digests(name):
    assert digest_extras(template_with(**{name: GOOD[name][0]})) == []


def test_a_cluster_needs_the_most_of_its_members_and_takes_their_time_together():
    first = template_with(cores=2, resources={"a": 1}, timeout=10, stall=1, estimate=3, name="x", env={"A": 1}, cwd="d")
    second = template_with(memory="1G", resources={"a": 2, "b": 1}, timeout=20, retries=2, name="y")
    base = template_with(env={"B": 2})
    assert merge_for_cluster([first, second], base) == template_with(
        cores=2, memory="1G", resources={"a": 2, "b": 1}, timeout=30, estimate=3, retries=2, name="x", env={"B": 2}
    )


def test_the_options_that_keep_a_task_out_of_clusters():
    apart = {name for name in OPTIONS if not can_be_clustered(template_with(**{name: GOOD[name][0]}))}
    assert apart - SOFTWARE_OPTIONS == {
        "ranks",
        "nodes",
        "signal",
        "replicas",
        "quorum",
        "spares",
        "threshold",
        "size",
        "key",
    }


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quorum": 2}, "needs as many replicas"),
        ({"replicas": 2, "nodes": 1}, "cannot have nodes"),
        ({"size": 2, "ranks": 2}, "nor ranks in a group"),
        ({"executor": "thread", "ranks": 2}, "thread"),
        ({"executor": "thread", "size": 2}, "thread"),
        ({"executor": "thread", "signal": "USR1"}, "thread"),
        ({"site": "volunteer", "ranks": 2}, "ranks"),
        ({"site": "volunteer", "nodes": 1}, "nodes"),
    ],
)
def test_options_that_cannot_go_together_are_refused(options, reason):
    assert reason in why_refused(template_with(**options))


def test_a_command_is_a_process_whatever_its_executor():
    assert why_refused(template_with(Command(), executor="thread", ranks=2, signal="USR1")) is None


def test_options_are_described_as_users_write_them():
    template = template_with(ranks=2, gpus=0.5, resources={"licence": 1}, timeout=90, signal="USR1@30", env={"A": 1})
    assert describe_needs(template.needs) == "ranks=2, cores=1, gpus=0.5, licence=1"
    assert describe_needs(Needs(nodes=2)) == "nodes=2"
    assert describe_other_options(template) == ["timeout=0:01:30", "signal=USR1@30s"]
