"""Answers the `covey sbatch` process, which stays connected to print notices."""

from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services


async def perform(request: Request, services: Services) -> int:
    with services.front_end.connected(request):
        request.send("ready")
        await request.receive()  # It sends nothing, so this lasts until it has gone.
    return 0
