"""Answers the `hold` shim, which is the program of a job that has no script: an allocation or a reservation.

The shim does nothing. It keeps the job running, and so its resources held, until the allocation is closed.
"""

from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services


async def perform(request: Request, services: Services) -> int:
    job = request.calling_job
    assert job
    request.send("hold")
    allocation = await services.allocations.open(job.id)
    is_wanted = await services.allocations.grant(allocation)
    if not is_wanted and allocation.job.kind == "allocation":  # The salloc or srun that has asked for it has gone.
        return 1
    allocation.set_holder(request)
    try:
        while True:
            await request.receive()  # The shim's only message says that it has got SIGTERM.
            allocation.close(1)
    finally:
        allocation.close(1)
