"""Tickets. The run directory keeps each one's public key, and the ticket's text holds the only copy of its secret."""

import base64
import re
import time
import zlib
from contextlib import suppress

import msgspec

from covey.model.errors import InputError, unknown
from covey.store.run_directory import RunDir

_PREFIX = "covey1-"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_]{0,31}")


class Ticket(msgspec.Struct, array_like=True, frozen=True):
    addresses: str
    gate: bytes  # its public key
    secret: bytes

    def __str__(self) -> str:
        data = msgspec.msgpack.encode(self)
        return _PREFIX + base64.urlsafe_b64encode(zlib.crc32(data).to_bytes(4) + data).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> "Ticket":
        """Mail may have broken it into lines."""
        text = "".join(text.split())
        if not text.startswith(_PREFIX):
            raise InputError(f'this is no ticket, since it does not begin with "{_PREFIX}"')
        with suppress(ValueError):
            data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")
            if data[:4] == zlib.crc32(data[4:]).to_bytes(4):
                return msgspec.msgpack.decode(data[4:], type=cls)
        raise InputError("the ticket is cut short or mistyped")


class TicketRecord(msgspec.Struct, frozen=True):
    key: str
    made: float
    revoked: bool = False


class ListenAddress(msgspec.Struct, frozen=True):
    """Where the gate listens. It stays the same over restarts, since tickets name it."""

    host: str
    port: int = 0  # 0: any, until the gate has chosen
    problem: str = ""
    known_as: str = ""  # the host that the first ticket named


def stubs(run: RunDir) -> dict[str, TicketRecord]:
    return run.load("tickets.json", dict[str, TicketRecord]) or {}


def issue(run: RunDir, name: str | None, key: bytes) -> str:
    known = stubs(run)
    name = name or next(name for number in range(1, len(known) + 2) if (name := f"t{number}") not in known)
    if not _NAME.fullmatch(name):
        raise InputError(f'"{name}" cannot name a ticket; use up to 32 letters, digits and underscores')
    if name in known and not known[name].revoked:
        raise InputError(f'there is a ticket "{name}" already')
    run.save("tickets.json", known | {name: TicketRecord(key.decode(), time.time())})
    return name


def revoke(run: RunDir, names: list[str]) -> None:
    known = stubs(run)
    for name in names:
        if name not in known:
            raise InputError(unknown("ticket", name, known))
        known[name] = msgspec.structs.replace(known[name], revoked=True)
    run.save("tickets.json", known)
    run.sync("tickets.json", ".")
