"""The program of a job that only holds resources. It runs until its hall is closed."""

import asyncio
from typing import TYPE_CHECKING

from covey.slurm_compat.request import Request
from covey.slurm_compat.steps.allocations import hall_of

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server


async def perform(desk: "Server", call: Request) -> int:
    assert call.presence
    call.send("hold")
    hall = await hall_of(desk, call.presence.id)
    while desk.allocating and hall.id not in desk.claims:
        await asyncio.sleep(0.01)
    if hall.id in desk.claims:
        desk.claims[hall.id].set_result(hall)
    elif hall.job.kind == "allocation":  # Whoever asked for it has gone.
        return 1
    hall.holder = call
    try:
        while True:
            await call.inbox.get()
            hall.close(1)
    finally:
        hall.close(1)
