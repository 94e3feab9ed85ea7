import os
import signal
from typing import TYPE_CHECKING

from covey.executors.command.slurm_script import id_variables, job_variables
from covey.slurm_compat.parsing.hetjobs import join_parts, read_parts
from covey.slurm_compat.parsing.options import SALLOC, Options, variables_for
from covey.slurm_compat.request import Request
from covey.slurm_compat.steps.allocations import allocate, release

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_VARIABLES = variables_for(
    "SALLOC_",
    "account partition qos constraint exclusive gres gpus gpus-per-node gpus-per-task cpus-per-gpu mem-per-cpu "
    "mem-per-gpu overcommit signal immediate",
    TIMELIMIT="time",
    MEM_PER_NODE="mem",
)


async def perform(desk: "Server", call: Request) -> int:
    given, words = read_parts(SALLOC, call.words, call.env)
    parts: list[Options] = []
    for options in given:
        parts.append(SALLOC.read_variables(call.env, _VARIABLES))
        parts[-1].overlay(options)
    join_parts(parts)
    desk.note([option for part in parts for option in SALLOC.noted(part)])
    lasting, say = "no-shell" in parts[0], (lambda _: None) if "quiet" in parts[0] else call.say
    hall = await allocate(
        desk, call, parts, *(("reservation", "no-shell") if lasting else ("allocation", "interactive"))
    )
    say(f"Granted job allocation {hall.id}")
    if lasting:
        return 0
    try:
        env = {os.fsencode(name): os.fsencode(value) for name, value in call.env.items()}
        env |= job_variables(hall.job, hall.seats) | id_variables(hall.job, hall.id)
        call.hand_over("srun", "command", list(map(os.fsencode, words or [call.env.get("SHELL", "/bin/sh")])), env)
        while (message := await call.inbox.get())[0] != "ended":
            if message[1] in (signal.SIGTERM, signal.SIGHUP):
                call.send("signal", message[1])
        say(f"Job allocation {hall.id} has been revoked." if hall.closed else f"Relinquishing job allocation {hall.id}")
        await release(desk, hall, message[1])
        return int(message[1])
    finally:
        hall.close(1)
