"""Builds the MCP server: it chooses the tools to offer, and registers them with the SDK."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from importlib.metadata import version
from typing import Any

from anyio.to_thread import run_sync
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from covey.mcp.served_run import ServedRun
from covey.mcp.tools import DEFAULT_WAIT_SECONDS, Tools
from covey.mcp.user_functions import Functions
from covey.model.errors import InputError, RunError, unknown

_INSTRUCTIONS = (
    "covey runs many tasks on this machine or a cluster. Tasks have ids from 1. Submit work, `wait` for it, and read "
    "`results` or `logs`. `why` explains a task that waits or has failed. Replies are paged: pass on a `cursor` or an "
    "`offset` that is not null."
)
_NOTE_ON_USER_FUNCTION = (
    f"Runs as a task. If it takes over {DEFAULT_WAIT_SECONDS:g} seconds, the reply has only its id, "
    "for `wait` and `results`."
)

_Tool = Callable[..., Any]


class _StrictServer(MCPServer[Any]):
    """Refuses unknown arguments. The SDK drops them, so a misspelt one would give way to its default."""

    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        for tool in await self.list_tools():
            if tool.name != name:
                continue
            known = tool.input_schema["properties"]
            if stray := next((key for key in arguments if key not in known), None):
                raise ToolError(unknown("argument", stray, known))
        return await super().call_tool(name, arguments, context)


def make_server(served_run: ServedRun, functions: Functions, allow_commands: bool) -> MCPServer[Any]:
    server = _StrictServer("covey", instructions=_INSTRUCTIONS, version=version("covey"), log_level="WARNING")
    tools = Tools(served_run, functions)
    reading: list[_Tool] = [tools.status, tools.tasks, tools.wait, tools.results, tools.logs, tools.why, tools.findings]
    changing: list[_Tool] = [tools.cancel]
    if functions:
        changing.append(tools.submit)
    if allow_commands:
        changing += [tools.submit_command, tools.submit_file]
    for tool in (*reading, *changing):
        description = " ".join((tool.__doc__ or "").split())
        hints = ToolAnnotations(read_only_hint=tool in reading)
        server.add_tool(_with_tool_errors(tool), description=description, annotations=hints)
    for name, function in functions.items():
        _add_user_function(server, tools, name, function)
    return server


def _add_user_function(server: MCPServer[Any], tools: Tools, name: str, function: _Tool) -> None:
    if name in vars(Tools) and name != "tool_for":  # The other public methods are tools.
        raise InputError(f'--tools: covey has a tool "{name}" of its own; rename the function')
    description = f"{inspect.getdoc(function) or name}\n\n{_NOTE_ON_USER_FUNCTION}"
    try:
        server.add_tool(_with_tool_errors(tools.tool_for(function)), name, description=description)
    except Exception as error:  # Its annotations may be anything.
        cause = str(error).partition("\n")[0]
        raise InputError(f'--tools: the parameters of "{name}" cannot be described in JSON: {cause}') from None


def _with_tool_errors(tool: _Tool) -> _Tool:
    """Wrap a tool so that covey's errors become ToolErrors, the only kind whose text the SDK shows to the client."""

    @wraps(tool)
    async def call(**arguments: Any) -> Any:
        try:
            if inspect.iscoroutinefunction(tool):
                return await tool(**arguments)
            return await run_sync(partial(tool, **arguments))
        except (InputError, RunError, OSError) as error:
            raise ToolError(str(error)) from None

    return call
