"""The present code writes what release 0.1.0 wrote: the same tags, the same order of fields, and no new module names.

Each check runs on the release's archive and on runs that the present code makes with the same script. The first proves
the expectations right, so never change them to suit the code. Nothing here knows a class's or a field's name in covey.
"""

import base64
import json
import os
import pickletools
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import msgspec
import pytest
from stored.archive import records_in, unpack
from stored.rich_runs import MAKERS
from support import signal_all


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Give a function that returns a run's folder, as the "release" or the "present" code made it."""
    folders = {}

    def folder_of(version, name):
        if (version, name) not in folders:
            parent = tmp_path_factory.mktemp(version)
            folders[version, name] = unpack(name, parent) if version == "release" else make(name, parent)
        return folders[version, name]

    return folder_of


def make(name, parent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_MARK", os.urandom(8).hex())
        env = {"TEST_MARK": os.environ["TEST_MARK"], "HOME": str(parent)}
        try:
            script = Path(__file__).with_name("rich_runs.py")
            subprocess.run([sys.executable, script, name], cwd=parent, env=env, check=True)
        finally:
            signal_all(signal.SIGKILL)
    return parent / name


def records_of(folder):
    return [record for journal in folder.glob("*/journal/**/*.*[0-9]") for record in records_in(journal)]


def catalog_of(folder):
    return [msgspec.msgpack.decode(path.read_bytes()) for path in folder.glob(".covey/catalog/**/*") if path.is_file()]


def parts_of(value):
    """Yield a value and all that is in it, including the arrays that are encoded in its bytes."""
    yield value
    if isinstance(value, dict):
        yield from parts_of(list(value.values()))
    elif isinstance(value, bytes):
        yield from parts_of(decoded(value))
    elif isinstance(value, list):
        for item in value:
            yield from parts_of(item)


def decoded(data):
    """Return the array that these bytes encode, after the byte that tells a value's kind, if any. Or return None."""
    try:
        return msgspec.msgpack.decode(data[1:] if data.startswith((b"!", b"@", b"*", b"%", b"&")) else data, type=list)
    except ValueError:
        return None


# The order of fields. In a pattern, a tuple is a structure, which may gain fields at its end, and a list is exact.


class Encoded:
    """A pattern for bytes that hold a prefix and then MessagePack."""

    def __init__(self, pattern, prefix=b""):
        self.pattern, self.prefix = pattern, prefix


def matches(pattern, value):
    if isinstance(pattern, type):
        return type(value) is pattern
    if isinstance(pattern, re.Pattern):
        return type(value) is type(pattern.pattern) and bool(pattern.search(value))
    if isinstance(pattern, Encoded):
        return type(value) is bytes and value.startswith(pattern.prefix) and matches(pattern.pattern, decoded(value))
    if isinstance(pattern, tuple):
        return type(value) is list and matches(list(pattern), value[: len(pattern)])
    if isinstance(pattern, list):
        return type(value) is list and len(value) == len(pattern) and all(map(matches, pattern, value))
    if isinstance(pattern, dict):
        return type(value) is dict and all(key in value and matches(pattern[key], value[key]) for key in pattern)
    return pattern == value and (pattern is ANY or isinstance(pattern, bool) == isinstance(value, bool))


def structure(**defaults):
    """Return a function that makes a structure's pattern from those of its fields that differ from the defaults."""

    def pattern(**fields):
        assert fields.keys() <= defaults.keys()
        return tuple((defaults | fields).values())

    return pattern


def path(end):
    return re.compile(b"^/.*" + re.escape(end) + b"$")


PICKLE = re.compile(b"^\x80")
KEY = re.compile("^[0-9a-f]{32}$")
SHA256 = re.compile("^[0-9a-f]{64}$")
NODE = re.compile("^n[12]$")
YEAR_2001, YEAR_2100, YEAR_2101 = 1000080000, 4102444800, 4133980800
USR1 = int(signal.SIGUSR1)

needs = structure(
    cores=1, gpus=0, memory=0, ranks=0, nodes=0, resources=[], avoid=[], site="", spread=False, seconds=0, parts=[],
    only=[],
)  # fmt: skip
command = structure(tag="command", argv=list, exports=[], label=[], cwd=[], setting=b"", job=b"")
function = structure(tag="function", code=PICKLE, name=str, path=[], files=b"")
when = structure(clauses=[], begin=0, deadline=0, held=False, patient=False)
template = structure(
    work=list, context=str, needs=needs(), collect=False, priority=0, level=0, retries=0, timeout=None, stall=None,
    estimate=None, name=str, tags=[], env=[], cwd=None, executor="process", cautious=False, signal=None, when=None,
    forecast=None, reused=False, copies=None, origin=None, plain="", ambient=[],
)  # fmt: skip
tasks = structure(template=list, count=1, args=list, index=None, after=[], inputs=[])
failure = structure(cause=str, detail=str, returncode=None, exception=None, stderr=b"", node="", shared=False)
finished = structure(
    tag="finished", first=int, epoch=0, attempt=1, start=float, ends=[float], values=None, failure=None, usage=ANY,
    team=[],
)  # fmt: skip
member = structure(node=NODE, host=str, ranks=0, cores=int, cpus=[], gpus=["0"], vendor="nvidia")
job = structure(
    kind="batch", name=bytes, parts=list, variables=list, streams=list, append=False, umask=0o27, array=None,
    pretended=True, warning=None, command=b"", comment=b"",
)  # fmt: skip
part = structure(tasks=0, cpus_per_task=1, tasks_per_node=0, memory=0, nodes=1, shares=[], variables=list)
setting = structure(catalog=path(b".covey/catalog"), plan=int, places=list, scratch=False, latest="")
file = structure(name=bytes, origin=KEY, optional=False, staged=False)
run = structure(
    tag="run", label=str, key=KEY, command=KEY, since=int, inputs=list, outputs=list, programs=dict,
    streams=[None, None, None], optional=[], checkpoints=[], after=[], cached=False, warning=0,
)  # fmt: skip

BAD_EXIT = failure(cause="exit", detail="exited with status 3", returncode=3, stderr=b"no input\n", node=NODE)
AGREED = Encoded((int, 0, NODE, [b"agreed\n", b""], bytes), b"!")
LARGE_SPEC = "slurm:nodes=2,cores=8,gpus=4,memory=1G,site=large,walltime=2h,min=1,max=3,idle=90s"

LAYOUTS = {
    "commands": {
        "clock": ("clock", float, (3, 1, 1 << 30, list, "local")),
        "defined": ("defined", (str, path(b"/commands"), {b"COVEY_ADDRESS": b"127.0.0.1"}, [], None, str)),
        "options": (
            "submitted",
            14,
            0,
            [
                tasks(
                    template=template(
                        work=command(argv=[[b"/bin/sh"], [b"-c"], [bytes]], exports=[[b"COVEY_VALUE_0", [0]]]),
                        needs=needs(cores=2, gpus=500, memory=300 << 20, resources=[["licence", 3]], site="local"),
                        priority=7,
                        retries=4,
                        timeout=3600,
                        stall=1800,
                        estimate=5,
                        name="options",
                        tags=["x", "y"],
                        env=[[b"COLOUR", b"red"]],
                        cwd=b"sub",
                        cautious=True,
                        signal=[USR1, 60],
                        when=when(begin=YEAR_2001, deadline=YEAR_2101),
                    ),
                    count=2,
                    args=None,
                    index=[10, 20],
                )
            ],
            9,
        ),
        "gang": template(name="gang", needs=needs(nodes=2)),
        "after": tasks(template=template(name="afterok"), args=[Encoded([])], after=[[1, 2]]),
        "delay": when(clauses=[[("after", 1, 2, 0.01, [], 0)]]),
        "aftercorr": when(clauses=[[("aftercorr", 1, 2, 0, [[0, 0, 2]], 10)]]),
        "alternatives": when(clauses=[[("afterok", 3, 1), ("afterok", 1, 2)]]),
        "singleton": when(clauses=[[("singleton", 0, 0)]]),
        "hold": ("updated", 17, 30, (None, 0, None, True)),
        "updated": ("updated", 31, 32, ([[("afterany", 1, 1)]], YEAR_2001, YEAR_2100, None)),
        "requeued": ("requeued", 3, 4, 1, 2, needs(avoid=[NODE])),
        "ended": ("ended", 3, 4, 1, BAD_EXIT),
        "dependency": ("ended", 13, 14, 0, failure(cause="dependency", detail="task 3 failed")),
        "finished": finished(first=3, epoch=1, attempt=2, failure=BAD_EXIT, usage=[[float, int]]),
        "team": finished(first=4, team=[member(cores=3), member(cores=3)]),
        "output": ("output", 16, 0, 1, b"lent\n"),
        "copied": ("copied", int, 0, 5, 0, NODE, float, False),
        "retired": ("retired", int, AGREED, None, ""),
        "chosen": ("chosen", 5, 0, 1, float, float, [[int, NODE]], AGREED),
        "attended": ("attended", re.compile("^v-lab-"), float, 0, 1),
    },
    "functions": {
        "defined": ("defined", (str, path(b"/functions"), dict, list, PICKLE, re.compile(r"^3\.\d+$"))),
        "thread": template(work=function(name="pow"), collect=True, name="early thread", executor="thread"),
        "nested": template(collect=True, level=1, name=None, cwd=ANY),
        "group": template(collect=True, name="early group", copies=(2, 1, 1, 0.25, 2)),
        "futures": tasks(args=[PICKLE], after=[[1, 1]], inputs=[[24, None], [23, None], [22, None]]),
        "files": function(
            name="shout",
            files=Encoded(
                [
                    setting(plan=0, places=[("", path(b"/functions"), "", False)]),
                    run(key="", inputs=[file(name=b"words.txt", origin="")], outputs=[b"early.upper"], cached=True),
                ]
            ),
        ),
        "exception": failure(cause="exception", exception=PICKLE, stderr=re.compile(b"^Traceback"), node=NODE),
        "result": finished(first=2, values=[PICKLE]),
        "spare": ("copied", int, 0, int, -1, NODE, float, False),
        "put": ("called", int, 0, 1, ("put", "(0, 1)", b"=\x01", re.compile(b"^.{16}$", re.DOTALL), None), False),
        "get": ("called", int, 1, 1, ("get", "(0, 1)", b"", b"", 3600), False),
        "saved": ("saved", int, (0, 2, 4, 1, 2), b"=\x93\x03\x02\x04"),
        "gathered": ("chosen", int, 0, 1, float, float, list, Encoded([PICKLE, PICKLE], b"*")),
    },
    "slurm": {
        "array": command(
            argv=[[re.compile(b"/run/slurm/scripts/")]],
            label=[b"early-array_", 0],
            job=Encoded(job(parts=[part()], streams=[b"/dev/null", b"%x-%a.out", b""], array=(3, 9, 3, 3, 2))),
        ),
        "steps": job(
            name=b"early-steps",
            parts=[part(tasks=3, tasks_per_node=2, memory=100, nodes=2)],
            streams=[b"/dev/null", b"%x.out", b"%x.err"],
            append=True,
            warning=[USR1, 30],
            command=path(b"/steps.sh word"),
            comment=b"note",
        ),
        "parts": job(parts=[part(tasks=1, cpus_per_task=2, shares=[(0, 2, 0)]), part(tasks=1, shares=[(1, 1, 0)])]),
        "spread": needs(spread=True, parts=[needs(cores=2, gpus=1000, memory=100 << 20)] * 2),
        "dependency": when(clauses=[[("afterok", 1, 3)]], patient=True),
        "held": when(held=True, patient=ANY),
        "allocation": command(argv=[[path(b"/run/slurm/hold")]], job=Encoded(job(kind="allocation"))),
        "reservation": job(kind="reservation", name=b"reservation"),
        "began": ("began", 14, 0, 1, float, list),
        "members": finished(first=5, team=[member(ranks=1, cores=2), member(ranks=1, cores=2)]),
    },
    "workflows": {
        "setting": command(
            argv=[[0]], label=[0], setting=Encoded(setting(places=[("a", bytes, "", False), list], scratch=True))
        ),
        "inner setting": setting(scratch=True, latest=KEY),
        "run": run(
            label="join_streams",
            command="539a74025ac17def2b3b5037b7cd237c",
            inputs=[file(name=b"top"), file(name=b"join", staged=True)],
            outputs=[b"right", b"state"],
            programs={"a": ([b"./join", b"streams", b"-", b"/dev/stdout"], [[b"SITE", b"a"]], None, None)},
            streams=[b"top", b"right", None],
            optional=[b"state"],
            checkpoints=[b"state"],
        ),
        "stand-in": ("stand-in", "join_second", 0.0625, [b"x"], [b"y"]),
        "stage-in": ("stage-in", b"join", KEY, [path(b"/workflows/join")], "", True),
        "bring": ("bring", file(name=b"top")),
        "stage-out": ("stage-out", file(name=b"early"), path(b"/output/early")),
        "remove": ("remove", file(name=b"state", optional=True)),
        "record": {"plan": int, "since": int, "command": KEY, "inputs": {b"in": SHA256}, "outputs": {b"top": dict}},
        "location": {"sha256": SHA256, "path": path(b"/top")},
    },
    "pilots": {
        "offered": ("offered", (LARGE_SPEC, "large", 2, 8, 4, 1 << 30, 7200, 1, 3, 90, False), False),
        "withdrawn": ("offered", (LARGE_SPEC, "large", 2, 8, 4, 1 << 30, 7200, 0, 0), True),
        "queued": ("piloted", "p1", "slurm:nodes=1,cores=1,walltime=1h,min=1", "slurm", "queued", "1", ""),
        "cancelled": ("piloted", "p2", LARGE_SPEC, "large", "ended", "2", "cancelled"),
    },
    "catalog": {
        "cwd": command(label=[b"folder", b"[n=", 0, b"]"], cwd=[b"counts-", 0], setting=Encoded(setting())),
        "warning": run(command="cb0f74d30c2286da230c53afc33401b4 be85adc0f30b", checkpoints=[bytes], warning=USR1),
        "cached call": {"command": KEY, "result": PICKLE},
    },
}


@pytest.mark.parametrize("version", ["release", "present"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_stored_structures_keep_their_tags_and_their_order_of_fields(folder_of, name, version):
    folder = folder_of(version, name)
    found = [each for each in parts_of([records_of(folder), catalog_of(folder)]) if isinstance(each, list | dict)]
    missing = [what for what, pattern in LAYOUTS[name].items() if not any(matches(pattern, each) for each in found)]
    assert missing == []


@pytest.mark.parametrize("version", ["release", "present"])
def test_a_large_argument_is_a_stored_value_in_format_1_and_in_an_extent_in_format_2(folder_of, version):
    place = re.compile("^root/"), 0, int, bytes
    forms = {"release": Encoded(place, b"@"), "present": Encoded([[place], []], b"%")}
    found = parts_of(records_of(folder_of(version, "functions")))
    assert any(matches(tasks(args=[forms[version]]), each) for each in found)


@pytest.mark.parametrize("version", ["release", "present"])
def test_json_files_keep_their_keys(folder_of, version):
    policy = {"text": str, "code": str, "path": [], "history": "", "pulls": bool, "python": ""}
    expected = {
        "run.json": {
            "format": 1 if version == "release" else 2,
            "max_workers": None,
            "pilots": ["local:nodes=2,cores=3,gpus=1,memory=1G"],
            "depth": None,
            "total_resources": {"licence": 5},
            "standing": True,
            "batch": None,
            "routing": policy | {"text": "uniform / adaptive"},
            "order": policy | {"text": "learned / largest"},
        },
        "tickets.json": {"lab": {"key": str, "made": float, "revoked": False}, "old": {"revoked": True}},
        "gate.json": {"host": "127.0.0.1", "port": int, "problem": "", "known_as": "127.0.0.1"},
    }
    for name, pattern in expected.items():
        stored = json.loads((folder_of(version, "commands") / "run" / name).read_text())
        assert matches(pattern, stored), stored


# The modules that stored data names.

IS_PICKLE = re.compile(b"\x80[\x04\x05]")
MODULE_IN_TEXT = re.compile(rb"(?<![\w/.])covey(?:\.[a-z_]\w*)+")


def globals_in(data):
    """Yield the module and name of all that a pickle would import, and do so for the pickles within it."""
    pushed, memo = [], []
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif opcode.name in ("BINGET", "LONG_BINGET"):
            pushed.append(memo[argument])
        elif opcode.name != "FRAME":
            if opcode.name == "STACK_GLOBAL":
                yield pushed[-2], pushed[-1]
            elif isinstance(argument, bytes) and IS_PICKLE.match(argument):
                yield from globals_in(argument)
            pushed.append(argument)


def modules_named_in(folder):
    """Return the modules of covey that a folder's pickles, journalled commands, job scripts and shims name."""
    records = records_of(folder)
    values = [each for each in parts_of([records, catalog_of(folder)]) if isinstance(each, bytes)]
    for setup in folder.glob("*/run.json"):
        policies = [json.loads(setup.read_text())[kind] for kind in ("routing", "order")]
        values += [base64.b64decode(policy["code"]) for policy in policies if policy]
    pickles = [each for each in values if IS_PICKLE.match(each) and each.endswith(b".")]
    modules = {module for each in pickles for module, _ in globals_in(each) if module.partition(".")[0] == "covey"}

    submitted = [record for record in records if record[0] == "submitted"]
    texts = [each for each in parts_of(submitted) if isinstance(each, bytes) and b"\x80" not in each]
    scripts = [*folder.glob("queue/*sh"), *folder.glob("run/slurm/**/*")]
    texts += [script.read_bytes() for script in scripts if script.is_file()]
    return modules | {name.decode() for text in texts for name in MODULE_IN_TEXT.findall(text)}


def test_the_archive_names_every_module_that_the_release_could_store(folder_of):
    modules = set().union(*(modules_named_in(folder_of("release", name)) for name in MAKERS))
    assert sorted(module.removeprefix("covey.") for module in modules) == [
        *("cli.subworkflows", "client.chain", "client.ensemble", "client.results"),
        *("executors.calls", "executors.files.functions", "executors.space"),
        *("formats.abstract", "formats.catalogs"),
        *("model.errors", "model.nodes", "model.records", "model.tasks"),
        *("planner.inheritance", "planner.plan", "policies.order", "policies.routing", "policies.views"),
        *("runtime.pilot", "sites.pilots", "slurm", "store.results"),
    ]


@pytest.mark.parametrize("name", MAKERS)
def test_the_present_code_stores_the_name_of_no_module_that_may_move(folder_of, name):
    modules = modules_named_in(folder_of("present", name))
    movable = [each for each in modules - {"covey", "covey.policies"} if not f"{each}.".startswith("covey.stored.")]
    assert sorted(movable) == []
