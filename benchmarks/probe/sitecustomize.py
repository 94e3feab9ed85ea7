"""Loaded into the real processes that `calibrate.py fit` starts. Counts what each machine does, beside its CPU time."""

import json
import os
import sys
import time
from collections import Counter


def probe(machine, folder):
    from covey.core import events as e
    from covey.sim.costs import COOLING

    handle, counts = machine.handle, Counter()
    due = last = 0.0
    news = False
    is_launcher = machine.__name__ == "Launcher"

    forks = []  # A node is its guardian's fork, and its CPU clock begins again.
    os.register_at_fork(before=lambda: forks.append(time.process_time()))

    def counted(self, event, now):
        nonlocal due, last, news
        actions, kind = handle(self, event, now), type(event)
        if kind is e.BatchProgressed:
            counts["ran"] += 1
        elif kind is e.ParentSent or kind is e.ChildSent:
            counts["packet"] += 1
            counts["block" if kind is e.ParentSent else "report"] += len(event.packet.messages)
            news |= bool(event.packet.messages)
        elif kind is e.ClientSent:
            counts["block"] += sum(len(getattr(request, "tasks", ())) for request in event.requests)
            news = True
        elif kind is e.TurnEnded:
            counts["launcher_turn" if is_launcher else "turn"] += 1
            counts["child"] += len(self._below.children) if news and not is_launcher else 0
            counts["cold"] += min(1, (now - last) / COOLING)
            news, last = False, now
            for action in actions:
                if type(action) is e.StartBatch:
                    counts["start"] += 1
                elif type(action) is e.SendUp or type(action) is e.SendDown:
                    counts["packet"] += 1
                    counts["block"] += len(action.packet.messages) if type(action) is e.SendDown else 0
            if now > due:
                due, main = now + 0.25, time.thread_time()
                line = {"time": now, "main": main, "all": time.process_time() + sum(forks[:1]), **counts}
                with open(f"{folder}/{os.getpid()}", "a") as file:
                    file.write(json.dumps(line) + "\n")
                counts["probe"] += time.thread_time() - main
        return actions

    machine.handle = counted


if (folder := os.environ.get("COVEY_PROBE")) and "covey.runtime" in " ".join(sys.orig_argv):
    from covey.core.launcher.machine import Launcher
    from covey.core.manager.machine import Manager
    from covey.core.root.machine import Root

    for each in Launcher, Manager, Root:
        probe(each, folder)
