"""The process that answers a run's stand-ins. The root starts it, and it ends with the root."""

import asyncio
import itertools
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

from covey.client.connection import Connection
from covey.model import client_messages as r
from covey.model.errors import InputError, RunError
from covey.model.id_ranges import merge_spans
from covey.model.nodes import BOUNDLESS, ROOT, Capacity
from covey.model.task_spec import Context, Span, Submission
from covey.model.tree_messages import Signal
from covey.sites.pilot_spec import offer_of
from covey.slurm_compat.errors import SlurmError, Usage
from covey.slurm_compat.install import ShimFolder
from covey.slurm_compat.jobs.deadlocks import DeadlockBreaker
from covey.slurm_compat.jobs.resources import Cluster
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.request import Request, read_message
from covey.slurm_compat.steps.state import JobAllocation
from covey.store.run_directory import RunDir
from covey.system.peers import peer_of

_TICK = 0.25


class Server:
    def __init__(self, run: RunDir, connection: Connection) -> None:
        self.run, self.folder, self.setup = run, ShimFolder(run), run.setup()
        self.ledger = JobTable(run)
        self.halls: dict[int, JobAllocation] = {}  # of the jobs that hold resources for steps, or have had steps
        self.claims: dict[int, asyncio.Future[JobAllocation]] = {}  # allocations for which a salloc or an srun waits
        self.allocating = 0  # those that do not know their id yet
        self.owner: Request | None = None  # `covey sbatch`
        self.driving = False  # its command still runs
        self._connection, self._serials = connection, itertools.count(1)
        self._submissions: deque[asyncio.Future[r.Reply]] = deque()
        self._questions: dict[int, asyncio.Future[r.Reply]] = {}
        self._contexts: set[str] = set()
        self._notices: set[str] = set()
        self._calls: set[asyncio.Task[None] | None] = set()
        self._closed = asyncio.Event()
        self._public = False
        self.stalls = DeadlockBreaker(self)

    # The root.

    def send(self, *requests: r.Request) -> None:
        self._connection.send(*requests)

    async def submit(self, context: Context, tasks: Submission) -> int:
        self.send(*[r.DefineContext(context)] * (context.key not in self._contexts), r.Submit([tasks]))
        self._contexts.add(context.key)
        self._submissions.append(answer := asyncio.get_running_loop().create_future())
        reply = await answer
        assert isinstance(reply, r.Accepted)
        return reply.first

    async def ask(self, make: Callable[[int], r.Request]) -> None:
        serial = next(self._serials)
        answer = self._questions[serial] = asyncio.get_running_loop().create_future()
        self.send(make(serial))
        await answer

    async def wait(self, spans: list[Span]) -> None:
        """Until these jobs have ended, and the ledger says so. With none, until the root has caught up."""
        await self.ask(lambda serial: r.Wait(serial, spans))
        self.ledger.refresh()

    async def signal(self, ids: list[int], number: int, group: bool = False) -> None:
        """A launcher signals a job only once it has journalled its start."""
        while any(id in self.ledger.present and not self.ledger.began(id) for id in ids):
            await asyncio.sleep(0.01)
            self.ledger.refresh()
        self.send(Signal(merge_spans((id, id + 1) for id in ids), number, group))

    def _listen_to_root(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            for reply in self._connection.receive():
                loop.call_soon_threadsafe(self._on_reply, reply)
                if isinstance(reply, r.Closed):
                    return

    def _on_reply(self, reply: r.Reply) -> None:
        if isinstance(reply, r.Closed):
            self._closed.set()
        elif isinstance(reply, r.Accepted | r.Answer | r.Refused):
            serial = 0 if isinstance(reply, r.Accepted) else reply.serial
            answer = self._questions.pop(serial) if serial else self._submissions.popleft()
            if not answer.cancelled():
                refusal = SlurmError(reply.reason) if isinstance(reply, r.Refused) else None
                answer.set_exception(refusal) if refusal else answer.set_result(reply)

    # For the commands.

    def notify(self, text: str) -> None:
        """Tell the user, once. The caller's streams are no place for it: scripts parse them."""
        if text not in self._notices:
            self._notices.add(text)
            self.owner.print(f"covey: {text}", fd=2) if self.owner else print(text, flush=True)

    def note(self, names: list[str]) -> None:
        if new := [f"--{name}" for name in names if f"--{name}" not in self._notices]:
            self.notify(f"{', '.join(new)} {'has' if len(new) == 1 else 'have'} no effect here")
            self._notices.update(new)

    def cluster(self) -> Cluster:
        nodes = [node for node in self.ledger.chronicle.nodes.values() if node.capacity and node.state != "stopped"]
        pilots = self.ledger.history.pilots
        groups: dict[str, list[Capacity]] = {}
        for node in nodes:
            pilot = next((name for name in pilots if node.name.startswith(f"{name}-")), "")
            groups.setdefault(pilots[pilot].spec if pilot else "", []).append(node.capacity or BOUNDLESS)
        own = [groups.pop("")] if "" in groups else []
        offers = [*filter(None, map(offer_of, self.setup.pilots)), *self.ledger.history.offers.values()]
        for offer in offers:
            gpus = BOUNDLESS.gpus if offer.gpus is None else offer.gpus
            guess = Capacity(offer.cores or BOUNDLESS.cores, gpus, offer.memory or BOUNDLESS.memory)
            own.append([groups.get(offer.spec, [guess])[0]] * (offer.nodes or 1024))
        hosts = [node.host or os.uname().nodename for node in nodes if node.capacity and node.state != "starting"]
        local = [spec for spec in (*self.setup.pilots, *(offer.spec for offer in offers)) if spec.startswith("local")]
        pretended = bool(local) and (len(nodes) > 1 or bool(offers) or len(set(hosts)) < len(hosts))
        names = {node.name if pretended else node.host or os.uname().nodename: node.name for node in nodes}
        return Cluster(own, names, pretended)

    # Serving.

    async def serve(self) -> None:
        threading.Thread(target=self._listen_to_root, args=(asyncio.get_running_loop(),), daemon=True).start()
        self.folder.install()
        while not self.ledger.chronicle.nodes:
            await asyncio.sleep(0.005)
            self.ledger.refresh()
        await asyncio.start_unix_server(self._answer, "\0" + self.folder.door, backlog=4096)
        while not self._closed.is_set():
            self._tend()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), _TICK)
        await asyncio.sleep(0)  # Those who waited for the last job get their answer.

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._calls.add(asyncio.current_task())
        work = None
        try:
            if peer_of(writer.get_extra_info("socket"))[1] == os.geteuid():
                call = Request(await read_message(reader), writer)
                work = asyncio.create_task(self._perform(call))
                while True:
                    call.inbox.put_nowait(await read_message(reader))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._calls.remove(asyncio.current_task())
            writer.close()
            if work:
                work.cancel()

    async def _perform(self, call: Request) -> None:
        if (presence := call.presence) and presence.id not in self.ledger.present:
            self.ledger.present[presence.id] = presence
        try:
            status = await import_module(f"covey.slurm_compat.commands.{call.name}").perform(self, call)
        except Usage as usage:
            call.print(usage.text(call.name))
            status = 0
        except (SlurmError, InputError, RunError, OSError) as error:
            call.say(f"error: {error}")
            status = error.status if isinstance(error, SlurmError) else 1
        except Exception as error:  # One bad call must not take the desk from all the others.
            traceback.print_exc()
            call.say(f"error: covey has failed with {error!r}; see {self.run / 'log'}")
            status = 1
        call.send("exit", status)

    def _tend(self) -> None:
        self.ledger.refresh()
        if not self._public and (root := self.run.latest(ROOT)[1]) and root.depot:
            from covey.slurm_compat.proxy import open_gateway

            open_gateway(self.run)
            self._public = True
        for id, hall in list(self.halls.items()):
            if hall.attempt != self.ledger.attempt(id):
                self.halls.pop(id).close()
        self.stalls.resolve()


def main() -> None:
    run = RunDir(sys.argv[1])

    async def serve() -> None:
        try:
            await Server(run, Connection.open(run)).serve()
        except (RunError, OSError) as error:
            print(f"the desk for Slurm's commands has ended: {error}", flush=True)
        except Exception:
            traceback.print_exc()
        with suppress(OSError):
            os.unlink(ShimFolder(run) / "open")
        os._exit(0)

    asyncio.run(serve())
