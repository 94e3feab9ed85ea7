"""The SDK's own client drives the server."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from support import covey, holders, is_alive, processes_of_test, status_of, wait_for

TOOLS = '''
import os, time
from os.path import join
import numpy as np

print("this must not reach the protocol")

def energy(element: str, atoms: int = 1) -> dict:
    """The energy of a cluster."""
    print("computing", element)
    if atoms < 0:
        raise ValueError("fewer than no atoms")
    return {"element": element, "energy": -1.5 * atoms, "forces": np.zeros(2), "pid": os.getpid()}

def spectrum(points: int):
    return list(range(points))

def threads():
    return os.environ["OMP_NUM_THREADS"]

threads.options = {"cores": 2}

def _private():
    pass
'''
READING = {"status", "tasks", "wait", "results", "logs", "why", "findings"}


class Assistant:
    def __init__(self, client):
        self.client = client

    async def tools(self):
        return {tool.name: tool for tool in (await self.client.list_tools()).tools}

    async def __call__(self, tool, /, **arguments):
        reply = await self.client.call_tool(tool, arguments)
        (content,) = reply.content
        assert not reply.is_error and len(content.text) < 40_000, content.text
        return content.text if tool in ("why", "findings") else json.loads(content.text)

    async def refusal(self, tool, /, **arguments):
        reply = await self.client.call_tool(tool, arguments)
        assert reply.is_error
        return reply.content[0].text

    async def pages(self, tool, key, **arguments):
        pages = [await self(tool, **arguments)]
        while pages[-1][key] is not None:
            pages.append(await self(tool, **arguments | {key: pages[-1][key]}))
        return pages


@asynccontextmanager
async def serving(*flags):
    server = StdioServerParameters(command=sys.executable, args=["-m", "covey", "mcp", *flags], env=dict(os.environ))
    async with Client(server) as client:
        yield Assistant(client)


def drive(session, *flags):
    async def main():
        async with serving(*flags) as assistant:
            await session(assistant)

    asyncio.run(main())


def test_it_runs_the_users_functions_and_no_command(workdir):
    async def session(call):
        tools = await call.tools()
        assert set(tools) == READING | {"cancel", "submit", "energy", "spectrum", "threads"}
        assert {name for name, tool in tools.items() if tool.annotations and tool.annotations.read_only_hint} == READING
        assert tools["energy"].description.startswith("The energy of a cluster.")
        assert tools["energy"].input_schema["required"] == ["element"]
        assert (await call("status"))["state"] == "not started" and not os.path.exists("run")
        assert "no tasks yet" in await call.refusal("why", id=1)

        value = (await call("energy", element="$(Fe)", atoms=2))["value"]
        assert (value["element"], value["energy"], value["forces"]) == ("$(Fe)", -3, [0, 0])
        assert (await call("logs", id=1))["text"].endswith("computing $(Fe)\n")
        failed = await call("energy", element="He", atoms=-1)
        assert (failed["id"], failed["cause"], failed["detail"]) == (2, "exception", "ValueError: fewer than no atoms")
        assert "failed (exception): ValueError" in await call("why", id=2)
        assert (await call("threads"))["value"] == "2"

        calls = [{"element": "H", "atoms": atoms} for atoms in range(120)]
        assert await call("submit", function="energy", calls=calls, options={"after": 1}) == {"ids": "4-123"}
        assert await call("wait", seconds=100) == {"done": 122, "failed": 1, "cancelled": 0, "unended": 0, "live": True}
        pages = await call.pages("results", "cursor", ids="4-123")
        assert [len(page["results"]) for page in pages] == [50, 50, 20]
        assert [each["value"]["energy"] for p in pages for each in p["results"]] == [-1.5 * n for n in range(120)]
        assert [task["id"] for task in (await call("tasks", state="failed"))["tasks"]] == [2]
        assert (await call("findings")).startswith("Task 2 failed (exception)")

        id = (await call("spectrum", points=10_000))["id"]
        text, offset = "", 0
        while offset is not None:
            (part,) = (await call("results", ids=str(id), offset=offset))["results"]
            text, offset = text + part["json"], part["offset"]
        assert json.loads(text) == list(range(10_000))

        for expected, tool, arguments in [
            ("submit_command", "submit_command", {"command": "touch ran"}),
            ("submit_file", "submit_file", {"path": "tools.py"}),
            ('unknown function "join"', "submit", {"function": "join", "calls": [{}]}),
            ("calls[1]", "submit", {"function": "energy", "calls": [{"element": "H"}, {"atoms": "many"}]}),
            ("calls[0]", "submit", {"function": "energy", "calls": [{"element": "H", "atom": 2}]}),
            ('did you mean "atoms"?', "energy", {"element": "H", "atom": 2}),
            ('did you mean "state"?', "tasks", {"status": "failed"}),
            ("env", "submit", {"function": "threads", "calls": [{}], "options": {"env": {"A": "b"}}}),
            ("timeout", "submit", {"function": "threads", "calls": [{}], "options": {"timeout": "soon"}}),
            ("999", "submit", {"function": "threads", "calls": [{}], "options": {"after": "999"}}),
            ("999", "logs", {"id": 999}),
            ("first", "wait", {"ids": "first"}),
            ("limit", "tasks", {"limit": 10**6}),
        ]:
            assert expected in await call.refusal(tool, **arguments)
        assert await call("tasks", cursor=id + 1) == {"tasks": [], "cursor": None}

    Path("tools.py").write_text(TOOLS)
    drive(session, "--tools", "tools.py", "-j", "2", "--dir", "run")
    wait_for(lambda: not processes_of_test())


def test_it_runs_explains_and_cancels_commands(workdir):
    async def session(call):
        assert set(await call.tools()) == READING | {"cancel", "submit_command", "submit_file"}
        assert await call("submit_command", command="echo $$ >> gate.started; exec sleep 600") == {"ids": "1"}
        array = await call("submit_command", command="echo {i}", array="1-1000000", options={"after": "1"})
        assert array == {"ids": "2-1000001"}
        wait_for(lambda: holders("gate"))
        assert (await call("wait", ids=1, seconds=0))["unended"] == 1
        assert "It waits for task 1" in await call("why", id=500_000)
        page = await call("tasks", state="waiting", cursor=999_990, limit=5)
        assert [task["name"] for task in page["tasks"]][-1] == "echo 999993" and page["cursor"] == 999_995
        await call("cancel", ids="1-1000001")
        assert not is_alive(*holders("gate"))

        Path("-list").write_text("yes é | head -n 12000\necho oh >&2; exit 4\n")
        assert await call("submit_file", path="-list") == {"ids": "1000002-1000003"}
        await call("wait", seconds=100)
        pages = await call.pages("logs", "offset", id=1000002)
        assert len(pages) == 3 and "".join(page["text"] for page in pages) == "é\n" * 12000
        assert (await call("logs", id=1000002, offset=-3))["text"] == "é\n"
        assert (await call("logs", id=1000003, stream="stderr"))["text"] == "oh\n"
        good, bad = (await call("results", ids="1000002-1000003"))["results"]
        assert (good["state"], bad["cause"], bad["stderr"]) == ("done", "exit", "oh")
        assert "absent" in await call.refusal("submit_file", path="absent")
        assert "{j}" in await call.refusal("submit_command", command="echo {j}", array="1-2")
        await call("submit_command", command="echo $$ >> gate.started; exec sleep 600")
        wait_for(lambda: len(holders("gate")) == 2)

    drive(session, "--allow-commands", "-j", "2")
    wait_for(lambda: not processes_of_test())
    assert status_of(".covey/run-1")["state"] == "stopped"


def test_it_joins_a_live_run_and_leaves_it_going(workdir):
    async def session(call):
        assert set(await call.tools()) == READING | {"cancel", "submit", "spectrum"}
        assert (await call("status"))["dir"] == str(workdir / ".covey/run-1")
        assert (await call("spectrum", points=2))["value"] == [0, 1]
        covey("stop")
        assert (await call("results"))["results"] == [{"id": 1, "state": "done", "value": [0, 1]}]
        assert "has ended" in await call.refusal("spectrum", points=1)
        covey("resume")
        assert (await call("spectrum", points=1))["value"] == [0]

    Path("tools.py").write_text(TOOLS)
    covey("start", "-j", "1")
    drive(session, "--tools", "tools.py:spectrum")
    assert status_of(".covey/run-1")["state"] == "running"
    covey("stop")


@pytest.mark.parametrize(
    ("source", "tools", "message"),
    [
        ("", "absent.py", "there is no file absent.py"),
        ("def f(:", "tools.py", "SyntaxError: invalid syntax (tools.py, line 1)"),
        ("def energy(): ...", "tools.py:enrgy", 'did you mean "energy"?'),
        ("raise SystemExit", "tools.py", "it exits when imported"),
        ("def _f(): ...", "tools.py", "no public function"),
        ("def f(*args): ...", "tools.py", "only named parameters"),
        ("def wait(): ...", "tools.py", 'covey has a tool "wait" of its own'),
    ],
)
def test_bad_tools_are_refused_before_anything_starts(workdir, source, tools, message):
    Path("tools.py").write_text(source)
    assert message in covey("mcp", "--tools", tools, status=2).stderr and not os.path.exists(".covey")
