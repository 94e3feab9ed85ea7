"""Make a ticket with which `covey join` lends machines to a live run, and print it.
Whoever has it can take the run's tasks and answer for them, until it is
revoked. Any number of machines may use one ticket.

examples:
  covey ticket > lab.ticket
  covey ticket --name anna --address cluster.example.org:7070
  covey ticket --list
  covey ticket --revoke anna
"""

import os
import time
from argparse import Namespace
from contextlib import closing

from covey.cli.parsing import Parser
from covey.cli.requests import ask, next_serial, open_if_live
from covey.cli.terminal import emit, say
from covey.client.connection import Connection
from covey.formats.sources import located
from covey.model.client_messages import ReloadTickets
from covey.model.errors import InputError, RunError
from covey.model.units import parse_count
from covey.runtime.volunteers import tickets
from covey.store.run_directory import RunDir
from covey.system.network import LOOPBACK, own_hosts, public_key


def configure(parser: Parser) -> None:
    add = parser.add_argument
    add("--name", help="what to call the ticket (default: t1, t2, ...)")
    add("--address", metavar="HOST[:PORT]", help="where volunteers reach the root (default: as before, or any address)")
    add("--list", action="store_true", help="list the run's tickets")
    add("--revoke", metavar="NAME", action="append", help="turn this ticket's machines away, now and for good")


def perform(args: Namespace) -> int:
    run = RunDir.find(args.dir)
    if args.revoke:
        tickets.revoke(run, args.revoke)
        if connection := open_if_live(run):
            with closing(connection):
                ask(connection, ReloadTickets(next_serial()))
    if args.list:
        made = "%Y-%m-%d %H:%M"
        stubs = tickets.stubs(run).items()
        emit(
            f"{name}  {time.strftime(made, time.localtime(s.made))}  {'revoked' if s.revoked else 'valid'}"
            for name, s in stubs
        )
    if not args.revoke and not args.list:
        with closing(Connection.open(run)) as connection:
            _issue(connection, args.name, args.address or "")
    return 0


def _issue(connection: Connection, name: str | None, address: str) -> None:
    run = connection.run
    host, _, text = address.partition(":")
    with located("--address"):
        port = parse_count(text, 1, 65535) if text else 0
    doorway = run.load("gate.json", tickets.ListenAddress)
    host = host or (doorway.known_as if doorway and not doorway.problem else "")
    is_near = host == "localhost" or host.startswith("127.")
    wish = tickets.ListenAddress(LOOPBACK if is_near else "0.0.0.0", port, known_as=host)
    if not doorway or doorway.problem:
        run.save("gate.json", wish)
    elif port not in (0, doorway.port) or (doorway.host == LOOPBACK != wish.host):
        raise InputError(
            f"--address: the run takes volunteers at {doorway.host}:{doorway.port}, as its first ticket said"
        )
    secret = os.urandom(32)
    name = tickets.issue(run, name, public_key(secret))
    ask(connection, ReloadTickets(next_serial()))
    doorway = run.load("gate.json", tickets.ListenAddress)
    if not doorway or doorway.problem:
        tickets.revoke(run, [name])
        ask(connection, ReloadTickets(next_serial()))
        raise RunError(doorway.problem if doorway else "the root has not opened its gate")
    root = run.live_root()[1]
    hosts = [host] if host else own_hosts() if not root or root.process.is_near else [root.process.host]
    addresses = ",".join(f"{each}:{doorway.port}" for each in hosts)
    emit([str(tickets.Ticket(addresses, public_key(run.secret("gate")), secret))])
    say(f"ticket {name}, for {addresses}; `covey ticket --revoke {name}` ends it")
