"""Answers the `covey sbatch` process, which stays connected to print notices and to say when its driver has ended."""

from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services


async def perform(request: Request, services: Services) -> int:
    with services.front_end.connected(request):
        request.send("ready")
        while True:
            await request.receive()
            services.front_end.on_driver_ended()
