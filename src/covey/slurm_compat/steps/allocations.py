"""Jobs that only hold resources, and finding the hall of any job that runs."""

import asyncio
import os
import time
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from covey.executors.command.slurm_script import seats_of
from covey.model.slurm_job import SlurmJob
from covey.model.tree_messages import KILL, Mark
from covey.sites.batch_system import find_allocation
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.submit import submit
from covey.slurm_compat.parsing.options import Options
from covey.slurm_compat.request import Request
from covey.slurm_compat.steps.state import JobAllocation

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_MOMENT = 1.0  # seconds in which a job starts that has nothing to wait for
_own_allocation = cache(lambda: find_allocation(os.environ))


async def hall_of(desk: "Server", id: int) -> JobAllocation:
    """A job may call before the journal says that it runs, and where."""
    ledger, deadline = desk.ledger, time.monotonic() + _MOMENT
    while True:
        ledger.refresh()
        entry, attempt, presence = ledger.entry(id), ledger.attempt(id), ledger.present.get(id)
        if (hall := desk.halls.get(id)) and hall.attempt == attempt:
            return hall
        if entry and attempt and (team := ledger.team(id)):
            break
        if not (presence and entry) and (time.monotonic() > deadline or (entry and not attempt)):
            cause = "Job is pending execution" if attempt else "Job/step already completing or completed"
            raise SlurmError(
                f"Unable to confirm allocation for job {id}: {cause if entry else 'Invalid job id specified'}"
            )
        await asyncio.sleep(0.01)
    if hall:
        hall.close()
    allocation = presence.allocation if presence else _own_allocation()
    hall = desk.halls[id] = JobAllocation(id, attempt, entry.job, seats_of(entry.job, team), allocation)
    if (warning := entry.job.warning) and (limit := entry.block.template.timeout):
        start = began.start if (began := ledger.began(id)) else time.time()
        # One that is overdue goes to the first step, which has yet to start.
        asyncio.get_running_loop().call_later(
            max(_MOMENT, start + limit - warning[1] - time.time()), hall.signal, warning[0]
        )
    return hall


async def allocate(
    desk: "Server", call: Request, parts: Sequence[Options], kind: Literal["allocation", "reservation"], name: str
) -> JobAllocation:
    """Returns once the resources are held. The caller has to close the hall of an allocation."""
    options = parts[0]
    job = SlurmJob(kind, os.fsencode(options.get("job-name", name)), ())
    desk.allocating += 1
    try:
        id = await submit(desk, call, parts, job, [desk.folder / "hold"], call.env)
    finally:
        desk.allocating -= 1
    desk.stalls.awaited(id)
    granted = desk.claims[id] = asyncio.Future[JobAllocation]()
    ended = asyncio.ensure_future(desk.wait([(id, id + 1)]))
    patience = max(int(options["immediate"] or 1), 2 * _MOMENT) if "immediate" in options else None
    say = (lambda _: None) if "quiet" in options else call.say

    async def answered(timeout: float | None) -> bool:
        either: list[asyncio.Future[Any]] = [granted, ended]
        return bool((await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED))[0])

    try:
        # A script that calls salloc in the background learns the id from these lines.
        queued = bool(options.keys() & {"begin", "deadline", "dependency", "hold"})
        while not (patience or queued or await answered(_MOMENT)):
            desk.ledger.refresh()
            queued = not desk.ledger.began(id)
        if queued:
            if call.name == "salloc":
                say(f"Pending job allocation {id}")
            say(f"job {id} queued and waiting for resources")
        await answered(patience)
        if granted.done():
            if queued:
                say(f"job {id} has been allocated resources")
            return granted.result()
        if not ended.done():
            raise SlurmError("Unable to allocate resources: Requested nodes are busy")
        record = desk.ledger.history.ended.at(id)
        cause = record.failure.detail if record and record.failure else ""
        raise SlurmError(f"Job allocation {id} has been revoked{f': it {cause}' if cause else ''}")
    except BaseException:
        desk.send(Mark([(id, id + 1)], KILL))
        raise
    finally:
        ended.cancel()
        del desk.claims[id]


async def release(desk: "Server", hall: JobAllocation, status: int) -> None:
    hall.close(status)
    await desk.wait([(hall.id, hall.id + 1)])
