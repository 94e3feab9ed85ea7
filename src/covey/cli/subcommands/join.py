"""Lend this machine to a run, until the run ends or you press Ctrl-C. It needs one
outbound connection and no shared files. The run's owner can then run anything
here, as you. --dir names the cache of what it is sent (default: ~/.cache/covey).

examples:
  covey join lab.ticket
  covey join -j 4 --memory 8G - < lab.ticket
"""

import os
from argparse import Namespace

from covey.cli.parsing import Parser
from covey.cli.terminal import say
from covey.formats.sources import located, read_text
from covey.model import limits
from covey.model.pilots import Host
from covey.model.units import parse_count, parse_duration, parse_size
from covey.model.volunteer_nodes import VOLUNTEER
from covey.runtime.volunteers.agent.connection import Volunteer
from covey.runtime.volunteers.agent.executors import open_cache
from covey.runtime.volunteers.tickets import Ticket
from covey.sites.local import find_hardware
from covey.system import processes


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [OPTION ...] TICKET"
    add = parser.add_argument
    add("ticket", metavar="TICKET", help="a file that holds it, - for stdin, or its text, which other users can see")
    add("-j", "--max-workers", metavar="N", help="cores to lend (default: all)")
    add("--gpus", metavar="N", help="GPUs to lend (default: all)")
    add("--memory", metavar="SIZE", help="memory to lend (default: all)")
    add(
        "--timeout",
        metavar="TIME",
        default="10m",
        help="leave once the run has been out of reach this long (default: 10m)",
    )


def perform(args: Namespace) -> int:
    is_text = args.ticket.startswith("covey1") and not os.path.exists(args.ticket)
    text = args.ticket if is_text else read_text(args.ticket, 1 << 16)
    with located("TICKET" if is_text else args.ticket):
        ticket = Ticket.parse(text)
    with located("-j"):
        cores = args.max_workers and parse_count(args.max_workers, 1, limits.CORES)
    with located("--gpus"):
        gpus = args.gpus and parse_count(args.gpus, 0, 1024)
    with located("--memory"):
        memory = args.memory and parse_size(args.memory)
    with located("--timeout"):
        patience = parse_duration(args.timeout)
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = open_cache(args.dir or os.path.join(home, "covey"))
    processes.fork_guardian()
    hardware = find_hardware(Host("", cores, gpus, memory), 0, VOLUNTEER)
    say(f"left: {Volunteer(ticket, hardware, cache, patience, say).serve()}")
    return 0
