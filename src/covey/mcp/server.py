"""The server: which tools it offers, over stdio."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from importlib.metadata import version
from typing import Any

from anyio.to_thread import run_sync
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from covey.mcp.functions import Functions
from covey.mcp.hosting import Host
from covey.mcp.tools import PATIENCE, Tools
from covey.model.errors import InputError, RunError, unknown

_INSTRUCTIONS = (
    "covey runs many tasks on this machine or a cluster. Tasks have ids from 1. Submit work, `wait` for it, and read "
    "`results` or `logs`. `why` explains a task that waits or has failed. Replies are paged: pass on a `cursor` or an "
    "`offset` that is not null."
)
_AS_TASK = (
    f"Runs as a task. If it takes over {PATIENCE:g} seconds, the reply has only its id, for `wait` and `results`."
)


class _Server(MCPServer[Any]):
    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        """The SDK drops an argument that it does not know, so a misspelt one would give way to its default."""
        for known in (tool.input_schema["properties"] for tool in await self.list_tools() if tool.name == name):
            if stray := next((key for key in arguments if key not in known), None):
                raise ToolError(unknown("argument", stray, known))
        return await super().call_tool(name, arguments, context)


def _refusing(tool: Callable[..., Any]) -> Callable[..., Any]:
    """The SDK shows the client the text of a ToolError, and of no other."""

    @wraps(tool)
    async def call(**arguments: Any) -> Any:
        try:
            if inspect.iscoroutinefunction(tool):
                return await tool(**arguments)
            return await run_sync(partial(tool, **arguments))
        except (InputError, RunError, OSError) as error:
            raise ToolError(str(error)) from None

    return call


def make_server(host: Host, functions: Functions, allow_commands: bool) -> MCPServer[Any]:
    server = _Server("covey", instructions=_INSTRUCTIONS, version=version("covey"), log_level="WARNING")
    tools = Tools(host, functions)
    reading: list[Callable[..., Any]] = [tools.status, tools.tasks, tools.wait, tools.results, tools.logs]
    reading += [tools.why, tools.findings]
    steering: list[Callable[..., Any]] = [tools.cancel, *[tools.submit] * bool(functions)]
    steering += [tools.submit_command, tools.submit_file] if allow_commands else []
    for tool in (*reading, *steering):
        hints = ToolAnnotations(read_only_hint=tool in reading)
        server.add_tool(_refusing(tool), description=" ".join((tool.__doc__ or "").split()), annotations=hints)
    for name, function in functions.items():
        if name in vars(Tools) and name != "tool_for":
            raise InputError(f'--tools: covey has a tool "{name}" of its own; rename the function')
        description = f"{inspect.getdoc(function) or name}\n\n{_AS_TASK}"
        try:
            server.add_tool(_refusing(tools.tool_for(function)), name, description=description)
        except Exception as error:  # Its annotations may be anything.
            cause = str(error).partition("\n")[0]
            raise InputError(f'--tools: the parameters of "{name}" cannot be described in JSON: {cause}') from None
    return server
