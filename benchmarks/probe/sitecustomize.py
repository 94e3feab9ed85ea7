"""Loaded into the real processes that `calibrate.py fit` starts. Counts what each machine does, beside its CPU time."""

import json
import os
import sys
import time
from collections import Counter


def probe(machine, folder):
    from covey.core import events as e

    handle, counts, due, news = machine.handle, Counter(), [0.0], [False]
    is_launcher = machine.__name__ == "Launcher"

    def counted(self, event, now):
        actions, kind = handle(self, event, now), type(event)
        if kind is e.Ran:
            counts["ran"] += 1
        elif kind is e.ParentSent or kind is e.ChildSent:
            counts["packet"] += 1
            counts["block" if kind is e.ParentSent else "report"] += len(event.packet.messages)
            news[0] |= bool(event.packet.messages)
        elif kind is e.ClientSent:
            counts["block"] += sum(len(getattr(request, "tasks", ())) for request in event.requests)
            news[0] = True
        elif kind is e.Drained:
            counts["launcher_turn" if is_launcher else "turn"] += 1
            counts["child"] += len(self._below.children) if news[0] and not is_launcher else 0
            news[0] = False
            for action in actions:
                if type(action) is e.Start:
                    counts["start"] += 1
                elif type(action) is e.SendUp or type(action) is e.SendDown:
                    counts["packet"] += 1
                    counts["block"] += len(action.packet.messages) if type(action) is e.SendDown else 0
            if now > due[0]:
                due[0] = now + 0.25
                line = {"time": now, "main": time.thread_time(), "all": time.process_time(), **counts}
                with open(f"{folder}/{os.getpid()}", "a") as file:
                    file.write(json.dumps(line) + "\n")
        return actions

    machine.handle = counted


if (folder := os.environ.get("COVEY_PROBE")) and "covey.runtime" in " ".join(sys.orig_argv):
    from covey.core.launcher import Launcher
    from covey.core.manager import Manager
    from covey.core.root import Root

    for each in Launcher, Manager, Root:
        probe(each, folder)
