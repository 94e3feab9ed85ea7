"""What a gang's supervisor and its hosts tell each other.

An agent's orders come on its standard input, whose end stops its ranks. Its reports leave on its standard output, which
srun merges with that of the other agents line by line. So they are cut into short lines that each name their sender.
"""

from base64 import b64decode, b64encode

import msgspec

from covey.executors.function.protocol import Batch, Init, Stopped
from covey.executors.gang_wrapper import GangPlan
from covey.model.base_struct import Data
from covey.system.channel import frame, split_frames

_LINE_PREFIX = b"covey-gang"
_LINE_PAYLOAD_BYTES = 600  # srun keeps lines of up to 1024 bytes whole.


class StartRanks(Data, tag=True):
    """Tells a host to start its ranks. Those of a function are workers, which get `init` and then `batch`."""

    plan: GangPlan
    argv: list[bytes]
    env: dict[bytes, bytes]
    cwd: bytes
    init: Init | None = None
    batch: Batch | None = None


class SignalRanks(Data, tag=True):
    """Tells a host to send a signal to its ranks."""

    number: int


class RankOutput(Data, tag=True):
    """A rank has printed this."""

    rank: int
    stream: int
    data: bytes


class RankProgressed(Data, tag=True):
    """A function has called `progress()` on some rank."""


class RankMessage(Data, tag=True):
    """A worker has sent something that is meant for the launcher."""

    encoded: bytes


class RankEnded(Data, tag=True):
    """A rank's program has exited, or its function has raised. All its output has been reported."""

    rank: int
    status: int
    stopped: Stopped | None = None  # What a worker has said of its task, if it got that far.
    result: bytes = b""

    @property
    def has_raised(self) -> bool:
        return self.stopped is not None and self.stopped.failure is not None


Report = RankOutput | RankProgressed | RankMessage | RankEnded
decode_order = msgspec.msgpack.Decoder(StartRanks | SignalRanks).decode
_decode_report = msgspec.msgpack.Decoder(Report).decode


def as_lines(sender: bytes, report: Report) -> list[bytes]:
    """Return the lines that an agent prints for a report."""
    data = frame(report)
    pieces = (data[start : start + _LINE_PAYLOAD_BYTES] for start in range(0, len(data), _LINE_PAYLOAD_BYTES))
    return [b"%b %b %b\n" % (_LINE_PREFIX, sender, b64encode(piece)) for piece in pieces]


class ReportReader:
    """Puts together the reports in the output of one command that has started agents."""

    def __init__(self) -> None:
        self._unfinished_line = b""
        self._frames: dict[bytes, bytearray] = {}  # by sender

    def feed(self, data: bytes) -> list[Report]:
        """Return the reports that are now whole. Other lines, such as those of a login shell, are dropped."""
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        reports = []
        for line in lines:
            _, found, rest = line.partition(_LINE_PREFIX)
            if found:
                sender, piece = rest.split()
                frames = self._frames.setdefault(sender, bytearray())
                frames += b64decode(piece)
                reports += [_decode_report(each) for each in split_frames(frames)]
        return reports
