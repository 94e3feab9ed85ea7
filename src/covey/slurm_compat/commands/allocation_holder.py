"""Answers the `hold` shim, which is the program of a job that has no script: an allocation or a reservation.

The shim does nothing. It keeps the job running, and so its resources held, until the allocation is closed.
"""

import asyncio

from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services


async def perform(request: Request, services: Services) -> int:
    job = request.calling_job
    assert job
    request.send("hold")
    allocation = await services.allocations.open(job.id)
    allocation.set_holder(request)
    granting = asyncio.create_task(services.allocations.grant(allocation))
    try:
        while True:
            await request.receive()  # The shim's only message says that it has got SIGTERM.
            allocation.close(1)
    finally:
        granting.cancel()
        allocation.close(1)
