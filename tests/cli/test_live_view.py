"""The live view, in a pseudo-terminal that an emulator reads."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import termios
from contextlib import suppress
from pathlib import Path

import pyte
import pytest
from support import wait_for

from covey.cli.display.node_tree import Glyphs, draw_tree
from covey.model.nodes import Capacity, Node

HOLD = ["--shell", "until test -e go; do sleep 0.05; done"]


class Terminal:
    def __init__(self, covey, columns, **env):
        self.screen, self.raw = pyte.Screen(columns, 24), b""
        self._stream = pyte.ByteStream(self.screen)
        self._fd, other = pty.openpty()
        self.resize(columns)
        env = {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", "COLUMNS": "", "LINES": ""} | env
        self.child = covey.spawn("status", "--watch", stdin=other, stdout=other, stderr=other, env=env)
        os.close(other)

    def resize(self, columns):
        self.screen.resize(24, columns)
        fcntl.ioctl(self._fd, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def text(self):
        with suppress(OSError):  # The view has ended.
            while select.select([self._fd], [], [], 0.05)[0]:
                self.raw += (data := os.read(self._fd, 1 << 16))
                self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def shows(self, *patterns):
        try:
            wait_for(lambda: (text := self.text()) and all(re.search(each, text, re.MULTILINE) for each in patterns))
        except AssertionError:
            pytest.fail(f"{patterns} is not in:\n{self.text()}")

    def close(self):
        os.close(self._fd)


def test_it_shows_progress_nodes_and_failures_at_any_width(covey):
    covey("start", "--pilot", "local:nodes=2,cores=2,gpus=1")
    covey("submit", "--name", "train", "--gpus", 1, *HOLD)
    narrow, wide = Terminal(covey, 80), Terminal(covey, 200, NO_COLOR="1")
    for terminal in narrow, wide:
        terminal.shows("0 of 1 done, 1 running")
    covey("submit", "--array", "1-6", "--", "true")
    covey("submit", "--name", "[red]a\x1b[2Jb", "--shell", f"echo no {'very ' * 20}large disk >&2; exit 3")
    for terminal in narrow, wide:
        terminal.shows(
            r"\A\.covey/run-1  running for ",
            r"^█+░+  87%  .* left$",
            r"^6 of 8 done, 1 failed, 1 running$",
            r"^root .* up +█+░+ 1/4 +█+░+ 1/2$",
            r"^  n\d .* up +█+░+ 1/2 +█+ 1/1$",
            r"^Recent failures\n[\d:]+  8 \[red\]a.+b  exit on n\d: exited with status 3 \| no very",
            r"^Running longest\n.*  1  n\d  train$",
        )
    narrow.shows("…$")
    wide.shows("large disk$")
    colour = re.compile(rb"\x1b\[(\d+;)*3\d[;m]")
    assert colour.search(narrow.raw) and not colour.search(wide.raw)
    narrow.resize(200)
    narrow.shows("large disk$")

    narrow.child.send_signal(signal.SIGINT)
    wait_for(lambda: narrow.text() and narrow.child.poll() is not None)
    assert narrow.child.returncode == 130 and covey.status()["state"] == "running"
    narrow.text()
    assert b"\x1b[?1049l" in narrow.raw and not narrow.screen.cursor.hidden
    Path("go").touch()
    wide.shows("^7 of 8 done, 1 failed$")
    covey("stop")
    wide.shows(r"run-1  failed after ")
    wait_for(lambda: wide.text() and wide.child.poll() is not None)
    assert wide.child.returncode == 0
    narrow.close(), wide.close()


def test_a_terminal_that_has_only_ascii_gets_only_that(covey):
    covey("run", "--name", "größe", "--", "false", status=1)
    terminal = Terminal(covey, 80, PYTHONIOENCODING="ascii")
    terminal.shows("^#+ 100%$", r"1 gr\?\?e  exit")
    assert terminal.child.wait() == 0 and terminal.raw.isascii()
    terminal.close()


def test_a_pipe_gets_a_line_for_each_change(covey):
    covey("run", "--detach", "-j", 1, *HOLD)
    plain, objects = covey.spawn("status", "--watch"), covey.spawn("status", "--watch", "--json")
    assert plain.stdout.readline().startswith(b"running: 0 of ")
    assert json.loads(objects.stdout.readline())["state"] == "running"
    Path("go").touch()
    assert plain.stdout.read().endswith(b"done: 1 of 1 done\n") and plain.wait() == 0
    assert json.loads(objects.stdout.readlines()[-1])["tasks"]["done"] == 1


@pytest.mark.parametrize("width", [40, 80, 200])
@pytest.mark.parametrize("count", [1, 30, 700, 10_000])
def test_any_tree_fits_and_shows_the_node_in_trouble(width, count):
    nodes = [Node("root", "root", state="up")]
    nodes += [Node(f"m{at}", "manager", parent="root", state="up") for at in range(count // 32 + 1)]
    for at in range(count):
        state = "lost" if at == count - 1 else "up"
        nodes.append(Node(f"n{at}", "launcher", f"host{at}", 1, f"m{at // 32}", state, Capacity(64, 4)))
    lines = draw_tree(nodes, {f"n{at}": (32, 1) for at in range(count)}, width, 14, Glyphs(ascii_only=True))
    text = "\n".join(line.plain for line in lines)
    assert len(lines) <= 14 and text.isascii() and re.search(rf"n{count - 1} +host\S* +lost", text)
    assert width < 80 or max(map(len, lines)) <= width
    assert count == 1 or f"{32 * (count - 1):,}/{64 * (count - 1):,}" in text


def test_copies_show_under_their_task(covey):
    covey("start", "--pilot", "local:nodes=3,cores=1")
    wait_for(lambda: [node["state"] for node in covey.status()["nodes"]] == ["up"] * 4)
    covey("submit", "--name", "thrice", "--replicas", 3, "--shell", f"test $COVEY_NODE != n2 || exit 3; {HOLD[1]}")
    terminal = Terminal(covey, 80)
    terminal.shows(
        r"^root .* 2/3$",
        r"^Recent failures\n[\d:]+  1 thrice  exit in a copy on n2: exited with status 3$",
        r"^Running longest\n.*  1  n\d  \(2 copies\) thrice\n*\Z",
    )
    covey("stop")
    terminal.close()
