"""The process that answers a run's shims. The root starts it, and it ends with the root."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module

from covey.client.connection import Connection
from covey.model.errors import InputError, RunError
from covey.model.nodes import ROOT
from covey.slurm_compat.errors import SlurmError, UsageRequested
from covey.slurm_compat.install import SLURM_COMMANDS, ShimFolder
from covey.slurm_compat.request import Request, read_message
from covey.slurm_compat.services import Services, build_services
from covey.store.run_directory import RunDir
from covey.system import log
from covey.system.peers import peer_of

_HOUSEKEEPING_SECONDS = 0.25

# The module of commands/ that answers each request. It is loaded at its first use, since most runs use few of them.
_COMMAND_MODULES = {
    **{command: command for command in SLURM_COMMANDS},
    "stepd": "stepd",
    "hold": "allocation_holder",
    "owner": "covey_sbatch",
}


class Server:
    """Accepts the shims' connections, and runs a command for each."""

    def __init__(self, run: RunDir, services: Services) -> None:
        self._run = run
        self._services = services
        self._gateway_is_open = False
        self._connections: set[asyncio.Task[None] | None] = set()  # asyncio itself holds only weak references

    async def serve(self) -> None:
        """Answer requests until the root has gone."""
        folder = self._services.folder
        self._services.root.start_listening()
        folder.install()
        await self._wait_for_nodes()
        await asyncio.start_unix_server(self._on_connection, "\0" + folder.socket_name, backlog=4096)
        while True:
            self._keep_house()
            if await self._services.root.has_closed(within=_HOUSEKEEPING_SECONDS):
                break
        await asyncio.sleep(0)  # The commands that have waited for the last job get their turn to answer.

    async def _wait_for_nodes(self) -> None:
        """Wait until the root has listed its nodes, without which no job can be sized."""
        jobs = self._services.jobs
        while not jobs.knows_nodes:
            await asyncio.sleep(0.005)
            jobs.refresh()

    def _keep_house(self) -> None:
        self._services.jobs.refresh()
        if not self._gateway_is_open and self._serves_other_hosts():
            from covey.slurm_compat.proxy import open_gateway

            open_gateway(self._run)
            self._gateway_is_open = True
        self._services.allocations.close_ended()
        self._services.deadlocks.check()

    def _serves_other_hosts(self) -> bool:
        """Return whether the root listens on the network, as it does once the run may have nodes on other hosts."""
        _, root = self._run.latest(ROOT)
        return bool(root and root.data_address)

    async def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Start a shim's command, and pass it the shim's messages. Cancel it when the shim goes away."""
        self._connections.add(asyncio.current_task())
        command = None
        try:
            _, uid = peer_of(writer.get_extra_info("socket"))
            if uid != os.geteuid():
                return
            request = Request(await read_message(reader), writer)
            command = asyncio.create_task(self._answer(request))
            while True:
                request.on_message(await read_message(reader))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._connections.remove(asyncio.current_task())
            writer.close()
            if command:
                command.cancel()

    async def _answer(self, request: Request) -> None:
        """Run the command, and tell the shim to exit with its status."""
        if job := request.calling_job:
            self._services.jobs.on_call_from(job)
        try:
            status = await _load_command(request.command)(request, self._services)
        except UsageRequested as usage:
            request.print(usage.text(request.command))
            status = 0
        except SlurmError as error:
            request.report(f"error: {error}")
            status = error.status
        except (InputError, RunError, OSError) as error:
            request.report(f"error: {error}")
            status = 1
        except Exception as error:  # One bad request must not take the server away from all the others.
            log.error(f"{request.command} has failed", cause=error)
            request.report(f"error: covey has failed with {error!r}; see {self._run / 'log'}")
            status = 1
        request.send("exit", status)


def _load_command(name: str) -> Callable[[Request, Services], Awaitable[int]]:
    module = import_module(f"covey.slurm_compat.commands.{_COMMAND_MODULES[name]}")
    perform: Callable[[Request, Services], Awaitable[int]] = module.perform
    return perform


async def _serve_and_exit(run: RunDir) -> None:
    try:
        await Server(run, build_services(run, Connection.open(run))).serve()
    except (RunError, OSError) as error:
        log.error(f"the server for Slurm's commands has ended: {error}")
    except Exception as error:
        log.error("the server for Slurm's commands has crashed", cause=error)
    with suppress(OSError):
        os.unlink(ShimFolder(run) / "open")  # Shims need no longer wait for a server.
    os._exit(0)


def main() -> None:
    log.begin("slurm-server")
    asyncio.run(_serve_and_exit(RunDir(sys.argv[1])))
